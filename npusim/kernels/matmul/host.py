"""The GM tensors of the matmul kernels, and what the host does to them before a launch."""

from collections.abc import Mapping

import numpy as np

import npusim as npu
from npusim.isa import formats, mx
from npusim.isa.layouts import ceil_div
from npusim.kernels.matmul import sparse
from npusim.kernels.matmul.params import BatchedParams, GroupedParams
from npusim.kernels.matmul.plan import Plan
from npusim.kernels.matmul.spec import INDEX_DEPTH, Spec
from npusim.lang.operands import Operand, Random

Tensors = dict[str, Operand]


def declare(plan: Plan) -> Tensors:
    spec, params, tiling = plan.spec, plan.spec.params, plan.tiling
    rows: tuple[int, ...] = (sum(params.rows),)
    matrices = (len(params.rows),) if isinstance(params, BatchedParams | GroupedParams) else ()
    if isinstance(params, BatchedParams):
        rows = params.batch, params.m
    tensors = _operands(spec, rows, matrices) | (_quantization(plan) if spec.quant else {})
    if params.bias:
        tensors["bias"] = npu.Input(params.n, "fp32" if spec.quant else spec.accumulator, broadcast=True)
    if params.epilogue == "add":
        tensors["addend"] = npu.Input((*rows, params.n), spec.addend)
    if params.out_scale == "per_column":
        typical = 32 / params.k**0.5 / (1 if spec.a.is_float or spec.quant else formats.largest(spec.a) ** 2 / 3)
        tensors["scale_c"] = npu.Input(params.n, "fp32", random=_around(typical), broadcast=True)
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
    groups, tensors = spec.groups, Tensors()
    for side, (name, extent, dtype) in enumerate((("a", quant.m, spec.a), ("b", quant.n, spec.stored_b))):
        entries = ceil_div(extent, spec.scale_span(name)[side])
        shape: tuple[int, ...] = (entries,)
        layout = "row"
        if quant.scaling in ("per_group", "per_block"):  # GM keeps each group's entries together
            shape, layout = ((entries, groups), "col") if name == "a" else ((groups, entries), "row")
        typical = 1 if dtype.is_float else 1 / formats.largest(dtype)
        tensors[f"scale_{name}"] = npu.Input(
            shape, "fp32", layout, random=_around(typical), optional=name == "a" and dtype.bits > 8, broadcast=True
        )
        if quant.zero_points in (name, "both"):
            tensors[f"zero_{name}"] = npu.Input(
                shape, "int32", layout, random=lambda rng, size: rng.integers(-4, 5, size), broadcast=True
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
