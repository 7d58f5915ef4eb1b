"""A run's whole way. Each step in turn is traced to a launch, checked for hazards and computed. Then all are timed.

A step is traced only after the last one has run. Between them the Checker keeps which bytes of GM are written, and the
RunMemory keeps their values, which a trace may follow. Timing needs neither, and comes last because a warm L2 depends
on the whole chain.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace

from npusim.errors import Diagnostic, ProgramError
from npusim.hardware.loading import base_preset
from npusim.isa.program import Launch, Program
from npusim.isa.schedule import hangs
from npusim.lang.budget import few_full_collections
from npusim.runner.compare import Check
from npusim.runner.limits import values_bytes
from npusim.runner.memory import RunMemory
from npusim.runner.paths import files_of
from npusim.runner.plan import Plan
from npusim.runner.record import Checked, Record, StepResult, notes_on_coverage
from npusim.runner.trust import tiled_by_library
from npusim.timing import Timing, simulate
from npusim.timing.work import Work

Progress = Callable[[str, int, int], None]


@few_full_collections()
def execute(
    plan: Plan,
    *,
    timing_only: bool = False,
    progress: Progress | None = None,
    rewrite: Callable[[Launch], Launch] | None = None,
    printer: Callable[[str], None] | None = None,
) -> Record:
    """Trace and simulate a plan. `rewrite` changes each launch first, as a piece of advice would.

    `printer` takes the text of each `core.print`, which otherwise does nothing.
    """
    cores = sum(len(step.job.cores) for step in plan.steps)
    memory, for_values = RunMemory(plan.hardware, plan.host, timing_only), 0 if timing_only else values_bytes(plan)
    traced = plan.launches(memory, for_values, _counter(progress, "tracing", cores), printer)
    program = Program(list(plan.tensors.values()), [])
    if not timing_only:
        from npusim.checks import Checker
        from npusim.runner.evaluation import Evaluation

        checker, values = Checker(chain=len(plan.steps) > 1), Evaluation(plan, memory)

    metrics: list[dict[str, float]] = [{} for _ in plan.steps]
    for number, launch in enumerate(map(rewrite, traced) if rewrite else traced):
        program.launches.append(launch)
        if not timing_only:
            if hangs(launch):
                _simulate(plan, program)  # raises the deadlock, with where each pipe stopped
            checker.run(launch)
            advance = _counter(progress, "values", launch.instruction_count)
            metrics[number] = values.run(plan.steps[number], launch, advance)
    times = _simulate(plan, program, _counter(progress, "timing", program.instruction_count))

    outputs = [name for name, each in plan.shared.items() if each.is_output]
    checked = Checked(hazards=not timing_only, outputs=[], unchecked=outputs, random_inputs=plan.host.random_inputs)
    checks: list[Check | None] = [None] * len(plan.steps)
    diagnostics = []
    if not timing_only:
        checks, mismatches, checked["outputs"], checked["unchecked"] = values.conclude()
        diagnostics = checker.findings(program.tensors).diagnostics() + mismatches
    diagnostics = [each for step in plan.steps for each in step.job.findings()] + _reworded(plan, diagnostics)
    remarks = list(dict.fromkeys(each for step in plan.steps for each in step.job.remarks()))
    work = [Work.of(timed) for timed in times.launches]
    found = zip(plan.steps, work, checks, metrics, strict=True)
    steps = [StepResult.of(step.name, step.job, done, check, named) for step, done, check, named in found]
    return Record(
        timing=times,
        work=Work.total(plan.hardware, work),
        steps=steps,
        diagnostics=diagnostics,
        tensors={} if timing_only else values.tensors,
        notes=plan.notes + remarks + notes_on_coverage(times, checked),
        checked=checked,
        timing_only=timing_only,
        is_chain=bool(plan.file.steps),
        l2=plan.file.l2,
        tiled_by_library=tiled_by_library(plan),
        base=base_preset(plan.file.hardware, plan.document),
        files=files_of(plan.document),
        source_ops=[step.job.source_ops() if step.job.source_ops else None for step in plan.steps],
    )


def _simulate(plan: Plan, program: Program, progress: Callable[[int], None] | None = None) -> Timing:
    try:
        return simulate(program, plan.file.l2, progress)
    except ProgramError as deadlock:
        raise ProgramError(*_reworded(plan, deadlock.diagnostics)) from None


def _reworded(plan: Plan, diagnostics: Iterable[Diagnostic]) -> list[Diagnostic]:
    return [replace(each, message=plan.reword(each.message)) for each in diagnostics]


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
