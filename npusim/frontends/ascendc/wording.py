"""The checks and the advice speak of flags, barriers and tensors. Here they are given Ascend C's names."""

import re
from collections.abc import Callable

_ABOUT_CPP = re.compile(r"\.(cpp|cc|asc|h|hpp):\d")
_QUEUE_EVENTS = ("MTE2_V", "V_MTE3", "MTE2_MTE1", "MTE1_M", "M_FIX")
_BUFFER = r"(?:a second copy of|(\d+) more stages to the ring) '(\w+)' (\(\S+\))"


def _add_flags(found: re.Match[str]) -> str:
    event = f"{found[2]}_{found[3]}"
    calls = "EnQue and DeQue" if event in _QUEUE_EVENTS else "FreeTensor and AllocTensor"
    by_queue = f", or let a queue's {calls} do so" * (
        event in _QUEUE_EVENTS or f"{found[3]}_{found[2]}" in _QUEUE_EVENTS
    )
    return f"{found[1]} SetFlag<HardEvent::{event}> {found[4]} WaitFlag {found[5]}{by_queue}"


def _more_buffers(found: re.Match[str]) -> str:
    parts = re.findall(_BUFFER, found[1])
    return "give " + ", and ".join(
        f"`{name}` {2 * int(count) if count else 'two'} buffers {site}" for count, name, site in parts
    )


_PHRASES: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    (rf"add ((?:{_BUFFER}(?:, and )?)+), to use in turn", _more_buffers),
    (r"(takes the EnQue at [^\n]*Add) wait_flag\([^)]*\)", r"\1 DeQue"),
    (r"(?s)(  EnQue  .*Add a last) wait_flag", r"\1 DeQue"),
    (r"([Aa]dd) set_flag\((\w+), (\w+)\) (after \S+(?: \d+)? and) wait_flag (before \S+(?: \d+)?(?<!\.))", _add_flags),
    (r"\b(set|wait)_flag\((\w+), (\w+), (\d)\)", lambda m: f"{m[1].title()}Flag<HardEvent::{m[2]}_{m[3]}>({m[4]})"),
    (r"(?<=[a-z] )(set|wait)_flag\b", lambda m: f"{m[1].title()}Flag"),
    (r"\bbarrier\((\w+)\)", r"PipeBarrier<PIPE_\1>()"),
    (r"\bclean_cache\(\)", "DataCacheCleanAndInvalid"),
    (r"\bAdd sync_all\b", "Add SyncAll"),
    (r"Add a signal (after .* and) a wait", r"Add CrossCoreSetFlag \1 CrossCoreWaitFlag"),
    (r"Give that copy a pad value", "Set isPad and rightPadding"),
]


def reword(text: str) -> str:
    for pattern, replacement in _PHRASES if _ABOUT_CPP.search(text) else ():
        text = re.sub(pattern, replacement, text)
    return text
