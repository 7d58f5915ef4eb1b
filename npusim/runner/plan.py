"""A run file, read and resolved: the chip, the launches and their tensors. Nothing is traced until it is asked for."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from os import PathLike
from pathlib import Path
from typing import Any

from npusim.errors import Site, error, suggest
from npusim.files.documents import Document, load_yaml
from npusim.files.schema import Key, describe
from npusim.frontends.args import TensorArgument, read_args, split_kernel
from npusim.frontends.table import Context, LaunchKeys, choose, load_job
from npusim.frontends.user_code import guarded
from npusim.hardware import load_hardware
from npusim.isa.program import Launch, Program
from npusim.isa.views import Tensor, View
from npusim.kernels import KERNELS
from npusim.lang.budget import Amount, Budget
from npusim.lang.core import Core
from npusim.lang.job import Job
from npusim.lang.operands import Input
from npusim.lang.trace import Tracer
from npusim.runner.runfile import Bind, StepKeys, read_keys
from npusim.runner.tensors import (
    Binding,
    Host,
    RunTensor,
    UserArray,
    convert,
    outline_through,
    read_values,
    repeated,
    shaped,
    share,
)

Source = str | PathLike[str] | Mapping[str, Any] | Document


@dataclass
class Step:
    """One launch. `site` is the line that a user would change: its parameters, or else its kernel."""

    name: str
    job: Job
    bindings: dict[str, Binding]
    site: Site
    built_in: bool


def load_plan(source: Source, overrides: Mapping[str, Any] | None = None) -> "Plan":
    """Read and resolve a run."""
    return Plan(load_document(source, overrides))


def load_document(source: Source, overrides: Mapping[str, Any] | None = None) -> Document:
    """Read a run file, a kernel that needs none, or a dict of keys. `overrides` maps dotted keys to new values."""
    if isinstance(source, Mapping):
        source = Document.from_dict(source)
    elif (front_end := choose({"kernel": source})) and front_end.runs_alone:
        source = Document({"kernel": str(source)}, lines=Site(str(source), 0))
    elif isinstance(source, str | PathLike):
        if split_kernel(source)[0].endswith(".py") or (front_end and front_end.suffixes):
            raise error("input", f"'{source}' is not a run file. Write one, with 'kernel: file.py:function' in it")
        source = load_yaml(source)
    elif not isinstance(source, Document):
        raise error("input", f"a run is the path of a YAML file or a dict, not {describe(source)}")
    for key, value in (overrides or {}).items():
        source = source.override(key, value)
    return source


def _run_body(job: Job, views: dict[str, View], core: Core) -> None:
    job.body(core, views)


class Plan:
    """Everything that a run file says, checked. `shared` holds the run's tensors by name."""

    def __init__(self, document: Document) -> None:
        self.document = document
        self.file = read_keys(document)
        self.hardware = load_hardware(self.file.hardware, document, ("hardware",))
        self.steps: list[Step] = []
        self.shared: dict[str, RunTensor] = {}
        self.notes: list[str] = []
        given = self._read("inputs", self.file.inputs or {})
        if self.file.steps:
            self._add_chain(self.file.steps, given)
        else:
            self._add_step(self.file, (), given)
        self._take_inputs(given)
        self.expected = self._read("expect", {name: each.file for name, each in (self.file.expect or {}).items()})
        self._check_expected()
        self.host = Host(self.shared, [(step.job, step.bindings, step.site) for step in self.steps], self.file.seed)

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        """The tensors in GM."""
        return {name: shared.tensor() for name, shared in self.shared.items() if shared.on_chip}

    def trace(self) -> Program:
        """Every step's launch."""
        return Program(list(self.tensors.values()), list(self.launches()))

    def launches(self, for_values: int = 0, progress: Callable[[int], None] | None = None) -> Iterator[Launch]:
        """Trace each step when it is asked for. `for_values` is the memory to leave for the tensors."""
        budget = Budget(self.file.limits.instructions, self.file.limits.memory, for_values)
        tracer = Tracer(self.hardware, lambda tensor: self.host.peek(tensor.name), budget, progress)
        with guarded(self.steps[0].site):
            budget.require(Amount(0))
        for step in self.steps:
            with guarded(step.site, lead=step.built_in):
                views = {
                    local: binding.view(self.tensors[binding.name])
                    for local, binding in step.bindings.items()
                    if binding.name in self.tensors
                }
                launch = tracer.launch(step.name, partial(_run_body, step.job, views), step.job.cores, step.job.sync)
            yield launch

    def _read(self, key: str, sources: Mapping[str, Any]) -> dict[str, UserArray]:
        folder, where = self.document.folder, self.document.where
        return {name: read_values(name, source, folder, where(key, name)) for name, source in sources.items()}

    def _add_chain(self, steps: list[StepKeys], given: dict[str, UserArray]) -> None:
        for key in LaunchKeys.model_fields:
            if key not in ("sync", "tensors") and getattr(self.file, key) is not None:
                raise self.document.error(f"with 'steps', '{key}' belongs inside a step", key)
        for name, entry in (self.file.tensors or {}).items():
            if entry.space == "gm":
                site = self.document.where("tensors", name)
                share(self.shared, name, entry.operand(name in given), Bind(tensor=name), site)
        for position, keys in enumerate(steps):
            self._add_step(keys.model_copy(update={"sync": keys.sync or self.file.sync}), ("steps", position), given)

    def _add_step(self, keys: LaunchKeys, path: tuple[Key, ...], given: dict[str, UserArray]) -> None:
        where = partial(self._where, path)
        chained = isinstance(keys, StepKeys)
        name = self._step_name(keys, path) if isinstance(keys, StepKeys) else ""
        prefix = f"{name}." if chained else ""
        outer = (self.file.tensors or {}) if chained and keys.streams is not None else {}
        written = (keys.bind or {}) if isinstance(keys, StepKeys) else {}
        binds = {**{local: Bind(tensor=local) for local in outer if local not in (keys.tensors or {})}, **written}
        args = read_args(keys.args or [], where)
        for position, arg in enumerate(args):
            if isinstance(arg, TensorArgument) and arg.file is not None:
                values = read_values(arg.name, arg.file, self.document.folder, where("args", position, "file"))
                given.setdefault(binds[arg.name].tensor if arg.name in binds else prefix + arg.name, values)

        existing = {key: each.outline for key, each in (given | self.shared).items()}
        known = {key.removeprefix(prefix): each.outline for key, each in given.items() if key.startswith(prefix)}
        for local, bind in binds.items():
            if bind.tensor in existing:
                known[local] = outline_through(bind, existing[bind.tensor], where("bind", local))
        job = load_job(keys, Context(self.hardware, self.document.folder, where, args, known, outer))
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
            if local in outer and local not in written and bind.tensor == local:
                bindings[local] = self.shared[local].binding
            else:
                bindings[local] = share(self.shared, local, operand, bind, named_at)
        self.steps.append(Step(name or job.name, job, bindings, site, built_in))

    def _where(self, path: tuple[Key, ...], *keys: Key) -> Site:
        """A key of a step. A tensor that the step does not declare is the chain's, and so are the inputs."""
        if path and keys[:1] in (("tensors",), ("inputs",)):
            own = self.document.data["steps"][path[1]].get("tensors") or {}
            if keys[1:2] and keys[1] not in own:
                return self.document.where(*keys)
        if keys == ("params",) and not path and "params" not in self.document.data:
            return self.document.where("kernel")
        return self.document.where(*path, *keys)

    def _step_name(self, keys: StepKeys, path: tuple[Key, ...]) -> str:
        taken = {step.name for step in self.steps}
        if keys.name in taken:
            raise self.document.error(f"two steps are named '{keys.name}'", *path, "name")
        file, function = split_kernel(str(getattr(keys.kernel, "name", keys.kernel or "streams")))
        base = name = keys.name or Path(function or file).stem
        number = 1
        while name in taken:
            number += 1
            name = f"{base}{number}"
        return name

    def _take_inputs(self, given: dict[str, UserArray]) -> None:
        inputs = {name: shared for name, shared in self.shared.items() if isinstance(shared.operand, Input)}
        for name, values in given.items():
            if name not in inputs:
                advice = suggest(name, inputs) if inputs else "This run has no inputs."
                raise error("input", f"'{name}' is not an input. {advice}", values.site)
            shared = inputs[name]
            if self.file.steps and values.values.size == shared.outline.size and shared.operand.layout == "row":
                shared.shape = values.outline.shape  # steps reshape what they bind
            if isinstance(shared.operand, Input) and shared.operand.broadcast:
                values = repeated(values, shared.shape, shared.operand.layout)
            shared.given, note = convert(name, values, shared.shape, shared.operand.dtype)
            self.notes += [note] if note else []

    def _check_expected(self) -> None:
        on_chip = {name: shared for name, shared in self.shared.items() if shared.on_chip}
        for name, values in self.expected.items():
            if name not in on_chip:
                outputs = [key for key, shared in on_chip.items() if shared.role != "input"] or on_chip
                raise error("input", f"there is no output '{name}'. {suggest(name, outputs)}", values.site)
            self.expected[name] = values._replace(values=shaped(name, values, on_chip[name].shape))
