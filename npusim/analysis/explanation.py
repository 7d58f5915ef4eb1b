"""Why a run takes its time, and where the cycles went between two runs."""

from collections.abc import Mapping
from dataclasses import asdict
from functools import cached_property
from typing import Any, NamedTuple

from npusim.analysis import metrics
from npusim.analysis.advice import Rebuild, advise
from npusim.analysis.bottleneck import bottleneck
from npusim.analysis.dataflow import dependence_bound
from npusim.analysis.delays import PathPart, Stall, by_pipe, critical_path, stalls, summed
from npusim.hardware.loading import differences
from npusim.runner import Record
from npusim.runner.execution import Progress


class Explanation:
    """Why a run takes its time. With `rebuild` it has advice too."""

    def __init__(self, record: Record, rebuild: Rebuild | None = None, progress: Progress | None = None) -> None:
        timing = record.timing
        self.record, self.advises = record, rebuild is not None
        self.stalls, self.critical_path = stalls(timing), critical_path(timing)
        self.roofline, self.traffic = metrics.roofline(record), record.traffic
        self.bottleneck = bottleneck(record, self.critical_path, self.roofline)
        self.advice = advise(record, rebuild, self.stalls, progress) if rebuild else []
        self.regions = metrics.regions(timing)
        self.shares = {
            "pipeline_efficiency": record.pipeline_efficiency,
            "cube_use": metrics.cube_use(timing),
            "vector_lane_use": metrics.lane_use(timing),
            "l2_hit_rate": metrics.l2_hit_rate(timing),
            "balance": metrics.balance(timing),
        }

    @cached_property
    def dependence_bound(self) -> float:
        return dependence_bound(self.record.timing)

    def to_dict(self) -> dict[str, Any]:
        """The run's own figures, and then the explanation's."""
        return self.record.to_dict() | {
            "bottleneck": self.bottleneck,
            "advice": [each._asdict() | {"warnings": list(map(asdict, each.warnings))} for each in self.advice],
            "critical_path": list(map(_with_where, self.critical_path)),
            "dependence_bound": self.dependence_bound,
            "stalls": list(map(_with_where, self.stalls)),
            **self.shares,
            "roofline": self.roofline._asdict(),
            "traffic": self.traffic,
            "regions": self.regions,
        }


def _with_where(row: PathPart | Stall) -> dict[str, Any]:
    named = {key: value for key, value in row._asdict().items() if key not in ("site", "awaited", "awaited_site")}
    return named | ({"behind": row.behind} if isinstance(row, Stall) else {}) | {"where": row.site and str(row.site)}


class Difference(NamedTuple):
    name: str
    a: float
    b: float
    change: float


class Comparison:
    """Tables of differences, the largest first. Those of the critical path add up to the difference in cycles."""

    def __init__(self, a: Record, b: Record) -> None:
        self.a, self.b, self.failed = a, b, a.failed or b.failed
        ours, theirs = _settings(a), _settings(b)
        pairs = {name: (ours.get(name), theirs.get(name)) for name in ours | theirs}
        self.params = {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}
        self.hardware = differences(a.hardware, b.hardware)
        first, second = _tables(a), _tables(b)
        self.tables = {title: _differences(first[title], second[title]) for title in first}

    def to_dict(self) -> dict[str, Any]:
        """There is no `speedup` unless both runs are free of errors."""
        tables = {title: [row._asdict() for row in rows] for title, rows in self.tables.items()}
        speedup = self.a.time_us / self.b.time_us if self.b.time_us and not self.failed else None
        return {"a": self.a.to_dict(), "b": self.b.to_dict(), "speedup": speedup, **tables}


def _settings(record: Record) -> dict[str, Any]:
    found: dict[str, Any] = {"l2": record.l2}
    for step, launch in zip(record.steps, record.program.launches, strict=True):
        cores = sum(core.kind == next(iter(launch.streams)).kind for core in launch.streams)
        own = {"cores": cores, **step.params}
        found |= {f"{step.name}." * record.is_chain + name: value for name, value in own.items()}
    return found


def _tables(record: Record) -> dict[str, Mapping[str, float]]:
    return {
        "critical_path": by_pipe(critical_path(record.timing)),
        "busy": {name: pipe.busy for name, pipe in record.pipes.items()},
        "stalls": summed((f"{s.pipe}: {s.cause}, {s.what} at {s.site}", s.cycles) for s in stalls(record.timing)),
        "traffic": record.traffic,
    }


def _differences(a: Mapping[str, float], b: Mapping[str, float]) -> list[Difference]:
    rows = [Difference(name, a.get(name, 0), b.get(name, 0), b.get(name, 0) - a.get(name, 0)) for name in {**a, **b}]
    return sorted(rows, key=lambda row: -abs(row.change))
