"""Time a launch: run its processes, and collect when everything happened or say why it hangs."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from math import ceil
from typing import NamedTuple

import numpy as np
from simpy import Environment

from npusim.errors import Diagnostic, ProgramError, Site, counted
from npusim.hardware.model import Hardware
from npusim.isa.instruction import Cost, Instruction
from npusim.isa.program import NEVER, CoreId, Launch, Meeting, Program, list_cores
from npusim.isa.sync import CrossFlag, SyncAll, WaitFlag
from npusim.timing.memory import CacheState, SharedMemory
from npusim.timing.record import CoreTimes, LaunchTiming, Timing, on_tick
from npusim.timing.units import UNKNOWN, CoreUnits, PipeQueues, Rendezvous, entry_of, issue_cycles

_PROGRESS_CYCLES = 200_000


class Timer:
    """Times launches one after another. L2, the load on memory and the clock last from each to the next.

    L2 evicts in pieces that follow the tiles of the launches it knows, so name those that are `upcoming`. `l2` is the
    state that the first of them finds.
    """

    def __init__(
        self,
        chip: Hardware,
        upcoming: Sequence[Launch] = (),
        l2: CacheState = "cold",
        memory: SharedMemory | None = None,
    ) -> None:
        self._chip, self._memory, self._l2, self._now = chip, memory or SharedMemory(chip, upcoming, l2), l2, 0
        self._launches = 0

    def run(
        self, launch: Launch, progress: Callable[[int], None] | None = None, may_hang: bool = False
    ) -> LaunchTiming:
        """A deadlock raises ProgramError, or with `may_hang` leaves negative times for what never happens.

        `progress` is told of each batch of instructions.
        """
        chip, memory, links, begin = self._chip, self._memory, launch.links, self._now
        memory.prepare([launch])
        costs = [Cost(*map(on_tick, instruction.cost(chip))) for instruction in launch.instructions]
        issue = np.array([issue_cycles(chip, instruction) for instruction in launch.instructions], float)
        table = np.fromiter(
            (entry_of(i, cost, memory.route) for i, cost in zip(launch.instructions, costs, strict=True)), object
        )
        started = begin + launch_cycles(launch, self._l2, self._launches)
        env, traffic, self._launches = Environment(begin), memory.hbm_bytes, self._launches + 1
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
        if not may_hang and any(process.is_alive for units in cores for process in units.processes):
            raise _deadlock(launch, times)
        self._now = ceil(max((core.finish for core in times.values()), default=started))
        read, written = (after - before for after, before in zip(memory.hbm_bytes, traffic, strict=True))
        return LaunchTiming(launch, costs, issue, begin, self._now - begin, times, (read, written))


def simulate(program: Program, l2: CacheState = "cold", progress: Callable[[int], None] | None = None) -> Timing:
    """Time a whole program. `l2` is the state that its first launch finds."""
    timer = Timer(program.hardware, program.launches, l2)
    return Timing(program, [timer.run(launch, progress) for launch in program.launches])


def launch_overhead(program: Program, l2: CacheState) -> float:
    return sum(launch_cycles(launch, l2, step) for step, launch in enumerate(program.launches))


def launch_cycles(launch: Launch, l2: CacheState, step: int) -> float:
    """The overhead of a program's launch number `step`. Only the first of a cold run fetches code and page tables."""
    mixed = len({core.kind for core in launch.streams}) > 1
    return start_cycles(launch.hardware, len(launch.streams), mixed, cold=l2 == "cold" and step == 0)


def start_cycles(chip: Hardware, cores: int, mixed: bool, cold: bool) -> float:
    """What passes before the first instruction of so many cores."""
    costs = chip.launch
    cycles = costs.cycles + costs.cycles_per_core * cores + costs.mixed_cycles * mixed
    cycles += (costs.cold_cycles + costs.cold_cycles_per_core * cores) * cold
    return on_tick(cycles * chip.memory_cycle)


def meeting_cycles(chip: Hardware, meeting: Meeting) -> float:
    """From the last sender's arrival until the receivers go on."""
    return on_tick(SyncAll.cycles(chip, len(meeting.senders)) if meeting.flag is None else chip.sync.cross_core_cycles)


def _run_with_progress(env: Environment, cores: list[CoreUnits], progress: Callable[[int], None]) -> None:
    reported = 0
    while env.peek() < float("inf"):
        horizon = env.peek() + _PROGRESS_CYCLES
        while env.peek() < horizon:  # run(until) would leave an event of its own in the queue
            env.step()
        issued = sum(bisect_left(units.start, True, hi=len(units.stream), key=UNKNOWN.__eq__) for units in cores)
        progress(issued - reported)
        reported = issued


_MOST_LINES = 16
_CIRCLE = "These wait for each other in a circle. Move one of the sets or signals ahead of the wait that holds it up."


class _Stop(NamedTuple):
    """Why a pipe has stopped. `fix` is given where the fault lies here, and not in another pipe."""

    pipe: str
    reason: str
    fix: str = ""


def _deadlock(launch: Launch, times: dict[CoreId, CoreTimes]) -> ProgramError:
    """Which pipes hang, and what would release them. The waits at fault come first: the others wait for those."""
    blocked: dict[tuple[bool, Site, str], tuple[str, str, list[CoreId]]] = {}
    surplus: dict[tuple[Site, str], list[CoreId]] = {}
    for core, stream in launch.streams.items():
        stuck = _StuckCore(launch, times, core)
        for position, stop in stuck.stops():
            instruction = stuck.at(position)
            key = (not stop.fix, instruction.site, stop.pipe)
            if key not in blocked:
                iteration = launch.describe_iteration(stream, position)
                line = f"{instruction.site}  {instruction.name}  {stop.pipe.upper()} {stop.reason}{iteration}"
                blocked[key] = line, stop.fix, []
            blocked[key][2].append(core)
        for found in stuck.surplus_sets():
            surplus.setdefault(found, []).append(core)
    order = sorted(blocked, key=lambda key: key[0])
    lines = [f"{line}, on {list_cores(cores)}" for line, _, cores in map(blocked.__getitem__, order)]
    left = [f"{site}  set_flag  {text}, on {list_cores(cores)}" for (site, text), cores in surplus.items()]
    count = sum(len(cores) for _, _, cores in blocked.values())
    title = f"deadlock in {launch.name}: {count} {'pipe waits' if count == 1 else 'pipes wait'} for ever"
    message = "\n  ".join([title, *_first_of(lines), *_first_of(left), blocked[order[0]][1] or _CIRCLE])
    where = tuple(dict.fromkeys(str(site) for _, site, _ in order[:_MOST_LINES]))
    return ProgramError(Diagnostic("deadlock", message, where))


class _StuckCore:
    def __init__(self, launch: Launch, times: dict[CoreId, CoreTimes], core: CoreId) -> None:
        self._launch, self._stream, self._all_times = launch, launch.streams[core], times
        self._times, self._local, self._meetings = times[core], launch.links.local[core], launch.links.meetings[core]

    def at(self, position: int) -> Instruction:
        return self._launch.instructions[self._stream.ops[position]]

    def stops(self) -> Iterator[tuple[int, _Stop]]:
        """The instruction at which each pipe has stopped."""
        issued, pipes = self._times.issued >= 0, self._launch.pipe_index[self._stream.ids]
        unfinished = np.flatnonzero(issued & (self._times.end < 0))
        heads = sorted(unfinished[np.unique(pipes[unfinished], return_index=True)[1]].tolist())
        yield from ((position, self._stop(position)) for position in heads)
        if not issued.all() and all(self.at(position).pipe != "s" for position in heads):
            position = int(issued.argmin())
            yield position, _Stop("s", f"cannot issue it, since the queue of {self.at(position).pipe.upper()} is full")

    def _stop(self, position: int) -> _Stop:
        instruction = self.at(position)
        if isinstance(instruction, WaitFlag):
            return self._at_flag(instruction, int(self._local.partner[position]), position)
        if isinstance(instruction, CrossFlag | SyncAll):
            return self._at_meeting(instruction, self._meetings[position])
        if position in self._local.follows:
            other, does = ("FIX", "empty") if instruction.pipe == "m" else ("M", "fill")
            fix = "Give unit_flag=3 to a tile's last mmad and 2 to those before. Issue its copy out after them, with 3."
            reason = f"waits under the unit flag for {other} to {does} its L0C blocks"
            return _Stop(instruction.pipe, reason, fix if self._local.follows[position] == NEVER else "")
        if position in self._local.counted:
            return _Stop("s", f"waits for the count from {self.at(self._local.counted[position]).site}")
        return _Stop(instruction.pipe, "waits for every pipe to drain")

    def _at_flag(self, wait: WaitFlag, partner: int, position: int) -> _Stop:
        reason = f"waits for {wait.label} ({self._balance(wait.flag)})"
        missing = f"set_flag({wait.source.upper()}, {wait.target.upper()}, {wait.id})"
        if partner == NEVER:
            return _Stop(wait.pipe, reason, self._lacking_set(wait, position, missing))
        why = "is stuck too" if self._times.issued[partner] >= 0 else "is never issued"
        reason += f", whose set at {self.at(partner).site} {why}"
        if partner > position and len(self._local.sets[wait.flag]) < len(self._local.waits[wait.flag]):
            return _Stop(wait.pipe, reason, f"This wait comes before its set. Prime the flag with {missing} before it.")
        return _Stop(wait.pipe, reason)

    def _lacking_set(self, wait: WaitFlag, position: int, missing: str) -> str:
        """A spare set between the same pipes, swapped or with another id, was probably meant for this wait."""
        spare = [
            int(sets[max(0, int(np.searchsorted(sets, position)) - 1)])
            for flag, sets in self._local.sets.items()
            if len(sets) > len(self._local.waits[flag]) and {*flag[:2]} == {wait.source, wait.target}
        ]
        if spare:
            nearest = self.at(min(spare, key=lambda at: abs(at - position)))
            return f"The set at {nearest.site} names another flag, and has no wait. Should it be {missing}?"
        advice = "Each wait needs a set of its own."
        if len(sets := self._local.sets[wait.flag]):
            advice += f" The last one is at {self.at(int(sets[-1])).site}: if a condition skips it, skip the wait too."
            return f"{advice} Otherwise add {missing}."
        return f"{advice} Add {missing}, or drop the wait."

    def _at_meeting(self, wait: CrossFlag | SyncAll, meeting: Meeting) -> _Stop:
        if isinstance(wait, SyncAll):
            verb, fix = "reach", "Every core that takes part must reach the barrier, and equally often."
            late = [core for core, at in meeting.sent.items() if not self._has_drained(core, at)]
        else:
            verb, fix = "signal", "Each wait needs a signal of its own from every sender, with the same id and scope."
            late = [core for core, at in meeting.sent.items() if self._all_times[core].end[at] < 0]
        subject = f"the {wait.label}" if isinstance(wait, SyncAll) else wait.label
        if meeting.missing:
            times = {0: f"will never {verb}", 1: f"will {verb} only once"}
            often = times.get(meeting.number, f"will {verb} only {meeting.number:,} times")
            return _Stop(wait.pipe, f"waits for {subject}, which {list_cores(meeting.missing)} {often}", fix)
        return _Stop(wait.pipe, f"waits for {subject}, which {list_cores(late)} cannot {verb} yet")

    def _has_drained(self, core: CoreId, position: int) -> bool:
        times = self._all_times[core]
        return bool(times.start[position] >= 0 and (times.end[:position] >= 0).all())

    def surplus_sets(self) -> Iterator[tuple[Site, str]]:
        """Flags with more sets than waits. One of them is often what a wait was meant to name."""
        for flag, sets in self._local.sets.items():
            if len(sets) > len(self._local.waits[flag]):
                last = self.at(int(sets[-1]))
                yield last.site, f"{WaitFlag(*flag).label} is left set ({self._balance(flag)})"

    def _balance(self, flag: tuple[str, str, int]) -> str:
        return f"{counted(len(self._local.sets[flag]), 'set')}, {counted(len(self._local.waits[flag]), 'wait')}"


def _first_of(lines: list[str]) -> list[str]:
    return lines if len(lines) <= _MOST_LINES else [*lines[:_MOST_LINES], f"and {len(lines) - _MOST_LINES} more"]
