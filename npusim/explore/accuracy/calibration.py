"""Fitting hardware keys: damped Gauss-Newton steps on logarithms, with a loss that forgives outliers."""

from collections import Counter
from collections.abc import Sequence
from math import exp
from os.path import isabs, relpath
from pathlib import Path
from statistics import fmean, median
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel

from npusim.errors import Site, error, suggest
from npusim.explore.accuracy.measurements import Measurement
from npusim.explore.accuracy.prediction import Prediction, Predictor, RowToTime
from npusim.explore.accuracy.scoring import Scored, Scores
from npusim.files.documents import Document, load_yaml, parse_value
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
_PROBE = 0.05
_FIRST_DAMPING, _DAMPING_FACTOR = 0.3, 5
_LONGEST_STEP, _SETTLED = 0.8, 0.002
PRESET_FIT = Path(__file__).with_name("presets.yaml")
USER_SPREAD = 3.5
UNDETERMINED = 0.01
"""If no time changes by more than this for a relative change of a figure, the rows have not measured it."""
MAX_ERROR = 0.25
"""A fit that leaves a larger mean error has failed. That of the presets is under a tenth."""


class Variable(NamedTuple):
    """One figure, held by each of `keys` on the `chips` named, or on all if none is.

    It is drawn gently towards `prior`: to be a factor of e^`spread` away costs as much as an error of 5% in a row.
    `of_library` marks a cost of the vendor's library. If there is one, the library's rows move no other figure: its
    kernels may be slower than ours for reasons that are not the chip's.
    """

    keys: tuple[str, ...]
    start: float
    prior: float
    spread: float = 1.0
    chips: tuple[str, ...] = ()
    of_library: bool = False

    def applies_to(self, row: Measurement) -> bool:
        return not self.chips or row.hardware in self.chips


class Linearised(NamedTuple):
    """The rows at one `point`. `errors` and `slopes` are of logarithms, for each row's time and then its busy times."""

    point: np.ndarray
    predictions: list[Prediction]
    errors: np.ndarray
    slopes: np.ndarray


class LeastSquares:
    """Rows, and the parameters on which their times depend."""

    def __init__(self, rows: list[Measurement], parameters: list[Variable], predictor: Predictor, limit: int) -> None:
        self.rows, self.parameters, self._predictor, self._limit = rows, parameters, predictor, limit
        self._priors = np.log([parameter.prior for parameter in parameters])
        self._pull = _PULL / np.array([parameter.spread for parameter in parameters]) ** 2
        self._weights = _weights(rows)

    def predict(self, rows: list[Measurement], point: np.ndarray, probe: float = 0) -> list[list[Prediction]]:
        """Each row at a point. With a `probe`, also with each parameter of its chip in turn larger by that much."""
        values, requests = values_at(point), []
        for row in rows:
            own = [
                (each.keys, value) for each, value in zip(self.parameters, values, strict=True) if each.applies_to(row)
            ]
            changes = tuple((key, value) for keys, value in own for key in keys)
            nearby = tuple(tuple((key, value * exp(probe)) for key in keys) for keys, value in own if probe)
            requests.append(RowToTime(row, changes, nearby, self._limit))
        found = []
        for row, outcome in zip(rows, self._predictor(requests), strict=True):
            if isinstance(outcome, Failure):
                raise error("input", f"{row.id} cannot be timed: {outcome.message}", *(outcome.where or [row.site]))
            found.append(outcome)
        return found

    def linearise(self, point: np.ndarray, probe: float = _PROBE) -> Linearised:
        found, blocks = self.predict(self.rows, point, probe), []
        of_library = [parameter.of_library for parameter in self.parameters]
        for row, (at, *nearby) in zip(self.rows, found, strict=True):
            blocks.append(block := np.zeros((1 + len(row.busy_us), len(point))))
            own = [parameter.applies_to(row) for parameter in self.parameters]
            block[:, own] = np.column_stack([_logs([each]) - _logs([at]) for each in nearby]) / probe
            if any(of_library) and Scored(row, at).by_library:
                block *= of_library
        predictions = [each[0] for each in found]
        return Linearised(point, predictions, _logs(predictions) - _logs(self.rows), np.vstack(blocks))

    def solve(self, best: Linearised, steps: int) -> Linearised:
        damping = _FIRST_DAMPING
        for step in range(steps):
            move = self._step(best, self._weights, damping).clip(-_LONGEST_STEP, _LONGEST_STEP)
            loss = self._loss(best)
            hoped = self._loss(best._replace(point=best.point + move, errors=best.errors + best.slopes @ move))
            if loss - hoped <= _SETTLED * loss:
                break
            tried = self.linearise(best.point + move, _PROBE * (-1) ** (step + 1))
            if self._loss(tried) < loss:
                best, damping = tried, damping / _DAMPING_FACTOR
            else:  # some critical path changed on the way, so both ends' slopes count
                best, damping = best._replace(slopes=(best.slopes + tried.slopes) / 2), damping * _DAMPING_FACTOR**2
        return best

    def without(self, source: str, fit: Linearised) -> np.ndarray:
        """Where the linear model's loss is least without a source. What only it measured goes back to its prior."""
        kept = np.repeat([row.source != source for row in self.rows], [1 + len(row.busy_us) for row in self.rows])
        return fit.point + self._step(fit, self._weights * kept, 0)

    def _loss(self, at: Linearised) -> float:
        misfit = self._weights @ (np.hypot(at.errors, NOISE) - NOISE)
        return float(misfit + self._pull @ (at.point - self._priors) ** 2 / 2)

    def _step(self, at: Linearised, weights: np.ndarray, damping: float) -> np.ndarray:
        """Minimise the loss of the linear model, by least squares with weights that follow the errors."""
        step = np.zeros(len(at.point))
        for _ in range(100):
            weighted = at.slopes.T * (weights / np.hypot(at.errors + at.slopes @ step, NOISE))
            curvature = weighted @ at.slopes + np.diag(self._pull + damping)
            step = -np.linalg.solve(curvature, weighted @ at.errors + self._pull * (at.point - self._priors))
        return step


def _weights(rows: list[Measurement]) -> np.ndarray:
    """The rows of a group share their faults, so a large group counts for less than its size."""
    sizes = Counter(row.group for row in rows)
    shares = [(len(rows) / len(sizes) / sizes[row.group]) ** 0.5 for row in rows]
    shares = [share * (1 if row.complete else PARTIAL_WEIGHT) for row, share in zip(rows, shares, strict=True)]
    kinds = [np.array([1, *[BUSY_WEIGHT] * len(row.busy_us)]) for row in rows]
    return np.concatenate([share * kind for share, kind in zip(shares, kinds, strict=True)])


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
        self.parameters, self._of_one_chip = _needed(figures, rows), bool(keys)
        self.rows = [row for row in rows if _needed(self.parameters, [row])]
        self.left_out |= {row.id: "its chip is no preset with fitted figures" for row in rows if row not in self.rows}
        self.fitted = [row for row in self.rows if row.fit]
        self.chips = list(dict.fromkeys(str(row.hardware) for row in self.fitted))
        if not self.fitted:
            raise error("input", "--presets needs rows whose hardware is a preset with fitted figures")

    def solve(self, predictor: Predictor, steps: int, limit: int) -> None:
        self._problem = problem = LeastSquares(self.fitted, self.parameters, predictor, limit)
        start = problem.linearise(np.log([parameter.start for parameter in self.parameters]))
        before = list(map(Scored, self.fitted, start.predictions))
        if not 1 / WRONG_UNITS < (ratio := median(1 / (1 + each.error) for each in before)) < WRONG_UNITS:
            gap = f"{max(ratio, 1 / ratio):,.0f} times as {'long' if ratio > 1 else 'short'} as the chip predicts"
            advice = "Check their units: time_us is in microseconds. If they are right, start nearer, with KEY=START"
            raise error("input", f"the measured times are about {gap}. {advice}", self.fitted[0].site)
        self._fit = fit = problem.solve(start, steps)
        self.values, self.influence = values_at(fit.point), np.abs(fit.slopes).max(axis=0).tolist()
        self.scores = Scores(list(map(Scored, self.fitted, fit.predictions)), self.left_out)
        self.was, self.now = (fmean(abs(each.error) for each in scored) for scored in (before, self.scores.scored))

    def testable(self) -> list[Measurement]:
        """The rows for whose chip other sources measured every figure, and with complete rows if there are any."""
        firm, rows = [row for row in self.fitted if row.complete] or self.fitted, []
        for source in dict.fromkeys(row.source for row in self.rows):
            known = _needed(self.parameters, [row for row in firm if row.source != source])
            unknown = [parameter for parameter in self.parameters if parameter not in known]
            rows += [row for row in self.rows if row.source == source and not _needed(unknown, [row])]
        if not rows:
            raise error("input", "--leave-one-out needs rows of one chip from two values or more of 'source'")
        return rows

    def cross_validate(self) -> Scores:
        """After `solve`: each source's rows, timed on the chip that the other sources give."""
        rows, held = self.testable(), list[Scored]()
        for source in dict.fromkeys(row.source for row in rows):
            own = [row for row in rows if row.source == source]
            found = self._problem.predict(own, self._problem.without(source, self._fit))
            held += [Scored(row, each[0]) for row, each in zip(own, found, strict=True)]
        alone = {row.id: "no other source measured its chip" for row in self.rows if row not in rows}
        return Scores(held, self.left_out | alone)

    def require_success(self) -> None:
        if self.now > MAX_ERROR:
            advice = "Check the units (time_us is in microseconds) and each row's run, or fit other keys"
            raise error("input", f"the fit failed: its mean error is {self.now:.0%}, over {MAX_ERROR:.0%}. {advice}")

    def save(self, chip: str, path: Path, named: bool = True) -> None:
        """Writes the fitted figures of one of `chips`. `named`: the user chose the path."""
        self.require_success()
        base = Path(relpath(chip, path.absolute().parent)).as_posix() if isabs(chip) else chip
        keys: dict[str, Any] = {"format_version": 1, "base": base, "measured": True}
        for parameter, value in zip(self.parameters, self.values, strict=True):
            keys |= dict.fromkeys(parameter.keys if chip in (parameter.chips or [chip]) else (), value)
        keys |= self._wider_ranges(load_hardware(chip)) if self._of_one_chip else {}
        write_yaml(path, keys, f"calibrate: these figures are fitted, with a mean error of {self.now:.1%}.", named)

    def _wider_ranges(self, base: Hardware) -> dict[str, list[float]]:
        """The base's ranges know nothing of these rows, so each is widened to the errors that the fit leaves."""
        wider = {}
        for kind, (low, high) in self.scores.time_range()["kinds"].items():
            if (ends := base.time_range.get(kind)) and (low < ends[0] or high > ends[1]):
                wider[f"time_range.{kind}"] = [min(low, ends[0]), max(high, ends[1])]
        return wider

    def to_dict(self) -> dict[str, Any]:
        figures = [
            {"keys": each.keys, "chips": each.chips, "start": each.start, "value": value, "influence": influence}
            for each, value, influence in zip(self.parameters, self.values, self.influence, strict=True)
        ]
        return {"figures": figures, "error_before": self.was, "error_after": self.now, **self.scores.to_dict()}

    def text(self, rows: bool = False) -> str:
        lines = [["figure", "start", "fitted", ""]]
        for each, value, influence in zip(self.parameters, self.values, self.influence, strict=True):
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
            prior, spread = figure["prior"], figure.get("spread", 1)
            parameters.append(Variable(keys, values[key], prior, spread, chips, figure.get("of_library", False)))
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
        if equals:
            given = Document({"base": chip, key: parse_value(text, f"--fit {key}")}, lines=Site("--fit", 0))
            start = real_figures(load_hardware(given.data, given)).get(key)
        else:
            start = values[key]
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
