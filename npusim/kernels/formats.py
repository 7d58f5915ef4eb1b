"""Number formats on the host. References round with these, so they share no code with the simulator that they check."""

from functools import cache
from math import frexp
from typing import Any

import numpy as np

from npusim import DType, as_dtype

HOST_CHUNK = 1 << 18
"""Elements that the host works on at a time, so that its temporaries stay small however large a tensor is."""

MX_GROUP = 32
"""Elements along K that share one scale."""

MX_BIAS = 127
"""Scales run from 2^-127 to 2^127."""

_FLOATS = {  # fraction bits, the exponent of the smallest normal value, and the largest value
    "fp32": (23, -126, (2 - 2**-23) * 2**127),
    "fp16": (10, -14, 65504.0),
    "bf16": (7, -126, (2 - 2**-7) * 2**127),
    "fp8_e4m3": (3, -6, 448.0),
    "fp8_e5m2": (2, -14, 57344.0),
    "fp6_e3m2": (2, -2, 28.0),
    "fp6_e2m3": (3, 0, 7.5),
    "fp4_e2m1": (1, 0, 6.0),
    "e8m0": (0, -127, 2.0**127),
}
_FLOATS["hf32"] = _FLOATS["fp32"]  # only the Cube drops its low bits


def is_mx(name: str | None) -> bool:
    return str(name).startswith("mx")


def element_type(name: str) -> DType:
    """A plain type, or that of an MX type's elements."""
    return as_dtype(name.removeprefix("mx"))


def epsilon(dtype: DType | str) -> float:
    """The gap between 1 and the next float."""
    return 2.0 ** -_FLOATS[str(dtype)][0]


def smallest(dtype: DType | str) -> float:
    """The smallest positive float."""
    return epsilon(dtype) * 2.0 ** _FLOATS[str(dtype)][1]


def largest(dtype: DType | str) -> float:
    """The largest finite float or integer."""
    dtype = as_dtype(dtype)
    return _FLOATS[dtype.name][2] if dtype.is_float else 2 ** (dtype.bits - dtype.name.startswith("int")) - 1


def widen(values: np.ndarray, precision: type = np.float64) -> np.ndarray:
    """`values.astype(precision)`. NumPy converts fp16 in software, so long arrays are looked up in a table."""
    if values.dtype != np.float16 or values.size < 1 << 15:
        return values.astype(precision)
    flags: Any = ["external_loop", "buffered"]
    with np.nditer([values.view(np.uint16), None], flags, op_dtypes=[np.intp, precision]) as pieces:
        for codes, wide in pieces:
            _every_fp16(precision).take(codes, out=wide, mode="wrap")
        return pieces.operands[1]


@cache
def _every_fp16(precision: type) -> np.ndarray:
    return np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(precision)


def finite_or_zero(values: np.ndarray) -> np.ndarray:
    """For tolerances: an infinity or a NaN has to be met exactly, and excuses nothing else."""
    finite = np.isfinite(values)
    return values if finite.all() else np.where(finite, values, 0)


def round_to(values: np.ndarray, dtype: DType | str, fraction_bits: int | None = None) -> np.ndarray:
    """fp32 values rounded to the spacing of a float type, ties to even. One that is too large for it stays so."""
    bits, least, _ = _FLOATS[str(dtype)]
    places = (bits if fraction_bits is None else fraction_bits) - np.maximum(np.frexp(values)[1] - 1, least)
    return np.ldexp(np.rint(np.ldexp(values, places)), -places)


def saturate(values: np.ndarray, dtype: DType) -> np.ndarray:
    """The nearest values of a signed type, with zero for NaN."""
    values = np.nan_to_num(values).clip(-largest(dtype) - (not dtype.is_float), largest(dtype))
    return round_to(values, dtype) if dtype.is_float else np.rint(values).astype(np.int8)


@np.errstate(all="ignore")
def mx_quantize(values: np.ndarray, dtype: DType, rule: str) -> tuple[np.ndarray, np.ndarray]:
    """The elements and the scales, as fp32, of whole blocks along the last axis.

    `floor` is the OCP rule, which can clip a block's largest value. `round_up` is the least scale that clips nothing.
    A block of zeros gets the smallest scale. One that holds an infinity or a NaN gets a NaN scale and zero elements.
    """
    blocks = values.astype(np.float32, copy=False).reshape(*values.shape[:-1], -1, MX_GROUP)
    peaks = np.abs(blocks).max(axis=-1)
    (significands, exponents), (top_significand, top_exponent) = np.frexp(peaks), frexp(largest(dtype))
    exponents += (significands > top_significand) * (rule == "round_up") - top_exponent
    exponents = np.where(peaks == 0, -MX_BIAS, exponents).clip(-MX_BIAS, MX_BIAS)
    scales = np.where(np.isfinite(peaks), np.ldexp(np.float32(1), exponents), np.float32("nan"))
    return saturate(blocks / scales[..., None], dtype).reshape(values.shape), scales
