# mypy: allow-untyped-defs
"""Global quantization in two launches: partial maxima, then the codes."""

from operator import index

import torch
import triton
import triton.language as tl

from npusim.gpu.device import load_tile, narrow, store_tile, tile_indices, widen
from npusim.gpu.launch import (
    FLOATS,
    check_dtype,
    check_transposable,
    checked,
    in_index_order,
    in_memory_order,
    launch,
    launch_over,
    long_tile,
)
from npusim.isa.layouts import ceil_div

CODE_TYPES = {8: torch.int8, 4: torch.uint8}

PARTIALS = 512
"""The most programs that search for the maximum: enough to fill a GPU, and few enough for every tile to reduce."""

SMALLEST_NORMAL = tl.constexpr(0x00800000)
INFINITY = tl.constexpr(0x7F800000)
NAN = tl.constexpr(0x7FC00000)

ROUNDER = tl.constexpr(12582912.0)
"""1.5 × 2²³. Adding it rounds to nearest even, and leaves that integer in the sum's low bits."""


@triton.jit
def absmax_kernel(
    x, partials, tiles, rows, columns, sizes, strides, ROWS: tl.constexpr, COLUMNS: tl.constexpr, GROUP: tl.constexpr
):
    # Magnitudes are compared as integers, which puts NaN above infinity; a float maximum would drop it.
    largest = tl.zeros((ROWS, COLUMNS), tl.int32)
    tile = tl.program_id(0)
    while tile < tiles:
        row, column = tile_indices(tile, rows, columns, ROWS, COLUMNS, GROUP)
        values = widen(load_tile(x, row, column, rows, columns, sizes, strides))
        largest = tl.maximum(largest, values.to(tl.int32, bitcast=True) & 0x7FFFFFFF)
        tile += tl.num_programs(0)
    tl.store(partials + tl.program_id(0), tl.max(largest))


@triton.jit
def quantize_kernel(
    x,
    q,
    absmax,
    partials,
    partial_count,
    PARTIALS: tl.constexpr,
    BITS: tl.constexpr,
    rows,
    columns,
    sizes,
    strides,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    GROUP: tl.constexpr,
):
    # Backwards, so as to start on what the search for the maximum has left in L2.
    tile = tl.num_programs(0) - 1 - tl.program_id(0)
    row, column = tile_indices(tile, rows, columns, ROWS, COLUMNS, GROUP)
    values = load_tile(x, row, column, rows, columns, sizes, strides)

    slot = tl.arange(0, PARTIALS)
    bits = tl.max(tl.load(partials + slot, slot < partial_count, other=0))
    largest = tl.where(bits > INFINITY, NAN, bits).to(tl.float32, bitcast=True)
    tl.store(absmax, largest, tile == 0)

    scaled = (2 ** (BITS - 1) - 1) * (widen(values) * tl.div_rn(1.0, largest))
    scaled = tl.where((bits >= SMALLEST_NORMAL) & (bits < INFINITY), scaled, 0.0)
    codes = (scaled + ROUNDER).to(tl.int32, bitcast=True).to(q.dtype.element_ty)
    if BITS == 4:
        low, high = tl.split(tl.reshape(codes, (ROWS, COLUMNS // 2, 2)))
        row, byte = tile_indices(tile, rows, (columns - 1) // 2 + 1, ROWS, COLUMNS // 2, GROUP)
        store_tile(q, row, byte, rows, columns // 2 + columns % 2, low & 15 | high << 4)
    else:
        store_tile(q, row, column, rows, columns, codes)


@triton.jit
def dequantize_kernel(
    q,
    absmax,
    x,
    width,
    BITS: tl.constexpr,
    rows,
    columns,
    sizes,
    strides,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    GROUP: tl.constexpr,
):
    row, column = tile_indices(tl.program_id(0), rows, columns, ROWS, COLUMNS, GROUP)
    codes = load_tile(q, row, column, rows, columns, sizes, strides).to(tl.int8)
    if BITS == 4:
        codes = tl.interleave(codes << 4 >> 4, codes >> 4)
        row, column = tile_indices(tl.program_id(0), rows, width, ROWS, 2 * COLUMNS, GROUP)
    values = tl.div_rn(codes.to(tl.float32) * widen(tl.load(absmax)), 2.0 ** (BITS - 1) - 1)
    store_tile(x, row, column, rows, width, narrow(values, x.dtype.element_ty))


def quantize(x: torch.Tensor, bits: int, transposed: bool) -> tuple[torch.Tensor, torch.Tensor]:
    x = checked("x", x, FLOATS)
    _check_bits(bits)
    if transposed:
        check_transposable(x)
        x = x.mT
    shape = x.shape
    if bits == 4:
        x = torch.atleast_1d(x)
        shape = torch.Size((*x.shape[:-1], ceil_div(x.shape[-1], 2)))
    if not x.numel():
        return x.new_empty(shape, dtype=CODE_TYPES[bits]), x.new_zeros(1, dtype=torch.float32)
    partials = _partial_maxima(x)
    q, absmax = x.new_empty(shape, dtype=CODE_TYPES[bits]), x.new_empty(1, dtype=torch.float32)
    matrix = in_index_order(x.shape, x.stride(), keep_rows=bits == 4 and x.shape[-1] % 2 == 1)
    launch_over(matrix, quantize_kernel, x, q, absmax, partials, partials.numel(), PARTIALS, int(bits))
    return q, absmax


def dequantize(
    q: torch.Tensor, absmax: torch.Tensor, bits: int | None, dtype: torch.dtype | None, columns: int | None
) -> torch.Tensor:
    q = checked("q", q, CODE_TYPES.values())
    absmax = checked("absmax", absmax, FLOATS, beside=q)
    if absmax.numel() != 1:
        raise ValueError(f"absmax must hold one value, but its shape is {tuple(absmax.shape)}")
    if bits is None:
        bits = 8 if q.dtype == torch.int8 else 4
    _check_bits(bits)
    check_dtype(f"q with {bits} bits", q.dtype, [CODE_TYPES[bits]])
    dtype = dtype or torch.float32
    check_dtype("dtype", dtype, FLOATS)

    per_byte = 8 // int(bits)
    row_bytes = q.shape[-1] if q.ndim else 1
    columns = row_bytes * per_byte if columns is None else index(columns)
    if columns < 0 or ceil_div(columns, per_byte) != row_bytes:
        raise ValueError(f"rows of {row_bytes} bytes do not hold {columns} codes of {bits} bits")
    x = q.new_empty((*q.shape[:-1], columns) if q.ndim or bits == 4 else (), dtype=dtype)
    if x.numel():
        padding = row_bytes * per_byte - columns
        matrix = in_index_order(q.shape, q.stride(), keep_rows=padding > 0)
        launch_over(matrix, dequantize_kernel, q, absmax, x, matrix.columns * per_byte - padding, int(bits))
    return x


def _partial_maxima(x: torch.Tensor) -> torch.Tensor:
    """The bits of each program's largest magnitude. With no atomics, nothing has to be zeroed first."""
    matrix = in_memory_order(x.shape, x.stride())
    tile = long_tile(matrix.columns)
    tiles = matrix.tiles(tile)
    programs = min(tiles, PARTIALS)
    partials = x.new_empty(programs, dtype=torch.int32)
    launch(absmax_kernel, x.device, programs, x, partials, tiles, *matrix, *tile[:3], num_warps=tile.warps)
    return partials


def _check_bits(bits: int) -> None:
    if bits not in (8, 4):
        raise ValueError(f"bits must be 8 or 4, not {bits!r}")
