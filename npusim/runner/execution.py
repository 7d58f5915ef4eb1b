"""A run's whole way. Each step in turn is traced to a launch, timed, checked for hazards and computed.

What lasts from one launch to the next is in three objects: the Timer has L2 and the clock, the Checker knows which
bytes of GM are written, and the Evaluation has GM's values. So a step is traced only after the last one has run.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace

from npusim.hardware.loading import base_preset
from npusim.isa.program import Launch, Program
from npusim.runner.limits import values_bytes
from npusim.runner.paths import files_of
from npusim.runner.plan import Plan
from npusim.runner.record import Checked, Record, StepResult, notes_on_coverage
from npusim.timing import Timer, Timing

Progress = Callable[[str, int, int], None]


def execute(
    plan: Plan,
    *,
    timing_only: bool = False,
    progress: Progress | None = None,
    rewrite: Callable[[Launch], Launch] | None = None,
) -> Record:
    """Trace and simulate a plan. `rewrite` changes each launch first, as a piece of advice would."""
    cores = sum(len(step.job.cores) for step in plan.steps)
    traced = plan.launches(0 if timing_only else values_bytes(plan), _counter(progress, "tracing", cores))
    launches: Iterable[Launch] = map(rewrite, traced) if rewrite else traced
    warm_with: list[Launch] = []
    if plan.file.l2 == "warm":  # L2 starts as an earlier run left it, so the whole chain must be known
        launches = warm_with = list(launches)
    timer = Timer(plan.hardware, warm_with)
    if not timing_only:
        from npusim.checks import Checker
        from npusim.runner.evaluation import Evaluation

        checker, values = Checker(chain=len(plan.steps) > 1), Evaluation(plan)

    timed, steps = [], []
    for step, launch in zip(plan.steps, launches, strict=True):
        count, metrics = launch.instruction_count, dict[str, float]()
        timed.append(timer.run(launch, _counter(progress, "timing", count)))
        if not timing_only:
            checker.run(launch)
            metrics = values.run(step, launch, _counter(progress, "values", count))
        cycles = timed[-1].cycles
        time_us = cycles / plan.hardware.clock_mhz
        steps.append(StepResult(step.name, step.job.name, step.job.params, cycles, time_us, count, None, metrics))

    in_gm = list(plan.tensors.values())
    times = Timing(Program(in_gm, [each.launch for each in timed]), timed)
    outputs = [name for name, each in plan.shared.items() if each.is_output]
    checked = Checked(hazards=not timing_only, outputs=[], unchecked=outputs, random_inputs=plan.host.random_inputs)
    diagnostics = []
    if not timing_only:
        checks, mismatches, checked["outputs"], checked["unchecked"] = values.conclude()
        steps = [replace(step, check=check) for step, check in zip(steps, checks, strict=True)]
        diagnostics = checker.findings(in_gm).diagnostics() + mismatches
    return Record(
        timing=times,
        steps=steps,
        diagnostics=diagnostics,
        tensors={} if timing_only else values.tensors,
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
