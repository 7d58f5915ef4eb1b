"""DataCopy and DataCopyPad between GM, UB and L1, and the atomics that stores obey."""

from itertools import product
from typing import Any

import numpy as np

from npusim.dtypes import BLOCK
from npusim.errors import error
from npusim.frontends.ascendc.formulas import scratch
from npusim.frontends.ascendc.kernel import Kernel, element_type
from npusim.frontends.ascendc.table import Operand, Params, call, lacks
from npusim.isa import formats
from npusim.isa.layouts import FRACTAL, ceil_div, round_up, spans
from npusim.isa.views import View

_UNITS = {"bt": 64, "fb": 128}
"""The bytes that a length counts in these buffers. Elsewhere it counts blocks."""
_BY_OTHER_CALLS = {"l0a": "LoadData", "l0b": "LoadData", "l0c": "Fixpipe"}
_ALLOCATED_IN = 512
"""torch_npu rounds each tensor's bytes up to this. Kernels count on it, so a run goes on after a shorter overrun."""


@call("SetAtomicAdd SetAtomicMax SetAtomicMin SetAtomicType")
def set_atomic(kernel: Kernel) -> None:
    operation = kernel.word[-3:].lower() if kernel.word != "SetAtomicType" else kernel.registers.atomic
    kernel.set(atomic=operation, atomic_type=next(iter(kernel.templates), None))


@call("SetAtomicNone DisableDmaAtomic set_atomic_none")
def clear_atomic(kernel: Kernel) -> None:
    kernel.set(atomic=None, atomic_type=None)


def move(kernel: Kernel, dst: View, src: View, operands: tuple[Operand, Operand], **options: Any) -> None:
    """A copy, with the cache hint of its GM tensor and the atomic that is set."""
    if dst.space == "gm" and (atomic := kernel.registers.atomic):
        options["atomic"] = atomic
        if (name := kernel.registers.atomic_type) and name != dst.dtype.name and src.space != "l0c":
            dst, src = (view.reinterpret(element_type(name)) for view in (dst, src))
    if dst.space == src.space == "ub":
        options.pop("blocks", None)
    kernel.core.copy(dst, src, bypass=any(each.bypass for each in operands), **options)


def _check_types(kernel: Kernel, far: Operand, near: Operand) -> None:
    """Nothing but the kernel's own cast says what a GM_ADDR points to."""
    given = far.tensor.dtype
    if far.dtype is not near.dtype:
        problem = (
            f"{kernel.word} needs one type, but its GlobalTensor is of {far.dtype} and its LocalTensor of {near.dtype}"
        )
        raise error("input", f"{problem}. Copy it as it is, and then Cast")
    if given.is_float and far.dtype.is_float and given.bits != far.dtype.bits:
        kernel.note("input", f"'{far.tensor.name}' is given as {given}, but the kernel takes it as {far.dtype}")


def _bursts(
    kernel: Kernel, dst: Operand, src: Operand, count: int, size: int, pitches: tuple[int, int], **options: Any
) -> None:
    """So many runs of `size` bytes of the source, which start these bytes apart in the result and in the source."""
    kernel.core.scalar_work("call")
    if other := _BY_OTHER_CALLS.get(dst.space) or _BY_OTHER_CALLS.get(src.space):
        raise error(
            "unsupported", f"{kernel.word} does not move {src.space.upper()} to {dst.space.upper()}. Use {other}"
        )
    if "gm" in (dst.space, src.space):
        _check_types(kernel, *((dst, src) if dst.space == "gm" else (src, dst)))
    if dst.space != "bt" or dst.dtype.bits != 2 * src.dtype.bits:
        plain = src.dtype.bits % 8 or any(length * 8 % src.dtype.bits for length in (size, *pitches))
        src = src.of("uint8") if plain else src
        dst = dst.of(src.dtype)
    width = size * 8 // src.dtype.bits
    steps = [pitch * 8 // each.dtype.bits for each, pitch in zip((dst, src), pitches, strict=True)]
    lasts = [each.past((count - 1) * step) for each, step in zip((dst, src), steps, strict=True)]
    far = lasts[src.space == "gm"]
    excess = far.dtype.nbytes(width - far.room)
    if overruns := count and {dst.space, src.space} == {"gm", "ub"} and far.room > 0 and 0 < excess < _ALLOCATED_IN:
        lasts[dst.space == "gm"].flat(width)  # it must still fit in UB
        kernel.note_overrun(far.tensor, excess, stores=dst.space == "gm")
        count -= 1
    if count and width:
        move(kernel, dst.rows(count, width, steps[0]), src.rows(count, width, steps[1]), (dst, src), **options)
    if overruns:
        move(kernel, lasts[0].flat(far.room), lasts[1].flat(far.room), (dst, src))


@call("DataCopy", "L X u32", "G L u32")
def copy_count(kernel: Kernel, dst: Operand, src: Operand, count: int) -> None:
    """The count is rounded down to whole blocks."""
    size = count * src.dtype.bits // 8 // BLOCK * BLOCK
    if (moved := size * 8 // src.dtype.bits) < count:
        message = f"DataCopy moves whole blocks of {BLOCK} bytes, so only {moved:,} of these {count:,} elements"
        kernel.note("alignment", f"{message}. DataCopyPad moves an exact length")
    _bursts(kernel, dst, src, 1, size, (size, size), blocks=True)


@call("DataCopy", "L X DataCopyParams DataCopyEnhancedParams?", "G L DataCopyParams DataCopyEnhancedParams?")
def copy_blocks(kernel: Kernel, dst: Operand, src: Operand, params: Params, enhanced: Params | None) -> None:
    unit = _UNITS.get(dst.space, BLOCK)
    size, widens = params.blockLen * unit, 2 if dst.space == "bt" and dst.dtype.bits > src.dtype.bits else 1
    pitches = size * widens + params.dstStride * unit, size + params.srcStride * BLOCK
    if dst.space in _UNITS and params.blockCount == 1:  # its unit is coarser than the tensors' sizes
        size = min(size, src.dtype.nbytes(src.room), dst.dtype.nbytes(dst.room) // widens)
    _bursts(kernel, dst, src, params.blockCount, size, pitches, blocks=True)


@call("SetPadValue", "n")
def set_pad_value(kernel: Kernel, value: float) -> None:
    kernel.set(pad_value=value)


@call("DataCopyPad", "L G DataCopyParams DataCopyPadParams", "L G DataCopyExtParams DataCopyPadExtParams")
def load_padded(kernel: Kernel, dst: Operand, src: Operand, params: Params, padding: Params) -> None:
    """With no padding on either side, the rest of the block is no value to rely on, even if `isPad` is set."""
    margins = padding.leftPadding, padding.rightPadding
    value = padding.paddingValue if padding.isPad else kernel.get("pad_value")
    if padding.isPad and padding.struct == "DataCopyPadParams" and dst.dtype.bits >= 8:  # which holds the bits
        value = formats.decode(
            np.array([value % 2**dst.dtype.bits], f"u{dst.dtype.bits // 8}").view(dst.dtype.codes), dst.dtype
        ).item()
    left, right = map(dst.dtype.nbytes, margins)
    if max(left, right) > BLOCK:
        kernel.note("bounds", f"DataCopyPad pads each side by at most {BLOCK} bytes, not by {max(left, right)}", True)
    length = round_up(left + params.blockLen + right, BLOCK)
    options: dict[str, Any] = {"pad": value} if any(margins) else {}
    if left or length > round_up(params.blockLen, BLOCK):
        options["margins"] = margins
    pitches = length + params.dstStride * BLOCK, params.blockLen + params.srcStride
    _bursts(kernel, dst.past(margins[0]), src, params.blockCount, params.blockLen, pitches, **options)


@call("DataCopyPad", "G L DataCopyParams", "G L DataCopyExtParams")
def store_exactly(kernel: Kernel, dst: Operand, src: Operand, params: Params) -> None:
    pitches = params.blockLen + params.dstStride, round_up(params.blockLen, BLOCK) + params.srcStride * BLOCK
    _bursts(kernel, dst, src, params.blockCount, params.blockLen, pitches)


@call("DataCopy", "L G Nd2NzParams")
def load_as_fractals(kernel: Kernel, dst: Operand, src: Operand, params: Params) -> None:
    kernel.core.scalar_work("call")
    if src.dtype.bits < 8:
        dst, src = dst.of("uint8"), src.of("uint8")
    rows, columns, width = params.nValue, params.dValue, src.dtype.per_block
    for matrix in range(params.ndNum if rows and columns else 0):
        target, source = dst.past(matrix * params.dstNzMatrixStride), src.past(matrix * params.srcNdMatrixStride)
        if dst.space == "l1" and (params.dstNzNStride == 1 or rows == 1):
            fractals = target.view((rows, columns), (FRACTAL * width, params.dstNzC0Stride * width), "nz")
            move(kernel, fractals, source.rows(rows, columns, params.srcDValue), (dst, src))
        elif dst.space == "l1":  # a row at a time is the same work
            for row in range(rows):
                fractals = target.past(blocks=row * params.dstNzNStride).view(
                    (1, columns), (FRACTAL * width, params.dstNzC0Stride * width), "nz"
                )
                move(kernel, fractals, source.past(row * params.srcDValue).rows(1, columns), (dst, src))
        else:
            for number, part in enumerate(spans(columns, width)):
                strip = target.past(blocks=number * params.dstNzC0Stride).rows(
                    rows, part.stop - part.start, params.dstNzNStride * width
                )
                move(kernel, strip, source.rows(rows, columns, params.srcDValue)[:, part], (dst, src), pad=0)


@call("DataCopy", "G L Nz2NdParamsFull")
def store_as_rows(kernel: Kernel, dst: Operand, src: Operand, params: Params) -> None:
    kernel.core.scalar_work("call")
    for matrix, strip in product(range(params.ndNum), range(params.dValue // FRACTAL)):
        source = src.past((matrix * params.srcNdMatrixStride * FRACTAL + strip * params.srcNStride) * FRACTAL)
        target = dst.past(matrix * params.dstNdMatrixStride + strip * FRACTAL)
        move(
            kernel,
            target.rows(params.nValue, FRACTAL, params.dstDStride),
            source.rows(params.nValue, FRACTAL),
            (dst, src),
        )


def _sliced(operand: Operand, slices: list[Params]) -> list[int]:
    """Where each burst starts. The first slice is of the last axis, along which a burst is of blocks."""
    starts, pitch = [0], 1
    for axis, each in enumerate(slices):
        length = each.burstLen * (1 if axis else operand.dtype.per_block)
        firsts = range(each.startIndex, each.endIndex + 2 - length, length + each.stride)
        steps = [first + more for first in firsts for more in range(length if axis else 1)]
        starts = [step * pitch + start for step in steps for start in starts]
        pitch *= each.shapeValue or (operand.shape[axis] if axis < len(operand.shape) else 0)
    return starts


@call("DataCopy", "L G list list n?", "G L list list n?")
def copy_slices(
    kernel: Kernel, dst: Operand, src: Operand, targets: list[Any], sources: list[Any], rank: int | None
) -> None:
    if not all(isinstance(each, Params) for each in (*targets, *sources)):
        raise lacks("DataCopy with these two lists")
    size = sources[0].burstLen * BLOCK
    for target, source in zip(_sliced(dst, targets[: rank or 1]), _sliced(src, sources[: rank or 1]), strict=False):
        _bursts(kernel, dst.past(target), src.past(source), 1, size, (size, size), blocks=True)


@call("InitOutput", "G u32 n?")
@call("Fill InitGlobalMemory", "G u64 n")
def fill_gm(kernel: Kernel, dst: Operand, count: int, value: float | None) -> None:
    """Through free UB, with a barrier on either side."""
    core = kernel.core
    if core.has_vector and count:
        room = scratch(kernel, None, BLOCK, round_up(dst.dtype.nbytes(count), BLOCK)).of(dst.dtype)
        size = min(count, room.size)
        core.barrier()
        core.fill(room.flat(size), value or 0)
        core.barrier()
        for part in range(ceil_div(count, size)):
            length = min(size, count - part * size)
            move(kernel, dst.past(part * size).flat(length), room.flat(length), (dst, room))
        core.barrier()
