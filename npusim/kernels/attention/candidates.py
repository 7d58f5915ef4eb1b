"""The blocks, splits and lags that fit, each with what its cores do in counts."""

from itertools import product
from math import ceil
from typing import Any

import npusim as npu
from npusim import Hardware, as_dtype, ceil_div, round_up
from npusim.kernels.attention.work import L1_STAGES, BufferSizes, Partition, tile_side
from npusim.kernels.tiles import BLOCK, FP32, FRACTAL, Candidates, repeat_lanes

_KEY_BLOCKS = 1024, 512, 256, 128, 64, 32, 16
_BLOCKS_TRIED = 3
"""Of the largest that fit."""
REPACKED = 16384
"""Elements that a vector core repacks at a time."""


def candidates(params: Any, chip: Hardware, cores: int) -> Candidates:
    dtype, direct = as_dtype(params.dtype), params.handover == "ub"
    side = tile_side(chip, dtype)
    heights = [params.block_q] if params.block_q else [side >> shift for shift in range(side.bit_length() - 4)]
    lags = [params.lag] if params.lag else [1] if chip.sync.cross_core_limit < 3 else [1, 2] if direct else [2]
    unaligned = dtype.nbytes(params.dim) % BLOCK > 0 and params.dim <= REPACKED
    reread = params.seq * params.heads // params.kv_heads > FRACTAL  # one block of queries reads each key only once
    repacks = [params.repack] if params.repack is not None else [False, True] if unaligned and reread else [False]
    seen = set[BufferSizes]()

    def pitch(repacked: bool) -> int:
        between = params.kv_heads if params.layout == "interleaved" else 1
        return dtype.nbytes(round_up(params.dim, dtype.per_block) if repacked else between * params.dim)

    for block_q, lag in product(heights, lags):
        trials = [
            params.model_copy(update={"block_q": block_q, "block_kv": block_kv, "kv_splits": 1, "lag": lag})
            for block_kv in ([params.block_kv] if params.block_kv else _KEY_BLOCKS)
        ]
        trials = [each for each in trials[:-1] if params.block_kv or each.block_kv < 2 * params.seq_kv] + trials[-1:]
        fitting = [each for each in trials if BufferSizes.of(each, chip).fit(chip, direct)][:_BLOCKS_TRIED]
        # If nothing fits, the allocation says by how much.
        for trial in fitting or trials[-1:] * (not seen and (block_q, lag) == (heights[-1], lags[-1])):
            work, sizes = Partition.of(trial), BufferSizes.of(trial, chip)
            if sizes in seen:  # the block is taller than all the queries
                continue
            seen.add(sizes)
            for splits, repack in product(
                [params.kv_splits] if params.kv_splits else work.useful_splits(cores), repacks
            ):
                settings = {"block_q": block_q, "block_kv": work.block_kv, "kv_splits": splits, "lag": lag}
                sketch = npu.Sketch(chip, cores, "mixed")
                if repack:
                    _repack(sketch, params, cores)
                _attend(sketch, work._replace(kv_splits=splits), sizes, cores, direct, repack, pitch(repack))
                yield settings | {"repack": repack}, sketch


def _repack(sketch: npu.Sketch, params: Any, cores: int) -> None:
    rows = params.batch * (params.heads * params.seq + 2 * params.kv_heads * params.seq_kv)
    lanes, width = max(1, sketch.chip.vector_cores_per_cube), as_dtype(params.dtype).nbytes(params.dim)
    each = max(1, min(REPACKED // params.dim, ceil_div(rows, 3 * cores * lanes)))
    sketch.loop(rows / each / lanes, cores=cores)
    load = sketch.copy("gm", "ub", width, each, pitch=width)
    sketch.ring(2, load, sketch.copy("ub", "gm", width, each, pitch=round_up(width, BLOCK)))


def _attend(
    sketch: npu.Sketch, work: Partition, sizes: BufferSizes, cores: int, direct: bool, repacked: bool, pitch: int
) -> None:
    """A task of this loop is one step. The keys lie `pitch` apart."""
    total, keys, steps, busy = work.load(cores)
    rows, share, dtype, dim, width = (
        sizes.rows,
        sizes.share,
        sizes.dtype,
        sizes.dim,
        ceil_div(int(keys), int(steps) or 1),
    )
    across, deep = ceil_div(width, sizes.side), ceil_div(dim, sizes.side)
    columns, dims, tiles, strips = (
        ceil_div(width, across),
        min(dim, sizes.side),
        across * deep,
        ceil_div(share, sizes.strip),
    )
    lanes = repeat_lanes(sketch.chip)
    sketch.loop(total / width, steps, busy)

    cache = 0 if repacked else dtype.nbytes(2 * work.batch * work.kv_heads * work.seq_kv * dim)
    sharers = min(busy, work.tile_count / (work.batch * work.kv_heads)) ** 0.5
    loads = [
        sketch.copy(
            *("gm", "l1", dtype.nbytes(part), columns),
            pitch=pitch,
            times=2 * across * count,
            distinct=cache * part * count / dim,
            weight=work.seq_kv > work.seq,
            sharers=sharers,
            fractals=True,
        )
        for part, count in ((dims, dim // dims), (dim % dims, 1))
        if part
    ]
    to_a = sketch.copy("l1", "l0a", dtype.nbytes(round_up(rows, 16) * dim // deep), times=2 * tiles)
    to_b = sketch.copy("l1", "l0b", dtype.nbytes(columns * dim // deep), times=2 * tiles)
    mmad = sketch.mmad(rows, columns, dim / deep, dtype, times=2 * tiles, batch=2 * tiles)
    sketch.ring(2, to_a, to_b, mmad, turns=2 * tiles)
    sketch.ring(L1_STAGES, *loads, to_b, turns=2 * tiles)

    target, across_gm = "ub" if direct else "gm", FP32.nbytes(work.block_kv)
    scores = sketch.copy(
        "l0c", target, FP32.nbytes(columns), rows, pitch=across_gm, times=across, batch=across, elements=rows * columns
    )
    weighted = sketch.copy("l0c", target, FP32.nbytes(dim), rows, elements=rows * dim)
    for drain in (scores, weighted):
        drain.latency += 2 * sketch.chip.sync.cross_core_cycles * (not sketch.chip.coupled)  # a flag each way
    strip = share / strips
    softmax = sketch.vector(
        FP32.nbytes(round_up(width, lanes)) * strip * 7 + strip * 4096, 16, times=strips, batch=strips
    )
    sketch.vector(FP32.nbytes(round_up(dim, lanes)) * share * 2.5, 8)
    chain = [mmad, scores, softmax]
    chain.append(sketch.copy("ub", "l1" if direct else "gm", dtype.nbytes(width), strip, times=strips))
    if not direct:
        chain.append(sketch.copy("gm", "ub", FP32.nbytes(width), strip, times=strips, distinct=0))
        sketch.copy("gm", "ub", FP32.nbytes(dim), share, distinct=0)
        apart = dtype.nbytes(work.block_kv)
        chain.append(
            sketch.copy(
                "gm",
                "l1",
                dtype.nbytes(columns),
                rows,
                pitch=apart,
                times=tiles,
                batch=tiles,
                distinct=0,
                fractals=True,
            )
        )
    trips = ceil(steps / sizes.slots)  # a last one takes as long, however few of the slots it fills
    sketch.ring(steps / trips, *chain, to_a, weighted)

    if work.kv_splits > 1:
        sketch.loop(work.tile_count, cores=busy)
        parts = sketch.copy("gm", "ub", FP32.nbytes(dim) // 3, share, times=3 * work.kv_splits, distinct=0)
        sketch.ring(
            1, parts, sketch.vector(FP32.nbytes(dim) * share * 3, 16, times=work.kv_splits), turns=work.kv_splits
        )
        sketch.copy("ub", "gm", dtype.nbytes(dim), share)
