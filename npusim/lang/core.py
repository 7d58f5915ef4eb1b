"""The kernel language: what a kernel's `core` argument can do."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import product
from math import prod
from typing import Any

import numpy as np

from npusim.errors import error
from npusim.isa.instruction import SPACES_OF, require_space
from npusim.isa.layouts import Shape, ceil_div, spans
from npusim.isa.views import View, as_shape
from npusim.lang.builder import Builder
from npusim.lang.operations import Operations
from npusim.lang.repeats import Repeats
from npusim.lang.scalars import Scalar

_SAMPLED_TASKS = (2, 64, 4096)


class Core(Operations):
    """One core of a launch. A kernel's Python runs once for each, and every call here adds to that core's stream.

    `index` and `count` number the launched cores of this one's kind. A cube core works with `lanes` vector cores:
    together they are `group` of `groups`, and `lane` tells the vector cores apart. `chip` is the hardware.
    """

    def __init__(self, builder: Builder, repeats: Repeats) -> None:
        super().__init__(builder)
        self._repeats = repeats
        core, cores, chip = builder.core, builder.launch.cores, builder.chip
        self.chip, self.index, self.count = chip, core.index, sum(other.kind == core.kind for other in cores)
        self.has_cube, self.has_vector = core.kind != "vector", core.kind != "cube"
        self.lanes = max(1, chip.vector_cores_per_cube)
        self.group, self.groups = core.group(chip), len({other.group(chip) for other in cores})
        self.lane = core.index % self.lanes if core.kind == "vector" else 0
        self.l1, self.l0a, self.l0b, self.l0c, self.ub, self.bt, self.fb = builder.buffers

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

    def repeat(self, function: Callable[..., Any], *arguments: Any, key: Any = ()) -> Any:
        """Call `function(*arguments)`, or emit again what a call like this one emitted, and return what it returned.

        A core's calls are alike if their arguments, `key` and the variables that they close over are equal but for
        where views lie in GM, and the rings that they turn stand at the same slots. An object's state goes in `key`.
        """
        return self._repeats.call(self.builder, function, arguments, key)

    def expect_instructions(self, count: int) -> None:
        """Say that the launch has at least so many instructions, so that one past the limit is refused at once."""
        self.builder.launch.budget.require(self.builder.launch.size(count))

    def metered(self, tasks: Iterable[Any], total: int) -> Iterator[Any]:
        """Pass on this core's tasks, and refuse the launch early if `total` like the first few would pass a limit."""
        before = len(self.builder)
        for done, task in enumerate(tasks):
            if done in _SAMPLED_TASKS:
                self.builder.project((len(self.builder) - before) * total // done)
            yield task

    def peek(self, src: View) -> np.ndarray:
        """GM as it is when the launch starts, earlier steps' writes included. Unlike a `load`, it takes no cycles."""
        require_space(src, SPACES_OF["core"], "the operand of peek")
        launch = self.builder.launch
        if src.space != "gm" or launch.memory is None:
            raise error("unsupported", f"peek reads GM, so it cannot read {src}. Use load, or print to see it")
        launch.peeked = True
        self.builder.effects += 1
        return launch.memory.peek(src)

    def print(self, *things: object) -> None:
        """Print views, registers and anything else, with their values at this point. It takes no cycles."""
        launch, core = self.builder.launch, self.builder.core
        self.builder.effects += 1
        if not launch.prints:
            return
        site, words = self.builder.site(), []
        for thing in things:
            if isinstance(thing, Scalar):
                value = self.builder.catch_up(site).register(core, thing.register)
                thing = np.float32(value) if isinstance(value, float) else value
            elif isinstance(thing, View):
                require_space(thing, SPACES_OF[core.kind], f"what {core} prints")
                thing = self.builder.catch_up(site).read(core, thing) if thing.size else np.zeros(thing.shape)
                words += ["\n"] * (thing.ndim > 1)
            words.append(str(thing))
        text = " ".join([f"{core} {site}:", *words]).replace(" \n ", "\n")
        launch.printed.setdefault(core, []).append(text)

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Free, at its end, the tensors allocated within."""
        marks = [buffer.mark() for buffer in self.builder.buffers]
        yield
        for buffer, mark in zip(self.builder.buffers, marks, strict=True):
            buffer.release(mark)

    @contextmanager
    def region(self, name: str) -> Iterator[None]:
        """Name the instructions within, so that reports give their cycles."""
        outer, self.builder.region = self.builder.region, str(name)
        try:
            yield
        finally:
            self.builder.region = outer


def _tiling(shape: Any, tile: Any) -> tuple[Shape, Shape]:
    extents, steps = as_shape(shape), as_shape(tile)
    if len(extents) != len(steps) or min(steps) < 1:
        raise error("input", f"cannot cut {list(extents)} into tiles of {list(steps)}")
    return extents, steps
