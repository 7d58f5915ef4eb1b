"""What each operation computes, and the vector instructions that the compiler's library spends on it."""

import math
from collections.abc import Callable
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from npusim.isa.formats import round_to_whole
from npusim.isa.vector import RELATIONS

from .types import ElementType, code_type, convert, from_codes, to_codes


class Function(NamedTuple):
    """`steps` names entries of `vector.ops`, each run over the whole tile. Without steps it is a scalar loop."""

    compute: Callable[..., Any]
    steps: str = ""


def _in_fp32(compute: Callable[..., Any], steps: str) -> Function:
    return Function(lambda *xs: compute(*(x.astype(np.float32) if x.dtype == np.float16 else x for x in xs)), steps)


def _each(function: Callable[[float], float]) -> Callable[[Any], Any]:
    """For the functions that NumPy lacks."""

    def guarded(x: float) -> float:
        try:
            return function(x)
        except OverflowError:
            return math.inf
        except ValueError:
            return math.nan

    return lambda x: np.vectorize(guarded, otypes=[np.float64])(x)[()]


def _lgamma(x: float) -> float:
    return math.inf if x <= 0 and x % 1 == 0 else math.lgamma(x)


def _erfinv(x: float) -> float:
    return x * math.inf if abs(x) == 1 else NormalDist().inv_cdf((x + 1) / 2) / math.sqrt(2)


def _umulhi(a: Any, b: Any) -> Any:
    bits, unsigned = 8 * a.dtype.itemsize, f"u{a.dtype.itemsize}"
    wide: Any = np.uint64 if bits < 64 else object
    a, b = (np.array(x, ndmin=1).astype(unsigned).astype(wide) for x in (a, b))
    return (a * b >> bits).astype(unsigned)


def _where(mask: Any, a: Any, b: Any) -> Any:
    return np.where(mask, a, b)[()]


def _bitcast(values: Any, source: ElementType, target: ElementType) -> Any:
    codes = to_codes(np.asarray(values, source.carrier), source)
    return from_codes(codes.view(code_type(target))[()], target)


def _philox(seed: Any, c0: Any, c1: Any, c2: Any, c3: Any, rounds: int, word: int) -> Any:
    """One word of Philox 4x32 (Salmon, Moraes, Dror and Shaw, 2011)."""
    low = np.uint64(0xFFFFFFFF)
    k0, k1 = seed & low, seed >> np.uint64(32)
    c0, c1, c2, c3 = (c.astype(np.uint64) for c in (c0, c1, c2, c3))
    for _ in range(rounds):
        first, second = c0 * np.uint64(0xD2511F53), c2 * np.uint64(0xCD9E8D57)
        c0, c1, c2, c3 = second >> 32 ^ c1 ^ k0, second & low, first >> 32 ^ c3 ^ k1, first & low
        k0, k1 = (k0 + np.uint64(0x9E3779B9)) & low, (k1 + np.uint64(0xBB67AE85)) & low
    return np.broadcast_arrays(c0, c1, c2, c3)[word][()]


def _polynomial(terms: int, around: str = "") -> str:
    return f"{around} {'mul add ' * terms}"


_PERIODIC, _INVERSE = _polynomial(8, "mul cast cast sub"), _polynomial(9, "abs min div max")
_HYPERBOLIC, _AREA = "exp div add mul", "mul add sqrt add ln"
FLOAT_FUNCTIONS = {
    "exp": _in_fp32(np.exp, "exp"),
    "exp2": _in_fp32(np.exp2, "mul exp"),
    "exp10": _in_fp32(lambda x: 10**x, "mul exp"),
    "expm1": _in_fp32(np.expm1, "exp add"),
    "log": _in_fp32(np.log, "ln"),
    "log2": _in_fp32(np.log2, "ln div"),
    "log10": _in_fp32(np.log10, "ln mul"),
    "log1p": _in_fp32(np.log1p, "add ln"),
    "sqrt": _in_fp32(np.sqrt, "sqrt"),
    "rsqrt": _in_fp32(lambda x: 1 / np.sqrt(x), "sqrt div"),
    "cbrt": _in_fp32(np.cbrt, "abs ln mul exp mul"),
    "reciprocal": _in_fp32(lambda x: 1 / x, "fill div"),
    "pow": _in_fp32(np.power, "abs ln mul exp cast compare select mul"),
    "hypot": _in_fp32(np.hypot, "mul mul add sqrt"),
    "ldexp": _in_fp32(lambda x, n: x * np.exp2(n), "mul exp mul"),
    "sin": _in_fp32(np.sin, _PERIODIC),
    "cos": _in_fp32(np.cos, _PERIODIC),
    "tan": _in_fp32(np.tan, _PERIODIC + "div"),
    "asin": _in_fp32(np.arcsin, _INVERSE),
    "acos": _in_fp32(np.arccos, _INVERSE),
    "atan": _in_fp32(np.arctan, _INVERSE),
    "atan2": _in_fp32(np.arctan2, _INVERSE + "div compare select add"),
    "sinh": _in_fp32(np.sinh, _HYPERBOLIC),
    "cosh": _in_fp32(np.cosh, _HYPERBOLIC),
    "tanh": _in_fp32(np.tanh, "min max mul exp add add div"),
    "asinh": _in_fp32(np.arcsinh, _AREA),
    "acosh": _in_fp32(np.arccosh, _AREA),
    "atanh": _in_fp32(np.arctanh, "add sub div ln mul"),
    "erf": _in_fp32(_each(math.erf), _polynomial(10, "min max div")),
    "erfc": _in_fp32(_each(math.erfc), _polynomial(10, "min max div")),
    "erfinv": _in_fp32(_each(_erfinv), _polynomial(16, "ln sqrt div")),
    "gamma": _in_fp32(
        _each(lambda x: math.gamma(x) if x else math.copysign(math.inf, x)), _polynomial(16, "ln exp div")
    ),
    "lgamma": _in_fp32(_each(_lgamma), _polynomial(16, "ln ln div")),
    "cyl_bessel_i0": _in_fp32(lambda x: np.i0(x)[()], _polynomial(30, "abs exp sqrt div")),
    "floor": Function(np.floor, "cast"),
    "ceil": Function(np.ceil, "cast"),
    "trunc": Function(np.trunc, "cast"),
    "rint": Function(np.rint, "cast"),
    "round": Function(lambda x: round_to_whole(x, "round"), "cast"),
    "copysign": Function(np.copysign, "abs compare mul select"),
    "nextafter": Function(np.nextafter, "compare select add"),
}
"""These take floats, and give their operands' type."""
TESTS = {
    "isnan": Function(np.isnan, "compare"),
    "isinf": Function(np.isinf, "abs compare"),
    "isfinited": Function(np.isfinite, "abs compare"),
    "signbit": Function(np.signbit, "compare"),
}
ELEMENTWISE = {
    "add": Function(np.add, "add"),
    "sub": Function(np.subtract, "sub"),
    "mul": Function(np.multiply, "mul"),
    "div": Function(np.divide, "div"),
    "floordiv": Function(lambda a, b: (a - np.fmod(a, b)) // b, "div"),  # toward zero, as in C
    "mod": Function(np.fmod, "div cast mul sub"),
    "and": Function(np.bitwise_and, "and"),
    "or": Function(np.bitwise_or, "or"),
    "xor": Function(np.bitwise_xor, "or and not and"),
    "not": Function(np.invert, "not"),
    "shl": Function(np.left_shift, "shl"),
    "shr": Function(np.right_shift, "shr"),
    "neg": Function(np.negative, "mul"),
    "abs": Function(np.abs, "abs"),
    "maximum": Function(np.maximum, "max"),
    "minimum": Function(np.minimum, "min"),
    "fma": Function(lambda a, b, c: a.astype(np.float64) * b + c, "mul add"),
    "umulhi": Function(lambda a, b: _umulhi(a, b).reshape(np.broadcast(a, b).shape)[()]),
    "philox": Function(_philox),
    "where": Function(_where, "select"),
    "cast": Function(convert, "cast"),
    "bitcast": Function(_bitcast, "copy"),
    **{name: Function(relation, "compare") for name, relation in RELATIONS.items()},
    **FLOAT_FUNCTIONS,
    **TESTS,
}


def _wide(x: Any) -> Any:
    return np.float64 if x.dtype.kind == "f" else x.dtype


def _first_of(find: Callable[..., Any]) -> Function:
    return Function(lambda x, axis: find(x, axis), "max compare select")


def _scan(function: np.ufunc, step: str) -> Function:
    def compute(x: Any, axis: int, reverse: bool) -> Any:
        turned = (lambda y: np.flip(y, axis)) if reverse else (lambda y: y)
        return turned(function.accumulate(turned(x), axis, _wide(x)))

    return Function(compute, step)


def _sort(x: Any, axis: int, descending: bool) -> Any:
    return np.flip(np.sort(x, axis), axis) if descending else np.sort(x, axis)


def _histogram(x: Any, mask: Any, bins: int) -> Any:
    return np.bincount(x[mask & (x >= 0) & (x < bins)].astype(np.int64), minlength=bins)


FUNCTIONS = {
    **ELEMENTWISE,
    "sum": Function(lambda x, axis: np.add.reduce(x, axis, _wide(x)), "add"),
    "max": Function(np.maximum.reduce, "max"),
    "min": Function(np.minimum.reduce, "min"),
    "xor_sum": Function(np.bitwise_xor.reduce, "or and not and"),
    "reduce_or": Function(np.bitwise_or.reduce, "or"),
    "argmax": _first_of(np.argmax),
    "argmin": _first_of(np.argmin),
    "cumsum": _scan(np.add, "add"),
    "cumprod": _scan(np.multiply, "mul"),
    "sort": Function(_sort, "gather gather gather"),
    "flip": Function(np.flip, "gather"),
    "gather": Function(np.take_along_axis, "gather"),
    "histogram": Function(_histogram),
    "cat": Function(lambda a, b, axis: np.concatenate([a, b], axis), "copy"),
    "join": Function(lambda a, b: np.stack([a, b], -1), "transpose transpose"),
    "interleave": Function(lambda a, b: np.stack([a, b], -1).reshape(*a.shape[:-1], -1), "transpose transpose"),
    "arange": Function(np.arange, "iota"),
    "reshape": Function(np.reshape, "copy"),
    "move": Function(lambda x, flipped=(): np.flip(x, flipped) if flipped else x, "copy"),
}
