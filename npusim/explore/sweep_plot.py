"""A sweep as a picture: time against one key, with a line or bars for each combination of the others."""

from collections import defaultdict
from itertools import pairwise
from math import inf, nan
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from npusim.explore.sweeping import Sweep, as_text
from npusim.files.writing import plain
from npusim.isa.layouts import ceil_div
from npusim.report import pictures

MAX_NAMED_LINES = 10
MAX_TICKS = 12
MAX_LABEL = 48
LOG_SPAN = 8
"""Values that span this factor or more get a logarithmic axis."""


@rc_context({"text.parse_math": False})  # a $ in a user's value stays a $
def plot_sweep(sweep: Sweep) -> Figure:
    """The key with the most values runs along x. A cross on that axis marks a point that failed."""
    key = max(sweep.over, key=lambda name: len(sweep.over[name]))
    values = sweep.over[key]
    numeric = all(type(value) in (int, float) and abs(value) < inf for value in values)
    places = values if numeric else list(range(len(values)))
    lines: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for position, point in sorted(sweep.points.items()):
        settings = sweep.grid[position]
        label = ", ".join(f"{_short(name)} = {_label(value)}" for name, value in settings.items() if name != key)
        lines[label].append((places[values.index(settings[key])], (point.time_us or 0) if point.ok else nan))

    figure = Figure(figsize=(9, 4.8), dpi=130, layout="constrained")
    axes = figure.subplots()
    fastest = sorted(lines, key=lambda label: min((y for _, y in lines[label] if y == y), default=inf))
    named = fastest[:MAX_NAMED_LINES]
    handles: dict[str, Any] = {}
    drawn: Any
    for number, (label, line) in enumerate(lines.items()):
        style: dict[str, Any] = {} if label in named else {"color": "0.85", "zorder": 1}
        if numeric:
            (drawn,) = axes.plot(*zip(*sorted(line), strict=True), marker="o", markersize=5, **style)
            colour = drawn.get_color()
        else:
            width = 0.8 / len(lines)
            line = [(x - 0.4 + (number + 0.5) * width, y) for x, y in line]
            drawn = axes.bar([x for x, _ in line], [y for _, y in line], width, **style)
            colour = axes.patches[-1].get_facecolor()
        if label and label in named:
            handles[label] = drawn
        if failed := [x for x, y in line if y != y]:
            foot = [0.03 + 0.03 * (named.index(label) if label in named else 0)] * len(failed)
            axes.scatter(failed, foot, marker="x", color=colour, transform=axes.get_xaxis_transform())
    if not all(point.ok for point in sweep.points.values()):
        handles["failed"] = axes.scatter([], [], marker="x", color="0.3")
    if handles:
        title = f"the fastest {len(named)} of {len(lines)}" if len(lines) > len(named) else None
        figure.legend(handles.values(), handles.keys(), loc="outside right upper", frameon=False, title=title)

    if numeric and _is_wide(places) and not _is_even(places):
        axes.set_xscale("log")
    if not numeric or len(places) <= MAX_TICKS:
        step = ceil_div(len(places), 2 * MAX_TICKS)
        labels = [_label(value) for value in values[::step]]
        slant: dict[str, Any] = {"rotation": 30, "ha": "right"} if sum(map(len, labels)) > 60 else {}
        axes.set_xticks(places[::step], labels, **slant)
        axes.set_xticks([], minor=True)
        if not numeric:
            axes.set_xlim(-0.6, len(places) - 0.4)
    elif axes.get_xscale() == "log":
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.10g}"))
        axes.xaxis.set_minor_formatter(NullFormatter())
    if numeric and _is_wide([y for line in lines.values() for _, y in line if y == y]):
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.10g}"))
        axes.yaxis.set_minor_formatter(NullFormatter())
    else:
        axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
    axes.set(xlabel=key, ylabel="time (µs)")
    axes.set_title(Path(sweep.document.where().file).name, loc="left")
    axes.grid(color="0.92", axis="both" if numeric else "y")
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def _is_wide(values: list[float]) -> bool:
    return bool(values) and 0 < LOG_SPAN * min(values) <= max(values)


def _is_even(values: list[float]) -> bool:
    return len({after - before for before, after in pairwise(sorted(values))}) == 1


def _short(key: str) -> str:
    return key.removeprefix("params.").removeprefix("hardware.")


def _label(value: Any) -> str:
    return pictures.label(as_text(plain(value)) or "default", MAX_LABEL)
