"""The sum, maximum or minimum of a whole tensor, with three ways for the cores to combine their partial results."""

from math import inf, prod
from typing import Any, Literal

import numpy as np
from pydantic import Field

import npusim as npu
from npusim import Hardware, as_dtype, ceil_div, round_up, spans
from npusim.kernels.formats import HOST_CHUNK, epsilon, finite_or_zero
from npusim.kernels.tiles import (
    FP32,
    Candidates,
    FloatType,
    TiledParams,
    reduction_room,
    stream,
    tile_choices,
    tile_sizes,
)

_COMBINE = {"sum": "add", "max": "max", "min": "min"}
_IDENTITY = {"sum": 0.0, "max": -inf, "min": inf}


class ReduceParams(TiledParams):
    op: Literal["sum", "max", "min"] = Field("sum", description="The reduction")
    method: Literal["gather", "tree", "atomic"] = Field("gather", description="How the cores combine their results")
    shape: npu.Shape = Field(description="Of x")
    dtype: FloatType = "fp16"


def _own_share(core: npu.Core, x: npu.View, params: Any) -> npu.View:
    """This core's tiles, as one fp32."""
    slots = core.ub.ring(params.stages, params.tile, x.dtype, name="tile")
    wide = None if x.dtype is FP32 else core.ub.alloc(params.tile, FP32, name="wide")
    scratch = core.ub.alloc(reduction_room(core.chip, params.tile), FP32)
    total, part = core.ub.alloc(1, FP32), core.ub.alloc(1, FP32)
    core.fill(total, _IDENTITY[params.op])
    for tile in core.my_tiles(x.size, params.tile):
        values = slots.next(tile)
        core.copy(values, x[tile])
        if wide:
            core.cast(wide[: values.size], values)
            values = wide[: values.size]
        getattr(core, f"reduce_{params.op}")(part, values, scratch)
        getattr(core, _COMBINE[params.op])(total, total, part)
    return total


def _gather(core: npu.Core, op: str, total: npu.View, partials: npu.View, y: npu.View) -> None:
    """One barrier for all, after which core 0 reads every result."""
    core.copy(partials[core.index : core.index + 1], total)
    core.sync_all()
    if core.index == 0:
        gathered = core.ub.alloc(core.count, FP32)
        core.copy(gathered, partials)
        getattr(core, f"reduce_{op}")(total, gathered, gathered)
        core.copy(y, total)


def _tree(core: npu.Core, op: str, total: npu.View, partials: npu.View, y: npu.View) -> None:
    """At each level, half of the cores that are left hand their result to a neighbour, at a barrier for the two."""
    other = core.ub.alloc(1, FP32)
    for level in range((core.count - 1).bit_length()):
        partner = core.index ^ (1 << level)
        if partner < core.index:
            core.copy(partials[core.index : core.index + 1], total)
            core.sync_all(cores=(partner, core.index))
            return
        if partner < core.count:
            core.sync_all(cores=(core.index, partner))
            core.copy(other, partials[partner : partner + 1])
            getattr(core, _COMBINE[op])(total, total, other)
    core.copy(y, total)


@npu.kernel(params=ReduceParams)
def reduce(core: npu.Core, x: npu.View, y: npu.View, partials: npu.View | None, params: Any) -> None:
    """y = the sum, the maximum or the minimum of all of x, as fp32."""
    core.scalar_work("vector_tiling")
    with core.region("own share"):
        total = _own_share(core, x.reshape(-1), params)
    with core.region("across cores"):
        if partials is None:
            core.copy(y, total, atomic=_COMBINE[params.op])
        else:
            (_gather if params.method == "gather" else _tree)(core, params.op, total, partials, y)


@reduce.candidates
def _candidates(params: ReduceParams, chip: Hardware, cores: int) -> Candidates:
    dtype, size = as_dtype(params.dtype), prod(params.shape)
    each = params.stages * dtype.nbytes(1) + FP32.nbytes(1) * (dtype is not FP32) + 2.5  # the last is scratch
    passes = [4] * (dtype is not FP32) + [2, 2, 0.5, 0, 0]
    for tile in tile_sizes(params.tile, size, each, chip):
        yield {"tile": tile}, stream(npu.Sketch(chip, cores), size, tile, params.stages, [dtype.nbytes(1)], passes, [])


@reduce.tensors
def _tensors(params: Any, cores: int) -> dict[str, Any]:
    atomic = params.method == "atomic"
    return {
        "x": npu.Input(params.shape, params.dtype),
        "y": npu.Output(1, FP32, initial=_IDENTITY[params.op] if atomic else None),
        "partials": None if atomic else npu.Workspace(cores, FP32),
    }


@reduce.reference
def _reference(x: np.ndarray, op: str, tile: int, cores: int) -> dict[str, npu.Expect]:
    if op != "sum":
        return {"y": npu.Expect([x.max() if op == "max" else x.min()])}
    bands = (x.reshape(-1)[band].astype(np.float64) for band in spans(x.size, round_up(HOST_CHUNK, tile)))
    tiles = [np.add.reduceat([band, np.abs(band)], np.arange(0, band.size, tile), axis=1) for band in bands]
    sums, magnitudes = np.concatenate(tiles, axis=1)
    # Roundings add up like a random walk. Those within a tile are in proportion to its sum|x|, and equal tiles err
    # alike. Those along the longest chain of additions are in proportion to the tiles' sums.
    within = 4 * np.linalg.norm(np.multiply(*np.unique(magnitudes, return_counts=True)))
    chain = tile.bit_length() + ceil_div(len(sums), cores) + cores
    return {"y": npu.Expect([sums.sum()], finite_or_zero(epsilon(FP32) * (within + chain**0.5 * np.abs(sums).sum())))}


@reduce.tunable
def _choices(tile: int) -> dict[str, Any]:
    return {**tile_choices(tile), "method": ["gather", "atomic", "tree"]}
