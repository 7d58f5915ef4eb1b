"""Rewrites that drop or move loads, as a kernel's author would: hoisting one out of a loop, and issuing one early."""

from array import array
from collections import Counter
from collections.abc import Callable, Container, Iterator
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from npusim.analysis.rewrites import with_automatic_sync
from npusim.errors import Site
from npusim.isa.instruction import Instruction
from npusim.isa.program import Launch, Stream
from npusim.isa.scalar import Load
from npusim.isa.sync import Flag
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
    loads, table = _constant_loads(launch), launch.instructions

    @cache
    def overwritten_by(op: int) -> list[int]:
        written = (*table[op].writes, *table[op].spoils)
        return [load for load in loads if any(_meet(view, table[load].writes[0]) for view in written)]

    def find(stream: Stream) -> list[int]:
        places = dict(zip(launch.gm_positions(stream).tolist(), stream.places, strict=True))
        held, found = dict[int, View](), []
        for position, op in enumerate(stream.ops):
            if op in held and held[op] is places[position]:
                found.append(position)
                continue
            for load in overwritten_by(op):
                held.pop(load, None)
            if op in loads:
                held[op] = places[position]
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
    """The loads that could go ahead of a read of the vector unit's results. `launch` is an addressed one."""
    table, loads = launch.instructions, _constant_loads(launch)
    results = {view.tensor for each in table if each.pipe == "v" for view in each.writes}
    read, passed, closed = -1, dict[int, Instruction](), False
    for position, op in enumerate(stream.ops):
        each = table[op]
        if isinstance(each, Load) and each.src.tensor in results and (read < 0 or closed):
            read, passed, closed = position, {}, False
        if read < 0 or each.automatic:
            continue
        if op in loads and position - read < _FARTHEST:
            closed = True
            views = (view for other in passed.values() for view in (*other.reads, *other.writes))
            if not any(_meet(view, each.writes[0]) for view in views):
                yield HeldLoad(position, read)
                continue
        read = -1 if each.is_sync else read
        passed[op] = each


def prefetched(launch: Launch) -> Launch:
    """Each held load is issued just before the read that held it."""
    if has_own_flags(launch) or launch.steered:  # its address may depend on that read
        return launch
    launch = launch.addressed

    def order(stream: Stream) -> np.ndarray:
        rank = np.arange(len(stream), dtype=float)
        for position, behind in held_loads(launch, stream):
            rank[position] = behind - 0.5
        return np.argsort(rank, kind="stable")

    return _rearranged(launch, order)
