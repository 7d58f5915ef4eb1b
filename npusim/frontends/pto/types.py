"""The types of `.pto` values, read from their text, and what a name stands for while a kernel is traced."""

import re
from dataclasses import dataclass
from functools import lru_cache
from math import inf, prod
from typing import NamedTuple, TypeVar

from npusim.dtypes import TYPES, DType
from npusim.errors import error, suggest
from npusim.frontends.pto.syntax import Op
from npusim.isa import formats, layouts
from npusim.isa.views import Tensor, View
from npusim.lang.scalars import Scalar

_ELEMENTS = {"f32": "fp32", "f16": "fp16", "bf16": "bf16", "f8E4M3FN": "fp8_e4m3", "f8E5M2": "fp8_e5m2"} | {
    f"{sign}i{bits}": f"{'u' if sign == 'u' and bits < 64 else ''}int{bits}"
    for sign in ("", "s", "u")
    for bits in (8, 16, 32, 64)
}
SPACES = {
    "vec": "ub",
    "ub": "ub",
    "mat": "l1",
    "left": "l0a",
    "right": "l0b",
    "acc": "l0c",
    "bias": "bt",
    "scaling": "fb",
}
_LAYOUTS = {
    "row_major": {"none_box": "row", "row_major": "zz", "col_major": "zn"},
    "col_major": {"none_box": "col", "row_major": "nz"},
}
_PADS = {"0": None, "1": "zero", "2": "max", "3": "min", "null": None, "zero": "zero", "max": "max", "min": "min"}
_TILE_KEYS = ("loc", "dtype", "rows", "cols", "v_row", "v_col", "valid", "blayout", "slayout", "fractal", "pad")
_GM_VIEWS = ("pto.tensor_view", "pto.partition_tensor_view", "pto.tile_view", "memref")

T = TypeVar("T")


@dataclass(frozen=True)
class ScalarType:
    name: str


@dataclass(frozen=True)
class PointerType:
    dtype: DType


@dataclass(frozen=True)
class WindowType:
    """A tensor in GM, or a part of one. An extent of None is known only at run time."""

    shape: tuple[int | None, ...]
    dtype: DType


@dataclass(frozen=True)
class TileType:
    """`shape` fixes the storage, and `valid` the top-left part that ops work on."""

    space: str
    dtype: DType
    shape: tuple[int, int]
    valid: tuple[int | None, int | None]
    layout: str
    pad: str | None
    count: int
    """How many such tiles lie side by side, in a multi-buffer."""


Type = ScalarType | PointerType | WindowType | TileType


def choose(table: dict[str, T], name: object, what: str) -> T:
    if not isinstance(name, str) or name not in table:
        raise error("input", f"unknown {what} '{name}'. {suggest(name, table)}")
    return table[name]


def element_type(name: str) -> DType:
    return TYPES[choose(_ELEMENTS, name, "element type")]


def result_type(op: Op, kind: type[T]) -> T:
    """The last type of a statement, which is that of its result."""
    found = parse_type(op.types[-1]) if op.types else None
    if not isinstance(found, kind):
        noun = kind.__name__.removesuffix("Type").lower().replace("window", "tensor view")
        raise error("input", f"{op.name} must end with a {noun} type", op.site)
    return found


@lru_cache(maxsize=4096)
def parse_type(text: str) -> Type:
    name, _, inside = text.removeprefix("!").removesuffix(">").partition("<")
    fields = ["".join(part.split()) for part in inside.split(",")]
    if re.fullmatch(r"index|[su]?i([1-9]|[1-5]\d|6[0-4])|f16|bf16|f32|f64", text):
        return ScalarType(text)
    if name in ("pto.tile_buf", "pto.multi_tile_buf") or (not name and len(fields) > 1 and fields[1] != "gm"):
        return _tile_type(fields)
    if name == "pto.ptr" or name in _GM_VIEWS or not name:
        if any(field not in ("gm", "#pto.address_space<gm>") for field in fields[1:]):
            raise error("input", f"unsupported type {text}: pointers and views must be plain, and in GM")
        shape, dtype = _shaped(fields[0])
        return WindowType(shape, dtype) if shape else PointerType(dtype)
    raise error("input", f"unknown type {text}")


def _extent(text: str, least: int = 0) -> int | None:
    if text in ("?", "-1"):
        return None
    if not re.fullmatch(r"[0-9]{1,18}", text) or int(text) < least:
        raise error("input", f"'{text}' is not a valid size")
    return int(text)


def _shaped(text: str) -> tuple[tuple[int | None, ...], DType]:
    *extents, element = text.split("x")
    return tuple(map(_extent, extents)), element_type(element)


def _tile_type(fields: list[str]) -> TileType:
    keys = dict(field.split("=", 1) for field in fields if "=" in field)
    for key in keys:
        choose(dict.fromkeys((*_TILE_KEYS, "compact", "count")), key, "tile attribute")
    positional = [field for field in fields if "=" not in field]
    if len(positional) == 2 and positional[1].count("x") == 2:
        keys |= dict(zip(("loc", "rows", "cols", "dtype"), (positional[0], *positional[1].split("x")), strict=True))
    elif positional or not {"loc", "dtype", "rows", "cols"} <= keys.keys():
        raise error("input", "a tile type is <vec, 16x16xf16> or <loc=vec, dtype=f16, rows=16, cols=16, ...>")
    if "valid" in keys:
        keys["v_row"], _, keys["v_col"] = keys["valid"].partition("x")
    rows, cols, count = _extent(keys["rows"], 1), _extent(keys["cols"], 1), _extent(keys.get("count", "1"), 1)
    if rows is None or cols is None or count is None:
        raise error("input", "the rows and cols of a tile must be static; only its valid shape may be '?'")
    space = choose(SPACES, keys["loc"], "tile location")
    inner_layouts = choose(_LAYOUTS, keys.get("blayout", "row_major"), "blayout")
    choose(dict.fromkeys(("512", "1024")), keys.get("fractal", "512"), "fractal size")
    if keys.get("compact", "0") not in ("0", "1"):
        raise error("input", f"compact={keys['compact']} is not supported: only 0 and 1 keep rows on 32-byte blocks")
    return TileType(
        space,
        element_type(keys["dtype"]),
        (rows, cols),
        (_extent(keys.get("v_row", keys["rows"])), _extent(keys.get("v_col", keys["cols"]))),
        choose(inner_layouts, keys.get("slayout", "none_box"), "slayout"),
        choose(_PADS, keys.get("pad", "0"), "pad"),
        count,
    )


Number = int | float | Scalar
"""A `Scalar` lies in a register: its value is computed only if it steers."""


class Pointer(NamedTuple):
    """An address in GM: `offset` bytes into an argument."""

    tensor: Tensor
    offset: int
    dtype: DType

    def advanced(self, elements: int) -> "Pointer":
        return Pointer(self.tensor, self.offset + elements * self.dtype.bits // 8, self.dtype)

    def view(self, shape: tuple[int, ...], strides: tuple[int, ...]) -> View:
        return self.tensor.window(self.offset, shape, strides, self.dtype)


class Window(NamedTuple):
    """A tensor view, or a partition of one. It is only a description, and may reach past its argument's end."""

    start: Pointer
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def dense(cls, start: Pointer, shape: tuple[int, ...]) -> "Window":
        return cls(start, shape, tuple(prod(shape[axis + 1 :]) for axis in range(len(shape))))


@dataclass(eq=False)
class Tile:
    """Bytes on the chip, seen as the matrix `whole`. Ops work on its top-left `rows` × `columns`."""

    whole: View
    rows: int
    columns: int
    pad: str | None = None

    def __post_init__(self) -> None:
        self.resize(self.rows, self.columns)

    def resize(self, rows: int, columns: int) -> None:
        if not (0 <= rows <= self.whole.shape[0] and 0 <= columns <= self.whole.shape[1]):
            raise error("bounds", f"a valid shape of {rows}×{columns} does not fit {self.whole}")
        self.rows, self.columns = rows, columns

    @property
    def valid(self) -> View:
        return self.whole[: self.rows, : self.columns]

    def part(self, row: int, column: int, rows: int, columns: int) -> View:
        if min(row, column, rows, columns) < 0:
            raise error("bounds", f"{rows}×{columns} elements at ({row}, {column}) are out of bounds for {self.whole}")
        return self.whole[row : row + rows, column : column + columns]

    def under(self, other: "Tile") -> View:
        """The part that lines up with the valid part of another tile."""
        return self.whole[: other.rows, : other.columns]

    @property
    def by_columns(self) -> bool:
        """Whether it is stored a column at a time."""
        return self.whole.layout == "nd" and self.whole.strides[1] != 1

    @property
    def pad_value(self) -> float | None:
        dtype = self.whole.dtype
        if self.pad in (None, "zero"):
            return None if self.pad is None else 0
        largest = inf if dtype.is_float else formats.largest(dtype)
        return largest if self.pad == "max" else 0 if dtype.name.startswith("u") else -largest - 1


class Tiles(NamedTuple):
    """The slots of a multi-buffer."""

    slots: list[Tile]


def overlay(start: View, shape: tuple[int, ...], dtype: DType, layout: str = "row") -> View:
    """A compact matrix on the bytes that begin where `start` does."""
    strides, _ = layouts.arrange(start.space, shape, dtype, layout)
    return start.tensor.window(start.offset, shape, strides, dtype, "nd" if layout in ("row", "col") else layout)
