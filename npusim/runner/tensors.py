"""The tensors of a run: the values that they start with, and how each step sees them."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from npusim.dtypes import TYPES, DType, type_name
from npusim.errors import Site, error, listed
from npusim.files.documents import scalar
from npusim.files.reading import load_npy, native
from npusim.frontends.user_code import guarded
from npusim.isa.formats import decode, encode, largest, round_to, unfit
from npusim.isa.layouts import spans
from npusim.isa.views import Tensor, View
from npusim.lang.job import Job
from npusim.lang.operands import ArraySpec, Input, Operand, Prepared
from npusim.runner.runfile import Bind

CHUNK = 1 << 17
"""Elements handled at a time, so that temporaries stay in cache however large a tensor is."""

_NEAREST_TYPE = {"float64": "fp32", "float128": "fp32", "int64": "int32", "uint64": "int32", "bool": "uint8"}
_TABLE = 1 << 16


class UserArray(NamedTuple):
    """Values that the user gave, with the type that they suggest and the line that named them."""

    values: np.ndarray
    dtype: str
    site: Site
    typed: bool = False
    """Written out as a list, where a whole number may stand for a float."""

    @property
    def spec(self) -> ArraySpec:
        return ArraySpec(self.values.shape or (1,), self.dtype)


def read_values(name: str, source: object, folder: Path, site: Site) -> UserArray:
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
        return UserArray(values.astype(np.float32), type_name(values.dtype.name), site)
    if values.dtype.kind not in "biuf":
        raise error("input", f"'{name}' must be the path of a .npy file, or an array of real numbers", site)
    if not values.size:
        raise error("input", f"'{name}' has no elements: its shape is {list(values.shape)}", site)
    return UserArray(native(values), _NEAREST_TYPE.get(values.dtype.name) or type_name(values.dtype.name), site, typed)


def _numbers(item: object) -> object:
    """Nested lists with quoted numbers unquoted. Other text raises ValueError."""
    if isinstance(item, list):
        return [_numbers(member) for member in item]
    if isinstance(item, str) and isinstance(item := scalar(item.strip()), str):
        raise ValueError(item)
    return item


def shaped(name: str, given: UserArray, shape: tuple[int, ...]) -> np.ndarray:
    """The given values, which must have this shape. Any single number fits a tensor of one element."""
    if given.values.shape == shape or given.values.size == prod(shape) == 1:
        return given.values.reshape(shape)
    message = f"'{name}' must have shape {list(shape)}, but the values given have shape {list(given.values.shape)}"
    raise error("input", message, given.site)


def repeated(given: UserArray, shape: tuple[int, ...], layout: str) -> UserArray:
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


def convert(name: str, given: UserArray, shape: tuple[int, ...], dtype: DType) -> tuple[np.ndarray, str | None]:
    """The given values as a tensor holds them, and a note if that took rounding."""
    values = shaped(name, given, shape)
    if given.typed and dtype.is_float:
        values = values.astype(np.float64)
    if (values.dtype.kind == "f") != dtype.is_float:
        wanted = "floats, such as float32" if dtype.is_float else "integers"
        message = f"'{name}' is {dtype}, but the values given are {values.dtype}. Give them as {wanted}"
        raise error("input", message, given.site)
    held = rounded(name, values, dtype, given.site)
    narrowed = not given.typed and values.dtype.itemsize > held.dtype.itemsize
    if dtype.is_float and (narrowed or not (held is values or np.array_equal(held, values, equal_nan=True))):
        return held, f"input '{name}' was rounded to nearest even, from {values.dtype} to {dtype}"
    return held, None


def rounded(name: str, values: np.ndarray, dtype: DType, site: Site) -> np.ndarray:
    """The values as `dtype` holds them, in the NumPy type that carries it. Any change but rounding is refused."""
    carrier = round_to(np.zeros(1), dtype).dtype
    if values.dtype == carrier and dtype.bits == 8 * carrier.itemsize:
        return values
    flat, held = values.reshape(-1), np.empty(values.size, carrier)
    for part in spans(values.size, CHUNK):
        if (bad := unfit(flat[part], dtype)).any():
            position = part.start + int(bad.argmax())
            index = ", ".join(map(str, np.unravel_index(position, values.shape or (1,))))
            reach = f". Its largest number is {largest(dtype):g}" if abs(flat[position]) > largest(dtype) else ""
            message = f"'{name}' is {dtype}, which cannot hold {flat[position]!s}, given for {name}[{index}]"
            raise error("input", message + reach, site)
        held[part] = round_to(flat[part], dtype)
    return held.reshape(values.shape)


def tensor_rng(seed: int, name: str) -> "np.random.Generator":
    """Each tensor has its own stream of numbers, so adding a tensor leaves the others as they were."""
    return np.random.default_rng([seed, *name.encode(errors="replace")])


def random_values(rng: "np.random.Generator", shape: tuple[int, ...], dtype: DType) -> np.ndarray:
    """Standard normal floats, or integers spread evenly over at most the range of a byte."""
    size = prod(shape)
    if not dtype.is_float:
        high = min(int(largest(dtype)), 255 if dtype.name == "uint8" else 127)
        low = 0 if dtype.name.startswith(("uint", "bit")) else -high - 1
        return rng.integers(low, high, shape, "int8" if dtype.name == "int4" else dtype.codes, endpoint=True)
    if dtype is TYPES["e8m0"]:
        return np.exp2(rng.integers(-2, 3, shape), dtype=np.float32)
    if dtype.bits == 32 or size <= _TABLE:
        return round_to(rng.standard_normal(shape, np.float32), dtype)
    # A narrow type has few values, so drawing from a table of them loses nothing and is several times quicker.
    table = random_values(rng, (_TABLE,), dtype)
    values = np.empty(size, table.dtype)
    for part in spans(size, CHUNK):
        table.take(rng.integers(0, _TABLE, part.stop - part.start, np.uint16), out=values[part], mode="wrap")
    return values.reshape(shape)


@dataclass(frozen=True)
class Binding:
    """A kernel's tensor as a run's tensor `name`, reshaped to `shape` and with its axes then put in order `axes`."""

    name: str
    shape: tuple[int, ...]
    axes: tuple[int, ...]

    def view(self, tensor: Tensor) -> View:
        view = tensor.view.reshape(self.shape)
        return view if self.axes == tuple(sorted(self.axes)) else view.transpose(*self.axes)

    def to_kernel(self, values: np.ndarray) -> np.ndarray:
        return values.reshape(self.shape).transpose(self.axes)

    def from_kernel(self, values: np.ndarray) -> np.ndarray:
        return values.transpose(np.argsort(self.axes))


@dataclass
class RunTensor:
    """A tensor of the run. `operand` and `binding` are those of whoever named it first, and say what it starts as."""

    shape: tuple[int, ...]
    operand: Operand
    binding: Binding
    site: Site
    role: str
    layout: str
    given: np.ndarray | None = None
    rounded: bool = False
    """Whether the values that the user gave had to be rounded."""
    is_weight: bool = False
    """Whether any step declares it a weight."""
    is_declared: bool = False
    """Whether the chain's own `tensors` give its layout, which then holds."""

    @property
    def is_output(self) -> bool:
        return self.role == "output" and self.operand.role != "workspace"

    @property
    def on_chip(self) -> bool:
        return not (isinstance(self.operand, Input) and self.operand.host_only)

    @property
    def spec(self) -> ArraySpec:
        return ArraySpec(self.shape, self.operand.dtype.name)

    def tensor(self) -> Tensor:
        operand = self.operand
        role = operand.role if operand.initial is None else "input"  # to the checks, an input is what starts written
        tensor = Tensor(self.binding.name, "gm", self.shape, operand.dtype, self.layout, 0, role, self.site)
        tensor.is_weight = self.is_weight
        return tensor


def spec_through(bind: Bind, spec: ArraySpec, site: Site) -> ArraySpec:
    """What a kernel sees of existing values through a binding."""
    shape = bind.shape or spec.shape
    return ArraySpec(tuple(shape[axis] for axis in _axes(bind, len(shape), site)), spec.dtype)


def share(tensors: dict[str, RunTensor], local: str, operand: Operand, bind: Bind, site: Site) -> Binding:
    """Bind a kernel's tensor to one of the run's `tensors`, which is added if it is new."""
    axes = _axes(bind, len(operand.shape), site)
    binding = Binding(bind.tensor, tuple(operand.shape[axis] for axis in np.argsort(axes)), axes)
    if bind.shape and bind.shape != binding.shape:
        seen = [bind.shape[axis] for axis in _axes(bind, len(bind.shape), site)]
        raise error("input", f"'{local}' has shape {list(operand.shape)}, but its binding gives {seen}", site)
    first, layout = tensors.get(bind.tensor), operand.layout
    reshaped = bind.axes or (first and first.shape != binding.shape)
    if reshaped or bind.shape or (first and first.layout != layout):  # then the chain says how it is stored
        layout = layout.replace("interleaved", "row")
        if first and first.layout == "interleaved" and not first.is_declared:
            first.layout = "row"
    if layout != "row" and reshaped:
        raise error("input", f"'{local}' is stored as {layout}; only a row layout can be reshaped", site)
    if first is None:
        first = tensors[bind.tensor] = RunTensor(binding.shape, operand, binding, site, operand.role, layout)
        first.is_weight = operand.weight
        return binding
    wanted, held = _storage(operand, layout), _storage(first.operand, first.layout)
    if prod(first.shape) != prod(binding.shape) or held != wanted:
        wanted, held = f"{list(operand.shape)} {wanted}", f"{list(first.shape)} {held}"
        raise error("input", f"'{local}' is {wanted}, but '{bind.tensor}' is {held} at {first.site}", site)
    host_only = isinstance(operand, Input) and operand.host_only
    if isinstance(operand, Prepared) or host_only == first.on_chip:
        message = f"'{local}' cannot be '{bind.tensor}': one is prepared on the host before the run, and one is in GM"
        raise error("input", message, site)
    if operand.initial is not None:
        message = f"'{local}' needs its own initial values, so it cannot be '{bind.tensor}', in use since {first.site}"
        raise error("input", message, site)
    if operand.role != "input":
        first.role = "output"
    first.is_weight |= operand.weight
    return binding


def _storage(operand: Operand, layout: str) -> str:
    return operand.dtype.name + ("" if layout == "row" else f" in {layout} layout")


def _axes(bind: Bind, rank: int, site: Site) -> tuple[int, ...]:
    if bind.axes is None:
        return tuple(range(rank))
    if sorted(bind.axes) != list(range(rank)):
        raise error("input", f"axes must put the numbers 0 to {rank - 1} in some order, but is {bind.axes}", site)
    return tuple(bind.axes)


class LazyArrays(Mapping[str, np.ndarray]):
    """Arrays by name, each made when it is first read. With `keep`, only so many recent ones are held."""

    def __init__(self, names: Collection[str], make: Callable[[str], np.ndarray], keep: int | None = None) -> None:
        self._names, self._make = names, lru_cache(keep)(make)

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._names:
            raise KeyError(name)
        return self._make(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __reduce__(self) -> tuple[type, tuple[dict[str, np.ndarray]]]:
        """A Result can then be cached, or returned by another process."""
        return dict, (dict(self),)

    def __repr__(self) -> str:
        return f"<arrays {', '.join(self._names)}>"


class Host:
    """Makes each tensor's first values on demand. Random ones are drawn afresh from the seed."""

    def __init__(
        self, shared: dict[str, RunTensor], steps: list[tuple[Job, dict[str, Binding], Site]], seed: int
    ) -> None:
        self._shared, self._steps, self._seed = shared, steps, seed
        self._kept: dict[str, np.ndarray] = {}
        defaults = []
        if any(tensor.given is not None for tensor in shared.values()):
            for name, tensor in shared.items():
                if tensor.given is None and isinstance(tensor.operand, Input) and tensor.operand.default is not None:
                    tensor.given = self._fit(name, tensor.operand.default, broadcast=True)
                    defaults.append(f"{name} = {tensor.operand.default}")
        self.notes = [f"not given, so {listed(defaults, 4)}"] if defaults else []

    @property
    def random_inputs(self) -> list[str]:
        return [name for name, each in self._shared.items() if isinstance(each.operand, Input) and each.given is None]

    def has_values(self, name: str) -> bool:
        if name not in self._shared:  # a compiler's own workspace
            return False
        operand = self._shared[name].operand
        return operand.role == "input" or operand.initial is not None

    def values(self, name: str) -> np.ndarray:
        """What a tensor holds when the run starts."""
        shared = self._shared[name]
        operand = shared.operand
        if shared.given is not None:
            return shared.given
        if isinstance(operand, Prepared) and name not in self._kept:
            self._prepare(name)
        if name in self._kept:
            return self._kept[name]
        if not isinstance(operand, Input):
            if operand.initial is None:
                raise error("input", f"'{name}' has no values until a kernel has written it", shared.site)
            return self._fit(name, operand.initial, broadcast=True)
        rng = tensor_rng(self._seed, name)
        if operand.random is None:
            return random_values(rng, shared.shape, operand.dtype)
        with guarded(shared.site):
            drawn = np.asarray(operand.random(rng, operand.shape))
        if drawn.dtype.kind in "iuf":  # nobody chose these very numbers, so they are brought within the type
            held = decode(encode(drawn, operand.dtype, saturate=True), operand.dtype)
            drawn = held if np.isfinite(drawn).all() else np.where(np.isfinite(drawn), held, drawn)
        return self._fit(name, drawn)

    def _prepare(self, name: str) -> None:
        job, bindings, site = next(step for step in self._steps if self._shared[name].binding in step[1].values())
        assert job.prepare
        inputs = [local for local, operand in job.tensors.items() if isinstance(operand, Input)]
        made = job.prepare(
            LazyArrays(inputs, lambda local: bindings[local].to_kernel(self.values(bindings[local].name)))
        )
        for local, operand in job.tensors.items():
            if isinstance(operand, Prepared):
                if local not in made:
                    raise error("input", f"the prepare hook of {job.name} gives no '{local}'", site)
                self._kept[bindings[local].name] = self._fit(bindings[local].name, made[local])

    def _fit(self, name: str, values: ArrayLike, broadcast: bool = False) -> np.ndarray:
        """Values that a kernel's own code made, in the type and shape of the run's tensor."""
        shared = self._shared[name]
        shape, array = shared.operand.shape, np.asarray(values)
        if array.dtype.kind not in "biuf" or (array.shape != shape and not (broadcast and array.size == 1)):
            message = f"'{name}' needs numbers of shape {list(shape)}, not {array.dtype} of shape {list(array.shape)}"
            raise error("input", message, shared.site)
        array = np.broadcast_to(rounded(name, array, shared.operand.dtype, shared.site), shape)
        return shared.binding.from_kernel(array).reshape(shared.shape)
