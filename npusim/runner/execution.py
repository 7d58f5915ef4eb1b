"""Simulating a plan: timing, then hazards, then values."""

from collections.abc import Callable, Mapping
from typing import Any

from npusim import timing
from npusim.errors import Diagnostic
from npusim.hardware.loading import base_preset
from npusim.isa.program import Program
from npusim.runner.compare import Check
from npusim.runner.limits import trace_within_limits
from npusim.runner.paths import files_of
from npusim.runner.plan import Plan
from npusim.runner.record import Checked, Record, StepResult, notes_on_coverage

Progress = Callable[[str, int, int], None]


def execute(
    plan: Plan,
    *,
    timing_only: bool = False,
    progress: Progress | None = None,
    rewrite: Callable[[Program], Program] | None = None,
) -> Record:
    """Trace and simulate a plan. `rewrite` changes the traced program first, as a piece of advice would."""
    cores = sum(len(step.job.cores) for step in plan.steps)
    program = trace_within_limits(plan, timing_only, _counter(progress, "tracing", cores))
    program = rewrite(program) if rewrite else program
    counts = [launch.instruction_count for launch in program.launches]
    times = timing.simulate(program, plan.file.l2 == "warm", _counter(progress, "timing", sum(counts)))
    diagnostics: list[Diagnostic] = []
    checks: list[Check | None] = [None] * len(plan.steps)
    metrics: list[dict[str, float]] = [{} for _ in plan.steps]
    tensors: Mapping[str, Any] = {}
    if not timing_only:
        from npusim.checks import check
        from npusim.runner.evaluation import evaluate

        diagnostics += check(program)
        tensors, checks, metrics, mismatches = evaluate(plan, program, _counter(progress, "values", sum(counts)))
        diagnostics += mismatches
    clock = plan.hardware.clock_mhz
    steps = [
        StepResult(step.name, step.job.name, step.job.params, launch.cycles, launch.cycles / clock, count, check, named)
        for step, launch, count, check, named in zip(plan.steps, times.launches, counts, checks, metrics, strict=True)
    ]
    checked = Checked(hazards=not timing_only, outputs=[], unchecked=[], random_inputs=[])
    return Record(
        timing=times,
        steps=steps,
        diagnostics=diagnostics,
        tensors=tensors,
        notes=plan.notes + notes_on_coverage(times, checked),
        checked=checked,
        timing_only=timing_only,
        is_chain=bool(plan.file.steps),
        l2=plan.file.l2,
        base=base_preset(plan.file.hardware, plan.document),
        files=files_of(plan.document),
        source_ops=[step.job.source_ops() if step.job.source_ops else None for step in plan.steps],
    )


def _counter(progress: Progress | None, stage: str, total: int) -> Callable[[int], None] | None:
    if progress is None:
        return None
    done = 0

    def advance(count: int) -> None:
        nonlocal done
        done = min(done + count, total)
        progress(stage, done, total)

    advance(0)
    return advance
