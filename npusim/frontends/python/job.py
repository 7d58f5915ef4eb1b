"""A Python kernel and a run file's parameters become a Job."""

import re
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache, partial
from itertools import chain, product
from os import PathLike
from pathlib import Path
from typing import Any

from npusim.errors import NpusimError, Site, error, suggest
from npusim.files.documents import Locate
from npusim.files.reading import read_text
from npusim.files.schema import describe, validate
from npusim.frontends.args import split_kernel
from npusim.frontends.python import Keys
from npusim.frontends.python.choosing import (
    Candidate,
    Choice,
    Settings,
    as_felt,
    choose,
    is_candidate,
    ranked,
    remembered,
    time_launch,
    with_fewer_cores,
)
from npusim.frontends.table import Context
from npusim.frontends.user_code import guarded, load_module
from npusim.hardware.model import Hardware
from npusim.isa.views import View
from npusim.kernels import KERNELS, builtin
from npusim.lang.core import Core
from npusim.lang.job import Hook, Job
from npusim.lang.kernel import CONTEXT, SYNC_MODES, UNITS, Kernel, arguments_of, site_of
from npusim.lang.operands import ArraySpec, Input, Operand, Prepared
from npusim.lang.trace import launch_cores
from npusim.timing.memory import CacheState

_LIBRARY = Path(__file__).parents[2] / "kernels"
_arguments_of = lru_cache(256)(arguments_of)


def load(keys: Keys, context: Context) -> Job:
    """The run file's `tensors` stand in for a kernel's `tensors` hook."""
    where, declared = context.where, {}
    for name, entry in (keys.tensors or {}).items():
        if entry.space != "gm":
            message = f"a Python kernel allocates on chip for itself, so '{name}' must be in gm"
            raise error("input", message, where("tensors", name, "space"))
        declared[name] = entry.operand(name in context.known)
    kernel = _find_kernel(keys.kernel, context.folder, where("kernel"))
    if keys.sync == "manual" and isinstance(keys.kernel, str) and keys.kernel.strip().lower() in KERNELS:
        message = f"{kernel.name} has no flags of its own, so it cannot run with 'sync: manual'. Give it 'sync: auto'"
        raise error("input", message, where("sync"))
    resolver = _Resolver(kernel, context.hardware, keys.cores, where, context.l2)
    return resolver.job(keys.params or {}, context.known, declared)


def _find_kernel(spec: object, folder: Path, site: Site) -> Kernel:
    if isinstance(spec, Kernel):
        return spec
    if callable(spec):
        raise error("input", f"{getattr(spec, '__name__', spec)} is not a kernel. Put @npu.kernel above it", site)
    if not isinstance(spec, str | PathLike):
        raise error("input", f"kernel must be a name or file:function, but is {describe(spec)}", site)
    file, function = split_kernel(spec)
    if not function and not file.lower().endswith(".py"):
        return builtin(file, site)
    path = folder / file
    name = re.escape(function) or r"\w+"
    if jit := re.search(rf"^@triton\.jit(?:(?!^def ).)*^def ({name})\(", read_text(path, site), re.M | re.S):
        raise error("input", f"{jit[1]} is a Triton kernel, so it needs a 'grid', such as 'grid: [40]'", site)
    names = vars(load_module(path, site))
    kernels = {name: value for name, value in names.items() if isinstance(value, Kernel)}
    if function in kernels:
        return kernels[function]
    if callable(names.get(function)):
        raise error("input", f"'{function}' in {path.name} is not a kernel. Put @npu.kernel above it", site)
    advice = suggest(function, kernels) if kernels else "It has no function marked @npu.kernel."
    problem = f"{path.name} has no kernel '{function}'" if function else f"name a kernel, as {path.name}:function"
    raise error("input", f"{problem}. {advice}", site)


class _Resolver:
    def __init__(self, kernel: Kernel, hardware: Hardware, cores: int | None, where: Locate, l2: CacheState) -> None:
        self.kernel, self.hardware, self.count, self.where, self.l2 = kernel, hardware, cores, where, l2
        self.built_in = Path((site_of(kernel.body) or Site("", 0)).file).is_relative_to(_LIBRARY)
        self.scope: dict[str, Any] = {"chip": hardware}
        self.absent: dict[str, None] = {}
        self.before_choice: dict[str, Any] = {}  # the scope in which candidates are listed

    def job(
        self, written: Mapping[str, Any], known: Mapping[str, ArraySpec], declared: dict[str, Operand] | None
    ) -> Job:
        written = _set_only(written)
        inferred = self.infer(written, known)
        notes = list(inferred.pop("notes", ()))
        fixed = {**inferred, **written}
        self.scope["fixed"] = frozenset(fixed)
        self.settle(fixed)
        usual = _set_only(self.ask("defaults")) if "defaults" in self.kernel.hooks else {}
        if usual:
            self.settle(usual | fixed)
        if "candidates" in self.kernel.hooks:
            self.choose(usual, fixed, partial(self.tensors, known, declared))
        tensors = self.tensors(known, declared)
        return Job(
            self.kernel.name,
            tensors,
            self.cores,
            self.body,
            sync=self.option("sync", SYNC_MODES),
            params=self.parameters(tensors, written),
            fixed=frozenset(fixed),
            inputs=frozenset(name for name, each in tensors.items() if each.role == "input" and not declared),
            prepare=self.hook("prepare"),
            reference=self.hook("reference"),
            metrics=self.hook("metrics"),
            candidates=self.candidates,
            notes=notes,
        )

    def infer(self, written: Mapping[str, Any], known: Mapping[str, ArraySpec]) -> dict[str, Any]:
        """The parameters that follow from the inputs."""
        if not known:
            return {}
        hook = self.kernel.hooks.get("infer")
        if hook is None:
            names = [argument.name for argument in _arguments_of(self.kernel.body)]
            first = next((known[name] for name in names if name in known), next(iter(known.values())))
            found = {"shape": first.shape, "size": first.size, "dtype": first.dtype}
            return {name: value for name, value in found.items() if name in self.kernel.parameters()}
        scope = {**self.scope, **written, "params": written, "tensors": known, **known}
        with self.guard():
            try:
                return _set_only(hook(**{each.name: scope.get(each.name) for each in _arguments_of(hook)}) or {})
            except (ValueError, IndexError):
                if not self.built_in:
                    raise
        shapes = ", ".join(f"{name} {list(spec.shape)}" for name, spec in known.items())
        raise error("input", f"{self.kernel.name} cannot take inputs of shape {shapes}", self.where("inputs"))

    def settle(self, values: Mapping[str, Any]) -> None:
        """Validate the parameters, and choose the cores that they call for."""
        with guarded(self.where("params")):
            model = validate(self.kernel.model, values, self.where, ("params",))
        self.scope.update(model, params=model)
        units = self.option("units", UNITS)
        with guarded(self.where("cores")):
            self.cores = launch_cores(self.hardware, units, self.count)
        self.scope["cores"] = sum(core.kind == "cube" for core in self.cores) or len(self.cores)

    def choose(self, usual: Settings, fixed: Settings, tensors: Callable[[], dict[str, Operand]]) -> None:
        """Settle on the quickest candidate. Unless the run file counts the cores, those with no work stay at rest."""
        self.before_choice, costs = dict(self.scope), self.hardware.launch
        given, most = self.count, self.scope["cores"]
        spares_cores = given is None and costs.cycles_per_core + costs.cold_cycles_per_core > 0

        def adopt(settings: Settings, cores: int, halved: bool) -> None:
            self.count = cores if spares_cores or halved else given
            self.scope["cores"] = self.count or most
            self.settle(usual | _set_only(settings) | fixed)

        def trial(candidate: Candidate) -> float:
            adopt(*candidate.choice)
            chip, operands, sync = self.hardware, tensors(), self.option("sync", SYNC_MODES)
            launch = self.kernel, repr(self.scope["params"]), tuple(self.cores), self.l2
            key = (*launch, as_felt(chip, operands)) if self.built_in else None
            return remembered(key, lambda: time_launch(chip, operands, self.cores, self.body, sync, self.l2))

        def decide() -> Choice:
            ranking = self.ranking(most)
            ranking = ranking if given else with_fewer_cores(ranking, most, self.l2, self.ranking)
            return choose(ranking, self.l2, trial).choice

        key = (
            (self.kernel, repr(fixed), self.count, self.l2, self.hardware.model_dump_json()) if self.built_in else None
        )
        adopt(*remembered(key, decide))

    def ranking(self, cores: int) -> list[Candidate]:
        hook = self.kernel.hooks["candidates"]
        with self.guard():
            found = list(self.call(hook, self.before_choice | {"cores": cores}) or ())
        if not found or not all(map(is_candidate, found)):
            message = (
                f"the candidates hook of {self.kernel.name} must yield at least one (dict, npu.Sketch), and only such"
            )
            raise error("input", message, site_of(hook))
        return ranked(found, {name: self.before_choice[name] for name in self.scope["fixed"]}, self.l2)

    def option(self, name: str, valid: tuple[str, ...]) -> Any:
        choice = getattr(self.kernel, name)
        if not callable(choice):
            return choice
        with self.guard():
            if (value := self.call(choice)) not in valid:
                raise error("input", f"unknown {name} '{value}'. {suggest(value, valid)}", site_of(choice))
        return value

    def tensors(self, known: Mapping[str, ArraySpec], declared: dict[str, Operand] | None) -> dict[str, Operand]:
        name, hook = self.kernel.name, self.kernel.hooks.get("tensors")
        if hook and declared:
            raise error("input", f"{name} declares its own tensors; remove 'tensors'", self.where("tensors"))
        if not hook and not declared:
            advice = f"Add a function marked @{name}.tensors, or list them under 'tensors' in the run file"
            raise error("input", f"{name} does not declare its tensors. {advice}", site_of(self.kernel.body))
        tensors = {}
        for key, operand in (declared or self.ask("tensors")).items():
            if operand is None or (isinstance(operand, Input) and operand.optional and key not in known):
                self.absent[key] = None
            elif isinstance(operand, Operand):
                tensors[key] = operand
            else:
                raise self.misdeclared(f"'{key}' must be an npu.Input, npu.Output, npu.Workspace or npu.Prepared")
            if isinstance(operand, Prepared) and "prepare" not in self.kernel.hooks:
                raise self.misdeclared(f"'{key}' is prepared on the host, but nothing is marked @{name}.prepare")
        return tensors

    def misdeclared(self, message: str) -> NpusimError:
        return error("input", message, site_of(self.kernel.hooks["tensors"]))

    def parameters(self, tensors: Mapping[str, Operand], written: Mapping[str, Any]) -> dict[str, Any]:
        """The resolved parameters. Signatures alone cannot tell them from the tensors, which are known only now."""
        values = self.scope["params"].model_dump()
        if self.kernel.declared_model:
            return values
        hook = self.kernel.hooks.get("tensors")
        both = {argument.name for argument in _arguments_of(hook)} if hook else set()
        for name in {*tensors, *self.absent} - both:
            if name in written:
                message = f"'{name}' is a tensor, not a parameter. Give its values under 'inputs'"
                raise error("input", message, self.where("params", name))
            values.pop(name, None)
            self.scope.pop(name, None)
        return values

    def body(self, core: Core, views: Mapping[str, View]) -> None:
        # The tracer must see a refusal first, to give it the kernel's line; the runner guards the whole launch.
        self.call(self.kernel.body, views, core)

    def hook(self, role: str) -> Hook | None:
        return (lambda arrays: self.ask(role, arrays)) if role in self.kernel.hooks else None

    def candidates(self) -> Iterator[dict[str, Any]]:
        hooks, seen = self.kernel.hooks, set()
        sketched = (
            [each.settings for each in self.ranking(self.before_choice["cores"])] if "candidates" in hooks else []
        )
        all_cores = {"cores": self.before_choice["cores"]} if sketched else None
        with self.guard():
            space = self.call(hooks["tunable"], all_cores) if "tunable" in hooks else ()
            if isinstance(space, Mapping):
                space = _grid({name: list(values) for name, values in space.items() if name not in self.scope["fixed"]})
            for point in chain(space, sketched):
                free = {name: value for name, value in point.items() if name not in self.scope["fixed"]}
                if free and (key := repr(sorted(free.items()))) not in seen:
                    seen.add(key)
                    yield free

    def ask(self, role: str, tensors: Mapping[str, Any] | None = None) -> Mapping[str, Any]:
        """What a hook returns, which is always a dict."""
        hook = self.kernel.hooks[role]
        with self.guard():
            answer = self.call(hook, tensors)
        if not isinstance(answer, Mapping):
            message = f"the {role} hook of {self.kernel.name} must return a dict by name, not {type(answer).__name__}"
            raise error("input", message, site_of(hook))
        return answer

    def call(self, function: Callable[..., Any], tensors: Mapping[str, Any] | None = None, *first: object) -> Any:
        scope: Mapping[str, Any] = self.scope
        if tensors is not None:
            scope = ChainMap(tensors, self.absent, self.scope, {"tensors": tensors})  # type: ignore[arg-type]
        chosen = {}
        for argument in _arguments_of(function, bool(first)):
            name, required = argument.name, argument.default is argument.empty
            if name in scope:
                chosen[name] = scope[name]
            elif required:
                message = f"{function.__name__} takes '{name}', which it cannot be given. {suggest(name, scope)}"
                raise error("input", message, site_of(function))
            if required and chosen[name] is None and self.is_missing(name, function):
                raise self.missing(name, function, tensors or {})
        return function(*first, **chosen)

    def is_missing(self, name: str, function: Callable[..., Any]) -> bool:
        """Whether None for a parameter that only a signature declares means that nobody gave it a value."""
        may_be_unset = function in (*map(self.kernel.hooks.get, ("defaults", "candidates")), self.kernel.units)
        return not (self.kernel.declared_model or may_be_unset or name in self.absent or name in CONTEXT)

    def missing(self, name: str, function: Callable[..., Any], tensors: Mapping[str, Any]) -> NpusimError:
        message = f"'params.{name}' is missing: {self.kernel.name} takes it at {site_of(function)}"
        if tensors:
            message += f", and it is not one of the tensors ({', '.join(tensors)})"
        return error("input", message, self.where("params"))

    def guard(self) -> Any:
        return guarded(self.where("params"), lead=self.built_in)


def _set_only(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _grid(space: dict[str, list[Any]]) -> Iterator[dict[str, Any]]:
    """Every combination, those nearest to the first choices first."""
    for ranks in sorted(product(*(range(len(values)) for values in space.values())), key=sum):
        yield {name: values[rank] for (name, values), rank in zip(space.items(), ranks, strict=True)}
