"""The pictures of a sweep's rows: lines or bars, a heat map, and a Pareto front."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from math import inf, nan
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from npusim.isa.layouts import ceil_div
from npusim.report import pictures
from npusim.report.text import as_text, figure

MAX_NAMED_LINES = 10
MAX_TICKS = 12
MAX_LABEL = 48
LOG_SPAN = 8
"""Values that span this factor or more get a logarithmic axis."""

Rows = Sequence[dict[str, Any]]
Column = tuple[str, str]
"""Its key and its label."""

_plain_text = rc_context({"text.parse_math": False})  # a $ in a user's value stays a $


@_plain_text
def plot_lines(rows: Rows, over: list[str], name: str, column: Column, ax: Axes | None) -> Figure:
    """A cross on the x axis marks a point that failed."""
    keys = [*over, *["file"] * ("file" in rows[0])] or ["status"]
    key = max(over or keys, key=lambda each: len(_distinct(rows, each)))
    values = _distinct(rows, key)
    numeric = all(type(value) in (int, float) and abs(value) < inf for value in values)
    places = values if numeric else list(range(len(values)))
    lines: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for row in rows:
        label = ", ".join(f"{_short(other)} = {_label(row[other])}" for other in keys if other != key)
        lines[label].append((places[values.index(row[key])], _value(row, column)))

    axes = pictures.axes_or_new(ax)
    lowest = sorted(lines, key=lambda label: min((y for _, y in lines[label] if y == y), default=inf))
    named = lowest[:MAX_NAMED_LINES]
    handles: dict[str, Any] = {}
    drawn: Any
    for number, (label, line) in enumerate(lines.items()):
        style: dict[str, Any] = {} if label in named else {"color": "0.85", "zorder": 1}
        if numeric:
            # A curve that runs along earlier ones is dashed, with hollow and larger marks, so that they show through.
            below = sum(_coincide(line, lines[other]) for other in list(lines)[:number] if {other, label} <= {*named})
            if below:
                style = {"dashes": (3, 3 * below), "markersize": 6 + 3.5 * below, "markerfacecolor": "none"}
            (drawn,) = axes.plot(*zip(*sorted(line), strict=True), marker="o", **style)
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
            axes.scatter(failed, foot, marker="x", color=colour, transform=axes.get_xaxis_transform(), clip_on=False)
    if any(row["status"] != "ok" for row in rows):
        handles["failed"] = axes.scatter([], [], marker="x", color="0.3")

    if numeric and _is_wide(places) and not _is_even(places):
        axes.set_xscale("log")
    if not numeric or len(places) <= MAX_TICKS:
        _name_ticks(axes, places, values)
        if not numeric:
            axes.set_xlim(-0.6, len(places) - 0.4)
    elif axes.get_xscale() == "log":
        pictures.number_plainly(axes.xaxis, (1,))
    if numeric and _is_wide([y for line in lines.values() for _, y in line if y == y]):
        axes.set_yscale("log")
        pictures.number_plainly(axes.yaxis, (1, 2, 5))
    else:
        axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
    axes.set(xlabel=key, ylabel=column[1])
    if handles:
        title = f"the lowest {len(named)} of {len(lines)}" if len(lines) > len(named) else None
        pictures.legend_below(axes, handles, title=title)
    pictures.tidy(axes, "both" if numeric else "y")
    return _titled(axes, rows, name, ax)


@_plain_text
def plot_heatmap(rows: Rows, over: list[str], name: str, column: Column, ax: Axes | None) -> Figure:
    """The first key runs upwards. A cell shows its value if there is room, and a cross if its point failed."""
    down, across = (_distinct(rows, key) for key in over)
    cells = np.full((len(down), len(across)), nan)
    for row in rows:
        cells[down.index(row[over[0]]), across.index(row[over[1]])] = _value(row, column)
    axes = pictures.axes_or_new(ax)
    image = axes.imshow(cells, origin="lower", aspect="auto")
    axes.figure.colorbar(image, ax=axes, label=column[1], format="{x:,.10g}")
    texts = {place: figure(value) if value == value else "×" for place, value in np.ndenumerate(cells)}
    width, height = pictures.size_in_ems(axes)
    roomy = 0.65 * max(map(len, texts.values())) * len(across) < width and 1.3 * len(down) < height
    for (y, x), text in texts.items():
        if text == "×":
            axes.text(x, y, text, ha="center", va="center")
        elif roomy:
            is_dark = np.dot(image.to_rgba(np.array([cells[y, x]]))[0][:3], (0.3, 0.59, 0.11)) < 0.5
            axes.text(x, y, text, ha="center", va="center", size="small", color="white" if is_dark else "black")
    _name_ticks(axes, range(len(across)), across)
    step = ceil_div(len(down), max(1, int(height / 1.5)))
    axes.set_yticks(range(0, len(down), step), [_label(value) for value in down[::step]])
    axes.set(xlabel=over[1], ylabel=over[0])
    axes.grid(visible=False)
    return _titled(axes, rows, name, ax)


@_plain_text
def plot_front(
    rows: Rows, over: list[str], name: str, x: Column, y: Column, more_x_is_better: bool, ax: Axes | None
) -> Figure:
    """Points off the front are hollow. Those on it are named by their swept values, as far as there is room."""
    axes, handles, fronts = pictures.axes_or_new(ax), dict[str, Any](), []
    shown = [row for row in rows if not np.isnan([_value(row, x), _value(row, y)]).any()]
    for file in dict.fromkeys(row.get("file") for row in shown):
        own = sorted((row for row in shown if row.get("file") == file), key=lambda row: row[x[0]])
        front, rest = ([row for row in own if row["pareto"] == on] for on in (True, False))
        (line,) = axes.plot(
            *_places(front, x, y), marker="o", drawstyle="steps-pre" if more_x_is_better else "steps-post"
        )
        (beaten,) = axes.plot(*_places(rest, x, y), ls="", marker="o", mfc="none", color=line.get_color(), alpha=0.45)
        handles |= {_label(Path(file).name): line} if file else {"on the front": line, "beaten": beaten}
        fronts += front
    for axis, set_scale, column in ((axes.xaxis, axes.set_xscale, x), (axes.yaxis, axes.set_yscale, y)):
        if _is_wide([row[column[0]] for row in shown]):
            set_scale("log")
            pictures.number_plainly(axis, (1, 2, 5))
        else:
            axis.set_major_formatter("{x:,.10g}")
    axes.set(xlabel=x[1], ylabel=y[1])
    axes.margins(0.1)
    varied = [key for key in over if len(_distinct(rows, key)) > 1]
    if varied and fronts:
        names = [", ".join(_label(row[key]) for key in varied) for row in fronts]
        pictures.name_points(axes, np.column_stack(_places(fronts, x, y)), names)
    if handles:
        pictures.legend_below(axes, handles, title=f"named by {', '.join(map(_short, varied))}" if varied else None)
    pictures.tidy(axes)
    return _titled(axes, rows, name, ax)


def _coincide(one: list[tuple[float, float]], other: list[tuple[float, float]]) -> bool:
    """Whether two curves share a stretch, or their only point, to within 1%."""
    heights = dict(other)
    return sum(abs(y - heights.get(x, nan)) <= 0.01 * abs(y) for x, y in one) >= min(2, len(one))


def _places(rows: Rows, x: Column, y: Column) -> tuple[list[float], list[float]]:
    return [row[x[0]] for row in rows], [row[y[0]] for row in rows]


def _value(row: dict[str, Any], column: Column) -> float:
    return row[column[0]] if row["status"] == "ok" and row[column[0]] is not None else nan


def _distinct(rows: Rows, key: str) -> list[Any]:
    return list({as_text(row[key]): row[key] for row in rows}.values())


def _name_ticks(axes: Axes, places: Sequence[float], values: list[Any]) -> None:
    width = pictures.size_in_ems(axes)[0]
    step = ceil_div(len(places), max(1, int(width / 2.5)))
    labels = [_label(value) for value in values[::step]]
    crowded = 0.65 * (1 + max(map(len, labels))) * len(labels) > width
    slant: dict[str, Any] = {"rotation": 30, "ha": "right"} if crowded else {}
    axes.set_xticks(places[::step], labels, **slant)
    axes.set_xticks([], minor=True)


def _titled(axes: Axes, rows: Rows, name: str, given: Axes | None) -> Figure:
    """A figure of our own says what it shows, and how far to trust it. In the user's axes that is the caption's job."""
    if given is None:
        timed = [row for row in rows if row["status"] == "ok"]
        unmeasured = sum(not row["measured"] for row in timed)
        checks = [row["checked"] for row in timed]
        caveats = [f"{unmeasured} of {len(timed)} on unmeasured chips"] * bool(unmeasured)
        caveats += ["values not checked"] * any(not each or not each["outputs"] or each["unchecked"] for each in checks)
        heading = "" if "file" in rows[0] and name == rows[0]["file"] != rows[-1]["file"] else _label(Path(name).name)
        axes.set_title("\n".join(filter(None, [heading, "; ".join(caveats)])), loc="left", size="medium")
    return pictures.figure_of(axes)


def _is_wide(values: list[float]) -> bool:
    return bool(values) and 0 < LOG_SPAN * min(values) <= max(values)


def _is_even(values: list[float]) -> bool:
    return len({after - before for before, after in pairwise(sorted(values))}) == 1


def _short(key: str) -> str:
    return key.removeprefix("params.").removeprefix("hardware.")


def _label(value: Any) -> str:
    return pictures.label(as_text(value) or "default", MAX_LABEL)
