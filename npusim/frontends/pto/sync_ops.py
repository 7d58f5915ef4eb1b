"""Flags, events and barriers, as the file places them."""

from npusim.errors import error
from npusim.frontends.pto.interpreter import Interpreter
from npusim.frontends.pto.syntax import Op
from npusim.frontends.pto.table import lowers
from npusim.isa.instruction import PIPES, PIPES_OF

_PIPES = {f"PIPE_{pipe.upper()}": pipe for pipe in (*PIPES, "all")} | {
    "TLOAD": "mte2",
    "TSTORE_VEC": "mte3",
    "TSTORE_ACC": "fix",
    "TMOV_M2L": "mte1",
    "TMOV_M2B": "mte1",
    "TMOV_M2S": "fix",
    "TMOV_M2V": "v",
    "TMOV_V2M": "fix",
    "TMATMUL": "m",
    "TVEC": "v",
    "TVECWAIT_EVENT": "v",
}
"""A pipe is named outright, or by a class of op that runs on it."""
_IDS = {f"EVENT_ID{number}": number for number in range(8)}
_AMONG = {"mix": None, "aic_only": "cube", "aiv_only": "vector"}


def _belongs_elsewhere(run: Interpreter, *pipes: str) -> bool:
    """Outside any section of a mixed kernel, a core leaves the other kind's pipes to the other kind."""
    if run.side or run.core.chip.coupled or len(run.setup.survey.sides) < 2:
        return False
    return not {*PIPES_OF["cube" if run.core.has_cube else "vector"], "all"}.issuperset(pipes)


@lowers("set_flag", "wait_flag", "record_event", "wait_event", keywords=(*_PIPES, *_IDS))
def flag(run: Interpreter, op: Op) -> None:
    if [word in _PIPES for word in op.words] != [True, True, False] or op.words[2] not in _IDS:
        raise error("input", f"{op.name} needs a source pipe, a target pipe and an event id")
    source, target = _PIPES[op.words[0]], _PIPES[op.words[1]]
    if not _belongs_elsewhere(run, source, target):
        (run.core.wait_flag if "wait" in op.name else run.core.set_flag)(source, target, _IDS[op.words[2]])
        run.executed[op] += 1


@lowers("barrier", "barrier_sync", keywords=_PIPES)
def barrier(run: Interpreter, op: Op) -> None:
    if len(op.words) != 1 or op.words[0] not in _PIPES:
        raise error("input", f"{op.name} needs one pipe, such as <PIPE_V> or <PIPE_ALL>")
    if not _belongs_elsewhere(run, _PIPES[op.words[0]]):
        run.core.barrier(_PIPES[op.words[0]])
        run.executed[op] += 1


@lowers("syncall", mode=("hard",), core_type=tuple(_AMONG))
def sync_all(run: Interpreter, op: Op) -> None:
    core, among = run.core, _AMONG[op.attributes.get("core_type", "mix")]
    at_once = core.groups if core.has_cube or run.setup.subblocks > 1 else core.count
    if run.setup.blocks > at_once:
        raise error("deadlock", f"{op.name} waits for all {run.setup.blocks} blocks, but only {at_once} run at a time")
    if run.runs(among):  # type: ignore[arg-type]
        core.sync_all(among)
        run.executed[op] += 1
