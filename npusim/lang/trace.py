"""Run a kernel's body once for each core, and collect a launch."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from traceback import walk_tb

import numpy as np

from npusim.errors import NpusimError, error, located
from npusim.hardware.model import Hardware
from npusim.isa.program import CoreId, Launch, Stream
from npusim.isa.views import Tensor
from npusim.lang.autosync import synchronise
from npusim.lang.budget import Amount, Budget
from npusim.lang.buffers import PaddingOverflow, TensorPool
from npusim.lang.builder import Builder, LaunchState
from npusim.lang.core import Core
from npusim.lang.source import innermost_site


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


@dataclass
class Tracer:
    """Traces a run's launches within one budget. `peek` gives a GM input's values; `progress` is told of each core."""

    hardware: Hardware
    peek: Callable[[Tensor], np.ndarray] | None = None
    budget: Budget = field(default_factory=Budget)
    progress: Callable[[int], None] | None = None

    def launch(self, name: str, body: Callable[[Core], None], cores: list[CoreId], sync: str | None = None) -> Launch:
        """Without `sync`, a launch that has flags runs as written, and any other is synchronised automatically."""
        try:
            state = LaunchState(self.hardware, cores, sync, self.budget, self.peek, TensorPool(spread=True))
            streams = self._trace(state, body)
        except PaddingOverflow:
            state = LaunchState(self.hardware, cores, sync, self.budget, self.peek, TensorPool(spread=False))
            streams = self._trace(state, body)
        if state.auto_sync:
            streams = synchronise(self.hardware, state.instructions, streams)
        self.budget.spend(state.size(sum(map(len, streams.values()))))
        return Launch(name, self.hardware, state.instructions, streams, list(state.tensors.known.values()))

    def count_again(self, launch: Launch) -> None:
        """Spend what a launch takes that was copied, not traced."""
        places = {place for stream in launch.streams.values() for place in stream.places}
        self.budget.spend(Amount(launch.instruction_count, int(launch.touches_gm.sum()), len(places)))
        if self.progress:
            self.progress(len(launch.streams))

    def _trace(self, state: LaunchState, body: Callable[[Core], None]) -> dict[CoreId, Stream]:
        streams: dict[CoreId, Stream] = {}
        shared: dict[tuple[object, ...], array[int]] = {}
        for identity in state.cores:
            builder = Builder(state, identity)
            try:
                body(core := Core(builder))
                for buffer in builder.buffers:
                    buffer.require_fit()
            except NpusimError as fault:
                site = builder.origin.site if builder.origin else innermost_site(walk_tb(fault.__traceback__))
                raise located(fault, site) from None
            stream = streams[identity] = builder.stream
            stream.ops = shared.setdefault((stream.ops.tobytes(), *stream.elements), stream.ops)
            state.traced += len(stream)
            state.immediates += len(stream.immediates)
            if len(streams) == 2 and core.count > 2:
                builder.project(min(map(len, streams.values())) * (core.count - 1))
            if self.progress:
                self.progress(1)
        return streams
