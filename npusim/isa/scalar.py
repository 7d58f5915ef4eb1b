"""The Scalar unit's own instructions. Registers hold fp32 or 64-bit integers."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, ClassVar

import numpy as np

from npusim.dtypes import TYPES
from npusim.errors import error, suggest
from npusim.hardware.model import WORK_KINDS, Hardware
from npusim.isa import formats
from npusim.isa.instruction import SPACES_OF, CoreState, Cost, Instruction, Register, require_scalar, require_space
from npusim.isa.vector import RELATIONS
from npusim.isa.views import View

OPERATIONS: dict[str, tuple[int, Callable[..., Any]]] = {
    "add": (2, operator.add),
    "sub": (2, operator.sub),
    "mul": (2, operator.mul),
    "div": (2, lambda a, b: np.float32(a) / np.float32(b)),
    "floordiv": (2, operator.floordiv),
    "truncdiv": (2, lambda a, b: (a - np.fmod(a, b)) // b),
    "mod": (2, operator.mod),
    "max": (2, np.maximum),
    "min": (2, np.minimum),
    "and": (2, lambda a, b: np.int64(a) & np.int64(b)),
    "or": (2, lambda a, b: np.int64(a) | np.int64(b)),
    "xor": (2, lambda a, b: np.int64(a) ^ np.int64(b)),
    "shl": (2, lambda a, b: np.int64(a) << np.int64(b)),
    "shr": (2, lambda a, b: np.int64(a) >> np.int64(b)),
    **{name: (2, relation) for name, relation in RELATIONS.items()},
    "neg": (1, operator.neg),
    "not": (1, lambda a: ~np.int64(a)),
    "abs": (1, abs),
    "sqrt": (1, lambda a: np.sqrt(np.float32(a))),
    "int": (1, lambda a: np.asarray(a).astype(np.int64)[()]),
    "float": (1, np.float32),
    "select": (3, lambda condition, a, b: a if condition else b),
}
_RESULT_TYPES = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "fp16", "bf16")
COUNTS = tuple(Register(f"vector count {number}") for number in range(4))
"""Where `gather_mask` and `merge` leave their counts, under names that no program can use."""
LEAVE_COUNTS = ("gather_mask", "merge")


def _as_register(value: Any) -> Any:
    return np.float32(value) if isinstance(value, (float, np.floating)) else np.int64(value)


def _check_element(view: View, kind: str, op: str) -> None:
    require_space(view, tuple(space for space in SPACES_OF[kind] if space in ("gm", "ub")), f"the operand of {op}")
    if view.size != 1 or view.dtype.bits % 8:
        raise error("input", f"a scalar {op} takes one element of whole bytes, not {view}")


def _access_cost(view: View, chip: Hardware) -> Cost:
    return Cost(chip.scalar.gm_access_cycles if view.space == "gm" else chip.scalar.ub_access_cycles)


@dataclass(eq=False, repr=False)
class Load(Instruction):
    """One element into a register."""

    op: ClassVar[str] = "load"
    writes = ()
    src: View
    into: Register

    @property
    def reads(self) -> tuple[View, ...]:
        return (self.src,)

    def bind(self, chip: Hardware, kind: str) -> None:
        _check_element(self.src, kind, self.op)

    def cost(self, chip: Hardware) -> Cost:
        return _access_cost(self.src, chip)

    def execute(self, memory: CoreState) -> None:
        memory.set_register(self.into, _as_register(memory.read(self.src).flat[0]))


@dataclass(eq=False, repr=False)
class Store(Instruction):
    """A register or a constant into one element, where an integer keeps its low bits. GM is reached through a cache."""

    op: ClassVar[str] = "store"
    reads = ()
    dst: View
    value: Register | float

    @property
    def writes(self) -> tuple[View, ...]:
        return (self.dst,)

    def bind(self, chip: Hardware, kind: str) -> None:
        _check_element(self.dst, kind, self.op)
        require_scalar(self.value, "the value of store")

    def cost(self, chip: Hardware) -> Cost:
        return _access_cost(self.dst, chip)

    def execute(self, memory: CoreState) -> None:
        value = memory.scalar(self.value)
        memory.write(self.dst, value, saturate=False if isinstance(value, np.integer) else None)


@dataclass(eq=False, repr=False)
class CleanCache(Instruction):
    """Writes the data cache's changed lines back to GM and forgets them all, or only the one that holds `line`."""

    op: ClassVar[str] = "clean_cache"
    reads = writes = ()
    line: View | None = None

    @property
    def gm(self) -> View | None:
        return self.line

    def bind(self, chip: Hardware, kind: str) -> None:
        pass

    def cost(self, chip: Hardware) -> Cost:
        return Cost(chip.scalar.gm_access_cycles)

    def execute(self, memory: CoreState) -> None:
        pass


@dataclass(eq=False, repr=False)
class Compute(Instruction):
    """One of `OPERATIONS` on registers and constants. With a `dtype`, the result wraps or rounds to that type."""

    op: ClassVar[str] = "compute"
    reads = writes = ()
    operation: str
    a: Register | float
    b: Register | float | None
    c: Register | float | None
    into: Register
    dtype: str | None = None

    def arguments(self) -> dict[str, Any]:
        return {name: value for name, value in super().arguments().items() if value is not None}

    @property
    def operands(self) -> list[Register | float]:
        return [operand for operand in (self.a, self.b, self.c) if operand is not None]

    def bind(self, chip: Hardware, kind: str) -> None:
        if self.operation not in OPERATIONS:
            raise error("input", f"unknown scalar operation '{self.operation}'. {suggest(self.operation, OPERATIONS)}")
        if len(self.operands) != (count := OPERATIONS[self.operation][0]):
            raise error("input", f"scalar {self.operation} takes {count} operands, not {len(self.operands)}")
        if self.dtype not in (None, *_RESULT_TYPES):
            raise error("input", f"a register cannot hold '{self.dtype}'. {suggest(str(self.dtype), _RESULT_TYPES)}")
        for operand in self.operands:
            require_scalar(operand, f"an operand of scalar {self.operation}")

    def cost(self, chip: Hardware) -> Cost:
        return Cost(chip.scalar.arithmetic_cycles)

    def execute(self, memory: CoreState) -> None:
        values = [_as_register(memory.scalar(operand)) for operand in self.operands]
        if (
            self.operation in ("floordiv", "mod")
            and not values[1]
            and values[0].dtype.kind == values[1].dtype.kind == "i"
        ):
            raise error("bounds", f"a register divides {values[0]} by zero", self.site)
        result = _as_register(OPERATIONS[self.operation][1](*values))
        if self.dtype:
            dtype = TYPES[self.dtype]
            codes = formats.encode([result], dtype, "rint" if dtype.is_float else "trunc", saturate=False)
            result = _as_register(formats.decode(codes, dtype)[0])
        memory.set_register(self.into, result)


@dataclass(eq=False, repr=False)
class VectorCount(Instruction):
    """One of `COUNTS` into a register. The Scalar unit waits for the instruction that leaves it."""

    op: ClassVar[str] = "vector_count"
    reads = writes = ()
    which: int
    into: Register

    def bind(self, chip: Hardware, kind: str) -> None:
        pass

    def cost(self, chip: Hardware) -> Cost:
        return Cost(0)

    def execute(self, memory: CoreState) -> None:
        memory.set_register(self.into, memory.scalar(COUNTS[self.which]))


@dataclass(eq=False, repr=False)
class ScalarWork(Instruction):
    """The time of what a compiler leaves to the Scalar unit, and tracing has already done: loops and addresses."""

    op: ClassVar[str] = "scalar_work"
    reads = writes = ()
    kind: str
    count: float = 1

    def bind(self, chip: Hardware, kind: str) -> None:
        if self.kind not in WORK_KINDS:
            raise error("input", f"unknown kind of scalar work '{self.kind}'. {suggest(self.kind, WORK_KINDS)}")
        if not (isinstance(self.count, Real) and 0 <= self.count <= 10**12):
            raise error("input", f"the count of scalar_work must be a number from 0 to 10¹², not {self.count!r}")

    def cost(self, chip: Hardware) -> Cost:
        return Cost(self.count * chip.scalar.work.get(self.kind, 0))

    def execute(self, memory: CoreState) -> None:
        pass


def is_scalar_access(instruction: Instruction) -> bool:
    return instruction.pipe == "s" and bool(instruction.reads or instruction.writes)


def landings(instructions: Sequence[Instruction], ids: np.ndarray) -> dict[int, int]:
    """For each scalar access of a stream, the position from whose issue on it is complete without any flag.

    A load has landed once its register, or a later load's, is used. One whose register no instruction takes steered the
    trace. A store to GM has landed when the cache is cleaned. Any other needs a flag, and gets the stream's length.
    """
    used = {op: instructions[op] for op in np.flatnonzero(np.bincount(ids)).tolist()}
    if not any(map(is_scalar_access, used.values())):
        return {}
    steps = {}
    for op, each in used.items():
        fields = (value for name, value in each.arguments().items() if name != "into")
        taken = [value for value in fields if isinstance(value, Register)]
        access, into = is_scalar_access(each), getattr(each, "into", None)
        if taken or into or access or isinstance(each, CleanCache):
            steps[op] = each, taken, into, access, each.gm is not None
    found, next_use = {}, dict[Register | None, int]()
    loaded = cleaned = len(ids)
    positions = np.flatnonzero(np.isin(ids, list(steps)))[::-1]
    for position, op in zip(positions.tolist(), ids[positions].tolist(), strict=True):
        each, taken, into, access, in_gm = steps[op]
        use = next_use.pop(into, position + 1)
        if each.__class__ is Load:
            found[position] = loaded = min(loaded, use)
        elif access:
            found[position] = cleaned if in_gm else len(ids)
        elif each.__class__ is CleanCache:
            loaded = cleaned = position
        for register in taken:
            next_use[register] = position
    return found
