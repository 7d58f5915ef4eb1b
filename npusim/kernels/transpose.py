"""Transposing a matrix in tiles, and the tiling that the quantizers share with it."""

from math import prod
from typing import Annotated, Any

import numpy as np
from pydantic import AfterValidator, Field, field_validator

import npusim as npu
from npusim.files.schema import Count
from npusim.hardware import Hardware
from npusim.isa.dtypes import BLOCK_SCALED, DType, as_dtype
from npusim.isa.layouts import FRACTAL, round_up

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


class TransposeParams(TiledParams):
    shape: Matrix
    dtype: npu.TypeName = "fp16"

    @field_validator("dtype")
    @classmethod
    def _whole_bytes(cls, name: str) -> str:
        if name in BLOCK_SCALED or as_dtype(name).bits not in (8, 16, 32):
            raise ValueError(f"transpose takes elements of 1, 2 or 4 bytes, not {name}")
        return name


def default_tile(size: int, bytes_per_element: float, chip: Hardware, cores: int, reserved: int = 0) -> int:
    """The largest power of two that fits UB, or a smaller one that leaves each core a few tiles to overlap."""
    fits = (chip.buffers["ub"] - reserved) / bytes_per_element
    return 1 << int(max(1, min(fits, max(_SMALLEST_TILE, size / cores / 4)))).bit_length() - 1


def tile_choices(tile: int) -> dict[str, list[int]]:
    return {"tile": [tile, *(size for size in (tile // 2, tile * 2, tile // 4, tile * 4) if size)], "stages": [2, 3, 1]}


def square_tile(shape: tuple[int, ...], elements: int, unit: int) -> tuple[int, int]:
    """Sides that are multiples of `unit` and as equal as the matrix allows, so both loads and stores have long rows."""
    sides = [unit, unit]
    while 2 * prod(sides) <= elements and (short := [axis for axis in (1, 0) if sides[axis] < shape[axis]]):
        sides[min(short, key=lambda axis: sides[axis])] *= 2
    return min(sides[0], round_up(shape[0], unit)), min(sides[1], round_up(shape[1], unit))


def spread_pitch(columns: int, dtype: DType) -> int:
    """A row length that spreads a column of blocks over the banks of UB, as a transpose reads and writes them."""
    return columns + dtype.per_block * (columns % (4 * dtype.per_block) == 0)


@npu.kernel(params=TransposeParams)
def transpose(core: npu.Core, x: npu.View, y: npu.View, tile: int, stages: int) -> None:
    """y = x.T, for elements of 1, 2 or 4 bytes."""
    dtype = x.dtype
    unit = max(FRACTAL, dtype.per_block)
    height, width = square_tile(x.shape, tile, unit)
    sources = core.ub.ring(stages, (height, spread_pitch(width, dtype)), dtype, name="x")
    results = core.ub.ring(stages, (width, spread_pitch(height, dtype)), dtype, name="y")
    for rows, columns in core.my_tiles(x.shape, (height, width)):
        part, source, result = x[rows, columns], sources.next(), results.next()
        h, w = part.shape
        # The instruction takes whole blocks, so a ragged tile is padded with zeros.
        whole_h, whole_w = round_up(h, unit), round_up(w, dtype.per_block)
        core.copy(source[:h, :w], part, pad=0)
        if h < whole_h:
            core.fill(source[h:whole_h], 0)
        core.transpose(result[:whole_w, :whole_h], source[:whole_h, :whole_w])
        core.copy(y[columns, rows], result[:w, :h])


@transpose.defaults
def _defaults(shape: tuple[int, int], dtype: str, stages: int, chip: Hardware, cores: int) -> dict[str, int]:
    return {"tile": default_tile(prod(shape), 2 * stages * as_dtype(dtype).nbytes(1) * PITCH_OVERHEAD, chip, cores)}


@transpose.tensors
def _tensors(shape: tuple[int, int], dtype: str) -> dict[str, Any]:
    return {"x": npu.Input(shape, dtype), "y": npu.Output(shape[::-1], dtype)}


@transpose.reference
def _reference(x: np.ndarray) -> dict[str, npu.Expect]:
    return {"y": npu.Expect(x.T)}


transpose.tunable(tile_choices)
