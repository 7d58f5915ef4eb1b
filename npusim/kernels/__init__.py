"""The built-in kernels. Each is imported only when a run names it."""

from importlib import import_module
from typing import TYPE_CHECKING

from npusim.errors import Site, error, suggest

if TYPE_CHECKING:
    from npusim import Kernel

KERNELS = {
    "quantize": "quantize.per_tensor:quantize",
    "quantize_transpose": "quantize.per_tensor:quantize_transpose",
    "dequantize": "quantize.dequantize:dequantize",
    "transpose": "transpose:transpose",
    "elementwise": "elementwise:elementwise",
    "matmul": "matmul.family:matmul",
    "batched_matmul": "matmul.family:batched_matmul",
    "grouped_matmul": "matmul.family:grouped_matmul",
    "quant_matmul": "matmul.family:quant_matmul",
    "quantize_per_token": "quantize.per_token:quantize_per_token",
    "quantize_mx": "quantize.mx:quantize_mx",
    "softmax": "normalise.kernels:softmax",
    "layernorm": "normalise.kernels:layernorm",
    "rmsnorm": "normalise.kernels:rmsnorm",
    "batchnorm": "normalise.kernels:batchnorm",
    "reduce": "reduce:reduce",
    "conv2d": "conv2d:conv2d",
    "flash_attention": "attention.kernel:flash_attention",
}
"""Each kernel's `module:function` within this package."""


def builtin(name: str, where: Site | str | None = None) -> "Kernel":
    """The built-in kernel of that name, in any letter case."""
    place = KERNELS.get(name.strip().lower())
    if place is None:
        hint = "A kernel of your own is written file.py:function or file.pto."
        raise error("input", f"unknown kernel '{name}'. {suggest(name, KERNELS)} {hint}", where)
    module, _, function = place.partition(":")
    return getattr(import_module(f"{__name__}.{module}"), function)
