"""The tensors in global memory that a launch declares, and what it expects of them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from operator import index
from typing import Annotated, ClassVar, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from pydantic import BeforeValidator, Field

from npusim.dtypes import as_dtype, type_name
from npusim.errors import NpusimError, error, suggest
from npusim.files.schema import Count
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

Random = Callable[["np.random.Generator", tuple[int, ...]], ArrayLike]


class Operand:
    """What every declared tensor has. `layout` says how GM stores it; arrays on the host are always plain.

    `weight` marks weights and KV caches. Under `l2: running` they come from HBM, and other inputs start in L2.
    """

    role: ClassVar[Literal["input", "output", "workspace"]]
    initial: ArrayLike | None = None

    def __init__(self, shape: int | Iterable[int], dtype: object, layout: str = "row", *, weight: bool = False) -> None:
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
        self.weight = weight

    def __repr__(self) -> str:
        return f"{type(self).__name__}({list(self.shape)}, {self.dtype})"


class Input(Operand):
    """A tensor that the run file gives, or that is random.

    `random(rng, shape)` replaces the default, which is standard normal for floats and uniform for integers.
    Once the run file gives any input, one that it leaves out is `default`, if that is set: 1 suits a gain.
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
        default: ArrayLike | None = None,
        optional: bool = False,
        broadcast: bool = False,
        host_only: bool = False,
        weight: bool = False,
    ) -> None:
        super().__init__(shape, dtype, layout, weight=weight)
        self.random = random
        self.default = default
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
        weight: bool = False,
    ) -> None:
        super().__init__(shape, dtype, layout, weight=weight)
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


class ArraySpec(NamedTuple):
    """The shape and type of values that already exist, as the `infer` hook sees them."""

    shape: tuple[int, ...]
    dtype: str

    @property
    def size(self) -> int:
        return int(np.prod(self.shape))

    @property
    def ndim(self) -> int:
        return len(self.shape)
