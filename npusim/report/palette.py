"""Colours that readers with any common colour blindness can tell apart (Okabe and Ito's)."""

PIPE_COLOURS = {
    "s": "#333333",
    "mte2": "#0072B2",
    "mte1": "#56B4E9",
    "m": "#D55E00",
    "fix": "#CC79A7",
    "v": "#009E73",
    "mte3": "#E69F00",
}
STALLED = "#DDDDDD"
