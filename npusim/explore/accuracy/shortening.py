"""A run that repeats itself for too long is timed at two shorter lengths, and the line through them extended.

The lengths differ only in the outermost loop, so that pitches and the reuse in L2 stay as they are.
"""

from collections.abc import Callable, Mapping
from math import prod
from typing import Any, NamedTuple

from npusim.isa.layouts import ceil_div

MAX_INSTRUCTIONS = 10_000_000
_SAVING = 16  # a run that must be shortened is cut to this share of the limit

# Rough costs in instructions, flags included. They only decide what is shortened.
_PER_MMAD, _PER_NEW_ADDRESS, _PER_ELEMENT = 8, 100, 7
_SYNCING = 8  # placing flags, against the rest; cores with the same stream share it

Params = Mapping[str, Any]


class Loop(NamedTuple):
    """A run's outermost loop. `cut(turns)` changes parameters, and time grows with `rounds(turns)`."""

    turns: float
    instructions: int
    cut: Callable[[int], Params]
    rounds: Callable[[float], float] = float


def shortened(kernel: str, params: Params, cores: int, limit: int) -> list[tuple[Params, float]]:
    """Changes to the resolved `params`, and the weight that each run's time has in the whole."""
    loop = _LOOPS[kernel](params, cores) if kernel in _LOOPS else None
    if loop and (cost := loop.instructions * (1 + _SYNCING / cores)) > limit:
        long = max(2, int(loop.turns * limit / _SAVING / cost))
        short = long // 2
        if long + short < loop.turns and loop.rounds(short) < loop.rounds(long):
            reach = (loop.rounds(loop.turns) - loop.rounds(short)) / (loop.rounds(long) - loop.rounds(short))
            return [(loop.cut(short), 1 - reach), (loop.cut(long), reach)]
    return [({}, 1.0)]


def _matmul(params: Params, cores: int) -> Loop | None:
    if not params.get("swizzle") or params["stream_k"] or params["split_k"] > 1:
        return None
    (offset, direction), extents = params["swizzle"], [params[name] for name in "mnk"]
    if params["layout_b" if direction else "layout_a"] != ("col" if direction else "row"):
        return None  # the extent that would shrink is a pitch
    tiles, band = list(map(ceil_div, extents, params["l1_tile"])), offset * params["l1_tile"][direction]
    return Loop(
        tiles[direction] / offset,
        _PER_MMAD * prod(map(ceil_div, extents, params["l0_tile"])),
        lambda bands: {"mn"[direction]: bands * band},
        lambda bands: ceil_div(round(bands * offset) * tiles[1 - direction], cores),
    )


def _load(params: Params, cores: int) -> Loop | None:
    (rows, columns), band = params["shape"], params["tile"][0] * cores
    if params["passes"] > 1 or params["order"] != "split":
        return None
    tiles = prod(map(ceil_div, params["shape"], params["tile"]))
    return Loop(rows / band, _PER_NEW_ADDRESS * tiles, lambda bands: {"shape": [bands * band, columns]})


def _scalar_add(params: Params, cores: int) -> Loop:
    size, step = params["size"], params["tile"] * cores
    return Loop(size / step, _PER_ELEMENT * size, lambda steps: {"size": steps * step})


def _scalar(params: Params, cores: int) -> Loop:
    return Loop(params["count"], 2 * params["count"], lambda count: {"count": count})


_LOOPS: dict[str, Callable[[Params, int], Loop | None]] = {
    "matmul": _matmul,
    "probe_load": _load,
    "probe_scalar": _scalar,
    "probe_scalar_add": _scalar_add,
}
