"""Refusing a run that would not fit in memory, before it tries."""

from collections import defaultdict
from collections.abc import Callable
from math import prod

from npusim.errors import error
from npusim.isa.program import Program, Stream
from npusim.isa.views import Tensor, View
from npusim.runner.plan import Plan, Step

_START_BYTES = 64 * 2**20
_BYTES_PER_INSTRUCTION = 40
_BYTES_PER_GM_TILE = 1100
_BYTES_PER_EXPECTED_FLOAT = 6
"""A reference keeps a float output in fp32, and some keep a tolerance for each element too."""
_BYTES_PER_ELEMENT_IN_TRANSIT = 2
"""Tensors pass between the host and GM one at a time, so only the largest counts."""


def trace_within_limits(plan: Plan, timing_only: bool, progress: Callable[[int], None] | None = None) -> Program:
    """The Program, unless its tensors, its first tasks, its first core or the whole of it will not fit in memory."""
    foresee = plan.file.kernel is not None  # hand-written streams need not resemble each other

    def traced(stream: Stream, cores: int) -> None:
        nonlocal foresee
        if foresee:
            _check_memory(plan, program_bytes([stream]) * cores, timing_only)
            foresee = False
        if progress:
            progress(1)

    def sampled(stream: Stream, times: float) -> None:
        _check_memory(plan, _scaled_bytes(stream, times), timing_only)

    _check_memory(plan, 0, timing_only)
    program = plan.trace(traced, sampled)
    streams = [stream for launch in program.launches for stream in launch.streams.values()]
    _check_memory(plan, program_bytes(streams), timing_only)
    return program


def program_bytes(streams: list[Stream]) -> int:
    """What holding and timing these streams takes. Each distinct piece of GM that they touch is an object."""
    tiles = set[View]().union(*(stream.places for stream in streams))
    return sum(map(len, streams)) * _BYTES_PER_INSTRUCTION + len(tiles) * _BYTES_PER_GM_TILE


def _scaled_bytes(stream: Stream, times: float) -> int:
    """The same for a launch of `times` this stream. Tiles repeat once they have covered their tensor."""
    sizes: dict[Tensor, list[int]] = defaultdict(list)
    for tile in set(stream.places):
        sizes[tile.tensor].append(tile.dtype.nbytes(tile.size))
    tiles = sum(len(found) * min(times, tensor.nbytes / max(1, sum(found))) for tensor, found in sizes.items())
    return int(len(stream) * times * _BYTES_PER_INSTRUCTION + tiles * _BYTES_PER_GM_TILE)


def estimate_memory(plan: Plan, for_program: int, timing_only: bool) -> int:
    """The bytes that the process will need, roughly."""
    needed = _START_BYTES + for_program
    if timing_only:
        return needed
    in_gm = sum(tensor.nbytes for tensor in plan.tensors.values())
    return needed + in_gm + max(_host_bytes(step) for step in plan.steps)


def _host_bytes(step: Step) -> int:
    sizes = [(prod(operand.shape), operand) for operand in step.job.tensors.values()]
    expected = sum(
        size * (_BYTES_PER_EXPECTED_FLOAT if operand.dtype.is_float else max(1, operand.dtype.bits // 8))
        for size, operand in sizes
        if operand.role == "output"
    )
    return expected + max((size for size, _ in sizes), default=0) * _BYTES_PER_ELEMENT_IN_TRANSIT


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
