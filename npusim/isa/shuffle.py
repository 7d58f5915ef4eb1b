"""The vector unit's instructions that move values between lanes: reductions, broadcast, transpose and gather."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from npusim.dtypes import BLOCK, DType
from npusim.errors import error
from npusim.hardware.model import Hardware
from npusim.isa import formats
from npusim.isa.instruction import CoreState, Immediate, Register, require_alignment
from npusim.isa.layouts import FRACTAL, ceil_div
from npusim.isa.vector import VectorInstruction, Walk, walk
from npusim.isa.views import View


@dataclass(eq=False)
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
        require_alignment(self.src, BLOCK, self.op)
        if not isinstance(self, Reduce):  # which writes single elements, wherever they lie
            require_alignment(self.dst, BLOCK, self.op)
        if self.src.dtype is not self.dst.dtype:
            raise error("unsupported", f"{self.op} needs one type, but got {self.src} and {self.dst}; use cast")


@dataclass(eq=False)
class Reduce(Shuffle):
    """One value for each row of at most a repeat. Packed rows of one block use the quicker block form."""

    function: str

    @property
    def op(self) -> str:  # type: ignore[override]
        return f"reduce_{self.function}"

    def arguments(self) -> dict[str, Any]:
        return {"dst": self.dst, "src": self.src}

    @property
    def rate_name(self) -> str:
        return f"block_{self.function}" if rows_are_blocks(self.src) else self.op

    def repeats(self, chip: Hardware) -> int:
        return ceil_div(len(self.src), chip.vector.bytes_per_repeat // BLOCK if rows_are_blocks(self.src) else 1)

    def execute(self, memory: CoreState) -> None:
        rows = memory.read(self.src)
        if self.function != "sum":
            memory.write(self.dst, rows.max(axis=1) if self.function == "max" else rows.min(axis=1))
            return
        while rows.shape[1] > 1:  # a tree over neighbours, rounded to the element type at each level
            sums = rows[:, ::2].copy()
            sums[:, : rows.shape[1] // 2] += rows[:, 1::2]
            rows = formats.round_to(sums, self.src.dtype)
        memory.write(self.dst, rows[:, 0])


def rows_are_blocks(view: View) -> bool:
    block = view.dtype.per_block
    return view.shape[1] <= block and (view.strides[0] == block or len(view) == 1)


@dataclass(eq=False)
class Broadcast(Shuffle):
    """Each value of src fills one block of dst."""

    op: ClassVar[str] = "broadcast"

    def execute(self, memory: CoreState) -> None:
        memory.write_codes(self.dst, memory.read_codes(self.src)[:, None])


def transpose_block(dtype: DType) -> tuple[int, int]:
    """The rows and columns of the source that one repeat of a transpose takes."""
    return max(FRACTAL, dtype.per_block), dtype.per_block


@dataclass(eq=False)
class Transpose(Shuffle):
    """A strip of whole blocks, transposed."""

    op: ClassVar[str] = "transpose"

    def walks(self, chip: Hardware) -> tuple[tuple[Walk, ...], Walk | None]:
        # A repeat takes one block from each of several rows, so the row pitch is its block stride.
        blocks = chip.vector.bytes_per_repeat // BLOCK
        by_rows = (walk(view, view.dtype.per_block) for view in (self.src, self.dst))
        src, dst = (Walk(rows.start, blocks, rows.repeat_stride, 0) for rows in by_rows)
        return (src,), dst

    def execute(self, memory: CoreState) -> None:
        memory.write_codes(self.dst, memory.read_codes(self.src).T.copy())


@dataclass(eq=False)
class Gather(Shuffle):
    """dst[i] = src[indices[i]]."""

    op: ClassVar[str] = "gather"
    indices: View

    @property
    def reads(self) -> tuple[View, ...]:
        return (self.src, self.indices)

    def execute(self, memory: CoreState) -> None:
        indices = memory.read(self.indices)
        if indices.min() < 0 or indices.max() >= self.src.size:
            message = f"gather's indices run from {indices.min()} to {indices.max()}, out of bounds for {self.src}"
            raise error("bounds", message, self.site)
        memory.write_codes(self.dst, memory.read_codes(self.src).reshape(-1)[indices])


@dataclass(eq=False)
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
