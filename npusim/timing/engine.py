"""Time a launch: set up its processes, run them, and collect when everything happened."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Sequence
from math import ceil

import numpy as np
from simpy import Environment

from npusim.hardware.model import Hardware
from npusim.isa.instruction import Cost
from npusim.isa.program import Launch, Meeting, Program
from npusim.isa.sync import SyncAll
from npusim.timing.deadlock import deadlock
from npusim.timing.memory import SharedMemory
from npusim.timing.record import LaunchTiming, Timing, on_tick
from npusim.timing.units import CoreUnits, PipeQueues, Rendezvous, entry_of, issue_cycles

_PROGRESS_CYCLES = 200_000


class Timer:
    """Times launches one after another. L2, the load on memory and the clock last from each to the next.

    L2 evicts in pieces that follow the tiles of the launches it knows, so name those that are `upcoming`. With `warm`,
    it starts as an earlier run of them left it.
    """

    def __init__(self, chip: Hardware, upcoming: Sequence[Launch] = (), warm: bool = False) -> None:
        self._chip, self._memory, self._warm, self._now = chip, SharedMemory(chip, upcoming, warm), warm, 0

    def run(self, launch: Launch, progress: Callable[[int], None] | None = None) -> LaunchTiming:
        """A deadlock raises ProgramError. `progress` is told of each batch of instructions."""
        chip, memory, links, begin = self._chip, self._memory, launch.links, self._now
        memory.prepare([launch])
        costs = [Cost(*map(on_tick, instruction.cost(chip))) for instruction in launch.instructions]
        issue = np.array([issue_cycles(chip, instruction) for instruction in launch.instructions], float)
        table = np.fromiter(
            (entry_of(i, cost, memory.route) for i, cost in zip(launch.instructions, costs, strict=True)), object
        )
        env, traffic, started = Environment(begin), memory.hbm_bytes, begin + launch_cycles(launch, self._warm)
        rendezvous = {
            meeting: Rendezvous(env, len(meeting.senders), meeting_cycles(chip, meeting))
            for channel in links.channels.values()
            for meeting in channel
        }
        shared: dict[int, PipeQueues] = {}
        cores = []
        for number, (core, stream) in enumerate(launch.streams.items()):
            if id(stream.ops) not in shared:
                shared[id(stream.ops)] = PipeQueues(launch, stream, links.local[core], table, costs, issue)
            queues, meetings = shared[id(stream.ops)], links.meetings[core]
            cores.append(CoreUnits(env, core, number, stream, queues, meetings, rendezvous, memory, started))
        if progress:
            _run_with_progress(env, cores, progress)
        else:
            env.run()
        times = {units.core: units.times() for units in cores}
        if any(process.is_alive for units in cores for process in units.processes):
            raise deadlock(launch, times)
        self._now = ceil(max((core.finish for core in times.values()), default=started))
        read, written = (after - before for after, before in zip(memory.hbm_bytes, traffic, strict=True))
        return LaunchTiming(launch, costs, issue, begin, self._now - begin, times, (read, written))


def simulate(program: Program, warm: bool = False, progress: Callable[[int], None] | None = None) -> Timing:
    """Time a whole program. With `warm`, L2 starts as an earlier run of it left it."""
    timer = Timer(program.hardware, program.launches, warm)
    return Timing(program, [timer.run(launch, progress) for launch in program.launches])


def launch_cycles(launch: Launch, warm: bool = True) -> float:
    """A cold launch must also fetch its code and its page tables."""
    chip, costs, cores = launch.hardware, launch.hardware.launch, len(launch.streams)
    cold = 0 if warm else costs.cold_cycles + costs.cold_cycles_per_core * cores
    mixed = costs.mixed_cycles if len({core.kind for core in launch.streams}) > 1 else 0
    return on_tick((costs.cycles + costs.cycles_per_core * cores + mixed + cold) * chip.memory_cycle)


def meeting_cycles(chip: Hardware, meeting: Meeting) -> float:
    """From the last sender's arrival until the receivers go on."""
    return on_tick(SyncAll.cycles(chip, len(meeting.senders)) if meeting.flag is None else chip.sync.cross_core_cycles)


def _run_with_progress(env: Environment, cores: list[CoreUnits], progress: Callable[[int], None]) -> None:
    reported = 0
    while env.peek() < float("inf"):
        horizon = env.peek() + _PROGRESS_CYCLES
        while env.peek() < horizon:  # run(until) would leave an event of its own in the queue
            env.step()
        issued = sum(bisect_left(units.issued, True, key=lambda time: time < 0) for units in cores)
        progress(issued - reported)
        reported = issued
