"""out = relu(x @ w), a tile to each program."""

import triton
import triton.language as tl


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
