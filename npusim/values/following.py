"""Following an element back to where it came from. The launches are run again, and only a few operands are kept."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from npusim.isa.instruction import Instruction, Operand, Register
from npusim.isa.program import CoreId
from npusim.isa.schedule import Run, execution_order
from npusim.isa.views import Tensor, View
from npusim.values.history import Event, History, Index, Write, element_at
from npusim.values.machine import CoreMemory, Machine
from npusim.values.sources import Source, only_moves, operands, sources

MOST_LINKS = 120
_MOST_REPLAYS = 6
_MOST_HOPS = 20_000

_Key = tuple[int, CoreId, int]
_Seen = dict[Operand, Any]


@dataclass(eq=False)
class Link:
    """A value, and the event that gave it, if any. `remark` says why its `sources` are not followed."""

    name: str
    value: Any
    event: Event | None = None
    remark: str = ""
    sources: list[Link] = field(default_factory=list)


class Cause(NamedTuple):
    """An event that made a NaN or an infinity from other values, or that read one from the element named."""

    kind: str
    event: Event
    read_from: str = ""


class Follower:
    """`new_machine` gives GM as it was before the first launch."""

    def __init__(self, history: History, new_machine: Callable[[], Machine]) -> None:
        self.history, self._new_machine = history, new_machine
        self._chip = history.launches[0].hardware

    def trail(self, tensor: Tensor, index: Index, value: Any) -> Link:
        """An element's final value, back through moves and elementwise work."""
        seen: dict[_Key, _Seen] = {}
        for _ in range(_MOST_REPLAYS):  # each tells where one more gather leads
            root, events = self._grow(Source(tensor.view, index), value, seen)
            if not (missing := {_key(event) for event in events} - seen.keys()):
                break
            seen |= self._replay(lambda key, each, memory: _values(each, memory) if key in missing else None)
        return root

    def _grow(self, start: Source, value: Any, seen: dict[_Key, _Seen]) -> tuple[Link, set[Event]]:
        root, followed = Link(self._name(None, start), value), set[Write]()
        queue: deque[tuple[Link, Event | None, Source]] = deque([(root, None, start)])
        while queue:
            link, reader, source = queue.popleft()
            if not (write := self._writer(reader, source)):
                link.remark = _origin(source.operand)
                continue
            link.event, instruction = write.event, self.history.instruction(write.event)
            if write in followed or len(followed) >= MOST_LINKS:
                link.remark = "shown elsewhere" if write in followed else "not followed further"
                continue
            followed.add(write)
            values = seen.get(_key(write.event), {})
            found = sources(self._chip, instruction, write.view, write.element, values)
            if write.view in instruction.spoils:
                link.remark = "rubbish that pads a block"
            elif not all(each.is_single for each in found):
                link.remark = "from " + ", ".join(self._name(write.event, each) for each in found)
            else:
                for each in found:
                    held = values.get(each.operand) if isinstance(each.operand, tuple | View) else each.operand
                    held = held[each.part] if isinstance(held, np.ndarray) else held
                    link.sources.append(Link(self._name(write.event, each), held))
                    if isinstance(each.operand, View | Register):
                        queue.append((link.sources[-1], write.event, each))
        return root, {write.event for write in followed}

    def causes(self, write: Write, value: float) -> list[Cause]:
        """Where a NaN or an infinity that was written began: for a NaN, also the infinity that it came from."""
        seen, kind, found = self._replay(_faults), "NaN" if np.isnan(value) else "infinity", list[Cause]()
        for _ in range(_MOST_HOPS):
            event, instruction = write.event, self.history.instruction(write.event)
            values = seen.get(_key(event), {})
            if write.view in instruction.spoils:
                return [*found, Cause(kind, event)]
            taken = sources(self._chip, instruction, write.view, write.element, values)
            source = _first_with(kind, taken, values)
            if not source and only_moves(instruction) and taken and isinstance(taken[0].operand, View):
                source = taken[0]  # it moved the bytes as another type
                if not source.is_single:
                    break
            if not source:
                found.append(Cause(kind, event))
                if kind != "NaN" or not (source := _first_with(kind := "infinity", taken, values)):
                    break
            if not isinstance(source.operand, View | Register):
                return [*found, Cause(kind, event, "a scalar operand")]
            if not (earlier := self._writer(event, source)):
                return [*found, Cause(kind, event, f"{self._name(event, source)}, {_origin(source.operand)}")]
            write = earlier
        return found

    def _writer(self, reader: Event | None, source: Source) -> Write | None:
        if isinstance(source.operand, View):
            return self.history.writer(reader, source.operand, _first(source))
        return self.history.setter(reader, source.operand) if reader and isinstance(source.operand, Register) else None

    def _name(self, event: Event | None, source: Source) -> str:
        """As `x[2500]`, in the shape of the whole tensor. Several elements are given by their first and last."""
        view = source.operand
        if not isinstance(view, View):
            return "register" if isinstance(view, Register) else "constant"
        last = tuple(n - 1 if isinstance(at, slice) else at for at, n in zip(source.part, view.shape, strict=True))
        bits = [self.history.bit_in_tensor(event, view, index) for index in (_first(source), last)]
        start, end = (element_at(view.tensor.view, bit) for bit in bits)
        retyped = view.dtype.bits != view.tensor.dtype.bits
        if retyped and view.tensor.view.ndim == 1:  # a buffer of bytes, which its user sees in the view's type
            start, end, retyped = (bits[0] // view.dtype.bits,), (bits[1] // view.dtype.bits,), False
        if start is None or end is None or retyped or np.less(end, start).any():
            return f"{view.tensor.name} at byte {bits[0] // 8}"
        spans = (str(a) if a == b else f"{a}:{b + 1}" for a, b in zip(start, end, strict=True))
        return f"{view.tensor.name}[{', '.join(spans)}]"

    def _replay(self, keep: Callable[[_Key, Instruction, CoreMemory], _Seen | None]) -> dict[_Key, _Seen]:
        machine, kept, launches = self._new_machine(), {}, self.history.launches
        running: list[tuple[int, CoreId]] = []

        def order(step: int) -> Iterator[Run]:
            for run in execution_order(launches[step]):
                running[:] = [(step, run[0])]
                yield run

        def execute(instruction: Instruction, memory: CoreMemory) -> None:
            key = (*running[0], memory.position)
            if (values := keep(key, instruction, memory)) is not None:
                kept[key] = values
            instruction.execute(memory)

        last_use = {i.gm.tensor: step for step, each in enumerate(launches) for i in each.instructions if i.gm}
        for step, launch in enumerate(launches):
            machine.run(launch, order=order(step), execute=execute)
            machine.replace({tensor: np.zeros(0, np.uint8) for tensor, last in last_use.items() if last == step})
        return kept


def _key(event: Event) -> _Key:
    return event.step, event.core, event.position


def _first(source: Source) -> Index:
    return tuple(0 if isinstance(at, slice) else at for at in source.part)


def _origin(operand: Operand) -> str:
    if not isinstance(operand, View):
        return "a count of the vector unit"
    return "as the run began" if operand.space == "gm" else "which nothing has written"


def _values(instruction: Instruction, memory: CoreMemory) -> _Seen:
    taken = operands(instruction)
    return {each: memory.read(each).copy() if isinstance(each, View) else memory.scalar(each) for each in taken}


class _Faults:
    """Which of an operand's values are NaN and which are infinite, at a bit for each."""

    def __init__(self, values: np.ndarray) -> None:
        self._shape = values.shape
        self._bits = {"NaN": np.packbits(np.isnan(values)), "infinity": np.packbits(np.isinf(values))}

    def mask(self, kind: str) -> np.ndarray:
        return np.unpackbits(self._bits[kind], count=int(np.prod(self._shape))).reshape(self._shape)


def _faults(key: _Key, instruction: Instruction, memory: CoreMemory) -> _Seen | None:
    """The operands that are not all finite, if there are any, with those that are indices or masks."""
    values = {each: np.asarray(held) for each, held in _values(instruction, memory).items()}
    floats = {each: held for each, held in values.items() if held.dtype.kind == "f"}
    faulty: _Seen = {each: _Faults(held) for each, held in floats.items() if not np.isfinite(held).all()}
    return faulty | {each: held for each, held in values.items() if each not in floats} if faulty else None


def _first_with(kind: str, taken: list[Source], values: _Seen) -> Source | None:
    for source in taken:
        if isinstance(faults := values.get(source.operand), _Faults):
            mask = faults.mask(kind)[source.part]
            if mask.any():
                free = iter(np.unravel_index(mask.argmax(), mask.shape))
                part = tuple(int(next(free)) if isinstance(at, slice) else at for at in source.part)
                return Source(source.operand, part)
    return None
