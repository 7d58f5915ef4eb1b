"""Refusing a run that would not fit in memory, before it tries."""

from collections.abc import Callable
from math import prod

from npusim.errors import error
from npusim.isa.program import Program, Stream
from npusim.isa.views import View
from npusim.runner.plan import Plan

_START_BYTES = 64 * 2**20
_BYTES_PER_INSTRUCTION = 40
_BYTES_PER_GM_TILE = 1100
_HOST_BYTES_PER_ELEMENT = 8
"""An array on the host, and the reference's own temporaries."""


def trace_within_limits(plan: Plan, timing_only: bool, progress: Callable[[int], None] | None = None) -> Program:
    """The Program, unless its tensors, its first core or the whole of it show that it will not fit in memory."""
    foresee = plan.file.kernel is not None  # hand-written streams need not resemble each other

    def traced(stream: Stream, cores: int) -> None:
        nonlocal foresee
        if foresee:
            _check_memory(plan, program_bytes([stream]) * cores, timing_only)
            foresee = False
        if progress:
            progress(1)

    _check_memory(plan, 0, timing_only)
    program = plan.trace(traced)
    streams = [stream for launch in program.launches for stream in launch.streams.values()]
    _check_memory(plan, program_bytes(streams), timing_only)
    return program


def program_bytes(streams: list[Stream]) -> int:
    """What holding and timing these streams takes. Each distinct piece of GM that they touch is an object."""
    tiles = set[View]().union(*(stream.places for stream in streams))
    return sum(map(len, streams)) * _BYTES_PER_INSTRUCTION + len(tiles) * _BYTES_PER_GM_TILE


def estimate_memory(plan: Plan, for_program: int, timing_only: bool) -> int:
    """The bytes that the process will need, roughly."""
    needed = _START_BYTES + for_program
    if timing_only:
        return needed
    in_gm = sum(tensor.nbytes for tensor in plan.tensors.values())
    elements = max(sum(prod(operand.shape) for operand in step.job.tensors.values()) for step in plan.steps)
    return needed + in_gm + elements * _HOST_BYTES_PER_ELEMENT


def _check_memory(plan: Plan, for_program: int, timing_only: bool) -> None:
    needed, limit = estimate_memory(plan, for_program, timing_only), plan.file.limits.memory
    if needed > limit:
        advice = "Raise limits.memory"
        if estimate_memory(plan, for_program, timing_only=True) <= limit:
            advice += ", or skip the values with --timing-only"
        message = f"this run needs about {_size(needed)} of memory, and the limit is {_size(limit)}. {advice}"
        raise error("input", message, plan.steps[0].site)


def _size(size: int) -> str:
    return f"{size / 2**30:,.1f} GB" if size >= 2**30 else f"{size / 2**20:.0f} MB"
