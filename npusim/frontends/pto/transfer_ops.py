"""Ops that move tiles, and matrix products."""

from collections.abc import Iterator
from itertools import product
from math import prod
from typing import Any

import numpy as np

from npusim.dtypes import BLOCK
from npusim.errors import error
from npusim.frontends.pto.interpreter import Interpreter
from npusim.frontends.pto.syntax import Op
from npusim.frontends.pto.table import lowers
from npusim.frontends.pto.types import Tile, Window
from npusim.isa.views import View

_RELU = ("no_relu", "normal_relu")
_OFFSET_SHIFT, _OFFSET_BITS = 37, 9


@lowers("tload", layout=("nd", "dn"))
def load(run: Interpreter, op: Op, dst: Tile, src: Window) -> None:
    for on_chip, in_gm in _pieces(dst, src):
        run.core.copy(_typed_as(on_chip, in_gm), in_gm, pad=dst.pad_value if on_chip.space == "ub" else None)


@lowers("tstore", layout=("nd", "dn"), atomicType=("atomic_none", "atomic_add"), reluPreMode=_RELU)
def store(run: Interpreter, op: Op, dst: Window, src: Tile, scale: int | None = None) -> None:
    atomic = "add" if op.attributes.get("atomicType") == "atomic_add" else None
    for on_chip, in_gm in _pieces(src, dst):
        source = on_chip if on_chip.space == "l0c" else _typed_as(on_chip, in_gm)
        run.core.copy(in_gm, source, atomic=atomic, **_conversion(op, scale))


def _typed_as(view: View, other: View) -> View:
    """Loads and stores move bits, so types need only agree in width."""
    return (
        view.reinterpret(other.dtype) if view.dtype is not other.dtype and view.dtype.bits == other.dtype.bits else view
    )


def _conversion(op: Op, word: int | None) -> dict[str, Any]:
    """FixPipe's settings. Its parameter word holds an fp32 scale in the low half, and a signed offset above."""
    settings: dict[str, Any] = {"relu": op.attributes.get("reluPreMode") == "normal_relu"}
    if word is not None:
        offset = (word >> _OFFSET_SHIFT) % 2**_OFFSET_BITS
        settings["offset"] = offset - 2**_OFFSET_BITS * (offset >> _OFFSET_BITS - 1)
        settings["scale"] = float(np.uint32(word % 2**32).view(np.float32))
    return settings


def _pieces(tile: Tile, window: Window) -> Iterator[tuple[View, View]]:
    """What a tile's valid part and a window of GM have in common. A window's leading axes all count as rows."""
    axes = list(zip(window.shape, window.strides, strict=True))
    if not tile.rows * tile.columns * prod(window.shape):
        return
    long_axes = [axis for axis in axes if axis[0] > 1]
    if len(long_axes) == 1 and 1 in tile.whole.shape:  # a vector, whichever way it lies
        axes = [(1, 0), *long_axes] if tile.whole.shape[0] == 1 else [*long_axes, (1, 0)]
    *outer, (height, pitch) = [axis for axis in axes[:-1] if axis[0] > 1] or [(1, 0)]
    width, step = axes[-1]
    while outer and outer[-1][1] == height * pitch:
        height *= outer.pop()[0]
    columns = min(width, tile.columns)
    for plane, index in enumerate(product(*(range(extent) for extent, _ in outer))):
        rows = min(height, tile.rows - plane * height)
        if rows <= 0:
            return
        start = window.start.advanced(sum(at * stride for at, (_, stride) in zip(index, outer, strict=True)))
        in_gm = start.view((rows, columns), (pitch if rows > 1 else columns, step if columns > 1 else 1))
        on_chip = tile.part(plane * height, 0, rows, columns)
        along = 0 if tile.by_columns else 1
        if on_chip.layout == "nd" and in_gm.shape[along] > 1 and in_gm.strides[along] != 1:
            line = "column" if tile.by_columns else "row"
            raise error(
                "unsupported", f"{tile.whole} is stored by {line}s, so each {line} must be contiguous in GM too"
            )
        yield on_chip, in_gm


def move(run: Interpreter, dst: View, src: View, **conversion: Any) -> None:
    """A copy on the chip. Within UB, what does not start on a block goes through the Scalar unit."""
    if dst.space != "ub" or src.space != "ub":
        run.core.copy(dst, src, **conversion)
        return
    if any(conversion.values()):
        raise error("unsupported", "only a move out of the accumulator can scale or apply ReLU")
    if dst.strides[1] != 1 and src.strides[1] != 1:
        dst, src = dst.T, src.T
    src = _typed_as(src, dst)
    same_steps = all(a == b for a, b, extent in zip(dst.strides, src.strides, dst.shape, strict=True) if extent > 1)
    if not dst.size or (same_steps and (dst.address, dst.dtype) == (src.address, src.dtype)):
        return
    if dst.address % BLOCK == src.address % BLOCK == 0:
        run.core.copy(dst, src)
        return
    run.core.barrier("all")
    for row, column in np.ndindex(*dst.shape):
        run.core.store(dst[row, column], run.core.load(src[row, column]))


@lowers("tmov", reluPreMode=_RELU)
def move_tile(run: Interpreter, op: Op, dst: Tile, src: Tile, scale: int | None = None) -> None:
    shape = min(dst.rows, src.rows), min(dst.columns, src.columns)
    move(run, dst.part(0, 0, *shape), src.part(0, 0, *shape), **_conversion(op, scale))


@lowers("textract", reluPreMode=_RELU)
def extract(run: Interpreter, op: Op, dst: Tile, src: Tile, row: int, column: int) -> None:
    move(run, dst.valid, src.part(row, column, dst.rows, dst.columns), **_conversion(op, None))


@lowers("tinsert", reluPreMode=_RELU)
def insert(run: Interpreter, op: Op, dst: Tile, src: Tile, row: int, column: int) -> None:
    move(run, dst.part(row, column, src.rows, src.columns), src.valid, **_conversion(op, None))


@lowers("tconcat")
def concatenate(run: Interpreter, op: Op, dst: Tile, left: Tile, right: Tile) -> None:
    for start, src in ((0, left), (left.columns, right)):
        move(run, dst.part(0, start, dst.rows, src.columns), src.part(0, 0, dst.rows, src.columns))


@lowers("tmatmul")
def multiply(run: Interpreter, op: Op, dst: Tile, a: Tile, b: Tile) -> None:
    run.core.mmad(*_product_views(dst, a, b))


@lowers("pto.tmatmul.acc")
def accumulate(run: Interpreter, op: Op, dst: Tile, start: Tile, a: Tile, b: Tile) -> None:
    if (start.whole.space, start.whole.address) != (dst.whole.space, dst.whole.address):
        raise error("unsupported", f"the Cube accumulates in place, but {start.whole} and {dst.whole} lie apart")
    run.core.mmad(*_product_views(dst, a, b), accumulate=True)


@lowers("pto.tmatmul.bias")
def multiply_with_bias(run: Interpreter, op: Op, dst: Tile, a: Tile, b: Tile, bias: Tile) -> None:
    run.core.mmad(*_product_views(dst, a, b), bias=bias.part(0, 0, 1, b.columns))


def _product_views(dst: Tile, a: Tile, b: Tile) -> tuple[View, View, View]:
    """m and k come from a, and n from b, whatever the other valid sizes say."""
    return dst.part(0, 0, a.rows, b.columns), a.valid, b.part(0, 0, a.columns, b.columns)
