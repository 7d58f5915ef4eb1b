"""Attention's parameters, how its work is cut into tasks for the cores, and the buffers that those need."""

from collections.abc import Iterator
from functools import lru_cache
from heapq import heapreplace
from itertools import product
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, model_validator

import npusim as npu
from npusim import DType, Hardware, as_dtype, ceil_div, round_up, spans
from npusim.kernels.tiles import (
    BLOCK,
    BLOCK_LANES,
    FP32,
    FRACTAL,
    Count,
    FloatType,
    operand_elements,
    reduction_room,
    result_elements,
)


class AttentionParams(npu.Params):
    batch: Count = Field(1, description="Sequences")
    heads: Count = Field(1, description="Heads of q")
    kv_heads: Count | None = Field(None, description="Heads of k and v; by default as many as q has")
    seq: Count = Field(description="Queries")
    seq_kv: Count | None = Field(None, description="Keys; by default as many as queries")
    dim: Count = Field(description="Elements in a head's query, key and value")
    causal: bool = Field(False, description="A query sees no later key. The last query lines up with the last key")
    dtype: FloatType = "fp16"
    scale: float | None = Field(None, gt=0, allow_inf_nan=False, description="Of the scores; by default 1 / sqrt(dim)")
    layout: Literal["interleaved", "row"] = Field(
        "interleaved", description="How GM stores the tensors: token by token, as in a model, or head by head"
    )
    block_q: Annotated[Count, Field(multiple_of=16)] | None = Field(None, description="Queries in a task")
    block_kv: Annotated[Count, Field(multiple_of=16)] | None = Field(None, description="Keys in a step")
    kv_splits: Count | None = Field(None, description="Tasks that share the keys of one block of queries")
    lag: Annotated[Count, Field(le=14)] | None = Field(None, description="Steps by which the scores run ahead")
    handover: Literal["gm", "ub"] | None = Field(None, description="Through a workspace, or the direct paths")
    repack: bool | None = Field(None, description="The vector cores first copy q, k and v into rows of whole blocks")

    @model_validator(mode="after")
    def _heads_form_groups(self) -> "AttentionParams":
        if self.heads % (self.kv_heads or 1):
            raise ValueError(f"heads ({self.heads}) must be a multiple of kv_heads ({self.kv_heads})")
        return self


_MANY_ROUNDS = 8
"""With this many tasks for each core, they even out by themselves."""

_FIXED_KEYS = 64
"""A step's fixed costs, as the keys that take as long, for dealing the tasks."""


class Queries(NamedTuple):
    """The rows of a tile: for each position in turn, the heads, which share their keys."""

    batch: int
    kv_head: int
    heads: range
    positions: range

    @property
    def rows(self) -> int:
        return len(self.heads) * len(self.positions)

    def runs(self, tensor: npu.View, rows: slice) -> Iterator[tuple[slice, npu.View]]:
        """Where some of the tile's rows lie in q or o: each run as rows counted from the first, and its matrix."""
        width, head, position = len(self.heads), self.heads.start, self.positions.start
        if width == 1:
            yield (
                slice(0, rows.stop - rows.start),
                tensor[self.batch, head, position + rows.start : position + rows.stop],
            )
            return
        for number in range(rows.start // width, ceil_div(rows.stop, width)):
            first, end = max(rows.start, number * width), min(rows.stop, (number + 1) * width)
            heads = slice(head + first - number * width, head + end - number * width)
            yield slice(first - rows.start, end - rows.start), tensor[self.batch, heads, position + number]


class AttentionTask(NamedTuple):
    """Some queries against a range of keys. `number` is that of the queries, and `split` that of the range."""

    queries: Queries
    keys: range
    number: int
    split: int
    splits: int


class KeyBlock(NamedTuple):
    """One block of a task's keys. `number` counts the steps of its core."""

    task: AttentionTask
    keys: slice
    number: int

    @property
    def width(self) -> int:
        return self.keys.stop - self.keys.start

    @property
    def first(self) -> bool:
        return self.keys.start == self.task.keys.start

    @property
    def last(self) -> bool:
        return self.keys.stop == self.task.keys.stop


class Partition(NamedTuple):
    """The parameters that say what the tasks are."""

    batch: int
    heads: int
    kv_heads: int
    seq: int
    seq_kv: int
    causal: bool
    block_q: int
    block_kv: int
    kv_splits: int
    lengths: tuple[int, ...] = ()
    """Each sequence's keys, where they have fewer than `seq_kv`."""

    @classmethod
    def of(cls, params: Any) -> "Partition":
        return cls(*(getattr(params, name) for name in cls._fields[:-1]))

    @property
    def packed_heads(self) -> int:
        """Where queries are few, as in decoding, the heads of a group fill a tile together and read the cache once."""
        return min(self.heads // self.kv_heads, self.block_q) if self.seq < self.block_q else 1

    @property
    def tile_count(self) -> int:
        groups = self.batch * self.kv_heads * ceil_div(self.heads // self.kv_heads, self.packed_heads)
        return groups * ceil_div(self.seq, self.block_q // self.packed_heads)

    def tiles(self) -> Iterator[Queries]:
        group, positions = self.heads // self.kv_heads, spans(self.seq, self.block_q // self.packed_heads)[::-1]
        for batch, kv_head, heads in product(range(self.batch), range(self.kv_heads), spans(group, self.packed_heads)):
            mine = range(kv_head * group + heads.start, kv_head * group + heads.stop)
            yield from (Queries(batch, kv_head, mine, range(part.start, part.stop)) for part in positions)

    def tasks(self) -> Iterator[AttentionTask]:
        """Under a causal mask, keys that no query of the tile sees are left out."""
        for number, queries in enumerate(self.tiles()):
            seen = max(1, queries.positions.stop + self.seq_kv - self.seq) if self.causal else self.seq_kv
            seen = self.lengths[queries.batch] if self.lengths else seen
            parts = spans(seen, round_up(ceil_div(max(1, seen), self.kv_splits), self.block_kv))
            for split, part in enumerate(parts):
                yield AttentionTask(queries, range(part.start, part.stop), number, split, len(parts))

    def cost(self, task: AttentionTask) -> int:
        """In keys. Each step, and each task's start and finish, takes as long as some more."""
        steps = ceil_div(len(task.keys), self.block_kv)
        return len(task.keys) + _FIXED_KEYS * (steps + (1 if task.splits == 1 else 4))

    def useful_splits(self, groups: int) -> list[int]:
        """Splitting the keys pays only where whole tasks would leave cores idle."""
        if self.tile_count >= _MANY_ROUNDS * groups:
            return [1]
        counts = {1, 2, 3, 4, *(rounds * groups // self.tile_count for rounds in (1, 2))} - {0}
        return sorted({min(count, ceil_div(self.seq_kv, self.block_kv)) for count in counts})

    def load(self, groups: int) -> tuple[float, float, float, int]:
        """The keys of all tasks, the keys and the steps of the busiest core, and the cores that have any."""
        if self.tile_count >= _MANY_ROUNDS * groups:
            keys = self.seq_kv - self.causal * max(0, min(self.seq, self.seq_kv) - self.block_q) / 2
            rounds = self.tile_count / groups if self.causal else ceil_div(self.tile_count, groups)
            return self.tile_count * keys, rounds * keys, rounds * ceil_div(int(keys), self.block_kv), groups
        shares = [share for share in deal(self, groups) if share]
        total = sum(len(task.keys) for share in shares for task in share)
        lengths = [len(task.keys) for task in max(shares, key=lambda share: sum(map(self.cost, share)))]
        return total, sum(lengths), sum(ceil_div(keys, self.block_kv) for keys in lengths), len(shares)


@lru_cache(8)
def deal(work: Partition, groups: int) -> list[list[AttentionTask]]:
    """Each task goes to the least loaded group of cores.

    The heads go in order, so that the cores share their keys in L2. Only the last few rounds are sorted by length.
    """
    tasks = list(work.tasks())
    tasks[-_MANY_ROUNDS * groups :] = sorted(tasks[-_MANY_ROUNDS * groups :], key=work.cost, reverse=True)
    shares: list[list[AttentionTask]] = [[] for _ in range(groups)]
    loads = [(0, group) for group in range(groups)]
    for task in tasks:
        load, group = loads[0]
        shares[group].append(task)
        heapreplace(loads, (load + work.cost(task), group))
    return shares


def steps_of(work: Partition, tasks: list[AttentionTask]) -> list[KeyBlock]:
    blocks = (
        (task, slice(start, min(start + work.block_kv, task.keys.stop)))
        for task in tasks
        for start in task.keys[:: work.block_kv]
    )
    return [KeyBlock(task, keys, number) for number, (task, keys) in enumerate(blocks)]


def _lane_share(chip: Hardware, rows: int) -> int:
    """The most rows of a tile that one vector core takes."""
    return min(rows, round_up(ceil_div(rows, max(1, chip.vector_cores_per_cube)), _row_multiple(chip)))


def _row_multiple(chip: Hardware) -> int:
    """Where a run of rows may start: its statistics on a block of UB, and its probabilities on an address of L1."""
    return max(BLOCK_LANES, chip.alignment["l1"] // BLOCK)


def lane_rows(chip: Hardware, rows: int, lane: int) -> slice:
    share = _lane_share(chip, rows)
    return slice(min(rows, lane * share), min(rows, (lane + 1) * share))


L1_STAGES = 4
_STRIPS = 8192, 4096
"""Scores that a vector core takes at a time: the first with which everything fits."""


class BufferSizes(NamedTuple):
    """`rows` of a tile, the `share` of them that a vector core has, and the `strip` of those that it takes at a time.

    `side` is that of the Cube's square tiles.
    """

    rows: int
    share: int
    strip: int
    keys: int
    dim: int
    side: int
    slots: int
    dtype: DType

    @classmethod
    def of(cls, params: Any, chip: Hardware) -> "BufferSizes":
        dtype, keys = as_dtype(params.dtype), min(params.block_kv, params.seq_kv)
        rows = min(params.block_q, params.seq * Partition.of(params).packed_heads)
        share = _lane_share(chip, rows)
        unit, rest = _row_multiple(chip), (keys, params.dim, tile_side(chip, dtype), params.lag + 1, dtype)
        ways = [cls(rows, share, min(share, max(1, scores // keys // unit) * unit), *rest) for scores in _STRIPS]
        return next((way for way in ways if way.fit(chip, params.handover == "ub")), ways[-1])

    @property
    def pitch(self) -> int:
        return round_up(self.keys, self.dtype.per_block)

    @property
    def out_size(self) -> int:
        return self.share * round_up(self.dim, self.dtype.per_block)

    def fit(self, chip: Hardware, direct: bool) -> bool:
        scores = (self.slots * self.share if direct else 2 * self.strip) * self.pitch
        statistics = (3 * self.slots + 2 + 2 * BLOCK_LANES) * round_up(self.share, BLOCK_LANES)
        wide = scores + 2 * self.out_size + self.strip * reduction_room(chip, self.keys) + statistics + self.pitch
        narrow = max(self.strip * self.pitch, self.out_size) * (1 if direct else 2)
        ub = FP32.nbytes(wide) + self.dtype.nbytes(narrow) + self.strip * round_up(self.keys, 256) // 8
        probabilities = self.slots * self.pitch if direct else L1_STAGES * self.side
        l1 = round_up(self.rows, FRACTAL) * (2 * round_up(self.dim, FRACTAL) + probabilities) + L1_STAGES * self.side**2
        return ub <= chip.buffers["ub"] and self.dtype.nbytes(l1) <= chip.buffers["l1"]


def tile_side(chip: Hardware, dtype: DType) -> int:
    most = min(operand_elements(chip, dtype), result_elements(chip), chip.buffers["l1"] // dtype.nbytes(4 * L1_STAGES))
    return max(FRACTAL, 1 << (min(most, chip.cube.max_extent**2).bit_length() - 1) // 2)
