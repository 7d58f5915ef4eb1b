"""Sees a tensor of any shape and strides as a matrix, without copying it, and cuts that into tiles."""

from collections.abc import Iterable
from math import prod
from typing import Any, NamedTuple

import torch
import triton

from npusim.gpu.launch import launch
from npusim.isa.layouts import ceil_div

TILE_ELEMENTS = 8192
TRANSPOSING = [
    triton.Config({"ROWS": 128, "COLUMNS": 128, "GROUP": 8}, num_warps=8),
    triton.Config({"ROWS": 64, "COLUMNS": 128, "GROUP": 8}, num_warps=4),
    triton.Config({"ROWS": 64, "COLUMNS": 256, "GROUP": 8}, num_warps=8),
    triton.Config({"ROWS": 64, "COLUMNS": 64, "GROUP": 8}, num_warps=4),
]
"""Tiles for a source that is read down its columns and written along its rows: long enough both ways to coalesce."""


class Matrix(NamedTuple):
    """`strides` runs from the columns outwards. `sizes` holds the axes within a row index, less the outermost."""

    rows: int
    columns: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]

    def tiles(self, config: dict[str, int]) -> int:
        return ceil_div(self.rows, config["ROWS"]) * ceil_div(self.columns, config["COLUMNS"])

    def long_tile(self) -> triton.Config:
        """A tile that follows the rows as far as it can."""
        columns = min(TILE_ELEMENTS, max(16, triton.next_power_of_2(self.columns)))
        return triton.Config({"ROWS": TILE_ELEMENTS // columns, "COLUMNS": columns, "GROUP": 1}, num_warps=8)


def in_index_order(x: torch.Tensor, keep_rows: bool = False) -> Matrix:
    """The elements in the order of a contiguous copy. With `keep_rows`, the columns are exactly the last axis."""
    axes = list(zip(x.shape, x.stride(), strict=True))[::-1]
    return _matrix(axes[:1] + _merged(axes[1:]) if keep_rows else _merged(axes))


def in_memory_order(x: torch.Tensor) -> Matrix:
    """The elements in the order that is quickest to read, leaving out what broadcasting repeats."""
    axes = [(size, stride) for size, stride in zip(x.shape, x.stride(), strict=True) if stride]
    return _matrix(_merged(sorted(axes, key=lambda axis: axis[1])))


def launch_over(matrix: Matrix, kernel: Any, *args: Any, **constants: Any) -> None:
    """Runs one instance of a kernel for each tile. The matrix's fields follow `args`."""
    transposing = matrix.rows > 1 and 0 < matrix.strides[1] < matrix.strides[0]
    configs = TRANSPOSING if transposing else [matrix.long_tile()]
    problem = (matrix.rows.bit_length(), matrix.columns.bit_length())
    launch(kernel, matrix.tiles, configs, problem, *args, *matrix, **constants)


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
