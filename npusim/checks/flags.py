"""Flag faults that need not hang this run: a lost set, a counter that can overflow, and what outlives the kernel."""

from bisect import bisect_left
from collections import Counter
from functools import partial
from itertools import pairwise, product

from npusim.checks.findings import Findings, Messages, Row, Severity, line_of
from npusim.checks.ordering import LocalOrder, Ordering
from npusim.isa.program import CoreId, Meeting, list_cores
from npusim.isa.sync import CrossFlag, Flag, SyncAll, Wait, has_flags


class FlagCheck:
    """One launch. `racing_pipes` are the pairs for which a race has shown that the first must precede the second."""

    def __init__(
        self, ordering: Ordering, findings: Findings, messages: Messages, racing_pipes: set[tuple[str, str]]
    ) -> None:
        self._ordering, self._findings, self._launch = ordering, findings, ordering.launch
        self._messages, self._racing_pipes = messages, racing_pipes

    def run(self) -> None:
        for order in dict.fromkeys(self._ordering.local.values()):
            self._left_at_exit(order.cores, self._second_sets(order))
        for channel in self._ordering.links.channels.values():
            if channel[0].flag is not None:
                self._overflow(channel)
                self._overtaking(channel)
                self._untaken_signals(channel)
            else:
                self._barrier_ids(channel)
                self._absent_cores(channel[0])
        self._shared_counts()

    def _label(self, core: CoreId, position: int) -> str:
        flag = self._launch.at(core, position)
        assert isinstance(flag, Flag | CrossFlag)
        return flag.label

    def _report(
        self, fault: str, title: str, rows: list[Row], advice: str, cores: list[CoreId], severity: Severity = "error"
    ) -> None:
        key = (fault, *((found.site, found.pipe) for found in (self._launch.at(core, at) for core, at, _ in rows)))
        describe = partial(self._messages.text, "flag", title, rows, advice)
        self._findings.add(key, severity, describe, cores, len(cores))

    def _second_sets(self, order: LocalOrder) -> set[int]:
        """A flag is one bit, so each set must follow the wait that took the one before.

        Returns the positions of the sets that it has reported for want of a wait.
        """
        unawaited = set[int]()
        ordering, links = self._ordering, self._ordering.links.local[order.cores[0]]
        for flag, positions in links.sets.items():
            sets, waits = positions.tolist(), links.waits[flag].tolist()
            for wait, again in zip(waits, sets[1:], strict=False):
                if (self._launch.rules.strict_sets or again < wait) and not order.precedes(wait, again):
                    cores = [core for core in order.cores if not ordering.precedes(core, wait, core, again)]
                    if cores and again < wait and again == sets[-1] and len(sets) > len(waits):
                        self._report_surplus(cores, again, sets[-2])
                        unawaited.add(again)
                    elif cores:
                        self._report_second_set(cores, again, wait)
            for first, again in pairwise(sets[len(waits) :]):
                self._report_surplus(order.cores, again, first)
                unawaited.add(again)
        return unawaited

    def _report_surplus(self, cores: list[CoreId], again: int, first: int) -> None:
        core = cores[0]
        rows = [(core, again, "sets it again"), (core, first, "set it, and no wait has taken that")]
        advice = "A flag is one bit, so a set is lost, or else is left set at exit. Give each set a wait."
        self._report("twice", f"{self._label(core, again)} is set twice", rows, advice, cores)

    def _report_second_set(self, cores: list[CoreId], again: int, wait: int) -> None:
        core = cores[0]
        setter, waiter = self._launch.at(core, again), self._launch.at(core, wait)
        source, target = setter.pipe.upper(), waiter.pipe.upper()
        rows = [(core, again, "sets it again"), (core, wait, "may not have taken the last set")]
        advice = "A flag is one bit, so a set can be lost and a wait hang. "
        if (waiter.pipe, setter.pipe) in self._racing_pipes:
            advice += f"Mend the race first: it lacks the same order, {target} before {source}"
        elif wait < again and has_flags(self._launch.hardware, core.kind, waiter.pipe, setter.pipe):
            after, before = line_of(waiter.site, setter.site), line_of(setter.site, waiter.site)
            advice += f"Use another id, or add set_flag({target}, {source}) after {after} and wait_flag before {before}"
        else:
            advice += "Use another id"
        self._report("again", f"{self._label(core, again)} can be set twice before a wait", rows, advice + ".", cores)

    def _left_at_exit(self, cores: list[CoreId], reported: set[int]) -> None:
        core = cores[0]
        links = self._ordering.links.local[core]
        for flag, sets in links.sets.items():
            if len(sets) > len(links.waits[flag]) and sets[-1] not in reported:
                last = int(sets[-1])
                rows = [(core, last, "sets it, and no wait takes it")]
                advice = "It outlives the kernel, and can release a wait of the next too early. Add a last wait_flag."
                self._report("left", f"{self._label(core, last)} is left set at exit", rows, advice, cores)
        for position in links.left_full:
            rows = [(core, position, "marks them full, and nothing empties them")]
            advice = "The next mmad under the unit flag would hang on them. Copy them all out with unit_flag=3."
            self._report("full", "L0C blocks are left full at exit", rows, advice, cores)

    def _overflow(self, channel: list[Meeting]) -> None:
        """The count passes the limit unless each signal follows the wait that is one limit behind it."""
        limit = self._launch.hardware.sync.cross_core_limit
        for behind, meeting in zip(channel, channel[limit:], strict=False):
            if meeting.missing:
                return
            for receiver in meeting.receivers:
                wait = behind.received.get(receiver)
                if wait is None or not self._ordering.precedes_meeting(receiver, wait, meeting):
                    sender, signal = next(iter(meeting.sent.items()))
                    rows = [(sender, signal, f"can raise the count of {receiver} to {limit + 1}")]
                    rows += [] if wait is None else [(receiver, wait, "may not have lowered it yet")]
                    title = f"{self._label(sender, signal)} can count past {limit}"
                    advice = f"Signals past the limit are lost. Wait for a signal back at least once in every {limit}."
                    self._report("overflow", title, rows, advice, [sender])
                    break

    def _overtaking(self, channel: list[Meeting]) -> None:
        """A count does not say which signal raised it, so different pipes must use it in the order of issue."""
        for number, (earlier, later) in enumerate(pairwise(channel)):
            for does, firsts, seconds in (
                ("signal", earlier.sent, later.sent),
                ("wait", earlier.received, later.received),
            ):
                for core, second in seconds.items():
                    first, pipes = firsts[core], self._ordering.local[core].pipes
                    if pipes[first] != pipes[second] and not self._ordering.precedes(core, first, core, second):
                        rows = [(core, second, "can come first"), (core, first, "may not have run yet")]
                        title = f"{does}s on {self._label(core, second)} can run out of order"
                        advice = "A wait could then pass on the wrong signal. Give each pipe its own id."
                        harmless = self._answered_together(channel, number, core, does == "signal")
                        severity: Severity = "warning" if harmless else "error"
                        self._report("overtaking", title, rows, advice, [core], severity)

    def _answered_together(self, channel: list[Meeting], number: int, core: CoreId, signals: bool) -> bool:
        """Whether the answers to a signal or wait, and to all that can overtake it, stand back to back on one pipe."""

        def sides(meeting: Meeting) -> tuple[dict[CoreId, int], dict[CoreId, int]]:
            return (meeting.sent, meeting.received) if signals else (meeting.received, meeting.sent)

        own, answers = sides(channel[number])
        for distance in range(1, len(channel) - number):
            later, later_answers = sides(channel[number + distance])
            if core in later and not self._ordering.precedes(core, own[core], core, later[core]):
                for other, at in later_answers.items():
                    pipes = self._ordering.local[other].pipes
                    if at != answers[other] + distance or pipes[at] != pipes[answers[other]]:
                        return False
            elif distance > self._launch.hardware.sync.cross_core_limit:
                break
        return True

    def _untaken_signals(self, channel: list[Meeting]) -> None:
        for meeting in channel:
            if deaf := [core for core in meeting.receivers if core not in meeting.received]:
                core, signal = next(iter(meeting.sent.items()))
                rows = [(core, signal, f"signals, and no wait on {list_cores(deaf)} takes it")]
                title = f"{self._label(core, signal)} is left raised at exit"
                advice = "The count can release a wait of the next kernel too early. Add the last waits."
                self._report("untaken", title, rows, advice, [core])
                return

    def _shared_counts(self) -> None:
        """A core has one count for each id, whatever the scope, so another scope may use it only once it is down."""
        for core, meetings in self._ordering.links.meetings.items():
            last: dict[int, tuple[int, str]] = {}
            for position, meeting in meetings.items():
                wait = self._launch.at(core, position)
                if not isinstance(wait, Wait) or wait.peer is not None or wait.scope not in ("group", "pair", "all"):
                    continue
                before, scope = last.get(wait.id, (position, wait.scope))
                last[wait.id] = position, wait.scope
                if scope != wait.scope and not self._ordering.precedes_meeting(core, before, meeting):
                    rows = [(core, position, f"waits in scope {wait.scope}"), (core, before, f"waits in scope {scope}")]
                    advice = (
                        "They share one count, so a wait can pass on the other's signal. Give each scope its own id."
                    )
                    self._report(
                        "scopes", f"cross-core flag {wait.id} is under way in two scopes", rows, advice, [core]
                    )

    def _is_in_hardware(self, barrier: Meeting) -> bool:
        """A barrier among listed cores goes through memory."""
        instruction = self._launch.at(*next(iter(barrier.sent.items())))
        return isinstance(instruction, SyncAll) and instruction.cores is None

    def _barrier_ids(self, barriers: list[Meeting]) -> None:
        """A barrier between cores counts on some ids itself, so it can take a signal that is under way on one."""
        table, members = self._launch.hardware.sync.barrier_ids, barriers[0].senders
        kinds = {core.kind for core in members}
        own = table.get("both" if len(kinds) > 1 else "cube" if "cube" in kinds else "vector", [])
        reserved = {id for ids in table.values() for id in ids} if self._is_in_hardware(barriers[0]) else ()
        stops = {core: [barrier.sent[core] for barrier in barriers] for core in members}
        for channel in (each for each in self._ordering.links.channels.values() if each[0].flag in reserved):
            pairs = (pair for meeting in channel for pair in product(meeting.sent.items(), meeting.received.items()))
            for (sender, signal), (receiver, wait) in pairs:
                if sender not in stops or receiver not in stops or self._launch.at(sender, signal).peer is not None:
                    continue
                if (before := bisect_left(stops[sender], signal)) < bisect_left(stops[receiver], wait):
                    rows = [(sender, signal, "signals"), (receiver, stops[receiver][before], "comes between")]
                    rows.append((receiver, wait, "takes the signal"))
                    title = f"{self._label(sender, signal)} is under way across a barrier between cores"
                    advice = f"Such barriers use the ids {min(reserved)} to {max(reserved)} themselves. Choose another."
                    severity: Severity = "error" if channel[0].flag in own else "warning"
                    self._report("reserved", title, rows, advice, [sender], severity)
                    break

    def _absent_cores(self, barrier: Meeting) -> None:
        chip = self._launch.hardware
        if not (self._launch.rules.whole_chip_barriers and self._is_in_hardware(barrier)):
            return
        for kind, count in Counter(core.kind for core in barrier.senders).items():
            if count < (whole := chip.vector_cores if kind == "vector" else chip.cube_cores):
                core, position = next(iter(barrier.sent.items()))
                title = f"a barrier between cores is reached by {count} of the chip's {whole} {kind} cores"
                advice = (
                    f"Under PyPTO's runtime it waits for all of them, and hangs. Launch {whole}, or use its soft form."
                )
                self._report("absent", title, [(core, position, "waits here")], advice, [core], "warning")
                return
