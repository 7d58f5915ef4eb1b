"""The block layer: one core's tasks as steps, each with its loads into L1 and its work for the Cube."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import npusim as npu
from npusim.errors import error
from npusim.isa.layouts import ceil_div
from npusim.kernels.matmul.flags import HAND_OVER, KEEP
from npusim.kernels.matmul.plan import Plan
from npusim.kernels.matmul.problem import Problems
from npusim.kernels.matmul.prologue import Gate
from npusim.kernels.matmul.tile import Cut, Feed, Load, l0_cuts, l0_parts, make_feeds
from npusim.kernels.matmul.work import Task


class Piece(NamedTuple):
    """An accumulator, its place in the tile, and its columns' scales in FB if FixPipe applies any."""

    values: npu.View
    rows: slice
    columns: slice
    scales: npu.View | None = None


class Step(NamedTuple):
    """A range of K over which L1 holds the same tiles. `loads` bring those that the step before did not use."""

    task: Task
    depth: slice
    loads: list[Load]
    first: bool
    last: bool


class Block:
    """What a policy drives. Take the `steps` of each task, and keep their order in both `load` and `compute`.

    A policy chooses how far loads run ahead. An operand may have `l1_stages - 1` loads beyond the one in use.
    """

    def __init__(
        self,
        core: npu.Core,
        plan: Plan,
        problems: Problems,
        store: Callable[[Task, list[Piece]], None],
        gate: Gate | None,
    ) -> None:
        spec, tiling = plan.spec, plan.tiling
        self.core, self.params = core, spec.params
        self._plan, self._store, self._gate = plan, store, gate
        self._feeds = make_feeds(core, plan, problems)
        shape_a, layout_a = ((1, tiling.k0), "row") if spec.params.vector_mode else ((tiling.m0, tiling.k0), None)
        shape_b = tiling.k0 // spec.compression, tiling.n0
        accumulators = tiling.l0c_stages * ceil_div(tiling.m, tiling.m0) * ceil_div(tiling.n, tiling.n0)
        self._l0a = core.l0a.ring(tiling.l0_stages, shape_a, spec.a, layout=layout_a, name="a_l0")
        self._l0b = core.l0b.ring(tiling.l0b_stages, shape_b, spec.b, name="b_l0")
        self._l0c = core.l0c.ring(accumulators, (tiling.m0, tiling.n0), spec.accumulator, name="c_l0")
        self._bias = core.bt.ring(1, tiling.n, spec.accumulator, name="bias_bt") if spec.bias_in_cube else None
        self._scales = core.fb.ring(1, tiling.n, "fp32", name="scale_fb") if spec.scales_in_fixpipe else None

        self._load_a: Callable[..., None] = core.copy
        self._load_b: Callable[..., None] = core.copy
        self._mmad: Callable[..., None] = core.mmad
        if spec.block_scaled:
            self._load_a, self._load_b, self._mmad = core.load_mx, core.load_mx, partial(core.mmad, scaled=True)
        elif spec.params.sparse:
            self._load_b, self._mmad = core.load_sparse, partial(core.mmad, sparse=True)
        self._along_k = [feed for name, feed in self._feeds.items() if name not in ("bias", "scale_c")]
        self._routes: dict[tuple[int, int, int], list[tuple[slice, list[tuple[Feed, slice]]]]] = {}
        self._cuts: dict[tuple[object, ...], list[Cut]] = {}
        self._pieces: list[Piece] = []

    def steps(self, task: Task, start: int = 0) -> Iterator[Step]:
        """The task's steps, beginning with its L1 tile number `start` along K and wrapping round."""
        key = task.depth.start, task.depth.stop, start
        if key not in self._routes:
            self._routes[key] = list(self._route(task.depth, start))
        route, tile = self._routes[key], task.tile
        for number, (depth, fetches) in enumerate(route, start=1):
            loads = []
            for feed, k in fetches:
                source = feed.source(tile, k)
                if not (feed.stays and source is feed.last):
                    loads.append(Load(feed, source, tile.problem, k))
                    feed.last = source
            yield Step(task, depth, loads, number == 1, number == len(route))

    def load(self, load: Load) -> None:
        """Copy one of a step's `loads` into the next buffer of its operand."""
        feed = load.feed
        if len(feed.loaded) == len(feed.ring):
            raise error(
                "capacity", f"all {len(feed.ring)} buffers for {load.source} hold steps that are yet to be computed"
            )
        if self._gate and feed is self._feeds["b"]:
            self._gate.wait_for(load.problem, load.depth.stop)
        tile = feed.ring.next(*load.source.shape)
        self.core.copy(tile, load.source)
        feed.loaded.append((tile, load.depth.start))

    def rewind(self) -> None:
        """Make the next loads take the buffers that were used last, so that they wait until those have been read."""
        for feed in self._along_k:
            feed.ring.slot -= 1

    def compute(self, step: Step) -> None:
        """Multiply what the step's loads brought. After a task's last step, its tile leaves L0C."""
        for load in step.loads:
            load.feed.current = load.feed.loaded.popleft()
        bias = self._begin(step.task) if step.first else None
        load_a, load_b, mmad, next_a, next_b = self._load_a, self._load_b, self._mmad, self._l0a.next, self._l0b.next
        pieces, goes_on = self._pieces, not step.first
        keep, final = (KEEP, HAND_OVER if step.last else KEEP) if self.params.unit_flag else (0, 0)
        for a_source, b_source, (m, k), (k_b, n), part, columns, first, last in self._cuts_of(step):
            if a_source:
                a = next_a(m, k)
                load_a(a, *a_source)
            b = next_b(k_b, n)
            load_b(b, *b_source)
            start = bias[columns] if first and bias else None
            mmad(pieces[part].values, a, b, goes_on or not first, bias=start, unit_flag=final if last else keep)
        if step.last:
            self._store(step.task, self._with_scales(pieces) if self._scales else pieces)

    def _route(self, depth: slice, start: int) -> Iterator[tuple[slice, list[tuple[Feed, slice]]]]:
        """Each range of K in turn, with the range that each tensor fetches on reaching it."""
        first, stop, step = depth.start, depth.stop, self._plan.tiling.step(self._plan.spec)
        edges = sorted({stop, *(edge for feed in self._along_k for edge in range(first, stop, feed.depth))})
        ranges = list(pairwise(edges))
        turn = edges.index(first + start % ceil_div(stop - first, step) * step)
        held: dict[Feed, slice] = {}
        for low, high in ranges[turn:] + ranges[:turn]:
            fetches = []
            for name, feed in self._feeds.items():
                begin = low - (low - first) % feed.depth
                k = slice(begin, min(begin + feed.depth, stop))
                if held.get(feed) != k and not (name == "bias" and first):  # of a tile's parts, one takes the bias
                    held[feed] = k
                    fetches.append((feed, k))
            yield slice(low, high), fetches

    def _cuts_of(self, step: Step) -> list[Cut]:
        low = step.depth.start
        key = (step.depth.stop - low, *[(feed.current[0], low - feed.current[1]) for feed in self._along_k])
        if key not in self._cuts:
            self._cuts[key] = list(l0_cuts(self._plan, self._feeds, step.task.tile.shape, step.depth))
        return self._cuts[key]

    def _begin(self, task: Task) -> npu.View | None:
        """Takes accumulators for the task. Returns the bias that its sums start from, if any."""
        self._pieces = [Piece(self._l0c.next(*place), *place) for place in l0_parts(self._plan, task.tile.shape)]
        if self._bias is None or task.depth.start:
            return None
        bias = self._bias.next(task.tile.columns)
        self.core.copy(bias, self._feeds["bias"].current[0])
        return bias

    def _with_scales(self, pieces: list[Piece]) -> list[Piece]:
        assert self._scales
        source = self._feeds["scale_c"].current[0]
        scales = self._scales.next(source)
        self.core.copy(scales, source)
        return [piece._replace(scales=scales[piece.columns]) for piece in pieces]
