"""An estimate of a launch's cycles from counts alone, which ranks hundreds of settings in the time of one trace.

It prices each kind of instruction as the simulator does. What it leaves out is their order: pipes overlap as far as
their buffers allow, and the load on L2 and HBM is even.
"""

from dataclasses import dataclass
from math import ceil
from typing import Any

from npusim.dtypes import BLOCK
from npusim.hardware.model import Hardware
from npusim.isa.layouts import FRACTAL, Pattern, ceil_div, round_up
from npusim.isa.transfer import MAX_MATRIX_PITCH
from npusim.timing.engine import start_cycles
from npusim.timing.memory import CacheState, Route, route_of_bursts, straddling

_IMPERFECT_OVERLAP = 1 / 16
"""The share of the other pipes' time that shows, though the busiest should hide it."""
_ROUNDS_TO_SETTLE = 3
_FLAGS_EACH = 3
"""The sets and waits that are issued with an instruction, on average."""


@dataclass(eq=False, slots=True)
class Activity:
    """One kind of instruction. A task runs it `times`, and the next stage starts once `batch` of those are done."""

    pipe: str
    hold: float
    latency: float
    times: float
    batch: float
    route: Route | None = None
    traffic: float = 0  # bytes of the whole launch, as L2 feels them
    distinct: float = 0  # those of them that may have to come from HBM
    weight: bool = False
    sharers: float = 1  # cores that ask for the same bytes at the same moment
    lead: float = 1  # the misses of the core that runs ahead of those it shares with, over the mean


class Sketch:
    """What a launch does, in counts: loops whose tasks the cores share, and what one task copies and computes.

    Start a `loop`, and then name its work. `cores` are those that may be launched, counted as the hook's `cores` is.
    Under `mixed` units, work in UB is what each vector core does for one task of its cube core.
    """

    def __init__(self, chip: Hardware, cores: int, units: str = "vector") -> None:
        self.chip, self._available, self._units = chip, cores, units
        self._lanes = chip.vector_cores_per_cube if units == "mixed" else 0
        self.cores = 1
        """How many of them have work."""
        self.instructions = 0.0
        """Roughly, in the whole launch, without flags."""
        self._loops: list[_TaskLoop] = []

    def loop(self, tasks: float, rounds: float | None = None, cores: int | None = None) -> None:
        """Start a loop, which waits for the last. The busiest of its `cores` runs `rounds` of the tasks."""
        cores = min(cores or ceil(tasks), self._available)
        self.cores = max(self.cores, cores)
        self._loops.append(_TaskLoop(self.chip, tasks, cores, ceil(tasks / cores) if rounds is None else rounds))

    def copy(
        self,
        source: str,
        target: str,
        width: int,
        rows: float = 1,
        *,
        pitch: int = 0,
        times: float = 1,
        batch: float = 1,
        distinct: float | None = None,
        weight: bool = False,
        sharers: float = 1,
        staggered: float = 1,
        fractals: bool = False,
        elements: float = 0,
    ) -> Activity:
        """Copy `rows` of `width` bytes, which lie `pitch` apart in GM, `times` in each task.

        Of a load: `distinct` is the bytes that the launch reads for the first time, by default all of them; `weight`
        is as for `Input`; `sharers` load the same bytes in a round, each a step further on in so many `staggered`
        steps; and `fractals` says that rows become fractals. `elements` is how many leave L0C.
        """
        chip, path, rows = self.chip, self.chip.path(source, target), max(1, round(rows))
        if path is None:  # tracing says what the chip lacks
            return self._add("s", 0, 0, times, batch)
        pipe, rate = path.pipe + "v" * (self._lanes > 0 and "ub" in (source, target)), chip.fixpipe.elements_per_cycle
        cycle = chip.memory_cycle if "gm" in (source, target) else 1
        data = max(width * rows / path.bytes_per_cycle * cycle, elements / rate if rate else 0)
        activity = self._add(pipe, path.startup * cycle + data, path.latency * cycle, times, batch)
        if "gm" in (source, target):
            apart = rows > 1 and pitch > 0 and (pitch > width or (width % BLOCK != 0 and not fractals))
            pattern = Pattern(width, ((rows, pitch),)) if apart else Pattern(width * rows, ())
            starts = Pattern(pattern.width, (*pattern.steps, (2, pattern.width)))
            split = 1 + chip.memory.straddle_cost * straddling(starts, 0, chip.memory.line)
            bursts = (width, rows) if fractals else (pattern.width, pattern.runs)
            commands = rows if fractals and pitch > 2 * MAX_MATRIX_PITCH else 1  # at two bytes an element
            write = target == "gm"
            activity.route = route_of_bursts(chip, path, pattern, bursts, activity.hold, write, fractals, commands)
            copies = times * self._loops[-1].tasks * (self._lanes if pipe != path.pipe else 1)
            activity.traffic = width * rows * copies * split
            if source == "gm":
                activity.distinct = activity.traffic if distinct is None else min(activity.traffic, distinct * split)
            activity.weight, activity.sharers = weight, max(1, sharers / staggered)
            activity.lead = max(1, sharers * max(1, staggered - sharers + 1) / staggered)
        return activity

    def mmad(self, m: float, n: float, k: float, dtype: Any, *, times: float = 1, batch: float = 1) -> Activity:
        """A product on the Cube."""
        cube = self.chip.cube
        depth = ceil_div(round_up(ceil(k), FRACTAL), cube.k_per_cycle.get(str(dtype), 1))
        return self._add("m", cube.startup + ceil(m / cube.m) * ceil(n / cube.n) * depth, cube.latency, times, batch)

    def vector(self, nbytes: float, instructions: float = 1, *, times: float = 1, batch: float = 1) -> Activity:
        """A run of vector instructions that each need the last one's result, and pass over `nbytes` in all."""
        chip, unit = self.chip, self.chip.vector
        waits = unit.latency + chip.sync.barrier_cycles if "v" in chip.sync.unordered_pipes else 0
        self.instructions += (instructions - 1) * times * self._loops[-1].tasks * max(1, self._lanes)
        hold = nbytes / unit.bytes_per_repeat + instructions * max(unit.startup + waits, chip.scalar.issue_cycles)
        return self._add("v", hold, unit.latency - waits, times, batch)

    def ring(self, stages: float, *users: Activity, turns: float = 1) -> None:
        """Each of `stages` buffers goes through these in turn, and a task takes a buffer `turns` times."""
        self._loops[-1].rings.append((stages, users, turns))

    def cycles(self, l2: CacheState = "cold") -> float:
        """The estimate, with the launch."""
        barriers = (len(self._loops) - 1) * self.chip.sync.cross_core_cycles * 2
        return self.launch_cycles(l2) + barriers + sum(loop.cycles(l2) for loop in self._loops)

    def sharing_cycles(self) -> float:
        """How long each loop's first loads wait behind other cores that ask for the same bytes."""
        return sum(max(map(loop.sharing, loop.activities), default=0) for loop in self._loops)

    def memory_cycles(self, l2: CacheState = "cold") -> float:
        """What L2 or HBM needs for all the bytes, however many cores ask."""
        return sum(loop.in_memory(loop.missed(l2)) for loop in self._loops)

    def launch_cycles(self, l2: CacheState = "cold") -> float:
        """What passes before the first instruction."""
        return start_cycles(self.chip, self.cores * (1 + self._lanes), mixed=self._lanes > 0, cold=l2 == "cold")

    def _add(self, pipe: str, hold: float, latency: float, times: float, batch: float) -> Activity:
        loop, scalar = self._loops[-1], self.chip.scalar
        self.instructions += times * loop.tasks
        if not pipe.endswith("v"):  # `vector` counts its own issue, and a lane has a Scalar unit to itself
            each = scalar.issue_cycles + scalar.work.get(pipe, 0) + _FLAGS_EACH * scalar.sync_issue_cycles
            loop.issuing += times * each
        loop.activities.append(activity := Activity(pipe, hold, latency, times, min(batch, times)))
        return activity


class _TaskLoop:
    def __init__(self, chip: Hardware, tasks: float, cores: int, rounds: float) -> None:
        self.chip, self.tasks, self.rounds = chip, tasks, rounds
        # The share of the work in a last round that leaves cores idle, which may then be too few to fill the memory.
        self.last_round = max(0, 1 - cores * (rounds - 1) / tasks) if 1 < rounds == int(rounds) else 0
        self.issuing = 0.0  # the Scalar unit's cycles for one task
        self.known: dict[CacheState, float] = {}
        self.activities: list[Activity] = []
        self.rings: list[tuple[float, tuple[Activity, ...], float]] = []

    def cycles(self, l2: CacheState) -> float:
        """Requests queue for longer the sooner the loop is over, so the two are worked out in turn."""
        if l2 in self.known:
            return self.known[l2]
        chip, memory = self.chip, self.chip.memory
        in_memory = self.in_memory(missed := self.missed(l2))
        costs = {each: (each.hold, each.latency) for each in self.activities}
        total = max(in_memory, self.rounds * max(each.times * each.hold for each in costs))
        for _ in range(_ROUNDS_TO_SETTLE):
            l2_load = hbm_load = 0.0
            span = total + memory.load_window
            for each, nbytes in missed.items():
                assert each.route
                l2_load += each.traffic * each.route.l2_crowding / chip.bytes_per_cycle(memory.l2_gbps) / span
                hbm_load += nbytes * each.route.hbm_crowding / chip.bytes_per_cycle(memory.hbm_gbps) / span
            delays = memory.l2_queueing * l2_load**2, memory.hbm_queueing * hbm_load**2
            costs.update({each: self._transfer(each, nbytes, *delays) for each, nbytes in missed.items()})
            previous, total = total, self._busiest(costs, in_memory)
            if abs(total - previous) < span / 16:
                break
        self.known[l2] = total
        return total

    def sharing(self, each: Activity) -> float:
        """The mean wait behind the cores that load the same bytes."""
        return self.chip.memory.same_address_latency * (each.sharers - 1) / 2 * self.chip.memory_cycle

    def in_memory(self, missed: dict[Activity, float]) -> float:
        chip, memory = self.chip, self.chip.memory
        in_l2 = sum(each.traffic for each in missed) / chip.bytes_per_cycle(memory.l2_gbps)
        return max(in_l2, sum(missed.values()) / chip.bytes_per_cycle(memory.hbm_gbps))

    def missed(self, l2: CacheState) -> dict[Activity, float]:
        """The bytes that each transfer moves through HBM."""
        size, transfers = self.chip.memory.l2_size, [each for each in self.activities if each.route]
        if not size:
            return {each: each.traffic for each in transfers}
        held = [each for each in transfers if l2 == "warm" or (l2 == "running" and not each.weight)]
        if sum(each.distinct for each in held) > size:
            held = []
        return {each: 0 if each in held else each.distinct for each in transfers}

    def _transfer(self, each: Activity, missed: float, l2_delay: float, hbm_delay: float) -> tuple[float, float]:
        route, cycle = each.route, self.chip.memory_cycle
        assert route
        share = min(1, each.lead * missed / each.traffic) if each.traffic else 0
        hit = l2_delay * cycle + self.sharing(each)
        miss = route.miss_latency + hbm_delay * cycle
        hold = route.hold + route.requests * route.exposed * (hit + miss * share)
        return max(hold, route.least), each.latency + hit + miss * (share > 0)

    def _busiest(self, costs: dict[Activity, tuple[float, float]], in_memory: float) -> float:
        """The pipe or the ring that takes longest, after what leads up to it and before what follows it."""
        work, ends = dict[str, float](), dict[str, float]()
        latencies = dict[str, float]()
        for each, (hold, latency) in costs.items():
            work[each.pipe] = work.get(each.pipe, 0) + each.times * hold * self.rounds
            ends[each.pipe] = ends.get(each.pipe, 0) + each.batch * hold
            latencies[each.pipe] = max(latency, latencies.get(each.pipe, 0))
        serial = sum(ends.values()) + sum(latencies.values())
        rest = [work[pipe] - ends[pipe] for pipe in work]
        pace = max(*rest, self.issuing * self.rounds - serial)
        for stages, users, turns in self.rings:
            once = sum(each.times * costs[each][0] for each in users) / turns
            once += sum({each.pipe: costs[each][1] for each in users}.values())
            pace = max(pace, once * max(0, turns * self.rounds - stages) / stages)
        loading = sum(each.batch * hold for each, (hold, _) in costs.items() if each.route and not each.route.write)
        if self.last_round:
            in_memory += max(0, max(work.values()) / self.rounds - in_memory * self.last_round)
        return serial + max(pace + _IMPERFECT_OVERLAP * (sum(rest) - max(rest)), in_memory - loading)
