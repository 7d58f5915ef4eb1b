"""A program as plain data: for each launch, one stream of instructions for each core."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from npusim.isa.instruction import PIPES, SPACES_OF, Instruction
from npusim.isa.views import Tensor, View

if TYPE_CHECKING:
    from npusim.hardware.model import Hardware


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

    `ops` indexes the program's instructions. Cores that run the same sequence share one array, so that work on it is
    done once, keyed by `id(ops)`. `places` holds the GM operand of each instruction that has one, in order.
    """

    ops: array[int]
    places: list[View]

    def __len__(self) -> int:
        return len(self.ops)

    @property
    def ids(self) -> np.ndarray:
        return np.frombuffer(self.ops, np.intc)


@dataclass(eq=False)
class Launch:
    """One kernel on its cores. `tensors` are those on chip."""

    name: str
    streams: dict[CoreId, Stream]
    tensors: list[Tensor]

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
        streams = {core: Stream(changed[id(stream.ops)], stream.places) for core, stream in self.streams.items()}
        return replace(self, streams=streams)


@dataclass(eq=False)
class Program:
    """Launches that run one after another, and share GM and L2. `tensors` are those in GM."""

    hardware: Hardware
    tensors: list[Tensor]
    instructions: list[Instruction]
    launches: list[Launch]

    @property
    def instruction_count(self) -> int:
        return sum(launch.instruction_count for launch in self.launches)

    @cached_property
    def touches_gm(self) -> np.ndarray:
        """By instruction id."""
        return np.array([instruction.gm is not None for instruction in self.instructions], bool)

    @cached_property
    def pipe_index(self) -> np.ndarray:
        """Each instruction's place in `PIPES`, by instruction id."""
        return np.array([PIPES.index(instruction.pipe) for instruction in self.instructions], np.int8)

    def counts(self, launch: Launch) -> np.ndarray:
        """How often each instruction runs in a launch, over all cores."""
        size = len(self.instructions)
        return sum((np.bincount(s.ids, minlength=size) for s in launch.streams.values()), np.zeros(size, np.int64))

    def without(self, ops: list[int]) -> Program:
        """This program with every run of these sync instructions taken out."""
        kept = np.ones(len(self.instructions), bool)
        kept[ops] = False
        return replace(self, launches=[each.with_ops(lambda s: s.ids[kept[s.ids]]) for each in self.launches])

    def gm_positions(self, stream: Stream) -> np.ndarray:
        """The position in `ops` of each of `places`."""
        return np.flatnonzero(self.touches_gm[stream.ids])

    def walk(self, stream: Stream) -> Iterator[tuple[Instruction, View | None]]:
        """Each instruction in program order, with where its GM operand lies."""
        places, touches_gm = iter(stream.places), self.touches_gm.tolist()
        return ((self.instructions[op], next(places) if touches_gm[op] else None) for op in stream.ops)

    def iteration(self, stream: Stream, position: int) -> tuple[int, int]:
        """Which run of its source line an instruction belongs to, from 1, and how many runs there are."""
        this = self.instructions[stream.ops[position]]
        firsts = np.array([other.site == this.site and other.part == 0 for other in self.instructions])[stream.ids]
        return max(1, int(firsts[: position + 1].sum())), max(1, int(firsts.sum()))

    def describe_iteration(self, stream: Stream, position: int) -> str:
        """A clause such as `, iteration 2 of 8`, or nothing for a line that runs once."""
        this, total = self.iteration(stream, position)
        return f", iteration {this} of {total}" if total > 1 else ""
