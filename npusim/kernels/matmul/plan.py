"""A matmul with every choice made: its tiles, and each core's list of work."""

from dataclasses import dataclass
from functools import cached_property

from npusim.errors import error
from npusim.isa.layouts import ceil_div, round_up, spans
from npusim.kernels.matmul import work
from npusim.kernels.matmul.defaults import choose
from npusim.kernels.matmul.order import Grid, Order, Swizzle
from npusim.kernels.matmul.params import MatmulParams
from npusim.kernels.matmul.spec import Spec
from npusim.kernels.matmul.tiling import Tiling

_MOST_TASKS = 2**21
"""More would need more memory to list than any run that can finish."""

_MOST_BANDS = 8
_LEAST_BAND = 2**13
"""Elements of B for each vector core, below which a band's flags cost more than they gain."""


@dataclass(frozen=True)
class Plan:
    """`spec` has its defaults chosen. `order`, if given, takes the place of the one that the parameters name."""

    spec: Spec
    order: Order | None = None

    @cached_property
    def tiling(self) -> Tiling:
        return Tiling.of(self.spec)

    @cached_property
    def work(self) -> work.Work:
        spec, tiling, params = self.spec, self.tiling, self.spec.params
        step = tiling.step(spec)
        pieces = min(params.split_k, ceil_div(spec.k, step)) * spec.groups
        if (count := spec.tile_count(tiling.m, tiling.n) * pieces) > _MOST_TASKS:
            needs = f"this run needs an estimated {self.least_instructions:,} instructions or more"
            raise error("input", f"{needs}, in {count:,} tasks; the limit is {_MOST_TASKS:,} tasks")
        shares = work.shares_of(self._order(), params.rows, params.n, (tiling.m, tiling.n), spec.cores)
        if params.full_load != "none" and not params.grid:
            shares = work.in_runs(shares, max(1, spec.cores // params.split_k))
        if params.stream_k:
            return work.stream_k(shares, spec.k, step, spec.cores)
        dealt = work.split_k(shares, spec.k, step, params.split_k, spec.cores)
        if spec.groups > 1:
            groups = spans(spec.k, spec.group)
            return work.Work([[work.Task(task.tile, k) for task in tasks for k in groups] for tasks in dealt.tasks], [])
        return dealt

    @cached_property
    def slots(self) -> int:
        """How many partial tiles the workspace holds."""
        return self.work.slots if self.spec.cuts_k else 0

    @cached_property
    def uses_vector(self) -> bool:
        return not self.spec.ends_in_fixpipe or self.spec.rewrites_b or self.slots > 0

    @cached_property
    def band_ends(self) -> list[int]:
        """Where each band of B ends, in rows counted through all its matrices. The Cube starts on the first."""
        spec, depth = self.spec, self.tiling.step(self.spec)
        rows = len(spec.params.rows) * spec.k
        if not spec.overlaps_widening or self.operand_sums:
            return [rows]
        worthwhile = rows * spec.params.n // (_LEAST_BAND * spec.cores * spec.chip.vector_cores_per_cube)
        size = ceil_div(rows, max(1, min(worthwhile, _MOST_BANDS, spec.chip.sync.cross_core_limit)))
        return [band.stop for band in spans(rows, round_up(size, depth if rows == spec.k else spec.k))]

    @cached_property
    def least_instructions(self) -> int:
        """For each L0 step: a load, an MMAD, and a flag each way between them."""
        tiling = self.tiling
        return 6 * self.spec.tile_count(tiling.m0, tiling.n0) * ceil_div(self.spec.k, tiling.k0)

    @cached_property
    def operand_sums(self) -> dict[str, "Plan"]:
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
                chosen = choose(Spec(MatmulParams.model_validate(given), spec.chip, spec.cores))
                plans[name] = Plan(Spec(MatmulParams.model_validate(chosen | given), spec.chip, spec.cores))
        return plans

    def _order(self) -> Order:
        params = self.spec.params
        if self.order:
            return self.order
        return (
            Grid(params.grid.cores, params.grid.block, params.grid.outer)
            if params.grid
            else Swizzle(*params.swizzle or ())
        )
