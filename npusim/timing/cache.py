"""L2: least recently used first out, over the lines that the program really touches."""

from collections import OrderedDict
from collections.abc import Collection
from typing import NamedTuple

from npusim.isa.cells import Cells
from npusim.isa.layouts import Pattern, round_up
from npusim.isa.views import Tensor, View

ABSENT = -1.0


class Lines(NamedTuple):
    """The whole lines round a view: what a miss fetches. `Cells` takes it for a view."""

    tensor: Tensor
    offset: int
    pattern: Pattern
    space: str = "gm"

    @property
    def address(self) -> int:
        return self.offset


def lines_of(place: View, line: int) -> Lines:
    """Rows whose pitch is no multiple of a line are taken to start on one, which is right on average."""
    width, steps = place.pattern
    pitch = steps[0][1] if steps else place.tensor.nbytes
    column = place.offset % pitch if width else 0
    if not width or column + width > pitch:
        return Lines(place.tensor, place.offset, place.pattern)
    before = column % line
    width = min(round_up(before + width, line), pitch - column + before)
    return Lines(place.tensor, place.offset - before, Pattern(width, steps))


class Cache:
    """Reads and writes both allocate. Written data goes to HBM when it is evicted, which is first if there is much.

    It holds cells: sets of bytes that are always touched together. `arrival[cell]` is when the data is there.
    """

    def __init__(self, capacity: int, written_share: float, touched: Collection[Lines]) -> None:
        cells = Cells(touched)  # type: ignore[arg-type]
        self.cells: dict[Lines, tuple[int, ...]] = cells.of  # type: ignore[assignment]
        self.sizes = cells.sizes
        self.arrival = [ABSENT] * len(self.sizes)
        self.overflows = sum(self.sizes) > capacity
        self._room, self._written_room, self._touches = capacity, capacity * written_share, 0
        # The resident cells and when each was last touched, oldest first.
        self._clean: OrderedDict[int, int] = OrderedDict()
        self._dirty: OrderedDict[int, int] = OrderedDict()

    def touch(self, cells: tuple[int, ...], time: float, write: bool) -> int:
        """Make the cells resident and most recent. Returns the written bytes that this evicts."""
        arrival, clean, dirty = self.arrival, self._clean, self._dirty
        self._touches = stamp = self._touches + 1
        for cell in cells:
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
