"""Time a program: set up each launch's processes, run them, and collect when everything happened."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable
from math import ceil

import numpy as np
from simpy import Environment

from npusim.hardware.model import Hardware
from npusim.isa.instruction import Cost
from npusim.isa.links import Links, Meeting
from npusim.isa.program import Launch, Program
from npusim.isa.sync import SyncAll
from npusim.timing.deadlock import deadlock
from npusim.timing.memory import SharedMemory
from npusim.timing.record import LaunchTiming, Timing, on_tick
from npusim.timing.steps import Steps, issue_cycles, step_of
from npusim.timing.units import CoreUnits, Rendezvous

_PROGRESS_CYCLES = 200_000


def simulate(program: Program, warm: bool = False, progress: Callable[[int], None] | None = None) -> Timing:
    """With `warm`, L2 starts as an earlier run of the same program left it. A deadlock raises ProgramError."""
    chip = program.hardware
    costs = [Cost(*map(on_tick, instruction.cost(chip))) for instruction in program.instructions]
    issue = np.array([issue_cycles(chip, instruction) for instruction in program.instructions], float)
    timing, memory = Timing(program, costs, issue, []), SharedMemory(program, warm)
    table = np.fromiter(
        (step_of(i, cost, memory.route) for i, cost in zip(program.instructions, costs, strict=True)), object
    )
    for launch in program.launches:
        timing.launches.append(_time_launch(timing, launch, table, memory, progress))
    return timing


def launch_cycles(chip: Hardware, launch: Launch, warm: bool = True) -> float:
    """A cold launch must also fetch its code and its page tables."""
    costs, cores = chip.launch, len(launch.streams)
    cold = 0 if warm else costs.cold_cycles + costs.cold_cycles_per_core * cores
    mixed = costs.mixed_cycles if len({core.kind for core in launch.streams}) > 1 else 0
    return on_tick((costs.cycles + costs.cycles_per_core * cores + mixed + cold) * chip.memory_cycle)


def meeting_cycles(chip: Hardware, meeting: Meeting) -> float:
    """From the last sender's arrival until the receivers go on."""
    return on_tick(SyncAll.cycles(chip, len(meeting.senders)) if meeting.flag is None else chip.sync.cross_core_cycles)


def _time_launch(
    timing: Timing, launch: Launch, table: np.ndarray, memory: SharedMemory, progress: Callable[[int], None] | None
) -> LaunchTiming:
    program, chip, begin = timing.program, timing.program.hardware, timing.cycles
    env, links, traffic = Environment(begin), Links(program, launch), memory.hbm_bytes
    rendezvous = {
        meeting: Rendezvous(env, len(meeting.senders), meeting_cycles(chip, meeting))
        for channel in links.channels.values()
        for meeting in channel
    }
    started = begin + launch_cycles(chip, launch, memory.warm)
    steps: dict[int, Steps] = {}
    cores = []
    for number, (core, stream) in enumerate(launch.streams.items()):
        if id(stream.ops) not in steps:
            steps[id(stream.ops)] = Steps(program, stream, links.local[core], table, timing.costs, timing.issue_cycles)
        plan = steps[id(stream.ops)]
        cores.append(CoreUnits(env, core, number, stream, plan, links.meetings[core], rendezvous, memory, started))
    if progress:
        _run_with_progress(env, cores, progress)
    else:
        env.run()
    times = {units.core: units.times() for units in cores}
    if any(process.is_alive for units in cores for process in units.processes):
        raise deadlock(program, launch, links, times)
    cycles = ceil(max((core.finish for core in times.values()), default=started)) - begin
    read, written = (after - before for after, before in zip(memory.hbm_bytes, traffic, strict=True))
    return LaunchTiming(launch, links, begin, cycles, times, (read, written))


def _run_with_progress(env: Environment, cores: list[CoreUnits], progress: Callable[[int], None]) -> None:
    reported = 0
    while env.peek() < float("inf"):
        horizon = env.peek() + _PROGRESS_CYCLES
        while env.peek() < horizon:  # run(until) would leave an event of its own in the queue
            env.step()
        issued = sum(bisect_left(units.issued, True, key=lambda time: time < 0) for units in cores)
        progress(issued - reported)
        reported = issued
