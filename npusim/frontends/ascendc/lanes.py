"""How a vector call's mask, repeats and strides choose the elements of its operands."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from npusim.errors import error
from npusim.frontends.ascendc.kernel import ALL_LANES, Kernel
from npusim.frontends.ascendc.table import Operand, call, lacks
from npusim.isa.views import View

BLOCKS = 8
"""In a repeat."""
MAX_REPEATS = 255


class Strided(NamedTuple):
    """An operand with its strides, in blocks. Without one between repeats, they follow each other."""

    operand: Operand
    block: int = 1
    repeat: int | None = None


class Part(NamedTuple):
    """What one instruction works on: its operands' views, their lane mask, and the number of its first repeat."""

    views: list[View]
    lanes: int | tuple[int, ...] | None
    first: int = 0


def per_repeat(*operands: Operand) -> int:
    return BLOCKS * min(each.dtype.per_block for each in operands)


@call("SetMaskCount SetMaskNorm set_mask_count set_mask_norm")
def set_mask_mode(kernel: Kernel) -> None:
    kernel.set(counts="count" in kernel.word.lower())


@call("ResetMask")
def reset_mask(kernel: Kernel) -> None:
    kernel.set(mask=ALL_LANES)


@call("SetVectorMask set_vector_mask", "u64 u64?")
def set_vector_mask(kernel: Kernel, first: int, low: int | None) -> None:
    [counts] = kernel.switches(False)
    if low is None and counts:
        kernel.set(mask=first)
    else:
        set_mask(kernel, first if low is None else [low, first])


def set_mask(kernel: Kernel, mask: Any) -> None:
    if isinstance(mask, list):
        low, high = (int(word) % 2**64 for word in [*mask, 0, 0][:2])
        kernel.set(mask=high << 64 | low)
    else:
        kernel.set(mask=int(mask) % 2**64 if kernel.registers.counts else 2 ** min(int(mask) % 2**64, 128) - 1)


def counted(kernel: Kernel, count: int, operands: Sequence[Operand]) -> list[Part]:
    """The first so many elements. Such a call leaves the mask at its default."""
    if not kernel.switches(True)[0]:
        return list(masked(kernel, None, 1, [Strided(each) for each in operands]))
    if count < 0:
        raise error("bounds", f"{kernel.word} is given the negative count {count}")
    kernel.set(counts=False, mask=ALL_LANES)
    return [Part([each.flat(count) for each in operands], None)] if count else []


def masked(
    kernel: Kernel, mask: Any, repeats: int, operands: Sequence[Strided], most: int = MAX_REPEATS
) -> Iterator[Part]:
    """The masked lanes of so many repeats. The call's own mask counts unless its `isSetMask` is false."""
    if mask is not None and kernel.switches(True)[0]:
        set_mask(kernel, mask)
    lanes, bits = per_repeat(*(each.operand for each in operands)), kernel.registers.mask
    if isinstance(mask, int) and mask > lanes and not kernel.registers.counts and kernel.switches(True)[0]:
        kernel.note("bounds", f"{kernel.word} is given the mask {mask}, but each repeat takes only {lanes} elements")
    if kernel.registers.counts:
        whole, rest = divmod(bits % 2**64, lanes)
        jobs = [(0, whole, 2**lanes - 1), (whole, 1, 2**rest - 1)]
    elif not 0 <= repeats <= most:
        problem = f"{kernel.word} is given {repeats} repeats, but the chip counts at most {most}"
        raise error("bounds", f"{problem}, and would run {repeats % (most + 1)}. Split the call")
    else:
        jobs = [(0, repeats, (bits | bits << 128) % 2**lanes)]
    for first, count, chosen in jobs:
        if count and chosen:
            yield repeated(kernel, operands, first, count, chosen)


def repeated(kernel: Kernel, operands: Sequence[Strided], first: int, count: int, chosen: int) -> Part:
    lanes, used, views = per_repeat(*(each.operand for each in operands)), chosen.bit_length(), []
    in_rows = all(each.block == 1 or used <= each.operand.dtype.per_block for each in operands)
    if not in_rows and len({each.operand.dtype.bits for each in operands}) > 1:
        raise lacks(f"{kernel.word} between types of different widths, with block strides other than 1")
    for operand, block, repeat in operands:
        width = operand.dtype.per_block
        pitch = lanes if repeat is None else repeat * width
        start = operand.past(first * pitch)
        if in_rows:
            views.append(start.rows(count, used, pitch))
        else:
            views.append(start.view((count, -(-used // width), width), (pitch, block * width, 1)))
    if chosen & (chosen + 1):
        return Part(views, tuple(chosen >> lane & 1 for lane in range(used)), first)
    return Part(views, None if in_rows and (used == lanes or count == 1) else used, first)
