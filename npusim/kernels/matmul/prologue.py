"""B rewritten by the vector cores before the product: in a type that the Cube can take, or in fractals."""

import npusim as npu
from npusim.isa.layouts import ceil_div, round_up
from npusim.kernels.matmul.convert import Converter

_WIDEST = 1024
_BYTES_FOR_EACH = 12
"""UB for each element in flight: two sources, two results, and the types in between."""


def rewrite(core: "npu.Core", target: npu.View, source: npu.View, column_major: bool) -> None:
    """Every integer of 8 bits or fewer is exact in fp16 and bf16, so scales can wait for the epilogue."""
    if column_major:
        target, source = target.T, source.T
    pairs = list(zip(target, source, strict=True)) if source.ndim == 3 else [(target, source)]
    matrix = source.shape[-2:]
    columns = min(round_up(matrix[1], 64), _WIDEST)
    rows = min(core.ub.free // _BYTES_FOR_EACH // columns, ceil_div(matrix[0] * len(pairs), core.count))
    shape = max(1, rows), columns
    sources = core.ub.ring(2, shape, source.dtype)
    results = core.ub.ring(2, shape, target.dtype) if target.dtype is not source.dtype else None
    convert = Converter(core, shape, source.dtype, target.dtype)
    for (dst, src), place in core.my_tasks([(pair, place) for pair in pairs for place in core.tiles(matrix, shape)]):
        tile = sources.next(*place)
        core.copy(tile, src[place])
        if results:
            narrow, tile = tile, results.next(*place)
            convert(tile, narrow)
        core.copy(dst[place], tile)
