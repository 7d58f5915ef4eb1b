"""The kernels of the family, put together from their parts."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

import npusim as npu
from npusim.errors import error, suggest
from npusim.hardware import Hardware
from npusim.kernels.activations import Activation
from npusim.kernels.matmul import defaults, host, inference
from npusim.kernels.matmul.kernel import multiply
from npusim.kernels.matmul.order import Order
from npusim.kernels.matmul.params import BatchedParams, CommonParams, GroupedParams, MatmulParams, QuantParams
from npusim.kernels.matmul.plan import Plan
from npusim.kernels.matmul.policy import Policy
from npusim.kernels.matmul.reference import expected
from npusim.kernels.matmul.spec import Spec
from npusim.lang.operands import Outline

_MEMBERS: dict[str, tuple[type[CommonParams], str]] = {
    "matmul": (MatmulParams, "c = a @ b, tiled through L1 and L0, in any type that the Cube has."),
    "batched_matmul": (BatchedParams, "c[i] = a[i] @ b[i], with the tiles of all the products shared among the cores."),
    "grouped_matmul": (GroupedParams, "Each group of a's rows times its own matrix of b, as in a mixture of experts."),
    "quant_matmul": (QuantParams, "A matmul of quantized operands, scaled afterwards on the vector unit."),
}


def assemble(
    base: str = "matmul",
    *,
    order: Order | None = None,
    policy: Policy | None = None,
    epilogue: Activation | None = None,
) -> npu.Kernel:
    """The built-in kernel `base`, with its parameters, tensors and reference, and with parts of your own."""
    if base not in _MEMBERS:
        raise error("input", f"unknown matmul kernel '{base}'. {suggest(base, _MEMBERS)}")
    model, summary = _MEMBERS[base]
    plans: list[Plan] = []

    def plan_of(params: CommonParams, chip: Hardware, cores: int) -> Plan:
        """Every core and hook of a launch shares one plan."""
        plan = plans[0] if plans else None
        if not (plan and plan.spec.params is params and plan.spec.chip is chip and plan.spec.cores == cores):
            plan = Plan(Spec(params, chip, cores, epilogue), order)
            plans[:] = [plan]
        return plan

    def body(core: npu.Core, params: CommonParams, cores: int, tensors: Mapping[str, npu.View]) -> None:
        multiply(core, plan_of(params, core.chip, cores), tensors, policy)

    def units(params: CommonParams, chip: Hardware, cores: int | None = None) -> str:
        """`cores` is known only once the defaults have been chosen."""
        return "mixed" if cores and plan_of(params, chip, cores).uses_vector else "cube"

    body.__name__, body.__doc__ = base, summary
    kernel = npu.kernel(units=units, params=model)(body)

    @kernel.infer
    def infer(tensors: Mapping[str, Outline], params: Mapping[str, Any]) -> dict[str, Any]:
        return inference.infer(model, tensors, params)

    @kernel.defaults
    def choose(params: CommonParams, chip: Hardware, cores: int) -> dict[str, Any]:
        return defaults.choose(Spec(params, chip, cores, epilogue))

    @kernel.tensors
    def declare(params: CommonParams, chip: Hardware, cores: int) -> host.Tensors:
        return host.declare(plan_of(params, chip, cores))

    @kernel.prepare
    def prepare(params: CommonParams, chip: Hardware, cores: int, tensors: Mapping[str, np.ndarray]) -> dict[str, Any]:
        return host.prepare(plan_of(params, chip, cores), tensors)

    @kernel.reference
    def reference(params: CommonParams, chip: Hardware, tensors: Mapping[str, np.ndarray]) -> dict[str, npu.Expect]:
        return {"c": expected(Spec(params, chip, own_epilogue=epilogue), tensors)}

    @kernel.tunable
    def tunable(params: CommonParams, chip: Hardware, cores: int, fixed: frozenset[str]) -> Iterator[dict[str, Any]]:
        from npusim.kernels.matmul.tuning import candidates

        given = model.model_validate(params.model_dump(include=set(fixed)))
        return candidates(Spec(given, chip, cores, epilogue), fixed)

    return kernel


matmul, batched_matmul, grouped_matmul, quant_matmul = map(assemble, _MEMBERS)
