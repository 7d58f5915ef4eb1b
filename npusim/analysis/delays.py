"""What held each instruction up: the critical path of a run, and the cause of every stalled cycle."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np

from npusim.errors import Site
from npusim.isa.instruction import PIPES, SCALAR, Instruction
from npusim.isa.program import NEVER, CoreId
from npusim.isa.scalar import ScalarWork, VectorCount
from npusim.isa.sync import Barrier, SetFlag, Signal, SyncAll, Wait, WaitFlag, drains_core
from npusim.timing import LaunchTiming, Timing
from npusim.timing.engine import meeting_cycles

LAUNCH = "launch"
_Key = TypeVar("_Key")
_CAUSES = {VectorCount: "flag", WaitFlag: "flag", Wait: "cross-core flag", Barrier: "barrier", SyncAll: "barrier"}


class CoreLog:
    """Which of a core's instructions led to which. Arrays go by position in its stream, with NEVER for none."""

    def __init__(self, launch: LaunchTiming, core: CoreId) -> None:
        self.launch, self.core = launch, core
        self.stream, self.times, self.links = launch.launch.streams[core], launch.cores[core], launch.links.local[core]
        self.ids, self.transfers = self.stream.ids, launch.launch.gm_positions(self.stream)
        self.pipes = launch.launch.pipe_index[self.ids]

    def instruction(self, position: int) -> Instruction:
        return self.launch.launch.instructions[self.stream.ops[position]]

    def earlier_on_pipe(self, distance: int) -> np.ndarray:
        earlier = np.full(len(self.ids), NEVER)
        for pipe in range(len(PIPES)):
            at = np.flatnonzero(self.pipes == pipe)
            earlier[at[distance:]] = at[: max(0, len(at) - distance)]
        return earlier

    @cached_property
    def previous(self) -> np.ndarray:
        return self.earlier_on_pipe(1)

    @cached_property
    def gate(self) -> np.ndarray:
        """The instruction that had to start before this one found room in the queue."""
        return self.earlier_on_pipe(self.launch.launch.hardware.scalar.queue_depth)

    @cached_property
    def last_to_complete(self) -> np.ndarray:
        """Of the work on this pipe up to here, the instruction that ends last."""
        found, is_work = np.full(len(self.ids), NEVER), self.launch.is_work[self.ids]
        for pipe in range(len(PIPES)):
            at = np.flatnonzero(self.pipes == pipe)
            ends = np.where(is_work[at], self.times.end[at], -1)
            leads = is_work[at] & (ends == np.maximum.accumulate(ends))
            found[at] = np.maximum.accumulate(np.where(leads, at, NEVER))
        return found

    @cached_property
    def scalar_left(self) -> np.ndarray:
        return self.launch.scalar_left(self.core)

    @cached_property
    def contended(self) -> np.ndarray:
        cycles = np.zeros(len(self.ids))
        cycles[self.transfers] = self.times.contended
        return cycles

    @cached_property
    def bank_conflicts(self) -> np.ndarray:
        return np.array([cost.bank_conflicts for cost in self.launch.costs])[self.ids]

    @cached_property
    def freed(self) -> np.ndarray:
        """When the next instruction of the pipe could start."""
        timing, times = self.launch, self.times
        held = times.start + np.array([cost.hold for cost in timing.costs])[self.ids]
        freed = np.where(timing.is_work[self.ids] | timing.holds_nothing[self.ids], held, times.end)
        moved = self.pipes[self.transfers] != 0
        freed[self.transfers[moved]] = times.freed[moved]
        return freed


class PathPart(NamedTuple):
    """The cycles of the critical path that one line spends on one pipe. The launch itself has no line."""

    pipe: str
    site: Site | None
    op: str
    cycles: float


def critical_path(timing: Timing) -> list[PathPart]:
    """From the end of the run, back through whatever held each instruction up. The parts add up to the run's cycles."""
    totals = summed(charge for launch in timing.launches for charge in Walk(launch).run())
    return [PathPart(*key, cycles) for key, cycles in totals.items() if cycles]


def by_pipe(path: list[PathPart]) -> dict[str, float]:
    return summed((part.pipe, part.cycles) for part in path)


def summed(items: Iterable[tuple[_Key, float]]) -> dict[_Key, float]:
    """The total for each key, the largest first."""
    totals: dict[_Key, float] = defaultdict(float)
    for key, cycles in items:
        totals[key] += cycles
    return dict(sorted(totals.items(), key=lambda item: -item[1]))


Move = tuple[Callable[[CoreLog, int], "Move"], CoreLog, int] | None


class Walk:
    """Each method explains one moment in an instruction's life, and returns the moment that caused it."""

    def __init__(self, launch: LaunchTiming) -> None:
        self.launch, self.totals = launch, defaultdict[tuple[str, Site | None, str], float](float)
        self.logs = {core: CoreLog(launch, core) for core in launch.cores}
        self.now = float(launch.begin + launch.cycles)

    def run(self) -> Iterable[tuple[tuple[str, Site | None, str], float]]:
        used = [log for log in self.logs.values() if len(log.ids)]
        if used:
            last = max(used, key=lambda log: log.times.finish)
            self.totals[LAUNCH, None, LAUNCH] += self.now - last.times.finish  # rounding up to a whole cycle
            self.now = last.times.finish
            move: Move = (self.ended, last, int(np.argmax(last.times.end)))
            while move:
                move = move[0](move[1], move[2])
        self.totals[LAUNCH, None, LAUNCH] += self.now - self.launch.begin
        return self.totals.items()

    def charge(self, log: CoreLog, position: int, since: float, pipe: str | None = None) -> None:
        instruction = log.instruction(position)
        op = "issue" if pipe else instruction.name
        if not pipe and isinstance(instruction, ScalarWork):
            op = "tiling" if instruction.kind == "tiling" else instruction.op
        self.totals[f"{log.core.kind}.{pipe or instruction.pipe}", instruction.site, op] += self.now - since
        self.now = float(since)

    def ended(self, log: CoreLog, position: int) -> Move:
        instruction, times = log.instruction(position), log.times
        if self.launch.is_work[log.ids[position]]:
            return self.running(log, position)
        if isinstance(instruction, WaitFlag | VectorCount):
            partner = log.links.counted.get(position, int(log.links.partner[position]))
            return (self.ended, log, partner) if times.end[partner] == self.now else (self.started, log, position)
        if isinstance(instruction, SetFlag | Signal | Barrier):
            cost = self.launch.costs[log.ids[position]]
            self.charge(log, position, self.now - (0 if isinstance(instruction, Signal) else cost.hold + cost.latency))
            return self.drained(log, position)
        meeting = self.launch.links.meetings[log.core][position]
        if self.now == times.start[position]:
            return self.started, log, position
        self.charge(log, position, self.now - meeting_cycles(self.launch.launch.hardware, meeting))
        senders = [(self.logs[core], at) for core, at in meeting.sent.items()]
        if meeting.flag is not None:
            return self.ended, *max(senders, key=lambda sender: sender[0].times.end[sender[1]])
        arrivals = [max(other.times.start[at], other.times.end[:at].max(initial=0)) for other, at in senders]
        return self.drained(*senders[int(np.argmax(arrivals))])

    def drained(self, log: CoreLog, position: int) -> Move:
        """The work before a set, a signal or a barrier became complete now, unless it already was."""
        ends = log.times.end
        if self.now == log.times.start[position]:
            last = NEVER
        elif drains_core(log.instruction(position)):
            last = position - 1
            while ends[last] != self.now:
                last -= 1
        else:
            last = int(log.last_to_complete[position])
        return (self.started, log, position) if last == NEVER else (self.ended, log, last)

    def running(self, log: CoreLog, position: int) -> Move:
        self.charge(log, position, log.times.start[position])
        return self.started, log, position

    def started(self, log: CoreLog, position: int) -> Move:
        previous = int(log.previous[position])
        if log.pipes[position] and previous != NEVER and log.freed[previous] == self.now:
            instruction = log.instruction(previous)
            is_hold = instruction.is_sync and not isinstance(instruction, SetFlag | Signal)
            return self.ended if is_hold else self.running, log, previous
        if log.times.issued[position] < self.now:
            return self.running, log, log.links.follows[position]
        return self.issued, log, position

    def issued(self, log: CoreLog, position: int) -> Move:
        self.charge(log, position, self.now - self.launch.issue_cycles[log.ids[position]], "s")
        if not position:
            return None
        if log.scalar_left[position - 1] < self.now:
            return self.started, log, int(log.gate[position])
        was_held = log.times.issued[position - 1] < self.now
        return self.ended if was_held else self.issued, log, position - 1


class Stall(NamedTuple):
    """Cycles that `pipe` stalled at `site`, as a mean over the cores that use it.

    `what` names the flag, barrier or queue. It waited for the instruction `awaited` at `awaited_site`, if for any.
    """

    pipe: str
    cause: str
    site: Site
    what: str
    awaited: str
    awaited_site: Site | None
    cycles: float

    @property
    def behind(self) -> str:
        return self.awaited and f"{self.awaited} at {self.awaited_site}"


def stalls(timing: Timing) -> list[Stall]:
    """Largest first. For each pipe they add up to its stalled cycles."""
    totals: dict[tuple[str, str, Site, str, str, Site | None], float] = defaultdict(float)
    for launch in timing.launches:
        instructions = launch.launch.instructions
        for core in launch.cores:
            for cause, op, behind, cycles in _charges(launch, core):
                this = instructions[op]
                pipe = "s" if cause == "full queue" else this.pipe
                cause = cause or cause_of(this)
                name, site = ("", None) if behind == NEVER else (instructions[behind].name, instructions[behind].site)
                totals[f"{core.kind}.{pipe}", cause, this.site, waits_at(cause, this), name, site] += cycles
    users = pipe_users(timing)
    found = [Stall(*key, cycles / users[key[0]]) for key, cycles in totals.items()]
    return sorted(found, key=lambda stall: -stall.cycles)


def pipe_users(timing: Timing) -> Counter[str]:
    """How many cores use each pipe, by names such as `cube.mte2`."""
    used = {
        (core, PIPES[pipe])
        for launch in timing.program.launches
        for core, stream in launch.streams.items()
        if len(stream)
        for pipe in (SCALAR, *np.flatnonzero(np.bincount(launch.pipe_index[stream.ids])))
    }
    return Counter(f"{core.kind}.{pipe}" for core, pipe in used)


def cause_of(stalled: Instruction) -> str:
    return _CAUSES.get(type(stalled), "unit flag")


def waits_at(cause: str, instruction: Instruction) -> str:
    """The name of the flag, barrier or queue."""
    if cause == "full queue":
        return f"{instruction.pipe.upper()} queue"
    if isinstance(instruction, WaitFlag):
        return f"{instruction.source.upper()}->{instruction.target.upper()}"
    if isinstance(instruction, VectorCount):
        return "vector count"
    if isinstance(instruction, Barrier):
        return "all pipes" if instruction.drains == "all" else instruction.drains.upper()
    if isinstance(instruction, Wait):
        return f"id {instruction.id}"
    return "between cores" if isinstance(instruction, SyncAll) else "L0C"


class Waits(NamedTuple):
    """The stalls of a core's pipes, at these `positions`: their `cycles`, and the id of the instruction `behind` each.

    `senders` has its core, by position, if that is another. `slowed` has the cycles that each cause added to it.
    """

    positions: np.ndarray
    cycles: np.ndarray
    behind: np.ndarray
    senders: dict[int, CoreId]
    slowed: dict[str, np.ndarray]


def waits(launch: LaunchTiming, core: CoreId) -> Waits:
    log, stalled = CoreLog(launch, core), launch.spent(core)[1]
    at = np.flatnonzero(stalled > 0)
    left, behind = stalled[at], _behind(log, at)
    found = Waits(at, left, np.where(behind == NEVER, NEVER, log.ids[behind]), {}, {})
    for position, meeting in launch.links.meetings[core].items():
        if meeting.flag is not None and meeting.sent and stalled[position] > 0:
            last, sent = max(meeting.sent.items(), key=lambda sender: launch.cores[sender[0]].end[sender[1]])
            found.behind[np.searchsorted(at, position)] = launch.launch.streams[last].ops[sent]
            found.senders[position] = last
    # Where the awaited instruction was itself slowed, that much of the stall goes to what slowed it.
    for cause, delays in (("shared bandwidth", log.contended), ("bank conflict", log.bank_conflicts)):
        found.slowed[cause] = np.minimum(left, np.where(behind == NEVER, 0, delays[behind]))
        left = left - found.slowed[cause]
    return found


def _charges(launch: LaunchTiming, core: CoreId) -> Iterator[tuple[str, int, int, float]]:
    """(cause, the stalled instruction's id, the id of the one behind it, cycles). No cause: the wait's own kind."""
    ids = launch.launch.streams[core].ids
    if not len(ids):
        return
    yield from _by_instruction("full queue", ids, np.full(len(ids), NEVER), launch.queue_stalls(core))
    found = waits(launch, core)
    for cause, cycles in (*found.slowed.items(), ("", found.cycles - sum(found.slowed.values()))):
        yield from _by_instruction(cause, ids[found.positions], found.behind, cycles)


def _behind(log: CoreLog, at: np.ndarray) -> np.ndarray:
    """The work in this core that each stalled instruction waited for."""
    partner = log.links.partner[at]
    behind = log.last_to_complete[np.where(partner == NEVER, at, partner)]
    meetings = log.launch.links.meetings[log.core]
    for number in np.flatnonzero(partner == NEVER).tolist():
        position = int(at[number])
        if position in log.links.follows:
            behind[number] = log.links.follows[position]
        elif position in meetings or log.pipes[position] == 0:
            behind[number] = log.links.counted.get(position, NEVER)
    return behind


def _by_instruction(
    cause: str, ops: np.ndarray, behind: np.ndarray, cycles: np.ndarray
) -> Iterator[tuple[str, int, int, float]]:
    some = cycles > 0
    pairs, inverse = np.unique(ops[some].astype(np.int64) << 32 | (behind[some] + 1), return_inverse=True)
    for pair, total in zip(pairs.tolist(), np.bincount(inverse, cycles[some]).tolist(), strict=True):
        yield cause, pair >> 32, (pair & 0xFFFFFFFF) - 1, total
