"""The settings that `tune` may try, most promising first."""

from collections.abc import Iterator
from itertools import product
from math import log2
from typing import Any

from npusim.isa.layouts import ceil_div, round_up
from npusim.kernels.matmul.defaults import complete, tile_shapes, usual_swizzle
from npusim.kernels.matmul.estimate import estimate
from npusim.kernels.matmul.spec import Spec
from npusim.kernels.matmul.tiling import Tiling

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
        for factor, tiling in _tilings(spec, fixed, usual):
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


def _tilings(spec: Spec, fixed: frozenset[str], usual: Tiling) -> Iterator[tuple[float, Tiling]]:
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
