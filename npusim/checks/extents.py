"""Which bytes a fault concerns."""

from collections.abc import Iterable, Sequence

import numpy as np

from npusim.isa.cells import Cells, run_starts
from npusim.isa.views import View


def common_bytes(views: Sequence[View], without: Iterable[View] = ()) -> str:
    """The bytes that are in all of `views` and in none of `without`, as in `UB bytes 0..8191`."""
    groups = [[view] for view in views] + [list(without)]
    starts = [[run_starts(view) for view in group] for group in groups]
    ends = [
        [at + view.pattern.width for at, view in zip(*pair, strict=True)] for pair in zip(starts, groups, strict=True)
    ]
    edges = np.unique(np.concatenate([at for group in (*starts, *ends) for at in group]))

    def covered(number: int) -> np.ndarray:
        opened, closed = (np.sort(np.concatenate([[], *side[number]])) for side in (starts, ends))
        return np.searchsorted(opened, edges[:-1], "right") > np.searchsorted(closed, edges[:-1], "right")

    pieces = np.flatnonzero(np.logical_and.reduce([*map(covered, range(len(views))), ~covered(-1)]))
    first, end, count = int(edges[pieces[0]]), int(edges[pieces[-1] + 1]), int(np.diff(edges)[pieces].sum())
    span = f"{views[0].space.upper()} bytes {first}..{end - 1}"
    return span if count == end - first else f"{count:,} of {span}"


def bytes_of_cells(view: View, cells: Cells, unwritten: Iterable[int]) -> str:
    """The bytes of a view that were never written: what is left without the views that hold no such cell."""
    missing = set(unwritten)
    others = set(cells.of[view]) - missing
    covering = (v for v, has in cells.of.items() if not others.isdisjoint(has) and missing.isdisjoint(has))
    return common_bytes([view], covering)
