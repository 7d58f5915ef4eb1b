"""The `arith` dialect. Scalars are Python numbers, wrapped or rounded to their type after each op."""

import operator
from collections.abc import Callable, Sequence
from math import isfinite
from typing import Any

import numpy as np

from npusim.errors import error
from npusim.frontends.pto.syntax import Bits, Op
from npusim.frontends.pto.types import ScalarType, choose, element_type, result_type
from npusim.isa import formats

Number = int | float


def _divide(a: int, b: int) -> int:
    """Towards zero, as in C."""
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


_SIGNED: dict[str, Callable[..., Any]] = {
    "addi": operator.add,
    "subi": operator.sub,
    "muli": operator.mul,
    "divsi": _divide,
    "remsi": lambda a, b: a - _divide(a, b) * b,
    "floordivsi": operator.floordiv,
    "ceildivsi": lambda a, b: -(-a // b),
    "maxsi": max,
    "minsi": min,
    "andi": operator.and_,
    "ori": operator.or_,
    "xori": operator.xor,
    "shli": lambda a, b: a << b % 64,
    "shrsi": lambda a, b: a >> b % 64,
}
_UNSIGNED: dict[str, Callable[..., Any]] = {
    "divui": operator.floordiv,
    "remui": operator.mod,
    "ceildivui": lambda a, b: -(-a // b),
    "maxui": max,
    "minui": min,
    "shrui": lambda a, b: a >> b % 64,
}
_FLOAT: dict[str, Callable[..., Any]] = {
    "addf": np.add,
    "subf": np.subtract,
    "mulf": np.multiply,
    "divf": np.divide,
    "maximumf": np.maximum,
    "minimumf": np.minimum,
}
_CASTS = ("index_cast", "extsi", "trunci", "sitofp", "fptosi", "fptoui", "extf", "truncf", "unrealized_conversion_cast")
_UNSIGNED_CASTS = ("index_castui", "extui", "uitofp")
_ORDERS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_INTEGER_TESTS = {
    sign + name: test for name, test in _ORDERS.items() for sign in ([""] if name in ("eq", "ne") else "su")
}
_FLOAT_TESTS = {kind + name: test for name, test in _ORDERS.items() for kind in "ou"}

OPS: dict[str, tuple[int, tuple[str, ...]]] = {
    **{f"arith.{name}": (2, ()) for name in (*_SIGNED, *_UNSIGNED, *_FLOAT)},
    **{f"arith.{name}": (1, ("to",)) for name in (*_CASTS[:-1], *_UNSIGNED_CASTS)},
    "builtin.unrealized_conversion_cast": (1, ("to",)),
    "arith.negf": (1, ()),
    "arith.constant": (1, ("true", "false", "0")),  # the last is dense<0>
    "arith.cmpi": (2, tuple(_INTEGER_TESTS)),
    "arith.cmpf": (2, tuple(_FLOAT_TESTS)),
}
"""Each op, with how many operands it takes and the keywords that it may carry."""


def evaluate(op: Op, operands: Sequence[Any]) -> Number:
    name = op.name.partition(".")[2]
    if name == "constant" and op.words:
        return int(op.words == ["true"])
    if len(operands) != OPS[op.name][0] or not all(isinstance(operand, Number) for operand in operands):
        raise error("input", f"{op.name} takes {OPS[op.name][0]} scalar operands", op.site)
    kind = result_type(op, ScalarType).name
    if name in _UNSIGNED or name in _UNSIGNED_CASTS or (name == "cmpi" and "".join(op.words).startswith("u")):
        operands = [operand % 2 ** width(op.types[0]) for operand in operands]
    if name in _SIGNED or name in _UNSIGNED:
        if not all(isinstance(operand, int) for operand in operands):
            raise error("input", f"{op.name} takes integers", op.site)
        if operands[1] == 0 and ("div" in name or "rem" in name):
            raise error("bounds", f"{op.name} divides {operands[0]} by zero", op.site)
        return convert((_SIGNED.get(name) or _UNSIGNED[name])(*operands), kind)
    if name in _FLOAT:
        with np.errstate(all="ignore"):
            return convert(float(_FLOAT[name](*map(float, operands))), kind)
    if name == "cmpi":
        return int(choose(_INTEGER_TESTS, "".join(op.words), "comparison")(*operands))
    if name == "cmpf":
        test = choose(_FLOAT_TESTS, "".join(op.words), "comparison")
        return int(op.words[0][0] == "u" if any(operand != operand for operand in operands) else test(*operands))
    value = operands[0]
    if name == "constant" and isinstance(value, Bits) and is_float(kind):
        return _from_bits(value, kind)
    return convert(-value if name == "negf" or (name == "extsi" and op.types[0] == "i1") else value, kind)


def is_float(kind: str) -> bool:
    return "f" in kind


def convert(value: Number, kind: str) -> Number:
    """The value as a scalar of this type holds it. A true `i1` is 1."""
    if is_float(kind):
        return float(value if kind == "f64" else formats.round_to(np.float64(value), element_type(kind)))
    if not isfinite(value):
        raise error("bounds", f"{value} has no value as {kind}")
    span = 2 ** width(kind)
    value = int(value) % span
    return value - span if 2 * value >= span > 2 and kind[0] != "u" else value


def width(kind: str) -> int:
    """The bits of an integer type. Any other fills a register."""
    digits = kind.lstrip("sui")
    return min(int(digits), 64) if digits.isdigit() else 64


def _from_bits(bits: int, kind: str) -> float:
    size = {"f16": 2, "f64": 8}.get(kind, 4)
    pattern = (bits << 16 if kind == "bf16" else bits) % 256**size
    return float(np.frombuffer(pattern.to_bytes(size, "little"), f"<f{size}")[0])
