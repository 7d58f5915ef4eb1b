"""Addresses for tensors in UB that end their bank conflicts."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from npusim.dtypes import BLOCK
from npusim.isa.instruction import Instruction
from npusim.isa.layouts import round_up
from npusim.isa.program import Launch
from npusim.isa.views import Tensor, View

_MOST_MOVES = 3
_MOST_INSTRUCTIONS = 24


class Placement(NamedTuple):
    """The instruction with the most conflicts, the tensor there that the first moved one met, and the new addresses."""

    worst: Instruction
    other: Tensor
    addresses: dict[Tensor, int]


def _twins(addresses: Mapping[Tensor, int]) -> dict[Tensor, Tensor]:
    return {t: Tensor(t.name, t.space, t.shape, t.dtype, t.layout, addr, site=t.site) for t, addr in addresses.items()}


def _tensors(instruction: Instruction) -> list[Tensor]:
    return list(dict.fromkeys(view.tensor for view in (*instruction.reads, *instruction.writes)))


def _in(twins: Mapping[Tensor, Tensor], instruction: Instruction) -> Instruction:
    def move(view: View) -> View:
        return twins.get(view.tensor, view.tensor).window(
            view.offset, view.shape, view.strides, view.dtype, view.layout
        )

    return instruction if twins.keys().isdisjoint(_tensors(instruction)) else instruction.mapped(View, move)


def moved(addresses: Mapping[Tensor, int], launch: Launch) -> Launch:
    launch, twins = launch.addressed, _twins(addresses)
    table, tensors = [_in(twins, each) for each in launch.instructions], [twins.get(t, t) for t in launch.tensors]
    return replace(launch, instructions=table, tensors=tensors)


def placement(launch: Launch) -> Placement | None:
    """A few moves, if they end at least half of the conflicts. One tensor's own strides cannot be mended so."""
    chip, runs = launch.hardware, zip(launch.instructions, launch.counts.tolist(), strict=True)
    costs = {(each, n): n * each.cost(chip).bank_conflicts for each, n in runs if n and each.pipe == "v"}
    judged = sorted(costs, key=lambda run: (-costs[run], -run[1]))[:_MOST_INSTRUCTIONS]

    def conflicts(addresses: dict[Tensor, int]) -> list[float]:
        twins = _twins(addresses)
        return [count * _in(twins, each).cost(chip).bank_conflicts for each, count in judged]

    found, left = dict[Tensor, int](), conflicts({})
    while any(left) and len(found) < _MOST_MOVES:
        tensors = [t for t in _tensors(judged[left.index(max(left))][0])[::-1] if t not in found]
        options = [found | {t: addr} for t in tensors for addr in _free_addresses(launch, t, found)]
        best = min(options, key=lambda option: sum(conflicts(option)), default=found)
        if sum(after := conflicts(best)) >= sum(left):
            break
        found, left = best, after
    if not found or 2 * sum(left) > sum(conflicts({})):
        return None
    worst, first = judged[0][0], next(iter(found))
    others = [t for t in _tensors(worst) if t is not first]
    # Its partner is the one whose own move helps most.
    helps = {
        t: min((conflicts({t: a})[0] for a in _free_addresses(launch, t, {})), default=costs[judged[0]]) for t in others
    }
    return Placement(worst, min(helps, key=helps.__getitem__), found) if others else None


def _free_addresses(launch: Launch, tensor: Tensor, addresses: Mapping[Tensor, int]) -> Iterator[int]:
    """Each bank group, near its place, above all the others, and in each later row of banks."""
    banks, size = launch.hardware.vector.banks, launch.hardware.buffers["ub"]
    starts = {t: addresses.get(t, t.addr) for t in launch.tensors if t.space == "ub" and t is not tensor}

    def is_free(addr: int) -> bool:
        return all(addr + tensor.nbytes <= start or start + t.nbytes <= addr for t, start in starts.items())

    if banks and is_free(tensor.addr):  # one that shares its bytes may mean to
        top = round_up(max((start + t.nbytes for t, start in starts.items()), default=0), BLOCK)
        for base in dict.fromkeys((tensor.addr, top, *range(banks.bank_stride, size, banks.bank_stride))):
            near = range(base, min(base + banks.groups * BLOCK, size - tensor.nbytes + 1), BLOCK)
            yield from filter(is_free, near)
