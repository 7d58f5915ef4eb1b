"""Reductions of any size, as the chip's own instructions."""

from collections.abc import Iterator
from math import prod

from npusim.dtypes import BLOCK, TYPES, DType
from npusim.errors import error
from npusim.hardware.model import Hardware
from npusim.isa.instruction import Instruction
from npusim.isa.layouts import ceil_div, round_up, spans
from npusim.isa.masks import Lanes
from npusim.isa.overlap import require_apart
from npusim.isa.reduce import ArgReduce, Reduce, Total, group_width, rows_are_blocks
from npusim.isa.shuffle import Gather, Iota
from npusim.isa.vector import lanes
from npusim.isa.views import View, show_shape
from npusim.lang.lowering import in_blocks, lower_elementwise, one_pass, plain_rows, repeat_forms, vector_barrier

MAX_ROW_STRIDE = 65535 * BLOCK
_COMBINE = {"sum": "add", "max": "max", "min": "min"}
_INDEX = TYPES["int32"]


def lower_reduce(
    chip: Hardware, function: str, dst: View, src: View, scratch: View | None, axis: int, mask: Lanes | None
) -> list[Instruction]:
    """Reducing a whole repeat is slow, so long rows are first folded in half, or reduced block by block."""
    what = f"reduce_{function}"
    dst, src, *spare = plain_rows(what, dst, src, *([] if scratch is None else [scratch]))
    scratch = spare[0] if spare else None
    by_column = axis == 0 and src.ndim == 2
    if not by_column and axis not in (-1, src.ndim - 1):
        raise error("input", f"{what} works along the last axis, or along axis 0 of a matrix; not axis {axis} of {src}")
    if not by_column:
        src = _rows(chip, what, dst, src)
    elif mask is not None:
        raise error("input", f"{what} takes lanes only along rows")
    elif dst.size != src.shape[1]:
        raise error("input", f"{what} gives one value for each column of {src}, which does not fit {dst}")
    if not src.size:
        return []
    if scratch and scratch.address != src.address and src.shape[not by_column] > (2 if by_column else lanes(chip, src)):
        require_apart(f"the scratch of {what}", scratch, src, in_place=True)
    if by_column:
        return list(_columns(chip, function, dst.reshape(1, -1), src, scratch))
    dst = dst.reshape(-1)
    if mask is not None or src.ndim == 3:
        return _parts(
            chip, [Reduce(dst[rows], part, function, mask) for rows, part in _by_repeat(chip, what, src, mask)]
        )
    rate = chip.vector.ops.get(f"block_{function}")
    if scratch and scratch.ndim == 1 and _apart(scratch, src) and rate and src.dtype.name in rate.cycles:
        ways = [list(_compacting(chip, function, dst, src, scratch, eager)) for eager in (False, True)]
        if src.shape[1] <= lanes(chip, src):
            ways[0] = list(_folding(chip, function, dst, src, None))
        return min(ways, key=lambda way: _cycles(chip, way))
    return list(_folding(chip, function, dst, src, scratch))


@one_pass
def _parts(chip: Hardware, instructions: list[Instruction]) -> list[Instruction]:
    return instructions


def lower_total(chip: Hardware, dst: View, src: View) -> list[Instruction]:
    dst, src = plain_rows("total", dst, src)
    if dst.size != 1 or src.pattern.steps:
        raise error("input", f"total sums elements that lie side by side into one, not {src} into {dst}")
    return [Total(dst.reshape(1), src.reshape(1, -1), "sum")] if src.size else []


def _apart(a: View, b: View) -> bool:
    return a.address + a.pattern.span <= b.address or b.address + b.pattern.span <= a.address


def _cycles(chip: Hardware, instructions: list[Instruction]) -> float:
    for instruction in instructions:
        instruction.bind(chip, "core")
    return sum(chip.vector.latency if each.is_sync else each.cost(chip).hold for each in instructions)


def _fold(chip: Hardware, function: str, folded: View, src: View) -> Iterator[Instruction]:
    """Combine what lies past `folded`'s width with the start of each row."""
    half = folded.shape[1]
    rest = src.shape[1] - half
    if folded.address != src.address:
        start = rest - rest % src.dtype.per_block  # a copy starts on a block, so it may overlap what is combined
        yield from lower_elementwise(chip, "copy", folded[:, start:], (src[:, start:half],))
        if start < rest:
            yield from vector_barrier(chip)
    yield from lower_elementwise(chip, _COMBINE[function], folded[:, :rest], (src[:, :rest], src[:, half:]))
    yield from vector_barrier(chip)


def _half(chip: Hardware, src: View) -> int:
    return round_up(ceil_div(src.shape[1], 2), lanes(chip, src))


def _folding(chip: Hardware, function: str, dst: View, src: View, scratch: View | None) -> Iterator[Instruction]:
    """Fold until each row fits a repeat, and reduce that."""
    while src.shape[1] > lanes(chip, src):
        folded = _scratch_rows(function, scratch, len(src), _half(chip, src))
        yield from _fold(chip, function, folded, src)
        src = scratch = folded
    most = chip.vector.max_repeats * (chip.vector.bytes_per_repeat // BLOCK if rows_are_blocks(src) else 1)
    strips = spans(len(src), most if src.dtype.nbytes(src.strides[0]) <= MAX_ROW_STRIDE else 1)
    yield from _parts(chip, [Reduce(dst[rows], src[rows], function) for rows in strips])


def _compacting(
    chip: Hardware, function: str, dst: View, src: View, scratch: View, eager: bool
) -> Iterator[Instruction]:
    """Keep the rows packed, which block reductions need, for as long as the scratch lasts.

    With `eager`, blocks are reduced as soon as they can be, and otherwise only where a fold will not do.
    """
    block, fallback = src.dtype.per_block, scratch
    while True:
        rows, width = src.shape
        long, packed = width > lanes(chip, src), rows == 1 or src.strides[0] == width
        folds = long and not eager and rows * _half(chip, src) <= scratch.size
        by_block = packed and width % block**2 == 0 and not folds
        size = rows * (width // block if by_block else _half(chip, src))
        if not (by_block or long) or size > scratch.size:
            break
        shorter = scratch[:size].reshape(rows, -1)
        if by_block:
            yield from _folding(chip, function, scratch[:size], src.reshape(-1, block), None)
            yield from vector_barrier(chip)
        else:
            yield from _fold(chip, function, shorter, src)
        src = fallback = shorter
        scratch = scratch[size:]
    yield from _folding(chip, function, dst, src, fallback)


def _columns(chip: Hardware, function: str, dst: View, src: View, scratch: View | None) -> Iterator[Instruction]:
    """Fold the lower half of the rows onto the upper, until one is left."""
    if len(src) == 1:
        yield from lower_elementwise(chip, "copy", dst, (src,))
    while len(src) > 1:
        half = ceil_div(len(src), 2)
        rest = len(src) - half
        folded = dst if half == 1 else _scratch_rows(function, scratch, half, src.shape[1])
        yield from lower_elementwise(chip, _COMBINE[function], folded[:rest], (src[:rest], src[half:]))
        if folded.address != src.address:
            yield from lower_elementwise(chip, "copy", folded[rest:], (src[rest:half],))
        if half > 1:
            yield from vector_barrier(chip)
        src = scratch = folded


def _scratch_rows(function: str, scratch: View | None, rows: int, width: int) -> View:
    if scratch is not None:
        pitch = round_up(width, scratch.dtype.per_block)
        if scratch.ndim == 1 and scratch.size >= rows * pitch:
            return scratch[: rows * pitch].reshape(rows, pitch)[:, :width]
        scratch = scratch.reshape(-1, scratch.shape[-1])
        if len(scratch) >= rows and scratch.shape[1] >= width:
            return scratch[:rows, :width]
    raise error(
        "input",
        f"a reduction this long needs scratch space: give reduce_{function} a `scratch` of at least {rows}×{width}, "
        "or the source itself if it may be overwritten",
    )


@one_pass
def lower_groups(
    chip: Hardware, group: str, function: str, dst: View, src: View, mask: Lanes | None
) -> Iterator[Instruction]:
    """One value for each block or pair along the rows."""
    what = f"{group}_{function}"
    dst, src = plain_rows(what, dst, src)
    width = group_width(group, src)
    shape = (*src.shape[:-1], ceil_div(src.shape[-1], width))
    if dst.size != prod(shape):
        raise error("input", f"{what} gives {show_shape(shape)} values for {src}, which does not fit {dst}")
    for target, source in repeat_forms(chip, what, [dst.reshape(shape), src], lanes(chip, src), mask, width):
        yield Reduce(target, source, function, mask, group, chip.vector.fills_masked_groups)


def _rows(chip: Hardware, what: str, dst: View, src: View) -> View:
    """The source with one result for each step of its first axis."""
    if not (in_blocks(chip, src) and dst.size == len(src)):
        src = src.reshape(-1, src.shape[-1])
    if dst.size != len(src):
        raise error("input", f"{what} gives one value for each row of {src}, which does not fit {dst}")
    return src


def _by_repeat(chip: Hardware, what: str, src: View, mask: Lanes | None) -> Iterator[tuple[slice, View]]:
    """Rows of one repeat each, as many at a time as an instruction takes."""
    if src.size > len(src) * lanes(chip, src):
        raise error("input", f"with lanes, {what} takes rows of at most {lanes(chip, src)} elements, not {src}")
    first = 0
    for (part,) in repeat_forms(chip, what, [src], lanes(chip, src), mask):
        yield slice(first, first := first + len(part)), part


def lower_arg_reduce(
    chip: Hardware, function: str, dst: View, src: View, scratch: View | None, values: View | None, mask: Lanes | None
) -> Iterator[Instruction]:
    what = f"arg{function}"
    dst, src, *_ = plain_rows(what, dst, src, *(view for view in (scratch, values) if view is not None))
    src, dst, values = _rows(chip, what, dst, src), dst.reshape(-1), values and values.reshape(-1)
    if values and values.size != dst.size:
        raise error("input", f"{what} gives one value for each row of {src}, which does not fit {values}")
    if mask is not None or src.size <= len(src) * lanes(chip, src):
        strips = _by_repeat(chip, what, src, mask)
        yield from _parts(
            chip, [ArgReduce(dst[at], part, function, mask, values and values[at]) for at, part in strips]
        )
        return
    if dst.dtype.is_float or dst.dtype.bits != 32 or dst.address % BLOCK or dst.pattern.steps:
        message = f"{what} of rows longer than a repeat needs 32-bit integers side by side from the start of a block"
        raise error("input", f"{message}, not {dst}")
    needed = _scratch_bytes(chip, src.dtype, *src.shape)
    if not (scratch and not scratch.pattern.steps and scratch.pattern.width >= needed and _apart(scratch, src)):
        raise error(
            "input", f"{what} of {src} needs a flat `scratch` of at least {needed} bytes, apart from the source"
        )
    yield from _arg_of_long_rows(chip, function, dst.reinterpret(_INDEX), src, scratch, values)


def _scratch_plan(chip: Hardware, dtype: DType, rows: int, width: int) -> list[tuple[DType, int, int]]:
    """Type, rows and columns of each repeat's extreme, of its lane, and of two numbers for each row."""
    repeats = ceil_div(width, chip.vector.bytes_per_repeat * 8 // dtype.bits)
    return [(dtype, rows, repeats), (_INDEX, rows, repeats), (_INDEX, 2, rows)] if repeats > 1 else []


def _scratch_bytes(chip: Hardware, dtype: DType, rows: int, width: int) -> int:
    plan = _scratch_plan(chip, dtype, rows, width)
    own = sum(count * round_up(kind.nbytes(columns), BLOCK) for kind, count, columns in plan)
    return own and own + _scratch_bytes(chip, *plan[0])


def _arg_of_long_rows(
    chip: Hardware, function: str, dst: View, src: View, scratch: View, values: View | None
) -> Iterator[Instruction]:
    """Find each repeat's extreme, then the best repeat of each row, and then look up its lane."""
    per_repeat, tables, spare = lanes(chip, src), [], scratch.reshape(-1).reinterpret("uint8")
    for kind, count, columns in _scratch_plan(chip, src.dtype, *src.shape):
        size = count * round_up(kind.nbytes(columns), BLOCK)
        tables.append(spare[:size].reinterpret(kind).reshape(count, -1)[:, :columns])
        spare = spare[size:]
    best, best_lane, (place, lane) = tables
    rows, repeats = best.shape
    if repeats <= rows:
        jobs = [(best_lane[:, n], src[:, part], best[:, n]) for n, part in enumerate(spans(src.shape[1], per_repeat))]
    else:
        whole = src.shape[1] // per_repeat
        body, tail = src[:, : whole * per_repeat], src[:, whole * per_repeat :]
        jobs = [(best_lane[n, :whole], body[n].reshape(whole, -1), best[n, :whole]) for n in range(rows)]
        jobs += [(best_lane[:, whole], tail, best[:, whole])] if tail.size else []
    for indices, source, extremes in jobs:
        yield from lower_arg_reduce(chip, function, indices, source, None, extremes, None)
    for step in (
        [Iota(place, 0, repeats), *lower_arg_reduce(chip, function, dst, best, spare, values, None)],
        lower_elementwise(chip, "add", place, (place, dst)),
        [Gather(lane, best_lane, place), *lower_elementwise(chip, "mul", dst, (dst, per_repeat))],
        lower_elementwise(chip, "add", dst, (dst, lane)),
    ):
        yield from (*vector_barrier(chip), *step)
