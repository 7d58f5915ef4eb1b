"""Ops that move tiles: to and from GM, and between the buffers of a core."""

from collections.abc import Iterator
from itertools import product
from math import prod
from typing import Any

import numpy as np

from npusim.dtypes import BLOCK
from npusim.errors import counted, error
from npusim.frontends.pto.cube_ops import PHASES, as_written, load_scales, record_packing
from npusim.frontends.pto.interpreter import Interpreter
from npusim.frontends.pto.syntax import Op
from npusim.frontends.pto.table import lowers
from npusim.frontends.pto.types import GM_LAYOUTS, MxScales, Number, Tile, Window, overlay
from npusim.isa.cube import MX_GROUP
from npusim.isa.layouts import FRACTAL, round_up
from npusim.isa.views import View, show_shape
from npusim.lang.scalars import Scalar

_RELU = ("no_relu", "normal_relu")
_OFFSET_SHIFT, _OFFSET_BITS = 37, 9
_TO_VECTOR_CORES = ("single_mode_vec0", "single_mode_vec1", "dual_mode_split_m", "dual_mode_split_n")


@lowers("tload", "tprefetch", layout=GM_LAYOUTS)
def load(run: Interpreter, op: Op, dst: Tile, src: Window) -> None:
    for on_chip, in_gm in _pieces(run, op, dst, src):
        run.core.copy(_typed_as(on_chip, in_gm), in_gm, pad=dst.pad_value if on_chip.space == "ub" else None)


@lowers(
    "tstore",
    keywords=("fp",),
    layout=GM_LAYOUTS,
    atomicType=("atomic_none", "atomic_add"),
    reluPreMode=_RELU,
    stPhase=tuple(PHASES),
)
def store(run: Interpreter, op: Op, dst: Window, src: Tile, scale: int | None = None) -> None:
    atomic = "add" if op.attributes.get("atomicType") == "atomic_add" else None
    if src.whole.space == "l0c":
        as_written(run, op, src.valid)
    for on_chip, in_gm in _pieces(run, op, src, dst):
        source = on_chip if on_chip.space == "l0c" else _typed_as(on_chip, in_gm)
        run.core.copy(in_gm, source, atomic=atomic, **_conversion(run, op, scale, source))


def _typed_as(view: View, other: View) -> View:
    """Loads and stores move bits, so types need only agree in width."""
    return (
        view.reinterpret(other.dtype) if view.dtype is not other.dtype and view.dtype.bits == other.dtype.bits else view
    )


def _conversion(run: Interpreter, op: Op, word: int | None, src: View) -> dict[str, Any]:
    """FixPipe's settings. Its parameter word holds an fp32 scale in the low half, and a signed offset above."""
    settings: dict[str, Any] = {"relu": op.attributes.get("reluPreMode") == "normal_relu"}
    settings["unit_flag"] = PHASES[op.attributes.get("stPhase", "unspecified")]
    for words in run.get(op.clauses.get("fp", [])):
        if not isinstance(words, Tile):
            raise error("input", f"the fp of {op.name} must be a tile")
        settings["scale"] = words.part(0, 0, 1, src.shape[1])[0]
    if word is not None:
        offset = (word >> _OFFSET_SHIFT) % 2**_OFFSET_BITS
        settings["offset"] = offset - 2**_OFFSET_BITS * (offset >> _OFFSET_BITS - 1)
        settings["scale"] = float(np.uint32(word % 2**32).view(np.float32))
    return settings


def _pieces(run: Interpreter, op: Op, tile: Tile, window: Window) -> Iterator[tuple[View, View]]:
    """The parts of a tile and of a window of GM that a load or a store joins. A window's leading axes count as rows."""
    if not tile.rows * tile.columns * prod(window.shape):
        return
    if window.layout == "nz" or (tile.whole.layout == "nz" and _has_fractals(window, tile.whole.fractal[1])):
        yield from _fractal_pieces(run, op, tile, window)
        return
    axes = list(zip(window.shape, window.strides, strict=True))
    long_axes = [axis for axis in axes if axis[0] > 1]
    if len(long_axes) == 1 and 1 in tile.whole.shape:  # a vector, whichever way it lies
        axes = [(1, 0), *long_axes] if tile.whole.shape[0] == 1 else [*long_axes, (1, 0)]
    *outer, (height, pitch) = [axis for axis in axes[:-1] if axis[0] > 1] or [(1, 0)]
    width, step = axes[-1]
    while outer and outer[-1][1] == height * pitch:
        height *= outer.pop()[0]
    total, columns = _extent(run, op, tile, (height * prod(extent for extent, _ in outer), width))
    if (excess := columns - width - window.margin) > 0 and len(window.shape) > 1 and width == window.shape[-1]:
        run.report(
            "bounds", f"{op.name} runs {counted(excess, 'column')} past the end of its tensor view's rows", "warning"
        )
    for plane, index in enumerate(product(*(range(extent) for extent, _ in outer))):
        rows = min(height, total - plane * height)
        if rows <= 0:
            return
        start = window.start.advanced(sum(at * stride for at, (_, stride) in zip(index, outer, strict=True)))
        in_gm = start.view((rows, columns), (pitch if rows > 1 else columns, step if columns > 1 else 1))
        on_chip = tile.part(plane * height, 0, rows, columns)
        along = 0 if tile.by_columns else 1
        if on_chip.layout == "nd" and in_gm.shape[along] > 1 and in_gm.strides[along] != 1:
            line = "column" if tile.by_columns else "row"
            raise error(
                "unsupported", f"{tile.whole} is stored by {line}s, so each {line} must be contiguous in GM too"
            )
        yield on_chip, in_gm


def _extent(run: Interpreter, op: Op, tile: Tile, view: tuple[int, int]) -> tuple[int, int]:
    """What moves. The library clamps nothing: it takes each extent from the tile's valid shape or from the view."""
    valid, storage = (tile.rows, tile.columns), tile.whole.shape
    if view == valid:
        return valid
    along, plain = 0 if tile.by_columns else 1, tile.whole.layout == "nd"
    by_view = (along == 1, along == 0) if plain else (op.name != "pto.tstore",) * 2
    rows, columns = moved = [view[axis] if by_view[axis] else valid[axis] for axis in (0, 1)]
    sizes = f"the view is {show_shape(view)}, but the valid part of {tile.whole} is {show_shape(valid)}"
    if any(size > room for size, room in zip(moved * 2, view + storage, strict=True)):
        outside = "view" if rows > view[0] or columns > view[1] else "tile"
        run.report("bounds", f"{sizes}. {op.name} moves {rows}×{columns} elements, and so leaves the {outside}")
    elif plain and moved[along] < view[along] and moved[1 - along] > 1 and not run.on_registers:
        run.report(
            "bounds", f"{sizes}. {op.name} skips only the view's gap after each line, so later lines are shifted"
        )
    elif op.name == "pto.tstore" and moved[1 - along] > valid[1 - along]:
        run.report("bounds", f"{sizes}. {op.name} stores {rows}×{columns} elements, valid or not", "warning")
    return min(rows, view[0], storage[0]), min(columns, view[1], storage[1])


def _has_fractals(window: Window, width: int) -> bool:
    """Whether a view of five axes has several columns of fractals. One alone lies as plain rows do."""
    return len(window.shape) == 5 and window.shape[4] == width and window.shape[0] * window.shape[1] > 1


def _fractal_pieces(run: Interpreter, op: Op, tile: Tile, window: Window) -> Iterator[tuple[View, View]]:
    """An NZ view [s0, s1, s2, s3, s4] has s2 × s3 rows, and s0 × s1 × s4 columns."""
    shape, strides, whole = window.shape, window.strides, tile.whole
    fractals = len(shape) == 5 and strides[3:] == (shape[4], 1) and (shape[2] == 1 or strides[2] == shape[3] * shape[4])
    if not fractals or whole.layout != "nz" or shape[4] != whole.fractal[1]:
        raise error("unsupported", f"a view of {show_shape(shape)} in NZ layout does not have the fractals of {whole}")
    view, width = (shape[2] * shape[3], shape[0] * shape[1] * shape[4]), shape[1] * shape[4]
    if tile.rows > view[0] or view[1] > whole.shape[1]:
        sizes = f"the NZ view is {show_shape(view)}, but the valid part of {whole} is {tile.rows}×{tile.columns}"
        raise error("bounds", f"{sizes}. {op.name} takes the rows from the tile and the columns from the view")
    for batch in range(shape[0]):
        start, on_chip = window.start.advanced(batch * strides[0]), tile.part(0, batch * width, tile.rows, width)
        if shape[4] == start.dtype.per_block:
            yield (
                on_chip,
                start.tensor.window(start.offset, on_chip.shape, (FRACTAL * shape[4], strides[1]), start.dtype, "nz"),
            )
            continue
        for block in range(shape[1]):  # L0C's fractals are wider than a block
            in_gm = start.advanced(block * strides[1]).view((tile.rows, shape[4]), (shape[4], 1))
            yield on_chip[:, block * shape[4] : (block + 1) * shape[4]], in_gm


def _on_blocks(view: View) -> bool:
    """Whether each run of a matrix starts on a block, as the vector unit needs."""
    steps = [stride for extent, stride in zip(view.shape, view.strides, strict=True) if extent > 1 and stride > 1]
    return not view.address % BLOCK and not any(view.dtype.nbytes(step) % BLOCK for step in steps)


def _head(view: View) -> int:
    """The columns before the first block boundary."""
    return min(view.shape[1], -view.address % BLOCK * 8 // view.dtype.bits)


def fill(run: Interpreter, dst: View, value: Number) -> None:
    """Fill rows that may start within a block. A chip that fills only words takes bytes in pairs."""
    if not dst.size:
        return
    start, end = _head(dst), dst.shape[1]
    in_pairs = dst.dtype.name.endswith("int8") and not run.has("fill", dst.dtype)
    end -= (end - start) % 2 * in_pairs
    if start < end and in_pairs:
        run.core.fill(dst[:, start:end].reinterpret("uint16"), byte_pair(value))
    elif start < end:
        run.core.fill(dst[:, start:end], value)
    if edges := [*range(start), *range(end, dst.shape[1])]:
        run.order("v", "s")
        for at in product(range(len(dst)), edges):
            run.core.store(dst[at], value)
        run.order("s", "v")


def byte_pair(value: Number) -> Number:
    return ((value if isinstance(value, Scalar) else int(value)) & 0xFF) * 0x101


def move(run: Interpreter, dst: View, src: View, **conversion: Any) -> None:
    """A copy on the chip. Within UB, what does not start on a block goes through the Scalar unit."""
    if dst.space != "ub" or src.space != "ub":
        run.core.copy(dst, src, **conversion)
        return
    if any(conversion.values()):
        raise error("unsupported", "only a move out of the accumulator can scale or apply ReLU")
    if not dst.size:
        return
    src = _typed_as(src, dst)
    if "nz" in (dst.layout, src.layout):
        for start in range(0, dst.shape[1], dst.dtype.per_block):
            move(run, *(_block_column(view, start) for view in (dst, src)))
        return
    if dst.strides[1] != 1 and src.strides[1] != 1 and dst.strides[0] == src.strides[0] == 1:
        dst, src = dst.T, src.T
    same_steps = all(a == b for a, b, extent in zip(dst.strides, src.strides, dst.shape, strict=True) if extent > 1)
    if same_steps and (dst.address, dst.dtype) == (src.address, src.dtype):
        return
    head = _head(dst) if dst.strides[1] == src.strides[1] == 1 else 0
    tails = [view[:, head:] for view in (dst, src)] if head < dst.shape[1] else []
    spread = dst.shape[1] == 1 < len(dst) and (dst.strides[0] == 1) != (src.strides[0] == 1)
    if tails and all(map(_on_blocks, tails)) and not spread:
        run.core.copy(*tails)
    else:
        head = dst.shape[1]
    if head:
        run.order("v", "s")
        for at in np.ndindex(len(dst), head):
            run.core.store(dst[at], run.core.load(src[at]))
        run.order("s", "v")


def _block_column(view: View, start: int) -> View:
    """One block of each row, as plain rows."""
    part = view[:, start : min(start + view.dtype.per_block, view.shape[1])]
    return part.as_strided(part.shape, (view.dtype.per_block, 1)) if view.layout == "nz" else part


def drain_to_vector_cores(run: Interpreter, dst: View, src: View, mode: str, **conversion: Any) -> None:
    """From L0C to the first or second vector core's UB, or half to each."""
    rows, columns = (extent // 2 for extent in src.shape)
    if mode.startswith("single"):
        parts = {int(mode[-1]): src}
    else:
        parts = dict(enumerate((src[:rows], src[rows:]) if mode[-1] == "m" else (src[:, :columns], src[:, columns:])))
    for peer, part in parts.items():
        target = dst[: part.shape[0], : part.shape[1]]
        run.core.copy(target, part, peer=None if run.core.chip.coupled else peer, **conversion)


def _move_part(run: Interpreter, op: Op, dst: Tile, at: tuple[int, int], src: View, word: int | None) -> None:
    conversion, space = _conversion(run, op, word, src), dst.whole.space
    if src.space == "l0c" and space == "ub":
        mode = op.attributes.get("accToVecMode", _TO_VECTOR_CORES[0])
        drain_to_vector_cores(run, dst.whole[at[0] :, at[1] :], src, mode, **conversion)
        return
    target = dst.part(*at, *src.shape)
    if space == "l0a" and src.layout == "nd" and len(src) == 1:  # for the matrix-vector mode
        target = overlay(target, src.shape, layout="row")
    elif src.dtype.bits == 8 and (space, src.layout) in (("l0b", "nz"), ("l0a", "zn" if run.on_registers else "")):
        # The library packs bytes whenever it transposes them.
        dst.compact, target = True, overlay(target, src.shape)
    move(run, target, src, **conversion)
    record_packing(run, target)


@lowers("tmov", keywords=("fp",), reluPreMode=_RELU, accToVecMode=_TO_VECTOR_CORES, stPhase=tuple(PHASES))
def move_tile(run: Interpreter, op: Op, dst: Tile | MxScales, src: Tile, scale: int | None = None) -> None:
    if isinstance(dst, MxScales):
        load_scales(run, dst, src.valid)
        return
    split = op.attributes.get("accToVecMode", "").startswith("dual")
    shape = src.valid.shape if split else (min(dst.rows, src.rows), min(dst.columns, src.columns))
    _move_part(run, op, dst, (0, 0), _source(run, op, src).part(0, 0, *_with_whole_groups(run, dst, shape)), scale)


@lowers("textract", keywords=("fp",), reluPreMode=_RELU, accToVecMode=_TO_VECTOR_CORES[:2])
def extract(
    run: Interpreter, op: Op, dst: Tile | MxScales, src: Tile, row: int, column: int, scale: int | None = None
) -> None:
    if isinstance(dst, MxScales):
        load_scales(run, dst, src.part(row, column, *dst.shape))
    else:
        shape = _with_whole_groups(run, dst, (dst.rows, dst.columns))
        _move_part(run, op, dst, (0, 0), _source(run, op, src).part(row, column, *shape), scale)


@lowers("tinsert", keywords=("fp",), reluPreMode=_RELU, accToVecMode=_TO_VECTOR_CORES)
def insert(run: Interpreter, op: Op, dst: Tile, src: Tile, row: int, column: int, scale: int | None = None) -> None:
    _move_part(run, op, dst, (row, column), _source(run, op, src).valid, scale)


def _with_whole_groups(run: Interpreter, dst: Tile, shape: tuple[int, ...]) -> list[int]:
    """A product with MX scales reads k in whole pairs of groups, so its operands bring their padding along."""
    extents, whole = list(shape), dst.whole
    if whole.space in ("l0a", "l0b") and whole.dtype.name.startswith("fp8") and run.setup.analysis.has_mx:
        k = int(whole.space == "l0a")
        extents[k] = min(round_up(extents[k], 2 * MX_GROUP), whole.shape[k])
    return extents


def _source(run: Interpreter, op: Op, tile: Tile) -> Tile:
    if tile.whole.space == "l0c":
        as_written(run, op, tile.valid)
    return tile


@lowers("tconcat")
def concatenate(run: Interpreter, op: Op, dst: Tile, left: Tile, right: Tile) -> None:
    for start, src in ((0, left), (left.columns, right)):
        move(run, dst.part(0, start, dst.rows, src.columns), src.part(0, 0, dst.rows, src.columns))
