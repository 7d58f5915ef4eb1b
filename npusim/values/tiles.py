"""Matrices in the Cube's buffers, held as the arrays that were written and not as bytes in fractals.

A tile is mostly read whole, or in L1 slice by slice, so it is laid out only when another view touches its bytes.
"""

from collections import OrderedDict
from collections.abc import Callable, Container
from operator import itemgetter

import numpy as np

from npusim.dtypes import DType
from npusim.isa import formats
from npusim.isa.layouts import TRANSPOSED
from npusim.isa.views import Tensor, View

SPACES = ("l1", "l0a", "l0b", "l0c")
Cut = Callable[[np.ndarray], np.ndarray]
_MOST_RECENT = 2**23
"""Elements of loaded tiles that are kept. More would fall out of the host's cache, which costs what they save."""
_OVERHEAD = 256
"""What a tile's own objects weigh, in elements."""


class Tile:
    """Codes that nothing changes. One that is `cut` from a `whole` shares its work, so that is widened only once."""

    __slots__ = ("_source", "codes", "widened")

    def __init__(self, codes: np.ndarray, source: "tuple[Tile, Cut] | None" = None) -> None:
        self.codes, self._source = codes, source
        self.widened: np.ndarray | None = None

    def part(self, cut: Cut) -> "Tile":
        return Tile(cut(self.codes), (self, cut))

    def wide(self, dtype: DType) -> np.ndarray:
        """The values in fp32."""
        if self.widened is None:
            if self._source:
                whole, cut = self._source
                self.widened = cut(whole.wide(dtype))
            else:
                self.widened = formats.encode(formats.decode(self.codes, dtype), "fp32")
        return self.widened


class Tiles(dict[View, Tile]):
    """Those of one buffer. They share no bytes, and what the buffer holds under them is out of date."""

    def __init__(self) -> None:
        self._cuts: dict[View, tuple[View, Cut]] = {}  # where each slice was last found

    def slice_of(self, view: View) -> Tile | None:
        """What a view holds, if it lies within a tile."""
        found = self._cuts.get(view)
        if found is None or found[0] not in self:
            found = next(((whole, cut) for whole in self._under(view) if (cut := _cut(whole, view))), None)
            if found is None:
                return None
            self._cuts[view] = found
        return self[found[0]].part(found[1])

    def narrow(self) -> None:
        """Free the values in fp32, which can be worked out again."""
        for tile in self.values():
            tile.widened = None

    def give_up(self, under: View) -> list[tuple[View, np.ndarray]]:
        """Remove the tiles that may share bytes with a view. The caller lays them out."""
        return [(view, self.pop(view).codes) for view in self._under(under)]

    def _under(self, view: View) -> list[View]:
        start, end = view.address, view.address + view.pattern.span
        return [tile for tile in self if tile.address < end and start < tile.address + tile.pattern.span]


class Loads:
    """The latest tiles that were loaded from `constant` tensors. Loads of one place share a tile, to widen it once."""

    def __init__(self, constant: Container[Tensor]) -> None:
        self.constant, self._recent, self._room = constant, OrderedDict[View, Tile](), _MOST_RECENT

    def tile(self, place: View, read: Callable[[], np.ndarray]) -> Tile:
        if (tile := self._recent.pop(place, None)) is None:
            tile = Tile(read().copy("K"))
            self._room -= tile.codes.size + _OVERHEAD
        self._recent[place] = tile
        while self._room < 0:
            self._room += self._recent.popitem(last=False)[1].codes.size + _OVERHEAD
        return tile


def is_tile(view: View) -> bool:
    """In L1, a matrix with wide gaps between its columns is only some rows of one that is put together in pieces."""
    if view.space != "l1":
        return view.space in SPACES
    return view.ndim == 2 and view.layout in ("nz", "zn") and 2 * view.pattern.nbytes > view.pattern.span


def _cut(whole: View, part: View) -> Cut | None:
    """What takes a matrix's elements to those of another view of its bytes, if that is a slice or its transpose."""
    if part.ndim != 2 or part.dtype is not whole.dtype or part.layout not in ("nz", "zn"):
        return None
    if part.layout == TRANSPOSED[whole.layout]:
        cut = _cut(whole, part.T)
        return cut and (lambda array: cut(array).T)
    outer, inner = (whole, part) if whole.layout == "nz" else (whole.T, part.T)
    bits, width, pitch = outer.dtype.bits, outer.fractal[1], outer.strides[1]
    if not pitch or inner.strides[1] != pitch:
        return None
    strip, within = divmod(8 * (inner.address - outer.address), bits * pitch)
    top, skew = divmod(within, bits * width)
    rows, columns = slice(top, top + inner.shape[0]), slice(strip * width, strip * width + inner.shape[1])
    if skew or strip < 0 or rows.stop > outer.shape[0] or columns.stop > outer.shape[1]:
        return None
    return itemgetter((rows, columns) if outer is whole else (columns, rows))
