"""One program of a grid as it runs: where it is in the source, and the nodes that it leaves for the compiler."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import count, product
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from npusim.errors import Diagnostic, Kind, Site, error
from npusim.hardware import Hardware
from npusim.lang.source import MAX_CALLERS

from .functions import ELEMENTWISE
from .types import FLOAT, ElementType

VIEWS = frozenset(("reshape", "permute", "broadcast", "slice"))
EFFECTS = frozenset(("store", "drain"))


class Place(NamedTuple):
    """A line of a kernel, and the lines that called its function, nearest first."""

    site: Site
    callers: tuple[Site, ...]


@dataclass(eq=False, slots=True)
class Node:
    """An operation that may cost the chip something. An input is a Node, or a number known without the chip."""

    op: str
    inputs: tuple[Any, ...]
    source: tuple[ElementType, ...]  # the inputs' types
    options: Any
    shape: tuple[int, ...]
    dtype: ElementType
    loaded: bool  # it depends on what memory holds
    place: Place
    ticks: int = 0  # the scalar arithmetic that comes before it
    uses: int = 0
    steers: bool = False  # the Scalar unit reads it, for an address or a branch
    stored: bool = False  # a store takes its bytes
    bounds: bool = False  # it is a mask of indices that an access has used
    walked: bool = False


@dataclass
class Overrun:
    """A load of `lanes` that lie outside its tensor. It does no harm if a `where`, its only use, drops them."""

    site: Site
    message: str
    lanes: np.ndarray
    node: Node | None = None
    is_dropped: bool = False

    def report(self, findings: Findings) -> None:
        harmless = self.is_dropped and self.node is not None and self.node.uses <= 1
        message = self.message + ", though tl.where drops their values" * harmless
        findings.add("bounds", (self.site,), lambda: message, is_error=not harmless)


class Findings:
    """Faults after which a launch goes on. Each is told once, with a count."""

    def __init__(self) -> None:
        self._found: dict[Any, tuple[Diagnostic, int]] = {}

    def add(self, kind: Kind, sites: tuple[Site, ...], describe: Callable[[], str], is_error: bool = True) -> None:
        key = kind, frozenset(sites), is_error
        where = tuple(dict.fromkeys(map(str, sites)))
        first, times = self._found.get(key) or (
            Diagnostic(kind, describe(), where, "error" if is_error else "warning"),
            0,
        )
        self._found[key] = first, times + 1

    def diagnostics(self) -> list[Diagnostic]:
        return [Diagnostic(d.kind, d.message, d.where, d.severity, times) for d, times in self._found.values()]


class Program:
    """`shared` is what the programs of a launch have in common."""

    def __init__(self, ids: tuple[int, ...], shared: Shared) -> None:
        self.ids, self.shared = ids, shared
        self.nodes: list[Node] = []
        self.ticks = 0
        self.turns = 0  # of its while loops
        self.last_turn: object = None
        self.overruns: list[Overrun] = []
        self.number = next(shared.started)
        self.atomic_buffers: list[Any] = []
        self.releases = 0  # its atomics, and its plain stores to their tensors: either may let another program go on
        self.atomic_results: list[Node] = []
        self.unpadded: list[Node] = []  # the loads whose masked lanes hold rubbish, which NaN stands for
        self.acquired = False  # it has branched on the result of an atomic
        self.frame: Any = None
        self.callers: tuple[Site, ...] = ()
        self.places: dict[int, Place] = {}

    def __str__(self) -> str:
        ids = self.ids[: max([1, *(axis + 1 for axis, extent in enumerate(self.shared.grid) if extent > 1)])]
        return f"program {ids if len(ids) > 1 else ids[0]}"

    def enter(self, frame: FrameType) -> None:
        """A jit function has begun. Its caller puts `frame`, `callers` and `places` back."""
        self.callers = (self.place().site, *self.callers)[:MAX_CALLERS] if self.frame else ()
        self.frame, self.places = frame, self.shared.places.setdefault((id(frame.f_code), self.callers), {})

    def place(self) -> Place:
        frame = self.frame
        place = self.places.get(frame.f_lasti)
        if place is None:
            place = self.places[frame.f_lasti] = Place(Site(frame.f_code.co_filename, frame.f_lineno), self.callers)
        return place

    def check_padding(self, stored: Any) -> None:
        """A store has a NaN in its lanes. Tell if it can have come from a load that left its padding unset."""
        waiting, seen = [stored], set[Node]()
        while waiting:
            if (node := waiting.pop()).__class__ is Node and node not in seen:
                seen.add(node)
                waiting += node.inputs
        if load := next((each for each in self.unpadded if each in seen), None):
            message = f"in {self}, the masked lanes of a load with care_padding=False reach a store. Give it `other`"
            self.shared.findings.add("uninitialised", (load.place.site, self.place().site), lambda: message)

    def steer(self, node: Any) -> None:
        """An address or a branch follows this. The Scalar unit redoes integer arithmetic, from what it reads."""
        waiting = [node]
        while waiting:
            node = waiting.pop()
            if node.__class__ is Node and node.loaded and not node.walked:
                node.walked = True
                if (node.op in ELEMENTWISE or node.op in VIEWS) and all(t.kind != FLOAT for t in node.source):
                    waiting += node.inputs
                    continue
                node.steers = True
                if node.op == "load":
                    node.options.buffer.require_meaningful()


class Shared:
    """`check_size` is told how many nodes a program has, and refuses one that outgrows the run's limits."""

    def __init__(self, grid: tuple[int, ...], chip: Hardware, check_size: Callable[[int], None]) -> None:
        self.grid, self.check_size = grid, check_size
        self.atomics = set(product(chip.atomic_ops, chip.atomic_types))
        self.buffers: list[Any] = []
        self.prints, self.started = True, count()
        self.findings = Findings()
        self.places: dict[tuple[int, tuple[Site, ...]], dict[int, Place]] = {}


RUNNING: ContextVar[Program] = ContextVar("program")


def running() -> Program:
    try:
        return RUNNING.get()
    except LookupError:
        raise error("input", "this only works inside a kernel that was launched, as in kernel[grid](...)") from None
