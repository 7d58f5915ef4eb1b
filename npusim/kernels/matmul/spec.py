"""What is to be multiplied on which chip, whatever the tiles are, and the combinations that no tile can mend."""

from collections import Counter
from math import ceil, gcd, lcm
from typing import Any

from npusim import DType, Hardware, as_dtype, ceil_div, error, round_up, spans
from npusim.kernels.activations import ACTIVATIONS, Activation
from npusim.kernels.formats import element_type, is_mx
from npusim.kernels.matmul.params import CommonParams
from npusim.kernels.tiles import BLOCK, FP32, FRACTAL

PAIRED_DEPTH = 64
"""The K that a pair of MX scales covers, and that a fractal of sparse weights does."""

INDEX_DEPTH = 8
"""The K that a byte of a sparse matrix's index covers: four kept values, with two bits each."""

_WIDENED_SHARE = 0.62
"""Of L2: a widened B of up to this size stays in it beside the stored one. A larger is cut into panels of half that."""
_PANEL_MULTIPLE = 1024


class Spec:
    """A kernel's parameters on a chip. Tiles in `params` may still be unset. `own` is a user's epilogue."""

    def __init__(self, params: CommonParams, chip: Hardware, cores: int = 1, own: Activation | None = None) -> None:
        self.params, self.chip, self.cores = params, chip, cores
        self.activation = own or ACTIVATIONS.get(params.epilogue)
        self.quant: Any = params if getattr(params, "scaling", "none") != "none" else None
        self.scales_by_problem = bool(self.quant) and params.problems == "groups"
        self._problems_by_rows = Counter(params.rows)
        self._choose_types()
        self._measure()
        self._route_results()

    def _choose_types(self) -> None:
        params = self.params
        self.name_b, self.block_scaled = params.dtype_b or params.dtype, is_mx(params.dtype)
        self.a, self.stored_b = element_type(params.dtype), element_type(self.name_b)
        # The Cube cannot mix floats and integers, so the vector cores first turn such weights into A's type.
        self.widens_b = self.a.name in ("fp16", "bf16") and self.stored_b.name in ("int8", "uint8", "int4")
        self.rewrites_b = self.widens_b or params.repack_b
        self.rewrites = self.rewrites_b or params.repack_a
        self.overlaps_widening = self.widens_b and not (params.repack_a or params.repack_b or self.chip.coupled)
        # How the cube cores find A and B.
        self.b = self.a if self.widens_b else self.stored_b
        self.layout_a = ("zn" if params.layout_a == "col" else "nz") if params.repack_a else params.layout_a
        self.layout_b = ("zn" if params.layout_b == "col" else "nz") if params.repack_b else params.layout_b
        self.accumulator = FP32 if self.a.is_float else as_dtype("int32")
        if params.out_dtype:
            self.out = element_type("fp32" if params.out_dtype == "hf32" else params.out_dtype)
        elif self.a.bits == 16:
            self.out = self.a
        elif self.quant or (params.out_scale and not self.a.is_float):
            self.out = as_dtype("fp16")
        else:
            self.out = FP32 if self.activation else self.accumulator
        wide_float = self.out.name in ("fp16", "bf16", "fp32")
        in_fp32 = self.quant or params.out_scale or self.activation
        # Whether every step up to the output is integer arithmetic.
        self.is_exact = not (self.a.is_float or in_fp32 or (params.epilogue == "add" and wide_float))
        self.addend = self.out if wide_float else self.accumulator if self.is_exact else FP32

    def _measure(self) -> None:
        params, quant = self.params, self.quant
        paired = self.block_scaled or params.sparse
        self.compression = 2 if params.sparse else 1  # how much of K one stored row of B stands for
        self.k = round_up(params.k, PAIRED_DEPTH if paired else 1)  # what the host prepares, it pads with zeros
        # One accumulation covers a `group` of K: all of it, unless scales change along K.
        self.group = min(quant.group_size, self.k) if quant and quant.scaling in ("per_group", "per_block") else self.k
        self.groups, self.cuts_k = ceil_div(self.k, self.group), params.split_k > 1 or params.stream_k
        # Zero points are removed in fp32 if the corrected sum could overflow the accumulator.
        self.zero_point_type = self.accumulator if self.group * (2**self.a.bits - 1) ** 2 < 2**31 else FP32
        # The first MMAD refuses a type that the chip lacks.
        names = params.dtype, params.dtype if self.widens_b else self.name_b
        self.k_per_cycle = min(self.chip.cube.k_per_cycle.get(name, 1) for name in names)
        # The most rows and columns that one core's tiles can span.
        whole = max(params.rows), params.n
        self.extents = tuple(map(min, whole, params.grid.block if params.grid else whole))
        # What a tile's depth, and its m and n, are multiples of. A sparse index has a byte for each column.
        along_a, along_b = self._load_multiple(self.a), self._load_multiple(self.b)
        along_c = self.fractal_width(self.out) * (params.layout_c == "nz")
        widths = PAIRED_DEPTH if paired else FRACTAL, self.fractal_width(self.a), self.fractal_width(self.b)
        self.k_multiple = max(*widths, along_a * (params.layout_a == "row"), along_b * (params.layout_b == "col"))
        self.multiples = (
            max(FRACTAL, along_a * (params.layout_a == "col")),
            max(BLOCK if params.sparse else FRACTAL, along_b * (params.layout_b != "col"), along_c),
        )

    def _route_results(self) -> None:
        params, chip = self.params, self.chip
        casts = chip.fixpipe.scaled_casts if params.out_scale else chip.fixpipe.casts
        self.bias_in_cube = params.bias and not self.quant and chip.path("l1", "bt") is not None
        # Whether the copy out of L0C can do all that is left after the product.
        self.drain_finishes = (
            not (self.quant or self.activation or params.epilogue == "add" or params.layout_c == "col")
            and params.bias == self.bias_in_cube
            and (params.out_scale != "per_column" or chip.path("l1", "fb") is not None)
            and self.out.name in casts.get(self.accumulator.name, ())
        )
        self.scales_in_fixpipe = self.drain_finishes and params.out_scale == "per_column"
        self.ends_in_fixpipe = self.drain_finishes and chip.path("l0c", "gm") is not None
        self.hands_over = not self.ends_in_fixpipe and not chip.coupled  # to other cores

    def row_length(self, operand: str) -> int:
        """The elements of "a" or "b" that lie in a row, as it is given."""
        params = self.params
        if operand == "a":
            return sum(params.rows) if params.layout_a == "col" else self.k
        return self.k if params.layout_b == "col" else params.n

    def can_repack(self, operand: str) -> bool:
        """Whether the vector cores can rewrite "a" or "b" in fractals."""
        params = self.params
        layout, dtype = (params.layout_a, self.a) if operand == "a" else (params.layout_b, self.b)
        return layout != "nz" and not (params.sparse or self.block_scaled or dtype.bits == 6)

    def panels(self) -> list[slice]:
        """The columns of B that are widened at a time. They take turns in one workspace, which L2 can then keep."""
        params, room = self.params, self.chip.memory.l2_size * _WIDENED_SHARE
        plain = len(params.rows) == 1 and "nz" not in (params.layout_b, params.layout_c) and not params.grid
        cuttable = self.widens_b and plain and room and not (self.quant and self.quant.scaling == "per_block")
        if not cuttable or (nbytes := self.b.nbytes(self.k * params.n)) <= room:
            return [slice(0, params.n)]
        return spans(params.n, round_up(ceil_div(params.n, ceil(2 * nbytes / room)), _PANEL_MULTIPLE))

    def within(self, panel: slice) -> "Spec":
        """The product of those columns alone."""
        if (n := panel.stop - panel.start) == self.params.n:
            return self
        return Spec(self.params.model_copy(update={"n": n}), self.chip, self.cores, self.activation)

    def tile_count(self, m: int, n: int) -> int:
        down = sum(ceil_div(rows, m) * count for rows, count in self._problems_by_rows.items())
        return down * ceil_div(self.params.n, n)

    def scale_span(self, operand: str) -> tuple[int, int]:
        """The rows and columns of a quantized operand, "a" or "b", that share a scale and a zero point."""
        quant = self.quant
        assert quant
        whole = quant.scaling == "per_tensor"
        sides = (sum(quant.rows), quant.n) if whole else quant.block_size if quant.scaling == "per_block" else (1, 1)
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
    if params.layout_c != "row" and spec.out.bits < 8:
        raise error("input", f"c is {spec.out}, which is under a byte, so it needs layout_c: row")
    if spec.quant and spec.block_scaled:
        raise error("input", f"{params.dtype} carries its own scales; use matmul for it")
    if params.sparse and (spec.block_scaled or spec.widens_b):
        raise error("input", "sparse weights go with plain operands of one type, without scales")
    for name, repacks in (("a", params.repack_a), ("b", params.repack_b)):
        if repacks and not spec.can_repack(name):
            takes = f"a row or col {name.upper()} that is not sparse, block-scaled or FP6"
            raise error("input", f"repack_{name} takes {takes}")
    if params.vector_mode and (max(params.rows) > 1 or spec.layout_a != "row" or spec.block_scaled):
        raise error("input", "vector_mode needs m = 1, layout_a: row, no repack_a and a type without MX scales")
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
    if params.problems == "groups" and params.layout_a == "col":
        cuts += [("an entry of group_sizes", "m", rows) for rows in [size for size in params.rows if size][:-1]]
    matrices = ("a", "mk", spec.a, spec.layout_a), ("b", "kn", spec.b, spec.layout_b)
    for name, axes, dtype, layout in (*matrices, ("c", "mn", spec.out, params.layout_c)):
        contiguous = axes[0 if layout in ("col", "zn") else 1]
        multiple = spec.fractal_width(dtype) if layout in ("nz", "zn") else dtype.per_whole_bytes
        for what, axis, size in cuts:
            if axis == contiguous and size % multiple:
                cause = f"{name} is {dtype} in {layout} layout, which can be cut only at multiples of {multiple}"
                raise error("alignment", f"{what} is {size}, but {cause}")


def _check_supported(spec: Spec, name: str) -> None:
    if name in ("int16", "int32") and name not in spec.chip.cube.k_per_cycle:  # what NumPy's plain integers suggest
        raise error("unsupported", f"{spec.chip.name} has no {name} matmul. For 8-bit values, set dtype: int8")
