"""The tile layer: an operand's way from GM through L1, and the L0 steps that are cut from what L1 holds."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

import npusim as npu
from npusim.isa import mx
from npusim.isa.layouts import spans
from npusim.kernels.matmul.order import cut, length
from npusim.kernels.matmul.plan import Plan
from npusim.kernels.matmul.problem import Problems
from npusim.kernels.matmul.spec import INDEX_DEPTH
from npusim.kernels.matmul.work import Tile


class Feed:
    """One tensor's ring in L1. `source` cuts from GM what a tile needs of a range of K, `depth` deep at most."""

    def __init__(
        self, ring: npu.Ring, depth: int, source: Callable[[Tile, slice], npu.View], stays: bool = False
    ) -> None:
        self.ring, self.depth, self.source = ring, depth, source
        self.stays = stays  # whether what L1 holds may serve the next tile too
        self.last: npu.View | None = None  # in GM: what was last planned
        self.loaded = deque[tuple[npu.View, int]]()
        self.current = ring[0], 0  # what the Cube works on, and the K at which it starts


class Load(NamedTuple):
    """A copy from GM to L1 of one problem's range of K."""

    feed: Feed
    source: npu.View
    problem: int
    depth: slice


def make_feeds(core: npu.Core, plan: Plan, problems: Problems) -> dict[str, Feed]:
    """Allocates L1. The small tensors come first, so that they never wait behind a large load."""
    spec, tiling, params = plan.spec, plan.tiling, plan.spec.params
    m, n, stages, per_row = tiling.m, tiling.n, tiling.l1_stages, spec.compression
    (depth_a, stages_a), (depth_b, stages_b) = tiling.held(spec, "a"), tiling.held(spec, "b")
    feeds = {}

    def add(
        name: str,
        count: int,
        shape: tuple[int, ...],
        layout: str,
        depth: int,
        index: Callable[[Tile, slice], slice | tuple[slice, slice]],
    ) -> None:
        ring = core.l1.ring(count, shape, getattr(problems[0], name).dtype, layout=layout, name=f"{name}_l1")
        stays = params.full_load == name[0] and name in ("a", "b", "b_index")
        feeds[name] = Feed(ring, depth, lambda tile, k: getattr(problems[tile.problem], name)[index(tile, k)], stays)

    if spec.bias_in_cube:
        add("bias", stages, (n,), "row", spec.k, lambda tile, k: tile.columns)
    if spec.scales_in_fixpipe:
        add("scale_c", stages, (n,), "row", spec.k, lambda tile, k: tile.columns)
    if spec.block_scaled:
        groups = tiling.k_scale // mx.GROUP
        add("a_scales", stages, (m, groups), "zz", tiling.k_scale, lambda tile, k: (tile.rows, _per(mx.GROUP, k)))
        add("b_scales", stages, (groups, n), "nn", tiling.k_scale, lambda tile, k: (_per(mx.GROUP, k), tile.columns))
    if params.sparse:
        shape = depth_b // INDEX_DEPTH, n
        add("b_index", stages_b, shape, "nz", depth_b, lambda tile, k: (_per(INDEX_DEPTH, k), tile.columns))
    layout_a = "row" if params.vector_mode else "zn" if params.layout_a == "col" else "nz"
    add("a", stages_a, (1 if params.vector_mode else m, depth_a), layout_a, depth_a, lambda tile, k: (tile.rows, k))
    layout_b = "zn" if params.layout_b == "col" else "nz"
    add("b", stages_b, (depth_b // per_row, n), layout_b, depth_b, lambda tile, k: (_per(per_row, k), tile.columns))
    return feeds


class Cut(NamedTuple):
    """One MMAD: the arguments of its two loads from L1, and its place in the tile and in the range of K."""

    a: tuple[npu.View, ...]  # empty where the last MMAD's A serves again
    b: tuple[npu.View, ...]
    shape_a: tuple[int, ...]
    shape_b: tuple[int, ...]
    part: int
    columns: slice
    first: bool
    last: bool


def l0_parts(plan: Plan, shape: tuple[int, int]) -> list[tuple[slice, slice]]:
    """The rows and columns of a tile that each accumulator takes."""
    return [(r, c) for r in spans(shape[0], plan.tiling.m0) for c in spans(shape[1], plan.tiling.n0)]


def l0_cuts(plan: Plan, feeds: dict[str, Feed], shape: tuple[int, int], depth: slice) -> Iterator[Cut]:
    def held(name: str, k: slice, per: int) -> npu.View:
        view, start = feeds[name].current
        part = _per(per, slice(k.start - start, k.stop - start))
        return view[:, part] if name.startswith("a") else view[part]

    for k in cut(depth.start, depth.stop, plan.tiling.k0):
        a, b = [held("a", k, 1)], [held("b", k, plan.spec.compression)]
        if plan.spec.block_scaled:
            a.append(held("a_scales", k, mx.GROUP))
            b.append(held("b_scales", k, mx.GROUP))
        if plan.spec.params.sparse:
            b.append(held("b_index", k, INDEX_DEPTH))
        for part, (rows, columns) in enumerate(l0_parts(plan, shape)):
            new_a = tuple(view[rows] for view in a) if columns.start == 0 else ()
            new_b = tuple(view[:, columns] for view in b)
            shapes = (length(rows), length(k)), new_b[0].shape
            yield Cut(new_a, new_b, *shapes, part, columns, k.start == depth.start, k.stop == depth.stop)


def _per(size: int, k: slice) -> slice:
    """A range of K, counted in groups of `size`."""
    return k if size == 1 else slice(k.start // size, k.start // size + length(k) // size)
