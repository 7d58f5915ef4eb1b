"""Which bytes a result may share with a source. No instruction reads all of its source before it writes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from npusim.errors import NpusimError, error
from npusim.hardware.model import Hardware
from npusim.isa.cells import run_starts
from npusim.isa.views import View

_NEVER = np.iinfo(np.intc).max


class Traversal(NamedTuple):
    """How an instruction goes over an operand. The arrays broadcast to the view's shape."""

    view: View
    repeat: np.ndarray | int = 0  # in which each element is reached
    active: np.ndarray | bool = True
    may_overlap: bool = False  # a source: whether the result may follow behind it
    in_step: np.ndarray | bool = False  # a source: where the same repeat may write what it reads
    rereads: bool = False  # a source: whether it is meant to read what earlier repeats wrote


class Sweeping(Protocol):
    """An instruction that goes over its operands repeat by repeat."""

    @property
    def op(self) -> str: ...

    @property
    def reads(self) -> tuple[View, ...]: ...

    @property
    def writes(self) -> tuple[View, ...]: ...

    @property
    def overlap_rule(self) -> str: ...

    def is_in_place(self, source: View) -> bool: ...

    def sweeps(self, chip: Hardware) -> tuple[list[Traversal], list[Traversal]]: ...


def same_elements(a: View, b: View) -> bool:
    """Whether each element of one lies exactly on that of the other."""
    if (a.space, a.address, a.shape, a.dtype.bits, a.layout) != (b.space, b.address, b.shape, b.dtype.bits, b.layout):
        return False
    return all(one == other or extent == 1 for extent, one, other in zip(a.shape, a.strides, b.strides, strict=True))


def first_shared_byte(a: View, b: View) -> int | None:
    """Of two views on chip."""
    if a.space != b.space or not _spans_meet(a, b.address, b.address + b.pattern.span) or not b.pattern.width:
        return None
    mine, theirs = np.sort(run_starts(a)), np.sort(run_starts(b))
    following = np.append(theirs, _NEVER)[np.searchsorted(theirs + b.pattern.width, mine, "right")]
    shared = np.maximum(mine, following)[following < mine + a.pattern.width]
    return int(shared[0]) if shared.size else None


def overlaps_itself(view: View) -> bool:
    """Whether two elements share a byte."""
    if any(extent > 1 and not stride for extent, stride in view.axes):
        return True
    span = view.pattern.width
    for count, stride in view.pattern.steps:
        if stride < span:
            return bool((np.diff(np.sort(run_starts(view))) < view.pattern.width).any())
        span += (count - 1) * stride
    return False


def require_apart(what: str, result: View, *sources: View, in_place: bool = False) -> None:
    """Refuse an operation of several steps whose result shares bytes with a source, or with `in_place` only some."""
    for source in sources:
        if not (in_place and same_elements(result, source)) and (byte := first_shared_byte(result, source)) is not None:
            rule = "Its result must lie " + "exactly on its source, or " * in_place + "apart from its sources"
            raise _fault(what, source, byte, rule)


def require_legal_overlap(chip: Hardware, parts: Sequence[Sweeping]) -> None:
    """Refuse what one instruction may not do. The parts of one call count as one, so that size decides nothing."""
    results = [view for part in parts for view in part.writes]
    if not results:
        return
    start, end = min(view.address for view in results), max(view.address + view.pattern.span for view in results)
    near = [(part, view) for part in parts for view in part.reads if _spans_meet(view, start, end)]
    if not near or (all(part.is_in_place(view) for part, view in near) and _are_distinct(results, end - start)):
        return
    first_written, reads, clock = np.full(end - start, _NEVER, np.intc), [], 0
    for part in parts:
        sources, targets = part.sweeps(chip)
        reads += [(part, source, clock) for source in sources if _spans_meet(source.view, start, end)]
        for target in targets:
            at, repeat, _ = _bytes(target, start, end)
            np.minimum.at(first_written, at, (repeat + clock).astype(np.intc))
        clock += 1 + max(int(np.max(each.repeat)) for each in (*sources, *targets))
    for part, source, began in reads:
        at, repeat, in_step = _bytes(source, start, end)
        written, now = first_written[at], repeat + began
        if source.may_overlap:
            wrong = ((written < now) & (not source.rereads)) | ((written == now) & ~in_step)
        else:
            wrong = written < _NEVER
        if wrong.any():
            raise _fault(part.op, source.view, start + int(at[wrong].min()), part.overlap_rule)


def _spans_meet(view: View, start: int, end: int) -> bool:
    return view.address < end and start < view.address + view.pattern.span and view.pattern.width > 0


def _are_distinct(results: list[View], span: int) -> bool:
    apart = len({view.address for view in results}) == len(results) and not any(map(overlaps_itself, results))
    return apart and sum(view.pattern.nbytes for view in results) <= span


def _bytes(sweep: Traversal, start: int, end: int) -> list[np.ndarray]:
    """For each byte that a sweep reaches within a range: its place there, its repeat, and whether it is in step."""
    view, bits = sweep.view, sweep.view.dtype.bits
    elements = sum(index * step for index, step in zip(np.indices(view.shape, sparse=True), view.strides, strict=True))
    at = np.add.outer(np.asarray(elements) * bits // 8, np.arange(max(1, bits // 8)) + view.address - start)
    kept = (at >= 0) & (at < end - start) & np.asarray(sweep.active)[..., None]
    others = (np.broadcast_to(np.asarray(each)[..., None], at.shape) for each in (sweep.repeat, sweep.in_step))
    return [at[kept], *(each[kept] for each in others)]


def _fault(what: str, source: View, byte: int, rule: str) -> NpusimError:
    place = f"{source.space.upper()} byte {byte}"
    return error("race", f"{what} overwrites its own source {source}, from {place}. {rule}.")
