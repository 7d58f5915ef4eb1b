"""A program's nodes as the instructions of a vector core."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

from npusim.dtypes import BLOCK, DType
from npusim.errors import NpusimError, Site, error
from npusim.isa.instruction import Immediate
from npusim.isa.layouts import arrange, round_up
from npusim.isa.views import Tensor, View
from npusim.lang.core import Core

from ..language.functions import ELEMENTWISE
from ..language.memory import Access, Piece
from ..language.program import Node
from ..language.types import BOOLEAN, FLOAT, ElementType, uint64
from .routine import is_aligned, lower_routine, rate
from .storage import Block, Heap, ring_key

_INSTRUCTIONS = {op: (op, op) for op in ("add", "sub", "mul", "div", "abs", "exp", "sqrt")}
_INSTRUCTIONS |= {"maximum": ("max", "max"), "minimum": ("min", "min"), "log": ("ln", "ln")}
_INSTRUCTIONS |= {op: (f"bit_{op}", op) for op in ("and", "or", "not")}
"""The operations that are one call of the kernel language, with that call and its entry in `vector.ops`."""


class Tile(NamedTuple):
    view: View
    block: Block


@dataclass
class Compiled:
    """What the cores of a launch share while they are lowered."""

    float_compares: bool
    views: dict[Hashable, View] = field(default_factory=dict)
    refused: set[Hashable] = field(default_factory=set)  # calls that the chip's own instructions cannot do
    workspaces: dict[Hashable, Tensor] = field(default_factory=dict)
    irregular: dict[Site, str] = field(default_factory=dict)  # how each such access moves
    runs: Counter[tuple[Site, str]] = field(default_factory=Counter)


def stored(dtype: ElementType) -> DType:
    if dtype.stored is None:
        raise error("unsupported", f"the chip has no {dtype}")
    return dtype.stored


def _extents(space: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    """In UB, axes of extent 1 take no padding."""
    return (tuple(extent for extent in shape if extent > 1) or (1,)) if space == "ub" else shape


@lru_cache(1024)
def size_in(space: str, shape: tuple[int, ...], dtype: DType, layout: str) -> int:
    return dtype.nbytes(arrange(space, _extents(space, shape), dtype, layout)[1])


def _first(view: View) -> View:
    return view.as_strided((), ())


@lru_cache(4096)
def _squeezed(view: View) -> View:
    axes = [axis for axis in view.axes if axis[0] > 1] or [(1, 1)]
    return view if len(axes) == view.ndim else view.as_strided(*zip(*axes, strict=True))


class VectorLowering:
    """Lowers one program. `rings` names the lines that are multibuffered."""

    def __init__(self, core: Core, compiled: Compiled, rings: Mapping[Hashable, int]) -> None:
        self.core, self.chip, self.compiled, self.rings = core, core.chip, compiled, rings
        self.heaps = {"ub": Heap(BLOCK, rings)}
        self.tiles: dict[Node, Tile] = {}
        self.scratches: list[Block] = []  # of the node in hand
        self.staged: Block | None = None

    def run(self, nodes: list[Node]) -> None:
        at, tiles, runs = self.core.builder.at, self.tiles, self.compiled.runs
        for node in nodes:
            self.node, (site, callers) = node, node.place
            at(site, callers, f"tl.{node.op}")
            runs[site, node.op] += self.core.has_vector
            getattr(self, f"_{node.op}", self._compute)(node)
            if node.steers and node in tiles and tiles[node].view.space == "ub":
                self.core.load(_first(tiles[node].view))
            ended, self.scratches = self.scratches, []
            if node in tiles:
                tiles[node].block.uses += node.uses + 1
            for source in (*node.inputs, node):
                if source.__class__ is Node and source in tiles:
                    block = tiles[source].block
                    block.uses -= 1
                    if not block.uses:
                        ended.append(block)
            for block in ended:
                block.heap.give_back(block)

    def view_at(self, address: int, shape: tuple[int, ...], dtype: DType, space: str, layout: str) -> View:
        """A tensor of the node in hand."""
        site, op = self.node.place.site, self.node.op
        key = site, op, address, shape, dtype, space, layout
        if (view := self.compiled.views.get(key)) is None:
            extents, pool = _extents(space, shape), self.core.builder.launch.tensors
            view = pool.get(f"{op}_{site.line}", space, extents, dtype, layout, address, site).view
            view = self.compiled.views[key] = view.reshape(shape or (1,))
        return view

    def take(self, shape: tuple[int, ...], dtype: DType, key: Hashable, space: str = "ub", layout: str = "row") -> Tile:
        block = self.heaps[space].take(size_in(space, shape, dtype, layout), key)
        return Tile(self.view_at(block.address, shape, dtype, space, layout), block)

    def new(self, node: Node) -> View:
        tile = self.tiles[node] = self.take(node.shape, stored(node.dtype), ring_key(node))
        return tile.view

    def scratch(self, shape: tuple[int, ...], dtype: DType) -> View:
        tile = self.take(shape, dtype, None)
        self.scratches.append(tile.block)
        return tile.view

    def _in_place(self, node: Node, source: Any) -> Tile | None:
        """The tile of an operand that ends here, if the result can take its bytes."""
        if source.__class__ is not Node or source.shape != node.shape or source.dtype.itemsize != node.dtype.itemsize:
            return None
        view, block = tile = self.tiles[source]
        is_whole = _squeezed(view) is view.tensor.view
        return tile if is_whole and block.uses == node.inputs.count(source) and not block.ring else None

    def operand(self, source: Any) -> Any:
        return self.tiles[source].view if source.__class__ is Node else source

    def _call(self, name: str, dst: View, *operands: Any) -> bool:
        """Make a call of the kernel language, unless the chip refuses these operands."""
        key = name, dst, *[each if each.__class__ is View else None for each in operands]
        if key not in self.compiled.refused:
            try:
                getattr(self.core, name)(dst, *operands)
                return True
            except NpusimError as refusal:
                if "limits." in str(refusal):
                    raise
                self.compiled.refused.add(key)
        return False

    def routine(self, op: str, dst: View, sources: Any, types: tuple[ElementType, ...], *options: Any) -> None:
        numbers = tuple(each for each in sources if each.__class__ is not View)
        slots = map(Immediate, range(len(numbers)))
        operands = tuple(each if each.__class__ is View else next(slots) for each in sources)
        self.core.builder.emit((lower_routine, op, dst, operands, types, *options), 0, numbers)

    def move(self, dst: View, source: Any, dtype: ElementType, flipped: tuple[int, ...] = ()) -> None:
        """dst = source, which is a number or a view of any strides."""
        if source.__class__ is View:
            source = source.broadcast_to(dst.shape) if source.size < dst.size else source.reshape(dst.shape)
        if not flipped and is_aligned(dst) and 2 <= dtype.itemsize <= 4:
            if source.__class__ is not View and self._call("fill", _squeezed(dst), source):
                return
            if (
                source.__class__ is View
                and is_aligned(source)
                and self._call("copy", _squeezed(dst), _squeezed(source))
            ):
                return
        self.routine("move", dst, [source], (dtype, dtype), (flipped,))

    def _compute(self, node: Node) -> None:
        sources, is_elementwise = [self.operand(source) for source in node.inputs], node.op in ELEMENTWISE
        free = is_elementwise and ring_key(node) not in self.rings
        if reused := free and next(filter(None, (self._in_place(node, source) for source in node.inputs)), None):
            dst = self.view_at(reused.block.address, node.shape, stored(node.dtype), "ub", "row")
            self.tiles[node] = Tile(dst, reused.block)
        else:
            dst = self.new(node)
        if is_elementwise:
            sources = [each.broadcast_to(dst.shape) if each.__class__ is View else each for each in sources]
        # The compiler gives a scalar's float arithmetic to the vector unit, as a tile of one that it fills itself.
        on_vector = node.dtype.kind == FLOAT and node.op not in ("cast", "bitcast", "where", "div")
        on_registers = is_elementwise and not node.shape and not on_vector
        if is_elementwise and not node.shape and on_vector:
            for source in (each for each in sources if each.__class__ is View):
                self.core.store(_first(source), self.core.load(_first(source)))
        if on_registers or not (self._elementwise if is_elementwise else self._reduce)(node, dst, sources):
            as_floats = self.compiled.float_compares and node.dtype.kind == BOOLEAN
            self.routine(node.op, dst, sources, (*node.source, node.dtype), node.options, on_registers, as_floats)

    def _elementwise(self, node: Node, dst: View, sources: list[Any]) -> bool:
        """As the chip's own instruction, if it has one for these types and strides."""
        source, target = node.source[0], node.dtype
        if BOOLEAN in (source.kind, target.kind) or uint64 in (source, target):
            return False
        if node.op == "cast":
            if dst.dtype.name not in self.chip.vector.casts.get(stored(source).name, ()):
                return False
            _, mode, saturate = (*node.options, "rint", False)[:3]
            if source.kind == FLOAT and target.kind != FLOAT:
                mode, saturate = "trunc", saturate or target.itemsize >= 4
                if not saturate:
                    return False
            view = sources[0]
            return is_aligned(view) and self._call("cast", _squeezed(dst), _squeezed(view), mode, saturate)
        name, entry = _INSTRUCTIONS.get(node.op, ("", ""))
        if not rate(self.chip, entry, dst.dtype.name):
            return False
        views = [each for each in sources if each.__class__ is View and (any(each.strides) and each.size > 1)]
        if not all(map(is_aligned, views)) or (dst.size > 1 and not views):
            return False
        operands = [
            each if each.__class__ is not View
            else _squeezed(each) if each in views or dst.size == 1
            else self.core.load(_first(each))
            for each in sources
        ]  # fmt: skip
        return self._call(name, _squeezed(dst), *operands)

    def _reduce(self, node: Node, dst: View, sources: list[Any]) -> bool:
        name = f"reduce_{node.op}"
        if node.op not in ("sum", "max", "min") or node.dtype.name != "fp32" or not rate(self.chip, name, "fp32"):
            return False
        (view,), (axis,) = sources, node.options
        src, before = _squeezed(view), sum(extent > 1 for extent in view.shape[:axis])
        if view.shape[axis] == 1 or src.ndim > 2 or not is_aligned(src) or 0 in src.strides:
            return False
        rows, lanes = src.size // src.shape[-1], self.chip.vector.bytes_per_repeat // 4
        if before == src.ndim - 1:
            spare = self.scratch((rows * round_up(src.shape[-1] // 2 + 1, lanes),), src.dtype)
            return self._call(name, _squeezed(dst), src, spare)
        spare = self.scratch(((rows + 1) // 2 * round_up(src.shape[-1], lanes),), src.dtype)
        return self._call(name, _squeezed(dst), src, spare, 0)

    def _fill(self, node: Node) -> None:
        self.move(self.new(node), node.inputs[0], node.dtype)

    def _alias(self, node: Node, view: View) -> None:
        """Another view of the operand's bytes, if vector instructions can take it. Otherwise it is copied out."""
        if is_aligned(view) or node.op == "broadcast" or (0 in view.strides and node.op == "reshape"):
            self.tiles[node] = Tile(view, self.tiles[node.inputs[0]].block)
        else:
            self.move(self.new(node), view, node.dtype)

    def _reshape(self, node: Node) -> None:
        source = self.operand(node.inputs[0])
        key = source, node.shape
        if key not in self.compiled.refused:
            try:
                view = source.reshape(node.shape or (1,))
            except NpusimError:
                self.compiled.refused.add(key)
            else:
                return self._alias(node, view)
        return self.routine("reshape", self.new(node), [source], (node.dtype, node.dtype), (node.shape,))

    def _permute(self, node: Node) -> None:
        self._alias(node, self.operand(node.inputs[0]).transpose(node.options))

    def _broadcast(self, node: Node) -> None:
        self._alias(node, self.operand(node.inputs[0]).broadcast_to(node.shape))

    def _slice(self, node: Node) -> None:
        self._alias(node, self.operand(node.inputs[0])[node.options])

    def _insert(self, node: Node) -> None:
        whole, part = node.inputs
        if tile := whole is not part and self._in_place(node, whole):
            self.tiles[node] = tile
        else:
            self.move(self.new(node), self.operand(whole), node.dtype)
        self.move(self.tiles[node].view[node.options], self.operand(part), node.dtype)

    def _get_element(self, node: Node) -> None:
        element = self.core.load(self.operand(node.inputs[0])[node.options or 0])
        if node.uses:
            self.core.store(_first(self.new(node)), element)

    def _address(self, node: Node) -> None:
        """The Scalar unit works out where an access goes, and loops if it takes several copies."""
        pieces = node.options.pieces
        self.core.scalar_work("index", node.ticks)
        if len(pieces) > 1:
            self.core.scalar_work("element", len(pieces))
            how = "an element" if max(prod(piece.shape) for piece in pieces) == 1 else "a run of elements"
            self.compiled.irregular.setdefault(
                node.place.site, f"an irregular {node.op} is a scalar loop, moving {how} at a time"
            )

    def _load(self, node: Node) -> None:
        access, other = node.options, self.operand(node.inputs[0])
        self._address(node)
        if not (node.shape or node.uses):
            for piece in access.pieces:
                self.core.load(gm_view(access, piece, stored(node.dtype)))
            return
        self.copy_in(self.new(node), access, other, node.dtype)
        if access.discrete:  # its elements are neighbours, so the Scalar unit's cache serves them
            self.core.scalar_work("element", prod(node.shape))

    def copy_in(self, tile: View, access: Access, other: Any, dtype: ElementType) -> None:
        """The tile is first filled with `other` if the pieces fall short of it."""
        is_short = len(access.pieces) != 1 or access.pieces[0].shape != self.node.shape
        if is_short and sum(prod(piece.shape) for piece in access.pieces) < tile.size:
            if access.unpadded:
                self.routine("move", tile, [float("nan") if dtype.kind == FLOAT else 0], (dtype, dtype), (), True)
            else:
                self.move(tile, other, dtype)
        for piece in access.pieces:
            part = tile[piece.box] if is_short else tile
            if part.size == 1:
                self.core.store(_first(part), self.core.load(_first(gm_view(access, piece, tile.dtype))))
                continue
            ragged = part.shape[_inner(tile)] % tile.dtype.per_block
            if _is_direct(tile, part, piece) and not (ragged and other.__class__ is View):
                pad = other if ragged and is_short else None
                self.core.copy(part, gm_view(access, piece, tile.dtype), pad=pad)
            else:
                near, far, arranged, flipped = self._staging(access, piece, tile.dtype)
                self.core.copy(near, far)
                self.move(part, arranged, dtype, flipped)

    def _store(self, node: Node) -> None:
        self._address(node)
        self.copy_out(node.options, self.operand(node.inputs[0]), node.dtype)

    def copy_out(self, access: Access, tile: Any, dtype: ElementType) -> None:
        shape, element = self.node.shape, stored(dtype)
        if not access.pieces:
            return
        if tile.__class__ is not View or not is_aligned(tile) or (0 in _squeezed(tile).strides):
            source, tile = tile, self.scratch(shape, element)
            self.move(tile, source, dtype)
        cell = None
        for piece in access.pieces:
            part = tile if piece.shape == shape else tile[piece.box]
            if part.size == 1:
                if part.address % BLOCK:
                    cell = cell or self.scratch((1,), element)
                    self.core.store(_first(cell), self.core.load(_first(part)))
                near, far = _squeezed(cell if part.address % BLOCK else part), gm_view(access, piece, element)
                far = far.as_strided((1,), (1,))
            elif _is_direct(tile, part, piece):
                near, far = part, gm_view(access, piece, element)
            else:
                near, far, arranged, flipped = self._staging(access, piece, element)
                self.move(arranged, part, dtype, flipped)
            self.core.copy(far, near, atomic=access.atomic)

    def _staging(self, access: Access, piece: Piece, dtype: DType) -> tuple[View, View, View, tuple[int, ...]]:
        """A piece as GM holds it: a tile for it, its view in GM, that tile by the piece's axes, and those to flip.

        Elements that lie apart in GM take a block each.
        """
        if self.staged and self.staged in self.scratches:  # the last piece's
            self.scratches.remove(self.staged)
            self.staged.heap.give_back(self.staged)
        axes = sorted((a for a, stride in enumerate(piece.strides) if stride), key=lambda a: -abs(piece.strides[a]))
        extents, strides = tuple(piece.shape[a] for a in axes), tuple(abs(piece.strides[a]) for a in axes)
        near = self.scratch(extents if strides[-1:] == (1,) else (*extents, dtype.per_block), dtype)
        self.staged = self.scratches[-1]
        near = near.as_strided(extents or (1,), near.strides[: len(extents)] or (1,))
        far = access.buffer.view.tensor.window(
            dtype.nbytes(piece.offset + piece.reach.low), extents or (1,), strides or (1,), dtype
        )
        steps = dict(zip(axes, near.strides, strict=False))
        arranged = near.as_strided(piece.shape, [steps.get(axis, 0) for axis in range(len(piece.shape))])
        return near, far, arranged, tuple(axis for axis in axes if piece.strides[axis] < 0)


def gm_view(access: Access, piece: Piece, dtype: DType) -> View:
    return access.buffer.view.tensor.window(piece.offset * dtype.bits // 8, piece.shape, piece.strides, dtype)


@lru_cache(4096)
def _inner(tile: View) -> int:
    """The axis along which a tile's rows run."""
    return max(axis for axis, extent in enumerate(tile.shape) if extent > 1)


def _is_direct(tile: View, part: View, piece: Piece) -> bool:
    """Whether one copy can move it: whole runs of GM, to rows that start on blocks."""
    inner = _inner(tile)
    forward = piece.strides == (1,) or all(s > 0 for n, s in zip(piece.shape, piece.strides, strict=True) if n > 1)
    return forward and not part.address % BLOCK and (piece.strides[inner] == 1 or piece.shape[inner] == 1)
