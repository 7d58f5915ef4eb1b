"""The two ways in which a cube core and its vector cores pass tiles to each other.

Three tiles cross in each step: scores to the vector cores, their probabilities back, and the weighted values out again.
Each has a slot for every step in flight. None needs a flag to free it, because the next use of a slot comes after
a flag that followed its last read.
"""

from abc import ABC, abstractmethod

import npusim as npu
from npusim.kernels.attention.sizes import L1_STAGES, Sizes
from npusim.kernels.attention.work import Step, lane_rows
from npusim.kernels.floats import FP32
from npusim.kernels.tiles import matrix

SCORES, PROBABILITIES, WEIGHTED, WEIGHTED_FREE = range(4)
"""Cross-core flags."""


class Handover(ABC):
    """Both kinds of core make one. `rows` are those of the whole tile, and `mine` count from a vector core's first."""

    def __init__(self, core: npu.Core, sizes: Sizes, steps: int) -> None:
        self.core, self.sizes, self.steps = core, sizes, steps
        self._apart = not core.chip.coupled  # within one core, automatic sync orders the two sides

    def signal(self, flag: int, pipe: str) -> None:
        if self._apart:
            self.core.signal(flag, pipe)

    def wait(self, flag: int, pipe: str) -> None:
        if self._apart:
            self.core.wait(flag, pipe)

    landing: npu.View
    """Where the weighted values arrive in UB."""
    arrival: str
    """The vector core's pipe that first touches what the Cube sends."""
    departure: str
    """The cube core's pipe that first touches the probabilities."""

    @abstractmethod
    def put_scores(self, step: Step, columns: slice, tile: npu.View) -> None: ...

    @abstractmethod
    def get_scores(self, step: Step, rows: slice, mine: slice) -> npu.View: ...

    @abstractmethod
    def put_probabilities(self, step: Step, rows: slice, strip: npu.View) -> None: ...

    @abstractmethod
    def get_probabilities(self, step: Step, columns: slice) -> npu.View: ...

    @abstractmethod
    def put_weighted(self, step: Step, columns: slice, tile: npu.View) -> None: ...

    @abstractmethod
    def get_weighted(self, step: Step, rows: slice) -> npu.View: ...

    def free_weighted(self, step: Step, pipe: str) -> None:  # noqa: B027
        """A vector core has read the weighted values."""


class ThroughGm(Handover):
    """Every tile goes through a workspace, which is small enough to stay in L2."""

    arrival = departure = "mte2"

    def __init__(self, core: npu.Core, sizes: Sizes, steps: int, *workspaces: npu.View) -> None:
        super().__init__(core, sizes, steps)
        self._scores, self._probabilities, self._weighted = (list(each[core.group]) for each in workspaces)
        if core.has_cube:
            self._tiles = core.l1.ring(L1_STAGES, (sizes.rows, sizes.side), sizes.dtype, name="p")
        if core.has_vector:
            self._strips = core.ub.ring(2, sizes.strip * sizes.pitch, FP32, name="strip")
            self.landing = core.ub.alloc(sizes.out_size, FP32)

    def put_scores(self, step: Step, columns: slice, tile: npu.View) -> None:
        self.core.copy(self._scores[step.number % self.sizes.slots][: len(tile), columns], tile)

    def get_scores(self, step: Step, rows: slice, mine: slice) -> npu.View:
        return self._load(self._strips.next(), self._scores[step.number % self.sizes.slots][rows, : step.width])

    def put_probabilities(self, step: Step, rows: slice, strip: npu.View) -> None:
        self.core.copy(self._probabilities[step.number % self.sizes.slots][rows, : step.width], strip)

    def get_probabilities(self, step: Step, columns: slice) -> npu.View:
        source = self._probabilities[step.number % self.sizes.slots][: step.task.queries.rows, columns]
        self.core.copy(tile := self._tiles.next(*source.shape), source)
        return tile

    def put_weighted(self, step: Step, columns: slice, tile: npu.View) -> None:
        self.core.copy(self._weighted[step.number % self.sizes.slots][: len(tile), columns], tile)

    def get_weighted(self, step: Step, rows: slice) -> npu.View:
        return self._load(self.landing, self._weighted[step.number % self.sizes.slots][rows])

    def _load(self, buffer: npu.View, source: npu.View) -> npu.View:
        self.core.copy(tile := matrix(buffer, *source.shape), source)
        return tile


class Direct(Handover):
    """From L0C to UB, and from UB to L1. UB has room for one tile of weighted values, which a flag frees."""

    arrival, departure = "v", "mte1"

    def __init__(self, core: npu.Core, sizes: Sizes, steps: int) -> None:
        super().__init__(core, sizes, steps)
        self._scores = core.ub.ring(sizes.slots, sizes.share * sizes.pitch, FP32, name="scores")
        self.landing = core.ub.alloc(sizes.out_size, FP32)
        self._probabilities = core.l1.ring(sizes.slots, (sizes.rows, sizes.keys), sizes.dtype, name="p")

    def put_scores(self, step: Step, columns: slice, tile: npu.View) -> None:
        self._deal(self._scores[step.number % self.sizes.slots], step.width, columns, tile)

    def get_scores(self, step: Step, rows: slice, mine: slice) -> npu.View:
        return matrix(self._scores[step.number % self.sizes.slots], mine.stop, step.width)[mine]

    def put_probabilities(self, step: Step, rows: slice, strip: npu.View) -> None:
        self.core.copy(self._probabilities[step.number % self.sizes.slots][rows, : step.width], strip)

    def get_probabilities(self, step: Step, columns: slice) -> npu.View:
        return self._probabilities[step.number % self.sizes.slots][: step.task.queries.rows, columns]

    def put_weighted(self, step: Step, columns: slice, tile: npu.View) -> None:
        if step.number and not columns.start:
            self.wait(WEIGHTED_FREE, "fix")
        self._deal(self.landing, self.sizes.dim, columns, tile)

    def get_weighted(self, step: Step, rows: slice) -> npu.View:
        return matrix(self.landing, rows.stop - rows.start, self.sizes.dim)

    def free_weighted(self, step: Step, pipe: str) -> None:
        if step.number + 1 < self.steps:
            self.signal(WEIGHTED_FREE, pipe)

    def _deal(self, buffer: npu.View, width: int, columns: slice, tile: npu.View) -> None:
        for lane in range(self.core.lanes):
            rows = lane_rows(len(tile), self.core.lanes, lane)
            if rows.stop > rows.start:
                target = matrix(buffer, rows.stop - rows.start, width)[:, columns]
                self.core.copy(target, tile[rows], peer=lane if self._apart else None)
