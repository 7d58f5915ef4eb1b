"""A grid of runs over any keys of a run file, and its table."""

import csv
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

from npusim.errors import error
from npusim.explore.trials import Journal, Point, Trial
from npusim.explore.tuning import tune
from npusim.files.documents import Document
from npusim.files.writing import atomic_write, csv_cell, plain
from npusim.report.text import paragraphs, table
from npusim.runner.execution import Progress

MAX_POINTS = 100_000
MAX_REMARKS_SHOWN = 8


@dataclass
class Sweep:
    """Every combination of the values in `over`, the last key varying fastest. With a `budget`, each is tuned."""

    document: Document
    over: Mapping[str, list[Any]]
    timing_only: bool = False
    budget: int | None = None
    points: dict[int, Point] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if (size := prod(map(len, self.over.values()))) > MAX_POINTS:
            raise error("input", f"the grid has {size:,} points, and the limit is {MAX_POINTS:,}")
        self.grid = [dict(zip(self.over, values, strict=True)) for values in product(*self.over.values())]

    def run(self, journal: Journal, progress: Progress | None = None) -> None:
        """Fills `points` as they finish. Raises the first one's error if none could be understood."""
        documents = [self._document(settings) for settings in self.grid]
        if self.budget:
            for position, tuning in tune(documents, journal, self.budget, self.timing_only, progress):
                self.points[position] = tuning.best
        else:
            for position, point in journal.run([Trial(document, self.timing_only) for document in documents]):
                self.points[position] = point
                if progress:
                    progress("sweeping", len(self.points), len(documents))
        if all(point.status == "input" for point in self.points.values()):
            raise self.points[0].as_error()

    @property
    def failed(self) -> bool:
        """Whether no point is right, or the table lacks one that crashed."""
        statuses = {point.status for point in self.points.values()}
        return "ok" not in statuses or "crash" in statuses

    def rows(self) -> list[dict[str, Any]]:
        """The finished points in the grid's order: swept keys, resolved parameters, then the outcome."""
        settings = {at: plain(self.grid[at]) | self._resolved(self.points[at]) for at in sorted(self.points)}
        columns = dict.fromkeys(key for row in (self.over, *settings.values()) for key in row)
        return [{key: row.get(key) for key in columns} | _outcome(self.points[at]) for at, row in settings.items()]

    def write_csv(self, path: Path) -> None:
        rows, folder = self.rows(), f"{os.path.abspath(self.document.folder)}{os.sep}"
        with atomic_write(path) as file:
            for line in (rows[0], *(row.values() for row in rows)):
                # Messages name files from the run file's folder, which means nothing on another machine.
                cells = (as_text(cell).replace(folder, "" if folder != os.sep else folder) for cell in line)
                csv.writer(file).writerow(map(csv_cell, cells))

    def summary(self) -> str:
        """The swept keys and the outcome. After tuning, also the parameters in which the winners differ."""
        rows, points = self.rows(), [self.points[at] for at in sorted(self.points)]
        winners = [row for row in rows if self.budget and row["status"] == "ok"]
        others = [key for key in rows[0] if key not in self.over and "params." in key]
        varied = [key for key in others if len({as_text(row[key]) for row in winners}) > 1]
        columns = [*self.over, "status", "cycles", "time_us", "measured", "checked", *varied]
        cells = [[key.removeprefix("params.") if key in varied else key for key in columns]]
        cells += [[_cell(key, row[key]) for key in columns] for row in rows]
        messages = ["", *(row["message"] or "has warnings" * bool(row["warnings"]) for row in rows)]
        lines = ["  ".join(pair).rstrip() for pair in zip(table(cells, ">" * len(columns)), messages, strict=True)]
        remarks = sorted(dict.fromkeys(r for point in points for r in point.remarks), key=lambda r: r[:4] == "note")
        if remarks[MAX_REMARKS_SHOWN:]:
            remarks[MAX_REMARKS_SHOWN:] = ["The other warnings and notes are in the rows of --out and --json."]
        return paragraphs([lines, remarks])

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
        **point.caveats,
    }


def _cell(key: str, value: Any) -> str:
    if value is not None and key in ("cycles", "time_us"):
        return f"{value:,}" if key == "cycles" else f"{value:,.2f}"
    if value is not None and key == "checked":
        values = ", some values" if value["unchecked"] else ", values"
        return "hazards" + values * bool(value["outputs"]) if value["hazards"] else "nothing"
    return as_text(value)
