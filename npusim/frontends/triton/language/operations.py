"""The calls of `triton.language` that are neither operators nor accesses."""

from __future__ import annotations

import builtins
import math
from collections.abc import Callable, Iterator
from enum import Enum
from functools import lru_cache, partial
from functools import reduce as fold
from operator import index
from typing import Any

import numpy as np

from npusim.errors import error

from . import types
from .functions import FLOAT_FUNCTIONS, TESTS
from .program import running
from .tensor import (
    CONSTANT,
    LOADED,
    Tensor,
    all_axes,
    apply,
    arithmetic,
    as_axis,
    as_shape,
    as_tensor,
    broadcast,
    broadcast_to,
    cast,
    common,
    elementwise,
    inserted,
    materialised,
    record,
    reshaped,
    scalar,
    sliced,
    static,
)
from .types import FLOAT, as_type, fp32, int1, int32, int64, promoted, uint32

MAX_ELEMENTS = 2**20
"""Triton's limit on a tensor."""
_CHECK_EVERY = 1024
PropagateNan = Enum("PropagateNan", ["NONE", "ALL"])
maximum, minimum = arithmetic("maximum"), arithmetic("minimum")


class constexpr:
    """Inside a kernel a constant is a plain Python value. Outside, a number or a string also has `value`."""

    def __new__(cls, value: Any) -> Any:
        wrapper = _WRAPPERS.get(value.__class__)
        return wrapper(value) if wrapper else value


_WRAPPERS: dict[type, type] = {kind: type("constexpr", (kind,), {"value": property(kind)}) for kind in (int, float)}
_WRAPPERS[str] = type("constexpr", (str,), {"value": property(str.__str__)})


def program_id(axis: int) -> Tensor:
    return scalar(running().ids[as_axis(axis, 3)], int32)


def num_programs(axis: int) -> Tensor:
    return scalar(running().shared.grid[as_axis(axis, 3)], int32)


def _require_size(shape: tuple[int, ...]) -> tuple[int, ...]:
    if builtins.min(shape, default=1) < 1 or math.prod(shape) > MAX_ELEMENTS:
        raise error("input", f"a Triton tensor has from 1 to {MAX_ELEMENTS:,} elements, unlike {list(shape)}")
    return shape


def arange(start: Any, end: Any) -> Tensor:
    start, end = static(start, "the start of tl.arange"), static(end, "the end of tl.arange")
    return record("arange", (), (start, end), _counting(start, end), int32, CONSTANT, 0)


@lru_cache(64)
def _counting(start: int, end: int) -> np.ndarray:
    _require_size((end - start,))
    return np.arange(start, end, dtype=np.int32)


def full(shape: Any, value: Any, dtype: Any) -> Tensor:
    return broadcast_to(reshaped(as_tensor(value, as_type(dtype)), ()), _require_size(as_shape(shape)))


def loop(arg1: Any, arg2: Any = None, step: Any = None, *hints: Any, **more_hints: Any) -> Iterator[Tensor]:
    """`range`, whose variable is a scalar of the widest bound's type."""
    start, stop = (0, arg1) if arg2 is None else (arg1, arg2)
    bounds, program = [as_tensor(x) for x in (start, stop, 1 if step is None else step)], running()
    dtype, steps = fold(promoted, (x.dtype for x in bounds)), range(*map(index, bounds))
    for done, number in enumerate(steps):
        if done % _CHECK_EVERY == _CHECK_EVERY - 1:
            program.shared.check_size(len(steps) + len(program.nodes))
        program.ticks += 2
        yield scalar(number, dtype)


def static_range(arg1: Any, arg2: Any = None, step: Any = None) -> range:
    start, stop = (0, arg1) if arg2 is None else (arg1, arg2)
    return range(*(static(x, "a bound of tl.static_range") for x in (start, stop, 1 if step is None else step)))


def _floats(*operands: Any) -> list[Tensor]:
    tensors = list(common(*operands)) if len(operands) == 2 else [as_tensor(x) for x in operands]
    dtype = fold(promoted, (x.dtype for x in tensors))
    return [cast(x, dtype if dtype.kind == FLOAT else fp32) for x in tensors]


def _maths(op: str) -> Callable[..., Tensor]:
    def call(*operands: Any, **named: Any) -> Tensor:
        tensors = _floats(*operands, *named.values())
        return elementwise(op, int1 if op in TESTS else tensors[0].dtype, *tensors)

    return call


MATHS: dict[str, Any] = {op: _maths(op) for op in (*FLOAT_FUNCTIONS, *TESTS, "fma")}
exp, log, sqrt = MATHS["exp"], MATHS["log"], MATHS["sqrt"]


def absolute(x: Any) -> Tensor:
    x = as_tensor(x)
    return elementwise("abs", x.dtype, x)


def fdiv(x: Any, y: Any, ieee_rounding: bool = False) -> Tensor:
    x, y = _floats(x, y)
    return elementwise("div", x.dtype, x, y)


def cdiv(x: Any, div: Any) -> Any:
    """Unlike upstream's, Triton-Ascend's rounds up whatever the signs, and takes floats."""
    if Tensor not in (x.__class__, div.__class__):
        return -(-x // div)
    x, div = common(x, div)
    if x.dtype.kind == FLOAT:
        return MATHS["ceil"](fdiv(x, div))
    if x.dtype.itemsize >= 4 and (x.values >= 0).all() and (div.values > 0).all():
        return (x + (div - 1)) // div
    return x // div + ((x % div != 0) & ((x < 0) == (div < 0)))


def umulhi(x: Any, y: Any) -> Tensor:
    x, y = common(x, y)
    return elementwise("umulhi", x.dtype, x, y)


def softmax(x: Tensor, dim: Any = None, keep_dims: bool = False, ieee_rounding: bool = False) -> Tensor:
    powers = exp(x - extreme("max", x, dim or 0, keep_dims=True))
    return fdiv(powers, total(powers, dim or 0, keep_dims=True))


def swizzle2d(i: Any, j: Any, size_i: Any, size_j: Any, size_g: Any) -> tuple[Any, Any]:
    number = i * size_j + j
    first, within = number // (size_g * size_j) * size_g, number % (size_g * size_j)
    height = minimum(size_i - first, size_g)
    return first + within % height, within // height


def expand_dims(input: Any, axis: Any) -> Tensor:
    x, axes = as_tensor(input), as_shape(axis)
    return reshaped(x, np.expand_dims(x.values, axes).shape)


def squeeze(x: Tensor, dim: int) -> Tensor:
    return reshaped(x, x.values.squeeze(dim).shape)


def _along(x: Tensor, axis: int, part: slice) -> tuple[slice, ...]:
    return tuple(slice(*(part if at == axis else slice(None)).indices(n)) for at, n in enumerate(x.shape))


def split(a: Tensor) -> tuple[Tensor, ...]:
    if a.shape[-1:] != (2,):
        raise error("input", f"tl.split takes a last axis of 2, unlike that of {a}")
    return tuple(reshaped(sliced(a, _along(a, len(a.shape) - 1, slice(i, i + 1))), a.shape[:-1]) for i in (0, 1))


def paired(op: str, a: Any, b: Any) -> Tensor:
    a, b = broadcast(*common(a, b))
    return apply(op if a.shape else "join", a.dtype, a, b)


def cat(input: Tensor, other: Tensor, can_reorder: bool = False, dim: int = 0) -> Tensor:
    return apply("cat", input.dtype, input, cast(other, input.dtype), options=(as_axis(dim, len(input.shape)),))


def flip(x: Tensor, dim: Any = None) -> Tensor:
    return apply("flip", x.dtype, x, options=(as_axis(-1 if dim is None else dim, len(x.shape)),))


def sort(x: Tensor, dim: Any = None, descending: bool = False) -> Tensor:
    return apply("sort", x.dtype, x, options=(as_axis(-1 if dim is None else dim, len(x.shape)), bool(descending)))


def topk(x: Tensor, k: int, dim: Any = None, descending: bool = True) -> Tensor:
    axis = as_axis(-1 if dim is None else dim, len(x.shape))
    return sliced(sort(x, axis, descending), _along(x, axis, slice(static(k, "k"))))


def gather(src: Tensor, index: Tensor, axis: int) -> Tensor:
    axis = as_axis(axis, len(src.shape))
    low, high = index.values.min(), index.values.max()
    if low < 0 or high >= src.shape[axis]:
        raise error("bounds", f"tl.gather's indices run from {low} to {high}, out of bounds for axis {axis} of {src}")
    return apply("gather", src.dtype, src, index, options=(axis,))


def histogram(input: Tensor, num_bins: int, mask: Any = None) -> Tensor:
    x, live = broadcast(input, as_tensor(True if mask is None else mask, int1))
    return apply("histogram", int32, x, live, options=(static(num_bins, "num_bins"),))


def _reduction(op: str, x: Tensor, axis: Any, keep_dims: bool, dtype: Any = None) -> Tensor:
    flat, at = _flattened(x, axis)
    return _kept(apply(op, dtype or x.dtype, flat, options=(at,)), x, axis, keep_dims)


def _flattened(x: Tensor, axis: Any) -> tuple[Tensor, int]:
    return (reshaped(x, (x.numel,)), 0) if axis is None else (x, as_axis(axis, len(x.shape)))


def _kept(result: Tensor, x: Tensor, axis: Any, keep_dims: bool) -> Tensor:
    if not keep_dims:
        return result
    return reshaped(result, (1,) * len(x.shape)) if axis is None else expand_dims(result, axis)


def _summable(input: Any, dtype: Any) -> Tensor:
    x = as_tensor(input)
    if dtype is None and x.dtype.kind < FLOAT and x.dtype.itemsize < 4:
        dtype = uint32 if x.dtype.carrier.kind == "u" else int32
    return cast(x, dtype or x.dtype)


def total(input: Any, axis: Any = None, keep_dims: bool = False, dtype: Any = None) -> Tensor:
    return _reduction("sum", _summable(input, dtype), axis, keep_dims)


def extreme(
    op: str,
    input: Any,
    axis: Any = None,
    return_indices: bool = False,
    return_indices_tie_break_left: bool = True,
    keep_dims: bool = False,
    propagate_nan: Any = None,
) -> Any:
    x = as_tensor(input)
    if return_indices:
        return _reduction(op, x, axis, keep_dims), position(f"arg{op}", x, axis, keep_dims=keep_dims)
    if x.dtype.itemsize < 4:
        x = cast(x, fp32 if x.dtype.kind == FLOAT else int32)
    return _reduction(op, x, axis, keep_dims)


def position(op: str, input: Tensor, axis: Any, tie_break_left: bool = True, keep_dims: bool = False) -> Tensor:
    return _reduction(op, input, axis, keep_dims, int32)


def bitwise(op: str, input: Tensor, axis: Any = None, keep_dims: bool = False) -> Tensor:
    return _reduction(op, input, axis, keep_dims)


def cumulative(op: str, input: Tensor, axis: int = 0, reverse: bool = False, dtype: Any = None) -> Tensor:
    x = _summable(input, dtype) if op == "cumsum" else input
    return apply(op, x.dtype, x, options=(as_axis(axis, len(x.shape)), bool(reverse)))


def _combine(function: Any, tiles: list[Tensor], axis: int, left: slice, right: slice) -> list[Tensor]:
    """Run a user's combining function on two parts of the tiles."""
    operands = [sliced(x, _along(x, axis, part)) for part in (left, right) for x in tiles]
    results = function(*operands)
    results = results if isinstance(results, tuple | list) else [results]
    return [broadcast_to(as_tensor(y, x.dtype), operands[0].shape) for x, y in zip(tiles, results, strict=True)]


def reduce(input: Any, axis: Any, combine_fn: Any, keep_dims: bool = False) -> Any:
    """Neighbours are combined in a tree, so the function need not commute."""
    inputs = list(input) if isinstance(input, tuple | list) else [input]
    tiles, at = [_flattened(x, axis)[0] for x in inputs], _flattened(inputs[0], axis)[1]
    while (length := tiles[0].shape[at]) > 1:
        pairs = _combine(combine_fn, tiles, at, slice(0, length - 1, 2), slice(1, length, 2))
        if length % 2:
            lasts = (sliced(x, _along(x, at, slice(length - 1, length))) for x in tiles)
            pairs = [cat(x, last, dim=at) for x, last in zip(pairs, lasts, strict=True)]
        tiles = pairs
    results = tuple(_kept(squeeze(x, at), inputs[0], axis, keep_dims) for x in tiles)
    return results if isinstance(input, tuple | list) else results[0]


def associative_scan(input: Any, axis: Any, combine_fn: Any, reverse: bool = False) -> Any:
    inputs = list(input) if isinstance(input, tuple | list) else [input]
    at, step = as_axis(axis, len(inputs[0].shape)), 1
    tiles = [flip(x, at) if reverse else x for x in inputs]
    while step < tiles[0].shape[at]:
        later = slice(step, None)
        combined = _combine(combine_fn, tiles, at, slice(-step), later)
        tiles, step = [inserted(x, y, _along(x, at, later)) for x, y in zip(tiles, combined, strict=True)], 2 * step
    results = tuple(flip(x, at) if reverse else x for x in tiles)
    return results if isinstance(input, tuple | list) else results[0]


def dot(
    input: Tensor,
    other: Tensor,
    acc: Any = None,
    input_precision: Any = None,
    allow_tf32: Any = None,
    max_num_imprecise_acc: Any = None,
    out_dtype: Any = None,
) -> Tensor:
    a, b, rank = input, other, len(input.shape)
    if rank not in (2, 3) or len(b.shape) != rank or a.shape[:-2] != b.shape[:-2] or a.shape[-1] != b.shape[-2]:
        raise error("input", f"tl.dot cannot multiply {a} by {b}")
    if a.dtype is not b.dtype and not (a.dtype.is_fp8() and b.dtype.is_fp8()):
        raise error("input", f"tl.dot needs operands of one type, but got {a.dtype} and {b.dtype}")
    dtype, shape = fp32 if a.dtype.kind == FLOAT else int32, (*a.shape[:-1], b.shape[-1])
    if rank == 3:
        product = full(shape, 0, dtype)
        for batch in (slice(at, at + 1) for at in range(shape[0])):
            matrix = dot(*(squeeze(sliced(x, _along(x, 0, batch)), 0) for x in (a, b)))
            product = inserted(product, matrix[None], _along(product, 0, batch))
    else:
        exact = np.float32 if dtype is fp32 else np.float64
        values = (a.values.astype(exact, copy=False) @ b.values.astype(exact, copy=False)).astype(dtype.carrier)
        product = record("dot", [materialised(a), materialised(b)], (), values, dtype, LOADED, all_axes(shape))
    if acc is not None:
        return cast(cast(acc, dtype) + product, acc.dtype)
    return cast(product, out_dtype) if out_dtype and a.dtype is types.fp16 else product


def static_assert(cond: Any, msg: str = "") -> None:
    if not cond:
        raise error("input", f"tl.static_assert fails{f': {msg}' * bool(msg)}")


def device_assert(cond: Any, msg: str = "", mask: Any = None) -> None:
    """The chip only checks it when debugging, so the kernel goes on."""
    program, holds = running(), as_tensor(cond, int1).values
    if not (holds if mask is None else holds | ~as_tensor(mask, int1).values).all():
        text = f"an assertion fails in {program}{f': {msg}' * bool(msg)}"
        program.shared.findings.add("mismatch", (program.place().site,), lambda: text, is_error=False)


def assume(cond: Any) -> None:
    """The compiler may drop whatever would run if it did not hold."""
    if not as_tensor(cond, int1).values.all():
        program = running()
        text = f"tl.assume is given what does not hold in {program}, so the compiler may get the kernel wrong"
        program.shared.findings.add("mismatch", (program.place().site,), lambda: text, is_error=False)


def device_print(prefix: Any, *args: Any, hex: bool = False) -> None:
    program = running()
    if program.shared.prints:
        shown = (x.values if isinstance(x, Tensor) else x for x in (prefix, *args))
        print(f"{program} {program.place().site}:", *shown)


def static_print(*values: Any, **options: Any) -> None:
    if running().shared.prints and not any(running().ids):
        print(*values, **options)


def compile_hint(ptr: Any, hint_name: str, hint_val: Any = None) -> None:
    if hint_name == "mayDiscretememaccess" and getattr(getattr(ptr, "node", None), "op", None) == "load":
        ptr.node.options.discrete = True


def hint(input: Any = None, *values: Any, **named: Any) -> Any:
    return input


MATHS |= {
    "abs": absolute,
    "umulhi": umulhi,
    "fmod": arithmetic("mod"),
    "relu": lambda x: maximum(x, 0),
    "sigmoid": lambda x: 1 / (1 + exp(-as_tensor(x))),
    "llrint": lambda x: cast(MATHS["rint"](x), int64),
    "ilogb": lambda x: MATHS["floor"](MATHS["log2"](absolute(x))),
    "float_as_int": partial(cast, dtype=int32, bitcast=True),
    "int_as_float": partial(cast, dtype=fp32, bitcast=True),
    "div_rz": lambda x, y: MATHS["trunc"](fdiv(x, y)),
    "max": maximum,
    "min": minimum,
    **dict.fromkeys(("fdiv", "div_rn", "fast_dividef"), fdiv),
    **{f"fast_{op}f": MATHS[op] for op in ("exp", "exp10", "log", "log2", "log10", "sin", "cos", "tan", "tanh", "pow")},
    "sqrt_rn": sqrt,
    "nearbyint": MATHS["rint"],
    "finitef": MATHS["isfinited"],
    "tgamma": MATHS["gamma"],
}
"""`tl.math`, and `libdevice` under any of its names."""
