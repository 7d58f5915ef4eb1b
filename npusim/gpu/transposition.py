# mypy: allow-untyped-defs
"""Transposition, as a contiguous copy of the transposed view."""

import torch
import triton
import triton.language as tl

from npusim.gpu.arguments import check_transposable, checked
from npusim.gpu.device import load_tile, store_tile, tile_indices
from npusim.gpu.tiling import in_index_order, launch_over

WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@triton.jit
def copy_kernel(x, y, rows, columns, sizes, strides, ROWS: tl.constexpr, COLUMNS: tl.constexpr, GROUP: tl.constexpr):
    row, column = tile_indices(tl.program_id(0), rows, columns, ROWS, COLUMNS, GROUP)
    store_tile(y, row, column, rows, columns, load_tile(x, row, column, rows, columns, sizes, strides))


def transpose(x: torch.Tensor) -> torch.Tensor:
    x = checked("x", x)
    check_transposable(x)
    if x.element_size() not in WORDS:
        raise TypeError(f"x must have elements of at most 8 bytes, not {x.dtype}")
    words = x.view(WORDS[x.element_size()]).mT
    y = words.new_empty(words.shape)
    if y.numel():
        launch_over(in_index_order(words.shape, words.stride()), copy_kernel, words, y)
    return y.view(x.dtype)
