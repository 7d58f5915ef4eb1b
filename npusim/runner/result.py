"""What a run found."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from npusim.errors import Diagnostic
from npusim.files.writing import plain
from npusim.isa.program import Program
from npusim.runner import usage
from npusim.runner.compare import Check
from npusim.runner.plan import Plan
from npusim.timing import Timing

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMAT_VERSION = 1
_GRAIN = 64
"""Means are kept to 1/64 cycle: floats hold such numbers exactly, so a pipe's three figures add up exactly."""


class PipeCycles(NamedTuple):
    """Means over the cores that use a pipe. They add up to the run's cycles."""

    busy: float
    stalled: float
    idle: float


@dataclass(frozen=True)
class StepResult:
    """One launch. It is checked on the values that it really received, so a fault shows in one step alone."""

    name: str
    kernel: str
    params: dict[str, Any]
    cycles: int
    time_us: float
    instructions: int
    check: Check | None
    metrics: dict[str, float]


class Result:
    """The outcome of `npusim.run`. Printing it gives the summary.

    cycles, time_us   from launch to the end of the last core
    instructions      over all cores
    check             `passed` and `max_abs_error`, or None without a reference or without values
    diagnostics       races, flag faults, uninitialised reads and mismatches
    tensors           each tensor's values at the end, by name; empty in a timing-only run
    params, metrics   the kernel's resolved parameters and its own figures; in a chain, see `steps`
    notes             what was done on the user's behalf, such as rounding an input
    steps             one StepResult for each launch
    hardware          the chip
    """

    def __init__(
        self,
        plan: Plan,
        program: Program,
        timing: Timing,
        steps: list[StepResult],
        diagnostics: list[Diagnostic],
        tensors: Mapping[str, np.ndarray],
        timing_only: bool,
    ) -> None:
        self._plan, self._program, self._timing = plan, program, timing
        self.hardware = plan.hardware
        self.cycles: int = timing.cycles
        self.time_us = self.cycles / self.hardware.clock_mhz
        self.instructions = program.instruction_count
        self.check = Check.of_all(step.check for step in steps)
        self.diagnostics = diagnostics
        self.tensors = tensors
        self.params = {} if plan.file.steps else steps[0].params
        self.metrics = {} if plan.file.steps else steps[0].metrics
        self.notes = plan.notes
        self.steps = steps
        self.timing_only = timing_only

    @cached_property
    def pipes(self) -> dict[str, PipeCycles]:
        """Busy, stalled and idle cycles, by names such as `cube.mte2`."""
        found = {}
        for name, time in self._timing.pipes().items():
            busy = min(_to_grain(time.busy), self.cycles)
            stalled = _to_grain(min(_to_grain(time.stalled), self.cycles - busy))
            found[name] = PipeCycles(busy, stalled, _to_grain(self.cycles - busy - stalled))
        return found

    @property
    def pipeline_efficiency(self) -> float:
        """The busiest pipe's busy cycles over `cycles`."""
        return max((pipe.busy for pipe in self.pipes.values()), default=0) / self.cycles if self.cycles else 0.0

    @cached_property
    def rates(self) -> dict[str, usage.Rate]:
        """What the Cube, the vector unit, GM and HBM achieved, against the whole chip's peak."""
        return usage.rates(self._program, self._timing)

    @cached_property
    def buffers(self) -> dict[str, usage.BufferUse]:
        """The peak use of each buffer."""
        return usage.buffers(self._program)

    @property
    def failed(self) -> bool:
        """Whether any diagnostic is an error."""
        return any(diagnostic.severity == "error" for diagnostic in self.diagnostics)

    def redundant_sync(self) -> list[Diagnostic]:
        """A warning for each hand-placed flag or barrier that the program can do without. All can go together."""
        from npusim.checks import redundant_sync

        return redundant_sync(self._program)

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints. It is strict JSON: a number that is not finite becomes None."""
        return plain(
            {
                "format_version": FORMAT_VERSION,
                "hardware": self.hardware.name,
                "cycles": self.cycles,
                "time_us": self.time_us,
                "instructions": self.instructions,
                "pipeline_efficiency": self.pipeline_efficiency,
                "check": self.check and asdict(self.check),
                "pipes": {name: pipe._asdict() for name, pipe in self.pipes.items()},
                "diagnostics": [asdict(diagnostic) for diagnostic in self.diagnostics],
                "params": self.params,
                "metrics": self.metrics,
                "rates": {name: asdict(rate) for name, rate in self.rates.items()},
                "buffers": {space: asdict(use) for space, use in self.buffers.items()},
                "notes": self.notes,
                "steps": [asdict(step) for step in self.steps],
            },
            strict=True,
        )

    def summary(self) -> str:
        """The text that `npusim run` prints."""
        from npusim.report.summary import summarise

        return summarise(self)

    def __str__(self) -> str:
        return self.summary()

    def __repr__(self) -> str:
        return f"<Result: {self.cycles:,} cycles on {self.hardware.name}{', failed' * self.failed}>"

    def plot(self, cores: Iterable[str] | str | None = None, window: tuple[float, float] | None = None) -> "Figure":
        """The timeline, for `cores` such as "cube0" (by default the group that ends last) and a `window` of cycles."""
        from npusim.report.timeline import plot

        return plot(self, cores, window)

    def _repr_html_(self) -> str:
        from npusim.report.timeline import notebook_html

        return notebook_html(self)

    def save(self, folder: str | PathLike[str]) -> None:
        """Write `result.json`, `timeline.png`, `trace.json`, the profiler's CSVs, and each tensor as `NAME.npy`.

        The files take their places together, once all are complete. A file that the run read is never replaced.
        """
        from npusim.report.saving import save

        save(self, Path(folder))


def _to_grain(cycles: float) -> float:
    grains = round(cycles * _GRAIN)
    return grains / _GRAIN if grains % _GRAIN else grains // _GRAIN
