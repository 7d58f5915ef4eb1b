"""The timing model with no shortcut: real queues and flags, and SimPy events for every instruction.

It shares only each instruction's cost and the memory model with the engine.
"""

from collections import defaultdict
from math import ceil

import simpy

from npusim.isa.instruction import PIPES, Cost
from npusim.timing.engine import launch_cycles, meeting_cycles
from npusim.timing.memory import SharedMemory
from npusim.timing.record import on_tick
from npusim.timing.units import MemoryTurn, issue_cycles, unit_flag_lead


def plain_times(program, l2="cold"):
    """The cycles, and for each launch and core when each instruction was issued and when it ended."""
    memory, cycles, ends = SharedMemory(program.hardware, program.launches, l2), 0, []
    for launch in program.launches:
        env, links = simpy.Environment(cycles), launch.links
        arrivals = {m: simpy.Container(env) for channel in links.channels.values() for m in channel}
        meetings = {m: (count, env.process(_meet(env, program, m, count))) for m, count in arrivals.items()}
        begin = cycles + launch_cycles(launch, l2, len(ends))
        cores = {
            core: _Core(env, launch, core, number, stream, links, meetings, memory, begin)
            for number, (core, stream) in enumerate(launch.streams.items())
        }
        env.run()
        ends.append({name: (it.issued, [it.end[p] for p in range(len(it.end))]) for name, it in cores.items()})
        cycles = ceil(max([begin, *(time for core in cores.values() for time in core.end.values())]))
    return cycles, ends


def _meet(env, program, meeting, count):
    yield count.get(len(meeting.senders))
    yield env.timeout(meeting_cycles(program.hardware, meeting))


class _Core:
    def __init__(self, env, launch, core, number, stream, links, meetings, memory, begin):
        self.env, self.chip, self.core, self.number, self.memory = env, launch.hardware, core, number, memory
        self.code = list(launch.walk(stream))
        self.follows = links.local[core].follows
        self.meetings = {position: meetings[meeting] for position, meeting in links.meetings[core].items()}
        self.queues = {pipe: simpy.Store(env, self.chip.scalar.queue_depth) for pipe in PIPES}
        self.room = {pipe: simpy.Container(env, init=self.chip.scalar.queue_depth) for pipe in PIPES}
        self.flags = defaultdict(lambda: simpy.Store(env))
        self.foreseen, self.ended = defaultdict(env.event), defaultdict(env.event)
        self.in_flight, self.issued, self.end = defaultdict(list), [], {}
        env.process(self.scalar(begin))
        for pipe in PIPES[1:]:
            env.process(self.unit(pipe))

    def cost(self, position):
        return Cost(*map(on_tick, self.code[position][0].cost(self.chip)))

    def scalar(self, begin):
        yield self.env.timeout(begin - self.env.now)
        for position, (instruction, _) in enumerate(self.code):
            if instruction.pipe != "s":
                yield self.room[instruction.pipe].get(1)
            yield self.env.timeout(issue_cycles(self.chip, instruction))
            self.issued.append(self.env.now)
            if instruction.pipe == "s":
                yield from self.execute(position)
            else:
                yield self.queues[instruction.pipe].put(position)

    def unit(self, pipe):
        while True:
            position = yield self.queues[pipe].get()
            if position in self.follows:
                start, end = yield self.foreseen[self.follows[position]]
                lead = unit_flag_lead(self.code[position][0], self.cost(position), self.cost(self.follows[position]))
                yield self.env.timeout(max(0, max(start, end - lead) - self.env.now))
            yield self.room[pipe].put(1)
            yield from self.execute(position)

    def finish(self, position, after=(), delay=0, then=None):
        yield self.env.all_of(after)
        yield self.env.timeout(delay)
        self.end[position] = self.env.now
        self.ended[position].succeed()
        if then:
            then()

    def execute(self, position):
        env, (instruction, place), (hold, latency, _) = self.env, self.code[position], self.cost(position)
        pipe, op = instruction.pipe, instruction.op
        self.in_flight[pipe] = work = [event for event in self.in_flight[pipe] if not event.processed]
        if op == "set_flag":
            env.process(self.finish(position, list(work), latency, lambda: self.flags[instruction.flag].put(1)))
        elif op == "signal":
            env.process(self.finish(position, list(work), 0, lambda: self.meetings[position][0].put(1)))
        elif op == "wait_flag":
            yield from self.finish(position, [self.flags[instruction.flag].get()])
        elif op == "wait":
            yield from self.finish(position, [self.meetings[position][1]])
        elif op == "barrier" and pipe != "s":
            yield from self.finish(position, list(work), hold)
        elif op in ("barrier", "sync_all"):
            yield env.all_of([self.ended[earlier] for earlier in range(position) if earlier not in self.end])
            if op == "sync_all":
                self.meetings[position][0].put(1)
                yield self.meetings[position][1]
            yield from self.finish(position, delay=hold)
        else:
            if place is not None and pipe != "s":
                yield MemoryTurn(env, 2 + self.number * len(PIPES) + PIPES.index(pipe)).at(env.now)
                free, end, *_ = self.memory.transfer(self.memory.route(instruction), place, env.now)
                hold, latency = free - env.now, end - free
            self.foreseen[position].succeed((env.now, env.now + hold + latency))
            work.append(env.process(self.finish(position, delay=hold + latency)))
            yield env.timeout(hold)
