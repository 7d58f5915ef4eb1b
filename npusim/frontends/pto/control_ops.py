"""Loops, branches, calls and sections, and the flags and barriers that order pipes."""

from typing import Any

from npusim.errors import counted, error
from npusim.frontends.pto.interpreter import Interpreter
from npusim.frontends.pto.module import Side
from npusim.frontends.pto.syntax import Op, walk
from npusim.frontends.pto.table import lowers
from npusim.frontends.pto.types import Pointer, Tile, Window
from npusim.isa.instruction import PIPES, PIPES_OF
from npusim.lang.scalars import Scalar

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
_SCOPES = ("all", "pair", "group")
"""By `ffts_mode`. The last is the default."""
_AMONG = {"mix": None, "aic_only": "cube", "aiv_only": "vector"}


def _regions(op: Op, *counts: int) -> list[list[Op]]:
    if len(op.regions) not in counts:
        raise error("input", f"{op.name} needs {' or '.join(map(str, counts))} bodies in braces")
    return op.regions


@lowers("scf.yield", "scf.condition", "yield", "func.return")
def terminator(run: Interpreter, op: Op) -> list[Any]:
    return run.get(op.operands)


@lowers("scf.for", keywords=("to", "step", "iter_args"))
def counted_loop(run: Interpreter, op: Op) -> list[Any]:
    (body,) = _regions(op, 1)
    (start,) = run.integers(op, op.operands[1:], 1, "start")
    (stop,), (step,) = run.clause(op, "to", 1), run.clause(op, "step", 1)
    if step <= 0:
        raise error("bounds", f"the step of a loop must be positive, not {step}")
    pairs = op.clauses.get("iter_args", [])
    names, carried = [op.operands[0], *pairs[::2]], run.get(pairs[1::2])
    for counter in range(start, stop, step):
        run.bind(names, [counter, *carried])
        carried = run.region(body)
    return carried


@lowers("scf.while", keywords=("do",))
def open_loop(run: Interpreter, op: Op) -> list[Any]:
    test, body = _regions(op, 2)
    if not test or test[-1].name != "scf.condition":
        raise error("input", "the first body of scf.while must end with scf.condition")
    carried = run.get(op.operands[1::2])
    while True:
        followed = run.followed
        run.bind(op.operands[::2], carried)
        passed = run.region(test)[1:]
        if not run.integers(test[-1], test[-1].operands[:1], 1, "condition")[0]:
            return passed
        before, carried = carried, run.region(body, passed)
        unchanged = run.followed == followed and _state(carried) == _state(before)
        if unchanged and not any(each.name == "pto.set_validshape" for each in walk([op])):
            raise error("deadlock", "this loop never ends: nothing that its condition depends on changes", op.site)


def _state(values: list[Any]) -> list[Any]:
    """What control flow can see of some values."""
    return [(v.rows, v.columns) if isinstance(v, Tile) else None if isinstance(v, Scalar) else v for v in values]


@lowers("scf.if", keywords=("else",))
def branch(run: Interpreter, op: Op) -> list[Any]:
    (condition,) = run.integers(op, op.operands, 1, "condition")
    return run.region([*_regions(op, 1, 2), []][0 if condition else 1])


@lowers("cf.br", "cf.cond_br")
def jump(run: Interpreter, op: Op) -> int:
    """Which of its successors comes next."""
    ways = 1 if op.name == "cf.br" else 2
    if len(op.successors) != ways:
        raise error("input", f"{op.name} needs {counted(ways, 'label')}")
    return int(not all(run.integers(op, op.operands, ways - 1, "condition")))


@lowers("scf.execute_region", "fusion_region")
def block(run: Interpreter, op: Op) -> list[Any]:
    return run.region(_regions(op, 1)[0])


@lowers("pto.section.cube", "pto.section.vector")
def section(run: Interpreter, op: Op) -> None:
    side: Side = "cube" if op.name.endswith("cube") else "vector"
    if run.runs(side):
        outer, run.side = run.side, side
        run.region(_regions(op, 1)[0])
        run.side = outer


@lowers("func.call")
def call(run: Interpreter, op: Op) -> list[Any]:
    function = run.setup.module.callee(op)
    if run.runs(function.side):
        return run.call(function, run.get(op.operands))
    return [None] * len(op.results)


def _belongs_elsewhere(run: Interpreter, *pipes: str) -> bool:
    """Outside any section of a mixed kernel, a core leaves the other kind's pipes to the other kind."""
    if run.side or run.core.chip.coupled or len(run.setup.analysis.sides) < 2:
        return False
    kinds = {kind for kind in ("cube", "vector") if {*PIPES_OF[kind], "all"}.issuperset(pipes)}
    return kinds == {"vector" if run.core.has_cube else "cube"}


@lowers(
    "set_flag", "wait_flag", "record_event", "wait_event", "set_flag_dyn", "wait_flag_dyn", keywords=(*_PIPES, *_IDS)
)
def flag(run: Interpreter, op: Op) -> None:
    ids = [_IDS.get(word, -1) for word in op.words[2:]] + run.integers(op, op.operands, len(op.operands), "id")
    if [word in _PIPES for word in op.words] not in ([True, True], [True, True, False]) or len(ids) != 1:
        raise error("input", f"{op.name} needs a source pipe, a target pipe and an event id")
    source, target = _PIPES[op.words[0]], _PIPES[op.words[1]]
    if not _belongs_elsewhere(run, source, target):
        (run.core.wait_flag if "wait" in op.name else run.core.set_flag)(source, target, ids[0])
        run.executed[op.site, op.name] += 1


@lowers("barrier", "barrier_sync", keywords=_PIPES)
def barrier(run: Interpreter, op: Op) -> None:
    if len(op.words) != 1 or op.words[0] not in _PIPES:
        raise error("input", f"{op.name} needs one pipe, such as <PIPE_V> or <PIPE_ALL>")
    if not _belongs_elsewhere(run, _PIPES[op.words[0]]):
        run.core.barrier(_PIPES[op.words[0]])
        run.executed[op.site, op.name] += 1


@lowers("pto.fence.barrier_all", keywords=("gm", "all", "local_memory"))
def fence(run: Interpreter, op: Op) -> None:
    run.core.fence()
    run.executed[op.site, op.name] += 1


@lowers("set_ffts")
def set_signal_base(run: Interpreter, op: Op, base: Pointer | Window) -> None:
    """It tells a core where the counters between cores lie, which a simulated core knows."""


@lowers("pto.sync.set", "pto.sync.wait", keywords=_PIPES, ffts_mode=tuple(range(len(_SCOPES))))
def cross_core_flag(run: Interpreter, op: Op, number: int) -> None:
    if len(op.words) != 1 or op.words[0] not in _PIPES:
        raise error("input", f"{op.name} needs one pipe, such as <PIPE_MTE3>, and an id")
    pipe, waits = _PIPES[op.words[0]], op.name.endswith("wait")
    # A wait need not say who signals.
    mode = op.attributes.get("ffts_mode", run.setup.analysis.signal_modes.get(number, -1) if waits else -1)
    if not _belongs_elsewhere(run, pipe):
        (run.core.wait if waits else run.core.signal)(number, pipe, _SCOPES[mode])


@lowers("syncall", mode=("hard",), core_type=tuple(_AMONG))
def sync_all(run: Interpreter, op: Op) -> None:
    core, among = run.core, _AMONG[op.attributes.get("core_type", "mix")]
    at_once = core.groups if core.has_cube or run.setup.subblocks > 1 else core.count
    if run.setup.blocks > at_once:
        raise error("deadlock", f"{op.name} waits for all {run.setup.blocks} blocks, but only {at_once} run at a time")
    if run.runs(among):  # type: ignore[arg-type]
        core.sync_all(among)
        run.executed[op.site, op.name] += 1
