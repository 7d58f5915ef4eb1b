"""Scales and zero points, applied to a strip of accumulators in UB."""

from collections.abc import Mapping

import npusim as npu
from npusim.dtypes import as_dtype
from npusim.kernels.matmul.order import length
from npusim.kernels.matmul.spec import Spec
from npusim.kernels.matmul.work import Tile


class Lookup:
    """Brings into UB one value for each row or column of a strip, unless they are there already.

    `table` is [groups, entries] in GM, and an entry serves `span` rows or columns.
    """

    def __init__(self, core: npu.Core, name: str, table: npu.View, size: int, dtype: npu.DType, span: int = 1) -> None:
        self._core, self._table, self._span, self._dtype = core, table, span, dtype
        self._ring = core.ub.ring(2, size, table.dtype, name=f"{name}_ub")
        self._held: tuple[int, slice] | None = None
        self._values = self._ring[0]

    def along_row(self, group: int, part: slice) -> npu.View:
        if self._held != (group, part):
            self._held, self._values = (group, part), self._fetch(self._table[group], part)
        return self._values

    def down_column(self, group: int, part: slice, blocks: npu.View) -> npu.View:
        """A block for each row, which an instruction repeats along it."""
        self._core.broadcast(blocks[: length(part)], self.along_row(group, part))
        return blocks[: length(part)]

    def _fetch(self, entries: npu.View, part: slice) -> npu.View:
        core, span, values = self._core, self._span, self._ring.next(part)
        if span == 1:
            core.copy(values, entries[part])
        else:
            # A vector instruction must start on a block, so every fill starts at 0, and the longest goes first.
            for entry in range((part.stop - 1) // span, part.start // span - 1, -1):
                core.fill(values[: min(part.stop, (entry + 1) * span) - part.start], core.load(entries[entry]))
        if values.dtype is not self._dtype:
            core.cast(values.reinterpret(self._dtype), values)
        return values.reinterpret(self._dtype)


class Dequantizer:
    """Σ (a - zero_a)(b - zero_b) · scale_a · scale_b, from Σ ab and the sums of A's rows and B's columns."""

    def __init__(self, core: npu.Core, spec: Spec, tensors: Mapping[str, npu.View], shape: tuple[int, int]) -> None:
        self._core, self._group = core, spec.group
        self._blocks = [core.ub.alloc((shape[0], 8), "fp32", name="row_blocks") for _ in range(2)]
        self._tables = {}
        for side, operand in enumerate("ab"):
            span = spec.scale_span(operand)[side]
            for kind, dtype in (("scale", as_dtype("fp32")), ("zero", spec.accumulator), ("sum", spec.accumulator)):
                name = f"{kind}_{operand}"
                if table := tensors.get(name):
                    table = table[None] if table.ndim == 1 else table.T if operand == "a" and kind != "sum" else table
                    self._tables[name] = Lookup(core, name, table, shape[side], dtype, 1 if kind == "sum" else span)

    def remove_zero_points(self, values: npu.View, scratch: npu.View, strip: Tile, depth: slice) -> None:
        """Subtracts zero_a · Σb + zero_b · (Σa - k · zero_a), in the accumulator's type."""
        core, tables, group = self._core, self._tables, depth.start // self._group
        zero_a, sum_a = (blocks.reinterpret(values.dtype) for blocks in self._blocks)
        if "zero_a" in tables:
            zero_a = tables["zero_a"].down_column(group, strip.rows, zero_a)
            core.mul(scratch, tables["sum_b"].along_row(group, strip.columns), zero_a)
            core.sub(values, values, scratch)
        if "zero_b" in tables:
            sum_a = tables["sum_a"].down_column(group, strip.rows, sum_a)
            if "zero_a" in tables:
                core.mul(zero_a, zero_a, length(depth))
                core.sub(sum_a, sum_a, zero_a)
            core.mul(scratch, tables["zero_b"].along_row(group, strip.columns), sum_a)
            core.sub(values, values, scratch)

    def scale(self, values: npu.View, strip: Tile, depth: slice) -> None:
        core, tables, group = self._core, self._tables, depth.start // self._group
        core.mul(values, values, tables["scale_b"].along_row(group, strip.columns))
        if "scale_a" in tables:
            blocks = tables["scale_a"].down_column(group, strip.rows, self._blocks[0])
            core.mul(values, values, blocks)
