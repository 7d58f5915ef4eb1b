"""Times the Triton mirror beside its rivals on a GPU, and holds it to its targets.

python benchmarks/gpu.py [SIZE ...]
"""

import argparse
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from npusim import gpu


class Comparison(NamedTuple):
    """Our time must be at most `limit` times the rival's."""

    subject: str
    ours: float
    rival: str
    theirs: float
    limit: float | None


def microseconds(work: Callable[[], object]) -> float:
    """The median of many runs, each after L2 has been flushed. Compiling and autotuning come before."""
    return 1000 * triton.testing.do_bench(work, warmup=50, rep=300, return_mode="median")


@triton.autotune(
    [
        triton.Config({"ROWS": rows, "COLUMNS": columns}, num_warps=4)
        for rows, columns in [(1, 1024), (1, 2048), (64, 64), (128, 128)]
    ],
    key=["size", "row_stride"],
)
@triton.jit
def scale_and_round(x, absmax, q, size, row_stride, column_stride, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row < size) & (column < size)
    scaled = 127.0 * (tl.load(x + row * size + column, inside).to(tl.float32) * (1.0 / tl.load(absmax)))
    tl.store(q + row * row_stride + column * column_stride, libdevice.rint(scaled).to(tl.int8), inside)


def original_method(x: torch.Tensor, transposed: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """How bitsandbytes goes about it: torch finds the maximum through a temporary copy, and one kernel rounds."""
    absmax = x.abs().max().unsqueeze(0)
    q, size = torch.empty_like(x, dtype=torch.int8), len(x)

    def grid(config: dict[str, int]) -> tuple[int, int]:
        return triton.cdiv(size, config["COLUMNS"]), triton.cdiv(size, config["ROWS"])

    scale_and_round[grid](x, absmax, q, size, *(q.T if transposed else q).stride())
    return q, absmax


@torch.compile(dynamic=False)
def compiled_method(x: torch.Tensor, transposed: bool) -> tuple[torch.Tensor, torch.Tensor]:
    absmax = x.abs().max().float().unsqueeze(0)
    q = torch.round(127 * (x.float() * (1 / absmax))).to(torch.int8)
    return q.T.contiguous() if transposed else q, absmax


def compare_quantizer(x: torch.Tensor, transposed: bool, copy: float) -> Iterator[Comparison]:
    quantizer = gpu.quantize_global_transpose if transposed else gpu.quantize_global
    ours = (quantizer.__name__, microseconds(lambda: quantizer(x)))
    floor = copy * (2 * x.nbytes + x.numel()) / (2 * x.nbytes)
    yield Comparison(*ours, "abs().max(), kernel", microseconds(lambda: original_method(x, transposed)), 1 / 1.5)
    yield Comparison(*ours, "torch.compile", microseconds(lambda: compiled_method(x, transposed)), 1)
    yield Comparison(*ours, "two reads, one write", floor, 1.15 if len(x) >= 8192 else None)


def compare(size: int) -> Iterator[Comparison]:
    x, y = torch.randn((2, size, size), dtype=torch.float16, device="cuda")
    copy = microseconds(x.clone)
    for transposed in (False, True):
        yield from compare_quantizer(x, transposed, copy)
    yield Comparison("transpose", microseconds(lambda: gpu.transpose(x)), "copy", copy, 1.15)
    cublas = microseconds(lambda: x @ y)
    yield Comparison("matmul fp16", microseconds(lambda: gpu.matmul(x, y)), "cuBLAS", cublas, 1 / 0.9)

    a, b = gpu.quantize_global(x)[0], gpu.quantize_global_transpose(y)[0].T
    scale_a, scale_b = torch.rand((2, size), device="cuda") / 127
    fused = microseconds(lambda: gpu.matmul(a, b, scale_a=scale_a, scale_b=scale_b))
    separate = microseconds(lambda: (torch._int_mm(a, b) * scale_b * scale_a[:, None]).half())
    yield Comparison("matmul int8, dequantized", fused, "_int_mm, scaling", separate, 1)
    yield Comparison(
        "matmul int8, dequantized", fused, "_int_mm alone", microseconds(lambda: torch._int_mm(a, b)), None
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("sizes", nargs="*", type=int, default=[4096, 8192], help="sides of the square fp16 matrices")
    sizes = parser.parse_args().sizes
    if not torch.cuda.is_available():
        print("No GPU was found, so nothing was timed.", file=sys.stderr)
        return 2
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}")
    print(f"{'size':>5}  {'':26}{'µs':>8}  {'beside':22}{'µs':>8}{'ratio':>7}  target")
    missed = False
    for size in sizes:
        for subject, ours, rival, theirs, limit in compare(size):
            met = limit is None or ours <= limit * theirs
            target = f"at most {limit:.2f}: {'met' if met else 'MISSED'}" if limit else ""
            print(f"{size:5}  {subject:26}{ours:8.1f}  {rival:22}{theirs:8.1f}{ours / theirs:7.2f}  {target}")
            missed |= not met
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
