"""The parameters of the matmul kernels, and those that follow from the inputs. None stands for a chosen default."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, model_validator

import npusim as npu
from npusim import ceil_div, error
from npusim.kernels.tiles import Count

Layout = Literal["row", "col", "nz"]
Stages = Annotated[Count, Field(le=64)]

USUAL_SPAN = 128
"""The side of a group or a block of elements that share a scale."""


class GridParams(npu.Params):
    cores: tuple[Count, Count] = Field(description="Rows and columns of cores")
    block: tuple[Count, Count] = Field(description="The rows and columns of C that a core owns")
    outer: Literal["m", "n"] = Field("m", description="The outer loop within a block")


class CommonParams(npu.Params):
    """What every kernel of the family takes."""

    problems: ClassVar[Literal["one", "batch", "groups"]] = "one"

    m: Count | None = Field(None, description="Rows of A and C")
    n: Count = Field(description="Columns of B and C")
    k: Count = Field(description="Columns of A and rows of B")
    dtype: npu.TypeName = Field("fp16", description="The type of A")
    dtype_b: npu.TypeName | None = Field(None, description="The type of B; by default A's")
    out_dtype: npu.TypeName | None = Field(None, description="The type of C")
    layout_a: Layout = Field("row", description="How GM stores A")
    layout_b: Layout = Field("row", description="How GM stores B")
    layout_c: Layout = Field("row", description="How GM stores C")
    repack_a: bool = Field(False, description="The vector cores first rewrite A in fractals; chosen with the tiles")
    repack_b: bool = Field(False, description="Likewise for B")
    bias: bool = Field(False, description="Adds the tensor bias [n] to every row")
    relu: bool = Field(False, description="Turns negative results into zero")
    epilogue: Literal["none", "add", "gelu", "silu"] = Field("none", description="On the vector unit; add takes addend")
    out_scale: PositiveFloat | Literal["per_column"] | None = Field(
        None, description="Multiplies the result before it is rounded; per_column takes the tensor scale_c [n]"
    )
    sparse: bool = Field(False, description="B has at most two non-zeros in every four along K")
    prequantized: Literal["none", "a", "b", "both"] = Field(
        "none", description="MX operands that are given as NAME_elements and NAME_scales, not as plain values"
    )
    scale_rule: Literal["floor", "round_up"] = Field("floor", description="How an MX block's scale is chosen")

    on_vector: bool | None = Field(None, description="The vector cores multiply a few rows by integer weights")
    l1_tile: tuple[Count, Count, Count] | None = Field(None, description="[m, n, k] that one load brings into L1")
    l0_tile: tuple[Count, Count, Count] | None = Field(None, description="[m, n, k] of one MMAD")
    l1_k_b: Count | None = Field(None, description="B's own depth in L1")
    l1_k_scale: Count | None = Field(None, description="The depth for which MX scales are fetched at once")
    l1_stages: Stages | None = Field(None, description="Buffers in L1, for A and for B")
    l0_stages: Stages | None = Field(None, description="Buffers in L0A and in L0B")
    l0b_stages: Stages | None = Field(None, description="L0B's own count")
    l0c_stages: Stages | None = Field(None, description="Accumulators in L0C")
    unit_flag: bool | None = Field(None, description="FixPipe drains a tile while the Cube still writes it")
    preload: bool | None = Field(None, description="Loads run ahead across tiles of C")
    preload_steps: Annotated[NonNegativeInt, Field(lt=64)] | None = Field(
        None, description="How far loads run ahead; by default l1_stages - 1"
    )
    shuffle_k: bool | None = Field(None, description="Each core starts K at a different step")
    full_load: Literal["none", "a", "b"] = Field("none", description="The operand whose whole K stays in L1")
    vector_mode: bool | None = Field(None, description="With m = 1, A stays a plain row instead of being padded")
    split_k: Count = Field(1, description="Cuts the K of every tile into this many tasks; chosen with the tiles")
    stream_k: bool = Field(False, description="Deals the K steps of the last, partial round to all cores; likewise")
    swizzle: tuple[Count, Annotated[int, Field(ge=0, le=1)]] | None = Field(None, description="[offset, direction]")
    grid: GridParams | None = Field(None, description="One contiguous block of C for each core")
    handover: Literal["gm", "ub"] = Field("gm", description="Where a cube core leaves a tile for its vector cores")
    handover_stages: Annotated[Count, Field(le=15)] | None = Field(None, description="Tiles that may wait there")

    @property
    def rows(self) -> tuple[int, ...]:
        """The m of each problem."""
        return (self.m or 0,)

    @model_validator(mode="after")
    def _choices_agree(self) -> Self:
        if self.swizzle and self.grid:
            raise ValueError("swizzle and grid are both block orders; give one")
        if self.l1_stages and (self.preload_steps or 0) >= self.l1_stages:
            raise ValueError(f"preload_steps must be fewer than l1_stages, which is {self.l1_stages}")
        if self.prequantized != "none" and not self.dtype.startswith("mx"):
            raise ValueError(f"prequantized goes with an MX type, not with {self.dtype}")
        if self.stream_k and self.split_k > 1:
            raise ValueError("split_k and stream_k both cut K; give one")
        if self.stream_k and (self.grid or self.full_load != "none"):
            other = "grid" if self.grid else "full_load"
            raise ValueError(f"stream_k cuts the last round of single tiles, and {other} has no such rounds")
        return self


class MatmulParams(CommonParams):
    """c = a @ b, tiled through L1 and L0, in any type that the Cube has."""

    m: Count = Field(description="Rows of A and C")


Inputs = Mapping[str, Any]
"""The shape and type of each input that is given."""

_SWITCHES = {"bias": ("bias", True), "addend": ("epilogue", "add"), "scale_c": ("out_scale", "per_column")}


def infer_params(model: type[CommonParams], given: Inputs, written: Mapping[str, Any]) -> dict[str, Any]:
    """`written` has the parameters that the run file sets, not yet validated."""
    found: dict[str, Any] = {**_sizes(model, given), **_types(model, given, written)}
    found.update(setting for name, setting in _SWITCHES.items() if name in given)
    if model.problems == "groups" and given.keys() & {"scale_a", "scale_b"}:
        one_each = "scale_b" in given and given["scale_b"].shape == (len(written.get("group_sizes") or ()),)
        by_tensor = (
            one_each
            and given["scale_b"].size != found.get("n")
            and ("scale_a" not in given or given["scale_a"].size == 1)
        )
        found["scaling"] = "per_tensor" if by_tensor else "per_token"
    return found | (_quantization(given, found | dict(written)) if _is_quantized(model) else {})


def _is_quantized(model: type[CommonParams]) -> bool:
    return "zero_points" in model.model_fields


def _operand(given: Inputs, name: str) -> Any:
    return given.get(name) or given.get(f"{name}_elements")


def _sizes(model: type[CommonParams], given: Inputs) -> dict[str, int]:
    before_a, before_b = {"one": ([], []), "batch": (["batch"], ["batch"]), "groups": ([], ["groups"])}[model.problems]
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


def _types(model: type[CommonParams], given: Inputs, written: Mapping[str, Any]) -> dict[str, str]:
    found = {}
    a, b = _operand(given, "a"), _operand(given, "b")
    if not _is_quantized(model) and (ready := [name for name in "ab" if f"{name}_elements" in given]):
        found["prequantized"] = "both" if len(ready) == 2 else ready[0]
        # A type that NumPy lacks travels as float32, and then only the parameters can say which it is.
        for key, name in (("dtype", ready[0]), ("dtype_b", "b")):
            if name in ready and (elements := given[f"{name}_elements"].dtype).startswith(("fp8", "fp6", "fp4")):
                found[key] = f"mx{elements}"
    elif first := a or (b if not _is_quantized(model) else None):
        found["dtype"] = first.dtype
    # An array may be wider than its tensor, so B's type counts only for integer weights, or with nothing else to go by.
    type_a = str(written.get("dtype") or found.get("dtype")).lower()
    if b and b.dtype in ("int8", "uint8", "int4") and (type_a.endswith("16") or (a and "dtype" not in written)):
        found["dtype_b"] = b.dtype
    return found


def _quantization(given: Inputs, known: Mapping[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    if zeros := [name for name in "ab" if f"zero_{name}" in given]:
        found["zero_points"] = "both" if len(zeros) == 2 else zeros[0]
    tables = {name: given[name] for name in ("scale_a", "zero_a", "scale_b", "zero_b") if name in given}
    if not tables or not all(isinstance(known.get(size), int) for size in "mnk"):
        return found
    # How many entries the matrices among them have along m, k and n. Numbers and vectors are repeated to fit.
    parts: dict[str, int] = {}
    for name, table in tables.items():
        if table.ndim == 2 and not _is_one_per_line(name, tables, known):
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
    for name, axes in settings.get(scaling, {}).items():
        if name not in known and parts.keys() & axes:
            spans = [_likely_sizes(known[axis], parts.get(axis)) for axis in axes]
            found[name] = spans[0][0] if axes == "k" else [choices[0] for choices in spans]
            for choices in spans:
                if len(choices) > 1:
                    sizes = " or ".join(map(str, sorted(choices)))
                    raise error("input", f"the shapes of the scales fit a {name} of {sizes}. Set {name}")
    return found


def _is_one_per_line(name: str, tables: Inputs, known: Mapping[str, Any]) -> bool:
    """Whether a table is [1, m] for A or [n, 1] for B, as checkpoints keep one value for each token or channel."""
    count, k = known["m" if name.endswith("a") else "n"], known["k"]
    if count == 1 or tables[name].shape != ((1, count) if name.endswith("a") else (count, 1)):
        return False
    if known.keys() & {"scaling", "group_size", "block_size"}:
        return False
    if ceil_div(k, ceil_div(k, count)) != count:  # no size of group gives so many
        return True
    readings = f"one for each {'row of a' if name.endswith('a') else 'column of b'}, or {count} groups along K"
    advice = "Set scaling to per_token for the first, or to per_block for the second"
    raise error("input", f"'{name}' has shape {list(tables[name].shape)}, which could be {readings}. {advice}")


def _likely_sizes(extent: int, parts: int | None) -> list[int]:
    """The equal size and the power of two that cut an extent into so many parts. The last part may be short."""
    if parts is None or parts == 1:
        return [max(USUAL_SPAN, extent) if parts else USUAL_SPAN]
    even = ceil_div(extent, parts)
    sizes = {USUAL_SPAN, 1 << (even - 1).bit_length(), *[even] * (extent % parts == 0)}
    return [size for size in sizes if ceil_div(extent, size) == parts] or [even]
