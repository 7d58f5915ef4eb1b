"""Broadcast, transpose, iota, gathers, scatter and sorting on tiles of any shape, as the chip's own instructions."""

from collections.abc import Iterator
from itertools import pairwise, product

from npusim.dtypes import BLOCK
from npusim.errors import error
from npusim.hardware.model import Hardware
from npusim.isa.instruction import Immediate, Instruction, Register, require_scalar
from npusim.isa.layouts import merge_axes, round_up, spans
from npusim.isa.shuffle import (
    PATTERNS,
    Broadcast,
    Gather,
    GatherBlocks,
    GatherMask,
    Iota,
    Scatter,
    Transpose,
    transpose_block,
)
from npusim.isa.sort import GROUP, Merge, Sort, per_record
from npusim.isa.vector import lanes
from npusim.isa.views import View, show_shape
from npusim.lang.lowering import in_blocks, machine_forms, one_pass, plain_rows, vector_barrier

MAX_MERGED = 4095


@one_pass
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


@one_pass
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


def _indexed(chip: Hardware, what: str, walked: View, indices: View) -> list[list[View]]:
    if indices.shape != walked.shape or indices.dtype.is_float:
        raise error("input", f"{what} needs one integer index for each element of {walked}, not {indices}")
    return list(machine_forms(chip, what, [walked, indices])) if walked.size else []


@one_pass
def lower_gather(chip: Hardware, dst: View, src: View, indices: View, in_bytes: bool) -> Iterator[Instruction]:
    dst, src, indices = plain_rows("gather", dst, src, indices)
    for target, where in _indexed(chip, "gather", dst, indices):
        yield Gather(target, _run("gather", src) if in_bytes else src, where, in_bytes)


@one_pass
def lower_gather_blocks(chip: Hardware, dst: View, src: View, indices: View, in_bytes: bool) -> Iterator[Instruction]:
    dst, src, indices = plain_rows("gather_blocks", dst, src, indices)
    block, per_repeat = dst.dtype.per_block, chip.vector.bytes_per_repeat // BLOCK
    if dst.size != indices.size * block or indices.dtype.is_float:
        raise error("input", f"gather_blocks needs one integer index for each 32 bytes of {dst}, not {indices}")
    src, indices = _run("gather_blocks", src), _run("gather_blocks", indices)
    dst, per_step = (dst, dst.shape[1]) if in_blocks(chip, dst) else (dst.reshape(-1, block), 1)
    for part in spans(len(dst), chip.vector.max_repeats * (per_repeat if dst.ndim == 2 else 1)):
        yield GatherBlocks(dst[part], src, indices[part.start * per_step : part.stop * per_step], in_bytes)


@one_pass
def lower_scatter(chip: Hardware, dst: View, src: View, indices: View, in_bytes: bool) -> Iterator[Instruction]:
    dst, src, indices = plain_rows("scatter", dst, src, indices)
    for number, (source, where) in enumerate(_indexed(chip, "scatter", src, indices)):
        yield from vector_barrier(chip) if number else ()
        yield Scatter(_run("scatter", dst) if in_bytes else dst, source, where, in_bytes)


def _is_run(view: View) -> bool:
    return len(merge_axes(view.shape, [view.strides])[0]) == 1


def _run(what: str, view: View) -> View:
    if not _is_run(view):
        raise error("input", f"{what} needs the elements of {view} to lie side by side")
    return view.as_strided((view.size,), (1,))


def _runs(what: str, *views: View) -> Iterator[list[View]]:
    """Operands that differ only in their last axis, as flat runs: whole if they all lie side by side, else by rows."""
    whole = all(map(_is_run, views))
    for index in [()] if whole else product(*map(range, views[0].shape[:-1])):
        yield [_run(what, view[index]) for view in views]


@one_pass
def lower_gather_mask(chip: Hardware, dst: View, src: View, mask: View | tuple[int, ...]) -> Iterator[Instruction]:
    dst, src = plain_rows("gather_mask", dst, src)
    if not src.size:
        return
    _run("gather_mask", src[(0,) * (src.ndim - 1)])
    if isinstance(mask, View):
        if plain_rows("gather_mask", mask)[0].dtype.name != "bit":
            raise error("input", f"the mask of gather_mask must be a tensor of type 'bit', not {mask}")
        rows = _as_rows(chip, src)
        mask = mask.broadcast_to((len(rows), rows.size // len(rows)))
        yield GatherMask(_run("gather_mask", dst), rows, mask)
        return
    if mask not in PATTERNS:
        raise error("input", f"gather_mask has the patterns {', '.join(map(str, PATTERNS))}, but not {mask}")
    chosen = src[..., mask.index(1) :: len(mask)]
    if dst.size < chosen.size or not (_is_run(dst) or dst.shape == chosen.shape):
        raise error("input", f"gather_mask chooses {show_shape(chosen.shape)} of {src}, which does not fit {dst}")
    if not chosen.size:
        return
    if _is_run(dst):
        yield GatherMask(_run("gather_mask", dst)[: chosen.size], _as_rows(chip, src), mask)
    else:
        for index in product(*map(range, src.shape[:-1])):
            yield GatherMask(_run("gather_mask", dst[index]), src[index][None], mask)


def _as_rows(chip: Hardware, src: View) -> View:
    return src if in_blocks(chip, src) else src.reshape(-1, src.shape[-1])


def _require_scores(what: str, view: View) -> None:
    if view.dtype.bits not in (16, 32):
        raise error("unsupported", f"{what} takes scores of 16 or 32 bits, not {view}")


@one_pass
def lower_sort(chip: Hardware, dst: View, src: View, indices: View) -> Iterator[Instruction]:
    dst, src, indices = plain_rows("sort", dst, src, indices)
    _require_scores("sort", src)
    if indices.dtype.is_float or indices.dtype.bits != 32:
        raise error("input", f"sort needs indices of type int32 or uint32, not {indices}")
    if src.shape[-1] % GROUP:
        raise error("input", f"sort takes {GROUP} scores at a time, unlike {src}. Pad its rows with minus infinity")
    width = per_record(src)
    shape = (*src.shape[:-1], src.shape[-1] * width)
    if dst.size != src.size * width:
        raise error("input", f"sort gives 8 bytes for each score of {src}, so it needs {show_shape(shape)}, not {dst}")
    for records, scores, labels in _runs("sort", dst.reshape(shape), src, indices.broadcast_to(src.shape)):
        for part in spans(scores.size, chip.vector.max_repeats * GROUP):
            yield Sort(records[part.start * width : part.stop * width], scores[part], labels[part])


@one_pass
def lower_merge(chip: Hardware, dst: View, sources: tuple[View, ...], until_empty: bool) -> Iterator[Instruction]:
    dst, *lists = (view[None] if view.ndim == 1 else view for view in plain_rows("merge", dst, *sources))
    _require_scores("merge", dst)
    width, total = per_record(dst), sum(view.shape[-1] for view in lists)
    for view in (dst, *lists):
        if view.ndim > 2 or len(view) != len(dst) or (view.size and not _is_run(view[0])):
            raise error("input", f"merge takes flat lists, or as many rows of each as {dst} has, not {view}")
    for view in lists:
        if view.shape[1] % width or view.shape[1] > MAX_MERGED * width:
            raise error("input", f"a list to merge has up to {MAX_MERGED} whole records of 8 bytes, unlike {view}")
    if dst.shape[1] < total:
        raise error("input", f"the merged lists have {total} elements, which do not fit {dst}")
    if until_empty and len(dst) > 1:
        raise error("input", f"merge with until_empty takes flat lists, not the rows of {dst}")
    dst, nbytes = dst[:, :total], dst.dtype.nbytes(total)
    # The chip repeats a merge only over four equal lists that follow each other.
    in_turn = [b.address - a.address for a, b in pairwise(lists)] == [nbytes // 4] * 3
    repeats = in_turn and all(v.shape == lists[0].shape and v.strides[0] == dst.strides[0] == total for v in lists)
    for rows in spans(len(dst), chip.vector.max_repeats if repeats else 1) if total else ():
        parts = {name: view[rows] for name, view in zip("abcd", lists, strict=False)}
        yield Merge(dst[rows], until_empty=until_empty, **parts)
