"""Softmax and the norms: a statistic of each line of a tensor, and then a pass that applies it."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import product
from math import prod
from typing import Any

import numpy as np
from pydantic import Field, field_validator

import npusim as npu
from npusim import Hardware, as_dtype, ceil_div, error, spans
from npusim.kernels.formats import HOST_CHUNK, epsilon, finite_or_zero, largest, smallest
from npusim.kernels.normalise.passes import Passes, RootMeanSquare, Softmax, Standardise
from npusim.kernels.normalise.plan import Lines, candidates
from npusim.kernels.tiles import Candidates, Count, FloatType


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
    core.scalar_work("vector_tiling")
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


def _declare(kernel: npu.Kernel, describe: Callable[[Any], Lines], passes: int, *weights: str) -> None:
    @kernel.infer
    def _infer(x: Any, gamma: Any) -> dict[str, Any]:
        return {"shape": x.shape, "dtype": x.dtype} if x else {"dtype": gamma and gamma.dtype}

    @kernel.candidates
    def _candidates(params: LineParams, chip: Hardware, cores: int) -> Candidates:
        return candidates(describe(params), chip, cores, params, passes)

    @kernel.tensors
    def _tensors(params: Any, cores: int) -> dict[str, Any]:
        problem, (lines, _), team = describe(params), params.tile, params.team
        if team > min(cores, chunks := problem.chunk_count(params.tile)):
            raise error("input", f"a team of {team} needs as many cores and tiles in a line, not {cores} and {chunks}")
        extent = problem.lines if problem.line_weights else problem.length
        exchange = ceil_div(problem.lines, lines), 2, team, problem.statistic_size(lines)
        return {
            "x": npu.Input(params.shape, params.dtype),
            **{name: npu.Input(extent, params.dtype, default=int(name == "gamma"), weight=True) for name in weights},
            "y": npu.Output(params.shape, params.dtype),
            "exchange": npu.Workspace(exchange, "fp32") if team > 1 else None,
        }

    @kernel.reference
    def _reference(params: Any, tensors: Any) -> dict[str, npu.Expect]:
        formula: Any = _norm_reference if weights else _softmax_reference
        return formula(describe(params), params, *(tensors[name] for name in ("x", *weights)))

    @kernel.tunable
    def _choices(tile: tuple[int, int], team: int) -> dict[str, Any]:
        lines, length = tile
        tiles = [tile, (ceil_div(lines, 2), length), (lines + 1, length), (2 * lines, length)]
        return {"tile": tiles, "stages": [3, 2, 4], "team": sorted({team, 1}, reverse=True)}


def _bands(problem: Lines, *arrays: np.ndarray) -> Iterator[tuple[slice, list[list[Any]]]]:
    """Each band of lines, in pieces for the host. A piece has a [segments, lines, elements] view of each array."""
    views = [_arranged(problem, array) for array in arrays]
    views = [view.T[None] for view in views] if problem.by_column else views
    groups = spans(problem.segments, ceil_div(HOST_CHUNK, problem.length))
    places = list(product(groups, spans(problem.length, HOST_CHUNK)))
    for band in spans(problem.lines, ceil_div(HOST_CHUNK, problem.segments * problem.length)):
        yield band, [[part, *(view[segments, band, part] for view in views)] for segments, part in places]


def _line_sums(pieces: Iterable[np.ndarray]) -> Any:
    return sum(piece.sum(axis=(0, 2), keepdims=True, dtype=np.float64) for piece in pieces)


def _softmax_reference(problem: Lines, params: Any, x: np.ndarray) -> dict[str, npu.Expect]:
    y, dtype = np.empty(x.shape, np.float32), params.dtype
    for _, pieces in _bands(problem, x, y):
        peak = np.max([source.astype(np.float64).max(axis=2, keepdims=True) for _, source, _ in pieces], axis=0)
        for _, source, result in pieces:
            result[:] = np.exp(source - peak)
        total = _line_sums(result for *_, result in pieces)
        for *_, result in pieces:
            result /= total
    # exp magnifies the rounding of its argument, which is up to about 100 where the result is not zero.
    return {"y": npu.Expect(y, 2 * smallest(dtype), epsilon(dtype) + 64 * epsilon("fp32"))}


def _norm_reference(problem: Lines, params: Any, x: np.ndarray, gamma: np.ndarray, beta: Any = None) -> Any:
    """In float64. With no beta, the mean stays in."""
    y, atol = np.empty(x.shape, np.float32), np.empty(x.shape, np.float32)
    count = problem.segments * problem.length
    for band, pieces in _bands(problem, x, y, atol):
        mean = np.zeros(1) if beta is None else _line_sums(piece[1] for piece in pieces) / count
        squares = _line_sums((piece[1] - mean) ** 2 for piece in pieces)
        if (most := finite_or_zero(squares).max()) > largest("fp32"):
            raise error("input", f"the squares of a line of x add up to {most:.3g}, which overflows fp32. Scale x down")
        deviation = np.sqrt(squares / count + params.eps)
        # The steps in fp32 err in proportion to their terms, however those cancel. Narrow data has a single mean.
        coarse_mean = 0 if params.dtype == "fp32" else np.abs(mean) / deviation / 8
        for part, source, result, bound in pieces:
            wide, pick = (source - mean) / deviation, (band, None) if problem.line_weights else part
            result[:] = wide * gamma[pick] + (0 if beta is None else beta[pick])
            terms = (np.abs(wide) + 1 + coarse_mean) * np.abs(gamma[pick])
            bound[:] = finite_or_zero(16 * epsilon("fp32") * terms) + smallest(params.dtype)
    return {"y": npu.Expect(y, atol, epsilon(params.dtype))}


_declare(softmax, partial(_rows, weights=0), 8)
_declare(rmsnorm, partial(_rows, weights=1), 6, "gamma")
_declare(layernorm, partial(_rows, weights=2), 9, "gamma", "beta")
_declare(batchnorm, _channels, 9, "gamma", "beta")
