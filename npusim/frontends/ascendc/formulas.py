"""Formulas over tensors in UB, lowered to vector instructions in fp32. They stand in for the vendor's library routines.

A formula is built once from `Value`s. It then runs over as many rows, or elements, at a time as its scratch can hold.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import combinations, count
from typing import Any

from npusim.dtypes import BLOCK, TYPES, DType
from npusim.errors import error
from npusim.frontends.ascendc.kernel import ALL_LANES, Kernel
from npusim.frontends.ascendc.table import Operand
from npusim.isa.layouts import round_up, spans
from npusim.isa.overlap import first_shared_byte
from npusim.isa.views import View

FULL, ROW, COLUMN = "full", "row", "column"
"""A value has a number for each element, a block of one number for each row, or a number for each column."""
_FP32 = TYPES["fp32"]
_PER_BLOCK = _FP32.per_block
_REPEAT = 64
_numbers = count()


def _operator(operation: str, reflected: bool = False) -> Callable[..., Value]:
    return lambda self, other: Value(operation, *((other, self) if reflected else (self, other)), dtype=self.dtype)


class Value:
    """The result of a `Core` method on other values and numbers. With the operation `load`, it is a view."""

    def __init__(self, operation: str, *sources: Any, extent: str | None = None, dtype: DType = _FP32) -> None:
        self.operation, self.sources, self.dtype, self.number = operation, sources, dtype, next(_numbers)
        extents: set[str] = {each.extent for each in self.values}
        self.extent: str = extent or (extents.pop() if len(extents) == 1 else FULL)

    @property
    def values(self) -> list[Value]:
        return [each for each in self.sources if isinstance(each, Value)]

    def to(self, dtype: DType, mode: str = "rint") -> Value:
        """The chip casts the narrowest types only to and from fp16."""
        if dtype is self.dtype:
            return self
        through = (
            self.to(TYPES["fp16"])
            if min(dtype.bits, self.dtype.bits) <= 8 and "fp16" not in (dtype.name, self.dtype.name)
            else self
        )
        return Value("cast", through, mode, dtype=dtype)

    __add__, __radd__ = _operator("add"), _operator("add")
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul")
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)

    def __neg__(self) -> Value:
        return self * -1.0

    def __abs__(self) -> Value:
        return Value("abs", self)


def load(view: View, extent: str = FULL) -> Value:
    """A matrix or a vector, in fp32. For rows it may be one number each, side by side, and not a block each."""
    value = Value("load", view, extent=extent, dtype=view.dtype)
    return (Value("broadcast", value, dtype=view.dtype) if extent == ROW and view.ndim == 1 else value).to(_FP32)


def unary(operation: str) -> Callable[[Value], Value]:
    return lambda x: Value(operation, x)


exp, ln, sqrt = map(unary, ("exp", "ln", "sqrt"))


def maximum(a: Value, b: Any) -> Value:
    return Value("max", a, b)


def minimum(a: Value, b: Any) -> Value:
    return Value("min", a, b)


def whole(x: Value, mode: str) -> Value:
    return Value("cast", x, mode)


def where(a: Value, relation: str, b: Any, then: Any, otherwise: Any) -> Value:
    return Value("select", Value("compare", a, b, relation, dtype=TYPES["bit"]), then, otherwise, extent=a.extent)


def reduced(function: str, x: Value) -> Value:
    return Value(f"reduce_{function}", x, extent=ROW)


def positions() -> Value:
    """Each element's number in a flat result."""
    return Value("iota", extent=FULL)


def looked_up(table: View, indices: Value) -> Value:
    return Value("gather", table, indices.to(TYPES["int32"]), dtype=table.dtype)


def polynomial(x: Value, *coefficients: float) -> Value:
    """The highest power comes first."""
    total = x * coefficients[0]
    for each in coefficients[1:-1]:
        total = (total + each) * x
    return total + coefficients[-1]


def scratch(kernel: Kernel, given: Operand | None, least: int, wanted: int) -> Operand:
    """Bytes to work in: the call's own buffer if it will do, and else the part of UB that nothing has taken."""
    placed = (t for t in kernel.builder.launch.tensors.known.values() if t.space == "ub" and t.may_alias)
    top = max(
        [
            kernel.top("ub"),
            *(t.addr + t.nbytes for t in placed if not t.name.startswith(("scratch", "register_"))),
        ]
    )
    free = min(wanted, kernel.core.ub.size - round_up(top, BLOCK))
    own = min(given.of("uint8").size, given.of("uint8").room) // BLOCK * BLOCK if given else 0
    if given and own >= max(least, free // 4):
        return kernel.borrow(given, own)
    if given and own:
        kernel.spoil(given)
    if free < least:
        problem = f"{kernel.word} needs {least:,} B of scratch in npusim, but has {max(own, free):,} B"
        raise error("capacity", f"{problem}. Give it a larger sharedTmpBuffer, or leave more of UB free")
    tensor = kernel.allocate("scratch", "ub", round_up(top, BLOCK), free, kernel.site, may_alias=True)
    return Operand(tensor, 0, TYPES["uint8"], free)


def reuse(kernel: Kernel, src: Operand, dst: Operand) -> None:
    """What `isReuseSource` does to a source."""
    if src.address != dst.address:
        kernel.spoil(src)


def compute(kernel: Kernel, shape: Sequence[int], given: Operand | None, *results: tuple[View, Value]) -> None:
    """Store each value in its view. `shape` is that of the full values: a count, or rows and columns."""
    kernel.core.scalar_work("call")
    kernel.set(counts=False, mask=ALL_LANES)
    if all(shape):
        plan = _Plan(kernel, tuple(shape), [(view, value.to(view.dtype)) for view, value in results])
        sources = [each.sources[0] for each in plan.order if each.operation in ("load", "gather")]
        plan.run(_held_apart(kernel, [view for view, _ in results], sources, given))


def _held_apart(kernel: Kernel, results: list[View], sources: list[View], given: Operand | None) -> Operand | None:
    """Tell of operands that share bytes, and give the part of the sharedTmpBuffer that is clear of them."""
    if any(first_shared_byte(*pair) is not None for pair in combinations(results, 2)):
        kernel.note("race", f"two results of {kernel.word} share bytes. Give each a tensor of its own")
    if any(a.address != b.address and first_shared_byte(a, b) is not None for a in results for b in sources):
        kernel.note("race", f"a result of {kernel.word} lies on part of a source. Let them start together, or apart")
    for view in (*results, *sources):
        if given and 0 <= given.address - view.address < view.pattern.span:
            kernel.note(
                "race", f"the sharedTmpBuffer of {kernel.word} lies on its source or its result. Give it other bytes"
            )
            return None
        if given and view.address > given.address:
            given = given._replace(size=min(given.size, view.address - given.address))
    return given


class _Plan:
    """A formula's values in order, each with a slot of scratch that is free again after its last use."""

    def __init__(self, kernel: Kernel, shape: tuple[int, ...], results: list[tuple[View, Value]]) -> None:
        self.kernel, self.shape, self.results = kernel, shape, results
        found, waiting = dict[Value, None](), [value for _, value in results]
        for value in waiting:
            if value not in found:
                found[value] = None
                waiting += value.values
        self.order = sorted(found, key=lambda value: value.number)
        last = self.order[-1]
        self.direct = {
            value: view for view, value in results if value is last and view.ndim == len(shape) and last.values
        }
        uses = Counter(source for value in self.order for source in value.values) + Counter(
            value for _, value in results
        )
        self.slots, self.counts, free = dict[Any, int](), Counter[str](), {FULL: list[int](), ROW: [], COLUMN: []}

        def take(key: Any, extent: str) -> None:
            self.slots[key] = free[extent].pop() if free[extent] else self.counts[extent]
            self.counts[extent] = max(self.counts[extent], self.slots[key] + 1)

        for value in self.order:
            uses.subtract(value.values)
            dead = [each for each in dict.fromkeys(value.values) if not uses[each] and each in self.slots]
            in_place = [
                each for each in dead if each.dtype is value.dtype and value.operation not in ("gather", "broadcast")
            ]
            for each in in_place:
                free[each.extent].append(self.slots[each])
            if value.operation.startswith("reduce"):
                take((value, FULL), FULL), take((value, ROW), ROW)  # type: ignore[func-returns-value]
            if value.operation != "load" and (value not in self.direct or value.operation.startswith("reduce")):
                take(value, value.extent)
            for each in dead:
                free[each.extent] += [self.slots[each]] * (each not in in_place)
            for extent in (FULL, ROW) if value.operation.startswith("reduce") else ():
                free[extent].append(self.slots[value, extent])

    def run(self, given: Operand | None) -> None:
        is_flat, total = len(self.shape) == 1, self.shape[0]
        self.pitch = round_up(_FP32.nbytes(self.shape[-1]), BLOCK)
        unit = _REPEAT if is_flat else 1
        each = _FP32.nbytes(self.counts[FULL]) if is_flat else self.counts[FULL] * self.pitch + self.counts[ROW] * BLOCK
        fixed, step = self.counts[COLUMN] * self.pitch, round_up(total, unit)
        if each:
            least = BLOCK if is_flat else 1  # even for bytes, so many fill a block
            self.room = scratch(self.kernel, given, fixed + each * least, fixed + each * step)
            unit = unit if self.room.size >= fixed + each * unit else least
            step = min(step, (self.room.size - fixed) // each // unit * unit)
        step -= step % 16 if 16 < step < total else 0
        self.sizes = {FULL: _FP32.nbytes(step) if is_flat else step * self.pitch, ROW: step * BLOCK, COLUMN: self.pitch}
        for part in spans(total, step):
            self._run_part(part)

    def _slot(self, key: Any, extent: str, dtype: DType, length: int) -> View:
        before = list(self.sizes)[: list(self.sizes).index(extent)]
        start = self.room.past(
            sum(self.sizes[e] * self.counts[e] for e in before) + self.slots[key] * self.sizes[extent]
        ).of(dtype)
        if len(self.shape) == 1:
            return start.flat(length)
        if extent == ROW:
            return start.rows(length, dtype.per_block)
        return start.rows(length if extent == FULL else 1, self.shape[1], self.pitch * 8 // dtype.bits)

    def _run_part(self, part: slice) -> None:
        core, length, views = self.kernel.core, part.stop - part.start, dict[Value, View]()
        for value in self.order:
            sources = [views[each] if isinstance(each, Value) else each for each in value.sources]
            if value.operation == "load":
                views[value] = sources[0].reshape(1, -1) if value.extent == COLUMN else sources[0][part]
                continue
            dst = (
                self._slot(value, value.extent, value.dtype, length)
                if value in self.slots
                else self.direct[value][part]
            )
            views[value] = dst
            if value.operation.startswith("reduce"):
                packed = self._slot((value, ROW), ROW, _FP32, length).reshape(-1)[:length]
                getattr(core, value.operation)(packed, sources[0], self._slot((value, FULL), FULL, _FP32, length))
                core.broadcast(dst, packed)
            elif value.operation == "iota":
                core.iota(dst, part.start)
            elif value.extent == ROW and value.operation == "cast":
                core.cast(dst, sources[0][:, : min(dst.shape[1], sources[0].shape[1])], value.sources[1])
            else:
                getattr(core, value.operation)(dst, *sources)
        for view, value in self.results:
            if view.ndim < len(self.shape):  # one number for each row, side by side
                core.reduce_max(view[part], views[value])
            elif views[value] is not view[part]:
                core.copy(view[part], views[value])
