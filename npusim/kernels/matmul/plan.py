"""Which core computes which tiles of C, in what order, and over which range of K."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise, product
from typing import Any, NamedTuple

import npusim as npu
from npusim import ceil_div, error, round_up, spans
from npusim.kernels.matmul.candidates import schedules
from npusim.kernels.matmul.params import CommonParams, MatmulParams
from npusim.kernels.matmul.spec import Spec
from npusim.kernels.matmul.tiling import Tiling

KEEP, HAND_OVER = 2, 3
"""The unit flag's settings."""

READY, FREE, PARTS_READY, BAND_WRITTEN, BAND_READY = range(5)
"""Cross-core flags: for a tile that is handed over, for the parts of split tiles, and for a band of rewritten B."""


Share = list[tuple[slice, slice]]
"""The rows and columns of tiles that one core computes in a row."""

Order = Callable[[tuple[int, int], tuple[int, int], int], Iterable[Share]]
"""Takes the shape of C, the shape of a tile and the number of cores. Share `i` goes to core `i % cores`."""


def cut(start: int, stop: int, step: int) -> list[slice]:
    """Consecutive slices of a range. The last may be short."""
    return [slice(first, min(first + step, stop)) for first in range(start, stop, step)]


def length(part: slice) -> int:
    return part.stop - part.start


@dataclass(frozen=True)
class Swizzle:
    """Snakes through bands of `offset` tile rows (direction 0) or tile columns (direction 1)."""

    offset: int = 1
    direction: int = 0

    def __call__(self, shape: tuple[int, int], tile: tuple[int, int], cores: int) -> Iterator[Share]:
        rows, columns = cut(0, shape[0], tile[0]), cut(0, shape[1], tile[1])
        across, along = (columns, rows) if self.direction else (rows, columns)
        for number, band in enumerate(cut(0, len(across), self.offset)):
            for step, lane in product(along[::-1] if number % 2 else along, across[band]):
                yield [(step, lane) if self.direction else (lane, step)]


@dataclass(frozen=True)
class Grid:
    """Core `i` owns block (`i % rows`, `i // rows`). A grid that is smaller than C moves on, down M first."""

    cores: tuple[int, int]
    block: tuple[int, int]
    outer: str = "m"

    def __call__(self, shape: tuple[int, int], tile: tuple[int, int], cores: int) -> Iterator[Share]:
        (m, n), (down, across), (block_m, block_n) = shape, self.cores, self.block
        if down * across > cores:
            raise error("input", f"grid.cores asks for {down} × {across} = {down * across} cores, but {cores} run")
        for left, top in product(range(0, n, across * block_n), range(0, m, down * block_m)):
            for column, row in product(range(across), range(down)):
                first_row, first_column = top + row * block_m, left + column * block_n
                rows = cut(first_row, min(first_row + block_m, m), tile[0])
                columns = cut(first_column, min(first_column + block_n, n), tile[1])
                yield list(product(rows, columns)) if self.outer == "m" else [(r, c) for c in columns for r in rows]
            yield from ([] for _ in range(cores - down * across))


class OutputTile(NamedTuple):
    """A part of C. `problem` numbers the matrices of a batch or a group."""

    problem: int
    rows: slice
    columns: slice

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows.stop - self.rows.start, self.columns.stop - self.columns.start

    def part(self, rows: slice, columns: slice) -> "OutputTile":
        """The part of C that these rows and columns of the tile are."""
        top, left = self.rows.start, self.columns.start
        rows, columns = slice(top + rows.start, top + rows.stop), slice(left + columns.start, left + columns.stop)
        return OutputTile(self.problem, rows, columns)


class Task(NamedTuple):
    """A tile's product over `depth`, a range of K. A partial product goes to `slot` of the workspace."""

    tile: OutputTile
    depth: slice
    slot: int | None = None


class Assignment(NamedTuple):
    """Each core's tasks, and for each tile that was cut, the slots to add up."""

    tasks: list[list[Task]]
    sums: list[tuple[OutputTile, list[int]]]


def shares_of(order: Order, rows: Sequence[int], n: int, tile: tuple[int, int], cores: int) -> list[list[OutputTile]]:
    """The shares of every problem in one line, so that a problem starts on the core after the last one's end."""
    return [
        [OutputTile(problem, *place) for place in share]
        for problem, m in enumerate(rows)
        if m
        for share in order((m, n), tile, cores)
    ]


def in_runs(shares: list[list[OutputTile]], cores: int) -> list[list[OutputTile]]:
    """One run of consecutive shares for each core, so that an operand held in L1 serves many tiles."""
    return [[tile for share in shares[run] for tile in share] for run in _even_runs(len(shares), cores)]


def whole(shares: list[list[OutputTile]], k: int, cores: int) -> Assignment:
    """Core `p` takes shares `p`, `p + cores`, and so on."""
    depth = slice(0, k)
    return Assignment(
        [[Task(tile, depth) for share in shares[core::cores] for tile in share] for core in range(cores)], []
    )


def split_k(shares: list[list[OutputTile]], k: int, step: int, factor: int, cores: int) -> Assignment:
    """Every tile is cut into `factor` runs of K steps, or into single steps if it has fewer."""
    runs = _even_runs(ceil_div(k, step), factor)
    if len(runs) == 1:
        return whole(shares, k, cores)
    work = Assignment([[] for _ in range(cores)], [(tile, []) for share in shares for tile in share])
    slot = 0
    for plane, run in enumerate(runs):
        depth = slice(run.start * step, min(run.stop * step, k))
        for number, share in enumerate(shares, start=plane * len(shares)):
            for tile in share:
                work.tasks[number % cores].append(Task(tile, depth, slot))
                work.sums[slot % len(work.sums)][1].append(slot)
                slot += 1
    return work


def stream_k(shares: list[list[OutputTile]], k: int, step: int, cores: int) -> Assignment:
    """The K steps of the last, partial round are dealt evenly. They run before the last full round."""
    tiles = [tile for share in shares for tile in share]
    in_full_rounds, steps = len(tiles) - len(tiles) % cores, ceil_div(k, step)
    if steps == 1:
        return whole(shares, k, cores)
    work = whole([[tile] for tile in tiles[:in_full_rounds]], k, cores)
    work.sums.extend((tile, []) for tile in tiles[in_full_rounds:])
    slot = 0
    for tasks, run in zip(work.tasks, _even_runs(len(work.sums) * steps, cores), strict=False):
        parts = []
        for number in range(run.start // steps, ceil_div(run.stop, steps)):
            tile, slots = work.sums[number]
            first, last = max(run.start - number * steps, 0), min(run.stop - number * steps, steps)
            parts.append(Task(tile, slice(first * step, min(last * step, k)), slot))
            slots.append(slot)
            slot += 1
        tasks[-1:-1] = parts
    return work


def _even_runs(count: int, parts: int) -> list[slice]:
    """At most `parts` runs that cover a range, none empty and the longer ones first."""
    each, extra = divmod(count, parts)
    edges = [part * each + min(part, extra) for part in range(min(parts, count) + 1)]
    return [slice(*pair) for pair in pairwise(edges)]


_MOST_TASKS = 2**21
"""More would need more memory to list than any run that can finish."""

_MOST_BANDS = 8
_LEAST_BAND = 2**13
"""Elements of B for each vector core, below which a band's flags cost more than they gain."""


class MatmulPlan:
    """A matmul with every choice made. `order`, if given, takes the place of the one that the parameters name."""

    def __init__(self, spec: Spec, order: Order | None = None) -> None:
        self.spec, self.tiling, grid = spec, Tiling.of(spec), spec.params.grid
        self.order = order or (Grid(**dict(grid)) if grid else Swizzle(*spec.params.swizzle or ()))
        self.tops = [0, *accumulate(spec.params.rows)]  # each problem's first row
        # For each L0 step: a load, an MMAD, and a flag each way between them.
        self.least_instructions = 6 * spec.tile_count(self.tiling.m0, self.tiling.n0) * ceil_div(spec.k, self.tiling.k0)
        self.slots = sum(len(slots) for _, slots in self.work.sums) if spec.cuts_k else 0  # of partial tiles
        self.finishes_on_vector = not spec.ends_in_fixpipe or self.slots > 0
        self.uses_vector = self.finishes_on_vector or spec.rewrites

    def matrix(self, tensors: Mapping[str, npu.View], name: str, problem: int) -> npu.View:
        """One product's part of a tensor. Where the Cube reads another form than is given, that is NAME_elements."""
        view = tensors.get(f"{name}_elements") or tensors[name]
        if view.ndim == 3:
            return view[problem]
        return view[self.tops[problem] : self.tops[problem + 1]] if name in ("a", "c", "addend", "a_scales") else view

    @cached_property
    def work(self) -> Assignment:
        spec, tiling, params = self.spec, self.tiling, self.spec.params
        step = tiling.step(spec)
        parts = min(params.split_k, ceil_div(spec.k, step)) * spec.groups
        if (count := spec.tile_count(tiling.m, tiling.n) * parts) > _MOST_TASKS:
            needs = f"this run needs an estimated {self.least_instructions:,} instructions or more"
            raise error("input", f"{needs}, in {count:,} tasks; the limit is {_MOST_TASKS:,} tasks")
        shares = shares_of(self.order, params.rows, params.n, (tiling.m, tiling.n), spec.cores)
        if params.full_load != "none" and not params.grid:
            shares = in_runs(shares, max(1, spec.cores // params.split_k))
        if params.stream_k:
            return stream_k(shares, spec.k, step, spec.cores)
        dealt = split_k(shares, spec.k, step, params.split_k, spec.cores)
        if spec.groups > 1:
            groups = spans(spec.k, spec.group)
            return Assignment([[Task(task.tile, k) for task in tasks for k in groups] for tasks in dealt.tasks], [])
        return dealt

    @cached_property
    def band_ends(self) -> list[int]:
        """Where each band of B ends, in rows counted through all its matrices. The Cube starts on the first."""
        spec, depth = self.spec, self.tiling.step(self.spec)
        rows = len(spec.params.rows) * spec.k
        if not spec.overlaps_widening:
            return [rows]
        worthwhile = rows * spec.params.n // (_LEAST_BAND * spec.cores * spec.chip.vector_cores_per_cube)
        size = ceil_div(rows, max(1, min(worthwhile, _MOST_BANDS, spec.chip.sync.cross_core_limit)))
        return [band.stop for band in spans(rows, round_up(size, depth if rows == spec.k else spec.k))]

    @cached_property
    def operand_sums(self) -> dict[str, "MatmulPlan"]:
        """For zero points: the matmuls that sum the rows of A and the columns of B over each group of K."""
        spec, params = self.spec, self.spec.params
        zeros = spec.quant.zero_points if spec.quant else "none"
        sides = {
            "a": (params.rows[0], "row" if params.layout_a == "col" else "col", "b"),
            "b": (params.n, params.layout_b, "a"),
        }
        common = {"m": spec.groups, "k": spec.k, "dtype": spec.a.name, "out_dtype": spec.accumulator.name}
        plans = {}
        for name, (extent, layout, other) in sides.items():
            if zeros in (other, "both"):
                given = {**common, "n": extent, "layout_b": layout}
                plans[name] = plain_plan(MatmulParams, given, spec.chip, spec.cores)
        return plans


def plain_plan(model: type[CommonParams], given: dict[str, Any], chip: npu.Hardware, cores: int) -> MatmulPlan:
    """For a product within another kernel: the quickest tiles that leave K whole, and so need no workspace."""
    options = schedules(Spec(model.model_validate(given), chip, cores), plain=True)
    chosen = min(options, key=lambda each: each.sketch.cycles()).settings
    return MatmulPlan(Spec(model.model_validate(chosen | given), chip, cores))
