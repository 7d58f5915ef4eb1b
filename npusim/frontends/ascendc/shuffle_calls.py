"""The vector calls that move values between lanes: broadcasts, gathers, transposes and sorting."""

from itertools import pairwise
from typing import Any

from npusim.dtypes import BLOCK
from npusim.errors import error
from npusim.frontends.ascendc.kernel import Kernel
from npusim.frontends.ascendc.lanes import BLOCKS, Strided, masked, per_repeat
from npusim.frontends.ascendc.table import Operand, Params, call, lacks
from npusim.isa.layouts import FRACTAL, spans
from npusim.isa.shuffle import PATTERNS
from npusim.isa.views import View

RECORD_BITS = 64
SORTED_AT_ONCE = 32
MOST_MERGED = 4


@call("Brcb", "L L u8 BrcbRepeatParams")
def broadcast(kernel: Kernel, dst: Operand, src: Operand, repeats: int, params: Params) -> None:
    kernel.core.scalar_work("call")
    if not params.dstBlkStride:
        kernel.note("input", "Brcb is undefined with a dstBlkStride of 0. Give it 1, as npusim takes it")
    width, block, repeat = dst.dtype.per_block, params.dstBlkStride or 1, params.dstRepStride
    if repeats == 1 or repeat == BLOCKS * block:
        return kernel.core.broadcast(dst.rows(repeats * BLOCKS, width, block * width), src.flat(repeats * BLOCKS))
    for number in range(repeats):
        kernel.core.broadcast(
            dst.past(blocks=number * repeat).rows(BLOCKS, width, block * width), src.past(number * BLOCKS).flat(BLOCKS)
        )
    return None


def _table(src: Operand, base: int, dst: Operand) -> View:
    """All that offsets may reach: the rest of the source's buffer, up to a result that shares it."""
    if base % src.dtype.nbytes(1):
        raise error(
            "alignment", f"Gather's srcBaseAddr counts bytes, and {base} is not a multiple of {src.dtype.nbytes(1)}"
        )
    table = src.of("uint8").past(base).of(src.dtype)
    ahead = (dst.offset - table.offset) * 8 // src.dtype.bits if dst.tensor is src.tensor else 0
    return table.flat(ahead if ahead > 0 else table.room)


@call("Gather", "L L L u32 u32", "L L L u32 mask i32 u16")
def gather(kernel: Kernel, dst: Operand, src: Operand, offsets: Operand, base: int, *extent: Any) -> None:
    kernel.core.scalar_work("call")
    pairs = [(dst.flat(extent[0]), offsets.flat(extent[0]))] if len(extent) == 1 else []
    for [view], lanes, first in () if pairs else masked(kernel, extent[0], extent[1], [Strided(dst, 1, extent[2])]):
        if isinstance(lanes, tuple):
            raise lacks("Gather with gaps in its mask")
        pairs.append((view, offsets.past(first * per_repeat(dst)).view(view.shape, (per_repeat(dst), 1))))
    for view, indices in pairs:
        kernel.core.gather(view, _table(src, base, dst), indices, in_bytes=True)


@call("Gatherb", "L L L u8 GatherRepeatParams")
def gather_blocks(kernel: Kernel, dst: Operand, src: Operand, offsets: Operand, repeats: int, params: Params) -> None:
    kernel.core.scalar_work("call")
    width = dst.dtype.per_block
    blocks = dst.view((repeats, BLOCKS, width), (params.dstRepStride * width, (params.dstBlkStride or 1) * width, 1))
    kernel.core.gather_blocks(blocks, _table(src, 0, dst), offsets.rows(repeats, BLOCKS), in_bytes=True)


@call("GatherMask", "L L any n u32 GatherMaskParams", live=True)
def gather_mask(
    kernel: Kernel, dst: Operand, src: Operand, pattern: Any, counts: bool, mask: int, params: Params
) -> int:
    """With `counts`, each repeat takes `mask` elements."""
    kernel.core.scalar_work("call")
    kernel.set(counts=False)
    width, length, repeats = src.dtype.per_block, mask if counts else per_repeat(src), params.repeatTimes
    if not length * repeats:
        return 0
    if params.src0BlockStride == 1 or length <= width:
        rows = src.rows(repeats, length, params.src0RepeatStride * width)
    elif length % width == 0 and length <= per_repeat(src):
        rows = src.view(
            (repeats, length // width, width), (params.src0RepeatStride * width, params.src0BlockStride * width, 1)
        )
    else:
        raise lacks("GatherMask of part of a repeat, or of more, with a block stride other than 1")
    if isinstance(pattern, Operand):
        bits = pattern.of("bit").rows(repeats, length, params.src1RepeatStride * BLOCK * 8)
        kernel.core.gather_mask(dst.flat(min(rows.size, dst.room)), rows, bits)
        return int(kernel.core.vector_count())
    if pattern not in range(1, len(PATTERNS) + 1):
        raise lacks(f"GatherMask with the pattern {pattern}")
    chosen = PATTERNS[pattern - 1]
    kept = repeats * len(range(chosen.index(1), length, len(chosen)))
    kernel.core.gather_mask(dst.flat(kept), rows, chosen)
    return kept


@call("Transpose", "L L")
def transpose(kernel: Kernel, dst: Operand, src: Operand) -> None:
    if src.dtype.bits != 16:
        raise error("unsupported", f"Transpose turns 16×16 elements of two bytes, not of {src.dtype}")
    kernel.core.scalar_work("call")
    kernel.core.transpose(dst.of("uint16").rows(FRACTAL, FRACTAL), src.of("uint16").rows(FRACTAL, FRACTAL))


def _spaced(kernel: Kernel, items: list[Any], group: int) -> tuple[Operand, int, int]:
    """A list of blocks as its first, the elements between its groups, and those between the members of a group."""
    if not isinstance(items[0], Operand):
        dtype = next(each for each in kernel.templates if isinstance(each, str))
        items = [kernel.operand_at("ub", each % 2**32, dtype) for each in items]
    addresses = [each.tensor.addr + each.offset for each in items]
    steps = {b - a for a, b in pairwise(addresses[::group])}
    inner = {b - a for start in range(0, len(items), group) for a, b in pairwise(addresses[start : start + group])} or {
        0
    }
    if len(items) != FRACTAL or len(steps) > 1 or len(inner) > 1 or min(*steps, *inner) < 0:
        raise lacks("TransDataTo5HD with lists whose blocks are not evenly spaced")
    return items[0], *(each.pop() * 8 // items[0].dtype.bits for each in (steps, inner))


@call("TransDataTo5HD", "list list TransDataTo5HDParams")
def transpose_blocks(kernel: Kernel, targets: list[Any], sources: list[Any], params: Params) -> None:
    """Each repeat turns 16 blocks. For four-byte types, two blocks of the result's list make one of its rows."""
    kernel.core.scalar_work("call")
    src, pitch, _ = _spaced(kernel, sources, 1)
    width, repeats = src.dtype.per_block, params.repeatTimes
    dst, new_pitch, second = _spaced(kernel, targets, max(1, FRACTAL // width))
    if width > FRACTAL or second not in (0, width):
        raise lacks("TransDataTo5HD of bytes, or with the halves of a row apart")
    step, new_step = params.srcRepStride * width, params.dstRepStride * width
    if repeats > 1 and (step, new_step) == (width, width * new_pitch):
        return kernel.core.transpose(
            dst.rows(repeats * width, FRACTAL, new_pitch), src.rows(FRACTAL, repeats * width, pitch)
        )
    if repeats > 1 and (step, new_step) == (FRACTAL * pitch, FRACTAL):
        return kernel.core.transpose(
            dst.rows(width, repeats * FRACTAL, new_pitch), src.rows(repeats * FRACTAL, width, pitch)
        )
    for number in range(repeats) if repeats != 1 else [1]:  # a single repeat starts one stride on
        source = src.past(number * step).rows(FRACTAL, width, pitch)
        kernel.core.transpose(dst.past(number * new_step).rows(width, FRACTAL, new_pitch), source)
    return None


@call("TransDataTo5HD", "L L TransDataTo5HDParams", live=True)
def transpose_listed(kernel: Kernel, targets: Operand, sources: Operand, params: Params) -> None:
    to, source = ([kernel.value_of(element) for element in each.flat(FRACTAL)] for each in (targets, sources))
    transpose_blocks(kernel, to, source, params)


def records(operand: Operand, count: int, first: int = 0) -> View:
    width = RECORD_BITS // operand.dtype.bits
    return operand.past(first * width).flat(count * width)


@call("Sort32", "L L L i32")
def sort_groups(kernel: Kernel, dst: Operand, scores: Operand, indices: Operand, repeats: int) -> None:
    kernel.core.scalar_work("call")
    count = repeats * SORTED_AT_ONCE
    kernel.core.sort(records(dst, count), scores.flat(count), indices.flat(count))


@call("Sort", "L L L L i32")
def sort(kernel: Kernel, dst: Operand, scores: Operand, indices: Operand, spare: Operand, repeats: int) -> None:
    [fully] = kernel.switches(False)
    if not fully:
        return sort_groups(kernel, dst, scores, indices, repeats)
    return sort_all(kernel, dst, scores, indices, spare.of(dst.dtype), repeats * SORTED_AT_ONCE)


def sort_all(kernel: Kernel, dst: Operand, scores: Operand, indices: Operand, spare: Operand, count: int) -> None:
    """Sort groups, and merge four at a time, to and fro so as to end in `dst`."""
    lengths = [SORTED_AT_ONCE * MOST_MERGED**level for level in range(8) if SORTED_AT_ONCE * MOST_MERGED**level < count]
    in_place = any(each.tensor is spare.tensor and each.offset == spare.offset for each in (scores, indices))
    moves = len(lengths) % 2 and in_place
    source, target = (spare, dst) if len(lengths) % 2 and not moves else (dst, spare)
    sort_groups(kernel, source, scores, indices, count // SORTED_AT_ONCE)
    for length in lengths:
        for group in spans(count, MOST_MERGED * length):
            size = group.stop - group.start
            lists = [records(source, part.stop - part.start, group.start + part.start) for part in spans(size, length)]
            (kernel.core.merge if len(lists) > 1 else kernel.core.copy)(records(target, size, group.start), *lists)
        source, target = target, source
    if moves:
        kernel.core.copy(records(dst, count), records(spare, count))


@call("MrgSort", "L MrgSortSrcList MrgSort4Info")
def merge(kernel: Kernel, dst: Operand, lists: Params, info: Params) -> None:
    kernel.core.scalar_work("call")
    valid = [at for at in range(MOST_MERGED) if info.validBit >> at & 1]
    if len(valid) < 2:
        raise lacks(f"MrgSort with validBit {info.validBit}")
    width, lengths = RECORD_BITS // dst.dtype.bits, [info.elementLengths[at] for at in valid]
    total, sources = sum(lengths) * width, [getattr(lists, f"src{at + 1}") for at in valid]
    views = [each.rows(info.repeatTimes, length * width, total) for each, length in zip(sources, lengths, strict=True)]
    kernel.core.merge(dst.rows(info.repeatTimes, total), *views, until_empty=bool(info.ifExhaustedSuspension))
    kernel.set(merged=(*lengths, 0, 0) if not info.ifExhaustedSuspension else None)


@call("GetMrgSortResult", "n", live=True)
def merged(kernel: Kernel, which: int) -> int:
    return lengths[which] if (lengths := kernel.get("merged")) else int(kernel.core.vector_count(which))


@call("Extract", "L L L i32")
def extract(kernel: Kernel, scores: Operand, indices: Operand, src: Operand, repeats: int) -> None:
    split_records(kernel, scores, indices, src, repeats * SORTED_AT_ONCE)


def split_records(kernel: Kernel, scores: Operand, indices: Operand, src: Operand, count: int) -> None:
    kernel.core.gather_mask(scores.flat(count), records(src, count), (1, 0, 0, 0)[: RECORD_BITS // src.dtype.bits])
    kernel.core.gather_mask(indices.flat(count), records(src.of(indices.dtype), count), (0, 1))
