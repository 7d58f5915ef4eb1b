"""The critical path: from the end of the run, back through whatever held each instruction up."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from npusim.analysis.history import History
from npusim.errors import Site
from npusim.isa.program import NEVER, CoreId
from npusim.isa.sync import Barrier, SetFlag, Signal, WaitFlag, drains_core
from npusim.timing import LaunchTiming, Timing
from npusim.timing.engine import meeting_cycles

LAUNCH = "launch"


class Leg(NamedTuple):
    """The cycles of the critical path that one line spends on one pipe. The launch itself has no line."""

    pipe: str
    site: Site | None
    op: str
    cycles: float


def critical_path(timing: Timing) -> list[Leg]:
    """Longest first. They add up to the run's cycles."""
    totals: dict[tuple[str, Site | None, str], float] = defaultdict(float)
    for launch in timing.launches:
        _Walk(timing, launch, totals).run()
    return sorted((Leg(*key, cycles) for key, cycles in totals.items() if cycles), key=lambda leg: -leg.cycles)


def by_pipe(path: list[Leg]) -> dict[str, float]:
    totals: dict[str, float] = defaultdict(float)
    for leg in path:
        totals[leg.pipe] += leg.cycles
    return dict(sorted(totals.items(), key=lambda item: -item[1]))


Move = tuple[Callable[[History, int], "Move"], History, int] | None


class _Walk:
    """Each method explains one moment in an instruction's life, and returns the moment that caused it."""

    def __init__(self, timing: Timing, launch: LaunchTiming, totals: dict[tuple[str, Site | None, str], float]) -> None:
        self.timing, self.launch, self.totals = timing, launch, totals
        self.histories = {core: History(launch, core) for core in launch.cores}
        self.scalar_left: dict[CoreId, np.ndarray] = {}
        self.now = float(launch.begin + launch.cycles)

    def run(self) -> None:
        used = [history for history in self.histories.values() if len(history.ids)]
        if used:
            last = max(used, key=lambda history: history.times.finish)
            self.totals[LAUNCH, None, LAUNCH] += self.now - last.times.finish  # rounding up to a whole cycle
            self.now = last.times.finish
            move: Move = (self.ended, last, int(np.argmax(last.times.end)))
            while move:
                move = move[0](move[1], move[2])
        self.totals[LAUNCH, None, LAUNCH] += self.now - self.launch.begin

    def charge(self, history: History, position: int, since: float, pipe: str | None = None) -> None:
        instruction = history.instruction(position)
        op = "issue" if pipe else instruction.op
        self.totals[f"{history.core.kind}.{pipe or instruction.pipe}", instruction.site, op] += self.now - since
        self.now = float(since)

    def ended(self, history: History, position: int) -> Move:
        instruction, times = history.instruction(position), history.times
        if not instruction.is_sync:
            return self.running(history, position)
        if isinstance(instruction, WaitFlag):
            partner = int(history.links.partner[position])
            return (
                (self.ended, history, partner) if times.end[partner] == self.now else (self.started, history, position)
            )
        if isinstance(instruction, SetFlag | Signal | Barrier):
            cost = self.launch.costs[history.ids[position]]
            self.charge(
                history, position, self.now - (0 if isinstance(instruction, Signal) else cost.hold + cost.latency)
            )
            return self.drained(history, position)
        meeting = self.launch.links.meetings[history.core][position]
        if self.now == times.start[position]:
            return self.started, history, position
        self.charge(history, position, self.now - meeting_cycles(self.timing.program.hardware, meeting))
        senders = [(self.histories[core], at) for core, at in meeting.sent.items()]
        if meeting.flag is not None:
            return self.ended, *max(senders, key=lambda sender: sender[0].times.end[sender[1]])
        arrivals = [max(other.times.start[at], other.times.end[:at].max(initial=0)) for other, at in senders]
        return self.drained(*senders[int(np.argmax(arrivals))])

    def drained(self, history: History, position: int) -> Move:
        """The work before a set, a signal or a barrier became complete now, unless it already was."""
        ends = history.times.end
        if self.now == history.times.start[position]:
            last = NEVER
        elif drains_core(history.instruction(position)):
            last = position - 1
            while ends[last] != self.now:
                last -= 1
        else:
            last = int(history.last_to_complete[position])
        return (self.started, history, position) if last == NEVER else (self.ended, history, last)

    def running(self, history: History, position: int) -> Move:
        self.charge(history, position, history.times.start[position])
        return self.started, history, position

    def started(self, history: History, position: int) -> Move:
        previous = int(history.previous[position])
        if history.pipes[position] and previous != NEVER and history.freed[previous] == self.now:
            instruction = history.instruction(previous)
            is_hold = instruction.is_sync and not isinstance(instruction, SetFlag | Signal)
            return self.ended if is_hold else self.running, history, previous
        if history.times.issued[position] < self.now:
            return self.running, history, history.links.follows[position]
        return self.issued, history, position

    def issued(self, history: History, position: int) -> Move:
        self.charge(history, position, self.now - self.launch.issue_cycles[history.ids[position]], "s")
        if not position:
            return None
        if history.core not in self.scalar_left:
            self.scalar_left[history.core] = self.launch.scalar_left(history.core)
        if self.scalar_left[history.core][position - 1] < self.now:
            return self.started, history, int(history.gate[position])
        was_held = history.times.issued[position - 1] < self.now
        return self.ended if was_held else self.issued, history, position - 1
