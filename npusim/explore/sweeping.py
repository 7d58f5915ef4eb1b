"""A grid of runs over any keys of one or more workloads."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

from npusim.errors import error, suggest
from npusim.explore.table import OBJECTIVES, Table
from npusim.explore.trials import Journal, Point, Simulate, Trial
from npusim.explore.tuning import DEFAULT_BUDGET, tune_each
from npusim.files.documents import Document
from npusim.files.writing import plain
from npusim.hardware import Hardware
from npusim.hardware.loading import as_spec
from npusim.models.config import is_model
from npusim.runner.execution import Progress
from npusim.runner.paths import files_of
from npusim.runner.pool import open_pool_for
from npusim.runner.sources import Source, load_document, override, source_name
from npusim.runner.steps import prefixes

MAX_POINTS = 100_000


class Workload(NamedTuple):
    """What a sweep runs at each point: a run file's keys, or else any keys that `simulate` understands."""

    name: str
    document: Document
    simulate: Simulate | None = None


def sweep(
    source: Source | Workload | Sequence[Source | Workload],
    over: Mapping[str, Iterable[Any]] | None = None,
    *,
    pareto: str | Sequence[str] = (),
    overrides: Mapping[str, Any] | None = None,
    timing_only: bool = False,
    tune: bool = False,
    budget: int = DEFAULT_BUDGET,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: Progress | None = None,
) -> Table:
    """Run every combination of the values in `over`, for a run, a model or a list of them.

    Gives a list of dicts, one for each point.
    `pareto` names the columns to trade against each other, and `tune` tunes each point. The work is done in this
    process, unless `workers` asks for more or `scheduler` names a Dask cluster.
    """
    sources = source if isinstance(source, list | tuple) and not isinstance(source, Workload) else [source]
    workloads = [load_workload(each, overrides, f"run {number}") for number, each in enumerate(sources, 1)]
    grid = Sweep(workloads, over or {}, timing_only, budget if tune else None, pareto)
    with open_pool_for((workloads, grid.over), workers, scheduler) as pool:
        grid.run(Journal(pool), progress)
    return grid.table()


def load_workload(source: Any, overrides: Mapping[str, Any] | None, unnamed: str = "run") -> Workload:
    if is_model(source):
        from npusim.models.request import model_document
        from npusim.models.result import sweep_point

        return Workload(str(source), model_document(source, {}, overrides).anchored(), sweep_point)
    given = source if isinstance(source, Workload) else Workload(source_name(source, unnamed), source)
    return given._replace(document=load_document(given.document, overrides).anchored())


@dataclass
class Sweep:
    """Each workload at every combination of the values in `over`, the last key varying fastest.

    With a `budget`, each point is tuned.
    """

    workloads: Sequence[Workload]
    over: Mapping[str, Any]
    timing_only: bool = False
    budget: int | None = None
    pareto: str | Sequence[str] = ()
    points: dict[int, Point] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not isinstance(self.over, Mapping):
            raise error("input", "over maps each key to its values, as in {'params.m': [512, 1024]}")
        self.over = {key: _values(key, values) for key, values in self.over.items()}
        if not 0 < (size := len(self.workloads) * prod(map(len, self.over.values()))) <= MAX_POINTS:
            raise error("input", f"the grid has {size:,} points, and must have from 1 to {MAX_POINTS:,}")
        if self.budget and any(each.simulate for each in self.workloads):
            raise error("input", "only run files can be tuned")
        self.objectives = _objectives(self.pareto or ())
        settings = [dict(zip(self.over, values, strict=True)) for values in product(*self.over.values())]
        self.grid = list(product(self.workloads, settings))

    def run(self, journal: Journal, progress: Progress | None = None) -> None:
        """Fills `points` as they finish. Raises the first one's error if none of a workload's could be understood."""
        trials = [Trial(_applied(each, keys), self.timing_only, simulate=each.simulate) for each, keys in self.grid]
        if self.budget:
            documents = [trial.document for trial in trials]
            for position, tuning in tune_each(documents, journal, self.budget, self.timing_only, progress):
                self.points[position] = tuning.best
        else:
            for position, point in journal.run(trials):
                self.points[position] = point
                if progress:
                    progress("sweeping", len(self.points), len(trials))
        for points in self._by_workload():
            if all(point.status == "input" for point in points):
                raise points[0].as_error()

    @cached_property
    def files(self) -> list[Path]:
        """What the points read, as far as their keys show."""
        changes = [{}, *({key: value} for key, values in self.over.items() for value in values if _may_name(value))]
        return [file for each, keys in product(self.workloads, changes) for file in files_of(_applied(each, keys))]

    @property
    def failed(self) -> bool:
        """Whether some workload has no point that is right, or the table lacks one that crashed."""
        statuses = [{point.status for point in points} for points in self._by_workload()]
        return any("ok" not in found or "crash" in found for found in statuses)

    def table(self) -> Table:
        """The finished points in the grid's order: the workload, swept keys, resolved parameters, then the outcome."""
        settings = {at: self._settings(at) for at in sorted(self.points)}
        first = ["file"] * (len(self.workloads) > 1) + list(self.over)
        columns = dict.fromkeys(key for keys in (first, *settings.values()) for key in keys)
        figures = dict.fromkeys(key for at in settings for key in self.points[at].figures)
        rows = [{key: row.get(key) for key in columns} | self._outcome(at, figures) for at, row in settings.items()]
        return Table(rows, list(self.over), self.workloads[0].name, self.objectives, bool(self.budget), self.files)

    def _by_workload(self) -> list[list[Point]]:
        size = len(self.grid) // len(self.workloads)
        return [[self.points[at] for at in range(first, first + size)] for first in range(0, len(self.grid), size)]

    def _settings(self, at: int) -> dict[str, Any]:
        workload, settings = self.grid[at]
        starts = prefixes(_applied(workload, settings)) if self.points[at].params else []
        resolved = {
            f"{prefix}params.{name}": value
            for prefix, params in zip(starts, self.points[at].params, strict=False)
            for name, value in params.items()
        }
        swept = {key: as_spec(value) if isinstance(value, Hardware) else value for key, value in settings.items()}
        return ({"file": workload.name} if len(self.workloads) > 1 else {}) | plain(swept) | resolved

    def _outcome(self, at: int, figures: Iterable[str]) -> dict[str, Any]:
        """Its messages lose the workload's folder, which means nothing on another machine."""
        point, folder = self.points[at], os.path.abspath(self.grid[at][0].document.folder)

        def local(text: str) -> str:
            return text if folder == os.sep else text.replace(folder + os.sep, "")

        return {
            "status": point.status,
            "cycles": point.cycles,
            "time_us": point.time_us and round(point.time_us, 4),
            "message": local(": ".join([*point.where[:1], point.message.partition("\n")[0]])),
            **{key: point.figures.get(key) for key in figures},
            **point.caveats,
            **{key: list(map(local, texts)) for key in ("warnings", "notes") if (texts := point.caveats[key])},
        }


def _may_name(value: object) -> bool:
    return isinstance(value, str | os.PathLike | Mapping)


def _values(key: str, values: Any) -> list[Any]:
    if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
        raise error("input", f"the values of {key} must be a list, such as [{values!r}]")
    return values.tolist() if hasattr(values, "tolist") else list(values)


def _objectives(pareto: str | Sequence[str]) -> list[str]:
    names = [name.strip() for name in pareto.split(",")] if isinstance(pareto, str) else list(pareto)
    for name in names:
        if name not in OBJECTIVES:
            raise error("input", f"a Pareto front cannot be drawn over '{name}'. {suggest(name, OBJECTIVES)}")
    if names and (len(names) < 2 or len(set(names)) < len(names)):
        raise error("input", "a Pareto front trades two or more different columns, such as time_us,area_mm2")
    return names


def _applied(workload: Workload, settings: Mapping[str, Any]) -> Document:
    document = workload.document
    # A whole chip or mapping goes in before any of its keys, whatever order they were given in.
    for key in sorted(settings, key=lambda key: key.count(".")):
        document = override(document, key, settings[key], "--over")
    return document
