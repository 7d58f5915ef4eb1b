"""The table of ops. A rule says what an op may carry, and holds the function that lowers it."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from inspect import Parameter, signature
from typing import Any, TypeVar

from npusim.errors import Diagnostic, InputError, NpusimError, Site, suggest
from npusim.frontends.pto.syntax import Op, walk
from npusim.frontends.pto.types import parse_type

Lowering = TypeVar("Lowering", bound=Callable[..., Any])
Choices = Collection[object] | type
"""The values that an attribute may have, or their type."""


@dataclass(frozen=True)
class Rule:
    """`lower(run, op, *operands)` gives the op's result, or a list of them.

    The operands are the first of `outs`, then the bare ones and `ins`, then the rest of `outs`: a scratch tile comes
    last wherever it is written. The function's annotations say what each must be. One that names none gets none.
    """

    lower: Callable[..., Any]
    attributes: Mapping[str, Choices]
    keywords: Collection[str]
    kinds: list[Any]
    required: int
    scratch: int | None
    """The place of the operand that is named `scratch`."""


RULES: dict[str, Rule] = {}


def lowers(*names: str, keywords: Collection[str] = (), **attributes: Choices) -> Callable[[Lowering], Lowering]:
    """Enter a function in the table. A name without a dialect is one of `pto`."""

    def register(lower: Lowering) -> Lowering:
        operands = list(signature(lower).parameters.values())[2:]
        kinds = [operand.annotation for operand in operands]
        required = sum(operand.default is Parameter.empty for operand in operands)
        scratch = next((at for at, operand in enumerate(operands) if operand.name == "scratch"), None)
        rule = Rule(lower, attributes, {*keywords, *(("ins", "outs") if kinds else ())}, kinds, required, scratch)
        RULES.update({name if "." in name else f"pto.{name}": rule for name in names})
        return lower

    return register


_SHORT_NAMES = {"return": "func.return", "call": "func.call", "module": "builtin.module"}
_REGISTER_LEVEL = re.compile(r"pto\.(v|mte_|p(set|lt|ge)_|tile_buf_addr|castptr)")
_KINDS = {"pto.kernel_kind": ("cube", "vector")}
_CONTAINERS: dict[str, tuple[Mapping[str, Choices], Collection[str]]] = {
    "builtin.module": ({**_KINDS, "pto.target_arch": str, "pto.device-spec": str}, ()),
    "func.func": ({**_KINDS, "pto.entry": bool, "pto.kernel": bool, "pto.aicore": bool}, ("private", "public")),
}


def rule_for(op: Op) -> Rule:
    return RULES[_SHORT_NAMES.get(op.name, op.name)]


def vet(statements: list[Op]) -> None:
    """Refuse everything that is not in the table, all at once. What recurs is one finding with several lines."""
    found: dict[str, list[Site]] = defaultdict(list)
    for op in walk(statements):
        for fault in dict.fromkeys(_faults(op)):
            found[fault].append(op.site)
    if found:
        raise InputError(*(_finding(fault, sites) for fault, sites in found.items()))


def _finding(message: str, sites: list[Site]) -> Diagnostic:
    others = ", ".join(str(site.line) for site in sites[1:])
    again = f" (also on line{'s' * (len(sites) > 2)} {others})" if others else ""
    return Diagnostic("input", message + again, tuple(map(str, sites)), count=len(sites))


def _faults(op: Op) -> Iterator[str]:
    for text in op.types:
        try:
            parse_type(text)
        except NpusimError as refusal:
            yield refusal.diagnostics[0].message
    name = _SHORT_NAMES.get(op.name, op.name)
    if name.startswith("^"):
        return
    if name.startswith("pto.comm."):
        yield f"'{name}' communicates between chips, and npusim simulates one"
        return
    if name not in RULES and _REGISTER_LEVEL.match(name):
        yield f"'{name}' belongs to the register-level dialects vpto and vmi, and npusim runs tile ops"
        return
    if name not in RULES and name not in _CONTAINERS:
        # Many real ops have similar names, so only a very close one is likely to be what was meant.
        close = get_close_matches(name, RULES, n=1, cutoff=0.92)
        yield f"unknown or unsupported op '{name}'" + (f". Did you mean '{close[0]}'?" if close else "")
        return
    attributes, keywords = _CONTAINERS.get(name) or (RULES[name].attributes, RULES[name].keywords)
    for key, value in op.attributes.items():
        choices = attributes.get(key)
        if choices is None:
            yield f"unknown or unsupported attribute '{key}' of {name}" + _hint(key, attributes)
        elif isinstance(choices, type) and not isinstance(value, choices):
            yield f"'{key}' of {name} must be of type {choices.__name__}, not {value!r}"
        elif not isinstance(choices, type) and value not in list(choices):
            yield f"unknown or unsupported {key} '{value}' of {name}" + _hint(value, list(map(str, choices)))
    for word in (*op.clauses, *op.words):
        if word not in keywords and not word.startswith("@"):
            yield f"unknown or unsupported keyword '{word}' in {name}" + _hint(word, keywords)


def _hint(name: object, valid: Collection[str]) -> str:
    return f". {suggest(name, sorted(valid))}" if valid else ""
