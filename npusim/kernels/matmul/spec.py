"""What is to be multiplied on which chip, whatever the tiles are, and the combinations that no tile can mend."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from math import gcd, lcm

from npusim import DType, Hardware, as_dtype, ceil_div, error, round_up
from npusim.kernels.activations import ACTIVATIONS, Activation
from npusim.kernels.formats import element_type, is_mx
from npusim.kernels.matmul.params import CommonParams, GroupedParams, QuantParams
from npusim.kernels.tiles import BLOCK, FRACTAL

PAIRED_DEPTH = 64
"""The K that a pair of MX scales covers, and that a fractal of sparse weights does."""

INDEX_DEPTH = 8
"""The K that a byte of a sparse matrix's index covers: four kept values, with two bits each."""

_WIDE_FLOATS = ("fp16", "bf16", "fp32")


@dataclass(frozen=True)
class Spec:
    """A kernel's parameters on a chip. Tiles and policies in `params` may still be unset."""

    params: CommonParams
    chip: Hardware
    cores: int = 1
    own_epilogue: Activation | None = None

    @cached_property
    def activation(self) -> Activation | None:
        return self.own_epilogue or ACTIVATIONS.get(self.params.epilogue)

    @cached_property
    def name_b(self) -> str:
        return self.params.dtype_b or self.params.dtype

    @cached_property
    def a(self) -> DType:
        return element_type(self.params.dtype)

    @cached_property
    def stored_b(self) -> DType:
        return element_type(self.name_b)

    @cached_property
    def widens_b(self) -> bool:
        """Whether the vector cores first turn integer weights into A's type, as the Cube cannot mix the two."""
        return self.a.name in ("fp16", "bf16") and self.stored_b.name in ("int8", "uint8", "int4")

    @cached_property
    def rewrites_b(self) -> bool:
        return self.widens_b or self.params.repack_b

    @cached_property
    def overlaps_widening(self) -> bool:
        """Whether the Cube can start while B is still being widened."""
        return self.widens_b and not self.params.repack_b and not self.chip.coupled

    @cached_property
    def layout_b(self) -> str:
        """The layout in which the cube cores find B."""
        given = self.params.layout_b
        return ("zn" if given == "col" else "nz") if self.params.repack_b else given

    @cached_property
    def b(self) -> DType:
        """The type in which B reaches the Cube."""
        return self.a if self.widens_b else self.stored_b

    @cached_property
    def block_scaled(self) -> bool:
        return is_mx(self.params.dtype)

    @cached_property
    def compression(self) -> int:
        """How much of K one stored row of B stands for."""
        return 2 if self.params.sparse else 1

    @cached_property
    def accumulator(self) -> DType:
        return as_dtype("fp32" if self.a.is_float else "int32")

    @cached_property
    def zero_point_type(self) -> DType:
        """The type in which zero points are removed: the accumulator's, unless the corrected sum could overflow it."""
        return self.accumulator if self.group * (2**self.a.bits - 1) ** 2 < 2**31 else as_dtype("fp32")

    @cached_property
    def quant(self) -> QuantParams | None:
        return self.params if isinstance(self.params, QuantParams) else None

    @cached_property
    def out(self) -> DType:
        if self.params.out_dtype:
            return as_dtype("fp32" if self.params.out_dtype == "hf32" else self.params.out_dtype)
        if self.a.bits == 16:
            return self.a
        if self.quant or (self.params.out_scale and not self.a.is_float):
            return as_dtype("fp16")
        return as_dtype("fp32") if self.activation else self.accumulator

    @cached_property
    def k(self) -> int:
        """The K that the Cube sees. What the host prepares, it pads with zeros."""
        return round_up(self.params.k, PAIRED_DEPTH if self.block_scaled or self.params.sparse else 1)

    @cached_property
    def group(self) -> int:
        """The K that one accumulation covers: all of it, unless scales change along K."""
        by_groups = self.quant and self.quant.scaling in ("per_group", "per_block")
        return min(self.quant.group_size, self.k) if self.quant and by_groups else self.k

    @cached_property
    def groups(self) -> int:
        return ceil_div(self.k, self.group)

    @cached_property
    def k_multiple(self) -> int:
        """What every depth of a tile is a multiple of."""
        paired = PAIRED_DEPTH if self.block_scaled or self.params.sparse else FRACTAL
        along_k = [self.a] * (self.params.layout_a == "row") + [self.b] * (self.params.layout_b == "col")
        return max(paired, self.fractal_width(self.a), self.fractal_width(self.b), *map(self._load_multiple, along_k))

    @cached_property
    def multiples(self) -> tuple[int, int]:
        """The rows of A and the columns of B in a fractal of L1."""
        least = BLOCK if self.params.sparse else FRACTAL  # a sparse index has a byte for each column
        return (
            max(FRACTAL, self._load_multiple(self.a)) if self.params.layout_a == "col" else FRACTAL,
            max(least, self._load_multiple(self.b)) if self.params.layout_b != "col" else least,
        )

    @cached_property
    def k_per_cycle(self) -> int:
        rates = self.chip.cube.k_per_cycle
        names = self.params.dtype, self.params.dtype if self.widens_b else self.name_b
        return min(rates.get(name, 1) for name in names)  # the first MMAD refuses a type that the chip lacks

    @cached_property
    def bias_in_cube(self) -> bool:
        return self.params.bias and not self.quant and self.chip.path("l1", "bt") is not None

    @cached_property
    def addend(self) -> DType:
        """The type of what the add epilogue adds."""
        return self.out if self.out.name in _WIDE_FLOATS else as_dtype("int32" if self.is_exact else "fp32")

    @cached_property
    def drain_finishes(self) -> bool:
        """Whether the copy out of L0C can do all that is left after the product."""
        params, chip = self.params, self.chip
        casts = chip.fixpipe.scaled_casts if params.out_scale else chip.fixpipe.casts
        return (
            not (self.quant or self.activation or params.epilogue == "add")
            and params.bias == self.bias_in_cube
            and (params.out_scale != "per_column" or chip.path("l1", "fb") is not None)
            and self.out.name in casts.get(self.accumulator.name, ())
        )

    @cached_property
    def ends_in_fixpipe(self) -> bool:
        """Whether FixPipe writes C itself."""
        return self.drain_finishes and self.chip.path("l0c", "gm") is not None

    @cached_property
    def scales_in_fixpipe(self) -> bool:
        return self.drain_finishes and self.params.out_scale == "per_column"

    @cached_property
    def hands_over(self) -> bool:
        """Whether a cube core passes its tiles to other cores."""
        return not self.ends_in_fixpipe and not self.chip.coupled

    @cached_property
    def is_exact(self) -> bool:
        """Whether every step up to the output is integer arithmetic."""
        adds_floats = self.params.epilogue == "add" and self.out.name in _WIDE_FLOATS
        return not (self.a.is_float or self.quant or self.params.out_scale or self.activation or adds_floats)

    @cached_property
    def cuts_k(self) -> bool:
        return self.params.split_k > 1 or self.params.stream_k

    @cached_property
    def extents(self) -> tuple[int, int]:
        """The most rows and columns that one core's tiles can span."""
        m, n = max(self.params.rows), self.params.n
        block = self.params.grid.block if self.params.grid else (m, n)
        return min(m, block[0]), min(n, block[1])

    @cached_property
    def _problems_by_rows(self) -> Counter[int]:
        return Counter(self.params.rows)

    def tile_count(self, m: int, n: int) -> int:
        down = sum(ceil_div(rows, m) * count for rows, count in self._problems_by_rows.items())
        return down * ceil_div(self.params.n, n)

    def scale_span(self, operand: str) -> tuple[int, int]:
        """The rows and columns of a quantized operand, "a" or "b", that share a scale and a zero point."""
        quant = self.quant
        assert quant
        sides = {"per_tensor": (quant.m, quant.n), "per_block": quant.block_size}.get(quant.scaling, (1, 1))
        return (sides[0], self.group) if operand == "a" else (self.group, sides[1])

    def bits_on_chip(self, dtype: DType) -> int:
        return 8 if dtype.name in self.chip.cube.unpacked_types else dtype.bits

    def _load_multiple(self, dtype: DType) -> int:
        """The elements along a row of GM at which a load into L1 may start."""
        unpacks, bits = dtype.name in self.chip.cube.unpacked_types, 8 * self.chip.cube.unpack_alignment
        return lcm(self.fractal_width(dtype), bits // gcd(bits, dtype.bits) if unpacks else 1)

    def fractal_width(self, dtype: DType) -> int:
        bits = self.bits_on_chip(dtype)
        return BLOCK if bits == 6 else BLOCK * 8 // bits


def check_spec(spec: Spec) -> None:
    params = spec.params
    _check_supported(spec, params.dtype)
    if not spec.widens_b:
        _check_supported(spec, spec.name_b)
        narrow_floats = all(each.is_float and each.bits <= 8 for each in (spec.a, spec.b))
        if (spec.a is not spec.b and not narrow_floats) or spec.block_scaled != is_mx(spec.name_b):
            pairs = "one type, two of fp8, fp6 and fp4, two MX types, or fp16 or bf16 with integer weights"
            raise error("unsupported", f"the Cube cannot multiply {params.dtype} by {spec.name_b}. It takes {pairs}")
    if is_mx(params.out_dtype):
        raise error("input", f"c cannot be {params.out_dtype}; chain quantize_mx to the matmul for that")
    if spec.quant and spec.block_scaled:
        raise error("input", f"{params.dtype} carries its own scales; use matmul for it")
    if params.sparse and (spec.block_scaled or spec.widens_b):
        raise error("input", "sparse weights go with plain operands of one type, without scales")
    if params.repack_b and (params.layout_b == "nz" or params.sparse or spec.block_scaled or spec.b.bits == 6):
        raise error("input", "repack_b takes a row or col B that is not sparse, block-scaled or FP6")
    if params.vector_mode and (max(params.rows) > 1 or params.layout_a != "row" or spec.block_scaled):
        raise error("input", "vector_mode needs m = 1, layout_a: row and a type without MX scales")
    zeros = spec.quant.zero_points if spec.quant else "none"
    for name, dtype in (("a", spec.a), ("b", spec.stored_b)):
        if zeros in (name, "both") and dtype.is_float:
            raise error("input", f"zero_{name} goes with integers, but {name} is {dtype}")
    if spec.groups > 1 and (spec.cuts_k or params.full_load != "none"):
        raise error("input", "groups already cut K, so split_k, stream_k and full_load do not go with them")
    _check_cuts(spec)


def _check_cuts(spec: Spec) -> None:
    """A part of a matrix in GM starts on a whole byte, and in NZ on a whole fractal."""
    params = spec.params
    cuts = [("group_size", "k", spec.group)] if spec.groups > 1 else []
    if params.grid:
        sides = zip("mn", params.grid.block, (max(params.rows), params.n), strict=True)
        cuts += [(f"{axis} of grid.block", axis, size) for axis, size, extent in sides if size < extent]
    if isinstance(params, GroupedParams) and params.layout_a == "col":
        cuts += [("an entry of group_sizes", "m", rows) for rows in [size for size in params.rows if size][:-1]]
    matrices = ("a", "mk", spec.a, params.layout_a), ("b", "kn", spec.b, spec.layout_b)
    for name, axes, dtype, layout in (*matrices, ("c", "mn", spec.out, "row")):
        contiguous = axes[0 if layout in ("col", "zn") else 1]
        multiple = spec.fractal_width(dtype) if layout in ("nz", "zn") else dtype.per_whole_bytes
        for what, axis, size in cuts:
            if axis == contiguous and size % multiple:
                cause = f"{name} is {dtype} in {layout} layout, which can be cut only at multiples of {multiple}"
                raise error("alignment", f"{what} is {size}, but {cause}")


def _check_supported(spec: Spec, name: str) -> None:
    if name in ("int16", "int32") and name not in spec.chip.cube.k_per_cycle:  # what NumPy's plain integers suggest
        raise error("unsupported", f"{spec.chip.name} has no {name} matmul. For 8-bit values, set dtype: int8")
