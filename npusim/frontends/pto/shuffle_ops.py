"""Vector ops that move values between places: reductions, broadcasts, padding, transposes and gathers."""

from npusim.dtypes import TYPES
from npusim.errors import error
from npusim.frontends.pto.interpreter import Interpreter
from npusim.frontends.pto.syntax import Op
from npusim.frontends.pto.table import lowers
from npusim.frontends.pto.transfer_ops import move
from npusim.frontends.pto.types import Number, Tile, overlay
from npusim.isa.layouts import ceil_div, round_up
from npusim.isa.shuffle import transpose_block
from npusim.isa.vector import lanes
from npusim.isa.views import View

_COMBINERS = ("add", "sub", "mul", "div", "max", "min")
_PATTERNS = {"P1111": (0, 1), "P0101": (0, 2), "P1010": (1, 2)} | {f"P{1 << at:04b}": (at, 4) for at in range(4)}
"""The first position that each keeps, and the step to the next."""


@lowers("trowsum", "trowmax", "trowmin")
def reduce_rows(run: Interpreter, op: Op, dst: Tile, src: Tile, scratch: Tile | None = None) -> None:
    source, room = src.valid, None
    if not source.size:
        return
    if src.columns > (repeat := lanes(run.core.chip, source)):
        folded = src.rows, round_up(ceil_div(src.columns, 2), repeat)
        twin = scratch is not None and scratch.whole.shape == src.whole.shape and scratch.whole.dtype is source.dtype
        room = scratch.whole if scratch and twin else run.scratch(folded, source.dtype, scratch)
    getattr(run.core, f"reduce_{op.name[-3:]}")(dst.part(0, 0, src.rows, 1), source, room)


@lowers("tcolsum", "tcolmax", "tcolmin", isBinary=bool)
def reduce_columns(run: Interpreter, op: Op, dst: Tile, src: Tile, scratch: Tile | None = None) -> None:
    """Row after row, or with `isBinary` as a tree."""
    combine = getattr(run.core, op.name[-3:].replace("sum", "add"))
    rows, result = src.valid, dst.part(0, 0, 1, src.columns)
    while op.attributes.get("isBinary") and len(rows) > 1:
        half = len(rows) // 2
        sums = run.scratch((src.rows // 2, src.columns), rows.dtype, scratch)[:half]
        combine(sums, rows[:half], rows[half : 2 * half])
        run.settle()
        if len(rows) % 2:
            combine(sums[:1], sums[:1], rows[2 * half :])
            run.settle()
        rows = sums
    if len(rows):
        move(run, result, rows[:1])
    for row in range(1, len(rows)):
        run.settle()
        combine(result, result, rows[row : row + 1])


def _row_blocks(run: Interpreter, column: Tile, rows: int, scratch: Tile | None) -> View:
    """One block for each row, full of that row's value: the form in which the vector unit repeats it."""
    dtype = column.whole.dtype
    if not column.by_columns and column.columns == dtype.per_block:
        return column.part(0, 0, rows, dtype.per_block)
    return _broadcast(run, column, rows, scratch)


def _broadcast(run: Interpreter, column: Tile, rows: int, scratch: Tile | None) -> View:
    blocks = run.scratch((rows, column.whole.dtype.per_block), column.whole.dtype, scratch)
    run.settle()  # the previous op may still be reading the same scratch space
    run.core.broadcast(blocks, column.part(0, 0, rows, 1))
    run.settle()
    return blocks


@lowers("trowexpand")
def expand_rows(run: Interpreter, op: Op, dst: Tile, src: Tile) -> None:
    run.core.copy(dst.valid, _broadcast(run, src, dst.rows, None))


@lowers(*(f"trowexpand{name}" for name in _COMBINERS))
def combine_rows(run: Interpreter, op: Op, dst: Tile, a: Tile, b: Tile, scratch: Tile | None = None) -> None:
    """Either operand may be the one with a value for each row."""
    combine = getattr(run.core, op.name[-3:])
    if a.columns < dst.columns <= b.columns:
        combine(dst.valid, _row_blocks(run, a, dst.rows, scratch), b.under(dst))
    else:
        combine(dst.valid, a.under(dst), _row_blocks(run, b, dst.rows, scratch))


@lowers("tcolexpand")
def expand_columns(run: Interpreter, op: Op, dst: Tile, row: Tile) -> None:
    run.core.copy(dst.valid, row.part(0, 0, 1, dst.columns))


@lowers(*(f"tcolexpand{name}" for name in _COMBINERS))
def combine_columns(run: Interpreter, op: Op, dst: Tile, a: Tile, row: Tile) -> None:
    getattr(run.core, op.name[-3:])(dst.valid, a.under(dst), row.part(0, 0, 1, dst.columns))


@lowers("tfillpad", "tfillpad_inplace", "tfillpad_expand")
def fill_padding(run: Interpreter, op: Op, dst: Tile, src: Tile) -> None:
    value = dst.pad_value
    if value is None:
        raise error("input", f"{op.name} needs a result whose type has a pad value, unlike {dst.whole}")
    target, source = (dst.whole.T, src.valid.T) if dst.by_columns else (dst.whole, src.valid)
    rows, columns = source.shape
    # A fill starts on a block, so it covers the last few valid elements too, which are put back afterwards.
    whole = columns - columns % target.dtype.per_block
    edge = source[:, whole:]
    if edge.size and target.address == source.address:
        edge = run.scratch(edge.shape, edge.dtype)
        run.settle()
        move(run, edge, source[:, whole:])
        run.settle()
    move(run, target[:rows, :whole], source[:, :whole])
    run.core.fill(target[:rows, whole:], value)
    run.core.fill(target[rows:], value)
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
        run.settle()
        run.core.fill(source, 0)
        run.settle()
        move(run, source[: src.rows, : src.columns], src.valid)
    run.settle()
    run.core.transpose(turned, source)
    run.settle()
    move(run, dst.part(0, 0, src.columns, src.rows), turned[: src.columns, : src.rows])


@lowers("tgather", keywords=("row",), maskPattern=tuple(_PATTERNS))
def gather(
    run: Interpreter, op: Op, dst: Tile, src: Tile, indices: Tile | None = None, scratch: Tile | None = None
) -> None:
    if (indices is None) != ("maskPattern" in op.attributes):
        raise error("input", f"{op.name} needs either a tile of indices or a maskPattern")
    result = dst.whole.reinterpret(src.whole.dtype)
    if indices is not None:
        table = src.valid if src.rows == 1 else src.whole[: src.rows]
        run.core.gather(result[: dst.rows, : dst.columns], table, indices.under(dst))
        return
    first, step = _PATTERNS[op.attributes["maskPattern"]]
    kept = len(range(first, src.columns, step))
    if not kept * src.rows:
        return
    if dst.rows != src.rows:
        result = overlay(result, (src.rows, kept), result.dtype)
    positions = run.scratch((kept,), TYPES["int32"])
    run.settle()
    run.core.iota(positions, first, step)
    run.settle()
    for row in range(src.rows):
        run.core.gather(result[row, :kept], src.valid[row], positions)


@lowers("tci", descending=bool)
def count(run: Interpreter, op: Op, dst: Tile, start: Number, scratch: Tile | None = None) -> None:
    """The Scalar unit writes the numbers one by one, unless a scratch tile lets the vector unit."""
    step = -1 if op.attributes.get("descending") else 1
    for row, line in enumerate(dst.valid):
        first = start + row * dst.columns * step if row else start
        if scratch is not None:
            run.core.iota(line, first, step)
            continue
        for column, element in enumerate(line):
            run.core.store(element, first + column * step)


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
