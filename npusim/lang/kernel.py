"""How a Python kernel is declared: its body, its parameters, and hooks for what happens on the host."""

import inspect
import warnings
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, Literal, TypeVar, overload

from pydantic import BaseModel, create_model
from pydantic.fields import FieldInfo

from npusim.errors import Site, error, suggest
from npusim.files.schema import Count, Model, describe
from npusim.lang.operands import Shape, TypeName

Function = TypeVar("Function", bound=Callable[..., Any])
Units = Literal["vector", "cube", "mixed"] | Callable[..., str]
Sync = Literal["auto", "manual"] | Callable[..., str | None] | None

UNITS = ("vector", "cube", "mixed")
SYNC_MODES = ("auto", "manual")
CONTEXT = ("params", "chip", "cores", "fixed", "tensors")
"""What any hook may ask for besides parameters and tensors."""

_USUAL_TYPES: dict[str, Any] = {"shape": Shape, "size": Count, "dtype": TypeName}


class Params(Model):
    """The base of a pydantic model that declares a kernel's parameters. Unknown names are refused."""


class Kernel:
    """A kernel, as `@npu.kernel` makes it. Its methods are decorators that add hooks.

    The body takes the core first. After that, it and every hook take by name whatever they want of the parameters,
    the tensors, `params` (all parameters as one object), `tensors` (all tensors as one mapping), `chip`, `cores` (how
    many are launched) and `fixed` (the names of the parameters that the run file set). Where a tensor and a parameter
    share a name, the tensor is meant.
    """

    def __init__(self, body: Callable[..., None], units: Units, sync: Sync, params: type[Params] | None) -> None:
        _require_function(body, "@npu.kernel")
        if inspect.isgeneratorfunction(body) or inspect.iscoroutinefunction(body):
            raise error("input", "a kernel cannot use yield or async, which keep its calls from running", site_of(body))
        if params is not None and not (isinstance(params, type) and issubclass(params, BaseModel)):
            raise error("input", f"params takes a subclass of npu.Params, not {describe(params)}", site_of(body))
        for option, value, valid in (("units", units, UNITS), ("sync", sync, SYNC_MODES)):
            if not callable(value) and value not in valid and (option, value) != ("sync", None):
                raise error("input", f"unknown {option} '{value}'. {suggest(value, valid)}", site_of(body))
        self.body = body
        self.name = body.__name__
        self.summary = (inspect.getdoc(body) or "").partition("\n")[0]
        self.units = units
        self.sync = sync
        self.declared_model = params
        self.hooks: dict[str, Callable[..., Any]] = {}

    def __repr__(self) -> str:
        return f"<kernel {self.name}>"

    def tensors(self, hook: Function) -> Function:
        """Declares the GM tensors: `{name: Input | Prepared | Output | Workspace}`, or None for one that is absent."""
        return self._add("tensors", hook)

    def prepare(self, hook: Function) -> Function:
        """Computes `{name: array}` for each `Prepared` tensor from the inputs. It runs only if values are needed."""
        return self._add("prepare", hook)

    def reference(self, hook: Function) -> Function:
        """Computes `{name: array | Expect}` from the inputs. Integers must be equal, and floats within a few ulp."""
        return self._add("reference", hook)

    def defaults(self, hook: Function) -> Function:
        """Chooses `{parameter: value}` for the chip. What the run file set stays as it is."""
        return self._add("defaults", hook)

    def candidates(self, hook: Function) -> Function:
        """Yields `({parameter: value}, Sketch)` for each setting that fits. The quickest becomes the default."""
        return self._add("candidates", hook)

    def infer(self, hook: Function) -> Function:
        """Gives `{parameter: value}` from the `shape` and `dtype` of given inputs. Whatever is not given is None."""
        return self._add("infer", hook)

    def metrics(self, hook: Function) -> Function:
        """Computes `{label: number}` for the summary, from the tensors as they are after the launch."""
        return self._add("metrics", hook)

    def tunable(self, hook: Function) -> Function:
        """Lists what `tune` may try, best guess first: `{parameter: values}`, or an iterable of parameter dicts."""
        return self._add("tunable", hook)

    def parameters(self) -> dict[str, FieldInfo]:
        """The parameters by name. Without a model they come from the signatures, and then include the tensors."""
        return self.model.model_fields

    @cached_property
    def model(self) -> type[Params]:
        if self.declared_model:
            return self.declared_model
        fields: dict[str, Any] = {}
        for function in filter(callable, (self.body, *self.hooks.values(), self.units, self.sync)):
            for argument in arguments_of(function, skip=function is self.body):
                if argument.name not in CONTEXT:
                    kind, default = fields.get(argument.name, (Any, None))
                    if default is None and argument.default is not argument.empty:
                        default = argument.default
                    fields[argument.name] = (_type_of(argument) if kind is Any else kind, default)
        optional = {name: (kind if kind is Any else kind | None, default) for name, (kind, default) in fields.items()}
        with warnings.catch_warnings(action="ignore"):  # of names, such as `copy`, that pydantic also uses
            return create_model(self.name, __base__=Params, **optional)  # type: ignore[call-overload]

    def _add(self, role: str, hook: Function) -> Function:
        _require_function(hook, f"@{self.name}.{role}")
        self.hooks[role] = hook
        self.__dict__.pop("model", None)
        return hook


@overload
def kernel(body: Callable[..., None], /) -> Kernel: ...
@overload
def kernel(
    *, units: Units = "vector", sync: Sync = None, params: type[Params] | None = None
) -> Callable[[Callable[..., None]], Kernel]: ...
def kernel(
    body: Callable[..., None] | None = None,
    /,
    *,
    units: Units = "vector",
    sync: Sync = None,
    params: type[Params] | None = None,
) -> Kernel | Callable[[Callable[..., None]], Kernel]:
    """Declares a kernel: a function that runs once for each core and emits that core's instructions.

    `units` says which cores are launched: "vector", "cube", or "mixed" for both. A body that has flags runs as
    written, and any other gets them automatically, unless `sync` is "manual" or "auto". Either may be a function of
    the parameters. `params` is a model of the parameters; without one, they are the arguments that are not tensors.
    """
    declare = partial(Kernel, units=units, sync=sync, params=params)
    return declare if body is None else declare(body)


def arguments_of(function: Callable[..., Any], skip: bool = False) -> list[inspect.Parameter]:
    """The arguments that can be passed by name, less the first if `skip`."""
    try:
        arguments = list(inspect.signature(function).parameters.values())[skip:]
    except ValueError:  # a built-in such as `dict` names none
        return []
    return [each for each in arguments if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]


def site_of(function: Callable[..., Any]) -> Site | None:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return Site(code.co_filename, code.co_firstlineno) if code else None


def _require_function(function: object, decorator: str) -> None:
    if not callable(function):
        raise error("input", f"{decorator} goes above a function, but was given {describe(function)}")


def _type_of(argument: inspect.Parameter) -> Any:
    """A parameter's type: the usual one for its name, else a plain annotation, else the type of its default."""
    if argument.name in _USUAL_TYPES:
        return _USUAL_TYPES[argument.name]
    for plain in (bool, int, float, str):
        if argument.annotation in (plain, plain.__name__):
            return plain
    return type(argument.default) if type(argument.default) in (bool, int, float, str) else Any
