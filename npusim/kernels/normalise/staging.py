"""A normalisation's buffers in UB: tiles on their way through, and a few statistics of each line."""

import npusim as npu
from npusim.isa.layouts import round_up
from npusim.kernels.floats import BLOCK_LANES, FP32, folded_width, matrix
from npusim.kernels.normalise.plan import Problem, Tile


class Staging:
    """A tile is loaded into a slot, worked on in fp32, and stored from the same slot.

    A statistic broadcasts over a tile: it is a block for each row, or one row if the lines are columns.
    """

    def __init__(self, core: npu.Core, problem: Problem, tile: Tile, stages: int) -> None:
        self.core, self.problem, self.tile = core, problem, tile
        self.lines = tile[0]  # in the band at hand
        rows, columns = problem.shape(tile)
        size = rows * round_up(columns, problem.dtype.per_block)
        self.work = None if problem.dtype is FP32 else core.ub.alloc(size, FP32, name="work")
        self.slots = core.ub.ring(stages, size, problem.dtype, name="tile")
        self.scratch = core.ub.alloc(problem.scratch_size(core.chip, tile), FP32, name="scratch")
        self._packed = core.ub.alloc(tile[0], FP32, name="packed")
        self._statistics: dict[str, npu.View] = {}

    def load(self, part: npu.View) -> npu.View:
        slot = matrix(self.slots.next(), *part.shape)
        self.core.copy(slot, part)
        return slot

    def widen(self, slot: npu.View) -> npu.View:
        if self.work is None:
            return slot
        values = matrix(self.work, *slot.shape)
        self.core.cast(values, slot)
        return values

    def store(self, part: npu.View, slot: npu.View, values: npu.View) -> None:
        if values is not slot:
            self.core.cast(slot, values)
        self.core.copy(part, slot)

    def statistic(self, name: str) -> npu.View:
        if name not in self._statistics:
            self._statistics[name] = self.core.ub.alloc(self.problem.statistic_size(self.tile[0]), FP32, name=name)
        shape = (1, self.lines) if self.problem.by_column else (self.lines, BLOCK_LANES)
        return matrix(self._statistics[name], *shape)

    def spread(self, name: str, packed: npu.View) -> npu.View:
        """One value for each line, as a statistic."""
        if self.problem.by_column:
            return packed
        result = self.statistic(name)
        self.core.broadcast(result, packed)
        return result

    def reduce(self, function: str, name: str, values: npu.View, scratch: npu.View | None = None) -> npu.View:
        """The `sum` or `max` of each line, as the statistic `name`."""
        reduce = getattr(self.core, f"reduce_{function}")
        if self.problem.by_column:
            reduce(result := self.statistic(name), values, scratch or self.scratch, axis=0)
            return result
        reduce(packed := self._packed[: self.lines], values, scratch or self.scratch)
        return self.spread(name, packed)

    def sum_of_squares(self, name: str, values: npu.View) -> npu.View:
        """The two halves of a long row are squared onto each other, which spares a second tile in fp32."""
        rows, columns = values.shape
        half = columns if self.problem.by_column else folded_width(self.core.chip, columns)
        squares, left, right = matrix(self.scratch, rows, half), values[:, :half], values[:, half:]
        self.core.mul(squares, left, left)
        self.core.fma(squares[:, : columns - half], right, right)
        rest = squares if self.problem.by_column else self.scratch[rows * round_up(half, BLOCK_LANES) :]
        return self.reduce("sum", name, squares, rest)


class Weights:
    """A vector such as gamma, in fp32. If every tile takes the whole of it, it is loaded once."""

    def __init__(self, staging: Staging, vector: npu.View, extent: int, resident: bool) -> None:
        self._core, self._vector, name = staging.core, vector.reshape(-1), vector.tensor.name
        self._wide = self._core.ub.alloc(extent, FP32, name=f"wide_{name}")
        self._slots = None if resident else self._core.ub.ring(2, extent, vector.dtype, name=f"part_{name}")
        if resident:
            self._widen(staging.load(self._vector[None])[0])

    def load(self, part: slice) -> npu.View | None:
        if self._slots is None:
            return None
        slot = self._slots.next(part)
        self._core.copy(slot, self._vector[part])
        return slot

    def values(self, slot: npu.View | None) -> npu.View:
        """`slot` is what `load` returned."""
        if slot is None:
            return self._wide
        return slot if slot.dtype is FP32 else self._widen(slot)

    def _widen(self, slot: npu.View) -> npu.View:
        wide = self._wide[: slot.size]
        (self._core.copy if slot.dtype is FP32 else self._core.cast)(wide, slot)
        return wide
