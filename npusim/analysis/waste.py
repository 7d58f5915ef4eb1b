"""Why a busy unit gets little done, in words."""

from __future__ import annotations

from collections import Counter

from npusim.analysis import metrics
from npusim.analysis.critical import Leg
from npusim.dtypes import BLOCK
from npusim.errors import Site, counted
from npusim.isa.transfer import Transfer
from npusim.isa.vector import VectorInstruction
from npusim.timing import Timing, memory

_WASTEFUL = 0.5
_SMALL = 0.25
"""A size is blamed only this far below what it should be, since waits for memory slow any copy somewhat."""

WAITING = "they wait for memory"
"""The one cause that is no flaw of the kernel's."""


def waste(timing: Timing, path: list[Leg], pipe: str) -> str:
    """Empty unless the pipe gets less than half of what it could from its time."""
    legs, unit = [leg for leg in path if leg.pipe == pipe], pipe.partition(".")[2]
    if unit == "v":
        return _vector(timing, legs)
    if unit in ("mte2", "mte3"):
        return _copies(timing, legs, pipe)
    if unit == "s":
        return _scalar(legs)
    if unit == "m" and (share := metrics.cube_use(timing)) is not None and share < _WASTEFUL:
        return f"Only {share:.0%} of its work counts, and the rest is padding."
    return ""


def _costliest(legs: list[Leg], among: set[Site]) -> Site | None:
    cycles = Counter[Site]()
    for leg in legs:
        if leg.site and leg.site in among:
            cycles[leg.site] += round(leg.cycles)
    return max(cycles, key=cycles.__getitem__, default=None)


def _vector(timing: Timing, legs: list[Leg]) -> str:
    chip, sentences = timing.program.hardware, []
    work = [(each, count) for each, count in metrics.executed(timing) if isinstance(each, VectorInstruction)]
    site = _costliest(legs, {each.site for each, _ in work})
    streaming = sum(count * (each.cost(chip).hold - chip.vector.startup) for each, count in work)
    busy = sum(launch.core_pipes(core).get("v", (0, 0))[0] for launch in timing.launches for core in launch.cores)
    if site and streaming < _WASTEFUL * busy:
        own = [(max(view.size for view in (*i.reads, *i.writes)), count) for i, count in work if i.site == site]
        sentences.append(
            f"Its instructions are too short: start-up and latency take {1 - streaming / busy:.0%} of its busy time, "
            f"and those at {site} average {counted(_mean(own), 'element')}. Longer calls would pay them less often."
        )
    if (lanes := metrics.lane_use(timing)) is not None and lanes < _WASTEFUL:
        sentences.append(f"Its instructions fill only {lanes:.0%} of its lanes.")
    return " ".join(sentences)


def _copies(timing: Timing, legs: list[Leg], pipe: str) -> str:
    share, chip, unit = metrics.path_use(timing, pipe), timing.program.hardware, pipe.partition(".")[2]
    copies = [(i, n) for i, n in metrics.executed(timing) if isinstance(i, Transfer) and i.pipe == unit and i.gm]
    site = _costliest(legs, {each.site for each, _ in copies})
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
        cause = WAITING
    return f"Its copies reach only {share:.0%} of their best rate: {cause}."


def _scalar(legs: list[Leg]) -> str:
    issue = sum(leg.cycles for leg in legs if leg.op == "issue")
    if issue > _WASTEFUL * sum(leg.cycles for leg in legs):
        return "It mostly issues instructions for the other pipes: fewer and longer calls would relieve it."
    return "It mostly works on single elements, of which the vector unit takes many at once."


def _mean(weighted: list[tuple[int, int]]) -> int:
    return round(sum(value * count for value, count in weighted) / sum(count for _, count in weighted))
