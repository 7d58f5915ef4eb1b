"""Refusing a run that would not fit in memory, before it tries."""

from math import prod

from npusim.errors import error
from npusim.runner.plan import Plan

_START_BYTES = 64 * 2**20
_BYTES_PER_INSTRUCTION = 64
_HOST_BYTES_PER_ELEMENT = 8
"""An array on the host, and the reference's own temporaries."""


def estimate_memory(plan: Plan, instructions: int, timing_only: bool) -> int:
    """The bytes that the process will need, roughly."""
    needed = _START_BYTES + instructions * _BYTES_PER_INSTRUCTION
    if timing_only:
        return needed
    in_gm = sum(tensor.nbytes for tensor in plan.tensors.values())
    elements = max(sum(prod(operand.shape) for operand in step.job.tensors.values()) for step in plan.steps)
    return needed + in_gm + elements * _HOST_BYTES_PER_ELEMENT


def check_memory(plan: Plan, instructions: int, timing_only: bool) -> None:
    needed, limit = estimate_memory(plan, instructions, timing_only), plan.file.limits.memory
    if needed > limit:
        advice = "Raise limits.memory"
        if estimate_memory(plan, instructions, timing_only=True) <= limit:
            advice += ", or skip the values with --timing-only"
        message = f"this run needs about {_size(needed)} of memory, and the limit is {_size(limit)}. {advice}"
        raise error("input", message, plan.steps[0].site)


def _size(size: int) -> str:
    return f"{size / 2**30:,.1f} GB" if size >= 2**30 else f"{size / 2**20:.0f} MB"
