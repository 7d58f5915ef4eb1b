"""Fitting hardware keys: damped Gauss-Newton steps on logarithms, with a loss that forgives outliers."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from npusim.errors import error
from npusim.explore.accuracy.measurements import Measurement
from npusim.explore.accuracy.prediction import Prediction, Predictor, Request
from npusim.explore.accuracy.shortening import MAX_INSTRUCTIONS
from npusim.explore.pool import Failure

NOISE = 0.02
"""How far two timings of one kernel differ. Errors count by their square below this, and by their size above."""

PARTIAL_WEIGHT, BUSY_WEIGHT = 0.3, 0.3
DIGITS = 4

_PULL = 0.06  # a source's rows share an error of the model that is some times the noise, so a prior counts for more
_PROBE = 0.15  # wide enough to see past the jitter that ties among cores put into a time
_DAMPINGS = (0.003, 0.05, 0.5, 5.0)
_MOVES = 2  # for each set of slopes, which cost far more
_LONGEST_STEP, _SETTLED = 0.8, 0.002


class Parameter(NamedTuple):
    """One figure, held by each of `keys` on the `chips` named, or on all if none is.

    It is drawn gently towards `prior`: to be a factor of e^`spread` away costs as much as an error of 5% in a row.
    """

    keys: tuple[str, ...]
    start: float
    prior: float
    spread: float = 1.0
    chips: tuple[str, ...] = ()

    def applies_to(self, row: Measurement) -> bool:
        return not self.chips or row.hardware in self.chips


class Fit(NamedTuple):
    """`influence` is, for each parameter, the largest relative change of a time for a relative change of its own."""

    values: list[float]
    before: list[Prediction]
    after: list[Prediction]
    influence: list[float]


class Problem:
    """Rows, and the parameters on which their times depend."""

    def __init__(
        self,
        rows: Sequence[Measurement],
        parameters: Sequence[Parameter],
        predictor: Predictor,
        limit: int = MAX_INSTRUCTIONS,
    ) -> None:
        self.rows, self.parameters, self._predictor, self._limit = rows, parameters, predictor, limit
        self._priors = np.log([parameter.prior for parameter in parameters])
        self._pull = _PULL / np.array([parameter.spread for parameter in parameters]) ** 2
        # The rows of a group share their faults, so a large group counts for less than its size.
        sizes = Counter(row.group for row in rows)
        shares = [
            (1 if row.complete else PARTIAL_WEIGHT) * (len(rows) / len(sizes) / sizes[row.group]) ** 0.5 for row in rows
        ]
        self._weights = np.array(
            [
                w
                for row, share in zip(rows, shares, strict=True)
                for w in (share, *[share * BUSY_WEIGHT] * len(row.busy_us))
            ]
        )
        self._measured = _logs(rows)

    def predict(self, points: Sequence[np.ndarray]) -> list[list[Prediction]]:
        """For each point, every row. Points that are the same on a row's chip are simulated once."""
        variants = [[self._changes(row, point) for point in points] for row in self.rows]
        distinct = [list(dict.fromkeys(own)) for own in variants]
        requests = [
            Request(row, list(map(dict, own)), self._limit) for row, own in zip(self.rows, distinct, strict=True)
        ]
        by_row = []
        for row, own, asked, outcome in zip(self.rows, variants, distinct, self._predictor(requests), strict=True):
            if isinstance(outcome, Failure):
                raise error("input", f"{row.id} cannot be timed: {outcome.message}", *(outcome.where or [row.site]))
            by_row.append([outcome[asked.index(changes)] for changes in own])
        return [list(predictions) for predictions in zip(*by_row, strict=True)]

    def solve(self, steps: int) -> Fit:
        point = np.log([parameter.start for parameter in self.parameters])
        (before,) = self.predict([point])
        current, slopes = before, np.zeros((1, len(point)))
        for step in range(steps):
            loss, found = self._loss(point, current), self._slopes(point, current, _PROBE * (-1) ** step)
            # Once the long steps are over, slopes from both sides and from nearby points average their noise away.
            slopes = (slopes + found) / 2 if step > 1 else found
            for _ in range(_MOVES):
                point, current = self._move(point, current, slopes)
            if step and loss - self._loss(point, current) <= _SETTLED * loss:
                break
        return Fit(values_at(point), before, current, np.abs(slopes).max(axis=0).tolist())

    def _slopes(self, point: np.ndarray, current: list[Prediction], probe: float) -> np.ndarray:
        probed = self.predict(list(point + probe * np.eye(len(point))))
        return np.column_stack([(_logs(each) - _logs(current)) / probe for each in probed])

    def _move(
        self, point: np.ndarray, current: list[Prediction], slopes: np.ndarray
    ) -> tuple[np.ndarray, list[Prediction]]:
        """The best of staying, and of a step with each damping."""
        tries = [point + self._step(point, self._errors(current), slopes, damping) for damping in _DAMPINGS]
        return min([(point, current), *zip(tries, self.predict(tries), strict=True)], key=lambda at: self._loss(*at))

    def _changes(self, row: Measurement, point: np.ndarray) -> tuple[tuple[str, float], ...]:
        pairs = zip(self.parameters, values_at(point), strict=True)
        return tuple((key, value) for parameter, value in pairs if parameter.applies_to(row) for key in parameter.keys)

    def _errors(self, predictions: Sequence[Prediction]) -> np.ndarray:
        return _logs(predictions) - self._measured

    def _loss(self, point: np.ndarray, predictions: Sequence[Prediction]) -> float:
        misfit = self._weights @ (np.hypot(self._errors(predictions), NOISE) - NOISE)
        return float(misfit + self._pull @ (point - self._priors) ** 2 / 2)

    def _step(self, point: np.ndarray, errors: np.ndarray, slopes: np.ndarray, damping: float) -> np.ndarray:
        """Minimise the loss of the linear model, by least squares with weights that follow the errors."""
        step = np.zeros(len(point))
        for _ in range(20):
            weighted = slopes.T * (self._weights / np.hypot(errors + slopes @ step, NOISE))
            curvature = weighted @ slopes + np.diag(self._pull + damping)
            step = -np.linalg.solve(curvature, weighted @ errors + self._pull * (point - self._priors))
        return step.clip(-_LONGEST_STEP, _LONGEST_STEP)


def values_at(point: np.ndarray) -> list[float]:
    """Rounded as a hardware file will hold them, so that the file gives the times that the fit reports."""
    return [float(f"{value:.{DIGITS}g}") for value in np.exp(point)]


def _logs(timed: Sequence[Measurement] | Sequence[Prediction]) -> np.ndarray:
    return np.log([time for each in timed for time in (each.time_us, *each.busy_us.values())])


def leave_one_source_out(
    rows: Sequence[Measurement], parameters: Sequence[Parameter], predictor: Predictor, steps: int, limit: int
) -> list[tuple[Measurement, Prediction]]:
    """Each source's rows, as predicted by a fit to the others that starts from the priors.

    A row is left unscored if its chip has a parameter of its own that no other source's rows depend on.
    """
    fresh = [parameter._replace(start=parameter.prior) for parameter in parameters]
    scored: list[tuple[Measurement, Prediction]] = []
    for source in dict.fromkeys(row.source for row in rows):
        others = [row for row in rows if row.source != source and row.fit]
        known = [any(map(parameter.applies_to, others)) for parameter in fresh]
        unknown = [parameter for parameter, is_known in zip(fresh, known, strict=True) if not is_known]
        held = [row for row in rows if row.source == source and not any(each.applies_to(row) for each in unknown)]
        if held:
            needed = [parameter for parameter in fresh if any(map(parameter.applies_to, held))]
            related = [row for row in others if any(parameter.applies_to(row) for parameter in needed)]
            free = [parameter for parameter in fresh if any(map(parameter.applies_to, related))]
            fit = Problem(related, free, predictor, limit).solve(steps)
            scored += zip(held, Problem(held, free, predictor, limit).predict([np.log(fit.values)])[0], strict=True)
    return scored
