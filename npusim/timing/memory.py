"""What the cores share: L2 and HBM.

Each serves transfers in the order of their arrival, at its bandwidth. Short of that limit, a request's latency grows
with the recent load, and a core can keep only so many requests in flight.
"""

from collections.abc import Sequence
from heapq import heappop, heappush
from itertools import compress
from math import exp, gcd
from typing import Literal, NamedTuple

import numpy as np

from npusim.dtypes import BLOCK
from npusim.hardware.model import Hardware, Memory, Path
from npusim.isa.layouts import Pattern, ceil_div, round_up
from npusim.isa.program import Launch
from npusim.isa.transfer import Transfer
from npusim.isa.views import View
from npusim.timing.cache import Cache, lines_of
from npusim.timing.record import TICKS, on_tick

CacheState = Literal["cold", "warm", "running"]
"""What L2 holds at the start: nothing, what the same program left, or the activations of a running model."""
_TO_TICK = 1.5 * 2**52 / TICKS
"""Floats this large are one tick apart, so adding it and taking it away is a quick `on_tick`."""


class Route(NamedTuple):
    """What is the same each time that an instruction runs."""

    nbytes: int
    hold: float  # if every request hits, in a quiet chip
    latency: float
    write: bool
    cached: bool
    requests: int
    exposed: float  # the part of a request's delay that holds the pipe: 1 / the requests in flight
    l2_cycles: float  # for which it occupies L2
    least: float  # the hold that unaligned rows need, which hides that of their misses
    l2_crowding: float  # the load that it is felt as, for each cycle of service
    hbm_crowding: float
    miss_bytes: float  # what a request that misses fetches
    miss_latency: float  # what a quiet HBM adds
    bypass_conflict: float


def route(instruction: Transfer, chip: Hardware) -> Route:
    form, write = instruction.gm, instruction.dst.space == "gm"
    assert form is not None
    bursts = form.pattern.width, form.pattern.runs
    if converts := not write and form.layout == "nd" and instruction.dst.layout != "nd":
        # The conversion takes a row at a time, even of a matrix whose rows join up.
        along = form.shape[-1 if instruction.dst.layout in ("nz", "zz") else -2]
        bursts = form.dtype.nbytes(along), form.size // max(1, along)
    path, hold = instruction.path(chip), instruction.cost(chip).hold
    return route_of_bursts(
        chip, path, form.pattern, bursts, hold, write, converts, instruction.commands, instruction.bypass
    )


def route_of_bursts(
    chip: Hardware,
    path: Path,
    pattern: Pattern,
    bursts: tuple[int, int],
    hold: float,
    write: bool,
    converts: bool,
    commands: int = 1,
    bypass: bool = False,
) -> Route:
    """`bursts` is their width and their number, and `hold` what the path's own width takes for them."""
    memory, (width, count), nbytes = chip.memory, bursts, pattern.nbytes
    unaligned = converts and any(pitch % BLOCK for _, pitch in pattern.steps)
    least = nbytes / path.unaligned_nd_to_nz if unaligned and path.unaligned_nd_to_nz else 0.0
    requests, exposed = count * memory.requests(width), 1 / path.outstanding if path.outstanding else 0.0
    # Little's law: a full window of requests takes one latency, however few bytes each moves.
    each = max(path.latency * exposed, memory.min_request / path.bytes_per_cycle)
    pages = _pages_opened(pattern, memory)
    crowding = _crowding(pattern, memory.line, memory.channel_span) ** 2
    return Route(
        nbytes=nbytes,
        hold=max(hold, (path.startup * commands + requests * each) * chip.memory_cycle),
        latency=path.latency * chip.memory_cycle,
        write=write,
        cached=memory.l2_size > 0 and not bypass,
        requests=requests,
        exposed=exposed,
        miss_bytes=round_up(width, memory.line) / memory.requests(width) if width else memory.line,
        miss_latency=(memory.hbm_latency + pages * memory.hbm_page_latency) * chip.memory_cycle,
        l2_cycles=nbytes / chip.bytes_per_cycle(memory.l2_gbps),
        least=least * chip.memory_cycle,
        bypass_conflict=path.bypass_conflict,
        l2_crowding=1 + memory.l2_conflict * crowding,
        hbm_crowding=1 + memory.hbm_conflict * crowding,
    )


def _pages_opened(pattern: Pattern, memory: Memory) -> float:
    """The share of misses that are the first of a burst, and that find another page of HBM open."""
    if not pattern.steps or not pattern.width or not memory.hbm_page:
        return 0.0
    return min(1, pattern.steps[0][1] / memory.hbm_page) / memory.requests(pattern.width)


def _crowding(pattern: Pattern, line: int, span: int) -> float:
    """Near 0 if the bursts spread over all channels, and 1 if they all fall on one line of the interleave."""
    if not pattern.steps or not span:
        return 0.0
    count, pitch = pattern.steps[0]
    period = gcd(pitch, span)
    return max(0.0, period / max(pattern.width, line) * line / span - 1 / count)


def straddling(pattern: Pattern, offset: int, line: int) -> float:
    """The extra lines that bursts touch because they start or end within one, for each line's worth of their bytes."""
    width, steps = pattern
    if not width:
        return 0.0
    # Over many bursts, the starts take every value that the pitches allow.
    grain = gcd(line, *(stride for _, stride in steps))
    needed = ceil_div(width, line)
    slack, first = needed * line - width, offset % grain
    fitting = (slack - first) // grain + 1 if slack >= first else 0
    return (needed + 1 - fitting * grain / line) / max(1, width / line) - 1


class Footprint(NamedTuple):
    """What a place in GM touches."""

    cells: tuple[int, ...]  # of L2
    size: int  # their bytes
    split: float  # its requests for each one that aligned bursts would need
    loads: list[float]  # a heap of when each of the latest loads of it ends


class SharedMemory:
    """Asked in the order of time, it knows at once when a transfer will end."""

    def __init__(self, chip: Hardware, upcoming: Sequence[Launch], l2: CacheState) -> None:
        self._chip, memory = chip, chip.memory
        self._window, self._smallest = memory.load_window, memory.min_request
        self._same_address = memory.same_address_latency * chip.memory_cycle
        self._l2_queueing = memory.l2_queueing * chip.memory_cycle
        self._hbm_queueing = memory.hbm_queueing * chip.memory_cycle
        self._l2_full, self._hbm_full = 1 + memory.l2_conflict, 1 + memory.hbm_conflict
        self._hbm_byte = 1 / chip.bytes_per_cycle(memory.hbm_gbps)
        self._l2_free = self._hbm_free = self._l2_load = self._hbm_load = self._time = 0.0
        self._hbm_read = self._hbm_written = 0
        self._reads: dict[View, Footprint] = {}
        self._writes: dict[View, Footprint] = {}
        self._prepared: set[Launch] = set()
        self._cache = Cache(memory.l2_size, memory.written_share, l2 == "running" and memory.steady_write_back)
        self.prepare(upcoming)
        if l2 == "warm" and memory.l2_size:
            self._warm_up(upcoming)
        elif l2 == "running":
            self._hold_activations()

    @property
    def hbm_bytes(self) -> tuple[int, int]:
        """Read and written so far."""
        return self._hbm_read, self._hbm_written

    def route(self, instruction: Transfer) -> Route:
        found = route(instruction, self._chip)
        return found._replace(hold=on_tick(found.hold))

    def transfer(self, route: Route, place: View, now: float) -> tuple[float, float, int, float]:
        """When the pipe is free, when the data has landed, the bytes that hit L2, and the cycles lost to sharing."""
        nbytes, hold, latency, write, cached, requests, exposed, l2_cycles, least, l2_crowd = route[:10]
        cells, size, split, loads = (self._writes if write else self._reads)[place]
        while loads and loads[0] <= now:
            heappop(loads)
        cache, ready = self._cache, 0.0
        if cached:
            missing, ready = cache.look_up(cells)
            hit = nbytes - nbytes * missing // size if missing else nbytes
            fetched = 0 if write else missing
            demand = fetched * split
            if demand > size:  # the footprint may already count the lines that the bursts straddle
                demand = min(demand, max(size, nbytes * split))
            hbm_cycles, misses = demand * self._hbm_byte, demand / route.miss_bytes
        else:
            hit, fetched, misses = 0, nbytes, requests * split
            hbm_cycles = max(nbytes, requests * self._smallest) * split * self._hbm_byte
            if loads:
                hbm_cycles *= 1 + route.bypass_conflict

        window = self._window
        fading = exp((self._time - now) / window)
        l2_load, hbm_load = self._l2_load * fading, self._hbm_load * fading
        queued = self._l2_queueing * (l2_load if l2_load < self._l2_full else self._l2_full) ** 2
        queued += self._same_address * len(loads)
        lost = requests * exposed * queued
        latency += queued
        if fetched:
            queued = self._hbm_queueing * (hbm_load if hbm_load < self._hbm_full else self._hbm_full) ** 2
            hold += misses * exposed * route.miss_latency
            lost += misses * exposed * queued
            latency += route.miss_latency + queued
        free = now + hold + lost
        if least > hold:
            hold, free = least, max(free, now + least)
        if ready > free:
            free = ready

        l2_cycles *= split
        self._l2_free = served = (self._l2_free if self._l2_free > now else now) + l2_cycles
        if served > free:
            free = served
        if hbm_cycles:
            self._hbm_free = served = (self._hbm_free if self._hbm_free > now else now) + hbm_cycles
            hbm_load += hbm_cycles * route.hbm_crowding / window
            if served > free:
                free = served
        if cached and (evicted := cache.touch(cells, free, write)):
            # A line is free for new data only when its old data has gone to HBM.
            self._hbm_free = served = max(self._hbm_free, now) + evicted * self._hbm_byte
            hbm_load += evicted * self._hbm_byte / window
            self._hbm_written += evicted
            free = max(free, served)
        self._time, self._l2_load, self._hbm_load = now, l2_load + l2_cycles * l2_crowd / window, hbm_load
        free = free + _TO_TICK - _TO_TICK
        if write:
            self._hbm_written += fetched
        else:
            self._hbm_read += fetched
            heappush(loads, free)
        return free, free + (latency + _TO_TICK - _TO_TICK), hit, free - now - (hold + _TO_TICK - _TO_TICK)

    def prepare(self, launches: Sequence[Launch]) -> None:
        """Find the footprint of each place that is to come. A read fetches whole lines, and a write fetches nothing."""
        if self._prepared.issuperset(launches):
            return
        self._prepared, self._reads, self._writes = set(launches), {}, {}
        read: dict[View, None] = {}
        written: dict[View, None] = {}
        for launch in launches:
            stores = np.array([bool(i.writes) and i.writes[0].space == "gm" for i in launch.instructions], bool)
            for stream in launch.streams.values():
                is_store = stores[stream.ids[launch.gm_positions(stream)]]
                read.update(dict.fromkeys(compress(stream.places, (~is_store).tolist())))
                written.update(dict.fromkeys(compress(stream.places, is_store.tolist())))
        cache, line = self._cache, self._chip.memory.line
        read_lines = [lines_of(place, line) for place in read]
        written_bytes = [lines_of(place, 1) for place in written]
        if self._chip.memory.l2_size:
            cache.add(read_lines + written_bytes)
        for footprints, places, touched in ((self._reads, read, read_lines), (self._writes, written, written_bytes)):
            for place, lines in zip(places, touched, strict=True):
                split = 1 + self._chip.memory.straddle_cost * straddling(place.pattern, place.offset, line)
                footprints[place] = Footprint(cache.cells.get(lines, ()), lines.pattern.nbytes, split, [])

    def _hold_activations(self) -> None:
        """As if a launch had just written the inputs that are not weights, each from its start to its end."""
        written = [place for place in self._reads if place.tensor.role == "input" and not place.tensor.is_weight]
        for place in sorted(written, key=lambda place: place.offset / place.tensor.nbytes):
            self._cache.touch(self._reads[place].cells, 0.0, False)

    def _warm_up(self, launches: Sequence[Launch]) -> None:
        """Replay the accesses with the cores in step."""
        for launch in launches:
            accesses: list[tuple[int, View]] = []
            progress: list[int] = []
            for stream in launch.streams.values():
                ops = stream.ids[launch.gm_positions(stream)].tolist()
                accesses += zip(ops, stream.places, strict=True)
                progress += range(len(ops))
            for number in np.argsort(progress, kind="stable").tolist():
                op, place = accesses[number]
                if isinstance(instruction := launch.instructions[op], Transfer) and not instruction.bypass:
                    write = instruction.dst.space == "gm"
                    self._cache.touch((self._writes if write else self._reads)[place].cells, 0.0, write)
