"""The arithmetic of softmax and of the norms, on tiles of fp32 in UB."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import npusim as npu
from npusim.kernels.floats import FP32, LOWEST
from npusim.kernels.normalise.staging import Formula, Staging


class Method(ABC):
    """Lines that fit a tile take `whole`. Longer ones take `start`, `gather`, `finish` and `apply`."""

    running: tuple[str, ...]
    """The statistics that `gather` updates, which a team must `merge`."""
    samples = False
    """Whether `start` needs the first tile of the lines."""

    def __init__(self, staging: Staging) -> None:
        self.core, self.staging, self.statistic = staging.core, staging, staging.statistic

    @abstractmethod
    def whole(self, values: npu.View, meanwhile: Callable[[npu.View], npu.View]) -> npu.View:
        """`meanwhile` may scale the values. It gives the vector unit work while the Scalar unit finds their factor.

        Both return their result, which may be in another buffer.
        """

    @abstractmethod
    def start(self, first: npu.View) -> None: ...

    @abstractmethod
    def gather(self, values: npu.View) -> None: ...

    def settle(self) -> None:  # noqa: B027
        """After the last `gather`: bring the running statistics up to date."""

    @abstractmethod
    def merge(self, results: list[npu.View], parts: list[npu.View], spare: npu.View) -> None:
        """Combine each running statistic, of which `parts` has a row from each core, into its result."""

    @abstractmethod
    def finish(self) -> None: ...

    @abstractmethod
    def apply(self, values: npu.View) -> None: ...


_INVERSE: Formula = (("div", 1.0, ...),)


class Softmax(Method):
    """Online: when the running maximum rises, the running sum is scaled down to match."""

    running = ("peak", "total")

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


class RootMeanSquare(Method):
    """Divides by sqrt(mean(x²) + eps). It does without rsqrt, which real chips only approximate."""

    running: tuple[str, ...] = ("squares",)

    def __init__(self, staging: Staging, eps: float) -> None:
        super().__init__(staging)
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
