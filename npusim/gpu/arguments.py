"""Checks on what the public functions are given."""

from collections.abc import Collection

import torch

from npusim.gpu.launch import INTERPRETED

FLOATS = (torch.float16, torch.bfloat16, torch.float32)


def checked(
    name: str, tensor: object, dtypes: Collection[torch.dtype] = (), beside: torch.Tensor | None = None
) -> torch.Tensor:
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


def check_transposable(x: torch.Tensor) -> None:
    if x.ndim < 2:
        raise ValueError(f"x needs two axes to transpose, but its shape is {tuple(x.shape)}")
