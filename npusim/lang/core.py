"""The kernel language: what a kernel's `core` argument can do."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import product
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np

from npusim.errors import error
from npusim.isa.layouts import Shape, ceil_div, spans
from npusim.isa.program import CoreId
from npusim.isa.views import View, as_shape
from npusim.lang.buffers import Buffer
from npusim.lang.copy_ops import CopyOps
from npusim.lang.cube_ops import CubeOps
from npusim.lang.image_ops import ImageOps
from npusim.lang.scalar_ops import ScalarOps
from npusim.lang.sync_ops import SyncOps
from npusim.lang.vector_ops import VectorOps

if TYPE_CHECKING:
    from npusim.lang.trace import LaunchTrace

_SAMPLED_TASKS = (2, 64, 4096)


class Operations(CopyOps, VectorOps, CubeOps, ImageOps, ScalarOps, SyncOps):
    """The calls that emit instructions. Each is also an `op` of a stream file."""


class Core(Operations):
    """One core of a launch. A kernel's Python runs once for each, and every call here adds to that core's stream.

    `index` and `count` number the launched cores of this one's kind. A cube core works with `lanes` vector cores:
    together they are `group` of `groups`, and `lane` tells the vector cores apart. `chip` is the hardware.
    """

    def __init__(self, launch: LaunchTrace, core: CoreId) -> None:
        chip = launch.tracer.hardware
        super().__init__(chip, core, launch.tracer.instructions, launch.calls[core.kind], launch.auto_sync)
        self._launch, self._room = launch, launch.room
        self.index, self.count = core.index, sum(other.kind == core.kind for other in launch.cores)
        self.has_cube, self.has_vector = core.kind != "vector", core.kind != "cube"
        self.lanes = max(1, chip.vector_cores_per_cube)
        self.group, self.groups = core.group(chip), len({other.group(chip) for other in launch.cores})
        self.lane = core.index % self.lanes if core.kind == "vector" else 0
        self._buffers = [
            Buffer(space, chip, launch.tensors, lambda: self._site)
            for space in ("l1", "l0a", "l0b", "l0c", "ub", "bt", "fb")
        ]
        self.l1, self.l0a, self.l0b, self.l0c, self.ub, self.bt, self.fb = self._buffers

    def my_tasks(self, tasks: int | Sequence[Any] | np.ndarray, *, by_group: bool = False) -> Iterator[Any]:
        """This core's share of a sequence, or of `range(tasks)`: cores take the items in turn.

        With `by_group`, a cube core and its vector cores get the same items.
        """
        items = tasks if isinstance(tasks, Sequence | np.ndarray) else range(tasks)
        first, sharers = (self.group, self.groups) if by_group else (self.index, self.count)
        yield from self.metered((items[number] for number in range(first, len(items), sharers)), len(items))

    def my_tiles(self, shape: Any, tile: Any, *, by_group: bool = False) -> Iterator[Any]:
        """This core's share of the tiles that cover `shape`: each a slice or a tuple of them, short at the edge."""
        extents, steps = _tiling(shape, tile)
        counts = list(map(ceil_div, extents, steps))
        for number in self.my_tasks(prod(counts), by_group=by_group):
            parts: list[slice] = []
            for extent, step, count in zip(extents[::-1], steps[::-1], counts[::-1], strict=True):
                number, at = divmod(number, count)
                parts.insert(0, slice(at * step, min(extent, at * step + step)))
            yield tuple(parts) if isinstance(shape, tuple | list) else parts[0]

    @staticmethod
    def tiles(shape: Any, tile: Any) -> list[Any]:
        """All the tiles that cover `shape`, in the form that `my_tiles` gives."""
        parts = list(map(spans, *_tiling(shape, tile)))
        return list(product(*parts)) if isinstance(shape, tuple | list) else parts[0]

    @staticmethod
    def prefetch(items: Iterable[Any], load: Callable[[Any], Any], ahead: int = 1) -> Iterator[tuple[Any, Any]]:
        """Each item with what `load(item)` returned, which is called `ahead` items early.

        Issue is in order, so a load that follows a long run of other instructions waits for room in their queue.
        The ring that `load` fills needs more than `ahead` stages.
        """
        loaded: deque[tuple[Any, Any]] = deque()
        for item in items:
            loaded.append((item, load(item)))
            if len(loaded) > ahead:
                yield loaded.popleft()
        yield from loaded

    def expect_instructions(self, count: int) -> None:
        """Say that the launch has at least so many instructions, so that one past the limit is refused at once."""
        self._launch.require_room(count)

    def metered(self, tasks: Iterable[Any], total: int) -> Iterator[Any]:
        """Pass on this core's tasks, and refuse the launch early if `total` like the first few would pass a limit."""
        before = len(self._ops)
        for done, task in enumerate(tasks):
            if done in _SAMPLED_TASKS:
                self._launch.require_room_like(self, (len(self._ops) - before) * total // done)
            yield task

    def peek(self, src: View) -> np.ndarray:
        """The values of a GM input as they are at launch. Unlike a `load`, they may steer loops and indices."""
        return self._launch.peek(src)

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Free, at its end, the tensors allocated within."""
        marks = [buffer.mark() for buffer in self._buffers]
        yield
        for buffer, mark in zip(self._buffers, marks, strict=True):
            buffer.release(mark)

    @contextmanager
    def region(self, name: str) -> Iterator[None]:
        """Name the instructions within, so that reports give their cycles."""
        outer, self._region = self._region, str(name)
        try:
            yield
        finally:
            self._region = outer

    def _outgrown(self, instructions: int) -> None:
        self._launch.require_room(instructions + self._launch.traced)


def _tiling(shape: Any, tile: Any) -> tuple[Shape, Shape]:
    extents, steps = as_shape(shape), as_shape(tile)
    if len(extents) != len(steps) or min(steps) < 1:
        raise error("input", f"cannot cut {list(extents)} into tiles of {list(steps)}")
    return extents, steps
