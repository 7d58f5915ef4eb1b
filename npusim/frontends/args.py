"""The run-file keys that front ends share, and the one reader of `args`."""

import re
from collections.abc import Collection, Iterator, Mapping
from os import PathLike, fspath
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, PositiveFloat, WithJsonSchema, model_validator

from npusim.dtypes import DType, as_dtype
from npusim.errors import Site, error
from npusim.files.documents import Locate
from npusim.files.schema import Count, Model, Size, validate
from npusim.lang.operands import Input, Operand, Output, Shape, TypeName, Workspace

Values = Annotated[Any, WithJsonSchema({"type": ["string", "array"]})]
"""The path of a `.npy` file, or the values themselves."""
Cores = Annotated[Count | None, Field(description="Cube cores if the kernel uses the Cube, else vector cores")]
Params = Annotated[dict[str, Any] | None, Field(description="The kernel's parameters")]
Args = Annotated[list[Any] | None, Field(description="The arguments of the kernel's function, in order")]


class CommonKeys(Model):
    """What every front end takes."""

    sync: Literal["auto", "manual"] | None = Field(None, description="By default, manual if the program has flags")


class KernelKeys(CommonKeys):
    """What every front end takes that runs a function."""

    kernel: Annotated[Any, WithJsonSchema({"type": "string"})] = Field(
        None, description="A built-in kernel, or file:function"
    )


def split_kernel(kernel: object) -> tuple[str, str]:
    """The two parts of `file:function`. Either is empty if it is not there."""
    text = fspath(kernel).strip() if isinstance(kernel, str | PathLike) else ""
    match = re.fullmatch(r"(.*\.\w+)\s*:\s*([^/\\]*)", text)
    return (match[1], match[2]) if match else (text, "")


class TensorEntry(Model):
    """A tensor as a run file declares it."""

    space: Literal["gm", "l1", "l0a", "l0b", "l0c", "ub", "bt", "fb"] = "gm"
    shape: Shape
    dtype: TypeName
    layout: Literal["row", "col", "interleaved", "nz", "zz", "zn", "nn"] | None = Field(
        None, description="By default, the one that is usual in its space"
    )
    addr: Size | None = Field(None, description="In bytes, on chip; by default, the next free address")
    init: Literal["random", "zeros", "none", "workspace"] | None = Field(
        None, description="What a GM tensor starts with. With none it is an output, and a workspace is scratch space"
    )
    may_alias: bool | Literal["exact"] = Field(False, description="Whether it lies over other tensors on purpose")
    scale: PositiveFloat | None = Field(None, description="The standard deviation of random floats; by default 1")
    weight: bool = Field(False, description="A weight or a KV cache, which `l2: running` leaves in HBM")

    @model_validator(mode="after")
    def _keys_suit_the_space(self) -> "TensorEntry":
        if self.space == "gm" and self.addr:
            raise ValueError("addr places a tensor on chip; tensors in GM never overlap, and take none")
        if self.space != "gm" and self.init in ("random", "zeros"):
            raise ValueError(f"only a tensor in GM can have init: {self.init}; fill or copy into one on chip")
        if self.scale and not (self.init == "random" and as_dtype(self.dtype).is_float):
            raise ValueError("scale applies to a float tensor with init: random")
        return self

    def _scaled_normal(self, rng: "np.random.Generator", shape: tuple[int, ...]) -> np.ndarray:
        return rng.standard_normal(shape, np.float32) * np.float32(self.scale)

    def operand(self, given: bool = False) -> Operand:
        """The GM tensor that this declares. `given` says that the run file has values for it."""
        layout = self.layout or "row"
        if given or self.init == "random":
            random = self._scaled_normal if self.scale else None
            return Input(self.shape, self.dtype, layout, random=random, weight=self.weight)
        if self.init == "workspace":
            return Workspace(self.shape, self.dtype, layout)
        return Output(self.shape, self.dtype, layout, initial=0 if self.init == "zeros" else None, weight=self.weight)


class TensorArgument(Model):
    """A tensor under `args`. What is left out follows from its file, or from the kernel."""

    name: str
    file: Values = None
    shape: Shape | None = None
    dtype: TypeName | None = None
    init: Literal["random", "zeros", "none"] | None = Field(default=None, description="What it holds without a file")
    weight: bool = Field(default=False, description="A weight or a KV cache, which `l2: running` leaves in HBM")

    def require_type(self, dtype: DType, parameter: str, site: Site) -> None:
        if self.dtype and as_dtype(self.dtype) is not dtype:
            raise error("input", f"'{self.name}' is given as {self.dtype}, but {parameter} points to {dtype}", site)

    def operand(
        self, shape: tuple[int, ...], dtype: DType, has_values: bool, filled: bool = True, is_output: bool = False
    ) -> Operand:
        """The GM tensor that this declares. Without values or `init` the trace decides its role: see `Undeclared`."""
        if has_values or self.init == "random":
            return Input(shape, dtype, weight=self.weight)
        if self.init:
            return Output(shape, dtype, initial=0 if self.init == "zeros" else None, weight=self.weight)
        return Undeclared(shape, dtype, filled, is_output, self.weight)


class Undeclared(Input):
    """A tensor that counts as a random input until its launch has been traced.

    As an output it must be `filled` whole. With `is_output` it is one even if the code that writes it never runs.
    With `size_guessed`, a part that stays unwritten is only suspect.
    """

    size_guessed = False

    def __init__(self, shape: tuple[int, ...], dtype: DType, filled: bool, is_output: bool, weight: bool) -> None:
        super().__init__(shape, dtype, weight=weight)
        self.filled, self.is_output = filled, is_output

    def resolve(self, uses: Collection[str]) -> Operand:
        """`uses` holds what its launch does with it, of "read", "write" and "accumulate"."""
        if "accumulate" in uses:
            return Output(self.shape, self.dtype, initial=0)
        is_output = "read" not in uses and (self.is_output or "write" in uses)
        return (Output if is_output else Input)(self.shape, self.dtype)


class Reserved(Workspace):
    """Scratch space that the vendor's runtime would supply. It is no part of the result."""


def tensors_in(entry: Any, *key: str | int) -> Iterator[tuple[tuple[str | int, ...], TensorArgument]]:
    """The tensors of what `read_args` gives, which may stand in lists, with their keys."""
    if isinstance(entry, TensorArgument):
        yield key, entry
    elif isinstance(entry, list | dict):
        for at, item in entry.items() if isinstance(entry, dict) else enumerate(entry):
            yield from tensors_in(item, *key, at)


def read_args(entries: list[Any], named: Mapping[str, Any], where: Locate) -> tuple[list[Any], dict[str, Any]]:
    """The entries of `args` and of `params`, each tensor as a TensorArgument. The rest are the front end's to check."""
    names: set[str] = set()

    def read(entry: Any, *key: str | int) -> Any:
        if isinstance(entry, Mapping) and not entry.keys().isdisjoint(TensorArgument.model_fields):
            entry = validate(TensorArgument, entry, where, key)
            if entry.name in names:
                raise error("input", f"two arguments are named '{entry.name}'", where(*key))
            names.add(entry.name)
        elif isinstance(entry, list):
            entry = [read(item, *key, at) for at, item in enumerate(entry)]
        return entry

    args = [read(entry, "args", position) for position, entry in enumerate(entries)]
    return args, {name: read(entry, "params", name) for name, entry in named.items()}
