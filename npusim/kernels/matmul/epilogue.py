"""The vector unit's share: all that happens to a product between the accumulator and C."""

from collections.abc import Mapping
from itertools import product

import npusim as npu
from npusim.dtypes import as_dtype
from npusim.isa.layouts import FRACTAL, round_up
from npusim.kernels.convert import Converter, stops
from npusim.kernels.matmul.dequantize import Dequantizer, Lookup
from npusim.kernels.matmul.order import cut
from npusim.kernels.matmul.plan import Plan
from npusim.kernels.matmul.problem import Problems
from npusim.kernels.matmul.work import Task, Tile

_WIDEST_STRIP = 256
_SIDE_BYTES = 128
"""What a strip's scales, zero points and bias take at most for each of its rows and columns."""


class Finisher:
    """Works on strips of a tile in UB: scales, bias, addend, activation, ReLU, `out_scale`, the cast and the store."""

    def __init__(self, core: npu.Core, plan: Plan, problems: Problems, tensors: Mapping[str, npu.View]) -> None:
        spec, tiling, ub = plan.spec, plan.tiling, core.ub
        self._core, self._spec, self._problems = core, spec, problems
        self._type = spec.accumulator if spec.is_exact else as_dtype("fp32")
        band = tiling.rows_per_vector_core(spec)
        self._groups = ub.alloc((band, tiling.n), "fp32", name="groups") if spec.groups > 1 else None
        self.last_reader = "v" if self._groups else "mte3"  # the pipe that is last to use a strip's values
        self.shape = shape = self._strip_shape(plan, band)
        self.incoming = ub.ring(2, shape, spec.accumulator, name="incoming")
        self.scratch = ub.ring(1, shape, self._type, name="scratch")
        self.outgoing = ub.ring(2, shape, spec.out, name="outgoing")
        self.total = ub.ring(1, shape, spec.accumulator, name="total") if plan.work.sums else self.incoming
        self._to_output = Converter(core, shape, self._type, spec.out)
        self._dequantizer = Dequantizer(core, spec, tensors, shape) if spec.quant else None
        bias, scale = None if spec.bias_in_cube else tensors.get("bias"), tensors.get("scale_c")
        self._bias = Lookup(core, "bias", bias[None], shape[1], self._type) if bias else None
        self._scale = Lookup(core, "scale_c", scale[None], shape[1], self._type) if scale else None
        if spec.params.epilogue == "add":
            self._addends = ub.ring(2, shape, spec.addend, name="addend")

    def _strip_shape(self, plan: Plan, band: int) -> tuple[int, int]:
        spec, free = plan.spec, self._core.ub.free
        types = [*[spec.accumulator] * (3 + bool(plan.work.sums)), spec.out, spec.out]
        types += stops(spec.chip, self._type, spec.out) + [spec.addend] * 2 * (spec.params.epilogue == "add")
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
            self._dequantizer.remove_zero_points(values, scratch.reinterpret(values.dtype), strip, task.depth)
        if values.dtype is not self._type:
            core.cast(values.reinterpret(self._type), values)
            values = values.reinterpret(self._type)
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

    def _activate(self, values: npu.View, scratch: npu.View, strip: Tile) -> None:
        core, spec = self._core, self._spec
        if source := self._problems[strip.problem].addend:
            addend = self._addends.next(values)
            core.copy(addend, source[strip.rows, strip.columns])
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

    def _store(self, values: npu.View, strip: Tile) -> None:
        if values.dtype is not self._spec.out:
            result = self.outgoing.next(values)
            self._to_output(result, values)
            values = result
        self._core.copy(self._problems[strip.problem].c[strip.rows, strip.columns], values)
