"""The host's side of a Triton kernel: checking its tensors, cutting them into tiles, and launching it.

Compiled kernels and tuned tiles are remembered here, because Triton's own dispatch and autotuner cost tens of
microseconds on every call.
"""

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from functools import lru_cache, partial
from math import inf, prod
from types import NoneType
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import triton
from triton.runtime.errors import OutOfResources, PTXASError
from triton.tools.tensor_descriptor import TensorDescriptor

from npusim.isa.layouts import ceil_div

AnyTile = TypeVar("AnyTile")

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


def run_fastest(run: Callable[[AnyTile], None], tiles: Sequence[AnyTile], device: torch.device, *problem: Any) -> None:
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
    """The median of many runs, each after L2 has been flushed.

    The runs replay a CUDA graph, since a call from Python takes the host longer than a small problem takes the card.
    """
    work()  # compiles and tunes, which a capture does not allow
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return 1000 * triton.testing.do_bench(graph.replay, return_mode="median")


def _time_if_it_fits(work: Callable[[], None]) -> float:
    try:
        return microseconds(work)
    except (OutOfResources, PTXASError):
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


class LaunchTile(NamedTuple):
    """Tiles go down `group` rows of tiles, then across."""

    rows: int
    columns: int
    group: int
    warps: int


LONG_TILE_ELEMENTS = 8192
TRANSPOSING = [
    LaunchTile(128, 128, 8, warps=8),
    LaunchTile(64, 128, 8, warps=4),
    LaunchTile(64, 256, 8, warps=8),
    LaunchTile(64, 64, 8, warps=4),
]
"""Tiles for a source that is read down its columns and written along its rows: long enough both ways to coalesce."""


class Matrix(NamedTuple):
    """`strides` runs from the columns outwards. `sizes` holds the axes within a row index, less the outermost."""

    rows: int
    columns: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]

    def tiles(self, tile: LaunchTile) -> int:
        return ceil_div(self.rows, tile.rows) * ceil_div(self.columns, tile.columns)


@lru_cache(REMEMBERED)
def in_index_order(shape: tuple[int, ...], strides: tuple[int, ...], keep_rows: bool = False) -> Matrix:
    """The elements in the order of a contiguous copy. With `keep_rows`, the columns are exactly the last axis."""
    axes = list(zip(shape, strides, strict=True))[::-1]
    return _matrix(axes[:1] + _merged(axes[1:]) if keep_rows else _merged(axes))


@lru_cache(REMEMBERED)
def in_memory_order(shape: tuple[int, ...], strides: tuple[int, ...]) -> Matrix:
    """The elements in the order that is quickest to read, leaving out what broadcasting repeats."""
    axes = [(size, stride) for size, stride in zip(shape, strides, strict=True) if stride]
    return _matrix(_merged(sorted(axes, key=lambda axis: axis[1])))


@lru_cache(REMEMBERED)
def long_tile(columns: int) -> LaunchTile:
    """A tile that follows rows of this length as far as it can."""
    columns = min(LONG_TILE_ELEMENTS, max(16, triton.next_power_of_2(columns)))
    return LaunchTile(LONG_TILE_ELEMENTS // columns, columns, 1, warps=8)


def launch_over(matrix: Matrix, kernel: Any, source: torch.Tensor, *args: Any) -> None:
    """Runs one instance of a kernel for each tile. The matrix's fields follow `args`, and then the tile's."""
    device = source.device

    def run(tile: LaunchTile) -> None:
        launch(kernel, device, matrix.tiles(tile), source, *args, *matrix, *tile[:3], num_warps=tile.warps)

    transposing = matrix.rows > 1 and 0 < matrix.strides[1] < matrix.strides[0]
    run_fastest(
        run, TRANSPOSING if transposing else [long_tile(matrix.columns)], device, kernel.fn, source, args[0], matrix
    )


def _merged(axes: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """Joins each (size, stride) to the one before where it carries straight on."""
    merged: list[tuple[int, int]] = []
    for size, stride in axes:
        if size == 1:
            continue
        if merged and stride == prod(merged[-1]):
            merged[-1] = (merged[-1][0] * size, merged[-1][1])
        else:
            merged.append((size, stride))
    return merged


def _matrix(axes: list[tuple[int, int]]) -> Matrix:
    sizes, strides = zip(*axes, *[(1, 0)] * (2 - len(axes)), strict=True)
    return Matrix(prod(sizes[1:]), sizes[0], sizes[1:-1], strides)
