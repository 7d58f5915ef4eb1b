"""The times of a run that ends in a deadlock, as far as it got, so that it can be drawn."""

from dataclasses import replace
from math import ceil
from typing import NamedTuple

import numpy as np

from npusim.analysis.metrics import first_issue
from npusim.errors import NpusimError, Spot
from npusim.isa.program import Program
from npusim.runner import Plan
from npusim.timing import LaunchTiming, Timer, Timing

_SHOWN_AFTER = 0.25
"""The waits that never end are drawn for this share of the work before them."""


class Hang(NamedTuple):
    """The `stuck` instructions last to the end of the `timing`, and those after them have NaN for their times."""

    timing: Timing
    stuck: list[Spot]


def until_hang(plan: Plan) -> Hang | None:
    """None if the deadlock stops the trace itself, which then waits for a value."""
    timer, timed = Timer(plan.hardware, l2=plan.file.l2), []
    try:
        for launch in plan.launches():
            timed.append(timer.run(launch, may_hang=True))
            if any((times.end < 0).any() for times in timed[-1].cores.values()):
                timed[-1], stuck = _stopped(timed[-1])
                return Hang(Timing(Program(list(plan.tensors.values()), [t.launch for t in timed]), timed), stuck)
    except NpusimError:
        pass
    return None


def _stopped(launch: LaunchTiming) -> tuple[LaunchTiming, list[Spot]]:
    last = max(max(times.finish, times.issued.max(initial=0)) for times in launch.cores.values())
    horizon, cores, stuck = ceil(last + 1 + _SHOWN_AFTER * (last - first_issue(launch))), {}, []
    for core, times in launch.cores.items():
        ids = launch.launch.streams[core].ids
        pipes, waiting = launch.launch.pipe_index[ids], np.flatnonzero((times.issued >= 0) & (times.end < 0))
        heads = np.sort(waiting[np.unique(pipes[waiting], return_index=True)[1]])
        issued, start, end = (np.where(each < 0, np.nan, each) for each in (times.issued, times.start, times.end))
        for head in heads:
            reached = times.end[(pipes == pipes[head]) & ~launch.holds_nothing[ids]].max(initial=issued[head])
            start[head], end[head] = horizon if launch.is_work[ids[head]] else reached, horizon
        cores[core] = replace(times, start=start, end=end)
        cores[core].issued = issued
        stuck += [Spot(launch.launch.name, str(core), position) for position in heads.tolist()]
    return replace(launch, cores=cores, cycles=horizon - launch.begin), stuck
