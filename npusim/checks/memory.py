"""Races and stale reads: every access of a launch, taken through the shadow of its memory."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import compress

import numpy as np

from npusim.checks.findings import Findings, Messages, Text, unwritten_output
from npusim.checks.ordering import LocalOrder, Ordering
from npusim.checks.shadow import READ, SPOIL, WRITE, Access, Conflicts, Contents, OperandUse, StaleRead
from npusim.isa.cells import Cells
from npusim.isa.instruction import SPACES_OF, Instruction
from npusim.isa.program import CoreId
from npusim.isa.views import Tensor, View


class GlobalMemory:
    """Which bytes of GM hold values. This is all that the checks keep from one launch to the next."""

    def __init__(self) -> None:
        self._whole: set[Tensor] = set()
        self._parts: dict[Tensor, dict[View, None]] = defaultdict(dict)  # what is written of the others

    def is_whole(self, tensor: Tensor) -> bool:
        return tensor.role == "input" or tensor in self._whole

    def shadow(self, places: Iterable[View]) -> tuple[Cells, Contents]:
        """Cells for these places, and which of them earlier launches have written."""
        places = dict.fromkeys(places)
        unfinished = [tensor for tensor in dict.fromkeys(p.tensor for p in places) if not self.is_whole(tensor)]
        written = [part for tensor in unfinished for part in self._parts[tensor]]
        cells = Cells([*(tensor.view for tensor in unfinished), *written, *places])
        return cells, Contents({cell: part.tensor for part in written for cell in cells.of[part]})

    def record(self, stores: Iterable[View], cells: Cells, contents: Contents) -> None:
        """Add a launch's stores, given the shadow that it left."""
        tensors: set[Tensor] = set()
        for place in stores:
            self._parts[place.tensor][place] = None
            tensors.add(place.tensor)
        for tensor in tensors:
            if tensor.view.pattern.nbytes == tensor.nbytes and not contents.unwritten(cells.of[tensor.view]):
                self._whole.add(tensor)
                del self._parts[tensor]

    def check_output(self, tensor: Tensor, findings: Findings) -> None:
        if not self.is_whole(tensor):
            cells, contents = self.shadow([tensor.view])
            if missing := contents.unwritten(cells.of[tensor.view]):
                describe = partial(unwritten_output, tensor, cells, missing)
                suspect = tensor.size_guessed and len(missing) < len(cells.of[tensor.view])
                findings.add(("output", tensor), "warning" if suspect else "error", describe)


class MemoryCheck:
    """One launch. A core's own buffers are followed once for each distinct stream, and the rest core by core."""

    def __init__(self, ordering: Ordering, gm: GlobalMemory, findings: Findings, messages: Messages) -> None:
        self._ordering, self._gm, self._findings, self._messages = ordering, gm, findings, messages
        self._launch = launch = ordering.launch
        # A tensor that is whole, and that this launch only reads, cannot be at fault.
        self._stored = {view.tensor for instruction in launch.instructions for view in instruction.writes}
        in_gm = [i.gm.tensor if i.gm and (i.reads or i.writes) else None for i in launch.instructions]
        self._watched = np.array([t is not None and (t in self._stored or not gm.is_whole(t)) for t in in_gm], bool)
        self._gm_cells, self._gm_contents = gm.shadow(
            place
            for stream in launch.streams.values()
            for place in compress(stream.places, self._watched[stream.ids[launch.gm_positions(stream)]].tolist())
        )
        self._orders = list(dict.fromkeys(ordering.local.values()))
        self._kinds = {op: order.cores[0].kind for order in self._orders for op in set(self._ops(order))}
        operands = {op: list(_on_chip_operands(self._launch.instructions[op])) for op in sorted(self._kinds)}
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
        private = {op: self._uses(op, shared=False) for op in self._kinds}
        stale = [(self._follow_stream(order, private), order) for order in self._orders]
        between_cores = self._follow_shared()
        for reads, order in stale:
            self._report_stale(self._without_spare_lanes(reads, order), order.cores)
        self._report_stale(between_cores, None)

    def _ops(self, order: LocalOrder) -> Iterable[int]:
        return self._launch.streams[order.cores[0]].ops

    def _uses(self, op: int, shared: bool) -> list[OperandUse]:
        """An instruction's reads and then its writes, of the cells that other cores do, or do not, reach."""
        instruction, reached = self._launch.instructions[op], self._visited_by_others
        overtakes, unit_flag = instruction.needs_barrier(self._launch.hardware), bool(instruction.unit_flag)
        operands = list(_on_chip_operands(instruction))
        written = {cell for view, mode in operands if mode != READ for cell in self._cells.of[view]}
        uses = []
        for view, mode in operands:
            if cells := tuple(cell for cell in self._cells.of[view] if (cell in reached) == shared):
                ordered = tuple(cell for cell in cells if cell not in written) if mode == READ else cells
                uses.append(
                    OperandUse(instruction, view, mode, cells, ordered, overtakes, unit_flag and view.space == "l0c")
                )
        return uses

    def _follow_stream(self, order: LocalOrder, uses: dict[int, list[OperandUse]]) -> list[StaleRead]:
        core, stale = order.cores[0], list[StaleRead]()
        ops = self._launch.streams[core].ops
        conflicts, contents = Conflicts(lambda _, first, __, second: order.precedes(first, second)), Contents()
        for position in order.visits:
            for use in uses[ops[position]]:
                access = Access(core, position, use)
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
        launch, chip, stores = self._launch, self._launch.hardware, list[View]()
        uses = {op: self._uses(op, shared=True) for op in self._kinds} if self._visited_by_others else {}
        wanted = self._watched.copy()
        wanted[[op for op, found in uses.items() if found]] = True
        overtakes = {op: launch.instructions[op].needs_barrier(chip) for op in self._kinds if self._watched[op]}
        conflicts: dict[CoreId | None, Conflicts] = defaultdict(lambda: Conflicts(self._ordering.precedes))
        contents: dict[CoreId, Contents] = defaultdict(Contents)
        stale: list[StaleRead] = []
        for core, position, number in self._in_order(wanted):
            stream = self._launch.streams[core]
            op = stream.ops[position]
            instruction = launch.instructions[op]
            for use in uses.get(op, ()):
                access = Access(core, position, use)
                owner = core.owner(use.view.space, instruction.peer, chip)
                conflicts[owner].visit(access)
                contents[owner].visit(access, stale)
            if op in overtakes:
                place = stream.places[number]
                writes = any(view.space == "gm" for view in instruction.writes)
                mode, cells = (instruction.atomic or WRITE) if writes else READ, self._gm_cells.of[place]
                access = Access(core, position, OperandUse(instruction, place, mode, cells, cells, overtakes[op]))
                if place.tensor in self._stored and launch.rules.gm_races:
                    conflicts[None].visit(access)
                if not self._gm.is_whole(place.tensor):
                    self._gm_contents.visit(access, stale)
                    if writes:
                        stores.append(place)
        self._gm.record(stores, self._gm_cells, self._gm_contents)
        for key, races in _by_lines(race for found in conflicts.values() for race in found.races).items():
            for earlier, later in races:
                self._report_race(key, earlier, later, 1)
        return stale

    def _in_order(self, wanted: np.ndarray) -> Iterator[tuple[CoreId, int, int]]:
        """Core, position and number among the stream's places, for each run of the wanted instructions."""
        found = {}
        for core, stream in self._launch.streams.items():
            at = np.flatnonzero(wanted[stream.ids])
            found[core] = at.tolist(), np.searchsorted(self._launch.gm_positions(stream), at).tolist()
        for core, start, stop in self._ordering.runs:
            positions, numbers = found[core]
            for index in range(bisect_left(positions, start), bisect_left(positions, stop)):
                yield core, positions[index], numbers[index]

    def _report_race(self, key: tuple[object, ...], earlier: Access, later: Access, count: int) -> None:
        pipes = {access.use.instruction.pipe for access in (earlier, later)}
        one_pipe = earlier.core == later.core and len(pipes) == 1
        if earlier.core == later.core:
            self.racing_pipes.add((earlier.use.instruction.pipe, later.use.instruction.pipe))
        describe = partial(self._messages.race, earlier, later)
        mended_by_compiler = one_pipe and pipes <= set(self._launch.rules.compiler_barriers)
        is_harmless = mended_by_compiler or self._are_the_same_store(earlier, later)
        if not (one_pipe or is_harmless):
            self._racing.update((side.use.view.tensor, side.use.instruction.pipe) for side in (earlier, later))
        self._findings.add(key, "warning" if is_harmless else "error", describe, [earlier.core, later.core], count)

    def _are_the_same_store(self, one: Access, other: Access) -> bool:
        """Two cores that do just the same, on the same places, write the same bytes."""
        ours, theirs = self._launch.streams[one.core], self._launch.streams[other.core]
        if not self._launch.rules.twin_stores or one.position != other.position or one.use.mode != WRITE:
            return False
        return (ours.ops, ours.places, ours.immediates) == (theirs.ops, theirs.places, theirs.immediates)

    def _without_spare_lanes(self, reads: list[StaleRead], order: LocalOrder) -> list[StaleRead]:
        """Work on the whole of a partly filled tile is no error, if what the rest becomes is never used."""
        whole_blocks, core = self._launch.rules.whole_blocks, order.cores[0]
        spare = {s.read: None for s in reads if s.is_garbage and (whole_blocks or s.read.use.view.space == "ub")}
        if not spare:
            return reads
        from npusim.checks.garbage import GarbageFlow

        flow = GarbageFlow(self._launch)
        flow.follow(core, order.visits)
        if flow.used and not whole_blocks:
            return reads
        for read in spare:
            if read.position not in flow.used and (read.position in flow.stored or not whole_blocks):
                key, describe = ("lanes", read.use.instruction.site), partial(self._messages.spare_lanes, read)
                self._findings.add(key, "warning", describe, order.cores, len(order.cores))
        return [s for s in reads if not (s.is_garbage and s.read in spare) or s.read.position in flow.used]

    def _report_stale(self, reads: list[StaleRead], cores: list[CoreId] | None) -> None:
        unwritten = {stale.read for stale in reads if stale.writer is None}
        for stale in reads:
            read, writer = stale.read, stale.writer
            tensor = read.use.view.tensor
            if (tensor, read.use.instruction.pipe) in self._racing:
                continue  # the write may be one that is merely not ordered before it
            describe: Callable[[], Text]
            is_error = True
            if writer is None:
                cells = self._gm_cells if tensor.space == "gm" else self._cells
                describe = partial(self._messages.never_written, stale, cells)
            elif writer.use.mode == SPOIL:
                if read in unwritten:
                    continue  # it runs past the padding too, so a pad value would not mend it
                describe = partial(self._messages.spoilt, read, writer)
            elif writer.core != read.core and writer.use.view.tensor.addr == tensor.addr:
                continue  # each kind of core has its own name for the tensor that they share
            elif tensor.may_alias and not stale.overwritten:
                continue  # a second name for another tensor's bytes
            else:
                describe = partial(self._messages.overlap, read, writer, stale.overwritten)
                other = writer.use.view.tensor
                exact = (tensor.addr, tensor.nbytes, tensor.may_alias) == (other.addr, other.nbytes, other.may_alias)
                on_purpose = exact if tensor.may_alias == "exact" else tensor.may_alias
                # Where the allocator chose both places, what another tensor left is as good as unwritten.
                is_error = not on_purpose if stale.overwritten else not (tensor.hand_placed or other.hand_placed)
            lines = (read.use.instruction.site, writer and writer.use.instruction.site)
            key = ("stale", tensor if tensor.may_alias and not is_error else lines)
            on = cores or [read.core]
            self._findings.add(key, "error" if is_error else "warning", describe, on, len(on))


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
            sides = [(side.use.instruction.site, side.use.instruction.pipe) for side in (earlier, later)]
            same_core = earlier.core == later.core
            groups["race", same_core, *(sides if same_core else sorted(sides))].append((earlier, later))
    return groups
