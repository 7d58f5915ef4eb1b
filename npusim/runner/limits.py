"""Refusing a run that would not fit in memory, before it tries."""

from collections.abc import Callable
from math import prod

from npusim.isa.program import Program
from npusim.runner.plan import Plan, Step

_BYTES_PER_EXPECTED_FLOAT = 6
"""A reference keeps a float output in fp32, and some keep a tolerance for each element too."""
_BYTES_PER_ELEMENT_IN_TRANSIT = 2
"""Tensors pass between the host and GM one at a time, so only the largest counts."""


def trace_within_limits(plan: Plan, timing_only: bool, progress: Callable[[int], None] | None = None) -> Program:
    """The Program, unless its tensors, its first tasks, its first core or the whole of it will not fit in memory."""
    return plan.trace(0 if timing_only else values_bytes(plan), progress)


def values_bytes(plan: Plan) -> int:
    """The bytes that a run's values will need, roughly."""
    in_gm = sum(tensor.nbytes for tensor in plan.tensors.values())
    return in_gm + max(_host_bytes(step) for step in plan.steps)


def _host_bytes(step: Step) -> int:
    sizes = [(prod(operand.shape), operand) for operand in step.job.tensors.values()]
    expected = sum(
        size * (_BYTES_PER_EXPECTED_FLOAT if operand.dtype.is_float else max(1, operand.dtype.bits // 8))
        for size, operand in sizes
        if operand.role == "output"
    )
    return expected + max((size for size, _ in sizes), default=0) * _BYTES_PER_ELEMENT_IN_TRANSIT
