"""Automatic synchronisation: the flags and barriers that a stream's dependences need, and no more.

Each pipe keeps a vector clock of what it knows to be complete. A dependence that the clock does not cover gets a set
directly after its producer, so that buffers keep overlapping, and a wait directly before its consumer.
"""

from __future__ import annotations

from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from npusim.hardware.model import Hardware
from npusim.isa.cells import Cells
from npusim.isa.instruction import PIPES, SCALAR, SPACES_OF, Instruction
from npusim.isa.program import CoreId, Stream
from npusim.isa.scalar import CleanCache, Load, Store, landings
from npusim.isa.sync import Barrier, Flag, SetFlag, WaitFlag, drains_core, has_flags
from npusim.isa.views import View

Needs = list[tuple[int, int]]
"""(position, pipe) of the last instruction on each pipe that must be complete first, latest first."""
GmNeeds = tuple[tuple[int, tuple[tuple[int, int], ...]], ...]
Clock = tuple[int, ...]
"""For each pipe, the last position known to be complete."""


def synchronise(
    chip: Hardware, instructions: list[Instruction], streams: dict[CoreId, Stream], clean_cache: bool = True
) -> dict[CoreId, Stream]:
    """The streams with flags and barriers put in. The new instructions are appended to `instructions`."""
    streams = _with_cleans(instructions, streams) if clean_cache else streams
    dependences = Dependences(instructions, streams)
    interned: dict[tuple[Any, ...], int] = {}
    done: dict[tuple[Any, ...], array[int]] = {}
    synced = {}
    for core, stream in streams.items():
        through_gm = dependences.through_gm(stream)
        key = (id(stream.ops), through_gm)
        if key not in done:
            needs = dependences.within(stream, core.kind, through_gm)
            planner = _Planner(chip, core.kind, instructions, stream.ops, needs, set())
            while not planner.plan():
                planner = _Planner(chip, core.kind, instructions, stream.ops, needs, planner.scarce)
            done[key] = planner.insert(interned)
        synced[core] = replace(stream, ops=done[key])
    return synced


def add_compiler_sync(
    chip: Hardware, instructions: list[Instruction], streams: dict[CoreId, Stream]
) -> dict[CoreId, Stream]:
    """The streams with what Ascend C's compiler adds to a kernel's own sync on vector cores."""
    ours = {core: stream for core, stream in streams.items() if core.kind == "vector"}
    dependences, interned = Dependences(instructions, ours), dict[tuple[Any, ...], int]()
    through_gm = any(isinstance(each, Load | Store) and each.gm for each in instructions)
    done: dict[tuple[Any, ...], array[int]] = {}
    for core, stream in ours.items():
        if (key := (id(stream.ops), dependences.through_gm(stream) if through_gm else ())) not in done:
            needs = dependences.within(stream, core.kind, key[1])
            planner = _CompilerPlanner(chip, core.kind, instructions, stream.ops, needs, set())
            planner.plan()
            done[key] = planner.insert(interned)
        ours[core] = replace(stream, ops=done[key])
    return streams | ours


def _with_cleans(instructions: list[Instruction], streams: dict[CoreId, Stream]) -> dict[CoreId, Stream]:
    """Clean the Scalar unit's cache where a core's copies and its scalar accesses take turns at one tensor in GM."""
    in_gm = {op: each.gm.tensor for op, each in enumerate(instructions) if each.gm and (each.reads or each.writes)}
    scalar = {op for op in in_gm if isinstance(instructions[op], Load | Store)}
    writes = {op for op in in_gm if any(view.space == "gm" for view in instructions[op].writes)}
    contested = set.intersection(*({in_gm[op] for op in ops} for ops in (scalar, writes, in_gm.keys() - scalar)))
    if not contested:
        return streams
    by_hand = [op for op, each in enumerate(instructions) if isinstance(each, CleanCache) and not each.line]
    watched = [*by_hand, *(op for op, tensor in in_gm.items() if tensor in contested)]

    @cache
    def clean_before(op: int) -> int:
        instructions.append(_serving(CleanCache(), instructions[op]))
        return len(instructions) - 1

    done: dict[int, array[int]] = {}
    for stream in {id(stream.ops): stream for stream in streams.values()}.values():
        held, dirty, stale, places = set[object](), set[object](), set[object](), []
        for position in np.flatnonzero(np.isin(stream.ids, watched)).tolist():
            op = stream.ops[position]
            tensor = in_gm.get(op)
            if tensor is None or tensor in (stale if op in scalar else dirty):
                places += [position] * (tensor is not None)
                held, dirty, stale = set(), set(), set()
            if op in scalar:
                held.add(tensor)
            if op in writes and tensor in held:
                (dirty if op in scalar else stale).add(tensor)
        cleans = [clean_before(stream.ops[position]) for position in places]
        done[id(stream.ops)] = array("i", np.insert(stream.ids, np.array(places, np.intp), cleans).tobytes())
    return {core: replace(stream, ops=done[id(stream.ops)]) for core, stream in streams.items()}


def _serving(new: Instruction, served: Instruction) -> Instruction:
    new.site, new.callers, new.region, new.part, new.automatic = served.site, served.callers, served.region, 1, True
    return new


class _Access(NamedTuple):
    pipe: int
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    handed_over: bool = False  # the unit flag orders it against the other pipe's accesses to L0C
    atomic: object = None  # atomics of one operation and type may run in any order


def _scan(accesses: Iterable[tuple[int, _Access]], landed: dict[int, int]) -> Iterable[tuple[int, Needs]]:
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
            if at > last.get(pipe, -1) and (pipe != SCALAR or (this.pipe != SCALAR and landed[at] > position)):
                if pipe == this.pipe:
                    if not this.atomic or this.atomic != other.atomic:
                        last[pipe] = at
                elif not (this.handed_over and other.handed_over):
                    last[pipe] = at
        yield position, sorted(zip(last.values(), last, strict=True), reverse=True)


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
        self._landed = {id(stream.ops): landings(instructions, stream.ids) for stream in distinct}

        stored = {view.tensor for _, writes in touched.values() for view in writes if view.space == "gm"}
        self._in_gm = Cells(place for s in streams.values() for place in s.places if place.tensor in stored)
        self._gm_role = np.zeros(len(instructions), np.int8)  # 0: none, 1: an input, 2: reads, 3: writes
        for op, (reads, writes) in touched.items():
            if (operand := instructions[op].gm) is not None:
                self._gm_role[op] = 3 if operand in writes else 2 if reads and operand.tensor in stored else 1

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
        return tuple((at, tuple(needs)) for at, needs in _scan(accesses, self._landed[id(stream.ops)]) if needs)

    def within(self, stream: Stream, kind: str, through_gm: GmNeeds) -> list[Needs]:
        """What each instruction of a stream needs, on the chip and through GM."""
        table = {op: self._access(op, kind) for op in set(stream.ops) if not self._instructions[op].element_beside}
        elements = iter(stream.elements)
        accesses = (table.get(op) or self._scalar_access(op, next(elements)) for op in stream.ops)
        needs = [found for _, found in _scan(enumerate(accesses), self._landed[id(stream.ops)])]
        for position, more in through_gm:
            last = {pipe: at for at, pipe in sorted([*needs[position], *more])}
            needs[position] = sorted(zip(last.values(), last, strict=True), reverse=True)
        return needs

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


@dataclass(slots=True)
class _Edge:
    """A set after the instruction at `producer`, and its wait before the one at `consumer`."""

    source: int
    target: int
    id: int
    producer: int
    consumer: int


@dataclass
class _Planner:
    """Places the flags of one stream.

    A pair of pipes that runs out of ids is planned again as `scarce`: neighbouring consumers then share one flag, and
    the last id is kept for a handshake that frees all the others.
    """

    chip: Hardware
    kind: str
    instructions: list[Instruction]
    ops: array[int]
    needs: list[Needs]
    scarce: set[tuple[int, int]]

    def __post_init__(self) -> None:
        chip, kind = self.chip, self.kind
        self.ids = max(2, chip.sync.flag_ids - chip.sync.reserved_flag_ids)
        self.linked = [[has_flags(chip, kind, source, target) for target in PIPES] for source in PIPES]
        self.clocks: list[Clock] = [(-1,) * len(PIPES)] * len(PIPES)
        self.clock_at: list[Clock] = []  # what each instruction's pipe knew when it started
        self.last_on = [-1] * len(PIPES)
        self.edges: list[_Edge] = []
        self.holders: dict[tuple[int, int], list[_Edge]] = defaultdict(list)  # the latest user of each id
        self.latest: dict[tuple[int, int], _Edge] = {}
        self.extra: dict[int, list[tuple[Any, ...]]] = defaultdict(list)  # barriers and handshakes, before a position

    def plan(self) -> bool:
        """False if a pair of pipes has just run out of ids."""
        clocks, clock_at, last_on = self.clocks, self.clock_at, self.last_on
        pipe_of = {op: PIPES.index(self.instructions[op].pipe) for op in set(self.ops)}
        barriers = {
            op for op in pipe_of if isinstance(self.instructions[op], Barrier) or drains_core(self.instructions[op])
        }
        unordered = {op for op in pipe_of if self.instructions[op].needs_barrier(self.chip)}
        run_start, previous = 0, SCALAR
        for position, (op, needs) in enumerate(zip(self.ops, self.needs, strict=True)):
            pipe = pipe_of[op]
            if pipe != previous:
                run_start, previous = position, pipe
            own = -1
            for producer, source in needs:
                if source == pipe:
                    own = producer
                elif producer > clocks[pipe][source] and not self._order(source, pipe, producer, position, run_start):
                    return False
            if own > clocks[pipe][pipe] and op in unordered:
                self.extra[position].append((Barrier, PIPES[pipe]))
                self._drain(pipe, position)
            elif op in barriers:
                self._drain(pipe, position)
            clock_at.append(clocks[pipe])
            last_on[pipe] = position
        return True

    def _drain(self, pipe: int, position: int) -> None:
        """A barrier just before `position`. On the Scalar unit it is one for all pipes."""
        if pipe == SCALAR:
            self.clocks[:] = [(position - 1,) * len(PIPES)] * len(PIPES)
        else:
            clock = self.clocks[pipe]
            self.clocks[pipe] = (*clock[:pipe], position - 1, *clock[pipe + 1 :])

    def _learn(self, target: int, source: int, known: Clock, producer: int) -> None:
        known = (*known[:source], producer, *known[source + 1 :])
        # What the Scalar unit has waited for comes before all that it issues afterwards.
        for pipe in range(len(PIPES)) if target == SCALAR else (target,):
            self.clocks[pipe] = tuple(map(max, self.clocks[pipe], known))

    def _order(self, source: int, target: int, producer: int, consumer: int, run_start: int) -> bool:
        pair = (source, target)
        if not self.linked[source][target]:
            self.extra[consumer].append((Barrier, "all"))
            self._drain(SCALAR, consumer)
            return True
        scarce, latest, holders = pair in self.scarce, self.latest.get(pair), self.holders[pair]
        known = self.clock_at[producer]
        if scarce and latest and latest.consumer >= run_start and producer < latest.consumer:
            latest.producer = producer
        else:
            # An id is free again once its last wait is ordered before the new set.
            passed = producer if target == SCALAR else known[target]
            free = next((edge.id for edge in holders if edge.consumer <= passed), len(holders))
            if free == self.ids - scarce:
                self.scarce |= {pair, pair[::-1]}
                return scarce and self._handshake(source, target, consumer)
            self.latest[pair] = edge = _Edge(source, target, free, producer, consumer)
            holders[free : free + 1] = [edge]
            self.edges.append(edge)
        self._learn(target, source, known, producer)
        return True

    def _handshake(self, source: int, target: int, position: int) -> bool:
        """A reverse flag and then a forward one: both pipes meet here, so every id of the pair is free."""
        for first, second in ((target, source), (source, target)):
            flag = (PIPES[first], PIPES[second], self.ids - 1)
            self.extra[position] += [(SetFlag, *flag), (WaitFlag, *flag)]
            self._learn(second, first, self.clocks[first], self.last_on[first])
        self.holders[source, target].clear()
        self.latest.pop((source, target), None)
        return True

    def _insertions(self) -> Iterator[tuple[int, int, tuple[Any, ...]]]:
        """(sort key, the instruction served, what to insert). Position p sorts as 4p + 2."""
        for edge in self.edges:
            flag = (PIPES[edge.source], PIPES[edge.target], edge.id)
            yield 4 * edge.producer + 3, edge.producer, (SetFlag, *flag)
            yield 4 * edge.consumer, edge.consumer, (WaitFlag, *flag)
        for position, extras in self.extra.items():
            yield from ((4 * position + 1, position, extra) for extra in extras)

    def insert(self, interned: dict[tuple[Any, ...], int]) -> array[int]:
        keys, added = [], []
        for key, position, recipe in self._insertions():
            served = self.instructions[self.ops[position]]
            name = (recipe, served.site, served.callers, served.region, self.kind)
            if name not in interned:
                interned[name] = len(self.instructions)
                new = recipe[0](*recipe[1:])
                new.bind(self.chip, self.kind)
                self.instructions.append(_serving(new, served))
            keys.append(key)
            added.append(interned[name])
        order = np.argsort(np.concatenate([4 * np.arange(len(self.ops)) + 2, keys]), kind="stable")
        merged = np.concatenate([np.frombuffer(self.ops, np.intc), np.array(added, np.intc)])
        return array("i", merged[order].tobytes())


class _CompilerPlanner(_Planner):
    """Follows a stream's own flags, and adds only barriers on V and flags to and from S.

    The compiler does not see what a kernel does through a plain pointer.
    """

    def plan(self) -> bool:
        table, clocks, vector = self.instructions, self.clocks, PIPES.index("v")
        pipe_of = {op: PIPES.index(table[op].pipe) for op in set(self.ops)}
        unseen = {op for op in pipe_of if (table[op].word or "").endswith("pointer")}
        flags = {op: each.flag for op in pipe_of if isinstance(each := table[op], Flag)}
        barriers = {op for op in pipe_of if isinstance(table[op], Barrier) or drains_core(table[op])}
        raised: dict[tuple[str, str, int], tuple[int, Clock, int]] = {}
        for position, (op, needs) in enumerate(zip(self.ops, self.needs, strict=True)):
            pipe = pipe_of[op]
            if op in flags:
                if isinstance(table[op], SetFlag):
                    raised[flags[op]] = (pipe, clocks[pipe], position)
                elif flags[op] in raised:
                    self._learn(pipe, *raised.pop(flags[op]))
            elif op in barriers:
                self._drain(pipe, position)
            for producer, source in needs:
                if producer <= clocks[pipe][source] or op in unseen or self.ops[producer] in unseen:
                    continue
                if source == pipe == vector and table[op].needs_barrier(self.chip):
                    self.extra[position].append((Barrier, "v"))
                    self._drain(pipe, position)
                elif source != pipe and SCALAR in (source, pipe):
                    pair = PIPES[source], PIPES[pipe]
                    number = max((n for n in range(self.chip.sync.flag_ids) if (*pair, n) not in raised), default=0)
                    self.extra[position] += [(SetFlag, *pair, number), (WaitFlag, *pair, number)]
                    self._learn(pipe, source, clocks[source], position - 1)
        return True
