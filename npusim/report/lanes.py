"""A run as lanes of intervals that do not overlap, one lane for each pipe of a core. Pictures and traces draw these."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np

from npusim.errors import error, suggest
from npusim.hardware import Hardware
from npusim.isa.instruction import PIPES
from npusim.isa.program import CoreId
from npusim.timing import LaunchTiming, Timing

PIPE_COLOURS = {
    "s": "#333333",
    "mte2": "#0072B2",
    "mte1": "#56B4E9",
    "m": "#D55E00",
    "fix": "#CC79A7",
    "v": "#009E73",
    "mte3": "#E69F00",
}
"""In the order in which data passes through the pipes. Okabe and Ito's colours, which suit colour-blind readers."""
FLOW_ORDER = tuple(PIPE_COLOURS)
STALLED = "#DDDDDD"


class Lane(NamedTuple):
    """Intervals in order of time, each busy or stalled: at an instruction's `position`, or else in `issuing` it."""

    core: CoreId
    pipe: str
    start: np.ndarray
    end: np.ndarray
    busy: np.ndarray
    position: np.ndarray
    issuing: np.ndarray

    @property
    def label(self) -> str:
        return f"{self.core} {self.pipe.upper()}"


def all_cores(timing: Timing) -> list[CoreId]:
    return sorted({core for launch in timing.launches for core in launch.cores})


def choose_cores(timing: Timing, names: Iterable[str] | str | None = None) -> list[CoreId]:
    """The named cores, or else the core that ends last with the others of its group."""
    cores, chip = all_cores(timing), timing.program.hardware
    if names is not None:
        known = {str(core): core for core in cores}
        wanted = [str(names)] if isinstance(names, str | int) else list(map(str, names))
        for name in wanted:
            if name.lower() not in known:
                raise error("input", f"no core '{name}' takes part in this run. {suggest(name, known)}")
        return [known[name.lower()] for name in wanted]
    # In a chain only the first group is sure to take part in every launch.
    return with_group(last_core(timing.launches[0]) if len(timing.launches) == 1 else cores[0], cores, chip)


def last_core(launch: LaunchTiming) -> CoreId:
    return max(launch.cores, key=lambda core: launch.cores[core].finish)


def with_group(core: CoreId, cores: Collection[CoreId], chip: Hardware) -> list[CoreId]:
    """The cores of its group, unless all are of its kind."""
    if all(other.kind == core.kind for other in cores):
        return [core]
    return [other for other in cores if other.group(chip) == core.group(chip)]


def launch_lanes(launch: LaunchTiming, core: CoreId) -> list[Lane]:
    ids, times = launch.launch.streams[core].ids, launch.cores[core]
    pipes = launch.launch.pipe_index[ids]
    busy, stalled = launch.spent(core)
    issuing, scalar = times.issued - launch.issue_cycles[ids], np.zeros_like(pipes)
    pieces = [  # (pipe, end, length, busy)
        (scalar, issuing, launch.queue_stalls(core), False),
        (scalar, times.issued, launch.issue_cycles[ids], True),
        (pipes, np.where(launch.is_work[ids], times.start, times.end), stalled, False),
        (pipes, times.end, busy, True),
    ]
    pipe, end, length = (np.concatenate([piece[field] for piece in pieces]) for field in range(3))
    is_busy = np.repeat([piece[3] for piece in pieces], len(ids))
    lanes = []
    for name in FLOW_ORDER:
        at = np.flatnonzero((pipe == PIPES.index(name)) & (length > 0) & (end >= 0))
        if len(at):
            at = at[np.argsort(end[at], kind="stable")]
            lanes.append(Lane(core, name, end[at] - length[at], end[at], is_busy[at], at % len(ids), at < 2 * len(ids)))
    return lanes


def lanes_of(timing: Timing, cores: list[CoreId]) -> list[Lane]:
    """Over all launches."""
    joined = []
    for core in cores:
        parts = [lane for each in timing.launches if core in each.cores for lane in launch_lanes(each, core)]
        for pipe in FLOW_ORDER:
            if own := [lane[2:] for lane in parts if lane.pipe == pipe]:
                joined.append(Lane(core, pipe, *map(np.concatenate, zip(*own, strict=True))))
    return joined


def occupancy(lane: Lane, edges: np.ndarray, busy: bool) -> np.ndarray:
    """The share of each bin between `edges` that the lane spends busy, or stalled."""
    start, end = lane.start[lane.busy == busy], lane.end[lane.busy == busy]
    if not len(start):
        return np.zeros(len(edges) - 1)
    total = np.cumsum(end - start)
    times, spent = np.column_stack([start, end]).ravel(), np.column_stack([total - (end - start), total]).ravel()
    return np.diff(np.interp(edges, times, spent)) / np.diff(edges)
