"""A model's time by operator, and its kernels under the roofline."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from npusim.hardware import Hardware
from npusim.models.estimate import Phase
from npusim.report import pictures
from npusim.report.roofline import BOUND_COLOURS, plot_roofline
from npusim.report.text import figure


def plot_operators(phases: Mapping[str, Phase], name: str, setting: str, ax: Axes | None) -> Figure:
    if ax is None:
        height = 1.8 + 0.22 * max(len(phase.operators) for phase in phases.values())
        picture = pictures.Picture(figsize=(5 * len(phases), height), layout="constrained")
        picture.suptitle(f"{pictures.label(name, 40)} {pictures.label(setting, 60)}", parse_math=False, wrap=True)
    panels = picture.subplots(1, len(phases), squeeze=False)[0] if ax is None else [ax]
    for axes, (title, phase) in zip(panels, phases.items(), strict=True):
        operators, rows = phase.operators, range(len(phase.operators))
        colours = [BOUND_COLOURS[each.work.bound] for each in operators]
        axes.barh(rows, [each.count * each.time_us / 1000 for each in operators], color=colours)
        floors = [each.count * each.roofline_us / 1000 for each in operators]
        handles: dict[str, Any] = {each.work.bound: Patch(color=c) for each, c in zip(operators, colours, strict=True)}
        (handles["roofline"],) = axes.plot(floors, rows, "k|")
        axes.set_yticks(rows, [each.name for each in operators], size="small")
        axes.set(xlabel="time over all layers (ms)", ylim=(len(rows) - 0.4, -0.6))
        axes.set_title(f"{title}: {figure(phase.time_ms)} ms", loc="left")
        pictures.tidy(axes, "x")
        pictures.legend_below(axes, handles, title="bound by")
    return pictures.figure_of(panels[0])


def plot_kernels(phase: Phase, name: str, chip: Hardware, ax: Axes | None) -> Figure:
    picture = plot_roofline(chip, [replace(each.step, name=each.name) for each in phase.operators if each.step], ax)
    (ax or picture.axes[0]).set_title(name, loc="right")
    return picture
