"""What the cores share: L2 and HBM.

Each serves transfers in the order of their arrival, at its bandwidth. Short of that limit, a request's latency grows
with the recent load, and a core can keep only so many requests in flight.
"""

from __future__ import annotations

from itertools import compress
from math import exp
from typing import NamedTuple

import numpy as np

from npusim.isa.program import Program
from npusim.isa.transfer import Transfer
from npusim.isa.views import View
from npusim.timing.cache import Cache, lines_of
from npusim.timing.record import TICKS, on_tick
from npusim.timing.requests import Route, route, straddling


class Footprint(NamedTuple):
    """What a place in GM touches."""

    cells: tuple[int, ...]  # of L2
    size: int  # their bytes
    split: float  # its requests for each one that aligned bursts would need
    loads: list[float]  # when each of the latest loads of it ends


class SharedMemory:
    """Asked in the order of time, it knows at once when a transfer will end."""

    def __init__(self, program: Program, warm: bool) -> None:
        self._chip = chip = program.hardware
        memory, self.warm = chip.memory, warm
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
        self._cache = self._survey(program)
        if warm and memory.l2_size:
            self._warm_up(program)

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
        if loads:
            loads[:] = [end for end in loads if end > now]
        cache, missing, ready = self._cache, 0, 0.0
        if cached:
            arrival = cache.arrival
            for cell in cells:
                time = arrival[cell]
                if time < 0:
                    missing += cache.sizes[cell]
                elif time > ready:
                    ready = time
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
        if cached and (missing or cache.overflows) and (evicted := cache.touch(cells, free, write)):
            # A line is free for new data only when its old data has gone to HBM.
            self._hbm_free = served = max(self._hbm_free, now) + evicted * self._hbm_byte
            hbm_load += evicted * self._hbm_byte / window
            self._hbm_written += evicted
            free = max(free, served)
        self._time, self._l2_load, self._hbm_load = now, l2_load + l2_cycles * l2_crowd / window, hbm_load
        free = round(free * TICKS) / TICKS
        if write:
            self._hbm_written += fetched
        else:
            self._hbm_read += fetched
            loads.append(free)
        return free, free + round(latency * TICKS) / TICKS, hit, free - now - round(hold * TICKS) / TICKS

    def _survey(self, program: Program) -> Cache:
        """Find the footprint of each place. A read fetches whole lines, and a write fetches nothing."""
        stores = np.array([bool(i.writes) and i.writes[0].space == "gm" for i in program.instructions], bool)
        read: dict[View, None] = {}
        written: dict[View, None] = {}
        for launch in program.launches:
            for stream in launch.streams.values():
                is_store = stores[stream.ids[program.gm_positions(stream)]]
                read.update(dict.fromkeys(compress(stream.places, (~is_store).tolist())))
                written.update(dict.fromkeys(compress(stream.places, is_store.tolist())))
        capacity, line = self._chip.memory.l2_size, self._chip.memory.line
        read_lines = [lines_of(place, line) for place in read]
        written_bytes = [lines_of(place, 1) for place in written]
        cache = Cache(capacity, self._chip.memory.written_share, read_lines + written_bytes if capacity else [])
        for footprints, places, touched in ((self._reads, read, read_lines), (self._writes, written, written_bytes)):
            for place, lines in zip(places, touched, strict=True):
                split = 1 + self._chip.memory.straddle_cost * straddling(place, line)
                footprints[place] = Footprint(cache.cells.get(lines, ()), lines.pattern.nbytes, split, [])
        return cache

    def _warm_up(self, program: Program) -> None:
        """Replay the accesses with the cores in step."""
        for launch in program.launches:
            accesses: list[tuple[int, View]] = []
            progress: list[int] = []
            for stream in launch.streams.values():
                ops = stream.ids[program.gm_positions(stream)].tolist()
                accesses += zip(ops, stream.places, strict=True)
                progress += range(len(ops))
            for number in np.argsort(progress, kind="stable").tolist():
                op, place = accesses[number]
                if isinstance(instruction := program.instructions[op], Transfer) and not instruction.bypass:
                    write = instruction.dst.space == "gm"
                    self._cache.touch((self._writes if write else self._reads)[place].cells, 0.0, write)
