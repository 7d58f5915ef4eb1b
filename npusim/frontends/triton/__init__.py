"""The front end for Triton kernels: `language` runs each program, and `compiler` lowers what it did."""

from typing import Annotated, Any, Literal

from pydantic import Field, WithJsonSchema

from npusim.frontends.args import Args, KernelKeys, Params

_AXIS = {"type": ["integer", "string"]}


class Keys(KernelKeys):
    grid: Annotated[Any, WithJsonSchema({"anyOf": [_AXIS, {"type": "array", "items": _AXIS}]})] = Field(
        None, description="A Triton kernel's programs, along up to three axes: numbers, or text such as cdiv(n, BLOCK)"
    )
    args: Args = None
    params: Params = None
    what_if: list[Literal["merged_grid", "float_compares"]] | None = Field(
        None, description="Time a Triton kernel as if it looped over its programs, or compared integers as floats"
    )
