"""A model of cycles against parameters, learnt from the points tried so far, that says what to try next.

It is a Gaussian process over the logarithm of cycles. It knows nothing of any kernel: it sees only the candidates'
values, and their position in the list, which is the kernel author's own guess.
"""

from collections.abc import Iterator, Mapping
from itertools import chain
from math import asinh, isfinite
from typing import Any

import numpy as np

from npusim.files.writing import plain

OPTIMISM = 1.5
"""A candidate is judged by its predicted mean less this many standard deviations."""
RESOLUTION = 0.1
"""The model attends to points within about this fraction of the best, and little to how bad the bad ones are."""
POSITION_OFFSET = 10
USUAL_WEIGHT, USUAL_NOISE, PRIOR_WIDTH = 0.5, 0.01, 1.5
FIT_STEPS = 16
MAX_KNOWN = 250
SHORTLIST = 3000


class Surrogate:
    def __init__(self, candidates: list[dict[str, Any]]) -> None:
        self.names = list(dict.fromkeys(chain.from_iterable(candidates)))
        self.features = _features(candidates, self.names)

    def propose(self, known: Mapping[int, float | None], count: int) -> list[int]:
        """Up to `count` untried candidates. `known` gives the cycles of tried ones, or None for those that failed."""
        untried = np.setdiff1d(np.arange(len(self.features)), list(known))
        if len(untried) <= count:
            return untried.tolist()
        timed = {pick: cycles for pick, cycles in known.items() if cycles}
        if len(timed) < count:
            return self._spread(untried, count)
        return self._most_promising(known, untried, count)

    def _spread(self, untried: np.ndarray, count: int) -> list[int]:
        """The author's first guesses, and then ever later ones."""
        places = np.geomspace(1, max(count, len(untried) // 4), count).astype(int) - 1
        return untried[np.maximum(places, np.arange(count))].tolist()

    def _most_promising(self, known: Mapping[int, float | None], untried: np.ndarray, count: int) -> list[int]:
        timed = [cycles for cycles in known.values() if cycles]
        # A failed candidate counts as a poor one, which keeps the search away from its neighbours.
        failed = float(np.quantile(timed, 0.75))
        ranked = sorted(((cycles or failed, pick) for pick, cycles in known.items()))[:MAX_KNOWN]
        cycles, tried = (np.array(column) for column in zip(*ranked, strict=True))
        target = np.log(cycles / cycles[0] - 1 + RESOLUTION)
        target = (target - target.mean()) / (target.std() or 1)

        weights, noise = _fit(self.features[tried], target)
        scaled = self.features * np.sqrt(weights)
        untried = _shortlist(untried, scaled, tried[0])
        inverse_root = np.linalg.inv(
            np.linalg.cholesky(_alike(scaled[tried], scaled[tried]) + noise * np.eye(len(tried)))
        )
        basis = inverse_root @ _alike(scaled[tried], scaled[untried])
        mean, variance = (inverse_root @ target) @ basis, 1 - (basis**2).sum(0)

        picks: list[int] = []
        for _ in range(count):
            # Rounding keeps the choice the same on machines whose BLAS differs in the last bits.
            score = np.round(mean - OPTIMISM * np.sqrt(variance.clip(0)), 6)
            score[picks] = np.inf
            picks.append(pick := int(score.argmin()))
            # Doubt about its neighbours will shrink once it has run, so the round's other picks go elsewhere.
            shared = _alike(scaled[untried[[pick]]], scaled[untried])[0] - basis[:, pick] @ basis
            basis = np.vstack([basis, shared / np.sqrt(max(variance[pick], 0) + noise)])
            variance -= basis[-1] ** 2
        return untried[picks].tolist()


def _features(candidates: list[dict[str, Any]], names: list[str]) -> np.ndarray:
    """One row for each candidate. Each column runs from 0 to 1."""
    columns = [np.log(np.arange(len(candidates)) + POSITION_OFFSET)]
    for name in names:
        values = [candidate.get(name) for candidate in candidates]
        # Candidates mostly share their value objects, so each object is read once.
        _, firsts, which = np.unique(np.fromiter(map(id, values), np.uint64), return_index=True, return_inverse=True)
        distinct = [dict(_numbers(name, plain(values[first]))) for first in firsts]
        columns += [
            np.array([each.get(key, 0.0) for each in distinct])[which] for key in sorted(set().union(*distinct))
        ]
    varying = [(column - column.min()) / np.ptp(column) for column in columns if column.size and np.ptp(column)]
    return np.array(varying).T.reshape(len(candidates), len(varying))


def _numbers(name: str, value: Any) -> Iterator[tuple[str, float]]:
    """Sizes and counts go on a logarithmic scale. Any other value gets a column of its own."""
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _numbers(f"{name}.{key}", item)
    elif isinstance(value, int | float) and isfinite(value):
        yield name, asinh(value)
    elif value is not None:
        yield f"{name}={value}", 1


def _alike(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The correlation between each row of one and each of the other: a Matérn kernel of order 3/2."""
    distance = np.sqrt(((first**2).sum(1)[:, None] + (second**2).sum(1) - 2 * first @ second.T).clip(0))
    return (1 + distance) * np.exp(-distance)


def _fit(features: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, float]:
    """How much each feature matters, and what none explains: the likeliest values, found by Rprop."""
    gaps = (features[:, None] - features) ** 2
    prior = np.log([*[USUAL_WEIGHT] * features.shape[1], USUAL_NOISE])
    logs, steps, previous = prior.copy(), np.full_like(prior, 0.5), np.zeros_like(prior)
    for _ in range(FIT_STEPS):
        weights, noise = np.exp(logs[:-1]), np.exp(logs[-1])
        distance = np.sqrt(gaps @ weights)
        inverse = np.linalg.inv((1 + distance) * np.exp(-distance) + noise * np.eye(len(target)))
        slope = (np.outer(inverse @ target, inverse @ target) - inverse) / 2
        by_weight = -np.tensordot(slope * np.exp(-distance), gaps) * weights / 2
        uphill = np.sign(np.round(np.append(by_weight, np.trace(slope) * noise) - (logs - prior) / PRIOR_WIDTH**2, 6))
        steps *= np.where(uphill * previous < 0, 0.5, 1)
        logs, previous = logs + steps * uphill, uphill
    return np.exp(logs[:-1]), float(np.exp(logs[-1]))


def _shortlist(untried: np.ndarray, scaled: np.ndarray, best: int) -> np.ndarray:
    """In a huge space: the author's first guesses, the best point's neighbours, and an even sample of the rest."""
    nearest = np.argsort(((scaled[untried] - scaled[best]) ** 2).sum(1).round(6), kind="stable")[:SHORTLIST]
    return np.unique(np.r_[untried[:SHORTLIST], untried[nearest], untried[:: len(untried) // SHORTLIST + 1]])
