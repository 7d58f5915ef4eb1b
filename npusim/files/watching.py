"""Which files a piece of Python reads. A kernel is any Python, so only watching it tells what it depends on."""

import builtins
import io
import os
import sys
import sysconfig
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

_PACKAGE = Path(__file__).parents[1]
_LIBRARIES = (*(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")), f"{_PACKAGE}{os.sep}")
_task = threading.local()
_open = open
_watchers: dict[object, list[Path]] = {}

Stamps = dict[str, list[int] | None]
"""The size and time of change of files, by path. None for one that is missing."""


def stamp(path: str | Path) -> list[int] | None:
    with suppress(OSError, ValueError):
        return [(found := os.stat(path)).st_size, found.st_mtime_ns]
    return None


@contextmanager
def watch_reads() -> Iterator[Stamps]:
    """Gather the users' files that this thread reads, and their modules that are loaded already.

    Python cannot remove an audit hook, and one slows tracing, so this is only for a process of npusim's own.
    """
    _add_hook()
    _task.stamps = stamps = Stamps()
    for module in list(sys.modules.values()):
        _note(getattr(module, "__dict__", {}).get("__file__"))
    try:
        yield stamps
    finally:
        del _task.stamps


@cache
def _add_hook() -> None:
    def on_event(event: str, args: tuple[Any, ...]) -> None:
        if event == "open" and not args[2] & (os.O_WRONLY | os.O_RDWR):
            _note(args[0])
        elif event == "exec":
            _note(getattr(args[0], "co_filename", None))

    sys.addaudithook(on_event)


def _note(path: object) -> None:
    if hasattr(_task, "stamps") and isinstance(path, str | Path):
        name = str(path)
        is_ours = name.startswith((*_LIBRARIES, "<", "/proc/", "/sys/", "/dev/")) or name.endswith(".pyc")
        if not (is_ours or os.path.isdir(name)):  # a temporary folder is opened to remove it
            _task.stamps.setdefault(real := os.path.realpath(name), stamp(real))


@contextmanager
def watch_arrays(opened: list[Path]) -> Iterator[None]:
    """Add the `.npy` files that are opened meanwhile. It wraps `open`, and so leaves nothing in a user's process."""
    _watchers[token := object()] = opened
    if builtins.open is _open:
        builtins.open = io.open = _open_and_note
    try:
        yield
    finally:
        del _watchers[token]
        if not _watchers and builtins.open is _open_and_note:
            builtins.open = io.open = _open


def _open_and_note(file: Any, *args: Any, **options: Any) -> Any:
    if isinstance(file, str | Path) and str(file).endswith(".npy"):
        for opened in list(_watchers.values()):
            opened += {Path(file).absolute()}.difference(opened)
    return _open(file, *args, **options)
