"""The schedule in which a cube core computes a Matmul object's products. It is ours, not the vendor's."""

from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

from npusim.dtypes import TYPES
from npusim.errors import error
from npusim.frontends.ascendc.cube_calls import drain, load_scales, matrix, scale_options
from npusim.frontends.ascendc.kernel import Kernel
from npusim.frontends.ascendc.table import Operand
from npusim.isa.layouts import FRACTAL, round_up, spans
from npusim.isa.views import View

_IDS = (6, 7)
"""The event ids that the vendor keeps from kernels."""
_HANDSHAKE = 5
SIDE_BYTES = 4096
"""Of L1, for a tile's bias or its scales."""


class Result(NamedTuple):
    """Where a product goes. `pitch` is between rows, or else between columns of fractals."""

    start: Operand
    pitch: int
    in_rows: bool
    splits: bool = False
    pads: bool = False  # each row is written up to a whole block

    def width(self, columns: int) -> int:
        return round_up(columns, self.start.dtype.per_block) if self.pads else columns

    def at(self, row: int, column: int) -> Operand:
        if self.in_rows:
            return self.start.past(row * self.pitch + column)
        width = self.start.dtype.per_block if self.splits else max(FRACTAL, self.start.dtype.per_block)
        return self.start.past(row * width + column // width * self.pitch)


@dataclass
class Product:
    """The sum of some products of matrices, to be computed in tiles of `base`."""

    pairs: list[tuple[View, View]]
    base: tuple[int, int, int]
    depth: int  # of K in L1
    bias: View | None
    scales: View | int | None
    bypass: tuple[bool, bool]
    relu: bool
    result: Result | None = None
    atomic: str | None = None


class Engine:
    """A cube core's schedule: two buffers in L1 and in each L0, handed to and fro by flags."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.core, self.turns = kernel, kernel.core, {"l1": 0, "l0": 0, "l0c": 0}
        self.freed: set[tuple[str, str, int]] = set()
        self.layout: tuple[Any, ...] = ()
        self.core.scalar_work("tiling")

    def _take(self, filler: str, user: str, turn: int) -> None:
        if (flag := (user, filler, _IDS[turn])) in self.freed:
            self.freed.remove(flag)
            self.core.wait_flag(*flag)

    def _free(self, filler: str, user: str, turn: int) -> None:
        self.freed.add(flag := (user, filler, _IDS[turn]))
        self.core.set_flag(*flag)

    def _next(self, name: str, count: int = 2) -> int:
        self.turns[name] = (self.turns[name] + 1) % count
        return self.turns[name]

    def _slot(self, space: str, turn: int, size: int, start: int = 0) -> Operand:
        tensor = self.kernel.allocate(
            f"matmul_{space}_{turn}", space, start + turn * size, size, self.kernel.site, may_alias=True
        )
        return Operand(tensor, 0, TYPES["uint8"], size)

    def settle(self) -> None:
        for flag in sorted(self.freed):
            self.core.wait_flag(*flag)
        self.freed.clear()

    def run(self, job: Product) -> None:
        (m, n), (base_m, base_n, _) = (job.pairs[0][0].shape[0], job.pairs[0][1].shape[1]), job.base
        halves = 1 + (8 * round_up(base_m, FRACTAL) * round_up(base_n, FRACTAL) <= self.core.l0c.size)
        if self.layout != (layout := (halves, self.kernel.top("l1"))):
            self.settle()
            self.layout = layout
        for rows, columns in product(spans(m, base_m), spans(n, base_n)):
            turn = self._next("l0c", halves)
            total = self._slot("l0c", turn, self.core.l0c.size // halves).of(
                "fp32" if job.pairs[0][0].dtype.is_float else "int32"
            )
            tile = matrix(total, rows.stop - rows.start, columns.stop - columns.start, "nz")
            self._take("m", "fix", turn)
            self._accumulate(job, tile, rows, columns)
            handshake(self.kernel, "m", "fix")
            self._store(job, tile, rows, columns)
            self._free("m", "fix", turn)

    def _l1(self, turn: int) -> Operand:
        start = self.kernel.top("l1") + SIDE_BYTES
        return self._slot("l1", turn, (self.core.l1.size - start) // 2 // 512 * 512, start)

    def _accumulate(self, job: Product, tile: View, rows: slice, columns: slice) -> None:
        core, dtype, started = self.core, job.pairs[0][0].dtype, False
        unit = max(FRACTAL, dtype.per_block)
        sides = [round_up(side, unit) for side in tile.shape]
        step = min(round_up(job.base[2], unit), core.l0a.size // 2 * 8 // dtype.bits // max(sides) // unit * unit)
        if not step:
            raise error("capacity", f"a tile of {tile.shape[0]}×{tile.shape[1]} does not fit L0. Lower baseM or baseN")
        depth = max(1, min(job.depth, (self._l1(0).size - SIDE_BYTES) * 8 // dtype.bits // sum(sides)) // step) * step
        for a, b in job.pairs:
            for chunk in spans(a.shape[1], depth):
                room = self._l1(turn := self._next("l1"))
                self._take("mte2", "mte1", turn)
                left = self._stage(a[rows, chunk], room.past(SIDE_BYTES), job.bypass[0])
                right = self._stage(
                    b[chunk, columns], room.past(SIDE_BYTES + dtype.nbytes(sides[0] * depth)), job.bypass[1]
                )
                bias = None if started or not job.bias else self._stage(job.bias[columns], room, False)
                handshake(self.kernel, "mte2", "mte1")
                for part in spans(chunk.stop - chunk.start, step):
                    self._multiply(tile, left[:, part], right[part], None if started else bias, started)
                    started = True
                self._free("mte2", "mte1", turn)

    def _stage(self, source: View, room: Operand, bypass: bool) -> View:
        if source.space == "l1":
            return source
        room = room.of(source.dtype)
        is_turned = source.layout == "zn" or (source.layout == "nd" and source.strides[-1] != 1)
        layout = "zn" if is_turned else "nz"
        held = room.flat(source.size) if source.ndim == 1 else matrix(room, source.shape[0], source.shape[1], layout)
        self.core.copy(held, source, bypass=bypass)
        return held

    def _multiply(self, tile: View, a: View, b: View, bias: View | None, adds: bool) -> None:
        core, turn = self.core, self._next("l0")
        left = matrix(self._slot("l0a", turn, core.l0a.size // 2).of(a.dtype), a.shape[0], a.shape[1], "zz")
        right = matrix(self._slot("l0b", turn, core.l0b.size // 2).of(b.dtype), b.shape[0], b.shape[1], "zn")
        core.scalar_work("matmul_step")
        self._take("mte1", "m", turn)
        core.copy(left, a)
        core.copy(right, b)
        row = bias and self._slot("bt", 0, core.bt.size).of(tile.dtype).flat(bias.size)
        if row and bias:
            handshake(self.kernel, "m", "mte1")
            core.copy(row, bias)
        handshake(self.kernel, "mte1", "m")
        if adds and (tile.shape[0] // FRACTAL) * (tile.shape[1] // FRACTAL) < core.chip.cube.barrier_below:
            core.barrier("m")
        core.mmad(tile, left, right, adds, bias=row)
        self._free("mte1", "m", turn)

    def _store(self, job: Product, tile: View, rows: slice, columns: slice) -> None:
        kernel, result = self.kernel, job.result
        assert result
        options: dict[str, Any] = {"relu": job.relu, "atomic": job.atomic}
        if isinstance(job.scales, View):
            handshake(kernel, "fix", "mte2")
            words = self._stage(job.scales[columns], self._slot("l1", 0, SIDE_BYTES, kernel.top("l1")), False)
            handshake(kernel, "mte2", "fix")
            options["scale"] = load_scales(kernel, words).flat(words.size)
        elif job.scales is not None:
            options |= scale_options(job.scales, result.start)
        drain(
            kernel, result.at(rows.start, columns.start), tile, result.pitch, result.in_rows, result.splits, **options
        )
        options |= {"scale": 1.0} if isinstance(job.scales, View) else {}
        padding = result.width(columns.stop) - columns.stop if columns.stop == job.pairs[0][1].shape[1] else 0
        for part in spans(padding, FRACTAL):  # the vendor promises no values there
            filler = tile.tensor.window(
                tile.offset, (len(tile), part.stop - part.start), tile.strides, tile.dtype, "nz"
            )
            drain(kernel, result.at(rows.start, columns.stop + part.start), filler, result.pitch, True, **options)


def handshake(kernel: Kernel, source: str, target: str) -> None:
    kernel.core.set_flag(source, target, _HANDSHAKE)
    kernel.core.wait_flag(source, target, _HANDSHAKE)
