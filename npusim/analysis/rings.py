"""Rings that are overrun: a slot is filled again before anything has read it."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple

from npusim.errors import Site
from npusim.isa.instruction import Instruction
from npusim.isa.program import Program
from npusim.isa.views import Tensor
from npusim.lang.buffers import ring_stages

_MOST_ADDED = 6
_MOST_RINGS = 3


class Overrun(NamedTuple):
    """The rings that are allocated at `site` need `stages`, or else `refill` overwrites what `slot` holds."""

    site: Site
    slot: Tensor
    refill: Instruction
    stages: int


def _lost(program: Program) -> Iterator[tuple[Tensor, Instruction]]:
    for launch in program.launches:
        for stream in {id(each.ops): each for each in launch.streams.values()}.values():
            unread: dict[Tensor, set[int]] = {}
            for each in map(launch.instructions.__getitem__, stream.ops):
                for view in each.reads:
                    unread.pop(view.tensor, None)
                for view in each.writes[:1]:
                    if view.tensor.stages and not each.element_beside and each.op != "fill" and each.peer is None:
                        if view.offset in unread.setdefault(view.tensor, set()):
                            yield view.tensor, each
                        unread[view.tensor].add(view.offset)


def overruns(program: Program, trace: Callable[[], Program]) -> Iterator[Overrun]:
    """Those that more stages cure, with the fewest that do. `trace` traces the program again."""
    first = {slot.site: (slot, refill) for slot, refill in reversed(list(_lost(program))) if slot.site}
    for site, (slot, refill) in islice(first.items(), _MOST_RINGS):
        for stages in range(slot.stages + 1, slot.stages + _MOST_ADDED + 1):
            with ring_stages({site: stages}):
                cured = all(other.site != site for other, _ in _lost(trace()))
            if cured:
                yield Overrun(site, slot, refill, stages)
                break
