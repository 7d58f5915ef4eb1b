"""Ops whose values choose their places: gathers and scatters in UB and GM, and sorting."""

from collections.abc import Iterator
from math import inf, prod

import numpy as np

from npusim.dtypes import BLOCK
from npusim.errors import error
from npusim.frontends.pto.interpreter import Interpreter
from npusim.frontends.pto.syntax import Op
from npusim.frontends.pto.table import lowers
from npusim.frontends.pto.transfer_ops import fill, move
from npusim.frontends.pto.types import Tile, Window, overlay
from npusim.isa.layouts import ceil_div
from npusim.isa.shuffle import PATTERNS
from npusim.isa.sort import GROUP, per_record
from npusim.isa.views import View

_PATTERNS = {"P" + "".join(map(str, pattern[::-1])) * (4 // len(pattern)): pattern for pattern in PATTERNS}
_COALESCE = ("row", "elem")
_OUT_OF_BOUNDS = ("undefined", "clamp", "wrap")
_LISTS = 4
"""What one merge joins."""


def _pattern(op: Op, indices: Tile | None) -> tuple[int, ...] | None:
    if (indices is None) != ("maskPattern" in op.attributes):
        raise error("input", f"{op.name} needs either a tile of indices or a maskPattern")
    return None if indices else _PATTERNS[op.attributes["maskPattern"]]


def _index(run: Interpreter, element: View) -> int:
    if element.dtype.is_float:
        raise error("input", f"indices must be integers, unlike {element}")
    return int(run.known(run.core.load(element)))


@lowers("tgather", keywords=("row",), maskPattern=tuple(_PATTERNS))
def gather(
    run: Interpreter, op: Op, dst: Tile, src: Tile, indices: Tile | None = None, scratch: Tile | None = None
) -> None:
    pattern, result = _pattern(op, indices), dst.whole.reinterpret(src.whole.dtype)
    if indices:
        table = src.valid if src.rows == 1 else src.whole[: src.rows]
        run.core.gather(result[: dst.rows, : dst.columns], table, indices.under(dst))
        run.spoil(scratch if table.dtype.bits == 16 else None, after=dst)
    elif pattern and (kept := len(range(pattern.index(1), src.columns, len(pattern)))) * src.rows:
        packed = result[: src.rows, :kept] if dst.rows == src.rows else overlay(result, (src.rows * kept,))
        run.core.gather_mask(packed, src.valid, pattern)


@lowers("tgatherb")
def gather_blocks(run: Interpreter, op: Op, dst: Tile, src: Tile, offsets: Tile) -> None:
    """Each offset counts bytes, and fetches one block."""
    blocks = ceil_div(dst.whole.dtype.nbytes(dst.columns), BLOCK)
    for row in range(dst.rows):
        line = dst.whole[row, : blocks * dst.whole.dtype.per_block]
        run.core.gather_blocks(line, src.whole, offsets.whole[row, :blocks], in_bytes=True)


@lowers("tscatter", keywords=("row",), maskPattern=tuple(_PATTERNS))
def scatter(run: Interpreter, op: Op, dst: Tile, src: Tile, indices: Tile | None = None) -> None:
    """Indices count the elements of all of dst, which is cleared first. Of equal ones, the last stays."""
    pattern = _pattern(op, indices)
    fill(run, dst.whole, 0)
    run.settle()
    if pattern:
        move(run, dst.whole[: src.rows, pattern.index(1) :: len(pattern)][:, : src.columns], src.valid)
    elif indices and run.on_registers:
        run.core.scatter(dst.whole, src.valid, indices.under(src))
    elif indices:
        run.order("v", "s")
        for at in np.ndindex(src.rows, src.columns):
            place = _within(op, _index(run, indices.under(src)[at]), dst.whole.size, None)
            run.core.store(dst.whole[divmod(place or 0, dst.whole.shape[1])], run.core.load(src.valid[at]))
        run.order("s", "v")


def _within(op: Op, index: int, size: int, remedy: str | None) -> int | None:
    """An index after the op's rule for those that are out of bounds, or None if the rule leaves it out."""
    if 0 <= index < size:
        return index
    if remedy in (None, "undefined"):
        raise error("bounds", f"{op.name} has the index {index}, which is out of bounds for {size:,} places")
    return {"clamp": size - 1, "wrap": index % 2**32 % size}.get(str(remedy))  # indices are unsigned


def _pairs(
    run: Interpreter, op: Op, tile: Tile, table: Window, indices: Tile, remedy: str | None
) -> Iterator[tuple[View, View | None]]:
    """Each row or element of a tile, with the one in GM that its index chooses."""
    by_rows = op.attributes.get("coalesce", "elem" if indices.valid.shape == tile.valid.shape else "row") == "row"
    shape, strides = (table.shape[:-1], table.strides[:-1]) if by_rows else (table.shape, table.strides)
    if by_rows and (1 not in indices.valid.shape or indices.valid.size < tile.rows or table.shape[-1] < tile.columns):
        raise error("input", f"{op.name} needs an index for each row of {tile.whole}, and a table with rows as long")
    for at in np.ndindex(tile.rows) if by_rows else np.ndindex(tile.rows, tile.columns):
        element = indices.valid.reshape(-1)[at] if by_rows else indices.under(tile)[at]
        index = _within(op, _index(run, element), prod(shape), remedy)
        place = None
        if index is not None:
            start = table.start.advanced(int(np.dot(np.unravel_index(index, shape or 1), strides or 0).sum()))
            place = start.view((tile.columns,), table.strides[-1:]) if by_rows else start.view((), ())
        yield tile.valid[at], place


@lowers("mgather", coalesce=_COALESCE, gatherOob=(*_OUT_OF_BOUNDS, "zero"))
def gather_from_gm(run: Interpreter, op: Op, dst: Tile, table: Window, indices: Tile) -> None:
    """The Scalar unit reads each index, and then starts a load of a row or fetches an element itself."""
    for pipe in ("v", "mte2", "mte3"):
        run.order(pipe, "s")
    for target, source in _pairs(run, op, dst, table, indices, op.attributes.get("gatherOob")):
        if source and target.ndim:
            run.core.copy(target, source)
            continue
        for element in target.reshape(-1):
            run.core.store(element, run.core.load(source) if source else 0)
    run.order("mte2", "s", "v")
    run.order("s", "mte3")


@lowers(
    "mscatter", coalesce=_COALESCE, scatterOob=(*_OUT_OF_BOUNDS, "skip"), scatterAtomicOp=("none", "add", "max", "min")
)
def scatter_to_gm(run: Interpreter, op: Op, table: Window, src: Tile, indices: Tile) -> None:
    atomic = op.attributes.get("scatterAtomicOp", "none").replace("none", "") or None
    for pipe in ("v", "mte2"):
        run.order(pipe, "s")
    staged, seen = run.scratch((1,), src.whole.dtype), set()
    for source, target in _pairs(run, op, src, table, indices, op.attributes.get("scatterOob")):
        if target is None:
            continue
        if not source.ndim:  # a store starts on a block
            run.core.store(staged, run.core.load(source))
            run.order("s", "mte3")
        elif target in seen:
            run.core.barrier("mte3")
        seen.add(target)
        run.core.copy(target.reshape(-1), source if source.ndim else staged, atomic=atomic)
        if not source.ndim:
            run.order("mte3", "s")
    run.order("mte3", "s")


@lowers("tconcatidx")
def concatenate_counted(run: Interpreter, op: Op, dst: Tile, a: Tile, b: Tile, a_sizes: Tile, b_sizes: Tile) -> None:
    """Each row takes as many elements of a and of b as its two sizes say, which count bytes of their own type."""
    run.order("v", "s")
    for row in range(dst.rows):
        start = 0
        for src, sizes in ((a, a_sizes), (b, b_sizes)):
            size = _index(run, sizes.whole[row, 0]) % 2**32 // sizes.whole.dtype.nbytes(1)
            count = min(size, dst.columns - start)
            move(run, dst.part(row, start, 1, count), src.part(row, 0, 1, count))
            start += count


@lowers("tsort32")
def sort(run: Interpreter, op: Op, dst: Tile, src: Tile, indices: Tile, scratch: Tile | None = None) -> None:
    """A last group of fewer than 32 scores is padded in scratch space, and sorts to the front."""
    width, tail, scores = per_record(src.whole), src.columns % GROUP, src.valid
    whole, rows = src.columns - tail, src.rows
    labels = indices.part(0, 0, 1 if indices.rows == 1 else rows, src.columns)
    if whole:
        run.core.sort(dst.part(0, 0, rows, whole * width), scores[:, :whole], labels[:, :whole])
    if not tail:
        return
    padded = [run.scratch((len(view), GROUP), view.dtype) for view in (scores, labels)]
    records = run.scratch((rows, GROUP * width), scores.dtype)
    for room, view, value in zip(padded, (scores, labels), (-inf, 0), strict=True):
        fill(run, room, value)
        run.settle()
        move(run, room[:, :tail], view[:, whole:])
    run.settle()
    run.core.sort(records, *padded)
    run.settle()
    kept = max(tail * width, min(GROUP * width, dst.whole.shape[1] - whole * width))
    move(run, dst.part(0, whole * width, rows, kept), records[:, :kept])
    run.spoil(scratch, after=dst)


@lowers("tmrgsort", keywords=("no_tmp",), exhausted=bool)
def merge(
    run: Interpreter,
    op: Op,
    dst: Tile,
    a: Tile,
    b: Tile | int,
    c: Tile | int | None = None,
    d: Tile | int | None = None,
    e: Tile | int | None = None,
    counts: int | None = None,
) -> None:
    """One tile as runs of b elements, four at a time; or two to four tiles, of which dst takes the first records."""
    if not isinstance(b, Tile):
        if b <= 0 or b % (2 * GROUP) or a.columns < _LISTS * b:
            raise error("unsupported", f"{op.name} joins four runs of a multiple of 64 elements, not {b} of {a.whole}")
        runs = a.valid[0, : a.columns - a.columns % (_LISTS * b)].reshape(-1, _LISTS, b)
        run.core.merge(dst.part(0, 0, 1, runs.size)[0].reshape(len(runs), -1), *(runs[:, at] for at in range(_LISTS)))
        return
    tiles = [each for each in (a, b, c, d, e) if isinstance(each, Tile)]
    scratch = None if "no_tmp" in op.words else tiles.pop()
    if not 2 <= len(tiles) <= _LISTS:
        raise error("input", f"{op.name} merges two to four tiles, not {len(tiles)}")
    lists = [tile.valid[0] for tile in tiles]
    merged = run.scratch((1, sum(map(len, lists))), dst.whole.dtype, scratch)
    run.core.merge(merged[0], *lists, until_empty=bool(op.attributes.get("exhausted")))
    run.settle()
    kept = min(dst.columns, merged.size)
    move(run, dst.part(0, 0, 1, kept), merged[:, :kept])
