"""The vector unit's share: how a tile gets there from L0C, and all that happens to it on the way to C."""

from collections.abc import Mapping
from functools import partial
from itertools import product

import npusim as npu
from npusim import as_dtype, round_up, spans
from npusim.kernels.matmul.block import Accumulator
from npusim.kernels.matmul.plan import FREE, HAND_OVER, READY, MatmulPlan, OutputTile, Task, cut, length
from npusim.kernels.tiles import FRACTAL, Converter, Transposer, stops


class TableLoader:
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

    def __init__(
        self, core: npu.Core, plan: MatmulPlan, tensors: Mapping[str, npu.View], shape: tuple[int, int]
    ) -> None:
        spec = plan.spec
        self._core, self._group, self._tops = core, spec.group, plan.tops
        self._blocks = [core.ub.alloc((shape[0], 8), "fp32", name="row_blocks") for _ in range(2)]
        self._tables = {}
        for side, operand in enumerate("ab"):
            span = spec.scale_span(operand)[side]
            for kind, dtype in (
                ("scale", as_dtype("fp32")),
                ("zero", spec.zero_point_type),
                ("sum", spec.zero_point_type),
            ):
                name = f"{kind}_{operand}"
                if table := tensors.get(name):
                    table = table[None] if table.ndim == 1 else table.T if operand == "a" and kind != "sum" else table
                    self._tables[name] = TableLoader(
                        core, name, table, shape[side], dtype, 1 if kind == "sum" else span
                    )

    def remove_zero_points(self, values: npu.View, scratch: npu.View, strip: OutputTile, depth: slice) -> None:
        """Subtracts zero_a · Σb + zero_b · (Σa - k · zero_a)."""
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

    def scale(self, values: npu.View, strip: OutputTile, depth: slice) -> None:
        core, tables, group = self._core, self._tables, depth.start // self._group
        # There are several groups of K, or several problems, but never both.
        core.mul(values, values, tables["scale_b"].along_row(group + strip.problem, strip.columns))
        if "scale_a" in tables:
            top = self._tops[strip.problem]
            rows = slice(top + strip.rows.start, top + strip.rows.stop)
            blocks = tables["scale_a"].down_column(group, rows, self._blocks[0])
            core.mul(values, values, blocks)


_WIDEST_STRIP = 256
_SIDE_BYTES = 128
"""What a strip's scales, zero points and bias take at most for each of its rows and columns."""


class VectorEpilogue:
    """Works on strips of a tile in UB: scales, bias, addend, activation, ReLU, `out_scale`, the cast and the store."""

    def __init__(self, core: npu.Core, plan: MatmulPlan, tensors: Mapping[str, npu.View]) -> None:
        spec, tiling, ub = plan.spec, plan.tiling, core.ub
        self._core, self._spec, self._matrix = core, spec, partial(plan.matrix, tensors)
        self._type = spec.accumulator if spec.is_exact else as_dtype("fp32")
        band = tiling.rows_per_vector_core(spec)
        self._groups = ub.alloc((band, tiling.n), "fp32", name="groups") if spec.groups > 1 else None
        self.last_reader = (
            "v" if self._groups or spec.params.layout_c == "col" else "mte3"
        )  # the pipe that is last to use a strip's values
        self.shape = shape = self._strip_shape(plan, band)
        self.incoming = ub.ring(2, shape, spec.accumulator, name="incoming")
        self.scratch = ub.ring(1, shape, self._type, name="scratch")
        self.outgoing = ub.ring(2, shape, spec.out, name="outgoing")
        self.total = ub.ring(1, shape, spec.accumulator, name="total") if plan.work.sums else self.incoming
        self._to_output = Converter(core, shape, self._type, spec.out)
        self._transposer = Transposer(core, shape, spec.out) if spec.params.layout_c == "col" else None
        self._dequantizer = Dequantizer(core, plan, tensors, shape) if spec.quant else None
        bias, scale = None if spec.bias_in_cube else tensors.get("bias"), tensors.get("scale_c")
        self._bias = TableLoader(core, "bias", bias[None], shape[1], self._type) if bias else None
        self._scale = TableLoader(core, "scale_c", scale[None], shape[1], self._type) if scale else None
        if spec.params.epilogue == "add":
            self._addends = ub.ring(2, shape, spec.addend, name="addend")

    def _strip_shape(self, plan: MatmulPlan, band: int) -> tuple[int, int]:
        spec, free = plan.spec, self._core.ub.free
        types = [*[spec.accumulator] * (3 + bool(plan.work.sums)), spec.out, spec.out]
        types += stops(spec.chip, self._type, spec.out) + [spec.addend] * 2 * (spec.params.epilogue == "add")
        types += [spec.out] * 6 * (spec.params.layout_c == "col")  # three buffers, with room for padding
        each = sum(dtype.bits for dtype in types) / 8
        columns = min(round_up(plan.tiling.n, 64), _WIDEST_STRIP)
        while columns > 64 and FRACTAL * (columns * each + _SIDE_BYTES) + columns * _SIDE_BYTES > free:
            columns -= 64
        rows = int((free - columns * _SIDE_BYTES) / (columns * each + _SIDE_BYTES))
        return max(FRACTAL, min(rows, band) // FRACTAL * FRACTAL), columns

    def strips(self, rows: slice, columns: slice, height: int | None = None) -> list[tuple[slice, slice]]:
        """The strips that cover a part of a tile, down each band of columns."""
        down = cut(rows.start, rows.stop, min(height or self.shape[0], self.shape[0]))
        return [(r, c) for c, r in product(cut(columns.start, columns.stop, self.shape[1]), down)]

    def finish(self, values: npu.View, task: Task, rows: slice, columns: slice, own_rows: slice) -> None:
        """`rows` and `columns` place the strip in its tile, and `own_rows` in the band that this core takes."""
        core, strip = self._core, task.tile.part(rows, columns)
        scratch = self.scratch.next(values)
        if self._dequantizer:
            values = self._cast(values, self._spec.zero_point_type)
            self._dequantizer.remove_zero_points(values, scratch.reinterpret(values.dtype), strip, task.depth)
        values = self._cast(values, self._type)
        if self._dequantizer:
            self._dequantizer.scale(values, strip, task.depth)
        if self._groups:
            total = self._groups[own_rows, columns]
            if task.depth.start:
                core.add(total, total, values)
            else:
                core.add(total, values, 0.0)
            values = total
        if task.depth.stop == self._spec.k:
            if self._bias:
                core.add(values, values, self._bias.along_row(0, strip.columns))
            self._activate(values, scratch, strip)
            self._store(values, strip)

    def _cast(self, values: npu.View, dtype: npu.DType) -> npu.View:
        if values.dtype is not dtype:
            self._core.cast(values.reinterpret(dtype), values)
        return values if values.dtype is dtype else values.reinterpret(dtype)

    def _activate(self, values: npu.View, scratch: npu.View, strip: OutputTile) -> None:
        core, spec = self._core, self._spec
        if spec.params.epilogue == "add":
            addend = self._addends.next(values)
            core.copy(addend, self._matrix("addend", strip.problem)[strip.rows, strip.columns])
            if addend.dtype is not values.dtype:
                core.cast(scratch, addend)
                addend = scratch
            core.add(values, values, addend)
        if spec.activation:
            spec.activation.tile(core, values, values, scratch)
        if spec.params.relu:
            core.relu(values, values)
        if self._scale:
            core.mul(values, values, self._scale.along_row(0, strip.columns))
        elif isinstance(spec.params.out_scale, float):
            core.mul(values, values, spec.params.out_scale)

    def _store(self, values: npu.View, strip: OutputTile) -> None:
        if values.dtype is not self._spec.out:
            result = self.outgoing.next(values)
            self._to_output(result, values)
            values = result
        c = self._matrix("c", strip.problem)[strip.rows, strip.columns]
        self._core.copy(*((c.T, self._transposer(values)) if self._transposer else (c, values)))


class TileHandover:
    """Slots that a cube core fills and its vector cores empty, each of them taking a band of the rows."""

    def __init__(self, core: npu.Core, plan: MatmulPlan, tensors: Mapping[str, npu.View]) -> None:
        spec, tiling = plan.spec, plan.tiling
        self._core, self._unit_flag = core, HAND_OVER if spec.params.unit_flag else 0
        self._stages, self._band = spec.params.handover_stages or 1, tiling.rows_per_vector_core(spec)
        self._count, self._total = 0, sum(task.slot is None for task in plan.work.tasks[core.group])
        self._in_gm = spec.params.handover == "gm"
        if self._in_gm:
            self._slots = list(tensors["handover"][core.group])
        else:
            ring = core.ub.ring(self._stages, (self._band, tiling.n), spec.accumulator, name="handover")
            self._slots = [ring[slot] for slot in range(self._stages)]

    def give(self, accumulators: list[Accumulator]) -> None:
        """On the cube core."""
        core, slot = self._core, self._slots[self._count % self._stages]
        if self._count >= self._stages:
            core.wait(FREE, "fix")
        for values, rows, columns, _ in accumulators:
            if self._in_gm:
                core.copy(slot[rows, columns], values, unit_flag=self._unit_flag)
                continue
            for lane, band in enumerate(spans(rows.stop, self._band)):
                if (top := max(rows.start, band.start)) < band.stop:
                    target = slot[top - band.start : length(band), columns]
                    source = values[top - rows.start : band.stop - rows.start]
                    core.copy(target, source, peer=lane, unit_flag=self._unit_flag)
        core.signal(READY, "fix")
        self._count += 1

    def take(self, task: Task, epilogue: VectorEpilogue) -> None:
        """On each vector core."""
        core, slot = self._core, self._slots[self._count % self._stages]
        height, width = task.tile.shape
        top = core.lane * self._band
        core.wait(READY, "mte2" if self._in_gm else "s")
        for rows, columns in epilogue.strips(slice(top, min(top + self._band, height)), slice(0, width)):
            own_rows = slice(rows.start - top, rows.stop - top)
            if self._in_gm:
                values = epilogue.incoming.next(rows, columns)
                core.copy(values, slot[rows, columns])
            else:
                values = slot[own_rows, columns]
            epilogue.finish(values, task, rows, columns, own_rows)
        self._count += 1
        if self._count + self._stages <= self._total:
            core.signal(FREE, "mte2" if self._in_gm else epilogue.last_reader)
