"""Changes to a launch that its author could make, so that their gain can be simulated whatever its front end."""

from collections import defaultdict
from collections.abc import Callable, Container
from dataclasses import replace

from npusim.dtypes import BLOCK
from npusim.errors import Site
from npusim.isa.cells import Cells
from npusim.isa.instruction import Instruction
from npusim.isa.layouts import round_up
from npusim.isa.program import Launch, Program, Stream
from npusim.isa.sync import Flag
from npusim.isa.views import Tensor, View
from npusim.lang.autosync import synchronise

_TWIN_ALIGNMENT = 1024


def with_automatic_sync(launch: Launch) -> Launch:
    bare = _without(launch, lambda each: isinstance(each, Flag) or each.automatic)
    table = list(bare.instructions)
    return replace(bare, instructions=table, streams=synchronise(bare.hardware, table, bare.streams))


def without_barriers(sites: Container[Site], launch: Launch) -> Launch:
    return _without(launch, lambda i: i.op in ("barrier", "sync_all") and i.site in sites and not i.automatic)


def _without(launch: Launch, dropped: Callable[[Instruction], bool]) -> Launch:
    return launch.without([op for op, each in enumerate(launch.instructions) if each.is_sync and dropped(each)])


def _refills(launch: Launch, stream: Stream) -> dict[Tensor, list[int]]:
    """The positions at which each on-chip tensor is filled anew, for those whose old contents are then dead."""
    used = {op: launch.instructions[op] for op in set(stream.ops)}
    cells = Cells(view for each in used.values() for view in (*each.reads, *each.writes) if view.space != "gm")
    refills: dict[Tensor, list[int]] = defaultdict(list)
    fresh: dict[Tensor, set[int]] = defaultdict(set)  # the cells written since the last refill
    filler: dict[Tensor, str] = {}
    drained: set[Tensor] = set()
    stale: set[Tensor] = set()
    for position, op in enumerate(stream.ops):
        each = used[op]
        sources = [view for view in each.reads if view.space != "gm"]
        for view in sources:
            if not fresh[view.tensor].issuperset(cells.of[view]):
                stale.add(view.tensor)
            if filler.get(view.tensor) != each.pipe:
                drained.add(view.tensor)
        for view in each.writes:
            if view.space == "gm":
                continue
            tensor = view.tensor
            overwrites = all(source.tensor is not tensor for source in sources)
            if filler.setdefault(tensor, each.pipe) == each.pipe and overwrites and tensor in drained:
                refills[tensor].append(position)
                drained.remove(tensor)
                fresh[tensor].clear()
            fresh[tensor].update(cells.of[view])
    return {tensor: positions for tensor, positions in refills.items() if tensor not in stale}


def double_buffered(launch: Launch) -> Launch:
    """Each tensor that one pipe refills while another may still be using it gets a second copy, where there is room."""
    launch = launch.addressed
    refills = {id(s.ops): _refills(launch, s) for s in {id(s.ops): s for s in launch.streams.values()}.values()}
    tops, twins = launch.buffer_peaks(), dict[Tensor, Tensor]()
    for old in dict.fromkeys(tensor for found in refills.values() for tensor in found):
        top, size = tops[old.space], launch.hardware.buffers[old.space]  # type: ignore[index]
        # The same offset within a period of the banks keeps its conflicts as they are.
        addr = top + (old.addr - top) % _TWIN_ALIGNMENT
        addr = addr if addr + old.nbytes <= size else round_up(top, BLOCK)
        if addr + old.nbytes <= size:
            twins[old] = Tensor(old.name, old.space, old.shape, old.dtype, old.layout, addr, site=old.site)
            tops[old.space] = addr + old.nbytes
    return with_automatic_sync(_alternating(launch, refills, twins)) if twins else launch


def _alternating(launch: Launch, refills: dict[int, dict[Tensor, list[int]]], twins: dict[Tensor, Tensor]) -> Launch:
    table = list(launch.instructions)
    variants: dict[tuple[int, frozenset[Tensor]], int] = {}

    def variant(op: int, swapped: frozenset[Tensor]) -> int:
        def move(view: View) -> View:
            home = twins[view.tensor] if view.tensor in swapped else view.tensor
            return home.window(view.offset, view.shape, view.strides, view.dtype, view.layout)

        if (op, swapped) not in variants:
            variants[op, swapped] = len(table)
            table.append(table[op].mapped(View, move))
        return variants[op, swapped]

    def alternate(stream: Stream) -> list[int]:
        turns: dict[int, set[Tensor]] = defaultdict(set)
        for tensor in refills[id(stream.ops)].keys() & twins.keys():
            for position in refills[id(stream.ops)][tensor]:
                turns[position].add(tensor)
        touched = {op: {view.tensor for view in (*table[op].reads, *table[op].writes)} for op in set(stream.ops)}
        swapped, ops = frozenset[Tensor](), []
        for position, op in enumerate(stream.ops):
            if position in turns:
                swapped ^= turns[position]
            ops.append(variant(op, own) if (own := swapped & touched[op]) else op)
        return ops

    return replace(launch.with_ops(alternate), instructions=table, tensors=[*launch.tensors, *twins.values()])


def padded_rows(program: Program, alignment: int) -> dict[View, View]:
    """Where GM operands would lie if the rows of their matrices were padded to a multiple of `alignment` bytes."""
    places: dict[Tensor, set[View]] = defaultdict(set)
    for launch in program.launches:
        for stream in launch.streams.values():
            for place in stream.places:
                places[place.tensor].add(place)
    moves: dict[View, View] = {}
    for tensor, views in places.items():
        pitch = max(tensor.view.strides[-2:]) if tensor.layout in ("row", "col") else 1
        old = tensor.dtype.nbytes(pitch)
        by_rows = all(_lies_in_rows(view, old) for view in views)
        if pitch > 1 and old % alignment and by_rows and any(view.pattern.steps for view in views):
            moves |= _with_pitch(tensor, views | {view.form for view in views}, old, round_up(old, alignment))
    return moves


def relocated(moves: dict[View, View], launch: Launch) -> Launch:
    """The launch with some of its GM operands in other places."""
    table = [i.mapped(View, lambda view: moves.get(view, view)) if i.gm in moves else i for i in launch.instructions]
    streams = {core: replace(s, places=[moves.get(p, p) for p in s.places]) for core, s in launch.streams.items()}
    return replace(launch, instructions=table, streams=streams)


def _lies_in_rows(view: View, pitch: int) -> bool:
    width, steps = view.pattern
    return view.offset % pitch + width <= pitch and all(stride % pitch == 0 for _, stride in steps)


def _with_pitch(tensor: Tensor, views: set[View], old: int, new: int) -> dict[View, View]:
    wider = Tensor(tensor.name, "gm", (tensor.nbytes // old * new * 8 // tensor.dtype.bits,), tensor.dtype)
    return {
        view: wider.window(
            view.offset // old * new + view.offset % old,
            view.shape,
            tuple(s * new // old if view.dtype.nbytes(s) % old == 0 else s for s in view.strides),
            view.dtype,
        )
        for view in views
    }
