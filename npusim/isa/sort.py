"""Sorting. A record is 8 bytes: a score in the first, and a 32-bit index in the last four."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from npusim.dtypes import BLOCK
from npusim.hardware.model import Hardware
from npusim.isa.banks import Walk, walk
from npusim.isa.instruction import CoreState, require_alignment
from npusim.isa.layouts import ceil_div
from npusim.isa.scalar import COUNTS
from npusim.isa.shuffle import Shuffle, require_one_type
from npusim.isa.vector import VectorInstruction
from npusim.isa.views import View

RECORD = 8
GROUP = 32
"""The records of a repeat."""


def per_record(view: View) -> int:
    return RECORD * 8 // view.dtype.bits


def _keys(scores: np.ndarray) -> np.ndarray:
    """Numbers that rise as the scores fall, from NaN down to minus infinity."""
    return np.nan_to_num(-scores.astype(np.float64), nan=-np.inf)


@dataclass(eq=False, repr=False)
class Sort(Shuffle):
    """Each 32 scores and their indices as records, the largest first. Equal scores keep their order."""

    op: ClassVar[str] = "sort"
    indices: View

    @property
    def reads(self) -> tuple[View, ...]:
        return (self.src, self.indices)

    def repeats(self, chip: Hardware) -> int:
        return self.src.size // GROUP

    def walks(self, chip: Hardware) -> tuple[tuple[Walk, ...], Walk | None]:
        return tuple(walk(view, GROUP) for view in self.reads), walk(self.dst, GROUP * per_record(self.dst))

    def bind(self, chip: Hardware, kind: str) -> None:
        super().bind(chip, kind)
        require_alignment(self.indices, BLOCK, self.op)

    def execute(self, memory: CoreState) -> None:
        order = np.argsort(_keys(memory.read(self.src)).reshape(-1, GROUP), kind="stable")
        scores, indices = (np.take_along_axis(memory.read_codes(v).reshape(-1, GROUP), order, 1) for v in self.reads)
        memory.write_codes(self.dst, 0)
        memory.write_codes(self.dst[:: per_record(self.dst)], scores.reshape(-1))
        memory.write_codes(self.dst.reinterpret(self.indices.dtype)[1::2], indices.reshape(-1))


@dataclass(eq=False, repr=False)
class Merge(VectorInstruction):
    """Sorted lists of records as one, for each row. Of equal scores, the earlier list's come first."""

    op: ClassVar[str] = "merge"
    dst: View
    a: View
    b: View
    c: View | None = None
    d: View | None = None
    until_empty: bool = False

    @property
    def reads(self) -> tuple[View, ...]:
        return tuple(view for view in (self.a, self.b, self.c, self.d) if view)

    @property
    def writes(self) -> tuple[View, ...]:
        return (self.dst,)

    def repeats(self, chip: Hardware) -> int:
        return ceil_div(self.dst.size // per_record(self.dst), GROUP)

    def walks(self, chip: Hardware) -> tuple[tuple[Walk, ...], Walk | None]:
        return (), walk(self.dst.reshape(-1), GROUP * per_record(self.dst))  # values decide which list is read

    def bind(self, chip: Hardware, kind: str) -> None:
        super().bind(chip, kind)
        require_alignment(self.dst, BLOCK, self.op)
        for view in self.reads:
            require_alignment(view, RECORD, self.op)
            require_one_type(self.op, view, self.dst)

    def execute(self, memory: CoreState) -> None:
        rows, width = len(self.dst), per_record(self.dst)
        # The chip compares only the heads, so a record that is out of order in its list stays behind those before it.
        keys = [np.maximum.accumulate(_keys(memory.read(view)[:, ::width]), axis=1) for view in self.reads]
        order = np.argsort(np.hstack(keys), kind="stable")
        records = np.hstack([memory.read_codes(view) for view in self.reads]).reshape(rows, -1, width)
        if self.until_empty:
            lengths = [each.shape[1] for each in keys]
            lists = np.repeat(np.arange(len(keys)), lengths)[order[0]]
            taken = 1 + min(np.flatnonzero(lists == number)[-1] for number in set(lists))
            order = order[:, :taken]
            for register, count in zip(COUNTS, np.bincount(lists[:taken], minlength=len(COUNTS)), strict=True):
                memory.set_register(register, count)
        merged = np.take_along_axis(records, order[..., None], 1).reshape(rows, -1)
        memory.write_codes(self.dst[:, : merged.shape[1]], merged)
