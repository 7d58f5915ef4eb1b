"""What commands put out. stdout is kept for the answer, and progress and a kernel's own prints go to stderr."""

import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from npusim.errors import NpusimError, error
from npusim.version import __version__

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PICTURE_TYPES = (".png", ".svg", ".pdf")
QUIET_SECONDS = 1.0
"""Work that ends sooner than this shows no progress."""
_UNFINISHED_RUN: dict[str, Any] = {
    "format_version": 1,
    "version": __version__,
    **dict.fromkeys(("cycles", "time_us", "instructions", "pipeline_efficiency", "check")),
    "checked": {"hazards": False, "outputs": [], "unchecked": [], "random_inputs": []},
    "pipes": {},
}


class JsonReply:
    """What `--json` prints. A command calls `args.reply(mapping)`, and the last call stands."""

    text = "{}"

    def __call__(self, answer: Mapping[str, Any]) -> None:
        import json

        from npusim.files.writing import plain

        self.text = json.dumps(plain(answer, strict=True), indent=2)


def failure_json(failure: NpusimError, of_run: bool) -> dict[str, Any]:
    """The answer of a command that could not finish. A run keeps the keys that scripts expect of it."""
    return {**(_UNFINISHED_RUN if of_run else {}), "diagnostics": [asdict(found) for found in failure.diagnostics]}


def as_error(cause: BaseException) -> NpusimError:
    """Any exception as a message for the user."""
    if isinstance(cause, NpusimError):
        return cause
    if os.environ.get("NPUSIM_DEBUG"):
        raise cause
    if isinstance(cause, KeyboardInterrupt):
        return error("input", "interrupted")
    if isinstance(cause, MemoryError):
        return error("input", "this computer ran out of memory. Try --timing-only, or a smaller problem")
    if isinstance(cause, OSError):
        return error("input", str(cause) if cause.filename else f"input or output failed: {cause.strerror or cause}")
    fault = f"{type(cause).__name__}: {cause}"
    return error("input", f"npusim itself failed ({fault}). Set NPUSIM_DEBUG=1 to see where, and please report it")


@contextmanager
def also_raising(failure: NpusimError) -> Iterator[None]:
    """Raise `failure` after a block that saves it, together with whatever kept that block from doing so."""
    try:
        yield
    except NpusimError as unsaved:
        raise type(failure)(*failure.diagnostics, *unsaved.diagnostics) from None
    raise failure


def save_picture(figure: "Figure", path: Path, named: bool = True) -> None:
    from npusim.files.writing import atomic_write
    from npusim.report.pictures import render

    with atomic_write(path, "wb", named) as file:
        file.write(render(figure, path.suffix[1:].lower()))


@contextmanager
def prints_to_stderr() -> Iterator[None]:
    """Send to stderr whatever is printed meanwhile, by Python, a C library or a child process."""
    stdout = sys.stdout
    stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


@contextmanager
def progress_bar() -> Iterator[Callable[[str, int, int | None], None] | None]:
    """A `progress(stage, done, total)` that draws on stderr, or None if that is no terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    started = time.monotonic()
    bar: Any = None

    def show(stage: str, done: int, total: int | None) -> None:
        nonlocal bar
        if time.monotonic() - started < QUIET_SECONDS:
            return
        if bar is None or bar.desc != stage:
            from tqdm import tqdm

            if bar is not None:
                bar.close()
            bar = tqdm(desc=stage, total=total or None, initial=done, unit="", unit_scale=True, leave=False)
        bar.update(done - bar.n)

    try:
        yield show
    finally:
        if bar is not None:
            bar.close()
