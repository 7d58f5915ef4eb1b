"""Try changes that usually help, and rank those that do. Each is simulated, and checked as the run itself was."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from json import dumps
from typing import Any, NamedTuple

import numpy as np

from npusim.analysis import metrics, rings
from npusim.analysis.changes import Change, Trial, hoist, new_faults, rewrite_trials, rewritten
from npusim.analysis.delays import Stall
from npusim.errors import Diagnostic, NpusimError
from npusim.lang.buffers import ring_stages
from npusim.lang.job import Suggestion
from npusim.runner import Plan, Record, execute
from npusim.runner.execution import Progress
from npusim.timing import simulate

SMALLEST_GAIN = 0.02
"""Smaller gains lie within the model's error."""
_LONG_LAUNCH = 0.25
_MOST_CANDIDATES = 2000
_MOST_VALUES = 4
_MOST_CONSTANTS = 3

_TILE = re.compile(r"(?i:(^|[_.]).?(tile|chunk))|[a-z](Tile|Chunk)")
_TOPICS = {
    "double buffering": "stages$",
    "tile shape": f"{_TILE.pattern}|(l1_k_b|block_q|block_kv)$",
    "block order": "(swizzle|grid|shuffle_k)$",
    "pipelining": "(preload|unit_flag)$",
    "idle cores": "(split_k|stream_k)$",
    "alignment": "repack(_[ab])?$",
    "L2 use": "l2_bypass$",
}
"""The names of each topic's parameters."""

Rebuild = Callable[[Mapping[str, Any]], Plan]
"""Gives the run again, with these dotted keys replaced."""


class Advice(NamedTuple):
    """A change, the cycles that the run took with it, the share of the time that it saves, and its new warnings."""

    topic: str
    change: str
    cycles: int
    gain: float
    warnings: list[Diagnostic]


def advise(record: Record, rebuild: Rebuild, stalls: list[Stall], progress: Progress | None = None) -> list[Advice]:
    """The quickest change of each topic that leaves the run right, the largest gain first.

    A ring that is overrun comes before any speed, and is the only advice that a run with errors can get.
    """
    plan = rebuild({})
    overruns = [] if all(step.built_in for step in plan.steps) else _overruns(record, rebuild)
    if overruns or record.failed:
        return overruns
    longest = _LongestStep(record, plan, rebuild)
    if suggestions := plan.steps[longest.number].job.suggestions:
        trials = [longest.suggested(each) for each in suggestions(longest.times.launch)]
        trials.append(("repeated load", partial(hoist, [longest.times.launch])))
    else:
        trials = [*longest.trials(), *rewrite_trials(record, plan, stalls)]
    quicker: list[tuple[int, str, Change]] = []
    for done, (topic, trial) in enumerate(trials):
        if progress:
            progress("trying changes", done, len(trials))
        with suppress(NpusimError):  # a change that does not fit, or that hangs, is no advice
            if (change := trial()) and (cycles := _time(record, rebuild, change)) < record.cycles * (1 - SMALLEST_GAIN):
                quicker.append((cycles, topic, change))
    # An output that has no reference must come out as it did, or doing less work would count as a gain.
    as_before = {name: record.tensors[name] for name in record.checked["unchecked"] if name in record.tensors}
    expect = {"expect": {**(plan.document.data.get("expect") or {}), **as_before}} if as_before else {}
    best: dict[str, Advice] = {}
    for done, (cycles, topic, change) in enumerate(sorted(quicker, key=lambda each: each[0])):
        if progress:
            progress("checking changes", done, len(quicker))
        if topic in best:
            continue
        with suppress(NpusimError):
            found = []
            if not (record.timing_only or change.only_moves_data):
                changed = execute(rebuild({**change.keys, **expect}), rewrite=change.rewrite)
                if change.keys and not longest.gives_the_same(record, changed):
                    continue
                found = new_faults(changed.diagnostics, record)
            if all(each.severity != "error" for each in found):
                best[topic] = Advice(topic, plan.reword(change.words), cycles, 1 - cycles / record.cycles, found)
    return list(best.values())


def _overruns(record: Record, rebuild: Rebuild) -> list[Advice]:
    with suppress(NpusimError):  # the stages do not fit
        if not (found := list(rings.overruns(record.program, lambda: rebuild({}).trace()))):
            return []
        with ring_stages({each.site: each.stages for each in found}):
            mended = execute(rebuild({}), timing_only=record.timing_only)
        words = [
            f"{each.refill.site} fills '{each.slot.name}' again before it is read, so the ring at {each.site} "
            f"needs {each.stages} stages, not {each.slot.stages}"
            for each in found
        ]
        gain, new = 1 - mended.cycles / record.cycles, new_faults(mended.diagnostics, record)
        return [] if mended.failed else [Advice("overrun ring", "; ".join(words), mended.cycles, gain, new)]
    return []


def _time(record: Record, rebuild: Rebuild, change: Change) -> int:
    if change.rewrite:
        return simulate(rewritten(record, change.rewrite), record.l2).cycles
    return execute(rebuild(change.keys), timing_only=True).cycles


class _LongestStep:
    """Other parameters and cores for the step that takes longest."""

    def __init__(self, record: Record, plan: Plan, rebuild: Rebuild) -> None:
        self.number = number = max(range(len(record.steps)), key=lambda step: record.steps[step].cycles)
        self.rebuild, self.built_in = rebuild, plan.steps[number].built_in
        self.keys, self.constants = plan.steps[number].keys, plan.steps[number].job.constants
        self.tensors = {binding.name for binding in plan.steps[number].bindings.values()}
        self.params, self.times = record.steps[number].params, record.timing.launches[number]
        self.traffic = record.steps[number].traffic
        self.prefix = "".join(f"{key}." for key in plan.steps[number].path)
        self.in_step = f" in step {record.steps[number].name}" * record.is_chain

    def trials(self) -> Iterator[Trial]:
        given, resolved = dict(self.keys.params or {}), self.params
        for topic, pattern in _TOPICS.items():
            names = [name for name in resolved if re.search(pattern, name)]
            settings = [{name: value} for name in names for value in _alternatives(name, resolved[name])]
            if len(single := [name for name in names if topic == "double buffering" and resolved[name] == 1]) > 1:
                settings += [dict.fromkeys(single, 2), {name: 2 for name in single if name in given}]
            if given.keys() & names:
                yield topic, partial(self.with_params, {k: v for k, v in given.items() if k not in names}, names)
            for setting in filter(None, settings):
                kept = {name: value for name, value in given.items() if not ("swizzle" in setting and name == "grid")}
                yield topic, partial(self.with_params, kept | setting, list(setting))
        for name in () if self.built_in else resolved:
            topic = next((topic for topic, pattern in _TOPICS.items() if re.search(pattern, name)), "parameters")
            for value in self.tunable_values(name, {k: v for k, v in given.items() if k != name}):
                if value not in _alternatives(name, resolved[name]):
                    yield topic, partial(self.with_params, given | {name: value}, [name])
        for key in islice(filter(_TILE.search, self.constants), _MOST_CONSTANTS):
            for value in _alternatives(key, self.constants[key]):
                yield "tile shape", partial(self.with_constant, key, value)
        at_work, launched = metrics.cores_at_work(self.times)
        for name, value in () if self.built_in or not 0 < 2 * at_work <= launched else resolved.items():
            if type(value) is int:
                most = (launched // at_work).bit_length() - 1
                for smaller in {value >> halvings for halvings in (most, max(1, most - 1))} - {0}:
                    yield "idle cores", partial(self.spread, given | {name: smaller}, name)
        for topic, cores, words in self.other_cores():
            yield topic, partial(Change, words, {f"{self.prefix}cores": cores})

    def suggested(self, suggestion: Suggestion) -> Trial:
        keys = {self.prefix + key: value for key, value in suggestion.keys.items()}
        return suggestion.topic, partial(Change, suggestion.words + self.in_step, keys)

    def with_params(self, params: dict[str, Any], varied: list[str]) -> Change | None:
        keys = {f"{self.prefix}params": params}
        after = self.rebuild(keys).steps[self.number].job.params
        differing = [name for name in varied if after[name] != self.params[name]]
        settings = ", ".join(f"{name}={dumps(after[name], separators=(',', ':'), default=str)}" for name in differing)
        return Change(f"set {settings}{self.in_step}", keys) if differing else None

    def with_constant(self, key: str, value: int) -> Change | None:
        """A count of tiles may be the size of the problem, so as many bytes must be stored as before."""
        keys = {self.prefix + key: value}
        after = execute(self.rebuild(keys), timing_only=True).steps[self.number].traffic
        if any(after.get(path) != size for path, size in self.traffic.items() if path.endswith("to_gm")):
            return None
        return Change(f"set {key}={value}{self.in_step}, in place of {self.constants[key]}", keys)

    def gives_the_same(self, record: Record, changed: Record) -> bool:
        """A reference follows the parameters, so a run can pass its check and yet compute something else."""
        checks = [run.steps[self.number].check for run in (record, changed)]
        allowed = 2 * sum(check.max_abs_error for check in checks if check)
        names = () if self.built_in else self.tensors.intersection(record.checked["outputs"], changed.tensors)
        pairs = ((record.tensors[name], changed.tensors[name]) for name in names)
        return all(old.shape == new.shape and np.allclose(old, new, 0, allowed, equal_nan=True) for old, new in pairs)

    def spread(self, params: dict[str, Any], name: str) -> Change | None:
        """A smaller value of a parameter counts if it gives more cores work, on the same tensors."""
        keys, (before, launched) = {f"{self.prefix}params": params}, metrics.cores_at_work(self.times)
        plans = self.rebuild({}), self.rebuild(keys)
        old, new = ([tensor.shape for tensor in plan.tensors.values()] for plan in plans)
        after = (
            old == new and metrics.cores_at_work(execute(plans[1], timing_only=True).timing.launches[self.number])[0]
        )
        words = f"only {before} of the {launched} cores {'has' if before == 1 else 'have'} work"
        words += f"; set {name}={params[name]}{self.in_step}, to give it to {after}"
        return Change(words, keys) if after > before else None

    def tunable_values(self, name: str, others: dict[str, Any]) -> list[Any]:
        """Other values that the kernel's `tunable` hook lists for one parameter, even if the run file fixes it."""
        values = [self.params[name]]
        with suppress(NpusimError):  # the kernel cannot do without the parameter
            job = self.rebuild({f"{self.prefix}params": others}).steps[self.number].job
            for point in islice(job.candidates(), _MOST_CANDIDATES):
                if name in point and point[name] not in values:
                    values.append(point[name])
        return values[1 :: max(1, len(values) // _MOST_VALUES)]

    def other_cores(self) -> Iterator[tuple[str, int | None, str]]:
        if self.keys.cores is not None:
            yield from (("idle cores", *each) for each in self.more_cores(self.keys.cores))
        at_work, launched = metrics.cores_at_work(self.times)
        if 0 < at_work < launched:
            words = f"set cores={at_work}{self.in_step}, since launching the other {launched - at_work} only costs time"
            hint = " (to give them work instead, loop over core.my_tiles)" * (at_work == 1 and not self.built_in)
            yield "idle cores", at_work, words + hint
        if metrics.first_issue(self.times) - self.times.begin > _LONG_LAUNCH * self.times.cycles:
            for fewer in filter(None, (at_work // 2, at_work // 4, at_work // 8)):
                reason = f"since each of the {launched} cores adds to the launch"
                yield "launch", fewer, f"set cores={fewer}{self.in_step}, {reason}"

    def more_cores(self, given: int) -> Iterator[tuple[int | None, str]]:
        try:
            self.rebuild({f"{self.prefix}cores": None})
        except NpusimError:  # it must be told its blocks, and is likeliest to divide its work evenly by a multiple
            most = self.times.launch.hardware.vector_cores // len(self.times.launch.streams)
            for factor in (factor for factor in (2, 4, 8, 16, 32) if most // 8 < factor <= most):
                yield given * factor, f"set cores={given * factor}{self.in_step}, in place of {given}"
        else:
            yield None, f"launch on every core{self.in_step}, not on {given}"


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
    if _TILE.search(name) and isinstance(value, int):
        return [size for size in (value // 4, value // 2, value * 2, value * 4, value * 16) if size]
    if name == "l1_tile" and value:
        m, n, k = value
        return [tile for tile in ([n, m, k], [m // 2, n, k], [m, n // 2, k], [m, n, 2 * k]) if tile != [m, n, k]]
    return []
