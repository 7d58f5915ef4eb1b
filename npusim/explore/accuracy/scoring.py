"""Predictions against measurements: errors by row, group and set, and the order of rows that share a problem."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations
from statistics import fmean
from typing import Any, NamedTuple

from npusim.explore.accuracy.measurements import Measurement
from npusim.explore.accuracy.prediction import Prediction, Predictor, RowToTime
from npusim.report.text import paragraphs, table
from npusim.runner.pool import Failure

CLEAR_GAP = 1.1
"""Two rows are clearly apart if one takes this many times as long as the other."""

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
    def kind(self) -> str:
        return f"{self.row.set}, {'complete' if self.row.complete else 'partial'}"


class ErrorStats(NamedTuple):
    """Relative errors, in brief. A positive `bias` is a model that is slower than the chip."""

    rows: int
    mean: float
    bias: float
    worst: float

    @classmethod
    def of(cls, errors: Sequence[float]) -> "ErrorStats":
        return cls(len(errors), fmean(map(abs, errors)), fmean(errors), max(errors, key=abs))


@dataclass
class Scores:
    """`left_out` gives the reason for each row that was not run, and `failed` says whether any should have been."""

    scored: list[Scored]
    left_out: dict[str, str]
    failed: bool = False

    def by(self, label: Callable[[Scored], str]) -> dict[str, ErrorStats]:
        return _gather((label(each), each.error) for each in self.scored)

    def busy(self) -> dict[str, ErrorStats]:
        """Over the complete rows."""
        complete = (each for each in self.scored if each.row.complete)
        return _gather((f"{each.row.set}, {p}", e) for each in complete for p, e in each.busy_errors.items())

    def pairs(self) -> list[tuple[Scored, Scored]]:
        """The faster and the slower of rows that run one problem on one chip in two ways, and are clearly apart."""
        problems = defaultdict(list)
        for each in sorted(self.scored, key=lambda each: each.row.time_us):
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

    def to_dict(self) -> dict[str, Any]:
        return {
            **{name: {key: each._asdict() for key, each in found.items()} for name, found in self._tables().items()},
            "order": {"pairs": len(self.pairs()), "misordered": self.misordered()},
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
                for key, errors in found.items()
                if kept.get(errors, key) == key
            ]
            if len(lines) > (name in ("groups", "sources")):
                header = [name.replace("_", " "), "rows", "mean error", "bias", "worst"]
                sections.append(table([header, *lines], "<>>>>"))
        if pairs := len(self.pairs()):
            wrong = self.misordered()
            sections.append([f"Order: {pairs - len(wrong)} of {pairs} pairs over 10% apart are as on the chip."])
            sections[-1] += [f"  {fast} should be faster than {slow}" for fast, slow in wrong]
        if cut := [each.row.id for each in self.scored if each.predicted.shortened]:
            sections.append(["Shortened and extrapolated:", *(f"  {name}" for name in cut)])
        if self.left_out:
            sections.append(["Not run:", *(f"  {name}: {reason}" for name, reason in self.left_out.items())])
        return paragraphs(sections)

    def _tables(self) -> dict[str, dict[str, ErrorStats]]:
        return {
            "groups": self.by(lambda each: each.row.group + ("" if each.row.complete else " (partial)")),
            "sources": self.by(lambda each: each.row.source),
            "busy_time": self.busy(),
            "sets": {
                **dict(sorted(self.by(lambda each: each.kind).items())),
                **_gather(("complete, with fit: no", e.error) for e in self.scored if e.row.complete and not e.row.fit),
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


def _gather(labelled: Iterable[tuple[str, float]]) -> dict[str, ErrorStats]:
    errors = defaultdict(list)
    for label, error in labelled:
        errors[label].append(error)
    return {label: ErrorStats.of(found) for label, found in errors.items()}


def score(rows: Sequence[Measurement], predictor: Predictor, limit: int) -> Scores:
    scores = Scores([], {row.id: row.skip for row in rows if row.skip})
    runnable = [row for row in rows if not row.skip]
    for row, outcome in zip(runnable, predictor([RowToTime(row, limit=limit) for row in runnable]), strict=True):
        if isinstance(outcome, Failure):
            scores.left_out[row.id], scores.failed = f"{(outcome.where or [row.site])[0]}: {outcome.message}", True
        else:
            scores.scored.append(Scored(row, outcome[0]))
    return scores
