"""MX block scaling: every 32 elements along K share one power-of-two scale, stored as e8m0."""

from math import frexp

import numpy as np
from numpy.typing import ArrayLike

from npusim.dtypes import DType
from npusim.errors import error, suggest
from npusim.isa import formats

GROUP = 32
"""Elements to a scale."""

SCALE_RULES = ("floor", "round_up")
"""`floor` is the OCP rule, which can clip a block's largest value. `round_up` is the least scale that clips nothing."""

SCALE_BIAS = 127


def quantize(values: ArrayLike, dtype: DType | str, rule: str = "floor") -> tuple[np.ndarray, np.ndarray]:
    """The elements and the scales of blocks along the last axis, both as float32 values.

    A block of zeros gets the smallest scale. One that holds an infinity or a NaN gets a NaN scale and zero elements.
    """
    if rule not in SCALE_RULES:
        raise error("input", f"unknown scale rule '{rule}'. {suggest(rule, SCALE_RULES)}")
    values = np.asarray(values)
    values = values.astype(np.promote_types(values.dtype, np.float32), copy=False)
    length = values.shape[-1]
    peaks = np.maximum.reduceat(np.abs(values), np.arange(0, length, GROUP), axis=-1)
    significands, exponents = np.frexp(peaks)
    top_significand, top_exponent = frexp(formats.largest(dtype))
    exponents = exponents - top_exponent
    if rule == "round_up":
        exponents += significands > top_significand
    exponents = np.where(peaks == 0, -SCALE_BIAS, exponents).clip(-SCALE_BIAS, SCALE_BIAS)
    scales = np.where(np.isfinite(peaks), np.ldexp(np.float32(1), exponents), np.float32("nan"))
    with np.errstate(all="ignore"):
        scaled = values / _per_element(scales, length)
    return formats.decode(formats.encode(scaled, dtype, saturate=True), dtype), scales


def dequantize(elements: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """The values that elements and their scales stand for, with blocks along the last axis."""
    with np.errstate(all="ignore"):
        return elements * _per_element(scales, elements.shape[-1])


def _per_element(scales: np.ndarray, length: int) -> np.ndarray:
    return np.repeat(scales, GROUP, axis=-1)[..., :length]
