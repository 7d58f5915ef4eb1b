"""out = x + y, a block to each program."""

import triton
import triton.language as tl


@triton.jit
def add(x, y, out, n, BLOCK: tl.constexpr):
    lanes = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = lanes < n
    total = tl.load(x + lanes, inside) + tl.load(y + lanes, inside)
    tl.store(out + lanes, total, inside)
