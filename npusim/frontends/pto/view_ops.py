"""Ops that describe memory and move nothing."""

from operator import mul

from npusim.dtypes import BLOCK
from npusim.errors import error
from npusim.frontends.pto.analysis import layout_of, slot_bytes
from npusim.frontends.pto.interpreter import Interpreter
from npusim.frontends.pto.syntax import Op
from npusim.frontends.pto.table import lowers
from npusim.frontends.pto.types import Pointer, Tile, Tiles, TileType, Window, overlay, result_type


@lowers("addptr")
def advance(run: Interpreter, op: Op, pointer: Pointer, elements: int) -> Pointer:
    return pointer.advanced(elements)


@lowers("make_tensor_view", keywords=("shape", "strides"), layout=("nd", "dn"))
def tensor_view(run: Interpreter, op: Op, pointer: Pointer) -> Window:
    """The strides say all that `layout` does."""
    rank = max(1, len(op.clauses.get("shape", [])))
    return Window(pointer, tuple(run.clause(op, "shape", rank)), tuple(run.clause(op, "strides", rank)))


@lowers("get_tensor_view_dim")
def extent(run: Interpreter, op: Op, window: Window, axis: int) -> int:
    if not 0 <= axis < len(window.shape):
        raise error("bounds", f"a view of {len(window.shape)} axes has no axis {axis}")
    return window.shape[axis]


@lowers("partition_view", keywords=("offsets", "sizes"))
def partition(run: Interpreter, op: Op, window: Window) -> Window:
    offsets, sizes = (run.clause(op, keyword, len(window.shape)) for keyword in ("offsets", "sizes"))
    if min(sizes) < 0:
        raise error("bounds", f"a partition cannot have the sizes {sizes}")
    return Window(window.start.advanced(sum(map(mul, offsets, window.strides))), tuple(sizes), window.strides)


@lowers("subview", "subset", keywords=("offsets", "sizes", "valid"))
def subview(run: Interpreter, op: Op, source: Tile | Window, row: int = 0, column: int = 0) -> Tile | Window:
    """A window on a tile, or in older files on GM."""
    if isinstance(source, Window):
        return partition(run, op, source)
    if "offsets" in op.clauses:
        row, column = run.clause(op, "offsets", 2)
    sizes, kind = run.clause(op, "sizes", 2), result_type(op, TileType)
    stated = kind.valid if list(kind.shape) == sizes else (None, None)
    valid = run.clause(op, "valid", 2) if "valid" in op.clauses else stated
    rows, columns = (size if part is None else min(part, size) for part, size in zip(valid, sizes, strict=True))
    return Tile(source.part(row, column, *sizes), rows, columns, source.pad)


@lowers("alloc_tile", "alloc_multi_tile", keywords=("addr", "valid_row", "valid_col"))
def allocate(run: Interpreter, op: Op) -> Tile | Tiles:
    kind = result_type(op, TileType)
    if "addr" in op.clauses:
        (addr,) = run.clause(op, "addr", 1)
        _require_whole_blocks(kind)
    else:
        addr = run.setup.addresses[op]
    rows, columns = (
        run.clause(op, keyword, 1)[0] if keyword in op.clauses else size if valid is None else valid
        for keyword, valid, size in zip(("valid_row", "valid_col"), kind.valid, kind.shape, strict=True)
    )
    if op.name == "pto.alloc_tile":
        return Tile(run.storage(op, kind, addr), rows, columns, kind.pad)
    step = slot_bytes(kind, run.core.chip)
    starts = range(addr, addr + min(kind.count * step, getattr(run.core, kind.space).size + 1), step)
    return Tiles([Tile(run.storage(op, kind, start), rows, columns, kind.pad) for start in starts])


def _require_whole_blocks(kind: TileType) -> None:
    """Padding the lines of such a tile would move them from where its aliases expect them."""
    lines, length = kind.shape[:: -1 if kind.layout == "col" else 1]
    if kind.layout in ("row", "col") and lines > 1 and length % kind.dtype.per_block:
        line = "column" if kind.layout == "col" else "row"
        raise error(
            "alignment", f"each {line} of a tile must fill whole blocks of {BLOCK} bytes, unlike {length} {kind.dtype}"
        )


@lowers("multi_tile_get")
def slot(run: Interpreter, op: Op, tiles: Tiles, index: int) -> Tile:
    if not 0 <= index < len(tiles.slots):
        raise error("bounds", f"a multi-buffer of {len(tiles.slots)} tiles has no slot {index}")
    return tiles.slots[index]


@lowers("set_validshape")
def set_valid_shape(run: Interpreter, op: Op, tile: Tile, rows: int, columns: int) -> None:
    tile.resize(rows, columns)


@lowers("get_validshape")
def get_valid_shape(run: Interpreter, op: Op, tile: Tile) -> list[int]:
    return [tile.rows, tile.columns]


@lowers("treshape", "bitcast")
def reshape(run: Interpreter, op: Op, tile: Tile) -> Tile:
    kind = result_type(op, TileType)
    _require_whole_blocks(kind)
    whole = overlay(tile.whole, kind.shape, kind.dtype, layout_of(kind, run.core.chip))
    if kind.space != whole.space or whole.pattern != tile.whole.pattern:
        raise error(
            "input", f"{op.name} must keep the bytes of {tile.whole}, which {whole} in {kind.space.upper()} does not"
        )
    current = (tile.rows, tile.columns) if kind.shape == tile.whole.shape else kind.shape
    rows, columns = (size if valid is None else valid for valid, size in zip(kind.valid, current, strict=True))
    return Tile(whole, rows, columns, kind.pad)
