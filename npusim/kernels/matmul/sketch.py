"""What a matmul's cores do, in counts."""

from math import prod

import npusim as npu
from npusim import ceil_div, round_up
from npusim.kernels.formats import MX_GROUP
from npusim.kernels.matmul.spec import Spec
from npusim.kernels.matmul.tiling import Tiling
from npusim.kernels.tiles import FRACTAL

_STRIP = 8192
"""About the elements that a vector core takes at a time."""


def sketch(spec: Spec, tiling: Tiling) -> npu.Sketch:
    params, cores, step = spec.params, spec.cores, tiling.step(spec)
    tiles, steps = spec.tile_count(tiling.m, tiling.n), ceil_div(spec.k, step)
    parts = min(params.split_k, steps)
    streamed = tiles % cores if params.stream_k and steps > 1 else 0
    in_parts = parts > 1 or streamed > 0
    found = npu.Sketch(spec.chip, cores, "mixed" if in_parts or spec.rewrites or not spec.ends_in_fixpipe else "cube")
    if params.repack_a:
        _rewrite(found, spec, "a", sum(params.rows) * spec.k)
    if spec.rewrites_b:
        _rewrite(found, spec, "b", len(params.rows) * spec.k * params.n)

    rounds: float = ceil_div(tiles * parts, cores)
    if params.grid:
        rounds = prod(map(ceil_div, spec.extents, (tiling.m, tiling.n))) * parts
    elif streamed:
        rounds = tiles // cores + ceil_div(streamed * steps, cores) / steps
    # The more tiles the busiest core has, the likelier it is to get its share of the short ones at the edges.
    means = sum(params.rows) / spec.tile_count(tiling.m, params.n), params.n / ceil_div(params.n, tiling.n)
    m, n = (
        mean + (min(side, extent) - mean) / max(1, rounds) ** 0.5
        for mean, side, extent in zip(means, (tiling.m, tiling.n), spec.extents, strict=True)
    )
    k = min(spec.k, ceil_div(steps, parts) * step)
    fullness = (prod(means) / (m * n)) ** 0.5 * spec.k / (k * parts)
    sharing = cores if params.grid or streamed else min(cores, tiles * parts)
    found.loop(tiles * parts * fullness, rounds, sharing)
    _multiply(found, spec, tiling, (m, n, k), rounds, parts > 1)
    if in_parts:
        if streamed:
            parts = min(steps, ceil_div(cores, streamed) + (cores % streamed > 0))
        _add_parts(found, spec, means, streamed or tiles, parts, sharing)
    return found


def _multiply(
    found: npu.Sketch, spec: Spec, tiling: Tiling, task: tuple[float, float, int], rounds: float, in_parts: bool
) -> None:
    (m, n, k), params = task, spec.params
    m0, n0 = round_up(int(min(m, tiling.m0)), FRACTAL), round_up(int(min(n, tiling.n0)), FRACTAL)
    step = min(k, spec.group, tiling.k, tiling.k_b)
    per_step = ceil_div(step, tiling.k0)
    k0, down, across = step / per_step, ceil_div(int(m), tiling.m0), ceil_div(int(n), tiling.n0)
    products = k / k0 * down * across

    loads = [_load(found, spec, tiling, name, side, k, rounds) for name, side in (("a", m), ("b", n))]
    rows = 1 if max(params.rows) == 1 else m0
    to_a = found.copy("l1", "l0a", int(rows * k0 * spec.bits_on_chip(spec.a) / 8), times=products / across)
    to_b = found.copy("l1", "l0b", int(n0 * k0 * spec.bits_on_chip(spec.b) / 8 / spec.compression), times=products)
    batch = per_step * down * across
    mmad = found.mmad(m0, n0, k0 / spec.compression, params.dtype, times=products, batch=batch)
    found.ring(min(tiling.l0_stages, tiling.l0b_stages), to_a, to_b, mmad, turns=products)
    reader = max(to_b, mmad, key=lambda each: each.hold)
    if min(k, tiling.k) == min(k, tiling.k_b):
        found.ring(tiling.l1_stages, *loads, reader, turns=k / step)
    else:
        for load, depth in zip(loads, (tiling.k, tiling.k_b), strict=True):
            found.ring(tiling.l1_stages, load, reader, turns=k / min(k, spec.group, depth))

    direct = spec.ends_in_fixpipe and not in_parts
    out, target = spec.out if direct else spec.accumulator, "gm" if spec.chip.path("l0c", "gm") else "ub"
    target, pitch = "ub" if params.handover == "ub" else target, params.n if direct else tiling.n
    drain = found.copy("l0c", target, out.nbytes(int(n)), m, pitch=out.nbytes(pitch), times=spec.groups, elements=m * n)
    found.ring(tiling.l0c_stages, mmad, drain, turns=spec.groups)
    if not (direct or in_parts):
        _finish(found, spec, m / max(1, spec.chip.vector_cores_per_cube), int(n), spec.groups)


def _load(found: npu.Sketch, spec: Spec, tiling: Tiling, name: str, side: float, k: int, rounds: float) -> npu.Activity:
    """An operand's copies into L1."""
    params, is_b = spec.params, name == "b"
    dtype, layout, extent = (spec.b, spec.layout_b, params.n) if is_b else (spec.a, spec.layout_a, sum(params.rows))
    full, depth = min(extent, tiling.n if is_b else tiling.m), min(k, spec.group, tiling.held(spec, name)[0])
    count = ceil_div(k, depth)
    if layout in ("nz", "zn"):
        width, rows, pitch = dtype.nbytes(int(side * k / count)), 1.0, 0
    elif layout == ("col" if is_b else "row"):
        width, rows, pitch = dtype.nbytes(depth), side * k / (count * depth), dtype.nbytes(spec.k)
    else:
        width, rows, pitch = dtype.nbytes(full), k / count * side / full, dtype.nbytes(extent)
    whole = dtype.nbytes(extent * spec.k) * (sum(map(bool, params.rows)) if is_b else 1)
    # The cores that work on one row or column of tiles load the same bytes, unless each is at another step of K.
    grid = ceil_div(max(params.rows), tiling.m), ceil_div(params.n, tiling.n)
    line, lines = grid if is_b else grid[::-1]
    sharers = min(line, max(spec.cores / lines, spec.cores**0.5))
    if spec.block_scaled:
        scales = ceil_div(k, tiling.k_scale)
        found.copy("gm", "l1", k // scales // MX_GROUP or 1, side, pitch=spec.k // MX_GROUP, times=scales, distinct=0)
    return found.copy(
        *("gm", "l1", width, rows / spec.compression if is_b else rows),
        pitch=pitch,
        times=count / (rounds if params.full_load == name else 1),
        distinct=0 if (spec.rewrites_b if is_b else params.repack_a) else whole,
        weight=is_b,
        sharers=sharers,
        staggered=1 if params.shuffle_k is False else count,
        fractals=pitch > 0,
    )


def _finish(found: npu.Sketch, spec: Spec, rows: float, columns: int, reads: int) -> None:
    """A vector core reads so many sums of a part of C, and writes it."""
    strips = ceil_div(int(rows * columns) or 1, _STRIP)
    width, rows = spec.accumulator.nbytes(columns), rows / strips
    passes = 1 + 3 * bool(spec.quant) + 8 * bool(spec.activation) + spec.params.bias + (spec.params.epilogue == "add")
    work = found.vector(passes * width * rows, passes, times=strips * reads)
    if spec.params.handover == "gm":
        load = found.copy("gm", "ub", width, rows, pitch=width, times=strips * reads, batch=strips * reads, distinct=0)
        if reads > 1:  # all but the first, which holds the total, pass through two buffers
            found.ring(2, load, work, turns=strips * (reads - 1))
    found.copy("ub", "gm", spec.out.nbytes(columns), rows, pitch=spec.out.nbytes(spec.params.n), times=strips)


def _add_parts(found: npu.Sketch, spec: Spec, tile: tuple[float, float], tiles: int, parts: int, cores: int) -> None:
    lanes = max(1, spec.chip.vector_cores_per_cube)
    rows = max(1, tiles * tile[0] / (cores * lanes))
    found.loop(tiles * tile[0] / rows / lanes, 1, cores)
    _finish(found, spec, rows, int(tile[1]), parts)


def _rewrite(found: npu.Sketch, spec: Spec, name: str, size: int) -> None:
    """The vector cores widen or repack an operand of so many elements."""
    lanes, columns = max(1, spec.chip.vector_cores_per_cube), spec.row_length(name)
    stored, rewritten = (spec.stored_b, spec.b) if name == "b" else (spec.a, spec.a)
    width = min(columns, _STRIP // 8)
    rows = min(_STRIP // width, ceil_div(size, width * lanes * spec.cores))
    found.loop(size / (rows * width * lanes), cores=spec.cores)
    load = found.copy("gm", "ub", stored.nbytes(width), rows, pitch=stored.nbytes(columns), weight=name == "b")
    found.ring(2, load, found.copy("ub", "gm", rewritten.nbytes(width), rows))
