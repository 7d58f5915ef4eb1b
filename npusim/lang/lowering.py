"""Calls on tiles of any shape, as the chip's own instructions."""

from collections.abc import Iterator
from itertools import product
from typing import Any

from npusim.dtypes import BLOCK
from npusim.errors import error
from npusim.hardware.model import Hardware
from npusim.isa.cube import Mmad, SideLoad
from npusim.isa.instruction import Immediate, Instruction, Operand, Register, require_scalar, require_space
from npusim.isa.layouts import ceil_div, merge_axes, round_up, spans
from npusim.isa.shuffle import Broadcast, Gather, Iota, Reduce, Transpose, rows_are_blocks, transpose_block
from npusim.isa.sync import Barrier
from npusim.isa.transfer import Copy, Drain, ImageToColumns
from npusim.isa.vector import Elementwise, lanes
from npusim.isa.views import View, show_shape

MAX_REPEAT_STRIDE = 255 * BLOCK
MAX_BURSTS = 4095
MAX_MATRIX_ROWS = 16384
MAX_MATRIX_PITCH = 65535
MAX_ROW_STRIDE = 65535 * BLOCK
_COMBINE = {"sum": "add", "max": "max", "min": "min"}


def lower_elementwise(
    chip: Hardware, function: str, dst: View, sources: tuple[Operand, ...], *options: Any
) -> Iterator[Instruction]:
    for source in sources:
        if not isinstance(source, View | Register | Immediate):
            raise error("input", f"an operand of {function} must be a tensor or a number, not {source!r}")
    views = _plain_rows(function, dst, *(source for source in sources if isinstance(source, View)))
    if not dst.size:
        return
    for target, *pieces in _machine_forms(chip, function, views):
        operands = tuple(pieces.pop(0) if isinstance(source, View) else source for source in sources)
        yield Elementwise(function, target, operands, *options)


def _plain_rows(what: str, *views: View) -> list[View]:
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
    dst, src = _plain_rows("broadcast", dst, src)
    block = dst.dtype.per_block
    if dst.size != src.size * block:
        raise error("input", f"broadcast fills a block from each value, so {src} needs {src.size}×{block}, not {dst}")
    dst, src = dst.reshape(-1, block), src.reshape(-1)
    # Each instruction's sources start on a block, however few repeats the chip allows.
    most = max(block, chip.vector.max_repeats // block * block * (chip.vector.bytes_per_repeat // BLOCK))
    for rows in spans(len(src), most):
        yield Broadcast(dst[rows], src[rows])


def lower_transpose(chip: Hardware, dst: View, src: View) -> Iterator[Instruction]:
    dst, src = _plain_rows("transpose", dst, src)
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
    dst, src, indices = _plain_rows("gather", dst, src, indices)
    if indices.shape != dst.shape or indices.dtype.is_float:
        raise error("input", f"gather needs one integer index for each element of {dst}, not {indices}")
    if dst.size:
        yield from (Gather(target, src, where) for target, where in _machine_forms(chip, "gather", [dst, indices]))


def lower_iota(chip: Hardware, dst: View, start: Register | Immediate, step: Immediate) -> Iterator[Instruction]:
    require_scalar(start, "the start of iota")
    if not isinstance(step, Immediate):
        raise error("input", f"the step of iota must be a number, not {step!r}")
    dst = _plain_rows("iota", dst)[0].reshape(-1)
    parts = spans(dst.size, chip.vector.max_repeats * lanes(chip, dst))
    if isinstance(start, Register) and len(parts) > 1:
        raise error("unsupported", f"an iota that starts from a register fills at most {parts[0].stop} elements")
    for part in parts:
        yield Iota(dst[part], start, step, part.start)


def lower_copy(chip: Hardware, dst: View, src: View, *options: tuple[str, Any]) -> Iterator[Instruction]:
    kind = Drain if src.space == "l0c" else Copy
    settings = dict(options)
    if foreign := [name for name in settings if name not in kind.__dataclass_fields__]:
        raise error("input", f"a copy out of {src.space.upper()} does not take '{foreign[0]}'")
    if dst.space == src.space == "ub":
        if settings:
            raise error("input", f"a copy within UB does not take '{next(iter(settings))}'")
        yield from lower_elementwise(chip, "copy", dst, (src,))
        return
    dst, src = _same_shape(dst, src)
    if not dst.size:
        return
    pieces = _bursts(dst, src) if dst.layout == src.layout == "nd" else _matrices(dst, src)
    for target, source in pieces:
        yield kind(target, source, **settings)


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
    order = sorted(range(dst.ndim), key=lambda axis: -dst.strides[axis])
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
        for rows in spans(source.shape[axis], MAX_MATRIX_ROWS if source.strides[axis] <= MAX_MATRIX_PITCH else 1):
            index = (slice(None),) * axis + (rows,)
            yield target[index], source[index]


def lower_mmad(chip: Hardware, dst: View, a: View, b: View, accumulate: bool, *options: Any) -> list[Instruction]:
    for view, space in ((dst, "l0c"), (a, "l0a"), (b, "l0b")):
        require_space(view, (space,), "this operand of mmad")
    return [Mmad(dst, a, b, bool(accumulate), *options)] if a.size and b.size else []


def lower_side_load(chip: Hardware, kind: type[SideLoad], dst: View, src: View, side: View) -> list[Instruction]:
    return [kind(dst, src, side=side)]


def lower_im2col(chip: Hardware, dst: View, src: View, *geometry: Any) -> list[Instruction]:
    require_space(dst, ("l0a", "l0b"), "the target of im2col")
    return [ImageToColumns(dst, src, None, False, None, *geometry)] if dst.size else []


def lower_reduce(
    chip: Hardware, function: str, dst: View, src: View, scratch: View | None, axis: int = -1
) -> list[Instruction]:
    """Reducing a whole repeat is slow, so long rows are first folded in half, or reduced block by block."""
    what = f"reduce_{function}"
    dst, src, *spare = _plain_rows(what, dst, src, *([] if scratch is None else [scratch]))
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
