"""The names that a hardware file may use. They are plain strings to a type checker, and a fixed choice to pydantic."""

from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import BeforeValidator

from npusim.dtypes import BLOCK_SCALED, TYPES, type_name
from npusim.errors import InputError

PATHS = (
    *("gm_to_l1", "gm_to_l0a", "gm_to_l0b", "gm_to_ub"),
    *("l1_to_l0a", "l1_to_l0b", "l1_to_bt", "l1_to_fb", "l1_to_ub", "l1_to_gm"),
    *("l0c_to_gm", "l0c_to_l1", "l0c_to_ub"),
    *("ub_to_gm", "ub_to_l1", "ub_to_ub"),
)
VECTOR_OPS = (
    *("add", "sub", "mul", "div", "max", "min", "and", "or", "not", "shl", "shr", "fma", "axpy"),
    *("abs", "relu", "exp", "ln", "sqrt", "rsqrt", "reciprocal"),
    *("cast", "compare", "select", "fill", "copy", "broadcast", "transpose", "gather", "iota"),
    *("reduce_sum", "reduce_max", "reduce_min", "block_sum", "block_max", "block_min"),
)


def proper_name(name: object) -> object:
    """A name in lower case, with NumPy's spelling of a type replaced by ours."""
    if not isinstance(name, str):
        return name
    name = name.strip().lower()
    if name.startswith(("float", "bfloat", "half")):
        with suppress(InputError):
            return type_name(name)
    return name


if TYPE_CHECKING:
    PathName = str
    OpName = str
    TypeName = str
    TypeNameOrAny = str
else:
    PathName = Literal[PATHS]
    OpName = Literal[VECTOR_OPS]
    TypeName = Annotated[Literal[(*TYPES, *BLOCK_SCALED)], BeforeValidator(proper_name)]
    TypeNameOrAny = Annotated[Literal[(*TYPES, "any")], BeforeValidator(proper_name)]
