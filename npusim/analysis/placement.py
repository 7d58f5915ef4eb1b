"""Addresses for tensors in UB that end their bank conflicts."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import islice, pairwise
from typing import NamedTuple

from npusim.dtypes import BLOCK
from npusim.isa.instruction import Instruction
from npusim.isa.layouts import round_up
from npusim.isa.program import Launch
from npusim.isa.views import Tensor, View

_MOST_MOVES = 3
_MOST_INSTRUCTIONS = 24


class Placement(NamedTuple):
    """The instruction with the most conflicts, the tensor that the first moved one met there, and `chosen` addresses.

    `addresses` has those of the tensors that follow them too.
    """

    worst: Instruction
    other: Tensor
    chosen: dict[Tensor, int]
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

    def conflicts(chosen: dict[Tensor, int]) -> list[float]:
        twins = _twins(_with_followers(launch, chosen))
        return [count * _in(twins, each).cost(chip).bank_conflicts for each, count in judged]

    found, left = dict[Tensor, int](), conflicts({})
    while any(left) and len(found) < _MOST_MOVES:
        tensors = [t for t in _tensors(judged[left.index(max(left))][0])[::-1] if t not in found]
        options = [option for tensor in tensors for option in _options(launch, tensor, found)]
        best = min(options, key=lambda option: sum(conflicts(option)), default=found)
        if sum(after := conflicts(best)) >= sum(left):
            break
        found, left = best, after
    if not found or 2 * sum(left) > sum(conflicts({})):
        return None
    worst, first = judged[0][0], next(iter(found))

    def without(tensor: Tensor) -> float:
        """The least conflicts with this one in other banks. The partner is the one whose own move helps most."""
        moves = (_twins({tensor: addr}) for addr in _addresses(launch, tensor.addr))
        return min(_in(twins, worst).cost(chip).bank_conflicts for twins in moves)

    others = [t for t in _tensors(worst) if t not in next(slots for slots in _allocations(launch) if first in slots)]
    return Placement(worst, min(others, key=without), found, _with_followers(launch, found)) if others else None


def _with_followers(launch: Launch, chosen: Mapping[Tensor, int]) -> dict[Tensor, int]:
    """The new address of each tensor that moves. Those that an allocator places come after the one before them."""
    addresses, shift = {}, 0
    for first, *others in _allocations(launch):
        if first in chosen:
            addr = chosen[first]
            for tensor in (first, *others):
                addresses[tensor], shift, addr = addr, addr - tensor.addr, round_up(addr + tensor.nbytes, BLOCK)
        elif first.follows and shift > 0:
            shift = round_up(shift, first.follows)
            addresses |= {tensor: tensor.addr + shift for tensor in (first, *others)}
    return addresses


def _allocations(launch: Launch) -> Iterator[list[Tensor]]:
    """In order of address: each tensor of UB, or each ring's slots."""
    tensors = iter(sorted((t for t in launch.tensors if t.space == "ub"), key=lambda t: t.addr))
    return ([first, *islice(tensors, max(0, first.stages - 1))] for first in tensors)


def _addresses(launch: Launch, *bases: int) -> Iterator[int]:
    """Each bank group, after each of these bytes and in each later row of banks."""
    if banks := launch.hardware.vector.banks:
        for base in dict.fromkeys(
            (*bases, *range(banks.bank_stride, launch.hardware.buffers["ub"], banks.bank_stride))
        ):
            yield from range(base, base + banks.groups * BLOCK, BLOCK)


def _options(launch: Launch, tensor: Tensor, chosen: dict[Tensor, int]) -> Iterator[dict[Tensor, int]]:
    """The moves so far and one more, which fits and makes no overlap. A ring moves as a whole."""
    tensors = [t for t in launch.tensors if t.space == "ub"]
    tensor = next((slots[0] for slots in _allocations(launch) if tensor in slots), tensor)

    def overlaps(addresses: Mapping[Tensor, int]) -> set[Tensor]:
        spans = sorted(((addresses.get(t, t.addr), t) for t in tensors), key=lambda span: span[0])
        pairs = ((t, u) for (start, t), (then, u) in pairwise(spans) if then < start + t.nbytes)
        return {each for pair in pairs for each in pair}

    now, shared, size = _with_followers(launch, chosen), overlaps({}), launch.hardware.buffers["ub"]
    start, top = now.get(tensor, tensor.addr), max(now.get(t, t.addr) + t.nbytes for t in tensors)
    if tensor in tensors and tensor not in shared and tensor not in chosen:  # one that shares its bytes may mean to
        for addr in _addresses(launch, start, round_up(top, BLOCK)):
            after = _with_followers(launch, option := chosen | {tensor: addr})
            fits = all(at + t.nbytes <= size for t, at in after.items()) and overlaps(after) <= shared
            if fits and (addr >= start or not tensor.follows):
                yield option
