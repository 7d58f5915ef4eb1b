"""Flash attention: the Cube makes scores and weighted values, and the vector cores the softmax between them."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

import npusim as npu
from npusim import Hardware, as_dtype, ceil_div, error, round_up, spans
from npusim.kernels.attention.candidates import REPACKED, candidates
from npusim.kernels.attention.stages import CubeSide, Direct, ThroughGm, VectorSide
from npusim.kernels.attention.work import AttentionParams, BufferSizes, Partition, deal, steps_of
from npusim.kernels.formats import HOST_CHUNK, epsilon, finite_or_zero, smallest

_LEAST_PER_BLOCK = 20
"""Instructions for a block of scores, with room for the half that a causal mask skips."""


@npu.kernel(units="mixed", params=AttentionParams)
def flash_attention(core: npu.Core, tensors: Mapping[str, npu.View], params: Any) -> None:
    """o = softmax(scale * q @ k.T) @ v, a block of keys at a time, so that the scores are never all stored."""
    work = Partition.of(params)
    core.expect_instructions(work.tile_count * ceil_div(params.seq_kv, params.block_kv) * _LEAST_PER_BLOCK)
    attend(core, work, params, {**tensors, **_repacked(core, tensors)} if params.repack else tensors, CubeSide)


def attend(
    core: npu.Core, work: Partition, params: Any, tensors: Mapping[str, npu.View], cube_side: Callable[..., CubeSide]
) -> None:
    """Run this core's stages of its tasks."""
    core.scalar_work("tiling")
    shares, sizes = deal(work, core.groups), BufferSizes.of(params, core.chip)
    steps = steps_of(work, shares[core.group])
    channel = ThroughGm(core, sizes, tensors) if params.handover == "gm" else Direct(core, sizes, len(steps))

    # Each stage runs some steps behind the newest scores, so that neither kind of core waits for the other.
    stages = []
    if core.has_cube:
        cube = cube_side(core, channel, tensors)
        stages += [("scores", cube.score, 0), ("weighted values", cube.weigh, params.lag)]
    if core.has_vector:
        vector = VectorSide(core, channel, params, tensors)
        stages += [("softmax", vector.softmax, 0), ("output", vector.accumulate, params.lag)]
    for now in core.metered(range(len(steps) + params.lag), len(steps) * core.count):
        for name, stage, behind in stages:
            if 0 <= now - behind < len(steps):
                with core.region(name):
                    stage(steps[now - behind])

    if core.has_vector and params.kv_splits > 1:
        with core.region("combine splits"):
            core.sync_all(among="vector")
            for task in core.my_tasks([t for share in shares for t in share if t.split == 1], by_group=True):
                vector.combine(task)


def _repacked(core: npu.Core, tensors: Mapping[str, npu.View]) -> dict[str, npu.View]:
    """q, k and v in rows that start on a block, which load into L1 several times as fast."""
    dim, dtype = tensors["q"].shape[-1], tensors["q"].dtype
    if core.has_vector:
        with core.scope(), core.region("repack"):
            most = max(1, min(REPACKED, core.ub.free // dtype.nbytes(2)) // round_up(dim, dtype.per_block))
            tiles = core.ub.ring(2, (most, dim), dtype)
            for name in "qkv":
                source, target = tensors[name], tensors[f"{name}_padded"]
                height = min(most, ceil_div(source.size // dim, core.count))
                for batch, head, rows in core.my_tiles(source.shape[:3], (1, 1, height)):
                    core.copy(tile := tiles.next(rows, dim), source[batch.start, head.start, rows])
                    core.copy(target[batch.start, head.start, rows, :dim], tile)
    core.sync_all()
    return {name: tensors[f"{name}_padded"][:, :, :, :dim] for name in "qkv"}


@flash_attention.infer
def _infer(q: Any, k: Any, v: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    if cache := k or v:
        found |= dict(zip(("batch", "kv_heads", "seq_kv", "dim"), cache.shape, strict=True), dtype=cache.dtype)
    if q:
        found |= dict(zip(("batch", "heads", "seq", "dim"), q.shape, strict=True), dtype=q.dtype)
    return found


@flash_attention.defaults
def _defaults(params: AttentionParams, chip: Hardware) -> dict[str, Any]:
    handover = "ub" if chip.path("l0c", "ub") and chip.path("ub", "l1") else "gm"
    return {"kv_heads": params.heads, "seq_kv": params.seq, "scale": params.dim**-0.5, "handover": handover}


flash_attention.candidates(candidates)


@flash_attention.tensors
def _tensors(params: Any, chip: Hardware, cores: int) -> dict[str, Any]:
    sizes, dtype = BufferSizes.of(params, chip), params.dtype
    if params.block_q > sizes.side:
        raise error("input", f"block_q is at most {sizes.side} for {dtype} on {chip.name}, which its L0 buffers limit")
    queries = params.batch, params.heads, params.seq, params.dim
    cache = params.batch, params.kv_heads, params.seq_kv, params.dim
    cached = params.seq_kv > params.seq  # otherwise the launch before made the keys along with the queries
    pitch = round_up(params.dim, as_dtype(dtype).per_block)
    padded = zip("qkv", (queries, cache, cache), strict=True) if params.repack else ()
    return {
        **{f"{name}_padded": npu.Workspace((*shape[:-1], pitch), dtype) for name, shape in padded},
        "q": npu.Input(queries, dtype, params.layout),
        "k": npu.Input(cache, dtype, params.layout, weight=cached),
        "v": npu.Input(cache, dtype, params.layout, weight=cached),
        "o": npu.Output(queries, dtype, params.layout),
        **workspaces(params, chip, cores),
    }


def workspaces(params: Any, chip: Hardware, cores: int) -> dict[str, Any]:
    """What passes between the two kinds of core, and between the splits of a task."""
    sizes, dtype = BufferSizes.of(params, chip), params.dtype
    slots, splits = (cores, sizes.slots, sizes.rows), (Partition.of(params).tile_count, params.kv_splits)
    through_gm, split = params.handover == "gm", params.kv_splits > 1
    return {
        "scores": npu.Workspace((*slots, params.block_kv), "fp32") if through_gm else None,
        "probabilities": npu.Workspace((*slots, params.block_kv), dtype) if through_gm else None,
        "weighted": npu.Workspace((*slots, params.dim), "fp32") if through_gm else None,
        "partial_o": npu.Workspace((*splits, sizes.rows, params.dim), "fp32") if split else None,
        "partial_stats": npu.Workspace((*splits, 2, sizes.rows), "fp32") if split else None,
    }


@flash_attention.reference
def _reference(q: np.ndarray, k: np.ndarray, v: np.ndarray, params: Any) -> dict[str, npu.Expect]:
    """The plain formula in float64. A query that sees no key gives zeros."""
    o, atol = np.empty(q.shape, np.float32), np.empty(q.shape, np.float32)
    for batch, head in np.ndindex(q.shape[:2]):
        keys, values = (each[batch, head * params.kv_heads // params.heads] for each in (k, v))
        for rows in spans(params.seq, ceil_div(4 * HOST_CHUNK, max(params.seq_kv, params.dim))):
            hidden = (params.seq - 1 - np.arange(rows.start, rows.stop)) * params.causal
            place = batch, head, rows
            o[place], atol[place] = attended(q[place], keys, values, params.seq_kv - hidden, params)
    return {"o": npu.Expect(o, atol, epsilon(params.dtype))}


def attended(q: np.ndarray, k: np.ndarray, v: np.ndarray, seen: np.ndarray, params: Any) -> tuple[Any, Any]:
    """The results of queries that each see so many keys, and the error allowed in them."""
    queries, count = q.astype(np.float64) * params.scale, max(1, seen.max())
    parts, logits, longest_key = spans(count, ceil_div(HOST_CHUNK, params.dim)), np.empty((len(q), count)), 0.0
    for part in parts:
        keys = k[part].astype(np.float64)
        logits[:, part] = queries @ keys.T
        longest_key = max(longest_key, finite_or_zero(np.linalg.norm(keys, axis=1)).max())
    logits[np.arange(count) >= seen[:, None]] = -np.inf
    weights = np.exp(logits - np.maximum(logits.max(axis=1, keepdims=True), -1e300))
    total = np.maximum(weights.sum(axis=1, keepdims=True), 1e-300)
    o, magnitudes, squares = np.zeros(q.shape), np.zeros(q.shape), np.zeros(params.dim)
    for part in parts:
        values = v[part].astype(np.float64)
        if not np.isfinite(values).all():  # such a value reaches only the queries that see it, which 0 × NaN would not
            reaching = np.cumsum(np.pad(values - finite_or_zero(values), [(1, 0), (0, 0)]), axis=0)
            o += reaching[(seen - part.start).clip(0, len(values))]
            values = finite_or_zero(values)
        o += weights[:, part] @ values
        magnitudes += weights[:, part] @ np.abs(values)
        squares += np.einsum("kd,kd->d", values, values)
    # A weight is rounded to the type, and exp turns the rounding of its fp32 logit into a relative error.
    relative = epsilon(params.dtype) / 2 + epsilon("fp32") * (8 + np.linalg.norm(queries, axis=1) * longest_key)
    underflow = smallest(params.dtype) * (1 + np.sqrt(squares) / np.maximum(total, 1))
    return o / total, finite_or_zero(relative[:, None] * magnitudes / total + underflow)


@flash_attention.tunable
def _choices(block_q: int, block_kv: int, kv_splits: int, lag: int) -> dict[str, Any]:
    return {
        "block_q": [block_q, *([block_q // 2] if block_q % 32 == 0 else [])],
        "block_kv": [block_kv, *([block_kv // 2] if block_kv % 32 == 0 else []), 2 * block_kv],
        "kv_splits": list(dict.fromkeys([kv_splits, 1, 2, 3, 4])),
        "lag": list(dict.fromkeys([lag, 1, 2, 3])),
    }
