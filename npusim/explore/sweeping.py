"""A grid of runs over any keys of a run file, and its table."""

import csv
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

from npusim.errors import error
from npusim.explore.journal import Journal
from npusim.explore.points import Point, Trial
from npusim.explore.tuning import tune
from npusim.files.documents import Document
from npusim.files.writing import atomic_write, csv_cell, plain
from npusim.runner.execution import Progress

MAX_POINTS = 100_000


@dataclass
class Sweep:
    """Every combination of the values in `over`, the last key varying fastest. `points` holds the finished ones."""

    document: Document
    over: Mapping[str, list[Any]]
    points: dict[int, Point] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if (size := prod(map(len, self.over.values()))) > MAX_POINTS:
            raise error("input", f"the grid has {size:,} points, and the limit is {MAX_POINTS:,}")
        self.grid = [dict(zip(self.over, values, strict=True)) for values in product(*self.over.values())]

    def run(
        self,
        journal: Journal,
        values: bool = False,
        budget: int | None = None,
        progress: Progress | None = None,
    ) -> None:
        """Fills `points` as they finish. With a `budget`, each is tuned, and progress is counted in simulations."""
        documents = [self._document(settings) for settings in self.grid]
        total, done = len(documents) * (budget or 1), 0

        def advance(steps: int) -> None:
            nonlocal done
            done = min(total, max(done + steps, len(self.points) * (budget or 1)))
            if progress:
                progress("sweeping", done, total)

        if budget:
            for position, tuning in tune(documents, journal, budget, values, lambda point: advance(point.ok)):
                self.points[position] = tuning.best
        else:
            for position, point in journal.measure([Trial(document, values) for document in documents]):
                self.points[position] = point
                advance(1)

    def rows(self) -> list[dict[str, Any]]:
        """The finished points in the grid's order: swept keys, resolved parameters, then the outcome."""
        settings = [plain(self.grid[at]) | self._resolved(self.points[at]) for at in sorted(self.points)]
        columns = dict.fromkeys(key for row in (self.over, *settings) for key in row)
        return [
            {key: row.get(key) for key in columns} | _outcome(self.points[at])
            for at, row in zip(sorted(self.points), settings, strict=True)
        ]

    def write_csv(self, path: Path) -> None:
        rows = self.rows()
        with atomic_write(path) as file:
            lines = [list(rows[0]), *(row.values() for row in rows)]
            csv.writer(file).writerows([csv_cell(as_text(cell)) for cell in line] for line in lines)

    def _document(self, settings: Mapping[str, Any]) -> Document:
        document = self.document
        # A whole chip or mapping goes in before any of its keys, whatever order they were given in.
        for key in sorted(settings, key=lambda key: key.count(".")):
            document = document.override(key, settings[key], "--over")
        return document

    def _resolved(self, point: Point) -> dict[str, Any]:
        chained = self.document.data.get("steps")
        return {
            f"steps.{step}.params.{name}" if chained else f"params.{name}": value
            for step, params in enumerate(point.params)
            for name, value in params.items()
        }


def as_text(value: Any) -> str:
    """A value as one would type it after `--set`. None is nothing."""
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _outcome(point: Point) -> dict[str, Any]:
    return {
        "status": point.status,
        "cycles": point.cycles,
        "time_us": point.time_us and round(point.time_us, 4),
        "message": ": ".join([*point.where[:1], point.message.partition("\n")[0]]),
    }
