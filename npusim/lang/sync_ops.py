"""The kernel language: flags and barriers."""

from collections.abc import Iterable

from npusim.errors import error
from npusim.hardware.model import Hardware
from npusim.isa.instruction import Instruction
from npusim.isa.sync import Barrier, SetFlag, Signal, SyncAll, Wait, WaitFlag
from npusim.lang.emitter import Emitter, single


def _name(value: object) -> str:
    return str(value).strip().lower()


def _lower_flag(chip: Hardware, kind: type[Instruction], source: str, target: str, id: int) -> list[Instruction]:
    return single(chip, kind, _name(source), _name(target), id)


class SyncOps(Emitter):
    """Order between pipes and between cores. Automatic sync places the flags within a core, and drops yours."""

    def set_flag(self, source: str, target: str, id: int) -> None:
        """Set a flag once the work issued so far to the pipe `source` is complete."""
        self._emit((_lower_flag, SetFlag, source, target, id))

    def wait_flag(self, source: str, target: str, id: int) -> None:
        """Hold the pipe `target` until the flag is set, and clear it."""
        self._emit((_lower_flag, WaitFlag, source, target, id))

    def barrier(self, pipe: str = "all") -> None:
        """Let a pipe, or all of this core's, complete its earlier work before it starts any later."""
        self._emit((single, Barrier, _name(pipe)))

    def fence(self) -> None:
        """The memory barrier: this core's earlier GM accesses complete before its later ones, and its later signals.

        Several pipes reach GM, and only the barrier for all pipes orders them on every core, so that is what it emits.
        """
        self._emit((single, Barrier, "all"))

    def signal(self, id: int, pipe: str = "s", scope: str = "group", peer: int | None = None) -> None:
        """Raise other cores' counter `id` once the work issued so far to `pipe` is complete.

        Scope `group` goes between a cube core and its vector cores: one signal releases both, and the cube core needs
        one from each, or from `peer` alone. `pair` joins the vector cores of a group, and `all` the cores of one kind.
        """
        self._emit((single, Signal, id, _name(pipe), _name(scope), peer))

    def wait(self, id: int, pipe: str = "s", scope: str = "group", peer: int | None = None) -> None:
        """Hold `pipe` until the counter `id` is above zero, and lower it. Some chips hold all issue instead."""
        self._emit((single, Wait, id, _name(pipe), _name(scope), peer))

    def sync_all(self, among: str | None = None, cores: Iterable[int] | None = None) -> None:
        """Complete all earlier work, then wait for the other cores to do so.

        Every launched core takes part, or only the `cube` or `vector` cores, or the listed `cores` of this one's kind.
        """
        among = among and _name(among)
        members = None if cores is None else tuple(sorted(set(map(int, cores))))
        left_out = among in ("cube", "vector") and self._id.kind not in (among, "core")
        if left_out or (members is not None and self._id.index not in members):
            raise error("flag", f"{self._id} reaches a barrier that it takes no part in")
        self._emit((single, SyncAll, among, members))
