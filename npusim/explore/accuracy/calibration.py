"""Fitting hardware keys: damped Gauss-Newton steps on logarithms, with a loss that forgives outliers."""

from collections import Counter
from collections.abc import Sequence
from os.path import isabs, relpath
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel

from npusim.errors import error, suggest
from npusim.explore.accuracy.measurements import Measurement
from npusim.explore.accuracy.prediction import Prediction, Predictor, RowToTime, changed
from npusim.explore.accuracy.scoring import Scored, Scores
from npusim.files.documents import load_yaml, parse_value
from npusim.files.writing import write_yaml
from npusim.hardware import Hardware, load_hardware
from npusim.report.text import paragraphs, table
from npusim.runner.pool import Failure

NOISE = 0.02
"""How far two timings of one kernel differ. Errors count by their square below this, and by their size above."""

PARTIAL_WEIGHT, BUSY_WEIGHT = 0.3, 0.3
DIGITS = 4
WRONG_UNITS = 100
"""Times that are this factor off before a fit are in other units, or of other runs."""

_PULL = 0.06  # a source's rows share an error of the model that is some times the noise, so a prior counts for more
_PROBE = 0.15  # wide enough to see past the jitter that ties among cores put into a time
_DAMPINGS = (0.003, 0.05, 0.5, 5.0)
_MOVES = 2  # for each set of slopes, which cost far more
_LONGEST_STEP, _SETTLED = 0.8, 0.002
PRESET_FIT = Path(__file__).with_name("presets.yaml")
USER_SPREAD = 3.5
UNDETERMINED = 0.01
"""A figure with less influence than this on every row has not been measured by them."""
MAX_ERROR = 0.25
"""A fit that leaves a larger mean error has failed. That of the presets is under a tenth."""


class Variable(NamedTuple):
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


class LeastSquares:
    """Rows, and the parameters on which their times depend."""

    def __init__(self, rows: list[Measurement], parameters: list[Variable], predictor: Predictor, limit: int) -> None:
        self.rows, self.parameters, self._predictor, self._limit = rows, parameters, predictor, limit
        self._priors = np.log([parameter.prior for parameter in parameters])
        self._pull = _PULL / np.array([parameter.spread for parameter in parameters]) ** 2
        # The rows of a group share their faults, so a large group counts for less than its size.
        sizes = Counter(row.group for row in rows)
        shares = [(len(rows) / len(sizes) / sizes[row.group]) ** 0.5 for row in rows]
        shares = [share * (1 if row.complete else PARTIAL_WEIGHT) for row, share in zip(rows, shares, strict=True)]
        kinds = [np.array([1, *[BUSY_WEIGHT] * len(row.busy_us)]) for row in rows]
        self._weights = np.concatenate([share * kind for share, kind in zip(shares, kinds, strict=True)])
        self._measured = _logs(rows)

    def predict(self, points: Sequence[np.ndarray]) -> list[list[Prediction]]:
        """For each point, every row. Points that are the same on a row's chip are simulated once."""
        variants = [[self._changes(row, point) for point in points] for row in self.rows]
        distinct = [list(dict.fromkeys(own)) for own in variants]
        requests = [
            RowToTime(row, list(map(dict, own)), self._limit) for row, own in zip(self.rows, distinct, strict=True)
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
        ratio = np.median([row.time_us / found.time_us for row, found in zip(self.rows, before, strict=True)])
        if not 1 / WRONG_UNITS < ratio < WRONG_UNITS:
            gap = f"{max(ratio, 1 / ratio):,.0f} times as {'long' if ratio > 1 else 'short'} as the chip predicts"
            advice = "Check their units: time_us is in microseconds. If they are right, start nearer, with KEY=START"
            raise error("input", f"the measured times are about {gap}. {advice}", self.rows[0].site)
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


class Calibration:
    """A fit of the `keys` of the rows' one chip or, without keys, of every fitted figure of the presets."""

    def __init__(self, rows: Sequence[Measurement], keys: Sequence[str] | None) -> None:
        self.left_out = {row.id: row.skip for row in rows if row.skip}
        rows = [row.model_copy(update={"hardware": row.runs_on()}) for row in rows if not row.skip]
        if not any(row.fit for row in rows):
            raise error("input", "there is nothing to fit to: every row has a 'skip', or 'fit' set to no")
        figures = named_parameters(load_hardware(_one_chip(rows)), keys) if keys else preset_parameters()
        self.parameters = _needed(figures, rows)
        self.rows = [row for row in rows if _needed(self.parameters, [row])]
        self.left_out |= {row.id: "its chip is no preset with fitted figures" for row in rows if row not in self.rows}
        self.fitted = [row for row in self.rows if row.fit]
        self.chips = list(dict.fromkeys(str(row.hardware) for row in self.fitted))
        if not self.fitted:
            raise error("input", "--presets needs rows whose hardware is a preset with fitted figures")

    def cross_validate(self, predictor: Predictor, steps: int, limit: int) -> Scores:
        """Each source's rows, as predicted by a fit to the other sources that starts from the priors.

        A row is left unscored if its chip has a parameter of its own that no other source's rows depend on.
        """
        fresh, held = [parameter._replace(start=parameter.prior) for parameter in self.parameters], list[Scored]()
        for source in dict.fromkeys(row.source for row in self.rows):
            others = [row for row in self.fitted if row.source != source]
            unknown = [parameter for parameter in fresh if not _needed([parameter], others)]
            if own := [row for row in self.rows if row.source == source and not _needed(unknown, [row])]:
                related = [row for row in others if _needed(_needed(fresh, own), [row])]
                free = _needed(fresh, related)
                fit = LeastSquares(related, free, predictor, limit).solve(steps)
                held += map(Scored, own, LeastSquares(own, free, predictor, limit).predict([np.log(fit.values)])[0])
        if not held:
            raise error("input", "--leave-one-out needs rows of one chip from two values or more of 'source'")
        scored = {each.row.id for each in held}
        alone = {row.id: "no other source measured its chip" for row in self.rows if row.id not in scored}
        return Scores(held, self.left_out | alone)

    def solve(self, predictor: Predictor, steps: int, limit: int) -> None:
        self.fit = fit = LeastSquares(self.fitted, self.parameters, predictor, limit).solve(steps)
        self.scores = Scores(list(map(Scored, self.fitted, fit.after)), self.left_out)
        self.was = fmean(abs(each.error) for each in map(Scored, self.fitted, fit.before))
        self.now = fmean(abs(each.error) for each in self.scores.scored)

    def require_success(self) -> None:
        if self.now > MAX_ERROR:
            advice = "Check the units (time_us is in microseconds) and each row's run, or fit other keys"
            raise error("input", f"the fit failed: its mean error is {self.now:.0%}, over {MAX_ERROR:.0%}. {advice}")

    def save(self, chip: str, path: Path, named: bool = True) -> None:
        """Writes the fitted figures of one of `chips`. `named`: the user chose the path."""
        self.require_success()
        base = Path(relpath(chip, path.absolute().parent)).as_posix() if isabs(chip) else chip
        keys: dict[str, Any] = {"format_version": 1, "base": base, "measured": True}
        for parameter, value in zip(self.parameters, self.fit.values, strict=True):
            keys |= dict.fromkeys(parameter.keys if chip in (parameter.chips or [chip]) else (), value)
        write_yaml(path, keys, f"calibrate: these figures are fitted, with a mean error of {self.now:.1%}.", named)

    def to_dict(self) -> dict[str, Any]:
        figures = [
            {"keys": each.keys, "chips": each.chips, "start": each.start, "value": value, "influence": influence}
            for each, value, influence in zip(self.parameters, self.fit.values, self.fit.influence, strict=True)
        ]
        return {"figures": figures, "error_before": self.was, "error_after": self.now, **self.scores.to_dict()}

    def text(self, rows: bool = False) -> str:
        lines = [["figure", "start", "fitted", ""]]
        for each, value, influence in zip(self.parameters, self.fit.values, self.fit.influence, strict=True):
            remark = "these rows hardly depend on it" * (influence < UNDETERMINED)
            lines.append([": ".join([*each.chips[:1], each.keys[0]]), f"{each.start:g}", f"{value:g}", remark])
        verdict = f"Mean error: {self.was:.1%} before, {self.now:.1%} after."
        return paragraphs([[self.scores.text(rows)], table(lines, "<>><"), [verdict]])


def _needed(parameters: list[Variable], rows: list[Measurement]) -> list[Variable]:
    return [parameter for parameter in parameters if any(map(parameter.applies_to, rows))]


def _one_chip(rows: list[Measurement]) -> str:
    for row in rows:
        if not row.hardware:
            message = f"--fit needs a preset or a hardware file, but {row.run} describes its chip in place"
            raise error("input", f"{message}. Move those keys to a file, or give --hardware", row.site)
    chips = list(dict.fromkeys(str(row.hardware) for row in rows))
    if len(chips) > 1:
        found = f"the rows name {', '.join(chips)}"
        raise error("input", f"--fit changes one chip, but {found}. Give --hardware, or pick rows with --only")
    return chips[0]


def preset_parameters() -> list[Variable]:
    """They start where the presets stand. The first chip of a family holds the figures that all of them share."""
    parameters = []
    for family in load_yaml(PRESET_FIT).data["families"]:
        chips = tuple(family["chips"])
        values = real_figures(load_hardware(chips[0]))
        for key, figure in family["figures"].items():
            keys = (key, *figure.get("also", ()))
            parameters.append(Variable(keys, values[key], figure["prior"], figure.get("spread", 1), chips))
    return parameters


def named_parameters(chip: Hardware, names: Sequence[str]) -> list[Variable]:
    """Each name is a key, or KEY=START."""
    values, parameters = real_figures(chip), dict[str, Variable]()
    for name in names:
        key, equals, text = (part.strip() for part in name.partition("="))
        if (key := key.lower()) not in values:
            advice = "Set it in a hardware file, or sweep it." if _has_key(chip, key) else suggest(key, values)
            raise error("input", f"'{key}' is not a rate or a time of {chip.name}. {advice}")
        if key in parameters:
            raise error("input", f"'{key}' is named twice")
        start = (
            real_figures(changed(chip, {key: parse_value(text, f"--fit {key}")})).get(key) if equals else values[key]
        )
        if not start:
            raise error("input", f"a fit scales a figure, so give '{key}' a start above zero, as in --fit {key}=10")
        parameters[key] = Variable((key,), start, start, USER_SPREAD)
    return list(parameters.values())


def _has_key(chip: Hardware, key: str) -> bool:
    node = chip.model_dump()
    for name in key.split("."):
        if not isinstance(node, dict) or name not in node:
            return False
        node = node[name]
    return not isinstance(node, dict)


def real_figures(node: Any, prefix: str = "") -> dict[str, float]:
    """By dotted key, the figures that need not be whole numbers. One that is unset counts as 0."""
    found: dict[str, float] = {}
    fields = type(node).model_fields if isinstance(node, BaseModel) else {}
    for name, value in dict(node).items():
        if isinstance(value, BaseModel | dict):
            found |= real_figures(value, f"{prefix}{name}.")
        elif "float" in str(fields[name].annotation) if fields else isinstance(value, float):
            found[prefix + name] = float(value or 0)
    return found
