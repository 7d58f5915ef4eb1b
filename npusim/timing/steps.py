"""A stream, sorted into what each unit has to do. Cores that run the same stream share this."""

from __future__ import annotations

from array import array
from collections.abc import Callable
from typing import Any

import numpy as np

from npusim.hardware.model import Hardware
from npusim.isa.cube import Mmad
from npusim.isa.instruction import PIPES, Cost, Instruction
from npusim.isa.layouts import FRACTAL
from npusim.isa.links import NEVER, LocalLinks
from npusim.isa.program import Program, Stream
from npusim.isa.sync import Barrier, SetFlag, Signal, SyncAll, Wait, WaitFlag
from npusim.timing.record import on_tick

WORK, WAIT, SET, TRANSFER, BARRIER, FOLLOW, SIGNAL, MEET, MEET_ALL = range(9)
Step = tuple[int, Any, Any]
"""A kind, and two figures: usually the cycles for which it holds the pipe, and its latency."""

OWN = -2
"""In place of a gate: the Scalar unit runs this instruction itself."""

_KINDS = {WaitFlag: WAIT, SetFlag: SET, Barrier: BARRIER, Signal: SIGNAL, Wait: MEET, SyncAll: MEET_ALL}


def step_of(instruction: Instruction, cost: Cost, route: Callable[[Any], Any]) -> Step:
    if instruction.pipe != "s" and instruction.gm is not None:
        return TRANSFER, route(instruction), None
    return _KINDS.get(type(instruction), WORK), cost.hold, cost.latency


def issue_cycles(chip: Hardware, instruction: Instruction) -> float:
    if instruction.is_sync:
        return on_tick(chip.scalar.sync_issue_cycles)
    return 0.0 if instruction.pipe == "s" else on_tick(chip.scalar.issue_cycles)


def unit_flag_lead(instruction: Instruction, cost: Cost, awaited: Cost) -> float:
    """How long before the other's end an instruction can start, if it is to stay one L0C block behind."""
    tile = instruction.writes[0] if isinstance(instruction, Mmad) else instruction.reads[0]
    blocks = max(1, tile.size // FRACTAL**2)
    # FixPipe has emptied a block once it has read it, long before the data lands.
    return on_tick(cost.hold - cost.hold / blocks) + (awaited.latency if isinstance(instruction, Mmad) else 0)


def _integers(values: np.ndarray) -> array[int]:
    return array("i", values.astype(np.intc).tobytes())


class Steps:
    """For each pipe, positions and their steps. For the Scalar unit, each position's `gates` and `issue` cycles.

    A gate is the instruction one queue depth earlier on the same pipe, which must start before this one can be issued.
    `links` gives a wait's set, and a transfer's number among the stream's places.
    """

    def __init__(
        self,
        program: Program,
        stream: Stream,
        local: LocalLinks,
        table: np.ndarray,
        costs: list[Cost],
        issue: np.ndarray,
    ) -> None:
        ids, depth = stream.ids, program.hardware.scalar.queue_depth
        pipes = program.pipe_index[ids]
        gates = np.full(len(ids), -1)  # the times have a last entry that stands for the launch
        self.pipes: dict[int, tuple[array[int], list[Step]]] = {}
        for pipe in np.flatnonzero(np.bincount(pipes)).tolist():
            at = np.flatnonzero(pipes == pipe)
            gates[at[depth:]] = at[:-depth] if len(at) > depth else []
            steps = table[ids[at]]
            if following := [p for p in local.follows if pipes[p] == pipe]:
                follows = np.fromiter(
                    (self._follow(program, stream, costs, p, local.follows[p]) for p in following), object
                )
                where = np.searchsorted(at, following)
                at, steps = np.insert(at, where, following), np.insert(steps, where, follows)
            self.pipes[pipe] = _integers(at), steps.tolist()
        gates[pipes == PIPES.index("s")] = OWN
        self.gates = _integers(gates)
        self.issue = array("d", issue[ids].tobytes())
        links = local.partner.copy()
        links[links == NEVER] = len(ids)  # and one more, which never comes
        links[program.gm_positions(stream)] = np.arange(len(stream.places))
        self.links = _integers(links)

    @staticmethod
    def _follow(program: Program, stream: Stream, costs: list[Cost], position: int, awaited: int) -> Step:
        if awaited == NEVER:
            return FOLLOW, len(stream), 0
        op = stream.ops[position]
        return FOLLOW, awaited, unit_flag_lead(program.instructions[op], costs[op], costs[stream.ops[awaited]])
