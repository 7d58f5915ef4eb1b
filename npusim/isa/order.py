"""An order in which to visit a launch's instructions, so that each comes after all that it waits for."""

from collections import deque

import numpy as np

from npusim.isa.instruction import PIPES
from npusim.isa.program import NEVER, CoreId, Launch, Links, Meeting
from npusim.isa.sync import SyncAll, WaitFlag, drains_core

Run = tuple[CoreId, int, int]
"""A core, and a range of positions in its stream."""


def execution_order(launch: Launch) -> list[Run]:
    """Program order wherever the flags allow it. Whatever would hang is left out.

    When the first core passes a barrier between cores, the others have run all that comes before it.
    """
    runs = _in_program_order(launch, launch.links)
    return runs if _is_complete(launch, runs) else _pipe_by_pipe(launch, launch.links)


def hangs(launch: Launch) -> bool:
    """Whether some wait is never answered, however deep the queues are."""
    return not _is_complete(launch, execution_order(launch))


def _is_complete(launch: Launch, runs: list[Run]) -> bool:
    return sum(stop - start for _, start, stop in runs) == launch.instruction_count


def _in_program_order(launch: Launch, links: Links) -> list[Run]:
    cursor = dict.fromkeys(launch.streams, 0)
    for local in set(links.local.values()):
        late_set = any(len(w) > len(local.sets[f]) or (local.partner[w] > w).any() for f, w in local.waits.items())
        if late_set or NEVER in local.follows.values():
            return []
    stops = {core: deque(p for p, m in links.meetings[core].items() if m.received.get(core) == p) for core in cursor}
    held: set[Meeting] = set()

    def has_happened(meeting: Meeting) -> bool:
        reach = meeting.flag is None  # a core arrives at a barrier by reaching it, but a signal has to run
        if meeting not in held and not meeting.missing and all(cursor[c] + reach > p for c, p in meeting.sent.items()):
            held.add(meeting)
        return meeting in held

    runs: list[Run] = []
    while True:
        before = len(runs)
        for core, waits in stops.items():
            start = cursor[core]
            while waits:
                cursor[core] = waits[0]
                if not has_happened(links.meetings[core][waits[0]]):
                    break
                waits.popleft()
            else:
                cursor[core] = len(launch.streams[core])
            if cursor[core] > start:
                runs.append((core, start, cursor[core]))
        if len(runs) == before:
            return runs


def _pipe_by_pipe(launch: Launch, links: Links) -> list[Run]:
    """For programs in which a pipe waits for something that is issued later."""
    done = {core: np.zeros(len(stream), bool) for core, stream in launch.streams.items()}
    queues = {
        core: [deque(np.flatnonzero(launch.pipe_index[stream.ids] == pipe).tolist()) for pipe in range(len(PIPES))]
        for core, stream in launch.streams.items()
    }

    def drained(core: CoreId, position: int) -> bool:
        return all(queue[0] >= position for queue in queues[core] if queue)

    def can_run(core: CoreId, position: int) -> bool:
        instruction, local = launch.at(core, position), links.local[core]
        scalar = queues[core][0]
        if (scalar and scalar[0] < position) or (drains_core(instruction) and not drained(core, position)):
            return False
        awaited = local.partner[position] if isinstance(instruction, WaitFlag) else local.follows.get(position)
        if awaited is not None:
            return awaited != NEVER and done[core][awaited]
        meeting = links.meetings[core].get(position)
        if meeting is None or meeting.received.get(core) != position:
            return True
        arrived = drained if isinstance(instruction, SyncAll) else lambda other, at: done[other][at]
        return not meeting.missing and all(arrived(other, at) for other, at in meeting.sent.items())

    runs: list[Run] = []
    while True:
        before = len(runs)
        for core, pipes in queues.items():
            while ready := [queue for queue in pipes if queue and can_run(core, queue[0])]:
                position = min(ready, key=lambda queue: queue[0]).popleft()
                done[core][position] = True
                runs.append((core, position, position + 1))
        if len(runs) == before:
            return runs
