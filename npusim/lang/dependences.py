"""The read-after-write, write-after-read and write-after-write dependences within one core's stream."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from npusim.isa.cells import Cells
from npusim.isa.instruction import PIPES, SCALAR, SPACES_OF, Instruction
from npusim.isa.program import CoreId, Stream

Needs = list[tuple[int, int]]
"""(position, pipe) of the last instruction on each pipe that must be complete first, latest first."""
GmNeeds = tuple[tuple[int, tuple[tuple[int, int], ...]], ...]


class _Access(NamedTuple):
    pipe: int
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    handed_over: bool = False  # the unit flag orders it against the other pipe's accesses to L0C
    atomic: object = None  # atomics of one operation and type may run in any order


def _scan(accesses: Iterable[tuple[int, _Access]]) -> Iterable[tuple[int, Needs]]:
    """Each cell remembers its last write, and each pipe's last read since, with the unit flag and without."""
    written: dict[int, tuple[int, _Access]] = {}
    read: dict[int, dict[int, tuple[int, _Access]]] = {}
    for entry in accesses:
        position, this = entry
        earlier = [written[cell] for cell in this.reads if cell in written]
        for cell in this.writes:
            if cell in written:
                earlier.append(written[cell])
            if cell in read:
                earlier += read.pop(cell).values()
            written[cell] = entry
        reader = 2 * this.pipe + this.handed_over
        for cell in this.reads:
            if cell in read:
                read[cell][reader] = entry
            else:
                read[cell] = {reader: entry}
        last: dict[int, int] = {}
        for at, other in earlier:
            pipe = other.pipe
            if at > last.get(pipe, -1) and pipe != SCALAR:
                if pipe == this.pipe:
                    if not this.atomic or this.atomic != other.atomic:
                        last[pipe] = at
                elif not (this.handed_over and other.handed_over):
                    last[pipe] = at
        yield position, sorted(zip(last.values(), last, strict=True), reverse=True)


class Dependences:
    """For the streams of one launch. The Scalar unit's own work is complete before it issues more, so none needs it."""

    def __init__(self, instructions: list[Instruction], streams: dict[CoreId, Stream]) -> None:
        self._instructions = instructions
        distinct = {id(stream.ops): stream for stream in streams.values()}.values()
        used = sorted({op for stream in distinct for op in np.flatnonzero(np.bincount(stream.ids)).tolist()})
        touched = {op: (instructions[op].reads, instructions[op].writes + instructions[op].spoils) for op in used}
        self._touched = touched
        self._on_chip = Cells(v for both in touched.values() for views in both for v in views if v.space != "gm")
        self._accesses: dict[tuple[int, str], _Access] = {}

        stored = {view.tensor for _, writes in touched.values() for view in writes if view.space == "gm"}
        self._in_gm = Cells(place for s in streams.values() for place in s.places if place.tensor in stored)
        self._gm_role = np.zeros(len(instructions), np.int8)  # 0: none, 1: an input, 2: reads, 3: writes
        for op, (_, writes) in touched.items():
            if (operand := instructions[op].gm) is not None:
                self._gm_role[op] = 3 if operand in writes else 2 if operand.tensor in stored else 1

    def through_gm(self, stream: Stream) -> GmNeeds:
        """These alone depend on where the GM operands lie. Streams that agree in them are synchronised once."""
        roles = self._gm_role[stream.ids]
        positions = np.flatnonzero(roles)
        accesses = []
        for number in np.flatnonzero(roles[positions] > 1).tolist():
            position = int(positions[number])
            instruction, place = self._instructions[stream.ops[position]], stream.places[number]
            cells = self._in_gm.of[place]
            reads, writes = ((), cells) if roles[position] == 3 else (cells, ())
            atomic = (operation := instruction.atomic) and (operation, place.dtype)
            accesses.append((position, _Access(PIPES.index(instruction.pipe), reads, writes, atomic=atomic)))
        return tuple((position, tuple(needs)) for position, needs in _scan(accesses) if needs)

    def within(self, stream: Stream, kind: str, through_gm: GmNeeds) -> list[Needs]:
        """What each instruction of a stream needs, on the chip and through GM."""
        table = {op: self._access(op, kind) for op in set(stream.ops)}
        needs = [found for _, found in _scan(enumerate(map(table.__getitem__, stream.ops)))]
        for position, more in through_gm:
            last = {pipe: at for at, pipe in sorted([*needs[position], *more])}
            needs[position] = sorted(zip(last.values(), last, strict=True), reverse=True)
        return needs

    def _access(self, op: int, kind: str) -> _Access:
        if (op, kind) not in self._accesses:
            instruction, cells = self._instructions[op], self._on_chip
            # A buffer of another core is another memory, whose cells are numbered after this core's own.
            theirs = len(cells.sizes) * (1 + (instruction.peer or 0))
            reads, writes = (
                {
                    cell if view.space in SPACES_OF[kind] else cell + theirs
                    for view in views
                    if view.space != "gm"
                    for cell in cells.of[view]
                }
                for views in self._touched[op]
            )
            pipe = PIPES.index(instruction.pipe)
            self._accesses[op, kind] = _Access(pipe, tuple(reads - writes), tuple(writes), bool(instruction.unit_flag))
        return self._accesses[op, kind]
