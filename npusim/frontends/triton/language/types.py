"""Triton's types, the rules by which they combine, and conversion between them."""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from npusim.dtypes import TYPES
from npusim.errors import error
from npusim.isa import formats

BOOLEAN, INTEGER, FLOAT, POINTER = range(4)


class ElementType:
    """A `tl.dtype`. NumPy's `carrier` holds its values, and the chip's type `stored` its bytes."""

    def __init__(self, name: str, bits: int, carrier: str, stored: str | None) -> None:
        self.name, self.carrier, self.stored = name, np.dtype(carrier), TYPES[stored] if stored else None
        self.primitive_bitwidth = self.int_bitwidth = bits
        self.itemsize = max(1, bits // 8)
        self.kind = {"b": BOOLEAN, "f": FLOAT}.get(self.carrier.kind, INTEGER)
        self.is_native = self.carrier.itemsize == self.itemsize
        self.scalar = self

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return (pointer_type, (self.element_ty,)) if self.kind == POINTER else (_named, (self.name,))

    def __getattr__(self, query: str) -> Any:
        """Triton has a method for each type, such as `is_fp16`."""
        name = query.removeprefix("is_")
        if not query.startswith("is_") or not (name in ELEMENT_TYPES or name in _FAMILIES):
            raise AttributeError(f"a Triton type has no attribute '{query}'")
        return lambda: _FAMILIES[name](self) if name in _FAMILIES else self.name == name

    @property
    def fp_mantissa_width(self) -> int:
        return -int(np.log2(formats.epsilon(self.stored or "fp32")))

    def get_int_max_value(self) -> int:
        return int(np.iinfo(self.carrier).max)

    def get_int_min_value(self) -> int:
        return int(np.iinfo(self.carrier).min)


class PointerType(ElementType):
    """A pointer's value counts elements from the start of the tensor that it points into."""

    def __init__(self, element_ty: ElementType) -> None:
        super().__init__(f"pointer<{element_ty}>", 64, "int64", "int64")
        self.element_ty, self.kind = element_ty, POINTER


class BlockType(NamedTuple):
    element_ty: ElementType
    shape: tuple[int, ...]

    @property
    def scalar(self) -> ElementType:
        return self.element_ty

    def is_block(self) -> bool:
        return True


_FAMILIES = {
    "floating": lambda t: t.kind == FLOAT,
    "standard_floating": lambda t: t.kind == FLOAT and t.itemsize > 1,
    "fp8": lambda t: t.name.startswith("fp8"),
    "int": lambda t: t.kind < FLOAT,
    "int_signed": lambda t: t.kind == INTEGER and t.carrier.kind == "i",
    "int_unsigned": lambda t: t.carrier.kind in "ub",
    "bool": lambda t: t.kind == BOOLEAN,
    "ptr": lambda t: t.kind == POINTER,
    "block": lambda t: False,
}
_INTEGERS = [(f"{sign}int{bits}", bits) for sign in ("", "u") for bits in (8, 16, 32, 64)]
ELEMENT_TYPES = {
    row[0]: ElementType(*row)
    for row in (
        *((name, bits, name, "int64" if bits == 64 else name) for name, bits in _INTEGERS),
        ("int1", 1, "bool", "uint8"),
        ("fp64", 64, "float64", None),
        ("fp32", 32, "float32", "fp32"),
        ("fp16", 16, "float16", "fp16"),
        ("bf16", 16, "float32", "bf16"),
        ("fp8e4nv", 8, "float32", "fp8_e4m3"),
        ("fp8e5", 8, "float32", "fp8_e5m2"),
        *((name, 8, "float32", None) for name in ("fp8e4b8", "fp8e4b15", "fp8e5b16")),
    )
}
PUBLIC_TYPES = {name.replace("fp", "float").replace("bf16", "bfloat16"): t for name, t in ELEMENT_TYPES.items()}
"""By their names in `triton.language`."""
int1, int32, int64, uint32, uint64, fp16, bf16, fp32, fp64 = (
    ELEMENT_TYPES[name] for name in ("int1", "int32", "int64", "uint32", "uint64", "fp16", "bf16", "fp32", "fp64")
)


def _named(name: str) -> ElementType:
    return ELEMENT_TYPES[name]


_pointer_type = cache(PointerType)


def pointer_type(element_ty: ElementType, address_space: int = 1, const: bool = False) -> PointerType:
    return _pointer_type(element_ty)


def as_type(dtype: Any) -> ElementType:
    if not isinstance(dtype, ElementType | BlockType):
        raise error("input", f"{dtype!r} is not a Triton type, such as tl.float32")
    return dtype.scalar


def type_of(number: Any) -> ElementType:
    """The type that a Python number has on its own."""
    if isinstance(number, bool | np.bool_):
        return int1
    if isinstance(number, float | np.floating):
        return fp32
    if not isinstance(number, int | np.integer):
        advice = ". A pointer that is None can only be tested, as in `if p is not None`" * (number is None)
        raise error("input", f"{number!r} is neither a Triton tensor nor a number{advice}")
    return (
        int32 if -(2**31) <= number < 2**31 else uint32 if 0 < number < 2**32 else int64 if number < 2**63 else uint64
    )


@cache
def promoted(a: ElementType, b: ElementType, divides: bool = False) -> ElementType:
    """The type in which two tensors are combined."""
    if POINTER in (a.kind, b.kind):
        if a is not b:
            raise error("input", f"{a} and {b} cannot be combined in this way")
        return a
    if FLOAT not in (a.kind, b.kind):
        if divides and a.is_int_signed() != b.is_int_signed():
            raise error("input", f"Triton cannot divide {a} by {b}, since only one is signed. Cast one of them")
        return max(a, b, key=lambda t: (t.primitive_bitwidth, t.is_int_unsigned()))
    if fp64 in (a, b):
        return fp64
    if a is b and not divides:
        return a
    return fp16 if not divides and fp32 not in (a, b) and (fp16 in (a, b) or (a.is_fp8() and b.is_fp8())) else fp32


def held(values: Any, dtype: ElementType) -> Any:
    """The values as this type holds them: floats round to nearest, and integers wrap."""
    if not dtype.is_native:
        if dtype.stored is None:
            raise error("unsupported", f"npusim has no type {dtype}")
        return formats.round_to(values, dtype.stored)[()]
    return values if values.dtype == dtype.carrier else values.astype(dtype.carrier)


def convert(values: Any, target: ElementType, mode: str = "rint", saturate: bool = False) -> Any:
    """A cast. A float loses its fraction and saturates at 32 bits, from where a narrower integer wraps."""
    if target.kind == FLOAT:
        return held(values, target) if mode == "rint" else formats.round_to(values, target.stored or "fp32", mode)[()]
    if target.kind == BOOLEAN:
        return values != 0
    if saturate and target.stored:
        values = formats.encode(values, target.stored, "trunc")[()]
    elif values.dtype.kind == "f":
        values = formats.encode(values, "int32" if target.itemsize < 4 or target is int32 else "int64", "trunc")[()]
    return values.astype(target.carrier)


def to_codes(values: Any, dtype: ElementType) -> Any:
    """An array whose bytes are those of the values on the chip."""
    return values if dtype.is_native else formats.encode(values, dtype.stored or "fp32")


def from_codes(codes: Any, dtype: ElementType) -> Any:
    if dtype.kind == BOOLEAN:
        return codes != 0
    return codes if dtype.is_native else formats.decode(np.asarray(codes), dtype.stored or "fp32")[()]


def code_type(dtype: ElementType) -> np.dtype:
    return dtype.carrier if dtype.is_native and dtype.kind != BOOLEAN else np.dtype(f"u{dtype.itemsize}")
