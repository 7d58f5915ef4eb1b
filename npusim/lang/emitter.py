"""Turn calls of the kernel language into ids of interned instructions."""

from __future__ import annotations

import os
import sys
from array import array
from collections.abc import Iterable
from dataclasses import fields
from types import FrameType
from typing import Any

from npusim.errors import Site
from npusim.hardware.model import Hardware
from npusim.isa.instruction import Instruction
from npusim.isa.program import CoreId
from npusim.isa.sync import Flag
from npusim.isa.views import View

Call = tuple[array, list[tuple[View, dict[int, View]]]]
"""What a call became: instruction ids, and each one's GM operand for a call at offset 0, with its known moves."""

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_INTERNAL = tuple(os.path.join(_PACKAGE, part) for part in ("lang", "isa", "errors.py"))


def user_site(frames: Iterable[tuple[FrameType, int]]) -> Site | None:
    """The first of these lines that is not the language's own."""
    for frame, line in frames:
        if not frame.f_code.co_filename.startswith(_INTERNAL):
            return Site(frame.f_code.co_filename, line)
    return None


def single(chip: Hardware, kind: type[Instruction], *arguments: Any) -> list[Instruction]:
    """The lowering of a call that is one instruction."""
    return [kind(*arguments)]


class Emitter:
    """The stream of one core, as it is traced."""

    def __init__(
        self, chip: Hardware, core: CoreId, instructions: list[Instruction], calls: dict[Any, Call], auto_sync: bool
    ) -> None:
        self.chip = chip
        self._site: Site | None = None  # front ends that are not Python say here which line they are at
        self._id, self._instructions, self._calls, self._auto_sync = core, instructions, calls, auto_sync
        self._region: str | None = None
        self._ops = array("i")
        self._places: list[View] = []
        self._room = sys.maxsize

    def _emit(self, call: tuple[Any, ...], gm_offset: int = 0, depth: int = 2) -> None:
        """`call` is a lowering and its arguments. It is lowered and checked once, however often its line runs."""
        frame = sys._getframe(depth)
        key = (call, self._site or (id(frame.f_code), frame.f_lasti), self._region)
        known = self._calls.get(key)
        if known is None:
            known = self._calls[key] = self._lower(call, frame)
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

    def _lower(self, call: tuple[Any, ...], frame: FrameType) -> Call:
        site = self._site or Site(frame.f_code.co_filename, frame.f_lineno)
        # The key holds the code's id, which must not be reused while the key lives.
        self._calls.setdefault(id(frame.f_code), frame.f_code)  # type: ignore[arg-type]
        ops, operands = array("i"), []
        for part, instruction in enumerate(call[0](self.chip, *call[1:])):
            if self._auto_sync and isinstance(instruction, Flag):
                continue
            instruction.bind(self.chip, self._id.kind)
            instruction.site, instruction.region, instruction.part = site, self._region, part
            if (operand := instruction.gm) is not None:
                operands.append((operand, dict[int, View]()))
                for field in fields(instruction):
                    if getattr(instruction, field.name) is operand:
                        setattr(instruction, field.name, operand.form)
            ops.append(len(self._instructions))
            self._instructions.append(instruction)
        return ops, operands
