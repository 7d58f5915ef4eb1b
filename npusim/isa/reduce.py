"""The vector unit's reductions: of repeats, blocks and pairs, and those that give an index."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from npusim.dtypes import BLOCK
from npusim.errors import error
from npusim.hardware.model import Hardware
from npusim.isa import formats
from npusim.isa.banks import Walk, walk
from npusim.isa.instruction import CoreState, require_alignment
from npusim.isa.layouts import ceil_div
from npusim.isa.masks import Index, Lanes, active, pieces
from npusim.isa.overlap import Traversal, require_apart
from npusim.isa.shuffle import require_one_type, shuffles_conflict, walk_blocks
from npusim.isa.vector import TRAILING_RULE, VectorInstruction, lanes, repeat_numbers
from npusim.isa.views import View


def group_width(group: str, src: View) -> int:
    return 2 if group == "pair" else src.dtype.per_block


def rows_are_blocks(view: View) -> bool:
    block = view.dtype.per_block
    return view.ndim == 2 and view.shape[1] <= block and (view.strides[0] == block or len(view) == 1)


@dataclass(eq=False, repr=False)
class Reduction(VectorInstruction):
    """The first axis of src counts repeats. Results are single elements, wherever they lie."""

    dst: View
    src: View
    function: str
    lanes: Lanes | None = None

    def arguments(self) -> dict[str, Any]:
        given = super().arguments()
        return {name: given[name] for name in ("dst", "src", "values", "lanes") if name in given}

    @cached_property
    def reads(self) -> tuple[View, ...]:
        if self.lanes is None:
            return (self.src,)
        return tuple(self.src[index] for index in pieces(active(self.src, self.lanes)))

    @property
    def type_name(self) -> str:
        return self.src.dtype.name

    @property
    def elements(self) -> int:
        return sum(view.size for view in self.reads)

    def repeats(self, chip: Hardware) -> int:
        return len(self.src)

    def walks(self, chip: Hardware) -> tuple[tuple[Walk, ...], Walk | None]:
        if not shuffles_conflict(chip):
            return (), None
        packed = self.repeats(chip) < len(self.src)
        return (walk_blocks(chip, self.src) if packed else walk(self.src, lanes(chip, self.src)),), None

    @property
    def overlap_rule(self) -> str:
        return TRAILING_RULE

    def sweeps(self, chip: Hardware) -> tuple[list[Traversal], list[Traversal]]:
        """A repeat's result needs all of its source, so it may land anywhere in that."""
        sources = [Traversal(view, repeat_numbers(view, 1), may_overlap=True, in_step=True) for view in self.reads]
        return sources, [Traversal(view, repeat_numbers(view, 1)) for view in self.writes]

    def bind(self, chip: Hardware, kind: str) -> None:
        super().bind(chip, kind)
        require_alignment(self.src, BLOCK, self.op)


@dataclass(eq=False, repr=False)
class Reduce(Reduction):
    """One value for each repeat, or for each `block` or `pair` in it. Packed rows of one block use the block form."""

    group: str = "reduce"
    fills: bool = False  # whether a group with no active lane gets the identity, and does not keep its bytes

    @property
    def op(self) -> str:  # type: ignore[override]
        return f"{self.group}_{self.function}"

    @cached_property
    def written(self) -> list[Index]:
        """The parts of dst that get a result."""
        if self.lanes is None or self.group == "reduce" or self.fills:
            return [()]
        live = self.terms(np.ones((1, *self.src.shape[1:]), bool), False).any(axis=1)
        return pieces(np.reshape(live, self.dst.shape[1:]))

    @cached_property
    def writes(self) -> tuple[View, ...]:
        return tuple(self.dst[index] for index in self.written)

    @property
    def _packed(self) -> bool:
        return self.group == "reduce" and self.lanes is None and rows_are_blocks(self.src)

    @property
    def rate_name(self) -> str:
        return f"block_{self.function}" if self._packed else self.op

    def repeats(self, chip: Hardware) -> int:
        return ceil_div(len(self.src), chip.vector.bytes_per_repeat // BLOCK if self._packed else 1)

    def bind(self, chip: Hardware, kind: str) -> None:
        super().bind(chip, kind)
        require_one_type(self.op, self.src, self.dst)
        if self.group != "reduce":
            results = self.dst.dtype.nbytes(lanes(chip, self.src) // group_width(self.group, self.src))
            require_alignment(self.dst[(0,) * self.dst.ndim], min(BLOCK, results), self.op)

    def terms(self, values: np.ndarray, identity: Any) -> np.ndarray:
        """An array in the shape of src as one row for each result, with `identity` in the lanes that are off."""
        if self.lanes is not None:
            values = np.where(active(self.src, self.lanes), values, values.dtype.type(identity))
        if self.group == "reduce":
            return values.reshape(len(values), -1)
        width = group_width(self.group, self.src)
        tail = np.full((*values.shape[:-1], -values.shape[-1] % width), identity, values.dtype)
        return np.concatenate([values, tail], axis=-1).reshape(-1, width)

    def execute(self, memory: CoreState) -> None:
        values = memory.read(self.src)
        if self.function == "sum":
            rows = self.terms(values, 0)
            while rows.shape[1] > 1:  # a tree over neighbours, rounded to the element type at each level
                sums = rows[:, ::2].copy()
                sums[:, : rows.shape[1] // 2] += rows[:, 1::2]
                rows = formats.round_to(sums, self.src.dtype)
            result = rows[:, 0]
        else:
            whole = None if values.dtype.kind == "f" else np.iinfo(values.dtype)
            low, high = (whole.min, whole.max) if whole else (-np.inf, np.inf)
            result = self.terms(values, low).max(1) if self.function == "max" else self.terms(values, high).min(1)
        for part, index in zip(self.writes, self.written, strict=True):
            memory.write(part, result.reshape(self.dst.shape)[index])


class Total(Reduce):
    """The sum of one row of any length, which the chip keeps in a register from repeat to repeat."""

    op = "total"

    @property
    def rate_name(self) -> str:
        return "reduce_sum"

    def repeats(self, chip: Hardware) -> int:
        return ceil_div(self.src.size, lanes(chip, self.src))

    def walks(self, chip: Hardware) -> tuple[tuple[Walk, ...], Walk | None]:
        return ((walk(self.src[0], lanes(chip, self.src)),) if shuffles_conflict(chip) else ()), None


@dataclass(eq=False, repr=False)
class ArgReduce(Reduction):
    """The first lane of each repeat that holds its extreme, or a NaN. On the chip it is a form of `Reduce`."""

    values: View | None = None

    @property
    def op(self) -> str:  # type: ignore[override]
        return f"arg{self.function}"

    @property
    def rate_name(self) -> str:
        return f"reduce_{self.function}"

    @property
    def writes(self) -> tuple[View, ...]:
        return (self.dst, self.values) if self.values else (self.dst,)

    def bind(self, chip: Hardware, kind: str) -> None:
        super().bind(chip, kind)
        if self.dst.dtype.is_float or self.dst.dtype.bits not in (16, 32):
            raise error("input", f"{self.op} gives indices, which need integers of 16 or 32 bits, not {self.dst}")
        require_one_type(self.op, self.src, self.values or self.src)
        require_apart(self.op, *self.writes)

    def execute(self, memory: CoreState) -> None:
        rows = memory.read(self.src).reshape(len(self.src), -1)
        chosen = np.arange(rows.shape[1]) if self.lanes is None else np.flatnonzero(active(self.src, self.lanes))
        found = chosen[(np.argmax if self.function == "max" else np.argmin)(rows[:, chosen], axis=1)]
        if self.values:
            memory.write(self.values, rows[np.arange(len(rows)), found])
        memory.write(self.dst, found)
