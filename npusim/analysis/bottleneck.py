"""What holds a run back, in words."""

from __future__ import annotations

from collections import Counter

from npusim.analysis import metrics
from npusim.analysis.critical import LAUNCH, Leg, by_pipe
from npusim.errors import Site
from npusim.runner import Result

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
_WASTEFUL = 0.5


def bottleneck(result: Result, path: list[Leg], roofline: metrics.Roofline) -> str:
    pipes = by_pipe(path)
    launching = pipes.pop(LAUNCH, 0)
    if not pipes:
        return "The run has nothing to do."
    if launching > result.cycles / 2:
        share = f"{launching / result.cycles:.0%} of the critical path"
        if len(result.steps) > 1:
            return (
                f"The {len(result.steps)} launches themselves are {share}: the kernels are too short to pay for them."
            )
        return f"The launch itself is {share}: the kernel is too short to pay for it."

    pipe, cycles = next(iter(pipes.items()))
    lead = (
        f"{_UNITS[pipe.partition('.')[2]]} is {cycles / result.cycles:.0%} of the critical path, {_place(path, pipe)}"
    )
    # No unit can work during the launch, so it would make every one of them look idle.
    working, span = result.cycles - launching, "the run after its launch" if launching else "the run"
    roof, least = roofline.roof
    if roof in ("hbm", "l2") and least >= _SATURATED * working:
        return f"{lead}, and {roof.upper()} bandwidth is the limit: its traffic needs {least / working:.0%} of {span}."
    return " ".join(filter(None, [f"{lead}, {_reason(result, pipe, working, span)}.", _waste(result, pipe)]))


def _place(path: list[Leg], pipe: str) -> str:
    lines: Counter[Site | None] = Counter()
    for leg in path:
        if leg.pipe == pipe:
            lines[leg.site] += round(leg.cycles)
    ((site, cycles),) = lines.most_common(1)
    return f"most of it at {site}" if 2 * cycles > lines.total() else f"over {len(lines)} lines such as {site}"


def _reason(result: Result, pipe: str, working: float, span: str) -> str:
    launches = result._program.launches
    at_work, launched = metrics.cores_at_work(launches[0])
    if (balance := metrics.balance(result._timing)) is not None and balance < _SATURATED:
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


def _waste(result: Result, pipe: str) -> str:
    """A unit can be busy and yet get little done."""
    timing, unit = result._timing, pipe.partition(".")[2]
    if unit == "v":
        share, words = metrics.lane_use(timing), "Its instructions fill only {:.0%} of its lanes."
    elif unit == "m":
        share, words = metrics.cube_use(timing), "Only {:.0%} of its work counts, and the rest is padding."
    elif unit in ("mte2", "mte3"):
        share = metrics.path_use(timing, pipe)
        words = "Its copies reach only {:.0%} of their best rate: they are short, scattered or waiting for memory."
    else:
        return ""
    return words.format(share) if share is not None and share < _WASTEFUL else ""
