"""`triton.jit`, `heuristics` and `autotune`. A kernel's source is compiled again, with Triton's meaning for Python."""

from __future__ import annotations

import ast
import builtins
import inspect
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from copy import deepcopy
from functools import cached_property, partial, reduce, update_wrapper
from hashlib import sha256
from textwrap import dedent
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np

from npusim.errors import Site, error

from .language import operations
from .language.program import RUNNING, running
from .language.tensor import Tensor, as_tensor
from .language.types import int1

LAUNCHER: ContextVar[Any] = ContextVar("launcher")
"""What `kernel[grid](...)` calls, while a script is simulated."""
_LONG_WAIT = 256
"""After so many turns of a `while`, it is checked for making progress."""
_MOST_IDLE_TURNS = 2**18


class Launchable:
    """A kernel under any of its decorators. `fn` is what the decorator wraps."""

    fn: Any

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        return lambda *args, **named: self.run(*args, grid=grid, **named)

    def run(self, *args: Any, grid: Any, warmup: bool = False, **named: Any) -> Any:
        launcher = LAUNCHER.get(None)
        if launcher is None:
            raise error("input", "a kernel can only be launched inside npusim.triton.simulate()")
        return _CompiledKernel(self, named if warmup else launcher(self, grid, args, named))

    def warmup(self, *args: Any, grid: Any, **named: Any) -> Any:
        return _CompiledKernel(self, named)

    def __call__(self, *args: Any, **named: Any) -> Any:
        return self.fn(*args, **named)

    def layers(self) -> Iterator[Launchable]:
        """The decorators, outermost first, down to the JitFunction."""
        yield self
        if isinstance(self.fn, Launchable):
            yield from self.fn.layers()

    @property
    def function(self) -> JitFunction:
        *_, innermost = self.layers()
        assert isinstance(innermost, JitFunction)
        return innermost

    @cached_property
    def arg_names(self) -> list[str]:
        return list(self.function.signature.parameters)


class _CompiledKernel:
    """What a launch returns. Scripts ask it about registers, and launch it again."""

    def __init__(self, kernel: Launchable, arguments: Mapping[str, Any]) -> None:
        self._kernel, function = kernel, kernel.function
        self._variables = [name for name in kernel.arg_names if not function.is_constant(name)]
        self._constants = {name: value for name, value in arguments.items() if name not in self._variables}
        self.n_regs, self.n_spills, self.asm, self.metadata = 1, 0, dict[str, str](), SimpleNamespace(shared=1)

    def _init_handles(self) -> None:
        pass

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        def launch(*args: Any, **named: Any) -> Any:
            """Releases of Triton differ in whether the constants are passed again."""
            names = self._variables if len(args) == len(self._variables) else self._kernel.arg_names
            return self._kernel[grid](**self._constants | dict(zip(names, args, strict=False)) | named)

        return launch


class Config:
    def __init__(
        self, kwargs: Mapping[str, Any], num_warps: int = 4, num_stages: int = 2, *more: Any, **options: Any
    ) -> None:
        self.kwargs, self.num_warps, self.num_stages = dict(kwargs), num_warps, num_stages
        self.pre_hook = options.pop("pre_hook", None)
        self.options, self.num_ctas, self.maxnreg = options, 1, None

    def __repr__(self) -> str:
        return ", ".join(f"{name}: {value}" for name, value in self.all_kwargs().items())

    def all_kwargs(self) -> dict[str, Any]:
        return self.kwargs | {name: value for name, value in self.options.items() if name == "multibuffer"}


class Autotuner(Launchable):
    def __init__(self, fn: Any, arg_names: Any, configs: Any, key: Any = (), *more: Any, **options: Any) -> None:
        self.fn, self.configs, self.keys = fn, list(configs or [Config({})]), key
        pruning = options.get("prune_configs_by") or next((each for each in more if isinstance(each, dict)), {})
        self.prune, self.best_config = pruning.get("early_config_prune"), self.configs[0]
        # What a library's subclass looks at. A launch runs once here, so nothing needs resetting.
        self.base_fn, self.cache = self.function.fn, dict[Any, Config]()
        self.reset_to_zero = self.restore_value = self.user_defined_pre_hook = self.user_defined_post_hook = ()

    def __init_subclass__(cls) -> None:
        """A library's own tuner would time every configuration, and store what it found for a real card."""
        cls.run = Launchable.run  # type: ignore[method-assign]


class Heuristics(Launchable):
    def __init__(self, fn: Any, arg_names: Any, values: Mapping[str, Callable[[dict[str, Any]], Any]]) -> None:
        self.fn, self.values = fn, values


def jit(fn: Any = None, **hints: Any) -> Any:
    return JitFunction(fn) if fn else JitFunction


def autotune(configs: Any = None, *args: Any, **options: Any) -> Callable[[Any], Autotuner]:
    return lambda fn: Autotuner(fn, None, configs, *args, **options)


def heuristics(values: Mapping[str, Any]) -> Callable[[Any], Heuristics]:
    return partial(Heuristics, arg_names=None, values=values)


class JitFunction(Launchable):
    """`translate` gives what stands in for a global, where the function was written against the real Triton."""

    def __init__(self, fn: FunctionType, translate: Callable[[Any], Any] | None = None) -> None:
        update_wrapper(self, fn, updated=())
        self.fn, self.name, self.__globals__, self._translate = fn, fn.__name__, fn.__globals__, translate
        self.signature = inspect.signature(fn)
        self.site = Site(fn.__code__.co_filename, fn.__code__.co_firstlineno)

    def __repr__(self) -> str:
        return self.name

    @cached_property
    def _tree(self) -> ast.FunctionDef:
        try:
            lines, first = inspect.getsourcelines(self.fn)
        except OSError:
            raise error("input", f"{self.name} must be defined in a file, since Triton reads its source") from None
        indented = lines[0][0].isspace()
        tree: Any = ast.parse("if 1:\n" * indented + "".join(lines)).body[0]
        return ast.increment_lineno(tree.body[0] if indented else tree, first - 1 - indented)

    @cached_property
    def annotations(self) -> dict[str, str]:
        """Each parameter's, by its last word."""
        arguments = self._tree.args
        parameters = (*arguments.posonlyargs, *arguments.args, *arguments.kwonlyargs)
        return {p.arg: ast.unparse(p.annotation).strip("'\"").rpartition(".")[2] for p in parameters if p.annotation}

    def is_constant(self, parameter: str) -> bool:
        return "constexpr" in self.annotations.get(parameter, "")

    @cached_property
    def params(self) -> list[SimpleNamespace]:
        """This and the next two are for the libraries that generate kernels, or cache compiled ones."""
        return [
            SimpleNamespace(
                num=at, name=name, default=each.default, is_constexpr=self.is_constant(name), do_not_specialize=False
            )
            for at, (name, each) in enumerate(self.signature.parameters.items())
        ]

    @cached_property
    def src(self) -> str:
        return re.sub(r"(?ms)\A.*?^(?=def )", "", dedent(inspect.getsource(self.fn)))

    @cached_property
    def cache_key(self) -> str:
        return sha256(self.src.encode()).hexdigest()

    def _outer_names(self) -> dict[str, Any]:
        """The globals and the free variables that it mentions."""
        fn, mentioned = self.fn, {node.id for node in ast.walk(self._tree) if isinstance(node, ast.Name)}
        names = {name: fn.__globals__[name] for name in mentioned if name in fn.__globals__}
        names |= {
            name: cell.cell_contents for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True)
        }
        return {name: self._translate(value) for name, value in names.items()} if self._translate else names

    @cached_property
    def compiled(self) -> Callable[..., Any]:
        fn, tree, names = self.fn, _TritonMeaning().visit(deepcopy(self._tree)), self._outer_names()
        tree.decorator_list, tree.returns, tree.args.defaults = [], None, []
        tree.args.kw_defaults, tree.name = [None] * len(tree.args.kwonlyargs), "__kernel"
        tree.body.insert(0, ast.copy_location(ast.Expr(_helper("enter")), tree))
        closed = names if self._translate else {name: names[name] for name in fn.__code__.co_freevars}
        closed = {name: value for name, value in _BUILTINS.items() if name not in names} | closed
        outer: Any = ast.parse(f"def outer({', '.join(closed)}): return __kernel")
        outer.body[0].body.insert(0, tree)
        scope: dict[str, Any] = {}
        exec(
            compile(ast.fix_missing_locations(outer), self.site.file, "exec", dont_inherit=True), fn.__globals__, scope
        )
        compiled = scope["outer"](**closed)
        translate = self._translate or (lambda value: value)
        compiled.__defaults__, compiled.__kwdefaults__ = tuple(map(translate, fn.__defaults__ or ())), fn.__kwdefaults__
        compiled.__qualname__ = self.name
        return compiled

    def __call__(self, *args: Any, **named: Any) -> Any:
        if (program := RUNNING.get(None)) is None:
            raise error("input", f"{self.name} is a Triton kernel. Launch it with a grid, as in {self.name}[grid](...)")
        caller = program.frame, program.callers, program.places
        result = self.compiled(*args, **named)
        program.frame, program.callers, program.places = caller
        return result

    def uses_dot(self, constants: Mapping[str, Any], seen: tuple[JitFunction, ...] = ()) -> bool:
        """Whether a `dot` is left once the branches on these constants are resolved."""
        names, waiting = self._outer_names(), list[ast.AST](self._tree.body)
        while waiting:
            node = waiting.pop()
            if isinstance(node, ast.If) and {n.id for n in ast.walk(node.test) if isinstance(n, ast.Name)} <= set(
                constants
            ):
                waiting += node.body if eval(ast.unparse(node.test), {}, dict(constants)) else node.orelse
                continue
            if isinstance(node, ast.Name | ast.Attribute):
                root, *path = ast.unparse(node).split(".")
                value = reduce(lambda owner, name: getattr(owner, name, None), path, {**names, **constants}.get(root))
                if value is operations.dot:
                    return True
                callee = value.function if isinstance(value, Launchable) else self
                if callee not in (self, *seen) and callee.uses_dot({}, (self, *seen)):
                    return True
            waiting += ast.iter_child_nodes(node)
        return False


def _helper(name: str, *args: ast.expr) -> ast.Call:
    return ast.Call(ast.Name(f"__{name}", ast.Load()), list(args), [])


class _TritonMeaning(ast.NodeTransformer):
    """Rewrites the statements that mean something else in a kernel than in Python."""

    def visit(self, node: Any) -> Any:
        self.generic_visit(node)
        changed = self._rewritten(node)
        return node if changed is None else ast.copy_location(changed, node)

    def _rewritten(self, node: Any) -> Any:
        match node:
            case ast.arg():
                node.annotation = None
            case ast.Assign(targets=[ast.Tuple(elts=names)], value=ast.Tuple() as values):
                values.elts = [_helper("variable", value) for value in values.elts]
                if not any(isinstance(name, ast.Starred) for name in names):
                    del values.elts[len(names) :]  # Triton-Ascend drops them, and one of its tutorials counts on that
            case ast.Assign(value=value) | ast.AnnAssign(value=ast.expr() as value):
                if "constexpr" not in ast.unparse(getattr(node, "annotation", ast.Pass())):
                    node.value = _helper("variable", value)
            case ast.BoolOp(op=op, values=values):
                is_and = ast.Constant(isinstance(op, ast.And))
                return reduce(lambda left, right: _both(is_and, left, right), values)
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                return _helper("not", operand)
            case ast.Assert(test=test, msg=message):
                return ast.Expr(_helper("assert", test, *filter(None, [message])))
            case ast.Break() | ast.Continue():
                return ast.Expr(_helper("refuse", ast.Constant(ast.unparse(node))))
            case ast.While(test=test):
                node.test = _helper("while", test)
            case ast.Attribute(value=owner, attr="value", ctx=ast.Load()):
                return _helper("value", owner)
            case ast.Attribute(value=owner, attr="to" | "dtype", ctx=ast.Load()):
                node.value = _helper("variable", owner)
        return None


def _both(is_and: ast.Constant, left: ast.expr, right: ast.expr) -> ast.expr:
    """`and` or `or`, which stops early on a constant and is elementwise on tensors."""
    first = ast.NamedExpr(ast.Name("__left", ast.Store()), left)
    again = ast.Name("__left", ast.Load())
    return ast.IfExp(_helper("decides", first, is_and), again, _helper("logical", again, right, is_and))


def _logical(left: Any, right: Any, is_and: bool) -> Any:
    if left.__class__ is not Tensor:
        return right
    if right.__class__ is not Tensor:
        return left if bool(right) == is_and else right
    left, right = as_tensor(left, int1), as_tensor(right, int1)
    return left & right if is_and else left | right


def _not(value: Any) -> Any:
    """Triton-Ascend inverts the bits of a tile."""
    if value.__class__ is not Tensor:
        return not value
    return ~value if value.shape else ~as_tensor(value, int1)


def _variable(value: Any) -> Any:
    """A number that is assigned, and not declared constexpr, becomes a scalar."""
    if value.__class__ is Tensor:
        return value
    return as_tensor(value) if isinstance(value, int | float) else value


def _while(test: Any) -> bool:
    """Programs run one after another, so a loop that waits for another would never end."""
    program = running()
    program.turns += 1
    if program.turns % _LONG_WAIT < 2 < program.turns:
        program.shared.check_size(program.turns + len(program.nodes))
        values = program.frame.f_locals.values()
        state = program.frame.f_lasti, [np.asarray(x.values).tobytes() for x in values if x.__class__ is Tensor]
        if program.turns % _LONG_WAIT and state == program.last_turn and test:
            raise error(
                "deadlock", f"this loop never ends in {program}. It may not wait for a program that has not run"
            )
        program.last_turn = state
        if program.turns > _MOST_IDLE_TURNS + _LONG_WAIT * len(program.nodes):
            raise error("deadlock", f"this loop turns {program.turns:,} times on scalars alone: it may never end")
    return bool(test)


def _refuse(statement: str) -> None:
    raise error("input", f"Triton has no `{statement}`. Use a `while` loop, or put the rest of the body under an `if`")


def _either(ours: Callable[..., Any], python: Callable[..., Any]) -> Callable[..., Any]:
    """A built-in function of Python's, which takes tensors too."""
    return lambda *args, **named: (ours if any(x.__class__ is Tensor for x in args) else python)(*args, **named)


_BUILTINS: dict[str, Any] = {
    "range": operations.loop,
    "print": operations.device_print,
    "min": _either(lambda *args, **hints: reduce(operations.minimum, args), builtins.min),
    "max": _either(lambda *args, **hints: reduce(operations.maximum, args), builtins.max),
    "abs": _either(operations.absolute, builtins.abs),
    "__enter": lambda: running().enter(sys._getframe(1)),
    "__variable": _variable,
    "__decides": lambda left, is_and: left.__class__ is not Tensor and bool(left) != is_and,
    "__logical": _logical,
    "__not": _not,
    "__assert": operations.device_assert,
    "__while": _while,
    "__refuse": _refuse,
    "__value": lambda x: getattr(x, "value", x),
}
