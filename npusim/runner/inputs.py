"""The values of inputs: read from the user's arrays, or random."""

from math import prod
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import numpy as np

from npusim.dtypes import TYPES, DType, type_name
from npusim.errors import Site, error
from npusim.files.documents import scalar
from npusim.files.reading import load_npy, native
from npusim.isa.formats import largest, round_to
from npusim.isa.layouts import spans
from npusim.lang.operands import Outline

CHUNK = 1 << 17
"""Elements handled at a time, so that temporaries stay in cache however large a tensor is."""

_NEAREST_TYPE = {"float64": "fp32", "float128": "fp32", "int64": "int32", "uint64": "int32", "bool": "uint8"}
_TABLE = 1 << 16


class Given(NamedTuple):
    """Values that the user gave, with the type that they suggest and the line that named them."""

    values: np.ndarray
    dtype: str
    site: Site
    typed: bool = False
    """Written out as a list, where a whole number may stand for a float."""

    @property
    def outline(self) -> Outline:
        return Outline(self.values.shape or (1,), self.dtype)


def read_values(name: str, source: object, folder: Path, site: Site) -> Given:
    """`source` is the path of a `.npy` file, an array, or nested lists."""
    typed = isinstance(source, list)
    if isinstance(source, str | PathLike):
        values = load_npy(folder / source, site)
    else:
        try:
            values = np.asarray(_numbers(source) if typed else source)
        except (ValueError, TypeError, RuntimeError):
            values = np.array(None)
    if values.dtype.name.startswith(("bfloat", "float8_", "float6_", "float4_")):  # the types of ml_dtypes
        return Given(values.astype(np.float32), type_name(values.dtype.name), site)
    if values.dtype.kind not in "biuf":
        raise error("input", f"'{name}' must be the path of a .npy file, or an array of real numbers", site)
    if not values.size:
        raise error("input", f"'{name}' has no elements: its shape is {list(values.shape)}", site)
    return Given(native(values), _NEAREST_TYPE.get(values.dtype.name) or type_name(values.dtype.name), site, typed)


def _numbers(item: object) -> object:
    """Nested lists with quoted numbers unquoted. Other text raises ValueError."""
    if isinstance(item, list):
        return [_numbers(member) for member in item]
    if isinstance(item, str) and isinstance(item := scalar(item.strip()), str):
        raise ValueError(item)
    return item


def shaped(name: str, given: Given, shape: tuple[int, ...]) -> np.ndarray:
    """The given values, which must have this shape. Any single number fits a tensor of one element."""
    if given.values.shape == shape or given.values.size == prod(shape) == 1:
        return given.values.reshape(shape)
    message = f"'{name}' must have shape {list(shape)}, but the values given have shape {list(given.values.shape)}"
    raise error("input", message, given.site)


def repeated(given: Given, shape: tuple[int, ...], layout: str) -> Given:
    """The values repeated to fill this shape, or as they are if they cannot be."""
    values = given.values
    if len(shape) == 1:
        values = values.squeeze()
    elif values.ndim == 1 and layout == "col":
        values = values[:, None]
    try:
        return given._replace(values=np.broadcast_to(values, shape).copy())
    except ValueError:
        return given


def convert(name: str, given: Given, shape: tuple[int, ...], dtype: DType) -> tuple[np.ndarray, str | None]:
    """The given values as a tensor holds them, and a note if that took rounding."""
    values = shaped(name, given, shape)
    if given.typed and dtype.is_float:
        values = values.astype(np.float64)
    if (values.dtype.kind == "f") != dtype.is_float:
        wanted = "floats, such as float32" if dtype.is_float else "integers"
        message = f"'{name}' is {dtype}, but the values given are {values.dtype}. Give them as {wanted}"
        raise error("input", message, given.site)
    held = rounded(values, dtype)
    if not dtype.is_float:
        if not np.array_equal(held, values):
            message = f"'{name}' is {dtype}, which cannot hold its values, from {values.min()} to {values.max()}"
            raise error("input", message, given.site)
        return held, None
    narrowed = not given.typed and values.dtype.itemsize > held.dtype.itemsize
    if not narrowed and (held is values or np.array_equal(held, values, equal_nan=True)):
        return held, None
    note = f"input '{name}' was rounded to nearest even, from {values.dtype} to {dtype}"
    if overflows := np.count_nonzero(np.isfinite(values)) - np.count_nonzero(np.isfinite(held)):
        note += f"; {overflows:,} of its values overflowed"
    return held, note


def rounded(values: np.ndarray, dtype: DType) -> np.ndarray:
    """The values that `dtype` holds in place of these, in the NumPy type that carries it."""
    carrier = round_to(np.zeros(1), dtype).dtype
    if values.dtype == carrier and dtype.bits == 8 * carrier.itemsize:
        return values
    flat, held = values.reshape(-1), np.empty(values.size, carrier)
    for part in spans(values.size, CHUNK):
        held[part] = round_to(flat[part], dtype)
    return held.reshape(values.shape)


def generator(seed: int, name: str) -> np.random.Generator:
    """Each tensor has its own stream of numbers, so adding a tensor leaves the others as they were."""
    return np.random.default_rng([seed, *name.encode(errors="replace")])


def random_values(rng: np.random.Generator, shape: tuple[int, ...], dtype: DType) -> np.ndarray:
    """Standard normal floats, or integers spread evenly over at most the range of a byte."""
    size = prod(shape)
    if not dtype.is_float:
        high = min(int(largest(dtype)), 255 if dtype.name == "uint8" else 127)
        low = 0 if dtype.name.startswith(("uint", "bit")) else -high - 1
        return rng.integers(low, high, shape, "int8" if dtype.name == "int4" else dtype.codes, endpoint=True)
    if dtype is TYPES["e8m0"]:
        return np.exp2(rng.integers(-2, 3, shape), dtype=np.float32)
    if dtype.bits == 32 or size <= _TABLE:
        return rounded(rng.standard_normal(shape, np.float32), dtype)
    # A narrow type has few values, so drawing from a table of them loses nothing and is several times quicker.
    table = random_values(rng, (_TABLE,), dtype)
    values = np.empty(size, table.dtype)
    for part in spans(size, CHUNK):
        table.take(rng.integers(0, _TABLE, part.stop - part.start, np.uint16), out=values[part], mode="wrap")
    return values.reshape(shape)
