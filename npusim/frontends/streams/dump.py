"""A Program as the lines of a stream file, which takes the same cycles when it is run."""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from npusim.files.documents import scalar
from npusim.frontends.streams.job import KEYS
from npusim.frontends.streams.view_syntax import spell_view
from npusim.isa.instruction import Instruction, Register
from npusim.isa.program import ASCEND_C, Launch, Program
from npusim.isa.views import Tensor, View

_PLAIN = re.compile(r"(?!(yes|no|on|off)$)[a-z_][\w.]*", re.IGNORECASE | re.ASCII)
_FLOAT_WORDS = {"inf": ".inf", "-inf": "-.inf", "nan": ".nan"}
_PLACE = "\0"  # stands for an instruction's GM operand; `flow` escapes it anywhere else


def flow(value: Any) -> str:
    """A value as one line of YAML."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{flow(key)}: {flow(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(flow, value)) + "]"
    if hasattr(value, "tolist"):
        return flow(value.tolist())
    if isinstance(value, float):
        return _FLOAT_WORDS.get(repr(value), re.sub(r"^(-?\d+)e", r"\1.0e", repr(value)))
    if isinstance(value, str) and _PLAIN.fullmatch(value) and scalar(value) == value:
        return value
    return json.dumps(value, ensure_ascii=isinstance(value, str) and not value.isprintable())


def dump_program(program: Program, inits: Mapping[str, str], chained: bool) -> Iterator[str]:
    """The `tensors`, `sync` and `streams` of a stream file, or its `steps`. `inits` has each GM tensor's `init`."""
    in_gm = [_declaration(tensor, tensor.name, inits.get(tensor.name)) for tensor in program.tensors]
    if chained:
        yield from section("tensors", in_gm)
        yield from ("sync: manual", "steps:")
    for launch in program.launches:
        writer = _LaunchWriter(program, launch)
        if chained:
            yield f"  - name: {flow(launch.name)}"
            yield from (f"    {line}" for line in section("tensors", writer.declarations()))
            yield from (f"    {line}" for line in writer.streams())
        else:
            yield from section("tensors", in_gm + writer.declarations())
            yield "sync: manual"
            yield from writer.streams()


def section(key: str, lines: list[str]) -> list[str]:
    return [f"{key}:", *lines] if lines else []


def _declaration(tensor: Tensor, name: str, init: str | None = None) -> str:
    entry: dict[str, Any] = {"space": tensor.space, "shape": tensor.shape, "dtype": tensor.dtype.name}
    if tensor.layout != "row" or (tensor.space not in ("gm", "ub") and len(tensor.shape) > 1):
        entry["layout"] = tensor.layout
    if tensor.space != "gm":
        entry["addr"] = tensor.addr
    if tensor.is_weight:
        entry["weight"] = True
    if tensor.may_alias:
        entry["may_alias"] = tensor.may_alias
    return f"  {flow(name)}: {flow({**entry, 'init': init} if init else entry)}"


def _unused(name: str, taken: Collection[str]) -> str:
    while name in taken:
        name += "_"
    return name


class _LaunchWriter:
    """In a stream file, GM tensors, on-chip tensors and registers share one set of names."""

    def __init__(self, program: Program, launch: Launch) -> None:
        self.launch = launch
        self.names = {tensor: tensor.name for tensor in program.tensors}
        self.taken = set(self.names.values())
        for tensor in launch.tensors:
            self.names[tensor] = _unused(tensor.name, self.taken)
            self.taken.add(self.names[tensor])
        self.templates: dict[Instruction, str] = {}
        self.spelt: dict[View, str] = {}

    def declarations(self) -> list[str]:
        return [_declaration(tensor, self.names[tensor]) for tensor in self.launch.tensors if tensor.nbytes]

    def streams(self) -> Iterator[str]:
        yield from ["rules: ascendc"] * (self.launch.rules == ASCEND_C)
        yield "streams:"
        for core, stream in self.launch.streams.items():
            yield f"  {core}:" if len(stream) else f"  {core}: []"
            for instruction, place in self.launch.walk(stream):
                if instruction not in self.templates:
                    self.templates[instruction] = self.template(instruction)
                line = self.templates[instruction]
                yield line if place is None else line.replace(_PLACE, self.operand(place))

    def template(self, instruction: Instruction) -> str:
        pairs = [f"op: {instruction.op}"]
        for name, value in instruction.arguments().items():
            in_gm = isinstance(value, View) and value.space == "gm"
            pairs.append(f"{KEYS.get(name, name)}: {_PLACE if in_gm else self.operand(value)}")
        if instruction.region is not None:
            pairs.append(f"region: {flow(instruction.region)}")
        return "    - {" + ", ".join(pairs) + "}"

    def operand(self, value: object) -> str:
        if isinstance(value, View):
            if value not in self.spelt:
                self.spelt[value] = flow(spell_view(value, self.names[value.tensor]))
            return self.spelt[value]
        return flow(_unused(value.name, self.taken) if isinstance(value, Register) else value)
