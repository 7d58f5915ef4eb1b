"""Times the Triton mirror beside its rivals on a GPU, and holds it to its targets.

python benchmarks/gpu.py [SIZE ...]
"""

import argparse
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from npusim import gpu
from npusim.gpu.launch import microseconds

ROUNDS = 5
QUEUED_CALLS = 50

Work = Callable[[], object]


class Rival(NamedTuple):
    """Our time must be at most `limit` times the rival's, which is that of `work` times `scale`."""

    name: str
    work: Work
    limit: float | None
    scale: float = 1


def gpu_microseconds(works: list[Work]) -> list[float]:
    """The median of many runs of each, with L2 flushed before every run.

    They take turns, because a card slows down as it draws more power. Compiling and tuning come before.
    """
    rounds = [[microseconds(work) for work in works] for _ in range(ROUNDS)]
    return [median(times) for times in zip(*rounds, strict=True)]


def host_microseconds(work: Work) -> float:
    """How long a call takes to queue its kernels and return."""
    times = []
    for _ in range(QUEUED_CALLS):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    torch.cuda.synchronize()
    return 1e6 * median(times)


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


def contests(size: int) -> Iterator[tuple[str, Work, list[Rival]]]:
    x, y = torch.randn((2, size, size), dtype=torch.float16, device="cuda")
    floor = Rival(
        "two reads, one write", x.clone, 1.15 if size >= 8192 else None, (2 * x.nbytes + x.numel()) / (2 * x.nbytes)
    )
    for quantizer, transposed in [(gpu.quantize_global, False), (gpu.quantize_global_transpose, True)]:
        original = Rival("abs().max(), kernel", partial(original_method, x, transposed), 1 / 1.5)
        compiled = Rival("torch.compile", partial(compiled_method, x, transposed), 1)
        yield quantizer.__name__, partial(quantizer, x), [original, compiled, floor]
    yield "transpose", lambda: gpu.transpose(x), [Rival("copy", x.clone, 1.15)]
    yield "matmul fp16", lambda: gpu.matmul(x, y), [Rival("cuBLAS", lambda: x @ y, 1 / 0.9)]

    a, b = gpu.quantize_global(x)[0], gpu.quantize_global_transpose(y)[0].T
    scale_a, scale_b = torch.rand((2, size), device="cuda") / 127
    separate = Rival("_int_mm, scaling", lambda: (torch._int_mm(a, b) * scale_b * scale_a[:, None]).half(), 1)
    alone = Rival("_int_mm alone", lambda: torch._int_mm(a, b), None)
    yield "matmul int8, dequantized", lambda: gpu.matmul(a, b, scale_a=scale_a, scale_b=scale_b), [separate, alone]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("sizes", nargs="*", type=int, default=[4096, 8192], help="sides of the square fp16 matrices")
    sizes = parser.parse_args().sizes
    if not torch.cuda.is_available():
        print("No GPU was found, so nothing was timed.", file=sys.stderr)
        return 2
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}")
    print(f"{'':30}{'GPU µs':>9}{'host µs':>9}{'ratio':>7}  target")
    missed = False
    for size in sizes:
        for subject, work, rivals in contests(size):
            ours, *others = gpu_microseconds([work, *(rival.work for rival in rivals)])
            print(f"{f'{size} {subject}':30}{ours:9.1f}{host_microseconds(work):9.0f}")
            for rival, measured in zip(rivals, others, strict=True):
                theirs = measured * rival.scale
                met = rival.limit is None or ours <= rival.limit * theirs
                target = f"at most {rival.limit:.2f}: {'met' if met else 'MISSED'}" if rival.limit else ""
                times = f"{theirs:9.1f}{host_microseconds(rival.work):9.0f}"
                print(f"     {rival.name:25}{times}{ours / theirs:7.2f}  {target}")
                missed |= not met
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
