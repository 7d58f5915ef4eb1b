"""Launches a Triton kernel, and chooses among its tiles.

Both are remembered here, because Triton's own dispatch and autotuner cost tens of microseconds on every call.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, partial
from math import inf
from types import NoneType
from typing import Any, TypeVar

import numpy as np
import torch
import triton
from triton.tools.tensor_descriptor import TensorDescriptor

Tile = TypeVar("Tile")

INTERPRETED: bool = triton.knobs.runtime.interpret

ALIGNMENT = 16
"""Triton notes which addresses and integers are multiples of this."""

REMEMBERED = 4096
"""How many different calls each cache holds, so that ever-changing shapes do not fill the memory."""

_binaries: dict[Hashable, Any] = {}
_winners: dict[Hashable, Any] = {}


def launch(kernel: Any, device: torch.device, programs: int, *args: Any, **options: int) -> None:
    """Runs instances of a kernel. `args` include the constants, and `options` are Triton's."""
    if INTERPRETED:
        # The interpreter computes in NumPy, which warns of infinities and NaNs that a GPU passes over.
        with np.errstate(all="ignore"):
            kernel[(programs,)](*args)
        return
    call = (kernel.fn, device, *map(_signature, args), *options.items())
    with torch.cuda.device(device.index):
        binary = _binaries.get(call)
        if binary is None:
            if len(_binaries) >= REMEMBERED:
                _binaries.clear()
            # A fused multiply-add skips a rounding, which would move ties.
            binary = _binaries[call] = kernel.warmup(*args, grid=(programs,), enable_fp_fusion=False, **options)
        binary[programs, 1, 1](*args)


def run_fastest(run: Callable[[Tile], None], tiles: Sequence[Tile], device: torch.device, *problem: Any) -> None:
    """Runs with the tile that is fastest for this kind of problem. The first problem of a kind times them all."""
    if INTERPRETED or len(tiles) == 1:
        run(tiles[0])
        return
    kind = (device, _kind(tuple(map(_signature, problem))))
    if kind not in _winners:
        with torch.cuda.device(device.index):
            _winners[kind] = min(tiles, key=lambda tile: _time_if_it_fits(partial(run, tile)))
    run(_winners[kind])


def microseconds(work: Callable[[], object]) -> float:
    """The median of many runs, each after L2 has been flushed."""
    return 1000 * triton.testing.do_bench(work, return_mode="median")


def _time_if_it_fits(work: Callable[[], None]) -> float:
    try:
        return microseconds(work)
    except triton.OutOfResources:
        return inf


def _signature(argument: Any) -> Hashable:
    """All of an argument that compiled code can depend on."""
    if type(argument) in (int, bool, tuple, NoneType):  # the commonest, and isinstance is slow on torch.Tensor
        return argument
    if isinstance(argument, torch.Tensor):
        return argument.dtype, argument.data_ptr() % ALIGNMENT == 0
    if isinstance(argument, TensorDescriptor):
        return argument.base.dtype, tuple(argument.block_shape)
    return argument


@lru_cache(REMEMBERED)
def _kind(signature: Hashable) -> Hashable:
    """Keeps of each integer its power-of-two range and its alignment.

    Aligned loads are pipelined and need several times the shared memory, so a tile that won on ragged sizes may
    not fit the card on round ones.
    """
    if isinstance(signature, tuple):
        return tuple(map(_kind, signature))
    return (signature.bit_length(), signature % ALIGNMENT == 0) if isinstance(signature, int) else signature
