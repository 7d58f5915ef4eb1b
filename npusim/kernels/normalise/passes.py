"""The order of a normalisation's work on one core."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import npusim as npu
from npusim.isa.layouts import ceil_div, spans
from npusim.kernels.floats import FP32
from npusim.kernels.normalise.methods import Method, Standardise
from npusim.kernels.normalise.plan import Problem
from npusim.kernels.normalise.staging import Staging, Weights
from npusim.kernels.tiles import matrix


class Step(NamedTuple):
    """What to do with one tile: some of `start`, `gather`, `finish`, `apply` and `whole`."""

    actions: tuple[str, ...]
    band: slice
    segment: int
    part: slice

    @property
    def stores(self) -> bool:
        return "apply" in self.actions or "whole" in self.actions


class Passes:
    """A team of cores takes a band of lines. If the lines fit a tile they are read once, and otherwise twice."""

    def __init__(self, core: npu.Core, problem: Problem, params: Any, method: Callable[[Staging], Method]) -> None:
        self.core, self.problem, self.team = core, problem, params.team
        self.tile = min(params.tile[0], problem.lines), min(params.tile[1], problem.length)
        self.ahead, self.bypass = min(1, params.stages - 1), params.l2_bypass
        self.staging = Staging(core, problem, self.tile, params.stages, self.team)
        self.method = method(self.staging)
        self.number, self.member = divmod(core.index, self.team)
        room = self.team * problem.statistic_size(self.tile[0])
        names = (*self.method.running, "spare") if self.team > 1 else ()
        self.parts = [core.ub.alloc(room, FP32, name=f"team_{name}") for name in names]

    def run(self, x: npu.View, y: npu.View, exchange: npu.View | None, *vectors: npu.View) -> None:
        """`vectors` are gamma and beta, as far as there are any."""
        core, problem, staging, method = self.core, self.problem, self.staging, self.method
        core.expect_instructions(ceil_div(problem.lines, self.tile[0]) * problem.chunk_count(self.tile) * 4)
        teams = core.count // self.team
        bands = spans(problem.lines, self.tile[0])[self.number :: teams] if self.number < teams else []
        if not bands:
            return
        per_line = problem.line_weights > 0
        extent = self.tile[0] if per_line else self.tile[1]
        resident = not per_line and problem.chunk_count(self.tile) == 1
        weights = [
            Weights(staging, name, vector, extent, resident)
            for name, vector in zip(("gamma", "beta"), vectors, strict=False)
        ]

        def load(step: Step) -> list[Any]:
            slot = staging.load(self._cut(x, step), self.bypass)
            wanted = weights if "whole" in step.actions or "finish" in step.actions or not per_line else []
            return [slot, *(each.load(step.band if per_line else step.part) for each in wanted if step.stores)]

        steps = self._steps(core.metered(bands, ceil_div(problem.lines, self.tile[0]) * self.team))
        for step, (slot, *loaded) in core.prefetch(steps, load, self.ahead):
            staging.lines = step.band.stop - step.band.start
            values = staging.widen(slot)
            affine = [
                partial(self._weigh, operation, each, part)
                for operation, each, part in zip((core.mul, core.add), weights, loaded, strict=False)
            ]
            if "start" in step.actions:
                method.start(values)
            if "gather" in step.actions:
                method.gather(values)
            if "finish" in step.actions:
                method.settle()
                if exchange:
                    self._merge(exchange[step.band.start // self.tile[0]])
                method.finish()
                if per_line:  # gamma joins the line's factor, and beta waits as a statistic
                    assert isinstance(method, Standardise)
                    method.weigh(*(each.values(part) for each, part in zip(weights, loaded, strict=True)))
                    affine = []
            if "apply" in step.actions:
                method.apply(values)
            if "whole" in step.actions:
                values = method.whole(values, affine.pop(0) if affine else lambda same: same)
            for weigh in affine:
                values = weigh(values)
            if step.stores:
                staging.store(self._cut(y, step), slot, values, self._spills(step.band))

    def _spills(self, band: slice) -> bool:
        """Whether a band of y goes straight to HBM, as the share that L2 cannot keep does, evenly through the run.

        Left to L2, all of it would be evicted near the end, when HBM cannot take it as fast as it is computed.
        """
        total = self.problem.nbytes
        excess = max(0, total - self.core.chip.memory.l2_size) if self.bypass else 0
        turn = sum(divmod(band.start // self.tile[0], self.core.count // self.team))
        return turn * excess % total < excess

    def _weigh(self, operation: Callable[..., None], weights: Weights, part: Any, values: npu.View) -> npu.View:
        if self.problem.line_weights:
            return self.staging.apply_packed(operation, values, weights.values(part))
        operation(result := self.staging.target(values), values, weights.values(part))
        return result

    def _cut(self, tensor: npu.View, step: Step) -> npu.View:
        if self.problem.by_column:
            return tensor[step.part, step.band]
        return tensor[step.segment, step.band, step.part]

    def _steps(self, bands: Iterator[slice]) -> Iterator[Step]:
        chunks = self.problem.chunks(self.tile)
        mine = chunks[self.member :: self.team]
        for band in bands:
            if len(chunks) == 1:
                yield Step(("whole",), band, *chunks[0])
                continue
            starts_apart = self.method.samples and self.member > 0
            if starts_apart:
                yield Step(("start",), band, *chunks[0])
            for number, chunk in enumerate(mine):
                yield Step(("gather",) if number or starts_apart else ("start", "gather"), band, *chunk)
            # Backward, because the end of the lines is what the first pass has left in L2.
            for number, chunk in enumerate(reversed(mine)):
                yield Step(("apply",) if number else ("finish", "apply"), band, *chunk)

    def _merge(self, exchange: npu.View) -> None:
        """Every member stores its running statistics, and then combines those of the whole team."""
        core, first = self.core, self.number * self.team
        results = [self.staging.statistic(name).reshape(1, -1) for name in self.method.running]
        size = results[0].size
        for number, result in enumerate(results):
            core.copy(exchange[number, self.member, :size], result)
        core.sync_all(cores=range(first, first + self.team))
        *parts, spare = [matrix(buffer, self.team, size) for buffer in self.parts]
        for number, rows in enumerate(parts):
            core.copy(rows, exchange[number, :, :size])
        self.method.merge(results, parts, spare)
