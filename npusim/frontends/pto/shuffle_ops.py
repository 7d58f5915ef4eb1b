"""Vector ops that move values between places: broadcasts, padding, transposes and quantisation."""

from typing import Any

from npusim.dtypes import BLOCK, TYPES
from npusim.errors import error
from npusim.frontends.pto.analysis import SCRATCH_BYTES
from npusim.frontends.pto.elementwise_ops import PRECISIONS
from npusim.frontends.pto.interpreter import Interpreter
from npusim.frontends.pto.syntax import Op
from npusim.frontends.pto.table import lowers
from npusim.frontends.pto.transfer_ops import fill, move
from npusim.frontends.pto.types import Number, Tile, overlay
from npusim.isa.layouts import round_up
from npusim.isa.shuffle import transpose_block
from npusim.isa.views import View

_COMBINERS = ("add", "sub", "mul", "div", "max", "min", "expdif")
_ROW_HINTS: dict[str, Any] = {"precisionType": PRECISIONS, "highPrecision": bool, "src0eqdst": bool, "src1Col": int}
"""Attributes that say nothing which the operands do not."""


def _row_blocks(run: Interpreter, column: Tile, rows: int, scratch: Tile | None, room: View | None = None) -> View:
    """One block for each row, full of that row's value: the form in which the vector unit repeats it."""
    dtype = column.whole.dtype
    if not column.by_columns and column.columns == dtype.per_block and not run.on_registers:
        return column.part(0, 0, rows, dtype.per_block)
    return _broadcast(run, column, rows, scratch, room)


def _broadcast(run: Interpreter, column: Tile, rows: int, scratch: Tile | None, room: View | None = None) -> View:
    shape, dtype = (rows, column.whole.dtype.per_block), column.whole.dtype
    blocks = overlay(room, shape, dtype) if room else run.scratch(shape, dtype, scratch)
    if room:
        run.settle()  # the previous op may still be reading it
    run.core.broadcast(blocks, column.part(0, 0, rows, 1))
    run.settle()
    return blocks


def _library_scratch(run: Interpreter, nbytes: int) -> View | None:
    """The end of UB, which the a2a3 library overwrites unasked. Where npusim places the tiles, it keeps them off it."""
    placed = any(op in run.setup.addresses for op in run.setup.analysis.lifetimes)
    if run.on_registers or placed or not nbytes <= SCRATCH_BYTES <= run.core.ub.size:
        return None
    return run.unnamed_bytes(run.core.ub.size - SCRATCH_BYTES, nbytes)


def _combine(run: Interpreter, op: Op, dst: View, a: View, b: View) -> None:
    function = op.name.partition("expand")[2]
    getattr(run.core, "sub" if function == "expdif" else function)(dst, a, b)
    if function == "expdif":
        run.settle()
        run.core.exp(dst, dst)


@lowers("trowexpand")
def expand_rows(run: Interpreter, op: Op, dst: Tile, src: Tile) -> None:
    if run.has("broadcast", src.whole.dtype):
        run.core.copy(dst.valid, _broadcast(run, src, dst.rows, None))
        return
    run.order("v", "s")
    for row in range(dst.rows):
        fill(run, dst.valid[row : row + 1], run.core.load(src.whole[row, 0]))


@lowers(*(f"trowexpand{name}" for name in _COMBINERS), **_ROW_HINTS)
def combine_rows(run: Interpreter, op: Op, dst: Tile, a: Tile, b: Tile, scratch: Tile | None = None) -> None:
    """Either operand may be the one with a value for each row."""
    column = a if a.columns < dst.columns <= b.columns or (a.by_columns and not b.by_columns) else b
    room = _library_scratch(run, dst.rows * BLOCK) if column.by_columns and not scratch else None
    blocks = _row_blocks(run, column, dst.rows, scratch, room)
    _combine(run, op, dst.valid, *((blocks, b.under(dst)) if column is not b else (a.under(dst), blocks)))


@lowers("tcolexpand")
def expand_columns(run: Interpreter, op: Op, dst: Tile, row: Tile) -> None:
    run.core.copy(dst.valid, row.part(0, 0, 1, dst.columns))


@lowers(*(f"tcolexpand{name}" for name in _COMBINERS), precisionType=PRECISIONS)
def combine_columns(run: Interpreter, op: Op, dst: Tile, a: Tile, b: Tile) -> None:
    """Either operand may be the one row."""
    turned = a.rows == 1 < dst.rows <= b.rows
    row, full = (a if turned else b).part(0, 0, 1, dst.columns), (b if turned else a).under(dst)
    _combine(run, op, dst.valid, *((row, full) if turned else (full, row)))


@lowers("tfillpad", "tfillpad_inplace", "tfillpad_expand")
def fill_padding(run: Interpreter, op: Op, dst: Tile, src: Tile) -> None:
    value = dst.pad_value
    if dst.whole.space == "l1":
        if dst.whole.layout != "nz" or dst.whole.address != src.whole.address or value:
            raise error("unsupported", f"in L1, {op.name} pads only an NZ tile, in place and with zeros")
        end = round_up(src.columns, dst.whole.fractal[1])  # a load has padded the last block of each row
        for padding in (dst.whole[src.rows :, :end], dst.whole[:, min(end, dst.whole.shape[1]) :]):
            if padding.size:
                run.core.fill(padding, 0)
        return
    if value is None:
        raise error("input", f"{op.name} needs a result whose type has a pad value, unlike {dst.whole}")
    target, source = (dst.whole.T, src.valid.T) if dst.by_columns else (dst.whole, src.valid)
    rows, columns = source.shape
    # A fill starts on a block, so it covers the last few valid elements too, which are put back afterwards.
    whole = columns - columns % target.dtype.per_block
    edge = source[:, whole:]
    if edge.size and target.address == source.address:
        edge = run.scratch(edge.shape, edge.dtype)
        move(run, edge, source[:, whole:])
        run.settle()
    move(run, target[:rows, :whole], source[:, :whole])
    fill(run, target[:rows, whole:], value)
    fill(run, target[rows:], value)
    if edge.size:
        run.settle()
        move(run, target[:rows, whole:columns], edge)


@lowers("ttrans")
def transpose(run: Interpreter, op: Op, dst: Tile, src: Tile, scratch: Tile | None = None) -> None:
    """Whole blocks go to scratch space, and the valid part of them on to dst."""
    source, dtype = src.valid, src.whole.dtype
    if not source.size:
        return
    rows, columns = map(round_up, source.shape, transpose_block(dtype))
    if (rows, columns) == source.shape:
        turned = run.scratch((columns, rows), dtype, scratch)
    else:
        both = run.scratch((2, rows * columns), dtype)
        source, turned = both[0].reshape(rows, columns), both[1].reshape(columns, rows)
        fill(run, source, 0)
        run.settle()
        move(run, source[: src.rows, : src.columns], src.valid)
    run.settle()
    run.core.transpose(turned, source)
    run.settle()
    move(run, dst.part(0, 0, src.columns, src.rows), turned[: src.columns, : src.rows])


@lowers("tci", descending=bool)
def count(run: Interpreter, op: Op, dst: Tile, start: Number, scratch: Tile | None = None) -> None:
    """The Scalar unit writes the numbers one by one, unless a scratch tile lets the vector unit."""
    step = -1 if op.attributes.get("descending") else 1
    if dst.whole.shape[0] != 1:
        run.report("unsupported", f"the library compiles {op.name} only for a tile of one row, unlike {dst.whole}")
    line = dst.valid[0]
    if scratch or run.on_registers:
        run.spoil(scratch)
        run.core.iota(line.reinterpret(line.dtype.name.removeprefix("u")), start, step)
        return
    for column, element in enumerate(line):
        run.core.store(element, start + column * step)


@lowers("tquant", quant_type=("INT8_SYM", "INT8_ASYM"))
def quantize(
    run: Interpreter,
    op: Op,
    dst: Tile,
    src: Tile,
    factor: Tile,
    offset: Tile | None = None,
    scratch: Tile | None = None,
) -> None:
    """As on the chip, the source is overwritten, and the result goes by way of int32 and fp16."""
    if op.attributes.get("quant_type") != "INT8_ASYM":
        offset, scratch = None, offset
    elif offset is None:
        raise error("input", "an asymmetric tquant needs a tile of offsets")
    values = src.under(dst)
    run.core.mul(values, values, _row_blocks(run, factor, dst.rows, scratch))
    if offset is not None:
        run.core.add(values, values, _row_blocks(run, offset, dst.rows, scratch))
    whole, halves = values.reinterpret("int32"), run.scratch(values.shape, TYPES["fp16"], scratch)
    for result, source in ((whole, values), (halves, whole), (dst.valid, halves)):
        run.settle()
        run.core.cast(result, source, saturate=True)


@lowers("tdequant")
def dequantize(run: Interpreter, op: Op, dst: Tile, src: Tile, factor: Tile, offset: Tile) -> None:
    result, source = dst.valid, src.under(dst)
    for piece in run.pieces(result.shape, 2 * (source.dtype.bits == 8)):
        codes = source[piece]
        if codes.dtype.bits == 8:  # no cast goes straight to fp32
            codes = run.scratch(codes.shape, TYPES["fp16"])
            run.core.cast(codes, source[piece])
            run.settle()
        run.core.cast(result[piece], codes)
    for combine, column in ((run.core.sub, offset), (run.core.mul, factor)):
        run.settle()
        combine(result, result, _broadcast(run, column, dst.rows, None))


@lowers("ttri", upperOrLower=(0, 1))
def triangle(run: Interpreter, op: Op, dst: Tile, diagonal: int) -> None:
    upper = op.attributes.get("upperOrLower", 0)
    run.core.fill(dst.valid, upper)
    run.settle()
    for row, line in enumerate(dst.valid):
        run.core.fill(line[: min(max(0, row + diagonal + 1 - upper), dst.columns)], 1 - upper)
