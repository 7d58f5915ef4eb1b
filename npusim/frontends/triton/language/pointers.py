"""Loads, stores and atomics, through pointers, block pointers and tensor descriptors."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from operator import and_, or_, xor
from typing import Any

import numpy as np

from npusim.errors import error

from .memory import Access, Lanes, Piece, Visit, bounding_box, cut, elements, is_rubbish, regular
from .program import Node, Overrun, running
from .tensor import (
    LOADED,
    Tensor,
    all_axes,
    apply,
    arithmetic,
    as_shape,
    as_tensor,
    broadcast,
    broadcast_to,
    cast,
    record,
    where,
)
from .types import FLOAT, POINTER, ElementType, as_type, code_type, from_codes, int1, int32, int64, to_codes


@dataclass(slots=True)
class _Reach:
    """What an access touches. `mask` picks the live lanes, unless all are. With `selects`, pieces hold others too."""

    pieces: list[Piece]
    lanes: Lanes
    mask: Any = None
    selects: bool = False


def _reach(pointer: Any, mask: Tensor | None, verb: str, live: np.ndarray | None = None) -> _Reach:
    """`live` stands in for the mask in an atomic, which may not touch other lanes."""
    program, offsets, buffer = running(), np.asarray(pointer.values), pointer.buffer
    size, origin = pointer.dtype.element_ty.itemsize, (0,) * offsets.ndim
    lowest, end = -(-buffer.span.start // size), buffer.span.stop // size
    exact = live is not None
    if pointer.level == LOADED:
        program.steer(pointer.node)
    if mask is not None:
        if mask.level == LOADED:
            program.steer(mask.node)
        elif mask.node.__class__ is Node:
            mask.node.bounds = True
        if not exact and np.count_nonzero(mask.values) < mask.values.size:
            live = np.broadcast_to(mask.values, offsets.shape)

    def fits(piece: Piece) -> bool:
        low, high, is_disjoint = piece.reach
        return lowest <= piece.offset + low and piece.offset + high < end and (verb == "load" or is_disjoint)

    if live is None and not pointer.irregular and (piece := regular(offsets, origin)) and fits(piece):
        return _Reach([piece], piece)
    live = np.ones(offsets.shape, bool) if live is None else live
    if (outside := live & ((offsets < lowest) | (offsets >= end))).any():
        live, exact = _within_bounds(pointer, live, outside, verb), True
    if live.any() and not pointer.irregular:
        box = bounding_box(live)
        if (piece := regular(np.asarray(offsets[box]), tuple(part.start for part in box))) and fits(piece):
            if live[box].all():
                return _Reach([piece], piece, box)
            if not exact and buffer.has_values:
                return _Reach([piece], offsets[live], live, selects=True)
    pieces = list(cut(offsets, live, pointer.irregular & all_axes(offsets.shape), size))
    if verb != "load" and not all(piece.reach.is_disjoint for piece in pieces):
        pieces = list(elements(offsets, live))
    return _Reach(pieces, offsets[live], live)


def _within_bounds(pointer: Any, live: np.ndarray, outside: Any, verb: str) -> np.ndarray:
    """Report the lanes that leave the argument, and drop those that leave its storage too."""
    program, offsets, buffer = running(), np.asarray(pointer.values), pointer.buffer
    length = buffer.nbytes // pointer.dtype.element_ty.itemsize
    beyond = np.asarray(outside & ((offsets < 0) | (offsets >= length)))

    def describe() -> str:
        bad = offsets[beyond if beyond.any() else np.asarray(outside)]
        reach = f"element {bad[0]:,}" if bad.min() == bad.max() else f"elements {bad.min():,} to {bad.max():,}"
        what = f"which has {length:,}" if beyond.any() else "which are in its storage, but outside the view"
        return f"out of bounds: in {program}, tl.{verb} reaches {reach} of '{buffer.name}', {what}. Mask those lanes"

    if verb == "load" and beyond.any():
        program.overruns.append(Overrun(program.place().site, describe(), beyond))
    else:
        program.shared.findings.add("bounds", (program.place().site,), describe, is_error=bool(beyond.any()))
    return np.asarray(live & ~beyond)


def _operands(pointer: Any, mask: Any, what: str) -> tuple[Tensor, Tensor | None, ElementType]:
    if pointer.__class__ is not Tensor or pointer.dtype.kind != POINTER:
        raise error("input", f"tl.{what} takes a pointer, not {pointer!r}")
    if mask is not None:
        mask = as_tensor(mask, int1)
        if mask.shape != pointer.shape:
            pointer = broadcast_to(pointer, np.broadcast_shapes(pointer.shape, mask.shape))
    return pointer, mask, pointer.dtype.element_ty


def _access(op: str, operand: Tensor, access: Access, values: Any) -> Tensor:
    result = record(op, [operand], access, values, operand.dtype, LOADED, all_axes(values.shape))
    program = running()
    result.node.ticks, program.ticks = program.ticks, 0
    return result


def _read(pointer: Tensor, reach: _Reach, other: Tensor, atomic: bool = False, unpadded: bool = False) -> Tensor:
    program, dtype = running(), other.dtype
    codes = pointer.buffer.read(reach.lanes, dtype, Visit(program, site := program.place().site, atomic))
    if pointer.buffer.has_rubbish and dtype.itemsize > 1 + (dtype.kind != FLOAT) and is_rubbish(codes).any():
        what = f"'{pointer.buffer.name}' comes from torch.empty, and {program} {'updates' if atomic else 'loads'}"
        message = f"{what} elements that nothing has written. Use torch.zeros, or mask them"
        program.shared.findings.add("uninitialised", (site,), lambda: message, is_error=atomic)
    values = from_codes(codes, dtype)
    if reach.mask is not None:
        live, values = values, np.empty(pointer.shape, dtype.carrier)
        values[...] = other.values
        values[reach.mask] = live
    return _access("load", other, Access(pointer.buffer, reach.pieces, None, unpadded), values[()])


def _write(pointer: Tensor, reach: _Reach, value: Tensor, atomic: bool) -> None:
    program = running()
    if program.unpadded and np.isnan(np.asarray(value.values)[... if reach.mask is None else reach.mask]).any():
        program.check_padding(value.node)
    codes = np.asarray(to_codes(value.values, value.dtype), code_type(value.dtype))
    visit = Visit(program, program.place().site, atomic)
    pointer.buffer.write(reach.lanes, value.dtype, codes if reach.mask is None else codes[reach.mask], visit)
    program.releases += pointer.buffer in program.atomic_buffers


def _check_lanes_agree(pointer: Tensor, offsets: np.ndarray, values: np.ndarray) -> None:
    order = np.argsort(offsets)
    offsets, values = offsets[order], values[order]
    if (clash := (offsets[1:] == offsets[:-1]) & (values[1:] != values[:-1])).any():
        program, place = running(), f"element {offsets[1:][clash][0]:,} of '{pointer.buffer.name}'"
        message = f"lanes of one tl.store in {program} put different values in {place}. Any of them may be kept"
        program.shared.findings.add("race", (program.place().site,), lambda: message, is_error=False)


def load(
    pointer: Any,
    mask: Any = None,
    other: Any = None,
    boundary_check: Any = (),
    padding_option: str = "",
    cache_modifier: str = "",
    eviction_policy: str = "",
    volatile: bool = False,
    care_padding: bool = True,
) -> Tensor:
    if isinstance(pointer, BlockPointer):
        if mask is not None or other is not None:
            raise error("input", "a block pointer takes boundary_check and padding_option, not mask or other")
        pointer, mask = pointer.lanes(boundary_check)
        other = float("nan") if padding_option == "nan" else 0
    pointer, mask, dtype = _operands(pointer, mask, "load")
    earlier = len(overruns := running().overruns)
    reach = _reach(pointer, mask, "load")
    fill = as_tensor(0 if other is None or reach.mask is None else other, dtype)
    if reach.selects:
        return where(mask, _read(pointer, reach, as_tensor(0, dtype)), fill)
    if fill.shape:
        fill = broadcast_to(fill, pointer.shape)
    loaded = _read(pointer, reach, fill, unpadded=other is None and not care_padding)
    if other is None and not care_padding and reach.mask is not None and dtype.kind == FLOAT:
        _leave_padding(loaded, reach.mask)
    if len(overruns) > earlier:
        overruns[-1].node = loaded.node
    return loaded


def _leave_padding(loaded: Tensor, live: Any) -> None:
    if loaded.shape and np.isfinite(values := loaded.values[live].copy()).all():
        loaded.values[...] = np.nan
        loaded.values[live] = values
        running().unpadded.append(loaded.node)


def store(
    pointer: Any,
    value: Any,
    mask: Any = None,
    boundary_check: Any = (),
    cache_modifier: str = "",
    eviction_policy: str = "",
) -> None:
    if isinstance(pointer, BlockPointer):
        pointer, mask = pointer.lanes(boundary_check)
    pointer, mask, dtype = _operands(pointer, mask, "store")
    value = as_tensor(value, dtype)
    if value.shape != pointer.shape:
        pointer, value = broadcast(pointer, value)
    reach = _reach(pointer, mask, "store")
    if not reach.selects:
        pointer.buffer.overwrite()
    _write(pointer, reach, value, atomic=False)
    if not isinstance(reach.lanes, Piece):
        _check_lanes_agree(pointer, reach.lanes, np.asarray(value.values)[reach.mask])
    if reach.selects:  # the chip has no masked store
        value = where(
            mask, value, _access("load", as_tensor(0, dtype), Access(pointer.buffer, reach.pieces), value.values)
        )
    _access("store", value, Access(pointer.buffer, reach.pieces), value.values)


ATOMICS: dict[str, Callable[..., Tensor]] = {
    "add": arithmetic("add"),
    "max": arithmetic("maximum"),
    "min": arithmetic("minimum"),
    "and": and_,
    "or": or_,
    "xor": xor,
    "xchg": lambda old, new: new,
    "cas": lambda old, expected, new: where(old == expected, new, old),
}


def _atomic(op: str, pointer: Any, mask: Any, *operands: Any) -> Tensor:
    """Lanes that share an address take turns. Each turn loads, for the result's sake, and then stores."""
    pointer, mask, dtype = _operands(pointer, mask, f"atomic_{op}")
    pointer, *values = broadcast(pointer, *(as_tensor(x, dtype) for x in operands))
    program, offsets = running(), np.asarray(pointer.values)
    if pointer.buffer not in program.atomic_buffers:
        program.atomic_buffers.append(pointer.buffer)
    waiting = np.flatnonzero(np.broadcast_to(True if mask is None else mask.values, offsets.shape))
    old = as_tensor(0, dtype)
    while True:
        firsts = np.unique(offsets.reshape(-1)[waiting], return_index=True)[1]
        live = np.zeros(offsets.shape, bool)
        live.reshape(-1)[waiting[firsts]] = True
        reach = _reach(pointer, mask, f"atomic_{op}", live)
        old = _read(pointer, reach, old, atomic=True)
        new = ATOMICS[op](old, *values)
        _write(pointer, reach, new, atomic=True)
        native = (op, dtype.stored and dtype.stored.name) in program.shared.atomics and dtype is not int1
        access = Access(pointer.buffer, reach.pieces, op if native else None)
        _access("store", values[0] if native else new, access, new.values)
        if not len(waiting := np.delete(waiting, firsts)):
            program.atomic_results.append(old.node)
            return old


def _modify(op: str, pointer: Any, val: Any, mask: Any = None, sem: Any = None, scope: Any = None) -> Tensor:
    return _atomic(op, pointer, mask, val)


def atomic_cas(pointer: Any, cmp: Any, val: Any, sem: Any = None, scope: Any = None) -> Tensor:
    return _atomic("cas", pointer, None, cmp, val)


ATOMIC_CALLS = {f"atomic_{op}": partial(_modify, op) for op in ATOMICS} | {"atomic_cas": atomic_cas}


@dataclass(frozen=True, eq=False)
class BlockPointer:
    """A block of a strided tensor. A tensor descriptor is one whose offsets come with each access."""

    base: Tensor
    shape: tuple[Tensor, ...]
    strides: tuple[Tensor, ...]
    offsets: tuple[Tensor, ...]
    block_shape: tuple[int, ...]

    @property
    def dtype(self) -> ElementType:
        return self.base.dtype

    type = dtype

    def advance(self, offsets: Any) -> BlockPointer:
        offsets = offsets if isinstance(offsets, tuple | list) else (offsets,)
        return replace(self, offsets=tuple(a + b for a, b in zip(self.offsets, offsets, strict=True)))

    def lanes(self, checked: Any) -> tuple[Tensor, Tensor | None]:
        """The block as plain pointers, and the mask that its checked axes give."""
        checked = checked if isinstance(checked, tuple | list) else () if checked is None else (checked,)
        pointer, mask, rank = self.base, None, len(self.block_shape)
        for axis, extent in enumerate(self.block_shape):
            first = self.offsets[axis]
            lanes = apply("arange", int32, options=(0, extent)) + first
            lanes = lanes[tuple(slice(None) if other == axis else None for other in range(rank))]
            pointer = pointer + cast(lanes, int64) * self.strides[axis]
            if axis in checked and not 0 <= first.item() <= self.shape[axis].item() - extent:
                inside = (lanes >= 0) & (lanes < self.shape[axis])
                mask = inside if mask is None else mask & inside
            elif axis not in checked and not 0 <= first.values.item() <= self.shape[axis].values.item() - extent:
                self._tell_unchecked(axis)
        return pointer, mask

    def _tell_unchecked(self, axis: int) -> None:
        """Its lanes may stay in the tensor, as those of the next row, so that nothing else would tell."""
        program, first, size = running(), self.offsets[axis].values, self.shape[axis].values
        reach = f"{first} to {first + self.block_shape[axis] - 1} of axis {axis}, which has {size}"
        message = f"in {program}, a block pointer reaches {reach}. Add that axis to boundary_check"
        program.shared.findings.add("bounds", (program.place().site,), lambda: message, is_error=False)

    def load(self, *args: Any, **options: Any) -> Tensor:
        return load(self, *args, **options)

    def store(self, *args: Any, **options: Any) -> None:
        store(self, *args, **options)


def make_block_ptr(base: Any, shape: Any, strides: Any, offsets: Any, block_shape: Any, order: Any) -> BlockPointer:
    base, _, _ = _operands(base, None, "make_block_ptr")
    shape, strides, offsets = (
        tuple(map(as_tensor, each if isinstance(each, tuple | list) else (each,))) for each in (shape, strides, offsets)
    )
    if not len(shape) == len(strides) == len(offsets) == len(block_shape := as_shape(block_shape)):
        raise error("input", "a block pointer needs a shape, a stride, an offset and a block size for each axis")
    return BlockPointer(base, shape, strides, offsets, block_shape)


def advance(base: BlockPointer, offsets: Any) -> BlockPointer:
    return base.advance(offsets)


class TensorDescriptor:
    def __init__(self, base: Any, shape: Any, strides: Any, block_shape: Any, padding_option: str = "zero") -> None:
        self._block, self._padding = (
            make_block_ptr(base, shape, strides, [0] * len(shape), block_shape, ()),
            padding_option,
        )
        self.shape, self.strides, self.block_shape = self._block.shape, self._block.strides, self._block.block_shape
        self.dtype, self._axes = as_type(base.dtype.element_ty), tuple(range(len(shape)))

    def load(self, offsets: Any) -> Tensor:
        return load(self._block.advance(offsets), boundary_check=self._axes, padding_option=self._padding)

    def store(self, offsets: Any, value: Any) -> None:
        store(self._block.advance(offsets), value, boundary_check=self._axes)


def index_select_simd(src: Any, dim: int, index: Tensor, src_shape: Any, src_offset: Any, read_shape: Any) -> Tensor:
    pointer, mask, stride = src, as_tensor(True), as_tensor(1, int64)
    for axis in reversed(range(len(src_shape))):
        lanes = index if axis == dim else apply("arange", int32, options=(0, read_shape[axis])) + src_offset[axis]
        lanes = lanes[tuple(slice(None) if other == axis else None for other in range(len(src_shape)))]
        pointer, stride = pointer + lanes * stride, stride * src_shape[axis]
        mask = mask if axis == dim else mask & (lanes < src_shape[axis])
    return load(pointer, mask)
