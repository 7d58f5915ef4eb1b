"""Rebuilding a measurement as a run, and timing it on one chip or on several variants of it."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

from npusim import timing
from npusim.errors import error, suggest
from npusim.explore.accuracy.measurements import Measurement
from npusim.explore.accuracy.probes import PROBES
from npusim.hardware import Hardware, load_hardware
from npusim.isa.layouts import ceil_div
from npusim.isa.program import Program
from npusim.runner import load_plan
from npusim.runner.execution import Progress
from npusim.runner.pool import Failure, Pool
from npusim.timing.engine import launch_cycles
from npusim.timing.memory import CacheState

MAX_INSTRUCTIONS = 10_000_000
_SAVING = 16  # a run that must be shortened is cut to this share of the limit

# Rough costs in instructions, flags included. They only decide what is shortened.
_PER_MMAD, _PER_NEW_ADDRESS, _PER_ELEMENT = 8, 100, 7
_SYNCING = 8  # placing flags, against the rest; cores with the same stream share it

Params = Mapping[str, Any]
Changes = Mapping[str, float]
"""New values of hardware keys."""


class Prediction(NamedTuple):
    time_us: float
    busy_us: dict[str, float]
    shortened: bool


class RowToTime(NamedTuple):
    """A row, and the variants of its chip on which to time it."""

    row: Measurement
    variants: Sequence[Changes] = ({},)
    limit: int = MAX_INSTRUCTIONS


Predictor = Callable[[Sequence[RowToTime]], list[list[Prediction] | Failure]]


def _trace(row: Measurement, limit: int) -> tuple[list[tuple[Program, float]], CacheState]:
    """Programs with the weights that their times have in the row's, and the state of L2."""
    document = row.run_file()
    kernel: Any = row.kernel
    if kernel and "." in kernel:  # a file
        kernel = str(row.file.absolute().parent / kernel)
    columns = {"kernel": PROBES.get(kernel, kernel), "hardware": row.chip, "cores": row.cores, "l2": row.l2}
    columns |= {"hardware.clock_mhz": row.clock_mhz, **{f"params.{key}": value for key, value in row.params.items()}}
    for key, value in columns.items():
        if value is not None:
            document = document.override(key, value, origin=str(row.site))
    plan = load_plan(document)
    job = plan.steps[0].job
    cores = sum(core.kind == job.cores[0].kind for core in job.cores)
    known = len(plan.steps) == 1 and (plan.steps[0].built_in or kernel in PROBES) and not plan.file.inputs
    programs = []
    for cut, weight in shortened(job.name if known else "", job.params, cores, limit):
        fixed = {**job.params, **cut} if cut else {}
        overrides = {f"params.{key}": value for key, value in fixed.items() if value is not None}
        programs.append(((load_plan(document, overrides) if cut else plan).trace(), weight))
    return programs, plan.file.l2


def changed(chip: Hardware, changes: Changes) -> Hardware:
    return load_hardware({"base": chip, **changes}) if changes else chip


def predict(request: RowToTime) -> list[Prediction]:
    """The row is traced once, so a kernel's defaults are those for the unchanged chip."""
    programs, l2 = _trace(request.row, request.limit)
    chip = programs[0][0].hardware
    return [_time(request.row, programs, l2, changed(chip, changes)) for changes in request.variants]


def _time(row: Measurement, programs: list[tuple[Program, float]], l2: CacheState, chip: Hardware) -> Prediction:
    cycles, busy = 0.0, defaultdict[str, float](float)
    for program, weight in programs:
        times = timing.simulate(program.on(chip), l2)
        overhead = sum(launch_cycles(each, l2, step) for step, each in enumerate(times.program.launches))
        cycles += weight * (times.cycles - (0 if row.with_launch else overhead))
        for pipe, spent in times.pipes.items() if row.busy_us else ():
            busy[pipe] += weight * spent.busy
    for pipe in row.busy_us:
        if not busy.get(pipe):
            raise error("input", f"busy_us names '{pipe}', which this run never uses. {suggest(pipe, busy)}", row.site)
    busy_us = {pipe: busy[pipe] / chip.clock_mhz for pipe in row.busy_us}
    return Prediction(cycles / chip.clock_mhz, busy_us, len(programs) > 1)


def predictor(pool: Pool, progress: Progress | None = None) -> Predictor:
    """Times requests on the pool's workers, and answers in the order of asking."""

    def run(requests: Sequence[RowToTime]) -> list[list[Prediction] | Failure]:
        outcomes = {}
        for position, outcome in pool.run(predict, requests):
            outcomes[position] = outcome
            if progress:
                progress("measurements", len(outcomes), len(requests))
        return [outcomes[position] for position in range(len(requests))]

    return run


class Loop(NamedTuple):
    """A run's outermost loop. `cut(turns)` changes parameters, and time grows with `rounds(turns)`."""

    turns: float
    instructions: int
    cut: Callable[[int], Params]
    rounds: Callable[[float], float] = float


def shortened(kernel: str, params: Params, cores: int, limit: int) -> list[tuple[Params, float]]:
    """Changes to the resolved `params`, and the weight that each run's time has in the whole.

    A long run is timed at two shorter lengths of its outermost loop, which leaves pitches and reuse in L2 as they are.
    """
    loop = _LOOPS[kernel](params, cores) if kernel in _LOOPS else None
    if loop and (cost := loop.instructions * (1 + _SYNCING / cores)) > limit:
        long = max(2, int(loop.turns * limit / _SAVING / cost))
        short = long // 2
        if long + short < loop.turns and loop.rounds(short) < loop.rounds(long):
            reach = (loop.rounds(loop.turns) - loop.rounds(short)) / (loop.rounds(long) - loop.rounds(short))
            return [(loop.cut(short), 1 - reach), (loop.cut(long), reach)]
    return [({}, 1.0)]


def _matmul(params: Params, cores: int) -> Loop | None:
    if not params.get("swizzle") or params["stream_k"] or params["split_k"] > 1:
        return None
    (offset, direction), extents = params["swizzle"], [params[name] for name in "mnk"]
    if params["layout_b" if direction else "layout_a"] != ("col" if direction else "row"):
        return None  # the extent that would shrink is a pitch
    tiles, band = list(map(ceil_div, extents, params["l1_tile"])), offset * params["l1_tile"][direction]
    return Loop(
        tiles[direction] / offset,
        _PER_MMAD * prod(map(ceil_div, extents, params["l0_tile"])),
        lambda bands: {"mn"[direction]: bands * band},
        lambda bands: ceil_div(round(bands * offset) * tiles[1 - direction], cores),
    )


def _load(params: Params, cores: int) -> Loop | None:
    (rows, columns), band = params["shape"], params["tile"][0] * cores
    if params["passes"] > 1 or params["order"] != "split":
        return None
    tiles = prod(map(ceil_div, params["shape"], params["tile"]))
    return Loop(rows / band, _PER_NEW_ADDRESS * tiles, lambda bands: {"shape": [bands * band, columns]})


def _scalar_add(params: Params, cores: int) -> Loop:
    size, step = params["size"], params["tile"] * cores
    return Loop(size / step, _PER_ELEMENT * size, lambda steps: {"size": steps * step})


def _scalar(params: Params, cores: int) -> Loop:
    return Loop(params["count"], 2 * params["count"], lambda count: {"count": count})


_LOOPS: dict[str, Callable[[Params, int], Loop | None]] = {
    "matmul": _matmul,
    "probe_load": _load,
    "probe_scalar": _scalar,
    "probe_scalar_add": _scalar_add,
}
