"""Calls on tiles of any shape, as the chip's own instructions."""

from collections.abc import Callable, Iterable, Iterator
from functools import wraps
from itertools import product
from math import inf
from typing import Any

from npusim.dtypes import BLOCK
from npusim.errors import error
from npusim.hardware.model import Hardware
from npusim.isa.cube import Mmad, SideLoad
from npusim.isa.instruction import Immediate, Instruction, Operand, Register, require_space
from npusim.isa.layouts import ceil_div, merge_axes, spans
from npusim.isa.masks import Lanes, active
from npusim.isa.overlap import overlaps_itself, require_legal_overlap
from npusim.isa.sync import Barrier
from npusim.isa.transfer import Copy, Drain, ImageToColumns
from npusim.isa.vector import Elementwise, Masked, VectorInstruction, lanes
from npusim.isa.views import View

MAX_REPEAT_STRIDE = 255 * BLOCK
MAX_BURSTS = 4095
MAX_MATRIX_ROWS = 16384


def one_pass(lower: Callable[..., Iterable[Instruction]]) -> Callable[..., list[Instruction]]:
    """Mark a lowering that only cuts a call into parts, which together may overlap no more than a single one."""

    @wraps(lower)
    def checked(chip: Hardware, *arguments: Any) -> list[Instruction]:
        instructions = list(lower(chip, *arguments))
        if len(parts := [each for each in instructions if isinstance(each, VectorInstruction)]) > 1:
            require_legal_overlap(chip, parts)
        return instructions

    return checked


@one_pass
def lower_elementwise(
    chip: Hardware, function: str, dst: View, sources: tuple[Operand, ...], *options: Any
) -> Iterator[Instruction]:
    views = _tensors(function, dst, sources)
    if not dst.size:
        return
    for target, *pieces in machine_forms(chip, function, views):
        operands = tuple(pieces.pop(0) if isinstance(source, View) else source for source in sources)
        yield Elementwise(function, target, operands, *options)


@one_pass
def lower_masked(
    chip: Hardware, mask: Lanes, function: str, dst: View, sources: tuple[Operand, ...], *options: Any
) -> Iterator[Instruction]:
    views = _tensors(function, dst, sources)
    views = [view.broadcast_to(views[0].shape) for view in views]
    for target, *pieces in repeat_forms(chip, function, views, lanes(chip, *views), mask):
        operands = tuple(pieces.pop(0) if isinstance(source, View) else source for source in sources)
        yield Masked(function, target, operands, *options, lanes=mask)  # type: ignore[misc]


def _tensors(function: str, dst: View, sources: tuple[Operand, ...]) -> list[View]:
    for source in sources:
        if not isinstance(source, View | Register | Immediate | int):
            raise error("input", f"an operand of {function} must be a tensor or a number, not {source!r}")
    return plain_rows(function, dst, *(source for source in sources if isinstance(source, View)))


def in_blocks(chip: Hardware, view: View) -> bool:
    """Whether a view's axes can be those of the chip: repeats, their blocks, and the elements of a block."""
    return (
        view.ndim == 3 and view.shape[2] == view.dtype.per_block and view.shape[1] * view.shape[2] <= lanes(chip, view)
    )


def repeat_forms(
    chip: Hardware, what: str, views: list[View], per_repeat: int, mask: Lanes | None, width: int = 1
) -> Iterator[list[View]]:
    """Cut operands so that their first axis counts repeats, and every element stays in its lane.

    The result comes first, and has one element for each `width` of the others. Parts with no active lane are left out.
    """
    if mask is not None and (given := mask if isinstance(mask, int) else len(mask)) > per_repeat:
        raise error("input", f"a repeat of this {what} has {per_repeat} lanes, but its mask is for {given}")
    for view in views:
        if view.shape[-1] > 1 and view.strides[-1] != 1:
            raise error("alignment", f"{what} needs the elements of each row of {view} to lie side by side")
    steps, last = [per_repeat // width] + [per_repeat] * (len(views) - 1), views[-1]
    pairs = list(zip(views, steps, strict=True))
    if not last.size:
        return
    if last.ndim == 1:
        whole = last.size // per_repeat
        strips = [[view[: whole * step].reshape(whole, step) for view, step in pairs]] if whole else []
        strips.append([view[whole * step :][None] for view, step in pairs])
    elif in_blocks(chip, last):
        strips = [views]
    else:
        strips = [
            [view[(*outer, slice(None), slice(n * step, min(n * step + step, view.shape[-1])))] for view, step in pairs]
            for outer in product(*map(range, last.shape[:-2]))
            for n in range(ceil_div(last.shape[-1], per_repeat))
        ]
    for strip in strips:
        if strip[-1].size and (mask is None or active(strip[-1], mask).any()):
            near = all(view.dtype.nbytes(view.strides[0]) <= MAX_REPEAT_STRIDE for view in strip)
            for rows in spans(len(strip[0]), chip.vector.max_repeats if near else 1):
                yield [view[rows] for view in strip]


def vector_barrier(chip: Hardware) -> list[Instruction]:
    return [Barrier("v")] if "v" in chip.sync.unordered_pipes else []


def plain_rows(what: str, *views: View) -> list[View]:
    for view in views:
        require_space(view, ("ub",), f"an operand of {what}")
        if view.layout != "nd":
            raise error("unsupported", f"{what} takes rows of elements, but {view} is in {view.layout.upper()} layout")
    return [view if view.ndim else view.reshape(1) for view in views]


def machine_forms(chip: Hardware, function: str, views: list[View]) -> Iterator[list[View]]:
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


def lower_copy(chip: Hardware, dst: View, src: View, *options: tuple[str, Any]) -> Iterator[Instruction]:
    kind = Drain if src.space == "l0c" else Copy
    settings = dict(options)
    within_ub = dst.space == src.space == "ub"
    mask = settings.pop("lanes", None) if within_ub else None
    if foreign := [name for name in settings if name not in kind.__dataclass_fields__]:
        raise error("input", f"a copy out of {src.space.upper()} does not take '{foreign[0]}'")
    if within_ub:
        if settings:
            raise error("input", f"a copy within UB does not take '{next(iter(settings))}'")
        call = "copy", dst, (src,)
        yield from lower_elementwise(chip, *call) if mask is None else lower_masked(chip, mask, *call)
        return
    dst, src = _same_shape(dst, src)
    if not dst.size:
        return
    pieces = _bursts(dst, src) if dst.layout == src.layout == "nd" else _matrices(dst, src)
    for target, source in pieces:
        # The chip's stride is a gap, so atomic rows that overlap each take an instruction.
        by_rows = settings.get("atomic") and target.ndim == 2 and source.layout == "nd" and overlaps_itself(target)
        for operands in zip(target, source, strict=True) if by_rows else [(target, source)]:
            yield kind(*operands, **settings)


def _same_shape(dst: View, src: View) -> tuple[View, View]:
    """Axes of extent 1 do not count, and a flat run of elements takes the other side's shape."""
    if dst.size == src.size:
        squeezed = [[extent for extent in view.shape if extent != 1] for view in (dst, src)]
        if dst.shape == src.shape:
            return dst, src
        if dst.layout == "nd" and (squeezed[0] == squeezed[1] or dst.ndim == 1):
            return dst.reshape(src.shape), src
        if src.layout == "nd" and (squeezed[0] == squeezed[1] or src.ndim == 1):
            return dst, src.reshape(dst.shape)
    raise error("input", f"cannot copy {src} to {dst}: their shapes differ")


def _bursts(dst: View, src: View) -> Iterator[tuple[View, View]]:
    order = sorted(range(dst.ndim), key=lambda axis: -(dst.strides[axis] or inf))
    dst, src = dst.transpose(*order), src.transpose(*order)
    shape, (dst_strides, src_strides) = merge_axes(dst.shape, [dst.strides, src.strides])
    dst, src = dst.as_strided(shape, dst_strides), src.as_strided(shape, src_strides)
    if len(shape) == 1:
        yield dst, src
        return
    # Run along the longest outer axis, which needs the fewest instructions.
    order = [*sorted(range(len(shape) - 1), key=shape.__getitem__), len(shape) - 1]
    dst, src = dst.transpose(*order), src.transpose(*order)
    for outer in product(*map(range, dst.shape[:-2])):
        for rows in spans(dst.shape[-2], MAX_BURSTS):
            yield dst[(*outer, rows)], src[(*outer, rows)]


def _matrices(dst: View, src: View) -> Iterator[tuple[View, View]]:
    for outer in product(*map(range, dst.shape[:-2])):
        target, source = dst[outer], src[outer]
        if not (src.space == "gm" and src.layout == "nd" and dst.layout in ("nz", "zn")):
            yield target, source
            continue
        axis = 0 if dst.layout == "nz" else 1
        for rows in spans(source.shape[axis], MAX_MATRIX_ROWS):
            index = (slice(None),) * axis + (rows,)
            yield target[index], source[index]


def lower_mmad(chip: Hardware, dst: View, a: View, b: View, accumulate: bool, *options: Any) -> list[Instruction]:
    for view, space in ((dst, "l0c"), (a, "l0a"), (b, "l0b")):
        require_space(view, (space,), "this operand of mmad")
    return [Mmad(dst, a, b, bool(accumulate), *options)] if a.size and b.size else []


def lower_side_load(
    chip: Hardware, kind: type[SideLoad], dst: View, src: View, side: View, *options: tuple[str, Any]
) -> list[Instruction]:
    return [kind(dst, src, side=side, **dict(options))]


def lower_im2col(chip: Hardware, dst: View, src: View, *geometry: Any) -> list[Instruction]:
    require_space(dst, ("l0a", "l0b"), "the target of im2col")
    return [ImageToColumns(dst, src, None, False, None, *geometry)] if dst.size else []
