"""Convolution as a matrix product: y[filters, pixels] = w[filters, taps] @ im2col(x)[taps, pixels]."""

from functools import partial
from itertools import product
from math import prod
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, model_validator

import npusim as npu
from npusim import Hardware, as_dtype, ceil_div, error, round_up, spans
from npusim.kernels.formats import HOST_CHUNK, epsilon, finite_or_zero, smallest
from npusim.kernels.tiles import FRACTAL, Count, TileProduct, largest_fitting, matrix, operand_elements, result_elements

_both_ways = BeforeValidator(
    lambda value: value if isinstance(value, list | tuple) else (value, value),
    json_schema_input_type=int | tuple[int, int],
)
_FILTERS, _PIXELS = 128, 256
"""The largest sides of a tile of y."""


def _convolvable(name: str) -> str:
    if name not in ("fp16", "bf16", "fp32", "int8"):
        raise ValueError(f"conv2d takes fp16, bf16, fp32 or int8, not {name}")
    return name


class ConvParams(npu.Params):
    shape: tuple[Count, Count, Count, Count] = Field(description="Of x: [batch, channels, height, width]")
    filter_shape: tuple[Count, Count, Count, Count] = Field(description="Of w: [filters, channels, height, width]")
    stride: Annotated[tuple[Count, Count], _both_ways] = Field((1, 1), description="A number, or [rows, columns]")
    padding: Annotated[tuple[NonNegativeInt, NonNegativeInt], _both_ways] = Field((0, 0), description="On each side")
    dilation: Annotated[tuple[Count, Count], _both_ways] = Field((1, 1), description="Between a filter's taps")
    dtype: Annotated[npu.TypeName, AfterValidator(_convolvable)] = Field("fp16", description="With int8, y is int32")
    tile: tuple[Count, Count, Count] | None = Field(None, description="[filters, rows, columns] of y at a time")
    channels_per_load: Count | None = Field(None, description="Channels of x and w that are in L1 at a time")

    def reach(self, axis: int, outputs: int) -> int:
        """The rows or columns of the padded image that so many of y's cover."""
        return (outputs - 1) * self.stride[axis] + (self.filter_shape[2 + axis] - 1) * self.dilation[axis] + 1

    @property
    def out_shape(self) -> tuple[int, ...]:
        sides = ((self.shape[2 + a] + 2 * self.padding[a] - self.reach(a, 1)) // self.stride[a] + 1 for a in (0, 1))
        return self.shape[0], self.filter_shape[0], *sides

    @model_validator(mode="after")
    def _filters_suit_the_image(self) -> "ConvParams":
        if self.shape[1] != self.filter_shape[1]:
            raise ValueError(f"x has {self.shape[1]} channels, but the filters w have {self.filter_shape[1]}")
        if min(self.out_shape) < 1:
            height, width = (self.shape[2 + axis] + 2 * self.padding[axis] for axis in (0, 1))
            raise ValueError(
                f"a filter covers {self.reach(0, 1)}×{self.reach(1, 1)}, but the padded x is {height}×{width}"
            )
        return self


class Crop(NamedTuple):
    """The rows or columns of x that a tile of y needs, and how far before them its first window starts."""

    part: slice
    padding: int


def _crop(params: ConvParams, axis: int, outputs: slice) -> Crop:
    """Never empty, even for a tile that sees only padding. A tile as wide as y takes whole rows, in one burst."""
    first, extent = outputs.start * params.stride[axis] - params.padding[axis], params.shape[2 + axis]
    start = min(max(first, 0), extent - 1)
    stop = min(max(first + params.reach(axis, outputs.stop - outputs.start), start + 1), extent)
    if axis == 1 and outputs == slice(0, params.out_shape[3]):
        stop = extent
    return Crop(slice(start, stop), start - first)


def _band_size(params: ConvParams, rows: int, columns: int) -> int:
    """The most elements of one channel that a tile keeps in L1."""
    block, (height, width) = as_dtype(params.dtype).per_block, params.shape[2:]
    height = min(height, params.reach(0, rows))
    if columns >= params.out_shape[3]:
        return round_up(height * width, block)
    return height * round_up(min(width, params.reach(1, columns)), block)


def _load_band(core: npu.Core, buffer: npu.View, band: npu.View, packed: bool) -> npu.View:
    channels, height, width = band.shape
    if not packed:
        image = matrix(buffer, channels * height, width).reshape(band.shape)
        core.copy(image, band)
        return image
    planes = matrix(buffer, channels, height * width)
    core.copy(planes, band.reshape(planes.shape))
    return planes.reshape(band.shape)


@npu.kernel(units="cube", params=ConvParams)
def conv2d(core: npu.Core, x: npu.View, w: npu.View, y: npu.View, params: Any) -> None:
    """y [N,F,H',W'] = x [N,C,H,W] correlated with w [F,C,R,S], through the image-to-column load."""
    tile, window = list(map(min, params.tile, y.shape[1:])), w.shape[2:]
    channels, taps = min(params.channels_per_load, x.shape[1]), prod(window)
    filters, pixels = tile[0], tile[1] * tile[2]
    unit = max(FRACTAL, x.dtype.per_block)
    depth = operand_elements(core.chip, x.dtype) // round_up(max(filters, pixels), unit)
    depth = max(unit, min(depth, core.chip.cube.max_extent) // unit * unit)
    cube = TileProduct(core, x.dtype, filters, pixels, min(depth, channels * taps))
    bands = core.l1.ring(2, channels * _band_size(params, *tile[1:]), x.dtype)
    room = core.l1.free // x.dtype.nbytes(2 * round_up(filters, FRACTAL))
    # A filter that is too large for L1 passes through it in runs of taps.
    run = channels * taps if round_up(channels * taps, x.dtype.per_block) <= room else max(1, room // depth) * depth
    weights = core.l1.ring(2, (filters, run), x.dtype)
    # A chip with no path from L0C to GM stores through UB.
    staged = None if core.chip.path("l0c", "gm") else core.ub.alloc((filters, pixels), y.dtype, name="staged")
    unroll = partial(core.im2col, window=window, stride=params.stride, dilation=params.dilation)
    w, held = w.reshape(len(w), -1), None

    for image, rows, columns, group in core.my_tiles((len(y), *y.shape[2:], y.shape[1]), (1, *tile[1:], filters)):
        (down, top), (along, left) = _crop(params, 0, rows), _crop(params, 1, columns)
        target = y[image.start, group, rows, columns]
        result = cube.start(len(target), target[0].size)
        for part in spans(x.shape[1], channels):
            filter_taps, band = w[group, part.start * taps : part.stop * taps], None
            for step in spans(filter_taps.shape[1], depth):
                first = step.start - step.start % run
                if (wanted := filter_taps[:, first : min(first + run, filter_taps.shape[1])]) is not held:
                    held, filter_tile = wanted, weights.next(wanted)
                    core.copy(filter_tile, wanted)
                band = band or _load_band(core, bands.next(), x[image.start, part, down, along], tile[2] == y.shape[3])
                fill = partial(unroll, src=band, across=target.shape[2], padding=(top, left), first_tap=step.start)
                cube.add(filter_tile[:, step.start - first : step.stop - first], fill)
        if staged:
            core.copy(staged[: len(result), : result.shape[1]], result)
            result = staged[: len(result), : result.shape[1]]
        core.copy(target.reshape(result.shape), result)


@conv2d.infer
def _infer(x: Any, w: Any) -> dict[str, Any]:
    first = x or w
    return {"shape": x and x.shape, "filter_shape": w and w.shape, "dtype": first and first.dtype}


@conv2d.defaults
def _defaults(params: ConvParams, chip: Hardware, cores: int) -> dict[str, Any]:
    dtype, taps = as_dtype(params.dtype), prod(params.filter_shape[2:])
    batch, all_filters, height, width = params.out_shape

    def fits(tile: tuple[int, ...], channels: int) -> bool:
        weights = round_up(tile[0], FRACTAL) * round_up(channels * taps, dtype.per_block)
        return dtype.nbytes(2 * (channels * _band_size(params, *tile[1:]) + weights)) <= chip.buffers["l1"]

    def shaped(filters: int, pixels: int) -> tuple[int, int, int]:
        columns = ceil_div(width, ceil_div(width, pixels))
        return min(filters, all_filters), ceil_div(height, ceil_div(height, pixels // width or 1)), columns

    def steps(tile: tuple[int, int, int]) -> int:
        """Of the busiest core, for each 16 taps: the product's fractals, and those of its two operands."""
        m, n = ceil_div(tile[0], FRACTAL), ceil_div(tile[1] * tile[2], FRACTAL)
        return ceil_div(batch * prod(map(ceil_div, params.out_shape[1:], tile)), cores) * (m * n + 2 * (m + n))

    sides = product((_FILTERS >> shift for shift in range(4)), (_PIXELS >> shift for shift in range(9)))
    tiles = [shaped(m, n) for m, n in sides if round_up(min(m, all_filters), FRACTAL) * n <= result_elements(chip)]
    tiles = [each for each in tiles if max(each[0], each[1] * each[2]) <= chip.cube.max_extent]
    roomy = [each for each in tiles if dtype.nbytes(4 * _band_size(params, *each[1:])) <= chip.buffers["l1"]]
    tile = params.tile or min([each for each in tiles if fits(each, 1)] or roomy, key=steps, default=(1, 1, 1))
    channels = max(1, largest_fitting(params.shape[1], partial(fits, tile)))
    if dtype.per_block < channels < params.shape[1]:  # whole fractals of taps
        channels -= channels % dtype.per_block
    return {"tile": tile, "channels_per_load": channels}


@conv2d.tensors
def _tensors(params: Any) -> dict[str, Any]:
    (_, rows, columns), width = params.tile, params.out_shape[3]
    if rows > 1 and columns < width:
        raise error("input", f"a tile of several rows needs all {width} columns of y, not {columns}")
    return {
        "x": npu.Input(params.shape, params.dtype),
        "w": npu.Input(params.filter_shape, params.dtype, weight=True),
        "y": npu.Output(params.out_shape, "int32" if params.dtype == "int8" else params.dtype),
    }


def _correlate(padded: np.ndarray, w: np.ndarray, params: ConvParams) -> np.ndarray:
    """Rows of one image's y, by a product for each place in the filter, unlike the unrolling on the chip."""
    sides = [(padded.shape[1 + axis] - params.reach(axis, 1)) // params.stride[axis] + 1 for axis in (0, 1)]
    y = np.zeros((len(w), prod(sides)), padded.dtype)
    for place in np.ndindex(w.shape[2:]):
        rows, columns = (slice(place[axis] * params.dilation[axis], None, params.stride[axis]) for axis in (0, 1))
        seen = padded[:, rows, columns][:, : sides[0], : sides[1]]
        y += w[:, :, place[0], place[1]].astype(y.dtype) @ seen.reshape(len(seen), -1)
    return y.reshape(len(w), *sides)


@conv2d.reference
def _reference(x: np.ndarray, w: np.ndarray, params: Any) -> dict[str, npu.Expect]:
    exact, shape = params.dtype == "int8", params.out_shape
    y, atol = np.empty(shape, np.int32 if exact else np.float32), np.zeros(shape, np.float32)
    for number, image in enumerate(x):
        padded = np.pad(image, [(0, 0), *((each, each) for each in params.padding)])
        for rows in spans(shape[2], ceil_div(4 * HOST_CHUNK, max(w.shape[:2]) * x.shape[3])):
            band = padded[:, rows.start * params.stride[0] : params.reach(0, rows.stop)]
            sums = _correlate(band.astype(np.float64), w, params)
            y[number, :, rows] = sums.clip(-(2**31), 2**31 - 1) if exact else sums
            if not exact:
                terms = _correlate(np.abs(band, dtype=np.float32), np.abs(w), params)
                atol[number, :, rows] = finite_or_zero(8 * epsilon("fp32") * terms) + smallest(params.dtype)
    return {"y": npu.Expect(y) if exact else npu.Expect(y, atol, epsilon(params.dtype))}


@conv2d.tunable
def _choices(tile: tuple[int, int, int], channels_per_load: int) -> dict[str, Any]:
    filters, rows, columns = tile
    sides = product((filters, ceil_div(filters, 2), 2 * filters), (rows, ceil_div(rows, 2), 2 * rows))
    loads = [ceil_div(channels_per_load, parts) for parts in (1, 2, 4)]
    return {"tile": [(m, height, columns) for m, height in sides], "channels_per_load": loads}
