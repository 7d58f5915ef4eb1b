"""What each core of a matmul runs, and how a kernel is put together from it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

import npusim as npu
from npusim import Hardware, ceil_div, error, round_up, spans
from npusim.kernels.activations import Activation
from npusim.kernels.matmul import candidates, host
from npusim.kernels.matmul.block import Accumulator, BandWaiter, Block, Policy, pingpong, preload
from npusim.kernels.matmul.params import CommonParams, MatmulParams, infer_params
from npusim.kernels.matmul.plan import BAND_READY, BAND_WRITTEN, HAND_OVER, PARTS_READY, MatmulPlan, Order, Task
from npusim.kernels.matmul.spec import Spec
from npusim.kernels.tiles import Converter

if TYPE_CHECKING:
    from npusim.kernels.matmul.epilogue import TileHandover, VectorEpilogue


def multiply(core: npu.Core, plan: MatmulPlan, tensors: Mapping[str, npu.View], policy: Policy | None = None) -> None:
    spec = plan.spec
    core.expect_instructions(plan.least_instructions)
    if plan.uses_vector:
        from npusim.kernels.matmul.epilogue import TileHandover, VectorEpilogue
    # A cube core and its vector cores must agree on the slots' addresses, so these are allocated first.
    handover = TileHandover(core, plan, tensors) if spec.hands_over else None
    _prologue(core, plan, tensors)
    tasks = plan.work.tasks[core.group]
    epilogue = VectorEpilogue(core, plan, tensors) if core.has_vector and plan.finishes_on_vector else None
    bands = BandWaiter(core, plan) if core.has_cube and len(plan.band_ends) > 1 else None
    if core.has_cube and tasks:
        store = TileWriter(core, plan, tensors, handover, epilogue)
        (policy or (preload if spec.params.preload else pingpong))(Block(core, plan, tensors, store, bands), tasks)
    if bands:
        bands.close()
    if epilogue is None:
        return
    parts = [number for number, task in enumerate(tasks) if task.slot is not None]
    before_sum = parts[-1] if parts else max(0, len(tasks) - 1)
    for number in range(len(tasks) + 1):
        if plan.work.sums and number == before_sum:
            if parts and not core.has_cube:
                core.wait(PARTS_READY)
            core.sync_all("vector")
            _add_parts(core, plan, tensors["partial"], epilogue)
        if handover and number < len(tasks) and tasks[number].slot is None:
            handover.take(tasks[number], epilogue)


_BY_COLUMN = "b", "c", "addend", "bias", "scale_b", "zero_b", "scale_c"


def _multiply_panels(
    core: npu.Core, panels: list[tuple[slice, MatmulPlan]], tensors: Mapping[str, npu.View], policy: Policy | None
) -> None:
    if len(panels) == 1:
        multiply(core, panels[0][1], tensors, policy)
        return
    for columns, plan in panels:
        views = {name: view for name, view in tensors.items() if view.shape[-1] > 1}
        cut = {name: views[name][..., columns] for name in _BY_COLUMN if name in views}
        cut |= {name: views[name][..., : plan.spec.params.n] for name in ("b_elements", "sum_b") if name in views}
        if columns.start:
            core.sync_all()
        with core.scope():
            multiply(core, plan, {**tensors, **cut}, policy)


def _prologue(core: npu.Core, plan: MatmulPlan, tensors: Mapping[str, npu.View]) -> None:
    """What must be in GM before the product starts. B comes last, so that the Cube can start on its first band."""
    for name, sums in plan.operand_sums.items():
        if core.has_cube:
            operand = tensors["a"].T if name == "a" else tensors["b"]
            with core.scope():
                multiply(core, sums, {"a": tensors["membership"], "b": operand, "c": tensors[f"sum_{name}"]})
    if plan.operand_sums:
        core.sync_all()
    spec, params = plan.spec, plan.spec.params
    if core.has_vector and params.repack_a:
        with core.scope():
            rewrite(core, tensors["a_elements"], tensors["a"], params.layout_a, [sum(params.rows)])
    if core.has_vector and spec.rewrites_b:
        with core.scope():
            rewrite(core, tensors["b_elements"], tensors["b"], params.layout_b, plan.band_ends)
    if spec.rewrites and len(plan.band_ends) == 1:
        core.sync_all()


@dataclass
class TileWriter:
    """Takes each finished task out of L0C: to C, to the workspace of partial sums, or to the vector unit."""

    core: npu.Core
    plan: MatmulPlan
    tensors: Mapping[str, npu.View]
    handover: "TileHandover | None"
    epilogue: "VectorEpilogue | None"

    def __post_init__(self) -> None:
        core, plan, self._partial = self.core, self.plan, self.tensors.get("partial")
        self._unit_flag = HAND_OVER if plan.spec.params.unit_flag else 0
        self._parts_left = sum(task.slot is not None for task in plan.work.tasks[core.group])

    def target(self, task: Task) -> npu.View | None:
        """The task's part of C, if it goes straight there."""
        if task.slot is not None or self.handover or not self.plan.spec.drain_finishes:
            return None
        return self.plan.matrix(self.tensors, "c", task.tile.problem)[task.tile.rows, task.tile.columns]

    def __call__(self, task: Task, accumulators: list[Accumulator]) -> None:
        spec, params = self.plan.spec, self.plan.spec.params
        if self._partial and task.slot is not None:
            for values, rows, columns, _ in accumulators:
                self._drain(self._partial[task.slot][rows, columns], values)
            self._parts_left -= 1
            if not self._parts_left and not spec.chip.coupled:
                self.core.signal(PARTS_READY, "fix")
        elif self.handover:
            self.handover.give(accumulators)
        elif c := self.target(task):
            scale = params.out_scale if isinstance(params.out_scale, float) else None
            for values, rows, columns, scales in accumulators:
                self._drain(c[rows, columns], values, params.relu, scales or scale)
        else:
            self._finish_here(task, accumulators)

    def _drain(self, dst: npu.View, src: npu.View, relu: bool = False, scale: npu.View | float | None = None) -> None:
        core, epilogue = self.core, self.epilogue
        if core.chip.path("l0c", "gm") or epilogue is None:
            core.copy(dst, src, relu=relu, scale=scale, unit_flag=self._unit_flag)
            return
        ring = epilogue.outgoing if dst.dtype is self.plan.spec.out else epilogue.incoming
        for rows, columns in epilogue.strips(slice(0, src.shape[0]), slice(0, src.shape[1])):
            strip, scales = ring.next(rows, columns), scale[columns] if isinstance(scale, npu.View) else scale
            core.copy(strip, src[rows, columns], relu=relu, scale=scales, unit_flag=self._unit_flag)
            core.copy(dst[rows, columns], strip)

    def _finish_here(self, task: Task, accumulators: list[Accumulator]) -> None:
        """A coupled core has the vector unit itself."""
        epilogue = self.epilogue
        assert epilogue
        for accumulator in accumulators:
            for rows, columns in epilogue.strips(accumulator.rows, accumulator.columns):
                top, left = rows.start - accumulator.rows.start, columns.start - accumulator.columns.start
                values = epilogue.incoming.next(rows, columns)
                source = accumulator.values[top : top + values.shape[0], left : left + values.shape[1]]
                self.core.copy(values, source, unit_flag=self._unit_flag)
                epilogue.finish(values, task, rows, columns, rows)


def _add_parts(core: npu.Core, plan: MatmulPlan, partial: npu.View, epilogue: "VectorEpilogue") -> None:
    """The vector cores share out the strips of every tile that was cut along K."""
    sums = plan.work.sums
    height = ceil_div(sum(tile.shape[0] for tile, _ in sums), core.count)
    strips = [
        (tile, slots, *strip)
        for tile, slots in sums
        for strip in epilogue.strips(slice(0, tile.shape[0]), slice(0, tile.shape[1]), height)
    ]
    for tile, (first, *others), rows, columns in core.my_tasks(strips):
        total = epilogue.total.next(rows, columns)
        core.copy(total, partial[first][rows, columns])
        for slot in others:
            part = epilogue.incoming.next(rows, columns)
            core.copy(part, partial[slot][rows, columns])
            core.add(total, total, part)
        epilogue.finish(total, Task(tile, slice(0, plan.spec.k)), rows, columns, rows)


_WIDEST = 1024
_BYTES_TO_WIDEN = 12
"""UB for each element in flight: two sources, two results, and the types in between."""


def rewrite(core: npu.Core, target: npu.View, source: npu.View, layout: str, band_ends: list[int]) -> None:
    """Every integer of 8 bits or fewer is exact in fp16 and bf16, so scales can wait for the epilogue.

    With several bands, each is announced once the next has been issued, so that waiting for it idles no pipe.
    """
    bands = [
        list(zip(*(_matrices(each, *edges, layout == "col") for each in (target, source)), strict=True))
        for edges in pairwise([0, *band_ends])
    ]
    widens = target.dtype is not source.dtype
    shape = _tile_shape(core, [src for _, src in bands[0]], _BYTES_TO_WIDEN if widens else source.dtype.nbytes(2))
    sources = core.ub.ring(2, shape, source.dtype, name="sources")
    results = core.ub.ring(2, shape, target.dtype, name="results") if widens else None
    convert = Converter(core, shape, source.dtype, target.dtype)
    for number, band in enumerate(bands):
        strips = [(dst, src, rows) for dst, src in band for rows in spans(len(src), shape[0])]
        across = spans(band[0][1].shape[1], shape[1])
        for task in core.my_tasks(len(strips) * len(across)):
            (dst, src, rows), columns = strips[task // len(across)], across[task % len(across)]
            dst, src = dst[rows, columns], src[rows, columns]
            tile = sources.next(src)
            core.copy(tile, src)
            if results:
                narrow, tile = tile, results.next(src)
                convert(tile, narrow)
            core.copy(dst, tile)
        if number:
            _announce(core)
        if len(bands) > 1:
            core.signal(BAND_WRITTEN, "mte3", scope="all")
    if len(bands) > 1:
        _announce(core)


def _matrices(operand: npu.View, first: int, stop: int, by_columns: bool) -> list[npu.View]:
    """A range of rows, counted through all of an operand's matrices, as views whose last axis is the contiguous one."""
    rows = operand.shape[-2]
    parts = [
        (operand[number] if operand.ndim == 3 else operand)[max(0, first - top) : min(rows, stop - top)]
        for number, top in enumerate(range(first - first % rows, stop, rows), start=first // rows)
    ]
    return [part.T for part in parts] if by_columns else parts


def _tile_shape(core: npu.Core, matrices: list[npu.View], bytes_each: int) -> tuple[int, int]:
    """As large as UB allows, while every core still has a tile."""
    columns = min(round_up(matrices[0].shape[1], 64), _WIDEST)
    rows = min(core.ub.free // bytes_each // columns, ceil_div(sum(map(len, matrices)), core.count))
    return max(1, rows), columns


def _announce(core: npu.Core) -> None:
    core.wait(BAND_WRITTEN, scope="all")
    core.signal(BAND_READY, "mte3")


def assemble(
    base: str = "matmul",
    *,
    order: Order | None = None,
    policy: Policy | None = None,
    epilogue: Activation | None = None,
) -> npu.Kernel:
    """The built-in kernel `base`, with its parameters, tensors and reference, and with parts of your own."""
    from npusim.kernels.matmul.variants import VARIANTS

    family: dict[str, type[CommonParams]] = {"matmul": MatmulParams, **VARIANTS}
    if base not in family:
        raise error("input", f"unknown matmul kernel '{base}'. Choose from: {', '.join(family)}.")
    return kernel_of(base, family[base], order, policy, epilogue)


def kernel_of(
    base: str,
    model: type[CommonParams],
    order: Order | None = None,
    policy: Policy | None = None,
    epilogue: Activation | None = None,
) -> npu.Kernel:
    last: list[tuple[Spec, list[tuple[slice, MatmulPlan]]]] = []

    def plans_of(params: CommonParams, chip: Hardware, cores: int) -> list[tuple[slice, MatmulPlan]]:
        """Each panel of columns with its plan. Every core and hook of a launch shares them."""
        spec = last[0][0] if last else None
        if not (spec and spec.params is params and spec.chip is chip and spec.cores == cores):
            spec = Spec(params, chip, cores, epilogue)
            last[:] = [(spec, [(panel, MatmulPlan(spec.within(panel), order)) for panel in spec.panels()])]
        return last[0][1]

    def plan_of(params: CommonParams, chip: Hardware, cores: int) -> MatmulPlan:
        return plans_of(params, chip, cores)[0][1]

    def body(core: npu.Core, params: CommonParams, cores: int, tensors: Mapping[str, npu.View]) -> None:
        core.scalar_work("tiling")
        if not params.on_vector:
            _multiply_panels(core, plans_of(params, core.chip, cores), tensors, policy)
        elif core.has_vector:
            from npusim.kernels.matmul import thin

            thin.ThinProduct(core, Spec(params, core.chip, cores), tensors).run()

    def units(params: CommonParams, chip: Hardware, cores: int | None = None) -> str:
        """`cores` is known only once the defaults have been chosen."""
        return "mixed" if cores and (params.on_vector or plan_of(params, chip, cores).uses_vector) else "cube"

    body.__name__, body.__doc__ = base, model.__doc__
    kernel = npu.kernel(units=units, params=model)(body)

    @kernel.infer
    def infer(tensors: Mapping[str, Any], params: Mapping[str, Any]) -> dict[str, Any]:
        return infer_params(model, tensors, params)

    @kernel.candidates
    def schedules(params: CommonParams, chip: Hardware, cores: int) -> Iterator[tuple[dict[str, Any], npu.Sketch]]:
        spec = Spec(params, chip, cores, epilogue)
        spec = spec.within(spec.panels()[0])
        if spec.widens_b or params.on_vector:
            from npusim.kernels.matmul import thin

            if thin.is_offered(spec, own_parts=bool(order or policy or epilogue)):
                yield {"on_vector": True, "dtype_b": spec.name_b, "out_dtype": spec.out.name}, thin.sketch(spec)
        for each in () if params.on_vector else candidates.schedules(spec, plain=bool(order or policy)):
            if order:
                each.sketch.cores = cores  # it may deal tiles to any of them
            yield each.settings, each.sketch

    @kernel.tensors
    def declare(params: CommonParams, chip: Hardware, cores: int) -> host.Tensors:
        spec = Spec(params, chip, cores, epilogue)
        if params.on_vector:
            from npusim.kernels.matmul import thin

            return host.declare(spec) | thin.workspaces(spec)
        first, *others = (host.workspaces(plan) for _, plan in plans_of(params, chip, cores))
        for name, other in others[-1].items() if others else ():  # a narrower last panel may be cut into more parts
            kept: Any = first.setdefault(name, other)
            kept.shape = tuple(map(max, kept.shape, other.shape))
        return host.declare(spec) | first

    @kernel.prepare
    def prepare(params: CommonParams, chip: Hardware, cores: int, tensors: Mapping[str, np.ndarray]) -> dict[str, Any]:
        return host.prepare(plan_of(params, chip, cores), tensors)

    @kernel.reference
    def reference(params: CommonParams, chip: Hardware, tensors: Mapping[str, np.ndarray]) -> dict[str, npu.Expect]:
        return {"c": host.expected(Spec(params, chip, own=epilogue), tensors)}

    @kernel.tunable
    def tunable(params: CommonParams, chip: Hardware, cores: int, fixed: frozenset[str]) -> Iterator[dict[str, Any]]:
        given = model.model_validate(params.model_dump(include=set(fixed)))
        return iter(()) if given.on_vector else candidates.for_tuning(Spec(given, chip, cores, epilogue), fixed)

    return kernel


matmul = kernel_of("matmul", MatmulParams)
