"""The kernel layer: what each core of a matmul runs."""

from collections.abc import Mapping

import npusim as npu
from npusim.isa.layouts import ceil_div
from npusim.kernels.matmul.block import Block, Piece
from npusim.kernels.matmul.epilogue import Finisher
from npusim.kernels.matmul.flags import HAND_OVER, PARTS_READY
from npusim.kernels.matmul.handover import Handover
from npusim.kernels.matmul.plan import Plan
from npusim.kernels.matmul.policy import Policy, pingpong, preload
from npusim.kernels.matmul.problem import Problems
from npusim.kernels.matmul.prologue import Gate, rewrite
from npusim.kernels.matmul.work import Task


def multiply(core: npu.Core, plan: Plan, tensors: Mapping[str, npu.View], policy: Policy | None = None) -> None:
    spec = plan.spec
    core.expect_instructions(plan.least_instructions)
    # A cube core and its vector cores must agree on the slots' addresses, so these are allocated first.
    handover = Handover(core, plan, tensors) if spec.hands_over else None
    _prologue(core, plan, tensors)
    problems, tasks = Problems(spec, tensors), plan.work.tasks[core.group]
    finisher = Finisher(core, plan, problems, tensors) if core.has_vector and plan.uses_vector else None
    gate = Gate(core, plan) if core.has_cube and len(plan.band_ends) > 1 else None
    if core.has_cube and tasks:
        store = Store(core, plan, problems, tensors.get("partial"), handover, finisher)
        (policy or (preload if spec.params.preload else pingpong))(Block(core, plan, problems, store, gate), tasks)
    if gate:
        gate.close()
    if finisher is None:
        return
    parts = [number for number, task in enumerate(tasks) if task.slot is not None]
    before_sum = parts[-1] if parts else max(0, len(tasks) - 1)
    for number in range(len(tasks) + 1):
        if plan.work.sums and number == before_sum:
            if parts and not core.has_cube:
                core.wait(PARTS_READY)
            core.sync_all("vector")
            _add_parts(core, plan, tensors["partial"], finisher)
        if handover and number < len(tasks) and tasks[number].slot is None:
            handover.take(tasks[number], finisher)


def _prologue(core: npu.Core, plan: Plan, tensors: Mapping[str, npu.View]) -> None:
    """What must be in GM before the product starts."""
    if plan.spec.rewrites_b:
        if core.has_vector:
            with core.scope():
                rewrite(core, plan, tensors["b_elements"], tensors["b"])
        if len(plan.band_ends) == 1:
            core.sync_all()
    for name, sums in plan.operand_sums.items():
        if core.has_cube:
            operand = tensors["a"].T if name == "a" else tensors["b"]
            with core.scope():
                multiply(core, sums, {"a": tensors["membership"], "b": operand, "c": tensors[f"sum_{name}"]})
    if plan.operand_sums:
        core.sync_all()


class Store:
    """Takes each finished task out of L0C: to C, to the workspace of partial sums, or to the vector unit."""

    def __init__(
        self,
        core: npu.Core,
        plan: Plan,
        problems: Problems,
        partial: npu.View | None,
        handover: Handover | None,
        finisher: Finisher | None,
    ) -> None:
        self._core, self._spec, self._problems = core, plan.spec, problems
        self._partial, self._handover, self._finisher = partial, handover, finisher
        self._unit_flag = HAND_OVER if plan.spec.params.unit_flag else 0
        self._parts_left = sum(task.slot is not None for task in plan.work.tasks[core.group])

    def __call__(self, task: Task, pieces: list[Piece]) -> None:
        spec, params = self._spec, self._spec.params
        if self._partial and task.slot is not None:
            for piece in pieces:
                self._drain(self._partial[task.slot][piece.rows, piece.columns], piece.values)
            self._parts_left -= 1
            if not self._parts_left and not spec.chip.coupled:
                self._core.signal(PARTS_READY, "fix")
        elif self._handover:
            self._handover.give(pieces)
        elif spec.drain_finishes:
            c = self._problems[task.tile.problem].c[task.tile.rows, task.tile.columns]
            scale = params.out_scale if isinstance(params.out_scale, float) else None
            for piece in pieces:
                self._drain(c[piece.rows, piece.columns], piece.values, params.relu, piece.scales or scale)
        else:
            self._finish_here(task, pieces)

    def _drain(self, dst: npu.View, src: npu.View, relu: bool = False, scale: npu.View | float | None = None) -> None:
        core, finisher = self._core, self._finisher
        if core.chip.path("l0c", "gm") or finisher is None:
            core.copy(dst, src, relu=relu, scale=scale, unit_flag=self._unit_flag)
            return
        ring = finisher.outgoing if dst.dtype is self._spec.out else finisher.incoming
        for rows, columns in finisher.strips(slice(0, src.shape[0]), slice(0, src.shape[1])):
            strip, scales = ring.next(rows, columns), scale[columns] if isinstance(scale, npu.View) else scale
            core.copy(strip, src[rows, columns], relu=relu, scale=scales, unit_flag=self._unit_flag)
            core.copy(dst[rows, columns], strip)

    def _finish_here(self, task: Task, pieces: list[Piece]) -> None:
        """A coupled core has the vector unit itself."""
        finisher = self._finisher
        assert finisher
        for piece in pieces:
            for rows, columns in finisher.strips(piece.rows, piece.columns):
                top, left = rows.start - piece.rows.start, columns.start - piece.columns.start
                values = finisher.incoming.next(rows, columns)
                source = piece.values[top : top + values.shape[0], left : left + values.shape[1]]
                self._core.copy(values, source, unit_flag=self._unit_flag)
                finisher.finish(values, task, rows, columns, rows)


def _add_parts(core: npu.Core, plan: Plan, partial: npu.View, finisher: Finisher) -> None:
    """The vector cores share out the strips of every tile that was cut along K."""
    sums = plan.work.sums
    height = ceil_div(sum(tile.shape[0] for tile, _ in sums), core.count)
    strips = [
        (tile, slots, *strip)
        for tile, slots in sums
        for strip in finisher.strips(slice(0, tile.shape[0]), slice(0, tile.shape[1]), height)
    ]
    for tile, (first, *others), rows, columns in core.my_tasks(strips):
        total = finisher.total.next(rows, columns)
        core.copy(total, partial[first][rows, columns])
        for slot in others:
            part = finisher.incoming.next(rows, columns)
            core.copy(part, partial[slot][rows, columns])
            core.add(total, total, part)
        finisher.finish(total, Task(tile, slice(0, plan.spec.k)), rows, columns, rows)
