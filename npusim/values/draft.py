"""The values of a launch that is still being traced."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from npusim.hardware.model import Hardware
from npusim.isa.instruction import Instruction, Register
from npusim.isa.program import CoreId, Stream
from npusim.isa.scalar import LEAVE_COUNTS
from npusim.isa.schedule import Run
from npusim.isa.views import Tensor, View
from npusim.values.machine import CoreMemory, Execution, Step

_ELEMENTS_PER_WORK = 8192
"""Computing so many elements takes about as long as starting an instruction."""


class Draft:
    """Computes on copies of the GM tensors that it writes, which are in `written`, so a trace can be thrown away.

    With `sparing`, it skips whatever cannot reach a register or a view that was read. `work` measures its effort.
    """

    def __init__(
        self,
        chip: Hardware,
        instructions: list[Instruction],
        streams: Mapping[CoreId, Stream],
        gm: Callable[[Tensor], np.ndarray],
        sparing: bool,
    ) -> None:
        self._chip, self._instructions, self._streams, self._gm = chip, instructions, streams, gm
        self._needs = _Needs(instructions) if sparing else None
        self._history: list[Run] = []
        self.work = 0
        self._start()

    def _start(self) -> None:
        self.written: dict[Tensor, np.ndarray] = {}
        self._skipped = set[int]()
        sizes: Mapping[Any, int] = self._chip.buffers
        self._execution = Execution(self._chip, self._instructions, self._streams, self._bytes_of, sizes, self._step)

    def _bytes_of(self, tensor: Tensor) -> np.ndarray:
        return self.written[tensor] if tensor in self.written else self._gm(tensor)

    def _step(self, op: int) -> Step | None:
        if self._needs and op not in self._needs.ops:
            self._skipped.add(op)
            return None
        instruction = self._instructions[op]
        for view in instruction.writes:
            if view.space == "gm" and view.tensor not in self.written:
                self.written[view.tensor] = self._gm(view.tensor).copy()
        work = 1 + sum(view.size for view in (*instruction.reads, *instruction.writes)) // _ELEMENTS_PER_WORK

        def step(memory: CoreMemory) -> None:
            self.work += work
            instruction.execute(memory)

        return step

    def _require(self, tensors: Iterable[Tensor] = ()) -> None:
        """Start again, if something that was skipped has turned out to matter."""
        if self._needs and not self._skipped.isdisjoint(self._needs.update(tensors)):
            self._start()
            self._execution.run(self._history)

    def run(self, runs: Iterable[Run], progress: Callable[[int], None] | None = None) -> None:
        if self._needs:
            if self._needs.seen < len(self._instructions):
                self._require()
            runs = list(runs)
            self._history += runs
        self._execution.run(runs, progress)

    def register(self, core: CoreId, register: Register) -> int | float:
        return self._execution.at_end(core).scalar(register).item()

    def read(self, core: CoreId, view: View) -> np.ndarray:
        self._require([view.tensor])
        return self._execution.at_end(core).read(view)


class _Needs:
    """The ids of the instructions that can feed a register or a wanted tensor, judged by whole tensors."""

    def __init__(self, instructions: list[Instruction]) -> None:
        self.ops = set[int]()
        self._instructions, self.seen = instructions, 0
        self._wanted = set[Tensor]()
        self._spare: dict[Tensor, list[int]] = {}  # the other instructions, by the tensors that they write

    def update(self, tensors: Iterable[Tensor]) -> list[int]:
        """Take in these tensors and the table's new instructions. Gives the ids that are newly needed."""
        found: list[int] = []
        wanted = list(tensors)

        def need(op: int) -> None:
            if op not in self.ops:
                self.ops.add(op)
                found.append(op)
                wanted.extend(view.tensor for view in self._instructions[op].reads)

        for op in range(self.seen, len(self._instructions)):
            instruction = self._instructions[op]
            if not instruction.writes or instruction.op in LEAVE_COUNTS:
                need(op)
            for tensor in (view.tensor for view in instruction.writes):
                if tensor not in self._spare and any(_overlap(tensor, other) for other in self._wanted):
                    need(op)
                else:
                    self._spare.setdefault(tensor, []).append(op)
        self.seen = len(self._instructions)
        while wanted:
            if (tensor := wanted.pop()) not in self._wanted:
                self._wanted.add(tensor)
                for other in [other for other in self._spare if _overlap(tensor, other)]:
                    for op in self._spare.pop(other):
                        need(op)
        return found


def _overlap(one: Tensor, other: Tensor) -> bool:
    if one.space != other.space or one.space == "gm":
        return one is other
    return one.addr < other.addr + other.nbytes and other.addr < one.addr + one.nbytes
