"""Lane masks, which choose the same lanes of every repeat."""

from math import prod

import numpy as np

from npusim.isa.views import View

Lanes = int | tuple[int, ...]
"""The first so many lanes, or a 0 or 1 for each. Lanes past the last bit are off."""
Index = tuple[slice, ...]


def active(view: View, lanes: Lanes) -> np.ndarray:
    """Which elements of a repeat take part. The view's first axis counts repeats."""
    size = prod(view.shape[1:])
    chosen = range(lanes) if isinstance(lanes, int) else np.flatnonzero(lanes)
    return np.isin(np.arange(size), chosen).reshape(view.shape[1:])


def pieces(chosen: np.ndarray) -> list[Index]:
    """Indices that cut exactly these elements out of every repeat."""
    if chosen.ndim == 1:
        return [(slice(None), part) for part in _slices(chosen)]
    blocks_with = {row.tobytes(): (chosen == row).all(axis=1) for row in chosen}
    return [
        (slice(None), blocks, part)
        for row, alike in blocks_with.items()
        for blocks in _slices(alike)
        for part in _slices(np.frombuffer(row, bool))
    ]


def _slices(chosen: np.ndarray) -> list[slice]:
    """Runs of evenly spaced positions."""
    found: list[slice] = []
    for position in np.flatnonzero(chosen).tolist():
        last = found[-1] if found else None
        if last and last.step in (None, step := position - last.stop + 1):
            found[-1] = slice(last.start, position + 1, step)
        else:
            found.append(slice(position, position + 1))
    return found
