"""The units of one core, as SimPy processes.

Each unit keeps its own clock and runs ahead of the simulation's. It yields only to wait for a time that another unit
has yet to work out, or to take its turn at the shared memory. The times are those of one event for each instruction.
"""

from __future__ import annotations

from array import array
from bisect import bisect_left
from collections.abc import Callable, Generator
from math import inf
from sys import float_info
from typing import Any

import numpy as np
from simpy import Environment, Event

from npusim.hardware.model import Hardware
from npusim.isa.cube import Mmad
from npusim.isa.instruction import PIPES, SCALAR, Cost, Instruction
from npusim.isa.layouts import FRACTAL
from npusim.isa.program import NEVER, CoreId, Launch, LocalLinks, Meeting, Stream
from npusim.isa.scalar import VectorCount
from npusim.isa.sync import Barrier, SetFlag, Signal, SyncAll, Wait, WaitFlag
from npusim.timing.memory import SharedMemory
from npusim.timing.record import CoreTimes, Issuing, on_tick

WORK, WAIT, SET, TRANSFER, BARRIER, FOLLOW, SIGNAL, MEET, MEET_ALL = range(9)
Entry = tuple[int, Any, Any]
"""What a unit finds in its queue: a kind, and two figures, usually an instruction's hold and latency."""

OWN = -2
"""In place of a gate: the Scalar unit runs this instruction itself."""

_KINDS: dict[type, int] = {
    WaitFlag: WAIT,
    SetFlag: SET,
    Barrier: BARRIER,
    Signal: SIGNAL,
    Wait: MEET,
    SyncAll: MEET_ALL,
}
_KINDS[VectorCount] = WAIT


def entry_of(instruction: Instruction, cost: Cost, route: Callable[[Any], Any]) -> Entry:
    if instruction.pipe != "s" and instruction.gm is not None:
        return TRANSFER, route(instruction), None
    return _KINDS.get(type(instruction), WORK), cost.hold, cost.latency


def issue_cycles(chip: Hardware, instruction: Instruction) -> float:
    if instruction.is_sync:
        return on_tick(chip.scalar.sync_issue_cycles)
    own_work = chip.scalar.work.get(instruction.pipe, 0)
    return 0.0 if instruction.pipe == "s" else on_tick(chip.scalar.issue_cycles + own_work)


def unit_flag_lead(instruction: Instruction, cost: Cost, awaited: Cost) -> float:
    """How long before the other's end an instruction can start, if it is to stay one L0C block behind."""
    tile = instruction.writes[0] if isinstance(instruction, Mmad) else instruction.reads[0]
    blocks = max(1, tile.size // FRACTAL**2)
    # FixPipe has emptied a block once it has read it, long before the data lands.
    return on_tick(cost.hold - cost.hold / blocks) + (awaited.latency if isinstance(instruction, Mmad) else 0)


def _integers(values: np.ndarray) -> array[int]:
    return array("i", values.astype(np.intc).tobytes())


class PipeQueues:
    """For each pipe, positions and their entries. For the Scalar unit, each position's `gates` and `issue` cycles.

    A gate is the instruction one queue depth earlier on the same pipe, which must start before this one can be issued.
    `links` gives a wait's set, and a transfer's number among the stream's places.
    """

    def __init__(
        self,
        launch: Launch,
        stream: Stream,
        local: LocalLinks,
        table: np.ndarray,
        costs: list[Cost],
        issue: np.ndarray,
    ) -> None:
        ids, depth = stream.ids, launch.hardware.scalar.queue_depth
        pipes = launch.pipe_index[ids]
        gates = np.full(len(ids), -1)  # the times have a last entry that stands for the launch
        self.pipes: dict[int, tuple[array[int], list[Entry]]] = {}
        for pipe in np.flatnonzero(np.bincount(pipes)).tolist():
            at = np.flatnonzero(pipes == pipe)
            gates[at[depth:]] = at[:-depth] if len(at) > depth else []
            entries = table[ids[at]]
            if following := [p for p in local.follows if pipes[p] == pipe]:
                follows = np.fromiter(
                    (self._follow(launch, stream, costs, p, local.follows[p]) for p in following), object
                )
                where = np.searchsorted(at, following)
                at, entries = np.insert(at, where, following), np.insert(entries, where, follows)
            self.pipes[pipe] = _integers(at), entries.tolist()
        gates[pipes == PIPES.index("s")] = OWN
        self.gates = _integers(gates)
        own = np.flatnonzero(pipes[:-1] == SCALAR)
        self.holding = own[~np.array([isinstance(each, SetFlag) for each in launch.instructions], bool)[ids[own]]]
        self.issue = array("f", issue.astype(np.float32)[ids].tobytes())  # exact, as they are whole ticks
        links = local.partner.copy()
        links[links == NEVER] = len(ids)  # and one more, which never comes
        links[list(local.counted)] = list(local.counted.values())
        links[launch.gm_positions(stream)] = np.arange(len(stream.places))
        self.links = memoryview(_integers(links))

    @staticmethod
    def _follow(launch: Launch, stream: Stream, costs: list[Cost], position: int, awaited: int) -> Entry:
        if awaited == NEVER:
            return FOLLOW, len(stream), 0
        op = stream.ops[position]
        return FOLLOW, awaited, unit_flag_lead(launch.instructions[op], costs[op], costs[stream.ops[awaited]])


UNKNOWN = -inf
"""A time that is not yet worked out. An instruction that waits in its queue has the start `-1 - when it was issued`."""
_QUEUED = -float_info.max
"""The least such start."""
Process = Generator[Event, Any, None]
Times = Any


def _unknown_times(count: int) -> Times:
    """A memoryview, which stores a float twice as fast as its array does."""
    return memoryview(array("d", [UNKNOWN]) * count)


class MemoryTurn(Event):
    """A unit's turns at the shared memory. Turns at one time go in the order of `rank`, after all other events."""

    def __init__(self, env: Environment, rank: int) -> None:
        self.env, self.rank, self._ok, self._value = env, rank, True, None

    def at(self, time: float) -> MemoryTurn:
        self.callbacks, env = [], self.env
        env.schedule(self, self.rank, time - env._now)  # type: ignore[arg-type]
        return self


class WakeUp(Event):
    """What a blocked unit waits for, again and again: that `times[position]` is `least` or more.

    It is never scheduled. The unit that wakes it moves its callback to the event in hand, which saves SimPy a step.
    """

    def __init__(self, env: Environment) -> None:
        self.env, self.callbacks, self._ok, self._value = env, [], True, None
        self.times: Times = None
        self.position, self.least = 0, 0.0


class Rendezvous:
    """A meeting of cores, in time."""

    def __init__(self, env: Environment, senders: int, delay: float) -> None:
        self.event, self.expected, self.delay, self.time = Event(env), senders, delay, 0.0

    def arrive(self, time: float) -> None:
        self.time = max(self.time, time + self.delay)
        self.expected -= 1
        if not self.expected:
            self.event.succeed()


class CoreUnits:
    """One core's processes, and the times that they fill in."""

    def __init__(
        self,
        env: Environment,
        core: CoreId,
        number: int,
        stream: Stream,
        queues: PipeQueues,
        meetings: dict[int, Meeting],
        rendezvous: dict[Meeting, Rendezvous],
        memory: SharedMemory,
        begin: float,
    ) -> None:
        self.env, self.core, self.stream, self.queues, self.memory, self.begin = (
            env,
            core,
            stream,
            queues,
            memory,
            begin,
        )
        self.meetings = {position: rendezvous[meeting] for position, meeting in meetings.items()}
        self.rank = 2 + number * len(PIPES)
        self.start, self.end = (_unknown_times(len(stream) + 2) for _ in range(2))
        self.start[-1] = begin
        self.freed, self.hit_bytes, self.contended = (array("d", [0]) * len(stream.places) for _ in range(3))
        pipes = [pipe for pipe in queues.pipes if pipe != SCALAR]
        # The Scalar unit is woken last, so that it finds its queues empty.
        *wake_ups, last = self._wake_ups = [WakeUp(env) for _ in range(len(pipes) + 1)]
        units = {SCALAR: self._scalar(last)} | dict(zip(pipes, map(self._pipe, pipes, wake_ups), strict=True))
        self.processes = [env.process(unit) for unit in units.values()]
        self._starts = {pipe: process.target.callbacks for pipe, process in zip(units, self.processes, strict=True)}
        self._resumed = self._starts[SCALAR]  # the callbacks of the event that this core is running in

    def times(self) -> CoreTimes:
        start, end = (np.frombuffer(times)[:-2] for times in (self.start, self.end))
        if any(process.is_alive for process in self.processes):
            start, end = np.where(start < 0, -1.0, start), np.maximum(end, -1.0)
        freed, hit_bytes, contended = map(np.frombuffer, (self.freed, self.hit_bytes, self.contended))
        queues = self.queues
        issuing = Issuing(np.frombuffer(queues.issue, np.float32), np.frombuffer(queues.gates, np.intc), queues.holding)
        return CoreTimes(self.begin, issuing, start, end, freed, hit_bytes, contended)

    def _hand_over(self, blocked: Any = None, times: Times = None, position: int = 0, least: float = 0.0) -> Event:
        """Wake a unit that can go on. One that is `blocked` until `times[position]` is known yields the result."""
        for other in self._wake_ups:
            if other.callbacks and other.times[other.position] >= other.least:
                self._resumed.append(other.callbacks.pop())
                break
        if blocked:
            blocked.times, blocked.position, blocked.least = times, position, least
        return blocked

    def _meet(self, position: int) -> Generator[Event, Any, float]:
        rendezvous = self.meetings[position]
        if rendezvous.expected:
            self._hand_over()
            resumed = rendezvous.event.callbacks
            yield rendezvous.event
            self._resumed = resumed
        return rendezvous.time

    def _scalar(self, wake_up: WakeUp) -> Process:
        """Issue in order. An instruction needs room in its pipe's queue, and one full queue holds up all."""
        start, end, links = self.start, self.end, self.queues.links
        own = iter(self.queues.pipes.get(SCALAR, ((), ()))[1])
        now, drained, self._resumed = self.begin, 0, self._starts[SCALAR]
        for position, gate, cycles in zip(range(len(self.stream)), self.queues.gates, self.queues.issue, strict=True):
            if gate != OWN:
                room = start[gate]
                if room > now:
                    now = room
                elif room < 0.0:
                    yield self._hand_over(wake_up, start, gate)
                    if (room := start[gate]) > now:
                        now = room
                now += cycles
                start[position] = -1.0 - now
                continue
            start[position] = now = now + cycles
            kind, hold, latency = next(own)
            if kind == WORK:
                now += hold
            elif kind == SET:
                end[position] = now + latency
                continue
            elif kind == WAIT:
                if end[links[position]] < 0:
                    yield self._hand_over(wake_up, end, links[position])
                now = max(now, end[links[position]])
            elif kind == SIGNAL:
                self.meetings[position].arrive(now)
            else:
                if kind in (BARRIER, MEET_ALL):
                    yield from self._drain(wake_up, position)
                    now, drained = max(now, *end[drained:position], 0) + hold, position
                if kind == MEET_ALL:
                    self.meetings[position].arrive(now)
                if kind != BARRIER:
                    now = max(now, (yield from self._meet(position)))
            end[position] = now
        self._hand_over()

    def _drain(self, wake_up: WakeUp, position: int) -> Process:
        for positions, _ in self.queues.pipes.values():
            earlier = bisect_left(positions, position)
            if earlier and self.end[positions[earlier - 1]] < 0:
                yield self._hand_over(wake_up, self.end, positions[earlier - 1])

    def _pipe(self, pipe: int, wake_up: WakeUp) -> Process:
        """Start instructions in order. The next may start before the last is complete."""
        start, end, links = self.start, self.end, self.queues.links
        free = complete = self.begin
        turn = MemoryTurn(self.env, self.rank + pipe)
        self._resumed, places, transfer = self._starts[pipe], self.stream.places, self.memory.transfer
        for position, (kind, hold, latency) in zip(*self.queues.pipes[pipe], strict=True):
            now = -1.0 - start[position]
            if now < free:
                now = free
            elif now == inf:
                yield self._hand_over(wake_up, start, position, _QUEUED)
                if (now := -1.0 - start[position]) < free:
                    now = free
            if kind == WAIT:
                start[position] = now
                free = end[links[position]]
                if free < now:
                    if free < 0.0:
                        yield self._hand_over(wake_up, end, links[position])
                        if (free := end[links[position]]) < now:
                            free = now
                    else:
                        free = now
                end[position] = free
            elif kind == SET:
                start[position] = free = now
                end[position] = (now if now > complete else complete) + latency
            elif kind == WORK:
                start[position] = now
                free = now + hold
                end[position] = now = free + latency
                if now > complete:
                    complete = now
            elif kind == TRANSFER:
                start[position], number = now, links[position]
                self._hand_over()
                resumed = turn.at(now).callbacks
                yield turn
                self._resumed = resumed
                free, now, self.hit_bytes[number], self.contended[number] = transfer(hold, places[number], now)
                self.freed[number], end[position] = free, now
                if now > complete:
                    complete = now
            elif kind == BARRIER:
                start[position] = now
                end[position] = free = (now if now > complete else complete) + hold
            elif kind == FOLLOW:
                awaited, lead = hold, latency
                if end[awaited] < 0:
                    yield self._hand_over(wake_up, end, awaited)
                free = max(now, start[awaited], end[awaited] - lead)
            elif kind == SIGNAL:
                start[position] = free = now
                end[position] = max(now, complete)
                self.meetings[position].arrive(end[position])
            else:
                start[position] = now
                end[position] = free = max(now, (yield from self._meet(position)))
        self._hand_over()
