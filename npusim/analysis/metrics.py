"""Figures that describe how well a run uses the chip."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from npusim.analysis.delays import pipe_users
from npusim.errors import Site
from npusim.isa.cells import Cells
from npusim.isa.cube import Mmad
from npusim.isa.instruction import SPACES_OF
from npusim.isa.program import CoreId
from npusim.isa.transfer import Transfer
from npusim.isa.vector import VectorInstruction
from npusim.isa.views import Tensor
from npusim.runner.record import Record, executed
from npusim.timing import LaunchTiming, Timing


def _share(part: float, whole: float) -> float | None:
    return part / whole if whole else None


def cube_use(timing: Timing) -> float | None:
    """The share of the Cube's multiply-adds that are not padding."""
    chip = timing.program.hardware
    products = [(each, count) for each, count in executed(timing) if isinstance(each, Mmad)]
    useful = sum(count * each.macs / (chip.cube.m * chip.cube.n * each.k_per_cycle(chip)) for each, count in products)
    return _share(useful, sum(count * each.steps(chip) for each, count in products))


def lane_use(timing: Timing) -> float | None:
    """The share of the vector unit's lanes, over all repeats, that hold an element."""
    chip = timing.program.hardware
    runs = [(n * i.repeats(chip), i.lanes_used(chip)) for i, n in executed(timing) if isinstance(i, VectorInstruction)]
    return _share(sum(repeats * used for repeats, used in runs), sum(repeats for repeats, _ in runs))


def path_use(timing: Timing, pipe: str) -> float | None:
    """The share of the busy time of a pipe to or from GM, such as `cube.mte2`, that its bytes need at the best rate.

    That is their path's own, or an even share of what all the cores can have, if that is less.
    """
    chip, (kind, _, unit) = timing.program.hardware, pipe.partition(".")
    shared = chip.bytes_per_cycle(chip.memory.l2_gbps if chip.memory.l2_size else chip.memory.hbm_gbps)
    needed = busy = 0.0
    for launch in timing.launches:
        sizes, rates = np.zeros(len(launch.costs)), np.ones(len(launch.costs))
        for op, each in enumerate(launch.launch.instructions):
            if isinstance(each, Transfer) and each.pipe == unit:
                sizes[op], rates[op] = each.nbytes, each.path(chip).bytes_per_cycle
        users = {core: s.ids for core, s in launch.launch.streams.items() if core.kind == kind and sizes[s.ids].any()}
        for core, ids in users.items():
            needed += (sizes[ids] / np.minimum(rates[ids], shared / len(users))).sum()
            busy += launch.core_pipes(core)[unit][0]
    return _share(needed, busy)


def l2_hit_rate(timing: Timing) -> float | None:
    """The share of the bytes read from GM that L2 held."""
    program = timing.program
    if not program.hardware.memory.l2_size:
        return None
    hit = total = 0.0
    for launch in timing.launches:
        table = launch.launch.instructions
        read = np.array([i.nbytes if isinstance(i, Transfer) and i.src.space == "gm" else 0 for i in table])
        for core, stream in launch.launch.streams.items():
            sizes = read[stream.ids[launch.launch.gm_positions(stream)]]
            hit, total = hit + launch.cores[core].hit_bytes[sizes > 0].sum(), total + sizes.sum()
    return _share(float(hit), float(total))


def balance(timing: Timing) -> float | None:
    """The mean time that the launched cores work, over the longest. Waiting at a barrier for others is not work."""
    mean = longest = 0.0
    for launch in timing.launches:
        lead = next(iter(launch.cores)).kind
        spans = [_working_time(launch, core) for core in launch.cores if core.kind == lead]
        mean, longest = mean + sum(spans) / len(spans), longest + max(spans)
    return _share(mean, longest)


def _working_time(launch: LaunchTiming, core: CoreId) -> float:
    times = launch.cores[core]
    barriers = [at for at, meeting in launch.links.meetings[core].items() if meeting.flag is None]
    drained = np.maximum.accumulate(np.concatenate([[times.begin], times.end]))
    waiting = times.end[barriers] - np.maximum(times.start[barriers], drained[barriers])
    return float(times.finish - times.begin - waiting.sum())


def first_issue(launch: LaunchTiming) -> float:
    """When the launch itself is over, and the cores start."""
    return next(iter(launch.cores.values())).begin


def cores_at_work(timing: LaunchTiming) -> tuple[int, int]:
    """How many cores have any work, and how many are launched. In a mixed launch, of the cube cores."""
    launch = timing.launch
    lead = next(iter(launch.streams)).kind
    working = [bool(timing.is_work[stream.ids].any()) for core, stream in launch.streams.items() if core.kind == lead]
    return sum(working), len(working)


class Roofline(NamedTuple):
    """The cycles that the whole chip needs at its peak rates for each kind of work. The largest is the roof."""

    cube: float
    vector: float
    hbm: float
    l2: float

    @property
    def roof(self) -> tuple[str, float]:
        return max(self._asdict().items(), key=lambda item: item[1])


def roofline(record: Record) -> Roofline:
    chip, moved = record.hardware, record.traffic
    at_peak = {name: record.cycles * rate.achieved / rate.peak for name, rate in record.rates.items() if rate.peak}
    through_l2 = sum(size for path, size in moved.items() if "gm" in path.split("_to_"))
    return Roofline(
        at_peak.get("cube", 0.0),
        at_peak.get("vector", 0.0),
        (moved["hbm_read"] + moved["hbm_write"]) / chip.bytes_per_cycle(chip.memory.hbm_gbps),
        through_l2 / chip.bytes_per_cycle(chip.memory.l2_gbps),
    )


def regions(timing: Timing) -> dict[str, float]:
    """For each named region, the cycles in which any of its work is in flight: a mean over the cores that have any."""
    spans: dict[str, dict[CoreId, float]] = defaultdict(lambda: defaultdict(float))
    for launch in timing.launches:
        named = [None if each.is_sync else each.region for each in launch.launch.instructions]
        for name in dict.fromkeys(filter(None, named)):
            inside = np.array([region == name for region in named])
            for core, times in launch.cores.items():
                at = np.flatnonzero(inside[launch.launch.streams[core].ids])
                if len(at):
                    at = at[np.argsort(times.start[at], kind="stable")]
                    covered = np.concatenate([[0], np.maximum.accumulate(times.end[at])[:-1]])
                    spans[name][core] += np.maximum(0, times.end[at] - np.maximum(times.start[at], covered)).sum()
    return {name: float(np.mean(list(cores.values()))) for name, cores in spans.items()}


def line_cycles(timing: Timing) -> dict[tuple[Site, ...], dict[str, np.ndarray]]:
    """For each line, with its callers: the busy and the stalled cycles of each pipe, as a mean over its cores."""
    found: dict[tuple[Site, ...], dict[str, np.ndarray]] = defaultdict(lambda: defaultdict(lambda: np.zeros(2)))
    users = pipe_users(timing)
    for launch in timing.launches:
        table = launch.launch.instructions
        totals = {core.kind: np.zeros((4, len(table))) for core in launch.cores}
        for core, stream in launch.launch.streams.items():
            issuing = launch.issue_cycles[stream.ids] * (launch.cores[core].issued >= 0)
            for row, cycles in enumerate((*launch.spent(core), issuing, launch.queue_stalls(core))):
                totals[core.kind][row] += np.bincount(stream.ids, np.nan_to_num(cycles), len(table))
        for kind, spent in totals.items():
            for op in np.flatnonzero(spent.any(axis=0)).tolist():
                each = table[op]
                for pipe, cycles in ((f"{kind}.{each.pipe}", spent[:2, op]), (f"{kind}.s", spent[2:, op])):
                    found[each.site, *each.callers][pipe] += cycles / users[pipe]
    return found


class BufferLives(NamedTuple):
    """When each tensor of a buffer holds live bytes, as rows of start and end; and the most that are live at once."""

    spans: dict[Tensor, np.ndarray]
    peak: int


def buffer_lives(launch: LaunchTiming, core: CoreId) -> dict[str, BufferLives]:
    """A byte is live from the start of its write, or of its first read if another core wrote it, to its last read."""
    code = launch.launch.addressed
    stream, times = code.streams[core], launch.cores[core]
    used = {op: code.instructions[op] for op in set(stream.ops)}
    own = set(SPACES_OF[core.kind]) - {"gm"}
    cells = Cells(view for each in used.values() for view in (*each.reads, *each.writes) if view.space in own)
    footprints = {
        op: [{cell: view.tensor for view in views for cell in cells.of.get(view, ())} for views in (i.reads, i.writes)]
        for op, i in used.items()
    }
    alive: dict[int, list[float]] = {}
    lives: dict[Tensor, list[list[float]]] = defaultdict(list)
    for op, start, end in zip(stream.ops, times.start.tolist(), times.end.tolist(), strict=True):
        reads, writes = footprints[op] if end >= 0 else ({}, {})
        for cell, tensor in reads.items():
            if cell not in alive:
                lives[tensor].append(alive.setdefault(cell, [start, end, cells.sizes[cell]]))
            elif alive[cell][1] < end:
                alive[cell][1] = end
        for cell in writes.keys() - reads.keys():
            if cell in alive:  # under the unit flag, or in a race, the old value lives on into the write
                alive[cell][1] = max(alive[cell][0], min(alive[cell][1], start))
            alive[cell] = [start, end, cells.sizes[cell]]
            lives[writes[cell]].append(alive[cell])
    found = {}
    for space in dict.fromkeys(tensor.space for tensor in lives):
        arrays = {tensor: np.array(rows) for tensor, rows in lives.items() if tensor.space == space}
        start, end, size = np.concatenate(list(arrays.values())).T
        edges = np.unique([start, end], return_inverse=True)[1].ravel()
        peak = np.cumsum(np.bincount(edges, np.concatenate([size, -size]))).max()
        found[space] = BufferLives({tensor: _joined(rows[:, :2]) for tensor, rows in arrays.items()}, int(peak))
    return found


def _joined(spans: np.ndarray) -> np.ndarray:
    """The same times, in spans that do not overlap."""
    start, end = spans[np.argsort(spans[:, 0])].T
    firsts = np.flatnonzero(np.concatenate([[True], start[1:] >= np.maximum.accumulate(end)[:-1]]))
    return np.column_stack([start[firsts], np.maximum.reduceat(end, firsts)])
