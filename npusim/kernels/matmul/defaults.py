"""Parameters that were left unset, chosen to suit the shape, the type, the chip and the parameters that were set."""

from collections.abc import Iterator
from itertools import product
from math import gcd
from typing import Any

from npusim.isa.layouts import ceil_div, round_up
from npusim.kernels.matmul.estimate import estimate
from npusim.kernels.matmul.refusals import check_spec
from npusim.kernels.matmul.spec import Spec
from npusim.kernels.matmul.tiling import Tiling, notches

_WIDE_ROW = 512
"""Bytes in a row that GM delivers at full speed."""

_LONGEST_SIDE = 512
"""The largest m or n that is considered for a tile."""


def choose(spec: Spec) -> dict[str, Any]:
    """A value for every parameter. Refuses a set of tiles that does not fit."""
    check_spec(spec)
    params, chip = spec.params, spec.chip
    tiling = _best_tiling(spec)
    tiling.check(spec)
    chosen = {
        **tiling.params(spec),
        "m": params.m or sum(params.rows),
        "dtype_b": spec.name_b,
        "out_dtype": spec.out.name,
        "unit_flag": chip.cube.unit_flag and tiling.l0c_stages == 1,
        "preload": True,
        "shuffle_k": bool(chip.memory.l2_gbps or chip.memory.same_address_latency) and not spec.overlaps_widening,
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


def _best_tiling(spec: Spec) -> Tiling:
    """The one with the lowest estimate among those that fit. If none does, one whose refusal says why."""
    given = spec.params.l1_tile or spec.params.l0_tile
    if given:
        return complete(spec, *given[:2])
    tilings = [complete(spec, *shape) for shape in tile_shapes(spec)]
    fitting = [tiling for tiling in tilings if tiling.fits(spec)]
    return min(fitting, key=lambda tiling: estimate(spec, tiling), default=tilings[0])


def tile_shapes(spec: Spec) -> list[tuple[int, int]]:
    """The m and n worth considering, smallest first: round sizes, and those that share C evenly among the cores."""
    sides = []
    for extent, multiple in zip(spec.extents, spec.multiples, strict=True):
        parts = [count for count in range(1, spec.cores + 1) if spec.cores % count == 0]
        even = [round_up(ceil_div(extent, count), multiple) for count in parts]
        longest = min(even[0], _LONGEST_SIDE)
        sides.append(sorted({*(side for side in even if side <= longest), *notches(multiple, longest)}))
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
    return _WIDE_ROW * 8 // max(spec.on_chip(spec.a).bits, spec.on_chip(spec.b).bits)


def _is_long(spec: Spec, depth: int) -> bool:
    """Whether K has so many steps that deeper ones cost little in filling the pipeline."""
    return spec.group // spec.params.split_k >= 16 * depth


def _l0_tile(spec: Spec, m: int, n: int, k: int, stages_a: int, stages_b: int) -> tuple[int, int, int]:
    """The whole of m and n if L0A and L0B allow, and then as much of k as they do."""
    buffers, unit = spec.chip.buffers, spec.k_multiple
    room_a = buffers["l0a"] * 8 // spec.on_chip(spec.a).bits // stages_a
    room_b = buffers["l0b"] * 8 // spec.on_chip(spec.b).bits // stages_b * spec.compression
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
    tasks = spec.tile_count(tiling.m, tiling.n) * params.split_k * spec.groups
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
