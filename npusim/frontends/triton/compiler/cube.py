"""Kernels with `dot`: which nodes the cube core takes, and the tiles that pass between the cores through GM."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

from npusim.hardware import Hardware
from npusim.isa.layouts import FRACTAL, round_up, spans
from npusim.isa.views import Tensor, View
from npusim.lang.core import Core

from ..language.memory import Access, Piece
from ..language.program import Node
from .storage import STAGES, Heap, needed, ring_key
from .vector import Compiled, Tile, VectorLowering, gm_view, size_in, stored

CUBE_OPS = frozenset(("to_l1", "mmad", "drain"))
_K_MULTIPLE = 32
"""A slice of K starts on a fractal, whatever the type."""


def _like(node: Node, op: str, inputs: tuple[Any, ...], options: Any) -> Node:
    return Node(op, inputs, (), options, node.shape, node.dtype, True, node.place, node.ticks)


def _corner(node: Node) -> Piece | None:
    """The one piece of an access, if it is the top left of a matrix whose rows or columns are runs of GM."""
    pieces = node.options.pieces
    if len(pieces) != 1 or pieces[0].start != (0, 0) or min(pieces[0].strides) < 0:
        return None
    shape, offset, strides = pieces[0].shape, pieces[0].offset, pieces[0].strides
    if any(extent > 1 and not stride for extent, stride in zip(shape, strides, strict=True)):
        return None
    # An axis of one element may count as the contiguous one.
    strides = tuple(stride or (shape[1 - axis] if strides[1 - axis] == 1 else 1) for axis, stride in enumerate(strides))
    return Piece((0, 0), shape, offset, strides) if 1 in strides else None


def partition(nodes: list[Node], chip: Hardware) -> list[Node]:
    """Rewrite a program's products for the Cube.

    `to_l1` is a load by the cube core, `mmad` a product that may add to the last, and `drain` a store out of L0C.
    Any other operand is sent by the vector core, and any other result received by it.
    An operand's options are the extents of it that are not zero, and likewise those of an mmad.
    """
    written = {node.options.buffer for node in nodes if node.op == "store"}
    operands: dict[Node, Node] = {}
    rewritten: list[Node] = []

    def operand(node: Node) -> tuple[Node, bool]:
        turned = node.op == "permute" and node.options == (1, 0)
        source = node.inputs[0] if turned else node
        if source not in operands:
            is_plain = source.op == "load" and source.inputs == (0,) and source.options.buffer not in written
            if piece := is_plain and not source.options.discrete and _corner(source):
                operands[source] = _like(source, "to_l1", (), Access(source.options.buffer, [piece]))
            else:
                operands[source] = _like(source, "send", (source,), None)
            rewritten.append(operands[source])
        return operands[source], turned

    for node in nodes:
        if node.op == "dot":
            (a, a_turned), (b, b_turned) = map(operand, node.inputs)
            node.op, node.inputs = "mmad", (a, b)
            node.options = _extents(a, a_turned)[0], _extents(b, b_turned)[1], a_turned, b_turned
        elif node.op == "add":
            _accumulate(node)
        rewritten.append(node)
    return needed(_deliver(needed(rewritten), chip))


def _extents(operand: Node, turned: bool) -> tuple[int, ...]:
    shape = operand.options.pieces[0].shape if operand.op == "to_l1" else operand.shape
    return shape[::-1] if turned else shape


def _accumulate(node: Node) -> None:
    """Make an mmad of `sum + dot(a, b)`, if the sum is zero or is still in L0C."""

    def is_spare(source: Any) -> bool:
        return source.__class__ is Node and source.op == "mmad" and source.uses == 1 and source.shape == node.shape

    for total, product in (node.inputs, node.inputs[::-1]):
        if is_spare(product) and len(product.inputs) == 2:
            continues = is_spare(total) and total.options[:2] == product.options[:2]
            if continues or (total.__class__ is not Node and total == 0):
                node.op, node.options, node.place = "mmad", product.options, product.place
                node.inputs = (*product.inputs, total) if continues else product.inputs
                return


def _deliver(nodes: list[Node], chip: Hardware) -> list[Node]:
    """The cores are not ordered through a user's tensor, so FixPipe stores only to one that nothing else touches."""

    def drained(store: Node) -> Node | None:
        value = store.inputs[0]
        if value.__class__ is Node and value.op == "cast" and value.options[1:] == ("rint", False):
            value = value.inputs[0]
        if value.__class__ is not Node or value.op != "mmad" or not (piece := _corner(store)):
            return None
        casts = stored(store.dtype).name in chip.fixpipe.casts.get(stored(value.dtype).name, ())
        fits = piece.strides[1] == 1 and all(a <= b for a, b in zip(piece.shape, value.options, strict=False))
        return value if casts and fits else None

    accesses = [node for node in nodes if node.op in ("load", "store")]
    results = {node: drained(node) for node in accesses if node.op == "store" and chip.path("l0c", "gm")}
    shared = {node.options.buffer for node in accesses if not results.get(node)}
    received: dict[Node, Node] = {}
    rewritten: list[Node] = []
    for node in nodes:
        if node.op == "store" and node.options.buffer not in shared:
            node = _like(node, "drain", (results[node],), replace(node.options, pieces=[_corner(node)]))
        elif node.op != "mmad":
            for source in node.inputs:
                if source.__class__ is Node and source.op == "mmad" and source not in received:
                    received[source] = _like(source, "receive", (source,), source.options[:2])
                    rewritten.append(received[source])
            node.inputs = tuple(received.get(each, each) if each.__class__ is Node else each for each in node.inputs)
        rewritten.append(node)
    return rewritten


class _Workspace:
    """Stands where an access has a user's tensor."""

    def __init__(self, view: View) -> None:
        self.view = view


class MixedLowering(VectorLowering):
    """Lowers one core's part of a program. Both cores pass their tiles in program order, so neither can hang.

    Each direction has a flag that says a tile is there, one that says it was taken, and STAGES slots.
    """

    def __init__(self, core: Core, compiled: Compiled, rings: Mapping[Hashable, int]) -> None:
        super().__init__(core, compiled, rings)
        halves: dict[Hashable, int] = dict.fromkeys(("l0a", "l0b"), 2**62)
        for space in ("l1", "l0a", "l0b", "l0c"):
            self.heaps[space] = Heap(4 * FRACTAL**2, {**rings, **halves})
        self._passed = Counter[str]()

    def run(self, nodes: list[Node]) -> None:
        core = self.core
        ours = (
            node for node in nodes if (core.has_cube if node.op in CUBE_OPS else core.has_vector or node.op in _WAYS)
        )
        super().run(list(ours))
        for op, count in self._passed.items():
            if not self.chip.coupled and core.has_vector == (op == "send"):
                for _ in range(min(count, STAGES)):
                    core.wait(_WAYS[op][0] + 1, _WAYS[op][1])

    def _pass(self, node: Node, shape: tuple[int, ...], store: Any, load: Any) -> None:
        """Each core does its side of moving one tile: `store` or `load`, which take its slot in GM."""
        core, number, (flag, pipe) = self.core, self._passed[node.op], _WAYS[node.op]
        self._passed[node.op] += 1
        key, dtype = (node.op, number % STAGES, node.shape, node.dtype), stored(node.dtype)
        if (tensor := self.compiled.workspaces.get(key)) is None:
            name = f"__workspace_{len(self.compiled.workspaces)}"
            tensor = self.compiled.workspaces[key] = Tensor(name, "gm", (core.groups, *node.shape), dtype)
        slot = tensor.view[core.group][: shape[0], : shape[1]]
        if self.chip.coupled:
            store(slot)
            load(slot)
        elif core.has_vector == (node.op == "send"):
            if number >= STAGES:
                core.wait(flag + 1, pipe)
            store(slot)
            core.signal(flag, pipe)
        else:
            core.wait(flag, "mte2")
            load(slot)
            core.signal(flag + 1, "mte2")

    def _send(self, node: Node) -> None:
        def store(slot: View) -> None:
            self.copy_out(_whole(slot), self.operand(node.inputs[0]), node.dtype)

        self._pass(node, node.shape, store, lambda slot: self._into_l1(node, slot))

    def _receive(self, node: Node) -> None:
        if self.chip.coupled and self.chip.path("l0c", "ub"):
            result, tile = self.operand(node.inputs[0]), self.new(node)
            near = self.scratch((*result.shape[:1], round_up(result.shape[1], FRACTAL)), result.dtype)
            near = near[:, : result.shape[1]]
            self.core.copy(near, result)
            if result.shape != node.shape:
                self.move(tile, 0, node.dtype)
            self.move(tile[: result.shape[0], : result.shape[1]], near, node.dtype)
            return

        def store(slot: View) -> None:
            self.core.copy(slot, self.operand(node.inputs[0]))

        self._pass(node, node.options, store, lambda slot: self.copy_in(self.new(node), _whole(slot), 0, node.dtype))

    def _to_l1(self, node: Node) -> None:
        self._address(node)
        self._into_l1(node, gm_view(node.options, node.options.pieces[0], stored(node.dtype)))

    def _into_l1(self, node: Node, source: View) -> None:
        layout = "nz" if source.strides[1] == 1 else "zn"
        tile = self.tiles[node] = self.take(source.shape, source.dtype, ring_key(node), "l1", layout)
        self.core.copy(tile.view, source)

    def _mmad(self, node: Node) -> None:
        (rows, columns, *turned), core = node.options, self.core
        a, b = (
            self.operand(source).T if turn else self.operand(source)
            for source, turn in zip(node.inputs, turned, strict=False)
        )
        if adds := len(node.inputs) > 2:
            self.tiles[node] = self.tiles[node.inputs[2]]
        else:
            self.tiles[node] = self._accumulator(node, (rows, columns))
        room = min(
            self.chip.buffers["l0a"] // round_up(rows, FRACTAL), self.chip.buffers["l0b"] // round_up(columns, FRACTAL)
        )
        depth = min(room // STAGES * 8 // a.dtype.bits, self.chip.cube.max_extent) // _K_MULTIPLE * _K_MULTIPLE
        for part in spans(min(a.shape[1], b.shape[0]), max(depth, _K_MULTIPLE)):
            left = self._into_l0("l0a", self.chip.cube.a_layout, a[:, part])
            right = self._into_l0("l0b", "zn", b[part, :])
            core.mmad(self.tiles[node].view, left.view, right.view, adds or part.start > 0)
            for tile in (left, right):
                tile.block.heap.give_back(tile.block)

    def _accumulator(self, node: Node, shape: tuple[int, int]) -> Tile:
        dtype = stored(node.dtype)
        twice = STAGES * size_in("l0c", shape, dtype, "nz")
        return self.take(shape, dtype, ring_key(node) if twice <= self.chip.buffers["l0c"] // 2 else None, "l0c", "nz")

    def _into_l0(self, space: str, layout: str, source: View) -> Tile:
        """L0A and L0B are used in halves."""
        size = max(self.chip.buffers[space] // STAGES, size_in(space, source.shape, source.dtype, layout))  # type: ignore[index]
        block = self.heaps[space].take(size, space)
        view = self.view_at(block.address, source.shape, source.dtype, space, layout)
        self.core.copy(view, source)
        return Tile(view, block)

    def _drain(self, node: Node) -> None:
        self._address(node)
        target = gm_view(node.options, node.options.pieces[0], stored(node.dtype))
        source = self.operand(node.inputs[0])[: target.shape[0], : target.shape[1]]
        self.core.copy(target, source, atomic=node.options.atomic)


_WAYS = {"send": (0, "mte3"), "receive": (2, "fix")}
"""For each direction, its first flag and the pipe that stores."""


def _whole(slot: View) -> Access:
    piece = Piece((0, 0), slot.shape, slot.offset * 8 // slot.dtype.bits, slot.strides)
    return Access(_Workspace(slot), [piece])  # type: ignore[arg-type]
