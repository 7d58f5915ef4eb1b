"""The faults that the checks find: each counted over its repeats, and worded once with its bytes, lines and fix."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from npusim.checks.shadow import READ, SPOIL, WRITE, Access, StaleRead
from npusim.errors import Diagnostic, Kind, Site, Spot
from npusim.hardware.model import Hardware
from npusim.isa.cells import Cells, run_starts
from npusim.isa.instruction import Instruction
from npusim.isa.program import NEVER, CoreId, Launch, list_cores
from npusim.isa.scalar import Store
from npusim.isa.sync import SetFlag, Signal, Wait, WaitFlag, has_flags
from npusim.isa.views import Tensor, View

Severity = Literal["error", "warning"]
MOST_REPORTED = 50


class Text(NamedTuple):
    """A fault in words: a title and the lines under it."""

    kind: Kind
    lines: list[str]
    where: list[Site | None]
    spots: tuple[Spot, ...] = ()


@dataclass
class _Fault:
    severity: Severity
    describe: Callable[[], Text]
    count: int = 0
    cores: dict[CoreId, None] = field(default_factory=dict)

    def diagnostic(self) -> Diagnostic:
        kind, lines, where, spots = self.describe()
        if self.count > 1:
            lines.append(f"This happens {self.count:,} times, on {list_cores(sorted(self.cores))}.")
        places = tuple(dict.fromkeys(str(site) for site in where if site))
        return Diagnostic(kind, "\n  ".join(lines), places, self.severity, self.count, spots)


class Findings:
    """Faults by their severity and a key, which is the same for all iterations and cores."""

    def __init__(self) -> None:
        self._faults: dict[Hashable, _Fault] = {}

    def add(
        self,
        key: Hashable,
        severity: Severity,
        describe: Callable[[], Text],
        cores: Iterable[CoreId] = (),
        count: int = 1,
    ) -> None:
        if (key, severity) not in self._faults:
            self._faults[key, severity] = _Fault(severity, describe)
        fault = self._faults[key, severity]
        fault.count += count
        fault.cores.update(dict.fromkeys(cores))

    @property
    def has_errors(self) -> bool:
        return any(fault.severity == "error" for fault in self._faults.values())

    def counts(self) -> dict[Hashable, int]:
        return {key: fault.count for key, fault in self._faults.items()}

    def diagnostics(self) -> list[Diagnostic]:
        """Errors first. In a file with one line for each instruction every repeat is a fault, so the list is cut."""
        faults = sorted(self._faults.values(), key=lambda fault: fault.severity != "error")
        shown = [fault.diagnostic() for fault in faults[:MOST_REPORTED]]
        if rest := faults[MOST_REPORTED:]:
            message = f"{len(rest):,} more not shown. Mend those above, and run again."
            count = sum(fault.count for fault in rest)
            shown.append(Diagnostic(rest[0].describe().kind, message, (), rest[0].severity, count))
        return shown


Row = tuple[CoreId, int, str]
"""An instruction, by core and position, and what to say of it."""

_DOES = {READ: "reads them", WRITE: "writes them", SPOIL: "pads them with rubbish"}
_MAY_BE = {READ: "reading them", WRITE: "writing them", SPOIL: "padding them with rubbish"}


def unwritten_output(tensor: Tensor, cells: Cells, missing: list[int]) -> Text:
    whole = len(missing) == len(cells.of[tensor.view])
    title = f"output {tensor.name} is " + ("never written" if whole else "left partly unwritten")
    detail = f"Nothing writes {bytes_of_cells(tensor.view, cells, missing)}, so they hold whatever was there before."
    return Text("uninitialised", [title, detail, "Write them, or give the tensor initial values."], [tensor.site])


def spare_bytes(chip: Hardware, tensor: Tensor) -> Text:
    space, size = tensor.space.upper(), chip.buffers[tensor.space]  # type: ignore[index]
    title = f"tensor {tensor.name} reaches {space} byte {tensor.addr + tensor.nbytes - 1:,}, past the first {size:,}"
    advice = f"The vendor's compiler keeps the rest of {space} for itself, unless its options release it."
    return Text("capacity", [title, advice], [tensor.site])


class Messages:
    """The messages for the faults of one launch. In a chain they name its step."""

    def __init__(self, launch: Launch, in_chain: bool) -> None:
        self._launch, self._in_chain = launch, in_chain

    def text(self, kind: Kind, title: str, rows: list[Row], *advice: str) -> Text:
        """A title, a line for each instruction with its place, pipe and iteration, and the advice."""
        streams, several_cores = self._launch.streams, len({core for core, _, _ in rows}) > 1
        instructions = [self._launch.at(core, position) for core, position, _ in rows]
        site_width, op_width = (
            max(len(str(i.site)) for i in instructions),
            max(len(i.name) for i in instructions),
        )
        cores = " and ".join(dict.fromkeys(str(core) for core, _, _ in rows))
        step = f", in {self._launch.name}" if self._in_chain else ""
        lines = [f"{title}, {'cores' if several_cores else 'core'} {cores}{step}"]
        for instruction, (core, position, says) in zip(instructions, rows, strict=True):
            pipe = instruction.pipe.upper() + f" of {core}" * several_cores
            iteration = self._launch.describe_iteration(streams[core], position)
            callers = f" (called from {', '.join(map(str, instruction.callers))})" if instruction.callers else ""
            head = f"{instruction.site!s:{site_width}}  {instruction.name:{op_width}}"
            lines.append(f"{head}  {pipe} {says}{iteration}{callers}")
        spots = tuple(Spot(self._launch.name, str(core), int(position)) for core, position, _ in rows)
        return Text(kind, [*lines, *advice], [instruction.site for instruction in instructions], spots)

    def race(self, earlier: Access, later: Access) -> Text:
        atomic = "them atomically ({})"
        does = _DOES.get(later.use.mode) or f"updates {atomic.format(later.use.mode)}"
        may_be = _MAY_BE.get(earlier.use.mode) or f"updating {atomic.format(earlier.use.mode)}"
        still = "still " if earlier.core == later.core else ""
        rows = [(*later[:2], does), (*earlier[:2], f"may {still}be {may_be}")]
        fix = RaceFix(self._launch, earlier, later)
        return self.text("race", f"race on {_subject(later, earlier)}", rows, *fix.lines())

    def never_written(self, stale: StaleRead, cells: Cells) -> Text:
        read, view = stale.read, stale.read.use.view
        title = f"uninitialised read of {bytes_of_cells(view, cells, stale.cells)} (tensor {view.tensor.name})"
        if read.use.mode == READ:
            says, mend = "reads them", "Write them first, or read only the part that holds values"
        else:
            says, mend = f"updates them atomically ({read.use.mode})", "Give them a starting value first"
        return self.text("uninitialised", title, [(*read[:2], says)], f"Nothing has written them. {mend}.")

    def spare_lanes(self, read: Access) -> Text:
        title = f"spare lanes of tensor {read.use.view.tensor.name} are uninitialised"
        if self._launch.rules.whole_blocks:
            advice = "They reach GM as padding. If those bytes are read as results, write them first."
            return self.text("uninitialised", title, [(*read[:2], "reads them")], advice)
        rows = [(*read[:2], "computes on them")]
        advice = "Those results are never used. To save the work, slice the operands to the part that holds values."
        return self.text("uninitialised", title, rows, advice)

    def spoilt(self, read: Access, writer: Access) -> Text:
        rows = [(*read[:2], "reads them"), (*writer[:2], "padded them with rubbish")]
        advice = "A load fills its last 32-byte block. Give that copy a pad value, or read only what it loaded."
        return self.text("uninitialised", f"uninitialised read of {_subject(read, writer)}", rows, advice)

    def overlap(self, read: Access, writer: Access, overwritten: bool) -> Text:
        mine, other = read.use.view.tensor.name, writer.use.view.tensor.name
        rows = [(*read[:2], f"reads them as {mine}"), (*writer[:2], f"wrote them last, as {other}")]
        if overwritten:
            advice = (
                f"The values of {mine} are lost. Move one of the tensors, or finish with {mine} before writing {other}."
            )
        else:
            advice = f"Nothing has written them as {mine}. To see {other} in another shape or type, take a view of it."
        title = f"tensors {mine} and {other} overlap on {common_bytes([read.use.view, writer.use.view])}"
        return self.text("uninitialised", title, rows, advice)


def _subject(one: Access, other: Access) -> str:
    views = [one.use.view, other.use.view]
    names = list(dict.fromkeys(view.tensor.name for view in views))
    return f"{common_bytes(views)} (tensor{'s' * (len(names) > 1)} {' and '.join(names)})"


def common_bytes(views: Sequence[View], without: Iterable[View] = ()) -> str:
    """The bytes that are in all of `views` and in none of `without`, as in `UB bytes 0..8191`."""
    groups = [[view] for view in views] + [list(without)]
    starts = [[run_starts(view) for view in group] for group in groups]
    ends = [
        [at + view.pattern.width for at, view in zip(*pair, strict=True)] for pair in zip(starts, groups, strict=True)
    ]
    edges = np.unique(np.concatenate([at for group in (*starts, *ends) for at in group]))

    def covered(number: int) -> np.ndarray:
        opened, closed = (np.sort(np.concatenate([[], *side[number]])) for side in (starts, ends))
        return np.searchsorted(opened, edges[:-1], "right") > np.searchsorted(closed, edges[:-1], "right")

    pieces = np.flatnonzero(np.logical_and.reduce([*map(covered, range(len(views))), ~covered(-1)]))
    first, end, count = int(edges[pieces[0]]), int(edges[pieces[-1] + 1]), int(np.diff(edges)[pieces].sum())
    span = f"{views[0].space.upper()} bytes {first}..{end - 1}"
    return span if count == end - first else f"{count:,} of {span}"


def bytes_of_cells(view: View, cells: Cells, unwritten: Iterable[int]) -> str:
    """The bytes of a view that were never written: what is left without the views that hold no such cell."""
    missing = set(unwritten)
    others = set(cells.of[view]) - missing
    covering = (v for v, has in cells.of.items() if not others.isdisjoint(has) and missing.isdisjoint(has))
    return common_bytes([view], covering)


def line_of(site: Site, beside: Site) -> str:
    return f"line {site.line}" if site.line and site.file == beside.file else str(site)


class RaceFix:
    """How to make `earlier` complete before `later`. Often the flag is there, a line too early or on other pipes."""

    def __init__(self, launch: Launch, earlier: Access, later: Access) -> None:
        self._launch, self._streams, self._links = launch, launch.streams, launch.links.local[later.core]
        self._earlier, self._later, self._core = earlier, later, later.core
        self._first, self._second = first, second = earlier.use.instruction, later.use.instruction
        self._after, self._before = line_of(first.site, second.site), line_of(second.site, first.site)

    def lines(self) -> list[str]:
        source, target = self._first.pipe.upper(), self._second.pipe.upper()
        if self._earlier.core != self._core:
            return [f"Nothing orders {self._earlier.core} and {self._core}. {self._between_cores()}."]
        if source == target:
            advice = f"{source} can overlap its own instructions. Add barrier({source}) before {self._before}"
            by_compiler = self._first.pipe in self._launch.rules.compiler_barriers
            return [advice + (", as the vendor's compiler would." if by_compiler else ".")]
        unordered = f"Nothing orders {source} before {target}"
        if isinstance(self._first, Store) and self._first.gm:
            return [f"{unordered}. Add clean_cache() after {self._after}, which also writes the value back to GM."]
        if not has_flags(self._launch.hardware, self._core.kind, self._first.pipe, self._second.pipe):
            return [f"{unordered}, and no flag joins them. Add barrier(ALL) before {self._before}."]
        if mend := self._misplaced_flag():
            return [f"{unordered}. {mend}."]
        add = f"Add set_flag({source}, {target}) after {self._after} and wait_flag before {self._before}"
        return [f"{unordered}. {add}.", *self._priming(), *self._other_pipes()]

    def _line(self, instruction: Instruction) -> str:
        return line_of(instruction.site, self._second.site)

    def _iteration(self, position: int) -> tuple[int, int]:
        return self._launch.iteration(self._streams[self._core], position)

    def _beside(self, access: Access, step: int) -> Iterator[tuple[int, Instruction]]:
        """The sync instructions that follow an access, or precede it, as far as the work of another pipe."""
        for position in range(access.position + step, len(self._streams[access.core]) if step > 0 else -1, step):
            instruction = self._launch.at(access.core, position)
            if instruction.is_sync:
                yield position, instruction
            elif instruction.pipe != access.use.instruction.pipe:
                return

    def _misplaced_flag(self) -> str | None:
        pipes, partner = (self._first.pipe, self._second.pipe), self._links.partner
        first, second = self._earlier.position, self._later.position
        for at, flag in self._beside(self._earlier, 1):
            if isinstance(flag, SetFlag) and flag.flag[:2] == pipes and at < second and not self._is_awaited(flag):
                wait = f"wait_flag({flag.source.upper()}, {flag.target.upper()}, {flag.id})"
                return f"No wait takes the {flag.name} at {self._line(flag)}. Add {wait} before {self._before}"
        for at, flag in self._beside(self._earlier, -1):
            taken_in_time = NEVER != partner[at] < second
            if isinstance(flag, SetFlag) and flag.flag[:2] == pipes and taken_in_time and self._in_step(at, first):
                return f"The {flag.name} at {self._line(flag)} comes too early. Move it after {self._after}"
        for at, flag in self._beside(self._later, 1):
            set_in_time = partner[at] > first
            if isinstance(flag, WaitFlag) and flag.flag[:2] == pipes and set_in_time and self._in_step(at, second):
                return f"The {flag.name} at {self._line(flag)} comes too late. Move it before {self._before}"
        return None

    def _is_awaited(self, flag: SetFlag) -> bool:
        return len(self._links.waits[flag.flag]) > 0

    def _in_step(self, position: int, other: int) -> bool:
        return self._iteration(position) == self._iteration(other)

    def _priming(self) -> Iterator[str]:
        """Round a loop the new wait runs before the new set, and would hang."""
        (set_in, sets), (wait_in, waits) = map(self._iteration, (self._earlier.position, self._later.position))
        if wait_in > set_in and sets == waits:
            slots = wait_in - set_in
            flags = "the flag" if slots == 1 else f"one id for each of the {slots} buffers"
            yield f"The wait belongs to a later iteration, so also set {flags} before the loop, and wait after it."

    def _other_pipes(self) -> Iterator[str]:
        """A flag that stands alone between the two lines was probably meant for them."""
        first, second = self._earlier.position, self._later.position
        if second - first == 3 and self._links.partner[first + 1] == first + 2:
            flag = self._launch.at(self._core, first + 1)
            if isinstance(flag, SetFlag):
                order = f"{flag.source.upper()} before {flag.target.upper()}"
                yield f"The flag at {self._line(flag)} orders {order} instead."

    def _between_cores(self) -> str:
        earlier, later, chip = self._earlier, self._later, self._launch.hardware
        if self._first.site == self._second.site and READ not in (earlier.use.mode, later.use.mode):
            return "Give each core its own bytes, or combine them with atomics of one kind"
        signals = [found for _, found in self._beside(earlier, 1) if isinstance(found, Signal)]
        waits = [found for _, found in self._beside(later, -1) if isinstance(found, Wait)]
        for signal, wait in ((s, w) for s in signals for w in waits if s.id == w.id):
            if signal.pipe != self._first.pipe:
                cause = f"The signal at {self._line(signal)} follows only the work of {signal.pipe.upper()}"
                return f"{cause}. Give it the pipe {self._first.pipe.upper()}"
            if wait.pipe not in ("s", self._second.pipe):
                cause = f"The wait at {self._line(wait)} holds only {wait.pipe.upper()}"
                return f"{cause}. Give it the pipe {self._second.pipe.upper()}"
        if earlier.core.kind != later.core.kind and earlier.core.group(chip) == later.core.group(chip):
            return "Add a signal after the one that must come first and a wait before the other"
        return "Add sync_all between them, or give each core its own bytes"
