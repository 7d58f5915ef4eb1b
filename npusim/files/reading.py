"""Opening the files that users name, with the cause in plain words when that fails."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from difflib import get_close_matches
from os import PathLike, listdir
from pathlib import Path
from typing import BinaryIO

from npusim.errors import Site, error

MAX_TEXT_BYTES = 128 * 2**20


@contextmanager
def open_input(path: str | PathLike[str], where: Site | None = None) -> Iterator[BinaryIO]:
    """Open a file to read. `where` is the line that asked for it."""
    if "\0" in str(path):
        raise error("input", f"{str(path)!r} is not a file name", where)
    try:
        with open(path, "rb") as file:
            yield file
    except OSError as failure:
        hint = _similar_file(Path(path)) if isinstance(failure, FileNotFoundError) else ""
        raise error("input", f"cannot read '{path}': {str(failure.strerror or failure).lower()}{hint}", where) from None


def _similar_file(path: Path) -> str:
    with suppress(OSError):
        names = {name.lower(): name for name in listdir(path.parent)}
        for nearest in get_close_matches(path.name.lower(), names, n=1, cutoff=0.8):
            return f". Did you mean '{path.with_name(names[nearest])}'?"
    return ""


def read_text(path: str | PathLike[str], where: Site | None = None) -> str:
    """The text of a UTF-8 file, with or without a byte-order mark."""
    content = bytearray()
    with open_input(path, where) as file:
        while chunk := file.read(2**20):
            content += chunk
            if len(content) > MAX_TEXT_BYTES:
                raise error("input", f"'{path}' is larger than the limit of {MAX_TEXT_BYTES >> 20} MB", where)
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as failure:
        site = Site(str(path), content.count(b"\n", 0, failure.start) + 1)
        raise error("input", "this is not UTF-8 text. Save the file as UTF-8", site) from None
