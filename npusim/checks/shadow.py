"""What the checks remember about each cell of memory."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from npusim.isa.instruction import Instruction
from npusim.isa.program import CoreId
from npusim.isa.views import Tensor, View

READ, WRITE, SPOIL = "read", "write", "spoil"


@dataclass(slots=True, eq=False)
class OperandUse:
    """What an instruction does to one operand. `mode` is READ, WRITE, SPOIL or the name of an atomic."""

    instruction: Instruction
    view: View
    mode: str
    cells: tuple[int, ...]
    ordered_cells: tuple[int, ...]  # for a read, without those that the same instruction writes
    overtakes: bool  # whether it can pass earlier work of its own pipe
    unit_flag: bool = False


class Access(NamedTuple):
    """One run of a use."""

    core: CoreId
    position: int
    use: OperandUse


class _Epoch:
    """Accesses that may run in any order (reads, or atomics of one kind, or one write), and the epoch before them.

    Only the last on each pipe is kept, since whatever follows it follows the pipe's earlier ones. Cells with the same
    history share one epoch.
    """

    __slots__ = ("before", "members", "sharing")

    def __init__(self, sharing: object, members: dict[object, Access], before: dict[object, Access]) -> None:
        self.sharing, self.members, self.before = sharing, members, before


_UNTOUCHED = _Epoch(None, {}, {})


class Conflicts:
    """Finds the `races`: pairs of conflicting accesses, as (earlier, later) in the order of the visit."""

    def __init__(self, precedes: Callable[[CoreId, int, CoreId, int], bool]) -> None:
        self.races: list[tuple[Access, Access]] = []
        self._precedes = precedes
        self._epochs: dict[int, _Epoch] = {}

    def visit(self, access: Access) -> None:
        core, _, use = access
        mode, epochs = use.mode, self._epochs
        sharing = READ if mode == READ else None if mode in (WRITE, SPOIL) else (mode, use.view.dtype)
        lane = (core, use.instruction.pipe, use.unit_flag)
        following: dict[_Epoch, _Epoch] = {}
        met = set[int]()
        for cell in use.ordered_cells:
            epoch = epochs.get(cell, _UNTOUCHED)
            if epoch not in following:
                if sharing and sharing == epoch.sharing:
                    following[epoch] = _Epoch(sharing, {**epoch.members, lane: access}, epoch.before)
                else:
                    following[epoch] = _Epoch(sharing, {lane: access}, epoch.members)
                for earlier in following[epoch].before.values():
                    if id(earlier) not in met:
                        met.add(id(earlier))
                        if not (self._follows(earlier, access) or self._handed_over(earlier, epoch, access)):
                            self.races.append((earlier, access))
            epochs[cell] = following[epoch]

    def _follows(self, earlier: Access, later: Access) -> bool:
        core, position, use = earlier
        other, other_position, other_use = later
        if core == other:
            if use.instruction.pipe == other_use.instruction.pipe:
                if not other_use.overtakes or position == other_position:
                    return True
            elif use.unit_flag and other_use.unit_flag:
                return True
        return self._precedes(core, position, other, other_position)

    def _handed_over(self, earlier: Access, epoch: _Epoch, later: Access) -> bool:
        """Whether a copy out under the unit flag lies between them. Clocks do not hold the order that it adds."""
        return any(
            self._precedes(*earlier[:2], *copy[:2]) and self._follows(copy, later)
            if earlier.use.mode == READ
            else self._follows(earlier, copy) and self._precedes(*copy[:2], *later[:2])
            for copy in epoch.members.values()
            if copy.use.unit_flag and copy.use.mode == READ
        )


class StaleRead(NamedTuple):
    """A read of `cells` that do not hold its tensor's values. `writer` wrote them last, if anything did."""

    read: Access
    cells: list[int]
    writer: Access | None
    overwritten: bool  # they held its tensor's values before

    @property
    def is_garbage(self) -> bool:
        """Whether the cells hold no tensor's values, and not another's."""
        return self.writer is None or self.writer.use.mode == SPOIL


class Contents:
    """Follows whose values each cell holds."""

    def __init__(self, holders: dict[int, Tensor | None] | None = None) -> None:
        self._holders = holders or {}
        self._writers: dict[int, Access] = {}
        self._displaced: set[tuple[int, Tensor]] = set()

    def unwritten(self, cells: tuple[int, ...]) -> list[int]:
        return [cell for cell in cells if self._holders.get(cell) is None]

    def visit(self, access: Access, stale: list[StaleRead]) -> None:
        use, holders = access.use, self._holders
        tensor, mode = use.view.tensor, use.mode
        if mode not in (WRITE, SPOIL):
            for cell in use.cells:
                if holders.get(cell) is not tensor:
                    stale.extend(self._stale_parts(access))
                    break
        if mode != READ:
            holder, writers = None if mode == SPOIL else tensor, self._writers
            for cell in use.cells:
                writers[cell] = access
                if (previous := holders.get(cell)) is not holder:
                    holders[cell] = holder
                    if previous:
                        self._displaced.add((cell, previous))

    def _stale_parts(self, read: Access) -> Iterator[StaleRead]:
        tensor = read.use.view.tensor
        parts: dict[tuple[Access | None, bool], list[int]] = defaultdict(list)
        for cell in read.use.cells:
            if self._holders.get(cell) is not tensor:
                parts[self._writers.get(cell), (cell, tensor) in self._displaced].append(cell)
        for (writer, overwritten), cells in parts.items():
            yield StaleRead(read, cells, writer, overwritten)
