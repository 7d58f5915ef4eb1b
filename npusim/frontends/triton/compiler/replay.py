"""Most programs of a grid differ only in where their accesses lie, so one lowering serves them all."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

from npusim.lang.core import Core

from ..language.memory import Access
from ..language.program import Node
from .vector import Compiled, VectorLowering

_LONGEST, _MOST_KEPT = 512, 32
"""A longer program is a loop in a small grid, which gains little."""


def _offset(node: Node) -> int:
    """The byte at which an access starts."""
    pieces = node.options.pieces if node.options.__class__ is Access else ()
    return pieces[0].offset * node.dtype.itemsize if pieces else 0


def _form(nodes: list[Node]) -> Hashable:
    """All that the lowering depends on, but for where each access starts."""
    numbers, form = dict[Node, int](), list[Any]()
    for node in nodes:
        numbers[node], options = len(numbers), node.options
        form += (id(node.place), node.op, node.shape, node.dtype, node.source, node.ticks, node.steers)
        form += [numbers[each] if each.__class__ is Node else repr(each) for each in node.inputs]
        if options.__class__ is Access:
            form += (options.buffer, options.atomic, options.unpadded, options.discrete)
            form += [(p.start, p.shape, p.strides, p.offset - options.pieces[0].offset) for p in options.pieces]
        else:
            form.append(repr(options))
    return tuple(form)


class Replays:
    """Lowers the programs of a kernel without `dot`."""

    def __init__(self, compiled: Compiled) -> None:
        self._compiled = compiled
        self._known: dict[Hashable, list[tuple[Any, Any, int]]] = {}

    def lower(self, core: Core, nodes: list[Node], rings: Mapping[Hashable, int]) -> None:
        builder, key = core.builder, (bool(rings), _form(nodes)) if len(nodes) <= _LONGEST else None
        if statements := self._known.get(key):
            for node, (statement, origin, offset) in zip(nodes, statements, strict=True):
                builder.repeat(statement, origin, _offset(node) - offset)
                self._compiled.runs[node.place.site, node.op] += 1
            return
        lowering = VectorLowering(core, self._compiled, rings)
        if key is None or len(self._known) >= _MOST_KEPT:
            lowering.run(nodes)
            return
        statements = self._known[key] = []
        for node in nodes:
            mark = builder.mark()
            lowering.run([node])
            statements.append((builder.since(mark), builder.origin, _offset(node)))
