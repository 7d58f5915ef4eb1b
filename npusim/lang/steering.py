"""Tracing the cores of a launch side by side, so that each can wait for a value that it or another one computes.

Every core's body is a greenlet. It runs to its end, unless it asks for a value: the instructions so far are then
computed, and if they wait for another core, that one is traced in the meantime.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from contextvars import copy_context
from typing import Protocol

import numpy as np
from greenlet import getcurrent, greenlet

from npusim.errors import NpusimError, Site, error, located
from npusim.hardware.model import Hardware
from npusim.isa.instruction import Instruction, Register
from npusim.isa.program import CoreId, Stream
from npusim.isa.schedule import Overtaking, Run, Schedule
from npusim.isa.sync import CrossFlag, SyncAll
from npusim.isa.views import View
from npusim.lang.budget import Amount, Budget

_FIRST_POLL = 256
"""A core is looked at for polling at this request, and at each doubling of it."""
_POLL_WINDOW = 512
"""How many of its last instructions are searched for a repeated read of GM."""


class Values(Protocol):
    """The values of a launch that is being traced. Computing them leaves the run's GM as it was."""

    work: int

    def run(self, runs: Iterable[Run], progress: Callable[[int], None]) -> None: ...

    def register(self, core: CoreId, register: Register) -> int | float: ...

    def read(self, core: CoreId, view: View) -> np.ndarray: ...


class LaunchMemory(Protocol):
    """GM as it is when a launch starts. It is `sparing` in a run that computes no more values than a trace asks for."""

    sparing: bool

    def peek(self, view: View) -> np.ndarray: ...

    def start(self, instructions: list[Instruction], streams: Mapping[CoreId, Stream]) -> Values: ...


class Steering:
    """One trace of a launch. `sites` are the lines that have followed a value."""

    def __init__(
        self,
        chip: Hardware,
        instructions: list[Instruction],
        streams: Mapping[CoreId, Stream],
        memory: LaunchMemory | None,
        budget: Budget,
    ) -> None:
        self.sites: dict[Site, None] = {}
        self._requests = Counter[CoreId]()
        self.values: Values | None = None
        self.polled = False
        self._chip, self._instructions, self._streams, self._memory = chip, instructions, streams, memory
        self._schedule: Schedule | None = None
        self._tracer = getcurrent()
        self._waiting: dict[CoreId, Site] = {}
        self._budget, self._answers = budget, 0

    def trace(self, bodies: Iterable[Callable[[], None]], auto_sync: Callable[[], bool]) -> None:
        """Run each core's body to its end. If one raises, the others are unwound."""
        tasks = [greenlet(body) for body in bodies]
        try:
            while tasks:
                before = self._activity(tasks)
                for task in tasks:
                    if not task:
                        task.gr_context = copy_context()
                    task.switch()
                tasks = [task for task in tasks if task]
                if self._activity(tasks) == before and not (self._waiting and self._release(auto_sync())):
                    message = "deadlock: every core that has not ended waits for a value or a message from another"
                    raise error("deadlock", message, *dict.fromkeys(self._waiting.values()))
        finally:
            for task in filter(None, tasks):
                with suppress(Exception):  # the fault that ended the trace is the one to report
                    task.throw()

    @property
    def work(self) -> int:
        """The requests so far, and what was computed to answer them."""
        return self._answers + self.values.work if self.values else 0

    def _check_work(self, instructions: int = 0) -> None:
        if self.work > self._budget.max_work:
            self._budget.require(Amount(0, work=self.work))

    def _activity(self, tasks: list[greenlet]) -> tuple[int, ...]:
        events = self._schedule.events if self._schedule else 0
        return len(tasks), sum(map(len, self._streams.values())), self._answers, events

    def _release(self, auto_sync: bool) -> bool:
        """Let the values of every core go on. False if none can."""
        assert self._schedule and self.values
        runs = self._schedule.advance_all(_rules(auto_sync))
        try:
            self.values.run(runs or (), self._check_work)
        except NpusimError as fault:
            raise located(fault, next(iter(self._waiting.values()))) from None
        return runs is not None

    def rest(self, auto_sync: bool) -> list[Run] | None:
        """What is left to compute of the finished streams, or None if it cannot all run."""
        if schedule := self._schedule:
            runs = list(schedule.finish(_rules(auto_sync)))
            if all(schedule.first_waiting(core) == len(stream) for core, stream in self._streams.items()):
                return runs
        return None

    def pause(self) -> None:
        """Let the other cores trace on."""
        self._tracer.switch()

    def catch_up(self, core: CoreId, site: Site) -> Values:
        """The values, once this core's Scalar unit has run all of its stream so far."""
        if self._memory is None:
            raise error("unsupported", "this trace has no values to follow")
        if not (self._schedule and self.values):
            self._schedule = Schedule(self._chip, self._instructions, self._streams)
            self.values = self._memory.start(self._instructions, self._streams)
        schedule, values = self._schedule, self.values
        values.run(schedule.advance(core), self._check_work)
        while not schedule.scalar_is_done(core):
            self._waiting[core] = site
            self.pause()
            values.run(schedule.advance(core), self._check_work)
        self._waiting.pop(core, None)
        self._answers += 1
        self._check_work()
        count = self._requests[core] = self._requests[core] + 1
        if count >= _FIRST_POLL and not count & (count - 1):
            self._refuse_polling(core, schedule, values)
        return values

    def _refuse_polling(self, core: CoreId, schedule: Schedule, values: Values) -> None:
        """A loop polls if it reads a piece of GM again and again, and another core stores there when it is let."""
        stream, seen = self._streams[core], Counter[View]()
        places = reversed(stream.places)
        for op in reversed(stream.ops[-_POLL_WINDOW:]):
            if isinstance(instruction := self._instructions[op], CrossFlag | SyncAll):
                break
            if instruction.gm is not None:
                seen[next(places)] += instruction.gm in instruction.reads
        polled = [place for place, times in seen.items() if times > 1]
        if not polled or schedule.first_waiting(core) < len(stream):
            return
        issued = {other: each.issued for other, each in schedule.cores.items()}
        self.pause()
        tensors = {place.tensor for place in polled}
        stores = {op for op, each in enumerate(self._instructions) if any(v.tensor in tensors for v in each.writes)}
        if not stores:
            return
        values.run(schedule.finish([Overtaking.NONE]), self._check_work)
        for other, each in schedule.cores.items():
            for position in range(issued[other], schedule.first_waiting(other)):
                for store in each.operands(position)[1] if (op := each.stream.ops[position]) in stores else ():
                    if any(place.tensor is store.tensor and schedule.overlap(place, store) for place in polled):
                        self.polled = True
                        problem = f"{core} polls '{store.tensor.name}' for the store of {other} at"
                        advice = "Polling GM is not simulated: order the two with signal and wait, or with sync_all"
                        raise error("unsupported", f"{problem} {self._instructions[op].site}. {advice}")


def _rules(auto_sync: bool) -> list[Overtaking]:
    """Program order comes first, since flags may yet be added. Under automatic sync they surely will."""
    return [Overtaking.NONE, Overtaking.INDEPENDENT, *[Overtaking.ANY] * (not auto_sync)]
