"""The search for a kernel's fastest parameters."""

from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from statistics import median
from typing import Any

from npusim.errors import NpusimError
from npusim.explore.journal import Journal
from npusim.explore.points import Point, Trial
from npusim.explore.surrogate import Surrogate
from npusim.files.documents import Document
from npusim.files.writing import plain
from npusim.runner import Plan

DEFAULT_BUDGET = 60
MAX_CANDIDATES = 200_000
ROUNDS = 10
"""The budget is spent in this many rounds. Their size does not depend on the workers, so neither does the result."""
PRUNED_PER_SIMULATION = 2
"""A pruned point costs a trace, so these are limited too."""
REFUSED_PER_SIMULATION = 10
SEARCHES_AT_ONCE = 8

Settings = dict[str, Any]


@dataclass
class Tuning:
    """`document` is the run file with the best settings, and `best` its run. Lists have one entry for each launch."""

    document: Document
    baseline: Point
    best: Point
    chosen: list[Settings] = field(default_factory=list)
    candidates: int = 0
    tried: list[tuple[Settings, Point]] = field(default_factory=list)
    rejected: list[tuple[Settings, Point]] = field(default_factory=list)
    """Settings that were faster than `best`, but failed when they were run with values."""

    @property
    def simulated(self) -> int:
        return sum(point.ok for _, point in self.tried)

    @property
    def pruned(self) -> int:
        return sum(point.status == "pruned" for _, point in self.tried)

    @property
    def refused(self) -> int:
        return len(self.tried) - self.simulated - self.pruned


Search = Generator[list[Trial], list[Point], Tuning]
"""Asks for one round of trials at a time, and is sent their points."""


def tune(
    documents: Sequence[Document],
    journal: Journal,
    budget: int = DEFAULT_BUDGET,
    verify: bool = True,
    on_point: Callable[[Point], None] = lambda point: None,
) -> Iterator[tuple[int, Tuning]]:
    """Tunes each document with at most `budget` simulations. Several searches share the workers, round by round."""
    waiting = enumerate(documents)
    searches: dict[int, Search] = {}
    answers: dict[int, Any] = {}
    while True:
        for position, document in islice(waiting, SEARCHES_AT_ONCE - len(searches)):
            searches[position], answers[position] = _search(document, budget, verify), None
        if not searches:
            return
        asked: list[tuple[int, Trial]] = []
        for position, search in list(searches.items()):
            try:
                asked += [(position, trial) for trial in search.send(answers[position])]
            except StopIteration as end:
                del searches[position]
                yield position, end.value
        points = {}
        for index, point in journal.measure([trial for _, trial in asked]):
            points[index] = point
            on_point(point)
        answers = {position: [] for position in searches}
        for index, (position, _) in enumerate(asked):
            answers[position].append(points[index])


def _search(document: Document, budget: int, verify: bool) -> Search:
    """The launches of a chain are tuned in turn, each with its share of the budget."""
    (baseline,) = yield [Trial(document)]
    tuning = Tuning(document, baseline, baseline, tried=[({}, baseline)])
    if not baseline.params:
        return tuning
    try:
        plan = Plan(document)
        spaces = [list(islice(step.job.candidates(), MAX_CANDIDATES)) for step in plan.steps]
    except NpusimError as refusal:
        fault = refusal.diagnostics[0]
        tuning.best = Point(fault.kind, message=fault.message, where=fault.where)
        return tuning
    tuning.candidates = sum(map(len, spaces))
    tuning.chosen = [{} for _ in spaces]
    tunable = [step for step, space in enumerate(spaces) if space] or [0]
    for done, step in enumerate(tunable):
        share = (budget - tuning.simulated) // (len(tunable) - done)
        key = f"steps.{step}.params" if plan.file.steps else "params"
        yield from _LaunchSearch(tuning, step, key, spaces[step], share).run(verify)
    return tuning


class _LaunchSearch:
    """Improves a Tuning by the parameters of one launch. `points` is keyed by candidate; None is the run as it was."""

    def __init__(self, tuning: Tuning, step: int, key: str, space: list[Settings], budget: int) -> None:
        self.tuning, self.step, self.key, self.space, self.budget = tuning, step, key, space, budget
        self.start = tuning.document
        self.surrogate = Surrogate(space)
        self.points: dict[int | None, Point] = {None: tuning.best}
        self.simulated = self.pruned = self.refused = 0

    def run(self, verify: bool) -> Generator[list[Trial], list[Point], None]:
        while True:
            while picks := self.next_round():
                cutoff = self.cutoff()
                points = yield [Trial(self.applied(self.space[pick]), cutoff=cutoff) for pick in picks]
                for pick, point in zip(picks, points, strict=True):
                    self.record(pick, point)
            if not self.ranking():
                self.tuning.best = self.points[None]
                return
            winner = self.ranking()[0]
            # Defaults are written out too, so that the file keeps its meaning; it is that file which is verified.
            resolved = self.points[winner].params[self.step]
            settings = {name: resolved[name] for name in self.surrogate.names if resolved.get(name) is not None}
            (point,) = yield [Trial(self.applied(settings), values=verify)]
            if point.ok or point.status in ("input", "crash"):
                self.tuning.document, self.tuning.best = self.applied(settings), point
                self.tuning.chosen[self.step] = settings
                return
            self.tuning.rejected.append((settings, point))
            self.points[winner] = point
            self.reopen()

    def next_round(self) -> list[int]:
        if self.refused >= REFUSED_PER_SIMULATION * self.budget:
            return []
        size = min(max(4, self.budget // ROUNDS), self.budget - self.simulated)
        return self.surrogate.propose(self.estimates(), size) if size > 0 and self.space else []

    def estimates(self) -> dict[int, float | None]:
        """Cycles by candidate, or None where it failed. A pruned one is taken to miss its bound by the usual factor."""
        slack = median([p.cycles / p.bound for p in self.points.values() if p.cycles and p.bound] or [1])
        return {
            pick: point.cycles if point.ok else point.bound and point.bound * slack
            for pick, point in self.points.items()
            if pick is not None
        }

    def ranking(self) -> list[int | None]:
        return sorted((pick for pick, p in self.points.items() if p.ok), key=lambda pick: self.points[pick].cycles or 0)

    def cutoff(self) -> int | None:
        ranking = self.ranking()
        may_prune = self.pruned < PRUNED_PER_SIMULATION * self.budget
        return self.points[ranking[0]].cycles if ranking and may_prune else None

    def record(self, pick: int, point: Point) -> None:
        self.points[pick] = point
        self.tuning.tried.append((self.space[pick], point))
        self.simulated += point.ok
        self.pruned += point.status == "pruned"
        self.refused += point.status not in ("ok", "pruned")

    def reopen(self) -> None:
        """Points that lost to a winner which proved wrong get another chance."""
        cutoff = self.cutoff()
        for pick, point in list(self.points.items()):
            if point.status == "pruned" and (cutoff is None or (point.bound or 0) <= cutoff):
                del self.points[pick]

    def applied(self, settings: Settings) -> Document:
        document = self.start
        for name, value in settings.items():
            document = document.override(f"{self.key}.{name}", plain(value), "tune")
        return document
