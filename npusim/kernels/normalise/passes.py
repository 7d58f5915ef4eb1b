"""The arithmetic of softmax and of the norms on tiles of fp32 in UB, and the order in which a core visits the tiles."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import npusim as npu
from npusim import ceil_div, spans
from npusim.kernels.normalise.plan import Lines
from npusim.kernels.normalise.staging import Formula, Staging, Weights
from npusim.kernels.tiles import FP32, LOWEST, matrix

_INVERSE: Formula = (("div", 1.0, ...),)


class Softmax:
    """Online: when the running maximum rises, the running sum is scaled down to match."""

    running, samples = ("peak", "total"), False

    def __init__(self, staging: Staging) -> None:
        self.core, self.staging, self.statistic = staging.core, staging, staging.statistic

    def whole(self, values: npu.View, meanwhile: Callable[[npu.View], npu.View]) -> npu.View:
        core, staging = self.core, self.staging
        values = staging.apply_packed(core.sub, values, staging.reduce("max", values))
        core.exp(values, values)
        return staging.apply_packed(core.mul, values, staging.reduce("sum", values), _INVERSE)

    def start(self, first: npu.View) -> None:
        self.core.fill(self.statistic("peak"), LOWEST)
        self.core.fill(self.statistic("total"), 0)

    def gather(self, values: npu.View) -> None:
        core, staging, peak, total = self.core, self.staging, self.statistic("peak"), self.statistic("total")
        new_peak = staging.spread("new_peak", staging.reduce("max", values))
        core.max(new_peak, new_peak, peak)
        # The small steps go beside the large ones, and so share their barriers.
        staging.apply(core.sub, values, new_peak)
        core.sub(peak, peak, new_peak)
        core.exp(values, values)
        core.exp(peak, peak)
        core.mul(total, total, peak)
        core.add(total, total, staging.spread("part", staging.reduce("sum", values)))
        core.copy(peak, new_peak)

    def merge(self, results: list[npu.View], parts: list[npu.View], spare: npu.View) -> None:
        core, (peak, total), (peaks, totals) = self.core, results, parts
        core.reduce_max(peak, peaks, spare, axis=0)
        core.sub(peaks, peaks, peak)
        core.exp(peaks, peaks)
        core.mul(totals, totals, peaks)
        core.reduce_sum(total, totals, spare, axis=0)

    def finish(self) -> None:
        self.staging.evaluate(_INVERSE, self.statistic("total"))

    def apply(self, values: npu.View) -> None:
        self.staging.apply(self.core.sub, values, self.statistic("peak"))
        self.core.exp(values, values)
        self.staging.apply(self.core.mul, values, self.statistic("total"))


class RootMeanSquare:
    """Divides by sqrt(mean(x²) + eps). It does without rsqrt, which real chips only approximate."""

    running: tuple[str, ...] = ("squares",)
    samples = False

    def __init__(self, staging: Staging, eps: float) -> None:
        self.core, self.staging, self.statistic = staging.core, staging, staging.statistic
        self.mean: Formula = [("div", ..., float(staging.problem.segments * staging.problem.length))]
        self.inverse_root: Formula = [("add", ..., float(eps)), ("sqrt", ...), *_INVERSE]

    def whole(self, values: npu.View, meanwhile: Callable[[npu.View], npu.View]) -> npu.View:
        squares = self.staging.sum_of_squares(values)
        return self.staging.apply_packed(self.core.mul, meanwhile(values), squares, [*self.mean, *self.inverse_root])

    def start(self, first: npu.View) -> None:
        for name in self.running:
            self.core.fill(self.statistic(name), 0)

    def gather(self, values: npu.View) -> None:
        self._add_to("squares", self.staging.sum_of_squares(values))

    def merge(self, results: list[npu.View], parts: list[npu.View], spare: npu.View) -> None:
        for result, rows in zip(results, parts, strict=True):
            self.core.reduce_sum(result, rows, spare, axis=0)

    def finish(self) -> None:
        self.staging.evaluate([*self.mean, *self.inverse_root], self.statistic("squares"))

    def apply(self, values: npu.View) -> None:
        self.staging.apply(self.core.mul, values, self.statistic("squares"))

    def _add_to(self, name: str, packed: npu.View) -> None:
        more = packed if self.staging.problem.by_column else self.staging.spread("part", packed)
        self.core.add(self.statistic(name), self.statistic(name), more)


class Standardise(RootMeanSquare):
    """Subtracts the mean first. Only differences are squared, so a large mean does not swamp a small variance.

    A long line is summed as differences from a pivot, the mean of its first tile. Its mean is then the pivot plus a
    small `drift`. One fp32 cannot hold the mean of fp32 data closely enough, so there it is subtracted in two parts.
    """

    running = ("squares", "drift")
    samples = True

    @property
    def _fine(self) -> bool:
        return self.staging.problem.dtype is FP32

    def whole(self, values: npu.View, meanwhile: Callable[[npu.View], npu.View]) -> npu.View:
        for _ in range(2 if self._fine else 1):
            values = self.staging.apply_packed(self.core.sub, values, self.staging.reduce("sum", values), self.mean)
        return super().whole(values, meanwhile)

    def start(self, first: npu.View) -> None:
        super().start(first)
        pivot = self.staging.spread("pivot", self.staging.reduce("sum", first))
        self.core.div(pivot, pivot, first.size // self.staging.lines)
        for sums in self.staging.tile_sums():
            self.core.fill(sums, 0)

    def gather(self, values: npu.View) -> None:
        self.staging.apply(self.core.sub, values, self.statistic("pivot"))
        if sums := self.staging.tile_sums(values.shape):
            squares, drift = sums
            self.core.fma(squares, values, values)
            self.core.add(drift, drift, values)
        else:
            self._add_to("drift", self.staging.reduce("sum", values))
            super().gather(values)

    def settle(self) -> None:
        """After the last `gather`: bring the running statistics up to date."""
        for name, sums in zip(self.running, self.staging.tile_sums(), strict=False):
            self.core.reduce_sum(self.statistic(name), sums, sums, axis=0)

    def finish(self) -> None:
        core, (squares, drift, pivot, part) = self.core, map(self.statistic, ("squares", "drift", "pivot", "part"))
        self.staging.evaluate(self.mean, squares)
        self.staging.evaluate(self.mean, drift)
        core.mul(part, drift, drift)
        self.staging.evaluate([("sub", ..., part), ("max", ..., 0.0), *self.inverse_root], squares)
        if not self._fine:
            core.add(pivot, pivot, drift)

    def apply(self, values: npu.View) -> None:
        for name in ("pivot", "drift") if self._fine else ("pivot",):
            self.staging.apply(self.core.sub, values, self.statistic(name))
        super().apply(values)
        if self.staging.problem.line_weights:
            self.staging.apply(self.core.add, values, self.statistic("part"))

    def weigh(self, gamma: npu.View, beta: npu.View) -> None:
        """After `finish`: have `apply` also scale and shift each line by its own packed value."""
        factor = self.statistic("squares")
        self.core.mul(factor, factor, self.staging.spread("part", gamma))
        self.staging.spread("part", beta)


Method = Softmax | RootMeanSquare
"""Lines that fit a tile take `whole`, whose `meanwhile` may scale them while the Scalar unit finds their factor.

Longer ones take `start`, `gather`, `finish` and `apply`. `start` needs their first tile if the method `samples`.
`gather` updates the `running` statistics, and a team combines those by `merge`, from a row for each core.
"""


class TileVisit(NamedTuple):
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

    def __init__(self, core: npu.Core, problem: Lines, params: Any, method: Callable[[Staging], Method]) -> None:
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

        def load(step: TileVisit) -> list[Any]:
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
                if isinstance(method, Standardise):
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

    def _cut(self, tensor: npu.View, step: TileVisit) -> npu.View:
        if self.problem.by_column:
            return tensor[step.part, step.band]
        return tensor[step.segment, step.band, step.part]

    def _steps(self, bands: Iterator[slice]) -> Iterator[TileVisit]:
        chunks = self.problem.chunks(self.tile)
        mine = chunks[self.member :: self.team]
        for band in bands:
            if len(chunks) == 1:
                yield TileVisit(("whole",), band, *chunks[0])
                continue
            starts_apart = self.method.samples and self.member > 0
            if starts_apart:
                yield TileVisit(("start",), band, *chunks[0])
            for number, chunk in enumerate(mine):
                yield TileVisit(("gather",) if number or starts_apart else ("start", "gather"), band, *chunk)
            # Backward, because the end of the lines is what the first pass has left in L2.
            for number, chunk in enumerate(reversed(mine)):
                yield TileVisit(("apply",) if number else ("finish", "apply"), band, *chunk)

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
