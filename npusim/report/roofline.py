"""The roofline picture: each step's rate against its arithmetic intensity, under the chip's peaks."""

from collections.abc import Sequence
from math import inf
from typing import Any

import numpy as np
from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from npusim.hardware import Hardware
from npusim.report import pictures
from npusim.runner.record import StepResult

_TERA = {"cube": 1, "vector": 1e-3}
_BOUNDS = ("cube", "hbm", "launch", "vector", "l2", "mte2", "mte1", "fix", "mte3", "scalar")
BOUND_COLOURS = {bound: f"C{number}" for number, bound in enumerate(_BOUNDS)} | {"latency": "0.2", "link": "0.75"}
"""Each keeps its colour, so that pictures can be compared."""
_MOST_NAMES = 12
_MAX_NAME = 16
_MARGIN = 2.5


def plot_roofline(chip: Hardware, steps: Sequence[StepResult], ax: Axes | None = None) -> Figure:
    """A step counts its Cube's operations, or its vector unit's if it has no product. Its colour says what bounds it.

    One that moves nothing to or from HBM stands at the right edge, and one that computes nothing in the lower left.
    """
    axes, (memory, slope) = pictures.axes_or_new(ax), _bandwidth(chip)
    units = [next((unit for unit in _TERA if unit in step.rates), None) for step in steps]
    rates, peaks = np.zeros(len(steps)), dict[str, float]()
    for number, (step, unit) in enumerate(zip(steps, units, strict=True)):
        if unit:
            rates[number] = step.rates[unit].achieved * _TERA[unit]
            peak = (step.rates[unit].peak or 0) * _TERA[unit]
            name = f"Cube, {peak:,.0f}" if unit == "cube" else "vector unit"
            peaks[name] = max(peaks.get(name, 0), peak)
    moved = np.array([step.hbm_bytes / step.time_us / 1e6 if step.hbm_bytes else 0 for step in steps])
    intensities = np.divide(rates, moved, out=np.where(rates > 0, inf, 0), where=moved > 0)

    top = max(peaks.values(), default=1)
    known = [*intensities[(intensities > 0) & (intensities < inf)], *(peak / slope for peak in peaks.values())] or [1]
    left, right = min(known) / _MARGIN, max(known) * _MARGIN
    bottom = min([*rates[rates > 0], *peaks.values(), left * slope * _MARGIN]) / _MARGIN
    axes.set(xscale="log", yscale="log", xlim=(left, right), ylim=(bottom, top * _MARGIN))
    roof: dict[str, Any] = {"color": "0.45", "linewidth": 1}
    text: dict[str, Any] = {"color": "0.45", "size": "small", "textcoords": "offset points"}
    axes.plot([left, top / slope], [left * slope, top], **roof)
    axes.annotate(f"{memory}, {slope * 1000:,.0f} GB/s", (0, 1), (4, -2), xycoords="axes fraction", va="top", **text)
    for name, peak in peaks.items():
        axes.plot([peak / slope, right], [peak, peak], linestyle="-" if peak == top else "--", **roof)
        axes.annotate(name, (right, peak), (0, 2), ha="right", **text)

    places = np.column_stack([intensities.clip(left, right), rates.clip(bottom)])
    bounds = np.array([step.bound for step in steps])
    dots: dict[str, Any] = {
        "s": rcParams["lines.markersize"] ** 2 / (1 + len(steps) / 20),
        "zorder": 3,
        "clip_on": False,
    }
    handles = {
        bound: axes.scatter(*places[bounds == bound].T, color=BOUND_COLOURS[bound], **dots)
        for bound in BOUND_COLOURS
        if bound in bounds
    }
    longest = sorted(range(len(steps)), key=lambda number: -steps[number].time_us)
    pictures.name_points(
        axes, places[longest], [pictures.label(steps[number].name, _MAX_NAME) for number in longest[:_MOST_NAMES]]
    )
    pictures.legend_below(axes, handles, title="bound by")
    for axis, span in ((axes.xaxis, right / left), (axes.yaxis, top * _MARGIN / bottom)):
        pictures.number_plainly(axis, (1,) if span > 30 else (1, 3))
    axes.set(xlabel="operations per byte of HBM traffic", ylabel="rate (Top/s)")
    pictures.tidy(axes)
    if ax is None:
        title = pictures.label(chip.name, 40) + " (unmeasured)" * (not chip.measured)
        axes.set_title(title, loc="left", parse_math=False)
    return pictures.figure_of(axes)


def _bandwidth(chip: Hardware) -> tuple[str, float]:
    """What limits traffic to HBM, and its TB/s: HBM itself, or else all the cores' pipes to GM together."""
    if chip.memory.hbm_gbps:
        return "HBM", chip.memory.hbm_gbps / 1000
    widest: dict[tuple[str, bool], float] = {}
    for name, path in chip.paths.items():
        if "gm" in name:
            pipe = path.pipe, "ub" in name and not chip.coupled
            cores = chip.vector_cores if "ub" in name else chip.cube_cores
            widest[pipe] = max(widest.get(pipe, 0), path.bytes_per_cycle * cores)
    return "paths to GM", (sum(widest.values()) or 1) * chip.clock_mhz / chip.memory_cycle / 1e6
