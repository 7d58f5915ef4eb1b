"""Automatic synchronisation: the flags and barriers that a stream's dependences need, and no more.

Each pipe keeps a vector clock of what it knows to be complete. A dependence that the clock does not cover gets a set
directly after its producer, so that buffers keep overlapping, and a wait directly before its consumer.
"""

from __future__ import annotations

from array import array
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from npusim.hardware.model import Hardware
from npusim.isa.instruction import PIPES, SCALAR, Instruction
from npusim.isa.program import CoreId, Stream
from npusim.isa.sync import Barrier, SetFlag, WaitFlag, drains_core, has_flags
from npusim.lang.dependences import Dependences, Needs

Clock = tuple[int, ...]
"""For each pipe, the last position known to be complete."""


def synchronise(chip: Hardware, instructions: list[Instruction], streams: dict[CoreId, Stream]) -> dict[CoreId, Stream]:
    """The streams with flags and barriers put in. The new instructions are appended to `instructions`."""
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
        synced[core] = Stream(done[key], stream.places)
    return synced


@dataclass(slots=True)
class _Edge:
    """A set after the instruction at `producer`, and its wait before the one at `consumer`."""

    source: int
    target: int
    id: int
    producer: int
    consumer: int


class _Planner:
    """Places the flags of one stream.

    A pair of pipes that runs out of ids is planned again as `scarce`: neighbouring consumers then share one flag, and
    the last id is kept for a handshake that frees all the others.
    """

    def __init__(
        self,
        chip: Hardware,
        kind: str,
        instructions: list[Instruction],
        ops: array[int],
        needs: list[Needs],
        scarce: set[tuple[int, int]],
    ) -> None:
        self.chip, self.kind, self.instructions, self.ops, self.needs = chip, kind, instructions, ops, needs
        self.scarce = scarce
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
                return self._handshake(source, target, consumer) if scarce else self._economise(pair)
            self.latest[pair] = edge = _Edge(source, target, free, producer, consumer)
            holders[free : free + 1] = [edge]
            self.edges.append(edge)
        self._learn(target, source, known, producer)
        return True

    def _economise(self, pair: tuple[int, int]) -> bool:
        self.scarce |= {pair, pair[::-1]}
        return False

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
                new.site, new.region, new.part, new.automatic = served.site, served.region, 1, True
                new.callers = served.callers
                self.instructions.append(new)
            keys.append(key)
            added.append(interned[name])
        order = np.argsort(np.concatenate([4 * np.arange(len(self.ops)) + 2, keys]), kind="stable")
        merged = np.concatenate([np.frombuffer(self.ops, np.intc), np.array(added, np.intc)])
        return array("i", merged[order].tobytes())
