"""What the row-wise kernels share: the choice of a tile, and its way from GM through fp32 in UB and back."""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

from pydantic import Field

import npusim as npu
from npusim import DType, Hardware, ceil_div, round_up, spans
from npusim.kernels.tiles import FP32, SMALLEST_TILE, Candidates, Count, FloatType, apart, largest_fitting, matrix

Tile = tuple[int, int]
"""Rows and columns."""

_SPARE_BYTES = 3584
"""For the padding that keeps tensors in different bank groups."""
_BURST = 256
"""Elements: a row is cut at multiples of this, for the sake of GM."""


class RowParams(npu.Params):
    dtype: FloatType = "fp16"
    tile: tuple[Count, Count] | None = Field(None, description="[rows, columns] in a tile")
    stages: Count = Field(3, description="Tiles in flight; with 3, a load, the work and a store overlap")


class RowWork(NamedTuple):
    """A kernel as its tiles see it: `slots` tensors of `dtype` pass through UB, beside `wide` buffers in fp32.

    `passes` counts its vector instructions over a tile, and `extra(tile)` the bytes of UB that it takes for itself.
    With `whole_rows`, a row is cut only if it must be. Columns are cut at multiples of `unit`.
    """

    rows: int
    columns: int
    dtype: DType
    slots: int
    wide: int
    passes: float
    extra: Callable[[Tile], float] = lambda tile: 0
    whole_rows: bool = False
    unit: int = _BURST

    def size(self, tile: Tile) -> int:
        """The elements of a buffer for a tile, with its rows padded."""
        return tile[0] * round_up(tile[1], self.dtype.per_block)

    def tiles(self, room: int, cores: int, stages: int) -> list[Tile]:
        """The tiles that fit `room` bytes, from the largest that shares the work evenly down to small ones."""

        def fits(tile: Tile) -> bool:
            each = self.slots * stages * self.dtype.nbytes(1) + FP32.nbytes(self.wide)
            return self.size(tile) * each + self.extra(tile) + _SPARE_BYTES <= room

        units = ceil_div(self.columns, self.unit)
        widest = max(1, largest_fitting(units, lambda count: fits((1, min(self.columns, count * self.unit)))))
        found, cuts = dict[Tile, None](), ceil_div(units, widest)
        width = min(self.columns, ceil_div(units, cuts) * self.unit)
        share = ceil_div(self.rows * cuts, cores)
        height = max(1, largest_fitting(min(share, self.rows), lambda rows: fits((rows, width))))
        height = ceil_div(share, ceil_div(share, height))
        while not found or height * width >= SMALLEST_TILE:
            found[height, width] = None
            if height > 1:
                height = ceil_div(height, 2)
            elif width > self.unit and not self.whole_rows:
                width = round_up(ceil_div(width, 2), self.unit)
            else:
                break
        if self.rows > height and (few := min(self.rows, SMALLEST_TILE // width)) > height and fits((few, width)):
            found[few, width] = None
        return list(found)

    def sketch(self, sketch: npu.Sketch, tile: Tile, stages: int) -> npu.Sketch:
        """Add a loop over such tiles."""
        rows, width = min(tile[0], self.rows), min(tile[1], self.columns)
        across = ceil_div(self.columns, width)
        times = 2 * across if self.whole_rows and across > 1 else 1
        sketch.loop(ceil_div(self.rows, rows) * (1 if self.whole_rows else across))
        shape = self.dtype.nbytes(width), rows
        load = sketch.copy("gm", "ub", *shape, pitch=self.dtype.nbytes(self.columns), times=times * self.slots, batch=2)
        work = sketch.vector(FP32.nbytes(rows * width) * self.passes, 1 + 1.5 * self.passes, times=times)
        sketch.ring(stages, load, work, sketch.copy("ub", "gm", *shape, times=times), turns=times)
        return sketch


def choose_tiles(kernel: npu.Kernel, describe: Callable[[Any, Hardware], RowWork]) -> None:
    """Give a kernel its default `tile`, from a function of its parameters and the chip."""

    @kernel.candidates
    def _candidates(params: RowParams, chip: Hardware, cores: int) -> Candidates:
        work = describe(params, chip)
        for tile in [params.tile] if params.tile else work.tiles(chip.buffers["ub"], cores, params.stages):
            yield {"tile": tile}, work.sketch(npu.Sketch(chip, cores), tile, params.stages)


class RowTiles:
    """One core's buffers. A tile is loaded into a slot, worked on in fp32, and stored from a slot."""

    def __init__(self, core: npu.Core, work: RowWork, tile: Tile | None = None, stages: int = 3) -> None:
        tile = tile or work.tiles(core.ub.free, core.count, stages)[0]
        self.core, self.work, self.stages = core, work, stages
        self.tile = min(tile[0], work.rows), min(tile[1], work.columns)
        size = work.size(self.tile)
        # The slots lie between the first wide buffer and the rest, so that a large tile has a bank of UB to itself.
        self.wide = [core.ub.alloc(size, FP32, name="wide") for _ in range(min(1, work.wide))]
        self._slots = [core.ub.ring(stages, size, work.dtype, name="tile") for _ in range(work.slots)]
        self.wide += [apart(core, self.wide[0], size, "wide") for _ in range(1, work.wide)]

    def mine(self) -> Iterator[tuple[slice, slice]]:
        """The rows and columns of this core's tiles."""
        return self.core.my_tiles((self.work.rows, self.work.columns), self.tile)

    def in_passes(self) -> Iterator[tuple[slice, slice, bool, bool]]:
        """This core's tiles of whole rows, and whether to gather statistics from each, and to store its results.

        A row that is longer than a tile is read twice, once for each purpose.
        """
        parts = spans(self.work.columns, self.tile[1])
        passes = [(True, True)] if len(parts) == 1 else [(True, False), (False, True)]
        for rows in self.core.my_tiles(self.work.rows, self.tile[0]):
            yield from ((rows, part, *purposes) for purposes in passes for part in parts)

    def stream(self, places: Iterable[Any], sources: Callable[..., Iterable[npu.View]]) -> Iterator[tuple[Any, Any]]:
        """Each place with the slots that hold the matrices `sources(*place)`, which are loaded a tile early."""
        return self.ahead(places, lambda place: [self.load(each, n) for n, each in enumerate(sources(*place))])

    def ahead(self, places: Iterable[Any], load: Callable[[Any], Any]) -> Iterator[tuple[Any, Any]]:
        return self.core.prefetch(places, load, min(1, self.stages - 1))

    def slot(self, shape: tuple[int, ...], number: int = 0) -> npu.View:
        return matrix(self._slots[number].next(), *shape)

    def load(self, source: npu.View, number: int = 0) -> npu.View:
        self.core.copy(slot := self.slot(source.shape, number), source, bypass=self.bypass)
        return slot

    def widen(self, slot: npu.View, number: int = 0) -> npu.View:
        """A slot's values in fp32: in that wide buffer, or where they are."""
        if slot.dtype is FP32:
            return slot
        self.core.cast(values := matrix(self.wide[number], *slot.shape), slot)
        return values

    def store(self, target: npu.View, values: npu.View, slot: npu.View) -> None:
        """Round the values into a slot whose own are no longer needed, and store that."""
        self.core.copy(target, self.narrow(slot, values))

    def narrow(self, slot: npu.View, values: npu.View) -> npu.View:
        if values is not slot:
            (self.core.copy if slot.dtype is values.dtype else self.core.cast)(slot, values)
        return slot

    @cached_property
    def bypass(self) -> bool:
        """What is read only once, and is too large to be in L2, would push the results out of it for nothing."""
        work = self.work
        once = not work.whole_rows or self.tile[1] == work.columns
        return once and 0 < self.core.chip.memory.l2_size < work.dtype.nbytes(work.rows * work.columns * work.slots)
