"""An order in which a launch's instructions may run. It can be worked out while the streams are still growing."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from enum import Enum, auto
from functools import cache
from itertools import takewhile
from weakref import WeakKeyDictionary

from npusim.hardware.model import Hardware
from npusim.isa.cells import Cells
from npusim.isa.instruction import Instruction
from npusim.isa.program import CoreId, Launch, LocalLinks, Stream, parties
from npusim.isa.scalar import LEAVE_COUNTS, VectorCount
from npusim.isa.sync import CrossFlag, Flag, SetFlag, Signal, SyncAll, Wait, drains_core
from npusim.isa.views import View

Run = tuple[CoreId, int, int]
"""A core, and a range of positions in its stream."""


class Overtaking(Enum):
    """Which instructions may pass an earlier one that waits on another pipe."""

    NONE = auto()
    INDEPENDENT = auto()  # those that share no bytes with it, which is safe before automatic sync
    ANY = auto()


class Schedule:
    """Hands out each instruction once, after all that it waits for.

    When the first core passes a barrier between cores, the others have run all that comes before it.
    """

    def __init__(self, chip: Hardware, instructions: list[Instruction], streams: Mapping[CoreId, Stream]) -> None:
        self.chip, self.instructions, self.launched = chip, instructions, tuple(streams)
        self.cores = {core: _CoreSchedule(self, core, stream) for core, stream in streams.items()}
        self.arrivals: dict[object, Counter[int]] = defaultdict(Counter)  # by channel, then by meeting
        self.events = 0  # grows whenever anything happens
        self.overlap = cache(_overlap)

    def advance(self, core: CoreId, overtaking: Overtaking = Overtaking.NONE) -> list[Run]:
        """What one core can run now."""
        runs = self.cores[core].advance(overtaking)
        self.events += len(runs)
        return runs

    def advance_all(self, rules: Sequence[Overtaking]) -> list[Run] | None:
        """A turn for every core, under the first rule that lets anything happen. None if no rule does."""
        before = self.events
        for rule in rules:
            runs = [run for core in self.cores for run in self.advance(core, rule)]
            if self.events > before:
                return runs
        return None

    def finish(self, rules: Sequence[Overtaking]) -> Iterator[Run]:
        """All that can still run."""
        while (runs := self.advance_all(rules)) is not None:
            yield from runs

    def scalar_is_done(self, core: CoreId) -> bool:
        """Whether the Scalar unit has reached the end of the stream as it stands."""
        mine = self.cores[core]
        return mine.issued == len(mine.stream.ops) and "s" not in mine.queues

    def first_waiting(self, core: CoreId) -> int:
        """The position before which everything has run."""
        mine = self.cores[core]
        return min((queue[0] for queue in mine.queues.values()), default=mine.issued)


class _CoreSchedule:
    """Runs straight through its stream while it can. Only overtaking puts instructions into their pipes' `queues`."""

    def __init__(self, schedule: Schedule, core: CoreId, stream: Stream) -> None:
        self.stream, self.issued = stream, 0
        self.queues: dict[str, deque[int]] = {}  # none is empty
        self._links: LocalLinks | None = None
        self._stops: list[int] = []  # with `_links`, the only positions at which program order can be held up
        self._stuck = set[int]()  # positions that wait for ever under the unit flag
        self._schedule, self._core, self._table = schedule, core, schedule.instructions
        self._gates: dict[int, Callable[[int], bool] | None] = {}  # by id: passes a position if it can
        self._raised = Counter[object]()  # sets less waits
        self._channels: dict[int, tuple[tuple[CoreId, ...], Counter[int]]] = {}  # by id: senders and arrivals
        self._met = Counter[tuple[int, str]]()
        self._numbers: dict[int, int] = {}  # which meeting of its channel a position is, until it has run
        self._arrived_at = -1
        self._beside: list[View | None] = []  # by position, as far as `operands` was asked
        self._places, self._elements = iter(stream.places), iter(stream.elements)

    def skip_flags(self, links: LocalLinks, meetings: Iterable[int]) -> None:
        """The links of a finished stream show which of its waits hold up program order, so no flag needs counting."""
        self._stuck = set(links.stuck)
        self._links, self._stops = links, sorted([*meetings, *links.stuck, *links.early_waits[:1]])

    def advance(self, overtaking: Overtaking) -> list[Run]:
        if overtaking is not Overtaking.NONE:
            self._enqueue()
        runs = self._drain(overtaking) if self.queues else []
        if self.queues:
            return runs
        ops, gates, start = self.stream.ops, self._gates, self.issued
        positions: Iterable[int] = range(start, len(ops))
        if self._links:
            positions = map(self._stops.__getitem__, range(bisect_left(self._stops, start), len(self._stops)))
        for position in positions:
            gate = gates[op] if (op := ops[position]) in gates else self._gate(op)
            if gate and not gate(position):
                self.issued = position
                break
        else:
            self.issued = len(ops)
        if self.issued > start:
            runs.append((self._core, start, self.issued))
        return runs

    def _at(self, position: int) -> Instruction:
        return self._table[self.stream.ops[position]]

    def _enqueue(self) -> None:
        if links := self._links:
            for flag, sets in links.sets.items():
                self._raised[flag] = int((sets < self.issued).sum() - (links.waits[flag] < self.issued).sum())
            self._links = None
        for position in range(self.issued, len(self.stream)):
            instruction = self._at(position)
            self.queues.setdefault(instruction.pipe, deque()).append(position)
            if isinstance(instruction, CrossFlag | SyncAll):
                self._meeting(position)  # they are numbered in the order of issue
        self.issued = len(self.stream)

    def _drain(self, overtaking: Overtaking) -> list[Run]:
        runs: list[Run] = []
        while True:
            heads = sorted(queue[0] for queue in self.queues.values())
            for position in heads[:1] if overtaking is Overtaking.NONE else heads:
                gate = self._gates[op] if (op := self.stream.ops[position]) in self._gates else self._gate(op)
                if (position == heads[0] or self._may_overtake(position, overtaking)) and (not gate or gate(position)):
                    break
            else:
                return runs
            pipe = self._table[op].pipe
            self.queues[pipe].popleft()
            if not self.queues[pipe]:
                del self.queues[pipe]
            start = runs.pop()[1] if runs and runs[-1][2] == position else position
            runs.append((self._core, start, position + 1))

    def _may_overtake(self, position: int, overtaking: Overtaking) -> bool:
        this = self._at(position)
        if drains_core(this) or ("s" in self.queues and self.queues["s"][0] < position):
            return False
        if isinstance(this, VectorCount) and any(self._at(p).op in LEAVE_COUNTS for p in self._waiting(position)):
            return False
        if this.unit_flag and any(
            self._at(p).unit_flag == 3 and self._conflict(p, position) for p in self._waiting(position)
        ):
            return False
        if overtaking is Overtaking.ANY or this.is_sync:
            return True
        return not any(self._conflict(earlier, position) for earlier in self._waiting(position))

    def _waiting(self, before: int) -> Iterator[int]:
        for queue in self.queues.values():
            yield from takewhile(before.__gt__, queue)

    def _conflict(self, one: int, other: int) -> bool:
        return any(
            self._schedule.overlap(written, used)
            for writer, user in ((one, other), (other, one))
            for written in self.operands(writer)[1]
            for views in self.operands(user)
            for used in views
        )

    def operands(self, position: int) -> tuple[list[View], list[View]]:
        """What the instruction at a position reads and what it changes, where they truly lie."""
        while len(self._beside) <= position:
            each = self._at(len(self._beside))
            self._beside.append(next(self._elements) if each.element_beside else each.gm and next(self._places))
        this, place = self._at(position), self._beside[position]
        reads, writes = (
            [place if place and (view.space == "gm" or this.element_beside) else view for view in views]
            for views in (this.reads, (*this.writes, *this.spoils))
        )
        return reads, writes

    def _gate(self, op: int) -> Callable[[int], bool] | None:
        instruction, raised = self._table[op], self._raised
        gate: Callable[[int], bool] | None = None
        if isinstance(instruction, Flag):
            flag, change = instruction.flag, 1 if isinstance(instruction, SetFlag) else -1

            def gate(position: int) -> bool:
                if (count := raised[flag] + change) >= 0:
                    raised[flag] = count
                return count >= 0

        elif isinstance(instruction, CrossFlag | SyncAll):
            gate = self._meet
        elif instruction.unit_flag and self._stuck:
            gate = lambda position: position not in self._stuck  # noqa: E731
        self._gates[op] = gate
        return gate

    def _meeting(self, position: int) -> tuple[tuple[CoreId, ...], Counter[int], int]:
        op, schedule = self.stream.ops[position], self._schedule
        instruction = self._table[op]
        if op not in self._channels:
            senders, receivers = parties(schedule.chip, schedule.launched, instruction, self._core)
            flag = instruction.id if isinstance(instruction, CrossFlag) else None
            self._channels[op] = senders, schedule.arrivals[senders, receivers, flag]
        senders, arrivals = self._channels[op]
        if position not in self._numbers:
            self._met[id(arrivals), instruction.op] += 1
            self._numbers[position] = self._met[id(arrivals), instruction.op]
        return senders, arrivals, self._numbers[position]

    def _meet(self, position: int) -> bool:
        instruction, (senders, arrivals, number) = self._at(position), self._meeting(position)
        if not isinstance(instruction, Wait) and self._arrived_at != position:
            self._arrived_at = position
            arrivals[number] += self._core in senders
            self._schedule.events += 1
        if passes := isinstance(instruction, Signal) or arrivals[number] == len(senders):
            del self._numbers[position]
        return passes


def _overlap(one: View, other: View) -> bool:
    cells = Cells([one, other])
    return not set(cells.of[one]).isdisjoint(cells.of[other])


_orders = WeakKeyDictionary[Launch, tuple[list[Run], dict[CoreId, int]]]()


def _scheduled(launch: Launch) -> tuple[list[Run], dict[CoreId, int]]:
    if launch not in _orders:
        schedule = Schedule(launch.hardware, launch.instructions, launch.streams)
        for core, each in schedule.cores.items():
            each.skip_flags(launch.links.local[core], launch.links.meetings[core])
        runs = list(schedule.finish((Overtaking.NONE, Overtaking.ANY)))
        _orders[launch] = runs, {core: schedule.first_waiting(core) for core in launch.streams}
    return _orders[launch]


def execution_order(launch: Launch) -> list[Run]:
    """Each instruction after all that it waits for, in program order where it can be. What would hang is left out."""
    return _scheduled(launch)[0]


def hangs(launch: Launch) -> bool:
    """Whether some wait is never answered, however deep the queues are."""
    return sum(_scheduled(launch)[1].values()) < launch.instruction_count


def until_it_hangs(launch: Launch) -> Launch:
    """The longest start of each stream with which the launch does not hang."""
    while hangs(launch):
        launch = launch.cut(_scheduled(launch)[1])
    return launch
