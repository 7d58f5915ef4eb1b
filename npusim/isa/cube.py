"""The Cube's instruction."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from npusim.errors import error
from npusim.isa import formats, mx
from npusim.isa.instruction import Cost, Instruction, Memory, lacking, require_alignment, require_space
from npusim.isa.layouts import FRACTAL, ceil_div, round_up
from npusim.isa.operand_loads import dense_values, require_sparse, scaled_values
from npusim.isa.transfer import require_unit_flag
from npusim.isa.views import View

if TYPE_CHECKING:
    from npusim.hardware.model import Hardware

_EXACT_IN_FP32 = 2**24


@dataclass(eq=False)
class Mmad(Instruction):
    """dst = a @ b, added to what dst holds if `accumulate`, or else to a row of `bias`.

    With `scaled` both operands have MX scales beside them. With `sparse`, b is the kept half of 2-in-4 weights.
    """

    op: ClassVar[str] = "mmad"
    dst: View
    a: View
    b: View
    accumulate: bool = False
    bias: View | None = None
    unit_flag: int = 0
    scaled: bool = False
    sparse: bool = False

    @property
    def reads(self) -> tuple[View, ...]:
        start = self.dst if self.accumulate else self.bias
        return (self.a, self.b, start) if start else (self.a, self.b)

    @property
    def writes(self) -> tuple[View, ...]:
        return (self.dst,)

    @property
    def fractals(self) -> int:
        return ceil_div(self.dst.shape[0], FRACTAL) * ceil_div(self.dst.shape[1], FRACTAL)

    @property
    def macs(self) -> int:
        """Multiply-adds that count towards the result, padding and skipped zeros aside."""
        return self.dst.size * self.b.shape[0]

    @property
    def type_names(self) -> list[str]:
        return ["mx" * self.scaled + view.dtype.name for view in (self.a, self.b)]

    def k_per_cycle(self, chip: Hardware) -> int:
        return min(chip.cube.k_per_cycle[name] for name in self.type_names)

    def steps(self, chip: Hardware) -> int:
        depth = round_up(self.b.shape[0], self.b.fractal[0])
        return self.fractals * ceil_div(depth, self.k_per_cycle(chip))

    def bind(self, chip: Hardware, kind: str) -> None:
        self.pipe = "m"
        dst, a, b = self.dst, self.a, self.b
        one_row = a.layout == "nd" and a.shape[:1] == (1,) and not self.scaled
        if one_row and not chip.cube.vector_mode:
            raise lacking(chip, "matrix-vector mode", lambda other: other.cube.vector_mode)
        for view, space, layout in (
            (a, "l0a", "nd" if one_row else chip.cube.a_layout),
            (b, "l0b", "zn"),
            (dst, "l0c", "nz"),
        ):
            require_space(view, (space,), "this operand of mmad")
            if view.layout != layout or view.ndim != 2:
                raise error("unsupported", f"the Cube needs {view} as a matrix in {layout.upper()} layout")
            require_alignment(view, view.dtype.nbytes(view.fractal[0] * view.fractal[1]), "mmad")
        if a.shape[1] != b.shape[0] * (1 + self.sparse) or dst.shape != (a.shape[0], b.shape[1]):
            raise error("input", f"{a} times {b} does not give {dst}")
        if max(*a.shape, *b.shape) > chip.cube.max_extent:
            raise error("unsupported", f"one mmad takes m, n and k up to {chip.cube.max_extent}")
        multiple = 2 * mx.GROUP if self.scaled else 4 if self.sparse else 1
        if a.shape[1] % multiple:
            what = "MX scales need" if self.scaled else "2-in-4 weights need"
            raise error("alignment", f"k is {a.shape[1]}, but {what} a multiple of {multiple}")
        if self.bias:
            require_space(self.bias, ("bt",), "the bias")
            if self.accumulate or self.bias.size != dst.shape[1] or self.bias.dtype is not dst.dtype:
                raise error("input", f"a bias starts a sum, with one {dst.dtype} for each column of {dst}")
        self._check_types(chip)
        require_unit_flag(self.unit_flag, chip)

    def _check_types(self, chip: Hardware) -> None:
        a, b = self.a.dtype, self.b.dtype
        if self.sparse:
            require_sparse(chip, self.type_names[1])
        for name in self.type_names:
            if name not in chip.cube.k_per_cycle:
                raise lacking(chip, f"{name} matmul", lambda other, name=name: name in other.cube.k_per_cycle)  # type: ignore[misc]
        if a.name != b.name and not all(dtype.is_float and dtype.bits <= 8 for dtype in (a, b)):
            raise error("unsupported", f"the Cube cannot multiply {a} by {b}; only floats of 8 bits or fewer mix")
        accumulator = "fp32" if a.is_float else "int32"
        if self.dst.dtype.name != accumulator:
            raise error("unsupported", f"{a} accumulates in {accumulator}, not in {self.dst}")

    def needs_barrier(self, chip: Hardware) -> bool:
        return self.fractals < chip.cube.barrier_below

    def cost(self, chip: Hardware) -> Cost:
        return Cost(chip.cube.startup + self.steps(chip), chip.cube.latency)

    def execute(self, memory: Memory) -> None:
        total = self._product(memory)
        if self.accumulate:
            total += memory.read(self.dst)
        elif self.bias:
            total += memory.read(self.bias).reshape(-1)
        memory.write(self.dst, total)

    def _product(self, memory: Memory) -> np.ndarray:
        if self.scaled:
            return (scaled_values(memory, self.a) @ scaled_values(memory, self.b)).astype(np.float32)
        a, b = memory.read(self.a), dense_values(memory, self.b) if self.sparse else memory.read(self.b)
        if self.a.dtype.is_float:
            a, b = formats.encode(a, "fp32"), formats.encode(b.T, "fp32").T  # L0B holds columns
            if self.a.dtype.name == "hf32":
                a, b = (formats.round_hf32(each, memory.chip.cube.hf32_fraction_bits) for each in (a, b))
            return a @ b
        # BLAS is far quicker than NumPy's integer product, and exact while the sums fit the significand.
        exact = np.float32 if a.shape[1] * 4**self.a.dtype.bits <= 4 * _EXACT_IN_FP32 else np.float64
        return (a.astype(exact) @ b.astype(exact)).astype(np.int64)
