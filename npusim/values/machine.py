"""Run a program's instructions for their values, in an order that its flags allow."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

from npusim.isa.links import Links
from npusim.isa.order import Run, execution_order
from npusim.isa.program import CoreId, Launch, Program
from npusim.isa.views import Tensor, View
from npusim.values.memory import UNWRITTEN, CoreMemory, Windows

_PROGRESS_STEP = 4096


class Machine:
    """GM, which lasts from launch to launch, and the cores that work on it."""

    def __init__(self, program: Program) -> None:
        self._program, self._windows = program, Windows()
        self._gm: dict[Tensor, np.ndarray] = {}
        self._host = CoreMemory(program.hardware, self._windows, lambda view, _: self._bytes_of(view.tensor))

    def _bytes_of(self, tensor: Tensor) -> np.ndarray:
        if tensor not in self._gm:
            self._gm[tensor] = np.full(tensor.nbytes, UNWRITTEN, np.uint8)
        return self._gm[tensor]

    def store(self, target: Tensor | View, values: Any) -> None:
        """Round values to a GM tensor's type, and lay them out in it."""
        view = target.view if isinstance(target, Tensor) else target
        if view.size:
            with np.errstate(all="ignore"):
                self._host.write(view, values)

    def load(self, source: Tensor | View) -> np.ndarray:
        """A GM tensor's values, in its logical shape. They may alias the simulated memory."""
        view = source.view if isinstance(source, Tensor) else source
        return self._host.read(view) if view.size else np.zeros(view.shape, view.dtype.codes)

    def run(
        self, launch: Launch, progress: Callable[[int], None] | None = None, order: Iterable[Run] | None = None
    ) -> None:
        """Compute a launch's values, in `order` if one is given. `progress` is told of each batch of instructions."""
        program, chip = self._program, self._program.hardware
        sizes = launch.buffer_peaks()
        buffers: dict[tuple[CoreId, str], np.ndarray] = {}

        def buffer(core: CoreId, view: View, peer: int | None) -> np.ndarray:
            if view.space == "gm":
                return self._bytes_of(view.tensor)
            key = (core.owner(view.space, peer, chip), view.space)
            if key not in buffers:
                buffers[key] = np.full(sizes[view.space], UNWRITTEN, np.uint8)
            return buffers[key]

        memories = {core: CoreMemory(chip, self._windows, partial(buffer, core)) for core in launch.streams}
        offsets = {
            core: dict(zip(program.gm_positions(stream).tolist(), (p.offset for p in stream.places), strict=True))
            for core, stream in launch.streams.items()
        }
        runs = list(order or execution_order(program, launch, Links(program, launch)))
        reached = dict.fromkeys(launch.streams, 0)
        for core, start, stop in runs:
            memories[core].in_order &= start == reached[core]
            reached[core] = stop
        steps = [None if i.is_sync else (i.execute, getattr(i, "peer", None)) for i in program.instructions]

        with np.errstate(all="ignore"):
            for core, start, stop in runs:
                memory, ops, offset_at = memories[core], launch.streams[core].ops, offsets[core].get
                for first in range(start, stop, _PROGRESS_STEP):
                    last = min(stop, first + _PROGRESS_STEP)
                    for position in range(first, last):
                        if step := steps[ops[position]]:
                            memory.position, memory.gm_offset, memory.peer = position, offset_at(position, 0), step[1]
                            step[0](memory)
                    if progress:
                        progress(last - first)
