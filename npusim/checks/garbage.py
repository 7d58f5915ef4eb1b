"""Where the bytes go that hold no values. Kernels often work on a whole tile, and use only what they loaded."""

from collections.abc import Iterable
from functools import cache
from math import prod

import numpy as np
from numpy.lib.stride_tricks import as_strided

from npusim.dtypes import BLOCK
from npusim.isa.cube import Mmad
from npusim.isa.instruction import Instruction
from npusim.isa.masks import active
from npusim.isa.program import CoreId, Launch
from npusim.isa.reduce import Reduce, Reduction, group_width
from npusim.isa.shuffle import Broadcast, Gather, GatherBlocks, GatherMask, Transpose
from npusim.isa.transfer import Copy, Drain, ImageToColumns
from npusim.isa.vector import Elementwise
from npusim.isa.views import View

_UNREAD, _SPREAD = 1, 1 << 40
"""A byte's mark is 0 if it holds a value, and otherwise `_UNREAD`, or 2 more than the position of what first read it.

`_SPREAD` is added once it has spoilt a sum.
"""


class GarbageFlow:
    """Follows one core. `used` and `stored` are the positions of reads whose garbage reaches a result, or mere padding.

    Elementwise work keeps garbage in its own lanes. Under `rules.whole_blocks` it is followed through the rest too.
    """

    def __init__(self, launch: Launch) -> None:
        self._launch, self._follows_all = launch, launch.rules.whole_blocks
        self._marks = {space: np.full(size, _UNREAD, np.int64) for space, size in launch.buffer_peaks().items()}
        self._bytes, self._position = cache(self._bytes_of), 0
        self.used, self.stored = set[int](), set[int]()

    def follow(self, core: CoreId, positions: Iterable[int]) -> None:
        for self._position in positions:
            whole = self._launch.at(core, self._position)
            for instruction in whole.parts if isinstance(whole, Elementwise) else [whole]:
                spoilt = [view for view in instruction.reads if self._is_followed(view) and self._bytes(view).any()]
                if not spoilt or not self._pass_on(instruction, spoilt):
                    self._blame(self.used, *map(self._bytes, spoilt))
                    self._set(instruction.writes, 0)
                self._set(instruction.spoils, _UNREAD)
            if self.used and not self._follows_all:
                return

    def _is_followed(self, view: View) -> bool:
        return view.space == "ub" or (self._follows_all and view.space != "gm")

    def _bytes_of(self, view: View) -> np.ndarray:
        (width, steps), marks = view.pattern, self._marks[view.space][view.address :]
        return as_strided(
            marks, (*(n for n, _ in steps), width), (*(s * marks.itemsize for _, s in steps), marks.itemsize)
        )

    def _set(self, views: Iterable[View], mark: int) -> None:
        for view in filter(self._is_followed, views):
            self._bytes(view)[...] = mark

    def _blame(self, positions: set[int], *marks: np.ndarray) -> None:
        for each in marks:
            positions.update(self._position if m == _UNREAD else m % _SPREAD - 2 for m in np.unique(each).tolist() if m)

    def _stored_as(self, view: View) -> tuple[np.ndarray, tuple[int, ...]]:
        """The marks of each stored element's bytes, and the padded shape of those elements."""
        marks, size, extents = self._marks[view.space][view.address :], view.dtype.bits // 8, [n for n, _ in view.axes]
        array = as_strided(
            marks, (*extents, size), [s * marks.itemsize for s in (*(s * size for _, s in view.axes), 1)]
        )
        return array, tuple(extents) if view.layout == "nd" else (prod(extents[:-2]), prod(extents[-2:]))

    def _read(self, view: View) -> np.ndarray:
        array, padded = self._stored_as(view)
        marks = array.max(axis=-1).reshape(padded)
        marks = (marks.T if view.layout in ("zn", "nn") else marks)[tuple(map(slice, view.shape))]
        return np.where(marks == _UNREAD, self._position + 2, marks)

    def _write(self, view: View, marks: np.ndarray) -> None:
        array, padded = self._stored_as(view)
        whole = np.zeros(padded, np.int64)
        (whole.T if view.layout in ("zn", "nn") else whole)[tuple(map(slice, view.shape))] = marks
        array[...] = whole.reshape(*array.shape[:-1], 1)

    def _pass_on(self, instruction: Instruction, spoilt: list[View]) -> bool:
        """Mark the results, unless this is where the garbage is used."""
        is_plain = all(
            v.dtype.bits % 8 == 0 and (v.layout == "nd" or v.ndim == 2) for v in (*spoilt, *instruction.writes)
        )
        if not self._follows_all:
            in_step = isinstance(instruction, Elementwise) and all(v.shape == instruction.dst.shape for v in spoilt)
            if not (is_plain and in_step) or any(self._bytes(view.tensor.view).all() for view in spoilt):
                return False
        elif (chooses := isinstance(instruction, Gather | GatherBlocks | GatherMask | ImageToColumns)) or not is_plain:
            # Which elements it takes is not known here, so only an operand with no values at all is at fault.
            if any(self._bytes(view).all() for view in spoilt) and (
                chooses or instruction.op not in ("compare", "copy")
            ):
                return False
            if chooses or instruction.op != "select":
                self._set(instruction.writes, 0)
                return True
        if (marks := self._results(instruction, spoilt)) is None:
            return False
        self._set(instruction.writes, 0)
        for number, view in enumerate(
            instruction.writes if isinstance(instruction, Reduction) else instruction.writes[:1]
        ):
            if view.space == "gm":
                self._store(view, marks)
            else:
                self._write(view, marks[instruction.written[number]] if isinstance(instruction, Reduce) else marks)
        return True

    def _results(self, it: Instruction, spoilt: list[View]) -> np.ndarray | None:
        if isinstance(it, Elementwise):
            chooses = it.op == "select" and self._follows_all  # a mask may be there to drop them
            sources = it.sources[1:] if chooses else spoilt
            each = [self._repeated(v, it.dst) if v in spoilt else np.zeros(it.dst.shape, np.int64) for v in sources]
            return (np.minimum if chooses else np.maximum).reduce(each)
        if isinstance(it, Copy | Drain | Transpose | Broadcast):
            marks = self._read(it.src) if it.src in spoilt else np.zeros(it.src.shape, np.int64)
            return marks.T if isinstance(it, Transpose) else marks[:, None] if isinstance(it, Broadcast) else marks
        if isinstance(it, Reduction):
            return _reduced(self._active(it), it).reshape(it.dst.shape)
        if isinstance(it, Mmad):
            start = self._read(it.dst) if it.accumulate else self._read(it.bias).reshape(-1) if it.bias else 0
            return np.maximum(np.maximum.outer(_summed(self._read(it.a), 1), _summed(self._read(it.b), 0)), start)
        return None

    def _active(self, reduction: Reduction) -> np.ndarray:
        marks = self._read(reduction.src)
        return marks if reduction.lanes is None else marks * active(reduction.src, reduction.lanes)

    def _repeated(self, source: View, result: View) -> np.ndarray:
        marks = self._read(source)
        return np.broadcast_to(marks[..., np.arange(result.shape[-1]) % marks.shape[-1]], result.shape)

    def _store(self, place: View, marks: np.ndarray) -> None:
        """It is padding if it fills up a block, or goes to a workspace."""
        rows, width = marks.reshape(-1, marks.shape[-1]), BLOCK * 8 // place.dtype.bits
        has_empty_block = np.minimum.reduceat(rows, np.arange(0, rows.shape[1], width), axis=1).any()
        is_scratch = place.tensor.role == "workspace" and not marks.all()
        self._blame(self.stored if is_scratch or not (has_empty_block or marks.max() >= _SPREAD) else self.used, marks)


def _summed(marks: np.ndarray, axis: int) -> np.ndarray:
    """Garbage among values spreads. A row of nothing else stays what it is."""
    worst = marks.max(axis=axis)
    return np.where((worst > 0) & ~marks.all(axis=axis), worst | _SPREAD, worst)


def _reduced(marks: np.ndarray, reduction: Reduction) -> np.ndarray:
    results = reduction.dst.size
    if results == len(marks):
        return _summed(marks.reshape(results, -1), 1)
    rows, width = marks.reshape(-1, marks.shape[-1]), group_width(reduction.group, reduction.src)  # type: ignore[attr-defined]
    return _summed(np.pad(rows, ((0, 0), (0, -rows.shape[1] % width)), "edge").reshape(-1, width), 1)
