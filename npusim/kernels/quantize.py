"""Global quantization, in which one pass finds max|x| across the cores and a second makes codes, and its inverse."""

from collections.abc import Iterator
from functools import lru_cache
from math import inf, prod
from typing import Annotated, Any

import numpy as np
from pydantic import AfterValidator, Field, model_validator

import npusim as npu
from npusim import Hardware, as_dtype, round_up
from npusim.kernels import tiles
from npusim.kernels.formats import widen
from npusim.kernels.tiles import BLOCK, SMALLEST_NORMAL, Count, FloatType, spread_pitch, stream, tile_sizes, wide_tile

_HOST_BLOCK = 256, 512
"""The host works in blocks that stay in its cache, transposed or not."""


def _code_bits(bits: int) -> int:
    if bits not in (8, 4):
        raise ValueError(f"codes have 8 or 4 bits, not {bits}")
    return bits


class CodeParams(tiles.TiledParams):
    shape: npu.Shape = Field(description="Of x")
    dtype: FloatType = "fp16"
    bits: Annotated[Count, AfterValidator(_code_bits)] = Field(8, description="8 or 4")


class QuantizeParams(CodeParams):
    layout: tiles.InputLayout = "row"

    @model_validator(mode="after")
    def _columns_need_a_matrix(self) -> "QuantizeParams":
        if self.layout == "col" and len(self.shape) != 2:
            raise ValueError(f"layout: col is for a matrix, but the shape is {list(self.shape)}")
        return self


class QuantizeTransposeParams(QuantizeParams):
    shape: tiles.Matrix = Field(description="Of x: [rows, columns]")


def levels(bits: int) -> int:
    """The code of the largest magnitude."""
    return 2 ** (bits - 1) - 1


def as_rows(view: npu.View, bits: int) -> npu.View:
    """One long row, unless each row of 4-bit codes ends in half a byte."""
    return view.reshape(-1, view.shape[-1]) if bits == 4 and view.shape[-1] % 2 else view.reshape(1, -1)


@lru_cache(64)
def _part(buffer: npu.View, dtype: object, rows: int, pitch: int) -> npu.View:
    """The start of a flat buffer, as a matrix of any type. Every tile asks for the same few."""
    return buffer.reinterpret(dtype)[: rows * pitch].reshape(rows, pitch)


def _fold_max(core: npu.Core, values: npu.View) -> npu.View:
    """Halve a row in place until one block is left, which holds its maximum."""
    block = values.dtype.per_block
    while values.size > block:
        half = round_up(values.size // 2, block)
        core.max(values[: values.size - half], values[: values.size - half], values[half:])
        values = values[:half]
    return values


def _find_absmax(
    core: npu.Core, x: npu.View, partials: npu.View, slots: npu.Ring, scratch: npu.View, tile: int
) -> npu.View:
    """Every core ends with max|x| as one fp32 in UB.

    Without their signs, floats sort as their bits do, with NaN above infinity. Integer instructions thus find the
    maximum of any float type, bf16 included, and no NaN is lost.
    """
    integer = partials.dtype
    bits, running = x.reshape(-1).reinterpret(integer), scratch.reinterpret(integer)[:tile]
    core.fill(running, 0)
    for part in core.my_tiles(bits.size, tile):
        values = slots.next().reinterpret(integer)[: part.stop - part.start]
        core.copy(values, bits[part], pad=0)
        core.bit_and(values, values, 2 ** (integer.bits - 1) - 1)
        core.max(running[: values.size], running[: values.size], values)
    core.copy(partials[core.index], _fold_max(core, running))
    core.sync_all()
    gathered = core.ub.alloc(partials.size, integer, name="partials")
    widened, absmax = core.ub.alloc(integer.per_block, "fp32", name="widened"), core.ub.alloc(1, "fp32", name="absmax")
    core.copy(gathered, partials.reshape(-1))
    block = _fold_max(core, gathered).reinterpret(x.dtype)
    if x.dtype.name != "fp32":
        core.cast(widened, block)
        block = widened
    core.reduce_max(absmax, block)
    return absmax


def _reciprocal_or_zero(core: npu.Core, absmax: npu.View) -> npu.Scalar:
    """A register that scales x to [-1, 1]. Where absmax is unusable it is zero, and then so is every code."""
    value = core.load(absmax)
    return core.compute("select", (value >= SMALLEST_NORMAL) & (value < inf), 1.0 / value, 0.0)


def _quantize(
    core: npu.Core, x: npu.View, q: npu.View, absmax: npu.View, partials: npu.View, params: Any, transposed: bool
) -> None:
    if params.layout == "col":
        x, transposed = x.T, not transposed
    unit, half = q.dtype.per_block, as_dtype("fp16")
    if not transposed:
        x, q = as_rows(x, params.bits), as_rows(q, params.bits)
    height, width = (tiles.square_tile if transposed else wide_tile)(x.shape, params.tile, unit)
    room = half.nbytes(width * spread_pitch(height, half)) if transposed else 0
    slots = core.ub.ring(params.stages, max(x.dtype.nbytes(height * width), room), "uint8", name="x")
    codes = core.ub.ring(params.stages, height * width, q.dtype, name="q")
    scratch = core.ub.alloc(height * width, "fp32", name="scaled")
    if x.shape[1] % unit or (transposed and x.shape[0] % unit):  # a ragged tile is computed whole, so needs values
        for stage in range(params.stages):
            core.fill(slots[stage].reinterpret("int16"), 0)

    core.expect_instructions(x.size // (height * width) * 12)  # a tile is loaded twice, converted, stored and flagged
    largest = _find_absmax(core, x, partials, slots, scratch, height * width)
    if core.index == 0:
        core.copy(absmax, largest)
    reciprocal = _reciprocal_or_zero(core, largest)

    # Backward, because the end of x is what the first pass has left in L2.
    for rows, columns in reversed(list(core.my_tiles(x.shape, (height, width)))):
        part, slot = x[rows, columns], slots.next()
        h, w = part.shape
        whole_h, whole_w = round_up(h, unit) if transposed else h, round_up(w, unit)
        values, scaled = _part(slot, x.dtype, whole_h, whole_w), _part(scratch, "fp32", whole_h, whole_w)
        core.copy(values[:h, :w], part, pad=0)
        if x.dtype.name != "fp32":
            core.cast(scaled, values)
            values = scaled
        core.mul(scaled, values, reciprocal)
        core.mul(scaled, scaled, levels(params.bits))
        # No real chip casts fp32 to int8. Rounding once, to int16, makes the way on through fp16 exact.
        rounded = _part(slot, "int16", whole_h, whole_w)
        core.cast(rounded, scaled)
        halves = _part(scratch, half, whole_h, spread_pitch(whole_w, half) if transposed else whole_w)[:, :whole_w]
        core.cast(halves, rounded)
        if transposed:
            halves = _transpose(core, slot, halves, h, q.dtype)
        result = _part(codes.next(), q.dtype, *halves.shape)
        core.cast(result, halves)
        _store_codes(core, q[columns, rows] if transposed else q[rows, columns], result)


def _transpose(core: npu.Core, slot: npu.View, halves: npu.View, rows: int, code: npu.DType) -> npu.View:
    if rows % code.per_whole_bytes:  # this row becomes the zero that pads each row of codes
        core.fill(halves[rows], 0)
    height, width = halves.shape
    result = _part(slot, halves.dtype, width, spread_pitch(height, halves.dtype))[:, :height]
    core.transpose(result, halves)
    return result


def _store_codes(core: npu.Core, dst: npu.View, codes: npu.View) -> None:
    """Store whole bytes, so that an odd row of 4-bit codes takes its padding along."""
    rows, columns = dst.shape[0], round_up(dst.shape[1], dst.dtype.per_whole_bytes)
    core.copy(dst.as_strided((rows, columns), dst.strides), codes[:rows, :columns])


@npu.kernel(params=QuantizeParams)
def quantize(core: npu.Core, x: npu.View, q: npu.View, absmax: npu.View, partials: npu.View, params: Any) -> None:
    """q = rint(L * x / max|x|), as int8 or packed int4."""
    _quantize(core, x, q, absmax, partials, params, transposed=False)


@npu.kernel(params=QuantizeTransposeParams)
def quantize_transpose(
    core: npu.Core, x: npu.View, q: npu.View, absmax: npu.View, partials: npu.View, params: Any
) -> None:
    """The codes of quantize, transposed on the way out."""
    core.scalar_work("vector_tiling")
    _quantize(core, x, q, absmax, partials, params, transposed=True)


def _host_blocks(x: np.ndarray, q: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Matching blocks of two matrices, those of x widened to fp32."""
    height = min(_HOST_BLOCK[0], len(x))
    width = prod(_HOST_BLOCK) // height
    for row in range(0, x.shape[0], height):
        for column in range(0, x.shape[1], width):
            block = slice(row, row + height), slice(column, column + width)
            yield widen(x[block], np.float32), q[block]


def _add_hooks(kernel: npu.Kernel, transposed: bool) -> None:
    def as_matrices(x: np.ndarray, q: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return (x, q.T) if transposed else (x.reshape(1, -1), q.reshape(1, -1))

    @kernel.candidates
    def _candidates(params: QuantizeParams, chip: Hardware, cores: int) -> tiles.Candidates:
        size, each, stages = prod(params.shape), as_dtype(params.dtype).nbytes(1), params.stages
        room, for_maxima = stages * (max(each, 2 * tiles.PITCH_OVERHEAD) + 1) + 4, (cores + 3) * BLOCK
        for tile in tile_sizes(params.tile, size, room, chip, for_maxima):
            sketch = stream(npu.Sketch(chip, cores), size, tile, stages, [each], [each] * 2, [])
            yield {"tile": tile}, stream(sketch, size, tile, stages, [each], [4] * 4 + [2] * 2, [params.bits / 8])

    @kernel.tensors
    def _tensors(shape: tuple[int, ...], dtype: str, bits: int, layout: str, cores: int) -> dict[str, Any]:
        width = as_dtype(dtype).bits
        return {
            "x": npu.Input(shape, dtype, layout),
            "q": npu.Output(shape[::-1] if transposed else shape, f"int{bits}"),
            "absmax": npu.Output(1, "fp32"),
            "partials": npu.Workspace((cores, BLOCK * 8 // width), f"int{width}"),
        }

    @kernel.reference
    def _reference(x: np.ndarray, bits: int) -> dict[str, npu.Expect]:
        q = np.zeros(x.shape[::-1] if transposed else x.shape, np.int8)
        absmax = np.max([np.abs(values).max() for values, _ in _host_blocks(*as_matrices(x, q))])
        if SMALLEST_NORMAL <= absmax < inf:
            for values, codes in _host_blocks(*as_matrices(x, q)):
                codes[...] = np.rint(np.float32(levels(bits)) * (values * (np.float32(1) / absmax)))
        return {"q": npu.Expect(q), "absmax": npu.Expect([absmax])}

    @kernel.metrics
    def _metrics(x: np.ndarray, q: np.ndarray, absmax: np.ndarray, bits: int) -> dict[str, float]:
        worst, squares = [], 0.0
        scale = absmax[0] or 1  # in units of absmax, the squares cannot overflow
        for values, codes in _host_blocks(*as_matrices(x, q)):
            gaps = np.abs(values / scale - codes * np.float32(1 / levels(bits))).ravel()
            worst.append(gaps.max())
            squares += float(gaps @ gaps)
        return {
            "max quantization error": np.max(worst) * scale,
            "rms quantization error": (squares / x.size) ** 0.5 * scale,
        }

    kernel.tunable(tiles.tile_choices)


_add_hooks(quantize, transposed=False)
_add_hooks(quantize_transpose, transposed=True)


class DequantizeParams(CodeParams):
    product: bool = Field(False, description="q is the int32 product of two quantized matrices, and absmax_b is added")


@npu.kernel(params=DequantizeParams)
def dequantize(
    core: npu.Core, q: npu.View, absmax: npu.View, absmax_b: npu.View | None, x: npu.View, params: Any
) -> None:
    """x = q * absmax / L."""
    q, x = as_rows(q, q.dtype.bits), as_rows(x, q.dtype.bits)
    tile = wide_tile(q.shape, params.tile, max(q.dtype.per_block, x.dtype.per_block))
    codes = core.ub.ring(params.stages, tile, q.dtype, name="q")
    results = core.ub.ring(params.stages, tile, x.dtype, name="x")
    halves = None if params.product else core.ub.alloc(tile, "fp16", name="halves")
    floats = None if x.dtype.name == "fp32" else core.ub.alloc(tile, "fp32", name="floats")
    scales = [core.load(scale) for scale in (absmax, absmax_b) if scale]
    for block in core.my_tiles(q.shape, tile):
        h, w = q[block].shape
        values, result = codes.next()[:h, :w], results.next()[:h, :w]
        scaled = floats[:h, :w] if floats else result
        core.copy(values, q[block])
        if halves:  # narrow integers reach fp32 only through fp16, which holds them exactly
            core.cast(halves[:h, :w], values)
            values = halves[:h, :w]
        core.cast(scaled, values)
        for scale in scales:
            core.mul(scaled, scaled, scale)
            core.div(scaled, scaled, levels(params.bits))
        if floats:
            core.cast(result, scaled)
        core.copy(x[block], result)


@dequantize.infer
def _dequantize_infer(q: Any) -> dict[str, Any]:
    if q is None:
        return {}
    return {"shape": q.shape, "bits": 4 if q.dtype == "int4" else None, "product": q.dtype == "int32" or None}


@dequantize.candidates
def _dequantize_candidates(params: DequantizeParams, chip: Hardware, cores: int) -> tiles.Candidates:
    size, code, result = prod(params.shape), 4 if params.product else 1, as_dtype(params.dtype).nbytes(1)
    for tile in tile_sizes(params.tile, size, params.stages * (code + result) + 6, chip):
        yield {"tile": tile}, stream(npu.Sketch(chip, cores), size, tile, params.stages, [code], [4] * 5, [result])


@dequantize.tensors
def _dequantize_tensors(shape: tuple[int, ...], dtype: str, bits: int, product: bool) -> dict[str, Any]:
    scale = npu.Input(1, "fp32", random=lambda rng, shape: rng.uniform(0.5, 4, shape), default=1)
    return {
        "q": npu.Input(shape, "int32" if product else f"int{bits}"),
        "absmax": scale,
        "absmax_b": scale if product else None,
        "x": npu.Output(shape, dtype),
    }


@dequantize.reference
def _dequantize_reference(
    q: np.ndarray, absmax: np.ndarray, absmax_b: np.ndarray | None, bits: int
) -> dict[str, npu.Expect]:
    x = q.astype(np.float32)
    for scale in (absmax, absmax_b):
        if scale is not None:
            x *= scale[0]
            x /= levels(bits)
    return {"x": npu.Expect(x)}


dequantize.tunable(tiles.tile_choices)
