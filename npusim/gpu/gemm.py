# mypy: allow-untyped-defs
"""Matrix multiplication, with bias and dequantization fused into its epilogue."""

import torch
import triton
import triton.language as tl

from npusim.gpu.device import INTERPRETED, narrow, store_tile, tile_indices, widen
from npusim.gpu.launch import FLOATS, check_dtype, checked, launch
from npusim.gpu.transposition import transpose
from npusim.isa.layouts import ceil_div


def _config(rows: int, columns: int, depth: int, warps: int, stages: int) -> triton.Config:
    return triton.Config({"ROWS": rows, "COLUMNS": columns, "DEPTH": depth}, num_warps=warps, num_stages=stages)


CONFIGS = {
    size: [
        _config(128, 256, 128 // size, warps=8, stages=3),
        _config(128, 256, 128 // size, warps=8, stages=4),
        _config(256, 128, 128 // size, warps=8, stages=4),
        _config(128, 128, 128 // size, warps=4, stages=3),
        _config(64, 64, 128 // size, warps=4, stages=4),
    ]
    for size in (1, 2)
} | {4: [_config(128, 128, 16, warps=8, stages=3), _config(64, 64, 32, warps=4, stages=3)]}
"""By element size. The autotuner passes over those that a card's shared memory cannot hold."""

REPACK_FROM = 512
"""int8 tensor cores read both operands along K. An operand that is used by this many lines is worth rearranging."""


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
    WHOLE_STEPS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    row, column = tile_indices(tl.program_id(0), m, n, ROWS, COLUMNS, 8)
    depth = tl.arange(0, DEPTH).to(tl.int64)
    a += row[:, None] * a_strides[0] + depth[None, :] * a_strides[1]
    b += depth[:, None] * b_strides[0] + column[None, :] * b_strides[1]
    total = tl.zeros((ROWS, COLUMNS), tl.int32 if a.dtype.element_ty == tl.int8 else tl.float32)
    for start in range(0, k, DEPTH):
        a_inside, b_inside = (row < m)[:, None], (column < n)[None, :]
        if not WHOLE_STEPS:
            a_inside &= (depth < k - start)[None, :]
            b_inside &= (depth < k - start)[:, None]
        left, right = tl.load(a, a_inside, other=0), tl.load(b, b_inside, other=0)
        if INTERPRETED and left.dtype == tl.bfloat16:  # the interpreter would multiply the raw bits
            left, right = widen(left), widen(right)
        total = tl.dot(left, right, total, input_precision="ieee", out_dtype=total.dtype)
        a += DEPTH * tl.cast(a_strides[1], tl.int64)
        b += DEPTH * tl.cast(b_strides[0], tl.int64)

    if bias is not None:
        addend = tl.load(bias + column * bias_stride, column < n)[None, :]
        total += addend if total.dtype == tl.int32 else widen(addend)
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
    a = checked("a", a, (*FLOATS, torch.int8))
    b = checked("b", b, [a.dtype], beside=a)
    if a.ndim != 2 or b.ndim != 2 or a.shape[1] != b.shape[0]:
        raise ValueError(f"a must be [m, k] and b [k, n], but they are {list(a.shape)} and {list(b.shape)}")
    (m, k), n = a.shape, b.shape[1]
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
    configs = CONFIGS[a.element_size()]
    launch(
        matmul_kernel,
        lambda config: ceil_div(m, config["ROWS"]) * ceil_div(n, config["COLUMNS"]),
        configs,
        (m.bit_length(), n.bit_length(), k.bit_length(), a.stride(1) == 1, b.stride(1) == 1, a.dtype),
        *(a, b, c, *vectors, m, n, k, a.stride(), b.stride()),
        *(0 if vector is None else vector.stride(0) for vector in vectors),
        WHOLE_STEPS=all(k % config.kwargs["DEPTH"] == 0 for config in configs),
    )
    return c


def _vector(
    name: str, values: torch.Tensor | None, length: int, dtypes: tuple[torch.dtype, ...], beside: torch.Tensor
) -> torch.Tensor | None:
    if values is None:
        return None
    values = checked(name, values, dtypes, beside)
    if values.ndim > 1 or values.numel() not in (1, length):
        raise ValueError(f"{name} must have the shape [{length}] or [1], not {list(values.shape)}")
    return values.expand(length)
