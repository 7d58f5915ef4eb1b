"""What the Matplotlib figures share."""

import warnings
from io import BytesIO

from matplotlib.figure import Figure

from npusim.files.writing import SIGNATURE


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
