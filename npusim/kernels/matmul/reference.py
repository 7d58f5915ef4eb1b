"""What C should be, by NumPy, and how far a correct kernel may be from it."""

from collections.abc import Iterator, Mapping

import numpy as np

import npusim as npu
from npusim.isa import formats, mx
from npusim.isa.layouts import ceil_div, spans
from npusim.kernels.matmul.spec import Spec

Arrays = Mapping[str, np.ndarray]

_FP32_EPSILON = formats.epsilon("fp32")
_SMALL = 2**27
"""Multiply-adds up to which the reference is worked in float64."""


@np.errstate(all="ignore")
def expected(spec: Spec, arrays: Arrays) -> npu.Expect:
    """Integer results are exact. For the rest, see `_product`; the output's own rounding comes on top."""
    params, out = spec.params, spec.out
    a, b = _operand(spec, arrays, "a"), _operand(spec, arrays, "b")
    pairs = [_product(spec, *problem, arrays) for problem in _problems(spec, a, b)]
    shape = (*a.shape[:-1], params.n)
    c, slack = (np.concatenate(parts) if len(parts) > 1 else parts[0] for parts in zip(*pairs, strict=True))
    c, slack = c.reshape(shape), slack.reshape(*shape[:-1], slack.shape[-1])
    for name in ("bias", "addend"):
        if name in arrays:
            c = c + arrays[name]
            slack = slack + _FP32_EPSILON * np.abs(arrays[name], dtype=np.float32) * (not spec.is_exact)
    if spec.activation:
        low, c, high = (spec.activation.reference(c + shift * slack) for shift in (-1, 0, 1))
        slack = slack + np.maximum(np.abs(high - c), np.abs(low - c)) + 16 * _FP32_EPSILON * (1 + np.abs(c))
    if params.relu:
        c = np.maximum(c, 0)
    rtol = 0.0 if spec.is_exact else 4 * _FP32_EPSILON
    if params.out_scale:
        scale = arrays.get("scale_c", params.out_scale)
        c, slack = c * scale, slack * np.abs(scale)
        rtol += 2.0**-spec.chip.fixpipe.scale_fraction_bits
    if out.is_float:
        return npu.Expect(c, slack + formats.smallest(out), rtol + formats.epsilon(out))
    lowest = 0 if out.name.startswith("uint") else -formats.largest(out) - 1
    c = c.clip(lowest, formats.largest(out))
    return npu.Expect(c.astype(np.int64)) if spec.is_exact else npu.Expect(c, slack + 0.5, rtol)


def _operand(spec: Spec, arrays: Arrays, name: str) -> np.ndarray:
    """The values that the Cube multiplies."""
    if spec.a.name == "hf32":
        return formats.round_hf32(arrays[name], spec.chip.cube.hf32_fraction_bits)
    if not spec.block_scaled:
        return arrays[name]
    k_axis, dtype = (-1, spec.a) if name == "a" else (-2, spec.b)
    if name in arrays:
        parts = mx.quantize(arrays[name].swapaxes(k_axis, -1), dtype, spec.params.scale_rule)
    else:
        parts = arrays[f"{name}_elements"].swapaxes(k_axis, -1), arrays[f"{name}_scales"].swapaxes(k_axis, -1)
    values = mx.dequantize(*parts)
    return np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, spec.k - values.shape[-1])]).swapaxes(k_axis, -1)


def _problems(spec: Spec, a: np.ndarray, b: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    edges = np.cumsum(spec.params.rows)[:-1]
    return zip(np.split(a.reshape(-1, a.shape[-1]), edges), b.reshape(-1, *b.shape[-2:]), strict=True)


def _product(spec: Spec, a: np.ndarray, b: np.ndarray, arrays: Arrays) -> tuple[np.ndarray, np.ndarray]:
    """A @ B, and the error allowed in each element: 2 √K fp32 epsilons of |row of A| · |column of B|.

    That product of norms bounds every partial sum, and K roundings of either sign grow as √K.
    """
    params = spec.params
    if not spec.a.is_float and not spec.quant:
        return _integer_product(a, b), np.zeros((len(a), 1), np.float32)
    exact = np.float64 if a.size * b.shape[1] <= _SMALL else np.float32
    a, b = a.astype(exact), b.astype(exact)
    sizes = a, b
    if spec.quant:
        (a, size_a), (b, size_b) = _dequantized(spec, a, arrays, "a"), _dequantized(spec, b, arrays, "b")
        sizes = size_a, size_b
    roundings = params.k if spec.a.is_float or exact is np.float32 else 4 + params.k // spec.group
    norms = [
        np.sqrt(np.einsum(form, x, x, dtype=np.float64))
        for form, x in zip(("ik,ik->i", "kj,kj->j"), sizes, strict=True)
    ]
    return a @ b, np.outer((2 * _FP32_EPSILON * roundings**0.5 * norms[0]).astype(exact), norms[1].astype(exact))


def _integer_product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """BLAS is far quicker than NumPy's integer product, and exact on runs of K whose sums fit the significand."""
    run = 256 if a.dtype == np.uint8 else 1024
    total = np.zeros((len(a), b.shape[1]))
    for part in spans(len(b), run):
        total += a[:, part].astype(np.float32) @ b[part].astype(np.float32)
    return total


def _dequantized(spec: Spec, codes: np.ndarray, arrays: Arrays, operand: str) -> tuple[np.ndarray, np.ndarray]:
    """The real values of an operand, and the size of the terms from which the chip computes them."""

    def per_element(name: str, default: float) -> np.ndarray:
        if name not in arrays:
            return np.array(default, codes.dtype)
        axes = list(zip(codes.shape, spec.scale_span(operand), strict=True))
        table = arrays[name].astype(codes.dtype).reshape([ceil_div(size, span) for size, span in axes])
        return table[np.ix_(*(np.arange(size) // span for size, span in axes))]

    scale, zero = per_element(f"scale_{operand}", 1), per_element(f"zero_{operand}", 0)
    return (codes - zero) * scale, (np.abs(codes) + np.abs(zero)) * scale
