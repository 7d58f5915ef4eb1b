"""A run file, read and resolved: the chip, the launches and their tensors. Nothing is traced until it is asked for."""

import re
from collections import ChainMap, Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from npusim.errors import NpusimError, Site, error, similar, suggest
from npusim.files.documents import Document
from npusim.files.schema import Key
from npusim.frontends.args import TensorEntry, Undeclared, read_args, tensors_in
from npusim.frontends.streams import operand_names
from npusim.frontends.table import Context, LaunchKeys, load_job
from npusim.frontends.user_code import guarded
from npusim.hardware import load_hardware
from npusim.isa.instruction import Instruction
from npusim.isa.program import Launch, Program
from npusim.isa.schedule import execution_order, hangs
from npusim.isa.views import Tensor, View
from npusim.kernels import KERNELS
from npusim.lang.budget import Amount, Budget
from npusim.lang.core import Core
from npusim.lang.job import Job
from npusim.lang.operands import Input, Operand, Prepared
from npusim.lang.trace import Tracer
from npusim.runner.memory import RunMemory, root_cause
from npusim.runner.runfile import Bind, ChainEntry, StepKeys, read_keys
from npusim.runner.sources import Source, load_document
from npusim.runner.steps import (
    KeyPath,
    numbered,
    on_other_tensors,
    step_name,
    trace_key,
    unrolled,
    written_at,
)
from npusim.runner.tensors import (
    Binding,
    Host,
    RunTensor,
    UserArray,
    convert,
    read_values,
    repeated,
    shaped,
    share,
    spec_through,
)


@dataclass
class Step:
    """One launch. `site` is the line that a user would change: its parameters, or else its kernel."""

    name: str
    job: Job
    bindings: dict[str, Binding]
    site: Site
    built_in: bool
    keys: LaunchKeys
    path: KeyPath
    """Where in the run file the keys are."""


def load_plan(source: Source, overrides: Mapping[str, Any] | None = None) -> "Plan":
    """Read and resolve a run."""
    return Plan(load_document(source, overrides))


def _run_body(step: Step, views: dict[str, View], core: Core) -> None:
    try:
        step.job.body(core, views)
    except NpusimError as fault:
        turned = [f"'{local}'" for local, each in step.bindings.items() if each.axes != tuple(sorted(each.axes))]
        if not (step.built_in and turned):
            raise
        problem = f"{step.job.name} cannot run with {' and '.join(turned)} bound through these 'axes'"
        advice = "If it needs the values in order, move them in a step of their own, such as transpose"
        raise error("input", f"{problem}: {fault.diagnostics[0].message}\n  {advice}", step.site) from None


def _trace_step(tracer: Tracer, memory: RunMemory, step: Step, views: dict[str, View]) -> Launch:
    try:
        with guarded(step.site, lead=step.built_in):
            launch = tracer.launch(
                step.name, partial(_run_body, step, views), step.job.cores, step.job.sync, step.job.rules
            )
    except NpusimError as fault:
        if not (unfinished := tracer.unfinished(step.job.rules)):
            raise
        raise root_cause(memory.launches, unfinished, fault) from None
    if launch.steered and hangs(launch):
        raise root_cause(memory.launches, launch, None)
    memory.add(launch, partial(tracer.latest.steering.rest, tracer.latest.auto_sync))
    return launch


class Plan:
    """Everything that a run file says, checked. `shared` holds the run's tensors by name."""

    def __init__(self, document: Document) -> None:
        self.document = document
        self.file = read_keys(document)
        self.hardware = load_hardware(self.file.hardware, document, ("hardware",))
        self.steps: list[Step] = []
        self.shared: dict[str, RunTensor] = {}
        self.notes = list(document.notes)
        self.input_files = dict(self.file.inputs or {})
        """Where the values of given tensors were read from, as the run file says it."""
        self._name_counts = Counter[str]()  # for each step's name, the steps that it was the base of
        given = self._read("inputs", self.file.inputs or {})
        if self.file.steps:
            self._add_chain(self.file.steps, given)
        else:
            self._add_step(self.file, (), given)
        self._take_inputs(given)
        self._refuse_misspelt_bindings()
        self.expected = self._read("expect", {name: each.file for name, each in (self.file.expect or {}).items()})
        self._check_expected()
        self.host = Host(self.shared, [(step.job, step.bindings, step.site) for step in self.steps], self.file.seed)
        self.notes += self.host.notes

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        """The tensors in GM."""
        return {name: shared.tensor() for name, shared in self.shared.items() if shared.on_chip}

    def trace(self) -> Program:
        """Every step's launch."""
        return Program(list(self.tensors.values()), list(self.launches()))

    def launches(
        self,
        memory: RunMemory | None = None,
        for_values: int = 0,
        progress: Callable[[int], None] | None = None,
        printer: Callable[[str], None] | None = None,
    ) -> Iterator[Launch]:
        """Trace each step when it is asked for, on the values in `memory`. `for_values` is the room that they need."""
        memory = memory or RunMemory(self.hardware, self.host)
        budget = Budget(self.file.limits.instructions, self.file.limits.memory, for_values)
        tracer = Tracer(self.hardware, memory, budget, progress, printer)
        with guarded(self.steps[0].site):
            budget.require(Amount(0))
        traced: dict[object, tuple[Launch, dict[str, View]]] = {}
        for step in self.steps:
            with guarded(step.site, lead=step.built_in):
                views = {
                    local: binding.view(self.tensors[binding.name])
                    for local, binding in step.bindings.items()
                    if binding.name in self.tensors
                }
                key = trace_key(step.job, views) if step.built_in else None
                if key in traced:
                    launch = on_other_tensors(traced[key][0], step.name, traced[key][1], views)
                    tracer.count_again(launch)
                    memory.add(launch)
            if key not in traced:
                launch = _trace_step(tracer, memory, step, views)
                if key:
                    traced[key] = launch, views
            self._resolve_roles(step, launch)
            yield launch

    def reword(self, text: str) -> str:
        """A message in the words of the steps' languages."""
        for reword in dict.fromkeys(step.job.reword for step in self.steps):
            text = reword(text)
        return text

    def _resolve_roles(self, step: Step, launch: Launch) -> None:
        """Give a step's tensors the roles that its instructions show."""
        uses: dict[str, set[str]] = defaultdict(set)
        for each in launch.instructions:
            if name := _accessed(each):
                uses[name].add("accumulate" if each.atomic else "write" if each.gm in each.writes else "read")
        for local, operand in step.job.tensors.items():
            name = step.bindings[local].name
            shared = self.shared[name]
            in_doubt = isinstance(operand, Undeclared) and uses[name] == {"read", "write"}
            if read_back := in_doubt and _is_written_first(launch, name):  # scratch space, which starts unwritten
                uses[name] = {"write"}
            if isinstance(operand, Undeclared):
                step.job.tensors[local] = resolved = operand.resolve(uses[name])
                if shared.operand is operand and resolved.role == "output":
                    shared.operand, shared.role = resolved, "output"
                    if resolved.initial is None:  # the checks let a workspace stay partly unwritten
                        self.tensors[name].role = "output" if operand.filled and not read_back else "workspace"
                        self.tensors[name].size_guessed = operand.size_guessed
            if shared.role == "input" and uses[name] - {"read"}:
                shared.role = "output"  # it is changed in place

    def _read(self, key: str, sources: Mapping[str, Any]) -> dict[str, UserArray]:
        folder, where = self.document.folder, self.document.where
        return {name: read_values(name, source, folder, where(key, name)) for name, source in sources.items()}

    def _add_chain(self, entries: list[ChainEntry], given: dict[str, UserArray]) -> None:
        for key in LaunchKeys.model_fields:
            if key not in ("sync", "tensors") and getattr(self.file, key) is not None:
                raise self.document.error(f"with 'steps', '{key}' belongs inside a step", key)
        for name, entry in (self.file.tensors or {}).items():
            if entry.space == "gm":
                site = self.document.where("tensors", name)
                share(self.shared, name, entry.operand(name in given), Bind(tensor=name), site)
                self.shared[name].is_declared = True
        for position, entry in enumerate(entries):
            for key in sorted(entry.model_fields_set - {"name", "repeat", "steps"}) if entry.steps else ():
                raise self.document.error(f"with 'steps', '{key}' belongs inside a step", "steps", position, key)
        first_names: dict[KeyPath, str] = {}
        for path, turn in unrolled(self.document):
            entry = entries[int(path[1])]
            keys = entry.steps[int(path[3])] if entry.steps else entry
            name = step_name(keys.name, keys.kernel, self._name_counts) if turn else self._step_name(keys, path)
            first = f"{first_names.setdefault(path, name)}."
            # What is given for the first repeat serves the others, unless they have their own.
            own = (key.removeprefix(first) for key in given if turn and key.startswith(first))
            binds = {local: Bind(tensor=first + local) for local in own if f"{name}.{local}" not in given}
            for local, bind in (keys.bind or {}).items():
                binds[local] = bind.model_copy(update={"tensor": numbered(bind.tensor, turn)})
            changes = {"name": name, "bind": binds, "sync": keys.sync or self.file.sync}
            self._add_step(keys.model_copy(update=changes), path, given)

    def _add_step(self, keys: LaunchKeys, path: tuple[Key, ...], given: dict[str, UserArray]) -> None:
        where = partial(self._where, path)
        chained = isinstance(keys, StepKeys)
        name = str(keys.name) if isinstance(keys, StepKeys) else ""
        prefix = f"{name}." if chained else ""
        outer = self._declared_for(keys) if chained and keys.streams is not None else {}
        written = (keys.bind or {}) if isinstance(keys, StepKeys) else {}
        binds = {**{local: Bind(tensor=local) for local in outer if local not in (keys.tensors or {})}, **written}
        args, named = read_args(keys.args or [], (keys.params or {}) if keys.grid is not None else {}, where)
        for key, arg in tensors_in({"args": args, "params": named}):
            if arg.file is not None:
                values = read_values(arg.name, arg.file, self.document.folder, where(*key, "file"))
                tensor = binds[arg.name].tensor if arg.name in binds else prefix + arg.name
                given.setdefault(tensor, values)
                self.input_files.setdefault(tensor, arg.file)

        own = {key.removeprefix(prefix): each for key, each in given.items() if key.startswith(prefix)}
        own |= {local: given[bind.tensor] for local, bind in binds.items() if bind.tensor in given}
        known = {local: each.spec for local, each in own.items()}
        for local, bind in binds.items():
            if existing := self.shared.get(bind.tensor) or given.get(bind.tensor):
                known[local] = spec_through(bind, existing.spec, where("bind", local))
        file_types = {local: each.values.dtype.name for local, each in own.items() if not each.typed}
        l2 = "running" if self.steps and self.file.l2 == "cold" else self.file.l2
        context = Context(self.hardware, self.document.folder, where, args, known, outer, named, file_types, l2)
        job = load_job(keys, context)
        for local in written:
            if local not in job.tensors:
                message = f"{job.name} has no tensor '{local}'. {suggest(local, job.tensors)}"
                raise error("input", message, where("bind", local))
        self.notes += job.notes

        built_in = isinstance(keys.kernel, str) and keys.kernel.strip().lower() in KERNELS
        # Parameters that are all from --set have no line, and a fault in a user's code is not the option's.
        at_params = keys.params and (built_in or where("params").line)
        site = where("params" if at_params else "kernel" if keys.kernel is not None else "streams")
        bindings = {}
        for local, operand in job.tensors.items():
            bind = binds.get(local) or Bind(tensor=prefix + local)
            named_at = where("bind", local) if local in written else where("tensors", local) if keys.tensors else site
            if chained and local in known:
                _refuse_two_readings(local, operand.shape, known[local].shape, named_at)
            if local in outer and local not in written and bind.tensor == local:
                bindings[local] = self.shared[local].binding
            else:
                bindings[local] = share(self.shared, local, operand, bind, named_at)
        self.steps.append(Step(name or job.name, job, bindings, site, built_in, keys, path))

    def _where(self, path: tuple[Key, ...], *keys: Key) -> Site:
        """A key of a step. A tensor that the step does not declare is the chain's, and so are the inputs."""
        if path and keys[:1] in (("tensors",), ("inputs",)):
            own = written_at(self.document, path).get("tensors") or {}
            if keys[1:2] and keys[1] not in own:
                return self.document.where(*keys)
        if keys == ("params",) and not path and "params" not in self.document.data:
            return self.document.where("kernel")
        return self.document.where(*path, *keys)

    @cached_property
    def _for_every_stream(self) -> dict[str, TensorEntry]:
        """The chain's tensors on chip, which keep their addresses from step to step, and those that `expect` names."""
        declared, expected = self.file.tensors or {}, self.file.expect or {}
        return {name: entry for name, entry in declared.items() if entry.space != "gm" or name in expected}

    def _declared_for(self, keys: LaunchKeys) -> dict[str, TensorEntry]:
        """The chain's tensors that a step of streams uses. Binding all of them would take quadratic time."""
        declared, own, used = self.file.tensors or {}, keys.tensors or {}, dict(self._for_every_stream)
        used |= {name: declared[name] for name in getattr(keys, "bind", None) or () if name in declared}
        for key, names in operand_names(keys.streams or {}):
            found = {name: declared[name] for name in names if name in declared}
            if key in ("dst", "src") and not found and own.keys().isdisjoint(names):
                return declared  # a slip, for which any of them may be suggested
            used |= found
        return used

    def _step_name(self, keys: StepKeys, path: tuple[Key, ...]) -> str:
        if keys.name in self._name_counts:
            raise self.document.error(f"two steps are named '{keys.name}'", *path, "name")
        return step_name(keys.name, keys.kernel, self._name_counts)

    def _refuse_misspelt_bindings(self) -> None:
        """A name that nothing declares becomes a random input, so a slip would cut a chain in two unnoticed."""
        declared = self.file.tensors or {}
        uses = Counter(name for step in self.steps for name in {each.name for each in step.bindings.values()})
        unread = _Spellings(name for name in declared if name in self.shared and not uses[name])
        for step in self.steps if self.file.steps else ():
            for local, bind in (getattr(step.keys, "bind", None) or {}).items():
                shared = self.shared[bind.tensor]
                fresh = shared.operand is step.job.tensors[local] and shared.given is None
                if fresh and not _is_result(shared.operand) and (meant := unread.near(bind.tensor)):
                    message = f"nothing writes '{bind.tensor}', and nothing reads '{meant}'. Did you mean that one?"
                    advice = f"If '{bind.tensor}' is a new input, declare it under 'tensors' with 'init: random'"
                    raise self.document.error(f"{message} {advice}", *step.path, "bind", local)
            written = (each.name for local, each in step.bindings.items() if _is_result(step.job.tensors[local]))
            unread.add(name for name in written if uses[name] == 1)

    def _take_inputs(self, given: dict[str, UserArray]) -> None:
        inputs = {name: shared for name, shared in self.shared.items() if isinstance(shared.operand, Input)}
        for name, values in given.items():
            if name not in inputs:
                advice = suggest(name, inputs) if inputs else "This run has no inputs."
                raise error("input", f"'{name}' is not an input. {advice}", values.site)
            shared = inputs[name]
            if self.file.steps and values.values.size == shared.spec.size and shared.layout == "row":
                if name in (self.file.tensors or {}):
                    _refuse_two_readings(name, shared.shape, values.spec.shape, values.site)
                shared.shape = values.spec.shape  # steps reshape what they bind
            if isinstance(shared.operand, Input) and shared.operand.broadcast and values.values.shape != shared.shape:
                del self.input_files[name]  # it holds less than the tensor does
                values = repeated(values, shared.shape, shared.operand.layout)
            shared.given, note = convert(name, values, shared.shape, shared.operand.dtype)
            shared.rounded = bool(note)
            self.notes += [note] if note else []

    def _check_expected(self) -> None:
        on_chip = {name: shared for name, shared in self.shared.items() if shared.on_chip}
        used = {binding.name for step in self.steps for binding in step.bindings.values()}
        for name, values in self.expected.items():
            if name not in on_chip:
                outputs = [key for key, shared in on_chip.items() if shared.role != "input"] or on_chip
                raise error("input", f"there is no output '{name}'. {suggest(name, outputs)}", values.site)
            if name not in used:
                raise error("input", f"no step uses '{name}', so bind the output that you mean to it", values.site)
            self.expected[name] = values._replace(values=shaped(name, values, on_chip[name].shape))


def _accessed(instruction: Instruction) -> str | None:
    """The tensor in GM that it reads or writes. Cleaning a cache line does neither."""
    return instruction.gm.tensor.name if instruction.gm and (instruction.reads or instruction.writes) else None


def _is_written_first(launch: Launch, name: str) -> bool:
    """Whether a launch's first access to a tensor in GM is a store."""
    uses = [_accessed(each) == name for each in launch.instructions]
    for core, start, stop in execution_order(launch):
        for op in launch.streams[core].ops[start:stop]:
            if uses[op]:
                return launch.instructions[op].gm in launch.instructions[op].writes
    return False


def _is_result(operand: Operand) -> bool:
    return operand.is_output if isinstance(operand, Undeclared) else not isinstance(operand, Input | Prepared)


class _Spellings:
    """Names, among which to look for one that another is a slip for. A slip is in the letters or in the digits."""

    def __init__(self, names: Iterable[str]) -> None:
        self._alike: dict[str, dict[str, str]] = defaultdict(dict)
        self.add(names)

    def add(self, names: Iterable[str]) -> None:
        for name in names:
            for part in (r"\d", r"\D"):
                self._alike[re.sub(part, "", name.lower())][name.lower()] = name

    def near(self, name: str) -> str | None:
        text = name.lower()
        names = ChainMap(*(self._alike[re.sub(part, "", text)] for part in (r"\d", r"\D")))
        swaps = (text[:at] + text[at + 1] + text[at] + text[at + 2 :] for at in range(len(text) - 1))
        close = [each for each in swaps if each in names] or similar(text, names, 0.8)[:1]
        return names[close[0]] if close else None


def _refuse_two_readings(name: str, wanted: tuple[int, ...], held: tuple[int, ...], site: Site) -> None:
    """The same extents in another order could ask for a reshape or for a transpose, which give different values."""
    ours, theirs = ([extent for extent in shape if extent > 1] for shape in (wanted, held))
    if ours != theirs and sorted(ours) == sorted(theirs):
        problem = f"'{name}' is {list(wanted)}, but its values are {list(held)}"
        raise error("input", f"{problem}. Bind it with 'shape' to reshape them, or with 'axes' to transpose them", site)
