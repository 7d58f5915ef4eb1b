"""Tiles: their sizes and shapes, and the parameters that set them."""

from collections.abc import Callable
from functools import lru_cache
from math import prod
from typing import Annotated

from pydantic import AfterValidator, Field

import npusim as npu
from npusim.files.schema import Count
from npusim.hardware import Hardware
from npusim.isa.layouts import round_up

PITCH_OVERHEAD = 1.25
"""The most that `spread_pitch` adds."""

_SMALLEST_TILE = 4096
"""Below this many elements, a tile's fixed costs outweigh the use of more cores."""


def _two_axes(shape: tuple[int, ...]) -> tuple[int, ...]:
    if len(shape) != 2:
        raise ValueError(f"a matrix has two axes, but the shape is {list(shape)}")
    return shape


Matrix = Annotated[npu.Shape, AfterValidator(_two_axes)]


class TiledParams(npu.Params):
    tile: Count | None = Field(None, description="Elements in a tile")
    stages: Count = Field(2, description="Tiles in flight; 2 is double buffering")


def default_tile(size: int, bytes_per_element: float, chip: Hardware, cores: int, reserved: int = 0) -> int:
    """The largest power of two that fits UB, or a smaller one that leaves each core a few tiles to overlap."""
    fits = (chip.buffers["ub"] - reserved) / bytes_per_element
    return 1 << int(max(1, min(fits, max(_SMALLEST_TILE, size / cores / 4)))).bit_length() - 1


def tile_choices(tile: int) -> dict[str, list[int]]:
    return {"tile": [tile, *(size for size in (tile // 2, tile * 2, tile // 4, tile * 4) if size)], "stages": [2, 3, 1]}


def wide_tile(shape: tuple[int, ...], elements: int, unit: int) -> tuple[int, int]:
    """As much of a row as fits, and then as many rows."""
    width = min(round_up(shape[1], unit), max(unit, elements // unit * unit))
    return min(shape[0], max(1, elements // width)), width


def square_tile(shape: tuple[int, ...], elements: int, unit: int) -> tuple[int, int]:
    """Sides that are multiples of `unit` and as equal as the matrix allows, so both loads and stores have long rows."""
    sides = [unit, unit]
    while 2 * prod(sides) <= elements and (short := [axis for axis in (1, 0) if sides[axis] < shape[axis]]):
        sides[min(short, key=lambda axis: sides[axis])] *= 2
    return min(sides[0], round_up(shape[0], unit)), min(sides[1], round_up(shape[1], unit))


def spread_pitch(columns: int, dtype: npu.DType) -> int:
    """A row length that spreads a column of blocks over the banks of UB, as a transpose reads and writes them."""
    return columns + dtype.per_block * (columns % (4 * dtype.per_block) == 0)


@lru_cache(4096)
def matrix(buffer: npu.View, rows: int, columns: int, pitch: int = 0) -> npu.View:
    """The start of a flat buffer as a matrix. By default its rows are as close together as they may be."""
    pitch = pitch or round_up(columns, buffer.dtype.per_block)
    return buffer[: rows * pitch].reshape(rows, pitch)[:, :columns]


def largest_fitting(limit: int, fits: Callable[[int], bool]) -> int:
    """The largest number up to `limit` that fits, or 0. Whatever is smaller than one that fits must fit too."""
    low, high = 0, limit
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if fits(middle) else (low, middle - 1)
    return low
