"""Writing new keys and values into a paged cache."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from pydantic import Field, model_validator

import npusim as npu
from npusim import Hardware, as_dtype, ceil_div, error
from npusim.kernels.llm.indices import IndexReader, require_within, runs
from npusim.kernels.rows import RowParams, RowTiles, RowWork, choose_tiles
from npusim.kernels.tiles import Count, sizes_of

_SKIP = -1
CACHE_AXES = "blocks", "block_size", "kv_heads", "dim"


class AppendParams(RowParams):
    tokens: Count = Field(description="The first axis of k and v")
    kv_heads: Count = Field(description="Heads of each token")
    dim: Count = Field(description="Elements in a head")
    blocks: Count | None = Field(None, description="Blocks in each cache; by default just enough for the tokens")
    block_size: Count = Field(128, description="Tokens in a block")

    @model_validator(mode="after")
    def _slots_are_int32(self) -> "AppendParams":
        if (self.blocks or 1) * self.block_size > 2**31:
            raise ValueError("the cache has more slots than an int32 can number")
        return self


def _work(params: AppendParams, chip: Hardware) -> RowWork:
    columns = params.kv_heads * params.dim
    return RowWork(params.tokens, columns, as_dtype(params.dtype), 2, 0, 0, lambda tile: 8 * tile[0])


def _require_distinct(slots: np.ndarray) -> None:
    order = np.argsort(slots, kind="stable")
    if (twice := (np.diff(slots[order]) == 0) & (slots[order[1:]] != _SKIP)).any():
        first, second = order[twice.argmax() :][:2]
        raise error("input", f"slots[{first}] and slots[{second}] are both {slots[first]}, but a slot holds one token")


@npu.kernel(params=AppendParams)
def kv_append(
    core: npu.Core, k: npu.View, v: npu.View, slots: npu.View, k_cache: npu.View, v_cache: npu.View, params: Any
) -> None:
    """Copies each token's key and value to its slot of the caches, in place."""
    core.scalar_work("vector_tiling")
    tiles = RowTiles(core, work := _work(params, core.chip), params.tile, params.stages)
    k, v, *caches = (each.reshape(-1, work.columns) for each in (k, v, k_cache, v_cache))
    if core.index == 0:
        meaning = f"the caches have {len(k_cache)} blocks of {params.block_size}, and {_SKIP} skips a token"
        require_within("slots", core.peek(slots), _SKIP, len(caches[0]) - 1, meaning)
        _require_distinct(core.peek(slots))
    reader = IndexReader(core, tiles.tile[0])

    def load(place: tuple[slice, slice]) -> tuple[Iterator[int], npu.View, npu.View]:
        return reader.fetch(slots[place[0]]), tiles.load(k[place]), tiles.load(v[place], 1)

    for (_, columns), (indices, *loaded) in tiles.ahead(tiles.mine(), load):
        for rows, targets in runs(indices):
            for cache, tile in zip(caches, loaded, strict=True):
                core.copy(cache[targets, columns], tile[rows])


@kv_append.infer
def _infer(k: Any, v: Any, slots: Any, k_cache: Any, v_cache: Any) -> dict[str, Any]:
    of_cache = sizes_of(k_cache or v_cache, *CACHE_AXES)
    return {"tokens": slots and slots.size} | of_cache | sizes_of(k or v, "tokens", "kv_heads", "dim")


@kv_append.tensors
def _tensors(tokens: int, kv_heads: int, dim: int, blocks: int | None, block_size: int, dtype: str) -> dict[str, Any]:
    blocks = blocks or ceil_div(tokens, block_size)

    def any_slots(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        """As an engine gives them: runs in scattered blocks, or single tokens if there is a block for each."""
        if (run := ceil_div(tokens, blocks)) > block_size:
            raise error(
                "input", f"{tokens} tokens do not fit the caches' {blocks * block_size} slots. Give more blocks"
            )
        owners = rng.choice(blocks, ceil_div(tokens, run), replace=False)
        starts = owners * block_size + rng.integers(0, block_size - run + 1, len(owners))
        return np.add.outer(starts, np.arange(run)).reshape(-1)[:tokens]

    new, cache = (tokens, kv_heads, dim), (blocks, block_size, kv_heads, dim)
    return {
        "k": npu.Input(new, dtype),
        "v": npu.Input(new, dtype),
        "slots": npu.Input(tokens, "int32", random=any_slots),
        "k_cache": npu.Input(cache, dtype, weight=True),
        "v_cache": npu.Input(cache, dtype, weight=True),
    }


@kv_append.reference
def _reference(slots: np.ndarray, tensors: Any) -> dict[str, npu.Expect]:
    expected, kept = {}, slots != _SKIP
    for name in "kv":
        cache = tensors[f"{name}_cache"].copy()
        cache[np.divmod(slots[kept], cache.shape[1])] = tensors[name][kept]
        expected[f"{name}_cache"] = npu.Expect(cache)
    return expected


choose_tiles(kv_append, _work)
