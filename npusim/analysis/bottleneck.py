"""What holds a run back, in words."""

from __future__ import annotations

from collections import Counter

from npusim.analysis import metrics
from npusim.analysis.critical import LAUNCH, Leg, by_pipe
from npusim.analysis.waste import WAITING, waste
from npusim.errors import Site
from npusim.runner.record import Record

_UNITS = {
    "s": "The Scalar unit",
    "mte1": "MTE1 (L1 to L0)",
    "mte2": "MTE2 (loads from GM)",
    "mte3": "MTE3 (stores to GM)",
    "m": "The Cube",
    "v": "The vector unit",
    "fix": "FixPipe (results out of L0C)",
}
_SATURATED = 0.8
_MOSTLY_LAUNCH = 0.8
"""Beyond this share of a run, no flaw in the rest of it is worth naming."""


def bottleneck(result: Record, path: list[Leg], roofline: metrics.Roofline) -> str:
    pipes = by_pipe(path)
    launching = pipes.pop(LAUNCH, 0)
    if not pipes:
        return "The run has nothing to do."
    pipe, cycles = next(iter(pipes.items()))
    unit, wasted = _UNITS[pipe.partition(".")[2]], waste(result.timing, path, pipe)
    if launching > result.cycles / 2:
        flawed = bool(wasted) and WAITING not in wasted and launching < _MOSTLY_LAUNCH * result.cycles
        return _launch(result, launching) + f" {unit} takes longest after it. {wasted}" * flawed

    lead = f"{unit} is {cycles / result.cycles:.0%} of the critical path, {_place(path, pipe)}"
    # No unit can work during the launch, so it would make every one of them look idle.
    working, span = result.cycles - launching, "the run after its launch" if launching else "the run"
    roof, least = roofline.roof
    if roof in ("hbm", "l2") and least >= _SATURATED * working:
        return f"{lead}, and {roof.upper()} bandwidth is the limit: its traffic needs {least / working:.0%} of {span}."
    return " ".join(filter(None, [f"{lead}, {_reason(result, pipe, working, span)}.", wasted]))


def _launch(result: Record, cycles: float) -> str:
    share = f"{cycles / result.cycles:.0%} of the critical path"
    if len(result.steps) > 1:
        return f"The {len(result.steps)} launches themselves are {share}: the kernels are too short to pay for them."
    return f"The launch itself is {share}: the kernel is too short to pay for it."


def _place(path: list[Leg], pipe: str) -> str:
    lines: Counter[Site | None] = Counter()
    for leg in path:
        if leg.pipe == pipe:
            lines[leg.site] += round(leg.cycles)
    ((site, cycles),) = lines.most_common(1)
    return f"most of it at {site}" if 2 * cycles > lines.total() else f"over {len(lines)} lines such as {site}"


def _reason(result: Record, pipe: str, working: float, span: str) -> str:
    launches = result.program.launches
    at_work, launched = metrics.cores_at_work(result.timing.launches[0])
    if (balance := metrics.balance(result.timing)) is not None and balance < _SATURATED:
        if len(launches) == 1 and at_work < _SATURATED * launched:
            return f"and only {at_work} of the {launched} cores {'has' if at_work == 1 else 'have'} any work"
        return f"and the work is uneven: the mean core works for {balance:.0%} of the longest one's time"
    if (busy := result.pipes[pipe].busy / working) < _SATURATED:
        return f"yet it is busy for only {busy:.0%} of {span}: the units take turns more than they overlap"
    chip = result.hardware
    available = chip.vector_cores if next(iter(launches[0].streams)).kind == "vector" else chip.cube_cores
    if len(launches) == 1 and launched < _SATURATED * available:
        return f"and it is busy for {busy:.0%} of {span}, on only {launched} of the chip's {available} cores"
    return f"and it is busy for {busy:.0%} of {span}, so it sets the pace"
