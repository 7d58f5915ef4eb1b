"""Choosing tiles: the defaults, the settings that `tune` tries, and the rough count of cycles that ranks both."""

from collections.abc import Iterator
from itertools import product
from math import gcd, inf, log2
from types import SimpleNamespace
from typing import Any, NamedTuple

from npusim import DType, Hardware, ceil_div, round_up
from npusim.kernels.matmul.spec import Spec, check_spec
from npusim.kernels.matmul.tiling import Tiling, round_sizes
from npusim.kernels.tiles import BLOCK, FRACTAL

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
        chosen["handover_stages"] = 1 if params.handover == "ub" else min(2, chip.sync.cross_core_limit)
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
        sides.append(sorted({*(side for side in even if side <= longest), *round_sizes(multiple, longest)}))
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


_SHAPES = 24
"""How many of the best tile shapes, with their ways of cutting K, are tried."""

_DEPTH_FACTORS = ((1, 1), (0.5, 0.5), (2, 2), (2, 1), (1, 2), (0.25, 0.25))
"""For A's and B's depth in L1."""

Ranked = tuple[float, dict[str, Any]]
"""A rough factor on the time, and the settings that it stands for."""


def candidates(spec: Spec, fixed: frozenset[str]) -> Iterator[dict[str, Any]]:
    """`spec` holds only what the user set."""
    params, ranked = spec.params, list[Ranked]()
    given = params.l1_tile or params.l0_tile
    shapes = [given[:2]] if given else tile_shapes(spec)
    tilings = [complete(spec, *shape) for shape in shapes]
    splits = [(usual, split) for usual in tilings for split in _splits(spec, fixed, usual.m, usual.n)]
    times = [estimate(spec, usual, split.get("split_k"), split.get("stream_k")) for usual, split in splits]
    best = sorted(zip(times, splits, strict=True), key=lambda pair: pair[0])[:_SHAPES]
    for time, (usual, split) in best:
        policies = list(_policies(spec, fixed, spec.tile_count(usual.m, usual.n) * split.get("split_k", 1)))
        for factor, tiling in _variations(spec, fixed, usual):
            settings = tiling.params(spec) | split
            ranked += [(time * factor * cost, settings | policy) for cost, policy in policies]
    ranked.sort(key=lambda pair: pair[0])
    return (settings for _, settings in ranked)


def _splits(spec: Spec, fixed: frozenset[str], m: int, n: int) -> Iterator[dict[str, Any]]:
    params, tiles = spec.params, spec.tile_count(m, n)
    yield {}
    if spec.cuts_k or spec.groups > 1 or params.grid or params.full_load != "none":
        return
    steps = spec.k // (4 * spec.k_multiple)
    if "split_k" not in fixed:
        factors = {factor for factor in (2, spec.cores // tiles) if 1 < factor <= steps // 4 and tiles < spec.cores}
        yield from ({"split_k": factor} for factor in sorted(factors))
    if "stream_k" not in fixed and 0 < tiles % spec.cores < spec.cores * 3 // 4 and steps >= 16:
        yield {"stream_k": True}


def _variations(spec: Spec, fixed: frozenset[str], usual: Tiling) -> Iterator[tuple[float, Tiling]]:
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
        options("l1_stages", usual.l1_stages, 3, 4),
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


_IMPERFECT_OVERLAP = 1 / 16
"""The share of the other pipes' time that shows, though the busiest pipe should hide it."""

_ABSENT = SimpleNamespace(bytes_per_cycle=1e9, startup=0, latency=0, outstanding=None, unaligned_nd_to_nz=None)
"""Stands for a path that the chip lacks, and costs nothing."""


class Fetch(NamedTuple):
    """An operand's loads into L1, for each element along K."""

    cycles: float  # if they hit in a quiet L2
    least: float  # what rows that start off a block take, however they hit
    waits: float  # how many times the delay of a request holds the pipe
    opening: float  # what opening pages of HBM adds to a miss
    nbytes: float  # as L2 feels them
    unique: float  # the bytes of the whole operand that HBM delivers


def estimate(spec: Spec, tiling: Tiling, split_k: int | None = None, stream_k: bool | None = None) -> float:
    """The busiest core's time from a cold L2, or that of L2 or HBM if they are slower."""
    params, chip, memory = spec.params, spec.chip, spec.chip.memory
    split_k, stream_k = split_k or params.split_k, stream_k or params.stream_k
    tasks = spec.tile_count(tiling.m, tiling.n) * split_k
    if params.grid:
        rounds = float(ceil_div(spec.extents[0], tiling.m) * ceil_div(spec.extents[1], tiling.n))
    else:
        rounds = tasks / spec.cores if stream_k else ceil_div(tasks, spec.cores)
    # The more tiles the busiest core has, the likelier it is to get its share of the short ones at the edges.
    means = sum(params.rows) / spec.tile_count(tiling.m, params.n), params.n / ceil_div(params.n, tiling.n)
    m, n = (
        mean + (min(side, extent) - mean) / max(1, rounds) ** 0.5
        for mean, side, extent in zip(means, (tiling.m, tiling.n), spec.extents, strict=True)
    )
    k = spec.k / split_k
    step = min(k, spec.group, tiling.k, tiling.k_b)
    fetches = _fetches(spec, tiling, m, n)
    loaded = [1 / rounds if params.full_load == name else 1 for name in "ab"]
    volumes = [
        fetch.nbytes * share * tasks * k * mean / side
        for fetch, share, mean, side in zip(fetches, loaded, means, (m, n), strict=True)
    ]
    in_parts = stream_k or split_k > 1
    l2 = (sum(volumes) + _stored(spec, tiling, split_k)) / chip.bytes_per_cycle(memory.l2_gbps)
    hbm = sum(fetch.unique for fetch in fetches) / chip.bytes_per_cycle(memory.hbm_gbps)
    compute = _compute(spec, tiling, m, n, step)
    store, finish = _store(spec, m, n, in_parts)
    stores = spec.groups * (store + finish) / k

    total = max(l2, hbm, rounds * k * compute)
    for _ in range(3):  # requests queue for longer the sooner the run is over
        l2_delay = memory.l2_queueing * (l2 / (total + memory.load_window)) ** 2
        miss_delay = memory.hbm_latency + memory.hbm_queueing * (hbm / (total + memory.load_window)) ** 2
        load = 0.0
        for fetch, share, volume in zip(fetches, loaded, volumes, strict=True):
            delay = (l2_delay + (miss_delay + fetch.opening) * min(1, fetch.unique / volume)) * chip.memory_cycle
            load += share * max(fetch.least, fetch.cycles + fetch.waits * delay)
        latency = _path(chip, "gm", "l1").latency + memory.hbm_latency
        pipes = load, compute + spec.groups * store / k * (tiling.l0c_stages == 1), stores
        pace = max(*pipes, (load + compute + latency / step) / tiling.l1_stages)
        pace += _IMPERFECT_OVERLAP * (sum(pipes) - max(pipes))
        steady = max((rounds * k - step) * pace + step * load, l2, hbm)
        total = steady + latency + step * compute + store + finish
    return total + (_vector_launch(spec) if in_parts and spec.ends_in_fixpipe and not spec.rewrites_b else 0)


def _vector_launch(spec: Spec) -> float:
    launch, cores = spec.chip.launch, spec.cores * spec.chip.vector_cores_per_cube
    cycles = launch.mixed_cycles + cores * (launch.cycles_per_core + launch.cold_cycles_per_core)
    return cycles * spec.chip.memory_cycle if cores else 0


def _stored(spec: Spec, tiling: Tiling, split_k: int) -> float:
    """The bytes that pass L2 on the way from L0C to C."""
    width, pitch = map(spec.out.nbytes, (min(tiling.n, spec.params.n), spec.params.n))
    through_gm = split_k > 1 or (spec.hands_over and spec.params.handover == "gm")
    parts = 2 * spec.accumulator.nbytes(spec.params.n) * split_k * spec.groups * through_gm
    return sum(spec.params.rows) * (pitch * _straddling(spec.chip, width, pitch) + parts)


def _straddling(chip: Hardware, width: int, pitch: int) -> float:
    """The factor on the traffic of rows, some of which start so late in a line that they touch one more."""
    line, lines = chip.memory.line, ceil_div(width, chip.memory.line)
    fitting = (lines * line - width + gcd(line, pitch, width)) / line
    return 1 + chip.memory.straddle_cost * max(0, 1 - fitting) / lines


def _path(chip: Hardware, source: str, target: str) -> Any:
    return chip.path(source, target) or _ABSENT


def _fetches(spec: Spec, tiling: Tiling, m: float, n: float) -> list[Fetch]:
    params = spec.params
    rows, matrices = sum(params.rows), sum(map(bool, params.rows))
    return [
        _fetch(spec, spec.a, params.layout_a, params.layout_a == "row", m, tiling.m, tiling.k, rows, 1),
        _fetch(spec, spec.b, spec.layout_b, spec.layout_b == "col", n, tiling.n, tiling.k_b, params.n, matrices),
    ]


def _fetch(
    spec: Spec, dtype: DType, layout: str, along_k: bool, side: float, full: int, depth: int, extent: int, count: int
) -> Fetch:
    """Of `count` matrices of `extent` by K, in tiles of `side` (`full` but for the edges) by `depth`."""
    path, memory = _path(spec.chip, "gm", "l1"), spec.chip.memory
    depth = min(depth, spec.group)
    nbytes, steps = side * dtype.bits / 8, ceil_div(spec.k, depth) / spec.k
    requests, least, split, pages = nbytes / max(memory.line, memory.max_request), 0.0, 1.0, 0.0
    if layout not in ("nz", "zn"):
        width, pitch = map(dtype.nbytes, (depth, spec.k) if along_k else (min(full, extent), extent))
        per_row = memory.requests(width)
        requests, split = (side * steps if along_k else 1) * per_row, _straddling(spec.chip, width, pitch)
        least = nbytes / (path.unaligned_nd_to_nz or inf) if pitch % BLOCK else 0
        pages = min(1, pitch / (memory.hbm_page or inf)) / per_row if width < pitch else 0
    waits = requests / (path.outstanding or inf)
    port = max(nbytes, requests * memory.min_request) / path.bytes_per_cycle
    cycles = (path.startup * steps + max(port, waits * path.latency)) * spec.chip.memory_cycle
    whole = count * dtype.nbytes(extent * spec.k)
    return Fetch(cycles, least, waits, pages * memory.hbm_page_latency, nbytes * split, whole * split)


def _compute(spec: Spec, tiling: Tiling, m: float, n: float, step: float) -> float:
    """MTE1 and the Cube, for each element along K."""
    chip, parts = spec.chip, ceil_div(tiling.m, tiling.m0) * ceil_div(tiling.n, tiling.n0)
    m0, n0 = (round_up(int(min(side, most)), FRACTAL) for side, most in ((m, tiling.m0), (n, tiling.n0)))
    k0 = step / ceil_div(int(step + 0.5) or 1, tiling.k0)
    to_a, to_b = _path(chip, "l1", "l0a"), _path(chip, "l1", "l0b")
    loads = sum(
        path.startup + side * k0 * spec.bits_on_chip(dtype) / 8 / path.bytes_per_cycle
        for path, side, dtype in ((to_a, m0, spec.a), (to_b, n0, spec.b))
    )
    mmad = chip.cube.startup + m0 * n0 / FRACTAL**2 * k0 / spec.k_per_cycle / spec.compression
    round_trip = (loads + to_b.latency + mmad + chip.cube.latency) / min(tiling.l0_stages, tiling.l0b_stages)
    return parts * max(loads, mmad, round_trip) / k0


def _store(spec: Spec, m: float, n: float, in_parts: bool) -> tuple[float, float]:
    """The cycles for a tile to leave L0C, and those that the vector unit then takes to bring it to C."""
    chip = spec.chip
    path = chip.path("l0c", "gm") or _path(chip, "l0c", "ub")
    direct = spec.ends_in_fixpipe and not in_parts
    nbytes = m * n * (spec.out if direct else spec.accumulator).bits / 8
    drain = max(nbytes / path.bytes_per_cycle, m * n / (chip.fixpipe.elements_per_cycle or inf))
    if direct:
        return path.startup + path.latency + drain, 0
    into, out = _path(chip, "gm", "ub"), _path(chip, "ub", "gm")
    moves = nbytes / into.bytes_per_cycle + m * n * spec.out.bits / 8 / out.bytes_per_cycle
    finish = moves / max(1, chip.vector_cores_per_cube) + out.startup + into.latency + chip.sync.cross_core_cycles
    return path.startup + path.latency + drain, finish * (1 + in_parts)
