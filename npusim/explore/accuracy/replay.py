"""What a run would take on a slightly different chip, from one timing of it: perturbation analysis.

The critical path is kept as it is, and only its parts are priced again. It goes on through the queues of L2 and HBM, to
the transfer that found them empty. A longer run also spreads its traffic thinner, which takes back some of the change.
"""

from collections import Counter
from collections.abc import Sequence
from math import exp
from typing import Any

import numpy as np

from npusim.analysis.delays import CoreLog, Move, Walk
from npusim.hardware import Hardware
from npusim.isa.instruction import SCALAR
from npusim.isa.program import Launch, Meeting, Program
from npusim.isa.sync import SyncAll, Wait
from npusim.isa.views import View
from npusim.timing import LaunchTiming, Timer, Timing
from npusim.timing.engine import issue_cycles, meeting_cycles
from npusim.timing.memory import CacheState, Route, SharedMemory, route

UNSEEN = ("memory.written_share", "memory.load_window")
"""These change what is in L2, or the load that a transfer meets, so only another timing shows their effect."""

_TICK, _NUDGE = 0.07, 0.05  # cycles that rounding may add; a small relative change
_MET = ("free", "l2_load", "hbm_load", "sharers", "split", "misses", "hbm_cycles", "l2_served", "hbm_served")
_HOLD, _LATENCY, _ISSUE = range(3)
_PIPE, _LANDING, _IN_L2, _IN_HBM = range(4)


class _WatchedMemory(SharedMemory):
    """Keeps what each transfer met, as in `_MET`."""

    def __init__(self, chip: Hardware, upcoming: Sequence[Launch], l2: CacheState) -> None:
        super().__init__(chip, upcoming, l2)
        self.met: list[tuple[float, ...]] = []

    def transfer(self, route: Route, place: View, now: float) -> tuple[float, float, int, float]:
        _, size, split, loads = (self._writes if route.write else self._reads)[place]
        fading, sharers = exp((self._time - now) / self._window), sum([end > now for end in loads])
        load, begun, read = (self._l2_load * fading, self._hbm_load * fading), self._hbm_free, self._hbm_read
        found = super().transfer(route, place, now)
        fetched = min((self._hbm_read - read) * split, max(size, route.nbytes * split))
        misses = fetched / route.miss_bytes if route.cached else route.requests * split
        served = self._hbm_free - max(begun, now) if self._hbm_free > begun else 0
        self.met.append((found[0], *load, sharers, split, misses, served, self._l2_free, self._hbm_free))
        return found


class Replay:
    """One timing of a program. Its figures are the whole time and the busy time of each of `pipes`, in cycles."""

    def __init__(self, program: Program, l2: CacheState, pipes: Sequence[str]) -> None:
        memory = _WatchedMemory(program.hardware, program.launches, l2)
        timer, launches, self._launches = Timer(program.hardware, l2=l2, memory=memory), [], []
        for launch in program.launches:
            launches.append(timer.run(launch))
            self._launches.append(_LaunchReplay(launches[-1], memory.met, pipes))
            memory.met = []
        self.timing = Timing(program, launches)

    def change(self, chip: Hardware) -> np.ndarray:
        """What `chip` adds to each figure, without the launch."""
        return np.sum([launch.change(chip) for launch in self._launches], axis=0)


class _LaunchReplay(Walk):
    """Counts how often each cost enters each figure: by instruction in `_uses`, and by transfer in `_waits`.

    One more figure comes last: the part of the path before any transfer, over which no load is spread.
    """

    def __init__(self, launch: LaunchTiming, met: list[tuple[float, ...]], pipes: Sequence[str]) -> None:
        super().__init__(launch)
        self._chip, self._met = launch.launch.hardware, dict(zip(_MET, np.reshape(met, (-1, len(_MET))).T, strict=True))
        self._number_transfers()
        self._first = self._starts.min(initial=launch.begin + launch.cycles)
        self._uses = np.zeros((2 + len(pipes), 3, len(launch.costs)))
        self._waits = np.zeros((2 + len(pipes), 4, len(met)))
        self._queued, self._meetings = np.zeros(2 + len(pipes)), Counter[Meeting]()
        each, split, rate = self._routes(self._chip)
        self._hbm_bytes = self._met["hbm_cycles"] / np.where(rate > 0, rate, 1)
        self._felt_us = _felt_us(self._chip, each, each.l2_cycles * split, self._met["hbm_cycles"])
        own = self._durations(self._chip)[_PIPE]
        self._is_queued = self._met["free"] - self._starts > own + 1
        self.run()
        for figure, name in enumerate(pipes, 1):
            self._count_busy(figure, name)
        self._used = np.flatnonzero(self._uses.any(axis=(0, 1)))
        self._base = self._price(self._chip)
        self._by_load = (self._price(self._chip, 1 + _NUDGE) - self._base) / _NUDGE

    def _number_transfers(self) -> None:
        """In the order in which the memory served them: by time, core and pipe."""
        self._logs = list(self.logs.values())
        moved = [log.transfers[log.pipes[log.transfers] != SCALAR] for log in self._logs]
        pairs = list(zip(self._logs, moved, strict=True))
        cores = np.repeat(np.arange(len(moved)), list(map(len, moved)))
        starts = np.concatenate([log.times.start[at] for log, at in pairs])
        order = np.lexsort((np.concatenate([log.pipes[at] for log, at in pairs]), cores, starts))
        self._starts, self._cores, self._positions = starts[order], cores[order], np.concatenate(moved)[order]
        ops = np.concatenate([log.ids[at] for log, at in pairs])[order]
        self._routed, self._route_of = np.unique(ops, return_inverse=True)
        self._numbers = {}
        for core, (log, _) in enumerate(pairs):
            own = np.flatnonzero(self._cores == core)
            self._numbers[log] = np.full(len(log.ids), -1, np.intc)
            self._numbers[log][self._positions[own]] = own
        self._freeing = {free: number for number, free in reversed(list(enumerate(self._met["free"].tolist())))}
        self._opened = {}  # for each transfer, the last that found the queue empty
        for part, served in ((_IN_L2, self._met["l2_served"]), (_IN_HBM, self._met["hbm_served"])):
            empty = np.concatenate([[0], served[:-1]])[: len(served)] <= self._starts
            self._opened[part] = served, np.maximum.accumulate(np.where(empty, np.arange(len(served)), 0))

    def charge(self, log: CoreLog, position: int, since: float, pipe: str | None = None) -> None:
        op, cycles, self.now = log.stream.ops[position], self.now - since, float(since)
        figure = -1 if since < self._first else 0
        if pipe:
            self._uses[figure, _ISSUE, op] += 1
        elif isinstance(log.instruction(position), Wait | SyncAll):
            self._meetings[self.launch.links.meetings[log.core][position]] += 1
        elif cycles:
            self._uses[figure, _HOLD, op] += cycles >= self.launch.costs[op].hold
            self._uses[figure, _LATENCY, op] += cycles > self.launch.costs[op].hold

    def running(self, log: CoreLog, position: int) -> Move:
        if (number := self._numbers[log][position]) < 0:
            return super().running(log, position)
        free = self._met["free"][number]
        self._waits[0, _LANDING, number] += self.now > free
        number = self._freeing[free] if self._is_queued[number] else number  # it may have waited for another's miss
        queues = self._opened.items() if self._is_queued[number] else ()
        for part, (served, opened) in queues:
            if abs(served[number] - free) < _TICK:
                self._waits[0, part, opened[number] : number + 1] += 1
                number = opened[number]
                break
        else:
            self._waits[0, _PIPE, number] += 1
        self.now = float(self._starts[number])
        return self.started, self._logs[self._cores[number]], int(self._positions[number])

    def _count_busy(self, figure: int, name: str) -> None:
        """Every hold counts, and a latency where no other work follows at once. Time in a queue goes with the run's."""
        timing, (kind, _, pipe) = self.launch, name.partition(".")
        on_pipe = np.array([each.pipe == pipe for each in timing.launch.instructions]) & timing.is_work
        logs = [log for log in self._logs if log.core.kind == kind and (pipe == "s" or on_pipe[log.ids].any())]
        for log in logs:
            at = np.flatnonzero(on_pipe[log.ids])
            apart = np.append(log.times.start[at[1:]], np.inf)[: len(at)] >= log.times.end[at]
            numbers = self._numbers[log][at]
            moves = numbers >= 0
            counted = (_HOLD, at[~moves]), (_LATENCY, at[~moves & apart]), (_ISSUE, slice(None if pipe == "s" else 0))
            for part, positions in counted:
                self._uses[figure, part] += np.bincount(log.ids[positions], minlength=len(on_pipe)) / len(logs)
            self._waits[figure, _LANDING, numbers[moves & apart]] = 1 / len(logs)
            numbers = numbers[moves]
            queued = numbers[self._is_queued[numbers]]
            self._waits[figure, _PIPE, numbers] = ~self._is_queued[numbers] / len(logs)
            self._queued[figure] += (self._met["free"][queued] - self._starts[queued]).sum() / len(logs)

    def _routes(self, chip: Hardware) -> tuple[Any, np.ndarray, np.ndarray]:
        """By transfer: a Route of arrays, its requests for each aligned one, and HBM's cycles for each of its bytes."""
        instructions: Any = self.launch.launch.instructions
        routes = np.reshape([route(instructions[op], chip) for op in self._routed], (-1, len(Route._fields)))
        each: Any = Route(*routes.T[:, self._route_of])
        was, memory = self._chip.memory.straddle_cost, chip.memory
        split = 1 + (self._met["split"] - 1) * (memory.straddle_cost / was if was else 1)
        conflict = each.bypass_conflict * (self._met["sharers"] > 0) * (each.cached == 0)
        return each, split, split * (1 + conflict) / chip.bytes_per_cycle(memory.hbm_gbps)

    def _durations(self, chip: Hardware, load: float = 1) -> np.ndarray:
        """Each transfer's time on its pipe, until it lands, in L2 and in HBM, if the run's pace stays as it is."""
        met, memory, (each, split, hbm_rate) = self._met, chip.memory, self._routes(chip)
        in_l2, in_hbm = each.l2_cycles * split, self._hbm_bytes * hbm_rate
        l2_load, hbm_load = load * _felt_us(chip, each, in_l2, in_hbm) / self._felt_us
        hit = memory.l2_queueing * np.minimum(met["l2_load"] * l2_load, 1 + memory.l2_conflict) ** 2
        hit = (hit + memory.same_address_latency * met["sharers"]) * chip.memory_cycle
        miss = memory.hbm_queueing * np.minimum(met["hbm_load"] * hbm_load, 1 + memory.hbm_conflict) ** 2
        miss, misses = each.miss_latency + miss * chip.memory_cycle, met["misses"] * split / met["split"]
        hold = np.maximum(each.hold + each.exposed * (each.requests * hit + misses * miss), each.least)
        return np.array([hold, each.latency + hit + miss * (misses > 0), in_l2, in_hbm])

    def _price(self, chip: Hardware, load: float = 1) -> np.ndarray:
        used = [self.launch.launch.instructions[op] for op in self._used]
        costs = np.reshape([(*each.cost(chip)[:2], issue_cycles(chip, each)) for each in used], (-1, 3))
        cycles = np.tensordot(self._uses[:, :, self._used], costs.T)
        cycles += np.tensordot(self._waits, self._durations(chip, load))
        cycles[0] += sum(count * meeting_cycles(chip, meeting) for meeting, count in self._meetings.items())
        return cycles

    def change(self, chip: Hardware) -> np.ndarray:
        launch, direct = self.launch, self._price(chip) - self._base
        cycles = launch.begin + launch.cycles - self._first
        span, clock = cycles + self._chip.memory.load_window, chip.clock_mhz / self._chip.clock_mhz
        # The load falls as the run's time grows, and that is its cycles over the clock.
        added = (direct[0] + self._by_load[0] * (clock - 1)) / (1 + self._by_load[0] / span)
        found = direct + self._by_load * (clock - 1 - added / span) + self._queued * added / max(1, cycles)
        found[0] += found[-1]
        return found[:-1]


def _felt_us(chip: Hardware, routes: Any, in_l2: np.ndarray, in_hbm: np.ndarray) -> np.ndarray:
    """The whole load on L2 and on HBM, of transfers that they serve for so many cycles. It is never quite zero."""
    return np.array([in_l2 @ routes.l2_crowding, in_hbm @ routes.hbm_crowding]) / chip.clock_mhz + 1e-9
