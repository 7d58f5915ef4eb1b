"""Where a run's elements came from, in words: for `--watch`, and for the first bad element of a mismatch."""

import re
import shlex
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from npusim.errors import Diagnostic, Spot, error, suggest
from npusim.isa.program import Launch
from npusim.isa.views import Tensor
from npusim.runner.compare import Mismatch
from npusim.runner.memory import RunMemory
from npusim.runner.plan import Plan
from npusim.runner.record import Record
from npusim.values.following import Follower, Link
from npusim.values.history import Event, History, Index


class Watched(NamedTuple):
    """One value on an element's way. `depth` grows where an instruction has several sources."""

    depth: int
    element: str
    value: Any
    op: str
    where: str
    core: str
    remark: str


def parse_element(plan: Plan, text: str) -> tuple[Tensor, Index]:
    """An element of a GM tensor, from `y[3, 5]`."""
    if not (found := re.fullmatch(r"\s*(.+?)\s*\[((?:\s*-?\d{1,18}\s*,)*\s*-?\d{1,18}\s*),?\s*\]\s*", text)):
        raise error("input", f"--watch takes one element of a tensor, such as 'y[3, 5]', not '{text}'")
    name, index = found[1], tuple(map(int, found[2].split(",")))
    if name not in plan.tensors:
        raise error("input", f"--watch: the run has no tensor '{name}' in GM. {suggest(name, plan.tensors)}")
    shape = plan.tensors[name].shape
    if len(index) != len(shape) or not all(-n <= at < n for at, n in zip(index, shape, strict=True)):
        raise error("input", f"--watch: {name} has the shape {list(shape)}, and so no element {list(index)}")
    return plan.tensors[name], tuple(at % n for at, n in zip(index, shape, strict=True))


def watch(plan: Plan, record: Record, tensor: Tensor, index: Index) -> list[Watched]:
    """An element's final value, and then each that it came from."""
    follower = _follower(plan, record.program.launches)

    def rows(link: Link, depth: int) -> Iterator[Watched]:
        value = link.value.item() if isinstance(link.value, np.generic) else link.value
        op = where = core = ""
        remarks = [link.remark]
        if event := link.event:
            each = follower.history.instruction(event)
            op, where, core = each.name, str(each.site), str(event.core)
            remarks = [_occasion(follower.history, event).removeprefix(", "), link.remark]
        yield Watched(depth, link.name, value, op, where, core, ", ".join(filter(None, remarks)))
        for source in link.sources:
            yield from rows(source, depth + (len(link.sources) > 1))

    return list(rows(follower.trail(tensor, index, record.tensors[tensor.name][index]), 0))


def with_lines(plan: Plan, launches: Sequence[Launch], name: str, mismatch: Mismatch) -> Diagnostic:
    """A mismatch with the line that stored its first bad element, and those that made a NaN or an infinity."""
    follower, lines, where = _follower(plan, launches), [mismatch.message], list(mismatch.where)
    history, spots = follower.history, []

    def tell(event: Event, does: str) -> None:
        each = history.instruction(event)
        lines.append(f"{each.site}  {each.name}  {does}, on {event.core}{_occasion(history, event)}")
        where.append(str(each.site))
        spots.append(Spot(launches[event.step].name, str(event.core), event.position))

    if write := name in plan.tensors and history.writer(None, plan.tensors[name].view, mismatch.element):
        tell(write.event, "stored it")
        element, value = mismatch.not_finite or (None, 0.0)
        if element is not None and (write := history.writer(None, plan.tensors[name].view, element)):
            lines += [f"{name}{list(element)} is {value}."] * (element != mismatch.element)
            for kind, event, read_from in follower.causes(write, value):
                tell(event, f"read the {kind} from {read_from}" if read_from else f"made the {kind}")
        lines.append(f"To follow it back, run with --watch {shlex.quote(f'{name}{list(mismatch.element)}')}.")
    else:
        lines.append("No instruction stored it.")
    return Diagnostic("mismatch", "\n  ".join(lines), tuple(dict.fromkeys(where)), "error", 1, tuple(spots))


def _follower(plan: Plan, launches: Sequence[Launch]) -> Follower:
    return Follower(History(launches), lambda: RunMemory(plan.hardware, plan.host).machine)


def _occasion(history: History, event: Event) -> str:
    launch, callers = history.launches[event.step], history.instruction(event).callers
    text = launch.describe_iteration(launch.streams[event.core], event.position)
    text += f", in {launch.name}" * (len(history.launches) > 1)
    return text + f", called from {', '.join(map(str, callers))}" * bool(callers)
