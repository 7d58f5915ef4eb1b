"""The largest elements of each row, by the vector unit's sort and merge."""

from collections.abc import Sequence
from itertools import pairwise
from math import inf, prod
from typing import Any

import numpy as np
from pydantic import Field, model_validator

import npusim as npu
from npusim import DType, Hardware, as_dtype, ceil_div, round_up, spans
from npusim.kernels.formats import HOST_CHUNK
from npusim.kernels.rows import RowParams, RowTiles, RowWork, Tile
from npusim.kernels.tiles import BLOCK_LANES, FP32, Candidates, Count, matrix

MOST = 4088
"""The longest list that a merge takes, in whole blocks."""
_GROUP = 32
"""Scores in each list that `sort` makes."""
_WAYS = 4
_LEAST_PART = 1024
"""A row is shared among cores in parts of at least this many elements."""


def ranking_work(rows: int, columns: int, dtype: DType, k: int) -> RowWork:
    def extra(tile: Tile) -> int:
        width, keep = round_up(tile[1], _GROUP), round_up(k, BLOCK_LANES)
        return FP32.nbytes(width + tile[0] * (5 * width + keep * (3 + 8 * (tile[1] < columns))))

    return RowWork(rows, columns, dtype, 1, 0, 24, extra, whole_rows=True)


class Ranker:
    """Sorts the rows of tiles into records of two words, a score and its column, of which it keeps the best."""

    def __init__(self, tiles: RowTiles, k: int) -> None:
        self.tiles, self.core, self._keep = tiles, tiles.core, round_up(k, BLOCK_LANES)
        ub, height, width = tiles.core.ub, tiles.tile[0], round_up(tiles.tile[1], _GROUP)
        self._scores, self._labels = ub.alloc(height * width, FP32, name="scores"), ub.alloc(width, "int32")
        self._lists = ub.ring(2, height * 2 * width, FP32, name="records")
        if tiles.tile[1] < tiles.work.columns:
            self._best = ub.ring(2, height * 4 * self._keep, FP32, name="best")
        self._values, self._indices = ub.alloc((height, self._keep), FP32), ub.alloc((height, self._keep), "int32")
        self._first: int | None = None

    def rank(self, tile: npu.View, first: int = 0, earlier: npu.View | None = None) -> npu.View:
        """The best records of a tile that starts at column `first`, and of the `earlier` ones."""
        core, (rows, columns) = self.core, tile.shape
        scores = matrix(self._scores, rows, round_up(columns, _GROUP))
        if columns % _GROUP:  # the padding has the highest columns, so it loses every tie
            core.fill(scores[:, -_GROUP:], -inf)
        self.tiles.narrow(scores[:, :columns], tile)
        if first != self._first:
            core.iota(self._labels, first)
            self._first = first
        records = matrix(self._lists.next(), rows, 2 * scores.shape[1])
        core.sort(records, scores, self._labels[: scores.shape[1]])
        best = self._merge_all(records, 2 * _GROUP)
        if self.tiles.tile[1] == self.tiles.work.columns:
            return best
        return self._merge(matrix(self._best.next(), rows, 4 * self._keep), [earlier, best] if earlier else [best])

    def rank_lists(self, lists: npu.View) -> npu.View:
        """The best records of a row whose parts have left theirs in GM."""
        self.core.copy(records := matrix(self._lists.next(), 1, lists.size), lists.reshape(1, -1))
        return self._merge_all(records, lists.shape[1])

    def split(self, records: npu.View) -> tuple[npu.View, npu.View]:
        """Their scores and their columns."""
        values, indices = self._values[: len(records)], self._indices[: len(records)]
        self.core.gather_mask(values, records, (1, 0))
        self.core.gather_mask(indices, records.reinterpret("int32"), (0, 1))
        return values, indices

    def _merge_all(self, records: npu.View, words: int) -> npu.View:
        lists = [records[:, part][:, : min(2 * self._keep, words)] for part in spans(records.shape[1], words)]
        while len(lists) > 1:
            target, words = matrix(self._lists.next(), *records.shape), words * _WAYS
            groups = enumerate(spans(len(lists), _WAYS))
            lists = [self._merge(target[:, number * words :], lists[group]) for number, group in groups]
        return lists[0]

    def _merge(self, target: npu.View, lists: Sequence[npu.View]) -> npu.View:
        merged = target[:, : sum(each.shape[1] for each in lists)]
        if len(lists) > 1:
            self.core.merge(merged, *lists)
        else:
            self.core.copy(merged.reinterpret("int32"), lists[0].reinterpret("int32"))
        return merged[:, : min(2 * self._keep, merged.shape[1])]


class TopKParams(RowParams):
    shape: npu.Shape = Field(description="Of x")
    k: Count = Field(le=MOST, description="How many of each row to keep")

    @model_validator(mode="after")
    def _row_has_k(self) -> "TopKParams":
        if self.k > self.shape[-1]:
            raise ValueError(f"k is {self.k}, but a row of x has only {self.shape[-1]} elements")
        return self


def _work(params: TopKParams, chip: Hardware) -> RowWork:
    return ranking_work(prod(params.shape[:-1]), params.shape[-1], as_dtype(params.dtype), params.k)


def _part_count(params: Any, cores: int) -> int:
    """Cores share a row where rows are few. The parts' lists must fit one tile."""
    (height, width), keep, rows = params.tile, round_up(params.k, BLOCK_LANES), prod(params.shape[:-1])
    most = params.shape[-1] // max(keep, _LEAST_PART), min(width, params.shape[-1]) // keep
    return max(1, min(cores // ceil_div(rows, height), *most))


@npu.kernel(params=TopKParams)
def top_k(
    core: npu.Core, x: npu.View, values: npu.View, indices: npu.View, lists: npu.View | None, params: Any
) -> None:
    """The k largest of each row and their columns, in descending order. Ties go to the lower column."""
    core.scalar_work("vector_tiling")
    tiles = RowTiles(core, work := _work(params, core.chip), params.tile, params.stages)
    ranker, (height, width), k = Ranker(tiles, params.k), tiles.tile, params.k
    x, values, indices = (each.reshape(work.rows, -1) for each in (x, values, indices))
    results, count = core.ub.alloc((height, k), x.dtype), lists.shape[1] if lists else 1
    parts = list(pairwise(work.columns * number // count for number in range(count + 1)))

    def store(rows: slice, records: npu.View) -> None:
        scores, columns = ranker.split(records)
        tiles.store(values[rows], scores[:, :k], results[: len(scores)])
        core.copy(indices[rows], columns[:, :k])

    places = (
        (rows, slice(first, min(first + width, parts[part.start][1])), part.start)
        for rows, part in core.my_tiles((work.rows, count), (height, 1))
        for first in range(parts[part.start][0], parts[part.start][1], width)
    )
    best = None
    for (rows, columns, part), (tile,) in tiles.stream(places, lambda rows, columns, _: [x[rows, columns]]):
        best = ranker.rank(tile, columns.start, best)
        if columns.stop == parts[part][1]:
            if lists:
                core.copy(lists[rows, part], best)
            else:
                store(rows, best)
            best = None
    if lists:
        core.sync_all()
        for row in core.my_tasks(work.rows):
            store(slice(row, row + 1), ranker.rank_lists(lists[row]))


@top_k.tensors
def _tensors(params: TopKParams, shape: tuple[int, ...], k: int, dtype: str, cores: int) -> dict[str, Any]:
    parts = _part_count(params, cores)
    return {
        "x": npu.Input(shape, dtype),
        "values": npu.Output((*shape[:-1], k), dtype),
        "indices": npu.Output((*shape[:-1], k), "int32"),
        "lists": npu.Workspace((prod(shape[:-1]), parts, 2 * round_up(k, BLOCK_LANES)), "fp32") if parts > 1 else None,
    }


def best_columns(rows: np.ndarray, k: int) -> np.ndarray:
    """NaN comes before all, as in `torch.topk`."""
    bands = (rows[band] for band in spans(len(rows), ceil_div(HOST_CHUNK, rows.shape[1])))
    return np.concatenate([np.lexsort((-band, ~np.isnan(band)))[:, :k].astype(np.int32) for band in bands])


@top_k.reference
def _reference(x: np.ndarray, k: int) -> dict[str, npu.Expect]:
    indices = best_columns(x.reshape(-1, x.shape[-1]), k).reshape(*x.shape[:-1], k)
    return {"values": npu.Expect(np.take_along_axis(x, indices, -1)), "indices": npu.Expect(indices)}


@top_k.candidates
def _candidates(params: TopKParams, chip: Hardware, cores: int) -> Candidates:
    work = _work(params, chip)
    for tile in [params.tile] if params.tile else work.tiles(chip.buffers["ub"], cores, params.stages):
        parts = _part_count(params.model_copy(update={"tile": tile}), cores)
        shared = work._replace(rows=work.rows * parts, columns=ceil_div(work.columns, parts))
        yield {"tile": tile}, shared.sketch(npu.Sketch(chip, cores), tile, params.stages)
