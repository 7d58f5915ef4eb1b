"""Scalar operands: values in registers, and the numbers that a kernel writes."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from math import isinf
from operator import index
from typing import Any

import numpy as np

from npusim.dtypes import TYPES, DType
from npusim.errors import error
from npusim.isa import formats
from npusim.isa.instruction import Register

_REGISTER_RANGE = range(-(2**63), 2**63)


def _operator(operation: str, reflected: bool = False) -> Callable[..., Scalar]:
    def apply(self: Scalar, other: Scalar | float | None = None) -> Scalar:
        return self._compute(operation, *((other, self) if reflected else (self, other)))

    return apply


class Scalar:
    """A value in a register. Its operators are Scalar instructions, and it works wherever Python takes a number."""

    __array_ufunc__ = None  # a NumPy number on its left leaves the operator to it

    def __init__(
        self,
        compute: Callable[..., Scalar],
        follow: Callable[[Register], int | float],
        register: Register,
        free: list[Register],
    ) -> None:
        self._compute, self._follow, self.register, self._free = compute, follow, register, free

    def __del__(self) -> None:
        # Reusing registers lets the iterations of a loop share their instructions.
        self._free.append(self.register)

    def __repr__(self) -> str:
        return "a register (core.print shows its value)"

    def item(self) -> int | float:
        """The number that it holds."""
        return self._follow(self.register)

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __index__(self) -> int:
        if isinstance(value := self.item(), float):
            raise error("input", f"this register holds the float {value}, where a whole number is needed. Use int()")
        return value

    def __round__(self, digits: int | None = None) -> int | float:
        return round(self.item(), digits)

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec)

    def __divmod__(self, other: Scalar | float) -> tuple[Scalar, Scalar]:
        return self // other, self % other

    def __rdivmod__(self, other: float) -> tuple[Scalar, Scalar]:
        return other // self, other % self

    def __pos__(self) -> Scalar:
        return self

    def __pow__(self, exponent: Scalar | float) -> float:
        return self.item() ** (exponent.item() if isinstance(exponent, Scalar) else exponent)

    def __rpow__(self, base: float) -> float:
        return base ** self.item()

    def __mul__(self, other: Any) -> Any:
        return other * index(self) if isinstance(other, list | tuple) else self._compute("mul", self, other)

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __rmul__, __trunc__ = __mul__, __int__
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _operator("floordiv", True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", True)
    __and__ = __rand__ = _operator("and")
    __or__ = __ror__ = _operator("or")
    __xor__ = __rxor__ = _operator("xor")
    __lshift__, __rlshift__ = _operator("shl"), _operator("shl", True)
    __rshift__, __rrshift__ = _operator("shr"), _operator("shr", True)
    __lt__, __le__, __gt__, __ge__ = _operator("lt"), _operator("le"), _operator("gt"), _operator("ge")
    __eq__, __ne__ = _operator("eq"), _operator("ne")  # type: ignore[assignment]
    __neg__, __abs__, __invert__ = _operator("neg"), _operator("abs"), _operator("not")
    __hash__ = None  # type: ignore[assignment]


def fitted(number: Any, dtype: DType | None, c_casts: bool = False) -> float:
    """A number for an operand of this type, or for a register. One that it cannot hold is refused, or cast as in C."""
    number = number.item() if isinstance(number, np.generic) else number
    whole = isinstance(number, int)
    dtype = dtype or TYPES["int64" if whole else "fp32"]
    low, high = _safe_range(dtype)
    if low <= number <= high and (whole or dtype.is_float or number % 1 == 0):
        return number
    if whole and number not in _REGISTER_RANGE:
        raise error("input", f"{number} does not fit a register's 64 bits")
    if (dtype.is_float and isinf(number)) or not formats.unfit(number, dtype):
        return number
    if c_casts:
        with np.errstate(all="ignore"):
            codes = formats.encode([number], dtype, "rint" if dtype.is_float else "trunc", saturate=False)
        return formats.decode(codes, dtype).item()
    if low <= number <= high:
        raise error("input", f"{number} would lose its fraction as {dtype}. Round it, or cast the tensor to a float")
    advice = ". For infinity, write float('inf'), or .inf in YAML" * dtype.is_float
    raise error("input", f"{number} does not fit {dtype}, whose largest value is {formats.largest(dtype)}{advice}")


@cache
def _safe_range(dtype: DType) -> tuple[float, float]:
    high = min(formats.largest(dtype), _REGISTER_RANGE[-1])
    if dtype.is_float:
        return formats.smallest(dtype) if dtype.name == "e8m0" else -high, high
    return -high - 1 if dtype.name.startswith("int") else 0, high
