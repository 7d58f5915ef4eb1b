"""Hand-written instruction streams: each line of YAML is one call of the kernel language."""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from functools import cache
from inspect import getmembers, isfunction, signature
from numbers import Real
from types import NoneType, UnionType
from typing import Any, Literal, NamedTuple, Union, get_args, get_origin, get_type_hints

from npusim.errors import Site, error, suggest
from npusim.files.documents import scalar
from npusim.files.schema import describe
from npusim.frontends.streams import Keys
from npusim.frontends.streams.view_syntax import read_view
from npusim.frontends.table import Context
from npusim.hardware import Hardware
from npusim.isa.instruction import Register
from npusim.isa.program import ASCEND_C, CoreId, SyncRules
from npusim.isa.views import View
from npusim.lang.core import Core
from npusim.lang.job import Job
from npusim.lang.operations import Operations

KEYS = {"source": "from", "target": "to"}
"""The parameters that a stream spells differently, since `from` is reserved in Python."""

_CORE = re.compile(r"(cube|vector|core)(\d{1,6})")
_KINDS = {
    View: "a tensor",
    Register: "a register",
    float: "a number",
    int: "a whole number",
    bool: "true or false",
    str: "a name",
    Iterable: "a list of whole numbers",
}
_GENERICS: dict[Any, Any] = {Iterable: Iterable, Sequence: Iterable, list: Iterable, tuple: Iterable, Literal: str}


class CallParameter(NamedTuple):
    """A parameter of a `Core` method, and the kinds of value that it takes."""

    name: str
    kinds: frozenset[Any]
    required: bool


@cache
def operations() -> dict[str, dict[str, CallParameter]]:
    """The keys of each `op`. They are read from the kernel language, so a new instruction needs nothing here."""
    found = {}
    for op, method in getmembers(Operations, isfunction):
        if not op.startswith("_"):
            hints = get_type_hints(method)
            found[op] = {
                KEYS.get(name, name): CallParameter(name, _kinds(hints[name]), parameter.default is parameter.empty)
                for name, parameter in list(signature(method).parameters.items())[1:]
            }
    return found


def _kinds(hint: Any) -> frozenset[Any]:
    options = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
    return frozenset(_GENERICS.get(get_origin(option), option) for option in options)


def load(keys: Keys, context: Context) -> Job:
    """The launch that a run file's `tensors` and `streams` describe."""
    tensors, streams = {**context.outer, **(keys.tensors or {})}, keys.streams or {}
    hardware, where = context.hardware, context.where
    names: dict[CoreId, str] = {}
    for name, lines in streams.items():
        core = _core(name, hardware, where("streams", name))
        if names.setdefault(core, name) != name:
            raise error("input", f"'{name}' and '{names[core]}' are the same core", where("streams", name))
        if not isinstance(lines, list | tuple | None):
            message = f"{name} must be a list of instructions, each starting with '- ', but is {describe(lines)}"
            raise error("input", message, where("streams", name))
    if not names:
        example = "core0" if hardware.coupled else "cube0 or vector0"
        raise error(
            "input", f"'streams' names no core. Give the instructions of one, such as {example}", where("streams")
        )
    on_chip = {name: entry for name, entry in tensors.items() if entry.space != "gm"}

    def body(core: Core, in_gm: Mapping[str, View]) -> None:
        views = dict(in_gm)
        # Tensors with an address go first, so that no other is placed on top of them.
        for name, entry in sorted(on_chip.items(), key=lambda item: item[1].addr is None):
            core.builder.at(where("tensors", name))
            buffer = getattr(core, entry.space)
            views[name] = buffer.alloc(entry.shape, entry.dtype, layout=entry.layout, name=name, addr=entry.addr)
            views[name].tensor.may_alias = entry.may_alias
        reader, stream = _StreamReader(core, views), names[core.builder.core]
        for position, line in enumerate(streams[stream] or ()):
            site = where("streams", stream, position)
            core.builder.at(site if site.line else Site(stream, position + 1))  # a dict has no lines
            reader.emit(line)

    operands = {name: entry.operand(name in context.known) for name, entry in tensors.items() if name not in on_chip}
    return Job("streams", operands, sorted(names), body, rules=ASCEND_C if keys.rules else SyncRules())


def _core(name: str, hardware: Hardware, site: Site) -> CoreId:
    counts = {"core": hardware.cube_cores}
    if not hardware.coupled:
        counts = {"cube": hardware.cube_cores, "vector": hardware.vector_cores}
    match = _CORE.fullmatch(name.strip().lower())
    if not match or int(match[2]) >= counts.get(match[1], 0):
        cores = " and ".join(f"{kind}0 to {kind}{count - 1}" for kind, count in counts.items())
        raise error("input", f"there is no core '{name}': {hardware.name} has {cores}", site)
    return CoreId(match[1], int(match[2]))


class _StreamReader:
    """Turns the lines of one stream into calls on its core."""

    def __init__(self, core: Core, tensors: dict[str, View]) -> None:
        self.core, self.tensors = core, tensors
        self.registers: dict[str, Register] = {}
        self.views: dict[str, View] = {}

    def emit(self, line: object) -> None:
        if not isinstance(line, Mapping):
            raise error("input", f"an instruction is a mapping, such as {{op: barrier}}, but this is {describe(line)}")
        if "op" not in line:
            raise error("input", "this instruction has no 'op'")
        op = str(line["op"]).strip().lower()
        parameters = operations().get(op)
        if parameters is None:
            raise error("input", f"unknown op {describe(line['op'])}. {suggest(op, operations())}")
        for key in line:
            if key not in parameters and key not in ("op", "region"):
                raise error("input", f"{op} has no key '{key}'. {suggest(key, parameters)}")
        arguments = {}
        for key, parameter in parameters.items():
            if key in line:
                arguments[parameter.name] = self.value(op, key, line[key], parameter.kinds)
            elif parameter.required:
                needed = ", ".join(name for name, each in parameters.items() if each.required)
                raise error("input", f"{op} needs '{key}'. Its required keys are {needed}")
        if into := arguments.get("into"):
            self.registers[into.name] = into
        with self.core.region(line["region"]) if "region" in line else nullcontext():
            getattr(self.core, op)(**arguments)

    def value(self, op: str, key: str, written: Any, kinds: frozenset[Any]) -> Any:
        if isinstance(written, str):
            if View in kinds and written in self.views:
                return self.views[written]
            if str in kinds:
                return written.strip().lower()
            if written not in self.tensors:
                written = scalar(written.strip())  # a quoted number or truth value
        if isinstance(written, str) and Register in kinds and written not in self.tensors:
            if key == "into" or written in self.registers:
                return Register(written)
            if View not in kinds:
                advice = suggest(written, self.registers) if self.registers else "Load or compute 'into' it first."
                raise error("input", f"unknown register '{written}'. {advice}")
        if isinstance(written, str | Mapping) and View in kinds:
            view = read_view(written, self.tensors)
            return self.views.setdefault(written, view) if isinstance(written, str) else view
        if written is None or isinstance(written, bool):
            if (NoneType if written is None else bool) in kinds:
                return written
        elif isinstance(written, Real):
            if float in kinds:
                return written
            if int in kinds and float(written).is_integer():
                return int(float(written))
        elif Iterable in kinds and isinstance(written, list | tuple):
            return [self.value(op, key, item, frozenset([int])) for item in written]
        wanted = " or ".join(words for kind, words in _KINDS.items() if kind in kinds)
        raise error("input", f"'{key}' of {op} must be {wanted}, but is {describe(written)}")
