"""Attention of one new token of each sequence to a paged cache. The stages are flash attention's."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, model_validator

import npusim as npu
from npusim import Hardware, as_dtype, ceil_div, round_up, spans
from npusim.kernels.attention import attend, attended, flash_attention, workspaces
from npusim.kernels.attention.candidates import candidates
from npusim.kernels.attention.stages import PROBABILITIES, SCORES, WEIGHTED, Channel, CubeSide, ThroughGm
from npusim.kernels.attention.work import AttentionParams, KeyBlock, Partition, tile_side
from npusim.kernels.formats import epsilon
from npusim.kernels.llm.cache import CACHE_AXES
from npusim.kernels.llm.indices import require_within
from npusim.kernels.tiles import FRACTAL, Candidates, Count, FloatType, sizes_of

_STRETCH = 2
"""How much wider a tile of packed heads may be than the Cube's square."""


class PagedParams(npu.Params):
    batch: Count = Field(1, description="Sequences")
    heads: Count = Field(1, description="Heads of q")
    kv_heads: Count | None = Field(None, description="Heads of the caches; by default as many as q has")
    dim: Count = Field(description="Elements in a head")
    seq_kv: Count | None = Field(None, description="Each length, where lengths is not given")
    block_size: Count = Field(128, description="Tokens in a block")
    blocks: Count | None = Field(None, description="Blocks in each cache; by default just enough")
    max_blocks: Count | None = Field(None, description="Columns of block_table; by default just enough")
    dtype: FloatType = "fp16"
    scale: float | None = Field(None, gt=0, allow_inf_nan=False, description="Of the scores; by default 1 / sqrt(dim)")
    block_kv: Annotated[Count, Field(multiple_of=16)] | None = Field(None, description="Keys in a step")
    kv_splits: Count | None = Field(None, description="Tasks that share the keys of one sequence")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.heads % (self.kv_heads or 1):
            raise ValueError(f"heads ({self.heads}) must be a multiple of kv_heads ({self.kv_heads})")
        if not (self.seq_kv or self.max_blocks or self.blocks):
            raise ValueError("'seq_kv' is missing")
        if (self.seq_kv or 0) > self.capacity:
            raise ValueError(f"seq_kv is {self.seq_kv}, but a row of block_table holds only {self.capacity} tokens")
        return self

    @property
    def capacity(self) -> int:
        """The most tokens that a sequence can have."""
        needed = ceil_div(self.seq_kv, self.block_size) if self.seq_kv else self.blocks or 1
        return (self.max_blocks or needed) * self.block_size

    def packed(self, chip: Hardware) -> int:
        """The heads of the cache that a task takes together, since one alone would use only a part of each request."""
        dtype, kv_heads, memory = as_dtype(self.dtype), self.kv_heads or self.heads, chip.memory
        side, request = tile_side(chip, dtype), min(memory.line, memory.max_request or memory.line)
        if self.dim % FRACTAL or side < 2 * FRACTAL or chip.path("l0c", "ub"):
            return 1
        most = min(request // dtype.nbytes(self.dim), _STRETCH * side // self.dim, side // 4 * kv_heads // self.heads)
        return max(count for count in range(1, max(1, most) + 1) if kv_heads % count == 0)

    def as_flash(self, chip: Hardware) -> AttentionParams:
        """The same queries over a plain cache that is as long as a sequence can be, with packed heads as one."""
        given = self.model_dump(include=set(AttentionParams.model_fields), exclude_none=True)
        kv_heads = (self.kv_heads or self.heads) // self.packed(chip)
        rows = min(round_up(self.heads // kv_heads, FRACTAL), max(FRACTAL, tile_side(chip, as_dtype(self.dtype)) // 4))
        given |= {"seq": 1, "seq_kv": self.capacity, "repack": False, "lag": 1, "block_q": rows, "kv_heads": kv_heads}
        return AttentionParams(**flash_attention.hooks["defaults"](AttentionParams(**given), chip) | given)


class PagedCubeSide(CubeSide):
    """Finds each tile of keys or values through the block table."""

    def __init__(self, core: npu.Core, channel: Channel, tensors: Mapping[str, npu.View], stretch: int = 1) -> None:
        super().__init__(core, channel, tensors, stretch)
        self._table, self._blocks = (table := tensors["block_table"]), core.peek(table)
        self._per_line = max(1, core.chip.scalar.cache_line // table.dtype.nbytes(1))
        self._lines: set[tuple[int, int]] = set()

    def repeat(self, stage: Callable[[KeyBlock], None], step: KeyBlock, cache: npu.View, *more: npu.View) -> None:
        stage(step)  # each step's pages lie in another pattern

    def fetch(self, cache: npu.View, step: KeyBlock, columns: slice, dims: slice) -> npu.View:
        queries, size = step.task.queries, cache.shape[1]
        first, stop = step.keys.start + columns.start, step.keys.start + columns.stop
        tile = self.tiles.next(columns, dims)
        for page in range(first // size, ceil_div(stop, size)):
            if (line := (queries.batch, page // self._per_line)) not in self._lines:
                self._lines.add(line)  # the rest of the line is then in the Scalar unit's cache
                self.core.load(self._table[queries.batch, page])
            low, high, block = max(first, page * size), min(stop, page * size + size), self._blocks[queries.batch, page]
            source = cache[int(block), low - page * size : high - page * size, queries.kv_head, dims]
            self.core.copy(tile[low - first : high - first], source)
        return tile


class PackedCubeSide(PagedCubeSide):
    """A tile holds several heads side by side. All the queries meet each head, and only its own rows leave L0C."""

    channel: ThroughGm

    def __init__(self, core: npu.Core, channel: Channel, tensors: Mapping[str, npu.View]) -> None:
        super().__init__(core, channel, tensors, _STRETCH)
        self._all, dim = slice(0, self.k.shape[-1]), channel.sizes.dim
        rows = spans(channel.sizes.rows, channel.sizes.rows * dim // self._all.stop)
        self._heads = list(zip(rows, spans(self._all.stop, dim), strict=True))

    def score(self, step: KeyBlock) -> None:
        self.take_queries(step)
        for columns in spans(step.width, self.side):
            keys = self.fetch(self.k, step, columns, self._all)
            for rows, dims in self._heads:
                result = self.product.start(len(self.queries), len(keys))
                self._add(self.queries, keys[:, dims].T)
                self.channel.put_scores(step, columns, result[rows], rows.start)
        self.channel.signal(SCORES, "fix")

    def weigh(self, step: KeyBlock) -> None:
        self.channel.wait(PROBABILITIES, self.channel.departure)
        result = self.product.start(step.task.queries.rows, self._all.stop)
        for columns in spans(step.width, self.side):
            self._add(self.channel.get_probabilities(step, columns), self.fetch(self.v, step, columns, self._all))
        for rows, dims in self._heads:
            self.channel.put_weighted(step, slice(None), result[rows, dims], rows.start)
        self.channel.signal(WEIGHTED, "fix")

    def _add(self, a: npu.View, b: npu.View) -> None:
        for depth in spans(len(b), self.side // _STRETCH):
            self.product.add(a[:, depth], b[depth])


@npu.kernel(units="mixed", params=PagedParams)
def paged_attention(
    core: npu.Core, block_table: npu.View, lengths: npu.View, tensors: Mapping[str, npu.View], params: Any
) -> None:
    """o = softmax(scale * q @ k.T) @ v for one token of each sequence, whose cache lies in scattered blocks."""
    counts, blocks, plain = core.peek(lengths), len(tensors["k_cache"]), params.as_flash(core.chip)
    if core.index == 0:
        meaning = f"a row of block_table has {block_table.shape[1]} blocks of {params.block_size}"
        require_within("lengths", counts, 0, params.capacity, meaning)
        used = np.arange(block_table.shape[1]) * params.block_size < counts[:, None]
        require_within("block_table", core.peek(block_table), 0, blocks - 1, f"the caches have {blocks} blocks", used)
    core.load(lengths[core.group % len(lengths)])
    q, o = (tensors[name][:, :, None] for name in "qo")
    if core.has_vector and not counts.all():
        with core.scope():
            core.fill(zeros := core.ub.alloc(params.dim, o.dtype), 0)
            for number in core.my_tasks(np.flatnonzero(np.repeat(counts == 0, params.heads))):
                core.copy(o[divmod(int(number), params.heads)], zeros)
    if not counts.all():
        core.sync_all()  # the Cube may write UB
    work = Partition.of(plain)._replace(lengths=tuple(counts.tolist()))
    k, v = (tensors[name].reshape(blocks, params.block_size, plain.kv_heads, -1) for name in ("k_cache", "v_cache"))
    cube_side = PackedCubeSide if plain.kv_heads < params.kv_heads else PagedCubeSide
    attend(core, work, plain, {**tensors, "q": q, "o": o, "k": k, "v": v}, cube_side)


@paged_attention.infer
def _infer(q: Any, k_cache: Any, v_cache: Any, block_table: Any, lengths: Any) -> dict[str, Any]:
    found: dict[str, Any] = {"batch": lengths and lengths.size}
    if block_table:
        found["batch"], found["max_blocks"] = block_table.shape
    return found | sizes_of(k_cache or v_cache, *CACHE_AXES) | sizes_of(q, "batch", "heads", "dim")


@paged_attention.candidates
def _candidates(params: PagedParams, chip: Hardware, cores: int) -> Candidates:
    plain = params.as_flash(chip)
    for settings, sketch in candidates(plain.model_copy(update={"dim": params.dim * params.packed(chip)}), chip, cores):
        chosen = {name: settings[name] for name in ("block_kv", "kv_splits")}
        yield chosen | {"kv_heads": params.kv_heads or params.heads, "scale": plain.scale}, sketch


@paged_attention.tensors
def _tensors(params: Any, chip: Hardware, cores: int) -> dict[str, Any]:
    table = params.batch, params.capacity // params.block_size
    blocks = params.blocks or table[0] * table[1]
    cache, queries = (blocks, params.block_size, params.kv_heads, params.dim), (params.batch, params.heads, params.dim)
    length = params.seq_kv or params.capacity
    return {
        "q": npu.Input(queries, params.dtype),
        "k_cache": npu.Input(cache, params.dtype, weight=True),
        "v_cache": npu.Input(cache, params.dtype, weight=True),
        "block_table": npu.Input(table, "int32", random=lambda rng, shape: np.resize(rng.permutation(blocks), shape)),
        "lengths": npu.Input(params.batch, "int32", random=lambda rng, shape: np.full(shape, length)),
        "o": npu.Output(queries, params.dtype),
        **workspaces(params.as_flash(chip), chip, cores),
    }


@paged_attention.reference
def _reference(q: np.ndarray, block_table: np.ndarray, lengths: np.ndarray, tensors: Any, params: Any) -> Any:
    """The plain formula in float64. A sequence of no tokens gives zeros."""
    o, atol, group = np.zeros(q.shape, np.float32), np.zeros(q.shape, np.float32), params.heads // params.kv_heads
    for batch in np.flatnonzero(lengths):
        pages, offsets = np.divmod(np.arange(lengths[batch]), params.block_size)
        k, v = (tensors[name][block_table[batch, pages], offsets] for name in ("k_cache", "v_cache"))
        for head in range(params.kv_heads):
            place, seen = (batch, slice(head * group, head * group + group)), np.full(group, lengths[batch])
            o[place], atol[place] = attended(q[place], k[:, head], v[:, head], seen, params)
    return {"o": npu.Expect(o, atol, epsilon(params.dtype))}
