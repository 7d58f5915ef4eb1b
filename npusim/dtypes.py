"""Element types: a table of names and widths. `formats` converts their values."""

from dataclasses import dataclass
from math import lcm

from npusim.errors import error, suggest

BLOCK = 32
"""Bytes in the unit of on-chip addressing, which the vendor calls C0."""


@dataclass(frozen=True, eq=False)
class DType:
    """An element type. `bits` is what an element occupies; `codes` is the NumPy type of its raw bits or value."""

    name: str
    bits: int
    codes: str
    is_float: bool = True

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[object, ...]:
        return (unpacked if self is not TYPES[self.name] else as_dtype, (self.name,))

    def nbytes(self, elements: int) -> int:
        """The bytes that so many packed elements take."""
        return -(-elements * self.bits // 8)

    @property
    def per_block(self) -> int:
        """Elements in 32 bytes."""
        return BLOCK * 8 // self.bits

    @property
    def per_whole_bytes(self) -> int:
        """The fewest elements that fill whole bytes."""
        return lcm(self.bits, 8) // self.bits


TYPES = {
    dtype.name: dtype
    for dtype in (
        DType("fp32", 32, "float32"),
        DType("hf32", 32, "float32"),
        DType("fp16", 16, "float16"),
        DType("bf16", 16, "uint16"),
        DType("fp8_e4m3", 8, "uint8"),
        DType("fp8_e5m2", 8, "uint8"),
        DType("fp6_e3m2", 6, "uint8"),
        DType("fp6_e2m3", 6, "uint8"),
        DType("fp4_e2m1", 4, "uint8"),
        DType("e8m0", 8, "uint8"),
        DType("int64", 64, "int64", is_float=False),
        DType("int32", 32, "int32", is_float=False),
        DType("uint32", 32, "uint32", is_float=False),
        DType("int16", 16, "int16", is_float=False),
        DType("uint16", 16, "uint16", is_float=False),
        DType("int8", 8, "int8", is_float=False),
        DType("uint8", 8, "uint8", is_float=False),
        DType("int4", 4, "uint8", is_float=False),
        DType("bit", 1, "uint8", is_float=False),
    )
}
BLOCK_SCALED = {f"mx{name}": dtype for name, dtype in TYPES.items() if name[:3] in ("fp8", "fp6", "fp4")}
"""The MX types, each with the type of its elements. Their scales are separate `e8m0` tensors."""

_UNPACKED = {name: DType(name, 8, t.codes, t.is_float) for name, t in TYPES.items() if t.bits < 8}
_SPELLINGS = {
    "float32": "fp32",
    "float16": "fp16",
    "half": "fp16",
    "bool": "bit",
    "bfloat16": "bf16",
    "float8_e4m3fn": "fp8_e4m3",
    "float8_e5m2": "fp8_e5m2",
    "float6_e3m2fn": "fp6_e3m2",
    "float6_e2m3fn": "fp6_e2m3",
    "float4_e2m1fn": "fp4_e2m1",
}


def type_name(spelling: object) -> str:
    """The proper name of a plain or block-scaled type, from any letter case or NumPy's spelling."""
    name = str(getattr(spelling, "__name__", spelling)).strip().lower()
    name = _SPELLINGS.get(name, name)
    if name not in TYPES and name not in BLOCK_SCALED:
        raise error("input", f"unknown type '{spelling}'. {suggest(name, [*TYPES, *BLOCK_SCALED])}")
    return name


def as_dtype(spelling: object) -> DType:
    """The element type that a name stands for."""
    if isinstance(spelling, DType):
        return spelling
    name = type_name(spelling)
    if name in BLOCK_SCALED:
        raise error("input", f"{name} is a pair of tensors, {BLOCK_SCALED[name]} elements and e8m0 scales; name one")
    return TYPES[name]


def unpacked(spelling: object) -> DType:
    """The same type, with a whole byte for each element."""
    dtype = as_dtype(spelling)
    return _UNPACKED.get(dtype.name, dtype)
