"""Flags and barriers that a program can do without, found by taking each out and checking again."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator

import numpy as np

from npusim.checks.survey import survey
from npusim.errors import Diagnostic, counted
from npusim.isa.instruction import Instruction
from npusim.isa.links import NEVER, Links
from npusim.isa.program import Launch, Program
from npusim.isa.sync import Barrier, CrossFlag, Flag


def redundant_sync(program: Program) -> list[Diagnostic]:
    """A warning for each hand-placed flag or barrier that can go. All of them can go together.

    A program with errors gets none: what it needs is not yet known.
    """
    baseline = survey(program)
    if baseline.has_errors:
        return []
    groups = [ops for ops in _groups(program) if not program.instructions[ops[0]].automatic]
    counts = sum(map(program.counts, program.launches))
    removed: list[int] = []
    found = []
    # Of two that do the same job, offer the one that holds up more, or else the later.
    for ops in sorted(groups, key=lambda ops: (_keenness(program.instructions[ops[0]]), -ops[0])):
        if survey(program.without(removed + ops)).counts() == baseline.counts():
            removed += ops
            found.append((ops[0], _describe([program.instructions[op] for op in ops], int(np.take(counts, ops).sum()))))
    return [diagnostic for _, diagnostic in sorted(found, key=lambda pair: pair[0])]


def _groups(program: Program) -> list[list[int]]:
    """The ids of sync instructions that can only be taken out together: those of one line, and their partners."""
    names = {op: _line(instruction) for op, instruction in enumerate(program.instructions) if instruction.is_sync}
    leaders = {each: each for each in names.values()}

    def leader(each: Hashable) -> Hashable:
        while leaders[each] != each:
            leaders[each] = leaders[leaders[each]]
            each = leaders[each]
        return each

    for launch in program.launches:
        for one, other in set(_partners(program, launch)):
            leaders[leader(names[one])] = leader(names[other])
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for op, each in names.items():
        groups[leader(each)].append(op)
    return list(groups.values())


def _partners(program: Program, launch: Launch) -> Iterator[tuple[int, int]]:
    links = Links(program, launch)
    for local, stream in {links.local[core]: stream for core, stream in launch.streams.items()}.items():
        paired = local.partner != NEVER
        yield from zip(stream.ids[paired].tolist(), stream.ids[local.partner[paired]].tolist(), strict=True)
    for channel in links.channels.values():
        for meeting in channel:
            ops = [
                launch.streams[core].ops[at] for side in (meeting.sent, meeting.received) for core, at in side.items()
            ]
            yield from ((ops[0], op) for op in ops)


def _line(instruction: Instruction) -> Hashable:
    return instruction.site, instruction.automatic, instruction.op, _subject(instruction)


def _subject(instruction: Instruction) -> str:
    if isinstance(instruction, Flag):
        return f"flag {instruction.source.upper()}->{instruction.target.upper()}"
    if isinstance(instruction, Barrier):
        return f"barrier({instruction.drains.upper()})"
    return "cross-core flag" if isinstance(instruction, CrossFlag) else "barrier between cores"


def _keenness(instruction: Instruction) -> int:
    return 2 if isinstance(instruction, Flag | CrossFlag) else int(instruction.pipe != "s")


def _describe(instructions: list[Instruction], runs: int) -> Diagnostic:
    lines = sorted({(instruction.site, instruction.op) for instruction in instructions})
    width = max(len(str(site)) for site, _ in lines)
    message = [
        f"{_subject(instructions[0])} orders nothing that is not ordered without it",
        *(f"{site!s:{width}}  {op}" for site, op in lines),
        f"Remove {'this line' if len(lines) == 1 else 'these lines'}, to save {counted(runs, 'instruction')}.",
    ]
    where = tuple(dict.fromkeys(str(site) for site, _ in lines))
    return Diagnostic("flag", "\n  ".join(message), where, "warning", runs)
