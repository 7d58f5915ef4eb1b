"""One cube core's work: loads from GM into L1, MMADs through L0, and the policies that order the two."""

from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import npusim as npu
from npusim import ceil_div, error, spans
from npusim.kernels.formats import MX_GROUP
from npusim.kernels.matmul.plan import (
    BAND_READY,
    HAND_OVER,
    KEEP,
    MatmulPlan,
    OutputTile,
    Task,
    cut,
    length,
)
from npusim.kernels.matmul.spec import INDEX_DEPTH


class L1Queue:
    """One tensor's ring in L1. `source` cuts from GM what a tile needs of a range of K, `depth` deep at most."""

    def __init__(
        self, ring: npu.Ring, depth: int, source: Callable[[OutputTile, slice], npu.View], stays: bool = False
    ) -> None:
        self.ring, self.depth, self.source = ring, depth, source
        self.stays = stays  # whether what L1 holds may serve the next tile too
        self.last: npu.View | None = None  # in GM: what was last planned
        self.loaded = deque[tuple[npu.View, int]]()
        self.current = ring[0], 0  # what the Cube works on, and the K at which it starts


class L1Load(NamedTuple):
    """A copy from GM to L1 of one problem's range of K."""

    queue: L1Queue
    source: npu.View
    problem: int
    depth: slice


def make_queues(core: npu.Core, plan: MatmulPlan, tensors: Mapping[str, npu.View]) -> dict[str, L1Queue]:
    """Allocates L1. The small tensors come first, so that they never wait behind a large load."""
    spec, tiling, params = plan.spec, plan.tiling, plan.spec.params
    m, n, stages, per_row = tiling.m, tiling.n, tiling.l1_stages, spec.compression
    (depth_a, stages_a), (depth_b, stages_b) = tiling.held(spec, "a"), tiling.held(spec, "b")
    queues = {}

    def add(name: str, count: int, shape: tuple[int, ...], layout: str, depth: int, index: Callable[..., Any]) -> None:
        matrix = cache(partial(plan.matrix, tensors, name))
        ring = core.l1.ring(count, shape, matrix(0).dtype, layout=layout, name=f"{name}_l1")
        stays = params.full_load == name[0] and name in ("a", "b", "b_index")
        queues[name] = L1Queue(ring, depth, lambda tile, k: matrix(tile.problem)[index(tile, k)], stays)

    if spec.bias_in_cube:
        add("bias", stages, (n,), "row", spec.k, lambda tile, k: tile.columns)
    if spec.scales_in_fixpipe:
        add("scale_c", stages, (n,), "row", spec.k, lambda tile, k: tile.columns)
    if spec.block_scaled:
        groups = tiling.k_scale // MX_GROUP
        add("a_scales", stages, (m, groups), "zz", tiling.k_scale, lambda tile, k: (tile.rows, _per(MX_GROUP, k)))
        add("b_scales", stages, (groups, n), "nn", tiling.k_scale, lambda tile, k: (_per(MX_GROUP, k), tile.columns))
    if params.sparse:
        shape = depth_b // INDEX_DEPTH, n
        add("b_index", stages_b, shape, "nz", depth_b, lambda tile, k: (_per(INDEX_DEPTH, k), tile.columns))
    layout_a = "row" if params.vector_mode else "zn" if params.layout_a == "col" else "nz"
    add("a", stages_a, (1 if params.vector_mode else m, depth_a), layout_a, depth_a, lambda tile, k: (tile.rows, k))
    layout_b = "zn" if params.layout_b == "col" else "nz"
    add("b", stages_b, (depth_b // per_row, n), layout_b, depth_b, lambda tile, k: (_per(per_row, k), tile.columns))
    return queues


class MmadOperands(NamedTuple):
    """One MMAD: the arguments of its two loads from L1, and its place in the tile and in the range of K."""

    a: tuple[npu.View, ...]  # empty where the last MMAD's A serves again
    b: tuple[npu.View, ...]
    shape_a: tuple[int, ...]
    shape_b: tuple[int, ...]
    part: int
    columns: slice
    first: bool
    last: bool


def l0_parts(plan: MatmulPlan, shape: tuple[int, int]) -> list[tuple[slice, slice]]:
    """The rows and columns of a tile that each accumulator takes."""
    return [(r, c) for r in spans(shape[0], plan.tiling.m0) for c in spans(shape[1], plan.tiling.n0)]


def l0_operands(
    plan: MatmulPlan, queues: dict[str, L1Queue], shape: tuple[int, int], depth: slice
) -> Iterator[MmadOperands]:
    def held(name: str, k: slice, per: int) -> npu.View:
        view, start = queues[name].current
        part = _per(per, slice(k.start - start, k.stop - start))
        return view[:, part] if name.startswith("a") else view[part]

    for k in cut(depth.start, depth.stop, plan.tiling.k0):
        a, b = [held("a", k, 1)], [held("b", k, plan.spec.compression)]
        if plan.spec.block_scaled:
            a.append(held("a_scales", k, MX_GROUP))
            b.append(held("b_scales", k, MX_GROUP))
        if plan.spec.params.sparse:
            b.append(held("b_index", k, INDEX_DEPTH))
        for part, (rows, columns) in enumerate(l0_parts(plan, shape)):
            new_a = tuple(view[rows] for view in a) if columns.start == 0 else ()
            new_b = tuple(view[:, columns] for view in b)
            shapes = (length(rows), length(k)), new_b[0].shape
            yield MmadOperands(new_a, new_b, *shapes, part, columns, k.start == depth.start, k.stop == depth.stop)


def _per(size: int, k: slice) -> slice:
    """A range of K, counted in groups of `size`."""
    return k if size == 1 else slice(k.start // size, k.start // size + length(k) // size)


class BandWaiter:
    """Holds a cube core's loads of B until the band that they read has been rewritten."""

    def __init__(self, core: npu.Core, plan: MatmulPlan) -> None:
        self._core, self._ends, self._k, self._passed = core, plan.band_ends, plan.spec.k, 0

    def wait_for(self, problem: int, k: int) -> None:
        """Until the first `k` rows of that problem's B are there."""
        while self._passed <= bisect_left(self._ends, problem * self._k + k):
            self._core.wait(BAND_READY, "mte2")
            self._passed += 1

    @property
    def is_done(self) -> bool:
        return self._passed >= len(self._ends)

    def close(self) -> None:
        """Takes the signals of the bands that this core never read."""
        self.wait_for(0, self._ends[-1])


class Accumulator(NamedTuple):
    """An accumulator, its place in the tile, and its columns' scales in FB if FixPipe applies any."""

    values: npu.View
    rows: slice
    columns: slice
    scales: npu.View | None = None


class Store(Protocol):
    def __call__(self, task: Task, accumulators: list[Accumulator]) -> None:
        """Take a finished task out of L0C."""

    def target(self, task: Task) -> npu.View | None:
        """Where in GM that puts it, if nothing else tells one such store from another."""


class KStep(NamedTuple):
    """A range of K over which L1 holds the same tiles. `loads` bring those that the step before did not use."""

    task: Task
    depth: slice
    loads: list[L1Load]
    first: bool
    last: bool


class Block:
    """What a policy drives. Take the `steps` of each task, and keep their order in both `load` and `compute`.

    A policy chooses how far loads run ahead. An operand may have `l1_stages - 1` loads beyond the one in use.
    """

    def __init__(
        self,
        core: npu.Core,
        plan: MatmulPlan,
        tensors: Mapping[str, npu.View],
        store: Store,
        bands: BandWaiter | None,
    ) -> None:
        spec, tiling = plan.spec, plan.tiling
        self.core, self.params = core, spec.params
        self._plan, self._store, self._bands = plan, store, bands
        self._queues = make_queues(core, plan, tensors)
        shape_a, layout_a = ((1, tiling.k0), "row") if spec.params.vector_mode else ((tiling.m0, tiling.k0), None)
        shape_b = tiling.k0 // spec.compression, tiling.n0
        count = tiling.l0c_stages * ceil_div(tiling.m, tiling.m0) * ceil_div(tiling.n, tiling.n0)
        self._l0a = core.l0a.ring(tiling.l0_stages, shape_a, spec.a, layout=layout_a, name="a_l0")
        self._l0b = core.l0b.ring(tiling.l0b_stages, shape_b, spec.b, name="b_l0")
        self._l0c = core.l0c.ring(count, (tiling.m0, tiling.n0), spec.accumulator, name="c_l0")
        self._bias = core.bt.ring(1, tiling.n, spec.accumulator, name="bias_bt") if spec.bias_in_cube else None
        self._scales = core.fb.ring(1, tiling.n, "fp32", name="scale_fb") if spec.scales_in_fixpipe else None

        self._load_a: Callable[..., None] = core.copy
        self._load_b: Callable[..., None] = core.copy
        self._mmad: Callable[..., None] = core.mmad
        if spec.block_scaled:
            self._load_a, self._load_b, self._mmad = core.load_mx, core.load_mx, partial(core.mmad, scaled=True)
        elif spec.params.sparse:
            self._load_b, self._mmad = core.load_sparse, partial(core.mmad, sparse=True)
        self._along_k = [queue for name, queue in self._queues.items() if name not in ("bias", "scale_c")]
        self._routes: dict[tuple[int, int, int], list[tuple[slice, list[tuple[L1Queue, slice]]]]] = {}
        self._operands: dict[tuple[object, ...], list[MmadOperands]] = {}
        self._accumulators: list[Accumulator] = []
        self._waiting = deque[KStep]()  # the steps that `run_ahead` has begun to load, and has yet to compute

    def steps(self, task: Task, start: int = 0, skip: int = 0) -> Iterator[KStep]:
        """The task's steps, beginning with its L1 tile number `start` along K and wrapping round, less `skip`."""
        route, tile = self._route_of(task, start), task.tile
        for number, (depth, fetches) in enumerate(route[skip:], start=skip + 1):
            loads = []
            for queue, k in fetches:
                source = queue.source(tile, k)
                if not (queue.stays and source is queue.last):
                    loads.append(L1Load(queue, source, tile.problem, k))
                    queue.last = source
            yield KStep(task, depth, loads, number == 1, number == len(route))

    def load(self, load: L1Load) -> None:
        """Copy one of a step's `loads` into the next buffer of its operand."""
        queue = load.queue
        if len(queue.loaded) == len(queue.ring):
            raise error(
                "capacity", f"all {len(queue.ring)} buffers for {load.source} hold steps that are yet to be computed"
            )
        if self._bands and queue is self._queues["b"]:
            self._bands.wait_for(load.problem, load.depth.stop)
        tile = queue.ring.next(*load.source.shape)
        self.core.copy(tile, load.source)
        queue.loaded.append((tile, load.depth.start))

    def rewind(self) -> None:
        """Make the next loads take the buffers that were used last, so that they wait until those have been read."""
        for queue in self._along_k:
            queue.ring.slot -= 1

    def compute(self, step: KStep) -> None:
        """Multiply what the step's loads brought. After a task's last step, its tile leaves L0C."""
        for load in step.loads:
            load.queue.current = load.queue.loaded.popleft()
        bias = self._begin(step.task) if step.first else None
        load_a, load_b, mmad, next_a, next_b = self._load_a, self._load_b, self._mmad, self._l0a.next, self._l0b.next
        accumulators, goes_on = self._accumulators, not step.first
        keep, final = (KEEP, HAND_OVER if step.last else KEEP) if self.params.unit_flag else (0, 0)
        for a_source, b_source, (m, k), (k_b, n), part, columns, first, last in self._operands_of(step):
            if a_source:
                a = next_a(m, k)
                load_a(a, *a_source)
            b = next_b(k_b, n)
            load_b(b, *b_source)
            start = bias[columns] if first and bias else None
            mmad(accumulators[part].values, a, b, goes_on or not first, bias=start, unit_flag=final if last else keep)
        if step.last:
            self._store(step.task, self._with_scales(accumulators) if self._scales else accumulators)

    def run_ahead(self, tasks: Sequence[Task], start: int, reach: float) -> None:
        """Run the tasks, with each operand's loads as far ahead as its buffers allow, up to `reach`."""
        waiting = self._waiting
        for task in tasks:
            stores = [(step.depth, self._store.target(step.task)) for step in waiting if step.last]
            if stores and all(target for _, target in stores) and self.params.full_load == "none" and self._has_bands():
                self._repeat(task, start, reach, 0, stores)
            else:
                self._run(task, start, reach, 0)
        while waiting:
            self.compute(waiting.popleft())

    def _run(self, task: Task, start: int, reach: float, skip: int) -> None:
        """Advance through the task's steps after the first `skip`. The last of them is never computed here."""
        count = len(self._route_of(task, start))
        for done, step in enumerate(self.steps(task, start, skip), start=skip + 1):
            self._advance(step, reach)
            # From here on this task alone is at work, so it does not matter what came before.
            if not skip and len(self._waiting) <= done < count - 1 and self._has_bands():
                self._repeat(task, start, reach, done, [])
                return

    def _has_bands(self) -> bool:
        return not self._bands or self._bands.is_done

    def _advance(self, step: KStep, reach: float) -> None:
        """Load a step. Earlier ones are computed first, as far as that takes."""
        waiting = self._waiting
        waiting.append(step)
        for load in step.loads:
            queue = load.queue
            while len(queue.loaded) - self._is_due(queue) >= min(reach, len(queue.ring) - 1):
                self.compute(waiting.popleft())
            self.load(load)

    def _is_due(self, queue: L1Queue) -> bool:
        """Whether the next step to be computed takes a new tile from the queue."""
        return queue in [load.queue for load in self._waiting[0].loads]

    def _progress(self) -> tuple[Any, ...]:
        """All that the steps to come take over from those before."""
        held = [
            (tuple(queue.loaded), None if self._is_due(queue) else queue.current) for queue in self._queues.values()
        ]
        return len(self._waiting), None if self._waiting[0].first else self._accumulators, held

    def _repeat(self, task: Task, start: int, reach: float, done: int, stores: list[Any]) -> None:
        """`_run`, which most tasks do alike, elsewhere in GM. Meanwhile earlier tasks end with these `stores`."""

        def rest() -> tuple[Any, ...]:
            self._run(task, start, reach, done)
            return self._progress()

        route, earlier = self._route_of(task, start), list(self._waiting)
        sources = [queue.source(task.tile, task.depth) for queue in self._queues.values()]
        key = self._plan, reach, task.depth, route[0][0].start, done, sources, stores, self._progress()
        count, accumulators, held = self.core.repeat(rest, key=key)
        self._waiting.clear()
        self._waiting += [*earlier, *self.steps(task, start, max(done, len(route) - count))][-count:]
        self._accumulators = accumulators or []
        for queue, (loaded, current) in zip(self._queues.values(), held, strict=True):
            queue.loaded, queue.current = deque(loaded), current or queue.current

    def _route_of(self, task: Task, start: int) -> list[tuple[slice, list[tuple[L1Queue, slice]]]]:
        key = task.depth.start, task.depth.stop, start
        if key not in self._routes:
            self._routes[key] = list(self._route(task.depth, start))
        return self._routes[key]

    def _route(self, depth: slice, start: int) -> Iterator[tuple[slice, list[tuple[L1Queue, slice]]]]:
        """Each range of K in turn, with the range that each tensor fetches on reaching it."""
        first, stop, step = depth.start, depth.stop, self._plan.tiling.step(self._plan.spec)
        edges = sorted({stop, *(edge for queue in self._along_k for edge in range(first, stop, queue.depth))})
        ranges = list(pairwise(edges))
        turn = edges.index(first + start % ceil_div(stop - first, step) * step)
        held: dict[L1Queue, slice] = {}
        for low, high in ranges[turn:] + ranges[:turn]:
            fetches = []
            for name, queue in self._queues.items():
                begin = low - (low - first) % queue.depth
                k = slice(begin, min(begin + queue.depth, stop))
                if held.get(queue) != k and not (name == "bias" and first):  # of a tile's parts, one takes the bias
                    held[queue] = k
                    fetches.append((queue, k))
            yield slice(low, high), fetches

    def _operands_of(self, step: KStep) -> list[MmadOperands]:
        low = step.depth.start
        key = (step.depth.stop - low, *[(queue.current[0], low - queue.current[1]) for queue in self._along_k])
        if key not in self._operands:
            self._operands[key] = list(l0_operands(self._plan, self._queues, step.task.tile.shape, step.depth))
        return self._operands[key]

    def _begin(self, task: Task) -> npu.View | None:
        """Takes accumulators for the task. Returns the bias that its sums start from, if any."""
        self._accumulators = [
            Accumulator(self._l0c.next(*place), *place) for place in l0_parts(self._plan, task.tile.shape)
        ]
        if self._bias is None or task.depth.start:
            return None
        bias = self._bias.next(task.tile.columns)
        self.core.copy(bias, self._queues["bias"].current[0])
        return bias

    def _with_scales(self, accumulators: list[Accumulator]) -> list[Accumulator]:
        assert self._scales
        source = self._queues["scale_c"].current[0]
        scales = self._scales.next(source)
        self.core.copy(scales, source)
        return [accumulator._replace(scales=scales[accumulator.columns]) for accumulator in accumulators]


Policy = Callable[[Block, Sequence[Task]], None]
"""Emits one core's tasks, through the block."""


def pingpong(block: Block, tasks: Sequence[Task]) -> None:
    """Within a tile, the next K step loads while this one computes. Nothing is prefetched across tiles.

    The order of instructions alone would not ensure that, since the Scalar unit issues far ahead of the Cube.
    """
    for task in tasks:
        block.rewind()
        preload(block, [task])


def preload(block: Block, tasks: Sequence[Task]) -> None:
    """Loads run ahead as far as their buffers and `preload_steps` allow, across tiles and groups."""
    params = block.params
    reach = params.preload_steps if params.preload_steps is not None else float("inf")
    block.run_ahead(tasks, block.core.index if params.shuffle_k else 0, reach)
