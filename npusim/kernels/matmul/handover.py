"""How a finished tile gets from L0C to the vector unit: within a core, through GM, or straight into UB."""

from collections.abc import Mapping

import npusim as npu
from npusim.isa.layouts import spans
from npusim.kernels.matmul.block import Piece
from npusim.kernels.matmul.epilogue import Finisher
from npusim.kernels.matmul.flags import FREE, HAND_OVER, READY
from npusim.kernels.matmul.order import length
from npusim.kernels.matmul.plan import Plan
from npusim.kernels.matmul.work import Task


class Handover:
    """Slots that a cube core fills and its vector cores empty, each of them taking a band of the rows."""

    def __init__(self, core: npu.Core, plan: Plan, tensors: Mapping[str, npu.View]) -> None:
        spec, tiling = plan.spec, plan.tiling
        self._core, self._unit_flag = core, HAND_OVER if spec.params.unit_flag else 0
        self._stages, self._band = spec.params.handover_stages or 1, tiling.rows_per_vector_core(spec)
        self._count, self._total = 0, sum(task.slot is None for task in plan.work.tasks[core.group])
        self._in_gm = spec.params.handover == "gm"
        if self._in_gm:
            self._slots = list(tensors["handover"][core.group])
        else:
            ring = core.ub.ring(self._stages, (self._band, tiling.n), spec.accumulator, name="handover")
            self._slots = [ring[slot] for slot in range(self._stages)]

    def give(self, pieces: list[Piece]) -> None:
        """On the cube core."""
        core, slot = self._core, self._slots[self._count % self._stages]
        if self._count >= self._stages:
            core.wait(FREE, "fix")
        for values, rows, columns, _ in pieces:
            if self._in_gm:
                core.copy(slot[rows, columns], values, unit_flag=self._unit_flag)
                continue
            for lane, band in enumerate(spans(rows.stop, self._band)):
                if (top := max(rows.start, band.start)) < band.stop:
                    target = slot[top - band.start : length(band), columns]
                    source = values[top - rows.start : band.stop - rows.start]
                    core.copy(target, source, peer=lane, unit_flag=self._unit_flag)
        core.signal(READY, "fix")
        self._count += 1

    def take(self, task: Task, finisher: Finisher) -> None:
        """On each vector core."""
        core, slot = self._core, self._slots[self._count % self._stages]
        height, width = task.tile.shape
        top = core.lane * self._band
        core.wait(READY, "mte2" if self._in_gm else "s")
        for rows, columns in finisher.strips(slice(top, min(top + self._band, height)), slice(0, width)):
            own_rows = slice(rows.start - top, rows.stop - top)
            if self._in_gm:
                values = finisher.incoming.next(rows, columns)
                core.copy(values, slot[rows, columns])
            else:
                values = slot[own_rows, columns]
            finisher.finish(values, task, rows, columns, own_rows)
        self._count += 1
        if self._count + self._stages <= self._total:
            core.signal(FREE, "mte2" if self._in_gm else finisher.last_reader)
