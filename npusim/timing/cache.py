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
    """Reads and writes both allocate, and what was written goes to HBM when it is evicted.

    It holds cells: sets of bytes that are always touched together. `arrival[cell]` is when the data is there.
    """

    def __init__(self, capacity: int, touched: Collection[Lines]) -> None:
        cells = Cells(touched)  # type: ignore[arg-type]
        self.cells: dict[Lines, tuple[int, ...]] = cells.of  # type: ignore[assignment]
        self.sizes = cells.sizes
        self.arrival = [ABSENT] * len(self.sizes)
        self.overflows = sum(self.sizes) > capacity
        self._room = capacity
        self._dirty: OrderedDict[int, bool] = OrderedDict()  # the resident cells, oldest first

    def touch(self, cells: tuple[int, ...], time: float, write: bool) -> int:
        """Make the cells resident and most recent. Returns the dirty bytes that this evicts."""
        arrival, dirty, sizes, room = self.arrival, self._dirty, self.sizes, self._room
        for cell in cells:
            if arrival[cell] < 0:
                arrival[cell], dirty[cell] = time, write
                room -= sizes[cell]
            else:
                dirty.move_to_end(cell)
                if write:
                    dirty[cell] = True
        written_back = 0
        while room < 0:
            cell, was_dirty = dirty.popitem(last=False)
            arrival[cell] = ABSENT
            room += sizes[cell]
            if was_dirty:
                written_back += sizes[cell]
        self._room = room
        return written_back
