"""Loads into L0A and L0B that also fill the side buffer there, with MX scales or a sparse index."""

from __future__ import annotations

from dataclasses import dataclass, field
from math import ceil
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from npusim.errors import error
from npusim.isa import formats, mx
from npusim.isa.instruction import Cost, Memory, lacking, require_alignment, require_space
from npusim.isa.layouts import ceil_div
from npusim.isa.transfer import Copy
from npusim.isa.views import View, show_shape

if TYPE_CHECKING:
    from npusim.hardware.model import Hardware

INDICES_PER_BYTE = 4


@dataclass(eq=False)
class SideLoad(Copy):
    """A copy from L1 whose side data takes the pipe for as long again as its own bytes need."""

    side: View = field(kw_only=True)

    @property
    def reads(self) -> tuple[View, ...]:
        return (self.src, self.side)

    def arguments(self) -> dict[str, Any]:
        return {"dst": self.dst, "src": self.src, "scales" if isinstance(self, LoadMx) else "index": self.side}

    def bind(self, chip: Hardware, kind: str) -> None:
        require_space(self.src, ("l1",), f"the source of {self.op}")
        require_space(self.side, ("l1",), f"the side data of {self.op}")
        if self.dst.ndim != 2 or self.dst.shape != self.src.shape:
            raise error("input", f"{self.op} takes two matrices of one shape, not {self.dst} and {self.src}")
        super().bind(chip, kind)
        require_alignment(self.side, chip.alignment["l1"], self.op)

    def _require_side(self, dtype: str, shape: tuple[int, ...]) -> None:
        if self.side.dtype.name != dtype or self.side.shape != shape:
            raise error("input", f"{self.op} of {self.src} needs {show_shape(shape)} {dtype}, not {self.side}")

    def _side_rate(self, chip: Hardware) -> float:
        return self.path(chip).bytes_per_cycle

    def cost(self, chip: Hardware) -> Cost:
        cost = super().cost(chip)
        return cost._replace(hold=cost.hold + ceil(self.side.size / self._side_rate(chip)))


class LoadMx(SideLoad):
    """An operand, and an e8m0 scale for each 32 of its elements along K."""

    op: ClassVar[str] = "load_mx"

    @property
    def _k_axis(self) -> int:
        return int(self.dst.space == "l0a")

    def bind(self, chip: Hardware, kind: str) -> None:
        require_space(self.dst, ("l0a", "l0b"), "the target of load_mx")
        super().bind(chip, kind)
        name, shape, layout = f"mx{self.dst.dtype}", list(self.dst.shape), ("nn", "zz")[self._k_axis]
        if name not in chip.cube.k_per_cycle:
            raise lacking(chip, f"{name} matmul", lambda other: name in other.cube.k_per_cycle)
        shape[self._k_axis] = ceil_div(shape[self._k_axis], mx.GROUP)
        self._require_side("e8m0", tuple(shape))
        if self.side.layout != layout:
            raise error(
                "unsupported", f"load_mx into {self.dst.space.upper()} needs {self.side} in {layout.upper()} layout"
            )

    def _side_rate(self, chip: Hardware) -> float:
        return chip.cube.scale_bytes_per_cycle or super()._side_rate(chip)

    def execute(self, memory: Memory) -> None:
        super().execute(memory)
        codes = memory.read_codes(self.side).repeat(mx.GROUP, axis=self._k_axis)
        memory.write_side(self.dst, codes[: self.dst.shape[0], : self.dst.shape[1]])


class LoadSparse(SideLoad):
    """The kept half of 2-in-4 weights, and for each value two bits that give its place among its four."""

    op: ClassVar[str] = "load_sparse"

    def bind(self, chip: Hardware, kind: str) -> None:
        require_space(self.dst, ("l0b",), "the target of load_sparse")
        super().bind(chip, kind)
        require_sparse(chip, self.dst.dtype.name)
        self._require_side("uint8", (ceil_div(self.dst.shape[0], INDICES_PER_BYTE), self.dst.shape[1]))

    def execute(self, memory: Memory) -> None:
        super().execute(memory)
        index = memory.read_codes(self.side)[:, None] >> np.arange(0, 8, 2, dtype=np.uint8)[:, None] & 3
        memory.write_side(self.dst, index.reshape(-1, self.dst.shape[1])[: self.dst.shape[0]])


def require_sparse(chip: Hardware, name: str) -> None:
    if name not in chip.cube.sparse_types:
        raise lacking(chip, f"sparse {name} matmul", lambda other: name in other.cube.sparse_types)


def scaled_values(memory: Memory, view: View) -> np.ndarray:
    """An operand as `LoadMx` left it, in a type that holds any element times any scale."""
    return memory.read(view).astype(np.float64) * formats.decode(memory.read_side(view), "e8m0")


def dense_values(memory: Memory, view: View) -> np.ndarray:
    """Weights as `LoadSparse` left them, with their zeros put back."""
    kept, index = memory.read(view), memory.read_side(view) & 3
    dense = np.zeros((2 * len(kept), kept.shape[1]), np.float32)
    fours, columns = np.arange(0, len(dense), 4)[:, None], np.arange(kept.shape[1])
    for which in (0, 1):
        dense[fours + index[which::2], columns] += kept[which::2]
    return dense
