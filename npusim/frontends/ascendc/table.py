"""The table of Ascend C's calls, their operands, and the choice among a call's forms."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar

from npusim.dtypes import BLOCK, DType, as_dtype
from npusim.errors import NpusimError, error, suggest
from npusim.frontends.ascendc.declarations import C_TYPES, SECOND_CONSTRUCTORS, STRUCTS
from npusim.isa.views import Tensor, View

Handler = TypeVar("Handler", bound=Callable[..., Any])
Params = SimpleNamespace
"""A parameter struct, by its fields' names."""


class Operand(NamedTuple):
    """A LocalTensor or a GlobalTensor: a place in a tensor. `size` is the elements that it says it has."""

    tensor: Tensor
    offset: int
    dtype: DType
    size: int
    bypass: bool = False
    shape: tuple[int, ...] = ()
    """What SetShapeInfo gave it, and then the same without padding."""
    true_shape: tuple[int, ...] = ()

    @property
    def space(self) -> str:
        return self.tensor.space

    @property
    def address(self) -> int:
        return self.tensor.addr + self.offset

    @property
    def room(self) -> int:
        """The elements from here to the end of the tensor."""
        return (self.tensor.nbytes - self.offset) * 8 // self.dtype.bits

    def view(self, shape: Sequence[int], strides: Sequence[int], layout: str = "nd") -> View:
        return self.tensor.window(self.offset, tuple(shape), tuple(strides), self.dtype, layout)

    def flat(self, count: int) -> View:
        return self.view((count,), (1,))

    def rows(self, count: int, width: int, pitch: int | None = None) -> View:
        return self.view((count, width), (width if pitch is None else pitch, 1))

    def past(self, elements: int = 0, blocks: int = 0) -> "Operand":
        moved = elements * self.dtype.bits // 8 + blocks * BLOCK
        return self._replace(offset=self.offset + moved, size=self.size - moved * 8 // self.dtype.bits)

    def starts_within(self, other: "Operand", count: int) -> bool:
        return 0 <= self.address - other.address < other.dtype.nbytes(count)

    def of(self, dtype: object) -> "Operand":
        new = as_dtype(dtype)
        return self._replace(dtype=new, size=self.size * self.dtype.bits // new.bits)


class Form(NamedTuple):
    """One overload. A `live` one is run each time; the instructions of any other are kept, and repeated."""

    kinds: tuple[str, ...]
    handler: Callable[..., Any]
    live: bool


CALLS: dict[str, list[Form]] = defaultdict(list)


def call(names: str, *signatures: str, live: bool = False) -> Callable[[Handler], Handler]:
    """Register a handler, which takes the running kernel and then the arguments. What it returns is the reply.

    A kind is `L` or `G` (a local or global tensor), `X` (either), `B` (a local tensor of bytes), `n` (a number), an
    integer type such as `u32`, `list`, `mask`, `any`, or a struct. With `?` it may be left out, and is then None.
    """

    def register(handler: Handler) -> Handler:
        for name in names.split():
            CALLS[name] += [Form(tuple(each.split()), handler, live) for each in signatures or [""]]
        return handler

    return register


_MISFIT = object()
_LARGEST = {
    "DataCopyParams": {"blockCount": 4095},
    "DataCopyExtParams": {"blockCount": 4095, "blockLen": 2**21 - 1},
    "Nd2NzParams": {"ndNum": 4095, "nValue": 16384, "dstNzC0Stride": 16384, "dstNzNStride": 16384},
    "LoadData3DParamsV2": {"l1H": 32767, "l1W": 32767, "strideW": 63, "strideH": 63},
}
"""The fields that are narrower in the instruction than in their struct."""


def _fit(kind: str, value: Any) -> Any:
    if isinstance(value, Operand):
        is_local = value.space != "gm"
        fits = {"L": is_local, "G": not is_local, "B": is_local and value.dtype.name == "uint8", "X": True, "any": True}
        return value if fits.get(kind) else _MISFIT
    if isinstance(value, int | float):
        return _wrapped(kind, value) if kind in (*C_TYPES, "n", "mask", "any") else _MISFIT
    if isinstance(value, list) and kind in STRUCTS:
        if len(value) == len(names := SECOND_CONSTRUCTORS.get(kind, ())):
            return Params(**vars(as_struct(kind, [])) | dict(zip(names, value, strict=True)))
        return as_struct(kind, value) if len(value) <= STRUCTS[kind].taken else _MISFIT
    if isinstance(value, list) and kind in ("list", "mask"):
        return value
    return value if kind == "any" or kind == getattr(value, "struct", None) else _MISFIT


def _wrapped(kind: str, value: Any) -> Any:
    """A number as C converts it to a parameter's type."""
    if kind not in C_TYPES or not isinstance(value, int | float):
        return value
    size = 1 << int(kind[1:])
    low = -size // 2 if kind[0] == "i" else 0
    return (int(value) - low) % size + low


def as_struct(name: str, values: list[Any]) -> Params:
    fields = STRUCTS[name].fields
    given = [*values, *([0] * each.length or each.default for each in fields[len(values) :])]
    return Params(
        struct=name, **{each.name: _wrapped(each.kind, value) for each, value in zip(fields, given, strict=True)}
    )


def _match(kinds: Sequence[str], args: Sequence[Any]) -> list[Any] | None:
    if not kinds or kinds[0] == "...":
        return list(args) if kinds or not args else None
    first = _fit(kinds[0].removesuffix("?"), args[0]) if args else _MISFIT
    if first is not _MISFIT and (rest := _match(kinds[1:], args[1:])) is not None:
        return [first, *rest]
    if kinds[0].endswith("?") and (rest := _match(kinds[1:], args)) is not None:
        return [None, *rest]
    return None


def choose(name: str, args: Sequence[Any]) -> tuple[Form, list[Any]]:
    """The first form that takes these arguments, and the arguments as it takes them."""
    for form in CALLS.get(name, ()):
        if (taken := _match(form.kinds, args)) is not None:
            for each in taken:
                _require_in_range(each)
            return form, taken
    if name in CALLS:
        raise lacks(f"{name}({', '.join(map(_describe, args))})")
    advice = suggest(name, CALLS)
    raise error("unsupported", f"npusim lacks the Ascend C call {name}" + f". {advice}" * advice.startswith("Did"))


def _require_in_range(value: Any) -> None:
    for field, largest in _LARGEST.get(getattr(value, "struct", ""), {}).items():
        if (given := getattr(value, field)) > largest:
            raise error("bounds", f"the {field} of {value.struct} is {given:,}, but the chip takes at most {largest:,}")


def _describe(value: Any) -> str:
    if isinstance(value, Operand):
        return f"{value.space.upper()} tensor of {value.dtype}"
    return f"list of {len(value)}" if isinstance(value, list) else getattr(value, "struct", "number")


def lacks(what: str) -> NpusimError:
    return error("unsupported", f"npusim lacks this form of an Ascend C call: {what}")
