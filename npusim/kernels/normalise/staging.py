"""A normalisation's buffers in UB: tiles on their way through, and a few statistics of each line."""

from collections.abc import Callable, Sequence
from math import inf
from typing import Any

import npusim as npu
from npusim import ceil_div, round_up
from npusim.kernels.normalise.plan import Lines, Tile
from npusim.kernels.tiles import BLOCK_LANES, FP32, apart, bank_period, folded_width, matrix

Formula = Sequence[tuple[Any, ...]]
"""Steps such as ("div", 1.0, ...), in which ... is the value so far. The Scalar and vector units both run them."""


class Staging:
    """A tile is loaded into a slot, worked on in fp32, and stored from the same slot.

    A statistic broadcasts over a tile: it is a block for each row, or one row if the lines are columns.
    """

    def __init__(self, core: npu.Core, problem: Lines, tile: Tile, stages: int, team: int) -> None:
        self.core, self.problem, self.tile = core, problem, tile
        self.lines = tile[0]  # in the band at hand
        rows, columns = problem.shape(tile)
        chip, size = core.chip, problem.work_size(core.chip, tile)
        self._alternates, room = problem.alternates(chip, tile), problem.scratch_size(chip, tile)
        # A read meets the write before it if both are in one bank, so what follows starts in the next, room permitting.
        gap = problem.rest_of_bank(chip, tile)
        gap *= FP32.nbytes(gap) <= problem.free_bytes(chip, tile, stages, team)
        before, after = (gap, 0) if self._alternates else (0, gap)
        self._packed = core.ub.alloc((1, tile[0]), FP32, name="packed")
        self.work = None if problem.dtype is FP32 else self._alloc_after(self._packed, size + before, "work")
        self.scratch = self._alloc_after(self.work or self._packed, room + after, "scratch")
        self._takes_turns = self.scratch.size >= size >= room and problem.chunk_count(tile) == 1
        self.slots = core.ub.ring(stages, rows * problem.slot_pitch(chip, columns), problem.dtype, name="tile")
        self._tile_sums = [self.scratch, self.alloc_apart(size, "sums")] if problem.sums_by_tile(tile) else []
        self._statistics: dict[str, npu.View] = {}

    def _alloc_after(self, last: npu.View, size: int, name: str) -> npu.View:
        """In the first bank group, so that a tile's rows keep their groups from one such buffer to another."""
        address = round_up(last.address + FP32.nbytes(last.size), FP32.nbytes(bank_period(self.core.chip)))
        return self.core.ub.alloc(size, FP32, name=name, addr=address)

    def alloc_apart(self, size: int, name: str) -> npu.View:
        """Half of the bank groups away from the tile's rows, so that the two never read one group in the same cycle."""
        return apart(self.core, self.work or self.slots[0], size, name)

    def load(self, part: npu.View, bypass: bool = False) -> npu.View:
        slot = matrix(self.slots.next(), *part.shape, self.problem.slot_pitch(self.core.chip, part.shape[1]))
        self.core.copy(slot, part, bypass=bypass)
        return slot

    def widen(self, slot: npu.View) -> npu.View:
        if self.work is None:
            return slot
        if self._takes_turns:  # the cast then need not wait for the last tile's
            self.work, self.scratch = self.scratch, self.work
        values = matrix(self.work, *slot.shape, self.problem.pitch(self.core.chip, slot.shape[1]))
        self.core.cast(values, slot)
        return values

    def target(self, values: npu.View) -> npu.View:
        """Where the next step should write the tile. The buffer that it leaves becomes the scratch."""
        if not self._alternates:
            return values
        self.work, self.scratch = self.scratch, self.work
        return matrix(self.work, *values.shape)

    def store(self, part: npu.View, slot: npu.View, values: npu.View, bypass: bool) -> None:
        if values is not slot:
            self.core.cast(slot, values)
        self.core.copy(part, slot, bypass=bypass)

    def statistic(self, name: str) -> npu.View:
        if name not in self._statistics:
            size = self.problem.statistic_size(self.tile[0])
            row = self.problem.by_column
            self._statistics[name] = self.alloc_apart(size, name) if row else self.core.ub.alloc(size, FP32, name=name)
        shape = (1, self.lines) if self.problem.by_column else (self.lines, BLOCK_LANES)
        return matrix(self._statistics[name], *shape)

    def reduce(self, function: str, values: npu.View, scratch: npu.View | None = None) -> npu.View:
        """The `sum` or `max` of each line, packed. It lasts until the next reduction."""
        packed, axis = self._packed[:, : self.lines], 0 if self.problem.by_column else -1
        if (columns := values.shape[1]) == self.tile[1] and self.problem.reduces_by_block(self.core.chip, columns):
            blocks = matrix(scratch or self.scratch, len(values), BLOCK_LANES)
            self.core.fill(blocks, 0 if function == "sum" else -inf)
            getattr(self.core, f"block_{function}")(blocks[:, : ceil_div(columns, BLOCK_LANES)], values)
            getattr(self.core, f"reduce_{function}")(packed, blocks)
        else:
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

    def tile_sums(self, shape: tuple[int, ...] | None = None) -> list[npu.View]:
        """Two running sums with a value for each place in a tile, or in its first rows."""
        return [matrix(buffer, *(shape or (self.tile[1], self.lines))) for buffer in self._tile_sums]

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
    ) -> npu.View:
        """The same, with a formula of one packed value for each line. The result may be in another buffer."""
        if self.problem.by_register(self.core.chip, values.shape[1]):
            self._apply_by_register(operation, values, [packed[:, n : n + 1] for n in range(self.lines)], formula)
            return values
        self.evaluate(formula, packed)
        if self.problem.interleaves(self.core.chip, self.tile):
            return self._apply_interleaved(operation, values, packed)
        statistic = packed if self.problem.by_column else self.spread("part", packed)
        operation(result := self.target(values), values, statistic)
        return result

    def _apply_interleaved(self, operation: Callable[..., None], values: npu.View, packed: npu.View) -> npu.View:
        """A row's statistic fills two blocks. Its even blocks take the odd one, and its odd blocks the even one."""
        if "pairs" not in self._statistics:
            self._statistics["pairs"] = self.alloc_apart(2 * self.problem.statistic_size(self.tile[0]), "pairs")
        pairs = matrix(self._statistics["pairs"], self.lines, 2 * BLOCK_LANES).reshape(self.lines, 2, BLOCK_LANES)
        for side in (0, 1):
            self.core.broadcast(pairs[:, side], packed)
        result = self.target(values)
        source, target = (view.reshape(self.lines, -1, 2, BLOCK_LANES) for view in (values, result))
        for side in (0, 1):
            operation(target[:, :, side], source[:, :, side], pairs[:, 1 - side : 2 - side])
        return result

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

    def __init__(self, staging: Staging, name: str, vector: npu.View, extent: int, resident: bool) -> None:
        self._core, self._vector = staging.core, vector.reshape(-1)
        self._wide = staging.alloc_apart(extent, f"wide_{name}")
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
