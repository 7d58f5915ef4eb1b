"""An entry under a run file's `tensors`."""

from typing import Literal

import numpy as np
from pydantic import Field, PositiveFloat, model_validator

from npusim.dtypes import as_dtype
from npusim.files.schema import Model, Size
from npusim.lang.operands import Input, Operand, Output, Shape, TypeName, Workspace


class TensorEntry(Model):
    """A tensor as a run file declares it."""

    space: Literal["gm", "l1", "l0a", "l0b", "l0c", "ub", "bt", "fb"] = "gm"
    shape: Shape
    dtype: TypeName
    layout: Literal["row", "col", "nz", "zz", "zn", "nn"] | None = Field(
        None, description="By default, the one that is usual in its space"
    )
    addr: Size | None = Field(None, description="In bytes, on chip; by default, the next free address")
    init: Literal["random", "zeros", "none", "workspace"] | None = Field(
        None, description="What a GM tensor starts with. With none it is an output, and a workspace is scratch space"
    )
    may_alias: bool = Field(False, description="Whether it lies over other on-chip tensors on purpose")
    scale: PositiveFloat | None = Field(None, description="The standard deviation of random floats; by default 1")

    @model_validator(mode="after")
    def _keys_suit_the_space(self) -> "TensorEntry":
        if self.space == "gm" and self.addr:
            raise ValueError("addr places a tensor on chip; tensors in GM never overlap, and take none")
        if self.space != "gm" and self.init in ("random", "zeros"):
            raise ValueError(f"only a tensor in GM can have init: {self.init}; fill or copy into one on chip")
        if self.scale and not (self.init == "random" and as_dtype(self.dtype).is_float):
            raise ValueError("scale applies to a float tensor with init: random")
        return self

    def _scaled_normal(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        return rng.standard_normal(shape, np.float32) * np.float32(self.scale)

    def operand(self, given: bool = False) -> Operand:
        """The GM tensor that this declares. `given` says that the run file has values for it."""
        layout = self.layout or "row"
        if given or self.init == "random":
            return Input(self.shape, self.dtype, layout, random=self._scaled_normal if self.scale else None)
        if self.init == "workspace":
            return Workspace(self.shape, self.dtype, layout)
        return Output(self.shape, self.dtype, layout, initial=0 if self.init == "zeros" else None)
