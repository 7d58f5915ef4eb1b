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
from npusim.isa.overlap import first_shared_byte
from npusim.isa.views import Tensor, View
from npusim.lang.scalars import Scalar

_FLOATS = {"f32": "fp32", "f16": "fp16", "bf16": "bf16", "f8E4M3FN": "fp8_e4m3", "f8E5M2": "fp8_e5m2"}
_ELEMENTS = {**_FLOATS, "!pto.f8E8M0": "e8m0"} | {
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
GM_LAYOUTS = ("nd", "dn", "nz")
CUBE_SPACES = ("l0a", "l0b", "l0c")
_LAYOUTS = {
    "row_major": {"none_box": "row", "row_major": "zz", "col_major": "zn"},
    "col_major": {"none_box": "col", "row_major": "nz", "col_major": "nn"},
}
_PADS = {"0": None, "1": "zero", "2": "max", "3": "min", "null": None, "zero": "zero", "max": "max", "min": "min"}
_TILE_KEYS = ("loc", "dtype", "rows", "cols", "v_row", "v_col", "valid", "blayout", "slayout", "fractal", "pad")
_GM_VIEWS = ("pto.tensor_view", "pto.partition_tensor_view", "pto.tile_view", "memref")

T = TypeVar("T")


@dataclass(frozen=True)
class ScalarType:
    name: str


@dataclass(frozen=True)
class ArrayType:
    shape: tuple[int | None, ...]


@dataclass(frozen=True)
class PointerType:
    dtype: DType


@dataclass(frozen=True)
class AddressType(PointerType):
    """An `i64` argument of which the kernel makes a pointer."""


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
    compact: bool
    count: int
    """How many such tiles lie side by side, in a multi-buffer."""
    row_plus_one: bool = False

    @property
    def holds_mx_scales(self) -> bool:
        return self.space == "fb" and self.dtype.name == "e8m0"


Type = ScalarType | ArrayType | PointerType | WindowType | TileType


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
    if text == "vector<4xi16>":  # the counts that tmrgsort leaves, which no op reads
        return ScalarType("i64")
    if name in ("pto.local_array", "pto.eventid_array"):
        return ArrayType(_shaped(fields[0])[0] if "x" in fields[0] else (_extent(fields[0]),))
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
    *extents, element = re.split(r"x(?!2$)", text)  # the name of a packed type ends in x2
    return tuple(map(_extent, extents)), element_type(element)


def _tile_type(fields: list[str]) -> TileType:
    keys = dict(field.split("=", 1) for field in fields if "=" in field)
    for key in keys:
        choose(dict.fromkeys((*_TILE_KEYS, "compact", "count")), key, "tile attribute")
    positional = [field for field in fields if "=" not in field]
    if len(positional) == 2 and positional[1].count("x") >= 2:
        keys |= dict(zip(("loc", "rows", "cols", "dtype"), (positional[0], *positional[1].split("x", 2)), strict=True))
    elif positional or not {"loc", "dtype", "rows", "cols"} <= keys.keys():
        raise error("input", "a tile type is <vec, 16x16xf16> or <loc=vec, dtype=f16, rows=16, cols=16, ...>")
    if "valid" in keys:
        keys["v_row"], _, keys["v_col"] = keys["valid"].partition("x")
    rows, cols, count = _extent(keys["rows"], 1), _extent(keys["cols"], 1), _extent(keys.get("count", "1"), 1)
    if rows is None or cols is None or count is None:
        raise error("input", "the rows and cols of a tile must be static; only its valid shape may be '?'")
    space = choose(SPACES, keys["loc"], "tile location")
    inner_layouts = choose(_LAYOUTS, keys.get("blayout", "row_major"), "blayout")
    choose(dict.fromkeys(("32", "512", "1024")), keys.get("fractal", "512"), "fractal size")
    layout, compact = choose(inner_layouts, keys.get("slayout", "none_box"), "slayout"), keys.get("compact", "0")
    choose(dict.fromkeys("012"), compact, "compact mode")
    if compact == "2" and (layout not in ("row", "col") or count > 1):
        raise error("input", "npusim has compact=2 only for single tiles of plain rows or columns")
    return TileType(
        space,
        element_type(keys["dtype"]),
        (rows, cols),
        (_extent(keys.get("v_row", keys["rows"])), _extent(keys.get("v_col", keys["cols"]))),
        layout,
        choose(_PADS, keys.get("pad", "0"), "pad"),
        compact == "1",
        count,
        compact == "2",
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
    layout: str | None = None
    """As the file states it."""
    margin: int = 0
    """How many columns of the tensor view lie past its own. A partition that runs into the next row has under 0."""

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
    compact: bool = False
    """Whether, in the Cube's buffers, its fractals are packed for its valid shape and not for all of `whole`."""
    row_plus_one: bool = False
    """Whether the compiler takes its lines as one element longer. The library's ops do not."""

    def __post_init__(self) -> None:
        self.resize(self.rows, self.columns)

    def resize(self, rows: int, columns: int) -> None:
        if not (0 <= rows <= self.whole.shape[0] and 0 <= columns <= self.whole.shape[1]):
            raise error("bounds", f"a valid shape of {rows}×{columns} does not fit {self.whole}")
        self.rows, self.columns = rows, columns

    @property
    def valid(self) -> View:
        return self.part(0, 0, self.rows, self.columns)

    def part(self, row: int, column: int, rows: int, columns: int) -> View:
        if min(row, column, rows, columns) < 0:
            raise error("bounds", f"{rows}×{columns} elements at ({row}, {column}) are out of bounds for {self.whole}")
        matrix = self.whole
        if self.compact and matrix.space in CUBE_SPACES:
            matrix = overlay(matrix, (max(self.rows, row + rows), max(self.columns, column + columns)))
        return matrix[row : row + rows, column : column + columns]

    def under(self, other: "Tile") -> View:
        """The part that lines up with the valid part of another tile."""
        return self.whole[: other.rows, : other.columns]

    @property
    def by_columns(self) -> bool:
        """Whether it is stored a column at a time."""
        return self.whole.layout == "nd" and self.whole.strides[1] != 1

    @property
    def pad_value(self) -> float | None:
        return None if self.pad is None else 0 if self.pad == "zero" else extreme(self.whole.dtype, self.pad)


def extreme(dtype: DType, which: str) -> float:
    """The `max` or `min` of a type."""
    largest = inf if dtype.is_float else formats.largest(dtype)
    return largest if which == "max" else 0 if dtype.name.startswith("u") else -largest - 1


class Tiles(NamedTuple):
    """The slots of a multi-buffer."""

    slots: list[Tile]


@dataclass(eq=False)
class MxScales:
    """A tile of MX scales. They lie beside an operand of the Cube, and have no bytes of their own."""

    shape: tuple[int, int]
    operand: Tile | None = None
    waiting: View | None = None
    """Scales in L1 that were moved before it was known which operand they belong to."""


class Array(NamedTuple):
    """Scalars on the stack, by their indices."""

    shape: tuple[int, ...]
    values: dict[tuple[int, ...], Number]


@dataclass
class Channel:
    """One direction of a pipe between a cube core and its vector cores."""

    ring: Pointer | None
    """Its slots in GM. Without them, the slots lie in the consumer's own buffer."""
    slots: int
    slot_bytes: int
    ready: int
    """The id of its first flag; the next one is `free`."""
    landing: int | None
    """Where the consumer keeps the tiles that it has popped."""
    landing_slots: int
    entry: Window | None
    declared_by: Op
    peer: int | None
    """The only vector core that takes part."""
    taken: int = 0
    produces: bool = False
    scale: View | Number | None = None
    read_on: str = "s"
    """The pipe that uses the tiles that are popped, or `s` for any."""

    @property
    def free(self) -> int:
        return self.ready + 1


def share_bytes(a: View, b: View) -> bool:
    return a.space == b.space and first_shared_byte(a, b) is not None


def overlay(start: View, shape: tuple[int, ...], dtype: DType | None = None, layout: str | None = None) -> View:
    """A compact matrix on the bytes that begin where `start` does, by default of its type and fractals."""
    dtype, layout = dtype or start.dtype, layout or (start.layout if start.space in CUBE_SPACES else "row")
    strides, _ = layouts.arrange(start.space, shape, dtype, layout)
    return start.tensor.window(start.offset, shape, strides, dtype, "nd" if layout in ("row", "col") else layout)
