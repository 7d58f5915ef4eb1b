"""Which instruction last wrote a byte or a register. It is found from addresses and order alone, with no values."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from npusim.isa.instruction import Instruction, Register
from npusim.isa.program import CoreId, Launch
from npusim.isa.schedule import execution_order
from npusim.isa.views import View
from npusim.values.machine import ArrayForm

Index = tuple[int, ...]


def bit_of(view: View, index: Index) -> int:
    """Where an element starts, in bits from the start of its view."""
    form = ArrayForm(view)
    index = (*index[:-2], *index[:-3:-1]) if form.flipped else index
    steps = np.unravel_index(np.ravel_multi_index(index, form.padded), form.stored) if index else ()
    return view.dtype.bits * sum(int(step) * stride for step, (_, stride) in zip(steps, view.axes, strict=True))


def element_at(view: View, bit: int) -> Index | None:
    """The element that holds this bit, counted from the start of the view, if there is one."""
    if not 0 <= bit < 8 * view.pattern.span or not view.size:
        return None
    form, axes = ArrayForm(view), sorted(enumerate(view.axes), key=lambda axis: -axis[1][1])

    def search(left: int, depth: int) -> Iterator[dict[int, int]]:
        if depth == len(axes):
            yield from [{}] * (left == 0)
            return
        number, (extent, stride) = axes[depth]
        reach = sum((count - 1) * step for _, (count, step) in axes[depth + 1 :])
        steps = range(max(0, -((reach - left) // stride)), min(extent, left // stride + 1)) if stride else [0]
        for step in steps:
            yield from ({number: step, **rest} for rest in search(left - step * stride, depth + 1))

    for found in search(bit // view.dtype.bits, 0):
        if not found:
            return ()
        flat = np.ravel_multi_index([found[number] for number in sorted(found)], form.stored)
        index = tuple(map(int, np.unravel_index(flat, form.padded)))
        if all(at < extent for at, extent in zip(index, form.shape, strict=True)):
            return (*index[:-2], *index[:-3:-1]) if form.flipped else index
    return None


class Event(NamedTuple):
    """One run of an instruction. Events sort in the order in which their values are computed."""

    step: int
    turn: int
    core: CoreId
    position: int


class Write(NamedTuple):
    """An event, and the element of its result that was asked about. A register has no view."""

    event: Event
    view: View | None = None
    element: Index = ()


class History:
    """The writes of launches that run one after another."""

    def __init__(self, launches: Sequence[Launch]) -> None:
        self.launches = launches
        self._steps = [_Step(number, launch) for number, launch in enumerate(launches)]

    def instruction(self, event: Event) -> Instruction:
        return self.launches[event.step].addressed.at(event.core, event.position)

    def bit_in_tensor(self, event: Event | None, view: View, index: Index) -> int:
        """Where an element of an event's operand lies in its tensor."""
        moved = self._steps[event.step].gm_offset(event.core, event.position) if event and view.space == "gm" else 0
        return 8 * (view.offset + moved) + bit_of(view, index)

    def writer(self, reader: Event | None, view: View, index: Index) -> Write | None:
        """The last write to an element before `reader`. Without one, the last write of all to an element in GM."""
        bit, owner = self.bit_in_tensor(reader, view, index) + 8 * view.tensor.addr, None
        steps = self._steps[: reader.step + 1] if reader else self._steps
        if reader and view.space != "gm":
            owner = reader.core.owner(view.space, self.instruction(reader).peer, self.launches[0].hardware)
            steps = steps[-1:]
        for step in reversed(steps):
            writes = step.writes(view.space, owner or view.tensor, bit)
            if count := bisect_left(writes, reader, key=lambda write: write.event) if reader else len(writes):
                return writes[count - 1]
        return None

    def setter(self, reader: Event, register: Register) -> Write | None:
        step = self._steps[reader.step]
        positions = step.setters(reader.core, register)
        count = int(np.searchsorted(positions, reader.position))
        return Write(step.event(reader.core, int(positions[count - 1]))) if count else None


class _Step:
    def __init__(self, number: int, launch: Launch) -> None:
        self._number, self._traced = number, launch
        self.writes, self.setters, self._places = cache(self._writes), cache(self._setters), cache(self._find_places)

    @cached_property
    def _turns(self) -> dict[CoreId, np.ndarray]:
        turns, done = {core: np.zeros(len(stream), np.int64) for core, stream in self._traced.streams.items()}, 0
        for core, start, stop in execution_order(self._traced):
            turns[core][start:stop], done = np.arange(done, done + stop - start), done + stop - start
        return turns

    def event(self, core: CoreId, position: int) -> Event:
        return Event(self._number, int(self._turns[core][position]), core, position)

    def _find_places(self, core: CoreId) -> tuple[np.ndarray, np.ndarray]:
        """The position and the offset of each of a core's GM operands."""
        stream = self._traced.streams[core]
        return self._traced.gm_positions(stream), np.array([place.offset for place in stream.places], np.int64)

    def gm_offset(self, core: CoreId, position: int) -> int:
        positions, offsets = self._places(core)
        return int(offsets[np.searchsorted(positions, position)])

    def _setters(self, core: CoreId, register: Register) -> np.ndarray:
        sets = np.array([getattr(each, "into", None) == register for each in self._traced.instructions], bool)
        return np.flatnonzero(sets[self._traced.streams[core].ids])

    def _writes(self, space: str, home: object, bit: int) -> list[Write]:
        """Every write to a bit of a tensor in GM, or of a core's buffer, in order."""
        launch = self._traced.addressed
        found: list[Write] = []
        for op, each in enumerate(launch.instructions):
            for view in () if each.element_beside else (*each.writes, *each.spoils):
                if view.space == "gm" and view.tensor is home:
                    found += self._stores(op, view, bit)
                elif view.space == space != "gm" and (index := element_at(view, bit - 8 * view.address)) is not None:
                    found += [
                        Write(self.event(core, position), view, index)
                        for core, stream in launch.streams.items()
                        if core.owner(space, each.peer, launch.hardware) == home
                        for position in np.flatnonzero(stream.ids == op).tolist()
                    ]
        return sorted(found, key=lambda write: write.event)

    def _stores(self, op: int, view: View, bit: int) -> Iterator[Write]:
        for core, stream in self._traced.addressed.streams.items():
            positions, offsets = self._places(core)
            within = bit - 8 * (offsets + view.address)
            near = (stream.ids[positions] == op) & (within >= 0) & (within < 8 * view.pattern.span)
            for position, inner in zip(positions[near].tolist(), within[near].tolist(), strict=True):
                if (index := element_at(view, inner)) is not None:
                    yield Write(self.event(core, position), view, index)
