"""L2: least recently used first out, over the bytes that the program really touches."""

from collections import OrderedDict
from collections.abc import Iterable

from npusim.isa.cells import Cells
from npusim.isa.views import View


class Cache:
    """Reads and writes both allocate, and what was written goes to HBM when it is evicted."""

    def __init__(self, capacity: int, places: Iterable[View]) -> None:
        self._capacity, self._used = capacity, 0
        self._cells = Cells(places if capacity else ())
        self._arrival: OrderedDict[int, float] = OrderedDict()  # when each resident cell's data is there
        self._dirty: set[int] = set()

    def look_up(self, place: View) -> tuple[int, float]:
        """The bytes that are resident, and when the last of them arrives."""
        hit, ready = 0, 0.0
        for cell in self._cells.of.get(place, ()):
            arrival = self._arrival.get(cell)
            if arrival is not None:
                hit += self._cells.sizes[cell]
                if arrival > ready:
                    ready = arrival
        return hit, ready

    def touch(self, place: View, arrival: float, write: bool) -> int:
        """Make the bytes resident and most recent. Returns the dirty bytes that this evicts."""
        resident, sizes, cells = self._arrival, self._cells.sizes, self._cells.of.get(place, ())
        for cell in cells:
            if cell in resident:
                resident.move_to_end(cell)
            else:
                resident[cell] = arrival
                self._used += sizes[cell]
        if write:
            self._dirty.update(cells)
        evicted = 0
        while self._used > self._capacity:
            cell, _ = resident.popitem(last=False)
            self._used -= sizes[cell]
            if cell in self._dirty:
                self._dirty.remove(cell)
                evicted += sizes[cell]
        return evicted
