"""What the quantizers that work along the rows of a matrix share."""

from pydantic import Field

import npusim as npu
from npusim.files.schema import Count
from npusim.isa import mx
from npusim.isa.layouts import ceil_div, round_up
from npusim.kernels.floats import FP32, FloatType

PAIR = 2 * mx.GROUP
"""The Cube takes MX scales in pairs, so tiles and rows are multiples of this."""

_BYTES_FOR_EACH = 28
"""UB for each element of a tile: two inputs, two outputs, two fp32 copies and the types in between."""


class RowsParams(npu.Params):
    shape: tuple[Count, Count] = Field(description="[m, k]")
    dtype: FloatType = Field("fp16", description="The type of x: fp32, fp16 or bf16")


def tile_shape(core: npu.Core, rows: int, columns: int) -> tuple[int, int]:
    """Whole rows where they fit, and few enough that every core has some."""
    room = max(1, core.ub.free // _BYTES_FOR_EACH // PAIR) * PAIR
    width = min(round_up(columns, PAIR), room)
    return min(room // width, ceil_div(rows, core.count)), width


def widened(core: npu.Core, dst: npu.View, src: npu.View) -> npu.View:
    if src.dtype is FP32:
        return src
    core.cast(dst, src)
    return dst
