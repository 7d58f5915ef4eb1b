"""Sees a tensor of any shape and strides as a matrix, without copying it, and cuts that into tiles."""

from collections.abc import Iterable
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import torch
import triton

from npusim.gpu.launch import REMEMBERED, launch, run_fastest
from npusim.isa.layouts import ceil_div


class Tile(NamedTuple):
    """Tiles go down `group` rows of tiles, then across."""

    rows: int
    columns: int
    group: int
    warps: int


LONG_TILE_ELEMENTS = 8192
TRANSPOSING = [
    Tile(128, 128, 8, warps=8),
    Tile(64, 128, 8, warps=4),
    Tile(64, 256, 8, warps=8),
    Tile(64, 64, 8, warps=4),
]
"""Tiles for a source that is read down its columns and written along its rows: long enough both ways to coalesce."""


class Matrix(NamedTuple):
    """`strides` runs from the columns outwards. `sizes` holds the axes within a row index, less the outermost."""

    rows: int
    columns: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]

    def tiles(self, tile: Tile) -> int:
        return ceil_div(self.rows, tile.rows) * ceil_div(self.columns, tile.columns)


@lru_cache(REMEMBERED)
def in_index_order(shape: tuple[int, ...], strides: tuple[int, ...], keep_rows: bool = False) -> Matrix:
    """The elements in the order of a contiguous copy. With `keep_rows`, the columns are exactly the last axis."""
    axes = list(zip(shape, strides, strict=True))[::-1]
    return _matrix(axes[:1] + _merged(axes[1:]) if keep_rows else _merged(axes))


@lru_cache(REMEMBERED)
def in_memory_order(shape: tuple[int, ...], strides: tuple[int, ...]) -> Matrix:
    """The elements in the order that is quickest to read, leaving out what broadcasting repeats."""
    axes = [(size, stride) for size, stride in zip(shape, strides, strict=True) if stride]
    return _matrix(_merged(sorted(axes, key=lambda axis: axis[1])))


@lru_cache(REMEMBERED)
def long_tile(columns: int) -> Tile:
    """A tile that follows rows of this length as far as it can."""
    columns = min(LONG_TILE_ELEMENTS, max(16, triton.next_power_of_2(columns)))
    return Tile(LONG_TILE_ELEMENTS // columns, columns, 1, warps=8)


def launch_over(matrix: Matrix, kernel: Any, source: torch.Tensor, *args: Any) -> None:
    """Runs one instance of a kernel for each tile. The matrix's fields follow `args`, and then the tile's."""
    device = source.device

    def run(tile: Tile) -> None:
        launch(kernel, device, matrix.tiles(tile), source, *args, *matrix, *tile[:3], num_warps=tile.warps)

    transposing = matrix.rows > 1 and 0 < matrix.strides[1] < matrix.strides[0]
    run_fastest(
        run, TRANSPOSING if transposing else [long_tile(matrix.columns)], device, kernel.fn, source, args[0], matrix
    )


def _merged(axes: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """Joins each (size, stride) to the one before where it carries straight on."""
    merged: list[tuple[int, int]] = []
    for size, stride in axes:
        if size == 1:
            continue
        if merged and stride == prod(merged[-1]):
            merged[-1] = (merged[-1][0] * size, merged[-1][1])
        else:
            merged.append((size, stride))
    return merged


def _matrix(axes: list[tuple[int, int]]) -> Matrix:
    sizes, strides = zip(*axes, *[(1, 0)] * (2 - len(axes)), strict=True)
    return Matrix(prod(sizes[1:]), sizes[0], sizes[1:-1], strides)
