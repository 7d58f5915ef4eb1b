"""One point of a search or a sweep: the run that a worker is asked for, and what came of it."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from npusim import timing
from npusim.errors import Diagnostic, NpusimError, error
from npusim.files.documents import Document
from npusim.files.writing import plain
from npusim.isa.instruction import PIPES
from npusim.isa.program import Program
from npusim.isa.transfer import Transfer
from npusim.runner import Plan, execute
from npusim.timing.engine import launch_cycles
from npusim.timing.memory import route
from npusim.timing.record import on_tick


@dataclass(frozen=True)
class Trial:
    """A run. With `values` it is checked as well as timed; with a `cutoff` it is timed only if it might be faster."""

    document: Document
    values: bool = False
    cutoff: int | None = None


@dataclass(frozen=True)
class Point:
    """`status` is "ok", "pruned", "crash" or the kind of the first error. `params` has one entry for each launch."""

    status: str
    params: list[dict[str, Any]] = field(default_factory=list)
    cycles: int | None = None
    time_us: float | None = None
    bound: float | None = None
    checked: bool = False
    message: str = ""
    where: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        return self.status == "ok"

    def as_error(self) -> NpusimError:
        kind: Any = "input" if self.status == "crash" else self.status
        return error(kind, self.message, *self.where)


def measure(trial: Trial) -> Point:
    """Runs a trial. A refusal is a result too."""
    params: list[dict[str, Any]] = []
    try:
        plan = Plan(trial.document)
        params = [plain(step.job.params) for step in plan.steps]
        return _checked(plan, params) if trial.values else _timed(plan, params, trial.cutoff)
    except NpusimError as refusal:
        return _faulty(refusal.diagnostics[0], params)


def lower_bound(program: Program, warm: bool) -> float:
    """No launch ends before its busiest pipe has done its work, nor before its bytes have passed through L2."""
    chip, total = program.hardware, 0.0
    for launch in program.launches:
        holds, in_l2 = np.zeros((2, len(launch.instructions)))
        for op, instruction in enumerate(launch.instructions):
            if isinstance(instruction, Transfer) and instruction.gm is not None:
                undisturbed = route(instruction, chip)
                holds[op], in_l2[op] = on_tick(undisturbed.hold), undisturbed.l2_cycles
            elif not instruction.is_sync:
                holds[op] = on_tick(instruction.cost(chip).hold)
        distinct = {id(stream.ops): stream.ids for stream in launch.streams.values()}.values()
        busiest = (np.bincount(launch.pipe_index[ids], holds[ids], len(PIPES)).max() for ids in distinct)
        total += launch_cycles(launch, warm) + float(max([int(launch.counts @ in_l2), *busiest]))
    return total


def _timed(plan: Plan, params: list[dict[str, Any]], cutoff: int | None) -> Point:
    program = plan.trace()
    warm = plan.file.l2 == "warm"
    bound = lower_bound(program, warm)
    if cutoff is not None and bound > cutoff:
        return Point("pruned", params, bound=bound)
    cycles = timing.simulate(program, warm).cycles
    return Point("ok", params, cycles, cycles / plan.hardware.clock_mhz, bound)


def _checked(plan: Plan, params: list[dict[str, Any]]) -> Point:
    result = execute(plan)
    figures: dict[str, Any] = {"cycles": result.cycles, "time_us": result.time_us, "checked": result.check is not None}
    fault = next((found for found in result.diagnostics if found.severity == "error"), None)
    return _faulty(fault, params, **figures) if fault else Point("ok", params, **figures)


def _faulty(fault: Diagnostic, params: list[dict[str, Any]], **figures: Any) -> Point:
    return Point(fault.kind, params, message=fault.message, where=fault.where, **figures)
