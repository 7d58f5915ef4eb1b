"""The tiles and ways of cutting K that are worth considering: a few as defaults, and many more for `tune`."""

from collections.abc import Iterator, Set
from functools import cache
from itertools import product
from math import gcd, lcm, log2, prod
from typing import Any, NamedTuple

import npusim as npu
from npusim import ceil_div, round_up
from npusim.kernels.matmul.sketch import sketch
from npusim.kernels.matmul.spec import Spec, check_spec
from npusim.kernels.matmul.tiling import Tiling, round_sizes
from npusim.kernels.tiles import BLOCK

_WIDE_ROW = 512
"""Bytes in a row that GM delivers at full speed."""

_LONGEST_SIDE, _LONGEST_THIN_SIDE = 512, 2048
"""The largest m or n that is considered for a tile, and the same where C has few columns or rows."""

_MORE_TILES = 2
"""A shape may have this many times the tiles of the largest that fits or of the usual, or so many for each core."""
_USUAL_SHAPE = 256, 128

_DEEPENED, _TUNED = 4, 24
"""How many of the best shapes are also offered with other depths, as defaults and to `tune`."""

_DEPTH_FACTORS = ((1, 1), (0.5, 0.5), (2, 2), (2, 1), (1, 2), (0.25, 0.25))
"""For A's and B's depth in L1."""

_SMALL_UB = 32 * 1024
"""With no more than this, the vector cores are given no work that was not asked for."""


class Schedule(NamedTuple):
    """A tiling, for a `spec` that says how K is cut and what is repacked."""

    spec: Spec
    tiling: Tiling
    sketch: npu.Sketch

    @staticmethod
    def of(spec: Spec, tiling: Tiling) -> "Schedule":
        return Schedule(spec, tiling, sketch(spec, tiling))

    @property
    def tiles(self) -> dict[str, Any]:
        params = self.spec.params
        return self.tiling.params(self.spec) | {
            name: getattr(params, name) for name in ("split_k", "stream_k", "repack_a", "repack_b")
        }

    @property
    def settings(self) -> dict[str, Any]:
        """A value for every parameter that has no default of its own."""
        spec, params, chip = self.spec, self.spec.params, self.spec.chip
        chosen = {
            **self.tiles,
            "m": params.m or sum(params.rows),
            "dtype_b": spec.name_b,
            "out_dtype": spec.out.name,
            "unit_flag": chip.cube.unit_flag and self.tiling.l0c_stages == 1,
            "preload": True,
            "shuffle_k": bool(chip.memory.l2_gbps or chip.memory.same_address_latency) and not spec.overlaps_widening,
            "vector_mode": max(params.rows) == 1 and spec.layout_a == "row" and _has_vector_mode(spec),
        }
        if spec.hands_over:
            chosen["handover_stages"] = 1 if params.handover == "ub" else min(2, chip.sync.cross_core_limit)
        if not params.grid:
            chosen["swizzle"] = usual_swizzle(spec)
        return chosen


def schedules(spec: Spec, plain: bool = False) -> list[Schedule]:
    """The candidates for the default. With `plain`, or a tile of the user's, K stays whole and nothing is repacked.

    A set of tiles that does not fit is refused.
    """
    check_spec(spec)
    params = spec.params
    if params.l1_tile or params.l0_tile:
        tiling = complete(spec, *(params.l1_tile or params.l0_tile)[:2])  # type: ignore[index]
        tiling.check(spec)
        return [Schedule.of(spec, tiling)]
    found = _best_first(spec, not plain and _suits_vector_cores(spec))
    # Other depths can make up for unaligned rows, so each way of repacking has its best among them.
    ways = {(each.spec.params.repack_a, each.spec.params.repack_b): each for each in reversed(found)}
    deeper = [
        Schedule.of(each.spec, tiling)
        for each in dict.fromkeys([*found[:_DEEPENED], *ways.values()])
        for _, tiling in _variations(each.spec, params.model_fields_set | {"l0c_stages"}, each.tiling, stages=(3,))
        if tiling != each.tiling and tiling.k0 == min(each.tiling.k0, tiling.k, tiling.k_b)
    ]
    return found + deeper


def _best_first(spec: Spec, helped: bool, thorough: bool = False) -> list[Schedule]:
    """Each shape at its usual depths. `helped` lets the vector cores add up parts of K and repack."""
    params, found, most = spec.params, list[Schedule](), 0
    given = params.l1_tile or params.l0_tile
    shapes = sorted([given[:2]] if given else sorted(tile_shapes(spec)), key=lambda shape: spec.tile_count(*shape))

    if not thorough:  # of shapes that cut C into as many rows and columns, the smallest and the roundest will do
        smallest = {
            tuple(map(ceil_div, spec.extents, shape)): shape for shape in sorted(shapes, key=prod, reverse=True)
        }
        shapes = [shape for shape in shapes if shape in smallest.values() or prod(shape).bit_count() == 1]

    @cache
    def changed(*changes: tuple[str, Any]) -> Spec:
        return Spec(params.model_copy(update=dict(changes)), spec.chip, spec.cores, spec.activation)

    for m, n in shapes:
        if found and spec.tile_count(m, n) > most * (1 + 7 * thorough):
            break
        ways = product(_cuts(spec, m, n), _repacks(spec)) if helped else [({}, {})]
        for variant in (changed(*cut.items(), *repack.items()) if cut or repack else spec for cut, repack in ways):
            if (tiling := complete(variant, m, n)).fits(variant):
                found.append(Schedule.of(variant, tiling))
                most = most or _MORE_TILES * max(spec.cores, spec.tile_count(m, n), spec.tile_count(*_USUAL_SHAPE))
    if not found:
        complete(spec, *(given[:2] if given else spec.multiples)).check(spec)
        found.append(Schedule.of(spec, complete(spec, *spec.multiples)))
    return sorted(found, key=lambda each: each.sketch.cycles())


def _suits_vector_cores(spec: Spec) -> bool:
    """Whether they can take over the end of the work, with the results that FixPipe would give."""
    chip, total, out = spec.chip, spec.accumulator.name, spec.out.name
    adds = all(name in chip.vector.ops and total in chip.vector.ops[name].cycles for name in ("add", "relu"))
    casts = out == total or (spec.out.is_float and out in chip.vector.casts.get(total, ()))
    reached = chip.path("gm", "ub") and chip.path("ub", "gm") and chip.buffers["ub"] > _SMALL_UB
    return bool(adds and reached and (not spec.ends_in_fixpipe or (casts and not spec.params.out_scale)))


def _cuts(spec: Spec, m: int, n: int) -> Iterator[dict[str, Any]]:
    """Ways to cut K so that tiles which are too few, or a last round that is, fill the cores."""
    params, tiles = spec.params, spec.tile_count(m, n)
    yield {}
    if spec.cuts_k or spec.groups > 1 or params.grid or params.full_load != "none":
        return
    steps, share = spec.k // (4 * spec.k_multiple), spec.cores // tiles
    if "split_k" not in params.model_fields_set and tiles < spec.cores:
        # With every halving, a chip of twice the cores is offered all that this one is.
        factors = {min(max(2, share >> halvings), steps // 4) for halvings in range(share.bit_length())}
        yield from ({"split_k": factor} for factor in sorted(factors) if factor > 1)
    if "stream_k" not in params.model_fields_set and 0 < tiles % spec.cores < spec.cores * 3 // 4 and steps >= 16:
        yield {"stream_k": True}


def _repacks(spec: Spec) -> list[dict[str, Any]]:
    """Repacking an operand pays only where its rows start off a block."""
    params, ways = spec.params, [dict[str, Any]()]
    if spec.widens_b or spec.groups > 1 or params.grid:
        return ways
    for name, dtype in (("b", spec.b), ("a", spec.a)):
        is_open = f"repack_{name}" not in params.model_fields_set and spec.can_repack(name) and dtype.bits >= 8
        if is_open and dtype.nbytes(spec.row_length(name)) % BLOCK and (name == "b" or _rereads_a(spec)):
            ways += [way | {f"repack_{name}": True} for way in ways]
    return ways


def _rereads_a(spec: Spec) -> bool:
    """Whether several tiles load each part of A, and can cut it anywhere in fractals."""
    params = spec.params
    return params.n > _USUAL_SHAPE[1] and max(params.rows) > 1 and (params.layout_a == "row" or len(params.rows) == 1)


def usual_swizzle(spec: Spec) -> list[int]:
    if spec.params.full_load != "none":
        return [1, int(spec.params.full_load == "b")]
    return [3, int(max(spec.params.rows) <= spec.params.n)]


def tile_shapes(spec: Spec) -> set[tuple[int, int]]:
    """The m and n worth considering: round sizes, and beside each those that share C evenly among the cores."""
    room, cube = spec.chip.buffers["l0c"] // 4 // (spec.params.l0c_stages or 1), spec.chip.cube
    wholes = [round_up(extent, multiple) for extent, multiple in zip(spec.extents, spec.multiples, strict=True)]
    longest = _LONGEST_THIN_SIDE if min(wholes) * _LONGEST_SIDE < room else _LONGEST_SIDE
    sides = []
    for whole, multiple, array in zip(wholes, spec.multiples, (cube.m, cube.n), strict=True):
        most = min(whole, longest)
        sides.append({most, *round_sizes(multiple, most), *round_sizes(lcm(multiple, array), most)})
    shapes = set(product(*sides))
    for axis, rounds in product((0, 1), (1, 2)):
        for parts in {ceil_div(wholes[axis], side) for side in sides[axis]}:
            counts = parts, max(1, rounds * spec.cores // (parts * len(spec.params.rows)))
            m, n = map(round_up, map(ceil_div, wholes, counts[:: 1 - 2 * axis]), spec.multiples)
            shapes.add((m, n))
    return {(m, n) for m, n in shapes if m * n <= room and max(m, n) <= longest} or {spec.multiples}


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
    return _WIDE_ROW * 8 // max(spec.bits_on_chip(spec.a), spec.bits_on_chip(spec.b))


def _is_long(spec: Spec, depth: int) -> bool:
    """Whether K has so many steps that deeper ones cost little in filling the pipeline."""
    return spec.group // spec.params.split_k >= 16 * depth


def _l0_tile(spec: Spec, m: int, n: int, k: int, stages_a: int, stages_b: int) -> tuple[int, int, int]:
    """The whole of m and n if L0A and L0B allow, and then as much of k as they do."""
    buffers, unit = spec.chip.buffers, spec.k_multiple
    room_a = buffers["l0a"] * 8 // spec.bits_on_chip(spec.a) // stages_a
    room_b = buffers["l0b"] * 8 // spec.bits_on_chip(spec.b) // stages_b * spec.compression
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
    upgrades: list[dict[str, int]] = []
    if not params.l0c_stages and not params.unit_flag and tasks > spec.cores:
        upgrades.append({"l0c_stages": 2})
    if spec.block_scaled and not params.l1_k_scale:
        upgrades += [{"k_scale": tiling.k * factor} for factor in (2, 4) if tiling.k * factor // 2 < spec.k]
    if not (params.l1_tile or params.l1_k_b) and params.full_load == "none" and _is_long(spec, tiling.k):
        upgrades.append({"k": 2 * tiling.k} if tiling.k <= _wide_depth(spec) else {})
    for upgrade in upgrades:
        if tiling._replace(**upgrade).fits(spec):
            tiling = tiling._replace(**upgrade)
    return tiling


Ranked = tuple[float, dict[str, Any]]
"""A rough factor on the time, and the settings that it stands for."""


def for_tuning(spec: Spec, fixed: frozenset[str]) -> Iterator[dict[str, Any]]:
    """The best shapes, each with other depths, buffer counts and policies. `spec` holds only what the user set."""
    ranked = list[Ranked]()
    for each in _best_first(spec, helped=True, thorough=True)[:_TUNED]:
        usual, time = each.tiling, each.sketch.cycles()
        policies = list(_policies(spec, fixed, spec.tile_count(usual.m, usual.n) * each.spec.params.split_k))
        for factor, tiling in _variations(each.spec, fixed, usual, stages=(3, 4)):
            settings = each._replace(tiling=tiling).tiles
            ranked += [(time * factor * cost, settings | policy) for cost, policy in policies]
    ranked.sort(key=lambda pair: pair[0])
    return (settings for _, settings in ranked)


def _variations(spec: Spec, fixed: Set[str], usual: Tiling, stages: tuple[int, ...]) -> Iterator[tuple[float, Tiling]]:
    def options(name: str, value: int, *others: int) -> list[int]:
        return [value] if name in fixed else list(dict.fromkeys([value, *others]))

    def depth(name: str, value: int, factor: float) -> int:
        scaled = min(round_up(int(value * factor), spec.k_multiple), round_up(spec.group, spec.k_multiple))
        return value if name in fixed else scaled

    depths = {(depth("l1_tile", usual.k, a), depth("l1_k_b", usual.k_b, b)) for a, b in _DEPTH_FACTORS}
    seen = set()
    for (k, k_b), k0, l1_stages, l0c_stages in product(
        sorted(depths),
        options("l0_tile", usual.k0, round_up(usual.k0 // 2, spec.k_multiple)),
        options("l1_stages", usual.l1_stages, *stages),
        options("l0c_stages", usual.l0c_stages, 1, 2),
    ):
        k0 = k0 if "l0_tile" in fixed else min(k0, k, k_b)
        tiling = usual._replace(k=k, k_b=k_b, k0=k0, l1_stages=l1_stages, l0c_stages=l0c_stages)
        if tiling not in seen and k0 <= max(k, k_b) and tiling.fits(spec):
            seen.add(tiling)
            yield 1 + 0.02 * sum(abs(log2(new / old)) for new, old in zip(tiling, usual, strict=True)), tiling


def _policies(spec: Spec, fixed: frozenset[str], tasks: int) -> Iterator[Ranked]:
    """Each switch, with what leaving its usual setting is guessed to cost."""
    params, usual = spec.params, usual_swizzle(spec)
    orders = [(1.0, usual), (1.02, [3, 1 - usual[1]]), (1.02, [1, 0])]
    if ceil_div(tasks, spec.cores) > 1:
        orders += [(1.01, [offset, direction]) for offset, direction in ((5, 1), (5, 0), (8, usual[1]))]
    switches: dict[str, list[tuple[float, Any]]] = {
        "unit_flag": [(1.0, True), (1.03, False)] if spec.chip.cube.unit_flag else [],
        "shuffle_k": [(1.0, True), (1.02, False)],
        "preload": [(1.0, True), (1.2, False)],
        "swizzle": [] if params.grid else orders,
    }
    free = {name: choices for name, choices in switches.items() if choices and name not in fixed}
    for choice in product(*free.values()):
        yield 1 + sum(cost - 1 for cost, _ in choice), dict(zip(free, (value for _, value in choice), strict=True))
