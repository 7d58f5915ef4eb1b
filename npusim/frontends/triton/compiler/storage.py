"""Where tiles lie on the chip, and whether a program's tiles fit UB."""

from __future__ import annotations

from bisect import insort
from collections import Counter, deque
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

from npusim.dtypes import BLOCK
from npusim.errors import Diagnostic
from npusim.isa.layouts import round_up
from npusim.isa.views import show_shape

from ..language.functions import ELEMENTWISE
from ..language.program import EFFECTS, VIEWS, Node
from ..language.types import BOOLEAN

STAGES = 2
"""The copies of a multibuffered tile."""
_MOST_LISTED = 8
_COPIED = frozenset(("load", "receive", "to_l1", "send", "mmad"))


def needed(nodes: list[Node]) -> list[Node]:
    """The nodes that a store or the Scalar unit depends on, with their uses counted. The rest only made addresses."""
    for node in nodes:
        node.uses = 0
    kept = []
    for node in reversed(nodes):
        if node.uses or node.steers or node.op in EFFECTS:
            kept.append(node)
            stores = node.op == "store" or (node.stored and node.op in VIEWS)
            for source in node.inputs:
                if source.__class__ is Node:
                    source.uses += 1
                    source.stored |= stores
    return kept[::-1]


def ring_key(node: Node) -> Hashable:
    """The same for the runs of one line of a loop."""
    return id(node.place), node.op


def multibuffered(nodes: list[Node]) -> dict[Hashable, int]:
    """How many tiles each line makes that is in a loop, and whose tiles a copy fills or empties."""
    keys = [ring_key(node) for node in nodes if node.op in _COPIED or (node.stored and node.op not in VIEWS)]
    return {key: count for key, count in Counter(keys).items() if count > 1} if len(set(keys)) < len(keys) else {}


@dataclass(eq=False, slots=True)
class Block:
    """Bytes of a buffer, which are free again once `uses` more reads have passed."""

    heap: Heap
    address: int
    size: int
    uses: int = 0
    ring: _Ring | None = None


@dataclass(slots=True)
class _Ring:
    left: int
    slots: int = 0
    free: deque[Block] = field(default_factory=deque)


class Heap:
    """First fit in one buffer. It may run past the end, since the real compiler may pack better than this."""

    def __init__(self, alignment: int, rings: Mapping[Hashable, int]) -> None:
        self._alignment, self._counts = alignment, rings
        self._taken: list[tuple[int, int]] = []
        self._rings: dict[Hashable, _Ring] = {}

    def take(self, size: int, key: Hashable = None) -> Block:
        """The tiles of a multibuffered line keep their slots, and use them in turn."""
        ring = self._rings.get(key)
        if ring is None and key in self._counts:
            ring = self._rings[key] = _Ring(self._counts[key])
        if ring:
            ring.left -= 1
            if ring.slots >= STAGES and ring.free and ring.free[0].size >= size:
                return ring.free.popleft()
            ring.slots += 1
        size, address = round_up(size, self._alignment), 0
        for start, end in self._taken:
            if start - address >= size:
                break
            address = end
        insort(self._taken, (address, address + size))
        return Block(self, address, size, 0, ring)

    def give_back(self, block: Block) -> None:
        freed = deque([block])
        if ring := block.ring:
            ring.free.append(block)
            if ring.left > 0:
                return
            freed, ring.free = ring.free, deque()
        for each in freed:
            self._taken.remove((each.address, each.address + each.size))


@lru_cache(1024)
def _padded(shape: tuple[int, ...], bits: int) -> int:
    """Rows fill whole blocks, except the pairs that `join` makes, which the compiler interleaves."""
    extents = [extent for extent in shape if extent > 1] or [1]
    pairs = extents.pop() if extents[-1] == 2 and len(extents) > 1 else 1
    return prod(extents[:-1]) * round_up(-(-extents[-1] * pairs * bits // 8), BLOCK)


def _bytes(node: Node) -> int:
    return _padded(node.shape, node.dtype.primitive_bitwidth)


class Peak(NamedTuple):
    """The tiles that are live at once, and their bytes."""

    size: int
    node: Node
    tiles: dict[Node, int]


def _moments(nodes: list[Node]) -> Iterator[tuple[Node, list[Node], dict[Node, int]]]:
    """Each node, the tiles that it reads, and all the live tiles. A result takes the place of an operand that ends."""
    owner: dict[Node, Node] = {}
    uses, live = Counter[Node](), dict[Node, int]()
    for node in nodes:
        read = [owner[source] for source in node.inputs if source.__class__ is Node and source in owner]
        uses.subtract(read)
        if node.op in VIEWS and read:
            owner[node] = read[0]
            uses[read[0]] += node.uses
        elif node.op not in (*EFFECTS, "send", "to_l1", "mmad"):
            yield node, read, live
            owner[node], uses[node] = node, node.uses
            if node.op in ELEMENTWISE or node.op == "insert":
                for ended in (tile for tile in read if not uses[tile]):
                    live.pop(ended, None)
            live[node] = _bytes(node)
            yield node, [node], live
        for tile in (*read, node):
            if not uses[tile]:
                live.pop(tile, None)


class Demand:
    """What a program needs of UB: `likely` by our plan, `doubled` with multibuffering, and `certain` by any plan.

    The last counts only loaded tiles and the operands of one operation, unpadded, and neither masks nor indices.
    """

    def __init__(self, nodes: list[Node], rings: Mapping[Hashable, int]) -> None:
        self.likely = self.certain = Peak(0, nodes[0], {})
        self.doubled, left, held = 0, dict(rings), dict[Hashable, int]()
        for node, operands, live in _moments(nodes):
            if (size := sum(live.values())) > self.likely.size:
                self.likely = Peak(size, node, dict(live))
            if size > self.certain.size:
                sure = (n for n in live if n.loaded and n.dtype.kind != BOOLEAN and (n.op == "load" or n in operands))
                unfolded = (n for n in sure if not n.op == node.op == "cast")  # a cast there and back is dropped
                tiles = {each: prod(each.shape) * each.dtype.itemsize for each in unfolded}
                if sum(tiles.values()) > self.certain.size:
                    self.certain = Peak(sum(tiles.values()), node, tiles)
            if node in live and (key := ring_key(node)) in left:
                left[key] -= 1
                held[key] = STAGES * _bytes(node) * (left[key] > 0)
            single = sum(size for tile, size in live.items() if not held.get(ring_key(tile)))
            self.doubled = max(self.doubled, single + sum(held.values()))

    @staticmethod
    def is_small(nodes: list[Node], room: int) -> bool:
        """Whether the tiles would fit if none were ever freed."""
        return STAGES * sum([_bytes(node) for node in nodes]) <= room

    def fault(self, room: int, chip: str, constants: Mapping[str, Any], is_split: bool) -> Diagnostic | None:
        """The compiler cuts up the tiles of a kernel that `is_split` between Cube and vector, so nothing is certain."""
        if self.likely.size <= room:
            return None
        is_error = self.certain.size > room and not is_split
        size, node, tiles = self.certain if is_error else self.likely
        verdict = (
            f"UB overflows: at least {size:,} B needed" if is_error else f"UB may overflow: about {size:,} B needed"
        )
        lines = [f"{verdict}, {room:,} B available on {chip}. These tiles are live here:"]
        for tile, held in sorted(tiles.items(), key=lambda item: -item[1])[:_MOST_LISTED]:
            lines.append(f"{held:>11,} B  {show_shape(tile.shape)} {tile.dtype}  {tile.op} at {tile.place.site}")
        lines += self._what_fits(room, constants)
        lines += ["The run goes on as if they fit, since the real compiler may need less."] * (not is_error)
        where = (str(node.place.site),)
        return Diagnostic("capacity", "\n  ".join(lines), where, "error" if is_error else "warning")

    def _what_fits(self, room: int, constants: Mapping[str, Any]) -> list[str]:
        size, _, tiles = self.likely
        largest = max(tiles, key=tiles.__getitem__)
        names = {value: name for name, value in sorted(constants.items(), key=_is_block) if type(value) is int}
        for extent in sorted(largest.shape, key=lambda n: (not _is_block((names.get(n, ""), n)), n not in names, -n)):
            scaling = sum(held for tile, held in tiles.items() if extent in tile.shape)
            fits = extent * (room - size + scaling) // scaling
            fits -= fits % BLOCK if fits > BLOCK else 0
            if fits > 0:
                block = f"{names[extent]}={fits}" if extent in names else f"{fits:,}"
                return [f"The largest block that fits is about {block}, in place of {extent}, without multibuffering."]
        return []


def _is_block(constant: tuple[str, Any]) -> bool:
    return "BLOCK" in constant[0].upper() or "TILE" in constant[0].upper()
