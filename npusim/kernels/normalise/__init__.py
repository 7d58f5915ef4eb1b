"""Softmax and the norms: a statistic of each line of a tensor, and then a pass that applies it."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import numpy as np
from pydantic import Field, field_validator

import npusim as npu
from npusim import Hardware, as_dtype, ceil_div, error, spans
from npusim.kernels.formats import epsilon, smallest
from npusim.kernels.normalise.passes import Passes, RootMeanSquare, Softmax, Standardise
from npusim.kernels.normalise.plan import Lines, choose
from npusim.kernels.tiles import Count, FloatType

_HOST_CHUNK = 1 << 18


class LineParams(npu.Params):
    shape: npu.Shape = Field(description="Of x and y")
    dtype: FloatType = "fp16"
    tile: tuple[Count, Count] | None = Field(None, description="[lines, elements of each] in a tile")
    stages: Count | None = Field(None, description="Tiles in flight; with 3, a load, the work and a store overlap")
    team: Count | None = Field(None, description="Cores that share a line which is longer than a tile")
    l2_bypass: bool | None = Field(None, description="Whether x, and what L2 cannot keep of y, go round L2")


class NormParams(LineParams):
    eps: float = Field(1e-5, ge=0, allow_inf_nan=False, description="Added to the variance")


class BatchNormParams(NormParams):
    @field_validator("shape")
    @classmethod
    def _has_channels(cls, shape: tuple[int, ...]) -> tuple[int, ...]:
        if len(shape) < 2:
            raise ValueError(f"x is [batch, channels, ...], but the shape is {list(shape)}")
        return shape


def _rows(params: LineParams, weights: int) -> Lines:
    return Lines(1, prod(params.shape[:-1]), params.shape[-1], as_dtype(params.dtype), column_weights=weights)


def _channels(params: LineParams) -> Lines:
    (batch, channels, *image), dtype = params.shape, as_dtype(params.dtype)
    if prod(image) == 1:
        return Lines(1, channels, batch, dtype, by_column=True, line_weights=2)
    return Lines(batch, channels, prod(image), dtype, line_weights=2)


def _arranged(problem: Lines, tensor: Any) -> Any:
    """A view or an array, in the axes that the problem speaks of."""
    if problem.by_column:
        return tensor.reshape(problem.length, problem.lines)
    return tensor.reshape(problem.segments, problem.lines, problem.length)


def _run(core: npu.Core, problem: Lines, params: Any, method: Any, x: npu.View, y: npu.View, *rest: Any) -> None:
    Passes(core, problem, params, method).run(_arranged(problem, x), _arranged(problem, y), *rest)


@npu.kernel(params=LineParams)
def softmax(core: npu.Core, x: npu.View, y: npu.View, exchange: npu.View | None, params: Any) -> None:
    """y = exp(x) / sum(exp(x)), along the last axis."""
    _run(core, _rows(params, 0), params, Softmax, x, y, exchange)


@npu.kernel(params=NormParams)
def rmsnorm(core: npu.Core, x: npu.View, gamma: npu.View, y: npu.View, exchange: npu.View | None, params: Any) -> None:
    """y = x / sqrt(mean(x²) + eps) * gamma, along the last axis."""
    _run(core, _rows(params, 1), params, partial(RootMeanSquare, eps=params.eps), x, y, exchange, gamma)


@npu.kernel(params=NormParams)
def layernorm(
    core: npu.Core, x: npu.View, gamma: npu.View, beta: npu.View, y: npu.View, exchange: npu.View | None, params: Any
) -> None:
    """y = (x - mean) / sqrt(variance + eps) * gamma + beta, along the last axis."""
    _run(core, _rows(params, 2), params, partial(Standardise, eps=params.eps), x, y, exchange, gamma, beta)


@npu.kernel(params=BatchNormParams)
def batchnorm(
    core: npu.Core, x: npu.View, gamma: npu.View, beta: npu.View, y: npu.View, exchange: npu.View | None, params: Any
) -> None:
    """As layernorm, but with the batch's own statistics for each channel of x [batch, channels, ...]."""
    _run(core, _channels(params), params, partial(Standardise, eps=params.eps), x, y, exchange, gamma, beta)


def _declare(kernel: npu.Kernel, describe: Callable[[Any], Lines], *weights: str) -> None:
    @kernel.infer
    def _infer(x: Any, gamma: Any) -> dict[str, Any]:
        return {"shape": x.shape, "dtype": x.dtype} if x else {"dtype": gamma and gamma.dtype}

    @kernel.defaults
    def _defaults(params: LineParams, chip: Hardware, cores: int) -> dict[str, Any]:
        return choose(describe(params), chip, cores, params)

    @kernel.tensors
    def _tensors(params: Any, cores: int) -> dict[str, Any]:
        problem, (lines, _), team = describe(params), params.tile, params.team
        if team > min(cores, chunks := problem.chunk_count(params.tile)):
            raise error("input", f"a team of {team} needs as many cores and tiles in a line, not {cores} and {chunks}")
        extent = problem.lines if problem.line_weights else problem.length
        exchange = ceil_div(problem.lines, lines), 2, team, problem.statistic_size(lines)
        return {
            "x": npu.Input(params.shape, params.dtype),
            **{name: npu.Input(extent, params.dtype) for name in weights},
            "y": npu.Output(params.shape, params.dtype),
            "exchange": npu.Workspace(exchange, "fp32") if team > 1 else None,
        }

    @kernel.tunable
    def _choices(tile: tuple[int, int], team: int) -> dict[str, Any]:
        lines, length = tile
        tiles = [tile, (ceil_div(lines, 2), length), (lines + 1, length), (2 * lines, length)]
        return {"tile": tiles, "stages": [3, 2, 4], "team": sorted({team, 1}, reverse=True)}


_declare(softmax, partial(_rows, weights=0))
_declare(rmsnorm, partial(_rows, weights=1), "gamma")
_declare(layernorm, partial(_rows, weights=2), "gamma", "beta")
_declare(batchnorm, _channels, "gamma", "beta")


@softmax.reference
def _softmax_reference(x: np.ndarray, dtype: str) -> dict[str, npu.Expect]:
    rows = x.reshape(-1, x.shape[-1])
    y = np.empty(rows.shape, np.float32)
    for band in spans(len(rows), ceil_div(_HOST_CHUNK, rows.shape[1])):
        wide = rows[band].astype(np.float64)
        powers = np.exp(wide - wide.max(axis=1, keepdims=True))
        y[band] = powers / powers.sum(axis=1, keepdims=True)
    # exp magnifies the rounding of its argument, which is up to about 100 where the result is not zero.
    return {"y": npu.Expect(y.reshape(x.shape), 2 * smallest(dtype), epsilon(dtype) + 64 * epsilon("fp32"))}


def _norm_reference(problem: Lines, params: Any, x: np.ndarray, gamma: np.ndarray, beta: Any) -> dict[str, Any]:
    """In float64, a band of lines at a time. With no beta, the mean stays in."""
    y, atol = np.empty(x.shape, np.float32), np.empty(x.shape, np.float32)
    source, result, bound = (_arranged(problem, array) for array in (x, y, atol))
    if problem.by_column:
        source, result, bound = source.T[None], result.T[None], bound.T[None]
    for band in spans(problem.lines, ceil_div(_HOST_CHUNK, problem.segments * problem.length)):
        wide, pick = source[:, band].astype(np.float64), (band, None) if problem.line_weights else ...
        mean, shift = (0.0, 0.0) if beta is None else (wide.mean(axis=(0, 2), keepdims=True), beta[pick])
        wide -= mean
        deviation = np.sqrt((wide * wide).mean(axis=(0, 2), keepdims=True) + params.eps)
        wide /= deviation
        result[:, band] = wide * gamma[pick] + shift
        # The steps in fp32 err in proportion to their terms, however those cancel. Narrow data has a single mean.
        coarse_mean = 0 if params.dtype == "fp32" else np.abs(mean) / deviation / 8
        bound[:, band] = 16 * epsilon("fp32") * ((np.abs(wide) + 1 + coarse_mean) * np.abs(gamma[pick]))
    atol = np.nan_to_num(atol, copy=False) + smallest(params.dtype)
    return {"y": npu.Expect(y, atol, epsilon(params.dtype))}


@rmsnorm.reference
def _rmsnorm_reference(x: np.ndarray, gamma: np.ndarray, params: Any) -> dict[str, Any]:
    return _norm_reference(_rows(params, 1), params, x, gamma, None)


@layernorm.reference
def _layernorm_reference(x: np.ndarray, gamma: np.ndarray, beta: np.ndarray, params: Any) -> dict[str, Any]:
    return _norm_reference(_rows(params, 2), params, x, gamma, beta)


@batchnorm.reference
def _batchnorm_reference(x: np.ndarray, gamma: np.ndarray, beta: np.ndarray, params: Any) -> dict[str, Any]:
    return _norm_reference(_channels(params), params, x, gamma, beta)
