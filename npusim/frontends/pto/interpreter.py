"""Walks a kernel for one core. Scalar code is worked out on the spot, and tile ops become calls on the `Core`."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise, product
from typing import Any, Literal, get_args

from npusim.dtypes import BLOCK, DType
from npusim.errors import Diagnostic, Kind, NpusimError, Site, error
from npusim.frontends.pto.analysis import SCRATCH_BYTES, TERMINATORS, StaticAnalysis, layout_of, passes_through_gm
from npusim.frontends.pto.constraints import layout_fault, overlap_fault, require_types
from npusim.frontends.pto.module import Function, Module, Side
from npusim.frontends.pto.syntax import Op, Operand
from npusim.frontends.pto.table import Rule, rule_for
from npusim.frontends.pto.types import (
    Channel,
    MxScales,
    Pointer,
    Tile,
    Tiles,
    TileType,
    Window,
    overlay,
    share_bytes,
)
from npusim.isa.instruction import SPACES_OF
from npusim.isa.layouts import arrange, round_up, spans
from npusim.isa.views import Tensor, View
from npusim.lang.core import Core
from npusim.lang.scalars import Scalar

MAX_IDLE_STATEMENTS = 1_000_000
"""A core that runs this many statements without issuing an instruction is taken to be in an endless loop."""

_SUBBLOCK_QUERIES = ("pto.get_subblock_idx", "pto.get_subblock_num")
_PIECE = 32
"""Elements that fill whole blocks in any type."""
_NOUNS = {
    Tile: "a tile",
    MxScales: "a tile of MX scales",
    Tiles: "a multi-buffer",
    Window: "a view of GM",
    Pointer: "a pointer",
    int: "an integer",
}


@dataclass(frozen=True)
class Setup:
    """What all the cores of a launch share."""

    module: Module
    analysis: StaticAnalysis
    addresses: dict[Op, int]
    scratch: int | None
    blocks: int
    subblocks: int
    findings: dict[tuple[object, ...], Diagnostic] = field(default_factory=dict)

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
        self.packed: dict[tuple[str, int], View] = {}
        """The matrices in the Cube's buffers as they were written, by space and address."""
        self.pointed_to: list[Tensor] = []
        """The tensors whose addresses the kernel has taken as integers."""
        self.followed = 0  # how often a register has steered
        self.executed = Counter[tuple[Site, str]]()
        self._spaces = SPACES_OF["core" if core.chip.coupled else "cube" if core.has_cube else "vector"]
        self._storage: dict[tuple[Op, int], View] = {}
        self._unnamed: dict[tuple[int, int], View] = {}
        self._spare: dict[tuple[int, int], View] = {}
        self._offered_used = self._spare_used = 0
        self._vetted: set[tuple[object, ...]] = set()
        self._unordered: dict[tuple[bool, Tensor], bool] = {}
        self._idle = self._issued = 0

    def runs(self, side: Side | None) -> bool:
        return side is None or (self.core.has_cube if side == "cube" else self.core.has_vector and not self._idles)

    @cached_property
    def _idles(self) -> bool:
        """The compiler keeps the second vector core out of code that passes whole tiles through the first one's UB."""
        analysis = self.setup.analysis
        guarded = self.on_registers and analysis.unsplit and analysis.names.isdisjoint(_SUBBLOCK_QUERIES)
        return bool(guarded and self.subblock and not any(map(passes_through_gm, analysis.pipes)))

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
        at = 0
        while at < len(ops):
            op, at = ops[at], at + 1
            self.core.builder.at(op.site)
            if op.name in TERMINATORS:
                return self.get(op.operands)
            if op.name[0] == "^":
                self.bind(op.inputs(), arguments)
                continue
            self._count_step()
            rule = rule_for(op)
            results = self._lower(op, rule) if rule.kinds else rule.lower(self, op)
            if op.successors:
                label, passed = op.successors[results]
                at, arguments = _position(label, ops), self.get(passed)
            elif op.results:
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

    @property
    def on_registers(self) -> bool:
        """Whether ops follow the library for chips whose vector unit loads its operands into registers."""
        return self.core.chip.pto_library == "a5"

    def has(self, instruction: str, dtype: DType) -> bool:
        rate = self.core.chip.vector.ops.get(instruction)
        return rate is not None and not rate.cycles.keys().isdisjoint((dtype.name, "any"))

    def report(self, kind: Kind, message: str, severity: Literal["error", "warning"] = "error") -> None:
        """Note a fault of this statement that the chip would run past."""
        site = self.core.builder.site()
        self.setup.findings.setdefault((site, kind, severity), Diagnostic(kind, message, (str(site),), severity))

    def scratch(self, shape: tuple[int, ...], dtype: DType, offered: Tile | None = None) -> View:
        """Working space until this op ends: from the tile that the file offers while that lasts, or else spare UB."""
        nbytes = round_up(dtype.nbytes(arrange("ub", shape, dtype, "row")[1]), BLOCK)
        if offered and offered.whole.space == "ub" and offered.whole.pattern.width >= self._offered_used + nbytes:
            start = offered.whole.tensor.window(offered.whole.offset + self._offered_used, (0,), (1,))
            self._offered_used += nbytes
            return overlay(start if self.on_registers else self.unnamed_bytes(start.address, nbytes), shape, dtype)
        used, floor = self._spare_used, self.setup.scratch
        self._spare_used += nbytes
        addr = max(0, self.core.ub.size - self._spare_used) if floor is None else floor + used
        if not used:
            self.settle()  # the previous op may still be reading it
        self._spare[addr, nbytes] = spare = self.unnamed_bytes(addr, nbytes)
        return overlay(spare, shape, dtype)

    def spoil(self, scratch: Tile | None, after: Tile | None = None) -> None:
        """Write the first block of a scratch tile that the a2a3 library uses, and this lowering does not need.

        Where the library can work with its scratch on a source, that comes `after` the result is made.
        """
        if not scratch or self.on_registers or (after and share_bytes(scratch.whole, after.whole)):
            return
        if after:
            self.settle()
        self.core.fill(self.unnamed_bytes(scratch.whole.address, BLOCK).reinterpret("uint16"), 0xFFFF)
        if not after:
            self.settle()

    def unnamed_bytes(self, addr: int, nbytes: int) -> View:
        """Bytes of UB that an op uses though the file does not name them."""
        if (addr, nbytes) not in self._unnamed:
            self._unnamed[addr, nbytes] = self.core.ub.alloc(nbytes, "uint8", name="scratch", addr=addr)
            self._unnamed[addr, nbytes].tensor.may_alias = True
        return self._unnamed[addr, nbytes]

    def pieces(self, shape: tuple[int, ...], each: int, whole_rows: bool = False) -> Iterator[tuple[slice, ...]]:
        """Cut a matrix so that spare UB has `each` bytes for every element of a piece. Pieces reuse scratch space."""
        rows, columns = shape
        if each:
            room = SCRATCH_BYTES if self.setup.scratch is None else self.core.ub.size - self.setup.scratch
            most = max(1, room // each // _PIECE) * _PIECE
            columns = columns if whole_rows else min(columns, most)
            rows = most // round_up(max(1, columns), _PIECE)
        held = self._offered_used, self._spare_used
        for number, piece in enumerate(product(spans(shape[0], max(1, rows)), spans(shape[1], max(1, columns)))):
            if number:
                self.settle()
            self._offered_used, self._spare_used = held
            yield piece

    def order(self, *pipes: str) -> None:
        """Within one op, hold each pipe until the one before it is done. Automatic sync drops these flags."""
        flag = self.core.chip.sync.flag_ids - 1
        for source, target in pairwise(pipes):
            self.core.set_flag(source, target, flag)
            self.core.wait_flag(source, target, flag)

    def settle(self) -> None:
        """Between the dependent vector instructions of one op, which a file's own flags cannot reach."""
        if "v" in self.core.chip.sync.unordered_pipes:
            self.core.barrier("v")

    def require_scratch_room(self) -> None:
        for spare in (view.tensor for view in self._spare.values()):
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
        empty = isinstance(target, Tile) and not target.rows * target.columns and target.whole.space != "l0c"
        self._offered_used = self._spare_used = 0
        if isinstance(target, Tile) and target.whole.space == "ub" and not empty:
            self._vet(op, rule, operands)
        result = None if empty else rule.lower(self, op, *operands)
        self.executed[op.site, op.name] += len(self.core.builder) > start
        return result

    def _vet(self, op: Op, rule: Rule, operands: list[Any]) -> None:
        """Hold an op to the library's constraints, and withdraw a scratch tile that it would not touch."""
        scratch = next((each for at, each in enumerate(operands) if at == rule.scratch), None)
        others = [each for at, each in enumerate(operands) if at != rule.scratch]
        key = (op, *(each.valid for each in operands if isinstance(each, Tile)))
        tiles = [each for each in others if isinstance(each, Tile)]
        if scratch and self.on_registers and any(share_bytes(scratch.whole, tile.whole) for tile in tiles):
            operands[rule.scratch or 0] = None
        if key not in self._vetted:
            self._vetted.add(key)
            require_types(op, others, self.core.chip)
            if fault := overlap_fault(op, others, scratch, self.core.chip):
                raise error("race", fault)
            if fault := layout_fault(op, tiles):
                self.report("unsupported", fault)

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


def _position(label: str, ops: list[Op]) -> int:
    for at, op in enumerate(ops):
        if op.name == label:
            return at
    raise error("input", f"there is no label {label} here")


def _mismatch(op: Op, name: Operand, kind: Any) -> NpusimError:
    wanted = dict.fromkeys(_NOUNS.get(each, "a number") for each in get_args(kind) or [kind] if each is not type(None))
    if "a number" in wanted:
        wanted.pop("an integer", None)
    return error("input", f"{op.name} needs {' or '.join(wanted)} where it has {name}")
