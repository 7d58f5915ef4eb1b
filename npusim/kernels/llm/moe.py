"""A mixture of experts in one launch, which the logits steer."""

from collections.abc import Mapping
from typing import Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator

import npusim as npu
from npusim import Hardware, spans
from npusim.kernels.activations import ACTIVATIONS
from npusim.kernels.formats import epsilon, finite_or_zero, smallest
from npusim.kernels.llm.pointwise import gate_rows, swiglu_work
from npusim.kernels.llm.routing import Router, group_sizes
from npusim.kernels.llm.top_k import best_columns
from npusim.kernels.matmul.kernel import multiply
from npusim.kernels.matmul.plan import MatmulPlan, plain_plan
from npusim.kernels.matmul.variants import GroupedParams
from npusim.kernels.rows import RowTiles
from npusim.kernels.tiles import Count, sizes_of

_MOST_EXPERTS = 2048
"""A token's logits are sorted in one tile."""
_BAND = 1024
"""Rows and columns that the reference takes at a time."""


class MoeParams(npu.Params):
    tokens: Count = Field(description="Rows of x")
    hidden: Count = Field(description="Columns of x and y")
    experts: Count = Field(le=_MOST_EXPERTS, description="Columns of logits")
    n: Count = Field(description="The width of each expert")
    top_k: Count = Field(2, description="Experts that each token goes to")
    renormalise: bool = Field(True, description="The softmax is over the chosen experts, and not over all")
    dtype: Literal["fp16", "bf16"] = Field("fp16", description="Of x, y and the weights")
    layout_w: Literal["row", "col"] = Field("row", description="How GM stores each matrix; checkpoints have col")

    @model_validator(mode="after")
    def _enough_experts(self) -> Self:
        if self.top_k > self.experts:
            raise ValueError(f"top_k is {self.top_k}, but there are only {self.experts} experts")
        return self


_last_plans: list[tuple[tuple[Any, ...], list[MatmulPlan]]] = []


def _plans(params: MoeParams, sizes: tuple[int, ...], chip: Hardware, cores: int) -> list[MatmulPlan]:
    """The two grouped products, which every core of a launch shares."""
    key = params, sizes, chip, cores
    if not _last_plans or _last_plans[0][0] != key:
        common = {"group_sizes": sizes, "dtype": params.dtype, "layout_b": params.layout_w}
        shapes = {"k": params.hidden, "n": 2 * params.n}, {"k": params.n, "n": params.hidden}
        _last_plans[:] = [(key, [plain_plan(GroupedParams, common | shape, chip, cores) for shape in shapes])]
    return _last_plans[0][1]


@npu.kernel(units="mixed", params=MoeParams)
def moe(core: npu.Core, x: npu.View, y: npu.View, tensors: Mapping[str, npu.View], params: Any) -> None:
    """Each token's best experts, each a SwiGLU block, weighted by a softmax of their logits."""
    rows, gate_up, gated, results = (tensors[name] for name in ("rows", "gate_up", "gated", "results"))

    def project(number: int, a: npu.View, weights: str, c: npu.View) -> None:
        core.sync_all()
        if core.has_cube:
            with core.scope(), core.region(weights):
                multiply(core, plans[number], {"a": a, "b": tensors[weights], "c": c})
        core.sync_all()

    core.scalar_work("tiling")
    with core.region("route"):
        if core.has_vector:
            router = Router(core, tensors, params)
            router.choose()
            core.sync_all(among="vector")
            router.sort()
        core.sync_all()
        if core.has_cube:
            plans = _plans(params, group_sizes(core, tensors["groups"], params.experts), core.chip, core.groups)
        if core.has_vector:
            with core.scope():
                router.scatter(x, rows)
    project(0, rows, "w_gate_up", gate_up)
    if core.has_vector:
        with core.scope(), core.region("swiglu"):
            gate_rows(RowTiles(core, swiglu_work(gate_up.shape, x.dtype)), gate_up, gated)
    project(1, gated, "w_down", results)
    if core.has_vector:
        with core.region("combine"):
            router.combine(results, y)


@moe.infer
def _infer(x: Any, logits: Any, w_gate_up: Any, w_down: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    if logits:
        found["tokens"], found["experts"] = logits.shape
    if w_gate_up:
        experts, hidden, both = w_gate_up.shape
        found |= {"experts": experts, "hidden": hidden, "n": both // 2, "dtype": w_gate_up.dtype}
    return found | sizes_of(w_down, "experts", "n", "hidden") | sizes_of(x, "tokens", "hidden")


@moe.tensors
def _tensors(params: MoeParams, chip: Hardware, cores: int) -> dict[str, Any]:
    tokens, hidden, experts, n, dtype = params.tokens, params.hidden, params.experts, params.n, params.dtype

    def weights(k: int, columns: int) -> npu.Input:
        def scaled(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
            return rng.standard_normal(shape, np.float32) * np.float32(k**-0.5)

        return npu.Input((experts, k, columns), dtype, params.layout_w, random=scaled, weight=True)

    widths = {"rows": hidden, "gate_up": 2 * n, "gated": n, "results": hidden}
    return {
        "x": npu.Input((tokens, hidden), dtype),
        "logits": npu.Input((tokens, experts), "fp32"),
        "w_gate_up": weights(hidden, 2 * n),
        "w_down": weights(n, hidden),
        "y": npu.Output((tokens, hidden), dtype),
        "gates": npu.Workspace((tokens, params.top_k), "fp32"),
        "counts": npu.Workspace((cores * max(1, chip.vector_cores_per_cube), experts), "int32"),
        "groups": npu.Workspace(experts + 1, "int64"),
        **{name: npu.Workspace((tokens * params.top_k, width), dtype) for name, width in widths.items()},
    }


@moe.reference
def _reference(x: np.ndarray, logits: np.ndarray, w_gate_up: np.ndarray, w_down: np.ndarray, params: Any) -> Any:
    chosen = best_columns(logits, params.top_k)
    scores = np.exp(logits.astype(np.float64) - logits.max(axis=1, keepdims=True))
    gates = np.take_along_axis(scores, chosen, 1)
    gates /= (gates if params.renormalise else scores).sum(axis=1, keepdims=True)
    y, atol = np.zeros(x.shape), np.full(x.shape, smallest(params.dtype))
    for expert in np.unique(chosen):
        found = np.nonzero(chosen == expert)
        for band in spans(len(found[0]), _BAND):
            tokens, places = (each[band] for each in found)
            result, slack = _expert(x[tokens].astype(np.float64), w_gate_up[expert], w_down[expert], params.dtype)
            y[tokens] += gates[tokens, places, None] * result
            atol[tokens] += finite_or_zero(gates[tokens, places, None] * slack)
    return {"y": npu.Expect(y, atol, epsilon(params.dtype))}


def _expert(x: np.ndarray, w_gate_up: np.ndarray, w_down: np.ndarray, dtype: str) -> tuple[np.ndarray, np.ndarray]:
    """In float64, with the error allowed. The chip rounds each of three results to the type.

    The errors of a row's terms have either sign, so they add as squares. Three times that is five deviations.
    """
    silu, unit, tiny = ACTIVATIONS["silu"].reference, epsilon(dtype), smallest(dtype)
    result, squares = np.zeros(x.shape), np.zeros(x.shape)
    for part in spans(len(w_down), _BAND):
        halves = [half[:, part].astype(np.float64) for half in np.split(w_gate_up, 2, axis=1)]
        gate, up = (x @ half for half in halves)
        sums = [8 * epsilon("fp32") * np.abs(x) @ np.abs(half) + tiny for half in halves]
        gate_error, up_error = unit / 2 * np.abs(gate) + sums[0], unit / 2 * np.abs(up) + sums[1]
        moved = np.maximum(*(np.abs(silu(gate + sign * gate_error) - silu(gate)) for sign in (-1, 1)))
        gated, down = silu(gate) * up, w_down[part].astype(np.float64)
        errors = (moved + epsilon("fp32")) * np.abs(up) + np.abs(silu(gate)) * up_error + unit / 2 * np.abs(gated)
        result += gated @ down
        squares += (errors + tiny) ** 2 @ down**2
    return result, 3 * np.sqrt(squares) + unit * np.abs(result) + tiny
