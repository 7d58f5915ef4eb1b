"""Rebuilding a measurement as a run, and timing it on a chip and on those near it."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple, TypeVar
from uuid import uuid4

import numpy as np

from npusim.errors import error, suggest
from npusim.explore.accuracy.measurements import Measurement
from npusim.explore.accuracy.probes import PROBES
from npusim.explore.accuracy.replay import UNSEEN, Replay
from npusim.files.schema import Count, Model, validate
from npusim.hardware import DEFAULT_PRESET, Hardware, load_hardware
from npusim.isa.layouts import ceil_div
from npusim.isa.program import Program
from npusim.lang.budget import few_full_collections
from npusim.lang.operands import TypeName
from npusim.models.estimate import estimate, time_operator
from npusim.models.network import COLLECTIVES, Operator
from npusim.models.request import Request, model_document
from npusim.runner import load_plan
from npusim.runner.execution import Progress
from npusim.runner.plan import Plan
from npusim.runner.pool import Failure, Pool
from npusim.runner.trust import run_kind, tiled_by_library
from npusim.timing import simulate
from npusim.timing.engine import launch_overhead
from npusim.timing.memory import CacheState

MAX_INSTRUCTIONS = 10_000_000
_SAVING = 16  # a run that must be shortened is cut to this share of the limit

# Rough costs in instructions, flags included. They only decide what is shortened.
_PER_MMAD, _PER_NEW_ADDRESS, _PER_ELEMENT = 8, 100, 7
_SYNCING = 8  # placing flags, against the rest; cores with the same stream share it

Params = Mapping[str, Any]
Changes = tuple[tuple[str, float], ...]
"""New values of hardware keys."""
_Kept = TypeVar("_Kept")


class Prediction(NamedTuple):
    """`kind` is a key of a chip's `time_range`, for a kernel."""

    time_us: float
    busy_us: dict[str, float]
    shortened: bool
    kind: str | None = None


class RowToTime(NamedTuple):
    """A row, timed with `changes` to its chip, and estimated with each of `nearby` on top of those.

    Requests of one `batch` share what a worker has worked out.
    """

    row: Measurement
    changes: Changes = ()
    nearby: tuple[Changes, ...] = ()
    limit: int = MAX_INSTRUCTIONS
    batch: str = ""


Predictor = Callable[[Sequence[RowToTime]], list[list[Prediction] | Failure]]


def predictor(pool: Pool, progress: Progress | None = None) -> Predictor:
    """Times requests on the pool's workers, and answers in the order of asking."""
    batch = uuid4().hex

    def run(requests: Sequence[RowToTime]) -> list[list[Prediction] | Failure]:
        outcomes = {}
        for position, outcome in pool.run(predict, [request._replace(batch=batch) for request in requests]):
            outcomes[position] = outcome
            if progress:
                progress("measurements", len(outcomes), len(requests))
        return [outcomes[position] for position in range(len(requests))]

    return run


@few_full_collections()
def predict(request: RowToTime) -> list[Prediction]:
    """On the changed chip, and then on each nearby one. A kernel's defaults are those for the unchanged chip."""
    row, store = request.row, _store(request.batch) if request.batch else _Store()
    if row.model or row.kernel in COLLECTIVES:
        chip = changed(
            load_hardware(row.chip or DEFAULT_PRESET), (("clock_mhz", row.clock_mhz),) if row.clock_mhz else ()
        )
        variants = [changed(chip, request.changes + more) for more in ((), *request.nearby)]
        return [Prediction(_estimate_us(row, variant), {}, False) for variant in variants]
    plan, parts = store.once(row.id, lambda: _plans(row, request.limit), keep=bool(request.nearby))
    times = sum(weight * _time_us(request, part, store) for part, weight in parts)
    library, steps = tiled_by_library(plan), len(plan.steps)
    return [
        Prediction(time, dict(zip(row.busy_us, busy, strict=True)), len(parts) > 1, run_kind(library, time, steps))
        for time, *busy in np.asarray(times).tolist()
    ]


class _Store(dict[Hashable, Any]):
    """What a worker has worked out. Rows often share a run, and a fit times each again at every step."""

    def once(self, key: Hashable, make: Callable[[], _Kept], keep: bool = True) -> _Kept:
        found = self[key] if key in self else make()
        if keep:
            self[key] = found
        return found


@lru_cache(1)
def _store(batch: str) -> _Store:
    return _Store()


def changed(chip: Hardware, changes: Changes) -> Hardware:
    return load_hardware({"base": chip, **dict(changes)}) if changes else chip


def _plans(row: Measurement, limit: int) -> tuple[Plan, list[tuple[Plan, float]]]:
    """The row's run, and those that stand for it, with the weights that their times have in its own."""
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
    parts = []
    for cut, weight in shortened(job.name if known else "", job.params, cores, limit):
        overrides = {f"params.{key}": value for key, value in {**job.params, **cut}.items() if value is not None}
        parts.append((load_plan(document, overrides) if cut else plan, weight))
    return plan, parts


def _time_us(request: RowToTime, plan: Plan, store: _Store) -> np.ndarray:
    """For each chip, the whole time and the row's busy times."""
    row, base = request.row, plan.hardware.model_dump_json()
    run = row.run, row.kernel, row.cores, plan.file.l2, repr([step.job.params for step in plan.steps]), base

    def chip(more: Changes = ()) -> Hardware:
        return store.once((base, request.changes, more), lambda: changed(plan.hardware, request.changes + more))

    def time() -> np.ndarray:
        program, l2 = store.once(run, plan.trace, keep=bool(request.nearby)), plan.file.l2
        replay = Replay(program.on(chip()), l2, list(row.busy_us)) if request.nearby else None
        found = [_cycles(row, program.on(chip()), l2, replay)]
        for more in request.nearby:
            if replay and not any(key in UNSEEN for key, _ in more):
                found.append(found[0] + replay.change(chip(more)))
            else:
                found.append(_cycles(row, program.on(chip(more)), l2))
        chips, cycles = list(map(chip, ((), *request.nearby))), np.array(found)
        cycles[:, 0] += [launch_overhead(program.on(each), l2) * row.with_launch for each in chips]
        return cycles / [[each.clock_mhz] for each in chips]

    return store.once((run, request.changes, request.nearby, row.with_launch, *row.busy_us), time)


def _cycles(row: Measurement, program: Program, l2: CacheState, replay: Replay | None = None) -> np.ndarray:
    """The time after the launch, and the row's busy times."""
    times = replay.timing if replay else simulate(program, l2)
    for pipe in row.busy_us:
        if pipe not in times.pipes or not times.pipes[pipe].busy:
            advice = suggest(pipe, times.pipes)
            raise error("input", f"busy_us names '{pipe}', which this run never uses. {advice}", row.site)
    return np.array([times.cycles - launch_overhead(program, l2), *(times.pipes[pipe].busy for pipe in row.busy_us)])


class _Collective(Model):
    size: Count
    dtype: TypeName
    ranks: Count


class _Generation(Model):
    decode_steps: Count


def _estimate_us(row: Measurement, chip: Hardware) -> float:
    """Of a collective, or of a model's prefill and `decode_steps`."""
    options = dict(row.params)
    if not row.model:
        options = dict(validate(_Collective, options, lambda *keys: row.site, ("params",)))
        if options["ranks"] == 1:
            raise error("input", f"{row.kernel} needs 2 ranks or more", row.site)
        return time_operator(Operator(row.id, str(row.kernel), options, {}, {}), chip).time_us
    steps = validate(_Generation, {"decode_steps": options.pop("decode_steps", 1)}, lambda *keys: row.site, ("params",))
    counts = {"prefill": 1, "decode": steps.decode_steps}
    phases = estimate(Request(model_document(row.file.parent / row.model, {**options, "hardware": chip})))
    return 1000 * sum(counts[name] * phase.time_ms for name, phase in phases.items())


class Loop(NamedTuple):
    """A run's outermost loop. `cut(turns)` changes parameters, and time grows with `rounds(turns)`."""

    turns: float
    instructions: int
    cut: Callable[[int], Params]
    rounds: Callable[[float], float] = float


def shortened(kernel: str, params: Params, cores: int, limit: int) -> list[tuple[Params, float]]:
    """Changes to the resolved `params`, and the weight that each run's time has in the whole.

    A long run is timed at two shorter lengths of its outermost loop, which leaves pitches and reuse in L2 as they are.
    """
    loop = _LOOPS[kernel](params, cores) if kernel in _LOOPS else None
    if loop and (cost := loop.instructions * (1 + _SYNCING / cores)) > limit:
        long = max(2, int(loop.turns * limit / _SAVING / cost))
        short = long // 2
        if long + short < loop.turns and loop.rounds(short) < loop.rounds(long):
            reach = (loop.rounds(loop.turns) - loop.rounds(short)) / (loop.rounds(long) - loop.rounds(short))
            return [(loop.cut(short), 1 - reach), (loop.cut(long), reach)]
    return [({}, 1.0)]


def _matmul(params: Params, cores: int) -> Loop | None:
    if not params.get("swizzle") or params["stream_k"] or params["split_k"] > 1:
        return None
    (offset, direction), extents = params["swizzle"], [params[name] for name in "mnk"]
    tiles = list(map(ceil_div, extents, params["l1_tile"]))
    if params["layout_b" if direction else "layout_a"] != ("col" if direction else "row"):
        return None  # the extent that would shrink is a pitch
    band = offset * params["l1_tile"][direction]
    return Loop(
        tiles[direction] / offset,
        _PER_MMAD * prod(map(ceil_div, extents, params["l0_tile"])),
        lambda bands: {"mn"[direction]: bands * band},
        lambda bands: ceil_div(round(bands * offset) * tiles[1 - direction], cores),
    )


def _load(params: Params, cores: int) -> Loop | None:
    (rows, columns), band = params["shape"], params["tile"][0] * cores
    if params["passes"] > 1 or params["order"] != "split":
        return None
    tiles = prod(map(ceil_div, params["shape"], params["tile"]))
    return Loop(rows / band, _PER_NEW_ADDRESS * tiles, lambda bands: {"shape": [bands * band, columns]})


def _scalar_add(params: Params, cores: int) -> Loop:
    size, step = params["size"], params["tile"] * cores
    return Loop(size / step, _PER_ELEMENT * size, lambda steps: {"size": steps * step})


def _scalar(params: Params, cores: int) -> Loop:
    return Loop(params["count"], 2 * params["count"], lambda count: {"count": count})


_LOOPS: dict[str, Callable[[Params, int], Loop | None]] = {
    "matmul": _matmul,
    "probe_load": _load,
    "probe_scalar": _scalar,
    "probe_scalar_add": _scalar_add,
}
