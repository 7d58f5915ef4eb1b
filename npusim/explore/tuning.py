"""The search for a kernel's fastest parameters."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from math import inf
from numbers import Integral
from os import PathLike
from pathlib import Path
from statistics import median
from typing import Any

from npusim.errors import NpusimError, error
from npusim.explore.surrogate import Surrogate
from npusim.explore.trials import Journal, Point, Trial, failed
from npusim.files.documents import Document
from npusim.files.writing import check_outputs, plain, write_yaml
from npusim.report.text import Displayed, yaml_value
from npusim.runner import Plan
from npusim.runner.execution import Progress
from npusim.runner.paths import files_of, moved_to
from npusim.runner.pool import open_pool_for
from npusim.runner.sources import Source, load_document
from npusim.runner.steps import prefixes, unrolled, written_at

DEFAULT_BUDGET = 60
MAX_CANDIDATES = 200_000
ROUNDS = 10
"""The budget is spent in this many rounds. Their size does not depend on the workers, so neither does the result."""
PRUNED_PER_SIMULATION = 2
"""A pruned point costs a trace, so these are limited too."""
REFUSED_PER_SIMULATION = 10
SEARCHES_AT_ONCE = 8
MAX_REJECTIONS_SHOWN = 3

Settings = dict[str, Any]


@dataclass(repr=False)
class Tuning(Displayed):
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
    def counts(self) -> dict[str, int]:
        statuses = [point.status for _, point in self.tried]
        simulated, pruned = statuses.count("ok"), statuses.count("pruned")
        return {"simulations": simulated, "pruned": pruned, "refused": len(statuses) - simulated - pruned}

    @property
    def params(self) -> Any:
        """Those of the best run: a dict, or in a chain a list of them."""
        data = self.document.data
        steps = [written_at(self.document, path).get("params") or {} for path, _ in unrolled(self.document)]
        return steps or data.get("params") or {}

    @property
    def cycles(self) -> int | None:
        return self.best.cycles

    def save(self, path: str | PathLike[str], named: bool = True) -> None:
        """Writes the run file with the best settings. `named`: the user chose the path."""
        path = Path(path)
        check_outputs([path], files_of(self.document))
        write_yaml(path, moved_to(self.document, path.parent), f"tune: {self.best.cycles:,} cycles.", named)

    def to_dict(self) -> dict[str, Any]:
        best = self.best
        figures = {"params": self.params, "cycles": best.cycles, "time_us": best.time_us, "verified": best.verified}
        return {
            "best": figures | best.figures | best.caveats,
            "baseline": {"status": self.baseline.status, "cycles": self.baseline.cycles},
            "candidates": self.candidates,
            **self.counts,
            "rejected": [{"params": tried, "status": p.status, "message": p.message} for tried, p in self.rejected],
        }

    def summary(self) -> str:
        before, best = self.baseline, self.best
        counts = "{simulations:,} simulated, {pruned:,} pruned by their bound, {refused:,} could not run"
        lines = [
            f"Of {self.candidates:,} candidates and the run as given: {counts.format_map(self.counts)}."
            if self.candidates
            else "Nothing to search. List the values to try in the kernel's `tunable` hook or `@triton.autotune`, and "
            "leave those parameters out of the run file. `npusim sweep` tries the values of any key."
        ]
        for settings, point in self.rejected[:MAX_REJECTIONS_SHOWN]:
            lines += [f"Rejected {yaml_value(settings)}, though faster:", f"  {point.message.splitlines()[0]}"]
        if len(self.rejected) > MAX_REJECTIONS_SHOWN:
            lines.append(f"Rejected {len(self.rejected) - MAX_REJECTIONS_SHOWN:,} more.")
        gain = f"  {before.cycles / best.cycles:.2f} times as fast" if before.cycles and best.cycles else ""
        lines += ["", f"as given  {_time(before)}", f"best      {_time(best)}{gain}"]
        starts = prefixes(self.document) if self.chosen else []
        for step, settings in enumerate(self.chosen):
            prefix = starts[step] if len(self.chosen) > 1 else ""
            for name, value in settings.items():
                was = before.params[step].get(name)
                change = "" if was == value else f"  (was {'unset' if was is None else yaml_value(was)})"
                lines.append(f"  {prefix}{name}: {yaml_value(value)}{change}")
        unmeasured = ["note: this chip has not been compared with measurements"] * (not best.caveats["measured"])
        return "\n".join([*lines, "", *unmeasured, *best.remarks, best.verdict])


def _time(point: Point) -> str:
    return f"{point.cycles:>11,} cycles  {point.time_us:9.2f} µs" if point.ok else f"fails ({point.status})"


Search = Generator[list[Trial], list[Point], Tuning]
"""Asks for one round of trials at a time, and is sent their points."""


def tune(
    source: Source,
    *,
    budget: int = DEFAULT_BUDGET,
    overrides: Mapping[str, Any] | None = None,
    timing_only: bool = False,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: Progress | None = None,
) -> Tuning:
    """Search the parameters that a run leaves unset, with at most `budget` simulations, and check the winner.

    The work is done in this process, unless `workers` asks for more or `scheduler` names a Dask cluster.
    """
    document = load_document(source, overrides).anchored()
    with open_pool_for(document, workers, scheduler) as pool:
        ((_, tuning),) = tune_each([document], Journal(pool), budget, timing_only, progress)
    if not tuning.best.ok:
        raise tuning.best.as_error()
    return tuning


def tune_each(
    documents: Sequence[Document],
    journal: Journal,
    budget: int = DEFAULT_BUDGET,
    timing_only: bool = False,
    progress: Progress | None = None,
) -> Iterator[tuple[int, Tuning]]:
    """Tunes each document with at most `budget` simulations. Several searches share the workers, round by round."""
    if not (isinstance(budget, Integral) and budget >= 0):
        raise error("input", f"budget must be a whole number of simulations, not {budget!r}")
    waiting, simulated, total = enumerate(documents), 0, budget * len(documents)
    searches: dict[int, Search] = {}
    answers: dict[int, Any] = {}
    while True:
        for position, document in islice(waiting, SEARCHES_AT_ONCE - len(searches)):
            searches[position], answers[position] = _search(document, budget, timing_only), None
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
        for index, point in journal.run([trial for _, trial in asked]):
            points[index] = point
            simulated += point.ok
            if progress:
                progress("tuning", min(simulated, total), total)
        answers = {position: [] for position in searches}
        for index, (position, _) in enumerate(asked):
            answers[position].append(points[index])


def _search(document: Document, budget: int, timing_only: bool) -> Search:
    """The launches of a chain are tuned in turn, each with its share of the budget."""
    (baseline,) = yield [Trial(document, cutoff=inf)]
    tuning = Tuning(document, baseline, baseline, tried=[({}, baseline)])
    if not baseline.params:
        return tuning
    try:
        plan = Plan(document)
        firsts = {step.path: step for step in reversed(plan.steps)}  # the repeats of a step share its parameters
        spaces = [list(islice(it.job.candidates(), MAX_CANDIDATES * (firsts[it.path] is it))) for it in plan.steps]
    except NpusimError as refusal:
        tuning.best = failed(refusal.diagnostics[0])
        return tuning
    tuning.candidates = sum(map(len, spaces))
    tuning.chosen = [{} for _ in spaces]
    tunable = [step for step, space in enumerate(spaces) if space] or [0]
    for done, step in enumerate(tunable):
        share = (budget - tuning.counts["simulations"]) // (len(tunable) - done)
        key = f"{prefixes(document)[step]}params"
        yield from _LaunchSearch(tuning, step, key, spaces[step], share).run(timing_only)
    return tuning


class _LaunchSearch:
    """Improves a Tuning by the parameters of one launch. `points` is keyed by candidate; None is the run as it was."""

    def __init__(self, tuning: Tuning, step: int, key: str, space: list[Settings], budget: int) -> None:
        self.tuning, self.step, self.key, self.space, self.budget = tuning, step, key, space, budget
        self.start = tuning.document
        self.surrogate = Surrogate(space)
        self.points: dict[int | None, Point] = {None: tuning.best}
        self.simulated = self.pruned = self.refused = 0

    def run(self, timing_only: bool) -> Generator[list[Trial], list[Point], None]:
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
            (point,) = yield [Trial(self.applied(settings), timing_only, None, None if winner is None else self.start)]
            if point.ok or point.status in ("input", "crash"):
                self.tuning.document, self.tuning.best = self.applied(settings), point
                self.tuning.chosen[self.step] = settings
                return
            self.tuning.rejected.append((settings, point))
            self.points[winner] = point
            if winner is None and not any(self.tuning.chosen):
                self.tuning.baseline = point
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

    def cutoff(self) -> float:
        ranking = self.ranking()
        may_prune = self.pruned < PRUNED_PER_SIMULATION * self.budget
        return (self.points[ranking[0]].cycles or 0) if ranking and may_prune else inf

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
            if point.status == "pruned" and (point.bound or 0) <= cutoff:
                del self.points[pick]

    def applied(self, settings: Settings) -> Document:
        document = self.start
        for name, value in settings.items():
            document = document.override(f"{self.key}.{name}", plain(value), "tune")
        return document
