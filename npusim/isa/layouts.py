"""How a matrix lies in memory.

The fractal layouts cut it into tiles of 16 rows × 32 bytes. NZ runs down the columns of tiles and ZZ along their rows.
ZN and NN hold the same bytes as NZ and ZZ of the transpose. A fractal view's strides are those between tiles.
"""

from math import lcm, prod
from typing import NamedTuple

from npusim.dtypes import BLOCK, DType

FRACTAL = 16
TRANSPOSED = {"nd": "nd", "nz": "zn", "zn": "nz", "zz": "nn", "nn": "zz"}
LAYOUTS = ("row", "col", "interleaved", "nz", "zz", "zn", "nn")

Shape = tuple[int, ...]
Axes = tuple[tuple[int, int], ...]


def ceil_div(value: int, step: int) -> int:
    return -(-value // step)


def round_up(value: int, step: int) -> int:
    return ceil_div(value, step) * step


def spans(extent: int, step: int) -> list[slice]:
    """Slices of `step` that cover `extent`. The last may be short."""
    return [slice(start, min(start + step, extent)) for start in range(0, extent, step)]


def fractal_width(space: str, dtype: DType) -> int:
    if dtype.name == "e8m0":  # MX scales lie in fractals of 16 × 2
        return 2
    return FRACTAL if space == "l0c" else BLOCK if dtype.bits == 6 else dtype.per_block


def arrange(space: str, shape: Shape, dtype: DType, layout: str) -> tuple[Shape, int]:
    """The strides and the size in elements of a compact tensor. Leading axes of a matrix layout are a batch."""
    if layout in ("col", "zn", "nn"):
        mirror = "row" if layout == "col" else TRANSPOSED[layout]
        strides, size = arrange(space, (*shape[:-2], shape[-1], shape[-2]), dtype, mirror)
        return (*strides[:-2], strides[-1], strides[-2]), size
    if layout == "interleaved":  # the matrices of a batch take turns, a row each, as the heads of a token do
        strides, size = arrange(space, (*shape[:-3], shape[-2], shape[-3], shape[-1]), dtype, "row")
        return (*strides[:-3], strides[-2], strides[-3], strides[-1]), size
    if layout == "row":
        # Rows start on whole bytes in GM, and on whole blocks on the chip.
        pitch = round_up(shape[-1], lcm(dtype.bits, 8 if space == "gm" else 8 * BLOCK) // dtype.bits)
        batch, inner, size = shape[:-1], [1], pitch
    else:
        width = fractal_width(space, dtype)
        rows, columns = round_up(shape[-2], FRACTAL), round_up(shape[-1], width)
        inner = [FRACTAL * width, rows * width] if layout == "nz" else [FRACTAL * columns, FRACTAL * width]
        batch, size = shape[:-2], rows * columns
    for extent in reversed(batch):
        inner.insert(0, size)
        size *= extent
    return tuple(inner), size


def physical_axes(shape: Shape, strides: Shape, layout: str, width: int) -> Axes:
    """The (extent, stride) pairs that walk an ND, NZ or ZZ view's padded elements in row-major order."""
    if layout == "nd":
        return tuple(zip(shape, strides, strict=True))
    rows, columns = shape[-2:]
    down = [(rows, width)] if layout == "nz" else [(ceil_div(rows, FRACTAL), strides[-2]), (FRACTAL, width)]
    return (*zip(shape[:-2], strides[:-2], strict=True), *down, (ceil_div(columns, width), strides[-1]), (width, 1))


class Pattern(NamedTuple):
    """Bytes as runs of `width`, repeated along (count, stride) `steps`, shortest stride first."""

    width: int
    steps: Axes

    @property
    def runs(self) -> int:
        return prod(count for count, _ in self.steps)

    @property
    def nbytes(self) -> int:
        return self.width * self.runs

    @property
    def span(self) -> int:
        """From the first byte to just past the last."""
        return self.width + sum((count - 1) * stride for count, stride in self.steps)


def byte_pattern(axes: Axes, dtype: DType) -> Pattern:
    if any(count == 0 for count, _ in axes):
        return Pattern(0, ())
    merged = [[1, 1]]
    for stride, count in sorted((stride, count) for count, stride in axes if count > 1 and stride):
        if stride == merged[-1][0] * merged[-1][1]:
            merged[-1][0] *= count
        else:
            merged.append([count, stride])
    return Pattern(dtype.nbytes(merged[0][0]), tuple((count, dtype.nbytes(stride)) for count, stride in merged[1:]))


def merge_axes(shape: Shape, strides: list[Shape], keep_last: bool = False) -> tuple[Shape, list[Shape]]:
    """The fewest axes that walk several operands together. The last axis has unit stride in all of them."""
    axes: list[tuple[int, Shape]] = []
    for axis, extent in enumerate(shape):
        steps = tuple(operand[axis] for operand in strides)
        apart = keep_last and axis == len(shape) - 1
        if extent == 1 and not apart:
            continue
        if axes and not apart and axes[-1][1] == tuple(step * extent for step in steps):
            extent *= axes.pop()[0]
        axes.append((extent, steps))
    if not axes or any(step != 1 for step in axes[-1][1]):
        axes.append((1, (1,) * len(strides)))
    return tuple(extent for extent, _ in axes), list(zip(*(steps for _, steps in axes), strict=True))
