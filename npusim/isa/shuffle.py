"""The vector unit's instructions that move values between lanes: broadcast, transpose, gathers and scatter."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from npusim.dtypes import BLOCK, DType
from npusim.errors import error
from npusim.hardware.model import Hardware
from npusim.isa.banks import Walk, walk
from npusim.isa.instruction import CoreState, Immediate, Register, require_alignment
from npusim.isa.layouts import FRACTAL, ceil_div
from npusim.isa.overlap import Traversal, same_elements
from npusim.isa.scalar import COUNTS
from npusim.isa.vector import TRAILING_RULE, VectorInstruction, lanes
from npusim.isa.views import View

PATTERNS = ((1, 0), (0, 1), (1, 0, 0, 0), (0, 1, 0, 0), (0, 0, 1, 0), (0, 0, 0, 1), (1,))
"""The masks that `gather_mask` has built in, in the order of the vendor's numbers 1 to 7."""


def shuffles_conflict(chip: Hardware) -> bool:
    return bool(chip.vector.banks and chip.vector.banks.shuffles)


def walk_blocks(chip: Hardware, view: View) -> Walk:
    """The walk of an operand whose rows are single blocks, several to a repeat."""
    rows, blocks = walk(view, view.shape[-1]), min(len(view), chip.vector.bytes_per_repeat // BLOCK)
    return rows if view.ndim == 3 else Walk(rows.start, blocks, rows.repeat_stride, blocks * rows.repeat_stride)


def require_one_type(op: str, src: View, dst: View) -> None:
    if src.dtype is not dst.dtype:
        raise error("unsupported", f"{op} needs one type, but got {src} and {dst}; use cast")


@dataclass(eq=False, repr=False)
class Shuffle(VectorInstruction):
    """One source and one result, of the same type."""

    dst: View
    src: View

    @property
    def reads(self) -> tuple[View, ...]:
        return (self.src,)

    @property
    def writes(self) -> tuple[View, ...]:
        return (self.dst,)

    def bind(self, chip: Hardware, kind: str) -> None:
        super().bind(chip, kind)
        if not isinstance(self, Gather):  # whose source may start at any element
            require_alignment(self.src, BLOCK, self.op)
        require_alignment(self.dst, BLOCK, self.op)
        require_one_type(self.op, self.src, self.dst)


@dataclass(eq=False, repr=False)
class Broadcast(Shuffle):
    """Each value of src fills one block of dst."""

    op: ClassVar[str] = "broadcast"

    def walks(self, chip: Hardware) -> tuple[tuple[Walk, ...], Walk | None]:
        return (), walk_blocks(chip, self.dst) if shuffles_conflict(chip) else None

    def execute(self, memory: CoreState) -> None:
        memory.write_codes(self.dst, memory.read_codes(self.src)[:, None])


def transpose_block(dtype: DType) -> tuple[int, int]:
    """The rows and columns of the source that one repeat of a transpose takes."""
    return max(FRACTAL, dtype.per_block), dtype.per_block


@dataclass(eq=False, repr=False)
class Transpose(Shuffle):
    """A strip of whole blocks, transposed."""

    op: ClassVar[str] = "transpose"

    @property
    def overlap_rule(self) -> str:
        return "Only a single block of 16×16 values of 16 bits can be transposed in place"

    def is_in_place(self, source: View) -> bool:
        return (
            source.shape == transpose_block(source.dtype)
            and source.dtype.bits == 16
            and same_elements(source, self.dst)
        )

    def walks(self, chip: Hardware) -> tuple[tuple[Walk, ...], Walk | None]:
        # A repeat takes one block from each of several rows, so the row pitch is its block stride.
        blocks = chip.vector.bytes_per_repeat // BLOCK
        by_rows = (walk(view, view.dtype.per_block) for view in (self.src, self.dst))
        src, dst = (Walk(rows.start, blocks, rows.repeat_stride, 0) for rows in by_rows)
        return (src,), dst

    def execute(self, memory: CoreState) -> None:
        memory.write_codes(self.dst, memory.read_codes(self.src).T.copy())


@dataclass(eq=False, repr=False)
class Indexed(Shuffle):
    """One side is walked in order, and the other is reached through `indices`, wherever they point."""

    indices: View
    in_bytes: bool = False

    @property
    def reads(self) -> tuple[View, ...]:
        return (self.src, self.indices)

    def repeats(self, chip: Hardware) -> int:
        return ceil_div(self.indices.size, lanes(chip, self.src))

    def walks(self, chip: Hardware) -> tuple[tuple[Walk, ...], Walk | None]:
        if not shuffles_conflict(chip):
            return (), None
        indices, src, dst = (walk(view, lanes(chip, self.src)) for view in (self.indices, self.src, self.dst))
        return ((indices,), dst) if isinstance(self, Gather) else ((indices, src), None)

    def _positions(self, memory: CoreState, within: View, unit: int = 1) -> np.ndarray:
        """The indices, as counts of `unit` elements."""
        indices, size = memory.read(self.indices), within.dtype.nbytes(unit) if self.in_bytes else 1
        if indices.min() < 0 or indices.max() >= within.size // unit * size:
            what = "byte offsets" if self.in_bytes else "indices"
            message = f"{self.op}'s {what} run from {indices.min()} to {indices.max()}, out of bounds for {within}"
            raise error("bounds", message, self.site)
        if (split := indices[indices % size > 0]).size:
            raise error("alignment", f"{self.op}'s byte offset {split[0]} is not a multiple of {size}", self.site)
        return indices // size


class Gather(Indexed):
    """dst[i] = src.flat[indices[i]]."""

    op: ClassVar[str] = "gather"

    def execute(self, memory: CoreState) -> None:
        positions, chip = self._positions(memory, self.src), memory.chip
        if (reach := chip.vector.narrow_gather_reach) and self.src.dtype.bits <= 16 and positions.max() >= reach:
            message = (
                f"on {chip.name}, gather reaches {reach:,} elements of {self.src}, not element {positions.max():,}"
            )
            raise error("bounds", message, self.site)
        memory.write_codes(self.dst, memory.read_codes(self.src).reshape(-1)[positions])


class GatherBlocks(Indexed):
    """Block i of dst is block indices[i] of src."""

    op: ClassVar[str] = "gather_blocks"

    def repeats(self, chip: Hardware) -> int:
        return len(self.dst) if self.dst.ndim == 3 else ceil_div(self.dst.size, lanes(chip, self.dst))

    def walks(self, chip: Hardware) -> tuple[tuple[Walk, ...], Walk | None]:
        return (), walk_blocks(chip, self.dst)

    def execute(self, memory: CoreState) -> None:
        block = self.src.dtype.per_block
        elements = self._positions(memory, self.src, block)[:, None].astype(np.int64) * block + np.arange(block)
        memory.write_codes(self.dst, memory.read_codes(self.src)[elements].reshape(self.dst.shape))


class Scatter(Indexed):
    """dst.flat[indices[i]] = src[i]. The checks run without values, so they take all of dst as written."""

    op: ClassVar[str] = "scatter"

    def execute(self, memory: CoreState) -> None:
        positions, values = self._positions(memory, self.dst), memory.read(self.src)
        landed = np.empty(self.dst.size, values.dtype)
        landed[positions] = values
        if (lost := positions[(landed[positions] != values) & ~(np.isnan(values) & np.isnan(landed[positions]))]).size:
            message = f"scatter sends different values to element {lost[0]} of {self.dst}, and any of them may stay"
            raise error("input", message, self.site)
        codes = memory.read_codes(self.dst).flatten()
        codes[positions] = memory.read_codes(self.src)
        memory.write_codes(self.dst, codes.reshape(self.dst.shape))


@dataclass(eq=False, repr=False)
class GatherMask(Shuffle):
    """The elements of src that a mask or one of `PATTERNS` chooses, packed into the start of dst, which is flat."""

    op: ClassVar[str] = "gather_mask"
    mask: View | tuple[int, ...]

    @property
    def reads(self) -> tuple[View, ...]:
        if isinstance(self.mask, View):
            return (self.src, self.mask)
        return (self.src[..., self.mask.index(1) :: len(self.mask)],)

    def repeats(self, chip: Hardware) -> int:
        return len(self.src) * ceil_div(self.src.size // len(self.src), lanes(chip, self.src))

    def walks(self, chip: Hardware) -> tuple[tuple[Walk, ...], Walk | None]:
        per_repeat = lanes(chip, self.src)
        src = self.src[0] if self.src.ndim == 2 and self.src.shape[1] > per_repeat else self.src
        return (walk(src, per_repeat),), walk(self.dst, ceil_div(self.dst.size, self.repeats(chip)))

    @property
    def overlap_rule(self) -> str:
        return TRAILING_RULE

    def sweeps(self, chip: Hardware) -> tuple[list[Traversal], list[Traversal]]:
        """A `bit` mask may choose every element."""
        src, dst, per_repeat = self.src, self.dst, min(lanes(chip, self.src), self.src.size // len(self.src))
        most = per_repeat if isinstance(self.mask, View) else ceil_div(per_repeat, len(self.mask))
        repeat, follows = np.arange(src.size).reshape(src.shape) // per_repeat, dst.address <= src.address
        source = Traversal(src, repeat, may_overlap=True, in_step=follows)
        return [source, *map(Traversal, self.reads[1:])], [Traversal(dst, np.arange(dst.size) // most)]

    def bind(self, chip: Hardware, kind: str) -> None:
        super().bind(chip, kind)
        if isinstance(self.mask, View):
            require_alignment(self.mask, BLOCK, self.op)

    def execute(self, memory: CoreState) -> None:
        chosen = memory.read_codes(self.reads[0]).flatten()
        if isinstance(self.mask, View):
            chosen = chosen[memory.read(self.mask).reshape(-1) > 0]
        if chosen.size > self.dst.size:
            raise error("bounds", f"gather_mask chooses {chosen.size} elements, too many for {self.dst}", self.site)
        if chosen.size:
            memory.write_codes(self.dst[: chosen.size], chosen)
        memory.set_register(COUNTS[0], np.int64(chosen.size))


@dataclass(eq=False, repr=False)
class Iota(VectorInstruction):
    """dst[i] = start + i * step."""

    op: ClassVar[str] = "iota"
    reads = ()
    dst: View
    start: Register | Immediate | float = 0
    step: Immediate | float = 1
    skipped: int = 0  # the elements that earlier parts of its call fill

    def with_immediates(self, numbers: tuple[float, ...]) -> Self:
        new: Any = super().with_immediates(numbers)
        if new.skipped:
            new.start, new.skipped = new.start + new.skipped * new.step, 0
        return new

    @property
    def writes(self) -> tuple[View, ...]:
        return (self.dst,)

    def bind(self, chip: Hardware, kind: str) -> None:
        super().bind(chip, kind)
        require_alignment(self.dst, BLOCK, self.op)

    def execute(self, memory: CoreState) -> None:
        start, step = memory.scalar(self.start), memory.scalar(self.step)
        memory.write(self.dst, start + self.skipped * step + np.arange(self.dst.size) * step)
