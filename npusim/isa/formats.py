"""Values to the codes of an element type and back, with one rounding, and the packing of sub-byte codes."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from npusim.dtypes import TYPES, DType, as_dtype
from npusim.errors import error, suggest

ROUND_MODES = ("rint", "floor", "ceil", "round", "trunc", "odd")
"""Ties to even, down, up, ties away from zero, toward zero, and to the odd neighbour when inexact."""


class _Float(NamedTuple):
    """A float format. Codes without the sign count up through its magnitudes, to `top`, the largest finite one."""

    exponent_bits: int
    fraction_bits: int
    top: int
    infinity: int | None = None
    nan: int | None = None
    signed: bool = True  # the unsigned e8m0 has no zero either: its code 0 is 2^-127

    @property
    def min_exponent(self) -> int:
        return 1 + self.signed - 2 ** (self.exponent_bits - 1)

    @property
    def sign_bit(self) -> int:
        return 1 << (self.exponent_bits + self.fraction_bits)


_FLOATS = {
    "fp32": _Float(8, 23, 0x7F7FFFFF, 0x7F800000, 0x7FC00000),
    "hf32": _Float(8, 23, 0x7F7FFFFF, 0x7F800000, 0x7FC00000),
    "fp16": _Float(5, 10, 0x7BFF, 0x7C00, 0x7E00),
    "bf16": _Float(8, 7, 0x7F7F, 0x7F80, 0x7FC0),
    "fp8_e4m3": _Float(4, 3, 0x7E, None, 0x7F),
    "fp8_e5m2": _Float(5, 2, 0x7B, 0x7C, 0x7E),
    "fp6_e3m2": _Float(3, 2, 0x1F),
    "fp6_e2m3": _Float(2, 3, 0x1F),
    "fp4_e2m1": _Float(2, 1, 0x7),
    "e8m0": _Float(8, 0, 0xFE, None, 0xFF, signed=False),
}
_NATIVE_FLOATS = ("fp32", "hf32", "fp16")
_NATIVE = {
    name: np.dtype(each.codes)
    for name, each in TYPES.items()
    if name in _NATIVE_FLOATS or (not each.is_float and each.bits >= 8)
}
"""The types that NumPy has, whose codes are their values."""
_HF32_FRACTION_BITS = 10
"""The fewest that a Cube keeps."""
_PIECE = 1 << 18
"""Elements that are converted at a time, since the temporaries take tens of bytes for each."""
_TABLE_FROM, _BITS_FROM = 2048, 8192
"""Elements from which a table, and bit arithmetic, beat NumPy's fp16 conversions, which are done in software."""


def encode(values: ArrayLike, dtype: DType | str, mode: str = "rint", saturate: bool | None = None) -> np.ndarray:
    """The code of each value, as `dtype.codes`. The result may be `values` itself.

    Left to the default, integers saturate and floats overflow to infinity, or to NaN where they have no infinity.
    Saturation turns NaN into zero; without it integers wrap. FP6 and FP4 always saturate.
    """
    values, dtype = np.asarray(values), as_dtype(dtype)
    if mode not in ROUND_MODES:
        raise error("input", f"unknown round mode '{mode}'. {suggest(mode, ROUND_MODES)}")
    saturate = not dtype.is_float if saturate is None else saturate
    if dtype.name in _NATIVE and values.dtype == _NATIVE[dtype.name] and not (saturate and dtype.is_float):
        return values
    if values.size > _PIECE:
        return _in_pieces(lambda piece: encode(piece, dtype, mode, saturate), values, dtype.codes)
    if values.dtype == np.float16 and dtype.codes == "float32" and not saturate:
        if values.size < _BITS_FROM:
            return values.astype(np.float32)
        if _is_finite_fp16(values):
            return _fp16_to_fp32(values)
    if values.dtype == np.float16 and values.size >= _TABLE_FROM:
        table, codes = _from_fp16_table(dtype, mode, saturate), values.view(np.uint16)
        return table.take(codes.T, mode="wrap").T if codes.flags.f_contiguous else table.take(codes, mode="wrap")
    return _convert(np.atleast_1d(values), dtype, mode, saturate).reshape(values.shape)


def decode(codes: np.ndarray, dtype: DType | str) -> np.ndarray:
    """The value of each code. Types that NumPy lacks come as float32, int4 as int8 and bits as uint8."""
    name = as_dtype(dtype).name
    if name in _NATIVE or name == "bit":
        return codes
    if name == "bf16":
        return np.left_shift(codes, 16, dtype=np.uint32).view(np.float32)
    if name == "int4":
        return (codes << 4).view(np.int8) >> 4
    if codes.size > _PIECE:
        return _in_pieces(lambda piece: decode(piece, dtype), codes, "float32")
    return _value_table(name).take(codes, mode="wrap")


def _in_pieces(convert: Callable[[np.ndarray], np.ndarray], source: np.ndarray, result_type: str) -> np.ndarray:
    flags: Any = ["external_loop", "buffered"]
    with np.nditer([source, None], flags, op_dtypes=[source.dtype, result_type], buffersize=_PIECE) as pieces:
        for piece, result in pieces:
            result[...] = convert(piece)
        return pieces.operands[1]


def round_to(values: ArrayLike, dtype: DType | str, mode: str = "rint") -> np.ndarray:
    """The values that `dtype` holds in place of these."""
    return decode(encode(values, dtype, mode), dtype)


def round_to_whole(values: np.ndarray, mode: str) -> np.ndarray:
    """Floats rounded to whole numbers, in their own type."""
    if mode not in ("round", "odd"):
        return getattr(np, mode)(values)
    whole = np.trunc(values)
    fraction = np.abs(values - whole)
    outward = fraction >= 0.5 if mode == "round" else (fraction > 0) & (whole % 2 == 0)
    return whole + np.copysign(outward, values)


def round_hf32(values: ArrayLike, fraction_bits: int) -> np.ndarray:
    """fp32 values as the Cube sees them in hf32 mode: rounded to `fraction_bits`, ties to even."""
    values = np.asarray(values, np.float32)
    dropped = 23 - fraction_bits
    if dropped == 0:
        return values
    rounded = _shift_to_even(np.atleast_1d(values).view(np.uint32), dropped) << dropped
    return np.where(np.isnan(values), values, rounded.view(np.float32).reshape(values.shape))


def epsilon(dtype: DType | str) -> float:
    """The gap between 1 and the next value, or 0 for an integer type, which is exact."""
    dtype = as_dtype(dtype)
    if not dtype.is_float:
        return 0.0
    return 2.0 ** -(_HF32_FRACTION_BITS if dtype.name == "hf32" else _FLOATS[dtype.name].fraction_bits)


def largest(dtype: DType | str) -> float:
    """The largest finite value."""
    dtype = as_dtype(dtype)
    if not dtype.is_float:
        return _integer_range(dtype)[1]
    spec = _FLOATS[dtype.name]
    return float(_magnitudes(np.array(spec.top), spec))


def smallest(dtype: DType | str) -> float:
    """The smallest positive value."""
    dtype = as_dtype(dtype)
    if not dtype.is_float:
        return 1
    spec = _FLOATS[dtype.name]
    return 2.0 ** (spec.min_exponent - spec.fraction_bits)


@np.errstate(all="ignore")
def unfit(values: ArrayLike, dtype: DType | str) -> np.ndarray:
    """Which values `dtype` would change by more than rounding: they overflow, saturate or lose a fraction."""
    values, dtype = np.asarray(values), as_dtype(dtype)
    if not dtype.is_float:
        low, high = _integer_range(dtype)
        if values.dtype.kind != "f":
            return (values < low) | (values > high) if values.dtype.kind != "b" else np.zeros(values.shape, bool)
        values = values.astype(np.float64)
        return ~((values >= low) & (values < high + 1.0) & (values == np.rint(values)))
    spec, size = _FLOATS[dtype.name], np.abs(values.astype(np.float64))
    halfway = largest(dtype) + float(spacing(largest(dtype), dtype)) / 2
    beyond = size >= halfway if spec.top & 1 else size > halfway
    if spec.infinity:
        return beyond & np.isfinite(size)
    if not spec.signed:
        beyond |= values < np.float64(smallest(dtype) * 0.75)
    return beyond if spec.nan else beyond | np.isnan(size)


def spacing(values: ArrayLike, dtype: DType | str) -> np.ndarray:
    """The gap between the type's neighbouring numbers around each value, in float64: one ulp."""
    spec = _FLOATS.get(as_dtype(dtype).name)
    if spec is None:
        return np.ones(np.shape(values))
    size = np.fmin(np.maximum(np.abs(values, dtype=np.float64), 2.0**spec.min_exponent), 2.0**200)
    return (size.view(np.int64) >> 52 << 52).view(np.float64) * 2.0**-spec.fraction_bits


def pack(codes: np.ndarray, bits: int) -> np.ndarray:
    """Codes of 1, 4 or 6 bits as bytes along the last axis, low bits first, with the last byte filled by zeros."""
    codes = codes.astype(np.uint8, copy=False)
    if bits == 1:
        return np.packbits(codes, axis=-1, bitorder="little")
    if bits == 4:
        pairs = _in_groups(codes & 0xF, 2)
        return pairs[..., 0] | pairs[..., 1] << 4
    a, b, c, d = np.moveaxis(_in_groups(codes & 0x3F, 4), -1, 0)
    return _interleave([a | b << 6, b >> 2 | c << 4, c >> 4 | d << 2], -(-codes.shape[-1] * 6 // 8))


def unpack(data: np.ndarray, bits: int, count: int) -> np.ndarray:
    """The first `count` codes along the last axis of packed bytes."""
    if bits == 1:
        return np.unpackbits(data, axis=-1, count=count, bitorder="little")
    if bits == 4:
        return _interleave([data & 0xF, data >> 4], count)
    a, b, c = np.moveaxis(_in_groups(data, 3), -1, 0)
    return _interleave([a & 0x3F, (a >> 6 | b << 2) & 0x3F, (b >> 4 | c << 4) & 0x3F, c >> 2], count)


def _in_groups(data: np.ndarray, size: int) -> np.ndarray:
    if tail := -data.shape[-1] % size:
        data = np.concatenate([data, np.zeros((*data.shape[:-1], tail), data.dtype)], axis=-1)
    return data.reshape(*data.shape[:-1], data.shape[-1] // size, size)


def _interleave(parts: list[np.ndarray], count: int) -> np.ndarray:
    *leading, length = parts[0].shape
    return np.stack(parts, axis=-1).reshape(*leading, length * len(parts))[..., :count]


def _integer_range(dtype: DType) -> tuple[int, int]:
    if dtype.name in ("int4", "bit"):
        return (-8, 7) if dtype.name == "int4" else (0, 1)
    limits = np.iinfo(dtype.codes)
    return limits.min, limits.max


def _magnitudes(codes: np.ndarray, spec: _Float) -> np.ndarray:
    field, fraction = np.divmod(codes + (not spec.signed), 1 << spec.fraction_bits)
    significand = fraction + (field > 0) * 2.0**spec.fraction_bits
    return np.ldexp(significand, np.maximum(field - 1, 0) + spec.min_exponent - spec.fraction_bits)


@cache
def _value_table(name: str) -> np.ndarray:
    spec = _FLOATS[name]
    codes = np.arange(spec.sign_bit)
    values = np.where(codes > spec.top, np.nan, _magnitudes(codes, spec))
    if spec.infinity is not None:
        values[spec.infinity] = np.inf
    return np.concatenate([values, -values] if spec.signed else [values]).astype(np.float32)


@cache
def _from_fp16_table(dtype: DType, mode: str, saturate: bool) -> np.ndarray:
    return _convert(np.arange(1 << 16, dtype=np.uint16).view(np.float16), dtype, mode, saturate)


@np.errstate(all="ignore")
def _convert(values: np.ndarray, dtype: DType, mode: str, saturate: bool) -> np.ndarray:
    if values.dtype == np.float16:
        values = values.astype(np.float32)
    if not dtype.is_float:
        codes = _to_integer(values, dtype, mode, saturate)
        return codes & (0xF if dtype.name == "int4" else 1) if dtype.name in ("int4", "bit") else codes
    if mode == "rint" and not saturate:
        if dtype.name == "fp16" and values.dtype in (np.float32, np.int32) and values.size >= _BITS_FROM:
            return _fp32_to_fp16(values.astype(np.float32, copy=False))
        if dtype.name in _NATIVE_FLOATS:
            return values.astype(dtype.codes)
        if dtype.name == "bf16" and values.dtype == np.float32 and not np.isnan(values).any():
            return _shift_to_even(values.view(np.uint32), 16).astype(np.uint16)
    codes = _to_float(_as_float(values), _FLOATS[dtype.name], mode, saturate)
    return codes.astype(f"u{np.dtype(dtype.codes).itemsize}").view(dtype.codes)


def _is_finite_fp16(values: np.ndarray) -> bool:
    """As signed integers the positive codes come last, and as unsigned ones the negative."""
    return bool(values.view(np.int16).max() < 0x7C00 and values.view(np.uint16).max() < 0xFC00)


def _fp16_to_fp32(values: np.ndarray) -> np.ndarray:
    """With its sign, exponent and fraction moved to their places in fp32, a finite number is 2^112 times too small."""
    bits = values.view(np.int16).astype(np.int32)
    bits <<= 13
    bits &= ~0x70000000
    wide = bits.view(np.float32)
    wide *= np.float32(2.0**112)
    return wide


def _fp32_to_fp16(values: np.ndarray) -> np.ndarray:
    """Adding 2^13 times a value's binade makes fp32 addition round it at fp16's last place."""
    magnitude = np.abs(values)
    if not magnitude.max() < 2.0**16:
        return values.astype(np.float16)
    binade = np.maximum(magnitude, np.float32(2.0**-14)).view(np.uint32)
    binade &= 0x7F800000
    binade += 13 << 23
    magnitude += binade.view(np.float32)
    binade >>= 13
    binade += magnitude.view(np.uint32)
    codes = binade.astype(np.uint16)
    codes -= ((127 - 14 + 13) << 10) & 0xFFFF
    codes |= np.signbit(values) * np.uint16(0x8000)
    return codes.view(np.float16)


def _shift_to_even(bits: np.ndarray, places: int) -> np.ndarray:
    return (bits + ((bits >> places & 1) + ((1 << (places - 1)) - 1))) >> places


def _as_float(values: np.ndarray) -> np.ndarray:
    """Floats that round as these values do: a long integer's low bits become one sticky bit."""
    if values.dtype.kind == "f":
        return values
    if values.dtype.itemsize == 8:
        sticky = (values | 0x800) >> 11 << 11
        values = np.where((np.abs(values.astype(np.float64)) >= 2**53) & (values & 0x7FF != 0), sticky, values)
    return values.astype(np.float64)


def _rounds_outward(mode: str, below: np.ndarray, fraction: np.ndarray, negative: np.ndarray) -> np.ndarray:
    """Which magnitudes, `fraction` of the way from code `below` to the next, go to the next."""
    if mode == "rint":
        return (fraction > 0.5) | ((fraction == 0.5) & (below & 1 == 1))
    if mode == "round":
        return fraction >= 0.5
    if mode == "odd":
        return (fraction > 0) & (below & 1 == 0)
    return (fraction > 0) & (mode != "trunc") & (negative == (mode == "floor"))


def _to_float(values: np.ndarray, spec: _Float, mode: str, saturate: bool) -> np.ndarray:
    finite, negative = np.isfinite(values), np.signbit(values)
    magnitude = np.where(finite, np.abs(values), 0)
    exponent = np.frexp(np.maximum(magnitude, 2.0**spec.min_exponent))[1] - 1
    steps = np.ldexp(magnitude, spec.fraction_bits - exponent)
    whole = np.floor(steps)
    below = ((exponent - spec.min_exponent).astype(np.int64) << spec.fraction_bits) + whole.astype(np.int64)
    below -= not spec.signed
    codes = np.maximum(below + _rounds_outward(mode, below, steps - whole, negative), 0)

    saturate = saturate or spec.nan is None
    overflow = spec.top if saturate else spec.infinity or spec.nan
    if mode not in ("rint", "round"):  # rounding toward zero stops at the largest finite value
        inward = negative == (mode == "ceil") if mode in ("floor", "ceil") else True
        codes = np.where(inward, np.minimum(codes, spec.top), codes)
    codes[(codes > spec.top) | ~finite] = overflow
    if spec.signed:
        codes += negative * spec.sign_bit
    codes[np.isnan(values) if spec.signed else ~(values >= 0)] = 0 if saturate else spec.nan
    return codes


def _to_integer(values: np.ndarray, dtype: DType, mode: str, saturate: bool) -> np.ndarray:
    low, high = _integer_range(dtype)
    storage = "int8" if dtype.name == "int4" else dtype.codes
    if values.dtype.kind != "f":
        if saturate and values.dtype.kind != "b":
            limits = np.iinfo(values.dtype)
            values = np.clip(values, max(low, limits.min), min(high, limits.max))
        return values.astype(storage).view(dtype.codes)
    whole = round_to_whole(values, mode)
    if low <= float(whole.min(initial=0)) and float(whole.max(initial=0)) <= high:
        return whole.astype(storage).view(dtype.codes)
    whole = whole.astype(np.float64)
    if saturate:
        codes = np.where(whole > low, whole, np.where(np.isnan(whole), 0, low)).astype(storage)
        codes[whole >= high] = high
        return codes.view(dtype.codes)
    low_bits = np.fmod(np.where(np.isfinite(whole), whole, 0), 2.0**64)
    magnitude = np.abs(low_bits).astype(np.uint64)
    return np.where(low_bits < 0, -magnitude, magnitude).astype(dtype.codes)
