"""The four stages of attention, two on the Cube and two on the vector cores, and the channels between them.

Three tiles cross in each step: scores to the vector cores, their probabilities back, and the weighted values out again.
Each has a slot for every step in flight. None needs a flag to free it, because the next use of a slot comes after
a flag that followed its last read.
"""

from collections.abc import Callable, Mapping
from math import inf
from typing import Any

import npusim as npu
from npusim import round_up, spans
from npusim.kernels.attention.work import L1_STAGES, AttentionTask, BufferSizes, KeyBlock, Queries, lane_rows
from npusim.kernels.formats import smallest
from npusim.kernels.tiles import BLOCK_LANES, FP32, LOWEST, TileProduct, matrix, reduction_room

SCORES, PROBABILITIES, WEIGHTED, WEIGHTED_FREE = range(4)
"""Cross-core flags."""


class _Flags:
    def __init__(self, core: npu.Core, sizes: BufferSizes) -> None:
        self.core, self.sizes = core, sizes
        self._apart = not core.chip.coupled  # within one core, automatic sync orders the two sides

    def signal(self, flag: int, pipe: str) -> None:
        if self._apart:
            self.core.signal(flag, pipe)

    def wait(self, flag: int, pipe: str) -> None:
        if self._apart:
            self.core.wait(flag, pipe)


class ThroughGm(_Flags):
    """Every tile goes through a workspace, which is small enough to stay in L2."""

    arrival = departure = "mte2"

    def __init__(self, core: npu.Core, sizes: BufferSizes, tensors: Mapping[str, npu.View]) -> None:
        super().__init__(core, sizes)
        workspaces = (tensors[name] for name in ("scores", "probabilities", "weighted"))
        self._scores, self._probabilities, self._weighted = (list(each[core.group]) for each in workspaces)
        if core.has_cube:
            self._tiles = core.l1.ring(L1_STAGES, (sizes.rows, sizes.side), sizes.dtype, name="p")
        if core.has_vector:
            self._strips = core.ub.ring(2, sizes.strip * sizes.pitch, FP32, name="strip")
            self.landing = core.ub.alloc(sizes.out_size, FP32)

    def slot_of(self, step: KeyBlock) -> tuple[object, ...]:
        """All that a step's number decides here."""
        slot = step.number % self.sizes.slots
        return self._scores[slot], self._probabilities[slot], self._weighted[slot]

    def put_scores(self, step: KeyBlock, columns: slice, tile: npu.View, top: int = 0) -> None:
        self.core.copy(self._scores[step.number % self.sizes.slots][top : top + len(tile), columns], tile)

    def get_scores(self, step: KeyBlock, rows: slice, mine: slice) -> npu.View:
        return self._load(self._strips.next(), self._scores[step.number % self.sizes.slots][rows, : step.width])

    def put_probabilities(self, step: KeyBlock, rows: slice, strip: npu.View) -> None:
        self.core.copy(self._probabilities[step.number % self.sizes.slots][rows, : step.width], strip)

    def get_probabilities(self, step: KeyBlock, columns: slice) -> npu.View:
        source = self._probabilities[step.number % self.sizes.slots][: step.task.queries.rows, columns]
        self.core.copy(tile := self._tiles.next(*source.shape), source)
        return tile

    def put_weighted(self, step: KeyBlock, columns: slice, tile: npu.View, top: int = 0) -> None:
        self.core.copy(self._weighted[step.number % self.sizes.slots][top : top + len(tile), columns], tile)

    def get_weighted(self, step: KeyBlock, rows: slice) -> npu.View:
        return self._load(self.landing, self._weighted[step.number % self.sizes.slots][rows])

    def _load(self, buffer: npu.View, source: npu.View) -> npu.View:
        self.core.copy(tile := matrix(buffer, *source.shape), source)
        return tile


class Direct(_Flags):
    """From L0C to UB, and from UB to L1. UB has room for one tile of weighted values, which a flag frees."""

    arrival, departure = "v", "mte1"

    def __init__(self, core: npu.Core, sizes: BufferSizes, steps: int) -> None:
        super().__init__(core, sizes)
        self.steps = steps
        self._scores = core.ub.ring(sizes.slots, sizes.share * sizes.pitch, FP32, name="scores")
        self.landing = core.ub.alloc(sizes.out_size, FP32)
        self._probabilities = core.l1.ring(sizes.slots, (sizes.rows, sizes.keys), sizes.dtype, name="p")

    def slot_of(self, step: KeyBlock) -> tuple[object, ...]:
        return step.number % self.sizes.slots, step.number == 0

    def put_scores(self, step: KeyBlock, columns: slice, tile: npu.View) -> None:
        self._deal(self._scores[step.number % self.sizes.slots], step.width, columns, tile)

    def get_scores(self, step: KeyBlock, rows: slice, mine: slice) -> npu.View:
        return matrix(self._scores[step.number % self.sizes.slots], mine.stop, step.width)[mine]

    def put_probabilities(self, step: KeyBlock, rows: slice, strip: npu.View) -> None:
        self.core.copy(self._probabilities[step.number % self.sizes.slots][rows, : step.width], strip)

    def get_probabilities(self, step: KeyBlock, columns: slice) -> npu.View:
        return self._probabilities[step.number % self.sizes.slots][: step.task.queries.rows, columns]

    def put_weighted(self, step: KeyBlock, columns: slice, tile: npu.View) -> None:
        if step.number and not columns.start:
            self.wait(WEIGHTED_FREE, "fix")
        self._deal(self.landing, self.sizes.dim, columns, tile)

    def get_weighted(self, step: KeyBlock, rows: slice) -> npu.View:
        return matrix(self.landing, rows.stop - rows.start, self.sizes.dim)

    def free_weighted(self, step: KeyBlock, pipe: str) -> None:
        if step.number + 1 < self.steps:
            self.signal(WEIGHTED_FREE, pipe)

    def _deal(self, buffer: npu.View, width: int, columns: slice, tile: npu.View) -> None:
        for lane in range(self.core.lanes):
            rows = lane_rows(self.core.chip, len(tile), lane)
            if rows.stop > rows.start:
                target = matrix(buffer, rows.stop - rows.start, width)[:, columns]
                self.core.copy(target, tile[rows], peer=lane if self._apart else None)


Channel = ThroughGm | Direct
"""Both kinds of core make one. `rows` are those of the whole tile, and `mine` count from a vector core's first.

`arrival` is the vector core's pipe that first touches what the Cube sends, `departure` the cube core's that first
touches the probabilities, and `landing` is where the weighted values arrive in UB.
"""


class CubeSide:
    """A task's queries stay in L1, while its keys and values stream through. `stretch` widens their tiles."""

    def __init__(self, core: npu.Core, channel: Channel, tensors: Mapping[str, npu.View], stretch: int = 1) -> None:
        q, k, v = (tensors[name] for name in "qkv")
        self.core, self.channel, self.q, self.k, self.v, sizes = core, channel, q, k, v, channel.sizes
        self.side, self.dims = sizes.side, spans(sizes.dim, sizes.side)
        self.query_slots = core.l1.ring(2, (sizes.rows, sizes.dim), q.dtype, name="queries")
        self.tiles = core.l1.ring(L1_STAGES, (sizes.side, sizes.side * stretch), q.dtype, name="kv")
        self.product = TileProduct(core, q.dtype, sizes.rows, sizes.side * stretch, sizes.side // stretch)

    def take_queries(self, step: KeyBlock) -> Queries:
        queries = step.task.queries
        if step.first:
            self.queries = self.query_slots.next(queries.rows, self.q.shape[-1])
            for rows, source in queries.runs(self.q, slice(0, queries.rows)):
                self.core.copy(self.queries[rows], source)
        return queries

    def score(self, step: KeyBlock) -> None:
        """q @ k.T"""
        self.take_queries(step)
        self.repeat(self._score, step, self.k, self.queries)

    def _score(self, step: KeyBlock) -> None:
        queries = step.task.queries
        for columns in spans(step.width, self.side):
            result = self.product.start(queries.rows, columns.stop - columns.start)
            for dims in self.dims:
                self.product.add(self.queries[:, dims], self.fetch(self.k, step, columns, dims).T)
            self.channel.put_scores(step, columns, result)
        self.channel.signal(SCORES, "fix")

    def weigh(self, step: KeyBlock) -> None:
        """probabilities @ v"""
        self.repeat(self._weigh, step, self.v)

    def _weigh(self, step: KeyBlock) -> None:
        queries = step.task.queries
        self.channel.wait(PROBABILITIES, self.channel.departure)
        for dims in self.dims:
            result = self.product.start(queries.rows, dims.stop - dims.start)
            for columns in spans(step.width, self.side):
                self.product.add(self.channel.get_probabilities(step, columns), self.fetch(self.v, step, columns, dims))
            self.channel.put_weighted(step, dims, result)
        self.channel.signal(WEIGHTED, "fix")

    def repeat(self, stage: Callable[[KeyBlock], None], step: KeyBlock, cache: npu.View, *more: npu.View) -> None:
        """Steps of one size differ only in where their keys and values lie."""
        queries = step.task.queries
        key = stage.__name__, queries.rows, cache[queries.batch, queries.kv_head][step.keys], self.channel.slot_of(step)
        self.core.repeat(lambda: stage(step), key=(*key, *more))

    def fetch(self, cache: npu.View, step: KeyBlock, columns: slice, dims: slice) -> npu.View:
        """Load a tile of the step's keys or values into L1."""
        queries, first = step.task.queries, step.keys.start
        source = cache[queries.batch, queries.kv_head, first + columns.start : first + columns.stop, dims]
        self.core.copy(tile := self.tiles.next(*source.shape), source)
        return tile


_MASK_GRAIN = 128
"""A mask covers whole runs of this many keys, so that few distinct instructions serve every strip."""


class VectorSide:
    """A vector core takes its share of each tile's rows.

    For each row, a step finds the `peak` of the scores so far, the `sum` of its own probabilities under that peak, and
    the `decay` that brings earlier steps under it too. The output catches up some steps later.
    """

    def __init__(self, core: npu.Core, channel: Channel, params: Any, tensors: Mapping[str, Any]) -> None:
        o: npu.View = tensors["o"]
        self.core, self.channel, self.params, self.o, sizes = core, channel, params, o, channel.sizes
        if params.kv_splits > 1:
            self.partial_o, self.partial_stats = tensors["partial_o"], tensors["partial_stats"]
        self.output = core.ub.alloc(sizes.out_size, FP32)
        size = max(sizes.strip * sizes.pitch, sizes.out_size)
        self.narrow = core.ub.ring(1 if isinstance(channel, Direct) else 2, size, o.dtype)
        self.scratch = core.ub.alloc(sizes.strip * reduction_room(core.chip, sizes.keys), FP32)
        self.peaks, self.sums, self.decays = (core.ub.ring(sizes.slots, sizes.share, FP32) for _ in range(3))
        self.total, self.packed = core.ub.alloc(sizes.share, FP32), core.ub.alloc(sizes.share, FP32)
        self.blocks = core.ub.alloc((sizes.share, BLOCK_LANES), FP32)
        if params.causal:
            self.row_numbers = core.ub.alloc((sizes.share, BLOCK_LANES), FP32)
            self.first_rows = core.ub.alloc(sizes.keys, FP32)
            self.mask = core.ub.alloc((sizes.strip, sizes.keys), "bit")
            core.iota(self.packed)
            core.broadcast(self.row_numbers, self.packed)

    def _rows(self, queries: Queries) -> tuple[slice, int]:
        rows = lane_rows(self.core.chip, queries.rows, self.core.lane)
        return rows, rows.stop - rows.start

    def _spread(self, values: npu.View) -> npu.View:
        self.core.broadcast(blocks := self.blocks[: values.size], values)
        return blocks

    def _exp_from(self, dst: npu.View, scores: npu.View, peak: npu.View) -> None:
        self.core.sub(dst, scores, peak)
        self.core.mul(dst, dst, self.params.scale)
        self.core.exp(dst, dst)

    def softmax(self, step: KeyBlock) -> None:
        queries, slot = step.task.queries, step.number % self.channel.sizes.slots
        mask = (min(self._diagonal(step), step.width), len(queries.heads)) if self.params.causal else None
        key = self.core.lane, queries.rows, step.width, step.first, mask, slot, self.channel.slot_of(step)
        self.core.repeat(lambda: self._softmax(step), key=key)

    def _softmax(self, step: KeyBlock) -> None:
        core, channel, (rows, count) = self.core, self.channel, self._rows(step.task.queries)
        if not count:  # it still answers, since the cube core counts a signal from each of its vector cores
            core.barrier("all")  # or these would overtake the last task's, which are still queued on other pipes
            channel.wait(SCORES, "s")
            channel.signal(PROBABILITIES, "mte3")
            return
        slot = step.number % channel.sizes.slots
        peak, old_peak, sums = self.peaks[slot], self.peaks[slot - 1], self.sums[slot]

        def in_tile(mine: slice) -> slice:
            return slice(rows.start + mine.start, rows.start + mine.stop)

        channel.wait(SCORES, channel.arrival)
        strips = spans(count, channel.sizes.strip)
        for mine, scores in core.prefetch(strips, lambda mine: channel.get_scores(step, in_tile(mine), mine)):
            if self.params.causal:
                self._hide_later_keys(step, in_tile(mine).start, scores)
            core.reduce_max(peak[mine], scores, self.scratch)
            core.max(peak[mine], peak[mine], LOWEST if step.first else old_peak[mine])
            self._exp_from(scores, scores, self._spread(peak[mine]))
            core.reduce_sum(sums[mine], scores, self.scratch)
            # Last, because the signal that follows this store also tells the Cube that the scores have been read.
            channel.put_probabilities(step, in_tile(mine), self._narrowed(scores))
        channel.signal(PROBABILITIES, "mte3")
        if not step.first:
            self._exp_from(self.decays[slot][:count], old_peak[:count], peak[:count])

    def _diagonal(self, step: KeyBlock) -> int:
        """The last of the step's keys that the tile's first row sees."""
        return int(step.task.queries.positions.start + self.params.seq_kv - self.params.seq - step.keys.start)

    def _hide_later_keys(self, step: KeyBlock, first_row: int, scores: npu.View) -> None:
        """Only the band that the diagonal crosses needs a mask. All to its right is hidden."""
        core, queries, (count, width) = self.core, step.task.queries, scores.shape
        heads, diagonal = len(queries.heads), self._diagonal(step)
        start = max(0, diagonal + first_row // heads + 1)
        if start >= width:
            return
        start -= start % _MASK_GRAIN
        stop = min(width, round_up(max(0, diagonal + (first_row + count - 1) // heads + 1), _MASK_GRAIN))
        if stop > start:
            band, mask, first_rows = scores[:, start:stop], self.mask[:count, : stop - start], self.first_rows
            core.iota(first_rows[: stop - start], (start - diagonal) * heads - first_row, heads)
            core.compare(mask, first_rows[: stop - start], self.row_numbers[:count], "le")
            core.select(band, mask, band, -inf)
        if stop < width:
            core.fill(scores[:, stop:], -inf)

    def _narrowed(self, values: npu.View) -> npu.View:
        result = matrix(self.narrow.next(), *values.shape)
        (self.core.copy if result.dtype is FP32 else self.core.cast)(result, values)
        return result

    def accumulate(self, step: KeyBlock) -> None:
        core, channel, (rows, count) = self.core, self.channel, self._rows(step.task.queries)
        if not count:
            core.barrier("all")  # as in softmax
        channel.wait(WEIGHTED, channel.arrival if count else "s")
        if count:
            slot, weighted = step.number % channel.sizes.slots, channel.get_weighted(step, rows)
            output, total = matrix(self.output, *weighted.shape), self.total[:count]
            if step.first:
                core.copy(total, self.sums[slot][:count])
                core.copy(output, weighted)
            else:
                self._add_decayed(output, total, self.decays[slot][:count], weighted, self.sums[slot][:count])
        if isinstance(channel, Direct):
            channel.free_weighted(step, "v")
        if count and step.last and step.task.splits == 1:
            self._finish(step.task.queries, output, total)
        elif count and step.last:
            place = step.task.number, step.task.split
            core.copy(self.partial_o[place][rows], output)
            core.copy(self.partial_stats[place][0, rows], self.peaks[slot][:count])
            core.copy(self.partial_stats[place][1, rows], total)

    def _add_decayed(self, output: npu.View, total: npu.View, decay: npu.View, more: npu.View, sums: npu.View) -> None:
        blocks = self._spread(decay)
        self.core.mul(total, total, decay)
        self.core.mul(output, output, blocks)
        self.core.add(total, total, sums)
        self.core.add(output, output, more)

    def _finish(self, queries: Queries, output: npu.View, total: npu.View) -> None:
        self.core.max(total, total, smallest(FP32) * 2**32)  # a query that sees no key gives zeros
        self.core.div(total, 1.0, total)
        self.core.mul(output, output, self._spread(total))
        result = self._narrowed(output)
        for rows, target in queries.runs(self.o, self._rows(queries)[0]):
            self.core.copy(target, result[rows])

    def combine(self, task: AttentionTask) -> None:
        """Merge the results of the splits of a task's queries, by the rule that merges steps."""
        core, (rows, count) = self.core, self._rows(task.queries)
        if not count:
            return
        output, total = matrix(self.output, count, self.channel.sizes.dim), self.total[:count]
        peak, other, decay, sums = (
            each[:count] for each in (self.peaks[0], self.peaks[1], self.decays[0], self.sums[0])
        )
        more, new_peak = matrix(self.channel.landing, *output.shape), self.packed[:count]
        for split in range(task.splits):
            targets = (more, other, sums) if split else (output, peak, total)
            statistics = self.partial_stats[task.number, split][:, rows]
            for target, source in zip(targets, (self.partial_o[task.number, split][rows], *statistics), strict=True):
                core.copy(target, source)
            if split:
                core.max(new_peak, peak, other)
                self._exp_from(decay, other, new_peak)
                core.mul(sums, sums, decay)
                core.mul(more, more, self._spread(decay))
                self._exp_from(decay, peak, new_peak)
                self._add_decayed(output, total, decay, more, sums)
                core.copy(peak, new_peak)
        self._finish(task.queries, output, total)
