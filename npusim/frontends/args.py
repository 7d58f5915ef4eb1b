"""The run-file keys that front ends share, and the one reader of `args`."""

import re
from collections.abc import Iterable, Mapping
from os import PathLike, fspath
from typing import Annotated, Any, Literal

from pydantic import Field, WithJsonSchema

from npusim.dtypes import DType, as_dtype
from npusim.errors import Site, error
from npusim.files.documents import Locate
from npusim.files.schema import Count, Model, validate
from npusim.lang.operands import Input, Operand, Output, Shape, TypeName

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


class TensorArgument(Model):
    """A tensor under `args`. What is left out follows from its file, or from the kernel."""

    name: str
    file: Values = None
    shape: Shape | None = None
    dtype: TypeName | None = None
    init: Literal["random", "zeros", "none"] | None = Field(default=None, description="What it holds without a file")

    def require_type(self, dtype: DType, parameter: str, site: Site) -> None:
        if self.dtype and as_dtype(self.dtype) is not dtype:
            raise error("input", f"'{self.name}' is given as {self.dtype}, but {parameter} points to {dtype}", site)

    def operand(self, shape: tuple[int, ...], dtype: DType, has_values: bool) -> Operand:
        """The GM tensor that this declares. Without values or `init`, the trace decides its role."""
        if has_values or self.init == "random":
            return Input(shape, dtype)
        if self.init:
            return Output(shape, dtype, initial=0 if self.init == "zeros" else None)
        return Undeclared(shape, dtype)


class Undeclared(Input):
    """A tensor that is a random input until the first launch that uses it has been traced."""

    def resolve(self, uses: Iterable[str]) -> Operand:
        """`uses` says what the launch's instructions do with it: "read", "write" or "accumulate"."""
        found = set(uses)
        if "accumulate" in found:
            return Output(self.shape, self.dtype, initial=0)
        return (Output if found == {"write"} else Input)(self.shape, self.dtype)


def read_args(entries: list[Any], where: Locate) -> list[Any]:
    """The entries of `args`, each tensor as a TensorArgument. The rest are the front end's to check, by their type."""
    args: list[Any] = []
    for position, entry in enumerate(entries):
        if isinstance(entry, Mapping) and not entry.keys().isdisjoint(TensorArgument.model_fields):
            entry = validate(TensorArgument, entry, where, ("args", position))
            if any(isinstance(other, TensorArgument) and other.name == entry.name for other in args):
                raise error("input", f"two arguments are named '{entry.name}'", where("args", position))
        args.append(entry)
    return args
