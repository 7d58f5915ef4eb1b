"""Views as a stream file writes them: NumPy's notation such as `x[0, :64].T`, or a mapping of offset and strides."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, Literal

from pydantic import NonNegativeInt

from npusim.dtypes import DType, as_dtype, unpacked
from npusim.errors import NpusimError, error, suggest
from npusim.files.schema import Model, Size, describe, validate
from npusim.isa import layouts
from npusim.isa.views import View
from npusim.lang.operands import TypeName

_SIMPLE_NAME = re.compile(r"\w+(\.\w+)*")
_STEP = re.compile(r"\s*(?:\[([^\[\]]*)\]|\.(\w+)(?:\((.*?)\)\)?)?)\s*")
_NUMBER = re.compile(r"[-+]?\d{1,18}")
_METHODS = ("T", "reshape", "transpose", "reinterpret", "broadcast_to")


class StridedView(Model):
    """Any view of a tensor's bytes. `offset` is in bytes, and `strides` are in elements."""

    tensor: str
    offset: Size = 0
    shape: tuple[NonNegativeInt, ...]
    strides: tuple[NonNegativeInt, ...]
    dtype: TypeName | None = None
    layout: Literal["nd", "nz", "zz", "zn", "nn"] | None = None
    unpacked: bool | None = None


def read_view(written: object, tensors: Mapping[str, View]) -> View:
    """The view that an operand stands for. Nothing in it is evaluated as code."""
    if isinstance(written, Mapping):
        return _read_window(validate(StridedView, written, lambda *_: None), tensors)
    if not isinstance(written, str):
        raise error("input", f'expected a tensor, such as x or "x[0, :64]", but got {describe(written)}')
    text = written.strip()
    name = text if text in tensors else _leading_name(text, tensors)
    view, position = _tensor(name.strip(), tensors), len(name)
    while position < len(text):
        step = _STEP.match(text, position)
        if not step:
            hint = ". Inside braces, put quotes round an operand that holds a comma" * (
                text.count("[") > text.count("]")
            )
            raise error("input", f"cannot read {describe(text[position:])} in the operand {describe(text)}{hint}")
        view = _call(view, step[2], step[3]) if step[2] else view[_index(step[1])]
        position = step.end()
    return view


def _leading_name(text: str, names: Mapping[str, object]) -> str:
    """The name with which an operand starts. Since a name may hold dots, it is the longest one that is known."""
    name = text.partition("[")[0]
    while name.strip() not in names and "." in name:
        name = name.rpartition(".")[0]
    return name


def _tensor(name: str, tensors: Mapping[str, View]) -> View:
    if name not in tensors:
        advice = suggest(name, tensors) if tensors else "Declare it under 'tensors'."
        raise error("input", f"unknown tensor '{name}'. {advice}")
    return tensors[name]


def _read_window(window: StridedView, tensors: Mapping[str, View]) -> View:
    whole = _tensor(window.tensor, tensors)
    dtype = as_dtype(window.dtype or whole.dtype)
    if window.unpacked is not None:
        dtype = (unpacked if window.unpacked else as_dtype)(dtype.name)
    layout = window.layout or whole.layout
    if len(window.shape) != len(window.strides) or (layout != "nd" and len(window.shape) < 2):
        raise error("input", f"no {layout} view has the shape {list(window.shape)} and strides {list(window.strides)}")
    return whole.tensor.window(whole.offset + window.offset, window.shape, window.strides, dtype, layout)


def _number(text: str) -> int:
    if not _NUMBER.fullmatch(text.strip()):
        raise error("input", f"an index or an extent is a plain whole number, not {describe(text.strip())}")
    return int(text)


def _index(text: str) -> tuple[Any, ...]:
    items: list[Any] = []
    for item in map(str.strip, text.strip().removesuffix(",").split(",")):
        if item in ("...", "None"):
            items.append(None if item == "None" else ...)
        elif ":" in item:
            items.append(slice(*(_number(part) if part.strip() else None for part in item.split(":", 2))))
        else:
            items.append(_number(item))
    if items.count(...) > 1:
        raise error("input", f"the index [{text}] has more than one '...'")
    return tuple(items)


def _call(view: View, method: str, arguments: str | None) -> View:
    if method not in _METHODS:
        raise error("input", f"a tensor has no '.{method}'. {suggest(method, _METHODS)}")
    if (method == "T") != (arguments is None):
        raise error("input", "write .T with no brackets, and the other methods with their arguments in brackets")
    if arguments is None:
        return view.T
    if method == "reinterpret":
        return view.reinterpret(arguments.strip(" '\""))
    numbers = tuple(map(_number, arguments.strip(" ([],").split(",")))
    return view.transpose(*numbers) if method == "transpose" else getattr(view, method)(numbers)


def spell_view(view: View, name: str) -> str | dict[str, Any]:
    """What `read_view` reads as this very view, given the name of its tensor."""
    whole = view.tensor.view
    if _SIMPLE_NAME.fullmatch(name):
        with suppress(NpusimError):  # the tensor cannot be reinterpreted or flattened
            for base, text in _bases(whole, view.dtype, name):
                if view is base:
                    return text
                if (view.layout, view.dtype) == (base.layout, base.dtype) and (index := _index_of(view, base)):
                    return f"{text}[{index}]"
    window: dict[str, Any] = {"tensor": name, "offset": view.offset, "shape": view.shape, "strides": view.strides}
    if view.dtype is not whole.dtype:
        window["dtype"] = view.dtype.name
        if view.dtype is not as_dtype(view.dtype.name):
            window["unpacked"] = True
    if view.layout != whole.layout:
        window["layout"] = view.layout
    return window


def _bases(whole: View, dtype: DType, text: str) -> Iterator[tuple[View, str]]:
    """The forms of a whole tensor from which kernels usually cut their views, plainest first."""
    if dtype is not whole.dtype:
        whole, text = whole.reinterpret(dtype.name), f"{text}.reinterpret({dtype.name})"
    yield whole, text
    yield whole.T, f"{text}.T"
    yield whole.reshape(-1), f"{text}.reshape(-1)"


def _index_of(view: View, base: View) -> str | None:
    """The plain slices and numbers that cut `view` from `base`, if there are any."""
    # For each axis: how far one step along it moves, in elements, and how many indices make up a step.
    steps = [(stride, 1) for stride in base.strides]
    if base.layout != "nd":
        for side, tile in enumerate(base.fractal):
            joined = base.layout == ("nz", "zn")[side]
            width = layouts.fractal_width(base.space, base.dtype)
            steps[side - 2] = (width, 1) if joined else (base.strides[side - 2], tile)
    left, starts = view.offset * 8 // view.dtype.bits, [0] * base.ndim
    for axis in sorted(range(base.ndim), key=lambda axis: -steps[axis][0]):
        if base.shape[axis] > steps[axis][1] and steps[axis][0]:
            count, left = divmod(left, steps[axis][0])
            starts[axis] = count * steps[axis][1]
    items: list[str] = []
    kept = list(zip(view.shape, view.strides, strict=True))
    for start, extent, stride in reversed(list(zip(starts, base.shape, base.strides, strict=True))):
        sliced = bool(kept) and kept[-1][1] == stride
        count = kept.pop()[0] if sliced else 1
        if start + count > extent or not (sliced or base.layout == "nd" or len(items) >= 2):
            return None
        items.append(":" if sliced and count == extent else f"{start}:{start + count}" if sliced else str(start))
    while len(items) > 1 and items[0] == ":":
        del items[0]
    return None if left or kept else ", ".join(reversed(items))
