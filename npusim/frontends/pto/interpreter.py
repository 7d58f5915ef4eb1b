"""Walks a kernel for one core. Scalar code is worked out on the spot, and tile ops become calls on the `Core`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, get_args

from npusim.dtypes import DType
from npusim.errors import NpusimError, Site, error
from npusim.frontends.pto.analysis import TERMINATORS, StaticAnalysis, layout_of
from npusim.frontends.pto.module import Function, Module, Side
from npusim.frontends.pto.syntax import Op, Operand
from npusim.frontends.pto.table import Rule, rule_for
from npusim.frontends.pto.types import Pointer, Tile, Tiles, TileType, Window, overlay
from npusim.isa.instruction import SPACES_OF
from npusim.isa.layouts import arrange
from npusim.isa.views import Tensor, View
from npusim.lang.core import Core
from npusim.lang.scalars import Scalar

if TYPE_CHECKING:
    from npusim.frontends.pto.channel_ops import Channel

MAX_IDLE_STATEMENTS = 1_000_000
"""A core that runs this many statements without issuing an instruction is taken to be in an endless loop."""

_NOUNS = {Tile: "a tile", Tiles: "a multi-buffer", Window: "a view of GM", Pointer: "a pointer", int: "an integer"}


@dataclass(frozen=True)
class Setup:
    """What all the cores of a launch share."""

    module: Module
    analysis: StaticAnalysis
    addresses: dict[Op, int]
    scratch: int | None
    blocks: int
    subblocks: int

    @property
    def undivided(self) -> bool:
        """Whether the file has cube and vector ops in one run of code, which no core of a split chip can run alone."""
        return len(self.analysis.unassigned) == 2


class Interpreter:
    """`written` holds the arguments that the kernel stores to, so that `peek` cannot stand in for a load."""

    def __init__(self, setup: Setup, core: Core, written: set[Tensor]) -> None:
        self.setup, self.core, self.written = setup, core, written
        self.block = 0
        self.subblock = core.lane if setup.subblocks > 1 else 0
        self.side: Side | None = None
        self.values: dict[str, Any] = {}
        self.channels: dict[tuple[int, str], Channel] = {}
        self.reserved: dict[int, int] = {}
        """The size of each buffer set aside for a pipe, by its address."""
        self.followed = 0  # how often a register has steered
        self.executed = Counter[tuple[Site, str]]()
        self._spaces = SPACES_OF["core" if core.chip.coupled else "cube" if core.has_cube else "vector"]
        self._storage: dict[tuple[Op, int], View] = {}
        self._scratch: dict[int, View] = {}
        self._unordered: dict[tuple[bool, Tensor], bool] = {}
        self._idle = self._issued = 0

    def runs(self, side: Side | None) -> bool:
        return side is None or (self.core.has_cube if side == "cube" else self.core.has_vector)

    def call(self, function: Function, arguments: Sequence[Any]) -> list[Any]:
        outer = self.values, self.side
        self.values = {name: value for (name, _), value in zip(function.parameters, arguments, strict=False)}
        self.side = function.side or self.side
        results = self.region(function.body)
        self.values, self.side = outer
        return results

    def region(self, ops: list[Op], arguments: Sequence[Any] = ()) -> list[Any]:
        """Run some statements, and give what they yield."""
        self._count_step()
        for op in ops:
            self.core.builder.at(op.site)
            if op.name in TERMINATORS:
                return self.get(op.operands)
            if op.name[0] == "^":
                self.bind(op.inputs(), arguments)
                continue
            self._count_step()
            rule = rule_for(op)
            results = self._lower(op, rule) if rule.kinds else rule.lower(self, op)
            if op.results:
                self.core.builder.at(op.site)
                self.bind(op.results, results if isinstance(results, list) else [] if results is None else [results])
        return []

    def bind(self, names: Sequence[Operand], values: Sequence[Any]) -> None:
        if len(names) != len(values):
            raise error("input", f"{len(names)} names are given to {len(values)} values")
        self.values.update(zip(map(str, names), values, strict=True))

    def get(self, operands: Sequence[Operand]) -> list[Any]:
        try:
            return [self.values[operand] if isinstance(operand, str) else operand for operand in operands]
        except KeyError as missing:
            raise error("input", f"{missing.args[0]} has no value on this kind of core") from None

    def known(self, value: Any) -> Any:
        """The number in a register, for the trace to follow. Any other value is given back."""
        if not isinstance(value, Scalar):
            return value
        self.followed += 1
        return value.item()

    def integers(self, op: Op, operands: Sequence[Operand], count: int, what: str) -> list[int]:
        """Operands that steer control flow or addresses."""
        if len(operands) != count:
            raise error("input", f"{op.name} needs {count} {'value' if count == 1 else 'values'} for its {what}")
        values = list(map(self.known, self.get(operands)))
        for operand, value in zip(operands, values, strict=True):
            if not isinstance(value, int):
                raise _mismatch(op, operand, int)
        return values

    def clause(self, op: Op, keyword: str, count: int) -> list[int]:
        return self.integers(op, op.clauses.get(keyword, []), count, f"'{keyword}'")

    def storage(self, op: Op, kind: TileType, addr: int) -> View:
        """The bytes of a tile. Declaring it neither clears them nor costs anything."""
        view = self._storage.get((op, addr))
        if view is None:
            name = "".join(op.results[:1]).removeprefix("%")
            if addr < 0:
                raise error("bounds", f"%{name} has the negative address {addr}")
            view = self._storage[op, addr] = getattr(self.core, kind.space).alloc(
                kind.shape,
                kind.dtype,
                layout=layout_of(kind, self.core.chip),
                name=name if name[:1].isalpha() else f"tile{name}",
                addr=addr,
            )
            view.tensor.may_alias = op not in self.setup.addresses and "exact"
        return view

    def scratch(self, shape: tuple[int, ...], dtype: DType, offered: Tile | None = None) -> View:
        """Working space for one op: the tile that the file offers if that is large enough, or else spare UB."""
        nbytes = dtype.nbytes(arrange("ub", shape, dtype, "row")[1])
        if offered and offered.whole.space == "ub" and offered.whole.pattern.width >= nbytes:
            return overlay(offered.whole, shape, dtype)
        if nbytes not in self._scratch:
            addr = max(0, self.core.ub.size - nbytes) if self.setup.scratch is None else self.setup.scratch
            self._scratch[nbytes] = self.core.ub.alloc(nbytes, "uint8", name="scratch", addr=addr)
            self._scratch[nbytes].tensor.may_alias = True
        return overlay(self._scratch[nbytes], shape, dtype)

    def settle(self) -> None:
        """Between the dependent vector instructions of one op, which a file's own flags cannot reach."""
        if "v" in self.core.chip.sync.unordered_pipes:
            self.core.barrier("v")

    def require_scratch_room(self) -> None:
        if self._scratch:
            spare = self._scratch[max(self._scratch)].tensor
            for tile in (view.tensor for view in self._storage.values() if view.space == "ub"):
                if spare.addr < tile.addr + tile.nbytes <= self.core.ub.size:
                    need = f"this op needs {spare.nbytes:,} B of scratch space at byte {spare.addr:,} of UB"
                    raise error("capacity", f"{need}, where '{tile.name}' lies", spare.site, tile.site)

    def _count_step(self) -> None:
        self._idle += 1
        if self._idle > MAX_IDLE_STATEMENTS:
            if self._issued == len(self.core.builder):
                raise error(
                    "input", f"{MAX_IDLE_STATEMENTS:,} statements ran without an instruction. Is a loop endless?"
                )
            self._idle, self._issued = 0, len(self.core.builder)

    def _lower(self, op: Op, rule: Rule) -> Any:
        outs = op.clauses.get("outs", [])
        names = [*outs[:1], *op.operands, *op.clauses.get("ins", []), *outs[1:]]
        if not rule.required <= len(names) <= len(rule.kinds):
            counts = " to ".join(map(str, sorted({rule.required, len(rule.kinds)})))
            raise error("input", f"{op.name} takes {counts} operands in all, not {len(names)}")
        operands = self.get(names)
        for at, (name, kind) in enumerate(zip(names, rule.kinds, strict=False)):
            if not isinstance(operands[at], kind):
                operands[at] = self.known(operands[at])
                if not isinstance(operands[at], kind):
                    raise _mismatch(op, name, kind)
        if self.side is None and (outs or op.name == "pto.store_scalar") and not self._is_mine(op, operands):
            return None
        start = len(self.core.builder)
        target = operands[0] if outs else None
        empty = isinstance(target, Tile) and not target.rows * target.columns and "tmatmul" not in op.name
        result = None if empty else rule.lower(self, op, *operands)
        self.executed[op.site, op.name] += len(self.core.builder) > start
        return result

    def _is_mine(self, op: Op, operands: list[Any]) -> bool:
        """Outside any section, an op belongs to the core that has its tiles."""
        spaces = {operand.whole.space for operand in operands if isinstance(operand, Tile)}
        if not self.setup.undivided or self.core.chip.coupled:
            return not spaces or not spaces.isdisjoint(self._spaces)
        on_vector = spaces <= {"ub"}
        if "ub" in spaces and not on_vector:
            raise error(
                "unsupported", f"{op.name} joins tiles of a cube core and a vector core; pass the data through GM"
            )
        for position, operand in enumerate(operands):
            if isinstance(operand, Window | Pointer):
                tensor = (operand.start if isinstance(operand, Window) else operand).tensor
                self._hand_over(on_vector, tensor, writes=position == 0 or isinstance(operand, Pointer))
        return on_vector == self.core.has_vector and self.core.lane == 0

    def _hand_over(self, on_vector: bool, tensor: Tensor, writes: bool) -> None:
        """The cube and vector cores meet before one touches a tensor that the other has, if either writes it."""
        other_wrote = self._unordered.get((not on_vector, tensor))
        if other_wrote or (writes and other_wrote is not None):
            flag = self.core.chip.sync.cross_core_ids - 1
            self.core.barrier("all")
            self.core.signal(flag)
            self.core.wait(flag)
            self._unordered.clear()
        self._unordered[on_vector, tensor] = writes or self._unordered.get((on_vector, tensor), False)


def _mismatch(op: Op, name: Operand, kind: Any) -> NpusimError:
    wanted = dict.fromkeys(_NOUNS.get(each, "a number") for each in get_args(kind) or [kind] if each is not type(None))
    if "a number" in wanted:
        wanted.pop("an integer", None)
    return error("input", f"{op.name} needs {' or '.join(wanted)} where it has {name}")
