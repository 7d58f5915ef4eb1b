"""What the cores share: L2 and HBM, each with a bandwidth that serves transfers in the order of their arrival."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from npusim.isa.program import CoreId, Program
from npusim.isa.transfer import Transfer
from npusim.isa.views import View
from npusim.timing.cache import Cache
from npusim.timing.record import TICKS, on_tick


class Route(NamedTuple):
    """What is the same each time that an instruction runs."""

    nbytes: int
    hold: float
    latency: float
    write: bool
    cached: bool


class SharedMemory:
    """Asked in the order of time, it knows at once when a transfer will end."""

    def __init__(self, program: Program, warm: bool) -> None:
        self._chip = chip = program.hardware
        self._l2_rate, self._hbm_rate = map(chip.bytes_per_cycle, (chip.memory.l2_gbps, chip.memory.hbm_gbps))
        self._l2_free = self._hbm_free = 0.0
        self._hbm_read = self._hbm_written = 0
        streams = [stream for launch in program.launches for stream in launch.streams.values()]
        self._cache = Cache(chip.memory.l2_size, (place for stream in streams for place in stream.places))
        if warm:
            self._warm_up(program)

    @property
    def hbm_bytes(self) -> tuple[int, int]:
        """Read and written so far."""
        return self._hbm_read, self._hbm_written

    def route(self, instruction: Transfer) -> Route:
        cost = instruction.cost(self._chip)
        cached = self._chip.memory.l2_size > 0 and not instruction.bypass
        return Route(
            instruction.nbytes, on_tick(cost.hold), on_tick(cost.latency), instruction.dst.space == "gm", cached
        )

    def transfer(self, route: Route, place: View, now: float, core: CoreId) -> tuple[float, float, int, float]:
        """When the pipe is free, when the data has landed, the bytes that hit L2, and the cycles lost to sharing."""
        nbytes, hold, latency, write, cached = route
        hit, ready = self._cache.look_up(place) if cached else (0, 0.0)
        from_hbm = 0 if write and cached else nbytes - hit
        alone = now + hold
        self._l2_free = free = max(self._l2_free, now) + nbytes / self._l2_rate
        if from_hbm:
            self._hbm_free = max(self._hbm_free, now) + from_hbm / self._hbm_rate
            free = max(free, self._hbm_free)
            latency += on_tick(self._chip.memory.hbm_latency)
        free = round(max(free, alone, ready) * TICKS) / TICKS
        if cached and (evicted := self._cache.touch(place, free, write)):
            self._hbm_free = max(self._hbm_free, now) + evicted / self._hbm_rate
            self._hbm_written += evicted
        if write:
            self._hbm_written += from_hbm
        else:
            self._hbm_read += from_hbm
        return free, free + latency, hit, free - alone

    def _warm_up(self, program: Program) -> None:
        """Replay the accesses with the cores in step."""
        for launch in program.launches:
            accesses, progress = [], []
            for stream in launch.streams.values():
                ops = stream.ids[program.gm_positions(stream)].tolist()
                accesses += zip(ops, stream.places, strict=True)
                progress += range(len(ops))
            for number in np.argsort(progress, kind="stable").tolist():
                op, place = accesses[number]
                if isinstance(instruction := program.instructions[op], Transfer) and not instruction.bypass:
                    self._cache.touch(place, 0.0, instruction.dst.space == "gm")
