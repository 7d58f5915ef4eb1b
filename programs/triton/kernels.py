"""Triton kernels for the run files beside this one. As a script, it checks the softmax against torch."""

import torch
import torch_npu  # noqa: F401
import triton
import triton.language as tl


@triton.jit
def add(x, y, out, n, BLOCK: tl.constexpr):
    lanes = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = lanes < n
    total = tl.load(x + lanes, inside) + tl.load(y + lanes, inside)
    tl.store(out + lanes, total, inside)


@triton.autotune(configs=[triton.Config({"ROWS": rows}) for rows in (1, 4, 16, 64, 256)], key=["columns"])
@triton.heuristics({"WIDTH": lambda args: triton.next_power_of_2(args["columns"])})
@triton.jit
def softmax(x, out, rows, columns, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    column = tl.arange(0, WIDTH)[None, :]
    for first in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        row = first + tl.arange(0, ROWS)[:, None]
        inside = (row < rows) & (column < columns)
        scores = tl.load(x + row * columns + column, inside, other=-float("inf"))
        powers = tl.exp(scores - tl.max(scores, 1, keep_dims=True))
        tl.store(out + row * columns + column, powers / tl.sum(powers, 1, keep_dims=True), inside)


@triton.jit
def dense_relu(x, w, out, m, n, k, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr):
    top, left = tl.program_id(0) * BLOCK_M, tl.program_id(1) * BLOCK_N
    x_block = tl.make_block_ptr(x, (m, k), (k, 1), (top, 0), (BLOCK_M, BLOCK_K), (1, 0))
    w_block = tl.make_block_ptr(w, (k, n), (n, 1), (0, left), (BLOCK_K, BLOCK_N), (1, 0))
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for _ in range(tl.cdiv(k, BLOCK_K)):
        total = tl.dot(tl.load(x_block, boundary_check=(0, 1)), tl.load(w_block, boundary_check=(0, 1)), total)
        x_block, w_block = tl.advance(x_block, (0, BLOCK_K)), tl.advance(w_block, (BLOCK_K, 0))
    out_block = tl.make_block_ptr(out, (m, n), (n, 1), (top, left), (BLOCK_M, BLOCK_N), (1, 0))
    tl.store(out_block, tl.maximum(total, 0).to(tl.float16), boundary_check=(0, 1))


if __name__ == "__main__":
    x = torch.randn(300, 200, device="npu")
    out = torch.empty_like(x)
    cores = triton.runtime.driver.active.utils.get_device_properties(0)["num_vectorcore"]
    softmax[(cores,)](x, out, *x.shape)
    torch.testing.assert_close(out, x.softmax(1))
    print("The softmax is right.")
