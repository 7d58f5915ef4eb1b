"""L2: least recently used first out, over the lines that the program really touches."""

from collections import OrderedDict, defaultdict
from collections.abc import Iterable
from operator import itemgetter
from typing import NamedTuple

from npusim.isa.cells import Cells
from npusim.isa.layouts import Pattern, round_up
from npusim.isa.views import Tensor, View

ABSENT = -1.0
Tile = tuple[int, ...]
"""The cells of one transfer."""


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
    Between evictions, a tile that is touched again costs one look-up, however many cells it has.

    A `steady` cache is that of a long job, where as much is written back as is written. So a launch pays for its own
    output at once, in place of the earlier output that it really evicts.
    """

    def __init__(self, capacity: int, written_share: float, steady: bool = False) -> None:
        self._steady = steady
        self.cells: dict[CacheLines, Tile] = {}
        self.sizes: list[int] = []
        self.arrival: list[float] = []
        self._known: dict[Tensor, list[CacheLines]] = defaultdict(list)
        self._room, self._written_room, self._touches = capacity, capacity * written_share, 0
        self._landed: dict[Tile, float] = {}  # tiles known to be resident, and when the last of each arrives
        self._written: set[Tile] = set()  # likewise, those known to be dirty
        self._recent: dict[Tile, int] = {}  # touches that the queues have yet to learn of
        # The resident cells and when each was last touched, oldest first while `_sorted`.
        self._clean: OrderedDict[int, int] = OrderedDict()
        self._dirty: OrderedDict[int, int] = OrderedDict()
        self._sorted = True

    def add(self, touched: Iterable[CacheLines]) -> None:
        """Give cells to lines that are new. Only their tensors are cut again, and what is resident stays so."""
        self._catch_up()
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

    def look_up(self, tile: Tile) -> tuple[int, float]:
        """The bytes that are missing, and when the others have all arrived."""
        if (ready := self._landed.get(tile)) is not None:
            return 0, ready
        arrival, missing, ready = self.arrival, 0, 0.0
        for cell in tile:
            if (time := arrival[cell]) < 0.0:
                missing += self.sizes[cell]
            elif time > ready:
                ready = time
        if not missing:
            self._landed[tile] = ready
        return missing, ready

    def touch(self, tile: Tile, time: float, write: bool) -> int:
        """Make the cells resident and most recent. Returns the bytes that this sends to HBM."""
        self._recent[tile] = self._touches = self._touches + 1
        if tile in (self._written if write else self._landed):
            return 0
        arrival, clean, dirty, written = self.arrival, self._clean, self._dirty, 0
        for cell in tile:
            if arrival[cell] < 0:
                arrival[cell], clean[cell] = time, 0
                self._room -= self.sizes[cell]
            if write and cell in clean:
                dirty[cell] = clean.pop(cell)
                written += self.sizes[cell]
        if write:
            self._written.add(tile)
            self._written_room -= written
        evicted = self._evict() if self._room < 0 else 0
        return written if self._steady else evicted

    def _catch_up(self) -> None:
        """Before cells leave: bring the queues up to date, and forget what was known of tiles."""
        clean, dirty = self._clean, self._dirty
        for tile, stamp in sorted(self._recent.items(), key=itemgetter(1)):
            for cell in tile:
                queue = clean if cell in clean else dirty
                queue[cell] = stamp
                queue.move_to_end(cell)
        self._recent, self._landed, self._written = {}, {}, set()

    def _evict(self) -> int:
        self._catch_up()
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
