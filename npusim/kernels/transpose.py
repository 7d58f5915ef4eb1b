"""Transposing a matrix in tiles."""

from math import prod
from typing import Any

import numpy as np
from pydantic import Field, field_validator

import npusim as npu
from npusim import Hardware, as_dtype, ceil_div, round_up
from npusim.kernels import tiles
from npusim.kernels.formats import is_mx
from npusim.kernels.tiles import FRACTAL, spread_pitch, square_tile


class TransposeParams(tiles.TiledParams):
    shape: tiles.Matrix = Field(description="Of x: [rows, columns]")
    dtype: npu.TypeName = Field("fp16", description="Any type of 1, 2 or 4 bytes")

    @field_validator("dtype")
    @classmethod
    def _whole_bytes(cls, name: str) -> str:
        if is_mx(name) or as_dtype(name).bits not in (8, 16, 32):
            raise ValueError(f"transpose takes elements of 1, 2 or 4 bytes, not {name}")
        return name


@npu.kernel(params=TransposeParams)
def transpose(core: npu.Core, x: npu.View, y: npu.View, tile: int, stages: int) -> None:
    """y = x.T, for elements of 1, 2 or 4 bytes."""
    core.scalar_work("vector_tiling")
    dtype = x.dtype
    unit = max(FRACTAL, dtype.per_block)
    height, width = square_tile(x.shape, tile, unit)
    sources = core.ub.ring(stages, (height, spread_pitch(width, dtype)), dtype, name="x")
    results = core.ub.ring(stages, (width, spread_pitch(height, dtype)), dtype, name="y")
    for rows, columns in core.my_tiles(x.shape, (height, width)):
        part, source, result = x[rows, columns], sources.next(), results.next()
        h, w = part.shape
        # The instruction takes whole blocks, so a ragged tile is padded with zeros.
        whole_h, whole_w = round_up(h, unit), round_up(w, dtype.per_block)
        core.copy(source[:h, :w], part, pad=0)
        if h < whole_h:
            core.fill(source[h:whole_h].reinterpret("int16"), 0)
        core.transpose(result[:whole_w, :whole_h], source[:whole_h, :whole_w])
        core.copy(y[columns, rows], result[:w, :h])


@transpose.candidates
def _candidates(params: TransposeParams, chip: Hardware, cores: int) -> tiles.Candidates:
    dtype, shape, stages = as_dtype(params.dtype), params.shape, params.stages
    for tile in tiles.tile_sizes(
        params.tile, 4 * prod(shape), 2 * stages * dtype.nbytes(1) * tiles.PITCH_OVERHEAD, chip
    ):
        sides = square_tile(shape, tile, max(FRACTAL, dtype.per_block))
        height, width = map(min, sides, shape)
        sketch = npu.Sketch(chip, cores)
        sketch.loop(prod(map(ceil_div, shape, sides)))
        load = sketch.copy("gm", "ub", dtype.nbytes(width), height, pitch=dtype.nbytes(shape[1]))
        turn = sketch.vector(dtype.nbytes(prod(sides)))
        sketch.ring(stages, load, turn)
        sketch.ring(stages, turn, sketch.copy("ub", "gm", dtype.nbytes(height), width, pitch=dtype.nbytes(shape[0])))
        yield {"tile": tile}, sketch


@transpose.tensors
def _tensors(shape: tuple[int, int], dtype: str) -> dict[str, Any]:
    return {"x": npu.Input(shape, dtype), "y": npu.Output(shape[::-1], dtype)}


@transpose.reference
def _reference(x: np.ndarray) -> dict[str, npu.Expect]:
    return {"y": npu.Expect(x.T)}


transpose.tunable(tiles.tile_choices)
