"""What conflicts in UB's banks cost a vector instruction."""

from collections import Counter
from functools import lru_cache
from typing import NamedTuple

from npusim.dtypes import BLOCK
from npusim.hardware.model import Banks
from npusim.isa.layouts import ceil_div
from npusim.isa.views import View

_SAMPLED_REPEATS = 4


class Walk(NamedTuple):
    """How an operand moves through UB, in 32-byte blocks."""

    start: int
    blocks: int
    block_stride: int
    repeat_stride: int

    def at(self, repeat: int) -> set[int]:
        first = self.start + repeat * self.repeat_stride
        return {first + block * self.block_stride for block in range(self.blocks)}


def walk(view: View, per_repeat: int, repeated: bool = False) -> Walk:
    """The blocks that an operand in machine form touches."""
    strides = [view.dtype.nbytes(stride) // BLOCK for stride in view.strides[:-1]]
    start = view.address // BLOCK
    if view.ndim == 3:
        return Walk(start, view.shape[1], strides[1], strides[0])
    blocks = 1 if repeated else ceil_div(view.dtype.nbytes(min(per_repeat, view.shape[-1])), BLOCK)
    return Walk(start, blocks, 1, strides[0] if strides else 0 if repeated else blocks)


@lru_cache(maxsize=65536)
def cycles_per_repeat(banks: Banks, reads: tuple[Walk, ...], write: Walk | None, repeats: int) -> float:
    """The mean cycles that the banks need for a repeat. After the first the pattern is periodic, so a few tell."""
    first = _repeat_cycles(banks, reads, write, 0)
    later = [_repeat_cycles(banks, reads, write, repeat) for repeat in range(1, min(repeats, 1 + _SAMPLED_REPEATS))]
    return (first + (repeats - 1) * sum(later) / len(later)) / repeats if later else first


def _repeat_cycles(banks: Banks, reads: tuple[Walk, ...], write: Walk | None, repeat: int) -> float:
    def bank(block: int) -> tuple[int, int]:
        return block % banks.groups, block * BLOCK // banks.bank_stride % banks.banks_per_group

    def most(places: list[int] | list[tuple[int, int]]) -> int:
        return max(Counter(places).values(), default=0)

    read = [bank(block) for block in set().union(*(walk.at(repeat) for walk in reads))]
    written = [bank(block) for block in write.at(repeat + 1)] if write else []
    cycles = max(ceil_div(most([group for group, _ in read]), banks.reads_per_group), most(read))
    cycles = max(cycles, most([group for group, _ in written]))
    # Writes trail reads by one repeat, which is why working in place is free.
    trailing = {bank(block) for block in write.at(repeat - 1)} if write and repeat else set()
    return max(cycles, 1 + banks.read_write_cycles) if trailing.intersection(read) else cycles
