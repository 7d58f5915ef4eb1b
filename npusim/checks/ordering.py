"""What is sure to be complete when an instruction starts, whatever the timing.

Flags and barriers order whole prefixes of a pipe's work, so a vector clock with one position for each pipe says it all.
Clocks within a core are worked out once for each distinct stream. What other cores add is kept apart, at the waits.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from npusim.isa.instruction import PIPES, SCALAR
from npusim.isa.program import CoreId, Launch, LocalLinks, Meeting, Stream
from npusim.isa.scalar import landings
from npusim.isa.schedule import execution_order
from npusim.isa.sync import Barrier, WaitFlag, drains_core

Clock = tuple[int, ...]
"""For each pipe, the position up to which its work is complete. For S that is its issue, and `_ACCESSES` has its loads
and stores, which later instructions can overtake."""

_ACCESSES, _LANES = len(PIPES), len(PIPES) + 1
_NOTHING: Clock = (-1,) * _LANES


def _through(clock: Clock, pipe: int, position: int) -> list[int]:
    """The clock once a pipe has reached a position, which the Scalar unit must have reached to issue it."""
    reached = list(clock)
    reached[pipe], reached[SCALAR] = position, max(position, clock[SCALAR])
    if pipe == SCALAR:
        reached[_ACCESSES] = position
    return reached


class LocalOrder:
    """The order that a stream's own flags and barriers give. `visits` lists its positions in one possible order."""

    def __init__(self, launch: Launch, stream: Stream, links: LocalLinks, visits: Sequence[int]) -> None:
        self.visits, self.cores = visits, list[CoreId]()
        ids = stream.ids
        self.pipes: list[int] = launch.pipe_index[ids].tolist()
        self._landings = landings(launch.instructions, ids)
        self.clocks = clocks = [_NOTHING] * len(ids)
        used = {op: launch.instructions[op] for op in set(stream.ops)}
        waits = {op for op, instruction in used.items() if isinstance(instruction, WaitFlag)}
        barriers = {
            op for op, instruction in used.items() if isinstance(instruction, Barrier) or drains_core(instruction)
        }

        # Each instruction inherits the clock of the last wait or barrier that held up its issue.
        holds_issue = np.isin(ids, [op for op in waits | barriers if used[op].pipe == "s"])
        gates = np.maximum.accumulate(np.where(holds_issue, np.arange(len(ids)), -1)).tolist()
        ops, pipes, partner = stream.ops, self.pipes, links.partner.tolist()
        latest, last_gate = [_NOTHING] * len(PIPES), [-1] * len(PIPES)
        for position in visits:
            pipe = pipes[position]
            clock = latest[pipe]
            if pipe != SCALAR and gates[position] != last_gate[pipe]:
                last_gate[pipe] = gate = gates[position]
                clock = tuple(map(max, clock, clocks[gate]))
            if ops[position] in waits:
                taken = partner[position]
                clock = tuple(map(max, clock, _through(clocks[taken], pipes[taken], taken)))
            elif ops[position] in barriers:
                clock = (position,) * _LANES if pipe == SCALAR else tuple(_through(clock, pipe, position))
            clocks[position] = latest[pipe] = clock

    def precedes(self, first: int, second: int) -> bool:
        if first in self._landings:
            return self._landings[first] <= second or self.is_complete(first, self.clocks[second])
        pipe = self.pipes[first]
        return first <= self.clocks[second][pipe] or (pipe == SCALAR and first < second)

    def is_complete(self, position: int, clock: Sequence[int] | np.ndarray, seat: int = 0) -> bool:
        """By a clock in which this stream's lanes start at `seat`."""
        if position in self._landings:
            return position <= clock[seat + _ACCESSES] or self._landings[position] <= clock[seat + SCALAR]
        return position <= clock[seat + self.pipes[position]]


class _ChipClock(NamedTuple):
    """A clock over all cores. Most flags stay within a group, so the rest of the chip is shared and seldom copied."""

    near: Clock  # the pipes of one group's cores
    far: np.ndarray  # the same for every group, as of the last meeting between groups

    def join(self, other: _ChipClock) -> _ChipClock:
        return _ChipClock(tuple(map(max, self.near, other.near)), _later(self.far, other.far))


def _later(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    if one is other or (one <= other).all():
        return other
    return one if (other <= one).all() else np.maximum(one, other)


class Ordering:
    """Happens-before for one launch, which must be free of deadlock."""

    def __init__(self, launch: Launch) -> None:
        self.launch, self.links = launch, launch.links
        self.runs = execution_order(launch)
        self.local = dict(self._local_orders())
        groups: dict[int, list[CoreId]] = defaultdict(list)
        for core in launch.streams:
            groups[core.group(launch.hardware)].append(core)
        self._seat = {c: (g, i * _LANES) for g, cores in enumerate(groups.values()) for i, c in enumerate(cores)}
        width = _LANES * max(map(len, groups.values()), default=0)
        self._start = _ChipClock((-1,) * width, np.full((len(groups), width), -1, np.intc))
        self._heard: dict[CoreId, dict[int, tuple[list[int], list[_ChipClock]]]] = {core: {} for core in launch.streams}
        self._meetings: dict[Meeting, _ChipClock] = {}
        self._follow_meetings()

    def precedes(self, core: CoreId, position: int, other: CoreId, other_position: int) -> bool:
        """Whether the first instruction is always complete before the second starts."""
        if core == other and self.local[core].precedes(position, other_position):
            return True
        local = self.local[other]
        reached = _through(local.clocks[other_position], local.pipes[other_position], other_position - 1)
        return any(self._covers(clock, other, core, position) for clock in self._heard_by(other, reached))

    def precedes_meeting(self, core: CoreId, position: int, meeting: Meeting) -> bool:
        """Whether an instruction is always complete before the last sender arrives."""
        return self._covers(self._clock_of(meeting), meeting.senders[0], core, position)

    def hears_others(self, core: CoreId) -> bool:
        return bool(self._heard[core])

    def _local_orders(self) -> Iterator[tuple[CoreId, LocalOrder]]:
        ranges: dict[CoreId, list[range]] = {core: [] for core in self.launch.streams}
        for core, start, stop in self.runs:
            mine = ranges[core]
            mine.append(range(mine.pop().start if mine and mine[-1].stop == start else start, stop))
        shared: dict[tuple[object, ...], LocalOrder] = {}
        for core, stream in self.launch.streams.items():
            key = (id(stream.ops), *ranges[core])
            if key not in shared:
                visits = ranges[core][0] if len(ranges[core]) == 1 else [p for part in ranges[core] for p in part]
                shared[key] = LocalOrder(self.launch, stream, self.links.local[core], visits)
            shared[key].cores.append(core)
            yield core, shared[key]

    def _follow_meetings(self) -> None:
        meetings = self.links.meetings
        waits = {core: [p for p, m in met.items() if m.received.get(core) == p] for core, met in meetings.items()}
        for core, start, stop in self.runs:
            group, mine = self._seat[core][0], waits[core]
            for position in mine[bisect_left(mine, start) : bisect_left(mine, stop)]:
                meeting = meetings[core][position]
                clock = self._clock_of(meeting)
                if self._spans_groups(meeting):
                    clock = _ChipClock(tuple(clock.far[group].tolist()), clock.far)
                positions, clocks = self._heard[core].setdefault(self.local[core].pipes[position], ([], []))
                clocks.append(clocks[-1].join(clock) if clocks else clock)
                positions.append(position)

    def _spans_groups(self, meeting: Meeting) -> bool:
        senders = meeting.senders
        return any(self._seat[core][0] != self._seat[senders[0]][0] for core in reversed(senders))

    def _clock_of(self, meeting: Meeting) -> _ChipClock:
        """All that is complete when a meeting happens. `near` is for its first sender's group."""
        if meeting not in self._meetings:
            arrivals = {core: self._arrival(core, at, meeting.flag is None) for core, at in meeting.sent.items()}
            clock, *others = arrivals.values()
            if self._spans_groups(meeting):
                far = np.maximum.reduce(list({id(each.far): each.far for each in arrivals.values()}.values())).copy()
                for core, arrival in arrivals.items():
                    row = far[self._seat[core][0]]
                    np.maximum(row, arrival.near, out=row)
                clock = _ChipClock(tuple(far[self._seat[meeting.senders[0]][0]].tolist()), far)
            else:
                for other in others:
                    clock = clock.join(other)
            self._meetings[meeting] = clock
        return self._meetings[meeting]

    def _arrival(self, core: CoreId, position: int, drains: bool) -> _ChipClock:
        local, seat = self.local[core], self._seat[core][1]
        own = [position - 1] * _LANES if drains else _through(local.clocks[position], local.pipes[position], position)
        near, far = self._start
        clock = _ChipClock((*near[:seat], *own, *near[seat + _LANES :]), far)
        for heard in self._heard_by(core, own):
            clock = (
                _ChipClock(tuple(map(max, clock.near, heard.near)), heard.far)
                if clock.far is far
                else clock.join(heard)
            )
        return clock

    def _heard_by(self, core: CoreId, reached: Sequence[int]) -> Iterator[_ChipClock]:
        """What each of a core's pipes has learnt from other cores, by the position that it is known to have reached."""
        for pipe, (positions, clocks) in self._heard[core].items():
            if passed := bisect_right(positions, reached[pipe]):
                yield clocks[passed - 1]

    def _covers(self, clock: _ChipClock, holder: CoreId, core: CoreId, position: int) -> bool:
        group, seat = self._seat[core]
        known = clock.near if group == self._seat[holder][0] else clock.far[group]
        return bool(self.local[core].is_complete(position, known, seat))
