"""Reductions of any shape, as the chip's own instructions.

A reduction across a whole repeat is several times slower than an addition, so long rows are first made shorter: by
folding them in half, or by reducing each of their 32-byte blocks to one value.
"""

from collections.abc import Iterator

from npusim.dtypes import BLOCK
from npusim.errors import error
from npusim.hardware.model import Hardware
from npusim.isa.instruction import Instruction
from npusim.isa.layouts import ceil_div, round_up, spans
from npusim.isa.shuffle import Reduce, rows_are_blocks
from npusim.isa.sync import Barrier
from npusim.isa.vector import lanes
from npusim.isa.views import View
from npusim.lang.lower_vector import lower_elementwise, plain_rows

MAX_ROW_STRIDE = 65535 * BLOCK
_COMBINE = {"sum": "add", "max": "max", "min": "min"}


def lower_reduce(
    chip: Hardware, function: str, dst: View, src: View, scratch: View | None, axis: int = -1
) -> list[Instruction]:
    what = f"reduce_{function}"
    dst, src, *spare = plain_rows(what, dst, src, *([] if scratch is None else [scratch]))
    scratch = spare[0] if spare else None
    by_column = axis == 0 and src.ndim == 2
    if not by_column and axis not in (-1, src.ndim - 1):
        raise error("input", f"{what} works along the last axis, or along axis 0 of a matrix; not axis {axis} of {src}")
    src = src.reshape(-1, src.shape[-1])
    if dst.size != src.shape[by_column]:
        line = "column" if by_column else "row"
        raise error("input", f"{what} gives one value for each {line} of {src}, which does not fit {dst}")
    if not src.size:
        return []
    if by_column:
        return list(_columns(chip, function, dst.reshape(1, -1), src, scratch))
    dst = dst.reshape(-1)
    rate = chip.vector.ops.get(f"block_{function}")
    if scratch and scratch.ndim == 1 and _apart(scratch, src) and rate and src.dtype.name in rate.cycles:
        ways = [list(_compacting(chip, function, dst, src, scratch, eager)) for eager in (False, True)]
        if src.shape[1] <= lanes(chip, src):
            ways[0] = list(_folding(chip, function, dst, src, None))
        return min(ways, key=lambda way: _cycles(chip, way))
    return list(_folding(chip, function, dst, src, scratch))


def _apart(a: View, b: View) -> bool:
    return a.address + a.pattern.span <= b.address or b.address + b.pattern.span <= a.address


def _cycles(chip: Hardware, instructions: list[Instruction]) -> float:
    for instruction in instructions:
        instruction.bind(chip, "core")
    return sum(chip.vector.latency if each.is_sync else each.cost(chip).hold for each in instructions)


def _barrier(chip: Hardware) -> list[Instruction]:
    return [Barrier("v")] if "v" in chip.sync.unordered_pipes else []


def _fold(chip: Hardware, function: str, folded: View, src: View) -> Iterator[Instruction]:
    """Combine what lies past `folded`'s width with the start of each row."""
    half = folded.shape[1]
    rest = src.shape[1] - half
    if folded.address != src.address:
        start = rest - rest % src.dtype.per_block  # a copy starts on a block, so it may overlap what is combined
        yield from lower_elementwise(chip, "copy", folded[:, start:], (src[:, start:half],))
        if start < rest:
            yield from _barrier(chip)
    yield from lower_elementwise(chip, _COMBINE[function], folded[:, :rest], (src[:, :rest], src[:, half:]))
    yield from _barrier(chip)


def _half(chip: Hardware, src: View) -> int:
    return round_up(ceil_div(src.shape[1], 2), lanes(chip, src))


def _folding(chip: Hardware, function: str, dst: View, src: View, scratch: View | None) -> Iterator[Instruction]:
    """Fold until each row fits a repeat, and reduce that."""
    while src.shape[1] > lanes(chip, src):
        folded = _scratch_rows(function, scratch, len(src), _half(chip, src))
        yield from _fold(chip, function, folded, src)
        src = scratch = folded
    most = chip.vector.max_repeats * (chip.vector.bytes_per_repeat // BLOCK if rows_are_blocks(src) else 1)
    for rows in spans(len(src), most if src.dtype.nbytes(src.strides[0]) <= MAX_ROW_STRIDE else 1):
        yield Reduce(dst[rows], src[rows], function)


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
            yield from _barrier(chip)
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
            yield from _barrier(chip)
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
