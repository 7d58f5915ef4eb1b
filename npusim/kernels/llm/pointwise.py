"""The steps between a layer's matmuls that need no index: the residual with its norm, SwiGLU and casts."""

from math import prod
from typing import Any

import numpy as np
from pydantic import Field, field_validator, model_validator

import npusim as npu
from npusim import DType, Hardware, as_dtype, ceil_div, round_up, spans
from npusim.kernels.activations import ACTIVATIONS, silu
from npusim.kernels.formats import HOST_CHUNK, epsilon, finite_or_zero, largest, round_to, smallest
from npusim.kernels.normalise import NormParams, rmsnorm
from npusim.kernels.rows import RowParams, RowTiles, RowWork, Tile, choose_tiles
from npusim.kernels.tiles import BLOCK_LANES, FP32, Converter, Count, FloatType, apart, matrix, require_size, stops


class AddNormParams(RowParams):
    shape: npu.Shape = Field(description="Of x, residual, y and sum")
    eps: float = Field(1e-5, ge=0, allow_inf_nan=False, description="Added to the mean square")


def _norm_work(params: AddNormParams, chip: Hardware) -> RowWork:
    def extra(tile: Tile) -> int:  # gamma, and the statistics
        slots = 1 + (tile[1] < params.shape[-1])
        return slots * as_dtype(params.dtype).nbytes(tile[1]) + FP32.nbytes(tile[1] + tile[0] * (BLOCK_LANES + 2))

    return RowWork(prod(params.shape[:-1]), params.shape[-1], as_dtype(params.dtype), 2, 2, 13, extra, whole_rows=True)


@npu.kernel(params=AddNormParams)
def add_rmsnorm(
    core: npu.Core, x: npu.View, residual: npu.View, gamma: npu.View, y: npu.View, sum: npu.View, params: Any
) -> None:
    """sum = x + residual and y = rmsnorm(sum) * gamma, along the last axis."""
    core.scalar_work("vector_tiling")
    tiles = RowTiles(core, work := _norm_work(params, core.chip), params.tile, params.stages)
    x, residual, y, sum = (each.reshape(work.rows, work.columns) for each in (x, residual, y, sum))
    (height, width), parts = tiles.tile, spans(work.columns, tiles.tile[1])
    gains = core.ub.ring(min(2, len(parts)), (1, width), gamma.dtype)
    wide_gains = apart(core, tiles.wide[0], work.size((1, width)), "gamma")
    totals, more = core.ub.alloc(height, FP32), core.ub.alloc(height, FP32)
    factors = core.ub.alloc((height, BLOCK_LANES), FP32)
    places = tiles.in_passes()
    gain = None
    for (rows, part, gathers, stores), (a, b) in tiles.stream(places, lambda r, c, *_: (x[r, c], residual[r, c])):
        if stores and (gain is None or len(parts) > 1):
            core.copy(slot := gains.next(1, part), gamma[part])
            gain = tiles.narrow(matrix(wide_gains, *slot.shape), slot)
        if a.dtype.name in core.chip.vector.ops["add"].cycles:
            core.add(a, a, b)
        else:
            core.add(values := tiles.widen(a), values, tiles.widen(b, 1))
            core.cast(a, values)
        if stores:
            core.copy(sum[rows, part], a)
        values, total = tiles.widen(a), totals[: len(a)]
        if gathers:
            core.mul(squares := matrix(tiles.wide[1], *a.shape), values, values)
            # Rows that stay whole blocks are reduced quickest into a flat scratch, and the residual has served.
            scratch = squares if a.shape[1] % BLOCK_LANES**3 else b.reshape(-1).reinterpret(FP32)
            core.reduce_sum(more[: len(a)] if part.start else total, squares, scratch)
            if part.start:
                core.add(total, total, more[: len(a)])
            if part.stop == work.columns:
                core.div(total, total, float(work.columns))
                core.add(total, total, params.eps)
                core.sqrt(total, total)
                core.div(total, 1.0, total)
                core.broadcast(factors[: len(a)], total)
        if stores:
            core.mul(result := b if b.dtype is FP32 else values, values, factors[: len(a)])
            core.mul(result, result, gain)
            tiles.store(y[rows, part], result, b)


@add_rmsnorm.infer
def _infer_norm(x: Any, residual: Any, gamma: Any) -> dict[str, Any]:
    first = x or residual
    return {"shape": first.shape, "dtype": first.dtype} if first else {"dtype": gamma and gamma.dtype}


@add_rmsnorm.tensors
def _norm_tensors(shape: tuple[int, ...], dtype: str) -> dict[str, Any]:
    return {
        "x": npu.Input(shape, dtype),
        "residual": npu.Input(shape, dtype),
        "gamma": npu.Input(shape[-1], dtype, default=1, weight=True),
        "y": npu.Output(shape, dtype),
        "sum": npu.Output(shape, dtype),
    }


@add_rmsnorm.reference
def _norm_reference(x: np.ndarray, residual: np.ndarray, gamma: np.ndarray, params: Any) -> dict[str, npu.Expect]:
    total = _rounded(np.add(x, residual, dtype=np.float32), params.dtype)
    plain = NormParams(**params.model_dump(include={"shape", "dtype", "eps"}))
    return {"sum": npu.Expect(total), **rmsnorm.hooks["reference"](plain, {"x": total, "gamma": gamma})}


def _rounded(values: np.ndarray, dtype: str) -> np.ndarray:
    """As a cast gives them: one that is too large becomes an infinity."""
    result, flat = np.empty(values.size, np.float32), values.reshape(-1)
    for part in spans(values.size, HOST_CHUNK):
        near = round_to(flat[part].astype(np.float32), dtype)
        result[part] = np.where(np.abs(near) > largest(dtype), near * np.inf, near)
    return result.reshape(values.shape)


class SwigluParams(RowParams):
    shape: npu.Shape = Field(description="Of x, whose last axis has the gates and then the values")

    @field_validator("shape")
    @classmethod
    def _has_halves(cls, shape: tuple[int, ...]) -> tuple[int, ...]:
        if shape[-1] % 2:
            raise ValueError(f"the last axis of x is cut in half, so it cannot have {shape[-1]} elements")
        return shape


def swiglu_work(shape: tuple[int, ...], dtype: DType) -> RowWork:
    return RowWork(prod(shape[:-1]), shape[-1] // 2, dtype, slots=2, wide=2, passes=10)


def gate_rows(tiles: RowTiles, x: npu.View, y: npu.View) -> None:
    """SwiGLU of the matrix `x`."""
    core, n = tiles.core, y.shape[1]
    for place, (gate, up) in tiles.stream(tiles.mine(), lambda rows, part: (x[rows, part], x[rows, n:][:, part])):
        values = tiles.widen(gate)
        silu(core, values, values, matrix(tiles.wide[1], *gate.shape))
        core.mul(values, values, tiles.widen(up, 1))
        tiles.store(y[place], values, gate)


@npu.kernel(params=SwigluParams)
def swiglu(core: npu.Core, x: npu.View, y: npu.View, params: Any) -> None:
    """y = silu(first half) * second half, along the last axis of x."""
    core.scalar_work("vector_tiling")
    tiles = RowTiles(core, swiglu_work(x.shape, x.dtype), params.tile, params.stages)
    gate_rows(tiles, x.reshape(-1, x.shape[-1]), y.reshape(-1, y.shape[-1]))


@swiglu.tensors
def _swiglu_tensors(shape: tuple[int, ...], dtype: str) -> dict[str, Any]:
    return {"x": npu.Input(shape, dtype), "y": npu.Output((*shape[:-1], shape[-1] // 2), dtype)}


@swiglu.reference
def _swiglu_reference(x: np.ndarray, dtype: str) -> dict[str, npu.Expect]:
    halves = x.reshape(-1, 2, x.shape[-1] // 2)
    y, atol = (np.empty(halves[:, 0].shape, np.float32) for _ in range(2))
    for rows in spans(len(y), ceil_div(HOST_CHUNK, x.shape[-1])):
        gate, up = halves[rows].astype(np.float64).swapaxes(0, 1)
        y[rows] = ACTIVATIONS["silu"].reference(gate) * up
        atol[rows] = smallest(dtype) + finite_or_zero(epsilon("fp32") * np.abs(up))  # as for silu alone
    shape = (*x.shape[:-1], -1)
    return {"y": npu.Expect(y.reshape(shape), atol.reshape(shape), epsilon(dtype) + 4 * epsilon("fp32"))}


class CastParams(RowParams):
    size: Count | None = Field(None, description="Elements in each tensor")
    shape: npu.Shape | None = Field(None, description="In place of size")
    out_dtype: FloatType = Field(description="Of y: fp32, fp16 or bf16")

    @model_validator(mode="after")
    def _consistent(self) -> "CastParams":
        require_size(self.size, self.shape)
        return self


def _cast_work(params: CastParams, chip: Hardware) -> RowWork:
    source, target = as_dtype(params.dtype), as_dtype(params.out_dtype)
    between = stops(chip, source, target)
    each = sum(dtype.nbytes(1) for dtype in [target] * params.stages + between)
    size = params.size or prod(params.shape or ())
    return RowWork(1, size, source, 1, 0, 1 + len(between), lambda tile: each * round_up(tile[1], 16))


@npu.kernel(params=CastParams)
def cast(core: npu.Core, x: npu.View, y: npu.View, params: Any) -> None:
    """y = x in another float type, rounded to nearest even."""
    tiles = RowTiles(core, _cast_work(params, core.chip), params.tile, params.stages)
    x, y = x.reshape(1, -1), y.reshape(1, -1)
    results, convert = core.ub.ring(params.stages, tiles.tile, y.dtype), Converter(core, tiles.tile, x.dtype, y.dtype)
    for place, (tile,) in tiles.stream(tiles.mine(), lambda *part: [x[part]]):
        if y.dtype is not x.dtype:
            convert(result := results.next(tile), tile)
        core.copy(y[place], tile if y.dtype is x.dtype else result)


@cast.infer
def _infer_cast(x: Any, size: Any) -> dict[str, Any]:
    return {"dtype": x.dtype, "shape": x.shape if size in (None, x.size) else None} if x else {}


@cast.tensors
def _cast_tensors(size: int, shape: tuple[int, ...] | None, dtype: str, out_dtype: str) -> dict[str, Any]:
    return {"x": npu.Input(shape or size, dtype), "y": npu.Output(shape or size, out_dtype)}


@cast.reference
def _cast_reference(x: np.ndarray, out_dtype: str) -> dict[str, npu.Expect]:
    return {"y": npu.Expect(_rounded(x, out_dtype))}


choose_tiles(add_rmsnorm, _norm_work)
choose_tiles(swiglu, lambda params, chip: swiglu_work(params.shape, as_dtype(params.dtype)))
choose_tiles(cast, _cast_work)
