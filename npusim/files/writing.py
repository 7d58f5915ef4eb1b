"""Writing files so that nothing of the user's is lost, even if the writing fails or is interrupted."""

import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from math import isfinite
from pathlib import Path
from typing import IO, Any
from zlib import crc32

from npusim.errors import error

_WRITABLE = 0o222


class Batch:
    """Files that take their places together at the end of a `with` block, and not at all if it fails."""

    def __init__(self) -> None:
        self._targets: dict[Path, Path] = {}

    def __enter__(self) -> "Batch":
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        try:
            if not failure:
                for partial, path in self._targets.items():
                    with explained(path):
                        os.replace(partial, path)
        finally:
            for partial in self._targets:
                with suppress(OSError):
                    partial.unlink()

    @contextmanager
    def open(self, path: str | os.PathLike[str], mode: str = "w") -> Iterator[IO[Any]]:
        """Open a file: "w" for UTF-8 text, or "wb"."""
        path = Path(path)
        text: dict[str, Any] = {} if "b" in mode else {"encoding": "utf-8", "newline": ""}
        with explained(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            stream = _standard_stream(path)
            if stream or path.is_char_device() or path.is_fifo():  # such as /dev/stdout, which must not be replaced
                with open(os.dup(stream) if stream else path, mode, **text) as file:
                    yield file
                return
            _require_replaceable(path)
            partial = path.parent / f".npusim-{os.urandom(6).hex()}.part"
            self._targets[partial] = path
            with open(partial, mode, **text) as file:
                if path.exists():
                    shutil.copymode(path, partial)
                yield file
                file.flush()
                os.fsync(file.fileno())


@contextmanager
def atomic_write(path: str | os.PathLike[str], mode: str = "w") -> Iterator[IO[Any]]:
    """Open one file that takes the place of `path` only once it is complete."""
    with Batch() as batch, batch.open(path, mode) as file:
        yield file


@contextmanager
def explained(path: Path) -> Iterator[None]:
    """Put a failure to write `path` into plain words."""
    try:
        yield
    except OSError as failure:
        cause = f"'{failure.filename}' is not a folder" if isinstance(failure, FileExistsError) else None
        raise error("input", f"cannot write '{path}': {cause or str(failure.strerror or failure).lower()}") from None


def check_outputs(outputs: Iterable[Path | None], inputs: Iterable[Path]) -> None:
    """Refuse, before the work starts, an output that would take the place of an input or of another output."""
    read, written = [path for path in inputs if path.exists()], set()
    for output in filter(None, outputs):
        with explained(output):
            _require_replaceable(output)
            if output.exists() and any(map(output.samefile, read)):
                raise error("input", f"writing '{output}' would replace a file that the run reads; write elsewhere")
        if (place := os.path.abspath(output)) in written:
            raise error("input", f"two outputs are both named '{output}'")
        written.add(place)


def _require_replaceable(path: Path) -> None:
    if path.is_dir():
        raise error("input", f"'{path}' is a folder; name the file to write")
    if path.exists() and not path.stat().st_mode & _WRITABLE:  # renaming over it would succeed
        raise error("input", f"cannot write '{path}': it is read-only")


def _standard_stream(path: Path) -> int | None:
    """1 or 2 for a link to stdout or stderr, which looks like an ordinary file when they are redirected to one."""
    with suppress(OSError):
        return next((fd for fd in (1, 2) if path.is_symlink() and os.path.samestat(path.stat(), os.fstat(fd))), None)
    return None


_WINDOWS_DEVICES = re.compile(r"con|prn|aux|nul|com\d|lpt\d", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?")


def safe_name(name: str) -> str:
    """A file name for a user's name that stays in its folder. Ordinary names are kept, and others stay distinct."""
    plain = re.sub(r"[^\w\-. ]", "_", name)[:60].strip(". ")
    if plain and plain == name and not _WINDOWS_DEVICES.fullmatch(plain.partition(".")[0]):
        return name
    return f"{plain.replace('.', '_')}_{crc32(name.encode(errors='replace')):08x}"


def csv_cell(value: object) -> object:
    """A value for a CSV file. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) and not _NUMBER.fullmatch(value):
        return f"'{value}"
    return value


def plain(value: Any, strict: bool = False) -> Any:
    """Only dicts, lists, text, numbers and None. With `strict`, an infinity or a NaN, which JSON lacks, is None."""
    if hasattr(type(value), "tolist"):  # NumPy's arrays and scalars, without waiting for its import
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): plain(item, strict) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, strict) for item in value]
    if strict and isinstance(value, float) and not isfinite(value):
        return None
    return value if value is None or isinstance(value, str | int | float) else str(value)
