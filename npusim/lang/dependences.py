"""What each instruction of a stream must wait for: the last conflicting access of each pipe, cell by cell."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from npusim.isa.cells import Cells
from npusim.isa.instruction import PIPES, SCALAR, SPACES_OF, Instruction
from npusim.isa.program import CoreId, Stream
from npusim.isa.scalar import landings
from npusim.isa.views import View

NONE = -1
_BATCH = 2**18
"""Touches of cells that are sorted at once, unless the stream itself is longer."""


class _Access(NamedTuple):
    pipe: int
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    handed_over: bool = False  # the unit flag orders it against the other pipe's accesses to L0C
    atomic: int = 0  # atomics of one operation and type have one number, and may run in any order


def _conflicts(table: Sequence[_Access], rows: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Pairs of an earlier and a later access: each with the last write of a cell, and each read with the next."""
    sizes = np.array([(len(each.reads), len(each.writes)) for each in table], np.intp).reshape(-1)
    cells = np.fromiter(chain.from_iterable(each.reads + each.writes for each in table), np.intp)
    owner, is_write = np.divmod(np.repeat(np.arange(len(sizes)), sizes), 2)
    cells, is_write = cells.astype(np.min_scalar_type(cells.max(initial=0))), is_write.astype(bool)
    batches = -(-int((sizes[::2] + sizes[1::2])[rows].sum()) // max(_BATCH, 2 * len(rows)))
    for batch in range(batches):
        ours = np.flatnonzero(cells.astype(np.intp) % batches == batch)
        counts = np.bincount(owner[ours], minlength=len(table))
        lengths = counts[rows]
        access = np.repeat(np.arange(len(rows), dtype=np.intc), lengths)
        touches = np.repeat(np.cumsum(counts)[rows] - np.cumsum(lengths), lengths) + np.arange(len(access))
        cell = cells[ours][touches]
        order = np.argsort(cell, kind="stable")
        cell, access, written = cell[order], access[order], is_write[ours][touches][order]
        writes, reads = np.flatnonzero(written), np.flatnonzero(~written)
        if not len(writes):
            continue
        cell_of_write, writer = cell[writes], access[writes]
        same = cell_of_write[1:] == cell_of_write[:-1]
        yield writer[:-1][same], writer[1:][same]
        cell_of_read, reader, after = cell[reads], access[reads], reads - np.arange(len(reads))
        same = (cell_of_write[after - 1] == cell_of_read) & (after > 0)
        yield writer[after[same] - 1], reader[same]
        same = (cell_of_write.take(after, mode="clip") == cell_of_read) & (after < len(writes))
        yield reader[same], writer[after[same]]


def _scan(table: Sequence[_Access], rows: np.ndarray, positions: np.ndarray, landed: np.ndarray | None) -> np.ndarray:
    """For the accesses `table[rows]` at these positions: the position on each pipe that must be complete first."""
    needs = np.full(len(rows) * len(PIPES), NONE, np.intc)
    pipe, handed_over, atomic = np.array([(each.pipe, *each[3:]) for each in table], np.intc).reshape(-1, 3)[rows].T
    has_exceptions = handed_over.any() or atomic.any()
    for earlier, later in _conflicts(table, rows):
        source, needed = pipe[earlier], positions[earlier]
        if landed is not None:
            is_complete = (pipe[later] == SCALAR) | (landed[needed] <= positions[later])
            needed[(source == SCALAR) & is_complete] = NONE
        if has_exceptions:
            commute = (atomic[earlier] == atomic[later]) & (atomic[later] > 0)
            needed[np.where(source == pipe[later], commute, handed_over[earlier] & handed_over[later] > 0)] = NONE
        np.maximum.at(needs, later.astype(np.intp) * len(PIPES) + source, needed)
    return needs.reshape(-1, len(PIPES))


class Dependences:
    """For the streams of one launch."""

    def __init__(self, instructions: list[Instruction], streams: dict[CoreId, Stream]) -> None:
        distinct = {id(stream.ops): stream for stream in streams.values()}.values()
        used = sorted({op for stream in distinct for op in np.flatnonzero(np.bincount(stream.ids)).tolist()})
        touched = {op: (instructions[op].reads, instructions[op].writes + instructions[op].spoils) for op in used}
        self._instructions, self._touched = instructions, touched
        # Scalar accesses need no order among themselves, so they do not cut cells: each takes those that it falls in.
        views = (view for op in used if not instructions[op].element_beside for both in touched[op] for view in both)
        self._on_chip = Cells(view for view in views if view.space != "gm")
        self._accesses: dict[tuple[int, str], _Access] = {}
        self._landed = {id(stream.ops): _landed(instructions, stream) for stream in distinct}

        stored = {view.tensor for _, writes in touched.values() for view in writes if view.space == "gm"}
        self._in_gm = Cells(place for s in streams.values() for place in s.places if place.tensor in stored)
        self._gm_role = np.zeros(len(instructions), np.int8)  # 0: none, 1: an input, 2: reads, 3: writes
        self._atomics: dict[object, int] = {None: 0}
        for op, (reads, writes) in touched.items():
            if (operand := instructions[op].gm) is not None:
                self._gm_role[op] = 3 if operand in writes else 2 if reads and operand.tensor in stored else 1

    def through_gm(self, stream: Stream) -> bytes:
        """The needs that depend on where the GM operands lie. Streams that agree in them are synchronised once."""
        roles = self._gm_role[stream.ids]
        positions = np.flatnonzero(roles).astype(np.intc)
        numbers = np.flatnonzero(roles[positions] > 1)
        positions, places = positions[numbers], [stream.places[number] for number in numbers.tolist()]
        known: dict[tuple[int, View], int] = {}
        rows = [known.setdefault(each, len(known)) for each in zip(stream.ids[positions].tolist(), places, strict=True)]
        table = [self._gm_access(*each) for each in known]
        written = [cell for each in table for cell in each.writes]
        is_read = not set(written).isdisjoint(chain.from_iterable(each.reads for each in table))
        if not written or not (is_read or len(rows) > len(table) or len(set(written)) < len(written)):
            return b""
        needs = _scan(table, np.array(rows), positions, self._landed[id(stream.ops)])
        return np.column_stack([positions, needs])[(needs != NONE).any(axis=1)].tobytes()

    def within(self, stream: Stream, kind: str, through_gm: bytes) -> np.ndarray:
        """By position and pipe: the last position that must be complete first, on the chip or through GM, or NONE."""
        ids, row_of = stream.ids, np.full(len(self._instructions), NONE)
        ops = [op for op in np.flatnonzero(np.bincount(ids)).tolist() if not self._instructions[op].element_beside]
        row_of[ops] = range(len(ops))
        table, rows = [self._access(op, kind) for op in ops], row_of[ids]
        if stream.elements:
            beside, known = rows == NONE, dict[tuple[int, View], int]()
            pairs = zip(ids[beside].tolist(), stream.elements, strict=False)
            rows[beside] = [known.setdefault(each, len(ops) + len(known)) for each in pairs]
            table += [self._scalar_access(*each) for each in known]
        needs = _scan(table, rows, np.arange(len(ids), dtype=np.intc), self._landed[id(stream.ops)])
        more = np.frombuffer(through_gm, np.intc).reshape(-1, 1 + len(PIPES))
        needs[more[:, 0]] = np.maximum(needs[more[:, 0]], more[:, 1:])
        return needs

    def _gm_access(self, op: int, place: View) -> _Access:
        instruction, cells = self._instructions[op], self._in_gm.of[place]
        reads, writes = ((), cells) if self._gm_role[op] == 3 else (cells, ())
        operation = (instruction.atomic, place.dtype) if instruction.atomic else None
        atomic = self._atomics.setdefault(operation, len(self._atomics))
        return _Access(PIPES.index(instruction.pipe), reads, writes, atomic=atomic)

    def _scalar_access(self, op: int, element: View) -> _Access:
        cells = self._on_chip.under(element)
        return _Access(SCALAR, cells, ()) if self._touched[op][0] else _Access(SCALAR, (), cells)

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


def _landed(instructions: list[Instruction], stream: Stream) -> np.ndarray | None:
    """`landings` by position, if the stream has scalar accesses."""
    if not (found := landings(instructions, stream.ids)):
        return None
    landed = np.zeros(len(stream), np.intc)
    landed[list(found)] = list(found.values())
    return landed
