"""When every instruction ran. Times are in cycles from the start of the first launch."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from npusim.isa.instruction import PIPES, Cost
from npusim.isa.program import CoreId, Launch, Links, Program
from npusim.isa.scalar import VectorCount
from npusim.isa.sync import SetFlag, Signal

TICKS = 16
"""Times are multiples of 1/16 cycle, so that sums are exact in floating point and do not depend on their order."""


def on_tick(cycles: float) -> float:
    return round(cycles * TICKS) / TICKS


class PipeTime(NamedTuple):
    """Busy: work is in flight. Stalled: none is, and the pipe waits at a flag, a barrier or a full queue."""

    busy: float
    stalled: float
    idle: float


class Issuing(NamedTuple):
    """What paces the Scalar unit through a stream."""

    cycles: np.ndarray  # by position
    gates: np.ndarray  # by position: the one whose start makes room in its queue. Negative if there is none
    holding: np.ndarray  # the positions that must end before the next is issued


@dataclass(eq=False)
class CoreTimes:
    """`issued`, `start` and `end` go by position in the stream; the rest go by GM operand, like `Stream.places`.

    An instruction starts when it reaches the head of its pipe. A wait ends when it is released, and a set when the
    flag is seen.
    """

    begin: float  # when the Scalar unit starts
    issuing: Issuing
    start: np.ndarray
    end: np.ndarray
    freed: np.ndarray  # when the transfer let the next instruction of its pipe start
    hit_bytes: np.ndarray
    contended: np.ndarray  # the cycles that the load on L2 and HBM added

    @property
    def finish(self) -> float:
        return float(self.end.max(initial=self.begin))

    @cached_property
    def issued(self) -> np.ndarray:
        return self.issue_times()

    def issue_times(self) -> np.ndarray:
        """`issued` follows from the other times. Keeping it would take half as much memory again."""
        cycles, gates, holding = self.issuing
        ready, left = self.start.take(gates, mode="clip"), self.end[holding]
        ready[gates < 0] = self.begin
        never = np.concatenate([np.flatnonzero(ready < 0), holding[left < 0] + 1]).min(initial=len(ready))
        ready[holding + 1] = np.maximum(ready[holding + 1], left)
        # issued[p] = max(issued[p - 1], ready[p]) + cycles[p], which less the cycles so far is a running maximum.
        total = cycles.astype(float).cumsum()
        ready[1:] -= total[:-1]
        total += np.maximum.accumulate(ready, out=ready)
        total[never:] = -1
        return total


@dataclass(eq=False)
class LaunchTiming:
    """One launch, from `begin` for a whole number of `cycles`. `hbm_bytes` is what it read and wrote there.

    `costs` and `issue_cycles` go by instruction id.
    """

    launch: Launch
    costs: list[Cost]
    issue_cycles: np.ndarray
    begin: int
    cycles: int
    cores: dict[CoreId, CoreTimes]
    hbm_bytes: tuple[int, int]

    @property
    def links(self) -> Links:
        return self.launch.links

    @cached_property
    def is_work(self) -> np.ndarray:
        return np.array([not (i.is_sync or isinstance(i, VectorCount)) for i in self.launch.instructions], bool)

    @cached_property
    def holds_nothing(self) -> np.ndarray:
        return np.array([isinstance(i, SetFlag | Signal) for i in self.launch.instructions], bool)

    def spent(self, core: CoreId) -> tuple[np.ndarray, np.ndarray]:
        """The busy and the stalled cycles that each instruction adds to its pipe. Overlapping time counts once.

        The Scalar unit's cycles for issue, and its stalls at full queues, are not among them: see `queue_stalls`.
        """
        spent = np.zeros((2, len(self.launch.streams[core])))
        for _, at, busy, stalled in self._spent_by_pipe(core, self.cores[core].issued):
            spent[0, at], spent[1, at] = busy, stalled
        return spent[0], spent[1]

    def _spent_by_pipe(
        self, core: CoreId, issued: np.ndarray
    ) -> Iterator[tuple[int, np.ndarray, np.ndarray, np.ndarray]]:
        """Each pipe that the core uses, the positions that can hold it, and their part of `spent`."""
        ids, times = self.launch.streams[core].ids, self.cores[core]
        pipes, follows = self.launch.pipe_index.take(ids), np.fromiter(self.links.local[core].follows, np.intp)
        holds, is_work = ~self.holds_nothing.take(ids), self.is_work.take(ids)
        for pipe in range(len(PIPES)):
            if (ours := pipes == pipe).any():
                at = np.flatnonzero(ours & holds)
                covered = np.maximum.accumulate(np.concatenate([[times.begin], times.end[at]]))
                added = np.maximum(0, covered[1:] - np.maximum(times.start[at], covered[:-1]))
                busy = added * is_work[at]
                stalled, late = added - busy, follows[ours[follows]]
                ready = np.maximum(issued[late], covered[at.searchsorted(late)])
                stalled[at.searchsorted(late)] = np.maximum(0, times.start[late] - ready)
                yield pipe, at, busy, stalled

    def queue_stalls(self, core: CoreId) -> np.ndarray:
        """The cycles for which the Scalar unit waited, before each instruction, for room in its queue."""
        ids, times = self.launch.streams[core].ids, self.cores[core]
        ready = np.concatenate([[times.begin], self.scalar_left(core)])[:-1]
        return times.issued - self.issue_cycles.take(ids) - ready

    def scalar_left(self, core: CoreId) -> np.ndarray:
        """When the Scalar unit was done with each instruction."""
        ids, times = self.launch.streams[core].ids, self.cores[core]
        return np.where(((self.launch.pipe_index == 0) & ~self.holds_nothing).take(ids), times.end, times.issued)

    def core_pipes(self, core: CoreId) -> dict[str, tuple[float, float]]:
        """Busy and stalled cycles of the pipes that a core uses."""
        times = self.cores[core]
        if not len(issued := times.issue_times()):
            return {}
        spent = {PIPES[pipe]: (float(b.sum()), float(s.sum())) for pipe, _, b, s in self._spent_by_pipe(core, issued)}
        busy, stalled = spent.pop("s", (0.0, 0.0))
        issuing, holding = float(times.issuing.cycles.sum(dtype=float)), times.issuing.holding
        # The sum of `queue_stalls`: the rest of the time until the last issue.
        stalled += float(issued[-1] - times.begin - issuing - (times.end[holding] - issued[holding]).sum())
        return {"s": (busy + issuing, stalled)} | spent


@dataclass(eq=False)
class Timing:
    """A whole run."""

    program: Program
    launches: list[LaunchTiming]

    @cached_property
    def cycles(self) -> int:
        return sum(launch.cycles for launch in self.launches)

    @cached_property
    def pipes(self) -> dict[str, PipeTime]:
        """Means over the cores that use each pipe, by names like `cube.mte2`."""
        totals: dict[tuple[str, str], dict[CoreId, np.ndarray]] = defaultdict(lambda: defaultdict(lambda: np.zeros(2)))
        for launch in self.launches:
            for core in launch.cores:
                for pipe, cycles in launch.core_pipes(core).items():
                    totals[core.kind, pipe][core] += cycles
        means = {}
        for kind, pipe in sorted(totals, key=lambda key: (key[0], PIPES.index(key[1]))):
            busy, stalled = np.mean(list(totals[kind, pipe].values()), axis=0).tolist()
            means[f"{kind}.{pipe}"] = PipeTime(busy, stalled, max(0.0, self.cycles - busy - stalled))
        return means
