"""The rows of a sweep: its Pareto front, and the table as text, HTML, CSV and pictures."""

import csv
from collections.abc import Iterable, Sequence
from html import escape
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from npusim.errors import error, suggest
from npusim.files.writing import atomic_write, check_outputs, csv_cell
from npusim.report.text import as_text, figure, paragraphs, table

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

OBJECTIVES = {
    "time_us": "time (µs)",
    "cycles": "cycles",
    "energy_uj": "energy (µJ)",
    "power_w": "power (W)",
    "area_mm2": "area (mm²)",
    "hbm_bytes": "HBM traffic (bytes)",
    "cube_utilisation": "Cube utilisation",
    "prefill_ms": "time to the first token (ms)",
    "decode_ms": "time for each further token (ms)",
    "tokens_per_s": "tokens a second",
    "energy_per_token_uj": "energy for each token (µJ)",
}
"""The columns that can be traded or drawn, with their labels."""
_MAXIMISED = {"cube_utilisation", "tokens_per_s"}
_OF_MODELS = ("prefill_ms", "decode_ms", "tokens_per_s", "energy_per_token_uj", "fits")
_MOST_REMARKS = 8
_MOST_HTML_ROWS = 60

Row = dict[str, Any]


class Table(list[Row]):
    """A list of dicts, one for each point of a sweep, that can print, draw and save itself."""

    def __init__(
        self,
        rows: Iterable[Row],
        over: list[str],
        name: str,
        objectives: Sequence[str] = (),
        tuned: bool = False,
        inputs: Sequence[Path] = (),
    ) -> None:
        super().__init__(rows)
        self.over, self.name, self.objectives, self.tuned = over, name, objectives, tuned
        self._inputs = inputs
        if objectives:
            for file in dict.fromkeys(row.get("file") for row in self):
                _mark_front([row for row in self if row.get("file") == file], objectives)

    def summary(self) -> str:
        """The swept keys and the outcome. After tuning, also the parameters in which the winners differ."""
        cells, messages = self._cells(), ["", *map(_message, self)]
        lines = zip(table(cells, ">" * len(cells[0])), messages, strict=True)
        return paragraphs([["  ".join(pair).rstrip() for pair in lines], self._remarks()])

    def save(self, path: str | PathLike[str]) -> None:
        """Write every column as CSV."""
        check_outputs([Path(path)], self._inputs)
        with atomic_write(path) as file:
            csv.writer(file).writerow(map(csv_cell, self[0]))
            csv.writer(file).writerows([csv_cell(as_text(value)) for value in row.values()] for row in self)

    def plot(self, column: str = "time_us", ax: "Axes | None" = None) -> "Figure":
        """A column against the key that has the most values, with a line for each setting of the others."""
        from npusim.explore.sweep_plots import plot_lines

        return plot_lines(self, self.over, self.name, self._labelled(column), ax)

    def heatmap(self, column: str = "time_us", ax: "Axes | None" = None, file: str | None = None) -> "Figure":
        """A column over the two swept keys. Of several workloads, choose one by its `file`."""
        from npusim.explore.sweep_plots import plot_heatmap

        files = list(dict.fromkeys(row["file"] for row in self if "file" in row))
        if len(self.over) != 2:
            raise error("input", f"a heat map needs two swept keys, and this sweep has {len(self.over)}")
        if files and file not in files:
            raise error("input", f"a heat map shows one workload, named by 'file'. {suggest(file, files)}")
        rows = [row for row in self if row.get("file", file) == file]
        return plot_heatmap(rows, self.over, file or self.name, self._labelled(column), ax)

    def front(self, ax: "Axes | None" = None) -> "Figure":
        """The first of the `pareto` columns against the second, with each workload's front joined and named."""
        from npusim.explore.sweep_plots import plot_front

        if not self.objectives:
            raise error("input", "this sweep has no front. Sweep with pareto=['time_us', 'area_mm2'] or the like")
        y, x = map(self._labelled, self.objectives[:2])
        return plot_front(self, self.over, self.name, x, y, x[0] in _MAXIMISED, ax)

    def picture(self) -> "Figure":
        """The one that suits the sweep: its front, a heat map for two keys of one workload, or else lines."""
        if self.objectives:
            return self.front()
        counts = [len({as_text(row[key]) for row in self}) for key in self.over]
        draw = self.heatmap if len(counts) == 2 and min(counts) > 1 and "file" not in self[0] else self.plot
        return draw("tokens_per_s" if self._has_models() else "time_us")

    def _has_models(self) -> bool:
        """Whether those are its only workloads."""
        return bool(self) and "fits" in self[0] and all(row["tokens_per_s"] for row in self if row["cycles"])

    def __str__(self) -> str:
        return self.summary()

    def _repr_html_(self) -> str:
        head, *rows = self._cells()
        lines = ["".join(f"<th>{escape(cell)}</th>" for cell in head)]
        for cells, row in zip(rows[:_MOST_HTML_ROWS], self, strict=False):
            style = ' style="font-weight: bold"' * bool(row.get("pareto"))
            lines.append("".join(f"<td{style}>{escape(cell)}</td>" for cell in (*cells, _message(row))))
        rest = [f"and {len(rows) - _MOST_HTML_ROWS:,} more rows"] * (len(rows) > _MOST_HTML_ROWS)
        remarks = escape("\n".join(rest + self._remarks()))
        return f"<table><tr>{'</tr><tr>'.join(lines)}</tr></table><pre>{remarks}</pre>"

    def _labelled(self, column: str) -> tuple[str, str]:
        if column not in (drawable := [key for key in OBJECTIVES if not self or key in self[0]]):
            raise error("input", f"'{column}' is no column to draw. {suggest(column, drawable)}")
        return column, OBJECTIVES[column]

    def _cells(self) -> list[list[str]]:
        first = self[0] if self else {}
        winners = [row for row in self if self.tuned and row["status"] == "ok"]
        others = [key for key in first if key not in self.over and "params." in key]
        varied = [key for key in others if len({as_text(row[key]) for row in winners}) > 1]
        changes_chip = any(key.partition(".")[0] == "hardware" for key in self.over)
        design = [*("energy_uj", "area_mm2") * changes_chip, *self.objectives, "bound", "pareto"]
        design = [key for key in design if any(row.get(key) is not None for row in self)]
        shown = [*["file"] * ("file" in first), *self.over, "status", "cycles", "time_us", *design]
        if self._has_models():
            at = shown.index("cycles")
            shown[at:] = [*filter(first.__contains__, _OF_MODELS), *(key for key in design if key != "energy_uj")]
            shown += [key for key in self.objectives if key in first]
        columns = list(dict.fromkeys([*shown, "measured", "checked", *varied]))
        head = [key.removeprefix("params.") if key in varied else key for key in columns]
        return [head, *([_cell(key, row[key]) for key in columns] for row in self)]

    def _remarks(self) -> list[str]:
        remarks = [warning for row in self for warning in row["warnings"] or ()]
        remarks += [f"note: {note}" for row in self for note in row["notes"] or ()]
        for key in self.objectives:
            if any(row["status"] == "ok" and row.get(key) is None for row in self):
                remarks.insert(0, f"warning: chips whose files give no {key} are left out of the front")
        remarks = list(dict.fromkeys(remarks))
        if remarks[_MOST_REMARKS:]:
            remarks[_MOST_REMARKS:] = ["The other warnings and notes are in the rows of --out and --json."]
        return remarks


def _mark_front(rows: list[Row], objectives: Sequence[str]) -> None:
    """A right point is on the front unless another is as good in every column, and better in one."""
    for row in rows:
        row["pareto"] = False
    right = [row for row in rows if row["status"] == "ok" and None not in map(row.get, objectives)]
    costs = [[-row[key] if key in _MAXIMISED else row[key] for key in objectives] for row in right]
    front = np.empty((0, len(objectives)))
    for cost, row in sorted(zip(costs, right, strict=True), key=lambda pair: pair[0]):  # only an earlier one can win
        if not ((front <= cost).all(axis=1) & (front < cost).any(axis=1)).any():
            row["pareto"], front = True, np.vstack([front, cost])


def _message(row: Row) -> str:
    return row["message"] or "has warnings" * bool(row["warnings"])


def _cell(key: str, value: Any) -> str:
    if value is None:
        return ""
    if key == "checked":
        values = ", some values" if value["unchecked"] else ", values"
        return "hazards" + values * bool(value["outputs"]) if value["hazards"] else "nothing"
    if key in OBJECTIVES:
        return f"{value:,.2f}" if key == "time_us" else figure(value)
    return as_text(value)
