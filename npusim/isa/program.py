"""A launch as plain data: its instructions, each core's stream, and which set each wait takes."""

from __future__ import annotations

from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

from npusim.errors import Site
from npusim.hardware.model import Hardware
from npusim.isa.cells import Cells
from npusim.isa.instruction import PIPES, SPACES_OF, Instruction
from npusim.isa.scalar import LEAVE_COUNTS
from npusim.isa.sync import CrossFlag, Flag, SetFlag, Signal, SyncAll, Wait
from npusim.isa.views import Tensor, View


class CoreId(NamedTuple):
    """A core. `kind` is `cube` or `vector`, or `core` on a chip that couples them."""

    kind: str
    index: int  # type: ignore[assignment]

    def __str__(self) -> str:
        return f"{self.kind}{self.index}"

    def group(self, chip: Hardware) -> int:
        """The index of the cube core that this core works with."""
        return self.index // chip.vector_cores_per_cube if self.kind == "vector" else self.index

    def owner(self, space: str, peer: int | None, chip: Hardware) -> CoreId:
        """The core whose buffer this core means by `space`."""
        if space in SPACES_OF[self.kind]:
            return self
        if self.kind == "vector":
            return CoreId("cube", self.group(chip))
        return CoreId("vector", self.index * chip.vector_cores_per_cube + (peer or 0))


def list_cores(cores: list[CoreId]) -> str:
    """A few names, as in `vector0, vector1, vector2 and 45 more`."""
    names = [str(core) for core in dict.fromkeys(cores)]
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


@dataclass(eq=False)
class Stream:
    """What one core runs.

    `ops` indexes the launch's instructions. Cores that run the same sequence share one array, so that work on it is
    done once, keyed by `id(ops)`. `places` holds the GM operand of each instruction that has one, in order.
    Likewise `elements` holds the operand of each scalar access to UB, in which cores that share `ops` agree, and
    `immediates` the numbers of each instruction that takes some.
    """

    ops: array[int]
    places: list[View]
    elements: list[View] = field(default_factory=list)
    immediates: list[tuple[float, ...]] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.ops)

    @property
    def ids(self) -> np.ndarray:
        return np.frombuffer(self.ops, np.intc)


class SyncRules(NamedTuple):
    """What a launch's language promises about its sync, and so what the checks hold it to."""

    strict_sets: bool = True
    """A set must be ordered after the wait that took the last. Otherwise it need only be issued after that wait."""
    compiler_barriers: tuple[str, ...] = ("v",)
    """The pipes on which the vendor's compiler adds a missing barrier, so that its lack is only a warning."""
    gm_races: bool = True
    """Whether races in GM are left to the checks. Triton's front end finds them itself, between programs."""
    whole_chip_barriers: bool = False
    """Some runtime of the language makes a barrier between cores wait for those that were not launched, too."""
    cleans_cache: bool = True
    """Automatic sync also keeps a core's scalar data cache in step with its own copies."""
    compiler_sync: bool = False
    """Vector cores get what Ascend C's compiler adds: barriers on V, and flags between S and the other pipes."""
    whole_blocks: bool = False
    """Its calls move whole blocks and fractals, so bytes with no values are a fault only once they reach a result."""
    twin_stores: bool = False
    """A kernel that ignores its block's index may run on several cores, whose equal stores then only warn."""


ASCEND_C = SyncRules(strict_sets=False, compiler_sync=True, whole_blocks=True, twin_stores=True)
"""Its queues reuse an event id as soon as the wait is issued."""


@dataclass(eq=False)
class Launch:
    """One kernel on its cores: the unit that is timed, checked and computed. `tensors` are those on chip."""

    name: str
    hardware: Hardware
    instructions: list[Instruction]
    streams: dict[CoreId, Stream]
    tensors: list[Tensor]
    rules: SyncRules = SyncRules()  # noqa: RUF009
    steered: tuple[Site, ...] = ()  # the lines whose control flow or indices followed a register

    def at(self, core: CoreId, position: int) -> Instruction:
        return self.instructions[self.streams[core].ops[position]]

    @cached_property
    def links(self) -> Links:
        return Links(self)

    @property
    def instruction_count(self) -> int:
        return sum(map(len, self.streams.values()))

    def buffer_peaks(self) -> dict[str, int]:
        """The bytes in use in each buffer, up to the end of its last tensor."""
        peaks: dict[str, int] = {}
        for tensor in self.tensors:
            peaks[tensor.space] = max(peaks.get(tensor.space, 0), tensor.addr + tensor.nbytes)
        return peaks

    def with_ops(self, change: Callable[[Stream], np.ndarray | list[int]]) -> Launch:
        """This launch with other ids in each stream, over the same places. Cores that shared an array still do."""
        distinct = {id(stream.ops): stream for stream in self.streams.values()}
        changed = {key: array("i", np.asarray(change(stream), np.intc).tobytes()) for key, stream in distinct.items()}
        streams = {core: replace(stream, ops=changed[id(stream.ops)]) for core, stream in self.streams.items()}
        return replace(self, streams=streams)

    @property
    def addressed(self) -> Launch:
        """This launch with an instruction for each element that a scalar access reaches, for whatever follows bytes."""
        return self._addressed if any(stream.elements for stream in self.streams.values()) else self

    @cached_property
    def _addressed(self) -> Launch:
        table = list(self.instructions)
        beside = np.array([instruction.element_beside for instruction in table])

        @cache
        def variant(op: int, element: View) -> int:
            table.append(table[op].at_element(element))
            return len(table) - 1

        def address(stream: Stream) -> np.ndarray:
            ids = stream.ids.copy()
            ids[beside[ids]] = list(map(variant, ids[beside[ids]].tolist(), stream.elements))
            return ids

        streams = {core: replace(stream, elements=[]) for core, stream in self.with_ops(address).streams.items()}
        return replace(self, instructions=table, streams=streams)

    @cached_property
    def takes_immediates(self) -> np.ndarray:
        """By instruction id."""
        return np.array([instruction.has_immediates for instruction in self.instructions], bool)

    def immediates(self, stream: Stream) -> dict[int, tuple[float, ...]]:
        """A stream's numbers by position."""
        return dict(zip(np.flatnonzero(self.takes_immediates[stream.ids]).tolist(), stream.immediates, strict=True))

    @cached_property
    def touches_gm(self) -> np.ndarray:
        """By instruction id."""
        return np.array([instruction.gm is not None for instruction in self.instructions], bool)

    @cached_property
    def pipe_index(self) -> np.ndarray:
        """Each instruction's place in `PIPES`, by instruction id."""
        return np.array([PIPES.index(instruction.pipe) for instruction in self.instructions], np.int8)

    @cached_property
    def counts(self) -> np.ndarray:
        """How often each instruction runs, over all cores."""
        size = len(self.instructions)
        return sum((np.bincount(s.ids, minlength=size) for s in self.streams.values()), np.zeros(size, np.int64))

    def without(self, ops: list[int]) -> Launch:
        """This launch with every run of these sync instructions taken out."""
        kept = np.ones(len(self.instructions), bool)
        kept[ops] = False
        return self.with_ops(lambda stream: stream.ids[kept[stream.ids]])

    def cut(self, lengths: Mapping[CoreId, int]) -> Launch:
        """The start of each stream: so many instructions, or as many as have their operands beside them."""
        masks = self.touches_gm, np.array([i.element_beside for i in self.instructions], bool), self.takes_immediates
        streams = {}
        for core, stream in self.streams.items():
            lists: tuple[list[Any], ...] = stream.places, stream.elements, stream.immediates
            taken = [np.cumsum(mask[stream.ids]) for mask in masks]
            whole = (int(np.searchsorted(t, len(held), "right")) for t, held in zip(taken, lists, strict=True))
            length = min(lengths[core], *whole)
            beside = (held[: t[length - 1] if length else 0] for t, held in zip(taken, lists, strict=True))
            streams[core] = Stream(stream.ops[:length], *beside)
        return replace(self, streams=streams)

    def gm_positions(self, stream: Stream) -> np.ndarray:
        """The position in `ops` of each of `places`."""
        return np.flatnonzero(self.touches_gm[stream.ids])

    def walk(self, stream: Stream) -> Iterator[tuple[Instruction, View | None]]:
        """Each instruction in program order, holding that run's numbers and element, and where its GM operand lies."""
        places, elements, numbers = iter(stream.places), iter(stream.elements), self.immediates(stream)
        known: dict[tuple[object, ...], Instruction] = {}
        for position, op in enumerate(stream.ops):
            instruction = self.instructions[op]
            element = next(elements) if instruction.element_beside else None
            if element or position in numbers:
                key = (op, element, repr(numbers.get(position)))  # 0.0 equals -0.0
                if key not in known:
                    held = instruction.with_immediates(numbers.get(position, ()))
                    known[key] = held.at_element(element) if element else held
                instruction = known[key]
            yield instruction, next(places) if self.touches_gm[op] else None

    def iteration(self, stream: Stream, position: int) -> tuple[int, int]:
        """Which run of its call an instruction belongs to, from 1, and how many runs there are."""
        this = self.instructions[stream.ops[position]]
        firsts = np.array([other.site == this.site and other.part == 0 for other in self.instructions])[stream.ids]
        if len(earlier := np.flatnonzero(firsts[: position + 1])):  # a line may make several calls
            call = self.instructions[stream.ops[earlier[-1]]].name
            firsts &= np.array([other.name == call for other in self.instructions])[stream.ids]
        return max(1, int(firsts[: position + 1].sum())), max(1, int(firsts.sum()))

    def describe_iteration(self, stream: Stream, position: int) -> str:
        """A clause such as `, iteration 2 of 8`, or nothing for a line that runs once."""
        this, total = self.iteration(stream, position)
        return f", iteration {this} of {total}" if total > 1 else ""


@dataclass(eq=False)
class Program:
    """Launches that run one after another, and share GM and L2. `tensors` are those in GM."""

    tensors: list[Tensor]
    launches: list[Launch]

    @property
    def hardware(self) -> Hardware:
        return self.launches[0].hardware

    @property
    def instruction_count(self) -> int:
        return sum(launch.instruction_count for launch in self.launches)

    def on(self, chip: Hardware) -> Program:
        """The same instructions on another chip."""
        return Program(self.tensors, [replace(launch, hardware=chip) for launch in self.launches])


NEVER = -1
FlagKey = tuple[str, str, int]


@dataclass(eq=False)
class LocalLinks:
    """The links within a stream, by position."""

    sets: dict[FlagKey, np.ndarray]
    waits: dict[FlagKey, np.ndarray]
    partner: np.ndarray  # for a wait its set, and for a set its wait; otherwise, or if there is none, NEVER
    follows: dict[int, int]  # under the unit flag: whose L0C blocks an instruction waits for, or NEVER
    left_full: list[int]  # MMADs whose blocks nothing empties
    counted: dict[int, int]  # for a read of a vector count, the instruction that leaves it

    @cached_property
    def early_waits(self) -> list[int]:
        """The waits that are issued before their set, or have none, in order."""
        waits = np.sort(np.concatenate([np.zeros(0, np.intp), *self.waits.values()]))
        return waits[(self.partner[waits] > waits) | (self.partner[waits] == NEVER)].tolist()

    @cached_property
    def stuck(self) -> list[int]:
        """What waits for ever under the unit flag."""
        return [position for position, other in self.follows.items() if other == NEVER]


@dataclass(eq=False)
class Meeting:
    """One count of a cross-core flag, or one barrier between cores. It happens once all `senders` have arrived."""

    senders: tuple[CoreId, ...]
    receivers: tuple[CoreId, ...]
    flag: int | None  # None for a barrier
    number: int  # how many came before it on the same flag
    sent: dict[CoreId, int] = field(default_factory=dict)  # positions
    received: dict[CoreId, int] = field(default_factory=dict)

    @property
    def missing(self) -> list[CoreId]:
        return [core for core in self.senders if core not in self.sent]


class Links:
    """Which set each wait takes: `local[core]`, and `meetings[core][position]` for what crosses cores.

    A pipe runs in order, so the n-th wait on a flag always takes the n-th set.
    """

    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        shared: dict[int, LocalLinks] = {}
        for stream in launch.streams.values():
            if id(stream.ops) not in shared:
                shared[id(stream.ops)] = _link_stream(launch.instructions, stream)
        self.local = {core: shared[id(stream.ops)] for core, stream in launch.streams.items()}
        self.channels: dict[tuple[object, ...], list[Meeting]] = defaultdict(list)
        crossing = np.array([isinstance(i, CrossFlag | SyncAll) for i in launch.instructions], bool)
        self.meetings = {core: dict(self._meet(core, crossing)) for core in launch.streams}

    def _meet(self, core: CoreId, crossing: np.ndarray) -> Iterator[tuple[int, Meeting]]:
        stream, passed = self._launch.streams[core], Counter[tuple[int, str]]()
        known: dict[int, tuple[tuple[CoreId, ...], tuple[CoreId, ...], int | None, list[Meeting]]] = {}
        for position in np.flatnonzero(crossing[stream.ids]).tolist():
            op = stream.ops[position]
            instruction = self._launch.instructions[op]
            if op not in known:
                key = (
                    *parties(self._launch.hardware, tuple(self._launch.streams), instruction, core),
                    instruction.id if isinstance(instruction, CrossFlag) else None,
                )
                known[op] = (*key, self.channels[key])
            senders, receivers, flag, channel = known[op]
            number = passed[id(channel), instruction.op]
            passed[id(channel), instruction.op] += 1
            if number == len(channel):
                channel.append(Meeting(senders, receivers, flag, number))
            if not isinstance(instruction, Wait):
                channel[number].sent[core] = position
            if not isinstance(instruction, Signal):
                channel[number].received[core] = position
            yield position, channel[number]


def parties(
    chip: Hardware, launched: tuple[CoreId, ...], instruction: Instruction, core: CoreId
) -> tuple[tuple[CoreId, ...], tuple[CoreId, ...]]:
    """The senders and the receivers of a cross-core flag or barrier that a core runs."""
    if isinstance(instruction, SyncAll):
        if instruction.cores is not None:
            launched = tuple(CoreId(core.kind, index) for index in instruction.cores)
        members = tuple(other for other in launched if instruction.among in (None, other.kind) or chip.coupled)
        return members, members
    assert isinstance(instruction, CrossFlag)
    near = launched if instruction.scope == "all" else [c for c in launched if c.group(chip) == core.group(chip)]
    if instruction.peer is not None and not chip.coupled:
        near = [c for c in near if c.kind == "cube" or c.index % chip.vector_cores_per_cube == instruction.peer]
    ours = tuple(other for other in near if other.kind == core.kind)
    theirs = tuple(other for other in near if other.kind != core.kind)
    if instruction.scope not in ("group", "mail") or chip.coupled:
        theirs = ours
    elif not theirs:  # the other side was not launched, so it never answers
        lanes = chip.vector_cores_per_cube
        theirs = (CoreId("vector", core.index * lanes) if core.kind == "cube" else CoreId("cube", core.group(chip)),)
    return (ours, theirs) if isinstance(instruction, Signal) else (theirs, ours)


def _link_stream(instructions: list[Instruction], stream: Stream) -> LocalLinks:
    ids = stream.ids
    used = {op: instructions[op] for op in np.flatnonzero(np.bincount(ids)).tolist()}
    numbers: dict[tuple[FlagKey, bool], int] = {}
    number_of = np.full(len(instructions), -1, np.int16)
    for op, instruction in used.items():
        if isinstance(instruction, Flag):
            number_of[op] = numbers.setdefault((instruction.flag, isinstance(instruction, SetFlag)), len(numbers))
    numbered, none = number_of[ids], np.zeros(0, np.intp)
    sets, waits = ({flag: none for flag, _ in numbers} for _ in range(2))
    for (flag, is_set), number in numbers.items():
        (sets if is_set else waits)[flag] = np.flatnonzero(numbered == number)
    partner = np.full(len(ids), NEVER, np.intc)
    for flag in sets:
        paired = min(len(sets[flag]), len(waits[flag]))
        partner[waits[flag][:paired]] = sets[flag][:paired]
        partner[sets[flag][:paired]] = waits[flag][:paired]
    return LocalLinks(sets, waits, partner, *_link_unit_flags(used, stream), _link_counts(used, ids))


def _link_counts(used: dict[int, Instruction], ids: np.ndarray) -> dict[int, int]:
    readers = [op for op, instruction in used.items() if instruction.op == "vector_count"]
    if not readers:
        return {}
    reads = np.flatnonzero(np.isin(ids, readers))
    writes = np.flatnonzero(np.isin(ids, [op for op, each in used.items() if each.op in LEAVE_COUNTS]))
    return dict(zip(reads.tolist(), writes[np.searchsorted(writes, reads) - 1].tolist(), strict=True))


def _link_unit_flags(used: dict[int, Instruction], stream: Stream) -> tuple[dict[int, int], list[int]]:
    """Follow each L0C block's full/empty bit through the stream. An MMAD waits for empty, and FixPipe for full."""
    blocks = {op: (*i.writes, *i.reads)[i.pipe != "m"] for op, i in used.items() if i.unit_flag}
    if not blocks:
        return {}, []
    cells = Cells(blocks.values())
    steps = {op: (used[op].pipe == "m", used[op].unit_flag == 3, cells.of[view]) for op, view in blocks.items()}
    full, turned_by = [False] * len(cells.sizes), [NEVER] * len(cells.sizes)
    follows, awaited = {}, {True: NEVER, False: NEVER}
    for position in np.flatnonzero(np.isin(stream.ids, list(blocks))).tolist():
        fills, hands_over, touched = steps[stream.ops[position]]
        for cell in touched:
            if full[cell] == fills:
                follows[position] = NEVER
                return follows, []
            if turned_by[cell] > awaited[fills]:
                follows[position] = awaited[fills] = turned_by[cell]
            if hands_over:
                full[cell], turned_by[cell] = fills, position
    return follows, sorted({turned_by[cell] for cell, is_full in enumerate(full) if is_full})
