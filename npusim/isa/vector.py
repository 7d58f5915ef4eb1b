"""The vector unit's elementwise instructions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from npusim.dtypes import BLOCK
from npusim.errors import error, suggest
from npusim.hardware.model import Hardware, VectorOp
from npusim.isa import formats
from npusim.isa.banks import Walk, cycles_per_repeat, walk
from npusim.isa.instruction import (
    OTHER_UNITS,
    PIPES_OF,
    CoreState,
    Cost,
    Instruction,
    Operand,
    lacking,
    require_alignment,
    require_space,
)
from npusim.isa.layouts import ceil_div
from npusim.isa.masks import Lanes, active, pieces
from npusim.isa.overlap import Traversal, first_shared_byte, require_legal_overlap, same_elements
from npusim.isa.views import View

RELATIONS = {
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
}


class LaneFunction(NamedTuple):
    """An elementwise operation: the names of its sources, and what it computes. With `updates`, dst comes first."""

    sources: tuple[str, ...]
    compute: Callable[..., Any]
    updates: bool = False
    converts: tuple[str, str] | None = None  # a type of the sources, and another that dst may then have


def _in_fp32(compute: Callable[[np.ndarray], np.ndarray]) -> LaneFunction:
    return LaneFunction(("src",), lambda x: compute(x.astype(np.float32, copy=False)))


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Whole numbers are truncated toward zero."""
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


FUNCTIONS = {
    "add": LaneFunction(("a", "b"), np.add),
    "sub": LaneFunction(("a", "b"), np.subtract),
    "mul": LaneFunction(("a", "b"), np.multiply),
    "div": LaneFunction(("a", "b"), _divide),
    "max": LaneFunction(("a", "b"), np.maximum),
    "min": LaneFunction(("a", "b"), np.minimum),
    "bit_and": LaneFunction(("a", "b"), np.bitwise_and),
    "bit_or": LaneFunction(("a", "b"), np.bitwise_or),
    "shift_left": LaneFunction(("a", "b"), np.left_shift),
    "shift_right": LaneFunction(("a", "b"), np.right_shift),
    "fma": LaneFunction(
        ("a", "b"), lambda total, a, b: total + np.multiply(a, b, dtype=np.float64), True, ("fp16", "fp32")
    ),
    "mul_add": LaneFunction(("a", "b"), lambda x, a, b: np.multiply(x, a, dtype=np.float64) + b, True),
    "add_relu": LaneFunction(("a", "b"), lambda a, b: np.maximum(a + b, 0)),
    "sub_relu": LaneFunction(("a", "b"), lambda a, b: np.maximum(a - b, 0)),
    "leaky_relu": LaneFunction(("a", "b"), lambda a, b: np.where(a < 0, a * b, a)),
    "dequantize": LaneFunction(("a", "b"), lambda a, b: a.astype(np.float64) * b, converts=("int32", "fp16")),
    "bit_not": LaneFunction(("src",), np.invert),
    "abs": LaneFunction(("src",), np.abs),
    "relu": LaneFunction(("src",), lambda x: np.maximum(x, 0)),
    "exp": _in_fp32(np.exp),
    "ln": _in_fp32(np.log),
    "sqrt": _in_fp32(np.sqrt),
    "rsqrt": _in_fp32(lambda x: 1 / np.sqrt(x)),
    "reciprocal": _in_fp32(lambda x: 1 / x),
    "copy": LaneFunction(("src",), lambda x: x),
    "cast": LaneFunction(("src",), lambda x: x),
    "fill": LaneFunction(("value",), lambda x: x),
    "compare": LaneFunction(("a", "b"), lambda a, b, relation: RELATIONS[relation](a, b).view(np.uint8)),
    "select": LaneFunction(("mask", "a", "b"), np.where),
}
_RATE_NAMES = {"bit_and": "and", "bit_or": "or", "bit_not": "not", "shift_left": "shl", "shift_right": "shr"}
_ACCUMULATING = ("add", "sub", "mul", "max", "min")
TRAILING_RULE = "The result may start where its source does, or whole repeats before it, or else lie apart"


def lanes(chip: Hardware, *views: View) -> int:
    """Elements in a repeat, which the widest operand sets."""
    return chip.vector.bytes_per_repeat * 8 // max(view.dtype.bits for view in views)


@dataclass(eq=False, repr=False)
class VectorInstruction(Instruction):
    """What the vector unit's instructions share: a rate from the hardware file, slowed by bank conflicts."""

    @property
    def rate_name(self) -> str:
        """The entry of `vector.ops` that gives the rate and the types."""
        return self.op

    @property
    def type_name(self) -> str:
        return self.writes[0].dtype.name

    def repeats(self, chip: Hardware) -> int:
        return ceil_div(self.writes[0].size, lanes(chip, self.writes[0]))

    @property
    def elements(self) -> int:
        """How many it works on."""
        return max(view.size for view in (*self.reads, *self.writes))

    def lanes_used(self, chip: Hardware) -> float:
        """The share of its repeats' lanes that the instruction fills."""
        return min(1, self.elements / (self.repeats(chip) * lanes(chip, *self.reads, *self.writes)))

    def walks(self, chip: Hardware) -> tuple[tuple[Walk, ...], Walk | None]:
        """How the sources and the result move through the banks."""
        return (), None

    @property
    def overlap_rule(self) -> str:
        """What `sweeps` allows, in words."""
        return "Its result must lie apart from its sources"

    def is_in_place(self, source: View) -> bool:
        """Whether the result may lie, and does lie, exactly on this source."""
        return False

    def sweeps(self, chip: Hardware) -> tuple[list[Traversal], list[Traversal]]:
        """When the sources and the results are reached, and so how they may overlap. By default they may not."""
        return [Traversal(view) for view in self.reads], [Traversal(view) for view in self.writes]

    def _rate(self, chip: Hardware) -> tuple[VectorOp, float] | None:
        entry = chip.vector.ops.get(self.rate_name)
        cycles = entry and entry.cycles.get(self.type_name, entry.cycles.get("any"))
        return (entry, cycles) if entry and cycles else None

    def bind(self, chip: Hardware, kind: str) -> None:
        self.pipe = "v"
        if "v" not in PIPES_OF[kind]:
            raise error("unsupported", f"a {kind} core has no vector unit to run {self.op}. {OTHER_UNITS}")
        for view in (*self.reads, *self.writes):
            require_space(view, ("ub",), f"an operand of {self.op}")
        if not self._rate(chip):
            raise lacking(chip, f"vector {self.op} for {self.type_name}", self._rate)
        require_legal_overlap(chip, [self])

    def cost(self, chip: Hardware) -> Cost:
        rate = self._rate(chip)
        assert rate, "bind refuses what has no rate"
        (entry, cycles), unit, repeats = rate, chip.vector, self.repeats(chip)
        fed = max(cycles, cycles_per_repeat(unit.banks, *self.walks(chip), repeats)) if unit.banks else cycles
        return Cost(unit.startup + repeats * fed, unit.latency + entry.latency, repeats * (fed - cycles))


def repeat_numbers(view: View, per_repeat: int) -> np.ndarray:
    """The repeat of each element of an operand in machine form."""
    return np.arange(len(view)).reshape(-1, *[1] * (view.ndim - 1)) // (per_repeat if view.ndim == 1 else 1)


@dataclass(eq=False, repr=False)
class Elementwise(VectorInstruction):
    """One of `FUNCTIONS`, on tensors and scalars."""

    function: str
    dst: View
    sources: tuple[Operand, ...]
    mode: str = "rint"
    saturate: bool | None = None
    relation: str | None = None

    @property
    def op(self) -> str:  # type: ignore[override]
        return self.function

    def arguments(self) -> dict[str, Any]:
        options = {name: value for name, value in super().arguments().items() if name not in ("function", "sources")}
        named = dict(zip(FUNCTIONS[self.function].sources, self.sources, strict=True))
        return {"dst": self.dst, **named, **options}

    @property
    def tensors(self) -> list[View]:
        return [source for source in self.sources if isinstance(source, View)]

    @property
    def reads(self) -> tuple[View, ...]:
        return (*self.tensors, self.dst) if FUNCTIONS[self.function].updates else tuple(self.tensors)

    @property
    def writes(self) -> tuple[View, ...]:
        return (self.dst,)

    @property
    def rate_name(self) -> str:
        if self.function == "fma" and len(self.tensors) == 1:
            return "axpy"
        return _RATE_NAMES.get(self.function, self.function)

    @property
    def _data(self) -> list[View]:
        """The operands that hold numbers, not masks."""
        return [view for view in (*self.tensors, self.dst) if view is not self._mask] or [self.dst]

    @property
    def _mask(self) -> Operand | None:
        return self.dst if self.function == "compare" else self.sources[0] if self.function == "select" else None

    @property
    def parts(self) -> tuple[Elementwise, ...]:
        """The same work, as instructions that use all their lanes and read nothing that they wrote."""
        return self._by_repeat if self.accumulates else (self,)

    def _cut(self, index: tuple[slice, ...]) -> dict[str, Any]:
        sources = tuple(source[index] if isinstance(source, View) else source for source in self.sources)
        return {"dst": self.dst[index], "sources": sources}

    @cached_property
    def _by_repeat(self) -> tuple[Elementwise, ...]:
        rows = (replace(self, **self._cut((slice(row, row + 1),))) for row in range(len(self.dst)))
        return tuple(part for row in rows for part in row.parts)

    @property
    def _reread(self) -> View | None:
        """The operand that may read what earlier repeats wrote, if it or the result stays in one place."""
        updates = FUNCTIONS[self.function].updates
        dst, last = self.dst, self.dst if updates else self.sources[-1]
        if dst.ndim == 1 or len(dst) == 1 or not isinstance(last, View) or (dst.strides[0] and last.strides[0]):
            return None
        allowed = self.function in _ACCUMULATING and dst.dtype.name in ("fp16", "fp32", "int32")
        return last if allowed or updates else None

    @cached_property
    def accumulates(self) -> bool:
        """Whether a repeat may take up the result of an earlier one."""
        return (source := self._reread) is not None and first_shared_byte(source, self.dst) is not None

    def _widens(self, source: View) -> bool:
        return source.dtype.bits < self.dst.dtype.bits

    @property
    def overlap_rule(self) -> str:
        wide = any(map(self._widens, self.tensors))
        return "A narrower source must lie apart from the result, or at its end" if wide else TRAILING_RULE

    def is_in_place(self, source: View) -> bool:
        return same_elements(source, self.dst)

    def _active(self) -> np.ndarray | bool:
        return True

    def sweeps(self, chip: Hardware) -> tuple[list[Traversal], list[Traversal]]:
        dst, per_repeat, chosen, sources = self.dst, lanes(chip, *self._data), self._active(), []
        for number, view in enumerate(self.sources):
            if not isinstance(view, View):
                continue
            whole = view.shape == dst.shape  # or else one block, which every repeat reads
            repeat = repeat_numbers(view, per_repeat) if whole or view.ndim > 1 else self.repeats(chip) - 1
            steps = (v.dtype.nbytes(v.strides[0] if v.ndim > 1 else per_repeat) for v in (view, dst))
            gap = view.address - dst.address + repeat * (next(steps) - next(steps))
            alike = whole and (view.dtype.bits > dst.dtype.bits or view.strides[1:-1] == dst.strides[1:-1])
            rereads = number == 1 and view is self._reread
            in_step = (gap == 0) & alike
            if self._widens(view):  # the vendor's operators widen in place, from the result's far end
                in_step = whole and view.address + view.pattern.span >= dst.address + dst.pattern.span
            may_overlap = bool(in_step) if self._widens(view) else True
            sources.append(Traversal(view, repeat, chosen, may_overlap, in_step, rereads))
        return sources, [Traversal(dst, repeat_numbers(dst, per_repeat), chosen)]

    @property
    def type_name(self) -> str:
        name = self._data[0].dtype.name
        return "uint16" if name == "bit" and self.rate_name in ("and", "or", "not") else name  # masks go as words

    def repeats(self, chip: Hardware) -> int:
        return self.dst.shape[0] if self.dst.ndim > 1 else ceil_div(self.dst.size, lanes(chip, *self._data))

    def walks(self, chip: Hardware) -> tuple[tuple[Walk, ...], Walk | None]:
        per_repeat = lanes(chip, *self._data)
        reads = tuple(walk(v, per_repeat, v.shape != self.dst.shape) for v in self.tensors if v is not self._mask)
        return reads, None if self.dst is self._mask else walk(self.dst, per_repeat)

    def bind(self, chip: Hardware, kind: str) -> None:
        super().bind(chip, kind)
        for view in self._data:
            require_alignment(view, BLOCK, "a vector instruction")
        if self.function == "cast":
            self._check_cast(chip)
        elif self.function == "dequantize" and (len(self.tensors) != 1 or not self._converts):
            raise error(
                "unsupported", f"dequantize takes int32 and a scalar to fp16, not {self.sources[0]} to {self.dst}"
            )
        elif len({view.dtype for view in self._data}) > 1 and not self._converts:
            listed = " and ".join(map(str, dict.fromkeys(self._data)))
            raise error("unsupported", f"{self.op} needs one type, but got {listed}; use cast")
        if (mask := self._mask) is not None and not (isinstance(mask, View) and mask.dtype.name == "bit"):
            raise error("input", f"the mask of {self.op} must be a tensor of type 'bit', not {mask}")
        if self.function == "compare" and self.relation not in RELATIONS:
            raise error("input", f"unknown relation '{self.relation}'. {suggest(self.relation, RELATIONS)}")

        def has_relation(other: Hardware) -> bool:
            return self.relation in other.vector.relations.get(self.type_name, RELATIONS)

        if self.function == "compare" and not has_relation(chip):
            remedy = f"It has only {', '.join(chip.vector.relations[self.type_name])}. Cast the values to fp32 first."
            raise lacking(chip, f"relation {self.relation} for {self.type_name}", has_relation, remedy)
        if self.rate_name in chip.vector.scalar_only and isinstance(self.sources[-1], View):
            raise lacking(chip, f"{self.op} by a tensor", lambda other: self.rate_name not in other.vector.scalar_only)

    @property
    def _converts(self) -> bool:
        pairs = {(view.dtype.name, self.dst.dtype.name) for view in self.tensors}
        return pairs == {FUNCTIONS[self.function].converts}

    def _check_cast(self, chip: Hardware) -> None:
        source, target = self.type_name, self.dst.dtype.name
        if self.mode not in formats.ROUND_MODES:
            raise error("input", f"unknown round mode '{self.mode}'. {suggest(self.mode, formats.ROUND_MODES)}")
        if target not in chip.vector.casts.get(source, ()):
            raise lacking(chip, f"cast from {source} to {target}", lambda c: target in c.vector.casts.get(source, ()))

        def modes(other: Hardware) -> Sequence[str]:
            if target not in other.vector.casts.get(source, ()):
                return ()
            table = other.vector.cast_modes
            listed = (table.get(first, {}).get(second) for first in (source, "any") for second in (target, "any"))
            return next(filter(None, listed), tuple(formats.ROUND_MODES))

        if self.mode not in modes(chip):
            what, remedy = f"mode {self.mode} from {source} to {target}", f"It has {', '.join(modes(chip))}."
            raise lacking(chip, what, lambda other: self.mode in modes(other), remedy)

    def cost(self, chip: Hardware) -> Cost:
        cost = super().cost(chip)
        path = chip.path("ub", "ub") if self.function == "copy" else None
        moving = -(-self.dst.dtype.nbytes(self.dst.size) // path.bytes_per_cycle) if path else 0
        return cost._replace(hold=max(cost.hold, moving))

    def execute(self, memory: CoreState) -> None:
        for part in self.parts:
            part.compute(memory)

    def compute(self, memory: CoreState) -> None:
        """The values of one of `parts`."""
        function = FUNCTIONS[self.function]
        values = [self._fetch(memory, source) for source in self.sources]
        if function.updates:
            values.insert(0, memory.read(self.dst))
        if self.relation:
            values.append(self.relation)
        if self.rate_name in ("shl", "shr"):
            self._check_shift(memory.chip, values[-1])
        result = function.compute(*values)
        if self.function == "cast" and self.type_name == self.dst.dtype.name == "fp32":
            result = formats.round_to_whole(result, self.mode)
        elif self.function == "bit_not" and self.dst.dtype.name == "bit":
            result &= 1
        memory.write(self.dst, result, self.mode, self.saturate)

    def _check_shift(self, chip: Hardware, counts: np.ndarray) -> None:
        bits = self.dst.dtype.bits
        if chip.vector.bounded_shifts and not 0 <= counts.min() <= counts.max() <= bits:
            count = counts.min() if counts.min() < 0 else counts.max()
            raise error("bounds", f"{chip.name} shifts {self.dst.dtype} by 0 to {bits} bits, not by {count}", self.site)

    def _fetch(self, memory: CoreState, source: Operand) -> Any:
        if not isinstance(source, View):
            typed = self.dst if self.function == "dequantize" else self._data[0]
            return formats.round_to(np.array([memory.scalar(source)]), typed.dtype)
        values, width = memory.read(source), self.dst.shape[-1]
        if source.shape[-1] == width:
            return values
        return np.tile(values, ceil_div(width, source.shape[-1]))[..., :width]


@dataclass(eq=False, repr=False)
class Masked(Elementwise):
    """On some lanes of each repeat. It takes the time of all, and touches no others."""

    lanes: Lanes = 0

    @cached_property
    def _pieces(self) -> tuple[Elementwise, ...]:
        options: dict[str, Any] = {"mode": self.mode, "saturate": self.saturate, "relation": self.relation}
        return tuple(Elementwise(self.function, **self._cut(index), **options) for index in pieces(self._active()))

    @property
    def parts(self) -> tuple[Elementwise, ...]:
        return self._by_repeat if self.accumulates else self._pieces

    def _active(self) -> np.ndarray:
        return active(self.dst, self.lanes)

    def is_in_place(self, source: View) -> bool:
        return all(same_elements(view, self.dst) or first_shared_byte(view, self.dst) is None for view in self.tensors)

    @property
    def reads(self) -> tuple[View, ...]:
        return tuple(view for part in self._pieces for view in part.reads)

    @property
    def writes(self) -> tuple[View, ...]:
        return tuple(part.dst for part in self._pieces)

    @property
    def elements(self) -> int:
        return sum(view.size for view in self.writes)
