"""Everything that can be said about why a run takes its time, in one place."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from npusim.analysis import metrics
from npusim.analysis.advice import Advice, advise
from npusim.analysis.bottleneck import bottleneck
from npusim.analysis.critical import Leg, critical_path
from npusim.analysis.dataflow import dependence_bound
from npusim.analysis.stalls import Stall, stalls
from npusim.runner import Plan, Record
from npusim.runner.execution import Progress


class Explanation:
    """Why a run takes its time. Each part is worked out when it is first asked for."""

    def __init__(self, result: Record, plan: Plan | None = None, progress: Progress | None = None) -> None:
        self.result, self.timing, self.advises, self._progress = result, result.timing, bool(plan), progress
        self._plan = plan

    @cached_property
    def stalls(self) -> list[Stall]:
        return stalls(self.timing)

    @cached_property
    def critical_path(self) -> list[Leg]:
        return critical_path(self.timing)

    @cached_property
    def dependence_bound(self) -> float:
        return dependence_bound(self.timing)

    @cached_property
    def roofline(self) -> metrics.Roofline:
        return metrics.roofline(self.timing)

    @cached_property
    def advice(self) -> list[Advice]:
        return advise(self._plan, self.result, self.stalls, self._progress) if self._plan else []

    @cached_property
    def shares(self) -> dict[str, float | None]:
        timing = self.timing
        return {
            "pipeline_efficiency": self.result.pipeline_efficiency,
            "cube_use": metrics.cube_use(timing),
            "vector_lane_use": metrics.lane_use(timing),
            "l2_hit_rate": metrics.l2_hit_rate(timing),
            "balance": metrics.balance(timing),
        }

    @cached_property
    def bottleneck(self) -> str:
        return bottleneck(self.result, self.critical_path, self.roofline)

    def to_dict(self) -> dict[str, Any]:
        """The run's own figures, and then the explanation's."""
        return self.result.to_dict() | {
            "bottleneck": self.bottleneck,
            "advice": [advice._asdict() for advice in self.advice],
            "critical_path": [_with_where(leg._asdict()) for leg in self.critical_path],
            "dependence_bound": self.dependence_bound,
            "stalls": [_with_where(stall._asdict()) for stall in self.stalls],
            **self.shares,
            "roofline": self.roofline._asdict(),
            "traffic": metrics.traffic(self.timing),
            "regions": metrics.regions(self.timing),
        }


def _with_where(row: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in row.items() if key != "site"} | {"where": row["site"] and str(row["site"])}
