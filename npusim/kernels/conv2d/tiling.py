"""A convolution's parameters, the tiles that fit a chip, and what its cores do with each in counts."""

from functools import cached_property
from itertools import product
from math import prod
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, model_validator

import npusim as npu
from npusim import Hardware, as_dtype, ceil_div, round_up
from npusim.kernels.tiles import FRACTAL, Candidates, Count, largest_fitting, operand_elements, result_elements

_FILTERS = 256, 192, 128, 96, 64, 32, 16
_PIXELS = 512, 384, 256, 192, 128, 96, 64, 32, 16, 4, 1
_TAPS = 512, 128, 256, 1024, 2048
"""About how deep a load may be. Every shape is offered with the first, and the best few with the others too."""
_DEEPENED = 6
_MORE_TILES = 3
"""A shape may have this many times the tiles of the largest that fits, or so many for each core."""

_both_ways = BeforeValidator(
    lambda value: value if isinstance(value, list | tuple) else (value, value),
    json_schema_input_type=int | tuple[int, int],
)


def _convolvable(name: str) -> str:
    if name not in ("fp16", "bf16", "fp32", "int8"):
        raise ValueError(f"conv2d takes fp16, bf16, fp32 or int8, not {name}")
    return name


class ConvParams(npu.Params):
    shape: tuple[Count, Count, Count, Count] = Field(description="Of x: [batch, channels, height, width]")
    filter_shape: tuple[Count, Count, Count, Count] = Field(
        description="Of w: [filters, channels of a group, height, width]"
    )
    stride: Annotated[tuple[Count, Count], _both_ways] = Field((1, 1), description="A number, or [rows, columns]")
    padding: Annotated[tuple[NonNegativeInt, NonNegativeInt], _both_ways] = Field((0, 0), description="On each side")
    dilation: Annotated[tuple[Count, Count], _both_ways] = Field((1, 1), description="Between a filter's taps")
    dtype: Annotated[npu.TypeName, AfterValidator(_convolvable)] = Field("fp16", description="With int8, y is int32")
    groups: Count = Field(1, description="Equal parts of the channels, each with its own part of the filters")
    bias: bool = Field(False, description="Adds the tensor bias [filters]")
    relu: bool = Field(False, description="Turns negative results into zero")
    images: Count | None = Field(None, description="Images in a tile")
    tile: tuple[Count, Count, Count] | None = Field(None, description="[filters, rows, columns] of y at a time")
    channels_per_load: Count | None = Field(None, description="Channels of x and w that are in L1 at a time")

    def reach(self, axis: int, outputs: int) -> int:
        """The rows or columns of the padded image that so many of y's cover."""
        return (outputs - 1) * self.stride[axis] + (self.filter_shape[2 + axis] - 1) * self.dilation[axis] + 1

    @property
    def out_shape(self) -> tuple[int, ...]:
        sides = ((self.shape[2 + a] + 2 * self.padding[a] - self.reach(a, 1)) // self.stride[a] + 1 for a in (0, 1))
        return self.shape[0], self.filter_shape[0], *sides

    @cached_property
    def extents(self) -> tuple[int, ...]:
        """Of the part of y that one group makes."""
        batch, filters, *sides = self.out_shape
        return batch, filters // self.groups, *sides

    @property
    def out_dtype(self) -> str:
        return "int32" if self.dtype == "int8" else self.dtype

    @property
    def adds_bias_later(self) -> bool:
        """A float bias is one more tap on the Cube. An int32 one is too wide for that, and takes the vector unit."""
        return self.bias and self.dtype == "int8"

    @model_validator(mode="after")
    def _filters_suit_the_image(self) -> "ConvParams":
        if self.shape[1] != self.filter_shape[1] * self.groups:
            each = f" in each of {self.groups} groups" * (self.groups > 1)
            raise ValueError(f"x has {self.shape[1]} channels, but the filters w have {self.filter_shape[1]}{each}")
        if self.filter_shape[0] % self.groups:
            raise ValueError(f"{self.filter_shape[0]} filters do not make {self.groups} equal groups")
        if min(self.out_shape) < 1:
            height, width = (self.shape[2 + axis] + 2 * self.padding[axis] for axis in (0, 1))
            raise ValueError(
                f"a filter covers {self.reach(0, 1)}×{self.reach(1, 1)}, but the padded x is {height}×{width}"
            )
        return self


def band_size(params: ConvParams, rows: int, columns: int) -> int:
    """The most elements of one channel that a tile keeps in L1."""
    block, (height, width) = as_dtype(params.dtype).per_block, params.shape[2:]
    height = min(height, params.reach(0, rows))
    if columns >= params.out_shape[3]:
        return round_up(height * width, block)
    return height * round_up(min(width, params.reach(1, columns)), block)


class ConvTiling(NamedTuple):
    """A tile of y, and the channels that a load brings for it."""

    images: int
    filters: int
    rows: int
    columns: int
    channels: int

    @staticmethod
    def of(params: Any) -> "ConvTiling":
        """The parameters' own, cut down to the size of the problem."""
        sizes = params.images, *params.tile, params.channels_per_load
        return ConvTiling(*map(min, sizes, (*params.extents, params.filter_shape[1])))

    @property
    def pitch(self) -> int:
        """The Cube's columns for each image. Several images each start on a fractal."""
        return round_up(self.rows * self.columns, FRACTAL if self.images > 1 else 1)

    @property
    def pixels(self) -> int:
        return self.images * self.pitch

    def count(self, params: ConvParams) -> int:
        return params.groups * prod(map(ceil_div, params.extents, self))

    def depth(self, chip: Hardware, dtype: npu.DType) -> int:
        """The taps of one MMAD."""
        unit = max(FRACTAL, dtype.per_block)
        depth = operand_elements(chip, dtype) // round_up(max(self.filters, self.pixels), unit)
        return max(unit, min(depth, chip.cube.max_extent) // unit * unit)

    def fits_cube(self, params: ConvParams, chip: Hardware) -> bool:
        dtype, (m, n) = as_dtype(params.dtype), (round_up(side, FRACTAL) for side in (self.filters, self.pixels))
        staged = chip.path("l0c", "gm") or 4 * m * n <= chip.buffers["ub"]
        in_l0 = max(m, n) * max(FRACTAL, dtype.per_block) <= operand_elements(chip, dtype) or max(m, n) == FRACTAL
        within = max(self.filters, self.pixels) <= chip.cube.max_extent
        return bool(staged and in_l0 and within and m * n <= 2 * result_elements(chip))

    def l1_bytes(self, params: ConvParams, with_filters: bool = True) -> int:
        dtype, taps = as_dtype(params.dtype), self.channels * prod(params.filter_shape[2:])
        bands = self.images * self.channels * band_size(params, self.rows, self.columns)
        filters = round_up(self.filters, FRACTAL) * round_up(taps, dtype.per_block) if with_filters else bands
        bias = FRACTAL * (2 * round_up(self.filters, FRACTAL) + round_up(self.pixels, FRACTAL)) * params.bias
        return dtype.nbytes(2 * (bands + filters) + bias)


def candidates(params: ConvParams, chip: Hardware, cores: int) -> Candidates:
    shapes, room = sorted(_shapes(params, chip, cores), key=lambda shape: shape.count(params)), chip.buffers["l1"]
    # A filter that is too large for L1 passes through it in runs. If nothing fits, the allocation says by how much.
    fitting = [shape for shape in shapes if shape.l1_bytes(params) <= room]
    shapes = fitting or [shape for shape in shapes if shape.l1_bytes(params, False) <= room] or shapes[-1:]
    most = _MORE_TILES * max(cores, shapes[0].count(params))
    usual = [_deepened(params, chip, shape, _TAPS[0]) for shape in shapes if shape.count(params) <= most]
    found = {tiling: _sketch(params, chip, cores, tiling) for tiling in usual}
    for shape, taps in product(sorted(found, key=lambda each: found[each].cycles())[:_DEEPENED], _TAPS[1:]):
        if (tiling := _deepened(params, chip, shape, taps)) not in found:
            found[tiling] = _sketch(params, chip, cores, tiling)
    for tiling, sketch in found.items():
        yield {"images": tiling.images, "tile": tiling[1:4], "channels_per_load": tiling.channels}, sketch


def _shapes(params: ConvParams, chip: Hardware, cores: int) -> list[ConvTiling]:
    """Whole images, whole rows or a part of one, in sizes that come out even."""
    batch, filters, height, width = params.extents
    if params.tile:
        return [ConvTiling(*map(min, (params.images or 1, *params.tile), params.extents), 1)]  # type: ignore[call-arg]

    def even(extent: int, most: int) -> int:
        return ceil_div(extent, ceil_div(extent, max(1, most)))

    sides = {*_FILTERS, *(round_up(count, chip.cube.m) for count in _FILTERS)}
    shapes: dict[ConvTiling, None] = {}
    for count, pixels in product(sorted(sides), _PIXELS):
        images = min(batch, params.images or even(batch, pixels // round_up(height * width, FRACTAL)))
        count = min(filters, round_up(even(filters, count), FRACTAL))
        shapes[ConvTiling(images, count, even(height, pixels // width), even(width, pixels), 1)] = None
    for shape in list(shapes):  # less than a fractal of filters wastes the Cube, but lets more cores load them
        if shape.filters <= FRACTAL and (more := cores // shape.count(params)) > 1:
            shapes[shape._replace(filters=ceil_div(shape.filters, more))] = None
    return [shape for shape in shapes if shape.fits_cube(params, chip)] or [ConvTiling(1, 1, 1, 1, 1)]


def _deepened(params: ConvParams, chip: Hardware, shape: ConvTiling, taps: int) -> ConvTiling:
    """With the channels for about so many taps, as far as they fit L1 twice, and in whole fractals of taps."""
    total, unit = params.filter_shape[1], as_dtype(params.dtype).per_block
    if params.channels_per_load:
        return shape._replace(channels=min(total, params.channels_per_load))
    wanted = min(total, round_up(ceil_div(taps, prod(params.filter_shape[2:])), unit))

    def fits(channels: int) -> bool:
        return shape._replace(channels=channels).l1_bytes(params) <= chip.buffers["l1"]

    channels = wanted if fits(wanted) else max(1, largest_fitting(wanted, fits))
    return shape._replace(channels=channels - channels % unit if unit < channels < total else channels)


def _sketch(params: ConvParams, chip: Hardware, cores: int, tiling: ConvTiling) -> npu.Sketch:
    dtype, (images, filters, rows, columns, channels) = as_dtype(params.dtype), tiling
    window, (height, width), tiles = prod(params.filter_shape[2:]), params.shape[2:], tiling.count(params)
    loads, taps, across = params.filter_shape[1] / channels, channels * window, ceil_div(params.extents[1], filters)
    sketch = npu.Sketch(chip, cores, "mixed" if params.adds_bias_later else "cube")
    fullness = params.groups * prod(params.extents) / (tiles * prod(tiling[:4]))
    rounds = ceil_div(tiles, cores)
    sketch.loop(tiles * fullness**0.5, rounds * (fullness + (1 - fullness) / rounds**0.5), tiles)

    stays = loads == 1 and cores % (across * params.groups) == 0
    weights = sketch.copy(
        *("gm", "l1", dtype.nbytes(taps), filters),
        pitch=dtype.nbytes(prod(params.filter_shape[1:])),
        times=1 / rounds if stays else loads,
        distinct=dtype.nbytes(prod(params.filter_shape)),
        weight=True,
        sharers=min(cores, tiles) / (across * params.groups),
        staggered=loads,
        fractals=True,
    )
    lines, pitch = min(height, params.reach(0, rows)), height * width
    burst, bursts = lines * width, channels
    if columns < params.extents[3]:
        burst, bursts, pitch = min(width, params.reach(1, columns)), channels * lines, width
    bands = sketch.copy(
        *("gm", "l1", dtype.nbytes(burst), bursts),
        pitch=dtype.nbytes(pitch),
        times=loads * images,
        batch=images,
        distinct=dtype.nbytes(prod(params.shape)),
        sharers=min(cores, across),
        staggered=loads,
    )
    batch, unit = ceil_div(taps, tiling.depth(chip, dtype)), max(FRACTAL, dtype.per_block)
    depth, products = round_up(taps, unit) / batch, loads * batch + params.bias
    to_a = sketch.copy("l1", "l0a", dtype.nbytes(int(round_up(filters, FRACTAL) * depth)), times=products)
    to_b = sketch.copy("l1", "l0b", dtype.nbytes(int(round_up(tiling.pitch, FRACTAL) * depth)), times=products * images)
    mmad = sketch.mmad(filters, tiling.pixels, depth, dtype, times=products, batch=batch)
    sketch.ring(2, to_a, to_b, mmad, turns=products)
    sketch.ring(2, weights, bands, max(to_b, mmad, key=lambda each: each.times * each.hold), turns=loads)

    out, pixels = as_dtype(params.out_dtype), rows * columns
    drain = sketch.copy(
        *("l0c", "gm" if chip.path("l0c", "gm") else "ub", out.nbytes(pixels), filters),
        pitch=out.nbytes(prod(params.extents[2:])),
        times=images,
        batch=images,
        elements=filters * round_up(pixels, FRACTAL),
    )
    doubled = round_up(filters, FRACTAL) * round_up(tiling.pixels, FRACTAL) <= result_elements(chip)
    sketch.ring(1 + doubled, mmad, drain)
    return sketch
