"""Quantization with one scale for each row, as quant_matmul takes it."""

from typing import Any, Literal

import numpy as np
from pydantic import Field

import npusim as npu
from npusim.isa import formats
from npusim.kernels.convert import Converter
from npusim.kernels.floats import BLOCK_LANES, FP32, SMALLEST_NORMAL
from npusim.kernels.quantize.rows import RowsParams, tile_shape, widened


class PerTokenParams(RowsParams):
    out_dtype: Literal["int8", "int4", "fp8_e4m3", "fp8_e5m2"] = Field("int8", description="The type of q")


@npu.kernel(params=PerTokenParams)
def quantize_per_token(core: npu.Core, x: npu.View, q: npu.View, scale: npu.View) -> None:
    """scale = max|row| / L and q = rint(x / scale) for each row, as quant_matmul takes them."""
    height, width = shape = tile_shape(core, *x.shape)
    xs, qs = core.ub.ring(2, shape, x.dtype), core.ub.ring(2, shape, q.dtype)
    wides, scratches = core.ub.ring(1, shape, FP32), core.ub.ring(1, shape, FP32)
    scales, peaks = core.ub.ring(2, height, FP32), core.ub.ring(1, height, FP32)
    blocks = core.ub.ring(1, (height, BLOCK_LANES), FP32)
    convert, parts = Converter(core, shape, FP32, q.dtype), core.tiles(x.shape[1], width)

    def load(rows: slice, columns: slice) -> npu.View:
        tile = xs.next(rows, columns)
        core.copy(tile, x[rows, columns])
        return widened(core, wides.next(tile), tile)

    for rows in core.my_tiles(len(x), height):
        row_scales, peak, divisors = scales.next(rows), peaks.next(rows), blocks.next(rows)
        core.fill(row_scales, 0.0)
        for columns in parts:
            values, scratch = load(rows, columns), scratches.next(rows, columns)
            core.abs(scratch, values)
            core.reduce_max(peak, scratch, scratch)
            core.max(row_scales, row_scales, peak)
        core.div(row_scales, row_scales, formats.largest(q.dtype))
        core.max(row_scales, row_scales, SMALLEST_NORMAL)
        core.copy(scale[rows], row_scales)
        core.broadcast(divisors, row_scales)
        for columns in parts:
            if len(parts) > 1:
                values = load(rows, columns)
            scratch, codes = scratches.next(rows, columns), qs.next(rows, columns)
            core.div(scratch, values, divisors)
            convert(codes, scratch)
            core.copy(q[rows, columns], codes)


@quantize_per_token.tensors
def _tensors(shape: tuple[int, int], dtype: str, out_dtype: str) -> dict[str, Any]:
    return {"x": npu.Input(shape, dtype), "q": npu.Output(shape, out_dtype), "scale": npu.Output(shape[0], "fp32")}


@quantize_per_token.reference
def _reference(x: np.ndarray, out_dtype: str) -> dict[str, npu.Expect]:
    x = x.astype(np.float32)
    with np.errstate(all="ignore"):
        scale = np.maximum(np.abs(x).max(axis=1) / np.float32(formats.largest(out_dtype)), np.float32(SMALLEST_NORMAL))
        return {"q": npu.Expect(formats.round_to(x / scale[:, None], out_dtype)), "scale": npu.Expect(scale)}
