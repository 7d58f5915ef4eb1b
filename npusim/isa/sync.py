"""Flags and barriers: all that orders one pipe, or one core, after another."""

from dataclasses import dataclass
from numbers import Integral
from typing import ClassVar

from npusim.errors import error, suggest
from npusim.hardware.model import Hardware
from npusim.isa.instruction import PIPES, PIPES_OF, CoreState, Cost, Instruction, lacking

SCOPES = ("group", "pair", "all", "mail")


def require_pipe(pipe: str, kind: str) -> None:
    if pipe not in PIPES:
        raise error("input", f"unknown pipe '{pipe}'. {suggest(pipe, PIPES)}")
    if pipe not in PIPES_OF[kind]:
        raise error("flag", f"a {kind} core has no {pipe.upper()} pipe; it has {', '.join(PIPES_OF[kind]).upper()}")


def has_flags(chip: Hardware, kind: str, source: str, target: str) -> bool:
    missing = chip.sync.missing_cube_pairs if kind == "cube" else []
    return source != target and (source, target) not in missing and (target, source) not in missing


def _scalar_can_signal(chip: Hardware, peer: int | None) -> bool:
    return chip.sync.scalar_signals == "any" or (chip.sync.scalar_signals == "peer" and peer is not None)


def _require_id(value: object, limit: int, chip: Hardware, what: str) -> None:
    if not isinstance(value, Integral) or not 0 <= int(value) < limit:
        raise error("flag", f"flag id {value!r} does not exist: {chip.name} has {limit} ids {what}, 0 to {limit - 1}")


class SyncInstruction(Instruction):
    """An instruction that orders others, and touches no memory."""

    is_sync: ClassVar[bool] = True
    reads = writes = ()

    def cost(self, chip: Hardware) -> Cost:
        return Cost(0)

    def execute(self, memory: CoreState) -> None:
        pass


@dataclass(eq=False, repr=False)
class Flag(SyncInstruction):
    """One bit for each (source, target, id)."""

    source: str
    target: str
    id: int

    @property
    def flag(self) -> tuple[str, str, int]:
        return self.source, self.target, self.id

    @property
    def label(self) -> str:
        return f"flag {self.source.upper()}->{self.target.upper()} id {self.id}"

    def bind(self, chip: Hardware, kind: str) -> None:
        require_pipe(self.source, kind)
        require_pipe(self.target, kind)
        if not has_flags(chip, kind, self.source, self.target):
            pair = f"{self.source.upper()} to {self.target.upper()}"
            raise error("flag", f"a {kind} core of {chip.name} has no flags from {pair}; use a barrier")
        _require_id(self.id, chip.sync.flag_ids, chip, "for each pair of pipes")
        self.pipe = self.source if isinstance(self, SetFlag) else self.target


class SetFlag(Flag):
    """Sets the bit once the source pipe's earlier work is complete. It holds up nothing."""

    op: ClassVar[str] = "set_flag"

    def cost(self, chip: Hardware) -> Cost:
        return Cost(0, chip.sync.flag_cycles)


class WaitFlag(Flag):
    """Holds the target pipe until the bit is set, and clears it."""

    op: ClassVar[str] = "wait_flag"


@dataclass(eq=False, repr=False)
class Barrier(SyncInstruction):
    """Holds a pipe until its earlier work is complete. `all` holds the Scalar unit until every pipe's is."""

    op: ClassVar[str] = "barrier"
    drains: str = "all"

    def arguments(self) -> dict[str, str]:
        return {"pipe": self.drains}

    def bind(self, chip: Hardware, kind: str) -> None:
        if self.drains == "s":
            raise error("flag", "the Scalar unit runs in order, and has no barrier of its own")
        if self.drains != "all":
            require_pipe(self.drains, kind)
            self.pipe = self.drains

    def cost(self, chip: Hardware) -> Cost:
        return Cost(chip.sync.barrier_cycles)


@dataclass(eq=False, repr=False)
class CrossFlag(SyncInstruction):
    """A counter in each receiving core, which goes up when every sender has signalled.

    `group` joins a cube core and its vector cores, or with `peer` just one of them; `pair` joins the vector cores
    of a group; `all` joins every core of the same kind. `mail` is `group` through a message in GM, which any chip
    can send to one `peer`.
    """

    id: int
    queue: str = "s"
    scope: str = "group"
    peer: int | None = None

    def arguments(self) -> dict[str, object]:
        return {{"queue": "pipe"}.get(name, name): value for name, value in super().arguments().items()}

    @property
    def label(self) -> str:
        return f"cross-core flag {self.id} (scope {self.scope})"

    def bind(self, chip: Hardware, kind: str) -> None:
        require_pipe(self.queue, kind)
        _require_id(self.id, chip.sync.cross_core_ids, chip, "between cores")
        if self.scope not in SCOPES:
            raise error("input", f"unknown scope '{self.scope}'. {suggest(self.scope, SCOPES)}")
        if self.peer is not None and self.scope != "mail" and not chip.sync.cross_core_peers:
            raise lacking(chip, "flag between a cube core and one vector core", lambda c: c.sync.cross_core_peers)
        if self.peer is not None and not chip.coupled and self.peer not in range(lanes := chip.vector_cores_per_cube):
            raise error("input", f"peer is one of a group's vector cores, 0 to {lanes - 1}, not {self.peer!r}")
        self.pipe = self.queue


class Signal(CrossFlag):
    """Reports to other cores once its pipe's earlier work is complete."""

    op: ClassVar[str] = "signal"

    @staticmethod
    def default_pipe(chip: Hardware, kind: str, peer: int | None) -> str:
        """S where it can signal, and otherwise the pipe that stores this core's results."""
        return "s" if _scalar_can_signal(chip, peer) else "fix" if kind == "cube" else "mte3"

    def bind(self, chip: Hardware, kind: str) -> None:
        super().bind(chip, kind)
        if self.pipe == "s" and not _scalar_can_signal(chip, self.peer):
            but = ", except to one peer" * (chip.sync.scalar_signals == "peer")
            advice = f"Name the pipe whose work it follows, such as {self.default_pipe(chip, kind, None).upper()}"
            raise error("flag", f"the pipe S of {chip.name} cannot signal other cores{but}. {advice}")

    def cost(self, chip: Hardware) -> Cost:
        return Cost(0, chip.sync.cross_core_cycles)


class Wait(CrossFlag):
    """Holds its pipe, or on some chips all issue, until the counter is above zero, and lowers it."""

    op: ClassVar[str] = "wait"

    def bind(self, chip: Hardware, kind: str) -> None:
        super().bind(chip, kind)
        if chip.sync.cross_core_wait == "scalar":
            self.pipe = "s"


@dataclass(eq=False, repr=False)
class SyncAll(SyncInstruction):
    """Drains the core, then holds it until the others have done the same.

    Every launched core takes part, or those of the kind `among`, or those of this core's kind listed in `cores`.
    """

    op: ClassVar[str] = "sync_all"
    among: str | None = None
    cores: tuple[int, ...] | None = None

    label = "barrier between cores"

    def bind(self, chip: Hardware, kind: str) -> None:
        if self.among not in (None, "cube", "vector"):
            raise error("input", f"a barrier is among 'cube' or 'vector' cores, not {self.among!r}")

    @staticmethod
    def cycles(chip: Hardware, members: int) -> float:
        """From the last arrival to the release."""
        if chip.sync.all_core_barrier == "tree":
            return chip.sync.tree_level_cycles * (members - 1).bit_length()
        return chip.sync.centralised_core_cycles * members


def drains_core(instruction: Instruction) -> bool:
    return isinstance(instruction, SyncAll) or (isinstance(instruction, Barrier) and instruction.drains == "all")
