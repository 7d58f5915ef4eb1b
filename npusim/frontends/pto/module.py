"""The functions of a file, and which of them a launch starts."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from npusim.errors import Site, error, suggest
from npusim.frontends.pto.syntax import Op, walk
from npusim.frontends.pto.types import AddressType, PointerType, ScalarType, Type, parse_type, result_type

Side = Literal["cube", "vector"]

IDENTITY = "%__pypto_spmd_"
"""How the arguments begin through which PyPTO tells a kernel its block and sub-block."""
IDENTITIES = tuple(IDENTITY + name for name in ("block_idx", "block_num", "subblock_idx"))

CALLS = ("func.call", "call")
_ENTRY_MARKS = ("pto.entry", "pto.kernel", "pto.aicore")


class Parameter(NamedTuple):
    name: str
    type: Type


@dataclass(frozen=True)
class Function:
    name: str
    site: Site
    parameters: list[Parameter]
    body: list[Op]
    side: Side | None
    """The only kind of core that runs it."""
    marked: bool
    private: bool


@dataclass(frozen=True)
class Entry:
    """What a launch runs: one function, or a cube and a vector function that share their arguments."""

    functions: tuple[Function, ...]

    @property
    def name(self) -> str:
        return self.functions[0].name.removesuffix("_aic") if len(self.functions) > 1 else self.functions[0].name

    @property
    def parameters(self) -> list[Parameter]:
        return max((function.parameters for function in self.functions), key=len)


class Module:
    """A file's functions by name, from whichever of its modules holds them."""

    def __init__(self, statements: list[Op], file: str) -> None:
        self.file = file
        self.functions: dict[str, Function] = {}
        self.targets: set[str] = set()
        """The architectures that its modules say they were written for."""
        self._collect(statements, None)

    def _collect(self, statements: list[Op], side: Side | None) -> None:
        for op in statements:
            kind = op.attributes.get("pto.kernel_kind", side)
            if op.name in ("module", "builtin.module"):
                self.targets.update(filter(None, [op.attributes.get("pto.target_arch")]))
                self._collect([inner for region in op.regions for inner in region], kind)
            elif op.name != "func.func":
                raise error("input", f"{op.name} must be inside a function", op.site)
            elif op.regions:
                function = _function(op, kind)
                if first := self.functions.get(function.name):
                    raise error("input", f"@{function.name} is already defined at {first.site}", op.site)
                self.functions[function.name] = function

    def callee(self, call: Op) -> Function:
        name = symbol(call)
        if name not in self.functions:
            raise error("input", f"@{name} has no body in this file. {suggest(name, self.functions)}", call.site)
        function = self.functions[name]
        if len(call.operands) != len(function.parameters):
            raise error("input", f"@{name} takes {len(function.parameters)} arguments", call.site)
        return function

    def entries(self) -> list[Entry]:
        """The functions marked as entries, or else the public ones that nothing calls."""
        functions = self.functions.values()
        called = {symbol(op) for function in functions for op in walk(function.body) if op.name in CALLS}
        roots = [function for function in functions if function.marked] or [
            function for function in functions if function.name not in called and not function.private
        ]
        if len(roots) == 2 and {root.side for root in roots} == {"cube", "vector"}:
            cube, vector = sorted(roots, key=lambda root: root.side or "")
            if all(a.type == b.type for a, b in zip(cube.parameters, vector.parameters, strict=False)):
                return [Entry((cube, vector))]
        return [Entry((root,)) for root in roots]

    def entry(self, name: str | None) -> Entry:
        entries = {entry.name: entry for entry in self.entries()}
        if name is not None:
            entries = {key: Entry((function,)) for key, function in self.functions.items()} | entries
            if name not in entries:
                raise error("input", f"there is no function '{name}'. {suggest(name, entries)}", Site(self.file, 0))
            return entries[name]
        if len(entries) == 1:
            return next(iter(entries.values()))
        if not entries:
            raise error("input", "the file has no function to launch", Site(self.file, 0))
        choice = f"kernel: {Site(self.file, 0)}:{next(iter(entries))}"
        message = f"the file has {len(entries)} kernels: {', '.join(entries)}. Name one in a run file, as `{choice}`"
        raise error("input", message, Site(self.file, 0))


def symbol(op: Op) -> str:
    for word in op.words:
        if word.startswith("@"):
            return word[1:]
    raise error("input", f"{op.name} needs a function's name, such as @main", op.site)


def _function(op: Op, side: Side | None) -> Function:
    names = [operand for operand in op.operands if isinstance(operand, str)]
    if len(op.types) < len(names):
        raise error("input", "each argument of a function needs a type", op.site)
    parameters = [Parameter(name, parse_type(text)) for name, text in zip(names, op.types, strict=False)]
    addresses = _addresses(op.regions[0], {name for name, kind in parameters if kind == ScalarType("i64")})
    parameters = [Parameter(name, addresses.get(name, kind)) for name, kind in parameters]
    marked = any(mark in op.attributes for mark in _ENTRY_MARKS)
    return Function(symbol(op), op.site, parameters, op.regions[0], side, marked, "private" in op.words)


def _addresses(body: list[Op], integers: set[str]) -> dict[str, AddressType]:
    """The arguments that `inttoptr` makes pointers of, alone or plus offsets that are not arguments."""
    bases: dict[object, set[str]] = {name: {name} for name in integers}
    found = {}
    for op in walk(body) if integers else ():
        terms = {base for operand in op.operands for base in bases.get(operand, ())}
        if op.name == "pto.inttoptr" and len(terms) == 1 and terms <= integers:
            found[terms.pop()] = AddressType(result_type(op, PointerType).dtype)
        for result in op.results:
            bases[result] = terms if op.name == "arith.addi" else {result} if op.name == "pto.ptrtoint" else set()
    return found
