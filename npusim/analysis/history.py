"""One core's times, with the look-ups that say which instruction led to which."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from npusim.isa.instruction import PIPES, Instruction
from npusim.isa.program import NEVER, CoreId
from npusim.timing import LaunchTiming


class History:
    """Arrays go by position in the core's stream, and hold NEVER where there is no such instruction."""

    def __init__(self, launch: LaunchTiming, core: CoreId) -> None:
        self.launch, self.core = launch, core
        self.stream, self.times, self.links = launch.launch.streams[core], launch.cores[core], launch.links.local[core]
        self.ids = self.stream.ids
        self.pipes = launch.launch.pipe_index[self.ids]

    def instruction(self, position: int) -> Instruction:
        return self.launch.launch.instructions[self.stream.ops[position]]

    def on_pipe(self, pipe: int) -> np.ndarray:
        return np.flatnonzero(self.pipes == pipe)

    def earlier_on_pipe(self, distance: int) -> np.ndarray:
        earlier = np.full(len(self.ids), NEVER)
        for pipe in range(len(PIPES)):
            at = self.on_pipe(pipe)
            earlier[at[distance:]] = at[: max(0, len(at) - distance)]
        return earlier

    @cached_property
    def previous(self) -> np.ndarray:
        return self.earlier_on_pipe(1)

    @cached_property
    def gate(self) -> np.ndarray:
        """The instruction that had to start before this one found room in the queue."""
        return self.earlier_on_pipe(self.launch.launch.hardware.scalar.queue_depth)

    @cached_property
    def last_to_complete(self) -> np.ndarray:
        """Of the work on this pipe up to here, the instruction that ends last."""
        found, is_work = np.full(len(self.ids), NEVER), self.launch.is_work[self.ids]
        for pipe in range(len(PIPES)):
            at = self.on_pipe(pipe)
            ends = np.where(is_work[at], self.times.end[at], -1)
            leads = is_work[at] & (ends == np.maximum.accumulate(ends))
            found[at] = np.maximum.accumulate(np.where(leads, at, NEVER))
        return found

    @cached_property
    def transfers(self) -> np.ndarray:
        """The position of each GM operand."""
        return self.launch.launch.gm_positions(self.stream)

    @cached_property
    def contended(self) -> np.ndarray:
        cycles = np.zeros(len(self.ids))
        cycles[self.transfers] = self.times.contended
        return cycles

    @cached_property
    def bank_conflicts(self) -> np.ndarray:
        return np.array([cost.bank_conflicts for cost in self.launch.costs])[self.ids]

    @cached_property
    def freed(self) -> np.ndarray:
        """When the next instruction of the pipe could start."""
        timing, times = self.launch, self.times
        held = times.start + np.array([cost.hold for cost in timing.costs])[self.ids]
        freed = np.where(timing.is_work[self.ids] | timing.holds_nothing[self.ids], held, times.end)
        moved = self.pipes[self.transfers] != 0
        freed[self.transfers[moved]] = times.freed[moved]
        return freed
