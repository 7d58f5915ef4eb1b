"""Charge every stalled cycle to a cause and a source line."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from npusim.analysis.history import History
from npusim.errors import Site
from npusim.isa.instruction import Instruction
from npusim.isa.program import NEVER, CoreId
from npusim.isa.sync import Barrier, SyncAll, Wait, WaitFlag
from npusim.timing import Timing

_CAUSES = {WaitFlag: "flag", Wait: "cross-core flag", Barrier: "barrier", SyncAll: "barrier"}


class Stall(NamedTuple):
    """Cycles that `pipe` stalled at `site`, as a mean over the cores that use it.

    `what` names the flag, barrier or queue, and `behind` is the instruction that it waited for, if there is one.
    """

    pipe: str
    cause: str
    site: Site
    what: str
    behind: str
    cycles: float


def stalls(timing: Timing) -> list[Stall]:
    """Largest first. For each pipe they add up to its stalled cycles."""
    totals: dict[tuple[str, str, Site, str, str], float] = defaultdict(float)
    users: dict[str, set[CoreId]] = defaultdict(set)
    for launch in timing.launches:
        instructions = launch.launch.instructions
        for core in launch.cores:
            for pipe in launch.core_pipes(core):
                users[f"{core.kind}.{pipe}"].add(core)
            for cause, op, behind, cycles in _charges(History(launch, core)):
                this = instructions[op]
                pipe = "s" if cause == "full queue" else this.pipe
                cause = cause or _CAUSES.get(type(this), "unit flag")
                other = "" if behind == NEVER else f"{instructions[behind].op} at {instructions[behind].site}"
                totals[f"{core.kind}.{pipe}", cause, this.site, _what(cause, this), other] += cycles
    found = [Stall(*key, cycles / len(users[key[0]])) for key, cycles in totals.items()]
    return sorted(found, key=lambda stall: -stall.cycles)


def _what(cause: str, instruction: Instruction) -> str:
    if cause == "full queue":
        return f"{instruction.pipe.upper()} queue"
    if isinstance(instruction, WaitFlag):
        return f"{instruction.source.upper()}->{instruction.target.upper()}"
    if isinstance(instruction, Barrier):
        return "all pipes" if instruction.drains == "all" else instruction.drains.upper()
    if isinstance(instruction, Wait):
        return f"id {instruction.id}"
    return "between cores" if isinstance(instruction, SyncAll) else "L0C"


def _charges(history: History) -> Iterator[tuple[str, int, int, float]]:
    """(cause, the stalled instruction's id, the id of the one behind it, cycles). No cause: the wait's own kind."""
    ids = history.ids
    if not len(ids):
        return
    full = history.launch.queue_stalls(history.core)
    yield from _summed("full queue", ids, np.full(len(ids), NEVER), full)

    stalled = history.launch.spent(history.core)[1]
    at = np.flatnonzero(stalled)
    cycles, behind = stalled[at], _behind(history, at)
    behind_ids = np.where(behind == NEVER, NEVER, ids[behind])
    for number, position in enumerate(at.tolist() if history.launch.links.meetings[history.core] else ()):
        if meeting := history.launch.links.meetings[history.core].get(position):
            last = max(meeting.sent, key=lambda core: history.launch.cores[core].end[meeting.sent[core]])
            if meeting.flag is not None:
                behind_ids[number] = history.launch.launch.streams[last].ops[meeting.sent[last]]
    # Where the awaited instruction was itself slowed, that much of the stall goes to what slowed it.
    for cause, delays in (("shared bandwidth", history.contended), ("bank conflict", history.bank_conflicts)):
        share = np.minimum(cycles, np.where(behind == NEVER, 0, delays[behind]))
        yield from _summed(cause, ids[at], behind_ids, share)
        cycles = cycles - share
    yield from _summed("", ids[at], behind_ids, cycles)


def _behind(history: History, at: np.ndarray) -> np.ndarray:
    """The work in this core that each stalled instruction waited for."""
    partner = history.links.partner[at]
    behind = history.last_to_complete[np.where(partner == NEVER, at, partner)]
    meetings = history.launch.links.meetings[history.core]
    for number in np.flatnonzero(partner == NEVER).tolist():
        position = int(at[number])
        if position in history.links.follows:
            behind[number] = history.links.follows[position]
        elif position in meetings or history.pipes[position] == 0:
            behind[number] = NEVER
    return behind


def _summed(
    cause: str, ops: np.ndarray, behind: np.ndarray, cycles: np.ndarray
) -> Iterator[tuple[str, int, int, float]]:
    some = cycles > 0
    pairs, inverse = np.unique(ops[some].astype(np.int64) << 32 | (behind[some] + 1), return_inverse=True)
    for pair, total in zip(pairs.tolist(), np.bincount(inverse, cycles[some]).tolist(), strict=True):
        yield cause, pair >> 32, (pair & 0xFFFFFFFF) - 1, total
