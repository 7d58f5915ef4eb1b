"""Run a kernel's Python once for each core, and collect a Program."""

from __future__ import annotations

from array import array
from collections import defaultdict
from collections.abc import Callable
from traceback import walk_tb

import numpy as np

from npusim.errors import NpusimError, error, located
from npusim.hardware.model import Hardware
from npusim.isa.instruction import SPACES_OF, Instruction, require_space
from npusim.isa.program import CoreId, Launch, Program, Stream
from npusim.isa.views import Tensor, View
from npusim.lang.autosync import synchronise
from npusim.lang.buffers import PaddingOverflow, TensorPool
from npusim.lang.core import Core
from npusim.lang.emitter import KnownCalls, user_site

MAX_INSTRUCTIONS = 50_000_000
_MOST_GROWTH = 8
"""A launch that is this far under the limit is not sampled to see what automatic sync will add."""
_SAMPLE = range(256, 8192)
"""The least and the most of a stream that is synchronised to find that out."""


def launch_cores(hardware: Hardware, units: str, count: int | None = None) -> list[CoreId]:
    """The cores of a launch. `count` is of vector cores for `vector` units, and otherwise of cube cores."""
    kind = "core" if hardware.coupled else "vector" if units == "vector" else "cube"
    most = hardware.vector_cores if kind == "vector" else hardware.cube_cores
    if count is not None and not 1 <= count <= most:
        name = "cores" if kind == "core" else f"{kind} cores"
        raise error("input", f"cannot launch on {count} {name}: {hardware.name} has {most}")
    cores = [CoreId(kind, index) for index in range(count or most)]
    if units == "mixed":
        cores += [CoreId("vector", index) for index in range(len(cores) * hardware.vector_cores_per_cube)]
    return cores


class Tracer:
    """Builds a Program, one launch at a time. `peek` gives the values of a GM input.

    `foresee` is called early, with the first core's stream so far and how many times longer the launch will be.
    """

    def __init__(
        self,
        hardware: Hardware,
        peek: Callable[[Tensor], np.ndarray] | None = None,
        max_instructions: int = MAX_INSTRUCTIONS,
        foresee: Callable[[Stream, float], None] | None = None,
    ) -> None:
        self.foresee = foresee
        self.hardware, self.peek, self.max_instructions = hardware, peek, max_instructions
        self.instructions: list[Instruction] = []
        self.launches: list[Launch] = []
        self.flags_dropped: set[str] = set()  # the launches whose own flags automatic sync replaced

    def launch(self, name: str, body: Callable[[Core], None], cores: list[CoreId], sync: str = "auto") -> None:
        known = len(self.instructions)
        try:
            trace = LaunchTrace(self, cores, sync == "auto", spread=True)
            streams = trace.run(body)
        except PaddingOverflow:
            del self.instructions[known:]
            trace = LaunchTrace(self, cores, sync == "auto", spread=False)
            streams = trace.run(body)
        if trace.auto_sync:
            streams = synchronise(self.hardware, self.instructions, streams)
        if any(calls.flags_dropped for calls in trace.calls.values()):
            self.flags_dropped.add(name)
        trace.require_room(sum(map(len, streams.values())))
        self.launches.append(Launch(name, streams, list(trace.tensors.known.values())))

    def finish(self, tensors: list[Tensor]) -> Program:
        return Program(self.hardware, list(tensors), self.instructions, self.launches)


class LaunchTrace:
    """What the cores of one launch share while they are traced."""

    def __init__(self, tracer: Tracer, cores: list[CoreId], auto_sync: bool, spread: bool) -> None:
        self.tracer, self.cores, self.auto_sync = tracer, cores, auto_sync
        self.tensors = TensorPool({t.name for launch in tracer.launches for t in launch.tensors}, spread)
        self.calls: dict[str, KnownCalls] = defaultdict(KnownCalls)
        self.traced = 0
        self._growth: dict[str, float] = {}
        self._earlier = sum(launch.instruction_count for launch in tracer.launches)

    @property
    def room(self) -> int:
        return self.tracer.max_instructions - self._earlier - self.traced

    def require_room(self, instructions: int) -> None:
        """Refuse a launch as soon as it is seen to be too long."""
        total, limit = instructions + self._earlier, self.tracer.max_instructions
        if total > limit:
            raise error(
                "input",
                f"this run needs an estimated {total:,} instructions or more, and the limit is {limit:,}. "
                "Raise limits.instructions",
            )

    def require_room_like(self, core: Core, instructions: int) -> None:
        """The same for so many instructions like this core's, to which automatic sync has yet to add its own."""
        self.require_room(instructions)
        if self.tracer.foresee and core.index == 0 and instructions:
            self.tracer.foresee(Stream(core._ops, core._places), instructions / len(core._ops))
        near_limit = instructions * _MOST_GROWTH > self.tracer.max_instructions
        if self.auto_sync and near_limit and len(core._ops) >= _SAMPLE.start:
            if core._id.kind not in self._growth:
                known, ops = list(self.tracer.instructions), core._ops[: _SAMPLE.stop]
                sample = Stream(ops, core._places[: sum(known[op].gm is not None for op in ops)])
                synced = synchronise(self.tracer.hardware, known, {core._id: sample})[core._id]
                self._growth[core._id.kind] = len(synced) / len(sample)
            self.require_room(int(instructions * self._growth[core._id.kind]))

    def peek(self, view: View) -> np.ndarray:
        require_space(view, SPACES_OF["core"], "the operand of peek")
        tensor = view.tensor
        if tensor.space != "gm" or tensor.role != "input" or self.tracer.peek is None:
            raise error("unsupported", f"only an input is known at launch, so control flow cannot depend on {view}")
        if tensor.layout != "row" or view.dtype is not tensor.dtype or tensor.dtype.bits % 8:
            raise error("unsupported", f"peek reads row-major inputs of whole bytes in their own type, unlike {view}")
        flat = np.ascontiguousarray(self.tracer.peek(tensor)).reshape(-1)
        first, strides = view.offset * 8 // view.dtype.bits, [stride * flat.itemsize for stride in view.strides]
        return np.lib.stride_tricks.as_strided(flat[first:], view.shape, strides, writeable=False)

    def run(self, body: Callable[[Core], None]) -> dict[CoreId, Stream]:
        streams: dict[CoreId, Stream] = {}
        shared: dict[bytes, array[int]] = {}
        for identity in self.cores:
            core = Core(self, identity)
            try:
                body(core)
                for buffer in core._buffers:
                    buffer.require_fit()
            except NpusimError as fault:
                site = core._site or user_site(reversed(list(walk_tb(fault.__traceback__))))
                raise located(fault, site) from None
            streams[identity] = Stream(shared.setdefault(core._ops.tobytes(), core._ops), core._places)
            self.traced += len(core._ops)
            if len(streams) == 2 and core.count > 2:
                self.require_room_like(core, min(map(len, streams.values())) * (core.count - 1))
        return streams
