"""A run in the Trace Event format, which Perfetto and chrome://tracing open."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np

from npusim.isa.instruction import Instruction
from npusim.isa.program import CoreId
from npusim.isa.sync import SetFlag, WaitFlag
from npusim.isa.views import View
from npusim.report.lanes import FLOW_ORDER, all_cores, choose_cores
from npusim.timing import LaunchTiming, Timing

MOST_INSTRUCTIONS = 200_000
"""Viewers slow down beyond this. The slowest cores come first, and the file says what is left out."""

Event = dict[str, Any]


def trace_events(timing: Timing) -> dict[str, Any]:
    events: list[Event] = []
    room = MOST_INSTRUCTIONS
    for process, core in enumerate(dict.fromkeys([*choose_cores(timing), *all_cores(timing)]), 1):
        launches = [launch for launch in timing.launches if core in launch.cores]
        if room <= 0 or (events and sum(len(launch.launch.streams[core]) for launch in launches) > room):
            break
        events.append({"ph": "M", "name": "process_name", "pid": process, "args": {"name": str(core)}})
        for thread, pipe in enumerate(FLOW_ORDER, 1):
            lane = {"ph": "M", "pid": process, "tid": _thread(process, pipe)}
            events.append(lane | {"name": "thread_name", "args": {"name": pipe.upper()}})
            events.append(lane | {"name": "thread_sort_index", "args": {"sort_index": thread}})
        for launch in launches:
            events += _core_events(launch, core, process, max(0, room), first_flow=len(events))
            room -= min(max(0, room), len(launch.launch.streams[core]))
    left_out = timing.program.instruction_count - (MOST_INSTRUCTIONS - room)
    chip = timing.program.hardware
    about = {
        "hardware": chip.name,
        "measured": chip.measured,
        "cycles": timing.cycles,
        "instructions_left_out": left_out,
    }
    return {"displayTimeUnit": "ns", "otherData": about, "traceEvents": events}


def _thread(process: int, pipe: str) -> int:
    return process * (len(FLOW_ORDER) + 1) + FLOW_ORDER.index(pipe) + 1


def operands(instruction: Instruction) -> str:
    shown = {name: v.tensor.name if isinstance(v, View) else v for name, v in instruction.arguments().items()}
    return ", ".join(f"{name}={getattr(value, 'name', value)}" for name, value in shown.items())


def _core_events(launch: LaunchTiming, core: CoreId, process: int, most: int, first_flow: int) -> Iterator[Event]:
    """Slices on a lane may not overlap, so each shows the time that its instruction adds; `args` has all of it."""
    code, times, stream = launch.launch, launch.cores[core], launch.launch.streams[core]
    busy, stalled = launch.spent(core)
    length = np.where(launch.is_work[stream.ids], busy, stalled)[:most].tolist()
    partner, clock = launch.links.local[core].partner.tolist(), code.hardware.clock_mhz
    details = cache(operands)
    for position, ((instruction, _), start, end, cycles) in enumerate(
        zip(code.walk(stream), times.start.tolist(), times.end.tolist(), length, strict=False)
    ):
        # Perfetto rounds a start and a length to nanoseconds apart, which would let neighbours cross.
        first, last = round((end - cycles) * 1000 / clock), round(end * 1000 / clock)
        place = {"pid": process, "tid": _thread(process, instruction.pipe), "ts": first / 1000}
        args = {"source": str(instruction.site), "operands": details(instruction), "start": start, "end": end}
        kind = "sync" if instruction.is_sync else "work"
        yield {"ph": "X", "name": instruction.name, "cat": kind, **place, "dur": (last - first) / 1000, "args": args}
        if isinstance(instruction, SetFlag | WaitFlag) and 0 <= partner[position] < most:
            is_set = isinstance(instruction, SetFlag)
            flow = {
                "name": instruction.label,
                "cat": "flag",
                "id": first_flow + (position if is_set else partner[position]),
            }
            yield flow | place | ({"ph": "s"} if is_set else {"ph": "f", "bp": "e", "ts": last / 1000})
