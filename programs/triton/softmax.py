"""The softmax of each row. `npusim triton softmax.py` checks it against torch."""

import torch
import torch_npu  # noqa: F401
import triton
import triton.language as tl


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


if __name__ == "__main__":
    x = torch.randn(300, 200, device="npu")
    out = torch.empty_like(x)
    cores = triton.runtime.driver.active.utils.get_device_properties(0)["num_vectorcore"]
    softmax[(cores,)](x, out, *x.shape)
    torch.testing.assert_close(out, x.softmax(1))
    print("The softmax is right.")
