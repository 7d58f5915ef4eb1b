"""Automatic synchronisation: the flags and barriers that a stream's dependences need, and no more.

Each pipe keeps a vector clock of what it knows to be complete. A dependence that the clock does not cover gets a set
directly after its producer, so that buffers keep overlapping, and a wait directly before its consumer.
"""

from __future__ import annotations

from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import chain
from typing import Any

import numpy as np

from npusim.hardware.model import Hardware
from npusim.isa.instruction import PIPES, SCALAR, Instruction
from npusim.isa.program import CoreId, Stream
from npusim.isa.scalar import CleanCache, Load, Store
from npusim.isa.sync import Barrier, Flag, SetFlag, WaitFlag, drains_core, has_flags
from npusim.lang.dependences import NONE, Dependences

Clock = list[int]
"""For each pipe, the last position known to be complete."""
_BARRIER = len(PIPES)
"""In place of a need's pipe: the instruction is a barrier."""
_MOST_AT_ONCE = 2**14
"""Needs that are held as Python's numbers."""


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
        if (key := (id(stream.ops), dependences.through_gm(stream) if through_gm else b"")) not in done:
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
    needs: np.ndarray
    scarce: set[tuple[int, int]]

    def __post_init__(self) -> None:
        self.ids = max(2, self.chip.sync.flag_ids - self.chip.sync.reserved_flag_ids)
        self.op_at = np.frombuffer(self.ops, np.intc)
        self.used = {op: self.instructions[op] for op in np.flatnonzero(np.bincount(self.op_at)).tolist()}
        self.pipe_at = self._by_position(lambda each: PIPES.index(each.pipe))
        self.positions = {pipe: at for pipe in range(len(PIPES)) if len(at := np.flatnonzero(self.pipe_at == pipe))}
        self.others = [[pipe for pipe in self.positions if pipe != source] for source in range(len(PIPES))]
        # Each pipe's clock, and those that it had from each earlier position on. Its own entry alone changes in place.
        self.clocks: list[Clock] = [[NONE] * len(PIPES) for _ in PIPES]
        self.history = [([NONE], [clock]) for clock in self.clocks]
        self.edges = array("i")  # in threes: a set's producer, its wait's consumer, and their id
        self.recipes: dict[tuple[Any, ...], int] = {}
        self.extra = array("i")  # in twos: a position, and the recipe of a barrier or a handshake's flag before it

    def _by_position(self, figure: Callable[[Instruction], int]) -> np.ndarray:
        by_op = np.zeros(len(self.instructions), np.int8)
        by_op[list(self.used)] = list(map(figure, self.used.values()))
        return by_op[self.op_at]

    def _in_order(self, needs: np.ndarray, barriers: np.ndarray) -> Iterator[tuple[int, int, int, int]]:
        """Each need as its position, that one's pipe, and the pipe and position that it waits for.

        An instruction's latest producers come first, then its own pipe, and then whether it is a barrier.
        """
        consumer, source = np.nonzero(np.column_stack([needs != NONE, barriers]))
        target = self.pipe_at[consumer]
        producer = np.where(source == _BARRIER, len(needs), needs[consumer, source % _BARRIER])
        rank = np.where(source == _BARRIER, -2, np.where(source == target, -1, producer))
        table = np.stack([consumer, target, source, producer])[:, np.argsort(consumer * (len(needs) + 3) - rank)]
        parts = (table[:, start : start + _MOST_AT_ONCE].tolist() for start in range(0, len(consumer), _MOST_AT_ONCE))
        return chain.from_iterable(zip(*part, strict=True) for part in parts)

    def _news(self) -> np.ndarray:
        """The needs, less those that a pipe meets by its own order or has plainly met before."""
        needs, in_order = self.needs.copy(), self._by_position(lambda each: not each.needs_barrier(self.chip)) > 0
        needs[in_order, self.pipe_at[in_order]] = NONE
        for at in self.positions.values():
            ours = needs[at]
            ours[1:][ours[1:] <= np.maximum.accumulate(ours)[:-1]] = NONE
            needs[at] = ours
        return needs

    def plan(self) -> bool:
        """False if a pair of pipes has just run out of ids."""
        clocks, history, others, edges, pipes = self.clocks, self.history, self.others, self.edges, range(len(PIPES))
        barriers = self._by_position(lambda each: isinstance(each, Barrier) or drains_core(each)) > 0
        own_barrier = [self._recipe(Barrier, pipe) for pipe in PIPES]
        pairs = [[self._ids_of(source, target) for target in pipes] for source in pipes]
        latest: dict[tuple[int, int], int] = {}  # where a scarce pair's last edge lies in `edges`
        for position, target, source, producer in self._in_order(self._news(), barriers):
            clock = clocks[target]
            if source == _BARRIER:
                self._drain(target, position)
                continue
            if producer <= clock[source]:
                continue
            if source == target:
                self.extra.extend((position, own_barrier[target]))
                clock[target] = position - 1
                continue
            if (pair := pairs[source][target]) is None:
                self._add(position, Barrier, "all")
                self._drain(SCALAR, position)
                continue
            holders, most = pair
            since, earlier = history[source]
            known = earlier[bisect_right(since, producer) - 1]
            scarce = most != self.ids
            if not (scarce and self._shares_flag(latest.get((source, target)), producer, position)):
                # An id is free again once its last wait is ordered before the new set.
                passed, free = known[target] if target != SCALAR else producer, 0
                for consumer in holders:
                    if consumer <= passed:
                        holders[free] = position
                        break
                    free += 1
                else:
                    if free == most:
                        self.scarce |= {(source, target), (target, source)}
                        if not scarce:
                            return False
                        self._handshake(source, target, position)
                        holders.clear()
                        latest.pop((source, target), None)
                        continue
                    holders.append(position)
                if scarce:
                    latest[source, target] = len(edges)
                edges.fromlist([producer, position, free])
            if target == SCALAR:
                self._learn(target, source, known, producer, position)
                continue
            clocks[target] = clock = clock[:]  # `_learn`, without the call
            for other in others[source]:
                if known[other] > clock[other]:
                    clock[other] = known[other]
            clock[source] = producer
            since, earlier = history[target]
            since.append(position)
            earlier.append(clock)
        return True

    def _ids_of(self, source: int, target: int) -> tuple[list[int], int] | None:
        """For a pair of pipes that has flags: a list for the latest consumer of each id, and how many it may use."""
        linked = has_flags(self.chip, self.kind, PIPES[source], PIPES[target])
        return ([], self.ids - ((source, target) in self.scarce)) if linked else None

    def _shares_flag(self, edge: int | None, producer: int, consumer: int) -> bool:
        """Move an edge's set on to this producer, if its wait lies after it and in the consumer's run on one pipe."""
        if edge is None or producer >= (first := self.edges[edge + 1]):
            return False
        if self._runs[first] != self._runs[consumer]:
            return False
        self.edges[edge] = producer
        return True

    @cached_property
    def _runs(self) -> list[int]:
        return np.cumsum(np.diff(self.pipe_at, prepend=0) != 0).tolist()

    def _recipe(self, *recipe: Any) -> int:
        return self.recipes.setdefault(recipe, len(self.recipes))

    def _add(self, position: int, *recipe: Any) -> None:
        self.extra.extend((position, self._recipe(*recipe)))

    def _set_clock(self, pipe: int, clock: Clock, position: int) -> None:
        since, earlier = self.history[pipe]
        self.clocks[pipe] = clock
        since.append(position)
        earlier.append(clock)

    def _drain(self, pipe: int, position: int) -> None:
        """A barrier just before `position`. On the Scalar unit it is one for all pipes."""
        if pipe != SCALAR:
            self.clocks[pipe][pipe] = position - 1
            return
        for each in self.positions:
            self._set_clock(each, [position - 1] * len(PIPES), position)

    def _learn(self, target: int, source: int, known: Clock, producer: int, position: int) -> None:
        known = [*known[:source], producer, *known[source + 1 :]]
        # What the Scalar unit has waited for comes before all that it issues afterwards.
        for pipe in self.positions if target == SCALAR else (target,):
            self._set_clock(pipe, [a if a > b else b for a, b in zip(self.clocks[pipe], known, strict=True)], position)

    def _handshake(self, source: int, target: int, position: int) -> None:
        """A reverse flag and then a forward one: both pipes meet here, so every id of the pair is free."""
        for first, second in ((target, source), (source, target)):
            for kind in (SetFlag, WaitFlag):
                self._add(position, kind, PIPES[first], PIPES[second], self.ids - 1)
            earlier = self.positions[first][: self.positions[first].searchsorted(position)]
            self._learn(second, first, self.clocks[first], int(earlier[-1]) if len(earlier) else NONE, position)

    def insert(self, interned: dict[tuple[Any, ...], int]) -> array[int]:
        """The stream with all that was planned. Position p sorts as 4p + 2, between its waits and its sets."""
        edges, extra = (np.array(self.edges, np.intp).reshape(-1, 3), np.array(self.extra, np.intp).reshape(-1, 2))
        shape, ends = (len(PIPES), len(PIPES), self.ids, 2), edges[:, :2]
        flags = np.ravel_multi_index((*self.pipe_at[ends].T, edges[:, 2], 0), shape)
        recipes = list(self.recipes)
        served = np.concatenate([ends.reshape(-1), extra[:, 0]])
        numbers = np.concatenate([np.add.outer(flags, [0, 1]).reshape(-1) + len(recipes), extra[:, 1]])
        kinds, firsts, kind_of = np.unique(numbers << 32 | self.op_at[served], return_index=True, return_inverse=True)
        added = np.empty(len(kinds), np.intc)
        for kind in np.argsort(firsts).tolist():
            number, op = divmod(int(kinds[kind]), 2**32)
            if number < len(recipes):
                recipe = recipes[number]
            else:
                rest, is_wait = divmod(number - len(recipes), 2)
                pair, flag = divmod(rest, self.ids)
                recipe = (WaitFlag if is_wait else SetFlag, PIPES[pair // len(PIPES)], PIPES[pair % len(PIPES)], flag)
            added[kind] = self._intern(recipe, self.instructions[op], interned)
        keys = np.concatenate([4 * np.arange(len(self.ops)) + 2, (4 * ends + [3, 0]).reshape(-1), 4 * extra[:, 0] + 1])
        return array("i", np.concatenate([self.op_at, added[kind_of]])[np.argsort(keys, kind="stable")].tobytes())

    def _intern(self, recipe: tuple[Any, ...], served: Instruction, interned: dict[tuple[Any, ...], int]) -> int:
        name = (recipe, served.site, served.callers, served.region, self.kind)
        if name not in interned:
            interned[name] = len(self.instructions)
            new = recipe[0](*recipe[1:])
            new.bind(self.chip, self.kind)
            self.instructions.append(_serving(new, served))
        return interned[name]


class _CompilerPlanner(_Planner):
    """Follows a stream's own flags, and adds only barriers on V and flags to and from S.

    The compiler does not see what a kernel does through a plain pointer.
    """

    def plan(self) -> bool:
        table, clocks, vector = self.used, self.clocks, PIPES.index("v")
        unseen = {op for op, each in table.items() if (each.word or "").endswith("pointer")}
        flags = {op: each.flag for op, each in table.items() if isinstance(each, Flag)}
        is_sync = self._by_position(lambda each: isinstance(each, Flag | Barrier) or drains_core(each)) > 0
        raised: dict[tuple[str, str, int], tuple[int, Clock, int]] = {}
        for position, pipe, source, producer in self._in_order(self.needs, is_sync):
            op = self.ops[position]
            if source == _BARRIER:
                if op not in flags:
                    self._drain(pipe, position)
                elif isinstance(table[op], SetFlag):
                    raised[flags[op]] = (pipe, clocks[pipe], position)
                elif flags[op] in raised:
                    self._learn(pipe, *raised.pop(flags[op]), position)
            elif producer <= clocks[pipe][source] or op in unseen or self.ops[producer] in unseen:
                continue
            elif source == pipe == vector and table[op].needs_barrier(self.chip):
                self._add(position, Barrier, "v")
                self._drain(pipe, position)
            elif source != pipe and SCALAR in (source, pipe):
                pair = PIPES[source], PIPES[pipe]
                number = max((n for n in range(self.chip.sync.flag_ids) if (*pair, n) not in raised), default=0)
                for kind in (SetFlag, WaitFlag):
                    self._add(position, kind, *pair, number)
                self._learn(pipe, source, clocks[source], position - 1, position)
        return True
