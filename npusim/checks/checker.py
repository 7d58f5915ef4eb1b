"""Run every check over each launch, and find the flags and barriers without which the checks still pass."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from functools import partial

from npusim.checks.findings import Findings, Messages, spare_bytes
from npusim.checks.flags import FlagCheck
from npusim.checks.memory import GlobalMemory, MemoryCheck
from npusim.checks.ordering import Ordering
from npusim.errors import Diagnostic, counted
from npusim.isa.instruction import Instruction
from npusim.isa.program import NEVER, Launch, Program
from npusim.isa.scalar import Load, Store
from npusim.isa.sync import Barrier, CrossFlag, Flag
from npusim.isa.views import Tensor


class Checker:
    """Checks launches one after another, each of which must be free of deadlock. With `chain`, messages name them."""

    def __init__(self, chain: bool = False) -> None:
        self._chain, self._findings, self._gm = chain, Findings(), GlobalMemory()

    def run(self, launch: Launch) -> None:
        launch = launch.addressed
        ordering, messages = Ordering(launch), Messages(launch, self._chain)
        memory = MemoryCheck(ordering, self._gm, self._findings, messages)
        memory.run()
        FlagCheck(ordering, self._findings, messages, memory.racing_pipes).run()
        if launch.rules.gm_races and (cached := _written_and_cached(launch.instructions)):
            from npusim.checks.cache import CacheCheck

            CacheCheck(ordering, self._findings, messages).run(cached)
        chip = launch.hardware
        for tensor in launch.tensors:
            if tensor.space in chip.spare_buffers and tensor.addr + tensor.nbytes > chip.buffers[tensor.space]:
                self._findings.add(("spare", tensor.space), "warning", partial(spare_bytes, chip, tensor))

    def findings(self, tensors: Iterable[Tensor] = ()) -> Findings:
        """The faults so far. The outputs among `tensors` must be wholly written by now."""
        for tensor in tensors:
            if tensor.role == "output":
                self._gm.check_output(tensor, self._findings)
        return self._findings


def _written_and_cached(instructions: list[Instruction]) -> set[Tensor]:
    stored = {view.tensor for each in instructions for view in each.writes if view.space == "gm"}
    return stored & {each.gm.tensor for each in instructions if isinstance(each, Load | Store) and each.gm}


def check(program: Program) -> list[Diagnostic]:
    """The races, flag faults and memory faults of a whole program that does not deadlock, errors first."""
    return _findings(program).diagnostics()


def _findings(program: Program) -> Findings:
    checker = Checker(len(program.launches) > 1)
    for launch in program.launches:
        checker.run(launch)
    return checker.findings(program.tensors)


def redundant_sync(program: Program) -> list[Diagnostic]:
    """A warning for each hand-placed flag or barrier that can go. All of them can go together.

    A program with errors gets none: what it needs is not yet known.
    """
    baseline = _findings(program)
    if baseline.has_errors:
        return []
    groups = [group for group in _groups(program) if not group[0].automatic]
    runs = Counter[Instruction]()
    for launch in program.launches:
        runs.update(dict(zip(launch.instructions, launch.counts.tolist(), strict=True)))
    found = {}
    # Of two that do the same job, offer the one that holds up more, or else the later.
    for number, group in sorted(enumerate(groups), key=lambda pair: (_removal_rank(pair[1][0]), -pair[0])):
        bare = Program(program.tensors, [_without(launch, set(group)) for launch in program.launches])
        if _findings(bare).counts() == baseline.counts():
            program, found[number] = bare, _describe(group, sum(runs[each] for each in group))
    return [found[number] for number in sorted(found)]


def _without(launch: Launch, dropped: set[Instruction]) -> Launch:
    ops = [op for op, instruction in enumerate(launch.instructions) if instruction in dropped]
    return launch.without(ops) if ops else launch


def _groups(program: Program) -> list[list[Instruction]]:
    """The sync instructions that can only be taken out together: those of one line, and their partners."""
    names = {each: _line(each) for launch in program.launches for each in launch.instructions if each.is_sync}
    leaders = {each: each for each in names.values()}

    def leader(each: Hashable) -> Hashable:
        while leaders[each] != each:
            leaders[each] = leaders[leaders[each]]
            each = leaders[each]
        return each

    for launch in program.launches:
        for one, other in set(_partners(launch)):
            leaders[leader(names[launch.instructions[one]])] = leader(names[launch.instructions[other]])
    groups: dict[Hashable, list[Instruction]] = defaultdict(list)
    for instruction, each in names.items():
        groups[leader(each)].append(instruction)
    return list(groups.values())


def _partners(launch: Launch) -> Iterator[tuple[int, int]]:
    links = launch.links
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


def _removal_rank(instruction: Instruction) -> int:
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
