"""What to change to mend a race. Often the flag is there already, a line too early or between other pipes."""

from collections.abc import Iterator

from npusim.checks.shadow import READ, Access
from npusim.errors import Site
from npusim.isa.instruction import Instruction
from npusim.isa.program import NEVER, Launch
from npusim.isa.sync import SetFlag, Signal, Wait, WaitFlag, has_flags


def line_of(site: Site, beside: Site) -> str:
    return f"line {site.line}" if site.line and site.file == beside.file else str(site)


class RaceFix:
    """The advice for one race, in which `earlier` should be complete before `later` starts."""

    def __init__(self, launch: Launch, earlier: Access, later: Access) -> None:
        self._launch, self._streams, self._links = launch, launch.streams, launch.links.local[later.core]
        self._earlier, self._later, self._core = earlier, later, later.core
        self._first, self._second = first, second = earlier.use.instruction, later.use.instruction
        self._after, self._before = line_of(first.site, second.site), line_of(second.site, first.site)

    def lines(self) -> list[str]:
        source, target = self._first.pipe.upper(), self._second.pipe.upper()
        if self._earlier.core != self._core:
            return [f"Nothing orders {self._earlier.core} and {self._core}. {self._between_cores()}."]
        if source == target:
            advice = f"{source} can overlap its own instructions. Add barrier({source}) before {self._before}"
            by_compiler = self._first.pipe in self._launch.rules.compiler_barriers
            return [advice + (", as the vendor's compiler would." if by_compiler else ".")]
        unordered = f"Nothing orders {source} before {target}"
        if not has_flags(self._launch.hardware, self._core.kind, self._first.pipe, self._second.pipe):
            return [f"{unordered}, and no flag joins them. Add barrier(ALL) before {self._before}."]
        if mend := self._misplaced_flag():
            return [f"{unordered}. {mend}."]
        add = f"Add set_flag({source}, {target}) after {self._after} and wait_flag before {self._before}"
        return [f"{unordered}. {add}.", *self._priming(), *self._other_pipes()]

    def _line(self, instruction: Instruction) -> str:
        return line_of(instruction.site, self._second.site)

    def _iteration(self, position: int) -> tuple[int, int]:
        return self._launch.iteration(self._streams[self._core], position)

    def _beside(self, access: Access, step: int) -> Iterator[tuple[int, Instruction]]:
        """The sync instructions that follow an access, or precede it, as far as the work of another pipe."""
        for position in range(access.position + step, len(self._streams[access.core]) if step > 0 else -1, step):
            instruction = self._launch.at(access.core, position)
            if instruction.is_sync:
                yield position, instruction
            elif instruction.pipe != access.use.instruction.pipe:
                return

    def _misplaced_flag(self) -> str | None:
        pipes, partner = (self._first.pipe, self._second.pipe), self._links.partner
        first, second = self._earlier.position, self._later.position
        for at, flag in self._beside(self._earlier, 1):
            if isinstance(flag, SetFlag) and flag.flag[:2] == pipes and at < second and not self._is_awaited(flag):
                wait = f"wait_flag({flag.source.upper()}, {flag.target.upper()}, {flag.id})"
                return f"No wait takes the set_flag at {self._line(flag)}. Add {wait} before {self._before}"
        for at, flag in self._beside(self._earlier, -1):
            taken_in_time = NEVER != partner[at] < second
            if isinstance(flag, SetFlag) and flag.flag[:2] == pipes and taken_in_time and self._in_step(at, first):
                return f"The set_flag at {self._line(flag)} comes too early. Move it after {self._after}"
        for at, flag in self._beside(self._later, 1):
            set_in_time = partner[at] > first
            if isinstance(flag, WaitFlag) and flag.flag[:2] == pipes and set_in_time and self._in_step(at, second):
                return f"The wait_flag at {self._line(flag)} comes too late. Move it before {self._before}"
        return None

    def _is_awaited(self, flag: SetFlag) -> bool:
        return len(self._links.waits[flag.flag]) > 0

    def _in_step(self, position: int, other: int) -> bool:
        return self._iteration(position) == self._iteration(other)

    def _priming(self) -> Iterator[str]:
        """Round a loop the new wait runs before the new set, and would hang."""
        (set_in, sets), (wait_in, waits) = map(self._iteration, (self._earlier.position, self._later.position))
        if wait_in > set_in and sets == waits:
            slots = wait_in - set_in
            flags = "the flag" if slots == 1 else f"one id for each of the {slots} buffers"
            yield f"The wait belongs to a later iteration, so also set {flags} before the loop, and wait after it."

    def _other_pipes(self) -> Iterator[str]:
        """A flag that stands alone between the two lines was probably meant for them."""
        first, second = self._earlier.position, self._later.position
        if second - first == 3 and self._links.partner[first + 1] == first + 2:
            flag = self._launch.at(self._core, first + 1)
            if isinstance(flag, SetFlag):
                order = f"{flag.source.upper()} before {flag.target.upper()}"
                yield f"The flag at {self._line(flag)} orders {order} instead."

    def _between_cores(self) -> str:
        earlier, later, chip = self._earlier, self._later, self._launch.hardware
        if self._first.site == self._second.site and READ not in (earlier.use.mode, later.use.mode):
            return "Give each core its own bytes, or combine them with atomics of one kind"
        signals = [found for _, found in self._beside(earlier, 1) if isinstance(found, Signal)]
        waits = [found for _, found in self._beside(later, -1) if isinstance(found, Wait)]
        for signal, wait in ((s, w) for s in signals for w in waits if s.id == w.id):
            if signal.pipe != self._first.pipe:
                cause = f"The signal at {self._line(signal)} follows only the work of {signal.pipe.upper()}"
                return f"{cause}. Give it the pipe {self._first.pipe.upper()}"
            if wait.pipe not in ("s", self._second.pipe):
                cause = f"The wait at {self._line(wait)} holds only {wait.pipe.upper()}"
                return f"{cause}. Give it the pipe {self._second.pipe.upper()}"
        if earlier.core.kind != later.core.kind and earlier.core.group(chip) == later.core.group(chip):
            return "Add a signal after the one that must come first and a wait before the other"
        return "Add sync_all between them, or give each core its own bytes"
