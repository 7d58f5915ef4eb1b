"""`npusim.run`, and the Result that it returns: a record that can print, draw and save itself."""

from collections.abc import Iterable, Mapping
from dataclasses import fields
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from npusim.errors import Diagnostic
from npusim.files.watching import watch_arrays
from npusim.report.summary import summarise
from npusim.runner.execution import Progress, execute
from npusim.runner.plan import Plan, load_plan
from npusim.runner.record import Record
from npusim.runner.sources import Source

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def run(
    source: Source,
    *,
    timing_only: bool = False,
    overrides: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
) -> "Result":
    """Simulate a run file, or a dict with the same keys, in which inputs may be arrays and the kernel an object.

    `timing_only` skips values and hazard analysis; the cycles are the same. `overrides` replaces keys, as in
    `{"params.m": 512}`. `progress(stage, done, total)` is called now and then.

    Raises InputError if the input cannot be understood, and ProgramError if the program cannot run to its end.
    Races and wrong values are in the result's `diagnostics`.
    """
    with watch_arrays(opened := list[Path]()):  # a reference may load a golden file, which `save` must then keep
        result = run_plan(load_plan(source, overrides), timing_only, progress)
    result.files += opened
    return result


def run_plan(plan: Plan, timing_only: bool, progress: Progress | None) -> "Result":
    record = execute(plan, timing_only=timing_only, progress=progress, printer=print)
    return Result(**{field.name: getattr(record, field.name) for field in fields(record)})


class Result(Record):
    """The outcome of `npusim.run`. Printing it gives the summary.

    cycles, time_us   from launch to the end of the last core
    time_range_us     where a real chip's time is likely to fall, or None
    instructions      over all cores
    check             `passed` and `max_abs_error`, or None without a reference or without values
    checked           whether hazards were looked for, and which outputs the check covers
    diagnostics       races, flag faults, uninitialised reads and mismatches
    tensors           each tensor's values at the end, by name; empty in a timing-only run
    params, metrics   the kernel's resolved parameters and its own figures; in a chain, see `steps`
    notes             what was done on the user's behalf, such as rounding an input
    steps             one StepResult for each launch
    energy_uj         with `power_w` and `area_mm2`, estimates for comparing designs
    hardware          the chip; see also `hardware_changes` and `measured`
    """

    def redundant_sync(self) -> list[Diagnostic]:
        """A warning for each hand-placed flag or barrier that the program can do without. All can go together."""
        from npusim.checks import redundant_sync

        return redundant_sync(self.program)

    def summary(self) -> str:
        """The text that `npusim run` prints."""
        return summarise(self)

    def plot(
        self,
        cores: Iterable[str] | str | None = None,
        window: tuple[float, float] | None = None,
        ax: "Axes | None" = None,
    ) -> "Figure":
        """The timeline, for `cores` such as "cube0" (by default the group that ends last) and a `window` of cycles."""
        from npusim.report.timeline import plot

        return plot(self, cores, window, ax)

    def roofline(self, ax: "Axes | None" = None) -> "Figure":
        """Each step's rate against its operations for a byte of HBM traffic, under the chip's peaks."""
        from npusim.report.roofline import plot_roofline

        return plot_roofline(self.hardware, self.steps, ax)

    def save(self, folder: str | PathLike[str]) -> None:
        """Write `result.json`, `timeline.png`, `trace.json`, the profiler's CSVs, and each tensor as `NAME.npy`.

        They replace the folder's last run, all together. Raises InputError rather than replace a file that the run
        read, or that npusim did not write.
        """
        from npusim.report.saving import save

        save(self, Path(folder))

    def __str__(self) -> str:
        return self.summary()

    def __repr__(self) -> str:
        return f"<Result: {self.cycles:,} cycles on {self.hardware.name}{', failed' * self.failed}>"

    def _repr_html_(self) -> str:
        from npusim.report.timeline import notebook_html

        return notebook_html(self)
