"""Vector operations on tiles of any shape, as the chip's own instructions."""

from collections.abc import Iterator
from itertools import product
from typing import Any

from npusim.dtypes import BLOCK
from npusim.errors import error
from npusim.hardware.model import Hardware
from npusim.isa.instruction import Immediate, Instruction, Operand, Register, require_scalar, require_space
from npusim.isa.layouts import ceil_div, merge_axes, round_up, spans
from npusim.isa.shuffle import Broadcast, Gather, Iota, Transpose, transpose_block
from npusim.isa.vector import Elementwise, lanes
from npusim.isa.views import View, show_shape

MAX_REPEAT_STRIDE = 255 * BLOCK


def lower_elementwise(
    chip: Hardware, function: str, dst: View, sources: tuple[Operand, ...], *options: Any
) -> Iterator[Instruction]:
    for source in sources:
        if not isinstance(source, View | Register | Immediate):
            raise error("input", f"an operand of {function} must be a tensor or a number, not {source!r}")
    views = plain_rows(function, dst, *(source for source in sources if isinstance(source, View)))
    if not dst.size:
        return
    for target, *pieces in _machine_forms(chip, function, views):
        operands = tuple(pieces.pop(0) if isinstance(source, View) else source for source in sources)
        yield Elementwise(function, target, operands, *options)


def plain_rows(what: str, *views: View) -> list[View]:
    for view in views:
        require_space(view, ("ub",), f"an operand of {what}")
        if view.layout != "nd":
            raise error("unsupported", f"{what} takes rows of elements, but {view} is in {view.layout.upper()} layout")
    return [view if view.ndim else view.reshape(1) for view in views]


def _machine_forms(chip: Hardware, function: str, views: list[View]) -> Iterator[list[View]]:
    """Cut the result and its sources, which broadcast to it, into the fewest instructions."""
    shape = views[0].shape
    repeated = [view.shape[-1] == view.dtype.per_block != shape[-1] for view in views]
    for view in views:
        if view.shape[-1] == 1 < shape[-1]:
            raise error(
                "unsupported",
                f"{function} cannot repeat single elements of {view} along a row. Use broadcast to fill a block of "
                f"{view.dtype.per_block} with each, and pass that.",
            )
    views = [v.broadcast_to((*shape[:-1], v.shape[-1]) if r else shape) for v, r in zip(views, repeated, strict=True)]
    shape, strides = merge_axes(shape, [view.strides for view in views], keep_last=any(repeated))
    views = [
        view.as_strided((*shape[:-1], view.shape[-1]) if is_block else shape, steps)
        for view, steps, is_block in zip(views, strides, repeated, strict=True)
    ]
    per_repeat, most = lanes(chip, *views), chip.vector.max_repeats

    def cut(index: tuple[Any, ...], columns: slice) -> list[View]:
        width = columns.stop - columns.start
        return [
            view[(*index, slice(min(width, view.shape[-1])) if is_block else columns)]
            for view, is_block in zip(views, repeated, strict=True)
        ]

    def can_repeat(axis: int) -> bool:
        return all(view.dtype.nbytes(view.strides[axis]) <= MAX_REPEAT_STRIDE for view in views)

    whole = slice(0, shape[-1])
    one_block = all(view.shape[-1] == view.dtype.per_block for view in views)
    if len(shape) > 2 and one_block and can_repeat(-3):
        outer, blocks = map(range, shape[:-3]), spans(shape[-2], per_repeat // shape[-1])
        for index in product(*outer, spans(shape[-3], most), blocks):
            yield cut(index, whole)
        return
    along_rows, strips = spans(shape[-1], most * per_repeat), spans(shape[-1], per_repeat)
    if len(shape) > 1 and can_repeat(-2) and len(strips) * ceil_div(shape[-2], most) < shape[-2] * len(along_rows):
        for index in product(*map(range, shape[:-2]), spans(shape[-2], most)):
            yield from (cut(index, strip) for strip in strips)
    else:
        for index in product(*map(range, shape[:-1])):
            yield from (cut(index, columns) for columns in along_rows)


def lower_broadcast(chip: Hardware, dst: View, src: View) -> Iterator[Instruction]:
    dst, src = plain_rows("broadcast", dst, src)
    block = dst.dtype.per_block
    if dst.size != src.size * block:
        raise error("input", f"broadcast fills a block from each value, so {src} needs {src.size}×{block}, not {dst}")
    dst, src = dst.reshape(-1, block), src.reshape(-1)
    # Each instruction's sources start on a block, however few repeats the chip allows.
    most = max(block, chip.vector.max_repeats // block * block * (chip.vector.bytes_per_repeat // BLOCK))
    for rows in spans(len(src), most):
        yield Broadcast(dst[rows], src[rows])


def lower_transpose(chip: Hardware, dst: View, src: View) -> Iterator[Instruction]:
    dst, src = plain_rows("transpose", dst, src)
    if src.ndim != 2 or dst.shape != src.shape[::-1]:
        raise error("input", f"the transpose of {src} does not fit {dst}")
    height, width = block = transpose_block(src.dtype)
    rows, columns = src.shape
    if rows % height or columns % width or src.strides[1] != 1 or dst.strides[1] != 1:
        raise error(
            "alignment",
            f"transpose works on whole blocks of {show_shape(block)} {src.dtype}, which {src} is not. "
            f"Pad it to {round_up(rows, height)}×{round_up(columns, width)}.",
        )
    most = chip.vector.max_repeats
    across = list(product(spans(rows, height), spans(columns, most * width)))
    down = list(product(spans(rows, most * height), spans(columns, width)))
    for strip_rows, strip_columns in min(across, down, key=len):
        yield Transpose(dst[strip_columns, strip_rows], src[strip_rows, strip_columns])


def lower_gather(chip: Hardware, dst: View, src: View, indices: View) -> Iterator[Instruction]:
    dst, src, indices = plain_rows("gather", dst, src, indices)
    if indices.shape != dst.shape or indices.dtype.is_float:
        raise error("input", f"gather needs one integer index for each element of {dst}, not {indices}")
    if dst.size:
        yield from (Gather(target, src, where) for target, where in _machine_forms(chip, "gather", [dst, indices]))


def lower_iota(chip: Hardware, dst: View, start: Register | Immediate, step: Immediate) -> Iterator[Instruction]:
    require_scalar(start, "the start of iota")
    if not isinstance(step, Immediate):
        raise error("input", f"the step of iota must be a number, not {step!r}")
    dst = plain_rows("iota", dst)[0].reshape(-1)
    parts = spans(dst.size, chip.vector.max_repeats * lanes(chip, dst))
    if isinstance(start, Register) and len(parts) > 1:
        raise error("unsupported", f"an iota that starts from a register fills at most {parts[0].stop} elements")
    for part in parts:
        yield Iota(dst[part], start, step, part.start)
