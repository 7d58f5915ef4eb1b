# mypy: allow-untyped-defs, disable-error-code="arg-type, attr-defined"
"""Triton functions that the kernels share, and the copy that transposes."""

import torch
import triton
import triton.language as tl

from npusim.gpu import launch
from npusim.gpu.launch import check_transposable, checked, in_index_order, launch_over

INTERPRETED = tl.constexpr(launch.INTERPRETED)


@triton.jit
def tile_place(tile, rows, columns, ROWS: tl.constexpr, COLUMNS: tl.constexpr, GROUP: tl.constexpr):
    """How many tiles lie above a tile, and to its left. Tiles go down GROUP rows of tiles, then across."""
    tiles_down = tl.cast((rows - 1) // ROWS + 1, tl.int32)
    per_group = GROUP * tl.cast((columns - 1) // COLUMNS + 1, tl.int32)
    first = tile // per_group * GROUP
    height = tl.minimum(tiles_down - first, GROUP)
    return first + tile % per_group % height, tile % per_group // height


@triton.jit
def tile_indices(tile, rows, columns, ROWS: tl.constexpr, COLUMNS: tl.constexpr, GROUP: tl.constexpr):
    """A tile's row and column indices, in 64 bits."""
    down, across = tile_place(tile, rows, columns, ROWS, COLUMNS, GROUP)
    return down.to(tl.int64) * ROWS + tl.arange(0, ROWS), across.to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)


@triton.jit
def load_tile(source, row, column, rows, columns, sizes, strides):
    """A tile of a `launch.Matrix`, with zeros beyond its edges."""
    rest = row
    start = tl.zeros_like(row)
    for axis in tl.static_range(len(sizes)):
        start += rest % sizes[axis] * strides[axis + 1]
        rest //= sizes[axis]
    start += rest * strides[len(sizes) + 1]
    inside = (row < rows)[:, None] & (column < columns)[None, :]
    return tl.load(source + start[:, None] + column[None, :] * strides[0], inside, other=0)


@triton.jit
def store_tile(target, row, column, rows, columns, values):
    """Writes a tile of a contiguous matrix."""
    inside = (row < rows)[:, None] & (column < columns)[None, :]
    tl.store(target + row[:, None] * columns + column[None, :], values, inside)


@triton.jit
def widen(x):
    """To fp32. bf16 is shifted, because the interpreter converts its subnormals wrongly."""
    if x.dtype == tl.bfloat16:
        x = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return x.to(tl.float32)


@triton.jit
def narrow(x, dtype: tl.constexpr):
    """From fp32, to nearest even. The interpreter's own conversion to bf16 truncates."""
    if INTERPRETED and dtype == tl.bfloat16:
        bits = x.to(tl.uint32, bitcast=True)
        rounded = tl.where(x == x, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FFF)
        x = rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return x.to(dtype)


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
