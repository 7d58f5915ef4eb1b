"""Races and stale reads: every access of a launch, taken through the shadow of its memory."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np

from npusim.checks import messages
from npusim.checks.findings import Findings
from npusim.checks.lanes import rubbish_stays_in_its_lanes
from npusim.checks.ordering import LocalOrder, Ordering
from npusim.checks.shadow import READ, SPOIL, WRITE, Access, Conflicts, Contents, StaleRead, Touch
from npusim.isa.cells import Cells
from npusim.isa.instruction import SPACES_OF, Instruction
from npusim.isa.links import uses_unit_flag
from npusim.isa.program import CoreId, Program
from npusim.isa.scalar import Store
from npusim.isa.views import Tensor, View


class GlobalMemory:
    """What lasts from launch to launch. Inputs that nothing writes cannot be at fault, and are left out."""

    def __init__(self, program: Program) -> None:
        self.program = program
        written = {view.tensor for instruction in program.instructions for view in instruction.writes}
        operands = [instruction.gm for instruction in program.instructions]
        self.watched = np.array(
            [v is not None and (v.tensor in written or v.tensor.role != "input") for v in operands], bool
        )
        self.outputs = [tensor for tensor in program.tensors if tensor.role == "output"]
        views = [tensor.view for tensor in self.outputs]
        for launch in program.launches:
            for stream in launch.streams.values():
                numbers = np.flatnonzero(self.watched[stream.ids[program.gm_positions(stream)]])
                views += [stream.places[number] for number in numbers.tolist()]
        self.cells, self.contents = Cells(views), Contents()

    def check_outputs(self, findings: Findings) -> None:
        for tensor in self.outputs:
            if missing := [cell for cell in self.cells.of[tensor.view] if not self.contents.holds_values(cell)]:
                findings.add(
                    ("output", tensor), "error", partial(messages.unwritten_output, tensor, self.cells, missing)
                )


class MemoryCheck:
    """One launch. A core's own buffers are followed once for each distinct stream, and the rest core by core."""

    def __init__(self, ordering: Ordering, gm: GlobalMemory, findings: Findings) -> None:
        self._ordering, self._gm, self._findings = ordering, gm, findings
        self._program, self._launch = ordering.program, ordering.launch
        self._words = messages.Wording(self._program, self._launch, ordering.links)
        self._orders = list(dict.fromkeys(ordering.local.values()))
        self._kinds = {op: order.cores[0].kind for order in self._orders for op in set(self._ops(order))}
        operands = {op: list(_on_chip_operands(self._program.instructions[op])) for op in sorted(self._kinds)}
        self._cells = Cells(view for found in operands.values() for view, _ in found)
        self._visited_by_others = {
            cell
            for op, found in operands.items()
            for view, _ in found
            if view.space not in SPACES_OF[self._kinds[op]]
            for cell in self._cells.of[view]
        }
        self._racing: set[tuple[Tensor, str]] = set()
        self.racing_pipes: set[tuple[str, str]] = set()  # of the races within a core, earlier pipe first

    def run(self) -> None:
        private = {op: self._touches(op, shared=False) for op in self._kinds}
        stale = [(self._follow_stream(order, private), order) for order in self._orders]
        between_cores = self._follow_shared()
        for reads, order in stale:
            self._report_stale(self._without_spare_lanes(reads, order), order.cores)
        self._report_stale(between_cores, None)
        self._check_cache_lines()

    def _ops(self, order: LocalOrder) -> Iterable[int]:
        return self._launch.streams[order.cores[0]].ops

    def _touches(self, op: int, shared: bool) -> list[Touch]:
        """An instruction's reads and then its writes, of the cells that other cores do, or do not, reach."""
        instruction, reached = self._program.instructions[op], self._visited_by_others
        overtakes, unit_flag = instruction.needs_barrier(self._program.hardware), uses_unit_flag(instruction)
        operands = list(_on_chip_operands(instruction))
        written = {cell for view, mode in operands if mode != READ for cell in self._cells.of[view]}
        touches = []
        for view, mode in operands:
            if cells := tuple(cell for cell in self._cells.of[view] if (cell in reached) == shared):
                ordered = tuple(cell for cell in cells if cell not in written) if mode == READ else cells
                touches.append(
                    Touch(instruction, view, mode, cells, ordered, overtakes, unit_flag and view.space == "l0c")
                )
        return touches

    def _follow_stream(self, order: LocalOrder, touches: dict[int, list[Touch]]) -> list[StaleRead]:
        core, stale = order.cores[0], list[StaleRead]()
        ops = self._launch.streams[core].ops
        conflicts, contents = Conflicts(lambda _, first, __, second: order.precedes(first, second)), Contents()
        for position in order.visits:
            for touch in touches[ops[position]]:
                access = Access(core, position, touch)
                conflicts.visit(access)
                contents.visit(access, stale)
        for key, races in _by_lines(conflicts.races).items():
            for core in order.cores:
                left = races
                if self._ordering.hears_others(core):  # a round trip through another core may order them
                    left = [r for r in races if not self._ordering.precedes(core, r[0].position, core, r[1].position)]
                if left:
                    earlier, later = (access._replace(core=core) for access in left[0])
                    self._report_race(key, earlier, later, len(left))
        return stale

    def _follow_shared(self) -> list[StaleRead]:
        """GM, and the buffers that a cube core and its vector cores both reach."""
        program, gm, chip = self._program, self._gm, self._program.hardware
        touches = {op: self._touches(op, shared=True) for op in self._kinds} if self._visited_by_others else {}
        wanted = gm.watched.copy()
        wanted[[op for op, found in touches.items() if found]] = True
        stored = {view.tensor for op in self._kinds for view in program.instructions[op].writes}
        overtakes = {op: program.instructions[op].needs_barrier(chip) for op in self._kinds if gm.watched[op]}
        conflicts: dict[CoreId | None, Conflicts] = defaultdict(lambda: Conflicts(self._ordering.precedes))
        contents: dict[CoreId, Contents] = defaultdict(Contents)
        stale: list[StaleRead] = []
        for core, position, number in self._in_order(wanted):
            stream = self._launch.streams[core]
            op = stream.ops[position]
            instruction = program.instructions[op]
            for touch in touches.get(op, ()):
                access = Access(core, position, touch)
                owner = core.owner(touch.view.space, getattr(instruction, "peer", None), chip)
                conflicts[owner].visit(access)
                contents[owner].visit(access, stale)
            if op in overtakes:
                place = stream.places[number]
                stores = any(view.space == "gm" for view in instruction.writes)
                mode, cells = (getattr(instruction, "atomic", None) or WRITE) if stores else READ, gm.cells.of[place]
                access = Access(core, position, Touch(instruction, place, mode, cells, cells, overtakes[op]))
                if place.tensor in stored:
                    conflicts[None].visit(access)
                if place.tensor.role != "input":
                    gm.contents.visit(access, stale)
        for key, races in _by_lines(race for found in conflicts.values() for race in found.races).items():
            for earlier, later in races:
                self._report_race(key, earlier, later, 1)
        return stale

    def _in_order(self, wanted: np.ndarray) -> Iterator[tuple[CoreId, int, int]]:
        """Core, position and number among the stream's places, for each run of the wanted instructions."""
        found = {}
        for core, stream in self._launch.streams.items():
            at = np.flatnonzero(wanted[stream.ids])
            found[core] = at.tolist(), np.searchsorted(self._program.gm_positions(stream), at).tolist()
        for core, start, stop in self._ordering.runs:
            positions, numbers = found[core]
            for index in range(bisect_left(positions, start), bisect_left(positions, stop)):
                yield core, positions[index], numbers[index]

    def _report_race(self, key: tuple[object, ...], earlier: Access, later: Access, count: int) -> None:
        pipes = {access.touch.instruction.pipe for access in (earlier, later)}
        one_pipe = earlier.core == later.core and len(pipes) == 1
        if not one_pipe:
            self._racing.update((side.touch.view.tensor, side.touch.instruction.pipe) for side in (earlier, later))
        if earlier.core == later.core:
            self.racing_pipes.add((earlier.touch.instruction.pipe, later.touch.instruction.pipe))
        describe = partial(self._words.race, earlier, later)
        mended_by_compiler = one_pipe and pipes == {"v"}
        self._findings.add(
            key, "warning" if mended_by_compiler else "error", describe, [earlier.core, later.core], count
        )

    def _without_spare_lanes(self, reads: list[StaleRead], order: LocalOrder) -> list[StaleRead]:
        """Work on the whole of a partly filled tile only warns, if what the rest becomes is never used."""
        in_ub = {stale.read: None for stale in reads if stale.is_rubbish and stale.read.touch.view.space == "ub"}
        ops = self._launch.streams[order.cores[0]].ops
        if not in_ub or not rubbish_stays_in_its_lanes(self._program, (ops[at] for at in order.visits)):
            return reads
        for read in in_ub:
            key = ("lanes", read.touch.instruction.site)
            self._findings.add(key, "warning", partial(self._words.spare_lanes, read), order.cores, len(order.cores))
        return [stale for stale in reads if not (stale.is_rubbish and stale.read in in_ub)]

    def _report_stale(self, reads: list[StaleRead], cores: list[CoreId] | None) -> None:
        unwritten = {stale.read for stale in reads if stale.writer is None}
        for stale in reads:
            read, writer = stale.read, stale.writer
            tensor = read.touch.view.tensor
            if (tensor, read.touch.instruction.pipe) in self._racing:
                continue  # the write may be one that is merely not ordered before it
            describe: Callable[[], messages.Text]
            is_error = True
            if writer is None:
                cells = self._gm.cells if tensor.space == "gm" else self._cells
                describe = partial(self._words.never_written, stale, cells)
            elif writer.touch.mode == SPOIL:
                if read in unwritten:
                    continue  # it runs past the padding too, so a pad value would not mend it
                describe = partial(self._words.spoilt, read, writer)
            elif writer.core != read.core and writer.touch.view.tensor.addr == tensor.addr:
                continue  # each kind of core has its own name for the tensor that they share
            elif tensor.may_alias and not stale.overwritten:
                continue  # a second name for another tensor's bytes
            else:
                describe = partial(self._words.overlap, read, writer, stale.overwritten)
                is_error = stale.overwritten and not tensor.may_alias
            lines = (read.touch.instruction.site, writer and writer.touch.instruction.site)
            key = ("stale", tensor if tensor.may_alias and not is_error else lines, is_error)
            on = cores or [read.core]
            self._findings.add(key, "error" if is_error else "warning", describe, on, len(on))

    def _check_cache_lines(self) -> None:
        """The Scalar unit's cache writes whole lines back, and is not coherent, so no flag makes sharing one safe."""
        program, line_bytes = self._program, self._program.hardware.scalar.cache_line
        stores = np.array([isinstance(i, Store) for i in program.instructions], bool) & program.touches_gm
        if not stores.any():
            return
        first_in_line: dict[tuple[Tensor, int], Access] = {}
        for core, position, number in self._in_order(stores):
            stream = self._launch.streams[core]
            place, instruction = stream.places[number], program.instructions[stream.ops[position]]
            store = Access(core, position, Touch(instruction, place, WRITE, (), (), False))
            first = first_in_line.setdefault((place.tensor, place.address // line_bytes), store)
            if first.core != core:
                key = ("line", first.touch.instruction.site, instruction.site)
                self._findings.add(key, "warning", partial(self._words.shared_line, first, store), [first.core, core])


def _on_chip_operands(instruction: Instruction) -> Iterator[tuple[View, str]]:
    for views, mode in ((instruction.reads, READ), (instruction.writes, WRITE), (instruction.spoils, SPOIL)):
        yield from ((view, mode) for view in dict.fromkeys(views) if view.space != "gm")


def _by_lines(races: Iterable[tuple[Access, Access]]) -> dict[tuple[object, ...], list[tuple[Access, Access]]]:
    """Races between the same two lines are one fault. A pair of instructions counts once, whatever its operands."""
    groups: dict[tuple[object, ...], list[tuple[Access, Access]]] = defaultdict(list)
    seen = set[tuple[object, ...]]()
    for earlier, later in races:
        if (pair := (*earlier[:2], *later[:2])) not in seen:
            seen.add(pair)
            sides = [(side.touch.instruction.site, side.touch.instruction.pipe) for side in (earlier, later)]
            same_core = earlier.core == later.core
            groups["race", same_core, *(sides if same_core else sorted(sides))].append((earlier, later))
    return groups
