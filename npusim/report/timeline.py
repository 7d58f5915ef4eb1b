"""The timeline picture: one lane for each pipe."""

from base64 import b64encode
from collections.abc import Iterable
from functools import partial
from html import escape

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.legend_handler import HandlerTuple
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from npusim.analysis.metrics import first_issue
from npusim.errors import error
from npusim.report.lanes import PIPE_COLOURS, STALLED, Lane, choose_cores, lanes_of, occupancy
from npusim.report.pictures import label, render
from npusim.report.summary import summarise
from npusim.runner.record import Record

_MOST_BARS = 250
"""With more instructions than this in a lane, it shows the share of time that is busy instead."""
_BINS = 300
_DETAIL_BARS = 100
_HEIGHT = 0.76
_MAX_NAME = 24
_MOST_MARKED_STEPS = 40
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


class _Timeline(Figure):
    def _repr_png_(self) -> bytes:
        """A notebook shows a plain Figure only once pyplot has drawn something."""
        return render(self)


def notebook_html(result: Record) -> str:
    """The summary and the picture."""
    picture = b64encode(render(plot(result), dpi=_NOTEBOOK_DPI)).decode()
    return f'<pre>{escape(summarise(result))}</pre><img alt="timeline" src="data:image/png;base64,{picture}">'


def plot(result: Record, cores: Iterable[str] | str | None = None, window: tuple[float, float] | None = None) -> Figure:
    timing = result.timing
    lanes = lanes_of(timing, choose_cores(timing, cores))
    if window is not None and not window[0] < window[1]:
        raise error("input", f"a window runs from one cycle to a later one, unlike {window}")
    whole = window or (0, max(1, result.cycles))
    crowded = None if window else _detail(lanes)
    detail = crowded or (None if window else _after_long_launch(result))
    panels, lane_inches = 1 + bool(detail), 0.34 * max(2, len(lanes))
    margin_inches = 1.1 if len(timing.launches) == 1 else 2.1  # a chain's step names stand above the lanes
    figure = _Timeline(figsize=(11, margin_inches + panels * (lane_inches + 0.65)), layout="constrained")
    axes = figure.subplots(panels, squeeze=False)[:, 0]
    _draw(axes[0], lanes, *whole)
    if detail:
        axes[0].axvspan(*detail, facecolor="none", edgecolor="black", linewidth=1, zorder=5)
        caption = "The whole run: a lane's height is the share of time." if crowded else "The whole run."
        axes[0].set_title(f"{caption} The box is enlarged below.", size=9, loc="left")
        _draw(axes[1], lanes, *detail)
    launching = [(launch.begin, first_issue(launch)) for launch in timing.launches]
    launching = [(begin, start) for begin, start in launching if start - begin > (whole[1] - whole[0]) / _BINS]
    for span in launching:
        axes[0].axvspan(*span, facecolor="none", edgecolor="0.8", hatch=_LAUNCH_HATCH, linewidth=0)
    if len(timing.launches) > 1:
        _mark_launches(axes[0], result, whole)
    axes[-1].set_xlabel("cycles")
    name = result.steps[0].name if len(result.steps) == 1 else f"{len(result.steps)} steps"
    figures = (
        f"{result.cycles:,} cycles, {result.time_us:,.2f} µs, pipeline efficiency {result.pipeline_efficiency:.0%}"
    )
    chip = label(result.hardware.name, _MAX_NAME) + " (unmeasured)" * (not result.measured)
    figure.suptitle(f"{label(name, _MAX_NAME)} on {chip}: {figures}", x=0.01, ha="left", size=12, parse_math=False)
    _add_legend(figure, lanes, bool(launching))
    return figure


def _add_legend(figure: Figure, lanes: list[Lane], has_launch: bool) -> None:
    """Only what the picture holds: the key for busy has the colours of these lanes."""
    swatch = partial(Patch, edgecolor="0.6", linewidth=0.5)
    colours = dict.fromkeys(PIPE_COLOURS[lane.pipe] for lane in lanes)
    keys = {
        "busy": tuple(Patch(facecolor=colour) for colour in colours),
        "stalled": swatch(facecolor=STALLED),
        "idle": swatch(facecolor="white"),
        "launch": swatch(facecolor="white", hatch=_LAUNCH_HATCH) if has_launch else None,
    }
    labels, handles = zip(*(key for key in keys.items() if key[1]), strict=True)
    side_by_side = {tuple: HandlerTuple(ndivide=None, pad=0)}
    figure.legend(
        handles, labels, handler_map=side_by_side, loc="outside lower right", ncols=4, frameon=False, fontsize=9
    )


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
    edges = np.linspace(first, last, _BINS + 1)
    for row, lane in enumerate(lanes):
        at, colour, floor = _bars_within(lane, first, last), PIPE_COLOURS[lane.pipe], row + _HEIGHT / 2
        axes.text(1.008, row, _ROLES[lane.pipe], transform=axes.get_yaxis_transform(), va="center", size=8, color="0.4")
        if row and lanes[row - 1].core != lane.core:
            axes.axhline(row - 0.5, color="0.7", linewidth=0.6)
        if lane.busy[at].sum() > _MOST_BARS:
            busy, stalled = (_HEIGHT * occupancy(lane, edges, state) for state in (True, False))
            axes.stairs(floor - busy - stalled, edges, baseline=floor, fill=True, color=STALLED, linewidth=0)
            axes.stairs(floor - busy, edges, baseline=floor, fill=True, color=colour, linewidth=0)
            continue
        for state, face in ((False, STALLED), (True, colour)):
            some = at[lane.busy[at] == state]
            widths = lane.end[some] - lane.start[some]
            # A white edge tells neighbours apart. A thin bar takes its own colour, lest it vanish between two pixels.
            outlines = ["white" if state and width > (last - first) / _BINS else face for width in widths]
            bars = list(zip(lane.start[some], widths, strict=True))
            axes.broken_barh(
                bars, (floor - _HEIGHT, _HEIGHT), facecolor=face, edgecolor=outlines, linewidth=0.5 * state
            )
    if not lanes:
        axes.text(0.5, 0.5, "No pipe has any work.", transform=axes.transAxes, ha="center", color="0.4")
    axes.set_yticks(range(len(lanes)), [lane.label for lane in lanes], size=9)
    axes.set(xlim=(first, last), ylim=(max(1, len(lanes)) - 0.5, -0.5))
    axes.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right", "left"]].set_visible(False)


def _mark_launches(axes: Axes, result: Record, window: tuple[float, float]) -> None:
    """A long chain has only some of its steps marked."""
    steps = zip(result.steps, result.timing.launches, strict=True)
    shown = [(step, launch) for step, launch in steps if window[0] <= launch.begin + launch.cycles / 2 <= window[1]]
    shown = shown[:: len(shown) // _MOST_MARKED_STEPS + 1]
    for _, launch in shown:
        axes.axvline(launch.begin, color="0.3", linewidth=0.6, linestyle=":")
    middles = [launch.begin + launch.cycles / 2 for _, launch in shown]
    names = [label(step.name, _MAX_NAME) for step, _ in shown]
    axes.secondary_xaxis("top").set_xticks(middles, names, size=8, rotation=30, ha="left", parse_math=False)
