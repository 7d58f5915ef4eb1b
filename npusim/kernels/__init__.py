"""The built-in kernels. Each is imported only when a run names it."""

from importlib import import_module
from typing import TYPE_CHECKING

from npusim.errors import Site, error, suggest

if TYPE_CHECKING:
    from npusim import Kernel

KERNELS = {
    "quantize": "quantize:quantize",
    "quantize_transpose": "quantize:quantize_transpose",
    "dequantize": "quantize:dequantize",
    "transpose": "transpose:transpose",
    "elementwise": "elementwise:elementwise",
    "matmul": "matmul.kernel:matmul",
    "batched_matmul": "matmul.variants:batched_matmul",
    "grouped_matmul": "matmul.variants:grouped_matmul",
    "quant_matmul": "matmul.variants:quant_matmul",
    "quantize_per_token": "quantize_rows:quantize_per_token",
    "quantize_mx": "quantize_rows:quantize_mx",
    "softmax": "normalise:softmax",
    "layernorm": "normalise:layernorm",
    "rmsnorm": "normalise:rmsnorm",
    "batchnorm": "normalise:batchnorm",
    "reduce": "reduce:reduce",
    "conv2d": "conv2d:conv2d",
    "flash_attention": "attention:flash_attention",
    "add_rmsnorm": "llm.pointwise:add_rmsnorm",
    "swiglu": "llm.pointwise:swiglu",
    "cast": "llm.pointwise:cast",
    "split": "llm.split:split",
    "rope": "llm.rope:rope",
    "kv_append": "llm.cache:kv_append",
    "paged_attention": "llm.paged:paged_attention",
    "moe": "llm.moe:moe",
    "top_k": "llm.top_k:top_k",
}
"""Each kernel's `module:function` within this package."""


def builtin(name: str, where: Site | str | None = None) -> "Kernel":
    """The built-in kernel of that name, in any letter case."""
    place = KERNELS.get(name.strip().lower())
    if place is None:
        hint = "A kernel of your own is written file:function, as in add.py:add."
        raise error("input", f"unknown kernel '{name}'. {suggest(name, KERNELS)} {hint}", where)
    module, _, function = place.partition(":")
    return getattr(import_module(f"{__name__}.{module}"), function)
