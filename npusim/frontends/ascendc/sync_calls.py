"""Queues, flags and barriers; printing; and the faults that a kernel's process finds itself."""

import re
import signal
from collections import Counter
from typing import Any

from npusim.errors import Kind, Site, counted, error
from npusim.frontends.ascendc.compiler import line_of_code
from npusim.frontends.ascendc.kernel import ALL_LANES, IDLE_SECONDS, SPACES, Kernel, element_type
from npusim.frontends.ascendc.table import Operand, call, lacks
from npusim.isa.instruction import PIPES_OF
from npusim.isa.sync import has_flags

PIPES = ("s", "v", "m", "mte1", "mte2", "mte3", "all", "fix")
_SCOPES = ("all", "pair", "group")
_SIGNALS = {signal.SIGFPE: "divides an integer by zero", signal.SIGSEGV: "uses a bad pointer, or overflows its stack"}
_FAULTS: dict[str, tuple[Kind, str]] = {
    "no free buffer": (
        "deadlock",
        "AllocTensor waits for ever: no buffer of '{0}' is free, and it has {1}. "
        "Call FreeTensor on a tensor that it gave, or give it more buffers in InitBuffer",
    ),
    "queue is empty": (
        "race",
        "DeQue finds '{0}' empty, so it waits for nothing and gives a stale tensor. Call EnQue before it",
    ),
    "queue is full": (
        "race",
        "EnQue overwrites an entry of '{0}', whose depth is {1}, so its tensor is never waited for. "
        "Call DeQue first, or give the queue a greater depth",
    ),
    "freed twice": (
        "flag",
        "FreeTensor frees a buffer of '{0}' that is free already. Call it once for each AllocTensor",
    ),
    "foreign tensor": ("flag", "{0} is given a tensor that no queue gave. Take it from AllocTensor or DeQue"),
    "no buffers": ("bounds", "{0} is called on a queue that has no buffers. Call InitBuffer on it first"),
    "no ids": (
        "flag",
        "all 8 event ids of {0} are taken. Each EnQue and FreeTensor holds one until its tensor is used",
    ),
    "too many buffers": ("capacity", "a TPipe has at most {0} buffers in all"),
    "pool is full": ("capacity", "a TBufPool overflows: {0:,} B needed, {1:,} B available"),
    "index": ("bounds", "the index {0} is out of bounds for a C++ array, {1}"),
    "assert": ("bounds", "the assertion fails: {0}"),
    "endless": (
        "input",
        "one block makes more than {0:,} calls, so this loop may never end. If it does, raise limits.instructions",
    ),
    "spins": ("deadlock", f"the kernel computes for {IDLE_SECONDS} seconds and calls nothing: this loop may never end"),
    "rereads": ("deadlock", "the kernel reads one element {0:,} times and does nothing else: this loop may never end"),
    "crash": ("bounds", "the kernel crashes: it {0}"),
    "memory": (
        "input",
        "the kernel's process cannot reserve its addresses. Lift the limit on virtual memory (ulimit -v)",
    ),
}


_DOUBTS: dict[str, tuple[Kind, str]] = {
    "freed": (
        "race",
        "a tensor of '{0}' is used after FreeTensor, so AllocTensor can give its bytes to another. Free it later",
    ),
    "second pipe": (
        "flag",
        "another TPipe is still open, and both give out the same bytes and event ids. Share one, or Destroy it first",
    ),
}
"""What may be meant, and often works."""


@call("fault", "...")
def fault(kernel: Kernel, *details: Any) -> None:
    [name], site = kernel.templates, kernel.site
    kind, message = (_FAULTS | _DOUBTS)[name]
    words = [re.sub(r"(_\d+)+$", "", each.tensor.name) if isinstance(each, Operand) else each for each in details]
    if name == "no ids":
        words = ["_".join(_pipes(details[0])).upper()]
    if name in ("spins", "crash"):
        words = [_SIGNALS.get(details[0], "runs off the end of a function, or into a trap")]
        if found := line_of_code(kernel.program.path, details[1]):
            site = Site(kernel.program.files[found[0]], found[1])
        message += f" (at or after this line, on {kernel.builder.core})"
    if name not in _DOUBTS:
        raise error(kind, message.format(*words), site)
    kernel.note(kind, message.format(*words))


@call("Trap trap")
def trap(kernel: Kernel) -> None:
    raise error("bounds", f"the kernel calls Trap on {kernel.builder.core}")


@call("end", live=True)
@call("DataSyncBarrier dsb DataCachePreload ICachePreLoad Nop", "...")
@call("SetNextTaskStart WaitPreTaskEnd SetSyncBaseAddr set_ffts_base_addr AscendCTimeStamp PrintTimeStamp", "...")
@call("MetricsProfStart MetricsProfStop SetMMLayoutTransform SetMMRowMajor SetMMColumnMajor SetHF32TransMode", "...")
@call("InitDetermineComputeWorkspace", "G L")
def nothing(kernel: Kernel, *args: Any) -> None:
    """These change neither values nor order in the model."""


@call("DataCacheCleanAndInvalid dcci", "any n? n?")
def clean_cache(kernel: Kernel, line: Any, whole: int | None, _: int | None) -> None:
    if kernel.switches(whole)[0]:
        kernel.core.clean_cache()
    elif isinstance(line, Operand) and line.space == "gm" and line.offset in range(line.tensor.nbytes):
        kernel.core.clean_cache(line.of("uint8").view((), ()))


@call("GetSystemCycle", live=True)
def system_cycle(kernel: Kernel) -> int:
    """Time is worked out only after the trace, so this counts instructions."""
    return len(kernel.builder)


@call("InitSocState")
def reset_registers(kernel: Kernel) -> None:
    kernel.set(counts=False, mask=ALL_LANES, atomic=None)


@call("TPipe")
def open_pipe(kernel: Kernel) -> None:
    reset_registers(kernel)
    kernel.set(**{f"{space} top": 0 for space in ("ub", "l1")})


@call("~TPipe")
def close_pipe(kernel: Kernel) -> None:
    kernel.core.barrier()


@call("InitBuffer", "L")
def init_buffer(kernel: Kernel, slot: Operand) -> None:
    reserve(kernel, SPACES.index(slot.space), slot.tensor.addr + slot.tensor.nbytes)


@call("InitBufPool", "n n")
def reserve(kernel: Kernel, space: int, end: int) -> None:
    if SPACES[space] in ("ub", "l1"):
        kernel.set(**{f"{SPACES[space]} top": max(end, kernel.top(SPACES[space]))})


@call("PopStackBuffer", "n", live=True)
def stack_end(kernel: Kernel, space: int) -> int:
    return getattr(kernel.core, SPACES[space]).size


def _pipes(event: int) -> tuple[str, str]:
    return PIPES[event // 8 % 8], PIPES[event % 8]


def _flag(kernel: Kernel, sets: bool, source: str, target: str, number: int) -> None:
    """A flag of the other kind of core does nothing, and neither does one that this kind lacks."""
    core = kernel.core
    if not {source, target} <= set(PIPES_OF[kernel.kind]):
        return
    if has_flags(core.chip, kernel.kind, source, target):
        (core.set_flag if sets else core.wait_flag)(source, target, number)
    elif not sets and source != "s":
        core.barrier(source if source == target else "all")


@call("queue_set queue_wait", "n n")
def queue_flag(kernel: Kernel, event: int, number: int) -> None:
    sets = kernel.word == "queue_set"
    kernel.begin(kernel.templates[0], kernel.site)
    kernel.core.scalar_work("queue")
    if number >= 0:
        _flag(kernel, sets, *_pipes(event), number)


@call("SetFlag WaitFlag", "i32")
def flag(kernel: Kernel, number: int) -> None:
    _flag(kernel, kernel.word == "SetFlag", *_pipes(kernel.templates[0]), number)


@call("set_flag wait_flag", "n n i32")
def flag_between(kernel: Kernel, source: int, target: int, number: int) -> None:
    _flag(kernel, kernel.word == "set_flag", PIPES[source], PIPES[target], number)


@call("PipeBarrier pipe_barrier", "n?")
def barrier(kernel: Kernel, number: int | None) -> None:
    pipe = PIPES[kernel.templates[0] if number is None else number]
    if pipe == "all" or pipe in PIPES_OF[kernel.kind][1:]:
        kernel.core.barrier(pipe)


@call("CrossCoreSetFlag NotifyEvent", "u16", live=True)
def cross_core_set(kernel: Kernel, number: int) -> None:
    mode, pipe = (2, *kernel.templates)[-2:]
    _signal(kernel, number, mode, pipe)


@call("ffts_cross_core_sync", "n u64", live=True)
def cross_core_message(kernel: Kernel, pipe: int, message: int) -> None:
    _signal(kernel, message >> 8 & 15, message >> 4 & 3, pipe)


def _signal(kernel: Kernel, number: int, mode: int, pipe: int) -> None:
    if mode >= len(_SCOPES):
        raise lacks(f"{kernel.word} in mode {mode}")
    if _SCOPES[mode] == "all":
        _require_all_at_once(kernel)
    kernel.signals[number, _SCOPES[mode]] += 1
    if PIPES[pipe] == "all":
        kernel.core.barrier()
    kernel.core.signal(number, None if PIPES[pipe] == "all" else PIPES[pipe], _SCOPES[mode])


@call("CrossCoreWaitFlag WaitEvent wait_flag_dev", "u16", live=True)
def cross_core_wait(kernel: Kernel, number: int) -> None:
    """The chip ignores a wait's mode. Modes 0 and 1 count this core's own signal too, which tells them from mode 2."""
    scope = next((each for each in _SCOPES[:2] if kernel.signals[number, each] > 0), "group")
    kernel.signals[number, scope] -= 1
    kernel.phase += 1
    kernel.core.wait(number, "s", scope)


def _require_all_at_once(kernel: Kernel) -> None:
    if kernel.shared.takes_turns:
        problem = f"{kernel.word} waits for ever: the blocks outnumber the cores, so some start only after others end"
        raise error("deadlock", f"{problem}. Lower 'cores'")


@call("SyncAll", live=True)
def sync_all(kernel: Kernel) -> None:
    _require_all_at_once(kernel)
    kernel.phase += 1
    [own_kind] = kernel.switches(True)
    if not (own_kind or kernel.shared.is_mixed):
        kernel.note("deadlock", "SyncAll<false> waits for both kinds of core, so it hangs in a launch on one kind")
    kernel.core.sync_all(kernel.kind if own_kind else None)


@call("SyncAll", "G L i32?", live=True)
def sync_through_memory(kernel: Kernel, counters: Operand, staging: Operand, cores: int | None) -> None:
    _require_all_at_once(kernel)
    if kernel.kind != "cube":
        count = cores or min(Counter(each.kind for each in kernel.shared.launch.cores).values())
        for each in (counters, staging):  # a block for each core
            each.flat(count * each.dtype.per_block)
        kernel.core.barrier()
        kernel.spoil(staging)
        kernel.core.sync_all("vector", range(cores) if cores else None)


@call("WaitPreBlock NotifyNextBlock", "G L", live=True)
def in_turn(kernel: Kernel, counters: Operand, staging: Operand) -> None:
    first = kernel.core.index - (kernel.word == "WaitPreBlock")
    if 0 <= first < kernel.core.count - 1:
        kernel.core.sync_all("vector", (first, first + 1))
    else:
        kernel.core.barrier()


@call("PRINTF", "any ...", live=True)
def printf(kernel: Kernel, text: str, *values: Any) -> None:
    rest = iter(values)

    def spell(found: re.Match[str]) -> str:
        if found[2] == "%":
            return "%"
        value = next(rest, None)
        if isinstance(value, Operand):
            return f"{value.tensor.name}+{value.offset}"
        if isinstance(value, str) or (isinstance(value, int | float) and found[2] != "s"):
            letter = "s" if isinstance(value, str) else {"p": "x", "u": "d"}.get(found[2], found[2])
            return f"%{found[1]}{'f' if isinstance(value, float) and letter in 'dioxXc' else letter}" % value
        return found[0]

    kernel.core.print(
        re.sub(r"%([-+ #0]*\d{0,3}(?:\.\d{1,3})?)[hlzjt]*([diuoxXfFeEgGcsp%])", spell, str(text)).rstrip("\n")
    )


@call("DumpTensor", "X u32 u32 any?", live=True)
def dump_tensor(kernel: Kernel, tensor: Operand, label: int, count: int, shape: Any) -> None:
    kernel.core.print(f"DumpTensor {label}, {counted(count, 'element')}:", tensor.flat(min(count, tensor.room)))


@call("asc_dump asc_dump_gm asc_dump_ubuf asc_dump_cbuf asc_dump_l1buf", "X u32 u32", live=True)
def dump_pointer(kernel: Kernel, start: Operand, label: int, count: int) -> None:
    dump_tensor(kernel, start.of(element_type(kernel.templates[0])) if kernel.templates else start, label, count, None)


@call("DumpAccChkPoint", "X u32 u32 u32", live=True)
def dump_part(kernel: Kernel, tensor: Operand, label: int, start: int, count: int) -> None:
    dump_tensor(kernel, tensor.past(start), label, count, None)
