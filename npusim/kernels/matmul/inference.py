"""The parameters that follow from the inputs that a run file gives."""

from collections.abc import Mapping
from typing import Any

from npusim.errors import error
from npusim.isa.layouts import FRACTAL, ceil_div
from npusim.kernels.matmul.params import USUAL_SPAN, BatchedParams, CommonParams, GroupedParams, QuantParams
from npusim.lang.operands import Outline

Outlines = Mapping[str, Outline]

_SWITCHES = {"bias": ("bias", True), "addend": ("epilogue", "add"), "scale_c": ("out_scale", "per_column")}


def infer(model: type[CommonParams], given: Outlines, written: Mapping[str, Any]) -> dict[str, Any]:
    """`written` has the parameters that the run file sets, not yet validated."""
    found: dict[str, Any] = {**_sizes(model, given), **_types(model, given, written)}
    found.update(setting for name, setting in _SWITCHES.items() if name in given)
    return found | (_quantization(given, found | dict(written)) if model is QuantParams else {})


def _operand(given: Outlines, name: str) -> Outline | None:
    return given.get(name) or given.get(f"{name}_elements")


def _sizes(model: type[CommonParams], given: Outlines) -> dict[str, int]:
    leading: dict[type, tuple[list[str], list[str]]] = {
        BatchedParams: (["batch"], ["batch"]),
        GroupedParams: ([], ["groups"]),
    }
    before_a, before_b = leading.get(model, ([], []))
    found: dict[str, int] = {}
    for name, axes in (("a", [*before_a, "m", "k"]), ("b", [*before_b, "k", "n"])):
        if operand := _operand(given, name):
            if operand.ndim != len(axes):
                raise error("input", f"'{name}' must be [{', '.join(axes)}], but has shape {list(operand.shape)}")
            sizes = dict(zip(axes, operand.shape, strict=True))
            k = min(sizes["k"], found.get("k", sizes["k"]))  # MX elements are padded along K
            found = sizes | found | {"k": k}
    if "a" in given and "b" in given and (columns := given["a"].shape[-1]) != (rows := given["b"].shape[-2]):
        raise error("input", f"a has {columns} columns and b has {rows} rows, but both are k")
    found.pop("groups", None)
    return found


def _types(model: type[CommonParams], given: Outlines, written: Mapping[str, Any]) -> dict[str, str]:
    found = {}
    a, b = _operand(given, "a"), _operand(given, "b")
    if model is not QuantParams and (ready := [name for name in "ab" if f"{name}_elements" in given]):
        found["prequantized"] = "both" if len(ready) == 2 else ready[0]
        found["dtype"] = f"mx{given[f'{ready[0]}_elements'].dtype}"
        if "b" in ready and b:
            found["dtype_b"] = f"mx{b.dtype}"
    elif first := a or (b if model is not QuantParams else None):
        found["dtype"] = first.dtype
    # An array may be wider than its tensor, so B's type counts only for integer weights, or with nothing else to go by.
    type_a = str(written.get("dtype") or found.get("dtype")).lower()
    if b and b.dtype in ("int8", "uint8", "int4") and (type_a.endswith("16") or (a and "dtype" not in written)):
        found["dtype_b"] = b.dtype
    return found


def _quantization(given: Outlines, known: Mapping[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    if zeros := [name for name in "ab" if f"zero_{name}" in given]:
        found["zero_points"] = "both" if len(zeros) == 2 else zeros[0]
    tables = {name: given[name] for name in ("scale_a", "zero_a", "scale_b", "zero_b") if name in given}
    if not tables or not all(isinstance(known.get(size), int) for size in "mnk"):
        return found
    # How many entries the matrices among them have along m, k and n. Numbers and vectors are repeated to fit.
    parts: dict[str, int] = {}
    for name, table in tables.items():
        if table.ndim == 2:
            for axis, count in zip("mk" if name.endswith("a") else "kn", table.shape, strict=True):
                parts[axis] = max(count, parts.get(axis, 1))
    if "scale_b" in tables and all(table.size == 1 for table in tables.values()):
        found["scaling"] = "per_tensor"
    elif any(parts.get(axis, known[axis]) != known[axis] for axis in "mn") and max(parts.values()) > 1:
        found["scaling"] = "per_block"
    elif parts.get("k", 1) > 1:
        found["scaling"] = "per_group"
    scaling = str(known.get("scaling") or found.get("scaling")).lower()
    settings = {"per_group": {"group_size": "k"}, "per_block": {"group_size": "k", "block_size": "mn"}}
    found["notes"] = []
    for name, axes in settings.get(scaling, {}).items():
        if name not in known and parts.keys() & axes:
            spans = [_spans(known[axis], parts.get(axis), scaling) for axis in axes]
            found[name] = spans[0][0] if axes == "k" else [choices[0] for choices in spans]
            if any(len(choices) > 1 for choices in spans):
                doubt = "the shapes of the scales fit other sizes too; set it if theirs is another"
                found["notes"].append(f"{name} is taken as {found[name]}, but {doubt}")
    return found


def _spans(extent: int, parts: int | None, scaling: str) -> list[int]:
    """The sizes that cut an extent into so many parts, the likeliest first. The last part may be short."""
    if parts is None or parts == 1:
        return [max(USUAL_SPAN, extent) if parts else USUAL_SPAN]
    even = ceil_div(extent, parts)
    whole_fractals = [even] if extent % (parts * FRACTAL) == 0 else []
    likely = [*whole_fractals, USUAL_SPAN] if scaling == "per_group" else [USUAL_SPAN, *whole_fractals]
    sizes = dict.fromkeys([*likely, 1 << (even - 1).bit_length(), even])
    return [size for size in sizes if ceil_div(extent, size) == parts] or [even]
