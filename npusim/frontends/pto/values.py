"""What a name can stand for while a kernel is traced, besides a number."""

from dataclasses import dataclass
from math import inf, prod
from typing import NamedTuple

from npusim.dtypes import DType
from npusim.errors import error
from npusim.isa import formats, layouts
from npusim.isa.views import Tensor, View
from npusim.lang.operations import Scalar

Number = int | float | Scalar
"""A `Scalar` was computed within the launch, so its value is not known yet."""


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
