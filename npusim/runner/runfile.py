"""The keys of a run file."""

import re
from os import PathLike, fspath
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, GetPydanticSchema, NonNegativeFloat, NonNegativeInt, WithJsonSchema

from npusim.files.schema import Count, Model, Size
from npusim.hardware import DEFAULT_PRESET
from npusim.lang.operands import Shape, TypeName
from npusim.lang.tensor_entry import TensorEntry
from npusim.lang.trace import MAX_INSTRUCTIONS

Values = Annotated[Any, WithJsonSchema({"type": ["string", "array"]})]
"""The path of a `.npy` file, or the values themselves."""


def split_pto(kernel: object) -> tuple[str, str | None] | None:
    """The path and the function of `file.pto` or `file.pto:function`, or None for anything else."""
    text = fspath(kernel).strip() if isinstance(kernel, str | PathLike) else ""
    match = re.fullmatch(r"(.*\.pto)(?:\s*:\s*@?([\w.$]+))?", text, re.IGNORECASE)
    return (match[1], match[2]) if match else None


def _short_form(key: str) -> BeforeValidator:
    """Lets a mapping be written as the value of its one required key."""
    return BeforeValidator(lambda v: v if isinstance(v, dict) else {key: v})


# With a model in `json_schema_input_type`, some releases of pydantic lose its definition.
_OR_TEXT = GetPydanticSchema(
    get_pydantic_json_schema=lambda schema, describe: {"anyOf": [{"type": "string"}, describe(schema)]}
)


class Limits(Model):
    """A run that is estimated to pass one of these is refused."""

    instructions: Count = MAX_INSTRUCTIONS
    memory: Size = 8 * 2**30


class Expected(Model):
    """Values to check an output against. Without tolerances, those of the kernel's reference apply."""

    file: Values
    atol: NonNegativeFloat | None = None
    rtol: NonNegativeFloat | None = None


class Bind(Model):
    """A tensor that steps share. The kernel sees it reshaped to `shape`, with its axes then put in the order `axes`."""

    tensor: str
    shape: Shape | None = None
    axes: list[NonNegativeInt] | None = None


class TensorArgument(Model):
    """A tensor argument of a `.pto` function. What is left out follows from its file, or from the kernel."""

    name: str
    file: Values = None
    shape: Shape | None = None
    dtype: TypeName | None = None
    init: Literal["random", "zeros", "none"] | None = Field(default=None, description="What it holds without a file")


class LaunchKeys(Model):
    """What describes one launch."""

    kernel: Annotated[Any, WithJsonSchema({"type": "string"})] = Field(
        None, description="A built-in kernel, file.py:function or file.pto"
    )
    params: dict[str, Any] | None = Field(None, description="The kernel's parameters")
    cores: Count | None = Field(None, description="Cube cores if the kernel uses the Cube, else vector cores")
    sync: Literal["auto", "manual"] | None = Field(None, description="auto replaces hand-placed flags within a core")
    tensors: dict[str, TensorEntry] | None = None
    streams: dict[str, Any] | None = Field(None, description="Instructions for each core, in place of a kernel")
    args: list[Any] | None = Field(None, description="The arguments of a .pto function, in order")


class StepKeys(LaunchKeys):
    """One launch of a chain."""

    name: str | None = Field(None, description="By default, the kernel's")
    bind: dict[str, Annotated[Bind, _short_form("tensor"), _OR_TEXT]] | None = None


class RunFile(LaunchKeys):
    """A run: one launch, or a chain of `steps` that share GM and L2."""

    format_version: Literal[1] = 1
    hardware: Annotated[Any, WithJsonSchema({"type": ["string", "object"]})] = Field(
        DEFAULT_PRESET, description="A preset, the path of a hardware file, or {base: preset, key: value}"
    )
    steps: list[StepKeys] | None = Field(None, min_length=1)
    l2: Literal["cold", "warm"] = Field("cold", description="warm is a second launch over the same buffers")
    inputs: dict[str, Values] | None = Field(None, description="Inputs that are not given are random")
    expect: dict[str, Annotated[Expected, _short_form("file"), _OR_TEXT]] | None = None
    seed: NonNegativeInt = 0
    limits: Limits = Field(default_factory=Limits)
