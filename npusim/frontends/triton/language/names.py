"""What `triton.language`, Ascend's extensions and a tensor's methods hold."""

from collections.abc import Callable
from functools import partial
from typing import Any

from . import operations as ops
from . import pointers, tensor, types
from .operations import MATHS
from .random import RANDOM
from .tensor import Tensor, arithmetic, as_tensor, broadcast, broadcast_to, cast, reshaped, where
from .types import int1

_CORE_MATHS = "abs ceil cos div_rn erf exp exp2 fdiv floor fma log log2 rsqrt sigmoid sin sqrt sqrt_rn tanh umulhi"
EXTENSIONS: dict[str, Any] = {
    "extract_slice": tensor.extract_slice,
    "insert_slice": tensor.insert_slice,
    "get_element": tensor.get_element,
    "index_select_simd": pointers.index_select_simd,
    "parallel": ops.loop,
    "cast": cast,
    "flip": ops.flip,
    "sort": ops.sort,
    "compile_hint": ops.compile_hint,
    **dict.fromkeys(("multibuffer", "debug_barrier"), ops.hint),
    **{name: MATHS[name] for name in ("atan2", "isfinited", "finitef")},
}
"""Ascend's own, which older kernels take from `tl`."""
_METHODS: dict[str, Any] = {
    **{name: MATHS[name] for name in _CORE_MATHS.split()},
    **{op: partial(ops.extreme, op) for op in ("max", "min")},
    **{op: partial(ops.position, op) for op in ("argmax", "argmin")},
    **{op: partial(ops.bitwise, op) for op in ("xor_sum", "reduce_or")},
    **{op: partial(ops.cumulative, op) for op in ("cumsum", "cumprod")},
    **{op: partial(ops.paired, op) for op in ("join", "interleave")},
    **{
        f.__name__: f
        for f in (
            cast,
            broadcast_to,
            ops.expand_dims,
            ops.squeeze,
            ops.split,
            ops.flip,
            ops.sort,
            ops.topk,
            ops.gather,
            ops.histogram,
        )
    },
    **{
        f.__name__: f
        for f in (tensor.reshape, tensor.permute, tensor.trans, ops.reduce, ops.associative_scan, ops.softmax)
    },
    **pointers.ATOMIC_CALLS,
    "store": pointers.store,
    "sum": ops.total,
    "view": tensor.reshape,
    "unsqueeze": lambda x, dim: ops.expand_dims(x, dim),
    "ravel": lambda x, can_reorder=False: reshaped(x, (x.numel,)),
    "cdiv": ops.cdiv,
    "logical_and": lambda x, y: as_tensor(x, int1) & as_tensor(y, int1),
    "logical_or": lambda x, y: as_tensor(x, int1) | as_tensor(y, int1),
}
"""These are methods of a tensor too."""
NAMES: dict[str, Any] = {
    **types.PUBLIC_TYPES,
    **EXTENSIONS,
    **_METHODS,
    **{
        f.__name__: f
        for f in (
            ops.program_id,
            ops.num_programs,
            ops.arange,
            ops.full,
            where,
            broadcast,
            ops.cat,
            ops.dot,
            ops.swizzle2d,
        )
    },
    **RANDOM,
    **{
        f.__name__: f
        for f in (ops.static_range, ops.static_assert, ops.static_print, ops.device_assert, ops.device_print)
    },
    **{f.__name__: f for f in (pointers.load, pointers.make_block_ptr, pointers.advance, types.pointer_type)},
    **{op: arithmetic(op) for op in ("add", "sub", "mul", "maximum", "minimum")},
    **dict.fromkeys(("multiple_of", "max_contiguous", "max_constancy"), ops.hint),
    "assume": ops.assume,
    "range": ops.loop,
    "zeros": lambda shape, dtype: ops.full(shape, 0, dtype),
    "zeros_like": lambda input: ops.full(input.shape, 0, input.dtype),
    "clamp": lambda x, min, max, propagate_nan=None: ops.minimum(ops.maximum(x, min), max),
    "make_tensor_descriptor": pointers.TensorDescriptor,
    "tensor_descriptor": pointers.TensorDescriptor,
    "load_tensor_descriptor": pointers.TensorDescriptor.load,
    "store_tensor_descriptor": pointers.TensorDescriptor.store,
    "get_int_dtype": lambda bitwidth, signed: types.ELEMENT_TYPES[f"{'' if signed else 'u'}int{bitwidth}"],
    "to_tensor": as_tensor,
    "tensor": Tensor,
    "tuple": tuple,
    "dtype": types.ElementType,
    "block_type": types.BlockType,
    "constexpr": ops.constexpr,
    "const": type("const", (), {}),
    "PropagateNan": ops.PropagateNan,
    "TRITON_MAX_TENSOR_NUMEL": ops.MAX_ELEMENTS,
}


def _add_methods() -> None:
    def method(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda self, *args, **named: function(self, *args, **named)

    for name, function in (_METHODS | {"to": cast}).items():
        setattr(Tensor, name, method(function))


_add_methods()
