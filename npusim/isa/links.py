"""Which set each wait takes. A pipe runs in order, so the n-th wait on a flag always takes the n-th set."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from npusim.isa.cells import Cells
from npusim.isa.instruction import Instruction
from npusim.isa.program import CoreId, Launch, Program, Stream
from npusim.isa.sync import CrossFlag, Flag, SetFlag, Signal, SyncAll, Wait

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
    """The links of a launch: `local[core]`, and `meetings[core][position]` for what crosses cores."""

    def __init__(self, program: Program, launch: Launch) -> None:
        self._program, self._launch = program, launch
        shared: dict[int, LocalLinks] = {}
        for stream in launch.streams.values():
            if id(stream.ops) not in shared:
                shared[id(stream.ops)] = _link_stream(program.instructions, stream)
        self.local = {core: shared[id(stream.ops)] for core, stream in launch.streams.items()}
        self.channels: dict[tuple[object, ...], list[Meeting]] = defaultdict(list)
        crossing = np.array([isinstance(i, CrossFlag | SyncAll) for i in program.instructions], bool)
        self.meetings = {core: dict(self._meet(core, crossing)) for core in launch.streams}

    def _meet(self, core: CoreId, crossing: np.ndarray) -> Iterator[tuple[int, Meeting]]:
        stream, passed = self._launch.streams[core], Counter[tuple[int, str]]()
        known: dict[int, tuple[tuple[CoreId, ...], tuple[CoreId, ...], int | None, list[Meeting]]] = {}
        for position in np.flatnonzero(crossing[stream.ids]).tolist():
            op = stream.ops[position]
            instruction = self._program.instructions[op]
            if op not in known:
                key = (*self._parties(instruction, core), getattr(instruction, "id", None))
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

    def _parties(self, instruction: Instruction, core: CoreId) -> tuple[tuple[CoreId, ...], tuple[CoreId, ...]]:
        chip, launched = self._program.hardware, tuple(self._launch.streams)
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
        if instruction.scope != "group" or chip.coupled:
            theirs = ours
        elif not theirs:  # the other side was not launched, so it never answers
            lanes = chip.vector_cores_per_cube
            theirs = (
                CoreId("vector", core.index * lanes) if core.kind == "cube" else CoreId("cube", core.group(chip)),
            )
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
    return LocalLinks(sets, waits, partner, *_link_unit_flags(used, stream))


def uses_unit_flag(instruction: Instruction) -> bool:
    return bool(getattr(instruction, "unit_flag", 0))


def _link_unit_flags(used: dict[int, Instruction], stream: Stream) -> tuple[dict[int, int], list[int]]:
    """Follow each L0C block's full/empty bit through the stream. An MMAD waits for empty, and FixPipe for full."""
    blocks = {op: (*i.writes, *i.reads)[i.pipe != "m"] for op, i in used.items() if uses_unit_flag(i)}
    if not blocks:
        return {}, []
    cells = Cells(blocks.values())
    steps = {
        op: (used[op].pipe == "m", vars(used[op])["unit_flag"] == 3, cells.of[view]) for op, view in blocks.items()
    }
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
