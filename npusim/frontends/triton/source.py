"""Take one kernel out of a Python file, by running only the statements that it depends on.

A real file also holds host code, tests and imports of packages that need a card. None of that runs.
"""

from __future__ import annotations
import __future__

import ast
import builtins
import dis
import linecache
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import import_module
from io import StringIO
from pathlib import Path
from traceback import extract_tb
from types import CodeType, ModuleType
from typing import Any

from npusim.errors import Site, error, suggest
from npusim.files.reading import read_text
from npusim.frontends.user_code import guarded

from . import modules
from .jit import Launchable


@dataclass(eq=False)
class _Statement:
    code: CodeType
    binds: set[str]
    uses: set[str]
    done: bool = False


def _names_in(code: CodeType, *opcodes: str) -> set[str]:
    own = {each.argval for each in dis.get_instructions(code) if each.opname in opcodes}
    inner = (each for each in code.co_consts if isinstance(each, CodeType) and "LOAD_GLOBAL" in opcodes)
    return own.union(*(_names_in(each, *opcodes) for each in inner))


def _changed_in_place(node: ast.stmt) -> Iterator[str]:
    """As `configs` is by `configs.append(...)` or `configs[0] = ...`."""
    for each in () if isinstance(node, ast.FunctionDef | ast.ClassDef) else ast.walk(node):
        match each:
            case ast.Expr(ast.Call(ast.Attribute(ast.Name(name), "append" | "extend" | "update" | "insert" | "add"))):
                yield name
            case ast.Subscript(ast.Name(name), ctx=ast.Store()):
                yield name


def _statements(tree: ast.Module) -> Iterator[ast.stmt]:
    """Each imported name counts as a statement. The part that runs as a script is left out."""
    for node in tree.body:
        if isinstance(node, ast.Import):
            yield from (ast.copy_location(ast.Import([name]), node) for name in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (ast.copy_location(ast.ImportFrom(node.module, [name], node.level), node) for name in node.names)
        elif not (isinstance(node, ast.If) and "__main__" in ast.unparse(node.test)):
            yield node


class _LazyModule(ModuleType):
    """A file whose names are worked out when they are asked for. `loaded` has the others of this load, by path."""

    def __init__(
        self, path: Path, loaded: dict[Path, _LazyModule], asked_at: Site | None = None, bare: str = ""
    ) -> None:
        """The kernel that is named as `bare` keeps only its `@triton.jit`."""
        super().__init__(path.name)
        text = read_text(path, asked_at) if path.suffix else ""
        linecache.cache[str(path)] = len(text), None, StringIO(text, None).readlines(), str(path)
        self.__file__, self.__path = str(path), path
        self.__loaded, self.__statements, self.__stars = loaded, list[_Statement](), list[ast.ImportFrom]()
        self.__tree = ast.parse(text, str(path))
        vars(self)["__builtins__"] = {**vars(builtins), "__import__": self.__import}
        for node in _statements(self.__tree):
            if isinstance(node, ast.ImportFrom) and node.names[0].name == "*":
                self.__stars.append(node)
                continue
            if isinstance(node, ast.FunctionDef) and node.name == bare:
                node.decorator_list = [each for each in node.decorator_list if "jit" in ast.unparse(each)][-1:]
            code = compile(ast.Module([node], []), str(path), "exec", __future__.annotations.compiler_flag, True)
            binds = _names_in(code, "STORE_NAME") | set(_changed_in_place(node))
            self.__statements.append(_Statement(code, binds, _names_in(code, "LOAD_NAME", "LOAD_GLOBAL")))

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("__"):
            self.define(name)
            if name in vars(self):
                return vars(self)[name]
            if self.__path.stem == "__init__" or not self.__path.suffix:
                folder = self.__path.parent if self.__path.suffix else self.__path
                if submodule := self.__find([folder], name):
                    return submodule
        raise AttributeError(f"{self.__path.name} has no '{name}'")

    def kernel_names(self) -> list[str]:
        functions = (node for node in self.__tree.body if isinstance(node, ast.FunctionDef))
        return [each.name for each in functions if any("jit" in ast.unparse(d) for d in each.decorator_list)]

    def imported_files(self) -> set[str]:
        return {str(path) for path, module in self.__loaded.items() if module is not self}

    def define(self, name: str) -> None:
        names, wanted = [name], set[_Statement]()
        for each in names:  # which grows as it goes
            binding = [statement for statement in self.__statements if each in statement.binds]
            wanted.update(binding)
            names += {used for statement in binding for used in statement.uses} - set(names)
            for star in () if binding or each in vars(self) or hasattr(builtins, each) else self.__stars:
                if hasattr(source := self.__import(star.module or "", None, None, [each], star.level), each):
                    setattr(self, each, getattr(source, each))
        for statement in self.__statements:
            if statement in wanted and not statement.done:
                statement.done = True
                is_listed = sys.modules.setdefault(self.__name__, self) is self  # a dataclass looks for its module
                try:
                    exec(statement.code, vars(self))
                finally:
                    if is_listed:
                        sys.modules.pop(self.__name__, None)

    def __find(self, folders: list[Path], name: str) -> _LazyModule | None:
        for base in (folder.joinpath(*name.split(".")) for folder in folders):
            for path in (base / "__init__.py", base.with_name(f"{base.name}.py"), base):
                if path.is_file() if path.suffix == ".py" else path.is_dir() and any(path.glob("*.py")):
                    if path not in self.__loaded:
                        self.__loaded[path] = _LazyModule(path, self.__loaded)
                    return self.__loaded[path]
        return None

    def __import(self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        """A file of the same project is found from the folders above this one."""
        parents, top = list(self.__path.resolve().parents), name.partition(".")[0]
        if not level and (modules.is_replaced(name) or modules.is_offered(name)):
            return modules.imported(name, fromlist)
        if not level and name == "torch":
            return _Torch("torch")
        if level or top not in ("npusim", "numpy", "torch", *sys.stdlib_module_names):
            folders = (
                [parents[level - 1]]
                if level
                else [p for p in parents if p == parents[0] or (p / top / "__init__.py").is_file()]
            )
            if found := self.__find(folders, name if fromlist else top):
                return found
        return __import__(name, {}, {}, fromlist) if not level else modules.Lacking("." * level + name)


class _Torch(ModuleType):
    """A file's device queries work without torch. Anything else imports it."""

    npu = modules.NPU

    def __getattr__(self, name: str) -> Any:
        return getattr(import_module("torch"), name)


def lazy_module(path: Path, asked_at: Site | None = None, bare: str = "") -> _LazyModule:
    loaded: dict[Path, _LazyModule] = {}
    module = loaded[path.resolve()] = _LazyModule(path, loaded, asked_at, bare)
    return module


def load_kernel(path: Path, name: str, asked_at: Site) -> tuple[Launchable, list[str]]:
    """The kernel, and a note if it is without its decorators: a library's may need a card or the whole library."""
    with guarded(asked_at):
        module = lazy_module(path, asked_at)
        kernels = module.kernel_names()
        name = name or (kernels[0] if len(kernels) == 1 else "")
        try:
            module.define(name)
            notes = []
        except Exception as failure:
            files = {each.filename for each in extract_tb(failure.__traceback__)}
            if not files & module.imported_files():
                raise
            module = lazy_module(path, asked_at, bare=name)
            module.define(name)
            notes = [f"{name} runs without its other decorators, which fail here ({type(failure).__name__}: {failure})"]
        if not isinstance(kernel := getattr(module, name, None) if name else None, Launchable):
            advice = suggest(name, kernels) if kernels else "It has none at its top level."
            raise error("input", f"{path.name} has no @triton.jit function named '{name}'. {advice}", asked_at)
        return kernel, notes
