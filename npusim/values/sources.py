"""Which elements of its operands one element of an instruction's result comes from."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple, cast

import numpy as np

from npusim.errors import NpusimError
from npusim.hardware import Hardware
from npusim.isa.cube import Mmad
from npusim.isa.instruction import CoreState, Immediate, Instruction, Operand, Register
from npusim.isa.reduce import Reduction
from npusim.isa.shuffle import Scatter, Shuffle
from npusim.isa.sort import Sort
from npusim.isa.transfer import Copy, ImageToColumns, Transfer
from npusim.isa.vector import FUNCTIONS, Elementwise
from npusim.isa.views import View
from npusim.values.history import Index, bit_of, element_at

_ALL = slice(None)


class Source(NamedTuple):
    """A scalar, or some elements of a view: one, unless `part` has slices."""

    operand: Operand
    part: tuple[int | slice, ...] = ()

    @property
    def is_single(self) -> bool:
        return _ALL not in self.part


def operands(instruction: Instruction) -> list[Operand]:
    """The views and scalars whose values it uses."""
    named = instruction.arguments()
    updated = instruction.atomic or isinstance(instruction, Scatter) or _updates(instruction)
    results = ("into", "values") if updated else ("into", "values", "dst")
    taken = [value for name, value in named.items() if name not in results]
    return list(dict.fromkeys(value for value in taken if isinstance(value, View | Register | Immediate | float)))


def _updates(instruction: Instruction) -> bool:
    return any(view in instruction.writes for view in instruction.reads)


def only_moves(instruction: Instruction) -> bool:
    """Whether each element of its result is an element of one operand, unchanged."""
    views = (*instruction.reads[:1], *instruction.writes[:1])
    moves = isinstance(instruction, Transfer | Shuffle) and not isinstance(instruction, Sort) and not instruction.atomic
    return moves and len({view.dtype for view in views}) == 1 and getattr(instruction, "scale", None) is None


def sources(
    chip: Hardware, instruction: Instruction, view: View | None, index: Index, seen: Mapping[Operand, Any]
) -> list[Source]:
    """`view[index]` is the result, or else a register is. `seen` has the operands' values, if they are known yet."""
    if isinstance(instruction, Elementwise):
        return _elementwise(instruction, view, index, seen)
    taken = operands(instruction)
    if view is not None and view in getattr(instruction, "padding", ()):
        return [Source(each) for each in taken if not isinstance(each, View)]
    if isinstance(instruction, Copy) and not instruction.atomic:
        return [_same_place(instruction.src, index)]
    if isinstance(instruction, Mmad):
        row, column = index
        found = [Source(instruction.a, (row, _ALL)), Source(instruction.b, (_ALL, column))]
        if instruction.accumulate:
            return [*found, Source(instruction.dst, index)]
        return [*found, _same_place(instruction.bias, index)] if instruction.bias else found
    if isinstance(instruction, Reduction) and view and instruction.src.ndim > 1 and len(view) == len(instruction.src):
        return [Source(instruction.src, (index[0], *[_ALL] * (instruction.src.ndim - 1)))]
    if isinstance(instruction, Shuffle | ImageToColumns) and not isinstance(instruction, Sort):
        with suppress(KeyError, NpusimError):  # its indices are not known yet, or a scatter repeats one
            return _moved(chip, instruction, index, seen)
        return [_whole(each) for each in taken]
    if view is None or isinstance(instruction, Transfer):
        return [_same_place(each, index) for each in taken]
    return [_by_role(instruction, each, view, index) for each in taken]


def _whole(operand: Operand) -> Source:
    return Source(operand, (_ALL,) * operand.ndim if isinstance(operand, View) else ())


def _same_place(operand: Operand, index: Index) -> Source:
    """As NumPy broadcasts, but that an operand of one block repeats along the row."""
    if not isinstance(operand, View):
        return Source(operand)
    aligned = ((0,) * operand.ndim + index)[len(index) :]
    return Source(operand, tuple(at % extent for at, extent in zip(aligned, operand.shape, strict=True)))


def _by_role(instruction: Instruction, operand: Operand, result: View, index: Index) -> Source:
    if not isinstance(operand, View):
        return Source(operand)
    part = instruction.part_behind(operand, result, index)
    return _whole(operand) if part is None else Source(operand, part)


def _elementwise(each: Elementwise, piece: View | None, index: Index, seen: Mapping[Operand, Any]) -> list[Source]:
    if each.accumulates:
        return [_whole(operand) for operand in each.sources]
    part = next(part for part in each.parts if part.dst is piece)
    if piece is not each.dst:  # of a masked instruction
        index = element_at(each.dst, 8 * (part.dst.offset - each.dst.offset) + bit_of(part.dst, index)) or ()
    found = [_same_place(operand, index) for operand in each.sources]
    if each.function == "select" and found[0].operand in seen:
        del found[2 if seen[found[0].operand][found[0].part] else 1]
    return [Source(each.dst, index)] * FUNCTIONS[each.function].updates + found


def _moved(
    chip: Hardware, instruction: Shuffle | ImageToColumns, index: Index, seen: Mapping[Operand, Any]
) -> list[Source]:
    """Runs a move on the numbers of its source's elements, and sees which one arrives."""
    probe = _Numbers(chip, instruction, seen)
    instruction.execute(cast(CoreState, probe))
    number, src = int(probe.result[index]), instruction.src
    if isinstance(instruction, ImageToColumns) and not number:
        return []
    if not number:
        return [Source(instruction.dst, index)]
    indices = getattr(instruction, "indices", None)
    chooser = [Source(indices, index)] if indices and instruction.op == "gather" else []
    return [Source(src, tuple(map(int, np.unravel_index(number - 1, src.shape)))), *chooser]


class _Numbers:
    """Stands in for a core whose source holds 1, 2, 3 and so on, and whose result holds zeros."""

    def __init__(self, chip: Hardware, instruction: Shuffle | ImageToColumns, seen: Mapping[Operand, Any]) -> None:
        self.chip = chip
        self._src, self._seen, self.result = instruction.src, seen, np.zeros(instruction.dst.shape, np.int64)

    def read_codes(self, view: View) -> np.ndarray:
        return np.arange(1, view.size + 1).reshape(view.shape) if view is self._src else np.zeros(view.shape, np.int64)

    def read(self, view: View) -> np.ndarray:
        return self.read_codes(view) if view is self._src else self._seen[view]

    def write_codes(self, view: View, codes: Any) -> None:
        self.result[tuple(map(slice, view.shape))] = codes

    write = write_codes

    def scalar(self, operand: Operand) -> int:
        return 0

    def set_register(self, register: Register, value: Any) -> None:
        pass
