"""Simulating a plan: timing, then hazards, then values."""

from collections.abc import Callable, Mapping
from typing import Any

from npusim import timing
from npusim.errors import Diagnostic
from npusim.runner.compare import Check
from npusim.runner.limits import trace_within_limits
from npusim.runner.plan import Plan, Source, load_plan
from npusim.runner.result import Result, StepResult

Progress = Callable[[str, int, int], None]


def run(
    source: Source,
    *,
    timing_only: bool = False,
    overrides: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
) -> Result:
    """Simulate a run file, or a dict with the same keys, in which inputs may be arrays and the kernel an object.

    `timing_only` skips values and hazard analysis; the cycles are the same. `overrides` replaces keys, as in
    `{"params.m": 512}`. `progress(stage, done, total)` is called now and then.

    Raises InputError if the input cannot be understood, and ProgramError if the program cannot run to its end.
    Races and wrong values are in the result's `diagnostics`.
    """
    return execute(load_plan(source, overrides), timing_only=timing_only, progress=progress)


def execute(plan: Plan, *, timing_only: bool = False, progress: Progress | None = None) -> Result:
    """Trace and simulate a plan."""
    cores = sum(len(step.job.cores) for step in plan.steps)
    program = trace_within_limits(plan, timing_only, _counter(progress, "tracing", cores))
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
    return Result(plan, program, times, steps, diagnostics, tensors, timing_only)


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
