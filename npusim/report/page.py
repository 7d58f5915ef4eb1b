"""One self-contained HTML report, drawn with Plotly."""

import linecache
from collections import defaultdict
from functools import cache
from html import escape
from math import ceil

import numpy as np
import plotly.graph_objects as go

from npusim.analysis import metrics
from npusim.analysis.explanation import Explanation
from npusim.isa.instruction import Instruction
from npusim.report.explanation import explanation_text
from npusim.report.lanes import PIPE_COLOURS, STALLED, Lane, choose_cores, lanes_of
from npusim.report.summary import summarise, title
from npusim.report.trace import operands
from npusim.runner.record import Record

MOST_BARS = 40_000
"""A browser slows down beyond this, so the timeline of a longer run shows its start."""
_PRESSURE_POINTS = 1500
_LAUNCH_SHADE = {"type": "rect", "yref": "paper", "y0": 0, "y1": 1, "layer": "below", "line_width": 0}
_LAUNCH_SHADE |= {"fillcolor": "#F6F1E7", "label": {"text": "launch", "font_color": "#777"}}
_CONFIG = {"displaylogo": False, "showSendToCloud": False}
_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data: blob:; "
    "form-action 'none'; base-uri 'none'"
)
"""The page holds the kernel's source, so the browser is told to let it neither fetch nor post anything."""
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 1200px; margin: 2em auto; padding: 0 1em; color: #222 }
pre { background: #f6f6f6; padding: 1em; overflow-x: auto; font-size: 13px }
h2 { margin: 1.5em 0 0 } p { margin: .3em 0 }
"""


def page(why: Explanation) -> str:
    result = why.record
    lanes = [
        lane
        for lane in lanes_of(result.timing, choose_cores(result.timing))
        if lane.pipe != "s" or lane.busy.size < 2000
    ]
    ends = np.sort(np.concatenate([lane.end for lane in lanes] or [np.zeros(1)]))
    until = float(ends[MOST_BARS]) if len(ends) > MOST_BARS else result.cycles
    shown = "" if until == result.cycles else f" It shows the first {until:,.0f} of {result.cycles:,} cycles."
    charts = {
        "timeline": (
            "Timeline",
            f"Colour is busy, and grey is stalled. Drag to zoom, and point at a bar for its line.{shown}",
            _timeline(result, lanes, until),
        ),
        "pressure": (
            "Buffer pressure",
            "The share of each buffer that holds data still to be read.",
            _pressure(result),
        ),
        "roofline": ("Roofline", "The cycles that each resource needs at its peak rate.", _roofline(why)),
    }
    parts = [f"<h1>{escape(title(result))}</h1>", f"<p>{escape(why.bottleneck)}</p>"]
    for name, (heading, caption, figure) in charts.items():
        figure.update_layout(template="plotly_white", margin={"t": 30, "b": 40, "l": 10, "r": 10})
        chart = figure.to_html(full_html=False, include_plotlyjs=name == "timeline", div_id=name, config=_CONFIG)
        parts += [f"<h2>{heading}</h2>", f"<p>{caption}</p>", chart]
    for heading, text in (("Where the cycles go", explanation_text(why)), ("Summary", summarise(result))):
        parts += [f"<h2>{heading}</h2>", f"<pre>{escape(text)}</pre>"]
    head = f'<meta charset="utf-8"><meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
    head += f"<title>{escape(title(result))}</title><style>{_STYLE}</style>"
    return f'<!doctype html>\n<html lang="en"><head>{head}</head><body>\n' + "\n".join(parts) + "\n</body></html>\n"


def _timeline(result: Record, lanes: list[Lane], until: float) -> go.Figure:
    """One trace of thick lines for each source line of a lane, since a browser draws that far quicker than bars."""
    figure, hover = go.Figure(), cache(_hover_text)
    for row, lane in enumerate(lanes):
        bars: dict[tuple[bool, str], list[int]] = defaultdict(list)
        for bar in np.flatnonzero(lane.end <= until).tolist():
            busy = bool(lane.busy[bar])
            bars[busy, hover(lane.instruction[bar], lane.pipe, busy)].append(bar)
        for (busy, text), at in sorted(bars.items()):
            start, end = lane.start[at], lane.end[at]
            # Each stops just short, so that neighbours can be told apart.
            x = np.column_stack([start, (start + end) / 2, end - (end - start) / 50, np.full(len(start), np.nan)])
            figure.add_scatter(
                x=x.ravel(),
                y=np.full(x.size, row, np.int8),
                mode="lines",
                line={"width": 22, "color": PIPE_COLOURS[lane.pipe] if busy else STALLED, "simplify": False},
                hovertext=text,
                hoverinfo="text",
            )
    spans = [(launch.begin, metrics.first_issue(launch)) for launch in result.timing.launches]
    figure.update_layout(shapes=[{"x0": begin, "x1": end, **_LAUNCH_SHADE} for begin, end in spans if begin < end])
    figure.update_layout(height=110 + 34 * len(lanes), showlegend=False, hovermode="closest", hoverdistance=200)
    figure.update_xaxes(title="cycles", range=[0, max(1, until)], tickformat=",.0f")
    names = [lane.label for lane in lanes]
    figure.update_yaxes(tickvals=list(range(len(lanes))), ticktext=names, range=[len(lanes) - 0.5, -0.5])
    return figure.update_yaxes(fixedrange=True, zeroline=False, showgrid=False)


def _hover_text(each: Instruction, pipe: str, busy: bool) -> str:
    what = f"{'' if busy else 'stalled at '}{'issuing ' * (pipe != each.pipe)}{each.name} {operands(each)}"
    lines = [what, str(each.site), linecache.getline(*each.site).strip()[:120]]
    return "<br>".join(escape(line, quote=False) for line in lines)


def _pressure(result: Record) -> go.Figure:
    timing, curves = result.timing, dict[tuple[str, str], list[tuple[np.ndarray, np.ndarray]]]()
    for core in choose_cores(timing):
        for launch in (launch for launch in timing.launches if core in launch.cores):
            for space, curve in metrics.buffer_pressure(launch, core).items():
                curves.setdefault((str(core), space), []).append(curve)
    figure = go.Figure()
    for (core_name, space), parts in curves.items():
        times, live = map(np.concatenate, zip(*parts, strict=True))
        firsts = np.arange(0, len(times), ceil(len(times) / _PRESSURE_POINTS))
        share = np.maximum.reduceat(live, firsts) / result.hardware.buffers[space]  # type: ignore[index]
        figure.add_scatter(
            x=times[firsts],
            y=share,
            name=f"{core_name} {space.upper()}",
            mode="lines",
            line={"shape": "hv", "width": 1.2},
        )
    figure.update_xaxes(title="cycles", range=[0, max(1, result.cycles)], tickformat=",.0f")
    return figure.update_yaxes(tickformat=".0%", range=[0, 1.03]).update_layout(height=280, showlegend=True)


def _roofline(why: Explanation) -> go.Figure:
    roofs = why.roofline
    bars = {"Cube": roofs.cube, "Vector": roofs.vector, "L2": roofs.l2, "HBM": roofs.hbm}
    bars = {name: cycles for name, cycles in bars.items() if cycles}
    bars |= {"data dependences": why.dependence_bound, "this run": why.record.cycles}
    colours = [PIPE_COLOURS["mte2"]] * (len(bars) - 1) + [PIPE_COLOURS["m"]]
    chart = go.Bar(x=list(bars.values()), y=list(bars), orientation="h", marker_color=colours, texttemplate="%{x:,.0f}")
    figure = go.Figure(chart).update_layout(height=110 + 34 * len(bars))
    return figure.update_xaxes(title="cycles", tickformat=",.0f").update_yaxes(autorange="reversed")
