"""Turn calls of the kernel language into ids of interned instructions."""

from __future__ import annotations

import os
import sys
from array import array
from collections.abc import Hashable, Iterable, Iterator
from copy import copy
from dataclasses import fields
from types import CodeType, FrameType
from typing import Any

import numpy as np

from npusim.errors import Site, error
from npusim.hardware.model import Hardware
from npusim.isa.instruction import Instruction
from npusim.isa.program import CoreId
from npusim.isa.sync import Flag
from npusim.isa.views import View

Call = tuple[array, list[tuple[View, dict[int, View]]]]
"""What a call became: instruction ids, and each one's GM operand for a call at offset 0, with its known moves."""

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_INTERNAL = tuple(os.path.join(_PACKAGE, part) for part in ("lang", "isa", "frontends", "dtypes.py", "errors.py"))


def user_site(frames: Iterable[tuple[FrameType, int]]) -> Site | None:
    """The first of these lines that is not the language's own."""
    for frame, line in frames:
        if not frame.f_code.co_filename.startswith(_INTERNAL):
            return Site(frame.f_code.co_filename, line)
    return None


def single(chip: Hardware, kind: type[Instruction], *arguments: Any) -> list[Instruction]:
    """The lowering of a call that is one instruction."""
    return [kind(*arguments)]


def _arguments(call: tuple[Any, ...]) -> Iterator[object]:
    for argument in call:
        if isinstance(argument, tuple):
            yield from _arguments(argument)
        else:
            yield argument


class KnownCalls:
    """What the cores of one kind have called so far in a launch."""

    def __init__(self) -> None:
        self.by_line: dict[Hashable, Call] = {}
        self.lowered: dict[Hashable, list[tuple[Instruction, View | None]]] = {}  # whatever the line
        self.flags_dropped = False
        self.code: dict[int, CodeType] = {}  # kept alive, so that the ids in `by_line` are not reused


class Emitter:
    """The stream of one core, as it is traced."""

    def __init__(
        self, chip: Hardware, core: CoreId, instructions: list[Instruction], calls: KnownCalls, auto_sync: bool
    ) -> None:
        self.chip = chip
        self._site: Site | None = None  # front ends that are not Python say here which line they are at
        self._id, self._instructions, self._calls, self._auto_sync = core, instructions, calls, auto_sync
        self._region: str | None = None
        self._ops = array("i")
        self._places: list[View] = []
        self._room = sys.maxsize

    def _emit(self, call: tuple[Any, ...], gm_offset: int = 0, depth: int = 2) -> None:
        """`call` is a lowering and its arguments. It gets its ids once, however often its line runs."""
        frame = sys._getframe(depth)
        key = (call, self._site or (id(frame.f_code), frame.f_lasti), self._region)
        try:
            known = self._calls.by_line.get(key)
        except TypeError:
            found = next(type(each).__name__ for each in _arguments(call) if not isinstance(each, Hashable))
            advice = "Bring an array in as an npu.Input or npu.Prepared tensor"
            raise error("input", f"an instruction takes tensors and numbers, not this {found}. {advice}") from None
        if known is None:
            known = self._calls.by_line[key] = self._intern(call, frame)
        ops, operands = known
        self._ops += ops
        if operands:
            for operand, moves in operands:
                place = moves.get(gm_offset)
                if place is None:
                    place = moves[gm_offset] = operand.at(operand.offset + gm_offset)
                    self._instructions[ops[0]].check_place(self.chip, place)
                self._places.append(place)
        if len(self._ops) > self._room:
            self._outgrown(len(self._ops))

    def _outgrown(self, instructions: int) -> None:
        raise NotImplementedError

    def _intern(self, call: tuple[Any, ...], frame: FrameType) -> Call:
        site = self._site or Site(frame.f_code.co_filename, frame.f_lineno)
        self._calls.code[id(frame.f_code)] = frame.f_code
        # Equal numbers need not act alike: 0.0 and -0.0, or 1 and 1.0 in a register.
        key = (call, *(repr(each) for each in _arguments(call) if isinstance(each, (int, float, np.number))))
        if key not in self._calls.lowered:
            self._calls.lowered[key] = list(self._lower(call))
        ops, operands = array("i"), []
        for lowered, operand in self._calls.lowered[key]:
            instruction = copy(lowered)
            instruction.site, instruction.region = site, self._region
            if operand is not None:
                operands.append((operand, dict[int, View]()))
            ops.append(len(self._instructions))
            self._instructions.append(instruction)
        return ops, operands

    def _lower(self, call: tuple[Any, ...]) -> Iterator[tuple[Instruction, View | None]]:
        """A call's instructions, checked against the chip. Each comes with its GM operand, and keeps only the form."""
        for part, instruction in enumerate(call[0](self.chip, *call[1:])):
            if self._auto_sync and isinstance(instruction, Flag):
                self._calls.flags_dropped = True
                continue
            instruction.bind(self.chip, self._id.kind)
            instruction.part = part
            if (operand := instruction.gm) is not None:
                for field in fields(instruction):
                    if getattr(instruction, field.name) is operand:
                        setattr(instruction, field.name, operand.form)
            yield instruction, operand
