"""Quantizers on the vector cores whose outputs are a matmul's operands: one scale a token, or one an MX block."""

from math import frexp
from typing import Any, Literal

import numpy as np
from pydantic import Field

import npusim as npu
from npusim.files.schema import Count
from npusim.isa import formats, mx
from npusim.isa.dtypes import BLOCK_SCALED, as_dtype
from npusim.isa.instruction import lacking
from npusim.isa.layouts import ceil_div, round_up
from npusim.kernels.floats import QuantizerInputType
from npusim.kernels.matmul.convert import Converter
from npusim.kernels.matmul.spec import PAIRED_DEPTH

_SMALLEST_SCALE = 2.0**-126
_BYTES_FOR_EACH = 28
"""UB for each element of a tile: two inputs, two outputs, two fp32 copies and the types in between."""

_FP32, _INT32, _UINT8 = map(as_dtype, ("fp32", "int32", "uint8"))
_FRACTION_BITS = 23


class RowsParams(npu.Params):
    shape: tuple[Count, Count] = Field(description="[m, k]")
    dtype: QuantizerInputType = Field("fp16", description="The type of x: fp32, fp16 or bf16")


class PerTokenParams(RowsParams):
    out_dtype: Literal["int8", "int4", "fp8_e4m3", "fp8_e5m2"] = Field("int8", description="The type of q")


class MxParams(RowsParams):
    out_dtype: Literal["mxfp8_e4m3", "mxfp8_e5m2", "mxfp6_e3m2", "mxfp6_e2m3", "mxfp4_e2m1"] = "mxfp8_e4m3"
    scale_rule: Literal["floor", "round_up"] = Field("floor", description="How a block's scale is chosen")


def _tile_shape(core: "npu.Core", rows: int, columns: int) -> tuple[int, int]:
    """Whole rows where they fit, and few enough that every core has some."""
    room = max(1, core.ub.free // _BYTES_FOR_EACH // PAIRED_DEPTH) * PAIRED_DEPTH
    width = min(round_up(columns, PAIRED_DEPTH), room)
    return min(room // width, ceil_div(rows, core.count)), width


def _widened(core: "npu.Core", dst: npu.View, src: npu.View) -> npu.View:
    if src.dtype is _FP32:
        return src
    core.cast(dst, src)
    return dst


@npu.kernel(params=PerTokenParams)
def quantize_per_token(core: "npu.Core", x: npu.View, q: npu.View, scale: npu.View) -> None:
    """scale = max|row| / L and q = rint(x / scale) for each row, as quant_matmul takes them."""
    height, width = shape = _tile_shape(core, *x.shape)
    xs, qs = core.ub.ring(2, shape, x.dtype), core.ub.ring(2, shape, q.dtype)
    wides, scratches = core.ub.ring(1, shape, _FP32), core.ub.ring(1, shape, _FP32)
    scales, peaks = core.ub.ring(2, height, _FP32), core.ub.ring(1, height, _FP32)
    blocks = core.ub.ring(1, (height, _FP32.per_block), _FP32)
    convert, parts = Converter(core, shape, _FP32, q.dtype), core.tiles(x.shape[1], width)

    def load(rows: slice, columns: slice) -> npu.View:
        tile = xs.next(rows, columns)
        core.copy(tile, x[rows, columns])
        return _widened(core, wides.next(tile), tile)

    for rows in core.my_tiles(len(x), height):
        row_scales, peak, divisors = scales.next(rows), peaks.next(rows), blocks.next(rows)
        core.fill(row_scales, 0.0)
        for columns in parts:
            values, scratch = load(rows, columns), scratches.next(rows, columns)
            core.abs(scratch, values)
            core.reduce_max(peak, scratch, scratch)
            core.max(row_scales, row_scales, peak)
        core.div(row_scales, row_scales, formats.largest(q.dtype))
        core.max(row_scales, row_scales, _SMALLEST_SCALE)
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
def _per_token_tensors(shape: tuple[int, int], dtype: str, out_dtype: str) -> dict[str, Any]:
    return {"x": npu.Input(shape, dtype), "q": npu.Output(shape, out_dtype), "scale": npu.Output(shape[0], "fp32")}


@quantize_per_token.reference
def _per_token_reference(x: np.ndarray, out_dtype: str) -> dict[str, npu.Expect]:
    x = x.astype(np.float32)
    with np.errstate(all="ignore"):
        scale = np.maximum(np.abs(x).max(axis=1) / np.float32(formats.largest(out_dtype)), np.float32(_SMALLEST_SCALE))
        return {"q": npu.Expect(formats.round_to(x / scale[:, None], out_dtype)), "scale": npu.Expect(scale)}


@npu.kernel(params=MxParams)
def quantize_mx(core: "npu.Core", x: npu.View, elements: npu.View, scales: npu.View, scale_rule: str) -> None:
    """MX elements, and an e8m0 scale for each 32 along a row. Rows are padded with zeros to a multiple of 64."""
    name, casts = elements.dtype.name, core.chip.vector.casts
    through_bf16 = name not in casts.get("fp32", ())
    if through_bf16 and name not in casts.get("bf16", ()):
        raise lacking(core.chip, f"cast to {name}", lambda chip: any(name in to for to in chip.vector.casts.values()))
    height, width = shape = _tile_shape(core, *elements.shape)
    size, count = height * width, height * width // mx.GROUP
    xs, codes = core.ub.ring(2, size, x.dtype), core.ub.ring(2, size, elements.dtype)
    wides, scratches = core.ub.ring(1, size, _FP32), core.ub.ring(1, size, _FP32)
    exponents, spares = core.ub.ring(1, count, _INT32), core.ub.ring(1, count, _INT32)
    blocks, scale_codes = core.ub.ring(1, (count, _FP32.per_block), _FP32), core.ub.ring(2, (1, count), _UINT8)
    to_bytes = Converter(core, (1, count), _INT32, _UINT8)

    for rows, columns in core.my_tiles(elements.shape, shape):
        part = x[rows, columns.start : min(columns.stop, x.shape[1])]
        first = rows.start * elements.shape[1] + columns.start  # a tile is whole rows or part of one, so it is one run
        size = len(part) * (columns.stop - columns.start)
        tile, scratch, count = xs.next(size), scratches.next(size), size // mx.GROUP
        if part.size < size:
            core.fill(tile, 0.0)
        core.copy(tile.reshape(len(part), -1)[:, : part.shape[1]], part, pad=0)
        values = _widened(core, wides.next(size), tile)

        exponent, spare, factors = exponents.next(count), spares.next(count), blocks.next(count)
        _block_peaks(core, exponent.reinterpret(_FP32), values, scratch, factors)
        _scale_codes(core, exponent, spare, formats.largest(elements.dtype), scale_rule)
        scale_code = scale_codes.next(1, count)
        to_bytes(scale_code, exponent[None])
        core.copy(scales.reshape(-1)[first // mx.GROUP :][:count], scale_code.reinterpret("e8m0"))

        # The fp32 whose exponent field is 254 - code is the scale's reciprocal. Adding `spare` makes a NaN of code 255.
        core.mul(exponent, exponent, -(1 << _FRACTION_BITS))
        core.add(exponent, exponent, 2 * mx.SCALE_BIAS << _FRACTION_BITS)
        core.add(exponent, exponent, spare)
        core.broadcast(factors, exponent.reinterpret(_FP32))
        core.mul(scratch.reshape(count, mx.GROUP), values.reshape(count, mx.GROUP), factors)
        result = codes.next(size)
        core.cast(result, _to_odd_bf16(core, scratch, wides.next(size)) if through_bf16 else scratch, saturate=True)
        core.copy(elements.reshape(-1)[first : first + size], result)


def _block_peaks(core: "npu.Core", peaks: npu.View, values: npu.View, scratch: npu.View, blocks: npu.View) -> None:
    core.abs(scratch, values)
    groups, quarter = scratch.reshape(-1, mx.GROUP), mx.GROUP // 4
    core.max(groups[:, : 2 * quarter], groups[:, : 2 * quarter], groups[:, 2 * quarter :])
    core.max(blocks, groups[:, :quarter], groups[:, quarter : 2 * quarter])
    core.reduce_max(peaks, blocks)


def _scale_codes(core: "npu.Core", peaks: npu.View, not_finite: npu.View, largest: float, rule: str) -> None:
    """Turns the bits of each block's peak into its e8m0 code, and sets `not_finite` to 255 or 0."""
    significand, exponent = frexp(largest)
    core.bit_and(peaks, peaks, 2**31 - 1)
    core.min(peaks, peaks, 255 << _FRACTION_BITS)
    core.shift_right(not_finite, peaks, _FRACTION_BITS)
    core.add(not_finite, not_finite, -254)
    core.max(not_finite, not_finite, 0)
    core.mul(not_finite, not_finite, 255)
    if rule == "round_up":  # a fraction above that of the largest element carries into the exponent
        core.add(peaks, peaks, int((2 - 2 * significand) * 2**_FRACTION_BITS) - 1)
    core.shift_right(peaks, peaks, _FRACTION_BITS)
    core.add(peaks, peaks, 1 - exponent)
    core.max(peaks, peaks, not_finite)


def _to_odd_bf16(core: "npu.Core", values: npu.View, spare: npu.View) -> npu.View:
    """Whatever bf16 drops sets its last bit, so that rounding it again gives what rounding once would."""
    bits, sticky = values.reinterpret(_INT32), spare.reinterpret(_INT32)
    core.bit_and(sticky, bits, 0xFFFF)
    core.add(sticky, sticky, 0xFFFF)
    core.bit_or(bits, bits, sticky)
    narrow = spare.reinterpret("bf16")[: values.size]
    core.cast(narrow, values, "trunc")
    return narrow


@quantize_mx.tensors
def _mx_tensors(shape: tuple[int, int], dtype: str, out_dtype: str) -> dict[str, Any]:
    rows, k = shape[0], round_up(shape[1], PAIRED_DEPTH)
    return {
        "x": npu.Input(shape, dtype),
        "elements": npu.Output((rows, k), BLOCK_SCALED[out_dtype]),
        "scales": npu.Output((rows, k // mx.GROUP), "e8m0"),
    }


@quantize_mx.reference
def _mx_reference(x: np.ndarray, out_dtype: str, scale_rule: str) -> dict[str, npu.Expect]:
    padded = np.pad(x, [(0, 0), (0, -x.shape[1] % PAIRED_DEPTH)])
    elements, scales = mx.quantize(padded, BLOCK_SCALED[out_dtype], scale_rule)
    return {"elements": npu.Expect(elements), "scales": npu.Expect(scales)}
