"""Checks on arguments, and the one place where a Triton kernel is launched."""

from collections.abc import Callable, Collection, Hashable
from typing import Any

import numpy as np
import torch
import triton

INTERPRETED: bool = triton.knobs.runtime.interpret
FLOATS = (torch.float16, torch.bfloat16, torch.float32)

ALIGNMENT = 16
"""Triton notes which addresses and integers are multiples of this."""

_tuners: dict[Hashable, Any] = {}


def checked(name: str, tensor: object, dtypes: Collection[torch.dtype] = (), beside: Any = None) -> torch.Tensor:
    """The argument, once it is known to be a tensor that a kernel can read on the device of `beside`."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(tensor).__name__}")
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        raise TypeError(f"{name} must be a plain dense tensor")
    if dtypes:
        check_dtype(name, tensor.dtype, dtypes)
    if beside is not None and tensor.device != beside.device:
        raise ValueError(f"{name} is on {tensor.device}, but the other tensors are on {beside.device}")
    check_device(name, tensor)
    return tensor.detach().resolve_conj().resolve_neg()


def check_dtype(name: str, dtype: object, allowed: Collection[torch.dtype]) -> None:
    if dtype not in allowed:
        raise TypeError(f"{name} must be {' or '.join(map(str, allowed))}, not {dtype}")


def check_device(name: str, tensor: torch.Tensor) -> None:
    if tensor.is_cuda or (INTERPRETED and tensor.is_cpu):
        return
    remedy = "Move it to the GPU with .cuda()" if torch.cuda.is_available() else "No GPU was found"
    raise RuntimeError(
        f"{name} is on {tensor.device}, and Triton runs on a GPU. {remedy}. "
        "To run CPU tensors in Triton's interpreter, set TRITON_INTERPRET=1 before Triton is imported."
    )


def launch(
    kernel: Any,
    programs: Callable[[dict[str, int]], int],
    configs: list[triton.Config],
    problem: Hashable,
    *args: Any,
    **constants: Any,
) -> None:
    """Runs `programs(config)` instances of a kernel, with the config that is fastest for this kind of `problem`."""
    # A fused multiply-add skips a rounding, which would move ties.
    constants["enable_fp_fusion"] = False
    if INTERPRETED or len(configs) == 1:
        constants |= configs[0].all_kwargs()
    else:
        key = (kernel.__name__, args[0].device, problem, _variant(args), *constants.values())
        if key not in _tuners:
            _tuners[key] = triton.autotune(configs, key=[])(kernel)
        kernel = _tuners[key]
    # The interpreter computes in NumPy, which warns of infinities and NaNs that a GPU passes over.
    with torch.cuda.device_of(args[0]), np.errstate(all="ignore"):
        kernel[lambda config: (programs(config),)](*args, **constants)


def _variant(argument: object) -> Hashable:
    """What Triton compiles a kernel afresh for.

    Aligned loads are pipelined and need several times the shared memory, so a config that won on ragged sizes may
    not fit the card on round ones.
    """
    if isinstance(argument, tuple):
        return tuple(map(_variant, argument))
    if isinstance(argument, torch.Tensor):
        return argument.dtype, argument.data_ptr() % ALIGNMENT == 0
    return (argument == 1, argument % ALIGNMENT == 0) if isinstance(argument, int) else argument
