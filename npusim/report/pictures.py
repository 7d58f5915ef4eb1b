"""What the Matplotlib figures share."""

import warnings
from collections.abc import Mapping, Sequence
from io import BytesIO
from typing import Any

import numpy as np
from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter
from matplotlib.transforms import Bbox, ScaledTranslation

from npusim.files.writing import SIGNATURE

_LETTER = 0.6
"""The usual width of a letter, in ems."""
_DOT = 0.25
"""The radius of a marker, in ems."""
_SMALL = 0.833
"""Matplotlib's size `small`, in ems."""


class Picture(Figure):
    def _repr_png_(self) -> bytes:
        """A notebook shows a plain Figure only once pyplot has drawn something."""
        return render(self)


def axes_or_new(axes: Axes | None) -> Axes:
    """The user's axes, or those of a new figure in the size and style that rcParams give."""
    return Picture(layout="constrained").subplots() if axes is None else axes


def figure_of(axes: Axes) -> Figure:
    return axes.figure.figure  # the first may be a subfigure


def size_in_ems(axes: Axes) -> tuple[float, float]:
    """The width and height that axes are likely to keep once their labels are laid out."""
    width, height = np.array(axes.bbox.size) * 72 / axes.figure.dpi / rcParams["font.size"]
    return max(width - 4, width / 2), max(height - 4, height / 2)


def legend_below(axes: Axes, handles: Mapping[str, Any], **options: Any) -> None:
    """Under the x axis's label, where it hides nothing, in as many columns as fit."""
    column = _SMALL * (2.7 + _LETTER * sum(map(len, handles)) / len(handles))
    columns = min(len(handles), max(1, int((size_in_ems(axes)[0] + 6) / column)))
    style: dict[str, Any] = {
        "frameon": False,
        "fontsize": "small",
        "title_fontsize": "small",
        "borderaxespad": 0,
        "borderpad": 0,
    }
    style |= {"handlelength": 1.2, "handletextpad": 0.5, "columnspacing": 1, **options}
    slanted = [len(text.get_text()) for text in axes.get_xticklabels() if text.get_rotation()]
    drop = (3.8 + _LETTER / 2 * max(slanted, default=0)) * rcParams["font.size"] / 72
    anchor = axes.transAxes + ScaledTranslation(0, -drop, figure_of(axes).dpi_scale_trans)
    style |= {"bbox_to_anchor": (0.5, 0), "bbox_transform": anchor}
    axes.legend(handles.values(), handles.keys(), loc="upper center", ncols=columns, **style)


def name_points(axes: Axes, places: np.ndarray, names: Sequence[str]) -> None:
    """Names the first of `places`, each at a corner where it covers no point and no earlier name, if it has one."""
    axes.autoscale_view()
    size = np.array(size_in_ems(axes))
    points = (axes.transScale + axes.transLimits).transform(places) * size
    taken = [Bbox.from_bounds(x - _DOT, y - _DOT, 2 * _DOT, 2 * _DOT) for x, y in points]
    gap = 1.1 * _DOT
    for place, (x, y), name in zip(places, points, names, strict=False):
        width = _SMALL * _LETTER * len(name)
        for across, up in ((1, 1), (-1, 1), (1, -1), (-1, -1)):
            box = Bbox([[x + across * gap, y + up * gap], [x + across * (gap + width), y + up * (gap + 1)]])
            if box.xmin >= 0 and box.xmax <= size[0] and box.ymin >= 0 and not box.count_overlaps(taken):
                taken.append(box)
                offset = np.array([across, up]) * gap * rcParams["font.size"]
                corner: dict[str, Any] = {"ha": "left" if across > 0 else "right", "va": "bottom" if up > 0 else "top"}
                axes.annotate(name, place, offset, textcoords="offset points", size="small", parse_math=False, **corner)
                break


def number_plainly(axis: Any, multiples: Sequence[int]) -> None:
    """Numbers a logarithmic axis at these multiples of each power of ten."""
    axis.set_major_locator(LogLocator(subs=multiples))
    axis.set_major_formatter(StrMethodFormatter("{x:,.10g}"))
    axis.set_minor_formatter(NullFormatter())


def tidy(axes: Axes, grid: Any = "both") -> None:
    axes.grid(alpha=0.25, axis=grid)
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)


def render(figure: Figure, kind: str = "png", dpi: float | None = None) -> bytes:
    """The contents of a picture file. A character that the font lacks is drawn as a box, without a warning."""
    picture = BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"Glyph \d+ .*missing from")
        figure.savefig(picture, format=kind, dpi=dpi, metadata={"Creator": SIGNATURE})
    return picture.getvalue()


def label(text: str, most: int) -> str:
    """A user's text, short enough to leave room for the axes."""
    return text if len(text) <= most else text[: most - 1] + "…"
