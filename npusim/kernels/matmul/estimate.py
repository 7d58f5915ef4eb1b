"""A rough count of a tiling's cycles, from the chip's figures. It ranks tiles, and no run reports it."""

from math import gcd, inf
from typing import NamedTuple

from npusim.dtypes import BLOCK, DType
from npusim.hardware import Hardware
from npusim.hardware.model import Path
from npusim.isa.layouts import FRACTAL, ceil_div, round_up
from npusim.kernels.matmul.spec import Spec
from npusim.kernels.matmul.tiling import Tiling

_IMPERFECT_OVERLAP = 1 / 16
"""The share of the other pipes' time that shows, though the busiest pipe should hide it."""

_ABSENT = Path.model_validate({"pipe": "s", "bytes_per_cycle": 1e9})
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


def _path(chip: Hardware, source: str, target: str) -> Path:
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
        path.startup + side * k0 * spec.on_chip(dtype).bits / 8 / path.bytes_per_cycle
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
