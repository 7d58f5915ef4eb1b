"""Try changes that usually help, and rank those that do. Each is simulated, and checked as the run itself was."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import islice
from json import dumps
from typing import Any, NamedTuple

from npusim.analysis import metrics, rewrites
from npusim.analysis.delays import Stall
from npusim.checks import check
from npusim.errors import Diagnostic, NpusimError, Site
from npusim.isa.program import Launch, Program
from npusim.isa.sync import Barrier, Flag
from npusim.lang.job import Suggestion
from npusim.runner import Plan, Record, execute
from npusim.runner.execution import Progress
from npusim.runner.record import executed
from npusim.timing import simulate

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
    "unaligned rows": ("repack_b", "repack"),
    "L2 use": ("l2_bypass",),
}
"""The parameters of each topic, by how their names end."""

Rebuild = Callable[[Mapping[str, Any]], Plan]
"""Gives the run again, with these dotted keys replaced."""


class Advice(NamedTuple):
    """A change, the cycles that the run took with it, the share of the time that it saves, and its new warnings."""

    topic: str
    change: str
    cycles: int
    gain: float
    warnings: list[Diagnostic]


class _Change(NamedTuple):
    """Other keys for the run, or a rewrite of each launch. One that `only_moves_data` cannot change what it does."""

    words: str
    keys: Mapping[str, Any] = {}
    rewrite: Callable[[Launch], Launch] | None = None
    only_moves_data: bool = False


_Trial = tuple[str, Callable[[], _Change | None]]


def advise(record: Record, rebuild: Rebuild, stalls: list[Stall], progress: Progress | None = None) -> list[Advice]:
    """The quickest change of each topic that leaves the run right, the largest gain first."""
    plan = rebuild({})
    longest = _LongestStep(record, plan, rebuild)
    if suggestions := plan.steps[longest.number].job.suggestions:
        trials = [longest.suggested(each) for each in suggestions(longest.times.launch)]
    else:
        trials = [*longest.trials(), *_rewrite_trials(record, plan, stalls)]
    quicker: list[tuple[int, str, _Change]] = []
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
                found = _new(execute(rebuild({**change.keys, **expect}), rewrite=change.rewrite).diagnostics, record)
            if all(each.severity != "error" for each in found):
                best[topic] = Advice(topic, plan.reword(change.words), cycles, 1 - cycles / record.cycles, found)
    return list(best.values())


def _time(record: Record, rebuild: Rebuild, change: _Change) -> int:
    if change.rewrite:
        return simulate(_rewritten(record, change.rewrite), record.l2).cycles
    return execute(rebuild(change.keys), timing_only=True).cycles


def _rewritten(record: Record, rewrite: Callable[[Launch], Launch]) -> Program:
    return replace(record.program, launches=[rewrite(launch) for launch in record.program.launches])


def _new(diagnostics: list[Diagnostic], record: Record) -> list[Diagnostic]:
    """Every error, and the warnings that the run does not already have."""
    known = {(each.kind, each.where) for each in record.diagnostics}
    return [each for each in diagnostics if each.severity == "error" or (each.kind, each.where) not in known]


class _LongestStep:
    """Other parameters and cores for the step that takes longest."""

    def __init__(self, record: Record, plan: Plan, rebuild: Rebuild) -> None:
        self.number = number = max(range(len(record.steps)), key=lambda step: record.steps[step].cycles)
        self.rebuild, self.built_in = rebuild, plan.steps[number].built_in
        self.keys = plan.steps[number].keys
        self.params, self.times = record.steps[number].params, record.timing.launches[number]
        self.prefix = "".join(f"{key}." for key in plan.steps[number].path)
        self.in_step = f" in step {record.steps[number].name}" * record.is_chain

    def trials(self) -> Iterator[_Trial]:
        given, resolved = dict(self.keys.params or {}), self.params
        for topic, endings in _TOPICS.items():
            names = [name for name in resolved if name.endswith(endings)]
            settings = [{name: value} for name in names for value in _alternatives(name, resolved[name])]
            if len(single := [name for name in names if topic == "double buffering" and resolved[name] == 1]) > 1:
                settings += [dict.fromkeys(single, 2), {name: 2 for name in single if name in given}]
            if given.keys() & names:
                yield topic, partial(self.with_params, {k: v for k, v in given.items() if k not in names}, names)
            for setting in filter(None, settings):
                kept = {name: value for name, value in given.items() if not ("swizzle" in setting and name == "grid")}
                yield topic, partial(self.with_params, kept | setting, list(setting))
        for name in () if self.built_in else resolved:
            if not any(name.endswith(endings) for endings in _TOPICS.values()):
                for value in self.tunable_values(name, {k: v for k, v in given.items() if k != name}):
                    yield "parameters", partial(self.with_params, given | {name: value}, [name])
        for topic, cores, words in self.other_cores():
            yield topic, partial(_Change, words, {f"{self.prefix}cores": cores})

    def suggested(self, suggestion: Suggestion) -> _Trial:
        keys = {self.prefix + key: value for key, value in suggestion.keys.items()}
        return suggestion.topic, partial(_Change, suggestion.words + self.in_step, keys)

    def with_params(self, params: dict[str, Any], varied: list[str]) -> _Change | None:
        keys = {f"{self.prefix}params": params}
        after = self.rebuild(keys).steps[self.number].job.params
        differing = [name for name in varied if after[name] != self.params[name]]
        settings = ", ".join(f"{name}={dumps(after[name], separators=(',', ':'), default=str)}" for name in differing)
        return _Change(f"set {settings}{self.in_step}", keys) if differing else None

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
            yield "idle cores", None, f"launch on every core{self.in_step}, not on {self.keys.cores}"
        at_work, launched = metrics.cores_at_work(self.times)
        if 0 < at_work < launched:
            words = f"set cores={at_work}{self.in_step}, since launching the other {launched - at_work} only costs time"
            hint = " (to give them work instead, loop over core.my_tiles)" * (at_work == 1 and not self.built_in)
            yield "idle cores", at_work, words + hint
        if metrics.first_issue(self.times) - self.times.begin > _LONG_LAUNCH * self.times.cycles:
            for fewer in filter(None, (at_work // 2, at_work // 4, at_work // 8)):
                reason = f"since each of the {launched} cores adds to the launch"
                yield "launch", fewer, f"set cores={fewer}{self.in_step}, {reason}"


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


def _rewrite_trials(record: Record, plan: Plan, stalls: list[Stall]) -> Iterator[_Trial]:
    by_hand = [each for each, _ in executed(record.timing) if each.is_sync and not each.automatic]
    by_hand = [each for each in by_hand if each.word != "~TPipe"]  # which no line of the user's can remove
    # A built-in kernel's user can set its stages, but cannot add to its buffers.
    if not all(step.built_in and any(name.endswith("stages") for name in step.job.params) for step in plan.steps):
        yield "double buffering", partial(_double_buffer, record)
    yield "alignment", partial(_align, record)
    barriers = {each.site for each in by_hand if each.op in ("barrier", "sync_all")}
    for site in list(dict.fromkeys(stall.site for stall in stalls if stall.site in barriers))[:_MOST_BARRIERS]:
        yield "needless barrier", partial(_drop_barriers, record, [site])
    # With a barrier after every stage, those that remain hide what removing one would gain.
    if len(full := sorted({each.site for each in by_hand if isinstance(each, Barrier) and each.drains == "all"})) > 1:
        yield "needless barrier", partial(_drop_barriers, record, full)
    if any(isinstance(each, Flag) for each in by_hand):
        yield "flags", partial(_Change, "place the flags as `sync: auto` does", rewrite=rewrites.with_automatic_sync)
    if any(stall.cause == "bank conflict" for stall in stalls):
        yield "bank conflicts", partial(_without_banks, record)


def _double_buffer(record: Record) -> _Change | None:
    rewrite = cache(rewrites.double_buffered)
    by_line: dict[tuple[Site | None, str], dict[str, None]] = defaultdict(dict)
    for launch in record.program.launches:
        for tensor in rewrite(launch).tensors[len(launch.tensors) :]:
            ring, _, slot = tensor.name.rpartition("_")
            by_line[tensor.site, ring if slot.isdigit() else tensor.name][tensor.name] = None
    parts = [
        (f"{len(names)} more stages to the ring '{ring}'" if len(names) > 1 else f"a second copy of '{min(names)}'")
        + (f" ({site})" if site else "")
        for (site, ring), names in by_line.items()
    ]
    return _Change(f"add {', and '.join(parts)}, to use in turn", rewrite=rewrite) if parts else None


def _align(record: Record) -> _Change | None:
    moves = rewrites.padded_rows(record.program, _ALIGNMENT)
    names = ", ".join(dict.fromkeys(f"'{view.tensor.name}'" for view in moves))
    words = f"pad the rows of {names} in GM to a multiple of {_ALIGNMENT} bytes"
    return _Change(words, rewrite=partial(rewrites.relocated, moves), only_moves_data=True) if moves else None


def _drop_barriers(record: Record, sites: list[Site]) -> _Change | None:
    places = ", ".join(map(str, sites[:_MOST_NAMED]))
    places += f" and {len(sites) - _MOST_NAMED} more lines" * (len(sites) > _MOST_NAMED)
    these, them = (f"the barriers at {places}", "them") if len(sites) > 1 else (f"the barrier at {places}", "it")
    bare = partial(rewrites.without_barriers, set(sites))
    remedies: dict[str, Callable[[Launch], Launch]] = {
        f"remove {these}: nothing depends on {them}": bare,
        f"replace {these} with flags between single pipes": lambda launch: rewrites.with_automatic_sync(bare(launch)),
    }
    for words, rewrite in remedies.items():
        if not _new(check(_rewritten(record, rewrite)), record):
            return _Change(words, rewrite=rewrite)
    return None


def _without_banks(record: Record) -> _Change:
    chip = record.hardware
    unbanked = chip.model_copy(update={"vector": chip.vector.model_copy(update={"banks": None})})
    worst = max((each for each, _ in executed(record.timing)), key=lambda each: each.cost(chip).bank_conflicts)
    words = f"move or pad UB operands into different bank groups, first at {worst.site} (simulated with no conflicts)"
    return _Change(words, rewrite=lambda launch: replace(launch, hardware=unbanked), only_moves_data=True)
