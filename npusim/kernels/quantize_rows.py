"""The quantizers that work along the rows of a matrix: a scale for each row, or for each MX block."""

from math import frexp
from typing import Any, Literal

import numpy as np
from pydantic import Field

import npusim as npu
from npusim import as_dtype, ceil_div, round_up, spans
from npusim.kernels import formats
from npusim.kernels.formats import HOST_CHUNK, MX_BIAS, MX_GROUP, element_type, mx_quantize, saturate, widen
from npusim.kernels.rows import RowTiles, RowWork, Tile
from npusim.kernels.tiles import (
    BLOCK_LANES,
    FP32,
    PITCH_OVERHEAD,
    SMALLEST_NORMAL,
    Converter,
    Count,
    FloatType,
    InputLayout,
    matrix,
)
from npusim.kernels.transpose import transpose

PAIR = 2 * MX_GROUP
"""The Cube takes MX scales in pairs, so tiles and rows are multiples of this."""


class RowsParams(npu.Params):
    shape: tuple[Count, Count] = Field(description="[m, k]")
    dtype: FloatType = Field("fp16", description="The type of x: fp32, fp16 or bf16")
    layout: InputLayout = "row"


def _declare_x(params: RowsParams) -> dict[str, Any]:
    rows = npu.Workspace(params.shape, params.dtype) if params.layout == "col" else None
    return {"x": npu.Input(params.shape, params.dtype, params.layout), "x_rows": rows}


def _in_rows(core: npu.Core, x: npu.View, x_rows: npu.View | None) -> npu.View:
    """x itself, or a workspace into which the cores first transpose its columns."""
    if x_rows is None:
        return x
    with core.scope():
        room = core.ub.free / (x.dtype.nbytes(4) * PITCH_OVERHEAD)
        transpose.body(core, x.T, x_rows, tile=int(min(room, x.size / core.count)), stages=2)
    core.sync_all()
    return x_rows


class PerTokenParams(RowsParams):
    out_dtype: Literal["int8", "int4", "fp8_e4m3", "fp8_e5m2"] = Field("int8", description="The type of q")


@npu.kernel(params=PerTokenParams)
def quantize_per_token(core: npu.Core, x: npu.View, x_rows: npu.View | None, q: npu.View, scale: npu.View) -> None:
    """scale = max|row| / L and q = rint(x / scale) for each row, as quant_matmul takes them."""
    core.scalar_work("vector_tiling")
    x = _in_rows(core, x, x_rows)
    work = RowWork(len(x), x.shape[1], x.dtype, 1, 2, 7, _room_for_codes, whole_rows=True)
    tiles = RowTiles(core, work, stages=2)
    height = tiles.tile[0]
    qs, convert = core.ub.ring(2, tiles.tile, q.dtype), Converter(core, tiles.tile, FP32, q.dtype)
    scales, peaks = core.ub.ring(2, height, FP32), core.ub.alloc(height, FP32)
    blocks = core.ub.alloc((height, BLOCK_LANES), FP32)
    for (rows, columns, gathers, stores), (tile,) in tiles.stream(tiles.in_passes(), lambda r, c, *_: [x[r, c]]):
        values, scratch, divisors = tiles.widen(tile), matrix(tiles.wide[1], *tile.shape), blocks[: len(tile)]
        if gathers:
            if not columns.start:
                core.fill(row_scales := scales.next(rows), 0.0)
            core.abs(scratch, values)
            core.reduce_max(peak := peaks[: len(tile)], scratch, scratch)
            core.max(row_scales, row_scales, peak)
        if gathers and columns.stop == work.columns:
            core.div(row_scales, row_scales, formats.largest(q.dtype))
            core.max(row_scales, row_scales, SMALLEST_NORMAL)
            core.copy(scale[rows], row_scales)
            core.broadcast(divisors, row_scales)
        if stores:
            core.div(scratch, values, divisors)
            convert(codes := qs.next(tile), scratch)
            core.copy(q[rows, columns], codes)


def _room_for_codes(tile: Tile) -> int:
    """Two tiles of codes, the types on the way to them, and each row's scale."""
    return tile[0] * (8 * round_up(tile[1], PAIR) + 48)


@quantize_per_token.tensors
def _tensors(params: RowsParams, shape: tuple[int, int], out_dtype: str) -> dict[str, Any]:
    return {**_declare_x(params), "q": npu.Output(shape, out_dtype), "scale": npu.Output(shape[0], "fp32")}


@quantize_per_token.reference
def _reference(x: np.ndarray, out_dtype: str) -> dict[str, npu.Expect]:
    dtype = as_dtype(out_dtype)
    q, scale = np.empty(x.shape, np.float32 if dtype.is_float else np.int8), np.empty(len(x), np.float32)
    for rows in spans(len(x), ceil_div(HOST_CHUNK, x.shape[1])):
        values = widen(x[rows], np.float32)
        scale[rows] = np.maximum(np.abs(values).max(axis=1) / np.float32(formats.largest(dtype)), SMALLEST_NORMAL)
        values /= scale[rows, None]
        q[rows] = formats.round_to(values, dtype) if dtype.is_float else saturate(values, dtype)
    return {"q": npu.Expect(q), "scale": npu.Expect(scale)}


_INT32, _UINT8 = as_dtype("int32"), as_dtype("uint8")
_FRACTION_BITS = 23


class MxParams(RowsParams):
    out_dtype: Literal["mxfp8_e4m3", "mxfp8_e5m2", "mxfp6_e3m2", "mxfp6_e2m3", "mxfp4_e2m1"] = Field(
        "mxfp8_e4m3", description="The type of the result"
    )
    scale_rule: Literal["floor", "round_up"] = Field("floor", description="How a block's scale is chosen")


@npu.kernel(params=MxParams)
def quantize_mx(
    core: npu.Core, x: npu.View, x_rows: npu.View | None, elements: npu.View, scales: npu.View, scale_rule: str
) -> None:
    """MX elements, and an e8m0 scale for each 32 along a row. Rows are padded with zeros to a multiple of 64."""
    core.scalar_work("vector_tiling")
    x = _in_rows(core, x, x_rows)
    through_bf16 = elements.dtype.name not in core.chip.vector.casts.get("fp32", ())
    work = RowWork(len(x), elements.shape[1], x.dtype, 1, 2, 9, lambda tile: 5 * tile[0] * tile[1])
    height, width = shape = work.tiles(core.ub.free, core.count, stages=2)[0]
    size, count = height * width, height * width // MX_GROUP
    xs, codes = core.ub.ring(2, size, x.dtype), core.ub.ring(2, size, elements.dtype)
    wides, scratches = core.ub.ring(1, size, FP32), core.ub.ring(1, size, FP32)
    exponents, spares = core.ub.ring(1, count, _INT32), core.ub.ring(1, count, _INT32)
    blocks, scale_codes = core.ub.ring(1, (count, BLOCK_LANES), FP32), core.ub.ring(2, (1, count), _UINT8)
    to_bytes = Converter(core, (1, count), _INT32, _UINT8)

    for rows, columns in core.my_tiles(elements.shape, shape):
        part = x[rows, columns.start : min(columns.stop, x.shape[1])]
        first = rows.start * elements.shape[1] + columns.start  # a tile is whole rows or part of one, so it is one run
        size = len(part) * (columns.stop - columns.start)
        tile, scratch, count = xs.next(size), scratches.next(size), size // MX_GROUP
        if part.size < size:
            core.fill(tile, 0.0)
        core.copy(tile.reshape(len(part), -1)[:, : part.shape[1]], part, pad=0)
        values = tile if tile.dtype is FP32 else wides.next(size)
        if values is not tile:
            core.cast(values, tile)

        exponent, spare, factors = exponents.next(count), spares.next(count), blocks.next(count)
        _block_peaks(core, exponent.reinterpret(FP32), values, scratch, factors)
        _scale_codes(core, exponent, spare, formats.largest(elements.dtype), scale_rule)
        scale_code = scale_codes.next(1, count)
        to_bytes(scale_code, exponent[None])
        core.copy(scales.reshape(-1)[first // MX_GROUP :][:count], scale_code.reinterpret("e8m0"))

        # The fp32 whose exponent field is 254 - code is the scale's reciprocal. Adding `spare` makes a NaN of code 255.
        core.mul(exponent, exponent, -(1 << _FRACTION_BITS))
        core.add(exponent, exponent, 2 * MX_BIAS << _FRACTION_BITS)
        core.add(exponent, exponent, spare)
        core.broadcast(factors, exponent.reinterpret(FP32))
        core.mul(scratch.reshape(count, MX_GROUP), values.reshape(count, MX_GROUP), factors)
        result = codes.next(size)
        core.cast(result, _to_odd_bf16(core, scratch, wides.next(size)) if through_bf16 else scratch, saturate=True)
        core.copy(elements.reshape(-1)[first : first + size], result)


def _block_peaks(core: npu.Core, peaks: npu.View, values: npu.View, scratch: npu.View, blocks: npu.View) -> None:
    core.abs(scratch, values)
    groups, quarter = scratch.reshape(-1, MX_GROUP), MX_GROUP // 4
    core.max(groups[:, : 2 * quarter], groups[:, : 2 * quarter], groups[:, 2 * quarter :])
    core.max(blocks, groups[:, :quarter], groups[:, quarter : 2 * quarter])
    core.reduce_max(peaks, blocks)


def _scale_codes(core: npu.Core, peaks: npu.View, not_finite: npu.View, largest: float, rule: str) -> None:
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


def _to_odd_bf16(core: npu.Core, values: npu.View, spare: npu.View) -> npu.View:
    """Whatever bf16 drops sets its last bit, so that rounding it again gives what rounding once would."""
    bits, sticky = values.reinterpret(_INT32), spare.reinterpret(_INT32)
    core.bit_and(sticky, bits, 0xFFFF)
    core.add(sticky, sticky, 0xFFFF)
    core.bit_or(bits, bits, sticky)
    narrow = spare.reinterpret("bf16")[: values.size]
    core.cast(narrow, values, "trunc")
    return narrow


@quantize_mx.tensors
def _mx_tensors(params: RowsParams, shape: tuple[int, int], out_dtype: str) -> dict[str, Any]:
    rows, k = shape[0], round_up(shape[1], PAIR)
    return {
        **_declare_x(params),
        "elements": npu.Output((rows, k), element_type(out_dtype)),
        "scales": npu.Output((rows, k // MX_GROUP), "e8m0"),
    }


@quantize_mx.reference
def _mx_reference(x: np.ndarray, out_dtype: str, scale_rule: str) -> dict[str, npu.Expect]:
    k = round_up(x.shape[1], PAIR)
    elements, scales = np.empty((len(x), k), np.float32), np.empty((len(x), k // MX_GROUP), np.float32)
    for rows in spans(len(x), ceil_div(HOST_CHUNK, k)):
        padded = np.pad(x[rows], [(0, 0), (0, k - x.shape[1])])
        elements[rows], scales[rows] = mx_quantize(padded, element_type(out_dtype), scale_rule)
    return {"elements": npu.Expect(elements), "scales": npu.Expect(scales)}
