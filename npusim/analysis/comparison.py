"""Where the cycles went between two runs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from npusim.analysis import metrics
from npusim.analysis.critical import by_pipe
from npusim.analysis.explanation import Explanation
from npusim.runner.record import Record


class Difference(NamedTuple):
    name: str
    a: float
    b: float

    @property
    def change(self) -> float:
        return self.b - self.a


def _differences(a: Mapping[str, float], b: Mapping[str, float]) -> list[Difference]:
    rows = [Difference(name, a.get(name, 0), b.get(name, 0)) for name in {**a, **b}]
    return sorted(rows, key=lambda row: -abs(row.change))


def _summed(items: Iterable[tuple[str, float]]) -> dict[str, float]:
    totals: dict[str, float] = defaultdict(float)
    for name, cycles in items:
        totals[name] += cycles
    return totals


def _changed(a: Mapping[str, Any], b: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    return {name: (a.get(name), b.get(name)) for name in {**a, **b} if a.get(name) != b.get(name)}


def _dotted(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= _dotted(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


class Comparison:
    """Tables of differences, the largest first. Those of the critical path add up to the difference in cycles."""

    def __init__(self, a: Record, b: Record) -> None:
        self.a, self.b = a, b
        runs = [Explanation(a), Explanation(b)]
        self.params = _changed(a.params, b.params)
        labels = {"name", "description", "measured"}
        self.hardware = _changed(*(_dotted(run.hardware.model_dump(mode="json", exclude=labels)) for run in (a, b)))
        self.tables = {
            "critical_path": _differences(*(by_pipe(run.critical_path) for run in runs)),
            "busy": _differences(*({name: pipe.busy for name, pipe in run.pipes.items()} for run in (a, b))),
            "stalls": _differences(
                *(_summed((f"{s.pipe}: {s.cause}, {s.what} at {s.site}", s.cycles) for s in run.stalls) for run in runs)
            ),
            "traffic": _differences(*(metrics.traffic(run.timing) for run in runs)),
        }

    def to_dict(self) -> dict[str, Any]:
        tables = {name: [row._asdict() | {"change": row.change} for row in rows] for name, rows in self.tables.items()}
        speedup = self.a.time_us / self.b.time_us if self.b.time_us else None
        return {"a": self.a.to_dict(), "b": self.b.to_dict(), "speedup": speedup, **tables}
