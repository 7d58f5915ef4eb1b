"""Rotary position embedding."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from pydantic import Field

import npusim as npu
from npusim import Hardware, as_dtype, ceil_div, round_up, spans
from npusim.kernels.formats import HOST_CHUNK, epsilon, finite_or_zero, smallest
from npusim.kernels.llm.indices import IndexReader, require_within, runs
from npusim.kernels.rows import RowParams, RowTiles, RowWork, Tile, choose_tiles
from npusim.kernels.tiles import FP32, Count, apart, matrix, sizes_of

_USUAL_BASE = 10_000.0


class RopeParams(RowParams):
    tokens: Count = Field(description="The first axis of x")
    heads: Count = Field(description="Heads of each token")
    dim: Count = Field(multiple_of=2, description="Elements in a head")
    interleaved: bool = Field(False, description="Neighbours pair up, and not the two halves")
    max_positions: Count | None = Field(None, description="Rows of cos and sin; by default as many as tokens")


def _pitch(params: RopeParams) -> int:
    """A head's elements in UB, where each half starts on a block."""
    return 2 * round_up(params.dim // 2, as_dtype(params.dtype).per_block)


def _work(params: RopeParams, chip: Hardware) -> RowWork:
    """A row is a token, and its columns are cut between heads."""
    dtype, pitch = as_dtype(params.dtype), _pitch(params)
    tables = pitch * (dtype.nbytes(params.stages) + FP32.nbytes(5 if params.interleaved else 1)) + 8

    def extra(tile: Tile) -> int:
        return tile[0] * (tables + FP32.nbytes(tile[1]) * params.interleaved)

    return RowWork(params.tokens, params.heads * pitch, dtype, 1, 2, 7, extra, unit=pitch)


def _heads(rows: npu.View, tokens: int) -> npu.View:
    """The rows of a matrix, with an axis for their tokens."""
    each, pitch = len(rows) // tokens, rows.strides[0]
    return rows.as_strided((tokens, each, rows.shape[1]), (each * pitch, pitch, 1))


class Halves:
    """Element i turns with element i + dim / 2. Each half is a row of the tile."""

    def __init__(self, tiles: RowTiles, params: RopeParams) -> None:
        self.tiles, self.width = tiles, params.dim // 2

    def rotate(self, slot: npu.View, cos: npu.View, sin: npu.View) -> npu.View:
        core, values = self.tiles.core, self.tiles.widen(slot)
        sines = matrix(self.tiles.wide[1], *slot.shape)
        core.mul(_heads(sines, len(sin)), _heads(values, len(sin)), sin[:, None])
        core.mul(_heads(values, len(cos)), _heads(values, len(cos)), cos[:, None])
        core.sub(values[::2], values[::2], sines[1::2])
        core.add(values[1::2], values[1::2], sines[::2])
        return values


class Neighbours:
    """Element 2i turns with element 2i + 1: y = x * cos + swapped(x) * ±sin, with each angle doubled up."""

    def __init__(self, tiles: RowTiles, params: RopeParams) -> None:
        self.tiles, self.width, core = tiles, params.dim, tiles.core
        size, pitch = tiles.work.size(tiles.tile), _pitch(params)
        self._angles = [apart(core, wide, tiles.tile[0] * pitch, "angles").reshape(-1, pitch) for wide in tiles.wide]
        self._doubled, self._signs = core.ub.alloc(self._angles[0].shape, "int32"), core.ub.alloc((1, pitch), FP32)
        self._partners = partners = apart(core, tiles.wide[1], size, "partners").reinterpret("int32")
        odd = tiles.wide[1].reinterpret("int32")
        core.iota(self._doubled)
        core.shift_right(self._doubled, self._doubled, 1)
        core.iota(partners)
        core.bit_and(odd, partners, 1)
        core.mul(odd, odd, 2)
        core.add(odd, odd, -1)
        core.sub(partners, partners, odd)
        core.cast(self._signs[0], odd[:pitch])

    def rotate(self, slot: npu.View, cos: npu.View, sin: npu.View) -> npu.View:
        core, tiles, tokens = self.tiles.core, self.tiles, len(cos)
        angles = [each[:tokens, : self.width] for each in self._angles]
        for doubled, table in zip(angles, (cos, sin), strict=True):
            core.gather(doubled, _flat(table), self._doubled[:tokens, : self.width])
        values = tiles.widen(slot)
        if slot.dtype is FP32:
            core.gather(swapped := matrix(tiles.wide[1], *slot.shape), _flat(slot), matrix(self._partners, *slot.shape))
        else:  # turning each word by 16 bits is several times as quick as a gather
            words = slot.reinterpret("uint32")
            high, low = (matrix(each.reinterpret("uint32"), *words.shape) for each in (self._partners, tiles.wide[1]))
            core.shift_left(high, words, 16)
            core.shift_right(low, words, 16)
            core.bit_or(words, low, high)
            swapped = tiles.widen(slot, 1)
        core.mul(angles[1], angles[1], self._signs[:, : self.width])
        # In place, a product that runs down the heads would come back to the banks that it has just written.
        sines = matrix(tiles.wide[0] if slot.dtype is FP32 else self._partners.reinterpret(FP32), *slot.shape)
        core.mul(_heads(sines, tokens), _heads(swapped, tokens), angles[1][:, None])
        core.mul_add(_heads(values, tokens), angles[0][:, None], _heads(sines, tokens))
        return values


def _flat(rows: npu.View) -> npu.View:
    """A matrix with the padding between its rows."""
    return rows.as_strided(((len(rows) - 1) * rows.strides[0] + rows.shape[1],), (1,))


@npu.kernel(params=RopeParams)
def rope(
    core: npu.Core, x: npu.View, cos: npu.View, sin: npu.View, positions: npu.View, y: npu.View, params: Any
) -> None:
    """Turns the pairs in each head of x by the angles of its token's position."""
    core.scalar_work("vector_tiling")
    require_within("positions", core.peek(positions), 0, len(cos) - 1, f"cos and sin have {len(cos)} rows")
    pitch, half = _pitch(params), params.dim // 2
    tiles = RowTiles(core, _work(params, core.chip), (params.tile[0], round_up(params.tile[1], pitch)), params.stages)
    pairs, height = (Neighbours if params.interleaved else Halves)(tiles, params), tiles.tile[0]
    tables = [core.ub.ring(params.stages, (height, half), x.dtype, name=name) for name in ("cos", "sin")]
    wide = [core.ub.alloc((height, pitch // 2), FP32, name="wide_angles") for _ in tables]
    for buffer in wide if params.interleaved else ():
        core.fill(buffer, 0)  # a gather may read the padding between rows
    reader = IndexReader(core, height)

    def cut(tensor: npu.View, tokens: slice, columns: slice) -> npu.View:
        part = tensor[tokens, columns.start // pitch : columns.stop // pitch]
        return part.reshape(len(part), -1, pairs.width)

    def load(step: tuple[tuple[slice, slice], Iterator[int]]) -> list[npu.View]:
        (tokens, columns), indices = step
        source = cut(x, tokens, columns)
        slot, rows = tiles.slot((source.size // pairs.width, pairs.width)), [ring.next(tokens) for ring in tables]
        core.copy(_heads(slot, len(source)), source, bypass=tiles.bypass, pad=0)
        for some, wanted in runs(indices):
            core.copy(rows[0][some], cos[wanted])
            core.copy(rows[1][some], sin[wanted])
        return [slot, *rows]

    steps = core.prefetch(tiles.mine(), lambda place: reader.fetch(positions[place[0]]))
    for (place, _), (slot, *rows) in tiles.ahead(steps, load):
        angles = [tiles.narrow(buffer[: len(each), :half], each) for buffer, each in zip(wide, rows, strict=True)]
        result = tiles.narrow(slot, pairs.rotate(slot, *angles))
        core.copy(cut(y, *place), _heads(result, len(rows[0])))


@rope.infer
def _infer(x: Any, cos: Any, sin: Any, positions: Any) -> dict[str, Any]:
    found: dict[str, Any] = {"tokens": positions and positions.size}
    if table := cos or sin:
        rows, half = table.shape
        found |= {"max_positions": rows, "dim": 2 * half, "dtype": table.dtype}
    return found | sizes_of(x, "tokens", "heads", "dim")


@rope.tensors
def _tensors(tokens: int, heads: int, dim: int, max_positions: int | None, dtype: str) -> dict[str, Any]:
    rows = max_positions or tokens

    def table(function: np.ufunc) -> npu.Input:
        def values(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
            return function(np.outer(np.arange(rows), _USUAL_BASE ** (-np.arange(0, dim, 2) / dim)))

        return npu.Input((rows, dim // 2), dtype, random=values, weight=True)

    return {
        "x": npu.Input((tokens, heads, dim), dtype),
        "cos": table(np.cos),
        "sin": table(np.sin),
        "positions": npu.Input(tokens, "int32", random=lambda rng, shape: rng.integers(0, rows, shape)),
        "y": npu.Output((tokens, heads, dim), dtype),
    }


@rope.reference
def _reference(x: np.ndarray, cos: np.ndarray, sin: np.ndarray, positions: np.ndarray, params: Any) -> Any:
    y, atol, half = np.empty(x.shape, np.float32), np.empty(x.shape, np.float32), params.dim // 2
    one, other = (slice(0, None, 2), slice(1, None, 2)) if params.interleaved else (slice(half), slice(half, None))
    for rows in spans(len(x), ceil_div(HOST_CHUNK, x[0].size)):
        c, s = (table[positions[rows], None].astype(np.float64) for table in (cos, sin))
        for side, partner, sign in ((one, other, -1), (other, one, 1)):
            terms = x[rows, :, side] * c, sign * x[rows, :, partner] * s
            y[rows, :, side] = sum(terms)
            atol[rows, :, side] = finite_or_zero(epsilon("fp32") * np.abs(terms).sum(axis=0)) + smallest(params.dtype)
    return {"y": npu.Expect(y, atol, epsilon(params.dtype))}


choose_tiles(rope, _work)
