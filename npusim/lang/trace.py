"""Run a kernel's body once for each core, and collect a launch."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

from npusim.errors import NpusimError, error, located
from npusim.hardware.model import Hardware
from npusim.isa.program import CoreId, Launch, SyncRules
from npusim.lang.autosync import add_compiler_sync, synchronise
from npusim.lang.budget import MAX_INSTRUCTIONS, Amount, Budget
from npusim.lang.buffers import PaddingOverflow, TensorPool
from npusim.lang.builder import Builder, LaunchState
from npusim.lang.core import Core
from npusim.lang.repeats import Repeats
from npusim.lang.source import innermost_site
from npusim.lang.steering import LaunchMemory

_USUAL = SyncRules()
_CHECKED_PAST_LIMIT = 200_000
"""How many instructions are searched for the cause, when a launch that follows values passes a limit."""


def launch_cores(hardware: Hardware, units: str, count: int | None = None) -> list[CoreId]:
    """The cores of a launch. `count` is of vector cores for `vector` units, and otherwise of cube cores."""
    kind = "core" if hardware.coupled else "vector" if units == "vector" else "cube"
    most = hardware.vector_cores if kind == "vector" else hardware.cube_cores
    if count is not None and not 1 <= count <= most:
        name = "cores" if kind == "core" else f"{kind} cores"
        raise error("input", f"cannot launch on {count} {name}: {hardware.name} has {most}")
    cores = [CoreId(kind, index) for index in range(count or most)]
    if units == "mixed":
        cores += [CoreId("vector", index) for index in range(len(cores) * hardware.vector_cores_per_cube)]
    return cores


@dataclass
class Tracer:
    """Traces a run's launches within one budget. `progress` is told of each core, and `printer` of each print."""

    hardware: Hardware
    memory: LaunchMemory | None = None
    budget: Budget = field(default_factory=Budget)
    progress: Callable[[int], None] | None = None
    printer: Callable[[str], None] | None = None

    def launch(
        self,
        name: str,
        body: Callable[[Core], None],
        cores: list[CoreId],
        sync: str | None = None,
        rules: SyncRules = _USUAL,
    ) -> Launch:
        """Without `sync`, a launch that has flags runs as written, and any other is synchronised automatically."""
        start = partial(LaunchState, name, self.hardware, cores, sync, self.budget, self.memory, bool(self.printer))
        try:
            self.latest = state = start(TensorPool(spread=True))
            try:
                self._trace(state, body)
            except PaddingOverflow:
                self.latest = state = start(TensorPool(spread=False))
                self._trace(state, body)
        finally:
            if self.printer:
                for core in cores:
                    for text in state.printed.get(core, ()):
                        self.printer(text)
        launch = _synchronised(state, replace(state.as_launch(), rules=rules))
        self.budget.spend(state.size(launch.instruction_count))
        return launch

    def unfinished(self, rules: SyncRules = _USUAL) -> Launch | None:
        """What the latest launch had emitted when it failed, if values can be to blame."""
        state = self.latest
        if state.steering.polled or not (state.steering.values or state.peeked):
            return None
        most = _CHECKED_PAST_LIMIT // len(state.cores) if self.budget.exceeded else MAX_INSTRUCTIONS
        lengths = {core: min(len(stream), most) * bool(state.steering.values) for core, stream in state.streams.items()}
        return _synchronised(state, replace(state.as_launch().cut(lengths), rules=rules))

    def count_again(self, launch: Launch) -> None:
        """Spend what a launch takes that was copied, not traced."""
        places = {place for stream in launch.streams.values() for place in stream.places}
        self.budget.spend(Amount(launch.instruction_count, int(launch.touches_gm.sum()), len(places)))
        if self.progress:
            self.progress(len(launch.streams))

    def _trace(self, state: LaunchState, body: Callable[[Core], None]) -> None:
        shared: dict[tuple[object, ...], array[int]] = {}
        lengths: list[int] = []
        faults: list[Exception] = []
        steering, repeats = state.steering, Repeats(trusting=self.memory is None or self.memory.sparing)

        def trace_core(identity: CoreId) -> None:
            builder = Builder(state, identity)
            try:
                body(core := Core(builder, repeats))
                builder.require_fit()
            except NpusimError as fault:
                site = builder.origin.site if builder.origin else innermost_site(fault)
                raise located(fault, site) from None
            stream = builder.stream
            stream.ops = shared.setdefault((stream.ops.tobytes(), *stream.elements), stream.ops)
            builder.count()
            lengths.append(len(stream))
            if len(lengths) == 2 and core.count > 2:
                builder.project(min(lengths) * (core.count - 1))
            if self.progress:
                self.progress(1)

        def trace_or_note(identity: CoreId) -> None:
            """A value that leads one core astray may be raced on by another, so the others are traced too."""
            try:
                trace_core(identity)
            except Exception as fault:
                restarts = isinstance(fault, PaddingOverflow) and not faults
                if restarts or not steering.sites or steering.polled or isinstance(fault, MemoryError):
                    raise
                if not faults and self.budget.exceeded:
                    self.budget.allow(_CHECKED_PAST_LIMIT, state.size(state.traced)._replace(work=steering.work))
                faults.append(fault)

        try:
            steering.trace([partial(trace_or_note, core) for core in state.cores], lambda: state.auto_sync)
        except NpusimError as fault:
            faults.append(fault)
        if faults:
            raise faults[0]


def _synchronised(state: LaunchState, launch: Launch) -> Launch:
    if not state.auto_sync:
        if launch.rules.compiler_sync:
            return replace(launch, streams=add_compiler_sync(launch.hardware, launch.instructions, launch.streams))
        return launch
    return replace(
        launch, streams=synchronise(launch.hardware, launch.instructions, launch.streams, launch.rules.cleans_cache)
    )
