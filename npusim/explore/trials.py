"""One point of a search or a sweep: the run that a worker is asked for, what came of it, and the journal of both."""

import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import IO, Any

import numpy as np

from npusim import __version__, timing
from npusim.errors import Diagnostic, NpusimError, error
from npusim.files.documents import Document
from npusim.files.reading import CONFIGS
from npusim.files.watching import Stamps, stamp, watch_reads
from npusim.files.writing import plain, write_errors
from npusim.isa.instruction import PIPES
from npusim.isa.program import Program
from npusim.isa.transfer import Transfer
from npusim.runner import Plan, execute
from npusim.runner.paths import files_of
from npusim.runner.pool import Failure, Pool
from npusim.runner.record import DESIGN_FIGURES, Record
from npusim.timing.engine import launch_cycles
from npusim.timing.memory import CacheState, route
from npusim.timing.record import on_tick

CAVEATS = ("measured", "hardware_changes", "checked", "warnings", "notes", "version")
_PACKAGE = Path(__file__).parents[1]

Simulate = Callable[[Document, bool], Mapping[str, Any]]
"""Runs a workload that is no run file, timing only or not, and answers with keys of `Record.to_dict()`.

Under `columns` it may give further figures for a sweep's table.
"""


@dataclass(frozen=True)
class Trial:
    """A run. One with a `cutoff` is a candidate in a search: never checked, and timed only if it might be faster.

    Outputs that no reference checks must agree with those of the run `original`.
    """

    document: Document
    timing_only: bool = False
    cutoff: float | None = None
    original: Document | None = None
    simulate: Simulate | None = None


@dataclass(frozen=True)
class Point:
    """`status` is "ok", "pruned", "crash" or the kind of the first error. `params` has one entry for each launch."""

    status: str
    params: list[dict[str, Any]] = field(default_factory=list)
    cycles: int | None = None
    time_us: float | None = None
    bound: float | None = None
    message: str = ""
    where: Sequence[str] = ()
    figures: dict[str, Any] = field(default_factory=lambda: dict.fromkeys(DESIGN_FIGURES))
    caveats: dict[str, Any] = field(default_factory=lambda: dict.fromkeys(CAVEATS))

    @property
    def ok(self) -> bool:
        return self.status == "ok"

    @property
    def verified(self) -> bool:
        """Whether every output was compared with expected values."""
        checked = self.caveats["checked"]
        return bool(checked and checked["outputs"] and not checked["unchecked"])

    @property
    def remarks(self) -> list[str]:
        return [*(f"note: {note}" for note in self.caveats["notes"] or ()), *(self.caveats["warnings"] or ())]

    @property
    def verdict(self) -> str:
        """What is known of a point that is `ok`."""
        checked = self.caveats["checked"]
        if not checked["hazards"]:
            return "Values and hazards were not checked."
        hazards = "but see the warnings" if self.caveats["warnings"] else "with no race"
        if self.verified:
            return f"Its values are right, {hazards}."
        return f"It runs, {hazards}. No reference checks {', '.join(checked['unchecked']) or 'its values'}."

    def as_error(self) -> NpusimError:
        kind: Any = "input" if self.status == "crash" else self.status
        return error(kind, self.message, *self.where)


def failed(fault: Diagnostic | Failure, **known: Any) -> Point:
    return Point(fault.kind, message=fault.message, where=fault.where, **known)


def run_trial(trial: Trial) -> Point:
    """A refusal is a result too."""
    params: list[dict[str, Any]] = []
    try:
        if trial.simulate:
            return _point_of(trial.simulate(trial.document, trial.timing_only), params)
        plan = Plan(trial.document)
        params = [plain(step.job.params) for step in plan.steps]
        if trial.cutoff is not None:
            return _screen(plan, params, trial.cutoff)
        result = execute(plan, timing_only=trial.timing_only)
        if trial.original and not (trial.timing_only or result.failed) and result.checked["unchecked"]:
            result.diagnostics += _differences(result, trial.document, trial.original)
    except NpusimError as refusal:
        return failed(refusal.diagnostics[0], params=params)
    return _point_of(result.to_dict(), params)


def _point_of(answer: Mapping[str, Any], params: list[dict[str, Any]]) -> Point:
    found = [Diagnostic(**each | {"where": tuple(each["where"])}) for each in answer.get("diagnostics", ())]
    said = {**answer, "warnings": [str(each) for each in found if each.severity == "warning"]}
    known: dict[str, Any] = {"params": params, "cycles": said["cycles"], "time_us": said["time_us"]}
    known["figures"], known["caveats"] = ({key: said.get(key) for key in keys} for keys in (DESIGN_FIGURES, CAVEATS))
    known["figures"] |= said.get("columns", {})
    fault = next((each for each in found if each.severity == "error"), None)
    return failed(fault, **known) if fault else Point("ok", **known)


def _differences(result: Record, document: Document, original: Document) -> list[Diagnostic]:
    try:
        before = execute(Plan(original))
    except NpusimError:
        return []
    outputs = {name: before.tensors[name] for name in result.checked["unchecked"] if name in before.tensors}
    expect = {name: values for name, values in outputs.items() if values.shape == result.tensors[name].shape}
    if before.failed or not expect:
        return []
    again = execute(Plan(document.override("expect", (document.data.get("expect") or {}) | expect, "tune")))
    lead = "with no reference, it must agree with the run as given, but "
    return [replace(each, message=lead + each.message) for each in again.diagnostics if each.kind == "mismatch"]


def _screen(plan: Plan, params: list[dict[str, Any]], cutoff: float) -> Point:
    program, l2 = plan.trace(), plan.file.l2
    if (bound := lower_bound(program, l2)) > cutoff:
        return Point("pruned", params, bound=bound)
    cycles = timing.simulate(program, l2).cycles
    return Point("ok", params, cycles, cycles / plan.hardware.clock_mhz, bound)


def lower_bound(program: Program, l2: CacheState) -> float:
    """No launch ends before its busiest pipe has done its work, nor before its bytes have passed through L2."""
    chip, total = program.hardware, 0.0
    for step, launch in enumerate(program.launches):
        holds, in_l2 = np.zeros((2, len(launch.instructions)))
        for op, instruction in enumerate(launch.instructions):
            if isinstance(instruction, Transfer) and instruction.gm is not None:
                undisturbed = route(instruction, chip)
                holds[op], in_l2[op] = on_tick(undisturbed.hold), undisturbed.l2_cycles
            elif not instruction.is_sync:
                holds[op] = on_tick(instruction.cost(chip).hold)
        distinct = {id(stream.ops): stream.ids for stream in launch.streams.values()}.values()
        busiest = (np.bincount(launch.pipe_index[ids], holds[ids], len(PIPES)).max() for ids in distinct)
        total += launch_cycles(launch, l2, step) + float(max([int(launch.counts @ in_l2), *busiest]))
    return total


class Journal:
    """Runs trials on a pool, and appends each point to a file, from which interrupted work resumes.

    The file also lists every file that those points read. If one has changed, all the points are run again.
    """

    def __init__(self, pool: Pool, file: IO[str] | None = None) -> None:
        self._pool, self._file = pool, file
        self._points: dict[str, Point] = {}
        self._stamps: Stamps = {}
        self._sources: Stamps = {}  # as they were when this process first heard of them
        self.resumed = self.crashed = 0
        if file:
            file.seek(0)
            header = file.readline()
            for line in file:
                with suppress(ValueError):  # a line that a crash cut short
                    key, fields, stamps = json.loads(line)
                    self._points[key] = Point(**fields)
                    if any(stamp(Path(file.name).resolve().parent / name) != was for name, was in stamps.items()):
                        self._points.clear()
                        file.truncate(len(header))
                        break

    def run(self, trials: Sequence[Trial]) -> Iterator[tuple[int, Point]]:
        """Each trial's position and point, in the order of finishing."""
        keys = [_key(trial) if self._file else "" for trial in trials]
        missing = [position for position, key in enumerate(keys) if key not in self._points]
        self.resumed += len(keys) - len(missing)
        yield from ((position, self._points[key]) for position, key in enumerate(keys) if key in self._points)
        task = _run_noting_files if self._file else _run_alone
        for document in {each.document.path: each.document for each in trials}.values():
            self._require_unchanged(map(str, files_of(document)[bool(document.path) :]))
        for index, outcome in self._pool.run(task, [trials[position] for position in missing]):
            point, stamps = (failed(outcome), {}) if isinstance(outcome, Failure) else outcome
            self._require_unchanged(name for name in stamps if name.endswith((".py", ".pto", ".npy", ".yaml")))
            self.crashed += point.status == "crash"
            if self._file and point.status not in ("crash", "input"):  # those may go better next time
                folder = Path(self._file.name).resolve().parent
                new = {os.path.relpath(n, folder): s for n, s in stamps.items() if self._stamps.get(n, 0) != s}
                self._stamps |= stamps
                print(f"\n{json.dumps([keys[missing[index]], asdict(point), new])}", file=self._file, flush=True)
            yield missing[index], point

    def _require_unchanged(self, more: Iterable[str]) -> None:
        """Each trial reads its files afresh, so an edit would mix the points of two programs."""
        self._sources |= {name: stamp(name) for name in more if name not in self._sources}
        for name, was in self._sources.items():
            if stamp(name) != was:
                raise error("input", f"'{name}' changed while the points were running, so they do not agree. Run again")


@contextmanager
def open_journal(pool: Pool, path: Path, work: object) -> Iterator[Journal]:
    """The journal of `work`, at `path` unless another's is there. It is removed once no point is left to resume."""
    name = _digest(work)
    header, aside = f"npusim journal {name}\n", path.with_suffix(f".{name[:8]}.journal")
    with write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        if aside.exists() or (path.exists() and not path.read_bytes().startswith(header.encode())):
            path = aside
        if not path.exists():
            path.write_bytes(header.encode())
        file = path.open("a+", encoding="ascii", errors="replace", newline="")
    done = False
    try:
        yield (journal := Journal(pool, file))
        done = not journal.crashed
        if journal.resumed:
            print(f"Resumed: {journal.resumed:,} finished points came from {path}.", file=sys.stderr)
    finally:
        empty = file.seek(0, os.SEEK_END) <= len(header)
        file.close()
        if done or empty:
            path.unlink(missing_ok=True)
        else:
            print(f"Finished points are kept in {path}. Run the same command again to resume.", file=sys.stderr)


def _key(trial: Trial) -> str:
    document, original = trial.document, trial.original and trial.original.data
    how = getattr(trial.simulate, "__qualname__", None)
    return _digest([_own_files(), document.folder, document.data, trial.timing_only, trial.cutoff, original, how])


@cache
def _own_files() -> str:
    return _digest([__version__, *map(stamp, sorted([*_PACKAGE.rglob("*.py"), *CONFIGS.glob("*.yaml")]))])


def _digest(facts: object) -> str:
    return sha256(json.dumps(plain(facts)).encode()).hexdigest()[:32]


def _run_alone(trial: Trial) -> tuple[Point, Stamps]:
    return run_trial(trial), {}


def _run_noting_files(trial: Trial) -> tuple[Point, Stamps]:
    with watch_reads() as stamps:
        files_of(trial.document)  # opens the headers too, which a compiler reads unwatched
        return run_trial(trial), stamps
