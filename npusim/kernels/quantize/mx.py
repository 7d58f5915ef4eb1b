"""Quantization to MX elements and scales, as a block-scaled matmul takes them."""

from math import frexp
from typing import Any, Literal

import numpy as np
from pydantic import Field

import npusim as npu
from npusim.dtypes import BLOCK_SCALED, as_dtype
from npusim.isa import formats, mx
from npusim.isa.instruction import lacking
from npusim.isa.layouts import round_up
from npusim.kernels.convert import Converter
from npusim.kernels.floats import BLOCK_LANES, FP32
from npusim.kernels.quantize.rows import PAIR, RowsParams, tile_shape, widened

_INT32, _UINT8 = as_dtype("int32"), as_dtype("uint8")
_FRACTION_BITS = 23


class MxParams(RowsParams):
    out_dtype: Literal["mxfp8_e4m3", "mxfp8_e5m2", "mxfp6_e3m2", "mxfp6_e2m3", "mxfp4_e2m1"] = Field(
        "mxfp8_e4m3", description="The type of the result"
    )
    scale_rule: Literal["floor", "round_up"] = Field("floor", description="How a block's scale is chosen")


@npu.kernel(params=MxParams)
def quantize_mx(core: npu.Core, x: npu.View, elements: npu.View, scales: npu.View, scale_rule: str) -> None:
    """MX elements, and an e8m0 scale for each 32 along a row. Rows are padded with zeros to a multiple of 64."""
    name, casts = elements.dtype.name, core.chip.vector.casts
    through_bf16 = name not in casts.get("fp32", ())
    if through_bf16 and name not in casts.get("bf16", ()):
        raise lacking(core.chip, f"cast to {name}", lambda chip: any(name in to for to in chip.vector.casts.values()))
    height, width = shape = tile_shape(core, *elements.shape)
    size, count = height * width, height * width // mx.GROUP
    xs, codes = core.ub.ring(2, size, x.dtype), core.ub.ring(2, size, elements.dtype)
    wides, scratches = core.ub.ring(1, size, FP32), core.ub.ring(1, size, FP32)
    exponents, spares = core.ub.ring(1, count, _INT32), core.ub.ring(1, count, _INT32)
    blocks, scale_codes = core.ub.ring(1, (count, BLOCK_LANES), FP32), core.ub.ring(2, (1, count), _UINT8)
    to_bytes = Converter(core, (1, count), _INT32, _UINT8)

    for rows, columns in core.my_tiles(elements.shape, shape):
        part = x[rows, columns.start : min(columns.stop, x.shape[1])]
        first = rows.start * elements.shape[1] + columns.start  # a tile is whole rows or part of one, so it is one run
        size = len(part) * (columns.stop - columns.start)
        tile, scratch, count = xs.next(size), scratches.next(size), size // mx.GROUP
        if part.size < size:
            core.fill(tile, 0.0)
        core.copy(tile.reshape(len(part), -1)[:, : part.shape[1]], part, pad=0)
        values = widened(core, wides.next(size), tile)

        exponent, spare, factors = exponents.next(count), spares.next(count), blocks.next(count)
        _block_peaks(core, exponent.reinterpret(FP32), values, scratch, factors)
        _scale_codes(core, exponent, spare, formats.largest(elements.dtype), scale_rule)
        scale_code = scale_codes.next(1, count)
        to_bytes(scale_code, exponent[None])
        core.copy(scales.reshape(-1)[first // mx.GROUP :][:count], scale_code.reinterpret("e8m0"))

        # The fp32 whose exponent field is 254 - code is the scale's reciprocal. Adding `spare` makes a NaN of code 255.
        core.mul(exponent, exponent, -(1 << _FRACTION_BITS))
        core.add(exponent, exponent, 2 * mx.SCALE_BIAS << _FRACTION_BITS)
        core.add(exponent, exponent, spare)
        core.broadcast(factors, exponent.reinterpret(FP32))
        core.mul(scratch.reshape(count, mx.GROUP), values.reshape(count, mx.GROUP), factors)
        result = codes.next(size)
        core.cast(result, _to_odd_bf16(core, scratch, wides.next(size)) if through_bf16 else scratch, saturate=True)
        core.copy(elements.reshape(-1)[first : first + size], result)


def _block_peaks(core: npu.Core, peaks: npu.View, values: npu.View, scratch: npu.View, blocks: npu.View) -> None:
    core.abs(scratch, values)
    groups, quarter = scratch.reshape(-1, mx.GROUP), mx.GROUP // 4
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
def _tensors(shape: tuple[int, int], dtype: str, out_dtype: str) -> dict[str, Any]:
    rows, k = shape[0], round_up(shape[1], PAIR)
    return {
        "x": npu.Input(shape, dtype),
        "elements": npu.Output((rows, k), BLOCK_SCALED[out_dtype]),
        "scales": npu.Output((rows, k // mx.GROUP), "e8m0"),
    }


@quantize_mx.reference
def _reference(x: np.ndarray, out_dtype: str, scale_rule: str) -> dict[str, npu.Expect]:
    padded = np.pad(x, [(0, 0), (0, -x.shape[1] % PAIR)])
    elements, scales = mx.quantize(padded, BLOCK_SCALED[out_dtype], scale_rule)
    return {"elements": npu.Expect(elements), "scales": npu.Expect(scales)}
