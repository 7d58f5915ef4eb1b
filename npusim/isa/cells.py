"""Cut memory into cells, so that every view is a set of whole cells.

Two views share a byte exactly when they share a cell. Sync, the checks and L2 then work on a few small integers for
each operand, whatever its size.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable
from itertools import chain, pairwise

import numpy as np

from npusim.isa.views import View

Rectangle = tuple[int, int, int, int]  # first row, end row, first column, end column


class Cells:
    """`of[view]` lists a view's cells, and `sizes[cell]` is a cell's bytes. GM views must be places, not forms."""

    def __init__(self, views: Iterable[View]) -> None:
        self.of: dict[View, tuple[int, ...]] = {}
        self.sizes: list[int] = []
        self.pieces: dict[str, tuple[list[int], list[int]]] = {}  # for each buffer: edges, and the cells between them
        by_address_space: dict[object, list[View]] = defaultdict(list)
        for view in dict.fromkeys(views):
            if view.pattern.width:
                by_address_space[view.tensor if view.space == "gm" else view.space].append(view)
            else:
                self.of[view] = ()
        for group in by_address_space.values():
            if group[0].space != "gm" or not self._cut_grid(group):
                self._cut_runs(group)

    def under(self, run: View) -> tuple[int, ...]:
        """The cells that any run of on-chip bytes touches. They may hold other bytes too."""
        edges, cells = self.pieces.get(run.space, ([], []))
        start = run.address
        return tuple(cells[max(0, bisect_right(edges, start) - 1) : bisect_left(edges, start + run.pattern.width)])

    def _cut_grid(self, views: list[View]) -> bool:
        """Tiles of a matrix: cut at their edges. This costs nothing for each row, but needs one pitch."""
        pitches = {stride for view in views for _, stride in view.pattern.steps}
        if len(pitches) > 1 or any(len(v.pattern.steps) > 1 for v in views):
            return False
        pitch = pitches.pop() if pitches else views[0].tensor.nbytes
        if any(view.pattern.steps and view.pattern.width > pitch for view in views):
            return False
        shapes = [_rectangles(view, pitch) for view in views]
        rectangles = np.fromiter(chain.from_iterable(chain.from_iterable(shapes)), np.int64).reshape(-1, 2, 2)
        (rows, (top, bottom)), (columns, (left, right)) = (_edges(rectangles[:, axis]) for axis in range(2))
        counts = (bottom - top) * (right - left)
        ends, owner = np.cumsum(counts), np.repeat(np.arange(len(counts)), counts)
        row, column = np.divmod(np.arange(len(owner)) - (ends - counts)[owner], (right - left)[owner])
        spots = (row + top[owner]) * len(columns) + column + left[owner]
        spots, firsts, cell_of = np.unique(spots, return_index=True, return_inverse=True)
        order = np.argsort(firsts)  # cells are numbered as the views reach them
        cells = (np.argsort(order) + len(self.sizes)).astype(object)[cell_of].tolist()
        bounds = [0, *ends[np.cumsum(list(map(len, shapes))) - 1].tolist()]
        self.of.update(zip(views, [tuple(cells[a:b]) for a, b in pairwise(bounds)], strict=True))
        row, column = np.divmod(spots[order], len(columns))
        self.sizes += (np.diff(rows)[row] * np.diff(columns)[column]).tolist()
        return True

    def _cut_runs(self, views: list[View]) -> None:
        """Any views: cut at the ends of every run of bytes, and join the pieces that the same views cover."""
        runs = [run_starts(view) for view in views]
        owners = np.repeat(np.arange(len(views)), [len(starts) for starts in runs])
        starts = np.concatenate(runs)
        ends = starts + np.array([view.pattern.width for view in views])[owners]
        edges, at = np.unique(np.concatenate([starts, ends]), return_inverse=True)
        first, last = at[: len(starts)], at[len(starts) :]

        # A piece's signature is the sum of a 64-bit hash of each view that covers it.
        keys, changes = _scramble(owners), np.zeros(len(edges), np.uint64)
        np.add.at(changes, first, keys)
        np.subtract.at(changes, last, keys)
        signatures, cell_of_piece = np.unique(np.cumsum(changes)[:-1], return_inverse=True)

        if views[0].space != "gm":
            self.pieces[views[0].space] = edges.tolist(), (cell_of_piece + len(self.sizes)).tolist()
        lengths = last - first
        pieces = np.arange(lengths.sum()) + np.repeat(first - (np.cumsum(lengths) - lengths), lengths)
        pairs = np.sort(np.repeat(owners, lengths) * len(signatures) + cell_of_piece[pieces])
        owner, cell = np.divmod(pairs[np.diff(pairs, prepend=-1) > 0], len(signatures))
        cells, bounds = (cell + len(self.sizes)).tolist(), np.searchsorted(owner, np.arange(len(views) + 1)).tolist()
        self.of.update((view, tuple(cells[a:b])) for view, (a, b) in zip(views, pairwise(bounds), strict=True))
        self.sizes += np.bincount(cell_of_piece, np.diff(edges)).astype(np.int64).tolist()


def run_starts(view: View) -> np.ndarray:
    """The address of each run of `view.pattern.width` bytes."""
    starts = np.array([view.address], np.int64)
    for count, stride in view.pattern.steps:
        starts = np.add.outer(np.arange(count) * stride, starts).reshape(-1)
    return starts


def _edges(ranges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct ends of some ranges, and the number among them of each range's start and stop."""
    edges, numbers = np.unique(ranges, return_inverse=True)
    return edges, numbers.reshape(ranges.shape).T


def _rectangles(view: View, pitch: int) -> list[Rectangle]:
    row, column = divmod(view.offset, pitch)
    width, steps = view.pattern
    height = steps[0][0] if steps else 1
    if column + width <= pitch:
        return [(row, row + height, column, column + width)]
    whole, rest = divmod(column + width - pitch, pitch)
    parts = [
        (row, row + height, column, pitch),
        (row + 1, row + 1 + whole, 0, pitch),
        (row + 1 + whole, row + 1 + whole + height, 0, rest),
    ]
    return [part for part in parts if part[0] < part[1] and part[2] < part[3]]


def _scramble(numbers: np.ndarray) -> np.ndarray:
    mixed = numbers.astype(np.uint64) + np.uint64(1)
    for odd in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        mixed *= np.uint64(odd)
        mixed ^= mixed >> np.uint64(29)
    return mixed
