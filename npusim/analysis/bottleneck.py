"""What holds a run back, and why a busy unit gets little done, in words."""

from npusim.analysis import metrics
from npusim.analysis.delays import LAUNCH, PathPart, by_pipe, summed
from npusim.dtypes import BLOCK
from npusim.errors import Site, counted
from npusim.isa.transfer import Transfer
from npusim.isa.vector import VectorInstruction
from npusim.runner.record import Record, executed
from npusim.timing import Timing, memory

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
_WASTEFUL = 0.5
_SMALL = 0.25
"""A size is blamed only this far below what it should be, since waits for memory slow any copy somewhat."""
_WAITING = "they wait for memory"
"""The one cause that is no flaw of the kernel's."""


def bottleneck(result: Record, path: list[PathPart], roofline: metrics.Roofline) -> str:
    pipes = by_pipe(path)
    launching = pipes.pop(LAUNCH, 0)
    if not pipes:
        return "The run has nothing to do."
    pipe, cycles = next(iter(pipes.items()))
    unit, wasted = _UNITS[pipe.partition(".")[2]], _waste(result.timing, path, pipe)
    if launching > result.cycles / 2:
        flawed = bool(wasted) and _WAITING not in wasted and launching < _MOSTLY_LAUNCH * result.cycles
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


def _place(path: list[PathPart], pipe: str) -> str:
    lines = summed((part.site, part.cycles) for part in path if part.pipe == pipe)
    site, cycles = next(iter(lines.items()))
    return f"most of it at {site}" if 2 * cycles > sum(lines.values()) else f"over {len(lines)} lines such as {site}"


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


def _waste(timing: Timing, path: list[PathPart], pipe: str) -> str:
    """Empty unless the pipe gets less than half of what it could from its time."""
    parts, unit = [part for part in path if part.pipe == pipe], pipe.partition(".")[2]
    if unit == "v":
        return _vector(timing, parts)
    if unit in ("mte2", "mte3"):
        return _copies(timing, parts, pipe)
    if unit == "s":
        return _scalar(parts)
    if unit == "m" and (share := metrics.cube_use(timing)) is not None and share < _WASTEFUL:
        return f"Only {share:.0%} of its work counts, and the rest is padding."
    return ""


def _costliest(parts: list[PathPart], among: set[Site]) -> Site | None:
    return next(iter(summed((part.site, part.cycles) for part in parts if part.site in among)), None)


def _vector(timing: Timing, parts: list[PathPart]) -> str:
    chip, sentences = timing.program.hardware, []
    work = [(each, count) for each, count in executed(timing) if isinstance(each, VectorInstruction)]
    site = _costliest(parts, {each.site for each, _ in work})
    streaming = sum(count * (each.cost(chip).hold - chip.vector.startup) for each, count in work)
    busy = sum(launch.core_pipes(core).get("v", (0, 0))[0] for launch in timing.launches for core in launch.cores)
    if site and streaming < _WASTEFUL * busy:
        own = [(i.elements, count) for i, count in work if i.site == site]
        sentences.append(
            f"Its instructions are too short: start-up and latency take {1 - streaming / busy:.0%} of its busy time, "
            f"and those at {site} average {counted(_mean(own), 'element')}. Longer calls would pay them less often."
        )
    if (lanes := metrics.lane_use(timing)) is not None and lanes < _WASTEFUL:
        sentences.append(f"Its instructions fill only {lanes:.0%} of its lanes.")
    return " ".join(sentences)


def _copies(timing: Timing, parts: list[PathPart], pipe: str) -> str:
    share, chip, unit = metrics.path_use(timing, pipe), timing.program.hardware, pipe.partition(".")[2]
    copies = [(i, n) for i, n in executed(timing) if isinstance(i, Transfer) and i.pipe == unit and i.gm]
    site = _costliest(parts, {each.site for each, _ in copies})
    if share is None or share >= _WASTEFUL or site is None:
        return ""
    own = [(each, count) for each, count in copies if each.site == site]
    nbytes = _mean([(each.nbytes, count) for each, count in own])
    width = _mean([(each.gm.pattern.width, count) for each, count in own if each.gm])
    route = own[0][0].path(chip)
    if nbytes <= _SMALL * (route.startup + route.latency) * route.bytes_per_cycle:
        cause = f"those at {site} average {counted(nbytes, 'byte')}, too few to pay for a copy's start-up and latency"
    elif width < nbytes and width <= _SMALL * chip.memory.line:
        cause = f"those at {site} take rows of {counted(width, 'byte')}, where GM moves lines of {chip.memory.line:,}"
    elif any(memory.route(each, chip).least > each.cost(chip).hold for each, _ in own):
        cause = f"those at {site} turn rows into fractals, which is slow unless the rows start on {BLOCK} bytes"
    else:
        cause = _WAITING
    return f"Its copies reach only {share:.0%} of their best rate: {cause}."


def _scalar(parts: list[PathPart]) -> str:
    if 2 * sum(part.cycles for part in parts if part.op == "tiling") > sum(part.cycles for part in parts):
        return "It mostly reads its tiling and sets up, once a launch: more work in each launch would pay for that."
    issue, work = (sum(part.cycles for part in parts if part.op == op) for op in ("issue", "scalar_work"))
    if issue + work > _WASTEFUL * sum(part.cycles for part in parts):
        if work > issue:
            return "It mostly runs loops and works out addresses: fewer and larger tiles would relieve it."
        return "It mostly issues instructions for the other pipes: fewer and longer calls would relieve it."
    return "It mostly works on single elements, of which the vector unit takes many at once."


def _mean(weighted: list[tuple[int, int]]) -> int:
    return round(sum(value * count for value, count in weighted) / sum(count for _, count in weighted))
