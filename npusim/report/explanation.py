"""An explanation, or a comparison of two runs, as text."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from textwrap import indent, wrap
from typing import Any

from npusim.analysis.advice import Advice
from npusim.analysis.delays import by_pipe
from npusim.analysis.explanation import Comparison, Difference, Explanation
from npusim.analysis.sensitivity import Sensitivity
from npusim.errors import Site
from npusim.report.summary import remarks, title, verdict
from npusim.report.text import Table, first_rows, paragraphs, table, yaml_value
from npusim.runner import Record

_ROWS = 8
_HARDWARE_ROWS, _PARAMETER_ROWS = 12, 40
_DATA_SHEET = (
    "clock_mhz",
    "cube_cores",
    "vector_cores",
    "buffers.",
    "memory.hbm_gbps",
    "memory.l2_gbps",
    "memory.l2_size",
)
_WIDTH = 100
_SHARE_NAMES = {
    "pipeline_efficiency": "pipeline efficiency",
    "cube_use": "Cube use after padding",
    "vector_lane_use": "vector lane use",
    "l2_hit_rate": "L2 hit rate",
    "balance": "balance across cores",
}
ROOFS = {"cube": "the Cube", "vector": "the vector unit", "hbm": "HBM", "l2": "L2"}
_TITLES = {"critical_path": "critical path", "busy": "busy", "stalls": "stalled", "traffic": "bytes"}


def explanation_text(why: Explanation, sensitivity: Sequence[Sensitivity] = ()) -> str:
    record = why.record
    head = [f"{title(record)}: {record.cycles:,} cycles, {record.time_us:,.3f} µs", *wrap(why.bottleneck, _WIDTH)]
    sections = [
        _advice(why) if why.advises else [],
        sensitivity_table(record, sensitivity).lines(),
        path_table(why).lines(),
        stalls_table(why).lines() + more_stalls(why),
        figures_table(why).lines(),
    ]
    closing = [f"check: {verdict(record)}", *remarks(record)]
    return paragraphs([head, *sections * bool(why.critical_path), closing])


def advice_heading(why: Explanation) -> str:
    """How the advice was tried, or why there is none."""
    if why.advice:
        how = "simulated on its own, and not checked" if why.record.timing_only else "simulated and checked on its own"
        return f"advice, each {how}"
    if why.record.failed:
        return "No change was tried, since the run has errors."
    further = " `npusim tune` searches all that a kernel marks as tunable." * any(s.params for s in why.record.steps)
    return f"None of the changes that were tried gains 2% or more.{further}"


def _advice(why: Explanation) -> list[str]:
    lines = [advice_heading(why) + " They are listed at the end." * (why.record.failed and not why.advice)]
    for rank, each in enumerate(why.advice, 1):
        lines.append(f"  {rank}. {each.topic}: {each.change}. {outcome(each)}")
        lines += [indent(str(warning), " " * 5) for warning in each.warnings]
    return lines


def outcome(advice: Advice) -> str:
    return f"That takes {advice.cycles:,} cycles, {abs(advice.gain):.1%} {'more' if advice.gain < 0 else 'fewer'}."


def sensitivity_table(record: Record, found: Sequence[Sensitivity]) -> Table:
    def change(new: float | None, old: float | None) -> str:
        return f"{new / old - 1:+.1%}" if new is not None and old else ""

    rows = [
        (
            f"  {each.key}",
            f"{each.gain:.1%}",
            change(each.area_mm2, record.area_mm2),
            change(each.energy_uj, record.energy_uj),
        )
        for each in found
    ]
    return Table([("doubling", "saves time", "area", "energy"), *rows] if rows else [], "<>>>")


def path_table(why: Explanation, place: Callable[[Site], str] = str) -> Table:
    total = max(1, why.record.cycles)
    rows = [("critical path", "", "cycles", "share")]
    for pipe, cycles in by_pipe(why.critical_path).items():
        rows.append((f"  {pipe}", "", f"{cycles:,.0f}", f"{cycles / total:.1%}"))
        parts = [part for part in why.critical_path[:_ROWS] if part.pipe == pipe and part.cycles > total / 200]
        rows += [(f"    {place(part.site)}", part.op, f"{part.cycles:,.0f}", "") for part in parts if part.site]
    roof, least = why.roofline.roof
    bounds = {"data dependences alone": why.dependence_bound, f"roofline, set by {ROOFS[roof]}": least}
    rows += [(f"bound: {name}", "", f"{cycles:,.0f}", f"{cycles / total:.1%}") for name, cycles in bounds.items()]
    return Table(rows, "<<>>")


def stalls_table(why: Explanation, place: Callable[[Site], str] = str) -> Table:
    rows = [("stalled pipe", "cycles", "cause", "at", "waiting for")] * bool(why.stalls)
    for stall in why.stalls[:_ROWS]:
        behind = f"{stall.awaited} at {place(stall.awaited_site)}" if stall.awaited_site else ""
        cause = f"{stall.cause} ({stall.what})"
        rows.append((f"  {stall.pipe}", f"{stall.cycles:,.0f}", cause, place(stall.site), behind))
    return Table(rows, "<><<<")


def more_stalls(why: Explanation) -> list[str]:
    rest = len(why.stalls) - _ROWS
    return [f"  and {rest} smaller; --json lists all"] * (rest > 0)


def figures_table(why: Explanation) -> Table:
    rows = [(_SHARE_NAMES[name], f"{share:.2%}", "") for name, share in why.shares.items() if share is not None]
    for path, size in why.traffic.items():
        rows += [(_path_name(path), f"{size:,}", "bytes")] * (size > 0)
    rows += [(f"region {name}", f"{cycles:,.0f}", "cycles") for name, cycles in why.regions.items()]
    return Table(rows, "<><")


def _path_name(path: str) -> str:
    return " ".join(word if word in ("to", "read", "write") else word.upper() for word in path.split("_"))


def comparison_text(comparison: Comparison, names: tuple[str, str]) -> str:
    runs = {"A": comparison.a, "B": comparison.b}
    rows = [
        (side, name, run.hardware.name, f"{run.cycles:,} cycles", f"{run.time_us:,.3f} µs", verdict(run))
        for (side, run), name in zip(runs.items(), names, strict=True)
    ]
    # Two presets differ in hundreds of fitted constants, which must not crowd out the data sheet's figures.
    hardware = dict(sorted(comparison.hardware.items(), key=lambda item: not item[0].startswith(_DATA_SHEET)))
    sections = [
        [*table(rows, "<<<>><"), _ranking(comparison.a, comparison.b)],
        _settings("hardware", hardware, _HARDWARE_ROWS),
        _settings("parameter", comparison.params, _PARAMETER_ROWS),
        *(_differences(_TITLES[name], rows) for name, rows in comparison.tables.items()),
    ]
    sides = defaultdict(list)
    for side, run in runs.items():
        for line in remarks(run):
            sides[line].append(side)
    return paragraphs([*sections, [f"{' and '.join(both)}: {line}" for line, both in sides.items()]])


def _ranking(first: Record, second: Record) -> str:
    if first.failed or second.failed:
        who = "Both have" if first.failed and second.failed else "A has" if first.failed else "B has"
        return f"{who} errors, listed at the end, so neither is called faster."
    a, b = first.time_us, second.time_us
    if a == b:
        return "They take the same time."
    if not min(a, b):
        return f"B is {'faster' if b < a else 'slower'} than A."
    return f"B is {max(a, b) / min(a, b):.2f} times as {'fast' if b < a else 'slow'} as A."


def _settings(heading: str, changed: dict[str, tuple[Any, Any]], most: int) -> list[str]:
    rows = [
        (f"  {name}", *("-" if value is None else yaml_value(value) for value in both))
        for name, both in changed.items()
    ]
    return first_rows((heading, "A", "B"), rows, "<<<", most)


def _differences(heading: str, differences: list[Difference]) -> list[str]:
    changed = [row for row in differences if round(row.change)][: None if heading == "critical path" else _ROWS]
    name = _path_name if heading == "bytes" else str
    rows = [(f"  {name(row.name)}", f"{row.a:,.0f}", f"{row.b:,.0f}", f"{row.change:+,.0f}") for row in changed]
    return table([(heading, "A", "B", "change"), *rows], "<>>>") if rows else []
