"""Compiles what the mirror would launch on a card that is not there, and prints the results as JSON.

Run as `python compile_ahead.py CAPABILITY CASE...`, without TRITON_INTERPRET. Calls go through the public functions,
so Triton specialises each kernel on the same arguments as it would on a GPU. `all` takes every case and tile.
"""

import json
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

from npusim import gpu
from npusim.gpu import launch

capability, names = int(sys.argv[1]), sys.argv[2:]
target = GPUTarget("cuda", capability, 32)
triton.runtime.driver.set_active(
    SimpleNamespace(get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0)
)
compiled = []


def record(binary, grid):
    compiled.append({"kernel": binary.name, "ptx": binary.asm["ptx"], "shared": binary.metadata.shared})
    return lambda *args: None


def try_tile(work):
    if names == ["all"]:
        work()
    return 1.0


CompiledKernel.__getitem__ = record
launch.microseconds = try_tile
launch.check_device = lambda name, tensor: None
torch.cuda.device = nullcontext
torch.cuda.get_device_capability = lambda device: divmod(capability, 10)


def empty(dtype, *shape):
    return torch.empty(shape or (4096, 4096), dtype=dtype, device="meta")


half, codes, scale = empty(torch.float16), empty(torch.int8), empty(torch.float32, 4096)
CASES = {
    "quantize": lambda: gpu.quantize_global(half),
    "quantize_transpose": lambda: gpu.quantize_global_transpose(half),
    "quantize_4": lambda: gpu.quantize_global(empty(torch.float32), 4),
    "quantize_transpose_4": lambda: gpu.quantize_global_transpose(empty(torch.bfloat16), 4),
    "quantize_view": lambda: gpu.quantize_global(empty(torch.float32, 5, 7, 9, 11)[::2, ::2, ::2, ::2], 4),
    "quantize_one": lambda: gpu.quantize_global(empty(torch.float32, 1), 4),
    "quantize_huge": lambda: gpu.quantize_global(empty(torch.float16, 2**32)),
    "dequantize": lambda: gpu.dequantize_global(codes, scale[:1], dtype=torch.float16),
    "dequantize_4": lambda: gpu.dequantize_global(empty(torch.uint8), scale[:1], dtype=torch.bfloat16),
    "dequantize_one": lambda: gpu.dequantize_global(empty(torch.uint8, 1), scale[:1], columns=1),
    "transpose": lambda: gpu.transpose(half),
    "matmul_fp16": lambda: gpu.matmul(half, half),
    "matmul_bf16": lambda: gpu.matmul(empty(torch.bfloat16, 99, 77), empty(torch.bfloat16, 77, 1), bias=scale[:1]),
    "matmul_fp32": lambda: gpu.matmul(empty(torch.float32), empty(torch.float32)),
    "matmul_int8": lambda: gpu.matmul(codes, codes.T, bias=empty(torch.int32, 4096), scale_a=scale, scale_b=scale),
    "matmul_int32": lambda: gpu.matmul(codes[:1, :1], codes[:1, :1]),
}
results = {}
for name in CASES if names == ["all"] else names:
    compiled = results[name] = []
    CASES[name]()
print(json.dumps(results))
