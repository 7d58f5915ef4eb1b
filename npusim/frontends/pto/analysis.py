"""What can be told about a kernel without running it: one pass over its text, with constants folded.

A `.pto` file does not say how large its buffers are, which are outputs, which cores it needs or, often, where its
tiles lie. All of that is needed before the first instruction can be traced.
"""

from collections import ChainMap, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

from npusim.dtypes import BLOCK
from npusim.errors import NpusimError, error
from npusim.frontends.pto import arithmetic
from npusim.frontends.pto.arithmetic import Number
from npusim.frontends.pto.module import CALLS, IDENTITY, Entry, Function, Module, Side
from npusim.frontends.pto.syntax import Op
from npusim.frontends.pto.types import SPACES, ScalarType, TileType, WindowType, result_type
from npusim.hardware.model import Hardware
from npusim.isa.layouts import FRACTAL, arrange, round_up

MAX_NESTING = 128
"""Regions and calls that may be open at once."""
MAX_STATEMENTS = 2_000_000
"""With every call written out."""

TERMINATORS = ("scf.yield", "scf.condition", "pto.yield", "return", "func.return")
_LOOPS = ("scf.for", "scf.while")
_ALLOCATIONS = ("pto.alloc_tile", "pto.alloc_multi_tile")
_SHAPE_READS = ("pto.get_tensor_view_dim", "pto.get_tensor_view_stride", "pto.tile_valid_rows", "pto.tile_valid_cols")
_DESCRIPTORS = (
    *("pto.partition_view", "pto.subview", "pto.subset", "pto.ptrtoint", "pto.inttoptr", "arith.select"),
    *("pto.set_ffts", "pto.cmo.cacheinvalid", *_SHAPE_READS),
)
"""Ops that name storage without touching its values."""
_FLAGS = (
    "pto.set_flag",
    "pto.wait_flag",
    "pto.set_flag_dyn",
    "pto.wait_flag_dyn",
    "pto.record_event",
    "pto.wait_event",
)
_LOADS = ("pto.load_scalar", "pto.tgetval", "pto.local_array_get")
_SCALAR_READS = (*_LOADS, "pto.get_validshape", *_SHAPE_READS)


@dataclass(eq=False)
class ArgumentUse:
    """What a kernel does with one of its GM arguments."""

    read: bool = False
    written: bool = False
    indexes: bool = False
    """Whether the scalar unit reads it, so that it may steer loops and addresses."""
    pipe: Op | None = None
    """The statement that makes it the slots of a pipe between cores."""
    shapes: list[tuple[int, ...] | None] = field(default_factory=list)
    """The smallest array that holds each of its views, or None where that is not static."""

    sized_by: set[str] = field(default_factory=set)
    placed_by: set[str] = field(default_factory=set)
    """The scalars from outside the kernel on which its views' sizes depend, and which parts of it are stored."""

    def shape(self) -> tuple[int, ...] | None:
        known = [shape for shape in self.shapes if shape is not None]
        if len(known) < len(self.shapes):
            return None
        return max(known, key=prod, default=(1,))


@dataclass(eq=False)
class Lifetime:
    """The span of statements in which a tile's contents matter."""

    op: Op
    declared: int
    addr: Number | None
    """Where the file puts it, if that is static."""
    first: int | None = None
    last: int = 0

    def cover(self, first: int, last: int) -> None:
        self.first = first if self.first is None else min(self.first, first)
        self.last = max(self.last, last)


_Root = ArgumentUse | Lifetime | Op | str
"""Storage that a value may refer to, the op that popped it, or a scalar argument or load that it depends on."""


class _Fact(NamedTuple):
    """A scalar's value, or the storage that a value may refer to and its offset there."""

    value: Number | None = None
    roots: frozenset[_Root] = frozenset()


class _Loop(NamedTuple):
    start: int
    carried: set[Lifetime]


class StaticAnalysis:
    """The facts about one entry. `scalars` holds the value of each of its arguments, where that is known."""

    def __init__(self, module: Module, entry: Entry, scalars: Sequence[Number | None]) -> None:
        self.module = module
        self.buffers: dict[int, ArgumentUse] = {}
        self.lifetimes: dict[Op, Lifetime] = {}
        self.reservations: list[Op] = []
        self.pipes: list[Op] = []
        self.sides: set[Side] = set()
        self.unassigned: set[Side] = set()
        """The kinds of core needed by code that is outside any section or function of one kind."""
        self.queries: set[str] = set()
        """Which of block_idx, block_num, subblock_idx and subblock_num the kernel asks for."""
        self.names: set[str] = set()
        self.unsplit: set[int] = set()
        """The pipes that pass whole tiles."""
        self.signal_modes: dict[Number | None, int] = {}
        """Whom `sync.set` reaches, by its id."""
        self.users: set[str] = set()
        """The ops that use a tile which a vector core has popped."""
        self._position = 0
        self._depth = 0
        self._loops: list[_Loop] = []
        self._calls: list[Function] = []
        self._conditions: list[set[str]] = [set()]  # what decides whether, and how often, this statement runs
        facts = [self._argument(index, entry, scalars[index]) for index in range(len(entry.parameters))]
        for function in entry.functions:
            self._call(function, facts, None)

    @property
    def has_flags(self) -> bool:
        return not self.names.isdisjoint(_FLAGS)

    @property
    def has_mx(self) -> bool:
        return any(".mx" in name for name in self.names)

    def _argument(self, index: int, entry: Entry, value: Number | None) -> _Fact:
        name, kind = entry.parameters[index]
        if isinstance(kind, ScalarType):
            return _Fact(value, frozenset(() if name.startswith(IDENTITY) else [name]))
        buffer = self.buffers[index] = ArgumentUse()
        if isinstance(kind, WindowType):
            buffer.shapes.append(None if None in kind.shape else tuple(extent or 1 for extent in kind.shape))
        return _Fact(0, frozenset([buffer]))

    def _call(self, function: Function, arguments: list[_Fact], side: Side | None) -> list[_Fact]:
        if any(function is caller for caller in self._calls):
            raise error("input", f"@{function.name} calls itself, which a core cannot do", function.site)
        self._calls.append(function)
        scope = ChainMap({name: fact for (name, _), fact in zip(function.parameters, arguments, strict=False)})
        results = self._region(function.body, scope, function.side or side)
        self._calls.pop()
        return results

    def _region(self, ops: list[Op], scope: ChainMap[str, _Fact], side: Side | None) -> list[_Fact]:
        self._depth += 1
        scope, results = scope.new_child(), list[_Fact]()
        if side and ops:
            self.sides.add(side)
        start, branches = self._position, any(op.successors for op in ops)
        for op in ops:
            self._position += 1
            if self._depth > MAX_NESTING or self._position > MAX_STATEMENTS:
                limits = f"{MAX_NESTING} levels or {MAX_STATEMENTS:,} statements"
                raise error("input", f"with its calls written out, the kernel exceeds {limits}", op.site)
            self.names.add(op.name)
            if op.name.startswith("^"):  # a label, whose arguments are what a loop carries or a branch passes
                scope.update(dict.fromkeys(op.inputs(), scope.get("", _Fact())))
            elif op.name in TERMINATORS:
                found = self._facts(op, op.operands, scope)
                results = [_Fact(None, _roots(each)) for each in zip(found, results, strict=False)] or found
            elif op.successors:
                passed = _roots(self._facts(op, op.inputs(), scope))
                scope[""] = _Fact(None, passed | scope.get("", _Fact()).roots)
                self._conditions[-1] |= _scalars(passed)
            else:
                facts = self._statement(op, scope, side)
                scope.update(zip(op.results, [*facts, *[_Fact()] * len(op.results)], strict=False))
        for lifetime in self.lifetimes.values() if branches else ():  # a branch may go back
            if lifetime.first is not None and lifetime.last > start:
                lifetime.cover(start, self._position)
        self._depth -= 1
        return results

    def _facts(self, op: Op, operands: Sequence[str | Number], scope: ChainMap[str, _Fact]) -> list[_Fact]:
        for operand in operands:
            if isinstance(operand, str) and operand not in scope:
                raise error("input", f"{operand} is not defined here", op.site)
            if isinstance(operand, str) and operand.startswith(IDENTITY):
                self.queries.add(operand.removeprefix(IDENTITY))
        return [scope[operand] if isinstance(operand, str) else _Fact(operand) for operand in operands]

    def _statement(self, op: Op, scope: ChainMap[str, _Fact], side: Side | None) -> list[_Fact]:
        if op.name in _LOOPS:
            return self._loop(op, scope, side)
        roots = _roots(self._facts(op, op.inputs(), scope))
        operands = self._facts(op, op.operands, scope)
        if op.name in CALLS:
            return self._call(self.module.callee(op), operands, side)
        if op.regions:
            sections: dict[str, Side] = {"pto.section.cube": "cube", "pto.section.vector": "vector"}
            self._conditions.append(_scalars(roots))
            branches = [self._region(region, scope, sections.get(op.name, side)) for region in op.regions]
            self._conditions.pop()
            return [_Fact(None, _roots(facts)) for facts in zip(*branches, strict=False)]
        if op.name in arithmetic.OPS:
            with suppress(NpusimError):  # an operand is unknown, or the fault may lie in a branch that never runs
                return [_Fact(arithmetic.evaluate(op, [fact.value for fact in operands]), roots)]
        elif op.name in _ALLOCATIONS:
            (addr,) = self._facts(op, op.clauses.get("addr", []), scope)[:1] or [_Fact()]
            return [_Fact(None, roots | {self.lifetimes.setdefault(op, Lifetime(op, self._position, addr.value))})]
        elif op.name in ("pto.addptr", "pto.make_tensor_view"):
            return [self._pointer(op, operands, scope)]
        elif op.name == "pto.reserve_buffer":
            self.reservations.append(op)
        elif op.name.startswith(("pto.get_block_", "pto.get_subblock_")):
            self.queries.add(op.name.removeprefix("pto.get_"))
        elif op.name not in _DESCRIPTORS:
            self._use(op, roots, scope, side)
        if op.name == "pto.sync.set" and operands and "ffts_mode" in op.attributes:
            self.signal_modes[operands[0].value] = op.attributes["ffts_mode"]
        if op.name.startswith(("pto.tpush", "pto.tpop")) and not op.attributes.get("split"):
            self.unsplit.add(op.attributes.get("id", 0))
        if op.name == "pto.tpop_from_aic":
            return [_Fact(None, roots | {op})]
        if op.name == "pto.set_validshape":
            self._conditions[0] |= _scalars(roots)
        if op.name in _SCALAR_READS:
            return [_Fact(None, frozenset([op.name] if op.name in _LOADS else _scalars(roots)))] * 2
        return [_Fact(None, roots)]

    def _loop(self, op: Op, scope: ChainMap[str, _Fact], side: Side | None) -> list[_Fact]:
        counted = op.name == "scf.for"
        carried = op.clauses.get("iter_args", []) if counted else op.operands
        bounds = [*op.operands[1:], *op.clauses.get("to", []), *op.clauses.get("step", [])]
        initial = self._facts(op, carried[1::2], scope)
        self._conditions.append(_scalars(_roots(self._facts(op, bounds, scope))) if counted else {op.name})
        inner = scope.new_child({str(name): _Fact() for name in op.operands[:1]})
        inner.update((str(name), _Fact(None, fact.roots)) for name, fact in zip(carried[::2], initial, strict=False))
        inner[""] = _Fact(None, _roots(initial))
        loop = _Loop(self._position, set())
        self._loops.append(loop)
        yielded = [self._region(region, inner, side) for region in op.regions]
        self._loops.pop()
        self._conditions.pop()
        everything = _roots([*initial, *(fact for facts in yielded for fact in facts)])
        for lifetime in loop.carried | {root for root in everything if isinstance(root, Lifetime)}:
            lifetime.cover(loop.start, self._position)
        if counted:
            return [_Fact(None, _roots(facts)) for facts in zip(initial, *yielded, strict=False)]
        return [_Fact(None, everything)] * len(op.results)

    def _pointer(self, op: Op, operands: list[_Fact], scope: ChainMap[str, _Fact]) -> _Fact:
        values = [fact.value for fact in operands]
        offset = sum(value for value in values if isinstance(value, int)) if _static(values) else None
        if op.name == "pto.make_tensor_view":
            shape, strides = (
                [fact.value for fact in self._facts(op, op.clauses.get(key, []), scope)] for key in ("shape", "strides")
            )
            known = offset is not None and _static([*shape, *strides])
            for root in _roots(operands):
                if isinstance(root, ArgumentUse):
                    root.shapes.append(_holder(offset, shape, strides) if known else None)  # type: ignore[arg-type]
                    root.sized_by |= _scalars(_roots(self._facts(op, op.clauses.get("shape", []), scope)))
        return _Fact(offset, _roots(operands))

    def _use(self, op: Op, roots: frozenset[_Root], scope: ChainMap[str, _Fact], side: Side | None) -> None:
        written = _roots(self._facts(op, op.clauses.get("outs", []), scope))
        if op.name.endswith("_initialize_pipe"):
            self.pipes.append(op)
        for root in roots:
            if isinstance(root, str):
                continue
            if isinstance(root, Op):
                self.users.add(op.name)
            elif isinstance(root, Lifetime):
                root.cover(self._position, self._position)
                for loop in self._loops:
                    if loop.start > root.declared:
                        loop.carried.add(root)
                if side is None:
                    self.unassigned.add("vector" if result_type(root.op, TileType).space == "ub" else "cube")
                    self.sides |= self.unassigned
            elif op.name.endswith("_initialize_pipe"):
                root.pipe = op
            elif root in written or op.name == "pto.store_scalar":
                root.written = True
                root.placed_by.update(_scalars(roots), *self._conditions)
            elif not op.name.startswith(("pto.tpush", "pto.tfree")):
                root.read = True
                root.indexes |= op.name == "pto.load_scalar"
            if isinstance(root, ArgumentUse) and op.name.endswith("_scalar"):
                self._scalar_extent(op, root, scope)

    def _scalar_extent(self, op: Op, buffer: ArgumentUse, scope: ChainMap[str, _Fact]) -> None:
        values = [fact.value for fact in self._facts(op, op.operands[-2:], scope)]
        if _static(values):
            buffer.shapes.append((max(1, 1 + sum(int(value or 0) for value in values)),))
        elif not buffer.shapes:
            buffer.shapes.append(None)


def passes_through_gm(pipe: Op) -> bool:
    return "gm_slot_buffer" in pipe.clauses or "gm_slot_tensor" in pipe.clauses


def _roots(facts: Sequence[_Fact]) -> frozenset[_Root]:
    return frozenset(root for fact in facts for root in fact.roots)


def _scalars(roots: frozenset[_Root]) -> set[str]:
    return {root for root in roots if isinstance(root, str)}


def _static(values: Sequence[Number | None]) -> bool:
    return all(isinstance(value, int) for value in values)


def _holder(offset: int, shape: list[int], strides: list[int]) -> tuple[int, ...]:
    """The shape of the row-major array that a view covers, or a flat one if it has gaps or starts late."""
    axes = list(zip(shape, strides, strict=False))
    span = max(1, offset + 1 + sum((extent - 1) * stride for extent, stride in axes))
    if offset or span != prod(shape) or not shape or min(shape) <= 0:
        return (span,)
    long_axes = iter(sorted((axis for axis in axes if axis[0] > 1), key=lambda axis: -axis[1]))
    return tuple(next(long_axes)[0] if extent > 1 else 1 for extent, _ in axes)


SCRATCH_BYTES = 8192
"""The part of UB that PTO keeps for ops that need scratch space and are given none."""
_ALWAYS = (0, 2**63)


class _Request(NamedTuple):
    op: Op
    nbytes: int
    live: tuple[int, int]


def layout_of(kind: TileType, chip: Hardware) -> str:
    """The Cube's buffers have one layout each, which is the chip's to choose."""
    return {"l0a": chip.cube.a_layout, "l0b": "zn", "l0c": "nz"}.get(kind.space, kind.layout)


def slot_bytes(kind: TileType, chip: Hardware) -> int:
    _, elements = arrange(kind.space, kind.shape, kind.dtype, layout_of(kind, chip))
    return round_up(kind.dtype.nbytes(elements), _alignment(kind.space, chip))


def place(analysis: StaticAnalysis, chip: Hardware) -> tuple[dict[Op, int], int | None]:
    """Addresses for the tiles that have none, and the first byte of UB above every tile if that is static.

    Tiles get bytes of their own while there is room, which lets pipes overlap. After that they take dead tiles'.
    """
    floors: dict[str, int] = defaultdict(int)
    requests: dict[str, list[_Request]] = defaultdict(list)
    for op in analysis.reservations:
        if not {"location", "size"} <= op.attributes.keys():
            raise error("input", f"{op.name} needs a size and a location", op.site)
        space, size = SPACES[op.attributes["location"]], op.attributes["size"]
        if "base" in op.attributes:
            floors[space] = max(floors[space], op.attributes["base"] + size)
        else:
            requests[space].append(_Request(op, size, _ALWAYS))
    for op, lifetime in analysis.lifetimes.items():
        kind = result_type(op, TileType)
        if kind.holds_mx_scales:
            continue
        nbytes = slot_bytes(kind, chip) * kind.count
        if "addr" in op.clauses:
            floors[kind.space] = max(floors[kind.space], int(lifetime.addr or 0) + nbytes)
        else:
            live = (0, -1) if lifetime.first is None else (lifetime.first, lifetime.last)
            requests[kind.space].append(_Request(op, nbytes, live))
    addresses: dict[Op, int] = {}
    for space, wanted in requests.items():
        room = chip.buffers.get(space, 0) - SCRATCH_BYTES * (space == "ub")  # type: ignore[call-overload]
        step = _alignment(space, chip)
        if floors[space] + sum(round_up(request.nbytes, step) for request in wanted) <= room:
            wanted = [request._replace(live=_ALWAYS) for request in wanted]
        else:
            wanted.sort(key=lambda request: -request.nbytes)
        addresses |= _first_fit(wanted, floors[space], step)
        floors[space] = max(addresses[request.op] + request.nbytes for request in wanted)
    static = all(life.addr is not None for op, life in analysis.lifetimes.items() if "addr" in op.clauses)
    return addresses, round_up(floors["ub"], BLOCK) if static else None


def _alignment(space: str, chip: Hardware) -> int:
    return max(chip.alignment.get(space, BLOCK), 4 * FRACTAL**2 * (space == "l0c"))  # type: ignore[call-overload]


def _first_fit(requests: list[_Request], floor: int, step: int) -> dict[Op, int]:
    placed: list[tuple[int, _Request]] = []
    for request in requests:
        addr = round_up(floor, step)
        for start, other in sorted(placed, key=lambda entry: entry[0]):
            together = other.live[0] <= request.live[1] and request.live[0] <= other.live[1]
            if together and start < addr + request.nbytes:
                addr = max(addr, round_up(start + other.nbytes, step))
        placed.append((addr, request))
    return {request.op: addr for addr, request in placed}
