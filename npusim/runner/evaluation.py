"""Running the values of each step, and checking them against its reference and the run file's `expect`."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from npusim.errors import Diagnostic, NpusimError, Site, error, suggest
from npusim.frontends.args import Reserved
from npusim.frontends.user_code import guarded
from npusim.isa.formats import epsilon
from npusim.isa.layouts import spans
from npusim.isa.program import Launch
from npusim.lang.operands import Expect
from npusim.runner.compare import Check, Mismatch, compare, stretch
from npusim.runner.limits import lifetimes
from npusim.runner.memory import RunMemory
from npusim.runner.plan import Plan, Step
from npusim.runner.tensors import CHUNK, LazyArrays
from npusim.values import Machine
from npusim.values.approximation import execute_roughly, relative_error

if TYPE_CHECKING:
    from npusim.values.rounding import RoundingErrors

Verdict = tuple[Check, Mismatch | None]


class _Expectation(NamedTuple):
    """What a step's tensor should hold, and the line that says so. A `bare` one came with no tolerance."""

    local: str
    expect: Expect
    site: Site
    bare: bool


class Evaluation:
    """Computes a plan's steps in turn. `tensors` has the values so far, and `written` the steps that wrote each."""

    def __init__(self, plan: Plan, memory: RunMemory) -> None:
        self.plan, self.machine, self._memory = plan, memory.machine, memory
        self._lifetimes = enumerate(lifetimes(plan))
        shown = {name: each for name, each in plan.shared.items() if not isinstance(each.operand, Reserved)}
        # Saving a chain reads every tensor, and must not gather those that were freed.
        self.tensors = LazyArrays(shown, partial(_load, plan, self.machine), 3 if plan.file.steps else None)
        self.written: dict[str, list[int]] = {}
        self._by_reference: dict[tuple[int, str], Verdict] = {}
        self._by_expect: dict[str, tuple[int, Verdict]] = {}
        self._launches: list[Launch] = []
        self._warnings: dict[Diagnostic, None] = {}
        self._uses: list[tuple[set[str], set[str]]] = []  # the tensors that each step reads, and those that it writes

    def run(self, step: Step, launch: Launch, progress: Callable[[int], None] | None = None) -> dict[str, float]:
        """Compute and check a step, and give its metrics. A tensor is in memory from its first step to its last."""
        plan, (number, (first_used, last_used)) = self.plan, next(self._lifetimes)
        for tensor in first_used:
            if plan.host.has_values(tensor.name):
                self.machine.bytes_of(tensor)
        self._launches.append(launch)
        trial = _Trial(self, step, launch)
        self._memory.compute(launch, progress)
        for name, verdict in trial.changed_inputs().items():
            self._by_reference[number, name] = verdict
        for each in trial.referenced.values():
            self._by_reference[number, step.bindings[each.local].name] = trial.judge(each, may_ask_again=True)
        for each in trial.expected:
            self._by_expect[step.bindings[each.local].name] = number, trial.judge(each)
        self._warnings.update(dict.fromkeys(trial.approximations()))
        for name in trial.stores:
            self.written.setdefault(name, []).append(number)
        read = {view.tensor.name for each in launch.instructions for view in each.reads if view.space == "gm"}
        self._uses.append((read, set(trial.stores)))
        metrics = {}
        if step.job.metrics:
            with np.errstate(all="ignore"), guarded(step.site):
                metrics = {str(label): float(value) for label, value in step.job.metrics(trial.arrays()).items()}
        if step is not plan.steps[-1]:
            for tensor in last_used:
                self.machine.release(tensor)
        return metrics

    def is_judged(self, name: str) -> bool:
        return name in self._by_expect

    def conclude(self) -> tuple[list[Check | None], list[Diagnostic], list[str], list[str]]:
        """Each step's check, the mismatches, the tensors that were checked, and the outputs that were not."""
        # `expect` stands in for the reference of the last step that wrote its tensor, and covers the earlier ones.
        verdicts = self._by_reference | {(number, name): it for name, (number, it) in self._by_expect.items()}
        checks: list[list[Check]] = [[] for _ in self.plan.steps]
        for (number, _), (check, _) in verdicts.items():
            checks[number].append(check)
        judged, unchecked = dict.fromkeys(name for _, name in verdicts), []
        covered, incomplete = verdicts.keys() | self._covered_by_expect(), set()
        for name, tensor in self.plan.shared.items():
            writers = self.written.get(name, [])
            matters = tensor.operand.role != "workspace" and name not in self._by_expect
            missed = {number for number in writers if matters and (number, name) not in covered}
            if missed or (tensor.is_output and not writers and name not in judged):
                unchecked.append(name)
                judged.pop(name, None)
                incomplete |= missed
        mismatches = [self._with_lines(*key, mismatch) for key, (_, mismatch) in verdicts.items() if mismatch]
        by_step = [Check.of_all(each, whole=number not in incomplete) for number, each in enumerate(checks)]
        return by_step, [*mismatches, *self._warnings], list(judged), unchecked

    def _with_lines(self, number: int, name: str, mismatch: Mismatch) -> Diagnostic:
        from npusim.runner.watching import with_lines

        return with_lines(self.plan, self._launches[: number + 1], name, mismatch)

    def _covered_by_expect(self) -> set[tuple[int, str]]:
        """The results that `expect` checks end to end, since they flow into a tensor that it names."""
        covered: set[tuple[int, str]] = set()
        feeding: set[str] = set()
        for number, (read, stored) in reversed(list(enumerate(self._uses))):
            feeding |= {name for name in stored if name in self._by_expect and self._by_expect[name][0] == number}
            if reached := stored & feeding:
                covered |= {(number, name) for name in reached}
                feeding |= read
        return covered


def _load(plan: Plan, machine: Machine, name: str) -> np.ndarray:
    return machine.load(plan.tensors[name]) if name in plan.tensors else plan.host.values(name)


class _Trial:
    """The check of one step. It is made before the launch runs, so that a kernel may work in place."""

    def __init__(self, run: Evaluation, step: Step, launch: Launch) -> None:
        self._run, self._plan, self._step, self._launch = run, run.plan, step, launch
        self.stores = {
            view.tensor.name: each.site
            for each in launch.instructions
            for view in each.writes
            if view.space == "gm" and view.tensor.name in run.plan.tensors  # a compiler's own workspace is not
        }
        self.referenced = self._ask_reference(self.arrays())
        self.expected = [
            self._from_run_file(local, binding.name)
            for local, binding in step.bindings.items()
            if binding.name in run.plan.expected and (binding.name in self.stores or not run.is_judged(binding.name))
        ]
        self._protected = self._read_only()
        self._rough = {each: size for each in launch.instructions if (size := relative_error(launch.hardware, each))}
        may_rerun = self._rough or any(each.bare for each in (*self.referenced.values(), *self.expected))
        self._before = {
            name: _load(run.plan, run.machine, name).copy()
            for name in self.stores
            if (may_rerun or name in self._protected) and (run.plan.host.has_values(name) or name in run.written)
        }

    def arrays(self, instead: Mapping[str, np.ndarray] | None = None, wide: bool = False) -> LazyArrays:
        """The step's tensors as its hooks see them. With `wide`, floats are float64."""

        def look(local: str) -> np.ndarray:
            binding = self._step.bindings[local]
            whole = (instead or {}).get(binding.name)
            values = binding.to_kernel(_load(self._plan, self._run.machine, binding.name) if whole is None else whole)
            values.flags.writeable = False  # they may be the simulated memory itself
            return values.astype(np.float64) if wide and values.dtype.kind == "f" else values

        return LazyArrays(self._step.bindings, look)

    def _ask_reference(self, arrays: LazyArrays) -> dict[str, _Expectation]:
        job, site, found = self._step.job, self._step.site, {}
        with np.errstate(all="ignore"):
            answers = job.reference(arrays) if job.reference else {}
        for local, wanted in answers.items():
            if local not in job.tensors:
                message = f"the reference of {job.name} gives '{local}', which is not one of its tensors"
                raise error("input", f"{message}. {suggest(local, job.tensors)}", site)
            expect = wanted if isinstance(wanted, Expect) else Expect(wanted)
            with guarded(site):
                values = np.asarray(expect.values)
            if not values.flags.writeable:
                values = values.copy()  # a view of GM, which the launch may change
            found[local] = _Expectation(local, replace(expect, values=values), site, not isinstance(wanted, Expect))
        return found

    def _from_run_file(self, local: str, name: str) -> _Expectation:
        given, keys = self._plan.expected[name], (self._plan.file.expect or {})[name]
        values = self._step.bindings[local].to_kernel(given.values)
        if keys.atol is not None or keys.rtol is not None:
            return _Expectation(local, Expect(values, keys.atol or 0.0, keys.rtol or 0.0), given.site, False)
        if reference := self.referenced.get(local):
            return reference._replace(expect=replace(reference.expect, values=values), site=given.site)
        return _Expectation(local, Expect(values), given.site, True)

    def _read_only(self) -> set[str]:
        """The tensors that the launch writes, though they are declared as inputs and nothing says what they become."""
        job = self._step.job
        if not job.reference and all(operand.role != "output" for operand in job.tensors.values()):
            return set()  # it can only mean to work in place
        free = {each.name for local, each in self._step.bindings.items() if local not in job.inputs}
        named = {self._step.bindings[each.local].name for each in (*self.referenced.values(), *self.expected)}
        return self.stores.keys() - free - named

    def changed_inputs(self) -> dict[str, Verdict]:
        found: dict[str, Verdict] = {}
        for name in sorted(self._protected & self._before.keys()):
            tensor = self._plan.tensors[name]
            after = self._run.machine.load(tensor)
            check, mismatch = compare(name, after, tensor.dtype, Expect(self._before[name]), self.stores[name])
            if mismatch:
                advice = f"If {self._step.job.name} works in place, have its reference give the new values"
                message = f"'{name}' is an npu.Input, but the kernel changed it: {mismatch.message}. {advice}"
                found[name] = check, replace(mismatch, message=message)
        return found

    def judge(self, each: _Expectation, may_ask_again: bool = False) -> Verdict:
        """Values with no tolerance are held to the nearest number first, which costs nothing, and then to more."""
        if not each.bare:
            return self._compare(each)
        verdict = self._compare(each, lambda part, values: np.zeros(len(values)))
        if verdict[1]:
            verdict = self._compare(each, self._slack(each))
        if verdict[1] and may_ask_again:  # NumPy computes in the inputs' type, so the error may be the reference's own
            with suppress(NpusimError, KeyError):
                precise = self._precise_reference[each.local]
                if not (second := self._compare(precise, self._slack(precise)))[1]:
                    return second
        check, mismatch = verdict
        is_float = self._step.job.tensors[each.local].dtype.is_float
        if mismatch and is_float and check.max_abs_error < 8 * self._precision * _peak(each.expect.values):
            advice = "The errors are small, but more than the kernel's rounding explains. If the expected values"
            advice += " were not computed in float64, do that; if the kernel only approximates them, state a tolerance"
            return check, replace(mismatch, message=f"{mismatch.message}. {advice}")
        return verdict

    def approximations(self) -> list[Diagnostic]:
        """A warning at each instruction that the chip approximates, if a check passes only because it is exact here."""
        if not self._rough or not (names := self._failing_roughly() or self._tight_later()):
            return []
        lines = {(each.site, each.word or each.op): size for each, size in self._rough.items()}
        return [
            Diagnostic(
                "mismatch",
                f"{op} is exact here, but off by up to {size:g} of its value on {self._plan.hardware.name}, which the "
                f"tolerance of {' and '.join(names)} does not allow. Use a division, or state a wider tolerance.",
                (str(site),),
                "warning",
            )
            for (site, op), size in lines.items()
        ]

    def _failing_roughly(self) -> list[str]:
        """The tensors that pass now, and fail once the launch is run again with the chip's errors."""
        checks = self.referenced | {each.local: each for each in self.expected}
        passing = [each for each in checks.values() if not self.judge(each)[1]]
        if not passing:
            return []
        machine, tensors = self._run.machine, self._plan.tensors
        slack = {each.local: self._slack(each) for each in passing if each.bare}
        exact = {name: machine.bytes_of(tensors[name]).copy() for name in self.stores}
        self._rewind()
        with suppress(NpusimError):  # the errors may move an index out of bounds, which leaves the outputs wrong
            machine.run(self._launch, execute=execute_roughly)
        failing = [each for each in passing if self._compare(each, slack.get(each.local))[1]]
        for name, data in exact.items():
            machine.bytes_of(tensors[name])[:] = data
        return [self._step.bindings[each.local].name for each in failing]

    def _tight_later(self) -> list[str]:
        """The errors are not followed into later steps, so there any `expect` with less room than them counts."""
        later = self._plan.steps[self._plan.steps.index(self._step) + 1 :]
        reached = set(self.stores)
        for step in later:
            if not reached.isdisjoint(each.name for each in step.bindings.values()):
                reached |= {each.name for local, each in step.bindings.items() if local not in step.job.inputs}
        most, stated = max(self._rough.values()), self._plan.file.expect or {}
        return [
            name
            for name in sorted((reached - self.stores.keys()) & self._plan.expected.keys())
            if (stated[name].rtol or 0) < most
            and (stated[name].atol or 0) < most * _peak(self._plan.expected[name].values)
        ]

    def _rewind(self) -> None:
        for name, values in self._before.items():
            self._run.machine.store(self._plan.tensors[name], values)

    def _compare(self, each: _Expectation, slack: Callable[[slice, np.ndarray], np.ndarray] | None = None) -> Verdict:
        binding, dtype = self._step.bindings[each.local], self._step.job.tensors[each.local].dtype
        check, found = compare(binding.name, self.arrays()[each.local], dtype, each.expect, each.site, slack)
        if found and binding.name in self._plan.tensors:  # the kernel may see the tensor in another shape
            flat = np.ravel_multi_index([found.element[axis] for axis in np.argsort(binding.axes)], binding.shape)
            element = np.unravel_index(flat, self._plan.tensors[binding.name].shape)
            found = replace(found, element=tuple(map(int, element)))
        return check, found

    @cached_property
    def _precise_reference(self) -> dict[str, _Expectation]:
        return self._ask_reference(self.arrays(self._before, wide=True))

    @cached_property
    def _precision(self) -> float:
        """The epsilon of the coarsest float type among the step's inputs and outputs. Narrower types hold codes."""
        types = [each.dtype for each in self._step.job.tensors.values() if each.role != "workspace"]
        return max([epsilon("fp32"), *(epsilon(dtype) for dtype in types if dtype.bits >= 16)])

    @cached_property
    def _errors(self) -> "RoundingErrors":
        """Runs the launch again from the same start, to follow its rounding errors."""
        from npusim.values.rounding import RoundingErrors

        plan, machine = self._plan, self._run.machine
        self._rewind()
        # `expect` may have been computed from values before they were rounded, here or by an earlier step.
        names = [binding.name for binding in self._step.bindings.values() if binding.name in plan.tensors]
        inexact = [name for name in names if self.expected and (plan.shared[name].rounded or name in self._run.written)]
        errors = RoundingErrors(self._precision, [plan.tensors[name] for name in inexact])
        machine.run(self._launch, execute=errors.execute)
        return errors

    def _slack(self, each: _Expectation) -> Callable[[slice, np.ndarray], np.ndarray]:
        """What the kernel's arithmetic allows, but for an unstable one: rounding never excuses half of the digits."""
        from npusim.values.rounding import ulp

        binding, tensors = self._step.bindings[each.local], self._step.job.tensors
        if binding.name not in self._plan.tensors:
            return lambda part, values: np.zeros(len(values))
        ulps, dtype = binding.to_kernel(self._errors.slack(self._plan.tensors[binding.name])), tensors[each.local].dtype
        before = self.arrays(self._before)
        inputs = [_peak(before[local]) for local, it in tensors.items() if it.role == "input" and it.dtype.is_float]
        most = max(self._precision**0.5 * _peak(each.expect.values), 64 * self._precision * max(inputs, default=0))

        def slack(part: slice, values: np.ndarray) -> np.ndarray:
            unit = ulp(values, dtype)
            return np.minimum(stretch(ulps, part) * unit, np.maximum(most, unit))

        return slack


def _peak(values: object) -> float:
    """The largest finite magnitude."""
    flat = np.asarray(values).reshape(-1)
    sizes = (np.abs(flat[part], dtype=np.float64) for part in spans(flat.size, CHUNK))
    return max(float(size.max(where=np.isfinite(size), initial=0)) for size in sizes)
