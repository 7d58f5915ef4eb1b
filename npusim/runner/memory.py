"""GM from one launch of a run to the next, and the cause of a trace that its values led astray."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from npusim.errors import NpusimError, ProgramError, error
from npusim.hardware.model import Hardware
from npusim.isa.cells import Cells
from npusim.isa.instruction import Instruction
from npusim.isa.program import CoreId, Launch, Program, Stream
from npusim.isa.schedule import Run, hangs, until_it_hangs
from npusim.isa.views import Tensor, View
from npusim.runner.tensors import Host
from npusim.timing import simulate

if TYPE_CHECKING:
    from npusim.values import Machine
    from npusim.values.draft import Draft


class RunMemory:
    """The values of GM after `launches`. A launch is computed when `compute` says so, or when a trace needs it.

    With `sparing`, nobody means to compute the launches, so a trace gets only the values that it asks for.
    """

    def __init__(self, chip: Hardware, host: Host, sparing: bool = True) -> None:
        self.launches: list[Launch] = []
        self._chip, self._host, self.sparing = chip, host, sparing
        self._pending: dict[int, None] = {}  # the launches that are not computed
        self._last_writer: dict[Tensor, int] = {}  # of those that were computed out of turn
        self._current = set[Tensor]()  # known to have no pending writer
        self._complete: set[Tensor | View] = set()  # known to hold values
        self._stores: dict[Tensor, list[View]] = {}
        self._draft: Draft | None = None
        self._rest: list[Run] | None = None

    @cached_property
    def machine(self) -> Machine:
        from npusim.values import Machine

        return Machine(self._chip, lambda t: self._host.values(t.name) if self._host.has_values(t.name) else None)

    def start(self, instructions: list[Instruction], streams: Mapping[CoreId, Stream]) -> Draft:
        from npusim.values.draft import Draft

        self._draft = Draft(self._chip, instructions, streams, self._bytes_of, self.sparing)
        return self._draft

    def add(self, launch: Launch, rest: Callable[[], list[Run] | None] | None = None) -> None:
        """Take a traced launch. `rest` gives what its draft has yet to compute."""
        self._pending[len(self.launches)] = None
        self.launches.append(launch)
        self._current.clear()
        self._stores.clear()
        self._rest = rest() if rest and self._draft and not self.sparing else None
        if self._rest is None:
            self._draft = None

    def compute(self, launch: Launch, progress: Callable[[int], None] | None = None) -> None:
        """Compute the latest launch, or a rewritten form of it. What its trace has computed is not done again."""
        self._pending.clear()
        if self._draft and self._rest is not None and launch is self.launches[-1]:
            self._draft.run(self._rest, progress)
            self.machine.replace(self._draft.written)
        else:
            self.machine.run(launch, progress)
        self._draft = self._rest = None

    def peek(self, view: View) -> np.ndarray:
        self._bytes_of(view.tensor)
        if not self._host.has_values(view.tensor.name):
            self._require_written(view)
        values = self.machine.load(view).view()
        values.flags.writeable = False
        return values

    def _require_written(self, view: View) -> None:
        tensor = view.tensor
        if tensor not in self._stores:
            self._stores[tensor] = [place for launch in self.launches for place in _stores(launch, tensor)]
            if _covers(self._stores[tensor], tensor.view):
                self._complete.add(tensor)
        if tensor not in self._complete and view not in self._complete:
            if not _covers(self._stores[tensor], view):
                problem = f"peek reads {view} as it is when the launch starts, and no earlier step has written"
                advice = "For a value that this launch computes, use load"
                raise error("uninitialised", f"{problem} {'all of ' * bool(self._stores[tensor])}it. {advice}")
            self._complete.add(view)

    def _bytes_of(self, tensor: Tensor) -> np.ndarray:
        if tensor not in self._current:
            for number in self._feeding(tensor):
                read, written = _tensors(self.launches[number])
                if any(self._last_writer.get(each, -1) > number for each in read | written):
                    self._start_again()  # it was skipped, and a later one has overwritten what it needs
                    return self._bytes_of(tensor)
                del self._pending[number]
                self._last_writer |= dict.fromkeys(written, number)
                self.machine.run(self.launches[number])
            self._current.add(tensor)
        return self.machine.bytes_of(tensor)

    def _feeding(self, tensor: Tensor) -> list[int]:
        """The pending launches that a tensor's values depend on."""
        used, found = {tensor}, []
        for number in reversed(self._pending):
            read, written = _tensors(self.launches[number])
            if not used.isdisjoint(written):
                used |= read | written
                found.append(number)
        return found[::-1]

    def _start_again(self) -> None:
        del self.machine
        self._pending, self._last_writer, self._current = dict.fromkeys(range(len(self.launches))), {}, set()


def _tensors(launch: Launch) -> tuple[set[Tensor], set[Tensor]]:
    """Those in GM that it reads, and those that it writes."""
    read = {view.tensor for each in launch.instructions for view in each.reads if view.space == "gm"}
    return read, {view.tensor for each in launch.instructions for view in each.writes if view.space == "gm"}


def _stores(launch: Launch, tensor: Tensor) -> list[View]:
    stores = np.array([any(view.tensor is tensor for view in each.writes) for each in launch.instructions], bool)
    if not stores.any():
        return []
    streams = launch.streams.values()
    return [s.places[number] for s in streams for number in np.flatnonzero(stores[s.ids[launch.gm_positions(s)]])]


def _covers(places: list[View], view: View) -> bool:
    cells = Cells([view, *places])
    return set(cells.of[view]) <= {cell for place in places for cell in cells.of[place]}


def root_cause(earlier: list[Launch], launch: Launch, fault: NpusimError | None) -> NpusimError:
    """Why a launch that followed values stopped with `fault`, or hangs. A race or an unwritten value comes first."""
    from npusim.checks import check

    for each in filter(hangs, earlier):
        return _deadlock(each)
    if hangs(launch) and (fault is None or fault.diagnostics[0].kind == "deadlock"):
        fault = _deadlock(launch)
    assert fault
    found = check(Program([], [*earlier, until_it_hangs(launch)]))
    causes = [each for each in found if each.severity == "error" and each.kind in ("race", "uninitialised")]
    return ProgramError(*causes, *fault.diagnostics) if causes else fault


def _deadlock(launch: Launch) -> NpusimError:
    try:
        simulate(Program([], [launch]))
    except NpusimError as deadlock:
        return deadlock
    raise AssertionError("the schedule hangs, but the timing does not")
