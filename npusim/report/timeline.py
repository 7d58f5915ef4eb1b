"""The timeline picture: one lane for each pipe."""

from base64 import b64encode
from collections.abc import Iterable
from functools import partial
from html import escape
from math import inf

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.legend_handler import HandlerTuple
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from npusim.analysis.metrics import first_issue
from npusim.errors import error
from npusim.report.lanes import PIPE_COLOURS, STALLED, Lane, choose_cores, lanes_of, occupancy
from npusim.report.pictures import Picture, figure_of, label, legend_below, render, size_in_ems
from npusim.report.summary import summarise
from npusim.runner.record import Record

_MOST_BARS = 250
"""With more instructions than this in a lane, it shows the share of time that is busy instead."""
_BINS = 300
_DETAIL_BARS = 100
_HEIGHT = 0.76
_MAX_NAME = 24
_WIDE_EMS = 45
"""Narrower axes have no room to say what each pipe does."""
_NAME_GAP_EMS = 1.6
_NOTEBOOK_DPI = 88
_LAUNCH_HATCH = "///"
_MOSTLY_LAUNCH = 2 / 3
_ROLES = {
    "s": "issues",
    "mte2": "loads",
    "mte1": "feeds the Cube",
    "m": "the Cube",
    "fix": "drains the Cube",
    "v": "vector unit",
    "mte3": "stores",
}


def notebook_html(result: Record) -> str:
    """The summary and the picture."""
    picture = b64encode(render(plot(result), dpi=_NOTEBOOK_DPI)).decode()
    return f'<pre>{escape(summarise(result))}</pre><img alt="timeline" src="data:image/png;base64,{picture}">'


def plot(
    result: Record,
    cores: Iterable[str] | str | None = None,
    window: tuple[float, float] | None = None,
    ax: Axes | None = None,
) -> Figure:
    """The user's axes get the lanes alone. A figure of our own has a title too, and an enlargement if that helps."""
    timing = result.timing
    lanes = lanes_of(timing, choose_cores(timing, cores))
    if window is not None and not (len(window) == 2 and None not in window and -inf < window[0] < window[1] < inf):
        raise error("input", f"a window runs from one cycle to a later one, unlike {window}")
    whole = (0, max(1, result.cycles)) if window is None else window
    axes = [ax] if ax else _own_axes(result, lanes, enlarge=window is None)
    _draw(axes[0], lanes, *whole)
    launching = [(launch.begin, first_issue(launch)) for launch in timing.launches]
    launching = [(begin, start) for begin, start in launching if start - begin > (whole[1] - whole[0]) / _BINS]
    for span in launching:
        axes[0].axvspan(*span, facecolor="none", edgecolor="0.8", hatch=_LAUNCH_HATCH, linewidth=0, zorder=0)
    if len(timing.launches) > 1:
        _mark_launches(axes[0], result, whole)
    axes[-1].set_xlabel("cycles")
    _add_legend(axes[-1], lanes, bool(launching))
    return figure_of(axes[0])


def _own_axes(result: Record, lanes: list[Lane], enlarge: bool) -> list[Axes]:
    crowded = _detail(lanes) if enlarge else None
    detail = crowded or (_after_long_launch(result) if enlarge else None)
    panels, lane_inches = 1 + bool(detail), 0.34 * max(2, len(lanes))
    margin_inches = 1.1 if len(result.steps) == 1 else 2.1  # a chain's step names stand above the lanes
    figure = Picture(figsize=(11, margin_inches + panels * (lane_inches + 0.65)), layout="constrained")
    axes = list(figure.subplots(panels, squeeze=False)[:, 0])
    if detail:
        axes[0].axvspan(*detail, facecolor="none", edgecolor="black", linewidth=1, zorder=5)
        caption = "The whole run: a lane's height is the share of time." if crowded else "The whole run."
        axes[0].set_title(f"{caption} The box is enlarged below.", size="small", loc="left")
        _draw(axes[1], lanes, *detail)
    name = result.steps[0].name if len(result.steps) == 1 else f"{len(result.steps)} steps"
    figures = (
        f"{result.cycles:,} cycles, {result.time_us:,.2f} µs, pipeline efficiency {result.pipeline_efficiency:.0%}"
    )
    chip = label(result.hardware.name, _MAX_NAME) + " (unmeasured)" * (not result.measured)
    figure.suptitle(f"{label(name, _MAX_NAME)} on {chip}: {figures}", x=0.01, ha="left", parse_math=False)
    return axes


def _add_legend(axes: Axes, lanes: list[Lane], has_launch: bool) -> None:
    """Only what the picture holds: the key for busy has the colours of these lanes."""
    swatch = partial(Patch, edgecolor="0.6", linewidth=0.5)
    colours = dict.fromkeys(PIPE_COLOURS[lane.pipe] for lane in lanes)
    keys = {
        "busy": tuple(Patch(facecolor=colour) for colour in colours),
        "stalled": swatch(facecolor=STALLED),
        "idle": swatch(facecolor="white"),
        "launch": swatch(facecolor="white", hatch=_LAUNCH_HATCH) if has_launch else None,
    }
    side_by_side = {tuple: HandlerTuple(ndivide=None, pad=0)}
    legend_below(axes, {name: key for name, key in keys.items() if key}, handler_map=side_by_side)


def _bars_within(lane: Lane, first: float, last: float) -> np.ndarray:
    return np.flatnonzero((lane.end > first) & (lane.start < last))


def _detail(lanes: list[Lane]) -> tuple[float, float] | None:
    """A stretch in the middle of the most crowded lane, if that is too crowded to show its instructions."""
    crowded = max((lane for lane in lanes if lane.pipe != "s"), key=lambda lane: lane.busy.sum(), default=None)
    if crowded is None or crowded.busy.sum() <= _MOST_BARS:
        return None
    starts = crowded.start[crowded.busy]
    return starts[len(starts) // 2], starts[len(starts) // 2 + _DETAIL_BARS]


def _after_long_launch(result: Record) -> tuple[float, float] | None:
    """The kernel's own time, if the launch leaves it little of the picture."""
    started = first_issue(result.timing.launches[0])
    return (started, result.cycles) if _MOSTLY_LAUNCH * result.cycles < started < result.cycles else None


def _draw(axes: Axes, lanes: list[Lane], first: float, last: float) -> None:
    edges, ems = np.linspace(first, last, _BINS + 1), size_in_ems(axes)[0]
    finest = (last - first) / min(_BINS, 3 * ems)
    for row, lane in enumerate(lanes):
        at, colour, floor = _bars_within(lane, first, last), PIPE_COLOURS[lane.pipe], row + _HEIGHT / 2
        if ems > _WIDE_EMS:
            beside = axes.get_yaxis_transform()
            axes.text(1.008, row, _ROLES[lane.pipe], transform=beside, va="center", size="small", color="0.4")
        if row and lanes[row - 1].core != lane.core:
            axes.axhline(row - 0.5, color="0.7", linewidth=0.6)
        if lane.busy[at].sum() > _MOST_BARS:
            busy, stalled = (_HEIGHT * occupancy(lane, edges, state) for state in (True, False))
            axes.stairs(floor - busy - stalled, edges, baseline=floor, fill=True, color=STALLED, linewidth=0)
            axes.stairs(floor - busy, edges, baseline=floor, fill=True, color=colour, linewidth=0)
            continue
        for state, face in ((False, STALLED), (True, colour)):
            some = at[lane.busy[at] == state]
            starts = lane.start[some].clip(first)  # cut here, since the axes would cut off a thin bar at their edge
            widths = lane.end[some].clip(max=last) - starts
            # A white edge tells neighbours apart. A thin bar takes its own colour, lest it vanish between two pixels.
            outlines = ["white" if state and width > finest else face for width in widths]
            bars = list(zip(starts, widths, strict=True))
            axes.broken_barh(
                bars,
                (floor - _HEIGHT, _HEIGHT),
                facecolor=face,
                edgecolor=outlines,
                linewidth=0.5 * state,
                clip_on=False,
            )
    if not lanes:
        axes.text(0.5, 0.5, "No pipe has any work.", transform=axes.transAxes, ha="center", color="0.4")
    axes.set_yticks(range(len(lanes)), [lane.label for lane in lanes], size="small")
    axes.set(xlim=(first, last), ylim=(max(1, len(lanes)) - 0.5, -0.5))
    axes.xaxis.set_major_locator(
        MaxNLocator(max(1, min(9, int(ems / len(f"{last:,.0f}")))), steps=[1, 2, 5, 10], integer=True)
    )
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right", "left"]].set_visible(False)


def _mark_launches(axes: Axes, result: Record, window: tuple[float, float]) -> None:
    """Steps are marked and named as far as there is room, the longest first."""
    ems, names = size_in_ems(axes)[0], dict[float, str]()
    gap = _NAME_GAP_EMS * (window[1] - window[0]) / ems
    steps = zip(result.steps, result.timing.launches, strict=True)
    shown = [(step, launch) for step, launch in steps if window[0] <= launch.begin + launch.cycles / 2 <= window[1]]
    for step, launch in sorted(shown, key=lambda pair: -pair[0].cycles):
        middle = launch.begin + launch.cycles / 2
        if all(abs(middle - other) >= gap for other in names):
            names[middle] = label(step.name, _MAX_NAME if ems > _WIDE_EMS else _MAX_NAME // 2)
    top = axes.secondary_xaxis("top")
    top.set_xticks(list(names), names.values(), size="small", rotation=45, ha="left", parse_math=False)
    top.tick_params(pad=1)
    if len(shown) < ems:
        for _, launch in shown:
            axes.axvline(launch.begin, color="0.3", linewidth=0.6, linestyle=":")
