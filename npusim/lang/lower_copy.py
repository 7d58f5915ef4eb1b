"""Copies of any shape, and the Cube's calls, as the chip's own instructions."""

from collections.abc import Iterator
from itertools import product
from typing import Any

from npusim.errors import error
from npusim.hardware.model import Hardware
from npusim.isa.cube import Mmad, SideLoad
from npusim.isa.instruction import Instruction, require_space
from npusim.isa.layouts import merge_axes, spans
from npusim.isa.transfer import Copy, Drain, ImageToColumns
from npusim.isa.views import View
from npusim.lang.lower_vector import lower_elementwise

MAX_BURSTS = 4095
MAX_MATRIX_ROWS = 16384
MAX_MATRIX_PITCH = 65535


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
