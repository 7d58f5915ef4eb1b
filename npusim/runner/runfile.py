"""The keys of a run file. Each front end adds the keys of its own launches."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, GetPydanticSchema, NonNegativeFloat, NonNegativeInt, WithJsonSchema

from npusim.errors import similar
from npusim.files.documents import Document
from npusim.files.schema import MAX_REPORTED, Count, Model, Size, sections_with, validate
from npusim.frontends.args import Values
from npusim.frontends.table import LaunchKeys
from npusim.hardware import DEFAULT_PRESET, Hardware
from npusim.kernels import KERNELS, builtin
from npusim.lang.budget import MAX_INSTRUCTIONS
from npusim.lang.operands import Shape
from npusim.timing.memory import CacheState

_CHIP_KEYS = {"base", *Hardware.model_fields} - {"name", "description"}  # those two would be meant of the run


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


class StepKeys(LaunchKeys):
    """One launch of a chain."""

    name: str | None = Field(None, description="By default, the kernel's")
    bind: dict[str, Annotated[Bind, _short_form("tensor"), _OR_TEXT]] | None = None


class ChainEntry(StepKeys):
    """A step, or a group of `steps`, and how often it runs."""

    repeat: Count = Field(1, description="Runs it so many times. In `bind`, {i} counts them from 0")
    steps: list[StepKeys] | None = Field(None, min_length=1, description="Steps that repeat together")


class RunFile(LaunchKeys):
    """A run: one launch, or a chain of `steps` that share GM and L2."""

    format_version: Literal[1] = 1
    hardware: Annotated[Any, WithJsonSchema({"type": ["string", "object"]})] = Field(
        DEFAULT_PRESET, description="A preset, the path of a hardware file, or {base: preset, key: value}"
    )
    steps: list[ChainEntry] | None = Field(None, min_length=1)
    l2: CacheState = Field("cold", description="warm: a second launch over the same buffers. running: within a model")
    inputs: dict[str, Values] | None = Field(None, description="Inputs that are not given are random")
    expect: dict[str, Annotated[Expected, _short_form("file"), _OR_TEXT]] | None = None
    seed: NonNegativeInt = 0
    limits: Limits = Field(default_factory=Limits)


def read_keys(document: Document) -> RunFile:
    """Validate a run file. A key at the top that belongs to the chip or to the kernel is told where it goes."""
    valid = RunFile.model_fields
    unknown = [key for key in map(str, document.data) if key not in valid][:MAX_REPORTED]
    runs_nothing = document.data.keys().isdisjoint(("kernel", "streams", "steps", "hardware"))
    if document.path and runs_nothing and any(_home(key, document).startswith("hardware.") for key in unknown):
        raise document.error(f"this is a hardware file. Name it in a run file, as 'hardware: {document.path.name}'")
    for key in unknown:
        if home := _home(key, document):
            raise document.error(f"unknown key '{key}'. Did you mean '{home}'?", key)
        if ".py" in str(document.data.get("kernel")) and not similar(key, RunFile.model_fields, 0.75):
            raise document.error(f"unknown key '{key}'. If it is a parameter of the kernel, write 'params.{key}'", key)
    return validate(RunFile, document.data, document.where)


def _home(key: str, document: Document) -> str:
    kernel, params = str(document.data.get("kernel")).strip().lower(), document.data.get("params")
    if (isinstance(params, dict) and key in params) or (kernel in KERNELS and key in builtin(kernel).parameters()):
        return f"params.{key}"
    if key.partition(".")[0] in _CHIP_KEYS:
        value = document.data[key]
        while isinstance(value, dict) and len(value) == 1:  # as --set buffers.l1 leaves it
            [(inner, value)] = value.items()
            key += f".{inner}"
        return f"hardware.{key}"
    homes = sections_with(Hardware, key)
    return f"hardware.{homes[0]}.{key}" if homes else ""
