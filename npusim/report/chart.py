"""The data behind the HTML report's timeline, which `page.js` draws.

A track is one core in one launch, with its lanes' bars and its tensors' lives. A view is a choice of tracks.
Long columns of numbers go into one compressed array, and the rest refers to them by `[offset, count]`.
"""

import json
import zlib
from base64 import b64encode
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from npusim.analysis import delays, metrics
from npusim.errors import Spot
from npusim.isa.instruction import Instruction
from npusim.isa.program import NEVER, CoreId
from npusim.report.lanes import FLOW_ORDER, PIPE_COLOURS, Lane, last_core, launch_lanes, with_group
from npusim.report.markup import Html, Places, without_folders
from npusim.timing import Timing

MOST_INSTRUCTIONS = 500_000
"""A view with more shows the start of the run, and says so."""
_FOR_OTHER_CORES = 40_000
"""Views of the other cores are added while they hold fewer instructions than this in all."""
_SLOWED = ("shared bandwidth", "bank conflict")

_Track = tuple[int, CoreId]


class Chart:
    """`stuck` are the instructions that wait for ever. The page opens on the first of the `views`."""

    def __init__(self, timing: Timing, places: Places, stuck: Collection[Spot] = ()) -> None:
        self._timing, self._places, self._stuck = timing, places, set(stuck)
        self._cores = {(t.launch.name, str(core)): (n, core) for n, t in enumerate(timing.launches) for core in t.cores}
        self.views: dict[tuple[_Track, ...], str] = {}
        self._marks: list[dict[str, Any]] = []
        self._columns: list[np.ndarray] = []
        self._length = 0
        self._kinds: dict[tuple[Any, ...], tuple[int, dict[str, Any]]] = {}

    def mark(self, spots: Sequence[Spot], words: str, severity: str) -> int | None:
        """Mark a fault's instructions, in a view of their cores. Returns the number by which the page shows it."""
        found = [(self._cores[spot[:2]], spot.position) for spot in spots if spot[:2] in self._cores]
        if not found:
            return None
        steps = {step for (step, _), _ in found}
        others = [(step, last_core(launch)) for step, launch in enumerate(self._timing.launches) if step not in steps]
        tracks = self._with_groups([*(track for track, _ in found), *others])
        names = " and ".join(dict.fromkeys(str(core) for (_, core), _ in found))
        boxes = []
        for (step, core), position in found:
            launch = self._timing.launches[step]
            start, end = launch.cores[core].issued[position], launch.cores[core].end[position]
            start = start if launch.cores[core].start[position] == end else launch.cores[core].start[position]
            pipe = launch.launch.at(core, position).pipe
            boxes.append({"step": step, "core": str(core), "pipe": pipe, "start": start, "end": end})
        self._marks.append({"words": words, "severity": severity, "view": self._view(tracks, names), "boxes": boxes})
        return len(self._marks) - 1

    def add_cores(self) -> bool:
        """The core that ends last in each launch, and then the others. Returns whether all found room."""
        launches, room = self._timing.launches, _FOR_OTHER_CORES
        last = [(step, last_core(launch)) for step, launch in enumerate(launches) if not self._stuck]
        if last:
            name = "each step's last core" if len(launches) > 1 else f"{last[0][1]}, which ends last"
            self._view(self._with_groups(last), name)
        cores = sorted({core for launch in launches for core in launch.cores})
        for group in dict.fromkeys(tuple(with_group(core, cores, self._timing.program.hardware)) for core in cores):
            tracks = {(step, core) for step, launch in enumerate(launches) for core in group if core in launch.cores}
            room -= self._size(tracks)
            if room < 0:
                return False
            self._view(tracks, ", ".join(map(str, group)))
        return True

    def data(self) -> Html:
        """As JSON that can stand inside a script element."""
        total, ends = self._timing.cycles, dict[_Track, float]()
        work = total - metrics.first_issue(self._timing.launches[0])
        untils = [total - work * max(0, 1 - MOST_INSTRUCTIONS / max(1, self._size(tracks))) for tracks in self.views]
        for tracks, until in zip(self.views, untils, strict=True):
            ends |= {track: max(until, ends.get(track, 0)) for track in tracks}
        numbers = {track: number for number, track in enumerate(ends)}
        data = {
            "cycles": total,
            "pipes": {pipe: PIPE_COLOURS[pipe] for pipe in FLOW_ORDER},
            "slowed": _SLOWED,
            "steps": [
                {"name": t.launch.name, "begin": t.begin, "work": metrics.first_issue(t), "end": t.begin + t.cycles}
                for t in self._timing.launches
            ],
            "tracks": [self._track(*track, until) for track, until in ends.items()],
            "views": [
                {"tracks": [numbers[track] for track in tracks], "until": until}
                for tracks, until in zip(self.views, untils, strict=True)
            ],
            "marks": self._marks,
            "kinds": [kind for _, kind in self._kinds.values()],
        }
        numbers_packed = zlib.compress(np.concatenate([[], *self._columns]).astype("<f8").tobytes(), 3)
        text = json.dumps(_cleaned(data) | {"numbers": b64encode(numbers_packed).decode()}, separators=(",", ":"))
        return Html(text.replace("<", "\\u003c"))

    def _with_groups(self, tracks: list[_Track]) -> set[_Track]:
        launches, chip = self._timing.launches, self._timing.program.hardware
        return {(step, other) for step, core in tracks for other in with_group(core, launches[step].cores, chip)}

    def _size(self, tracks: Collection[_Track]) -> int:
        return sum(len(self._timing.launches[step].launch.streams[core]) for step, core in tracks)

    def _view(self, tracks: Collection[_Track], name: str) -> int:
        self.views.setdefault(key := tuple(sorted(tracks)), name)
        return list(self.views).index(key)

    def _packed(self, start: np.ndarray, end: np.ndarray, *others: np.ndarray) -> list[int]:
        """Columns of the gaps and the lengths, which repeat and so compress well, and then the others."""
        self._columns += [start - np.concatenate([[0], end])[:-1], end - start, *others]
        offset, self._length = self._length, self._length + len(start) * (2 + len(others))
        return [offset, len(start)]

    def _track(self, step: int, core: CoreId, until: float) -> dict[str, Any]:
        launch, lanes, buffers = self._timing.launches[step], {}, {}
        if len(launch.launch.streams[core]) and launch.begin <= until:
            waits = delays.waits(launch, core)
            for lane in launch_lanes(launch, core):
                columns = lane.start, lane.end, *self._causes(step, lane, waits)
                lanes[lane.pipe] = self._packed(*(column[lane.start < until] for column in columns))
            for box in (box for mark in self._marks for box in mark["boxes"]):
                if (box["step"], box["core"]) == (step, str(core)):  # a pipe that only sets flags has no bars
                    lanes.setdefault(box["pipe"], [0, 0])
            for space, lives in metrics.buffer_lives(launch, core).items():
                tensors = [
                    {"name": tensor.name, "address": int(tensor.addr), "bytes": int(tensor.nbytes)}
                    | {"type": f"{list(tensor.shape)} {tensor.dtype}", "lives": self._packed(*s[s[:, 0] < until].T)}
                    for tensor, s in sorted(lives.spans.items(), key=lambda item: item[0].addr)
                ]
                size = launch.launch.hardware.buffers[space]  # type: ignore[index]
                buffers[space] = {"tensors": tensors, "size": size, "peak": lives.peak}
        return {"step": step, "core": str(core), "kind": core.kind, "lanes": lanes, "buffers": buffers}

    def _causes(self, step: int, lane: Lane, waits: delays.Waits) -> list[np.ndarray]:
        """For each bar, the number of its kind, and the cycles that each of `_SLOWED` added to it."""
        launch = self._timing.launches[step].launch
        stalls = np.flatnonzero(~lane.busy & ~lane.issuing)
        at = np.searchsorted(waits.positions, lane.position[stalls])
        behind, slowed = np.full(len(lane.busy), NEVER), np.zeros((len(_SLOWED), len(lane.busy)))
        behind[stalls], slowed[:, stalls] = waits.behind[at], [waits.slowed[cause][at] for cause in _SLOWED]
        stuck = {spot.position for spot in self._stuck if spot[:2] == (launch.name, str(lane.core))}
        ops, kinds = launch.streams[lane.core].ops, []
        for position, busy, issuing, awaited in zip(
            *(column.tolist() for column in (lane.position, lane.busy, lane.issuing, behind)), strict=True
        ):
            stall = not busy and not issuing
            sender, for_ever = waits.senders.get(position) if stall else None, stall and position in stuck
            key = step, ops[position], busy, issuing, NEVER if for_ever else awaited, sender, for_ever
            if key not in self._kinds:
                self._kinds[key] = len(self._kinds), self._kind(*key)
            kinds.append(self._kinds[key][0])
        return [np.array(kinds), *slowed]

    def _kind(
        self, step: int, op: int, busy: bool, issuing: bool, awaited: int, sender: CoreId | None, for_ever: bool
    ) -> dict[str, Any]:
        """What is the same for all the bars of one instruction with one cause."""
        table = self._timing.launches[step].launch.instructions
        each = table[op]
        kind: dict[str, Any] = {"busy": busy, "lines": self._lines(each), "name": each.name}
        if busy:
            return kind | {"does": "issuing " * issuing + _in_words(each)}
        cause = "full queue" if issuing else delays.cause_of(each)
        kind |= {"does": f"{cause} ({delays.waits_at(cause, each)})", "name": cause, "forEver": for_ever}
        if awaited != NEVER:
            does = f"{_in_words(table[awaited])}, on {sender or table[awaited].pipe.upper()}"
            kind["awaited"] = {"does": does, "lines": self._lines(table[awaited])}
        return kind

    def _lines(self, instruction: Instruction) -> list[tuple[str, str]]:
        sites = instruction.site, *instruction.callers
        return [(self._places.anchor(site), self._places.label(site)) for site in sites if site.file]


def _in_words(instruction: Instruction) -> str:
    """As `add c ← a, b`."""
    written, read = (
        ", ".join(dict.fromkeys(view.tensor.name for view in views))
        for views in (instruction.writes, instruction.reads)
    )
    return f"{instruction.name} {' ← '.join(filter(None, (written, read)))}".strip()


def _cleaned(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _cleaned(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_cleaned, value))
    return without_folders(value) if isinstance(value, str) else value
