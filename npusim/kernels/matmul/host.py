"""The GM tensors of the matmul kernels, and what the host does to them before a launch."""

from collections.abc import Mapping
from typing import Any

import numpy as np

import npusim as npu
from npusim.errors import error
from npusim.isa import formats, mx
from npusim.kernels.matmul import sparse
from npusim.kernels.matmul.params import BatchedParams, GroupedParams
from npusim.kernels.matmul.plan import Plan
from npusim.kernels.matmul.spec import Spec
from npusim.kernels.matmul.tile import INDEX_DEPTH
from npusim.lang.operands import Operand, Outline, Random

Tensors = dict[str, Operand]


def declare(plan: Plan) -> Tensors:
    spec, params, tiling = plan.spec, plan.spec.params, plan.tiling
    rows: tuple[int, ...] = (sum(params.rows),)
    matrices = (len(params.rows),) if isinstance(params, BatchedParams | GroupedParams) else ()
    if isinstance(params, BatchedParams):
        rows = params.batch, params.m
    tensors = _operands(spec, rows, matrices) | (_quantization(plan) if spec.quant else {})
    if params.bias:
        tensors["bias"] = npu.Input(params.n, "fp32" if spec.quant else spec.accumulator)
    if params.epilogue == "add":
        tensors["addend"] = npu.Input((*rows, params.n), spec.addend)
    if params.out_scale == "per_column":
        typical = 32 / params.k**0.5 / (1 if spec.a.is_float or spec.quant else formats.largest(spec.a) ** 2 / 3)
        tensors["scale_c"] = npu.Input(params.n, "fp32", random=_around(typical))
    tensors["c"] = npu.Output((*rows, params.n), spec.out)
    if plan.slots:
        tensors["partial"] = npu.Workspace((plan.slots, tiling.m, tiling.n), spec.accumulator)
    if spec.hands_over and params.handover == "gm":
        slots = spec.cores, params.handover_stages or 1
        tensors["handover"] = npu.Workspace((*slots, tiling.m, tiling.n), spec.accumulator)
    return tensors


def _operands(spec: Spec, rows: tuple[int, ...], matrices: tuple[int, ...]) -> Tensors:
    params, n = spec.params, spec.params.n
    shape_a, shape_b = (*rows, params.k), (*matrices, params.k, n)
    if spec.block_scaled:
        tensors: Tensors = {}
        for name, plain, dtype, layout in (
            ("a", shape_a, spec.a, params.layout_a),
            ("b", shape_b, spec.b, params.layout_b),
        ):
            elements, scales = ((*rows, k) if name == "a" else (*matrices, k, n) for k in (spec.k, spec.k // mx.GROUP))
            kind = npu.Input if params.prequantized in (name, "both") else npu.Prepared
            if kind is npu.Prepared:
                tensors[name] = npu.Input(plain, "fp32", host_only=True)
            tensors[f"{name}_elements"] = kind(elements, dtype, layout)
            tensors[f"{name}_scales"] = kind(scales, "e8m0", "row" if name == "a" else "col")
        return tensors
    if params.sparse:
        return {
            **_padded_a(spec, rows),
            "b": npu.Input(shape_b, spec.b, random=sparse.random_weights(spec.b), host_only=True),
            "b_elements": npu.Prepared((*matrices, spec.k // 2, n), spec.b, params.layout_b),
            "b_index": npu.Prepared((*matrices, spec.k // INDEX_DEPTH, n), "uint8"),
        }
    tensors = {
        "a": npu.Input(shape_a, spec.a, params.layout_a),
        "b": npu.Input(shape_b, spec.stored_b, params.layout_b),
    }
    if spec.rewrites_b:
        tensors["b_elements"] = npu.Workspace(shape_b, spec.b, spec.layout_b)
    return tensors


def _padded_a(spec: Spec, rows: tuple[int, ...]) -> Tensors:
    params = spec.params
    a = npu.Input((*rows, params.k), spec.a, params.layout_a, host_only=spec.k > params.k)
    return {"a": a, "a_elements": npu.Prepared((*rows, spec.k), spec.a, params.layout_a)} if a.host_only else {"a": a}


def _quantization(plan: Plan) -> Tensors:
    spec, quant = plan.spec, plan.spec.quant
    assert quant
    groups, tensors = -(-spec.k // spec.group), Tensors()
    for side, (name, extent, dtype) in enumerate((("a", quant.m, spec.a), ("b", quant.n, spec.stored_b))):
        entries = -(-extent // spec.scale_span(name)[side])
        shape: tuple[int, ...] = (entries,)
        layout = "row"
        if quant.scaling in ("per_group", "per_block"):  # GM keeps each group's entries together
            shape, layout = ((entries, groups), "col") if name == "a" else ((groups, entries), "row")
        typical = 1 if dtype.is_float else 1 / formats.largest(dtype)
        tensors[f"scale_{name}"] = npu.Input(
            shape, "fp32", layout, random=_around(typical), optional=name == "a" and dtype.bits > 8
        )
        if quant.zero_points in (name, "both"):
            tensors[f"zero_{name}"] = npu.Input(
                shape, "int32", layout, random=lambda rng, size: rng.integers(-4, 5, size)
            )
        if name in plan.operand_sums:
            tensors[f"sum_{name}"] = npu.Workspace((groups, extent), spec.accumulator)
            tensors["membership"] = npu.Prepared((groups, spec.k), spec.a)
    return tensors


def _around(typical: float) -> Random:
    return lambda rng, shape: rng.uniform(typical / 2, typical * 3 / 2, shape)


def prepare(plan: Plan, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    spec, params, prepared = plan.spec, plan.spec.params, {}

    def along_k(name: str) -> np.ndarray:
        values = arrays[name] if name == "a" else arrays[name].swapaxes(-1, -2)
        return np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, spec.k - params.k)])

    if spec.block_scaled:
        for name, dtype in (("a", spec.a), ("b", spec.b)):
            if name in arrays:
                parts = mx.quantize(along_k(name), dtype, params.scale_rule)
                prepared[f"{name}_elements"], prepared[f"{name}_scales"] = parts
    if params.sparse:
        prepared["b_elements"], prepared["b_index"] = sparse.compress(along_k("b"))
        if spec.k > params.k:
            prepared["a_elements"] = along_k("a")
    prepared = {name: values.swapaxes(-1, -2) if name[0] == "b" else values for name, values in prepared.items()}
    if plan.operand_sums:
        group_of = np.arange(spec.k) // spec.group
        prepared["membership"] = (group_of == np.arange(group_of[-1] + 1)[:, None]).astype(np.int8)
    return prepared


def infer(given: Mapping[str, Outline], dtype: object, fields: Mapping[str, object]) -> dict[str, Any]:
    """The parameters that follow from the inputs that a run file gives."""
    found: dict[str, Any] = {}
    a, b = (given.get(name) or given.get(f"{name}_elements") for name in "ab")
    if a:
        found["m"], found["k"] = a.shape[-2:]
    if b:
        depth, found["n"] = b.shape[-2:]
        found["k"] = min(depth, found.get("k", depth))  # MX elements are padded along K
    if a and b and a.shape[-1] != b.shape[-2] and "a" in given and "b" in given:
        raise error("input", f"a has {a.shape[-1]} columns and b has {b.shape[-2]} rows, but both are k")
    first = a or b
    if first and "batch" in fields:
        found["batch"], _, _ = first.shape
    ready = [name for name in "ab" if f"{name}_elements" in given]
    if ready:
        found["prequantized"] = "both" if len(ready) == 2 else ready[0]
    # An input in a wider float type is rounded to `dtype`, so only integers say anything of B's own type.
    if a or (b and "scaling" not in fields):
        found["dtype"] = f"mx{given[f'{ready[0]}_elements'].dtype}" if ready else first and first.dtype
    type_a = str(dtype or found.get("dtype")).lower()
    if b and b.dtype in ("int8", "uint8", "int4") and type_a in ("fp16", "bf16", "float16", "bfloat16"):
        found["dtype_b"] = b.dtype
    switches = {"bias": ("bias", True), "addend": ("epilogue", "add"), "scale_c": ("out_scale", "per_column")}
    found.update(setting for name, setting in switches.items() if name in given)
    return found | (_infer_quantization(given, found) if "scaling" in fields else {})


def _infer_quantization(given: Mapping[str, Outline], sizes: Mapping[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    if zeros := [name for name in "ab" if f"zero_{name}" in given]:
        found["zero_points"] = "both" if len(zeros) == 2 else zeros[0]
    if scales := [given[name] for name in ("scale_a", "scale_b") if name in given]:
        if any(scale.ndim == 2 and scale.size > 1 for scale in scales):
            found["scaling"] = "per_group"
            if len(scales) == 2 and {"m", "n", "k"} <= sizes.keys():
                (rows, groups), (_, columns) = (scale.shape for scale in scales)
                found["group_size"] = _span(sizes["k"], groups)
                if (rows, columns) != (sizes["m"], sizes["n"]):
                    found["scaling"] = "per_block"
                found["block_size"] = _span(sizes["m"], rows), _span(sizes["n"], columns)
        elif len(scales) == 2 and all(scale.size == 1 for scale in scales):
            found["scaling"] = "per_tensor"
    return found


def _span(extent: int, parts: int) -> int:
    """The power of two that cuts an extent into so many parts. If none does, the shape is refused later."""
    return max(128 * (parts == 1), 1 << (-(-extent // parts) - 1).bit_length())
