"""The Triton mirror: npusim's quantizers, transpose and matmul on a GPU. Torch tensors in, contiguous tensors out.

Importing this needs neither torch nor Triton. CPU tensors run in Triton's interpreter, under `TRITON_INTERPRET=1`.
"""

from __future__ import annotations

from functools import cache
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

__all__ = ["dequantize_global", "matmul", "quantize_global", "quantize_global_transpose", "transpose"]


def quantize_global(x: torch.Tensor, bits: int = 8) -> tuple[torch.Tensor, torch.Tensor]:
    """`(q, absmax)`, where `absmax = max|x|` is fp32 of shape (1,) and `q = rint(L * (x * (1 / absmax)))`.

    L is 127 for 8 bits (int8 codes) and 7 for 4 bits (uint8, two codes to a byte along the last axis, low nibble
    first). Where `absmax` is zero, subnormal, infinite or NaN, `q` is all zero.
    """
    return require("npusim.gpu.quantizers").quantize(x, bits, transposed=False)


def quantize_global_transpose(x: torch.Tensor, bits: int = 8) -> tuple[torch.Tensor, torch.Tensor]:
    """`quantize_global` of `x` with its last two axes swapped, with no transposed copy in between."""
    return require("npusim.gpu.quantizers").quantize(x, bits, transposed=True)


def dequantize_global(
    q: torch.Tensor,
    absmax: torch.Tensor,
    bits: int | None = None,
    *,
    dtype: torch.dtype | None = None,
    columns: int | None = None,
) -> torch.Tensor:
    """`q * absmax / L`, computed in fp32 and rounded to `dtype` (fp32 by default).

    `bits` defaults to 8 for int8 codes and to 4 for uint8. Packed rows of odd length need that length as `columns`.
    """
    return require("npusim.gpu.quantizers").dequantize(q, absmax, bits, dtype, columns)


def transpose(x: torch.Tensor) -> torch.Tensor:
    """A contiguous copy of `x` with its last two axes swapped. Every bit is kept."""
    return require("npusim.gpu.device").transpose(x)


def matmul(
    a: torch.Tensor,
    b: torch.Tensor,
    *,
    bias: torch.Tensor | None = None,
    scale_a: torch.Tensor | None = None,
    scale_b: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """`(a @ b + bias) * scale_b * scale_a` for fp16, bf16, fp32, FP8 or int8 matrices, summed in fp32 or int32.

    `bias` is [n]. A scale holds one value, or one for each row of `a` or column of `b`. `out_dtype` defaults to
    the inputs' type; for int8 it is int32 and for FP8 fp32, or fp16 if there is a scale.
    """
    return require("npusim.gpu.gemm").matmul(a, b, bias, scale_a, scale_b, out_dtype)


@cache
def require(name: str) -> ModuleType:
    """Imports a module, and says what to install if it needs torch or Triton."""
    try:
        return import_module(name)
    except ModuleNotFoundError as missing:
        package = (missing.name or "").partition(".")[0]
        if package not in ("torch", "triton"):
            raise
        message = f"npusim.gpu needs {package}, which is not installed. In a clone of npusim, run: pip install '.[gpu]'"
        raise ModuleNotFoundError(message, name=package) from None
