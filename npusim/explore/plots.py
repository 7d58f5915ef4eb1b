"""The pictures of a sweep and of a validation."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from math import inf, nan
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from npusim.errors import counted
from npusim.explore.accuracy.scoring import Scores
from npusim.explore.sweeping import Sweep, as_text
from npusim.files.writing import plain
from npusim.isa.layouts import ceil_div
from npusim.report import pictures
from npusim.report.lanes import PIPE_COLOURS

MAX_NAMED_LINES = 10
MAX_TICKS = 12
MAX_LABEL = 48
LOG_SPAN = 8
"""Values that span this factor or more get a logarithmic axis."""
BAND = 5
"""Per cent either way that is shaded."""

_LONGEST_NAME = 40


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
        _number_plainly(axes.xaxis, (1,))
    if numeric and _is_wide([y for line in lines.values() for _, y in line if y == y]):
        axes.set_yscale("log")
        _number_plainly(axes.yaxis, (1, 2, 5))
    else:
        axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
    axes.set(xlabel=key, ylabel="time (µs)")
    axes.set_title(Path(sweep.document.where().file).name, loc="left")
    timed = [point for point in sweep.points.values() if point.ok]
    unmeasured = sum(not point.caveats["measured"] for point in timed)
    caveats = [f"{unmeasured} of {len(timed)} on unmeasured chips"] * bool(unmeasured)
    caveats += ["values not checked"] * any(not point.verified for point in timed)
    axes.set_title("; ".join(caveats), loc="right", fontsize="small", color="0.4")
    _tidy(axes, "both" if numeric else "y")
    return figure


def _number_plainly(axis: Any, multiples: Sequence[int]) -> None:
    """Numbers a logarithmic axis at these multiples of each power of ten."""
    axis.set_major_locator(LogLocator(subs=multiples))
    axis.set_major_formatter(StrMethodFormatter("{x:,.10g}"))
    axis.set_minor_formatter(NullFormatter())


def _tidy(axes: Any, grid: str = "both") -> None:
    axes.grid(color="0.92", axis=grid)
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)


def _is_wide(values: list[float]) -> bool:
    return bool(values) and 0 < LOG_SPAN * min(values) <= max(values)


def _is_even(values: list[float]) -> bool:
    return len({after - before for before, after in pairwise(sorted(values))}) == 1


def _short(key: str) -> str:
    return key.removeprefix("params.").removeprefix("hardware.")


def _label(value: Any) -> str:
    return pictures.label(as_text(plain(value)) or "default", MAX_LABEL)


@rc_context({"text.parse_math": False})  # a $ in a user's name stays a $
def plot_scores(scores: Scores) -> Figure:
    """A colour for each set. Partial rows are hollow."""
    groups = list(dict.fromkeys(each.row.group for each in scores.scored))
    sets = list(dict.fromkeys(each.row.set for each in scores.scored))
    colours = [PIPE_COLOURS[pipe] for pipe in ("mte2", "m", "v", "fix", "mte3", "s")]
    figure = Figure(figsize=(12, min(40, max(5, 1 + 0.2 * len(groups)))), dpi=120, layout="constrained")
    times, errors = figure.subplots(1, 2)
    for kind, summary in sorted(scores.by(lambda each: each.kind).items()):
        members = [each for each in scores.scored if each.kind == kind]
        colour = colours[sets.index(members[0].row.set) % len(colours)]
        style = {"ls": "", "marker": "o", "ms": 4.5, "mec": colour}
        style["mfc"] = colour if members[0].row.complete else "none"
        label = f"{_clipped(kind)}: {counted(summary.rows, 'row')}, mean error {summary.mean:.1%}"
        times.plot([e.row.time_us for e in members], [e.predicted.time_us for e in members], label=label, **style)
        errors.plot([100 * e.error for e in members], [groups.index(e.row.group) for e in members], **style)

    every = [time for each in scores.scored for time in (each.row.time_us, each.predicted.time_us)]
    ends = min(every) / 1.5, max(every) * 1.5
    times.plot(ends, ends, color="0.6", lw=0.8, zorder=1)
    times.set(xscale="log", yscale="log", xlim=ends, ylim=ends, xlabel="measured (µs)", ylabel="predicted (µs)")
    # Powers of ten alone would leave a narrow range with one number, or none.
    span = ends[1] / ends[0]
    multiples = range(1, 10) if span < 5 else (1, 2, 5) if span < 1000 else (1,)
    for axis in (times.xaxis, times.yaxis):
        _number_plainly(axis, multiples)
    times.tick_params(labelsize=8)
    times.legend(loc="upper left", frameon=False)
    errors.axvspan(-BAND, BAND, color="0.92", zorder=0)
    errors.axvline(0, color="0.6", lw=0.8, zorder=1)
    errors.set_yticks(range(len(groups)), map(_clipped, groups), fontsize=8)
    errors.set(ylim=(len(groups) - 0.4, -0.6), xlabel=f"predicted over measured (%); ±{BAND}% is shaded")
    _tidy(times)
    _tidy(errors)
    return figure


def _clipped(name: str) -> str:
    """Both ends are kept, since names that start alike differ at the end."""
    half = _LONGEST_NAME // 2
    return name if len(name) <= _LONGEST_NAME else f"{name[: half - 1]}…{name[-half:]}"
