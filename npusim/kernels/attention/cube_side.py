"""Attention's two matrix products."""

import npusim as npu
from npusim.isa.layouts import spans
from npusim.kernels.attention.handover import PROBABILITIES, SCORES, WEIGHTED, Handover
from npusim.kernels.attention.sizes import L1_STAGES
from npusim.kernels.attention.work import Step
from npusim.kernels.tile_product import TileProduct


class CubeSide:
    """A task's queries stay in L1, while its keys and values stream through in square tiles."""

    def __init__(self, core: npu.Core, link: Handover, q: npu.View, k: npu.View, v: npu.View) -> None:
        self.core, self.link, self.q, self.k, self.v, sizes = core, link, q, k, v, link.sizes
        self.side, self.dims = sizes.side, spans(sizes.dim, sizes.side)
        self.query_slots = core.l1.ring(2, (sizes.rows, sizes.dim), q.dtype, name="queries")
        self.tiles = core.l1.ring(L1_STAGES, (sizes.side, sizes.side), q.dtype, name="kv")
        self.product = TileProduct(core, q.dtype, sizes.rows, sizes.side, sizes.side)

    def score(self, step: Step) -> None:
        """q @ k.T"""
        queries = step.task.queries
        if step.first:
            self.queries = self.query_slots.next(queries.rows, self.q.shape[-1])
            for rows, source in queries.runs(self.q, slice(0, queries.rows)):
                self.core.copy(self.queries[rows], source)
        keys = self.k[queries.batch, queries.kv_head][step.keys]
        for columns in spans(step.width, self.side):
            result = self.product.start(queries.rows, columns.stop - columns.start)
            for dims in self.dims:
                self.product.add(self.queries[:, dims], self._load(keys[columns, dims]).T)
            self.link.put_scores(step, columns, result)
        self.link.signal(SCORES, "fix")

    def weigh(self, step: Step) -> None:
        """probabilities @ v"""
        queries = step.task.queries
        values = self.v[queries.batch, queries.kv_head][step.keys]
        self.link.wait(PROBABILITIES, self.link.departure)
        for dims in self.dims:
            result = self.product.start(queries.rows, dims.stop - dims.start)
            for columns in spans(step.width, self.side):
                self.product.add(self.link.get_probabilities(step, columns), self._load(values[columns, dims]))
            self.link.put_weighted(step, dims, result)
        self.link.signal(WEIGHTED, "fix")

    def _load(self, source: npu.View) -> npu.View:
        self.core.copy(tile := self.tiles.next(*source.shape), source)
        return tile
