"""From globally quantized codes, or their product, back to floats."""

from math import prod
from typing import Any

import numpy as np
from pydantic import Field

import npusim as npu
from npusim.dtypes import as_dtype
from npusim.hardware import Hardware
from npusim.kernels.quantize.per_tensor import QuantizeParams, as_rows, levels
from npusim.kernels.tiles import default_tile, tile_choices, wide_tile


class DequantizeParams(QuantizeParams):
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
def _infer(q: Any) -> dict[str, Any]:
    if q is None:
        return {}
    return {"shape": q.shape, "bits": 4 if q.dtype == "int4" else None, "product": q.dtype == "int32" or None}


@dequantize.defaults
def _defaults(params: DequantizeParams, chip: Hardware, cores: int) -> dict[str, int]:
    in_flight = (4 if params.product else 1) + as_dtype(params.dtype).nbytes(1)
    return {"tile": default_tile(prod(params.shape), params.stages * in_flight + 6, chip, cores)}


@dequantize.tensors
def _tensors(shape: tuple[int, ...], dtype: str, bits: int, product: bool) -> dict[str, Any]:
    scale = npu.Input(1, "fp32", random=lambda rng, shape: rng.uniform(0.5, 4, shape))
    return {
        "q": npu.Input(shape, "int32" if product else f"int{bits}"),
        "absmax": scale,
        "absmax_b": scale if product else None,
        "x": npu.Output(shape, dtype),
    }


@dequantize.reference
def _reference(q: np.ndarray, absmax: np.ndarray, absmax_b: np.ndarray | None, bits: int) -> dict[str, npu.Expect]:
    x = q.astype(np.float32)
    for scale in (absmax, absmax_b):
        if scale is not None:
            x *= scale[0]
            x /= levels(bits)
    return {"x": npu.Expect(x)}


dequantize.tunable(tile_choices)
