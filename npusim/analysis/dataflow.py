"""The data dependences of a run, and the bound that they alone set on its time.

Only a value that one instruction writes and another reads counts. The bound is thus for a chip with any number of
units and buffers, on which each instruction still takes what it takes with no other in its way.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from json import dumps
from typing import Any, NamedTuple

from npusim.isa.cells import Cells
from npusim.isa.instruction import Instruction, Register
from npusim.isa.program import CoreId
from npusim.isa.schedule import execution_order
from npusim.timing import LaunchTiming, Timing
from npusim.timing.units import unit_flag_lead

MOST_NODES = 2000
"""A larger graph is merged into one node for each source line."""


class Occurrence(NamedTuple):
    """One run of an instruction, which can end at `finish` at the earliest."""

    finish: float
    core: CoreId
    position: int
    op: int


@dataclass
class _Footprint:
    """The cells on chip, as (owner, cell), and the registers, as (core, name), that an instruction reads and writes."""

    reads: list[Any]
    writes: list[Any]
    writes_gm: bool


def dependence_bound(timing: Timing) -> float:
    return sum(max((node.finish for node, _ in _flow(launch)), default=0) for launch in timing.launches)


def _flow(launch: LaunchTiming) -> Iterator[tuple[Occurrence, set[Occurrence]]]:
    """Each instruction with those whose results it reads."""
    code = launch.launch.addressed
    streams = code.streams
    used = [code.instructions[op] for op in code.counts.nonzero()[0]]
    views = [view for each in used for view in (*each.reads, *each.writes) if view.space != "gm"]
    stored = {view.tensor for each in used for view in each.writes if view.space == "gm"}
    cells = Cells([*views, *(p for stream in streams.values() for p in stream.places if p.tensor in stored)])
    places = {
        core: dict(zip(code.gm_positions(stream).tolist(), stream.places, strict=True))
        for core, stream in streams.items()
    }
    durations = [cost.hold - cost.bank_conflicts + cost.latency for cost in launch.costs]
    footprints: dict[CoreId, dict[int, _Footprint]] = defaultdict(dict)
    writer: dict[Any, Occurrence] = {}
    overlap = cache(partial(_overlap, launch))
    for core, start, stop in execution_order(code):
        ops, known, place_at = streams[core].ops, footprints[core], places[core].get
        for position in range(start, stop):
            op = ops[position]
            if (instruction := code.instructions[op]).is_sync:
                continue
            if op not in known:
                known[op] = _footprint(launch, instruction, core, cells)
            reads, writes = known[op].reads, known[op].writes
            if in_gm := cells.of.get(place_at(position)):  # type: ignore[arg-type]
                reads, writes = (reads, [*writes, *in_gm]) if known[op].writes_gm else ([*reads, *in_gm], writes)
            sources = {writer[cell] for cell in reads if cell in writer}
            op = launch.launch.streams[core].ops[position]  # as it was timed
            ready = max((source.finish - overlap(source.op, op) for source in sources), default=0)
            node = Occurrence(ready + durations[op], core, position, op)
            for cell in writes:
                writer[cell] = node
            yield node, sources


def _overlap(launch: LaunchTiming, producer: int, consumer: int) -> float:
    """How long before a producer's end its consumer may start: within a pipelined unit, or under the unit flag."""
    first, second = (launch.launch.instructions[op] for op in (producer, consumer))
    if first.pipe == second.pipe:
        return 0 if second.needs_barrier(launch.launch.hardware) else launch.costs[producer].latency
    if first.unit_flag and second.unit_flag:
        return unit_flag_lead(second, launch.costs[consumer], launch.costs[producer])
    return 0


def _footprint(launch: LaunchTiming, instruction: Instruction, core: CoreId, cells: Cells) -> _Footprint:
    peer, chip = instruction.peer, launch.launch.hardware
    reads: list[Any]
    writes: list[Any]
    reads, writes = (
        [(core.owner(view.space, peer, chip), cell) for view in views if view.space != "gm" for cell in cells.of[view]]
        for views in (instruction.reads, instruction.writes)
    )
    for name, value in instruction.arguments().items():
        if isinstance(value, Register):
            accesses: list[Any] = writes if name == "into" else reads
            accesses.append((core, value))
    return _Footprint(reads, writes, any(view.space == "gm" for view in instruction.writes))


def dependence_graph(timing: Timing) -> str:
    """The graph in Graphviz's DOT language."""
    work = sum(int(launch.launch.counts[launch.is_work].sum()) for launch in timing.launches)
    merged = work > MOST_NODES
    nodes, edges = Counter[tuple[Any, ...]](), Counter[tuple[Any, Any]]()

    def key(number: int, node: Occurrence) -> tuple[Any, ...]:
        instruction = timing.launches[number].launch.instructions[node.op]
        name = f"{instruction.op} on {instruction.pipe.upper()}\n{instruction.site}"
        return (number, name) if merged else (number, f"{name}\n{node.core} #{node.position}, ends at {node.finish:g}")

    for number, launch in enumerate(timing.launches):
        for node, sources in _flow(launch):
            nodes[key(number, node)] += 1
            edges.update((key(number, source), key(number, node)) for source in sorted(sources))
    numbers = {node: number for number, node in enumerate(nodes)}
    lines = ["digraph dependences {", "  node [shape=box];"]
    for name, count in nodes.items():
        label = f"{name[1]}\n{count:,} times" if merged else name[1]
        lines.append(f"  n{numbers[name]} [label={dumps(label, ensure_ascii=False)}];")
    for (source, target), count in edges.items():
        lines.append(f"  n{numbers[source]} -> n{numbers[target]}" + (f' [label="{count:,}"];' if merged else ";"))
    return "\n".join([*lines, "}", ""])
