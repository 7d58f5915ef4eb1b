"""Addresses for the tiles that a file leaves without one."""

from collections import defaultdict
from typing import NamedTuple

from npusim.dtypes import BLOCK
from npusim.errors import error
from npusim.frontends.pto.analysis import StaticAnalysis
from npusim.frontends.pto.syntax import Op
from npusim.frontends.pto.types import SPACES, TileType, result_type
from npusim.hardware.model import Hardware
from npusim.isa.layouts import FRACTAL, arrange, round_up

SCRATCH_BYTES = 8192
"""The part of UB that PTO keeps for ops that need scratch space and are given none."""
_ALWAYS = (0, 2**63)


class _Request(NamedTuple):
    op: Op
    nbytes: int
    live: tuple[int, int]


class Placement(NamedTuple):
    addresses: dict[Op, int]
    scratch: int | None
    """The first byte of UB above every tile, if all their addresses are static."""


def layout_of(kind: TileType, chip: Hardware) -> str:
    """The Cube's buffers have one layout each, which is the chip's to choose."""
    return {"l0a": chip.cube.a_layout, "l0b": "zn", "l0c": "nz"}.get(kind.space, kind.layout)


def slot_bytes(kind: TileType, chip: Hardware) -> int:
    _, elements = arrange(kind.space, kind.shape, kind.dtype, layout_of(kind, chip))
    return round_up(kind.dtype.nbytes(elements), _alignment(kind.space, chip))


def place(analysis: StaticAnalysis, chip: Hardware) -> Placement:
    """Tiles get bytes of their own while there is room, which lets pipes overlap. After that they take dead tiles'."""
    floors: dict[str, int] = defaultdict(int)
    requests: dict[str, list[_Request]] = defaultdict(list)
    for op in analysis.reservations:
        if not {"location", "size"} <= op.attributes.keys():
            raise error("input", f"{op.name} needs a size and a location", op.site)
        space, size = SPACES[op.attributes["location"]], op.attributes["size"]
        if "base" in op.attributes:
            floors[space] = max(floors[space], op.attributes["base"] + size)
        else:
            requests[space].append(_Request(op, size, _ALWAYS))
    for op, lifetime in analysis.lifetimes.items():
        kind = result_type(op, TileType)
        nbytes = slot_bytes(kind, chip) * kind.count
        if "addr" in op.clauses:
            floors[kind.space] = max(floors[kind.space], int(lifetime.addr or 0) + nbytes)
        else:
            live = (0, -1) if lifetime.first is None else (lifetime.first, lifetime.last)
            requests[kind.space].append(_Request(op, nbytes, live))
    addresses: dict[Op, int] = {}
    for space, wanted in requests.items():
        room = chip.buffers.get(space, 0) - SCRATCH_BYTES * (space == "ub")  # type: ignore[call-overload]
        step = _alignment(space, chip)
        if floors[space] + sum(round_up(request.nbytes, step) for request in wanted) <= room:
            wanted = [request._replace(live=_ALWAYS) for request in wanted]
        else:
            wanted.sort(key=lambda request: -request.nbytes)
        addresses |= _first_fit(wanted, floors[space], step)
        floors[space] = max(addresses[request.op] + request.nbytes for request in wanted)
    static = all(life.addr is not None for op, life in analysis.lifetimes.items() if "addr" in op.clauses)
    return Placement(addresses, round_up(floors["ub"], BLOCK) if static else None)


def _alignment(space: str, chip: Hardware) -> int:
    return max(chip.alignment.get(space, BLOCK), 4 * FRACTAL**2 * (space == "l0c"))  # type: ignore[call-overload]


def _first_fit(requests: list[_Request], floor: int, step: int) -> dict[Op, int]:
    placed: list[tuple[int, _Request]] = []
    for request in requests:
        addr = round_up(floor, step)
        for start, other in sorted(placed, key=lambda entry: entry[0]):
            together = other.live[0] <= request.live[1] and request.live[0] <= other.live[1]
            if together and start < addr + request.nbytes:
                addr = max(addr, round_up(start + other.nbytes, step))
        placed.append((addr, request))
    return {request.op: addr for addr, request in placed}
