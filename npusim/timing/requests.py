"""How a transfer is cut into requests, and what they cost whatever L2 holds and whatever other cores do."""

from __future__ import annotations

from math import gcd
from typing import NamedTuple

from npusim.dtypes import BLOCK
from npusim.hardware.model import Hardware, Memory
from npusim.isa.layouts import Pattern, ceil_div, round_up
from npusim.isa.transfer import Transfer
from npusim.isa.views import View


class Route(NamedTuple):
    """What is the same each time that an instruction runs."""

    nbytes: int
    hold: float  # if every request hits, in a quiet chip
    latency: float
    write: bool
    cached: bool
    requests: int
    exposed: float  # the part of a request's delay that holds the pipe: 1 / the requests in flight
    l2_cycles: float  # for which it occupies L2
    least: float  # the hold that unaligned rows need, which hides that of their misses
    l2_crowding: float  # the load that it is felt as, for each cycle of service
    hbm_crowding: float
    miss_bytes: float  # what a request that misses fetches
    miss_latency: float  # what a quiet HBM adds
    bypass_conflict: float


def route(instruction: Transfer, chip: Hardware) -> Route:
    cost, path, memory, form = instruction.cost(chip), instruction.path(chip), chip.memory, instruction.gm
    assert form is not None
    write = instruction.dst.space == "gm"
    width, bursts, least = form.pattern.width, form.pattern.runs, 0.0
    if not write and form.layout == "nd" and instruction.dst.layout != "nd":
        # The conversion takes a row at a time, even of a matrix whose rows join up.
        along = form.shape[-1 if instruction.dst.layout in ("nz", "zz") else -2]
        width, bursts = form.dtype.nbytes(along), form.size // max(1, along)
        if path.unaligned_nd_to_nz and any(pitch % BLOCK for _, pitch in form.pattern.steps):
            least = instruction.nbytes / path.unaligned_nd_to_nz
    requests, exposed = bursts * memory.requests(width), 1 / path.outstanding if path.outstanding else 0.0
    # Little's law: a full window of requests takes one latency, however few bytes each moves.
    each = max(path.latency * exposed, memory.min_request / path.bytes_per_cycle)
    pages = _pages_opened(form.pattern, memory)
    crowding = _crowding(form.pattern, memory.line, memory.channel_span) ** 2
    return Route(
        nbytes=instruction.nbytes,
        hold=max(cost.hold, (path.startup + requests * each) * chip.memory_cycle),
        latency=cost.latency,
        write=write,
        cached=memory.l2_size > 0 and not instruction.bypass,
        requests=requests,
        exposed=exposed,
        miss_bytes=round_up(width, memory.line) / memory.requests(width) if width else memory.line,
        miss_latency=(memory.hbm_latency + pages * memory.hbm_page_latency) * chip.memory_cycle,
        l2_cycles=instruction.nbytes / chip.bytes_per_cycle(memory.l2_gbps),
        least=least * chip.memory_cycle,
        bypass_conflict=path.bypass_conflict,
        l2_crowding=1 + memory.l2_conflict * crowding,
        hbm_crowding=1 + memory.hbm_conflict * crowding,
    )


def _pages_opened(pattern: Pattern, memory: Memory) -> float:
    """The share of misses that are the first of a burst, and that find another page of HBM open."""
    if not pattern.steps or not pattern.width or not memory.hbm_page:
        return 0.0
    return min(1, pattern.steps[0][1] / memory.hbm_page) / memory.requests(pattern.width)


def _crowding(pattern: Pattern, line: int, span: int) -> float:
    """Near 0 if the bursts spread over all channels, and 1 if they all fall on one line of the interleave."""
    if not pattern.steps or not span:
        return 0.0
    count, pitch = pattern.steps[0]
    period = gcd(pitch, span)
    return max(0.0, period / max(pattern.width, line) * line / span - 1 / count)


def straddling(place: View, line: int) -> float:
    """The extra lines that bursts touch because they start or end within one, for each line's worth of their bytes."""
    width, steps = place.pattern
    if not width:
        return 0.0
    # Over many bursts, the starts take every value that the pitches allow.
    grain = gcd(line, *(stride for _, stride in steps))
    needed = ceil_div(width, line)
    slack, first = needed * line - width, place.offset % grain
    fitting = (slack - first) // grain + 1 if slack >= first else 0
    return (needed + 1 - fitting * grain / line) / max(1, width / line) - 1
