"""The Cube's instruction, and the loads of operands that carry MX scales or sparse indices."""

from dataclasses import dataclass, field
from math import ceil
from typing import Any, ClassVar

import numpy as np

from npusim.errors import error
from npusim.hardware.model import Hardware
from npusim.isa import formats
from npusim.isa.instruction import CoreState, Cost, Instruction, lacking, require_alignment, require_space
from npusim.isa.layouts import FRACTAL, arrange, ceil_div, round_up
from npusim.isa.transfer import Copy, Transfer, require_unit_flag
from npusim.isa.views import View, show_shape

INDICES_PER_BYTE = 4


@dataclass(eq=False, repr=False)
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
        require_alignment(
            self.side if self.side.pattern.steps else self.side.as_strided((), ()), chip.alignment["l1"], self.op
        )

    def _side_rate(self, chip: Hardware) -> float:
        return self.path(chip).bytes_per_cycle

    def cost(self, chip: Hardware) -> Cost:
        cost = super().cost(chip)
        return cost._replace(hold=cost.hold + ceil(self.side.size / self._side_rate(chip)))


class LoadMx(SideLoad):
    """An operand, and an e8m0 scale for each 32 of its elements along K."""

    op: ClassVar[str] = "load_mx"

    def bind(self, chip: Hardware, kind: str) -> None:
        require_space(self.dst, ("l0a", "l0b"), "the target of load_mx")
        super().bind(chip, kind)
        _require_scales(chip, self.op, self.dst, self.side)

    def _side_rate(self, chip: Hardware) -> float:
        return chip.cube.scale_bytes_per_cycle or super()._side_rate(chip)

    def execute(self, memory: CoreState) -> None:
        super().execute(memory)
        _write_scales(memory, self.dst, self.side)


class LoadScales(Transfer):
    """The scales of `LoadMx` alone. The checks know the side buffer only by its operand, and take that as written."""

    op: ClassVar[str] = "load_scales"

    def arguments(self) -> dict[str, Any]:
        return {"dst": self.dst, "scales": self.src}

    @property
    def nbytes(self) -> int:
        return self.src.size

    def bind(self, chip: Hardware, kind: str) -> None:
        require_space(self.dst, ("l0a", "l0b"), "the target of load_scales")
        require_space(self.src, ("l1",), "the source of load_scales")
        super().bind(chip, kind)
        _require_scales(chip, self.op, self.dst, self.src)

    def cost(self, chip: Hardware) -> Cost:
        path = self.path(chip)
        rate = chip.cube.scale_bytes_per_cycle or path.bytes_per_cycle
        return Cost(path.startup + ceil(self.nbytes / rate), path.latency)

    def execute(self, memory: CoreState) -> None:
        _write_scales(memory, self.dst, self.src)


def _require_side(op: str, operand: View, side: View, dtype: str, shape: tuple[int, ...]) -> None:
    if side.dtype.name != dtype or side.shape != shape:
        raise error("input", f"{op} of {operand} needs {show_shape(shape)} {dtype}, not {side}")


def _require_scales(chip: Hardware, op: str, operand: View, scales: View) -> None:
    name, k_axis = f"mx{operand.dtype}", int(operand.space == "l0a")
    if name not in chip.cube.k_per_cycle:
        raise lacking(chip, f"{name} matmul", lambda other: name in other.cube.k_per_cycle)
    shape = tuple(ceil_div(extent, MX_GROUP if axis == k_axis else 1) for axis, extent in enumerate(operand.shape))
    _require_side(op, operand, scales, "e8m0", shape)
    if scales.layout != (layout := ("nn", "zz")[k_axis]):
        raise error("unsupported", f"{op} into {operand.space.upper()} needs {scales} in {layout.upper()} layout")


def _write_scales(memory: CoreState, operand: View, scales: View) -> None:
    codes = memory.read_codes(scales).repeat(MX_GROUP, axis=int(operand.space == "l0a"))
    memory.write_side(operand, codes[: operand.shape[0], : operand.shape[1]])


@dataclass(eq=False, repr=False)
class LoadSparse(SideLoad):
    """The kept half of 2-in-4 weights, and for each value two bits that give its place among its four.

    If `staggered`, as on Ascend, they give its place among three: the first three, or for a pair's second the last.
    """

    op: ClassVar[str] = "load_sparse"
    staggered: bool = False

    def arguments(self) -> dict[str, Any]:
        return super().arguments() | ({"staggered": True} if self.staggered else {})

    def bind(self, chip: Hardware, kind: str) -> None:
        require_space(self.dst, ("l0b",), "the target of load_sparse")
        super().bind(chip, kind)
        require_sparse(chip, self.dst.dtype.name)
        shape = (ceil_div(self.dst.shape[0], INDICES_PER_BYTE), self.dst.shape[1])
        _require_side(self.op, self.src, self.side, "uint8", shape)

    def execute(self, memory: CoreState) -> None:
        super().execute(memory)
        index = memory.read_codes(self.side)[:, None] >> np.arange(0, 8, 2, dtype=np.uint8)[:, None] & 3
        index = index.reshape(-1, self.dst.shape[1])[: self.dst.shape[0]]
        if self.staggered:
            if memory.read_codes(self.src)[index == 3].any():
                raise error("bounds", f"{self.side} holds the place 3, but each is one of three: 0, 1 or 2", self.site)
            index[1::2] += 1
        memory.write_side(self.dst, index)


def require_sparse(chip: Hardware, name: str) -> None:
    if name not in chip.cube.sparse_types:
        raise lacking(chip, f"sparse {name} matmul", lambda other: name in other.cube.sparse_types)


def scaled_values(memory: CoreState, view: View) -> np.ndarray:
    """An operand as `LoadMx` left it, in a type that holds any element times any scale."""
    return memory.read(view).astype(np.float64) * formats.decode(memory.read_side(view), "e8m0")


def dense_values(memory: CoreState, view: View) -> np.ndarray:
    """Weights as `LoadSparse` left them, with their zeros put back."""
    kept, index = memory.read(view), memory.read_side(view) & 3
    dense = np.zeros((2 * len(kept), kept.shape[1]), np.float32)
    fours, columns = np.arange(0, len(dense), 4)[:, None], np.arange(kept.shape[1])
    for which in (0, 1):
        dense[fours + index[which::2], columns] += kept[which::2]
    return dense


def _require_dense(view: View) -> None:
    """Refuse a corner of a larger matrix, unless its fractals lie as those of a matrix of its own."""
    if view.layout == "nd":
        return
    axis = "rows" if view.layout in ("zz", "zn") else "columns"
    strides, _ = arrange(view.space, view.shape, view.dtype, view.layout)
    if view.layout == "zz" and view.strides[0] == FRACTAL * round_up(view.shape[1], FRACTAL):
        return  # four-byte types may round k up to 16, as a transposing load leaves it
    for extent, side, stride, dense in zip(view.shape, view.fractal, view.strides, strides, strict=True):
        if extent > side and stride != dense:
            raise error(
                "alignment",
                f"the fractals of {view} lie {view.dtype.nbytes(stride):,} bytes apart, but mmad has no strides, and "
                f"takes them {view.dtype.nbytes(dense):,} apart. In {view.layout.upper()} layout, slice only the "
                f"{axis}, or let a ring's next(rows, columns) pack the tile.",
            )


MX_GROUP = 32
"""Elements along K that share one scale."""

_EXACT_IN_FP32 = 2**24


@dataclass(eq=False, repr=False)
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
        """Cycles of the array. It runs over whole fractals along k."""
        (m, n), depth = self.dst.shape, round_up(self.b.shape[0], self.b.fractal[0])
        return ceil_div(m, chip.cube.m) * ceil_div(n, chip.cube.n) * ceil_div(depth, self.k_per_cycle(chip))

    def bind(self, chip: Hardware, kind: str) -> None:
        self.pipe = "m"
        dst, a, b = self.dst, self.a, self.b
        one_row = a.layout == "nd" and a.shape[:1] == (1,) and not (self.scaled or self.sparse)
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
            if chip.cube.dense_operands:
                _require_dense(view)
                if self.scaled and view.dtype.bits == 8:
                    require_alignment(view, FRACTAL * 2 * MX_GROUP, "mmad with MX scales")
        if a.shape[1] != b.shape[0] * (1 + self.sparse) or dst.shape != (a.shape[0], b.shape[1]):
            raise error("input", f"{a} times {b} does not give {dst}")
        if max(*a.shape, *b.shape) > chip.cube.max_extent:
            raise error("unsupported", f"one mmad takes m, n and k up to {chip.cube.max_extent}")
        multiple = 2 * MX_GROUP if self.scaled else 4 if self.sparse else 1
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
        return (self.dst.shape[0] // FRACTAL) * (self.dst.shape[1] // FRACTAL) < chip.cube.barrier_below

    def cost(self, chip: Hardware) -> Cost:
        return Cost(chip.cube.startup + self.steps(chip), chip.cube.latency)

    def execute(self, memory: CoreState) -> None:
        total = self._product(memory)
        if self.accumulate:
            total += memory.read(self.dst)
        elif self.bias:
            total += memory.read(self.bias).reshape(-1)
        memory.write(self.dst, total)

    def _product(self, memory: CoreState) -> np.ndarray:
        if self.scaled:
            return (scaled_values(memory, self.a) @ scaled_values(memory, self.b)).astype(np.float32)
        dtype = self.a.dtype
        # BLAS is far quicker than NumPy's integer product, and exact while the sums fit the significand.
        fits = dtype.is_float or self.a.shape[1] * 4**dtype.bits <= 4 * _EXACT_IN_FP32
        read = memory.read_wide if fits else lambda view: memory.read(view).astype(np.float64)
        a, b = read(self.a), dense_values(memory, self.b) if self.sparse else read(self.b)
        if dtype.name == "hf32":
            a, b = (formats.round_hf32(each, memory.chip.cube.hf32_fraction_bits) for each in (a, b))
        return a @ b if dtype.is_float else (a @ b).astype(np.int64)
