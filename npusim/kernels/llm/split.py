"""Cutting the result of a fused projection into its parts."""

from collections.abc import Iterator, Mapping
from itertools import accumulate, pairwise
from math import prod
from typing import Any, Self

import numpy as np
from pydantic import Field, model_validator

import npusim as npu
from npusim import Hardware, as_dtype
from npusim.kernels.rows import RowParams, RowTiles, RowWork, choose_tiles
from npusim.kernels.tiles import Count


class SplitParams(RowParams):
    shape: npu.Shape = Field(description="Of x")
    sizes: tuple[Count, ...] = Field(max_length=64, description="The last axis of y0, y1 and so on")

    @model_validator(mode="after")
    def _sizes_cover_a_row(self) -> Self:
        if sum(self.sizes) != self.shape[-1]:
            raise ValueError(f"sizes add up to {sum(self.sizes)}, but the last axis of x has {self.shape[-1]} elements")
        return self

    @property
    def parts(self) -> dict[str, slice]:
        return {f"y{number}": slice(*ends) for number, ends in enumerate(pairwise([0, *accumulate(self.sizes)]))}


def _work(params: SplitParams, chip: Hardware) -> RowWork:
    return RowWork(prod(params.shape[:-1]), params.shape[-1], as_dtype(params.dtype), slots=1, wide=0, passes=0)


@npu.kernel(params=SplitParams)
def split(core: npu.Core, x: npu.View, tensors: Mapping[str, npu.View], params: Any) -> None:
    """Cuts the last axis of x into y0, y1 and so on."""
    core.scalar_work("vector_tiling")
    tiles = RowTiles(core, work := _work(params, core.chip), params.tile, params.stages)
    x, parts = x.reshape(work.rows, -1), params.parts

    def pieces() -> Iterator[tuple[npu.View, npu.View]]:
        for rows, columns in tiles.mine():
            for name, part in parts.items():
                if (low := max(columns.start, part.start)) < (high := min(columns.stop, part.stop)):
                    y = tensors[name].reshape(work.rows, -1)
                    yield x[rows, low:high], y[rows, low - part.start : high - part.start]

    for (_, target), (tile,) in tiles.stream(pieces(), lambda source, target: [source]):
        core.copy(target, tile)


@split.tensors
def _tensors(shape: tuple[int, ...], dtype: str, params: Any) -> dict[str, Any]:
    parts = {name: npu.Output((*shape[:-1], part.stop - part.start), dtype) for name, part in params.parts.items()}
    return {"x": npu.Input(shape, dtype), **parts}


@split.reference
def _reference(x: np.ndarray, params: Any) -> dict[str, npu.Expect]:
    return {name: npu.Expect(x[..., part]) for name, part in params.parts.items()}


choose_tiles(split, _work)
