"""A second opinion on races and hangs, by brute force, for small programs.

It shares nothing with the checker but the instructions. Every instruction is a few events in one graph, order is
reachability in that graph, footprints are lists of single bytes, and every two accesses to a byte are compared.
"""

import heapq
from collections import defaultdict
from itertools import pairwise
from typing import NamedTuple

import numpy as np

ISSUE, START, END, FLUSHED = range(4)  # FLUSHED: this instruction and all before it on its pipe have ended


class Verdict(NamedTuple):
    race: str | None  # "error", "warning" or None
    lost_set: bool


def _holds_issue(instruction):
    return instruction.pipe == "s" and instruction.op not in ("load", "store", "set_flag", "signal")


class Graph:
    """The events of a launch, and which must come before which."""

    def __init__(self, launch):
        self.chip, self.cores = launch.hardware, list(launch.streams)
        self.items = [
            (core, position, instruction, place)
            for core, stream in launch.streams.items()
            for position, (instruction, place) in enumerate(launch.walk(stream))
        ]
        self.before = [[] for _ in range(4 * len(self.items))]
        self.sets, self.waits, self.unanswered = defaultdict(list), defaultdict(list), False
        self._link_pipes()
        self._link_flags()
        self._link_scalar_accesses()

    def edge(self, first, first_event, second, second_event):
        self.before[4 * second + second_event].append(4 * first + first_event)

    def _link_pipes(self):
        for i, (_, position, instruction, _) in enumerate(self.items):
            if position == 0:
                last = {}
            else:
                self.edge(i - 1, END if _holds_issue(self.items[i - 1][2]) else ISSUE, i, ISSUE)
            for event in (ISSUE, START, END):
                self.edge(i, event, i, event + 1)
            if instruction.op == "sync_all" or (instruction.op == "barrier" and instruction.drains == "all"):
                for other in last.values():
                    self.edge(other, FLUSHED, i, START)
            if (previous := last.get(instruction.pipe)) is not None:
                holds = self.items[previous][2].op in ("wait_flag", "wait", "barrier")
                self.edge(previous, END if holds else START, i, START)
                self.edge(previous, FLUSHED, i, END if instruction.op in ("set_flag", "signal", "barrier") else FLUSHED)
            last[instruction.pipe] = i

    def _link_scalar_accesses(self):
        """Loads end in order, and before their value is used. A clean of the cache awaits loads, and stores to GM."""
        for i, (_, position, instruction, place) in enumerate(self.items):
            if position == 0:
                pending, last_load = [], None
            if instruction.op == "clean_cache":
                for earlier in pending:
                    self.edge(earlier, END, i, ISSUE)
            elif instruction.op == "store" and place:
                pending.append(i)
            elif instruction.op == "load":
                pending.append(i)
                if last_load is not None:
                    self.edge(last_load, END, i, END)
                last_load = i
                if (user := self._first_use(i)) is not None:
                    self.edge(i, END, user, ISSUE)

    def _first_use(self, i):
        """A value that no instruction takes has steered the trace, so the next instruction needs it."""
        core, _, load, _ = self.items[i]
        later = [j for j in range(i + 1, len(self.items)) if self.items[j][0] == core]
        for j in later:
            arguments = self.items[j][2].arguments()
            target = arguments.pop("into", None)
            if any(value == load.into for value in arguments.values()):
                return j
            if target == load.into:
                break
        return later[0] if later else None

    def _link_flags(self):
        for i, (core, _, instruction, _) in enumerate(self.items):
            if instruction.op in ("set_flag", "wait_flag"):
                (self.sets if instruction.op == "set_flag" else self.waits)[core, core, instruction.flag].append(i)
            elif instruction.op in ("signal", "wait", "sync_all"):
                for other in self._partners(core, instruction):
                    if instruction.op == "sync_all":
                        name = frozenset(self._partners(core, instruction))
                    else:
                        name = (instruction.id, instruction.scope)
                    if instruction.op != "wait":
                        self.sets[core, other, name].append(i)
                    if instruction.op != "signal":
                        self.waits[other, core, name].append(i)
        for key, waits in self.waits.items():
            self.unanswered |= len(waits) > len(self.sets[key])
            for sent, wait in zip(self.sets[key], waits, strict=False):
                self.edge(sent, START if self.items[sent][2].op == "sync_all" else END, wait, END)

    def _partners(self, core, instruction):
        chip = self.chip
        if instruction.op == "sync_all":
            if instruction.cores is not None:
                return [c for c in self.cores if c.kind == core.kind and c.index in instruction.cores]
            return [c for c in self.cores if chip.coupled or instruction.among in (None, c.kind)]
        near = [c for c in self.cores if instruction.scope == "all" or c.group(chip) == core.group(chip)]
        if instruction.scope != "group" or chip.coupled:
            return [c for c in near if c.kind == core.kind]
        lanes = chip.vector_cores_per_cube
        return [
            c for c in near if c.kind != core.kind and (c.kind == "cube" or instruction.peer in (None, c.index % lanes))
        ]

    def sorted_events(self, priority=lambda event: event):
        """The events in a possible order. Those that can never happen are left out."""
        after, left = [[] for _ in self.before], [len(earlier) for earlier in self.before]
        for event, earlier in enumerate(self.before):
            for other in earlier:
                after[other].append(event)
        ready = sorted((priority(event), event) for event, count in enumerate(left) if not count)
        order = []
        while ready:
            order.append(heapq.heappop(ready)[1])
            for event in after[order[-1]]:
                left[event] -= 1
                if not left[event]:
                    heapq.heappush(ready, (priority(event), event))
        return order

    def ended(self):
        """For each event, a bit for each instruction that must have ended by then."""
        ended = [0] * len(self.before)
        for event in self.sorted_events():
            ended[event] = 1 << event // 4 if event % 4 == END else 0
            for other in self.before[event]:
                ended[event] |= ended[other]
        return ended

    def hangs(self):
        return self.unanswered or len(self.sorted_events()) < len(self.before)

    def keep_unit_flags_in_order(self):
        flagged = [i for i, item in enumerate(self.items) if item[2].unit_flag]
        for first, second in pairwise(flagged):
            if self.items[first][0] == self.items[second][0]:
                self.edge(first, START, second, START)

    def random_schedule(self, rng):
        """Runs for `Machine.run`, with each pipe given a random speed."""
        self.keep_unit_flags_in_order()
        urgency = defaultdict(rng.random)
        events = self.sorted_events(lambda event: urgency[self.items[event // 4][0], self.items[event // 4][2].pipe])
        return [(item[0], item[1], item[1] + 1) for item in (self.items[e // 4] for e in events if e % 4 == START)]


def byte_addresses(view):
    elements = np.zeros(1, np.int64)
    for extent, stride in view.axes:
        elements = np.add.outer(elements, np.arange(extent) * stride).ravel()
    bits = view.dtype.bits
    starts = view.address + elements * bits // 8
    if bits % 8:
        return np.concatenate([starts, view.address + (elements * bits + bits - 1) // 8])
    return np.add.outer(starts, np.arange(bits // 8)).ravel()


def operands(instruction, place):
    """(view, how): `how` is equal for two accesses that commute, and None for a plain write."""
    for view in instruction.reads:
        yield place if view.space == "gm" else view, "read"
    for view in (*instruction.writes, *instruction.spoils):
        atomic = instruction.atomic
        yield place if view.space == "gm" else view, atomic and (atomic, view.dtype)


class Oracle:
    """Judges a program, and its mutants, which must touch the same bytes."""

    def __init__(self, program):
        by_memory = defaultdict(dict)
        for launch in program.launches:
            for stream in launch.streams.values():
                for instruction, place in launch.walk(stream):
                    for view, _ in operands(instruction, place):
                        by_memory[view.tensor if view.space == "gm" else view.space][view] = None
        self.classes = {}  # bytes that no view tells apart are compared once
        for views in by_memory.values():
            labels = np.zeros(max(view.tensor.addr + view.tensor.nbytes for view in views), np.int64)
            fresh = 1
            for view in views:
                at = byte_addresses(view)
                old, numbers = np.unique(labels[at], return_inverse=True)
                labels[at], fresh = fresh + numbers, fresh + len(old)
            self.classes |= {view: np.unique(labels[byte_addresses(view)]).tolist() for view in views}

    def judge(self, program):
        verdicts = [self._judge_launch(Graph(launch)) for launch in program.launches]
        race = min((verdict.race for verdict in verdicts if verdict.race), default=None)
        return Verdict(race, any(verdict.lost_set for verdict in verdicts))

    def _judge_launch(self, graph):
        ended = graph.ended()
        lost_set = any(
            n >= len(graph.waits[key]) or not ended[4 * again + END] >> graph.waits[key][n] & 1
            for key, sets in graph.sets.items()
            for n, again in enumerate(sets[1:])
            if graph.items[again][2].op == "set_flag"
        )
        graph.keep_unit_flags_in_order()
        histories = defaultdict(list)
        for i in (event // 4 for event in graph.sorted_events() if event % 4 == START):
            core, _, instruction, place = graph.items[i]
            for view, how in operands(instruction, place):
                owner = view.tensor if view.space == "gm" else core.owner(view.space, instruction.peer, graph.chip)
                unit_flag = view.space == "l0c" and bool(instruction.unit_flag)
                for label in self.classes[view]:
                    histories[owner, view.space, label].append((i, how, unit_flag))
        distinct = {tuple(history) for history in histories.values()}
        races = {race for history in distinct for race in _races(graph, ended, history)}
        return Verdict(min(races, default=None), lost_set)


def _races(graph, ended, history):
    """Compare every two accesses to one byte. Order passes along a chain of accesses to it."""
    if all(how == "read" for _, how, _ in history):
        return
    follows = []
    for i, how, unit_flag in history:
        core, _, this, _ = graph.items[i]
        known, overtakes = 0, this.needs_barrier(graph.chip)
        for number in reversed(range(len(follows))):
            j, other_how, other_unit_flag = history[number]
            other_core, _, other, _ = graph.items[j]
            one_pipe = other_core == core and other.pipe == this.pipe
            ordered = i == j or ended[4 * i + START] >> j & 1 or (unit_flag and other_unit_flag and not one_pipe)
            if not ordered and (how is None or how != other_how):
                if one_pipe and this.pipe == "v" and overtakes:
                    yield "warning"
                    ordered = True
                elif one_pipe:
                    ordered = not overtakes
                if not ordered and not known >> number & 1:
                    yield "error"
                    return
            if ordered and not (other.op == "load" and how == "read"):  # a load may be served before its store lands
                known |= follows[number] | 1 << number
        follows.append(known)


def verdict_of(diagnostics):
    """The checker's findings in the oracle's terms."""
    races = [found.severity for found in diagnostics if found.message.startswith("race on")]
    return Verdict(min(races, default=None), any("set twice" in found.message.splitlines()[0] for found in diagnostics))
