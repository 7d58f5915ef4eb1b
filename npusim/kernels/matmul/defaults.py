"""Parameters that were left unset, chosen to suit the shape, the type, the chip and the parameters that were set."""

from collections import Counter
from collections.abc import Iterator
from itertools import product
from math import gcd
from typing import Any

from npusim.hardware.model import Hardware
from npusim.isa.dtypes import BLOCK
from npusim.isa.layouts import FRACTAL, ceil_div, round_up
from npusim.kernels.matmul.spec import Spec
from npusim.kernels.matmul.tiling import Tiling, notches

WIDE_ROW = 512
"""Bytes in a row that GM delivers at full speed."""

LONGEST_SIDE = 512
"""The largest m or n that is considered for a tile."""

_SUSTAINED = 0.75
"""The share of L2's bandwidth that is counted on."""


def choose(spec: Spec) -> dict[str, Any]:
    """A value for every parameter. Refuses a set of tiles that does not fit."""
    spec.check()
    params, chip = spec.params, spec.chip
    tiling = best_tiling(spec)
    tiling.check(spec)
    chosen = {
        **tiling.params(spec),
        "m": params.m or sum(params.rows),
        "dtype_b": spec.name_b,
        "out_dtype": spec.out.name,
        "unit_flag": chip.cube.unit_flag and tiling.l0c_stages == 1,
        "preload": True,
        "shuffle_k": chip.memory.l2_gbps is not None,
        "vector_mode": max(params.rows) == 1 and params.layout_a == "row" and _has_vector_mode(spec),
    }
    if spec.hands_over:
        chosen["handover_stages"] = 1 if params.handover == "ub" else 2
    if not params.grid:
        chosen["swizzle"] = usual_swizzle(spec)
    return chosen


def usual_swizzle(spec: Spec) -> list[int]:
    if spec.params.full_load != "none":
        return [1, int(spec.params.full_load == "b")]
    return [3, int(max(spec.params.rows) <= spec.params.n)]


def best_tiling(spec: Spec) -> Tiling:
    """The one with the lowest estimate among those that fit. If none does, one whose refusal says why."""
    given = spec.params.l1_tile or spec.params.l0_tile
    if given:
        return complete(spec, *given[:2])
    shapes = sorted(tile_shapes(spec), key=lambda shape: estimate(spec, *shape))
    tilings = (complete(spec, *shape) for shape in shapes)
    return next((tiling for tiling in tilings if tiling.fits(spec)), None) or complete(spec, *min(shapes))


def tile_shapes(spec: Spec) -> list[tuple[int, int]]:
    """The m and n worth considering: those that L0C holds, up to the extents of C."""
    sides = []
    for extent, multiple in zip(_extents(spec), spec.multiples, strict=True):
        whole = min(round_up(extent, multiple), LONGEST_SIDE)
        sides.append(sorted({whole, *notches(multiple, whole)}))
    room = spec.chip.buffers["l0c"] // 4 // (spec.params.l0c_stages or 1)
    return [(m, n) for m, n in product(*sides) if m * n <= room] or [spec.multiples]


def complete(spec: Spec, m: int, n: int) -> Tiling:
    """Depths and buffer counts for tiles of m × n: the first choice that fits, or else the first of all."""
    first = None
    for tiling in _completions(spec, m, n):
        if tiling.fits(spec):
            return _with_spare_room(spec, tiling)
        first = first or tiling
    assert first
    return first


def tile_count(spec: Spec, m: int, n: int) -> int:
    return sum(ceil_div(rows, m) * count for rows, count in Counter(spec.params.rows).items()) * ceil_div(
        spec.params.n, n
    )


def estimate(spec: Spec, m: int, n: int, split_k: int | None = None, stream_k: bool | None = None) -> float:
    """A rough count of cycles, good only for ranking tiles. What a run reports never comes from here."""
    params, chip = spec.params, spec.chip
    split_k, stream_k = split_k or params.split_k, stream_k or params.stream_k
    if params.grid:
        rows, columns = _extents(spec)
        rounds, active = float(ceil_div(rows, m) * ceil_div(columns, n)), params.grid.cores[0] * params.grid.cores[1]
    else:
        tasks = tile_count(spec, m, n) * split_k
        rounds = tasks / spec.cores if stream_k else ceil_div(tasks, spec.cores)
        active = spec.cores if stream_k else min(tasks, spec.cores)

    def rate(source: str, target: str) -> float:
        path = chip.path(source, target)
        return path.bytes_per_cycle if path else float("inf")

    size_a, size_b, k = spec.a.bits / 8, spec.b.bits / 8, spec.k / split_k
    row_a = m * size_a if params.layout_a == "col" else WIDE_ROW
    row_b = n * size_b if spec.layout_b == "row" else WIDE_ROW
    pitch_a = {"row": spec.k, "col": sum(params.rows), "nz": 0}[params.layout_a] * size_a
    pitch_b = {"row": params.n, "col": spec.k}.get(spec.layout_b, 0) * size_b
    fetched = m * size_a * _row_cost(chip, row_a, pitch_a) * (params.full_load != "a" or 1 / rounds)
    fetched += n * size_b * _row_cost(chip, row_b, pitch_b) * (params.full_load != "b" or 1 / rounds)
    gm_rate = min(rate("gm", "l1"), _SUSTAINED * chip.bytes_per_cycle(chip.memory.l2_gbps) / active)
    pipes = (
        m * n / FRACTAL**2 / spec.k_per_cycle,
        m * size_a / rate("l1", "l0a") + n * size_b / rate("l1", "l0b"),
        fetched / gm_rate,
    )
    store = m * n * spec.out.bits / 8 / min(rate("l0c", "gm"), rate("l0c", "ub"))
    first_step = min(k, WIDE_ROW / size_a) * (sum(pipes) - max(pipes))
    summing = 4 * (store + WIDE_ROW) * (stream_k or split_k > 1)
    return rounds * (k * (max(pipes) + sum(pipes) / 16) + store + WIDE_ROW) + first_step + summing


def _row_cost(chip: Hardware, row_bytes: float, pitch: float) -> float:
    """Against wide, aligned rows. A load pays mostly for the lines that it touches, and far more if off a block."""
    if chip.memory.l2_gbps is None:
        return 1
    touched = row_bytes + WIDE_ROW - gcd(int(row_bytes), WIDE_ROW)
    return 4 if pitch % BLOCK else 0.2 + 0.8 * touched / row_bytes


def _extents(spec: Spec) -> tuple[int, int]:
    """The most rows and columns that one core's tiles can span."""
    m, n = max(spec.params.rows), spec.params.n
    block = spec.params.grid.block if spec.params.grid else (m, n)
    return min(m, block[0]), min(n, block[1])


def _has_vector_mode(spec: Spec) -> bool:
    return spec.chip.cube.vector_mode and spec.a.bits >= 8 and not spec.block_scaled and not spec.params.sparse


def _completions(spec: Spec, m: int, n: int) -> Iterator[Tiling]:
    params = spec.params
    l1_stages, l0_stages = params.l1_stages or max(2, (params.preload_steps or 0) + 1), params.l0_stages or 2
    stages = l1_stages, l0_stages, params.l0b_stages or l0_stages, params.l0c_stages or 1
    for k in [params.l1_tile[2]] if params.l1_tile else _depths(spec):
        k_b = params.l1_k_b or k
        l0_tile = params.l0_tile or _l0_tile(spec, m, n, gcd(k, k_b), *stages[1:3])
        yield Tiling(m, n, k, k_b, params.l1_k_scale or k, *l0_tile, *stages)


def _depths(spec: Spec) -> list[int]:
    """Depths in L1, deepest first. Rows are twice the full-speed width only where K still has many steps."""
    params = spec.params
    unit = params.l0_tile[2] if params.l0_tile else spec.k_multiple
    wide = _wide_depth(spec)
    deepest = max(unit, 2 * wide if _is_long(spec, wide) else wide)
    depths = [unit << shift for shift in range((deepest // unit).bit_length())]
    whole = round_up(ceil_div(spec.group, params.split_k), unit)
    return sorted({min(depth, whole) for depth in depths}, reverse=True)


def _wide_depth(spec: Spec) -> int:
    return WIDE_ROW * 8 // max(spec.on_chip(spec.a).bits, spec.on_chip(spec.b).bits)


def _is_long(spec: Spec, depth: int) -> bool:
    """Whether K has so many steps that deeper ones cost little in filling the pipeline."""
    return spec.group // spec.params.split_k >= 16 * depth


def _l0_tile(spec: Spec, m: int, n: int, k: int, stages_a: int, stages_b: int) -> tuple[int, int, int]:
    """The whole of m and n if L0A and L0B allow, and then as much of k as they do."""
    buffers, unit = spec.chip.buffers, spec.k_multiple
    room_a = buffers["l0a"] * 8 // spec.on_chip(spec.a).bits // stages_a
    room_b = buffers["l0b"] * 8 // spec.on_chip(spec.b).bits // stages_b * (2 if spec.params.sparse else 1)
    m0, n0 = (
        extent if extent * unit <= room else _even_part(extent, room // unit, multiple)
        for extent, room, multiple in zip((m, n), (room_a, room_b), spec.multiples, strict=True)
    )
    return m0, n0, _even_part(k, min(room_a // m0, room_b // n0, spec.chip.cube.max_extent), unit)


def _even_part(extent: int, limit: int, multiple: int) -> int:
    """The size that cuts an extent into few parts within `limit`, and equal ones if `multiple` allows."""
    fewest = ceil_div(extent, max(multiple, limit // multiple * multiple))
    parts = next((count for count in range(fewest, 2 * fewest) if extent % (count * multiple) == 0), fewest)
    return round_up(ceil_div(extent, parts), multiple)


def _with_spare_room(spec: Spec, tiling: Tiling) -> Tiling:
    """Spends what is left on a second accumulator, and on fetching MX scales and then A less often."""
    params = spec.params
    tasks = tile_count(spec, tiling.m, tiling.n) * params.split_k * ceil_div(spec.k, spec.group)
    wishes: list[dict[str, int]] = []
    if not params.l0c_stages and not params.unit_flag and tasks > spec.cores:
        wishes.append({"l0c_stages": 2})
    if spec.block_scaled and not params.l1_k_scale:
        wishes += [{"k_scale": tiling.k * factor} for factor in (2, 4) if tiling.k * factor // 2 < spec.k]
    if not (params.l1_tile or params.l1_k_b) and params.full_load == "none" and _is_long(spec, tiling.k):
        wishes.append({"k": 2 * tiling.k} if tiling.k <= _wide_depth(spec) else {})
    for wish in wishes:
        if tiling._replace(**wish).fits(spec):
            tiling = tiling._replace(**wish)
    return tiling
