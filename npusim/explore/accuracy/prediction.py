"""Rebuilding a measurement as a run, and timing it on one chip or on several variants of it."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from npusim import timing
from npusim.errors import error, suggest
from npusim.explore.accuracy.measurements import Measurement
from npusim.explore.accuracy.probes import PROBES
from npusim.explore.accuracy.shortening import MAX_INSTRUCTIONS, shortened
from npusim.explore.pool import Failure, Pool
from npusim.hardware import Hardware, load_hardware
from npusim.isa.program import Program
from npusim.runner import load_plan
from npusim.runner.execution import Progress
from npusim.timing.engine import launch_cycles

Changes = Mapping[str, float]
"""New values of hardware keys."""


class Prediction(NamedTuple):
    time_us: float
    busy_us: dict[str, float]
    shortened: bool


class Request(NamedTuple):
    """A row, and the variants of its chip on which to time it."""

    row: Measurement
    variants: Sequence[Changes] = ({},)
    limit: int = MAX_INSTRUCTIONS


Outcome = list[Prediction] | Failure
Predictor = Callable[[Sequence[Request]], list[Outcome]]


class Traced(NamedTuple):
    """The time of a row is the weighted sum of those of its programs."""

    programs: list[tuple[Program, float]]
    warm: bool


def trace(row: Measurement, limit: int) -> Traced:
    document = row.run_file()
    kernel: Any = row.kernel
    if kernel and "." in kernel:  # a file
        kernel = str(row.file.absolute().parent / kernel)
    columns = {"kernel": PROBES.get(kernel, kernel), "hardware": row.chip, "cores": row.cores, "l2": row.l2}
    columns |= {"hardware.clock_mhz": row.clock_mhz, **{f"params.{key}": value for key, value in row.params.items()}}
    for key, value in columns.items():
        if value is not None:
            document = document.override(key, value, origin=str(row.site))
    plan = load_plan(document)
    job = plan.steps[0].job
    cores = sum(core.kind == job.cores[0].kind for core in job.cores)
    known = len(plan.steps) == 1 and (plan.steps[0].built_in or kernel in PROBES) and not plan.file.inputs
    programs = []
    for cut, weight in shortened(job.name if known else "", job.params, cores, limit):
        fixed = {**job.params, **cut} if cut else {}
        overrides = {f"params.{key}": value for key, value in fixed.items() if value is not None}
        programs.append(((load_plan(document, overrides) if cut else plan).trace(), weight))
    return Traced(programs, plan.file.l2 == "warm")


def changed(chip: Hardware, changes: Changes) -> Hardware:
    return load_hardware({"base": chip, **changes}) if changes else chip


def predict(request: Request) -> list[Prediction]:
    """The row is traced once, so a kernel's defaults are those for the unchanged chip."""
    traced = trace(request.row, request.limit)
    chip = traced.programs[0][0].hardware
    return [_time(request.row, traced, changed(chip, changes)) for changes in request.variants]


def _time(row: Measurement, traced: Traced, chip: Hardware) -> Prediction:
    cycles, busy = 0.0, defaultdict[str, float](float)
    for program, weight in traced.programs:
        times = timing.simulate(program.on(chip), traced.warm)
        overhead = 0 if row.with_launch else sum(launch_cycles(each, traced.warm) for each in times.program.launches)
        cycles += weight * (times.cycles - overhead)
        for pipe, spent in times.pipes().items() if row.busy_us else ():
            busy[pipe] += weight * spent.busy
    for pipe in row.busy_us:
        if not busy.get(pipe):
            raise error("input", f"busy_us names '{pipe}', which this run never uses. {suggest(pipe, busy)}", row.site)
    busy_us = {pipe: busy[pipe] / chip.clock_mhz for pipe in row.busy_us}
    return Prediction(cycles / chip.clock_mhz, busy_us, len(traced.programs) > 1)


def predictor(pool: Pool, progress: Progress | None = None) -> Predictor:
    """Times requests on the pool's workers, and answers in the order of asking."""

    def run(requests: Sequence[Request]) -> list[Outcome]:
        outcomes: dict[int, Outcome] = {}
        for position, outcome in pool.run(predict, requests):
            outcomes[position] = outcome
            if progress:
                progress("measurements", len(outcomes), len(requests))
        return [outcomes[position] for position in range(len(requests))]

    return run
