"""Try changes that usually help, and rank those that do. Every gain here was simulated."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from json import dumps
from typing import Any, NamedTuple

from npusim import timing
from npusim.analysis import metrics, rewrites
from npusim.analysis.stalls import Stall
from npusim.checks import check
from npusim.errors import NpusimError, Site
from npusim.isa.instruction import Instruction
from npusim.isa.program import Program
from npusim.isa.sync import Barrier, Flag
from npusim.kernels import KERNELS
from npusim.runner import Plan, Record
from npusim.runner.execution import Progress

SMALLEST_GAIN = 0.02
"""Smaller gains lie within the model's error."""
_MOST_BARRIERS = 4
_LONG_LAUNCH = 0.25
_MOST_NAMED = 3
_MOST_CANDIDATES = 2000
_MOST_VALUES = 4
_ALIGNMENT = 512

_TOPICS = {
    "double buffering": ("stages",),
    "tile shape": ("tile", "l1_k_b", "block_q", "block_kv"),
    "block order": ("swizzle", "grid", "shuffle_k"),
    "pipelining": ("preload", "unit_flag"),
    "idle cores": ("split_k", "stream_k"),
    "L2 use": ("l2_bypass",),
}
"""The parameters of each topic, by how their names end."""


class Advice(NamedTuple):
    """A change, the cycles that the run took with it, and the share of the time that it saves."""

    topic: str
    change: str
    cycles: int
    gain: float


Change = tuple[str, Program] | None
Trial = tuple[str, Callable[[], Change]]


def advise(plan: Plan, result: Record, stalls: list[Stall], progress: Progress | None = None) -> list[Advice]:
    """The best change for each topic, the largest gain first."""
    trials: list[Trial] = [
        (topic, partial(_unless_faulty, plan, result, trial)) for topic, trial in _parameter_trials(plan, result)
    ]
    trials += _program_trials(plan, result, stalls)
    best: dict[str, Advice] = {}
    for done, (topic, trial) in enumerate(trials):
        if progress:
            progress("trying changes", done, len(trials))
        with suppress(NpusimError):  # a change that does not fit, or that hangs, is no advice
            if change := trial():
                cycles = timing.simulate(change[1], result.l2 == "warm").cycles
                if cycles < (best[topic].cycles if topic in best else result.cycles * (1 - SMALLEST_GAIN)):
                    best[topic] = Advice(topic, change[0], cycles, 1 - cycles / result.cycles)
    return sorted(best.values(), key=lambda advice: advice.cycles)


def _unless_faulty(plan: Plan, result: Record, trial: Callable[[], Change]) -> Change:
    """A user's kernel may be quicker with other settings only because it then races, or leaves work undone."""
    change = trial()
    if not change or _all_built_in(plan):
        return change
    known = {found.kind for found in result.diagnostics}
    return None if any(found.severity == "error" and found.kind not in known for found in check(change[1])) else change


def _parameter_trials(plan: Plan, result: Record) -> Iterator[Trial]:
    """For the step that takes longest."""
    number = max(range(len(plan.steps)), key=lambda step: result.steps[step].cycles)
    prefix = f"steps.{number}." if plan.file.steps else ""
    keys = plan.file.steps[number] if plan.file.steps else plan.file
    given, resolved = dict(keys.params or {}), plan.steps[number].job.params
    for topic, endings in _TOPICS.items():
        names = [name for name in resolved if name.endswith(endings)]
        settings = [{name: value} for name in names for value in _alternatives(name, resolved[name])]
        if len(single := [name for name in names if topic == "double buffering" and resolved[name] == 1]) > 1:
            settings.append(dict.fromkeys(single, 2))
            settings.append({name: 2 for name in single if name in given})
        if chosen := [name for name in names if name in given]:
            others = {name: value for name, value in given.items() if name not in chosen}
            yield topic, partial(_with_parameters, plan, number, prefix, others, names)
        for setting in filter(None, settings):
            kept = {name: value for name, value in given.items() if not ("swizzle" in setting and name == "grid")}
            yield topic, partial(_with_parameters, plan, number, prefix, kept | setting, list(setting))
    if not _built_in(keys.kernel):
        for name in resolved:
            if not any(name.endswith(endings) for endings in _TOPICS.values()):
                for value in _declared_values(plan, number, prefix, given, name):
                    yield "parameters", partial(_with_parameters, plan, number, prefix, given | {name: value}, [name])
    yield from _core_trials(plan, result, number, prefix, keys.cores)


def _core_trials(plan: Plan, result: Record, number: int, prefix: str, given: int | None) -> Iterator[Trial]:
    in_step = f" in step {plan.steps[number].name}" if prefix else ""
    if given is not None:
        yield "idle cores", partial(_on_cores, plan, prefix, None, f"launch on every core{in_step}, not on {given}")
    at_work, launched = metrics.cores_at_work(result.timing.launches[number])
    if 0 < at_work < launched:
        change = f"set cores={at_work}{in_step}, since launching the other {launched - at_work} only costs time"
        if at_work == 1 and not _all_built_in(plan):
            change += " (to give them work instead, loop over core.my_tiles)"
        yield "idle cores", partial(_on_cores, plan, prefix, at_work, change)
    launch = result.timing.launches[number]
    if next(iter(launch.cores.values())).begin - launch.begin > _LONG_LAUNCH * launch.cycles:
        for fewer in filter(None, (at_work // 2, at_work // 4, at_work // 8)):
            change = f"set cores={fewer}{in_step}, since each of the {launched} cores adds to the launch"
            yield "launch", partial(_on_cores, plan, prefix, fewer, change)


def _built_in(kernel: object) -> bool:
    return isinstance(kernel, str) and kernel.lower() in KERNELS


def _all_built_in(plan: Plan) -> bool:
    return all(map(_built_in, [step.kernel for step in plan.file.steps or ()] or [plan.file.kernel]))


def _declared_values(plan: Plan, step: int, prefix: str, given: dict[str, Any], name: str) -> list[Any]:
    """Other values that a kernel's `tunable` hook lists for one parameter, even if the run file fixes it."""
    values = [plan.steps[step].job.params[name]]
    with suppress(NpusimError):  # the kernel cannot do without the parameter
        unfixed = Plan(plan.document.override(f"{prefix}params", {k: v for k, v in given.items() if k != name}))
        for point in islice(unfixed.steps[step].job.candidates(), _MOST_CANDIDATES):
            if name in point and point[name] not in values:
                values.append(point[name])
    return values[1 :: max(1, len(values) // _MOST_VALUES)]


def _alternatives(name: str, value: Any) -> list[Any]:
    if isinstance(value, bool):
        return [not value]
    if name == "swizzle":
        return [order for order in ([3, 0], [3, 1], [6, 0], [6, 1]) if order != list(value or ())]
    if name == "split_k":
        return [factor for factor in (2, 4, 8) if factor != value]
    if name.endswith("stages") and isinstance(value, int):
        return [value + 1]
    if name in ("block_q", "block_kv") and isinstance(value, int):
        return [value // 2, value * 2]
    if name.endswith("tile") and isinstance(value, int):
        return [size for size in (value // 4, value // 2, value * 2, value * 4, value * 16) if size]
    if name == "l1_tile" and value:
        m, n, k = value
        return [tile for tile in ([n, m, k], [m // 2, n, k], [m, n // 2, k], [m, n, 2 * k]) if tile != [m, n, k]]
    return []


def _with_parameters(plan: Plan, step: int, prefix: str, params: dict[str, Any], varied: list[str]) -> Change:
    changed = Plan(plan.document.override(f"{prefix}params", params))
    before, after = plan.steps[step].job.params, changed.steps[step].job.params
    differing = [name for name in varied if after[name] != before[name]]
    if not differing:
        return None
    settings = ", ".join(f"{name}={dumps(after[name], separators=(',', ':'), default=str)}" for name in differing)
    return f"set {settings}" + (f" in step {plan.steps[step].name}" if prefix else ""), changed.trace()


def _on_cores(plan: Plan, prefix: str, cores: int | None, change: str) -> Change:
    return change, Plan(plan.document.override(f"{prefix}cores", cores)).trace()


def _program_trials(plan: Plan, result: Record, stalls: list[Stall]) -> Iterator[Trial]:
    program = result.program
    # A built-in kernel's user can set its stages, but cannot add to its buffers.
    staged = (any(name.endswith("stages") for name in step.params) for step in result.steps)
    if not (_all_built_in(plan) and all(staged)):
        yield "double buffering", partial(_double_buffer, program)
    yield "alignment", partial(_align, program)
    placed = {each.site for each in _instructions(program) if each.op in ("barrier", "sync_all") and not each.automatic}
    stalling = list(dict.fromkeys(stall.site for stall in stalls if stall.site in placed))
    for site in stalling[:_MOST_BARRIERS]:
        yield "needless barrier", partial(_drop_barriers, program, [site])
    # With a barrier after every stage, those that remain hide what removing one would gain.
    draining = {each.site for each in _instructions(program) if isinstance(each, Barrier) and each.drains == "all"}
    if len(together := sorted(draining & placed)) > 1:
        yield "needless barrier", partial(_drop_barriers, program, together)
    if any(isinstance(each, Flag) and not each.automatic for each in _instructions(program)):
        yield "flags", lambda: ("place the flags as `sync: auto` does", rewrites.with_automatic_sync(program))
    if any(stall.cause == "bank conflict" for stall in stalls):
        yield "bank conflicts", partial(_without_banks, program)


def _instructions(program: Program) -> Iterator[Instruction]:
    return (each for launch in program.launches for each in launch.instructions)


def _double_buffer(program: Program) -> Change:
    if not (found := rewrites.double_buffered(program)):
        return None
    by_line: dict[tuple[Site | None, str], dict[str, None]] = defaultdict(dict)
    for tensor in found[1]:
        ring, _, slot = tensor.name.rpartition("_")
        by_line[tensor.site, ring if slot.isdigit() else tensor.name][tensor.name] = None
    parts = []
    for (site, ring), names in by_line.items():
        place = f" ({site})" if site else ""
        if len(names) > 1:
            parts.append(f"{len(names)} more stages to the ring '{ring}'{place}")
        else:
            parts.append(f"a second copy of '{next(iter(names))}'{place}")
    return f"add {', and '.join(parts)}, to use in turn", found[0]


def _align(program: Program) -> Change:
    found = rewrites.aligned(program, _ALIGNMENT)
    names = found and ", ".join(f"'{tensor.name}'" for tensor in found[1])
    return found and (f"pad the rows of {names} in GM to a multiple of {_ALIGNMENT} bytes", found[0])


def _drop_barriers(program: Program, sites: list[Site]) -> Change:
    places = ", ".join(map(str, sites[:_MOST_NAMED]))
    places += f" and {len(sites) - _MOST_NAMED} more lines" * (len(sites) > _MOST_NAMED)
    these, them = (f"the barriers at {places}", "them") if len(sites) > 1 else (f"the barrier at {places}", "it")
    bare = rewrites.without_barriers(program, set(sites))
    if not check(bare):
        return f"remove {these}: nothing depends on {them}", bare
    flagged = rewrites.with_automatic_sync(bare)
    return None if check(flagged) else (f"replace {these} with flags between single pipes", flagged)


def _without_banks(program: Program) -> Change:
    chip = program.hardware
    unbanked = chip.model_copy(update={"vector": chip.vector.model_copy(update={"banks": None})})
    worst = max(_instructions(program), key=lambda each: each.cost(chip).bank_conflicts)
    change = f"move or pad UB operands into different bank groups, first at {worst.site} (simulated with no conflicts)"
    return change, program.on(unbanked)
