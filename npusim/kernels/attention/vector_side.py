"""Attention's online softmax, and the running output that it rescales."""

from math import inf
from typing import Any

import npusim as npu
from npusim.isa.formats import smallest
from npusim.isa.layouts import round_up, spans
from npusim.kernels.attention.handover import PROBABILITIES, SCORES, WEIGHTED, Direct, Handover
from npusim.kernels.attention.work import Queries, Step, Task, lane_rows
from npusim.kernels.floats import BLOCK_LANES, FP32, LOWEST, reduction_room
from npusim.kernels.tiles import matrix

_MASK_GRAIN = 128
"""A mask covers whole runs of this many keys, so that few distinct instructions serve every strip."""


class VectorSide:
    """A vector core takes its share of each tile's rows.

    For each row, a step finds the `peak` of the scores so far, the `sum` of its own probabilities under that peak, and
    the `decay` that brings earlier steps under it too. The output catches up some steps later.
    """

    def __init__(self, core: npu.Core, link: Handover, params: Any, o: npu.View, *partials: Any) -> None:
        self.core, self.link, self.params, self.o, sizes = core, link, params, o, link.sizes
        self.partial_o, self.partial_stats = partials
        self.output = core.ub.alloc(sizes.out_size, FP32)
        size = max(sizes.strip * sizes.pitch, sizes.out_size)
        self.narrow = core.ub.ring(1 if isinstance(link, Direct) else 2, size, o.dtype)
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
        rows = lane_rows(queries.rows, self.core.lanes, self.core.lane)
        return rows, rows.stop - rows.start

    def _spread(self, values: npu.View) -> npu.View:
        self.core.broadcast(blocks := self.blocks[: values.size], values)
        return blocks

    def _exp_from(self, dst: npu.View, scores: npu.View, peak: npu.View) -> None:
        self.core.sub(dst, scores, peak)
        self.core.mul(dst, dst, self.params.scale)
        self.core.exp(dst, dst)

    def softmax(self, step: Step) -> None:
        core, link, (rows, count) = self.core, self.link, self._rows(step.task.queries)
        if not count:  # it still answers, since the cube core counts a signal from each of its vector cores
            core.barrier("all")  # or these would overtake the last task's, which are still queued on other pipes
            link.wait(SCORES, "s")
            link.signal(PROBABILITIES, "s")
            return
        slot = step.number % link.sizes.slots
        peak, old_peak, sums = self.peaks[slot], self.peaks[slot - 1], self.sums[slot]

        def in_tile(mine: slice) -> slice:
            return slice(rows.start + mine.start, rows.start + mine.stop)

        link.wait(SCORES, link.arrival)
        strips = spans(count, link.sizes.strip)
        for mine, scores in core.prefetch(strips, lambda mine: link.get_scores(step, in_tile(mine), mine)):
            if self.params.causal:
                self._hide_later_keys(step, in_tile(mine).start, scores)
            core.reduce_max(peak[mine], scores, self.scratch)
            core.max(peak[mine], peak[mine], LOWEST if step.first else old_peak[mine])
            self._exp_from(scores, scores, self._spread(peak[mine]))
            core.reduce_sum(sums[mine], scores, self.scratch)
            # Last, because the signal that follows this store also tells the Cube that the scores have been read.
            link.put_probabilities(step, in_tile(mine), self._narrowed(scores))
        link.signal(PROBABILITIES, "mte3")
        if not step.first:
            self._exp_from(self.decays[slot][:count], old_peak[:count], peak[:count])

    def _hide_later_keys(self, step: Step, first_row: int, scores: npu.View) -> None:
        """Only the band that the diagonal crosses needs a mask. All to its right is hidden."""
        core, queries, (count, width) = self.core, step.task.queries, scores.shape
        heads = len(queries.heads)
        diagonal = queries.positions.start + self.params.seq_kv - self.params.seq - step.keys.start  # row 0's last key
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

    def accumulate(self, step: Step) -> None:
        core, link, (rows, count) = self.core, self.link, self._rows(step.task.queries)
        if not count:
            core.barrier("all")  # as in softmax
        link.wait(WEIGHTED, link.arrival if count else "s")
        if count:
            slot, weighted = step.number % link.sizes.slots, link.get_weighted(step, rows)
            output, total = matrix(self.output, *weighted.shape), self.total[:count]
            if step.first:
                core.copy(total, self.sums[slot][:count])
                core.copy(output, weighted)
            else:
                self._add_decayed(output, total, self.decays[slot][:count], weighted, self.sums[slot][:count])
        link.free_weighted(step, "v" if count else "s")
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

    def combine(self, task: Task) -> None:
        """Merge the results of the splits of a task's queries, by the rule that merges steps."""
        core, (rows, count) = self.core, self._rows(task.queries)
        if not count:
            return
        output, total = matrix(self.output, count, self.link.sizes.dim), self.total[:count]
        peak, other, decay, sums = (
            each[:count] for each in (self.peaks[0], self.peaks[1], self.decays[0], self.sums[0])
        )
        more, new_peak = matrix(self.link.landing, *output.shape), self.packed[:count]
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
