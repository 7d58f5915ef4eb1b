"""A Triton tensor, with its operators and the operations that only change its shape."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from math import copysign, prod
from operator import attrgetter, index
from typing import Any

import numpy as np

from npusim.errors import error

from .functions import FUNCTIONS
from .memory import bounding_box
from .program import Node, running
from .types import (
    BOOLEAN,
    FLOAT,
    POINTER,
    BlockType,
    ElementType,
    as_type,
    convert,
    fp32,
    held,
    int1,
    int64,
    promoted,
    type_of,
    uint64,
)

CONSTANT, RUNTIME, LOADED = range(3)
"""What a value depends on: constants alone, arguments and program ids too, or memory too."""
_RECENT = 4
"""How many atomics back a branch is looked for that follows one, as a lock does."""
_NODE, _DTYPE, _VALUES = map(attrgetter, ("node", "dtype", "values"))


class Tensor:
    """Values, and the `node` that makes them: a number if all are equal and none is loaded.

    `irregular` has a bit for each axis along which it varies with memory, the last axis lowest.
    A pointer's `buffer` is the tensor that it points into.
    """

    __slots__ = ("buffer", "dtype", "irregular", "level", "node", "values")
    __array_ufunc__ = None
    # These and the other operators are added below, from a table.
    __add__: Any
    __mul__: Any
    __rmul__: Any
    __and__: Any
    __or__: Any
    __lt__: Any

    def __init__(
        self, values: Any, dtype: ElementType, node: Any, level: int, irregular: int = 0, buffer: Any = None
    ) -> None:
        self.values, self.dtype, self.node, self.level = values, dtype, node, level
        self.irregular, self.buffer = irregular, buffer

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def numel(self) -> int:
        return self.values.size

    @property
    def type(self) -> Any:
        return BlockType(self.dtype, self.shape) if self.shape else self.dtype

    @property
    def T(self) -> Tensor:
        return trans(self)

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape) if self.shape else ''}"

    def item(self) -> Any:
        """The one value, which then steers the program."""
        if self.values.size != 1:
            raise error("input", f"a branch, a bound or an index needs a scalar, not {self}. Use tl.where or a mask")
        if self.level == LOADED:
            program = running()
            program.steer(self.node)
            program.acquired |= any(node.steers for node in program.atomic_results[-_RECENT:])
        return self.values.item()

    def __bool__(self) -> bool:
        """A pointer's value is only its offset in a tensor."""
        return bool(self.item()) or self.dtype.kind == POINTER

    def __index__(self) -> int:
        return index(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __getitem__(self, items: Any) -> Tensor:
        items = items if isinstance(items, tuple) else (items,)
        if not all(item is None or (isinstance(item, slice) and item == slice(None)) for item in items):
            raise error(
                "input", "a Triton tensor takes only None and ':' as indices. See extract_slice and get_element"
            )
        shape = list(self.shape)
        for axis, item in enumerate(items):
            if item is None:
                shape.insert(axis, 1)
        return reshaped(self, tuple(shape))

    def __neg__(self) -> Tensor:
        return self if self.dtype is int1 else elementwise("neg", self.dtype, self)

    def __pos__(self) -> Tensor:
        return self

    def __invert__(self) -> Tensor:
        return elementwise("not", self.dtype, self)

    __hash__ = object.__hash__


@lru_cache(4096, typed=True)
def _constant(number: Any, dtype: ElementType, sign: bool) -> Tensor:
    if dtype.kind < FLOAT and type_of(number).kind < FLOAT and dtype is not int1:
        value = np.uint64(int(number) % 2**64).astype(dtype.carrier)
    else:
        value = convert(np.float64(number), dtype)
    return Tensor(value, dtype, value.item(), CONSTANT)


def as_tensor(x: Any, dtype: ElementType | None = None) -> Tensor:
    """A tensor or a Python number, as a tensor of this type or else of its own."""
    if x.__class__ is Tensor:
        return x if dtype is None or dtype is x.dtype else cast(x, dtype)
    if x.__class__ is int and dtype:
        return _constant(x, dtype, False)
    own = type_of(x)
    return _constant(x, dtype or own, x == 0 and copysign(1, x) < 0)


def scalar(number: Any, dtype: ElementType, level: int = RUNTIME) -> Tensor:
    return Tensor(dtype.carrier.type(number), dtype, number, level)


@lru_cache(1024)
def all_axes(shape: tuple[int, ...]) -> int:
    return sum(1 << axis for axis, extent in enumerate(reversed(shape)) if extent > 1)


def record(op: str, operands: Any, options: Any, values: Any, dtype: ElementType, level: int, irregular: int) -> Tensor:
    program = running()
    inputs, source = tuple(map(_NODE, operands)), tuple(map(_DTYPE, operands))
    node = Node(op, inputs, source, options, values.shape, dtype, level == LOADED, program.place())
    program.nodes.append(node)
    program.ticks += 1
    return Tensor(values, dtype, node, level, irregular)


def elementwise(op: str, dtype: ElementType, *operands: Tensor, options: tuple[Any, ...] = ()) -> Tensor:
    """An entry of FUNCTIONS, on operands that already have their types. They broadcast."""
    values = held(FUNCTIONS[op].compute(*map(_VALUES, operands), *options), dtype)
    level = irregular = 0
    uniform = True
    for x in operands:
        irregular |= x.irregular
        if x.level > level:
            level = x.level
        if x.node.__class__ is Node:
            uniform = False
    if not uniform:
        return record(op, operands, options, values, dtype, level, irregular)
    if level:
        running().ticks += 1
    return Tensor(values, dtype, values.item(0), level)


def materialised(x: Tensor) -> Tensor:
    """The same values as a tile, where they were one number."""
    if x.node.__class__ is Node:
        return x
    return record("fill", [x], (), x.values, x.dtype, x.level, 0)


def apply(op: str, dtype: ElementType, *operands: Tensor, options: tuple[Any, ...] = ()) -> Tensor:
    """An entry of FUNCTIONS that takes whole tiles."""
    values = held(FUNCTIONS[op].compute(*[x.values for x in operands], *options), dtype)
    level = max((x.level for x in operands), default=CONSTANT)
    irregular = all_axes(values.shape) * (level == LOADED)
    result = record(op, [materialised(x) for x in operands], options, values, dtype, level, irregular)
    if dtype.kind == POINTER:
        result.buffer = same_buffer(*(x for x in operands if x.dtype is dtype))
    return result


def same_buffer(*pointers: Tensor) -> Any:
    if len({id(x.buffer) for x in pointers}) > 1:
        raise error("unsupported", "npusim cannot follow a tile of pointers into more than one tensor")
    return pointers[0].buffer


def common(a: Any, b: Any, divides: bool = False) -> tuple[Tensor, Tensor]:
    """Both in one type. A Python number takes the tensor's type, unless it is of a higher kind."""
    if a.__class__ is Tensor and b.__class__ is Tensor:
        if a.dtype is b.dtype and not divides:
            return a, b
        types = a.dtype, b.dtype
    else:
        types = a.dtype if a.__class__ is Tensor else type_of(a), b.dtype if b.__class__ is Tensor else type_of(b)
        if a.__class__ is Tensor and types[1].kind <= types[0].kind:
            types = types[0], types[0]
        elif b.__class__ is Tensor and types[0].kind <= types[1].kind:
            types = types[1], types[1]
    dtype = promoted(*types, divides)
    return as_tensor(a, dtype), as_tensor(b, dtype)


def _offset(op: str, pointer: Tensor, by: Any) -> Tensor:
    by = as_tensor(by)
    if by.dtype.kind >= FLOAT:
        raise error("input", f"a pointer moves by an integer, not by {by.dtype}")
    moved = elementwise(op, pointer.dtype, pointer, cast(by, int64) if by.dtype is uint64 else by)
    moved.buffer = pointer.buffer
    return moved


_ON_BOOLEANS = {"add": "or", "sub": "xor", "mul": "and"}
_INTEGERS_ONLY = {"floordiv": "//", "and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>"}


def arithmetic(op: str) -> Callable[..., Tensor]:
    divides, moves, sign = op in ("div", "floordiv", "mod"), op in ("add", "sub"), _INTEGERS_ONLY.get(op)

    def operate(x: Any, y: Any, *hints: Any, **more_hints: Any) -> Tensor:
        if moves and x.__class__ is Tensor and x.dtype.kind == POINTER:
            return _offset(op, x, y)
        if op == "add" and y.__class__ is Tensor and y.dtype.kind == POINTER:
            return _offset(op, y, x)
        x, y = common(x, y, divides)
        kind = x.dtype.kind
        if kind == POINTER or (sign and kind == FLOAT):
            raise error("input", f"Triton has no {sign or op} for {x.dtype}")
        if op == "div" and kind != FLOAT:
            x, y = cast(x, fp32), cast(y, fp32)
        elif divides and kind != FLOAT and not y.shape and not y.values:  # a tile's zeros may be masked lanes
            program = running()
            message = f"an integer is divided by zero in {program}, which has no defined result"
            program.shared.findings.add("bounds", (program.place().site,), lambda: message, is_error=False)
        return elementwise(_ON_BOOLEANS.get(op, op) if kind == BOOLEAN else op, x.dtype, x, y)

    return operate


def _comparison(op: str) -> Callable[..., Any]:
    def compare(x: Tensor, y: Any) -> Any:
        if y is None and op in ("eq", "ne"):
            return op == "ne"
        if x.dtype.kind == POINTER:
            return compare(cast(x, int64), as_tensor(y, int64))
        # Unlike arithmetic, a comparison gives a Python number its own type.
        return elementwise(op, int1, *common(x, as_tensor(y)))

    return compare


def _add_operators() -> None:
    names = {"div": "truediv", "shl": "lshift", "shr": "rshift"}
    for op in ("add", "sub", "mul", "div", "mod", *_INTEGERS_ONLY):
        operate = arithmetic(op)
        setattr(Tensor, f"__{names.get(op, op)}__", operate)
        setattr(Tensor, f"__r{names.get(op, op)}__", lambda y, x, operate=operate: operate(x, y))
    for op in ("lt", "le", "gt", "ge", "eq", "ne"):
        setattr(Tensor, f"__{op}__", _comparison(op))


_add_operators()


def cast(
    input: Any,
    dtype: Any,
    fp_downcast_rounding: str | None = None,
    bitcast: bool = False,
    overflow_mode: str | None = None,
) -> Tensor:
    x, target = as_tensor(input), as_type(dtype)
    if x.dtype is target:
        return x
    if POINTER in (x.dtype.kind, target.kind):
        return _cast_pointer(x, target)
    if bitcast:
        if x.dtype.primitive_bitwidth != target.primitive_bitwidth:
            raise error("input", f"a bitcast needs types of one width, not {x.dtype} and {target}")
        return elementwise("bitcast", target, x, options=(x.dtype, target))
    if fp_downcast_rounding not in (None, "rtne", "rtz") or overflow_mode not in (None, "trunc", "saturate"):
        raise error("input", "a cast rounds by 'rtne' or 'rtz', and overflows by 'trunc' or 'saturate'")
    mode = "trunc" if fp_downcast_rounding == "rtz" else "rint"
    return elementwise("cast", target, x, options=(target, mode, overflow_mode == "saturate"))


def _cast_pointer(x: Any, target: Any) -> Tensor:
    """Pointers become integers, and each other, by way of their addresses."""
    buffer = x.buffer
    if x.dtype.kind == POINTER:
        x = elementwise("cast", int64, x, options=(int64,)) * x.dtype.element_ty.itemsize + buffer.address
    if target.kind != POINTER:
        return cast(x, target)
    x, size = cast(x, int64), target.element_ty.itemsize
    buffer = buffer or next((each for each in running().shared.buffers if each.holds(x.values.max())), None)
    if buffer is None:
        raise error("unsupported", f"the address {int(x.values.max()):#x} is in no tensor that npusim knows of")
    if ((x.values - buffer.address) % size).any():
        raise error("alignment", f"this address in '{buffer.name}' is not a multiple of {target.element_ty}'s size")
    pointer = elementwise("cast", target, (x - buffer.address) // size, options=(int64,))
    pointer.buffer = buffer
    return pointer


def where(condition: Any, x: Any, y: Any) -> Tensor:
    condition, (x, y) = as_tensor(condition, int1), common(x, y)
    for overrun in running().overruns[-2:]:
        if overrun.node is x.node or overrun.node is y.node:
            overrun.is_dropped = not (overrun.lanes & (condition.values == (overrun.node is x.node))).any()
    if x.buffer is not y.buffer and not condition.shape:
        return broadcast(x, y)[0 if condition else 1]
    if condition.node.__class__ is Node and condition.node.bounds and x.buffer is None:
        # A mask that a copy has turned into bounds stays as bounds here too, so no compare runs.
        mask, x, y = broadcast(condition, x, y)
        if mask.values.all() or not mask.values.any():
            return x if mask.values.all() else y
        if mask.values[box := bounding_box(mask.values)].all():
            return inserted(y, sliced(x, box), box)
    chosen = elementwise("where", x.dtype, condition, x, y)
    chosen.buffer = same_buffer(x, y)
    return chosen


def static(value: Any, what: str) -> int:
    """A whole number that the compiler must know."""
    if value.__class__ is Tensor and value.level != CONSTANT:
        raise error("input", f"{what} must be known when the kernel is compiled. Declare it as tl.constexpr")
    return index(value)


def as_shape(*extents: Any) -> tuple[int, ...]:
    """From one sequence, or from several numbers."""
    if len(extents) == 1 and isinstance(extents[0], tuple | list):
        extents = tuple(extents[0])
    return tuple(static(extent, "a shape") for extent in extents)


def as_axis(axis: Any, rank: int) -> int:
    axis = static(axis, "an axis")
    if not -rank <= axis < rank:
        raise error("input", f"a tensor of {rank} axes has no axis {axis}")
    return axis % rank


def _view(op: str, x: Tensor, options: Any, values: Any, irregular: int) -> Tensor:
    if x.node.__class__ is not Node:
        return Tensor(values, x.dtype, x.node, x.level, 0, x.buffer)
    view = record(op, [x], options, values, x.dtype, x.level, irregular & all_axes(values.shape))
    view.buffer = x.buffer
    return view


def reshaped(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    if shape == x.shape:
        return x
    irregular = -bool(x.irregular)
    if irregular and [n for n in shape if n > 1] == [n for n in x.shape if n > 1]:
        before, after = ([axis for axis, n in enumerate(reversed(each)) if n > 1] for each in (x.shape, shape))
        irregular = sum((x.irregular >> old & 1) << new for old, new in zip(before, after, strict=True))
    return _view("reshape", x, (), x.values.reshape(shape)[()], irregular)


def reshape(input: Any, *shape: Any, can_reorder: bool = False, **named: Any) -> Tensor:
    x, extents = as_tensor(input), as_shape(*shape, *named.values())
    if prod(extents) != x.numel or min(extents, default=1) < 1:
        raise error("input", f"{x} cannot be reshaped to {list(extents)}")
    return reshaped(x, extents)


def permute(input: Tensor, *dims: Any, **named: Any) -> Tensor:
    rank = len(input.shape)
    order = tuple(as_axis(axis, rank) for axis in as_shape(*dims, *named.values()))
    values = input.values.transpose(order)
    irregular = sum((input.irregular >> (rank - 1 - old) & 1) << (rank - 1 - new) for new, old in enumerate(order))
    return _view("permute", input, order, values, irregular)


def trans(input: Tensor, *dims: Any, **named: Any) -> Tensor:
    rank = len(input.shape)
    return permute(input, *(dims or named.values() or (*range(rank - 2), rank - 1, rank - 2)))


def broadcast_to(input: Any, *shape: Any, **named: Any) -> Tensor:
    x, extents = as_tensor(input), as_shape(*shape, *named.values())
    return x if extents == x.shape else _view("broadcast", x, (), np.broadcast_to(x.values, extents), x.irregular)


def broadcast(*inputs: Any) -> tuple[Tensor, ...]:
    tensors = [as_tensor(x) for x in inputs]
    shape = np.broadcast_shapes(*(x.shape for x in tensors))
    return tuple(broadcast_to(x, shape) for x in tensors)


def _box(x: Tensor, offsets: Any, sizes: Any, strides: Any, reads: bool = False) -> tuple[slice, ...]:
    if not len(offsets) == len(sizes) == len(strides) == len(x.shape):
        raise error("input", f"a slice of {x} needs an offset, a size and a stride for each axis")
    parts = zip(map(index, offsets), as_shape(sizes), as_shape(strides), strict=True)
    box = tuple(
        slice(start, start + (size - 1) * step + 1, max(1, step) if size > 1 else 1) for start, size, step in parts
    )
    if any(not 0 <= part.start < part.stop <= extent for part, extent in zip(box, x.shape, strict=True)):
        message = f"[{', '.join(f'{part.start}:{part.stop}' for part in box)}] is out of bounds for {x}"
        if not reads or min(part.start for part in box) < 0:
            raise error("bounds", message)
        program, advice = running(), "The lanes past its end hold rubbish on the chip, and zeros here"
        program.shared.findings.add("bounds", (program.place().site,), lambda: f"{message}. {advice}", is_error=False)
    return box


def sliced(x: Tensor, box: tuple[slice, ...]) -> Tensor:
    return _view("slice", x, box, x.values[box], x.irregular)


def inserted(x: Tensor, part: Tensor, box: tuple[slice, ...]) -> Tensor:
    values, level = np.array(x.values), max(x.level, part.level)
    values[box] = part.values
    irregular = all_axes(values.shape) * (level == LOADED)
    return record("insert", [materialised(x), part], box, values, x.dtype, level, irregular)


def extract_slice(ful: Tensor, offsets: Any, sizes: Any, strides: Any) -> Tensor:
    box = _box(ful, offsets, sizes, strides, reads=True)
    shape = tuple(max(part.stop, extent) for part, extent in zip(box, ful.shape, strict=True))
    if shape != ful.shape:
        ful = inserted(broadcast_to(as_tensor(0, ful.dtype), shape), ful, tuple(slice(0, n, 1) for n in ful.shape))
    return sliced(ful, box)


def insert_slice(ful: Tensor, sub: Tensor, offsets: Any, sizes: Any, strides: Any) -> Tensor:
    if sub.dtype is not ful.dtype:
        raise error("input", f"insert_slice needs one type, but got {ful.dtype} and {sub.dtype}")
    return inserted(ful, reshape(sub, sizes), _box(ful, offsets, sizes, strides))


def get_element(src: Tensor, indice: Any) -> Tensor:
    ones = [1] * len(src.shape)
    at = tuple(part.start for part in _box(src, indice, ones, ones))
    if src.level != LOADED:
        return Tensor(src.values[at], src.dtype, src.values.item(at), RUNTIME, 0, src.buffer)
    element = record("get_element", [src], at, src.values[at], src.dtype, LOADED, 0)
    element.buffer = src.buffer
    return element
