"""Run every check over every launch."""

from npusim.checks.findings import Findings
from npusim.checks.flags import FlagCheck
from npusim.checks.memory import GlobalMemory, MemoryCheck
from npusim.checks.ordering import Ordering
from npusim.errors import Diagnostic
from npusim.isa.program import Program


def check(program: Program) -> list[Diagnostic]:
    """The races, flag faults and memory faults of a program that does not deadlock, errors first."""
    return survey(program).diagnostics()


def survey(program: Program) -> Findings:
    findings, gm = Findings(), GlobalMemory(program)
    for launch in program.launches:
        ordering = Ordering(program, launch)
        memory = MemoryCheck(ordering, gm, findings)
        memory.run()
        FlagCheck(ordering, findings, memory.racing_pipes).run()
    gm.check_outputs(findings)
    return findings
