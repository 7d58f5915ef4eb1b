"""Ops that describe memory and move nothing."""

from operator import mul

from npusim.dtypes import BLOCK
from npusim.errors import counted, error
from npusim.frontends.pto.analysis import layout_of, slot_bytes
from npusim.frontends.pto.interpreter import Interpreter
from npusim.frontends.pto.syntax import Op
from npusim.frontends.pto.table import lowers
from npusim.frontends.pto.types import (
    GM_LAYOUTS,
    MxScales,
    Pointer,
    PointerType,
    Tile,
    Tiles,
    TileType,
    Window,
    overlay,
    result_type,
)

_TENSOR_SPACING = 1 << 40
"""Each argument is an address space of its own, so as integers they lie this far apart."""


@lowers("addptr")
def advance(run: Interpreter, op: Op, pointer: Pointer, elements: int) -> Pointer:
    return pointer.advanced(elements)


@lowers("ptrtoint")
def pointer_to_integer(run: Interpreter, op: Op, pointer: Pointer) -> int:
    return address_of(run, pointer)


def address_of(run: Interpreter, pointer: Pointer) -> int:
    if pointer.tensor not in run.pointed_to:
        run.pointed_to.append(pointer.tensor)
    return (1 + run.pointed_to.index(pointer.tensor)) * _TENSOR_SPACING + pointer.offset


@lowers("inttoptr")
def pointer_at(run: Interpreter, op: Op, address: int) -> Pointer:
    number = round(address / _TENSOR_SPACING)
    if not 1 <= number <= len(run.pointed_to):
        raise error("bounds", f"{address:#x} lies in no argument. An address must be an argument or come from ptrtoint")
    return Pointer(run.pointed_to[number - 1], address - number * _TENSOR_SPACING, result_type(op, PointerType).dtype)


@lowers("make_tensor_view", keywords=("shape", "strides"), layout=GM_LAYOUTS)
def tensor_view(run: Interpreter, op: Op, pointer: Pointer) -> Window:
    rank = max(1, len(op.clauses.get("shape", [])))
    shape, strides = (tuple(run.clause(op, keyword, rank)) for keyword in ("shape", "strides"))
    return Window(pointer, shape, strides, op.attributes.get("layout"))


@lowers("get_tensor_view_dim", "get_tensor_view_stride")
def extent(run: Interpreter, op: Op, window: Window, axis: int) -> int:
    if not 0 <= axis < len(window.shape):
        raise error("bounds", f"a view of {len(window.shape)} axes has no axis {axis}")
    return (window.shape if op.name.endswith("dim") else window.strides)[axis]


@lowers("partition_view", keywords=("offsets", "sizes"))
def partition(run: Interpreter, op: Op, window: Window) -> Window:
    offsets, sizes = (run.clause(op, keyword, len(window.shape)) for keyword in ("offsets", "sizes"))
    if min(sizes) < 0:
        raise error("bounds", f"a partition cannot have the sizes {sizes}")
    start, margin = sum(map(mul, offsets, window.strides)), window.margin + window.shape[-1] - offsets[-1] - sizes[-1]
    return window._replace(start=window.start.advanced(start), shape=tuple(sizes), margin=margin)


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
    if source.row_plus_one and (lines := column if source.by_columns else row):
        fault = f"the compiler starts this window {counted(lines, 'element')} late"
        run.report("alignment", f"{fault}: with compact=2 it lengthens each line of {source.whole}, but no op does")
    return Tile(source.part(row, column, *sizes), rows, columns, source.pad, row_plus_one=source.row_plus_one)


@lowers("alloc_tile", "alloc_multi_tile", keywords=("addr", "valid_row", "valid_col"))
def allocate(run: Interpreter, op: Op) -> Tile | Tiles | MxScales:
    kind = result_type(op, TileType)
    if kind.holds_mx_scales:
        return MxScales(kind.shape)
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
        return Tile(run.storage(op, kind, addr), rows, columns, kind.pad, kind.compact, kind.row_plus_one)
    step = slot_bytes(kind, run.core.chip)
    starts = range(addr, addr + min(kind.count * step, getattr(run.core, kind.space).size + 1), step)
    return Tiles([Tile(run.storage(op, kind, start), rows, columns, kind.pad, kind.compact) for start in starts])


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


@lowers("tile_valid_rows", "tile_valid_cols")
def get_valid_extent(run: Interpreter, op: Op, tile: Tile) -> int:
    return tile.rows if op.name.endswith("rows") else tile.columns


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
    return Tile(whole, rows, columns, kind.pad, kind.compact, kind.row_plus_one)
