"""Running the values of each step, and checking them against its reference."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from npusim.errors import Diagnostic, Site, error, suggest
from npusim.frontends.user_code import guarded
from npusim.isa.program import Launch
from npusim.lang.operands import Expect
from npusim.runner.compare import Check, compare, usual_tolerance
from npusim.runner.limits import lifetimes
from npusim.runner.plan import Plan, Step
from npusim.runner.tensors import LazyArrays
from npusim.values import Machine


class Evaluation:
    """Computes a plan's steps in turn. `tensors` has the run's values so far, and `mismatches` what was wrong."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._machine, self._lifetimes = plan, Machine(plan.hardware), iter(lifetimes(plan))
        self.tensors = LazyArrays(plan.shared, partial(_load, plan, self._machine))
        self.mismatches: list[Diagnostic] = []

    def run(
        self, step: Step, launch: Launch, progress: Callable[[int], None] | None = None
    ) -> tuple[Check | None, dict[str, float]]:
        """The step's check and metrics. A tensor is in memory only from its first step to its last."""
        plan, (first_used, last_used) = self._plan, next(self._lifetimes)
        for tensor in first_used:
            if plan.host.has_values(tensor.name):
                self._machine.store(tensor, plan.host.values(tensor.name))
        # The reference comes first, so that it sees the inputs of a kernel that works in place.
        expectations = _expectations(plan, step, self._seen_by(step))
        self._machine.run(launch, progress)
        after, checks = self._seen_by(step), []
        while expectations:
            local, expect, site = expectations.pop(0)
            check, mismatch = compare(
                step.bindings[local].name, after[local], step.job.tensors[local].dtype, expect, site
            )
            checks.append(check)
            self.mismatches.extend([mismatch] if mismatch else [])
        metrics = _metrics(step, after)
        if step is not plan.steps[-1]:
            for tensor in last_used:
                self._machine.release(tensor)
        return Check.of_all(checks), metrics

    def _seen_by(self, step: Step) -> LazyArrays:
        def look(local: str) -> np.ndarray:
            values = step.bindings[local].to_kernel(_load(self._plan, self._machine, step.bindings[local].name))
            values.flags.writeable = False  # they may be the simulated memory itself
            return values

        return LazyArrays(step.bindings, look)


def _load(plan: Plan, machine: Machine, name: str) -> np.ndarray:
    return machine.load(plan.tensors[name]) if name in plan.tensors else plan.host.values(name)


def _expectations(plan: Plan, step: Step, before: Mapping[str, np.ndarray]) -> list[tuple[str, Expect, Site]]:
    """What each tensor should hold after a step, and the line that says so."""
    tensors, found = step.job.tensors, {}
    with np.errstate(all="ignore"):
        reference = step.job.reference(before) if step.job.reference else {}
    for local, wanted in reference.items():
        if local not in tensors:
            message = f"the reference of {step.job.name} gives '{local}', which is not one of its tensors"
            raise error("input", f"{message}. {suggest(local, tensors)}", step.site)
        with guarded(step.site):
            expect = wanted if isinstance(wanted, Expect) else usual_tolerance(wanted, tensors[local].dtype)
        if isinstance(expect.values, np.ndarray) and not expect.values.flags.writeable:
            expect = replace(expect, values=expect.values.copy())  # a view of GM, which the launch may change
        found[local] = local, expect, step.site
    for local, binding in step.bindings.items():
        if binding.name in plan.expected and step is _last_user(plan, binding.name):
            given, keys = plan.expected[binding.name], (plan.file.expect or {})[binding.name]
            values = binding.to_kernel(given.values)
            bounds = found[local][1] if local in found else usual_tolerance(values, tensors[local].dtype)
            if keys.atol is not None or keys.rtol is not None:
                bounds = Expect(values, keys.atol or 0.0, keys.rtol or 0.0)
            found[local] = local, Expect(values, bounds.atol, bounds.rtol), given.site
    return list(found.values())


def _last_user(plan: Plan, name: str) -> Step:
    """The last step that may write a tensor, or else the last that reads it."""
    uses = [
        (step.job.tensors[local].role != "input", position)
        for position, step in enumerate(plan.steps)
        for local, binding in step.bindings.items()
        if binding.name == name
    ]
    return plan.steps[max(uses)[1]]


def _metrics(step: Step, after: Mapping[str, np.ndarray]) -> dict[str, float]:
    if not step.job.metrics:
        return {}
    with np.errstate(all="ignore"), guarded(step.site):
        return {str(label): float(value) for label, value in step.job.metrics(after).items()}
