"""B rewritten by the vector cores: in a type that the Cube can take, or in fractals."""

from bisect import bisect_left
from itertools import pairwise

import npusim as npu
from npusim.isa.layouts import ceil_div, round_up
from npusim.kernels.convert import Converter
from npusim.kernels.matmul.flags import BAND_READY, BAND_WRITTEN
from npusim.kernels.matmul.plan import Plan

_WIDEST = 1024
_BYTES_FOR_EACH = 12
"""UB for each element in flight: two sources, two results, and the types in between."""


def rewrite(core: npu.Core, plan: Plan, target: npu.View, source: npu.View) -> None:
    """Every integer of 8 bits or fewer is exact in fp16 and bf16, so scales can wait for the epilogue.

    With several bands, each is announced once the next has been issued, so that waiting for it idles no pipe.
    """
    by_columns = plan.spec.params.layout_b == "col"
    bands = [
        list(zip(*(_matrices(each, *edges, by_columns) for each in (target, source)), strict=True))
        for edges in pairwise([0, *plan.band_ends])
    ]
    shape = _tile_shape(core, [src for _, src in bands[0]])
    sources = core.ub.ring(2, shape, source.dtype)
    results = core.ub.ring(2, shape, target.dtype) if target.dtype is not source.dtype else None
    convert = Converter(core, shape, source.dtype, target.dtype)
    for number, band in enumerate(bands):
        tiles = [(dst[place], src[place]) for dst, src in band for place in core.tiles(src.shape, shape)]
        for dst, src in core.my_tasks(tiles):
            tile = sources.next(src)
            core.copy(tile, src)
            if results:
                narrow, tile = tile, results.next(src)
                convert(tile, narrow)
            core.copy(dst, tile)
        if number:
            _announce(core)
        if len(bands) > 1:
            core.signal(BAND_WRITTEN, "mte3", scope="all")
    if len(bands) > 1:
        _announce(core)


def _matrices(b: npu.View, first: int, stop: int, by_columns: bool) -> list[npu.View]:
    """A range of rows, counted through all of B's matrices, as views whose last axis is the contiguous one."""
    k = b.shape[-2]
    parts = [
        (b[number] if b.ndim == 3 else b)[max(0, first - number * k) : min(k, stop - number * k)]
        for number in range(first // k, ceil_div(stop, k))
    ]
    return [part.T for part in parts] if by_columns else parts


def _tile_shape(core: npu.Core, matrices: list[npu.View]) -> tuple[int, int]:
    """As large as UB allows, while every core still has a tile."""
    columns = min(round_up(matrices[0].shape[1], 64), _WIDEST)
    rows = min(core.ub.free // _BYTES_FOR_EACH // columns, ceil_div(sum(map(len, matrices)), core.count))
    return max(1, rows), columns


def _announce(core: npu.Core) -> None:
    core.wait(BAND_WRITTEN, scope="all")
    core.signal(BAND_READY)


class Gate:
    """Holds a cube core's loads of B until the band that they read has been rewritten."""

    def __init__(self, core: npu.Core, plan: Plan) -> None:
        self._core, self._ends, self._k, self._passed = core, plan.band_ends, plan.spec.k, 0

    def wait_for(self, problem: int, k: int) -> None:
        """Until the first `k` rows of that problem's B are there."""
        while self._passed <= bisect_left(self._ends, problem * self._k + k):
            self._core.wait(BAND_READY, "mte2")
            self._passed += 1

    def close(self) -> None:
        """Takes the signals of the bands that this core never read."""
        self.wait_for(0, self._ends[-1])
