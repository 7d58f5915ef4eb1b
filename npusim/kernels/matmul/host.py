"""The host's share: the tensors in GM, what is prepared before a launch, and what C should be."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import accumulate, pairwise, product
from math import prod
from typing import Any

import numpy as np

import npusim as npu
from npusim import DType, ceil_div, error, spans
from npusim.kernels.formats import (
    HOST_CHUNK,
    MX_GROUP,
    epsilon,
    finite_or_zero,
    largest,
    mx_quantize,
    round_to,
    smallest,
    widen,
)
from npusim.kernels.matmul.plan import MatmulPlan, OutputTile, cut
from npusim.kernels.matmul.spec import INDEX_DEPTH, Spec

_STRIP = 16
"""Rows of a block that stay in the host's cache between NumPy's passes."""
Arrays = Mapping[str, np.ndarray]
Tensors = dict[str, Any]
Random = Callable[["np.random.Generator", tuple[int, ...]], np.ndarray]

_WEIGHTS = {"b", "b_elements", "b_scales", "b_index", "scale_b", "zero_b", "bias", "scale_c"}

_SMALL = 2**27
"""Multiply-adds up to which the reference is worked in float64."""

_SIDE = 1024
"""Of the reference's blocks. So many products of int8 have an exact sum in fp32."""


def declare(spec: Spec) -> Tensors:
    """The inputs and C."""
    params, (rows, matrices) = spec.params, _leading_axes(spec)
    tensors = _operands(spec, rows, matrices) | (_quantization(spec) if spec.quant else {})
    if params.bias:
        tensors["bias"] = npu.Input(params.n, "fp32" if spec.quant else spec.accumulator, default=0, broadcast=True)
    if params.epilogue == "add":
        tensors["addend"] = npu.Input((*rows, params.n), spec.addend)
    if params.out_scale == "per_column":
        typical = 32 / params.k**0.5 / (1 if spec.a.is_float or spec.quant else largest(spec.a) ** 2 / 3)
        tensors["scale_c"] = npu.Input(params.n, "fp32", random=_around(typical), default=1, broadcast=True)
    for name, tensor in tensors.items():
        tensor.weight = name in _WEIGHTS
    tensors["c"] = npu.Output((*rows, params.n), spec.out, params.layout_c)
    return tensors


def workspaces(plan: MatmulPlan) -> Tensors:
    """What the Cube's way of working needs beside them."""
    spec, params, tiling, tensors = plan.spec, plan.spec.params, plan.tiling, Tensors()
    rows, matrices = _leading_axes(spec)
    if params.repack_a:
        tensors["a_elements"] = npu.Workspace((*rows, params.k), spec.a, spec.layout_a)
    if spec.rewrites_b:
        tensors["b_elements"] = npu.Workspace((*matrices, params.k, params.n), spec.b, spec.layout_b)
    for name, sums in plan.operand_sums.items():
        tensors[f"sum_{name}"] = npu.Workspace((spec.groups, sums.spec.params.n), spec.accumulator)
        tensors["membership"] = npu.Prepared((spec.groups, spec.k), spec.a, weight=True)
    if plan.slots:
        tensors["partial"] = npu.Workspace((plan.slots, tiling.m, tiling.n), spec.accumulator)
    if spec.hands_over and params.handover == "gm":
        slots = spec.cores, params.handover_stages or 1
        tensors["handover"] = npu.Workspace((*slots, tiling.m, tiling.n), spec.accumulator)
    return tensors


def _leading_axes(spec: Spec) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Those of A before k, and those of B before k."""
    params = spec.params
    if params.problems == "batch":
        return (len(params.rows), params.rows[0]), (len(params.rows),)
    return (sum(params.rows),), (len(params.rows),) if params.problems == "groups" else ()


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
            kind_of_scales: Any = partial(npu.Input, default=1) if kind is npu.Input else kind
            tensors[f"{name}_scales"] = kind_of_scales(scales, "e8m0", "row" if name == "a" else "col")
        return tensors
    if params.sparse:
        return {
            **_padded_a(spec, rows),
            "b": npu.Input(shape_b, spec.b, random=partial(_random_sparse, spec.b), host_only=True),
            "b_elements": npu.Prepared((*matrices, spec.k // 2, n), spec.b, params.layout_b),
            "b_index": npu.Prepared((*matrices, spec.k // INDEX_DEPTH, n), "uint8"),
        }
    return {
        "a": npu.Input(shape_a, spec.a, params.layout_a),
        "b": npu.Input(shape_b, spec.stored_b, params.layout_b),
    }


def _padded_a(spec: Spec, rows: tuple[int, ...]) -> Tensors:
    params = spec.params
    a = npu.Input((*rows, params.k), spec.a, params.layout_a, host_only=spec.k > params.k)
    return {"a": a, "a_elements": npu.Prepared((*rows, spec.k), spec.a, params.layout_a)} if a.host_only else {"a": a}


def _quantization(spec: Spec) -> Tensors:
    quant = spec.quant
    assert quant
    groups, tensors = spec.groups, Tensors()
    for side, (name, extent, dtype) in enumerate((("a", sum(quant.rows), spec.a), ("b", quant.n, spec.stored_b))):
        entries = ceil_div(extent, spec.scale_span(name)[side])
        shape: tuple[int, ...] = (entries,)
        layout = "row"
        if quant.scaling in ("per_group", "per_block"):  # GM keeps each group's entries together
            shape, layout = ((entries, groups), "col") if name == "a" else ((groups, entries), "row")
        elif spec.scales_by_problem and name == "b":
            shape, layout = (len(quant.rows), entries), "row" if entries > 1 else "col"
        typical = 1 if dtype.is_float else 1 / largest(dtype)
        table = partial(npu.Input, shape, layout=layout, broadcast=True)
        optional = name == "a" and dtype.bits > 8
        tensors[f"scale_{name}"] = table("fp32", random=_around(typical), default=1, optional=optional)
        if quant.zero_points in (name, "both"):
            tensors[f"zero_{name}"] = table("int32", random=lambda rng, size: rng.integers(-4, 5, size), default=0)
    return tensors


def _around(typical: float) -> Random:
    return lambda rng, shape: rng.uniform(typical / 2, typical * 3 / 2, shape)


def prepare(plan: MatmulPlan, arrays: Arrays) -> dict[str, np.ndarray]:
    spec, params, prepared = plan.spec, plan.spec.params, {}
    for name, dtype in (("a", spec.a), ("b", spec.b)):
        if spec.block_scaled and name in arrays:
            quantize = partial(mx_quantize, dtype=dtype, rule=params.scale_rule)
            prepared[f"{name}_elements"], prepared[f"{name}_scales"] = _along_k(quantize, spec, arrays, name)
    if params.sparse:
        _check_sparse(arrays["b"])
        prepared["b_elements"], prepared["b_index"] = _along_k(_compress, spec, arrays, "b")
        if spec.k > params.k:
            (prepared["a_elements"],) = _along_k(lambda lines: [lines], spec, arrays, "a")
    if plan.operand_sums:
        prepared["membership"] = np.eye(spec.groups, dtype=np.int8)[:, np.arange(spec.k) // spec.group]
    return prepared


def _along_k(convert: Callable[[np.ndarray], Any], spec: Spec, arrays: Arrays, name: str) -> list[np.ndarray]:
    """The arrays that `convert` makes of A's rows or B's columns, padded with zeros. It gets a few at a time."""
    axis = -1 if name == "a" else -2
    lines, results = arrays[name].swapaxes(axis, -1), list[np.ndarray]()
    for matrix, band in product(np.ndindex(lines.shape[:-2]), spans(lines.shape[-2], ceil_div(HOST_CHUNK, spec.k))):
        parts = convert(np.pad(lines[matrix][band], [(0, 0), (0, spec.k - spec.params.k)]))
        results = results or [np.empty((*lines.shape[:-1], part.shape[-1]), part.dtype) for part in parts]
        for result, part in zip(results, parts, strict=True):
            result[matrix][band] = part
    return [result.swapaxes(axis, -1) for result in results]


def _check_sparse(b: np.ndarray) -> None:
    counts = np.add.reduceat(b != 0, np.arange(0, b.shape[-2], 4), axis=-2, dtype=np.uint8)
    if counts.max() > 2:
        *matrix, four, column = np.unravel_index((counts > 2).argmax(), counts.shape)
        place = ", ".join(map(str, [*matrix, f"{4 * four}:{4 * four + 4}", column]))
        raise error("input", f"sparse weights have at most two non-zeros in every four along K; b[{place}] has more")


def _compress(columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Two values of every four, and an index. An index byte has four positions, low bits first."""
    fours = columns.reshape(len(columns), -1, 4)
    positions = np.sort(np.argsort(fours == 0, axis=-1, kind="stable")[..., :2], axis=-1)
    index = np.left_shift(positions.reshape(len(columns), -1, 4), np.arange(0, 8, 2)).sum(axis=-1)
    return np.take_along_axis(fours, positions, axis=-1).reshape(len(columns), -1), index.astype(np.uint8)


def _random_sparse(dtype: DType, rng: "np.random.Generator", shape: tuple[int, ...]) -> np.ndarray:
    values, (k, n) = np.empty(shape, np.float32 if dtype.is_float else np.int8), shape[-2:]
    bands = [matrix[rows] for matrix in values.reshape(-1, k, n) for rows in spans(k, 4 * ceil_div(HOST_CHUNK, 4 * n))]
    for band in bands:
        size = band.shape
        band[:] = rng.standard_normal(size) if dtype.is_float else rng.integers(-8, 8, size) << (dtype.bits - 4)
    for band in bands:
        ranks = rng.random((ceil_div(len(band), 4), 4, n), np.float32).argsort(axis=1)
        band *= (ranks < 2).reshape(-1, n)[: len(band)]
    return values


@np.errstate(all="ignore")
def expected(spec: Spec, arrays: Arrays) -> npu.Expect:
    """C, a block at a time. Integer results are exact. Others have `_product`'s error, and one rounding."""
    params, out = spec.params, spec.out
    shape, tops = (sum(params.rows), params.n), [0, *accumulate(params.rows)]
    precision = np.float64 if prod(shape) * params.k <= _SMALL else np.float32
    exact = spec.is_exact and not out.is_float
    c, atol = np.empty(shape, out.codes if exact and out.bits > 8 else precision), np.zeros(shape, np.float32)
    for problem, (top, bottom) in enumerate(pairwise(tops)):
        norms = Norms()
        for rows, columns in product(cut(top, bottom, _SIDE), spans(params.n, _SIDE)):
            for strip, sums, slack in _product(spec, arrays, OutputTile(problem, rows, columns), precision, norms):
                place = strip.rows, strip.columns
                c[place], slack = _epilogue(spec, arrays, place, sums, finite_or_zero(slack))
                if not exact:
                    atol[place] = slack * (1 + epsilon(out)) + smallest(out) / 2 if out.is_float else slack + 0.5
    shape_c = *_leading_axes(spec)[0], params.n
    if exact:
        return npu.Expect(c.reshape(shape_c))
    rtol = 4 * epsilon("fp32") + bool(params.out_scale) * 2.0**-spec.chip.fixpipe.scale_fraction_bits
    return npu.Expect(c.reshape(shape_c), atol.reshape(shape_c), rtol + (epsilon(out) / 2 if out.is_float else 0))


class Norms(dict[tuple[str, int, int], np.ndarray]):
    """Of A's rows and B's columns over runs of K. Many blocks of C need the same."""

    def of(self, terms: np.ndarray, name: str, lines: slice, depth: slice) -> np.ndarray:
        if (key := (name, lines.start, depth.start)) not in self:
            self[key] = np.einsum("ik,ik->i", terms, terms, dtype=float) ** 0.5
        return self[key]


def _product(
    spec: Spec, arrays: Arrays, tile: OutputTile, precision: type, norms: Norms
) -> Iterator[tuple[OutputTile, np.ndarray, np.ndarray]]:
    """Strips of a block of A @ B, and the error allowed in each element: 2 √K fp32 epsilons of its largest partial sum.

    K roundings of either sign grow as √K. Within a run of K, the product of the two norms bounds a partial sum.
    """
    whole_numbers = not spec.a.is_float and not spec.quant
    if spec.block_scaled or (whole_numbers and spec.a.name not in ("int8", "int4")):
        precision = np.float64  # fp32 holds neither every element times its scale, nor a run of these integers' sums
    (height, width), norms_a, norms_b = tile.shape, [], []
    strips = spans(height, _STRIP)
    so_far: dict[int, tuple[np.ndarray, Any]] = {}  # each strip's sums, and the largest that they may have been
    for depth in spans(spec.k, _SIDE):
        a, terms_a = _as_multiplied(spec, arrays, "a", tile.problem, (tile.rows, depth), precision)
        b, terms_b = _as_multiplied(spec, arrays, "b", tile.problem, (depth, tile.columns), precision)
        if not whole_numbers:
            norms_a.append(norms.of(terms_a, "a", tile.rows, depth))
            norms_b.append(norms.of(terms_b.T, "b", tile.columns, depth))
        run = a @ b
        for rows in strips:
            total = run[rows].astype(np.float64)
            bound = np.zeros((1, 1)) if whole_numbers else norms_a[-1][rows, None] * norms_b[-1]
            if depth.start:
                earlier, largest_sum = so_far.pop(rows.start)
                total += earlier
                if not whole_numbers:
                    bound += np.abs(earlier, out=earlier)
                    np.maximum(bound, largest_sum, out=bound)
            if depth.stop < spec.k:
                so_far[rows.start] = total, bound
                continue
            slack = bound * (spec.k**0.5 * (spec.a.is_float or precision is np.float32))
            if spec.quant:  # scales and zero points are applied to sums that may cancel
                slack += np.transpose([each[rows] for each in norms_a]) @ np.array(norms_b) * (4 + spec.groups) ** 0.5
            yield tile.part(rows, slice(0, width)), total, slack * (2 * epsilon("fp32"))


def _as_multiplied(
    spec: Spec, arrays: Arrays, name: str, problem: int, place: tuple[slice, slice], precision: type
) -> tuple[np.ndarray, np.ndarray]:
    """The real values of a block of "a" or "b", and the size of the terms from which the chip computes them."""

    def block(key: str, span: tuple[int, int] = (1, 1)) -> np.ndarray:
        table = arrays[key]
        table = table[problem] if key == "scale_b" and spec.scales_by_problem else table
        if table.ndim == 1:
            table = table[:, None] if name == "a" else table[None]
        elif table.ndim == 3:
            table = table.reshape(-1, table.shape[-1]) if name == "a" else table[problem]
        if span == (1, 1):
            return widen(table[place], precision)
        down, across = (np.arange(part.start, part.stop) // size for part, size in zip(place, span, strict=True))
        return table[:, across[0] : across[-1] + 1][down][:, across - across[0]].astype(precision)

    if spec.block_scaled:
        values = block(f"{name}_elements") * block(f"{name}_scales", (1, MX_GROUP) if name == "a" else (MX_GROUP, 1))
    elif spec.a.name == "hf32":
        values = round_to(block(name), "hf32", spec.chip.cube.hf32_fraction_bits)
    else:
        values = block(name)
    if not spec.quant:
        return values, values
    scale, zero = (
        block(key, spec.scale_span(name)) if key in arrays else absent
        for key, absent in ((f"scale_{name}", 1), (f"zero_{name}", 0))
    )
    return (values - zero) * scale, (np.abs(values) + abs(zero)) * scale


def _epilogue(
    spec: Spec, arrays: Arrays, place: tuple[slice, slice], c: np.ndarray, slack: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """A block of the product on its way to C, with its error."""
    params, out, columns = spec.params, spec.out, place[1]
    for name, part in (("bias", (0, columns)), ("addend", place)):
        if name in arrays:
            more = widen(arrays[name].reshape(-1, params.n)[part])
            c, slack = c + more, slack + epsilon("fp32") * np.abs(more) * (not spec.is_exact)
    if spec.activation:
        low, c, high = (spec.activation.reference(c + shift * finite_or_zero(slack)) for shift in (-1, 0, 1))
        slack = slack + np.maximum(np.abs(high - c), np.abs(low - c)) + 16 * epsilon("fp32") * (1 + np.abs(c))
    if params.relu:
        c = np.maximum(c, 0)
    if params.out_scale:
        scale = arrays["scale_c"][columns] if "scale_c" in arrays else params.out_scale
        c, slack = c * scale, slack * np.abs(scale)
    if not out.is_float:
        c = c.clip(0 if out.name.startswith("uint") else -largest(out) - 1, largest(out))
    return c, finite_or_zero(slack)
