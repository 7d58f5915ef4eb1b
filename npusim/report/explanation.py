"""An explanation, or a comparison of two runs, as text."""

from __future__ import annotations

from textwrap import wrap
from typing import Any

from npusim.analysis import metrics
from npusim.analysis.comparison import Comparison, Difference
from npusim.analysis.critical import by_pipe
from npusim.analysis.explanation import Explanation
from npusim.report.text import paragraphs, table, yaml_value

_ROWS = 8
_HARDWARE_ROWS = 12
_WIDTH = 100
_SHARE_NAMES = {
    "pipeline_efficiency": "pipeline efficiency",
    "cube_use": "Cube use after padding",
    "vector_lane_use": "vector lane use",
    "l2_hit_rate": "L2 hit rate",
    "balance": "balance across cores",
}
_ROOFS = {"cube": "the Cube", "vector": "the vector unit", "hbm": "HBM", "l2": "L2"}
_TITLES = {"critical_path": "critical path", "busy": "busy", "stalls": "stalled", "traffic": "bytes"}


def explanation_text(why: Explanation) -> str:
    result = why.result
    title = f"{', '.join(step.name for step in result.steps)} on {result.hardware.name}"
    head = [f"{title}: {result.cycles:,} cycles, {result.time_us:,.3f} µs", *wrap(why.bottleneck, _WIDTH)]
    if not why.critical_path:
        return paragraphs([head])
    sections = [head, _advice(why) if why.advises else [], _path(why), _stalls(why), _figures(why)]
    return paragraphs([*sections, [str(diagnostic) for diagnostic in result.diagnostics]])


def _advice(why: Explanation) -> list[str]:
    if not why.advice:
        further = " `npusim tune` searches all that a kernel marks as tunable." * any(
            step.params for step in why.result.steps
        )
        return [f"None of the changes that were tried gains 2% or more.{further}"]
    return ["advice, each simulated on its own"] + [
        f"  {rank}. {advice.topic}: {advice.change}. That takes {advice.cycles:,} cycles, {advice.gain:.1%} fewer."
        for rank, advice in enumerate(why.advice, 1)
    ]


def _path(why: Explanation) -> list[str]:
    total = max(1, why.result.cycles)
    rows = [("critical path", "", "cycles", "share")]
    for pipe, cycles in by_pipe(why.critical_path).items():
        rows.append((f"  {pipe}", "", f"{cycles:,.0f}", f"{cycles / total:.1%}"))
        legs = [leg for leg in why.critical_path[:_ROWS] if leg.pipe == pipe and leg.site and leg.cycles > total / 200]
        rows += [(f"    {leg.site}", leg.op, f"{leg.cycles:,.0f}", "") for leg in legs]
    roof, least = why.roofline.roof
    bounds = {"data dependences alone": why.dependence_bound, f"roofline, set by {_ROOFS[roof]}": least}
    rows += [(f"bound: {name}", "", f"{cycles:,.0f}", f"{cycles / total:.1%}") for name, cycles in bounds.items()]
    return table(rows, "<<>>")


def _stalls(why: Explanation) -> list[str]:
    rows = [("stalled pipe", "cycles", "cause", "at", "waiting for")]
    rows += [
        (f"  {stall.pipe}", f"{stall.cycles:,.0f}", f"{stall.cause} ({stall.what})", str(stall.site), stall.behind)
        for stall in why.stalls[:_ROWS]
    ]
    rest = len(why.stalls) - _ROWS
    return table(rows, "<><<<") + [f"  and {rest} smaller; --json lists all"] * (rest > 0) if why.stalls else []


def _figures(why: Explanation) -> list[str]:
    rows = [(_SHARE_NAMES[name], f"{share:.2%}", "") for name, share in why.shares.items() if share is not None]
    for path, size in metrics.traffic(why.timing).items():
        rows += [(_path_name(path), f"{size:,}", "bytes")] * (size > 0)
    rows += [(f"region {name}", f"{cycles:,.0f}", "cycles") for name, cycles in metrics.regions(why.timing).items()]
    return table(rows, "<><")


def _path_name(path: str) -> str:
    return " ".join(word if word in ("to", "read", "write") else word.upper() for word in path.split("_"))


def comparison_text(comparison: Comparison, names: tuple[str, str]) -> str:
    runs = zip("AB", names, (comparison.a, comparison.b), strict=True)
    rows = [
        (side, name, run.hardware.name, f"{run.cycles:,} cycles", f"{run.time_us:,.3f} µs") for side, name, run in runs
    ]
    a, b = comparison.a.time_us, comparison.b.time_us
    verdict = "They take the same time."
    if a != b:
        ratio = f"{max(a, b) / min(a, b):.2f} times as {'fast' if b < a else 'slow'} as" if min(a, b) else None
        verdict = f"B is {ratio or ('faster than' if b < a else 'slower than')} A."
    sections = [
        [*table(rows, "<<<>>"), verdict],
        _settings("hardware", comparison.hardware, _HARDWARE_ROWS),
        _settings("parameter", comparison.params, len(comparison.params)),
    ]
    return paragraphs(sections + [_differences(_TITLES[name], rows) for name, rows in comparison.tables.items()])


def _settings(title: str, changed: dict[str, tuple[Any, Any]], most: int) -> list[str]:
    rows = [
        (f"  {name}", *("-" if value is None else yaml_value(value) for value in both))
        for name, both in changed.items()
    ]
    rest = [f"  and {len(rows) - most} more"] * (len(rows) > most)
    return table([(title, "A", "B"), *rows[:most]], "<<<") + rest if rows else []


def _differences(title: str, differences: list[Difference]) -> list[str]:
    changed = [row for row in differences if round(row.change)][: None if title == "critical path" else _ROWS]
    name = _path_name if title == "bytes" else str
    rows = [(f"  {name(row.name)}", f"{row.a:,.0f}", f"{row.b:,.0f}", f"{row.change:+,.0f}") for row in changed]
    return table([(title, "A", "B", "change"), *rows], "<>>>") if rows else []
