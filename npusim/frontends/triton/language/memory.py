"""Global memory as programs see it: the copies that an access becomes, and the races between programs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise
from math import prod
from typing import Any, NamedTuple

import numpy as np

from npusim.dtypes import BLOCK
from npusim.errors import Site, error
from npusim.isa import formats
from npusim.isa.views import View

from .program import Findings, Program
from .types import ElementType, code_type

Ints = tuple[int, ...]
RUBBISH = 0x7F65
"""What each two bytes of a script's `torch.empty` hold. In any type it is huge, or a NaN."""


@dataclass(slots=True)
class Piece:
    """A box of a tile whose elements lie at even steps in GM. `offset` and `strides` count elements."""

    start: Ints
    shape: Ints
    offset: int
    strides: Ints

    @property
    def box(self) -> tuple[slice, ...]:
        return tuple([slice(first, first + extent) for first, extent in zip(self.start, self.shape, strict=True)])

    @property
    def reach(self) -> Reach:
        return _reach(self.shape, self.strides)


class Reach(NamedTuple):
    """A piece's lowest and highest element, from its first, and whether no two of its lanes can share one."""

    low: int
    high: int
    is_disjoint: bool


@lru_cache(256)
def _reach(shape: Ints, strides: Ints) -> Reach:
    lengths = [(extent - 1) * stride for extent, stride in zip(shape, strides, strict=True)]
    span, is_disjoint = 0, True
    for stride, extent in sorted(zip(map(abs, strides), shape, strict=True)):
        is_disjoint &= extent == 1 or stride > span
        span += (extent - 1) * stride
    return Reach(sum(n for n in lengths if n < 0), sum(n for n in lengths if n > 0), is_disjoint)


@dataclass(slots=True)
class Access:
    """The options of a load or a store. The lanes of an `unpadded` load that no piece covers are left as they are."""

    buffer: Buffer
    pieces: list[Piece]
    atomic: str | None = None
    unpadded: bool = False
    discrete: bool = False  # the kernel has asked for a scalar loop


@lru_cache(256)
def _ramp(shape: Ints, strides: Ints) -> Any:
    return np.tensordot(np.array(strides, np.int64), np.indices(shape), 1)


def regular(offsets: np.ndarray, start: Ints) -> Piece | None:
    """These offsets as one piece, if they are one."""
    first, shape = offsets.item(0), offsets.shape
    strides, step = [], offsets.size
    for extent in shape:
        step //= extent
        strides.append(offsets.item(step) - first if extent > 1 else 0)
    if offsets.size > 2 and (offsets - first).tobytes() != _ramp(shape, tuple(strides)).tobytes():
        return None
    return Piece(start, shape, first, tuple(strides))


def bounding_box(mask: np.ndarray) -> tuple[slice, ...]:
    """Of a mask that is set somewhere."""
    axes = range(mask.ndim)
    lines = (np.flatnonzero(mask.any(tuple(other for other in axes if other != axis))) for axis in axes)
    return tuple(slice(int(line[0]), int(line[-1]) + 1, 1) for line in lines)


def cut(offsets: Any, mask: Any, irregular: int, itemsize: int) -> Iterator[Piece]:
    """The pieces that cover the lanes of a mask, and no others.

    Each irregular axis is a scalar loop. The axes after them move together only if they fill whole blocks.
    """
    loops = offsets.ndim - (irregular & -irregular).bit_length() + 1 if irregular else 0
    if loops and prod(offsets.shape[loops:]) * itemsize % BLOCK:
        yield from elements(offsets, mask)
        return
    for outer in np.ndindex(offsets.shape[:loops]):
        row = tuple(slice(at, at + 1) for at in outer)
        yield from _runs(offsets[(*row, ...)], mask[(*row, ...)], (*outer, *[0] * (offsets.ndim - loops)))


def elements(offsets: np.ndarray, mask: np.ndarray) -> Iterator[Piece]:
    ones, zeros = (1,) * offsets.ndim, (0,) * offsets.ndim
    for lane, offset in zip(np.argwhere(mask).tolist(), offsets[mask].tolist(), strict=True):
        yield Piece(tuple(lane), ones, offset, zeros)


def _runs(offsets: np.ndarray, mask: np.ndarray, start: Ints) -> Iterator[Piece]:
    """Split where the mask or a stride changes, as indices that wrap round need."""
    if not mask.all():
        if not mask.any():
            return
        box = bounding_box(mask)
        offsets, mask, start = offsets[box], mask[box], tuple(a + b.start for a, b in zip(start, box, strict=True))
    if mask.all() and (piece := regular(offsets, start)):
        yield piece
        return
    choices = [(axis, _breaks(offsets, mask, axis)) for axis in range(offsets.ndim) if offsets.shape[axis] > 1]
    by_rows = choices[0][0], list(range(offsets.shape[choices[0][0]] + 1))
    axis, edges = next((choice for choice in choices if len(choice[1]) > 2), by_rows)
    for first, end in pairwise(edges):
        part = (*[slice(None)] * axis, slice(first, end))
        yield from _runs(offsets[part], mask[part], (*start[:axis], start[axis] + first, *start[axis + 1 :]))


def _breaks(offsets: Any, mask: Any, axis: int) -> list[int]:
    """The edges of the runs along an axis in which the mask and the stride stay the same."""
    extent = offsets.shape[axis]
    offsets, mask = (np.moveaxis(each, axis, 0).reshape(extent, -1) for each in (offsets, mask))
    edges, changes = [0], (mask[1:] != mask[:-1]).any(1).tolist()
    bends = [False, *(offsets[2:] + offsets[:-2] != 2 * offsets[1:-1]).any(1).tolist()]
    for at in range(1, extent):
        if changes[at - 1] or (bends[at - 1] and at - edges[-1] > 1):
            edges.append(at)
    return [*edges, extent]


Lanes = Piece | np.ndarray
"""The elements that an access reaches: a piece, or a list of offsets."""


def _window(array: np.ndarray, piece: Piece) -> np.ndarray:
    if piece.strides == (1,):
        return array[piece.offset : piece.offset + piece.shape[0]]
    size = array.itemsize
    return np.ndarray(piece.shape, array.dtype, array, piece.offset * size, [step * size for step in piece.strides])


def _get(array: np.ndarray, lanes: Lanes) -> np.ndarray:
    return _window(array, lanes) if isinstance(lanes, Piece) else array[lanes]


def _put(array: np.ndarray, lanes: Lanes, values: Any) -> None:
    if isinstance(lanes, Piece):
        _window(array, lanes)[...] = values
    else:
        array[lanes] = values


def is_rubbish(codes: Any) -> Any:
    size = codes.dtype.itemsize
    return codes.view(f"u{size}") == RUBBISH * (2 ** (8 * size) // 0xFFFF)


def _listed(lanes: Lanes) -> np.ndarray:
    return lanes.offset + _ramp(lanes.shape, lanes.strides) if isinstance(lanes, Piece) else lanes


class Visit:
    """A program's access, and where it stands among that program's locks."""

    __slots__ = ("acquired", "atomic", "program", "releases", "site")

    def __init__(self, program: Program, site: Site, atomic: bool) -> None:
        self.program, self.site, self.atomic = program, site, atomic
        self.acquired, self.releases = program.acquired, program.releases

    def is_ordered_with(self, other: Visit) -> bool:
        """The program that ran first must let go after its access, and the other must have waited before its own."""
        first, second = (self, other) if self.program.number < other.program.number else (other, self)
        has_waited = second.acquired or (second.atomic and (first.atomic or first.acquired))
        return has_waited and first.program.releases > first.releases


class Buffer:
    """A tensor in GM. `peek` gives its first values, if it has any; with `guessed` they are random.

    Each unit of it remembers its last store and, once that is replaced, its first, by their numbers in `_stores`.
    Loads are held against those at the end.
    """

    def __init__(self, view: View, address: int, peek: Callable[[View], np.ndarray] | None, guessed: bool) -> None:
        self.view, self.name, self.nbytes, self.address = view, view.tensor.name, view.tensor.nbytes, address
        self.has_values, self._peek, self._guessed = peek is not None, peek, guessed
        self.span = range(self.nbytes)  # the bytes of it that the arguments cover
        self._read_a_guess = self.has_rubbish = False
        self._unit = view.dtype.bits // 8
        self._stores: list[Any] = [None]
        self._first_store: dict[Program, int] = {}
        self._loads: list[tuple[Lanes, int, Visit]] = []
        self._bytes: np.ndarray | None = None
        self._replaced: np.ndarray | None = None

    def holds(self, address: Any) -> bool:
        return self.address <= address < self.address + self.nbytes

    def require_meaningful(self) -> None:
        if self._read_a_guess and not self.view.dtype.is_float:
            advice = "Give it a 'file', or say 'init: random' or 'init: zeros'"
            raise error("input", f"'{self.name}' holds indices or counts, so it needs values. {advice}")

    def overwrite(self) -> None:
        """A tensor that nobody gave values starts unwritten if a plain store is the first to touch it."""
        if self._guessed and not self._loads and len(self._stores) == 1:
            self.has_values = False

    @cached_property
    def _writers(self) -> np.ndarray:
        return np.zeros(self.nbytes // self._unit, np.int32)

    def _codes(self, dtype: ElementType, reading: bool) -> np.ndarray:
        """The first values are only asked for once something reads them, since an output's are never made."""
        if reading and self._peek:
            first = np.ascontiguousarray(formats.encode(self._peek(self.view), self.view.dtype)).reshape(-1).view("u1")
            if self._bytes is not None:
                first = np.where((self._writers > 0).repeat(self._unit), self._bytes, first)
            self._bytes, self._peek = first, None
            self.has_rubbish = bool(is_rubbish(first[: first.size - first.size % 2].view("u2")).any())
        if self._bytes is None:
            self._bytes = np.zeros(self.nbytes, np.uint8)
        elif not reading and len(self._stores) == 1:
            self._bytes = self._bytes.copy()
        return self._bytes[: self.nbytes - self.nbytes % dtype.itemsize].view(code_type(dtype))

    def _units(self, lanes: Lanes, itemsize: int) -> Lanes:
        if itemsize < self._unit:
            if self._replaced is not None:
                self._replaced = self._replaced.repeat(self._unit // itemsize)
            self._writers, self._unit = self._writers.repeat(self._unit // itemsize), itemsize
        ratio = itemsize // self._unit
        return lanes if ratio == 1 else np.add.outer(_listed(lanes) * ratio, np.arange(ratio))

    def read(self, lanes: Lanes, dtype: ElementType, visit: Visit) -> np.ndarray:
        self._read_a_guess |= self._guessed and len(self._stores) == 1
        self._loads.append((lanes, dtype.itemsize, visit))
        # The first store copies the first values, so until then a view of them stays as it is.
        codes = _get(self._codes(dtype, reading=True), lanes)
        return codes if len(self._stores) == 1 else codes.copy()

    def write(self, lanes: Lanes, dtype: ElementType, codes: np.ndarray, visit: Visit) -> None:
        array, units = self._codes(dtype, reading=False), self._units(lanes, dtype.itemsize)
        own = self._first_store.setdefault(visit.program, len(self._stores))
        if np.count_nonzero(last := _get(self._writers, units)):
            if self._replaced is None:
                self._replaced = np.zeros_like(self._writers)
            first = _get(self._replaced, units)
            for earlier in (last, first):
                if (theirs := (earlier > 0) & (earlier < own)).any():
                    bits = f"u{dtype.itemsize}"
                    differs = _get(array, lanes).view(bits) != np.asarray(codes, array.dtype).view(bits)
                    differing = theirs & differs.reshape(differs.shape + (1,) * (theirs.ndim - differs.ndim))
                    clash = differing if differing.any() else theirs
                    if self._report(visit, "stores to", units, earlier, clash, is_error=bool(differing.any())):
                        break
            _put(self._replaced, units, np.where(first > 0, first, last))
        _put(array, lanes, codes)
        _put(self._writers, units, len(self._stores))
        self._stores.append(visit)

    def check_loads(self) -> None:
        """Once every program has run: report the loads of what another program stores."""
        if len(self._stores) == 1:
            return
        owners = np.array([0, *(self._first_store[visit.program] for visit in self._stores[1:])])
        for lanes, itemsize, visit in self._loads:
            units = self._units(lanes, itemsize)
            for numbers in (_get(each, units) for each in (self._writers, self._replaced) if each is not None):
                theirs = np.asarray((numbers > 0) & (owners[numbers] != self._first_store.get(visit.program, 0)))
                if theirs.any() and self._report(visit, "loads", units, numbers, theirs, is_error=True):
                    break

    def _report(self, visit: Visit, verb: str, units: Lanes, numbers: Any, clash: Any, is_error: bool) -> bool:
        """Whether any of the stores with these numbers races with the visit."""
        found = False
        for number in np.unique(numbers[clash]).tolist():
            if not visit.is_ordered_with(other := self._stores[number]):
                unit = int(np.asarray(_listed(units))[clash & (numbers == number)][0])
                self._race(visit.program.shared.findings, visit, verb, other, unit, is_error)
                found = True
        return found

    def _race(self, findings: Findings, visit: Visit, verb: str, other: Visit, unit: int, is_error: bool) -> None:
        def describe() -> str:
            at = np.unravel_index(unit * self._unit * 8 // self.view.dtype.bits, self.view.shape)
            advice = "Programs run in no order, so give each its own elements, or use an atomic or a second launch."
            lines = [
                f"race between programs on {self.name}[{', '.join(map(str, at))}]",
                f"{other.site}  {other.program} stores to it",
                f"{visit.site}  {visit.program} {verb} it",
                advice if is_error else "They store equal bytes, so it does no harm with these inputs.",
            ]
            return "\n  ".join(lines)

        findings.add("race", (other.site, visit.site), describe, is_error)
