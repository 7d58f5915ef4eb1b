"""The tensors in global memory that a launch declares, and what it expects of them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from operator import index
from typing import Annotated, ClassVar, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from pydantic import BeforeValidator, Field, PositiveFloat, model_validator

from npusim.errors import NpusimError, error, suggest
from npusim.files.schema import Count, Model, Size
from npusim.isa.dtypes import as_dtype, type_name
from npusim.isa.layouts import LAYOUTS


def _type_name(spelling: object) -> str:
    try:
        return type_name(spelling)
    except NpusimError as refusal:
        raise ValueError(refusal.diagnostics[0].message) from None


TypeName = Annotated[str, BeforeValidator(_type_name)]
"""A parameter that names an element type. Any accepted spelling becomes the proper name."""

Shape = Annotated[
    tuple[Count, ...], BeforeValidator(lambda v: v if isinstance(v, list | tuple) else [v]), Field(min_length=1)
]
"""A parameter that lists positive extents. A single number is one axis."""

Random = Callable[[np.random.Generator, tuple[int, ...]], ArrayLike]


class Operand:
    """What every declared tensor has. `layout` says how GM stores it; arrays on the host are always plain."""

    role: ClassVar[Literal["input", "output", "workspace"]]
    initial: ArrayLike | None = None

    def __init__(self, shape: int | Iterable[int], dtype: object, layout: str = "row") -> None:
        try:
            self.shape = tuple(map(index, shape if isinstance(shape, Iterable) else [shape]))
        except TypeError:
            raise error("input", f"a shape is a whole number or a list of them, not {shape!r}") from None
        if not self.shape or min(self.shape) <= 0:
            raise error("input", f"every extent of a tensor must be positive, but its shape is {list(self.shape)}")
        if layout not in LAYOUTS:
            raise error("input", f"unknown layout '{layout}'. {suggest(layout, LAYOUTS)}")
        self.dtype = as_dtype(dtype)
        self.layout = layout

    def __repr__(self) -> str:
        return f"{type(self).__name__}({list(self.shape)}, {self.dtype})"


class Input(Operand):
    """A tensor that the run file gives, or that is random.

    `random(rng, shape)` replaces the default, which is standard normal for floats and uniform for integers.
    An `optional` input exists only if the run file gives it, and is None otherwise.
    A `broadcast` input may be given as one number, or with axes of extent 1. A vector lies along GM's contiguous axis.
    A `host_only` input never reaches the chip: the `prepare` hook turns it into tensors that do.
    """

    role = "input"

    def __init__(
        self,
        shape: int | Iterable[int],
        dtype: object,
        layout: str = "row",
        *,
        random: Random | None = None,
        optional: bool = False,
        broadcast: bool = False,
        host_only: bool = False,
    ) -> None:
        super().__init__(shape, dtype, layout)
        self.random = random
        self.optional = optional
        self.broadcast = broadcast
        self.host_only = host_only


class Prepared(Operand):
    """A tensor whose values the kernel's `prepare` hook computes on the host, at no cost in cycles."""

    role = "input"


class Output(Operand):
    """A tensor that the kernel writes. It is uninitialised unless `initial` gives a number or an array."""

    role: ClassVar[Literal["input", "output", "workspace"]] = "output"

    def __init__(
        self,
        shape: int | Iterable[int],
        dtype: object,
        layout: str = "row",
        *,
        initial: ArrayLike | None = None,
    ) -> None:
        super().__init__(shape, dtype, layout)
        self.initial = initial


class Workspace(Output):
    """Scratch space in GM, through which cores pass data to each other."""

    role = "workspace"


@dataclass(frozen=True)
class Expect:
    """What an output should hold: within `atol + rtol * |values|`. Either tolerance may be an array."""

    values: ArrayLike
    atol: ArrayLike = 0.0
    rtol: ArrayLike = 0.0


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


class Outline(NamedTuple):
    """The shape and type of values that already exist, as the `infer` hook sees them."""

    shape: tuple[int, ...]
    dtype: str

    @property
    def size(self) -> int:
        return int(np.prod(self.shape))

    @property
    def ndim(self) -> int:
        return len(self.shape)
