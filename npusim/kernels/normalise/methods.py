"""The arithmetic of softmax and of the norms, on tiles of fp32 in UB. All of it is in place."""

from abc import ABC, abstractmethod

import npusim as npu
from npusim.kernels.floats import FP32, LOWEST
from npusim.kernels.normalise.staging import Staging


class Method(ABC):
    """Lines that fit a tile take `whole`. Longer ones take `start`, `gather`, `finish` and `apply`."""

    running: tuple[str, ...]
    """The statistics that `gather` updates, which a team must `merge`."""
    samples = False
    """Whether `start` needs the first tile of the lines."""

    def __init__(self, staging: Staging) -> None:
        self.core, self.staging, self.statistic = staging.core, staging, staging.statistic

    @abstractmethod
    def whole(self, values: npu.View) -> None: ...

    @abstractmethod
    def start(self, first: npu.View) -> None: ...

    @abstractmethod
    def gather(self, values: npu.View) -> None: ...

    @abstractmethod
    def merge(self, results: list[npu.View], parts: list[npu.View], spare: npu.View) -> None:
        """Combine each running statistic, of which `parts` has a row from each core, into its result."""

    @abstractmethod
    def finish(self) -> None: ...

    @abstractmethod
    def apply(self, values: npu.View) -> None: ...


class Softmax(Method):
    """Online: when the running maximum rises, the running sum is scaled down to match."""

    running = ("peak", "total")

    def whole(self, values: npu.View) -> None:
        self._exp_from(values, self.staging.reduce("max", "peak", values))
        self.staging.reduce("sum", "total", values)
        self.finish()
        self.core.mul(values, values, self.statistic("total"))

    def start(self, first: npu.View) -> None:
        self.core.fill(self.statistic("peak"), LOWEST)
        self.core.fill(self.statistic("total"), 0)

    def gather(self, values: npu.View) -> None:
        core, peak, total = self.core, self.statistic("peak"), self.statistic("total")
        new_peak = self.staging.reduce("max", "new_peak", values)
        core.max(new_peak, new_peak, peak)
        self._exp_from(values, new_peak)
        self._exp_from(peak, new_peak)
        core.mul(total, total, peak)
        core.add(total, total, self.staging.reduce("sum", "part", values))
        core.copy(peak, new_peak)

    def merge(self, results: list[npu.View], parts: list[npu.View], spare: npu.View) -> None:
        (peak, total), (peaks, totals) = results, parts
        self.core.reduce_max(peak, peaks, spare, axis=0)
        self._exp_from(peaks, peak)
        self.core.mul(totals, totals, peaks)
        self.core.reduce_sum(total, totals, spare, axis=0)

    def finish(self) -> None:
        self.core.div(self.statistic("total"), 1.0, self.statistic("total"))

    def apply(self, values: npu.View) -> None:
        self._exp_from(values, self.statistic("peak"))
        self.core.mul(values, values, self.statistic("total"))

    def _exp_from(self, values: npu.View, peak: npu.View) -> None:
        self.core.sub(values, values, peak)
        self.core.exp(values, values)


class RootMeanSquare(Method):
    """Divides by sqrt(mean(x²) + eps)."""

    running: tuple[str, ...] = ("squares",)

    def __init__(self, staging: Staging, eps: float) -> None:
        super().__init__(staging)
        self.eps, self.count = eps, staging.problem.segments * staging.problem.length

    def whole(self, values: npu.View) -> None:
        squares = self.staging.sum_of_squares("squares", values)
        self.core.div(squares, squares, self.count)
        self._invert_root(squares)
        self.core.mul(values, values, squares)

    def start(self, first: npu.View) -> None:
        for name in self.running:
            self.core.fill(self.statistic(name), 0)

    def gather(self, values: npu.View) -> None:
        squares = self.statistic("squares")
        self.core.add(squares, squares, self.staging.sum_of_squares("part", values))

    def merge(self, results: list[npu.View], parts: list[npu.View], spare: npu.View) -> None:
        for result, rows in zip(results, parts, strict=True):
            self.core.reduce_sum(result, rows, spare, axis=0)

    def finish(self) -> None:
        squares = self.statistic("squares")
        self.core.div(squares, squares, self.count)
        self._invert_root(squares)

    def apply(self, values: npu.View) -> None:
        self.core.mul(values, values, self.statistic("squares"))

    def _invert_root(self, variance: npu.View) -> None:
        """Not with rsqrt, which real chips only approximate."""
        self.core.add(variance, variance, self.eps)
        self.core.sqrt(variance, variance)
        self.core.div(variance, 1.0, variance)


class Standardise(RootMeanSquare):
    """Subtracts the mean first. Only differences are squared, so a large mean does not swamp a small variance.

    A long line is summed as differences from a pivot, the mean of its first tile. Its mean is then the pivot plus a
    small `drift`. For fp32 data the two are never added, since one fp32 cannot hold their sum closely enough.
    """

    running = ("squares", "drift")
    samples = True

    @property
    def _fine(self) -> bool:
        return self.staging.problem.dtype is FP32

    def whole(self, values: npu.View) -> None:
        for _ in range(2 if self._fine else 1):
            self.core.sub(values, values, self._mean(values))
        super().whole(values)

    def start(self, first: npu.View) -> None:
        super().start(first)
        self._mean(first)

    def gather(self, values: npu.View) -> None:
        drift = self.statistic("drift")
        self.core.sub(values, values, self.statistic("pivot"))
        self.core.add(drift, drift, self.staging.reduce("sum", "part", values))
        super().gather(values)

    def finish(self) -> None:
        core, (squares, drift, pivot, part) = self.core, map(self.statistic, ("squares", "drift", "pivot", "part"))
        core.div(squares, squares, self.count)
        core.div(drift, drift, self.count)
        core.mul(part, drift, drift)
        core.sub(squares, squares, part)
        core.max(squares, squares, 0.0)
        self._invert_root(squares)
        if not self._fine:
            core.add(pivot, pivot, drift)

    def apply(self, values: npu.View) -> None:
        for name in ("pivot", "drift") if self._fine else ("pivot",):
            self.core.sub(values, values, self.statistic(name))
        super().apply(values)

    def _mean(self, values: npu.View) -> npu.View:
        mean = self.staging.reduce("sum", "pivot", values)
        self.core.div(mean, mean, values.size // self.staging.lines)
        return mean
