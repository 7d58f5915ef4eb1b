"""What the kernels share: the sizes and shapes of tiles, casts in UB, and one tile of a matrix product."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from math import ceil, lcm, prod
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, PositiveInt

import npusim as npu
from npusim import Hardware, as_dtype, ceil_div, round_up
from npusim.kernels.formats import largest

Count = PositiveInt

BLOCK = 32
"""Bytes in the unit of on-chip addressing."""

FRACTAL = 16
"""Rows in the Cube's unit of storage."""

PITCH_OVERHEAD = 1.25
"""The most that `spread_pitch` adds."""

SMALLEST_TILE = 1024
"""Below this many elements, a tile's fixed costs outweigh the use of more cores."""

Candidates = Iterator[tuple[dict[str, Any], npu.Sketch]]


def _two_axes(shape: tuple[int, ...]) -> tuple[int, ...]:
    if len(shape) != 2:
        raise ValueError(f"a matrix has two axes, but the shape is {list(shape)}")
    return shape


Matrix = Annotated[npu.Shape, AfterValidator(_two_axes)]
InputLayout = Annotated[Literal["row", "col"], Field(description="How GM stores x; col is for a matrix")]


def require_size(size: int | None, shape: tuple[int, ...] | None) -> None:
    """For a kernel that takes either."""
    if not size and not shape:
        raise ValueError("'size' is missing")
    if size and shape and size != prod(shape):
        raise ValueError(f"size is {size}, but the shape {list(shape)} has {prod(shape)} elements")


def sizes_of(given: Any, *axes: str) -> dict[str, Any]:
    """For an `infer` hook: an input's type and the extent of each named axis, or nothing if it is not given."""
    return dict(zip(axes, given.shape, strict=True), dtype=given.dtype) if given else {}


class TiledParams(npu.Params):
    tile: Count | None = Field(None, description="Elements in a tile")
    stages: Count = Field(2, description="Tiles in flight; 2 is double buffering")


def tile_sizes(given: int | None, size: int, bytes_each: float, chip: Hardware, reserved: int = 0) -> list[int]:
    """The tile that the user gave, or else the powers of two that fit UB at `bytes_each` for an element."""
    most = int(max(1, min((chip.buffers["ub"] - reserved) / bytes_each, max(SMALLEST_TILE, 2 * size - 1))))
    sizes = [1 << shift for shift in reversed(range(most.bit_length()))]
    return [given] if given else [tile for tile in sizes if tile >= min(sizes[0], SMALLEST_TILE)]


def stream(
    sketch: npu.Sketch,
    size: int,
    tile: int,
    stages: int,
    loads: Sequence[float],
    passes: Sequence[float],
    stores: Sequence[float],
) -> npu.Sketch:
    """Add a loop in which tiles pass through UB. Each load, vector instruction and store is its bytes an element."""
    each = min(tile, size)
    sketch.loop(size / each, cores=ceil_div(size, each))
    reads = [sketch.copy("gm", "ub", ceil(each * nbytes)) for nbytes in loads]
    work = sketch.vector(each * sum(passes), len(passes))
    writes = [sketch.copy("ub", "gm", ceil(each * nbytes)) for nbytes in stores]
    sketch.ring(stages, *reads, work)
    sketch.ring(stages, work, *writes)
    return sketch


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
    return bisect_left(range(1, limit + 1), True, key=lambda number: not fits(number))


FP32 = as_dtype("fp32")
BLOCK_LANES = FP32.per_block
SMALLEST_NORMAL = 2.0**-126
LOWEST = -largest(FP32)
"""Where a running maximum starts. From -inf, a run of -inf values would give NaN as their difference from it."""


def _float_type(name: str) -> str:
    if name not in ("fp32", "fp16", "bf16"):
        raise ValueError(f"the type is fp32, fp16 or bf16, not {name}")
    return name


FloatType = Annotated[npu.TypeName, AfterValidator(_float_type), Field(description="fp32, fp16 or bf16")]


def repeat_lanes(chip: Hardware) -> int:
    return chip.vector.bytes_per_repeat // FP32.nbytes(1)


def bank_period(chip: Hardware) -> int:
    """The fp32 elements after which addresses return to the same bank group."""
    return BLOCK_LANES * (chip.vector.banks.groups if chip.vector.banks else 1)


def apart(core: npu.Core, other: npu.View, size: int, name: str) -> npu.View:
    """An fp32 buffer half of the bank groups away from another, so that both are read in one cycle."""
    period = bank_period(core.chip)
    room = core.ub.alloc(size + period, FP32, name=name)
    skip = ((other.address - room.address) // FP32.nbytes(1) + period // 2) % period
    return room[skip - skip % BLOCK_LANES :][:size]


def folded_width(chip: Hardware, columns: int) -> int:
    """What is left of a row after a reduction's first fold."""
    step = lcm(repeat_lanes(chip), BLOCK_LANES**2)  # whole repeats, which also reduce by blocks to whole blocks
    return columns if columns <= step else round_up(ceil_div(columns, 2), step)


def reduction_room(chip: Hardware, columns: int) -> int:
    """Scratch elements for each row, so that a reduction of rows up to this long can take its quickest way."""
    half, lanes = round_up(folded_width(chip, columns), BLOCK_LANES), repeat_lanes(chip)
    return half + (max(lanes, round_up(half // 7, BLOCK_LANES)) if columns > lanes else 0) + BLOCK_LANES


def stops(chip: Hardware, source: npu.DType, target: npu.DType) -> list[npu.DType]:
    """The types to pass through. None of them rounds a value that the target holds, so it is rounded once."""
    route, at = [], source.name
    for via in ("fp16", "fp32") if target.is_float else ("int32", "fp16"):
        exact = via != "fp16" or not target.is_float or (source.bits <= 8 and not source.is_float)
        if target.name not in (at, *chip.vector.casts.get(at, ())) and via not in (at, target.name) and exact:
            route.append(as_dtype(via))
            at = via
    return route


class Converter:
    """Casts tiles of up to `shape` from one type to another."""

    def __init__(self, core: npu.Core, shape: tuple[int, int], source: npu.DType, target: npu.DType) -> None:
        self._core = core
        self._stops = [core.ub.ring(1, shape, via, name=f"as_{via}") for via in stops(core.chip, source, target)]

    def __call__(self, dst: npu.View, src: npu.View) -> None:
        for stop in self._stops:
            tile = stop.next(src)
            self._core.cast(tile, src)
            src = tile
        self._core.cast(dst, src)


class Transposer:
    """Turns tiles of up to `shape` in UB. The instruction takes whole blocks, so each first goes to a padded buffer."""

    def __init__(self, core: npu.Core, shape: tuple[int, int], dtype: npu.DType) -> None:
        self._core, self._units = core, (max(FRACTAL, dtype.per_block), dtype.per_block)
        height, width = map(round_up, shape, self._units)
        self._padded = core.ub.alloc((height, spread_pitch(width, dtype)), dtype, name="padded")
        self._results = core.ub.ring(2, (width, height), dtype, name="turned")
        core.fill(self._padded.reshape(-1).reinterpret("int16"), 0)

    def __call__(self, tile: npu.View) -> npu.View:
        (rows, columns), (height, width) = tile.shape, map(round_up, tile.shape, self._units)
        self._core.copy(self._padded[:rows, :columns], tile)
        self._core.transpose(result := self._results.next(width, height), self._padded[:height, :width])
        return result[:columns, :rows]


def operand_elements(chip: Hardware, dtype: npu.DType) -> int:
    """The most that a tile of A or B may have."""
    return min(chip.buffers["l0a"], chip.buffers["l0b"]) // dtype.nbytes(2)


def result_elements(chip: Hardware) -> int:
    """The most that each of two accumulators may have, at four bytes an element."""
    return chip.buffers["l0c"] // (2 * 4)


class TileProduct:
    """Double buffers in L0A, L0B and, if they fit, L0C, for tiles of up to [m, n, k]."""

    def __init__(self, core: npu.Core, dtype: npu.DType, m: int, n: int, k: int) -> None:
        self.core = core
        self._a, self._b = core.l0a.ring(2, (m, k), dtype, name="a"), core.l0b.ring(2, (k, n), dtype, name="b")
        stages = 1 + (round_up(m, FRACTAL) * round_up(n, FRACTAL) <= result_elements(core.chip))
        self._c = core.l0c.ring(stages, (m, n), "fp32" if dtype.is_float else "int32", name="c")

    def start(self, m: int, n: int) -> npu.View:
        """The next result in L0C. The first `add` overwrites what it holds."""
        self._result, self.begun = self._c.next(m, n), False
        return self._result

    def add(self, a: npu.View, b: npu.View | Callable[[npu.View], None]) -> None:
        """Add a @ b to the result. Both are in L1, or `b` is a function that fills a tile of L0B."""
        m, n = self._result.shape
        left, right = self._a.next(m, a.shape[1]), self._b.next(a.shape[1], n)
        self.core.copy(left, a)
        if callable(b):
            b(right)
        else:
            self.core.copy(right, b)
        self.core.mmad(self._result, left, right, self.begun)
        self.begun = True
