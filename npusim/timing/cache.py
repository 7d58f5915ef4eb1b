"""L2: least recently used first out, over the lines that the program really touches."""

from collections import OrderedDict, defaultdict
from collections.abc import Iterable
from operator import itemgetter
from typing import NamedTuple

from npusim.isa.cells import Cells
from npusim.isa.layouts import Pattern, round_up
from npusim.isa.views import Tensor, View

ABSENT = -1.0


class CacheLines(NamedTuple):
    """The whole lines round a view: what a miss fetches. `Cells` takes it for a view."""

    tensor: Tensor
    offset: int
    pattern: Pattern
    space: str = "gm"

    @property
    def address(self) -> int:
        return self.offset


def lines_of(place: View, line: int) -> CacheLines:
    """Rows whose pitch is no multiple of a line are taken to start on one, which is right on average."""
    width, steps = place.pattern
    pitch = steps[0][1] if steps else place.tensor.nbytes
    column = place.offset % pitch if width else 0
    if not width or column + width > pitch:
        return CacheLines(place.tensor, place.offset, place.pattern)
    before = column % line
    width = min(round_up(before + width, line), pitch - column + before)
    return CacheLines(place.tensor, place.offset - before, Pattern(width, steps))


class Cache:
    """Reads and writes both allocate. Written data goes to HBM when it is evicted, which is first if there is much.

    It holds cells: sets of bytes that are always touched together. `arrival[cell]` is when the data is there.
    """

    def __init__(self, capacity: int, written_share: float) -> None:
        self.cells: dict[CacheLines, tuple[int, ...]] = {}
        self.sizes: list[int] = []
        self.arrival: list[float] = []
        self._known: dict[Tensor, list[CacheLines]] = defaultdict(list)
        self._room, self._written_room, self._touches = capacity, capacity * written_share, 0
        # The resident cells and when each was last touched, oldest first while `_sorted`.
        self._clean: OrderedDict[int, int] = OrderedDict()
        self._dirty: OrderedDict[int, int] = OrderedDict()
        self._sorted = True

    def add(self, touched: Iterable[CacheLines]) -> None:
        """Give cells to lines that are new. Only their tensors are cut again, and what is resident stays so."""
        new = [lines for lines in dict.fromkeys(touched) if lines not in self.cells]
        old = [lines for tensor in dict.fromkeys(lines.tensor for lines in new) for lines in self._known[tensor]]
        cut, first, before = Cells(old + new), len(self.sizes), self._covered_by(old)  # type: ignore[arg-type]
        self.cells.update((lines, tuple([first + cell for cell in cells])) for lines, cells in cut.of.items())  # type: ignore[misc]
        self.sizes += cut.sizes
        self.arrival += [ABSENT] * len(cut.sizes)
        for lines in new:
            self._known[lines.tensor].append(lines)
        # Cells that the same old lines cover have the same history.
        after = self._covered_by(old)
        for cover, cells in before.items():
            self._replace(cells, after[cover])

    def _covered_by(self, known: list[CacheLines]) -> dict[frozenset[int], list[int]]:
        """The cells of some lines, grouped by which of them cover each."""
        covers: dict[int, list[int]] = defaultdict(list)
        for number, lines in enumerate(known):
            for cell in self.cells[lines]:
                covers[cell].append(number)
        groups: dict[frozenset[int], list[int]] = defaultdict(list)
        for cell, cover in covers.items():
            groups[frozenset(cover)].append(cell)
        return groups

    def _replace(self, old: list[int], new: list[int]) -> None:
        """The same bytes in other cells. Where some have been evicted, no more stay resident than were."""
        resident = [cell for cell in old if self.arrival[cell] >= 0]
        if not resident:
            return
        last = resident[-1]
        queue = self._dirty if last in self._dirty else self._clean
        stamp, spare = queue[last], 0
        for cell in resident:
            spare += self.sizes[cell]
            self._written_room += self.sizes[cell] * (cell in self._dirty)
            del (self._dirty if cell in self._dirty else self._clean)[cell]
        for cell in new:
            if self.sizes[cell] <= spare:
                spare -= self.sizes[cell]
                self._written_room -= self.sizes[cell] * (queue is self._dirty)
                self.arrival[cell], queue[cell] = self.arrival[last], stamp
        self._room += spare
        self._sorted = False

    def touch(self, cells: tuple[int, ...], time: float, write: bool) -> int:
        """Make the cells resident and most recent. Returns the written bytes that this evicts."""
        arrival, clean, dirty = self.arrival, self._clean, self._dirty
        self._touches = stamp = self._touches + 1
        for cell in cells:
            if not write and cell in clean:  # by far the most common
                clean[cell] = stamp
                clean.move_to_end(cell)
                continue
            if arrival[cell] < 0:
                arrival[cell] = time
                self._room -= self.sizes[cell]
            if write and cell not in dirty:
                clean.pop(cell, None)
                self._written_room -= self.sizes[cell]
            queue = dirty if write or cell in dirty else clean
            queue[cell] = stamp
            queue.move_to_end(cell)
        return self._evict() if self._room < 0 else 0

    def _evict(self) -> int:
        if not self._sorted:
            self._clean, self._dirty = (
                OrderedDict(sorted(queue.items(), key=itemgetter(1))) for queue in (self._clean, self._dirty)
            )
            self._sorted = True
        clean, dirty, written_back = self._clean, self._dirty, 0
        while self._room < 0:
            written = bool(dirty) and (
                self._written_room < 0 or not clean or next(iter(dirty.values())) < next(iter(clean.values()))
            )
            cell, _ = (dirty if written else clean).popitem(last=False)
            self.arrival[cell], size = ABSENT, self.sizes[cell]
            self._room += size
            if written:
                self._written_room += size
                written_back += size
        return written_back
