"""What commands put out. stdout is kept for the answer, and progress and a kernel's own prints go to stderr."""

import json
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from npusim.errors import Diagnostic
from npusim.files.writing import atomic_write, plain

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PICTURE_TYPES = (".png", ".svg", ".pdf")
QUIET_SECONDS = 1.0
"""Work that ends sooner than this shows no progress."""
_UNFINISHED_RUN: dict[str, Any] = {
    "format_version": 1,
    **dict.fromkeys(("cycles", "time_us", "instructions", "pipeline_efficiency", "check")),
    "pipes": {},
}


class JsonReply:
    """What `--json` prints. A command calls `args.reply(mapping)`, and the last call stands."""

    text = "{}"

    def __call__(self, answer: Mapping[str, Any]) -> None:
        self.text = json.dumps(plain(answer, strict=True), indent=2)

    def fail(self, diagnostics: Iterable[Diagnostic], of_run: bool) -> None:
        """Answer for a command that could not finish. A run keeps the keys that scripts expect of it."""
        self({**(_UNFINISHED_RUN if of_run else {}), "diagnostics": [asdict(found) for found in diagnostics]})


def save_picture(figure: "Figure", path: Path, named: bool = True) -> None:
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
