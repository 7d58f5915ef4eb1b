"""The Builder, through which every front end emits: it turns calls into ids of interned instructions."""

import sys
from array import array
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from copy import copy
from dataclasses import dataclass, field, fields, replace
from itertools import count
from types import CodeType, FrameType
from typing import Any, NamedTuple

from npusim.errors import Site, error
from npusim.hardware.model import Hardware
from npusim.isa.instruction import Instruction, Register
from npusim.isa.program import CoreId, Launch, Stream
from npusim.isa.scalar import Load, Store
from npusim.isa.sync import Flag
from npusim.isa.views import Tensor, View
from npusim.lang.autosync import synchronise
from npusim.lang.budget import Amount, Budget
from npusim.lang.buffers import Buffer, Ring, TensorPool
from npusim.lang.scalars import Scalar
from npusim.lang.source import LIBRARY, OWNERS, assigned_names, calling_frames
from npusim.lang.steering import LaunchMemory, Steering, Values

_CHECK_EVERY = 1024
_MOST_GROWTH = 8
"""A launch that is this far under the limit is not sampled to see what automatic sync will add."""
_SAMPLE = range(256, 8192)
"""The least and the most of a stream that is synchronised to find that out."""


class Origin(NamedTuple):
    """A statement of the user's: its line, the lines that led to it (nearest first), and what they call it."""

    site: Site
    callers: tuple[Site, ...] = ()
    word: str | None = None


class Places(dict[int, View]):
    """An instruction's GM operand at each byte offset, checked when it is first asked for."""

    __slots__ = "_all", "_chip", "_form", "_instruction"

    def __init__(self, launch: "LaunchState", instruction: Instruction, form: View) -> None:
        self._chip, self._all, self._instruction, self._form = launch.chip, launch.places, instruction, form

    def __missing__(self, offset: int) -> View:
        place = self._form.at(offset)
        self._instruction.check_place(self._chip, place)
        self._all.add(place)
        self[offset] = place
        return place


Call = tuple[array, list[tuple[Places, int]], int]
"""What a call became: instruction ids, each one's GM operand with its offset from the call's, and how many of them take
the call's numbers."""


@dataclass(eq=False)
class Excerpt(Stream):
    """A piece of a stream that can be emitted again. `movers` can put each of its places elsewhere."""

    movers: list[Places] = field(default_factory=list)

    def moved(self, shift: int | Mapping[Tensor, int]) -> list[View]:
        """Its places so many bytes further on: all alike, or by their tensor."""
        pairs = zip(self.movers, self.places, strict=True)
        if isinstance(shift, Mapping):
            return [places[place.offset + shift.get(place.tensor, 0)] for places, place in pairs]
        return [places[place.offset + shift] for places, place in pairs]


@dataclass
class LaunchState:
    """What the cores of one launch share while they are traced."""

    name: str
    chip: Hardware
    cores: list[CoreId]
    sync: str | None
    budget: Budget
    memory: LaunchMemory | None
    prints: bool
    tensors: TensorPool
    printed: dict[CoreId, list[str]] = field(default_factory=dict)
    instructions: list[Instruction] = field(default_factory=list)
    traced: int = 0  # the instructions of all cores, as each was last counted
    immediates: int = 0  # likewise
    has_flags: bool = False
    peeked: bool = False
    places: set[View] = field(default_factory=set)
    movers: dict[int, Places] = field(default_factory=dict)  # by instruction id
    calls: dict[str, dict[Hashable, Call]] = field(default_factory=lambda: defaultdict(dict))  # by kind of core
    lowered: dict[Hashable, list[tuple[Instruction, View | None]]] = field(default_factory=dict)  # whatever the line
    names: dict[tuple[CodeType, int], list[str]] = field(default_factory=dict)
    code: dict[int, CodeType] = field(default_factory=dict)  # kept alive, so that the ids in `calls` are not reused
    growth: dict[str, float] = field(default_factory=dict)  # by automatic sync, for each kind of core

    def __post_init__(self) -> None:
        self.streams = {core: Stream(array("i"), []) for core in self.cores}
        self.steering = Steering(self.chip, self.instructions, self.streams, self.memory, self.budget)

    def as_launch(self) -> Launch:
        """The streams as they stand, before any automatic sync."""
        tensors, steered = list(self.tensors.known.values()), tuple(self.steering.sites)
        return Launch(self.name, self.chip, self.instructions, self.streams, tensors, steered=steered)

    @property
    def auto_sync(self) -> bool:
        return self.sync == "auto" or (self.sync is None and not self.has_flags)

    def size(self, instructions: float, places: float = 0) -> Amount:
        """What it holds now, were it to run so many instructions over at least so many places."""
        return Amount(instructions, len(self.instructions), max(places, len(self.places)), self.immediates)


class Builder:
    """The stream of one core, as it is traced. Its length is the number of instructions so far.

    A front end calls the methods of a `Core`, whose `builder` this is. One that is not Python says `at` before each
    statement; otherwise a call's origin is read from Python's stack.
    """

    def __init__(self, launch: LaunchState, core: CoreId) -> None:
        self.launch, self.chip, self.core = launch, launch.chip, core
        self.stream = launch.streams[core]
        self.origin: Origin | None = None
        self.region: str | None = None
        self.c_casts = False  # whether a number that its operand's type cannot hold is cast as in C, and not refused
        spaces = ("l1", "l0a", "l0b", "l0c", "ub", "bt", "fb")
        self.rings: dict[View, Ring] = {}  # by their first slot
        self.buffers = [Buffer(space, self.chip, launch.tensors, self._allocation_site, self.rings) for space in spaces]
        self.effects = 0  # counts what the stream does not show, such as allocations and requests for values
        self._calls, self._runs = launch.calls[core.kind], defaultdict[object, Iterator[int]](count)
        self._statement_start = self._spent = self._next_check = 0
        self._allocated = False  # since the last request for values
        self._counted = (0, 0)  # its part of the launch's instructions and immediates

    def __len__(self) -> int:
        return len(self.stream.ops)

    def at(self, site: Site, callers: tuple[Site, ...] = (), word: str | None = None) -> None:
        """Start a statement. The calls that follow are one run of its line, and their faults point there."""
        self.origin, self._statement_start = Origin(site, callers, word), len(self.stream.ops)

    def site(self) -> Site:
        """The user's line that is running."""
        if self.origin:
            return self.origin.site
        frame = sys._getframe(1)
        while not OWNERS[frame.f_code.co_filename] and frame.f_back:
            frame = frame.f_back
        return Site(frame.f_code.co_filename, frame.f_lineno)

    def callers(self) -> tuple[object, ...]:
        """All that an instruction emitted below the kernel's current line would remember of the way there."""
        if self.origin:
            return (self.origin,)
        frames = calling_frames(sys._getframe(1))
        return tuple([(each.f_code, each.f_lasti) for each in frames])

    def pause(self) -> None:
        """Let the other cores trace on, and come back."""
        self.count()
        self.launch.steering.pause()

    def follow(self, register: Register) -> int | float:
        """A register's value, for the trace to depend on."""
        site = self.site()
        self.launch.steering.sites[site] = None
        return self.catch_up(site).register(self.core, register)

    def catch_up(self, site: Site) -> Values:
        """The launch's values, once this core's instructions so far have run."""
        self.effects += 1
        if self._allocated:  # values are computed in buffers of the chip's size
            self.require_fit()
            self._allocated = False
        values = self.launch.steering.catch_up(self.core, site)
        self._spent += 1
        if self._spent > self._next_check:
            self._check_budget()
        return values

    def require_fit(self) -> None:
        for buffer in self.buffers:
            buffer.require_fit()

    def emit(self, call: tuple[Any, ...], gm_offset: int = 0, numbers: tuple[float, ...] = ()) -> None:
        """Add a call, which is a lowering and its arguments. It gets its ids once, however often its line runs.

        `numbers` are the values of its Immediates this time.
        """
        stream = self.stream
        if self.origin:
            key: tuple[Any, ...] = (call, self.region, self.origin, len(stream.ops) > self._statement_start)
        elif OWNERS[(frame := sys._getframe(2)).f_code.co_filename] == LIBRARY:  # the usual case, without the walk
            key = (call, self.region, id(frame.f_code), frame.f_lasti)
        else:
            key = (call, self.region)
            for each in calling_frames(frame):
                key += (id(each.f_code), each.f_lasti)
        try:
            known = self._calls.get(key)
        except TypeError as unhashable:
            if any(isinstance(argument, Scalar) for argument in call):  # for a flag's id, say, or a switch
                self.emit(tuple(a.item() if isinstance(a, Scalar) else a for a in call), gm_offset, numbers)
                return
            found = str(unhashable).split("'")[-2].rpartition(".")[2]
            advice = "Bring an array in as an npu.Input or npu.Prepared tensor"
            raise error("input", f"an instruction takes tensors and numbers, not this {found}. {advice}") from None
        if known is None:
            known = self._calls[key] = self._intern(call, sys._getframe(2))
        ops, operands, takers = known
        stream.ops += ops
        if takers:
            stream.immediates += [numbers] * takers
        for places, offset in operands:
            stream.places.append(places[offset + gm_offset])
        self._spent += len(ops) or 1
        if self._spent > self._next_check:
            self._check_budget()

    def mark(self) -> tuple[int, ...]:
        stream = self.stream
        return len(stream.ops), len(stream.places), len(stream.elements), len(stream.immediates)

    def since(self, mark: tuple[int, ...]) -> Excerpt:
        """What has been emitted since the mark, for `repeat`."""
        ops, places, elements, immediates = self._since(mark)
        movers = [mover for mover in map(self.launch.movers.get, ops) if mover is not None]
        return Excerpt(ops, places, elements, immediates, movers)

    def _since(self, mark: tuple[int, ...]) -> tuple[Any, ...]:
        stream, (ops, places, elements, immediates) = self.stream, mark
        return stream.ops[ops:], stream.places[places:], stream.elements[elements:], stream.immediates[immediates:]

    def has_emitted(self, mark: tuple[int, ...], excerpt: Excerpt, gm_shift: Mapping[Tensor, int]) -> bool:
        """Whether what came since the mark is what `repeat` would have given."""
        ops, places, elements, immediates = self._since(mark)
        if (ops, elements, immediates) != (excerpt.ops, excerpt.elements, excerpt.immediates):
            return False
        pairs = zip(places, excerpt.places, strict=True)
        return all(new.offset - old.offset == gm_shift.get(old.tensor, 0) for new, old in pairs)

    def repeat(self, statement: Excerpt, origin: Origin | None, gm_shift: int | Mapping[Tensor, int]) -> None:
        """Run an excerpt of this kind of core again, with its places in GM so many bytes further on."""
        stream, self.origin = self.stream, origin
        if statement.places:
            stream.places += statement.moved(gm_shift)
        stream.ops += statement.ops
        stream.elements += statement.elements
        stream.immediates += statement.immediates
        self._spent += len(statement.ops) or 1
        if self._spent > self._next_check:
            self._check_budget()

    def _intern(self, call: tuple[Any, ...], frame: FrameType) -> Call:
        launch, origin = self.launch, self.origin
        if origin is None:
            frames = calling_frames(frame)
            launch.code.update((id(each.f_code), each.f_code) for each in frames)
            site, *callers = (Site(each.f_code.co_filename, each.f_lineno) for each in frames)
            origin = Origin(site, tuple(callers))
        continues = self.origin is not None and len(self) > self._statement_start
        if (key := (call, self.core.kind)) not in launch.lowered:
            launch.lowered[key] = list(self._lower(call))
        ops, operands = array("i"), []
        for part, (lowered, operand) in enumerate(launch.lowered[key], continues):
            instruction = copy(lowered)
            instruction.site, instruction.callers, instruction.word = origin
            instruction.region, instruction.part = self.region, part
            if operand is not None:
                launch.movers[len(launch.instructions)] = places = Places(launch, instruction, operand)
                operands.append((places, operand.offset))
            ops.append(len(launch.instructions))
            launch.instructions.append(instruction)
        return ops, operands, sum(lowered.has_immediates for lowered, _ in launch.lowered[key])

    def _lower(self, call: tuple[Any, ...]) -> Iterator[tuple[Instruction, View | None]]:
        """A call's instructions, checked against the chip. Each comes with its GM operand, and keeps only the form."""
        for instruction in call[0](self.chip, *call[1:]):
            if isinstance(instruction, Flag):
                self.launch.has_flags = True
                if self.launch.sync == "auto":
                    continue
            instruction.bind(self.chip, self.core.kind)
            instruction.element_beside = isinstance(instruction, Load | Store) and instruction.gm is None
            if (operand := instruction.gm) is not None:
                for each in fields(instruction):
                    if getattr(instruction, each.name) is operand:
                        setattr(instruction, each.name, operand.form)
            yield instruction, operand

    def _allocation_site(self, name: str | None) -> tuple[Site, str]:
        """The line of an allocation, and its name or else its variable's, so that messages speak as the kernel does."""
        self._spent += 1
        self._allocated, self.effects = True, self.effects + 1
        self._check_budget()
        if self.origin:
            return self.origin.site, name or ""
        frame = calling_frames(sys._getframe(1))[0]
        site, position = Site(frame.f_code.co_filename, frame.f_lineno), (frame.f_code, frame.f_lasti)
        turn = next(self._runs[position])
        if name:  # which saves parsing the kernel's file
            return site, name
        if position not in self.launch.names:
            self.launch.names[position] = assigned_names(*position) or [""]
        names = self.launch.names[position]
        return site, names[turn % len(names)]

    def count(self, least: int = 0) -> None:
        """Bring this core's part of the launch's totals up to date."""
        launch, counted = self.launch, (max(len(self), least), len(self.stream.immediates))
        launch.traced += counted[0] - self._counted[0]
        launch.immediates += counted[1] - self._counted[1]
        self._counted = counted

    def _check_budget(self) -> None:
        launch, budget = self.launch, self.launch.budget
        self.count(least=self._spent - len(self))  # an endless loop may emit nothing
        budget.require(launch.size(launch.traced)._replace(in_sync=len(self) * launch.auto_sync))
        room = budget.max_instructions - budget.instructions - launch.traced
        self._next_check = self._spent + min(_CHECK_EVERY, room)

    def project(self, instructions: int) -> None:
        """Refuse the launch now if so many instructions like this core's, and their flags, would pass a limit."""
        launch, kind = self.launch, self.core.kind
        if launch.steering.sites:  # one task says little of the others
            return
        tiles = _projected_places(self.stream, instructions / len(self)) if instructions and self.core.index < 2 else 0
        launch.budget.require(launch.size(instructions, tiles))
        near_limit = instructions * _MOST_GROWTH > launch.budget.max_instructions
        if launch.auto_sync and near_limit and len(self) >= _SAMPLE.start:
            if kind not in launch.growth:
                known, ops = list(launch.instructions), self.stream.ops[: _SAMPLE.stop]
                places = self.stream.places[: sum(known[op].gm is not None for op in ops)]
                sample = replace(self.stream, ops=ops, places=places)
                launch.growth[kind] = len(synchronise(self.chip, known, {self.core: sample})[self.core]) / len(sample)
            launch.budget.require(launch.size(instructions * launch.growth[kind]))


def _projected_places(stream: Stream, times: float) -> float:
    """The distinct places of a launch of `times` this stream. They repeat once they have covered their tensor."""
    sizes: dict[Tensor, list[int]] = defaultdict(list)
    for place in set(stream.places):
        sizes[place.tensor].append(place.dtype.nbytes(place.size))
    return sum(len(found) * min(times, tensor.nbytes / max(1, sum(found))) for tensor, found in sizes.items())
