"""A normalisation's buffers in UB: tiles on their way through, and a few statistics of each line."""

from collections.abc import Callable, Sequence
from typing import Any

import npusim as npu
from npusim.isa.layouts import round_up
from npusim.kernels.floats import BLOCK_LANES, FP32, bank_period, folded_width, matrix
from npusim.kernels.normalise.plan import Problem, Tile

Formula = Sequence[tuple[Any, ...]]
"""Steps such as ("div", 1.0, ...), in which ... is the value so far. The Scalar and vector units both run them."""


class Staging:
    """A tile is loaded into a slot, worked on in fp32, and stored from the same slot.

    A statistic broadcasts over a tile: it is a block for each row, or one row if the lines are columns.
    """

    def __init__(self, core: npu.Core, problem: Problem, tile: Tile, stages: int) -> None:
        self.core, self.problem, self.tile = core, problem, tile
        self.lines = tile[0]  # in the band at hand
        rows, columns = problem.shape(tile)
        size = rows * problem.pitch(core.chip, columns)
        self.work = None if problem.dtype is FP32 else core.ub.alloc(size, FP32, name="work")
        self.slots = core.ub.ring(stages, rows * problem.slot_pitch(core.chip, columns), problem.dtype, name="tile")
        self.scratch = core.ub.alloc(problem.scratch_size(core.chip, tile), FP32, name="scratch")
        self._packed = core.ub.alloc((1, tile[0]), FP32, name="packed")
        self._statistics: dict[str, npu.View] = {}

    def load(self, part: npu.View, bypass: bool = False) -> npu.View:
        slot = matrix(self.slots.next(), *part.shape, self.problem.slot_pitch(self.core.chip, part.shape[1]))
        self.core.copy(slot, part, bypass=bypass)
        return slot

    def widen(self, slot: npu.View) -> npu.View:
        if self.work is None:
            return slot
        values = matrix(self.work, *slot.shape, self.problem.pitch(self.core.chip, slot.shape[1]))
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

    def reduce(self, function: str, values: npu.View, scratch: npu.View | None = None) -> npu.View:
        """The `sum` or `max` of each line, packed. It lasts until the next reduction."""
        packed, axis = self._packed[:, : self.lines], 0 if self.problem.by_column else -1
        getattr(self.core, f"reduce_{function}")(packed, values, scratch or self.scratch, axis)
        return packed

    def sum_of_squares(self, values: npu.View) -> npu.View:
        """The two halves of a long row are squared onto each other, which spares a second tile in fp32."""
        rows, columns = values.shape
        half = columns if self.problem.by_column else folded_width(self.core.chip, columns)
        squares, left, right = matrix(self.scratch, rows, half), values[:, :half], values[:, half:]
        self.core.mul(squares, left, left)
        self.core.fma(squares[:, : columns - half], right, right)
        rest = squares if self.problem.by_column else self.scratch[rows * round_up(half, BLOCK_LANES) :]
        return self.reduce("sum", squares, rest)

    def spread(self, name: str, packed: npu.View) -> npu.View:
        """One value for each line, as the statistic `name`."""
        (self.core.copy if self.problem.by_column else self.core.broadcast)(result := self.statistic(name), packed)
        return result

    def evaluate(self, formula: Formula, values: npu.View) -> None:
        for operation, *operands in formula:
            getattr(self.core, operation)(values, *(values if each is ... else each for each in operands))

    def apply(self, operation: Callable[..., None], values: npu.View, statistic: npu.View) -> None:
        """Combine each line with its statistic, in place."""
        if self.problem.by_register(self.core.chip, values.shape[1]):
            self._apply_by_register(operation, values, [statistic[row : row + 1, :1] for row in range(self.lines)], ())
        else:
            operation(values, values, statistic)

    def apply_packed(
        self, operation: Callable[..., None], values: npu.View, packed: npu.View, formula: Formula = ()
    ) -> None:
        """The same, with a formula of one packed value for each line."""
        if self.problem.by_register(self.core.chip, values.shape[1]):
            self._apply_by_register(operation, values, [packed[:, n : n + 1] for n in range(self.lines)], formula)
        else:
            self.evaluate(formula, packed)
            operation(values, values, packed if self.problem.by_column else self.spread("part", packed))

    def _apply_by_register(
        self, operation: Callable[..., None], values: npu.View, elements: list[npu.View], formula: Formula
    ) -> None:
        for number, element in enumerate(elements):
            value, row = self.core.load(element), values[number : number + 1, :]
            for step, *operands in formula:
                value = self.core.compute(step, *(value if each is ... else each for each in operands))
            operation(row, row, value)


class Weights:
    """A vector such as gamma, in fp32. If every tile takes the whole of it, it is loaded once."""

    def __init__(self, staging: Staging, vector: npu.View, extent: int, resident: bool) -> None:
        self._core, self._vector, name = staging.core, vector.reshape(-1), vector.tensor.name
        period, tiles = bank_period(self._core.chip), staging.work or staging.slots[0]
        room = self._core.ub.alloc(extent + period, FP32, name=f"wide_{name}")
        # Half of the bank groups away from the tile's rows, so that the two never read one group in the same cycle.
        skip = ((tiles.address - room.address) // FP32.nbytes(1) + period // 2) % period // BLOCK_LANES * BLOCK_LANES
        self._wide = room[skip : skip + extent]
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
            return self._wide.reshape(1, -1)
        return (slot if slot.dtype is FP32 else self._widen(slot)).reshape(1, -1)

    def _widen(self, slot: npu.View) -> npu.View:
        wide = self._wide[: slot.size]
        (self._core.copy if slot.dtype is FP32 else self._core.cast)(wide, slot)
        return wide
