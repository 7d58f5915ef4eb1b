"""One instruction that stands for a routine of the compiler's library, or for a scalar loop that it writes."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import prod
from typing import Any, NamedTuple

import numpy as np

from npusim.dtypes import TYPES
from npusim.errors import error
from npusim.hardware import Hardware
from npusim.isa.instruction import CoreState, Cost, Immediate, Instruction, lacking
from npusim.isa.layouts import ceil_div, round_up
from npusim.isa.vector import RELATIONS
from npusim.isa.views import View

from ..language.functions import ELEMENTWISE, FLOAT_FUNCTIONS, FUNCTIONS
from ..language.types import BOOLEAN, FLOAT, INTEGER, ElementType

REDUCTIONS = {"sum": "reduce_sum", "max": "reduce_max", "min": "reduce_min", "argmax": "reduce_max"}
REDUCTIONS |= {"argmin": "reduce_min", "xor_sum": "gather", "reduce_or": "gather"}
"""With the instruction that finishes each row."""
_MOVES = {"copy", "select", "broadcast", "transpose", "gather"}
_WIDER = {
    **dict.fromkeys(("fp8_e4m3", "fp8_e5m2", "bf16", "fp16"), ("fp32",)),
    **dict.fromkeys(("int8", "uint8"), ("int16", "fp16", "fp32")),
    **dict.fromkeys(("int16", "uint16"), ("int32", "fp32")),
    "uint32": ("int32",),
}
"""The types in which to work, where the vector unit lacks one."""


class Step(NamedTuple):
    """So many repeats of an entry of `vector.ops`."""

    op: str
    dtype: str
    repeats: int


def rate(chip: Hardware, op: str, dtype: str) -> float | None:
    entry = chip.vector.ops.get(op)
    return entry.cycles.get(dtype, entry.cycles.get("any")) if entry else None


@lru_cache(4096)
def is_aligned(view: View) -> bool:
    """Whether a vector instruction can take it as it is: as rows that start on blocks."""
    axes, block = [stride for extent, stride in view.axes if extent > 1], view.dtype.per_block
    return not view.address % 32 and axes[-1:] in ([], [1]) and not any(stride % block for stride in axes[:-1])


@dataclass(eq=False)
class Routine(Instruction):
    """An entry of FUNCTIONS on tiles of any strides. `types` are those of the sources and then of the result.

    It costs its steps on the vector unit if the chip has them all, and is otherwise a scalar loop.
    """

    function: str
    dst: View
    sources: tuple[View | Immediate, ...]
    types: tuple[ElementType, ...]
    options: tuple[Any, ...] = ()
    on_registers: bool = False
    as_floats: bool = False  # priced as if its integers were floats

    @property
    def op(self) -> str:  # type: ignore[override]
        return f"{self.function} {'loop' if self.is_loop else 'scalar' if self.pipe == 's' else 'routine'}"

    @property
    def is_loop(self) -> bool:
        return self.pipe == "s" and not self.on_registers

    @property
    def reads(self) -> tuple[View, ...]:
        return tuple(source for source in self.sources if isinstance(source, View))

    @property
    def writes(self) -> tuple[View, ...]:
        return (self.dst,)

    def arguments(self) -> dict[str, Any]:
        return {"dst": self.dst, **dict(zip("abcde", self.sources, strict=False))}

    @cached_property
    def _widest(self) -> View:
        return max((self.dst, *self.reads), key=lambda view: view.size)

    @cached_property
    def working_type(self) -> ElementType:
        return max(self.types, key=lambda each: (each.kind != BOOLEAN, each.itemsize, each.kind == FLOAT))

    def _names(self) -> list[str]:
        """The entries of `vector.ops` that it runs over the whole tile."""
        names, integers = FUNCTIONS[self.function].steps.split(), self.working_type.kind == INTEGER
        if self.function in ("cumsum", "cumprod") and prod(self.dst.shape[self.options[0] + 1 :]) == 1:
            return []  # each element needs its neighbour
        if self.function == "abs" and integers:
            names = ["mul", "max"]
        for view in (self.dst, *self.reads) if names else ():
            if not is_aligned(view):
                steps = [stride for extent, stride in view.axes if extent > 1]
                names.append("broadcast" if steps[-1:] == [0] else "transpose" if len(steps) > 1 else "gather")
        return names

    def steps(self, chip: Hardware) -> list[Step]:
        names, dtype = self._names(), self.working_type
        own = "fp32" if self.as_floats else dtype.stored.name if dtype.stored else ""
        by_tensor = isinstance(self.sources[-1], View) if self.sources else False
        if self.on_registers or (by_tensor and self.function in chip.vector.scalar_only):
            return []

        def has_steps(name: str) -> bool:
            relates = self.function not in RELATIONS or self.function in chip.vector.relations.get(name, RELATIONS)
            return relates and all(rate(chip, op, name) for op in names)

        if dtype.itemsize == 8 and set(names) <= _MOVES:
            own = "int32"  # as pairs of words
        choices = ["fp32"] if self.function in FLOAT_FUNCTIONS and len(names) > 2 else [own, *_WIDER.get(own, ())]
        name = next(filter(has_steps, choices), None)
        if not (name and names):
            return []
        extents = [extent for extent in self._widest.shape if extent > 1] or [1]
        rows, width = prod(extents[:-1]), max(dtype.itemsize, TYPES[name].bits // 8)
        repeats = ceil_div(rows * round_up(extents[-1] * width, 32), chip.vector.bytes_per_repeat)
        casts = ["cast"] * (len(self.reads) + 1) * (name != own)
        steps = [Step(op, name, repeats) for op in (*names, *casts)]
        if self.function in REDUCTIONS and prod(self._widest.shape[self.options[0] + 1 :]) == 1:
            steps.append(Step(REDUCTIONS[self.function], "fp32", rows))
        return [step for step in steps if rate(chip, step.op, step.dtype)]

    def bind(self, chip: Hardware, kind: str) -> None:
        for dtype in self.types:
            name = dtype.stored.name if dtype.stored else None
            if name is None:
                raise error("unsupported", f"the chip has no {dtype}")
            if dtype.is_fp8() and self.function not in ("move", "reshape", "bitcast") and name not in chip.vector.casts:
                raise lacking(chip, f"arithmetic on {name}", lambda other, name=name: name in other.vector.casts)  # type: ignore[misc]
        self.pipe = "v" if self.steps(chip) else "s"

    def cost(self, chip: Hardware) -> Cost:
        if self.on_registers:
            return Cost(chip.scalar.arithmetic_cycles)
        if self.pipe == "s":
            each = (len(self.reads) + 1) * chip.scalar.ub_access_cycles + chip.scalar.work.get("element", 0)
            return Cost(self._widest.size * each)
        unit, steps = chip.vector, self.steps(chip)
        busy = sum(unit.startup + step.repeats * (rate(chip, step.op, step.dtype) or 0) for step in steps)
        return Cost(busy + max(0, len(steps) - 1) * unit.latency, unit.latency)  # each step waits for the last

    def part_behind(self, source: View, result: View, index: tuple[int, ...]) -> tuple[int | slice, ...] | None:
        shape = (
            np.broadcast_shapes(*(view.shape for view in self.reads)) if self.function in ELEMENTWISE else source.shape
        )
        axis = self.options[0] if self.function in REDUCTIONS else None
        if axis is None and self.function not in (*ELEMENTWISE, "move", "reshape"):
            return None
        kept = tuple(1 if number == axis else extent for number, extent in enumerate(shape))
        if prod(kept) == result.size:
            index = tuple(map(int, np.unravel_index(np.ravel_multi_index(index, result.shape), kept))) if index else ()
        aligned = zip(((0,) * source.ndim + index)[len(index) :], source.shape, strict=True)
        return tuple(slice(None) if number == axis else at % extent for number, (at, extent) in enumerate(aligned))

    def execute(self, memory: CoreState) -> None:
        operands = []
        for source, dtype in zip(self.sources, self.types, strict=False):
            if not isinstance(source, View):
                operands.append(np.array(memory.scalar(source), dtype.carrier))
            else:
                values = memory.read(source)
                operands.append(values if dtype.kind == FLOAT else values.astype(dtype.carrier, copy=False))
        values = np.asarray(FUNCTIONS[self.function].compute(*operands, *self.options))
        if self.types[-1].kind != FLOAT:
            values = values.astype(self.types[-1].carrier).astype(self.dst.dtype.codes)
        shape = self.dst.shape
        memory.write(
            self.dst, values.reshape(shape) if values.size == self.dst.size else np.broadcast_to(values, shape)
        )


def lower_routine(chip: Hardware, *arguments: Any) -> list[Instruction]:
    return [Routine(*arguments)]
