"""Reductions along rows and columns, with or without an index, and ops on tiles whose valid parts differ."""

from functools import partial, reduce

import numpy as np

from npusim.dtypes import BLOCK, TYPES
from npusim.errors import error
from npusim.frontends.pto.interpreter import Interpreter
from npusim.frontends.pto.syntax import Op
from npusim.frontends.pto.table import lowers
from npusim.frontends.pto.transfer_ops import fill, move
from npusim.frontends.pto.types import Tile, extreme
from npusim.isa.layouts import ceil_div, round_up
from npusim.isa.vector import lanes
from npusim.isa.views import View

_COMBINERS = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}
_INDEX = TYPES["int32"]


@lowers(*(f"trow{name}" for name in _COMBINERS))
def reduce_rows(run: Interpreter, op: Op, dst: Tile, src: Tile, scratch: Tile | None = None) -> None:
    function, source, room = op.name.removeprefix("pto.trow"), src.valid, None
    result = dst.part(0, 0, src.rows, 1)
    if not source.size:
        return
    if not run.has(f"reduce_{function}", source.dtype):
        _fold_rows(run, _COMBINERS[function], result, source, scratch)
        return
    if src.columns > (repeat := lanes(run.core.chip, source)):
        folded = src.rows, round_up(ceil_div(src.columns, 2), repeat)
        twin = scratch is not None and scratch.whole.shape == src.whole.shape and scratch.whole.dtype is source.dtype
        room = scratch.whole if scratch and twin else run.scratch(folded, source.dtype, scratch)
    getattr(run.core, f"reduce_{function}")(result, source, room)


def _fold_rows(run: Interpreter, function: str, dst: View, src: View, scratch: Tile | None) -> None:
    """Where no instruction reduces: combine the blocks of each row, and let the Scalar unit finish the last one."""
    block = src.dtype.per_block
    if src.shape[1] > block:
        blocks = run.scratch((len(src), block), src.dtype, scratch)
        run.core.copy(blocks, src[:, :block])
        for start in range(block, src.shape[1], block):
            part = src[:, start : min(start + block, src.shape[1])]
            run.settle()
            getattr(run.core, function)(blocks[:, : part.shape[1]], blocks[:, : part.shape[1]], part)
        src = blocks
    run.order("v", "s")
    for element, row in zip(dst, src, strict=True):
        run.core.store(element, reduce(partial(run.core.compute, function), map(run.core.load, row)))
    run.order("s", "v")


@lowers(*(f"tcol{name}" for name in _COMBINERS), isBinary=bool)
def reduce_columns(run: Interpreter, op: Op, dst: Tile, src: Tile, scratch: Tile | None = None) -> None:
    """Row after row, or with `isBinary` as a tree."""
    combine = getattr(run.core, _COMBINERS[op.name.removeprefix("pto.tcol")])
    rows, result = src.valid, dst.part(0, 0, 1, src.columns)
    if op.attributes.get("isBinary") and len(rows) > 1:
        room = run.scratch((src.rows // 2, src.columns), rows.dtype, scratch)
        while half := len(rows) // 2:
            combine(room[:half], rows[:half], rows[half : 2 * half])
            run.settle()
            if len(rows) % 2:
                combine(room[:1], room[:1], rows[2 * half :])
                run.settle()
            rows = room[:half]
    if len(rows):
        move(run, result, rows[:1])
    for row in range(1, len(rows)):
        run.settle()
        combine(result, result, rows[row : row + 1])


def _require_indices(op: Op, tile: Tile) -> None:
    if tile.whole.dtype.is_float or tile.whole.dtype.bits != 32:
        raise error("unsupported", f"{op.name} gives indices of 32 bits, unlike {tile.whole}")


@lowers("trowargmax", "trowargmin")
def find_in_rows(run: Interpreter, op: Op, dst: Tile, src: Tile, scratch: Tile | None = None) -> None:
    _require_indices(op, dst)
    function, result = op.name[-3:], dst.part(0, 0, src.rows, 1)
    native = run.has(f"reduce_{function}", src.whole.dtype)
    for rows, _ in run.pieces(src.valid.shape, 1 if native else 5, whole_rows=True):
        source = src.valid[rows]
        if not native:
            source = run.scratch(source.shape, TYPES["fp32"], scratch)
            run.core.cast(source, src.valid[rows])
            run.settle()
        repeats = ceil_div(src.columns, lanes(run.core.chip, source))
        if repeats == 1:
            getattr(run.core, f"arg{function}")(result[rows], source)
            continue
        # Each repeat's extreme and lane, and two numbers a row. A second level needs less than the first.
        size = 2 * (len(source) * round_up(repeats, BLOCK // 4) + round_up(len(source), BLOCK // 4))
        found = run.scratch((len(source),), result.dtype, scratch)
        room = run.scratch((size * (1 + (repeats > lanes(run.core.chip, source))),), _INDEX, scratch)
        getattr(run.core, f"arg{function}")(found, source, room)
        run.settle()
        move(run, result[rows], found[:, None])


@lowers("tcolargmax", "tcolargmin")
def find_in_columns(run: Interpreter, op: Op, dst: Tile, src: Tile, scratch: Tile | None = None) -> None:
    """Row after row. Of equal values, the first stays."""
    _require_indices(op, dst)
    function, result, rows = op.name[-3:], dst.part(0, 0, 1, src.columns), src.valid
    best, holds = (run.scratch(result.shape, dtype, scratch) for dtype in (rows.dtype, TYPES["bit"]))
    run.core.copy(best, rows[:1])
    run.core.fill(result, 0)
    for row in range(1, len(rows)):
        run.settle()
        run.core.compare(holds, best, rows[row : row + 1], "ge" if function == "max" else "le")
        run.settle()
        run.core.select(result, holds, result, row)
        getattr(run.core, function)(best, best, rows[row : row + 1])


def _copy_outside(run: Interpreter, dst: Tile, src: Tile, common: tuple[int, int]) -> None:
    """The part of src that the other source lacks."""
    (rows, columns), height, width = common, min(src.rows, dst.rows), min(src.columns, dst.columns)
    for part in (np.s_[:rows, columns:width], np.s_[rows:height, :width]):
        move(run, dst.whole[part], src.whole[part])


def _common(dst: Tile, a: Tile, b: Tile) -> tuple[int, int]:
    return min(dst.rows, a.rows, b.rows), min(dst.columns, a.columns, b.columns)


@lowers("tpartadd", "tpartmul", "tpartmax", "tpartmin")
def combine_parts(run: Interpreter, op: Op, dst: Tile, a: Tile, b: Tile) -> None:
    """Where only one source is valid, the result is that one. Where neither is, it is the op's neutral value."""
    function, common, dtype = op.name[-3:], _common(dst, a, b), dst.whole.dtype
    if not any(each.rows >= dst.rows and each.columns >= dst.columns for each in (a, b)):
        if function in ("add", "mul"):
            raise error("unsupported", f"{op.name} needs one source to be valid wherever {dst.whole} is")
        neutral = extreme(dtype, "min" if function == "max" else "max")
        rows, columns = (
            min(max(sizes[1:]), sizes[0]) for sizes in zip(*(t.valid.shape for t in (dst, a, b)), strict=True)
        )
        for part in (np.s_[common[0] : rows, common[1] : columns], np.s_[:rows, columns:], np.s_[rows:]):
            fill(run, dst.valid[part], neutral)
        run.settle()
    getattr(run.core, function)(*(each.part(0, 0, *common) for each in (dst, a, b)))
    for source in (a, b):
        _copy_outside(run, dst, source, common)


@lowers("tpartargmax", "tpartargmin")
def choose_parts(run: Interpreter, op: Op, dst: Tile, a: Tile, b: Tile, a_at: Tile, b_at: Tile, dst_at: Tile) -> None:
    """The better of two values, with its index. Of equal ones, the second stays."""
    common = _common(dst, a, b)
    first = run.scratch(common, TYPES["bit"])
    run.core.compare(first, a.part(0, 0, *common), b.part(0, 0, *common), "gt" if op.name.endswith("max") else "lt")
    for tiles in ((dst, a, b), (dst_at, a_at, b_at)):
        run.settle()
        run.core.select(tiles[0].part(0, 0, *common), first, *(each.part(0, 0, *common) for each in tiles[1:]))
        for source in tiles[1:]:
            _copy_outside(run, tiles[0], source, common)
