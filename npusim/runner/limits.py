"""Refusing a run that would not fit in memory, before it tries."""

from math import prod

from npusim.isa.formats import round_to
from npusim.isa.views import Tensor
from npusim.lang.operands import Operand, Prepared
from npusim.runner.plan import Plan, Step

_BYTES_PER_EXPECTED_FLOAT = 8
"""A reference keeps a float output in fp32, and some keep a tolerance for each element too."""
_BYTES_PER_ELEMENT_IN_TRANSIT = 2
"""Tensors pass between the host and GM one at a time, so only the largest counts."""
_BYTES_PER_BARE_OUTPUT = 16
"""A user's expected value in float64, and the figures that following its rounding errors keeps."""


def values_bytes(plan: Plan) -> int:
    """The bytes that a run's values will need, roughly."""
    live = most = 0
    for step, (first_used, last_used) in zip(plan.steps, lifetimes(plan), strict=True):
        live += sum(tensor.nbytes for tensor in first_used)
        most = max(most, live + _host_bytes(step) + _rounding_bytes(plan, step))
        live -= sum(tensor.nbytes for tensor in last_used)
    return most


def lifetimes(plan: Plan) -> list[tuple[list[Tensor], list[Tensor]]]:
    """For each step, the tensors in GM that it is the first to use, and those that no later step uses."""
    users: dict[str, list[int]] = {name: [] for name in plan.tensors}
    for number, step in enumerate(plan.steps):
        for binding in step.bindings.values():
            users.get(binding.name, []).append(number)
    found: list[tuple[list[Tensor], list[Tensor]]] = [([], []) for _ in plan.steps]
    for name, steps in users.items():
        found[min(steps, default=0)][0].append(plan.tensors[name])
        found[max(steps, default=0)][1].append(plan.tensors[name])
    return found


def _rounding_bytes(plan: Plan, step: Step) -> int:
    """The library states its tolerances. Any other check may have to run its launch again, to work them out."""
    if step.built_in or not (step.job.reference or plan.expected):
        return 0
    return sum(prod(each.shape) for each in step.job.tensors.values() if each.role != "input") * _BYTES_PER_BARE_OUTPUT


def _host_bytes(step: Step) -> int:
    operands = step.job.tensors.values()
    largest = max((prod(operand.shape) for operand in operands), default=0)
    converts = "out_dtype" in step.job.params  # then even an integer is expected as a float, with a tolerance
    held = sum(prod(each.shape) * _bytes_on_host(each, converts) for each in operands)
    return held + largest * _BYTES_PER_ELEMENT_IN_TRANSIT


def _bytes_on_host(operand: Operand, converts: bool) -> int:
    """For each element, beside GM: the arrays that the hooks see, that `prepare` makes, and that the check expects."""
    dtype, width = operand.dtype, round_to([0], operand.dtype).itemsize
    is_view_of_gm = operand.layout == "row" and dtype.bits == 8 * width and not getattr(operand, "host_only", False)
    copies = (operand.role != "workspace" and not is_view_of_gm) + isinstance(operand, Prepared)
    expected = _BYTES_PER_EXPECTED_FLOAT if dtype.is_float or converts else width
    return copies * width + expected * (operand.role == "output")
