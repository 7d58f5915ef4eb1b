"""The sizes of attention's tiles, and whether they fit the buffers."""

from typing import Any, NamedTuple

from npusim.dtypes import DType, as_dtype
from npusim.hardware import Hardware
from npusim.isa.layouts import FRACTAL, round_up
from npusim.kernels.attention.work import Work, lane_share
from npusim.kernels.floats import BLOCK_LANES, FP32, reduction_room
from npusim.kernels.tile_product import operand_elements, result_elements

L1_STAGES = 4
_STRIP = 8192
"""Scores that a vector core takes at a time."""


class Sizes(NamedTuple):
    """`rows` of a tile, the `share` of them that a vector core has, and the `strip` of those that it takes at a time.

    `side` is that of the Cube's square tiles.
    """

    rows: int
    share: int
    strip: int
    keys: int
    dim: int
    side: int
    slots: int
    dtype: DType

    @classmethod
    def of(cls, params: Any, chip: Hardware) -> "Sizes":
        dtype, keys = as_dtype(params.dtype), min(params.block_kv, params.seq_kv)
        rows = min(params.block_q, params.seq * Work.of(params).packed_heads)
        share = lane_share(rows, max(1, chip.vector_cores_per_cube))
        strip = min(share, max(1, _STRIP // keys // BLOCK_LANES) * BLOCK_LANES)
        return cls(rows, share, strip, keys, params.dim, tile_side(chip, dtype), params.lag + 1, dtype)

    @property
    def pitch(self) -> int:
        return round_up(self.keys, self.dtype.per_block)

    @property
    def out_size(self) -> int:
        return self.share * round_up(self.dim, self.dtype.per_block)

    def fit(self, chip: Hardware, direct: bool) -> bool:
        scores = (self.slots * self.share if direct else 2 * self.strip) * self.pitch
        statistics = (3 * self.slots + 2 + 2 * BLOCK_LANES) * round_up(self.share, BLOCK_LANES)
        wide = scores + 2 * self.out_size + self.strip * reduction_room(chip, self.keys) + statistics + self.pitch
        narrow = max(self.strip * self.pitch, self.out_size) * (1 if direct else 2)
        ub = FP32.nbytes(wide) + self.dtype.nbytes(narrow) + self.strip * round_up(self.keys, 256) // 8
        probabilities = self.slots * self.pitch if direct else L1_STAGES * self.side
        l1 = round_up(self.rows, FRACTAL) * (2 * round_up(self.dim, FRACTAL) + probabilities) + L1_STAGES * self.side**2
        return ub <= chip.buffers["ub"] and self.dtype.nbytes(l1) <= chip.buffers["l1"]


def tile_side(chip: Hardware, dtype: DType) -> int:
    most = min(operand_elements(chip, dtype), result_elements(chip), chip.buffers["l1"] // dtype.nbytes(4 * L1_STAGES))
    return max(FRACTAL, 1 << (most.bit_length() - 1) // 2)
