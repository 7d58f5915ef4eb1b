"""Integer weights widened to the activations' type, since the Cube cannot mix the two."""

import npusim as npu
from npusim.isa.layouts import round_up
from npusim.kernels.matmul.convert import Converter

_WIDEST = 1024
_BYTES_FOR_EACH = 16
"""UB for each element in flight: two narrow buffers, two wide ones, and the types in between."""


def widen(core: "npu.Core", wide: npu.View, narrow: npu.View) -> None:
    """Every integer of 8 bits or fewer is exact in fp16 and bf16, so scales can wait for the epilogue."""
    pairs = zip(wide, narrow, strict=True) if wide.ndim == 3 else [(wide, narrow)]
    if narrow.layout == "nd" and narrow.strides[-1] != 1:
        pairs = [(dst.T, src.T) for dst, src in pairs]
    pairs = list(pairs)
    matrix = pairs[0][1].shape
    columns = min(round_up(matrix[1], 64), _WIDEST)
    shape = max(1, min(core.ub.free // _BYTES_FOR_EACH // columns, -(-matrix[0] * len(pairs) // core.count))), columns
    sources, results = core.ub.ring(2, shape, narrow.dtype), core.ub.ring(2, shape, wide.dtype)
    convert = Converter(core, shape, narrow.dtype, wide.dtype)
    for (dst, src), place in core.my_tasks([(pair, place) for pair in pairs for place in core.tiles(matrix, shape)]):
        source, result = sources.next(*place), results.next(*place)
        core.copy(source, src[place])
        convert(result, source)
        core.copy(dst[place], result)
