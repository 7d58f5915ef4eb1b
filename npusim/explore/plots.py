"""The picture of a validation."""

from matplotlib import rc_context
from matplotlib.figure import Figure

from npusim.errors import counted
from npusim.explore.accuracy.scoring import Scores
from npusim.report.lanes import PIPE_COLOURS
from npusim.report.pictures import number_plainly, tidy

BAND = 5
"""Per cent either way that is shaded."""

_LONGEST_NAME = 40


@rc_context({"text.parse_math": False})  # a $ in a user's name stays a $
def plot_scores(scores: Scores) -> Figure:
    """A colour for each set. Partial rows are hollow."""
    groups = list(dict.fromkeys(each.row.group for each in scores.scored))
    sets = list(dict.fromkeys(each.row.set for each in scores.scored))
    colours = [PIPE_COLOURS[pipe] for pipe in ("mte2", "m", "v", "fix", "mte3", "s", "mte1")]
    figure = Figure(figsize=(12, min(40, max(5, 1 + 0.2 * len(groups)))), dpi=120, layout="constrained")
    times, errors = figure.subplots(1, 2)
    for kind, summary in sorted(scores.by(lambda each: each.kind).items()):
        members = [each for each in scores.scored if each.kind == kind]
        colour = colours[sets.index(members[0].row.set) % len(colours)]
        style = {"ls": "", "marker": "o", "ms": 4.5, "mec": colour}
        style["mfc"] = colour if members[0].row.complete else "none"
        label = f"{_clipped(kind)}: {counted(summary.rows, 'row')}, groups off by {summary.group_mean:.1%}"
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
        number_plainly(axis, multiples)
    times.tick_params(labelsize=8)
    times.legend(loc="upper left", frameon=False, fontsize=8)
    errors.axvspan(-BAND, BAND, color="0.92", zorder=0)
    errors.axvline(0, color="0.6", lw=0.8, zorder=1)
    errors.set_yticks(range(len(groups)), map(_clipped, groups), fontsize=8)
    errors.set(ylim=(len(groups) - 0.4, -0.6), xlabel=f"predicted over measured (%); ±{BAND}% is shaded")
    tidy(times)
    tidy(errors)
    return figure


def _clipped(name: str) -> str:
    """Both ends are kept, since names that start alike differ at the end."""
    half = _LONGEST_NAME // 2
    return name if len(name) <= _LONGEST_NAME else f"{name[: half - 1]}…{name[-half:]}"
