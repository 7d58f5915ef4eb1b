"""Predictions against measurements: errors by row, group and set, and the order of rows that share a problem."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from npusim.explore.accuracy.measurements import Measurement
from npusim.explore.accuracy.prediction import Prediction, Predictor, RowToTime
from npusim.report.text import paragraphs, table
from npusim.runner.pool import Failure

CLEAR_GAP = 1.1
"""Two rows are clearly apart if one takes this many times as long as the other."""

SLOWER = 0.15
RANGE_QUANTILES = (0.05, 0.95)
REPEATS = 1.09
"""Two timings of one kernel can be this factor apart, so no range is narrower."""

_PROBLEM_KEYS = ("m", "n", "k", "size", "shape", "op", "ops", "dtype", "passes", "count", "path")


class Scored(NamedTuple):
    row: Measurement
    predicted: Prediction

    @property
    def error(self) -> float:
        return self.predicted.time_us / self.row.time_us - 1

    @property
    def busy_errors(self) -> dict[str, float]:
        return {pipe: self.predicted.busy_us[pipe] / time - 1 for pipe, time in self.row.busy_us.items()}

    @property
    def by_library(self) -> bool:
        """Whether the row fixes only the problem, and not the kernel."""
        return not (self.row.complete or (self.predicted.kind or "").startswith("own"))

    @property
    def kind(self) -> str:
        return f"{self.row.set}, {'complete' if self.row.complete else 'partial'}"


class ErrorStats(NamedTuple):
    """Relative errors, in brief. A positive `bias` is a model that is slower than the chip.

    In `group_mean` each group weighs the same, however many rows it has.
    """

    rows: int
    mean: float
    bias: float
    worst: float
    group_mean: float

    @classmethod
    def of(cls, groups: Collection[list[float]]) -> "ErrorStats":
        errors = [error for group in groups for error in group]
        by_group = fmean(fmean(map(abs, group)) for group in groups)
        return cls(len(errors), fmean(map(abs, errors)), fmean(errors), max(errors, key=abs), by_group)


@dataclass
class Scores:
    """`left_out` gives the reason for each row that was not run, and `failed` says whether any should have been."""

    scored: list[Scored]
    left_out: dict[str, str]
    failed: bool = False

    def by(self, label: Callable[[Scored], str]) -> dict[str, ErrorStats]:
        return _gather((label(each), each, each.error) for each in self.scored)

    def busy(self) -> dict[str, ErrorStats]:
        """Over the complete rows."""
        complete = (each for each in self.scored if each.row.complete)
        return _gather((f"{each.row.set}, {p}", each, e) for each in complete for p, e in each.busy_errors.items())

    def pairs(self) -> list[tuple[Scored, Scored]]:
        """The faster and the slower of rows that run one problem on one chip in two ways, and are clearly apart."""
        problems = defaultdict(list)
        for each in sorted(self.scored, key=lambda each: each.row.time_us):
            if each.by_library:
                continue
            row = each.row
            sizes = repr([row.params.get(key) for key in _PROBLEM_KEYS])
            problems[row.source, row.hardware, row.run, row.kernel, sizes].append(each)
        return [
            (fast, slow)
            for rows in problems.values()
            for fast, slow in combinations(rows, 2)
            if slow.row.time_us > CLEAR_GAP * fast.row.time_us
            and (fast.row.params, fast.row.cores) != (slow.row.params, slow.row.cores)
        ]

    def misordered(self) -> list[tuple[str, str]]:
        return [(a.row.id, b.row.id) for a, b in self.pairs() if a.predicted.time_us >= b.predicted.time_us]

    def slower(self) -> list[Scored]:
        """The rows in which a built-in kernel or a model is clearly slower than the library that was measured."""
        ours = (each for each in self.scored if each.by_library and (each.predicted.kind or each.row.model))
        return [each for each in ours if each.error > SLOWER]

    def time_range(self) -> dict[str, Any]:
        """By kind of run, measured over predicted time, and the share of rows in the range of the other sources."""
        kernels, inside = [each for each in self.scored if each.predicted.kind], list[bool]()
        for source in {each.row.source for each in kernels}:
            others = _ranges([each for each in kernels if each.row.source != source])
            for each in kernels:
                low, high = others.get(str(each.predicted.kind), (1, 1))
                inside += [low <= 1 / (1 + each.error) <= high] if each.row.source == source else []
        return {"kinds": _ranges(kernels), "holds": fmean(inside) if inside else 0.0}

    def range_text(self) -> str:
        found = self.time_range()
        lines = [[kind, f"{low:.2f}", f"{high:.2f}"] for kind, (low, high) in found["kinds"].items()]
        verdict = f"{found['holds']:.0%} of the rows lie in the range that the other sources give."
        return paragraphs([table([["time_range", "from", "to"], *lines], "<>>"), [verdict]])

    def to_dict(self) -> dict[str, Any]:
        return {
            **{name: {key: each._asdict() for key, each in found.items()} for name, found in self._tables().items()},
            "order": {"pairs": len(self.pairs()), "misordered": self.misordered()},
            "slower_than_library": [each.row.id for each in self.slower()],
            "left_out": self.left_out,
            "rows": [
                {"id": each.row.id, "measured_us": each.row.time_us, **each.predicted._asdict(), "error": each.error}
                for each in self.scored
            ],
        }

    def text(self, rows: bool = False) -> str:
        sections = [self._row_lines()] if rows else []
        for name, found in self._tables().items():
            # Of totals over the very same rows, one is enough.
            kept = {errors: key for key, errors in found.items()} if name == "sets" else {}
            lines = [
                [key, str(errors.rows), f"{errors.mean:.1%}", f"{errors.bias:+.1%}", f"{errors.worst:+.1%}"]
                + [f"{errors.group_mean:.1%}"] * (name == "sets")
                for key, errors in found.items()
                if kept.get(errors, key) == key
            ]
            if len(lines) > (name in ("groups", "sources")):
                header = [name.replace("_", " "), "rows", "mean error", "bias", "worst", "mean of groups"]
                sections.append(table([header[: len(lines[0])], *lines], "<" + ">" * (len(lines[0]) - 1)))
        if pairs := len(self.pairs()):
            wrong = self.misordered()
            sections.append([f"Order: {pairs - len(wrong)} of {pairs} pairs over 10% apart are as on the chip."])
            sections[-1] += [f"  {fast} should be faster than {slow}" for fast, slow in wrong]
        if slower := self.slower():
            sections.append([f"Over {SLOWER:.0%} slower than the library:"])
            sections[-1] += [f"  {each.row.id}: {each.error:+.0%}" for each in slower]
        if cut := [each.row.id for each in self.scored if each.predicted.shortened]:
            sections.append(["Shortened and extrapolated:", *(f"  {name}" for name in cut)])
        if self.left_out:
            sections.append(["Not run:", *(f"  {name}: {reason}" for name, reason in self.left_out.items())])
        return paragraphs(sections)

    def _tables(self) -> dict[str, dict[str, ErrorStats]]:
        unfitted = [each for each in self.scored if each.row.complete and not each.row.fit]
        return {
            "groups": self.by(lambda each: each.row.group + ("" if each.row.complete else " (partial)")),
            "sources": self.by(lambda each: each.row.source),
            "busy_time": self.busy(),
            "sets": {
                **dict(sorted(self.by(lambda each: each.kind).items())),
                **_gather(("complete, with fit: no", each, each.error) for each in unfitted),
                **self.by(lambda each: "every complete row" if each.row.complete else "every partial row"),
                **self.by(lambda each: "every row"),
            },
        }

    def _row_lines(self) -> list[str]:
        lines = [
            [
                each.row.id,
                f"{each.row.time_us:,.2f}",
                f"{each.predicted.time_us:,.2f}",
                f"{each.error:+.1%}",
                ", ".join(f"{pipe} {error:+.0%}" for pipe, error in each.busy_errors.items()),
            ]
            for each in self.scored
        ]
        return table([["row", "measured µs", "predicted µs", "error", "busy time"], *lines], "<>>><")


def _gather(labelled: Iterable[tuple[str, Scored, float]]) -> dict[str, ErrorStats]:
    errors: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for label, each, error in labelled:
        errors[label][each.row.group].append(error)
    return {label: ErrorStats.of(groups.values()) for label, groups in errors.items()}


def _ranges(scored: list[Scored]) -> dict[str, list[float]]:
    ratios = defaultdict(list)
    for each in scored:
        ratios[str(each.predicted.kind)].append(1 / (1 + each.error))
    ends = {kind: np.quantile(found, RANGE_QUANTILES).tolist() for kind, found in sorted(ratios.items())}
    return {kind: [round(min(low, 1 / REPEATS), 2), round(max(high, REPEATS), 2)] for kind, (low, high) in ends.items()}


def score(rows: Sequence[Measurement], predictor: Predictor, limit: int) -> Scores:
    scores = Scores([], {row.id: row.skip for row in rows if row.skip})
    runnable = [row for row in rows if not row.skip]
    for row, outcome in zip(runnable, predictor([RowToTime(row, limit=limit) for row in runnable]), strict=True):
        if isinstance(outcome, Failure):
            scores.left_out[row.id], scores.failed = f"{(outcome.where or [row.site])[0]}: {outcome.message}", True
        else:
            scores.scored.append(Scored(row, outcome[0]))
    return scores
