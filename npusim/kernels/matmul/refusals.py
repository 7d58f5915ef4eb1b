"""The combinations of types and parameters that no choice of tiles can mend."""

from npusim.dtypes import BLOCK_SCALED
from npusim.errors import error
from npusim.isa.instruction import lacking
from npusim.kernels.matmul.params import GroupedParams
from npusim.kernels.matmul.spec import Spec
from npusim.kernels.tile_product import require_cube_type


def check_spec(spec: Spec) -> None:
    params = spec.params
    _check_supported(spec, params.dtype)
    if not spec.widens_b:
        _check_supported(spec, spec.name_b)
        narrow_floats = all(each.is_float and each.bits <= 8 for each in (spec.a, spec.b))
        if (spec.a is not spec.b and not narrow_floats) or spec.block_scaled != (spec.name_b in BLOCK_SCALED):
            pairs = "one type, two of fp8, fp6 and fp4, two MX types, or fp16 or bf16 with integer weights"
            raise error("unsupported", f"the Cube cannot multiply {params.dtype} by {spec.name_b}. It takes {pairs}")
    if params.out_dtype in BLOCK_SCALED:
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
    if spec.hands_over and params.handover == "ub" and not spec.chip.path("l0c", "ub"):
        raise lacking(spec.chip, "path from L0C to UB", lambda other: other.path("l0c", "ub"))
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
    require_cube_type(spec.chip, name)
