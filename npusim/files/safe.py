"""Writing files so that an interruption loses nothing and users' names stay text."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any
from zlib import crc32

from npusim.errors import error

_WINDOWS_DEVICES = re.compile(r"con|prn|aux|nul|com\d|lpt\d", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?")


@contextmanager
def atomic_write(path: str | os.PathLike[str], mode: str = "w") -> Iterator[IO[Any]]:
    """Open a file ("w" for UTF-8 text, or "wb") that takes the place of `path` only once it is complete."""
    path = Path(path)
    partial = path.parent / f".npusim-{os.urandom(6).hex()}.part"
    text: dict[str, Any] = {} if "b" in mode else {"encoding": "utf-8", "newline": ""}
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        stream = _standard_stream(path)
        if stream or path.is_char_device() or path.is_fifo():  # such as /dev/stdout, which must not be replaced
            with open(os.dup(stream) if stream else path, mode, **text) as file:
                yield file
            return
        with open(partial, mode, **text) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    except OSError as failure:
        cause = f"'{failure.filename}' is not a folder" if isinstance(failure, FileExistsError) else None
        raise error("input", f"cannot write '{path}': {cause or str(failure.strerror or failure).lower()}") from None
    finally:
        with suppress(OSError):
            partial.unlink()


def _standard_stream(path: Path) -> int | None:
    """1 or 2 for a link to stdout or stderr, which looks like an ordinary file when they are redirected to one."""
    with suppress(OSError):
        return next((fd for fd in (1, 2) if path.is_symlink() and os.path.samestat(path.stat(), os.fstat(fd))), None)
    return None


def safe_name(name: str) -> str:
    """A file name for a user's name that stays in its folder. Ordinary names are kept, and others stay distinct."""
    plain = re.sub(r"[^\w\-. ]", "_", name)[:60].strip(". ")
    if plain and plain == name and not _WINDOWS_DEVICES.fullmatch(plain.partition(".")[0]):
        return name
    return f"{plain.replace('.', '_')}-{crc32(name.encode(errors='replace')):08x}"


def csv_cell(value: object) -> object:
    """A value for a CSV file. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) and not _NUMBER.fullmatch(value):
        return f"'{value}"
    return value
