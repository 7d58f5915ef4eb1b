"""The units of one core, as SimPy processes.

Each unit keeps its own clock and runs ahead of the simulation's. It yields only to wait for a time that another unit
has yet to work out, or to take its turn at the shared memory. The times are those of one event for each instruction.
"""

from __future__ import annotations

from array import array
from bisect import bisect_left
from collections.abc import Generator
from typing import Any

import numpy as np
from simpy import Environment, Event

from npusim.isa.instruction import PIPES, SCALAR
from npusim.isa.links import Meeting
from npusim.isa.program import CoreId, Stream
from npusim.timing.memory import SharedMemory
from npusim.timing.record import CoreTimes
from npusim.timing.steps import BARRIER, FOLLOW, MEET_ALL, OWN, SET, SIGNAL, TRANSFER, WAIT, WORK, Steps

UNKNOWN = -1.0
Process = Generator[Event, Any, None]


class Turn(Event):
    """A unit's turn at the shared memory. Turns at one time go in the order of `rank`, after all other events."""

    def __init__(self, env: Environment, time: float, rank: int) -> None:
        self.env, self.callbacks, self._ok, self._value = env, [], True, None
        env.schedule(self, rank, time - env.now)  # type: ignore[arg-type]


class WakeUp(Event):
    """What a blocked unit waits for. It blocks so often that it keeps one of these, and uses it again."""

    def __init__(self, env: Environment) -> None:
        self.env, self.callbacks, self._ok, self._value = env, [], True, None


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
        steps: Steps,
        meetings: dict[int, Meeting],
        rendezvous: dict[Meeting, Rendezvous],
        memory: SharedMemory,
        begin: float,
    ) -> None:
        self.env, self.core, self.stream, self.steps, self.memory, self.begin = env, core, stream, steps, memory, begin
        self.meetings = {position: rendezvous[meeting] for position, meeting in meetings.items()}
        self.rank = 2 + number * len(PIPES)
        self.issued, self.start, self.end = (array("d", [UNKNOWN]) * (len(stream) + 2) for _ in range(3))
        self.start[-1] = begin
        self.freed, self.hit_bytes, self.contended = (array("d", [0]) * len(stream.places) for _ in range(3))
        self.blocked: dict[int, tuple[array[float], int, Event]] = {}
        self._wake_ups = [WakeUp(env) for _ in PIPES]
        self.processes = [env.process(self._scalar())]
        self.processes += [env.process(self._pipe(pipe)) for pipe in steps.pipes if pipe != SCALAR]

    def times(self) -> CoreTimes:
        by_position = (np.frombuffer(times)[:-2] for times in (self.issued, self.start, self.end))
        return CoreTimes(self.begin, *by_position, *map(np.frombuffer, (self.freed, self.hit_bytes, self.contended)))

    def _hand_over(self) -> None:
        """Wake a unit that can go on. The Scalar unit comes last, so that it finds its queues empty."""
        blocked = self.blocked
        for pipe, (times, position, event) in blocked.items():
            if times[position] >= 0 and pipe:
                del blocked[pipe]
                self.env.schedule(event)
                return
        waiting = blocked.get(SCALAR)
        if waiting and waiting[0][waiting[1]] >= 0:
            del blocked[SCALAR]
            self.env.schedule(waiting[2])

    def _until_known(self, pipe: int, times: array[float], position: int) -> Event:
        self._hand_over()
        event = self._wake_ups[pipe]
        event.callbacks = []
        self.blocked[pipe] = times, position, event
        return event

    def _meet(self, position: int) -> Generator[Event, Any, float]:
        rendezvous = self.meetings[position]
        if rendezvous.expected:
            self._hand_over()
            yield rendezvous.event
        return rendezvous.time

    def _scalar(self) -> Process:
        """Issue in order. An instruction needs room in its pipe's queue, and one full queue holds up all."""
        issued, start, end, links = self.issued, self.start, self.end, self.steps.links
        own = iter(self.steps.pipes.get(SCALAR, ((), ()))[1])
        now, drained = self.begin, 0
        for position, (gate, cycles) in enumerate(zip(self.steps.gates, self.steps.issue, strict=True)):
            if gate != OWN:
                room = start[gate]
                if room > now:
                    now = room
                elif room < 0:
                    yield self._until_known(SCALAR, start, gate)
                    now = max(now, start[gate])
                issued[position] = now = now + cycles
                continue
            issued[position] = start[position] = now = now + cycles
            kind, hold, latency = next(own)
            if kind == WORK:
                now += hold
            elif kind == SET:
                end[position] = now + latency
                continue
            elif kind == WAIT:
                if end[links[position]] < 0:
                    yield self._until_known(SCALAR, end, links[position])
                now = max(now, end[links[position]])
            elif kind == SIGNAL:
                self.meetings[position].arrive(now)
            else:
                if kind in (BARRIER, MEET_ALL):
                    yield from self._drain(position)
                    now, drained = max(now, *end[drained:position], 0) + hold, position
                if kind == MEET_ALL:
                    self.meetings[position].arrive(now)
                if kind != BARRIER:
                    now = max(now, (yield from self._meet(position)))
            end[position] = now
        self._hand_over()

    def _drain(self, position: int) -> Process:
        for positions, _ in self.steps.pipes.values():
            earlier = bisect_left(positions, position)
            if earlier and self.end[positions[earlier - 1]] < 0:
                yield self._until_known(SCALAR, self.end, positions[earlier - 1])

    def _pipe(self, pipe: int) -> Process:
        """Start instructions in order. The next may start before the last is complete."""
        issued, start, end, links = self.issued, self.start, self.end, self.steps.links
        free = complete = self.begin
        for position, (kind, hold, latency) in zip(*self.steps.pipes[pipe], strict=True):
            now = issued[position]
            if now < free:
                if now < 0:
                    yield self._until_known(pipe, issued, position)
                    now = max(free, issued[position])
                else:
                    now = free
            if kind == WORK:
                start[position] = now
                free = now + hold
                end[position] = now = free + latency
                if now > complete:
                    complete = now
            elif kind == WAIT:
                start[position] = now
                free = end[links[position]]
                if free < now:
                    if free < 0:
                        yield self._until_known(pipe, end, links[position])
                        free = max(now, end[links[position]])
                    else:
                        free = now
                end[position] = free
            elif kind == SET:
                start[position] = free = now
                end[position] = (now if now > complete else complete) + latency
            elif kind == TRANSFER:
                start[position], number = now, links[position]
                self._hand_over()
                yield Turn(self.env, now, self.rank + pipe)
                free, now, self.hit_bytes[number], self.contended[number] = self.memory.transfer(
                    hold, self.stream.places[number], now
                )
                self.freed[number], end[position] = free, now
                if now > complete:
                    complete = now
            elif kind == BARRIER:
                start[position] = now
                end[position] = free = max(now, complete) + hold
            elif kind == FOLLOW:
                awaited, lead = hold, latency
                if end[awaited] < 0:
                    yield self._until_known(pipe, end, awaited)
                free = max(now, start[awaited], end[awaited] - lead)
            elif kind == SIGNAL:
                start[position] = free = now
                end[position] = max(now, complete)
                self.meetings[position].arrive(end[position])
            else:
                start[position] = now
                end[position] = free = max(now, (yield from self._meet(position)))
        self._hand_over()
