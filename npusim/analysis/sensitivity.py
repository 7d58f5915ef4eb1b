"""What doubling each of a chip's resources gains, found by running again on each such chip."""

from collections.abc import Iterator
from contextlib import suppress
from functools import reduce
from typing import Any, NamedTuple

from npusim.analysis.advice import Rebuild
from npusim.errors import NpusimError
from npusim.isa.cube import Mmad
from npusim.runner import Record, execute
from npusim.runner.execution import Progress
from npusim.runner.record import executed

_RESOURCES = (
    *("cube_cores", "vector_cores_per_cube", "clock_mhz", "cube.m", "cube.n", "vector.bytes_per_repeat"),
    *("memory.hbm_gbps", "memory.l2_gbps", "memory.l2_size", "fixpipe.elements_per_cycle", "scalar.queue_depth"),
)


class Sensitivity(NamedTuple):
    """A key of the hardware file, the share of the time that doubling it saves, and the estimates that go with that."""

    key: str
    gain: float
    value: float
    area_mm2: float | None
    energy_uj: float | None


def sensitivity(record: Record, rebuild: Rebuild, progress: Progress | None = None) -> list[Sensitivity]:
    """The largest gain first. Defaults such as tiles follow each chip. One that the run cannot use is left out."""
    chip, found = record.hardware.model_dump(), []
    values: dict[str, Any] = {key: reduce(dict.__getitem__, key.split("."), chip) for key in _resources(record)}
    doubled = {key: 2 * value for key, value in values.items() if value}  # the others are absent or unlimited
    for done, (key, value) in enumerate(doubled.items()):
        if progress:
            progress("doubling resources", done, len(doubled))
        with suppress(NpusimError):
            run = execute(rebuild({"hardware": {"base": record.hardware, key: value}}), timing_only=True)
            gain = 1 - run.time_us / record.time_us if record.cycles else 0.0
            found.append(Sensitivity(key, gain, value, run.area_mm2, run.energy_uj))
    return sorted(found, key=lambda each: (-each.gain, each.area_mm2 or 0))


def _resources(record: Record) -> Iterator[str]:
    """Those of every chip, and the types, buffers and paths that this run uses."""
    yield from _RESOURCES
    products = (each for each, _ in executed(record.timing) if isinstance(each, Mmad))
    yield from (f"cube.k_per_cycle.{name}" for each in products for name in each.type_names)
    yield from (f"buffers.{space}" for space in record.buffers)
    for path in record.traffic:
        if path in record.hardware.paths:
            yield from (f"paths.{path}.bytes_per_cycle", f"paths.{path}.outstanding")
