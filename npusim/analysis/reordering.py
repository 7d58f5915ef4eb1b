"""Rewrites that drop or move loads, as a kernel's author would: hoisting one out of a loop, and issuing one early."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterator
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from npusim.analysis.rewrites import with_automatic_sync
from npusim.errors import Site
from npusim.isa.instruction import PIPES, Instruction
from npusim.isa.program import Launch, Stream
from npusim.isa.scalar import Load, VectorCount
from npusim.isa.sync import Barrier, Flag, WaitFlag
from npusim.isa.transfer import Copy
from npusim.isa.views import View

_FARTHEST = 2000
"""How many instructions a load may overtake."""


def has_own_flags(launch: Launch) -> bool:
    return any(isinstance(each, Flag) and not each.automatic for each in launch.instructions)


def _constant_loads(launch: Launch) -> set[int]:
    """The ids of the copies from tensors that the launch does not write."""
    written = {view.tensor for each in launch.instructions for view in each.writes}
    copies = ((op, each) for op, each in enumerate(launch.instructions) if isinstance(each, Copy))
    return {op for op, each in copies if each.src.space == "gm" and each.src.tensor not in written}


def _meet(one: View, other: View) -> bool:
    """Whether two on-chip views may share a byte."""
    apart = one.address + one.pattern.span <= other.address or other.address + other.pattern.span <= one.address
    return one.space == other.space and not apart


def _rearranged(launch: Launch, order: Callable[[Stream], np.ndarray]) -> Launch:
    """`order` gives the positions that each stream is to run, in their new order."""
    streams, shared = {}, dict[bytes, "array[int]"]()
    for core, stream in launch.streams.items():
        positions = order(stream)
        ids = stream.ids[positions]

        def beside(held: list[Any], has: np.ndarray) -> list[Any]:
            return [held[number] for number in (np.cumsum(has[stream.ids]) - 1)[positions[has[ids]]]]  # noqa: B023

        ops = shared.setdefault(ids.tobytes(), array("i", ids.tobytes()))
        places, numbers = beside(stream.places, launch.touches_gm), beside(stream.immediates, launch.takes_immediates)
        streams[core] = Stream(ops, places, [], numbers)
    changed = replace(launch, streams=streams)
    return changed if has_own_flags(launch) else with_automatic_sync(changed)


def _reloads(launch: Launch) -> Callable[[Stream], list[int]]:
    """Finds the positions of the loads whose target still holds the very bytes that they fetch."""
    table, firsts = launch.instructions, dict[tuple[Any, ...], int]()
    # Equal loads on different lines, as in an unrolled loop, count as the first of them.
    loads = {op: firsts.setdefault(tuple(table[op].arguments().items()), op) for op in _constant_loads(launch)}

    @cache
    def overwritten_by(op: int) -> list[int]:
        written = (*table[op].writes, *table[op].spoils)
        return [load for load in firsts.values() if any(_meet(view, table[load].writes[0]) for view in written)]

    def find(stream: Stream) -> list[int]:
        places = dict(zip(launch.gm_positions(stream).tolist(), stream.places, strict=True))
        held, found = dict[int, View](), []
        for position, op in enumerate(stream.ops):
            if op in loads and held.get(loads[op]) is places[position] and not launch.takes_immediates[op]:
                found.append(position)
                continue
            for load in overwritten_by(op):
                held.pop(load, None)
            if op in loads:
                held[loads[op]] = places[position]
        return found

    return find


def repeated_loads(launch: Launch) -> dict[Site, str]:
    """The lines of which at least every second load is needless, with the tensor that they read."""
    launch = launch.addressed
    find, runs, needless, names = _reloads(launch), Counter[Site](), Counter[Site](), {}
    for op in _constant_loads(launch):
        runs[launch.instructions[op].site] += int(launch.counts[op])
    for stream in launch.streams.values():
        for each in (launch.instructions[stream.ops[position]] for position in find(stream)):
            needless[each.site] += 1
            names[each.site] = each.reads[0].tensor.name
    return {site: name for site, name in names.items() if 2 * needless[site] >= runs[site]}


def hoisted(sites: Container[Site], launch: Launch) -> Launch:
    launch = launch.addressed
    find = _reloads(launch)

    def order(stream: Stream) -> np.ndarray:
        dropped = [position for position in find(stream) if launch.instructions[stream.ops[position]].site in sites]
        return np.delete(np.arange(len(stream)), dropped)

    return _rearranged(launch, order)


class HeldLoad(NamedTuple):
    """A load at `position`, which is issued only after the scalar read at `behind`, though it need not be."""

    position: int
    behind: int


def held_loads(launch: Launch, stream: Stream) -> Iterator[HeldLoad]:
    """The loads that could go ahead of a wait for the vector unit's results. `launch` is an addressed one."""
    table, loads = launch.instructions, _constant_loads(launch)
    loads -= _irregular(launch, stream) if launch.steered else set()
    results = {view.tensor for each in table if each.pipe == "v" for view in each.writes}
    read, passed, closed = -1, dict[int, Instruction](), False
    for position, op in enumerate(stream.ops):
        each = table[op]
        waits = isinstance(each, WaitFlag) and (each.source, each.target) == ("v", "s")
        waits = waits or isinstance(each, VectorCount) or (isinstance(each, Load) and each.src.tensor in results)
        if waits and (read < 0 or closed):
            read, passed, closed = position, {}, False
        if read < 0 or each.automatic or isinstance(each, Flag):
            continue
        if op in loads and position - read < _FARTHEST:
            closed = True
            views = (view for other in passed.values() for view in (*other.reads, *other.writes))
            if not any(_meet(view, each.writes[0]) for view in views):
                yield HeldLoad(position, read)
                continue
        stops = each.is_sync and not (isinstance(each, Barrier) and each.drains == "v")
        read = -1 if stops or each.pipe == "mte2" else read
        passed[op] = each


def _irregular(launch: Launch, stream: Stream) -> set[int]:
    """The ids whose line does not step evenly through GM, so that its addresses may come from a value."""
    offsets = defaultdict(list)
    for position, place in zip(launch.gm_positions(stream).tolist(), stream.places, strict=True):
        offsets[launch.instructions[stream.ops[position]].site, place.tensor].append(place.offset)
    sites = {site for (site, _), at in offsets.items() if len(at) < 3 or len(set(np.diff(at))) > 1}
    return {op for op, each in enumerate(launch.instructions) if each.site in sites}


def prefetched(launch: Launch) -> Launch:
    """Each held load is issued just before the wait that held it, with the flags that its pipe runs first."""
    launch = launch.addressed

    def order(stream: Stream) -> np.ndarray:
        rank, loading = np.arange(len(stream), dtype=float), launch.pipe_index[stream.ids] == PIPES.index("mte2")
        for position, behind in held_loads(launch, stream):
            rank[behind + np.flatnonzero(loading[behind : position + 1])] = behind - 0.5
        return np.argsort(rank, kind="stable")

    return _rearranged(launch, order)
