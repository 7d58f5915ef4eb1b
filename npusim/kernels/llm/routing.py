"""The vector cores' share of a mixture of experts: choosing, sorting tokens by expert, and adding up their results."""

from collections import Counter
from collections.abc import Mapping
from itertools import product
from typing import Any

import npusim as npu
from npusim import ceil_div, round_up, spans
from npusim.kernels.llm.top_k import Ranker, ranking_work
from npusim.kernels.rows import RowTiles, RowWork
from npusim.kernels.tiles import BLOCK_LANES, FP32

_SCORES_AT_ONCE = 512
"""Logits in a tile. Routing keeps one place in every core's UB, so a run without values computes nothing else."""
_EXPERT_BITS = 32


class Router:
    """One vector core's run of tokens. Each of their choices gets a row of the experts' matrices, sorted by expert."""

    def __init__(self, core: npu.Core, tensors: Mapping[str, npu.View], params: Any) -> None:
        self.core, self.tensors, self.params = core, tensors, params
        shares = spans(params.tokens, ceil_div(params.tokens, core.count))
        self._routers, self._tokens = len(shares), shares[core.index] if core.index < len(shares) else slice(0, 0)
        self._gates = core.ub.ring(3, params.top_k, FP32, name="gates")
        self._choices: list[list[int]] = []
        self._rows: dict[int, list[int]] = {}  # for each token

    def _runs(self, height: int) -> list[slice]:
        first, stop = self._tokens.start, self._tokens.stop
        return [slice(top, min(top + height, stop)) for top in range(first, stop, height)]

    def choose(self) -> None:
        """Find each token's experts and their gates, and count the tokens of each expert."""
        core, k, experts = self.core, self.params.top_k, self.params.experts
        height = max(1, min(ceil_div(self.params.tokens, core.count), _SCORES_AT_ONCE // round_up(experts, 32)))
        tiles = RowTiles(core, ranking_work(self.params.tokens, experts, FP32, k), (height, experts), stages=2)
        ranker, counts = Ranker(tiles, k), core.ub.alloc(experts, "int32")
        totals, blocks = core.ub.alloc(height, FP32), core.ub.alloc((height, BLOCK_LANES), FP32)
        scratch = core.ub.alloc((height, experts), FP32)
        core.fill(counts, 0)
        places = ((tokens,) for tokens in self._runs(height))
        for (tokens,), (logits,) in tiles.stream(places, lambda tokens: [self.tensors["logits"][tokens]]):
            gates, chosen = (each[:, :k] for each in ranker.split(ranker.rank(logits)))
            total, spread = totals[: len(gates)], blocks[: len(gates)]
            core.reduce_max(total, gates, scratch)
            core.broadcast(spread, total)
            for scores in [gates] if self.params.renormalise else [gates, logits]:
                core.sub(scores, scores, spread)
                core.exp(scores, scores)
            core.reduce_sum(total, scores, scratch)
            core.broadcast(spread, total)
            core.div(gates, gates, spread)
            core.copy(self.tensors["gates"][tokens], gates)
            for row in range(len(chosen)):
                self._choices.append([int(core.load(chosen[row, column])) for column in range(k)])
        for expert, count in Counter(expert for row in self._choices for expert in row).items():
            core.scalar_work("element", count)
            core.store(counts[expert], count)
        if self._choices:
            core.copy(self.tensors["counts"][core.index], counts)

    def sort(self) -> None:
        """From every core's counts, find the row of each choice. The first core lists the experts that have any."""
        core, experts = self.core, self.params.experts
        incoming, (totals, earlier) = core.ub.ring(4, experts, "int32"), core.ub.alloc((2, experts), "int32")
        listed = core.ub.alloc(experts + 1, "int64")
        if not self._choices:
            return
        core.fill(totals, 0)
        for router in range(self._routers):
            if router == core.index:
                core.copy(earlier, totals)
            core.copy(counts := incoming.next(), self.tensors["counts"][router])
            core.add(totals, totals, counts)
        groups, wanted, cursors, top = {}, {expert for row in self._choices for expert in row}, {}, 0
        for expert in range(experts):
            if count := int(core.load(totals[expert])):
                if expert in wanted:
                    cursors[expert] = top + int(core.load(earlier[expert]))
                groups[expert], top = count, top + count
        for token, row in enumerate(self._choices, self._tokens.start):
            self._rows[token] = [cursors[expert] for expert in row]
            cursors.update({expert: cursors[expert] + 1 for expert in row})
        if core.index == 0:
            entries = [len(groups), *(expert << _EXPERT_BITS | count for expert, count in groups.items())]
            for number, entry in enumerate(entries):
                core.store(listed[number], entry)
            core.copy(self.tensors["groups"][: len(entries)], listed[: len(entries)])

    def scatter(self, x: npu.View, rows: npu.View) -> None:
        """Copy each token to the rows of its choices."""
        tiles = RowTiles(self.core, RowWork(len(x), x.shape[1], x.dtype, slots=1, wide=0, passes=0, whole_rows=True))
        places = ((tokens, part) for tokens in self._runs(tiles.tile[0]) for part in spans(x.shape[1], tiles.tile[1]))
        for (tokens, part), (tile,) in tiles.stream(places, lambda *place: [x[place]]):
            for number, token in enumerate(range(tokens.start, tokens.stop)):
                self.core.scalar_work("element", self.params.top_k)
                for row in self._rows[token]:
                    self.core.copy(rows[row, part], tile[number])

    def combine(self, rows: npu.View, y: npu.View) -> None:
        """Add up each token's rows, each times its gate."""
        core, k, hidden = self.core, self.params.top_k, y.shape[1]
        blocks = core.ub.alloc((k, BLOCK_LANES), FP32)
        work = RowWork(1, hidden, y.dtype, slots=k, wide=k, passes=3, whole_rows=True)
        width = work.tiles(core.ub.free, 1, stages=3)[0][1]
        tiles = RowTiles(core, work._replace(rows=k, slots=1, wide=1), (k, width))

        def load(place: tuple[int, slice]) -> tuple[npu.View, npu.View]:
            token, part = place
            core.copy(gates := self._gates.next(), self.tensors["gates"][token])
            tile = tiles.slot((k, part.stop - part.start))
            for number, row in enumerate(self._rows[token]):
                core.copy(tile[number], rows[row, part])
            return gates, tile

        for place, (gates, tile) in tiles.ahead(product(self._rows, spans(hidden, width)), load):
            core.broadcast(blocks, gates)
            core.mul(values := tiles.widen(tile), values, blocks)
            if k > 1:
                core.reduce_sum(values[0], values, values, axis=0)
            tiles.store(y[place], values[0], tile[0])


def group_sizes(core: npu.Core, groups: npu.View, experts: int) -> tuple[int, ...]:
    """The rows of each expert, from the list that the first router has left in GM."""
    sizes = [0] * experts
    for number in range(int(core.load(groups[0]))):
        expert, count = divmod(int(core.load(groups[number + 1])), 1 << _EXPERT_BITS)
        sizes[expert] = count
    return tuple(sizes)
