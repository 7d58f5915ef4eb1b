"""Say which pipes hang, and what each waits for."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from npusim.errors import Diagnostic, ProgramError, Site
from npusim.isa.links import NEVER, Links, Meeting
from npusim.isa.program import CoreId, Launch, Program, list_cores
from npusim.isa.sync import CrossFlag, Flag, SyncAll, WaitFlag
from npusim.timing.record import CoreTimes

_MOST_LINES = 16


def deadlock(program: Program, launch: Launch, links: Links, times: dict[CoreId, CoreTimes]) -> ProgramError:
    """Waits that nothing will ever answer come first: the others only wait for those."""
    hang = _Hang(program, launch, links, times)
    blocked: dict[tuple[bool, Site, str], tuple[str, list[CoreId]]] = {}
    left_set: dict[tuple[Site, str], list[CoreId]] = {}
    for core in launch.streams:
        for position in hang.heads(core):
            instruction = program.instructions[launch.streams[core].ops[position]]
            is_cause, reason = hang.reason(core, position)
            key = (not is_cause, instruction.site, instruction.pipe)
            if key not in blocked:
                iteration = program.describe_iteration(launch.streams[core], position)
                blocked[key] = (
                    f"  {instruction.site}  {instruction.op}  {instruction.pipe.upper()} {reason}{iteration}",
                    [],
                )
            blocked[key][1].append(core)
        for flag in hang.flags_left_set(core):
            left_set.setdefault((flag.site, flag.label), []).append(core)
    order = sorted(blocked, key=lambda key: key[0])
    lines = [f"{blocked[key][0]}, on {list_cores(blocked[key][1])}" for key in order[:_MOST_LINES]]
    if len(order) > _MOST_LINES:
        lines.append(f"  and {len(order) - _MOST_LINES} more")
    lines += [
        f"  {site}  set_flag  {label} is still set, with no wait to take it, on {list_cores(cores)}"
        for (site, label), cores in left_set.items()
    ]
    count = sum(len(cores) for _, cores in blocked.values())
    title = f"deadlock in {launch.name}: {count} {'pipe waits' if count == 1 else 'pipes wait'} for ever"
    where = tuple(dict.fromkeys(str(site) for _, site, _ in order[:_MOST_LINES]))
    return ProgramError(Diagnostic("deadlock", "\n".join([title, *lines]), where))


class _Hang:
    def __init__(self, program: Program, launch: Launch, links: Links, times: dict[CoreId, CoreTimes]) -> None:
        self.program, self.launch, self.links, self.times = program, launch, links, times

    def heads(self, core: CoreId) -> list[int]:
        """The instruction at which each pipe has stopped. For the Scalar unit it may be one that it cannot issue."""
        times, pipes = self.times[core], self.program.pipe_index[self.launch.streams[core].ids]
        stuck = np.flatnonzero((times.issued >= 0) & (times.end < 0))
        return sorted(stuck[np.unique(pipes[stuck], return_index=True)[1]].tolist())

    def reason(self, core: CoreId, position: int) -> tuple[bool, str]:
        """Whether nothing in the program could ever release it, and what it waits for."""
        stream, local, times = self.launch.streams[core], self.links.local[core], self.times[core]
        instruction = self.program.instructions[stream.ops[position]]
        if isinstance(instruction, WaitFlag):
            sets, waits = local.sets[instruction.flag], local.waits[instruction.flag]
            text = (
                f"waits for {instruction.label}, which has {_count(len(sets), 'set')} for {_count(len(waits), 'wait')}"
            )
            if (partner := local.partner[position]) == NEVER:
                return True, text
            why = "is stuck too" if times.issued[partner] >= 0 else "cannot be issued"
            return False, f"{text}; the set at {self.program.instructions[stream.ops[partner]].site} {why}"
        if isinstance(instruction, CrossFlag | SyncAll):
            return self._meeting_reason(instruction.label, self.links.meetings[core][position])
        if position in local.follows:
            state = "empty its L0C blocks" if instruction.pipe == "m" else "fill its L0C blocks"
            return local.follows[position] == NEVER, f"waits under the unit flag for the other pipe to {state}"
        return False, "waits for every pipe to drain"

    def _meeting_reason(self, label: str, meeting: Meeting) -> tuple[bool, str]:
        verb = "reach" if meeting.flag is None else "signal"
        if meeting.missing:
            return True, f"waits for {label}, which {list_cores(meeting.missing)} will never {verb} for this wait"
        times = self.times
        late = [
            c
            for c, at in meeting.sent.items()
            if (times[c].end if meeting.flag is not None else times[c].start)[at] < 0
        ]
        return False, f"waits for {label}, which {list_cores(late or list(meeting.senders))} cannot {verb} yet"

    def flags_left_set(self, core: CoreId) -> Iterator[Flag]:
        local, ops = self.links.local[core], self.launch.streams[core].ops
        for flag, sets in local.sets.items():
            for position in sets[len(local.waits[flag]) :][:1].tolist():
                instruction = self.program.instructions[ops[position]]
                if self.times[core].end[position] >= 0 and isinstance(instruction, Flag):
                    yield instruction


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
