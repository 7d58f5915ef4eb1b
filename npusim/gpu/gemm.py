# mypy: allow-untyped-defs
"""Matrix multiplication, with bias and dequantization fused into its epilogue."""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from npusim.gpu.device import INTERPRETED, narrow, store_tile, tile_indices, tile_place, transpose, widen
from npusim.gpu.launch import ALIGNMENT, FLOATS, check_dtype, checked, launch, run_fastest
from npusim.isa.layouts import ceil_div


class MatmulTile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


TILES = {
    size: [
        MatmulTile(128, 256, 128 // size, warps=8, stages=3),
        MatmulTile(128, 256, 128 // size, warps=8, stages=4),
        MatmulTile(256, 128, 128 // size, warps=8, stages=4),
        MatmulTile(128, 128, 128 // size, warps=4, stages=3),
        MatmulTile(64, 64, 128 // size, warps=4, stages=4),
    ]
    for size in (1, 2)
} | {4: [MatmulTile(128, 128, 16, warps=8, stages=3), MatmulTile(64, 64, 32, warps=4, stages=3)]}
"""By element size. Tuning passes over those that a card's shared memory cannot hold."""

GROUP = 8

FP8 = torch.float8_e4m3fn, torch.float8_e5m2
"""Multiplied as fp16, which holds them exactly. FP8 tensor cores keep far fewer bits of a sum than the Cube."""

REPACK_FROM = 512
"""int8 tensor cores read both operands along K. An operand that is used by this many lines is worth rearranging."""


@triton.jit
def multiply_add(left, right, total):
    if INTERPRETED and left.dtype == tl.bfloat16:  # the interpreter would multiply the raw bits
        left, right = widen(left), widen(right)
    return tl.dot(left, right, total, input_precision="ieee", out_dtype=total.dtype)


@triton.jit
def strided_product(
    total, a, b, row, column, m, n, k, a_strides, b_strides, DEPTH: tl.constexpr, WHOLE_STEPS: tl.constexpr
):
    """Adds a tile of `a @ b` to `total`, through pointers."""
    depth = tl.arange(0, DEPTH).to(tl.int64)
    a += row[:, None] * a_strides[0] + depth[None, :] * a_strides[1]
    b += depth[:, None] * b_strides[0] + column[None, :] * b_strides[1]
    for start in range(0, k, DEPTH):
        a_inside, b_inside = (row < m)[:, None], (column < n)[None, :]
        if not WHOLE_STEPS:
            a_inside &= (depth < k - start)[None, :]
            b_inside &= (depth < k - start)[:, None]
        total = multiply_add(tl.load(a, a_inside, other=0), tl.load(b, b_inside, other=0), total)
        a += DEPTH * tl.cast(a_strides[1], tl.int64)
        b += DEPTH * tl.cast(b_strides[0], tl.int64)
    return total


@triton.jit
def described_product(total, a, b, top, left, k, DEPTH: tl.constexpr, A_BY_ROWS: tl.constexpr, B_BY_ROWS: tl.constexpr):
    """The same through tensor descriptors, which fill with zeros beyond the edges."""
    for start in range(0, k, DEPTH):
        a_tile = a.load([top, start]) if A_BY_ROWS else a.load([start, top]).T
        b_tile = b.load([start, left]) if B_BY_ROWS else b.load([left, start]).T
        total = multiply_add(a_tile, b_tile, total)
    return total


@triton.jit
def matmul_kernel(
    a,
    b,
    c,
    bias,
    scale_a,
    scale_b,
    m,
    n,
    k,
    a_strides,
    b_strides,
    bias_stride,
    scale_a_stride,
    scale_b_stride,
    INTEGER: tl.constexpr,
    DESCRIBED: tl.constexpr,
    A_BY_ROWS: tl.constexpr,
    B_BY_ROWS: tl.constexpr,
    WHOLE_STEPS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    GROUP: tl.constexpr,
):
    row, column = tile_indices(tl.program_id(0), m, n, ROWS, COLUMNS, GROUP)
    total = tl.zeros((ROWS, COLUMNS), tl.int32 if INTEGER else tl.float32)
    if DESCRIBED:
        down, across = tile_place(tl.program_id(0), m, n, ROWS, COLUMNS, GROUP)
        total = described_product(total, a, b, down * ROWS, across * COLUMNS, k, DEPTH, A_BY_ROWS, B_BY_ROWS)
    else:
        total = strided_product(total, a, b, row, column, m, n, k, a_strides, b_strides, DEPTH, WHOLE_STEPS)

    if bias is not None:
        addend = tl.load(bias + column * bias_stride, column < n)[None, :]
        total += addend if INTEGER else widen(addend)
    if scale_b is not None:
        total = widen(total) * widen(tl.load(scale_b + column * scale_b_stride, column < n))[None, :]
    if scale_a is not None:
        total = widen(total) * widen(tl.load(scale_a + row * scale_a_stride, row < m))[:, None]
    if c.dtype.element_ty != tl.int32:
        total = narrow(widen(total), c.dtype.element_ty)
    store_tile(c, row, column, m, n, total)


def matmul(
    a: torch.Tensor,
    b: torch.Tensor,
    bias: torch.Tensor | None,
    scale_a: torch.Tensor | None,
    scale_b: torch.Tensor | None,
    out_dtype: torch.dtype | None,
) -> torch.Tensor:
    a = checked("a", a, (*FLOATS, torch.int8, *FP8))
    b = checked("b", b, FP8 if a.dtype in FP8 else [a.dtype], beside=a)
    if a.dtype in FP8:
        a, b = a.to(torch.float16), b.to(torch.float16)
        out_dtype = out_dtype or (torch.float32 if scale_a is None and scale_b is None else torch.float16)
    if a.ndim != 2 or b.ndim != 2 or a.shape[1] != b.shape[0]:
        raise ValueError(f"a must be [m, k] and b [k, n], but they are {list(a.shape)} and {list(b.shape)}")
    m, n = a.shape[0], b.shape[1]
    integer = a.dtype == torch.int8
    vectors = (
        _vector("bias", bias, n, (torch.int32,) if integer else FLOATS, a),
        _vector("scale_a", scale_a, m, FLOATS, a),
        _vector("scale_b", scale_b, n, FLOATS, a),
    )
    exact = integer and scale_a is None and scale_b is None
    out_dtype = out_dtype or (torch.int32 if exact else torch.float16 if integer else a.dtype)
    check_dtype("out_dtype", out_dtype, (*FLOATS, torch.int32) if exact else FLOATS)

    c = a.new_empty((m, n), dtype=out_dtype)
    if not c.numel():
        return c
    if integer and a.stride(1) != 1 and n >= REPACK_FROM:
        a = transpose(a.T)
    if integer and b.stride(0) != 1 and m >= REPACK_FROM:
        b = transpose(b).T
    _multiply(a, b, c, vectors)
    return c


def _multiply(a: torch.Tensor, b: torch.Tensor, c: torch.Tensor, vectors: tuple[torch.Tensor | None, ...]) -> None:
    (m, k), n, device = a.shape, b.shape[1], a.device
    described = _has_copy_engine(device) and _describable(a) and _describable(b)
    strides = (a.stride(), b.stride(), *(0 if vector is None else vector.stride(0) for vector in vectors))
    flags = (a.dtype == torch.int8, described, a.stride(1) == 1, b.stride(1) == 1)
    # Triton 3.6's interpreter can loop only up to a constant.
    args = (c, *vectors, m, n, tl.constexpr(k) if INTERPRETED else k, *strides, *flags)

    def run(tile: MatmulTile) -> None:
        rows, columns, depth, warps, stages = tile
        operands = (_describe(a, rows, depth), _describe(b, depth, columns)) if described else (a, b)
        programs = ceil_div(m, rows) * ceil_div(n, columns)
        constants = (k % depth == 0, rows, columns, depth, GROUP)
        launch(matmul_kernel, device, programs, *operands, *args, *constants, num_warps=warps, num_stages=stages)

    run_fastest(run, TILES[a.element_size()], device, matmul_kernel.fn, described, a, b, c, *vectors, m, n, k, strides)


@cache
def _has_copy_engine(device: torch.device) -> bool:
    """Hopper's TMA fetches a whole tile on one instruction. The interpreter imitates it."""
    return bool(INTERPRETED) or torch.cuda.get_device_capability(device) >= (9, 0)


def _describable(x: torch.Tensor) -> bool:
    """Whether x is for the tensor cores, and is made of aligned, contiguous lines that 32 bits can count."""
    lines = x if x.stride(1) == 1 else x.T
    (count, length), (pitch, step), size = lines.shape, lines.stride(), x.element_size()
    aligned = x.data_ptr() % ALIGNMENT == 0 and pitch * size % ALIGNMENT == 0
    return size < 4 and step == 1 and aligned and 0 < length <= pitch < 2**31 and 0 < count < 2**31


def _describe(x: torch.Tensor, rows: int, columns: int) -> TensorDescriptor:
    if x.stride(1) == 1:
        return TensorDescriptor.from_tensor(x, [rows, columns])
    return TensorDescriptor.from_tensor(x.T, [columns, rows])


def _vector(
    name: str, values: torch.Tensor | None, length: int, dtypes: tuple[torch.dtype, ...], beside: torch.Tensor
) -> torch.Tensor | None:
    if values is None:
        return None
    values = checked(name, values, dtypes, beside)
    if values.ndim > 1 or values.numel() not in (1, length):
        raise ValueError(f"{name} must have the shape [{length}] or [1], not {list(values.shape)}")
    return values.expand(length)
