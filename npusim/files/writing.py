"""Writing files so that nothing of the user's is lost, even if the writing fails or is interrupted.

The rule: a file that npusim did not write is replaced only if the user named it as the output, and it is neither an
input nor a chip.
"""

import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from io import StringIO
from math import isfinite
from pathlib import Path
from typing import IO, Any
from zlib import crc32

import yaml

from npusim.errors import NpusimError, error
from npusim.files.documents import load_yaml, scalar
from npusim.files.reading import read_text

SIGNATURE = "Written by npusim"
"""It opens a YAML file, and is in the metadata of a picture."""

_HEADER = re.compile(r"# Written by `?npusim.*\n(?:# Checksum (\w{8}).*\n)?")  # release 1.0.0 gave no checksum
_CHIP_KEYS = ("base", "clock_mhz", "cube_cores")
_MAX_CHIP_BYTES = 2**20
_WRITABLE = 0o222
_WINDOWS_DEVICES = re.compile(r"con|prn|aux|nul|com\d|lpt\d", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?")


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
                    with write_errors(path):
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
        require_writable(path)
        with write_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            stream = _standard_stream(path)
            if stream or path.is_char_device() or path.is_fifo():  # such as /dev/stdout, which must not be replaced
                with open(os.dup(stream) if stream else path, mode, **text) as file:
                    yield file
                return
            partial = path.parent / f".npusim-{os.urandom(6).hex()}.part"
            self._targets[partial] = path
            with open(partial, mode, **text) as file:
                if path.exists():
                    shutil.copymode(path, partial)
                yield file
                file.flush()
                os.fsync(file.fileno())


@contextmanager
def atomic_write(path: str | os.PathLike[str], mode: str = "w", named: bool = True) -> Iterator[IO[Any]]:
    """Open one file that takes the place of `path` only once it is complete. `named`: the user gave this path."""
    _require_permitted(Path(path), named)
    with Batch() as batch, batch.open(path, mode) as file:
        yield file


def write_yaml(path: Path, data: Mapping[str, Any], comment: str, named: bool = True) -> None:
    """Write data that reads back equal, under a header by which npusim knows the file until somebody edits it."""
    root: Any = _Dumper(StringIO(), default_flow_style=None, sort_keys=False).represent_data(plain(data))
    root.flow_style = False  # one key to a line
    text = yaml.serialize(root, None, _Dumper, allow_unicode=True, width=120)
    with atomic_write(path, named=named) as file:
        file.write(f"# {SIGNATURE} {comment}\n# Checksum {_checksum(text)}, which tells npusim of edits.\n{text}")


class _Dumper(yaml.SafeDumper):
    """Also quotes text that YAML 1.2 would read as something else, such as '1e3'."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        tag = super().resolve(kind, value, implicit)
        misread = kind is yaml.ScalarNode and implicit[0] and not isinstance(scalar(value), str)
        return None if misread and tag == self.DEFAULT_SCALAR_TAG else tag


def _checksum(text: str) -> str:
    return f"{crc32(text.encode()):08x}"


@contextmanager
def write_errors(path: Path) -> Iterator[None]:
    """Put a failure to write `path` into plain words."""
    try:
        yield
    except OSError as failure:
        raise error("input", f"cannot write '{path}': {str(failure.strerror or failure).lower()}") from None


def check_outputs(named: Iterable[Path | None], inputs: Iterable[Path], unnamed: Iterable[Path | None] = ()) -> None:
    """Refuse outputs that break the rule, before the work starts. npusim itself chose the names of the `unnamed`."""
    read, written = list(inputs), set()
    for outputs, by_user in ((named, True), (unnamed, False)):
        for output in filter(None, outputs):
            if among(output, read):
                raise error("input", f"writing '{output}' would replace a file that the run reads; write elsewhere")
            _require_permitted(output, by_user)
            if (place := os.path.abspath(output)) in written:
                raise error("input", f"two outputs are both named '{output}'")
            written.add(place)


def among(path: Path, files: Iterable[Path]) -> bool:
    """Whether a file is one of these, under any name."""
    return os.path.exists(path) and any(os.path.exists(file) and path.samefile(file) for file in files)


def _require_permitted(path: Path, named: bool) -> None:
    require_writable(path)
    if not os.path.isfile(path) or _written_by_npusim(path):
        return
    if not named:
        raise error("input", f"'{path}' is not as npusim wrote it, so it stays. Move it, or name the output yourself")
    with write_errors(path):
        if _is_chip(path):
            raise error("input", f"'{path}' is a chip that was written or edited by hand, so it stays. Write elsewhere")


def require_writable(path: Path) -> None:
    """Refuse a folder, a read-only file, and a place below a file."""
    with write_errors(path):
        if blocker := next(filter(Path.is_file, path.parents), None):
            raise error("input", f"cannot write '{path}': '{blocker}' is not a folder")
        if path.is_dir():
            raise error("input", f"'{path}' is a folder; name the file to write")
        if path.exists() and not path.stat().st_mode & _WRITABLE:  # renaming over it would succeed
            raise error("input", f"cannot write '{path}': it is read-only")


def _written_by_npusim(path: Path) -> bool:
    with suppress(NpusimError, OSError):
        if path.suffix.lower() == ".png":
            return SIGNATURE.encode() in path.read_bytes()
        if header := _HEADER.match(text := read_text(path)):
            return header[1] in (None, _checksum(text[header.end() :]))
    return False


def _is_chip(path: Path) -> bool:
    if path.stat().st_size > _MAX_CHIP_BYTES:
        return False
    try:
        return not load_yaml(path).data.keys().isdisjoint(_CHIP_KEYS)
    except NpusimError:  # a chip with a typing mistake is still somebody's work
        return any(line.partition(":")[0] in _CHIP_KEYS for line in path.read_text("utf-8-sig", "replace").splitlines())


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
    return f"{plain.replace('.', '_')}_{crc32(name.encode(errors='replace')):08x}"


def csv_cell(value: object) -> object:
    """A value for a CSV file. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) and not _NUMBER.fullmatch(value):
        return f"'{value}"
    return value


def plain(value: Any, strict: bool = False) -> Any:
    """Only dicts, lists, text, numbers and None. With `strict`, an infinity or a NaN, which JSON lacks, is None."""
    if hasattr(type(value), "tolist"):  # NumPy's arrays and scalars
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): plain(item, strict) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, strict) for item in value]
    if strict and isinstance(value, float) and not isfinite(value):
        return None
    return value if value is None or isinstance(value, str | int | float) else str(value)
