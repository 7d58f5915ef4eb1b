"""What the checks remember about each cell of memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from npusim.isa.instruction import Instruction
from npusim.isa.program import CoreId
from npusim.isa.views import Tensor, View

READ, WRITE, SPOIL = "read", "write", "spoil"


@dataclass(slots=True, eq=False)
class Touch:
    """What an instruction does to one operand. `mode` is READ, WRITE, SPOIL or the name of an atomic."""

    instruction: Instruction
    view: View
    mode: str
    cells: tuple[int, ...]
    ordered_cells: tuple[int, ...]  # for a read, without those that the same instruction writes
    overtakes: bool  # whether it can pass earlier work of its own pipe
    unit_flag: bool = False


class Access(NamedTuple):
    """One run of a touch."""

    core: CoreId
    position: int
    touch: Touch


class _Turn:
    """Accesses that may run in any order (reads, or atomics of one kind, or one write), and the turn before them.

    Only the last on each pipe is kept, since whatever follows it follows the pipe's earlier ones. Cells with the same
    history share one turn.
    """

    __slots__ = ("before", "members", "sharing")

    def __init__(self, sharing: object, members: dict[object, Access], before: dict[object, Access]) -> None:
        self.sharing, self.members, self.before = sharing, members, before


_UNTOUCHED = _Turn(None, {}, {})


class Conflicts:
    """Finds the `races`: pairs of conflicting accesses, as (earlier, later) in the order of the visit."""

    def __init__(self, precedes: Callable[[CoreId, int, CoreId, int], bool]) -> None:
        self.races: list[tuple[Access, Access]] = []
        self._precedes = precedes
        self._turns: dict[int, _Turn] = {}

    def visit(self, access: Access) -> None:
        core, _, touch = access
        mode, turns = touch.mode, self._turns
        sharing = READ if mode == READ else None if mode in (WRITE, SPOIL) else (mode, touch.view.dtype)
        lane = (core, touch.instruction.pipe, touch.unit_flag)
        following: dict[_Turn, _Turn] = {}
        met = set[int]()
        for cell in touch.ordered_cells:
            turn = turns.get(cell, _UNTOUCHED)
            if turn not in following:
                if sharing and sharing == turn.sharing:
                    following[turn] = _Turn(sharing, {**turn.members, lane: access}, turn.before)
                else:
                    following[turn] = _Turn(sharing, {lane: access}, turn.members)
                for earlier in following[turn].before.values():
                    if id(earlier) not in met:
                        met.add(id(earlier))
                        if not (self._follows(earlier, access) or self._handed_over(earlier, turn, access)):
                            self.races.append((earlier, access))
            turns[cell] = following[turn]

    def _follows(self, earlier: Access, later: Access) -> bool:
        core, position, touch = earlier
        other, other_position, other_touch = later
        if core == other:
            if touch.instruction.pipe == other_touch.instruction.pipe:
                if not other_touch.overtakes or position == other_position:
                    return True
            elif touch.unit_flag and other_touch.unit_flag:
                return True
        return self._precedes(core, position, other, other_position)

    def _handed_over(self, earlier: Access, turn: _Turn, later: Access) -> bool:
        """Whether a copy out under the unit flag lies between them. Clocks do not hold the order that it adds."""
        return any(
            self._precedes(*earlier[:2], *copy[:2]) and self._follows(copy, later)
            if earlier.touch.mode == READ
            else self._follows(earlier, copy) and self._precedes(*copy[:2], *later[:2])
            for copy in turn.members.values()
            if copy.touch.unit_flag and copy.touch.mode == READ
        )


class StaleRead(NamedTuple):
    """A read of `cells` that do not hold its tensor's values. `writer` wrote them last, if anything did."""

    read: Access
    cells: list[int]
    writer: Access | None
    overwritten: bool  # they held its tensor's values before

    @property
    def is_rubbish(self) -> bool:
        """Whether the cells hold no tensor's values, and not another's."""
        return self.writer is None or self.writer.touch.mode == SPOIL


class Contents:
    """Follows whose values each cell holds."""

    def __init__(self) -> None:
        self._holders: dict[int, Tensor | None] = {}
        self._writers: dict[int, Access] = {}
        self._displaced: set[tuple[int, Tensor]] = set()

    def holds_values(self, cell: int) -> bool:
        return self._holders.get(cell) is not None

    def visit(self, access: Access, stale: list[StaleRead]) -> None:
        touch, holders = access.touch, self._holders
        tensor, mode = touch.view.tensor, touch.mode
        if mode not in (WRITE, SPOIL):
            for cell in touch.cells:
                if holders.get(cell) is not tensor:
                    stale.extend(self._stale_parts(access))
                    break
        if mode != READ:
            holder, writers = None if mode == SPOIL else tensor, self._writers
            for cell in touch.cells:
                writers[cell] = access
                if (previous := holders.get(cell)) is not holder:
                    holders[cell] = holder
                    if previous:
                        self._displaced.add((cell, previous))

    def _stale_parts(self, read: Access) -> Iterator[StaleRead]:
        tensor = read.touch.view.tensor
        parts: dict[tuple[Access | None, bool], list[int]] = defaultdict(list)
        for cell in read.touch.cells:
            if self._holders.get(cell) is not tensor:
                parts[self._writers.get(cell), (cell, tensor) in self._displaced].append(cell)
        for (writer, overwritten), cells in parts.items():
            yield StaleRead(read, cells, writer, overwritten)
