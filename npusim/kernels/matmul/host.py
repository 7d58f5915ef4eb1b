"""The host's share: the tensors in GM, what is prepared before a launch, and what C should be."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

import npusim as npu
from npusim import DType, ceil_div, error, spans
from npusim.kernels import formats
from npusim.kernels.formats import MX_GROUP, mx_quantize
from npusim.kernels.matmul.params import BatchedParams, GroupedParams
from npusim.kernels.matmul.plan import MatmulPlan
from npusim.kernels.matmul.spec import INDEX_DEPTH, Spec

Tensors = dict[str, Any]
Random = Callable[[np.random.Generator, tuple[int, ...]], np.ndarray]


def declare(plan: MatmulPlan) -> Tensors:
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
            elements, scales = ((*rows, k) if name == "a" else (*matrices, k, n) for k in (spec.k, spec.k // MX_GROUP))
            kind = npu.Input if params.prequantized in (name, "both") else npu.Prepared
            if kind is npu.Prepared:
                tensors[name] = npu.Input(plain, "fp32", host_only=True)
            tensors[f"{name}_elements"] = kind(elements, dtype, layout)
            tensors[f"{name}_scales"] = kind(scales, "e8m0", "row" if name == "a" else "col")
        return tensors
    if params.sparse:
        return {
            **_padded_a(spec, rows),
            "b": npu.Input(shape_b, spec.b, random=random_weights(spec.b), host_only=True),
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


def _quantization(plan: MatmulPlan) -> Tensors:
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


def prepare(plan: MatmulPlan, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    spec, params, prepared = plan.spec, plan.spec.params, {}

    def along_k(name: str) -> np.ndarray:
        values = arrays[name] if name == "a" else arrays[name].swapaxes(-1, -2)
        return np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, spec.k - params.k)])

    if spec.block_scaled:
        for name, dtype in (("a", spec.a), ("b", spec.b)):
            if name in arrays:
                parts = mx_quantize(along_k(name), dtype, params.scale_rule)
                prepared[f"{name}_elements"], prepared[f"{name}_scales"] = parts
    if params.sparse:
        prepared["b_elements"], prepared["b_index"] = compress(along_k("b"))
        if spec.k > params.k:
            prepared["a_elements"] = along_k("a")
    prepared = {name: values.swapaxes(-1, -2) if name[0] == "b" else values for name, values in prepared.items()}
    if plan.operand_sums:
        group_of = np.arange(spec.k) // spec.group
        prepared["membership"] = (group_of == np.arange(group_of[-1] + 1)[:, None]).astype(np.int8)
    return prepared


def compress(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The kept values and the index, with K as the last axis. An index byte has four positions, low bits first."""
    *leading, k = weights.shape
    fours = weights.reshape(*leading, k // 4, 4)
    crowded = np.argwhere(np.count_nonzero(fours, axis=-1) > 2)
    if len(crowded):
        *matrix, column, four = crowded[0].tolist()
        place = ", ".join(map(str, [*matrix, f"{4 * four}:{4 * four + 4}", column]))
        raise error(
            "input", f"sparse weights have at most two non-zeros in every four along K, but b[{place}] has more"
        )
    positions = np.sort(np.argsort(fours == 0, axis=-1, kind="stable")[..., :2], axis=-1)
    kept = np.take_along_axis(fours, positions, axis=-1).reshape(*leading, k // 2)
    index = (positions.reshape(*leading, k // 8, 4) << np.arange(0, 8, 2)).sum(axis=-1)
    return kept, index.astype(np.uint8)


def random_weights(dtype: DType) -> Random:
    def draw(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        *leading, k, n = shape
        values = rng.standard_normal(shape) if dtype.is_float else rng.integers(-8, 8, shape) << (dtype.bits - 4)
        ranks = rng.random((*leading, ceil_div(k, 4), 4, n), np.float32).argsort(axis=-2)
        return values * (ranks < 2).reshape(*leading, -1, n)[..., :k, :]

    return draw


Arrays = Mapping[str, np.ndarray]

_FP32_EPSILON = formats.epsilon("fp32")
_SMALL = 2**27
"""Multiply-adds up to which the reference is worked in float64."""


@np.errstate(all="ignore")
def expected(spec: Spec, arrays: Arrays) -> npu.Expect:
    """Integer results are exact. For the rest, see `_product`; the output's own rounding comes on top."""
    params, out = spec.params, spec.out
    a, b = _as_multiplied(spec, arrays, "a"), _as_multiplied(spec, arrays, "b")
    pairs = [_product(spec, *problem, arrays) for problem in _problems(spec, a, b)]
    shape = (*a.shape[:-1], params.n)
    c, slack = (np.concatenate(parts) if len(parts) > 1 else parts[0] for parts in zip(*pairs, strict=True))
    c, slack = c.reshape(shape), slack.reshape(*shape[:-1], slack.shape[-1])
    for name in ("bias", "addend"):
        if name in arrays:
            c = c + arrays[name]
            slack = slack + _FP32_EPSILON * np.abs(arrays[name], dtype=np.float32) * (not spec.is_exact)
    if spec.activation:
        low, c, high = (spec.activation.reference(c + shift * slack) for shift in (-1, 0, 1))
        slack = slack + np.maximum(np.abs(high - c), np.abs(low - c)) + 16 * _FP32_EPSILON * (1 + np.abs(c))
    if params.relu:
        c = np.maximum(c, 0)
    rtol = 0.0 if spec.is_exact else 4 * _FP32_EPSILON
    if params.out_scale:
        scale = arrays.get("scale_c", params.out_scale)
        c, slack = c * scale, slack * np.abs(scale)
        rtol += 2.0**-spec.chip.fixpipe.scale_fraction_bits
    if out.is_float:
        return npu.Expect(c, slack + formats.smallest(out), rtol + formats.epsilon(out))
    lowest = 0 if out.name.startswith("uint") else -formats.largest(out) - 1
    c = c.clip(lowest, formats.largest(out))
    return npu.Expect(c.astype(np.int64)) if spec.is_exact else npu.Expect(c, slack + 0.5, rtol)


def _as_multiplied(spec: Spec, arrays: Arrays, name: str) -> np.ndarray:
    """The values that the Cube multiplies."""
    if spec.a.name == "hf32":
        return formats.round_to(arrays[name], "hf32", spec.chip.cube.hf32_fraction_bits)
    if not spec.block_scaled:
        return arrays[name]
    k_axis, dtype = (-1, spec.a) if name == "a" else (-2, spec.b)
    if name in arrays:
        parts = mx_quantize(
            np.pad(
                arrays[name].swapaxes(k_axis, -1), [(0, 0)] * (arrays[name].ndim - 1) + [(0, spec.k - spec.params.k)]
            ),
            dtype,
            spec.params.scale_rule,
        )
    else:
        parts = arrays[f"{name}_elements"].swapaxes(k_axis, -1), arrays[f"{name}_scales"].swapaxes(k_axis, -1)
    values = parts[0] * parts[1].repeat(MX_GROUP, -1)
    return np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, spec.k - values.shape[-1])]).swapaxes(k_axis, -1)


def _problems(spec: Spec, a: np.ndarray, b: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    edges = np.cumsum(spec.params.rows)[:-1]
    return zip(np.split(a.reshape(-1, a.shape[-1]), edges), b.reshape(-1, *b.shape[-2:]), strict=True)


def _product(spec: Spec, a: np.ndarray, b: np.ndarray, arrays: Arrays) -> tuple[np.ndarray, np.ndarray]:
    """A @ B, and the error allowed in each element: 2 √K fp32 epsilons of |row of A| · |column of B|.

    That product of norms bounds every partial sum, and K roundings of either sign grow as √K.
    """
    params = spec.params
    if not spec.a.is_float and not spec.quant:
        return _integer_product(a, b), np.zeros((len(a), 1), np.float32)
    exact = np.float64 if a.size * b.shape[1] <= _SMALL else np.float32
    a, b = a.astype(exact), b.astype(exact)
    sizes = a, b
    if spec.quant:
        (a, size_a), (b, size_b) = _dequantized(spec, a, arrays, "a"), _dequantized(spec, b, arrays, "b")
        sizes = size_a, size_b
    roundings = params.k if spec.a.is_float or exact is np.float32 else 4 + params.k // spec.group
    norms = [
        np.sqrt(np.einsum(form, x, x, dtype=np.float64))
        for form, x in zip(("ik,ik->i", "kj,kj->j"), sizes, strict=True)
    ]
    return a @ b, np.outer((2 * _FP32_EPSILON * roundings**0.5 * norms[0]).astype(exact), norms[1].astype(exact))


def _integer_product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """BLAS is far quicker than NumPy's integer product, and exact on runs of K whose sums fit the significand."""
    run = 256 if a.dtype == np.uint8 else 1024
    total = np.zeros((len(a), b.shape[1]))
    for part in spans(len(b), run):
        total += a[:, part].astype(np.float32) @ b[part].astype(np.float32)
    return total


def _dequantized(spec: Spec, codes: np.ndarray, arrays: Arrays, operand: str) -> tuple[np.ndarray, np.ndarray]:
    """The real values of an operand, and the size of the terms from which the chip computes them."""

    def per_element(name: str, default: float) -> np.ndarray:
        if name not in arrays:
            return np.array(default, codes.dtype)
        axes = list(zip(codes.shape, spec.scale_span(operand), strict=True))
        table = arrays[name].astype(codes.dtype).reshape([ceil_div(size, span) for size, span in axes])
        return table[np.ix_(*(np.arange(size) // span for size, span in axes))]

    scale, zero = per_element(f"scale_{operand}", 1), per_element(f"zero_{operand}", 0)
    return (codes - zero) * scale, (np.abs(codes) + np.abs(zero)) * scale
