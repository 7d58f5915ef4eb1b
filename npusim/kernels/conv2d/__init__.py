"""Convolution as a matrix product: y[filters, pixels] = w[filters, taps] @ im2col(x)[taps, pixels]."""

from functools import partial
from itertools import product
from math import prod
from typing import Any, NamedTuple

import numpy as np

import npusim as npu
from npusim import ceil_div, error, round_up, spans
from npusim.kernels.conv2d.tiling import ConvParams, ConvTiling, band_size, candidates
from npusim.kernels.formats import HOST_CHUNK, epsilon, finite_or_zero, smallest
from npusim.kernels.tiles import BLOCK_LANES, FRACTAL, TileProduct, matrix, wide_tile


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


def _load_band(core: npu.Core, buffer: npu.View, band: npu.View, packed: bool) -> npu.View:
    channels, height, width = band.shape
    if not packed:
        image = matrix(buffer, channels * height, width).reshape(band.shape)
        core.copy(image, band)
        return image
    planes = matrix(buffer, channels, height * width)
    core.copy(planes, band.reshape(planes.shape))
    return planes.reshape(band.shape)


@npu.kernel(units=lambda params: "mixed" if params.adds_bias_later else "cube", params=ConvParams)
def conv2d(
    core: npu.Core, x: npu.View, w: npu.View, bias: npu.View | None, ones: npu.View | None, y: npu.View, params: Any
) -> None:
    """y [N,F,H',W'] = x [N,C,H,W] correlated with w [F,C,R,S], through the image-to-column load."""
    core.scalar_work("tiling")
    if core.has_cube:
        with core.scope():
            tiles = _TileMaker(core, params, x, w.reshape(len(w), -1), bias, ones)
            (batch, filters, height, width), tile = params.extents, tiles.tiling
            shape = batch, height, width, params.groups, filters
            for images, rows, columns, group, own in core.my_tiles(shape, (tile.images, *tile[2:4], 1, tile.filters)):
                part = slice(group.start * filters + own.start, group.start * filters + own.stop)
                tiles.store(y[images, part, rows, columns], tiles.multiply(images, group.start, part, rows, columns))
    if bias and params.adds_bias_later:
        core.sync_all()
        if core.has_vector:
            _add_bias(core, y.reshape(*y.shape[:2], -1), bias, params.relu)


class _TileMaker:
    """A cube core's buffers, and the way of one tile of y through them."""

    def __init__(
        self, core: npu.Core, params: Any, x: npu.View, w: npu.View, bias: npu.View | None, ones: npu.View | None
    ) -> None:
        self.core, self.params, self.x, self.w, self.bias = core, params, x, w, bias if ones else None
        self.tiling = tiling = ConvTiling.of(params)
        self.taps, self.depth = prod(params.filter_shape[2:]), tiling.depth(core.chip, x.dtype)
        loaded = tiling.channels * self.taps
        self.cube = TileProduct(core, x.dtype, tiling.filters, tiling.pixels, min(self.depth, loaded))
        self.band = tiling.channels * band_size(params, tiling.rows, tiling.columns)
        self.bands = core.l1.ring(2, tiling.images * self.band, x.dtype)
        if ones:
            self.biases = core.l1.ring(2, (1, tiling.filters), x.dtype)
            self.ones = core.l1.alloc((1, tiling.pixels), x.dtype)
            core.copy(self.ones, ones)
        room = core.l1.free // x.dtype.nbytes(2 * round_up(tiling.filters, FRACTAL))
        # A filter that is too large for L1 passes through it in runs of taps.
        self.run = loaded if round_up(loaded, x.dtype.per_block) <= room else max(1, room // self.depth) * self.depth
        self.weights = core.l1.ring(2, (tiling.filters, self.run), x.dtype)
        self.held: tuple[npu.View | None, npu.View] = None, self.weights[0]  # in GM, and in L1
        # A chip with no path from L0C to GM stores through UB.
        direct, shape = core.chip.path("l0c", "gm"), (tiling.filters, tiling.pitch)
        self.staged = None if direct else core.ub.alloc(shape, params.out_dtype, name="staged")
        # Each core starts at other channels, so that they do not all load the same filters at once.
        parts = spans(params.filter_shape[1], tiling.channels)
        turn = core.index % len(parts) if core.chip.memory.same_address_latency else 0
        self.parts = parts[turn:] + parts[:turn]

    def multiply(self, images: slice, group: int, filters: slice, rows: slice, columns: slice) -> list[npu.View]:
        """Each image's part of a tile, in L0C."""
        core, params = self.core, self.params
        (down, top), (along, left) = _crop(params, 0, rows), _crop(params, 1, columns)
        count, across, first = images.stop - images.start, columns.stop - columns.start, group * params.filter_shape[1]
        pixels = (rows.stop - rows.start) * across
        pitch = round_up(pixels, FRACTAL if count > 1 else 1)
        result = self.cube.start(filters.stop - filters.start, count * pitch)
        for part in self.parts:
            taps = self.w[filters, part.start * self.taps : part.stop * self.taps]
            source = self.x[images, first + part.start : first + part.stop, down, along]
            held = self.held[1] if taps is self.held[0] and taps.shape[1] <= self.run else None
            arguments = taps, held, source, pitch, across, (top, left)
            self.held = taps, core.repeat(self._add_channels, *arguments, key=(result, self.cube.begun))
            self.cube.begun = True
        if self.bias:
            core.copy(row := self.biases.next(1, len(result)), self.bias[None, filters])
            self.cube.add(row.T, self.ones[:, : count * pitch])
        return [result[:, start : start + pixels] for start in range(0, count * pitch, pitch)]

    def _add_channels(
        self, taps: npu.View, held: npu.View | None, source: npu.View, pitch: int, across: int, padding: tuple[int, int]
    ) -> npu.View:
        """Add one load's products to the result. `held` is `taps` in L1, if it is there. Returns the last run in L1."""
        core, params, bands = self.core, self.params, list[npu.View]()
        geometry = {"window": params.filter_shape[2:], "stride": params.stride, "dilation": params.dilation}

        def unroll(first_tap: int, dst: npu.View) -> None:
            for band, part in zip(bands, spans(len(bands) * pitch, pitch), strict=True):
                core.im2col(dst[:, part], band, across=across, padding=padding, first_tap=first_tap, **geometry)

        for run in spans(taps.shape[1], self.run):
            weights = held or self.weights.next(len(taps), run)
            if not held:
                core.copy(weights, taps[:, run])
            if not bands:
                buffer, packed = self.bands.next(), self.tiling.columns == params.extents[3]
                bands += [_load_band(core, buffer[n * self.band :], image, packed) for n, image in enumerate(source)]
            for step in spans(weights.shape[1], self.depth):
                self.cube.add(weights[:, step], partial(unroll, run.start + step.start))
        return weights

    def store(self, y: npu.View, results: list[npu.View]) -> None:
        relu = self.params.relu and not self.params.adds_bias_later
        for image, result in zip(y, results, strict=True):
            if self.staged:
                self.core.copy(staged := self.staged[: len(result), : result.shape[1]], result, relu=relu)
                self.core.copy(image.reshape(result.shape), staged)
            else:
                self.core.copy(image.reshape(result.shape), result, relu=relu)


def _add_bias(core: npu.Core, y: npu.View, bias: npu.View, relu: bool) -> None:
    """In place, to y [images, filters, pixels]."""
    height, width = wide_tile(y.shape[1:], core.ub.free // y.dtype.nbytes(8), BLOCK_LANES)
    tiles, biases = core.ub.ring(2, (height, width), y.dtype), core.ub.ring(2, height, y.dtype)
    blocks = core.ub.ring(1, (height, BLOCK_LANES), y.dtype)
    for image, filters, pixels in core.my_tiles(y.shape, (1, height, width)):
        tile, values, spread = tiles.next(filters, pixels), biases.next(filters), blocks.next(filters)
        core.copy(tile, y[image.start, filters, pixels])
        core.copy(values, bias[filters])
        core.broadcast(spread, values)
        core.add(tile, tile, spread[:, : min(BLOCK_LANES, tile.shape[1])])
        if relu:
            core.relu(tile, tile)
        core.copy(y[image.start, filters, pixels], tile)


@conv2d.infer
def _infer(x: Any, w: Any, tensors: Any) -> dict[str, Any]:
    first = x or w
    found = {"shape": x and x.shape, "filter_shape": w and w.shape, "dtype": first and first.dtype}
    return found | {"bias": True} if "bias" in tensors else found


conv2d.candidates(candidates)


@conv2d.tensors
def _tensors(params: Any) -> dict[str, Any]:
    (_, rows, columns), width = params.tile, params.out_shape[3]
    if rows > 1 and columns < width:
        raise error("input", f"a tile of several rows needs all {width} columns of y, not {columns}")
    bias = npu.Input(params.filter_shape[0], params.out_dtype, default=0, broadcast=True, weight=True)
    on_cube = params.bias and not params.adds_bias_later
    return {
        "x": npu.Input(params.shape, params.dtype),
        "w": npu.Input(params.filter_shape, params.dtype, weight=True),
        "bias": bias if params.bias else None,
        "ones": npu.Prepared((1, ConvTiling.of(params).pixels), params.dtype) if on_cube else None,
        "y": npu.Output(params.out_shape, params.out_dtype),
    }


@conv2d.prepare
def _prepare(params: Any) -> dict[str, np.ndarray]:
    return {"ones": np.ones((1, ConvTiling.of(params).pixels))} if params.bias and not params.adds_bias_later else {}


def _correlate(padded: np.ndarray, w: np.ndarray, params: ConvParams) -> np.ndarray:
    """Rows of one image's y, by a product for each place in the filter, unlike the unrolling on the chip."""
    sides = [(padded.shape[1 + axis] - params.reach(axis, 1)) // params.stride[axis] + 1 for axis in (0, 1)]
    y = np.zeros((params.groups, len(w) // params.groups, prod(sides)), padded.dtype)
    for place in np.ndindex(w.shape[2:]):
        rows, columns = (slice(place[axis] * params.dilation[axis], None, params.stride[axis]) for axis in (0, 1))
        seen = padded[:, rows, columns][:, : sides[0], : sides[1]]
        filters = w[:, :, place[0], place[1]].astype(y.dtype).reshape(*y.shape[:2], -1)
        y += filters @ seen.reshape(params.groups, w.shape[1], -1)
    return y.reshape(len(w), *sides)


@conv2d.reference
def _reference(x: np.ndarray, w: np.ndarray, bias: np.ndarray | None, params: Any) -> dict[str, npu.Expect]:
    exact, shape = params.dtype == "int8", params.out_shape
    y, atol = np.empty(shape, np.int32 if exact else np.float32), np.zeros(shape, np.float32)
    offsets = np.zeros(1) if bias is None else bias.astype(np.float64)[:, None, None]
    for number, image in enumerate(x):
        padded = np.pad(image, [(0, 0), *((each, each) for each in params.padding)])
        for rows in spans(shape[2], ceil_div(4 * HOST_CHUNK, max(len(w), x.shape[1]) * x.shape[3])):
            band = padded[:, rows.start * params.stride[0] : params.reach(0, rows.stop)]
            sums = _correlate(band.astype(np.float64), w, params) + offsets
            sums = np.maximum(sums, 0) if params.relu else sums
            y[number, :, rows] = sums.clip(-(2**31), 2**31 - 1) if exact else sums
            if not exact:
                terms = _correlate(np.abs(band, dtype=np.float32), np.abs(w), params) + np.abs(offsets)
                atol[number, :, rows] = finite_or_zero(8 * epsilon("fp32") * terms) + smallest(params.dtype)
    return {"y": npu.Expect(y) if exact else npu.Expect(y, atol, epsilon(params.dtype))}


@conv2d.tunable
def _choices(tile: tuple[int, int, int], channels_per_load: int, images: int) -> dict[str, Any]:
    filters, rows, columns = tile
    sides = product((filters, ceil_div(filters, 2), 2 * filters), (rows, ceil_div(rows, 2), 2 * rows))
    loads = [ceil_div(channels_per_load, parts) for parts in (1, 2, 4)]
    return {"tile": [(m, height, columns) for m, height in sides], "channels_per_load": loads, "images": [images]}
