"""Reading text and `.npy` files, with the cause in plain words when that fails. Nothing is ever unpickled."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BytesIO, TextIOWrapper
from json import detect_encoding
from os import PathLike, listdir
from os.path import getsize, isfile
from pathlib import Path
from typing import BinaryIO

import numpy as np

from npusim.errors import Site, error, similar

# The presets and examples are inside the package when it is installed, and beside it in a checkout.
_PACKAGE = Path(__file__).resolve().parent.parent
_ROOT = _PACKAGE if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent

CONFIGS = _ROOT / "configs"
PROGRAMS = _ROOT / "programs"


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
        for nearest in similar(path.name.lower(), names, 0.8)[:1]:
            return f". Did you mean '{path.with_name(names[nearest])}'?"
    return ""


def read_text(path: str | PathLike[str], where: Site | None = None) -> str:
    """The text of a Unicode file, in which every line then ends in LF."""
    with open_input(path, where) as file:
        if isfile(path):
            content = file.read() if getsize(path) <= MAX_TEXT_BYTES else None
        else:  # a pipe, whose size shows only as it is read
            content = file.read(MAX_TEXT_BYTES + 1)
    if content is None or len(content) > MAX_TEXT_BYTES:
        raise error("input", f"'{path}' is larger than the limit of {MAX_TEXT_BYTES >> 20} MB", where)
    try:
        return TextIOWrapper(BytesIO(content), detect_encoding(content)).read()
    except UnicodeDecodeError as failure:
        site = Site(str(path), content.count(b"\n", 0, failure.start) + 1)
        raise error("input", "this is not UTF-8 text. Save the file as UTF-8", site) from None


def load_npy(path: str | PathLike[str], where: Site | None = None) -> np.ndarray:
    """The array in a file, in C order and this machine's byte order. `where` is the line that asked for it."""
    name = Path(path).name
    advice = "A type that NumPy lacks, such as bf16 or fp8, is saved as its values in float32"
    with open_input(path, where) as file:
        if not file.read(8).startswith(np.lib.format.MAGIC_PREFIX):
            raise error("input", f"'{name}' is not a .npy file. Write one array with numpy.save", where)
    try:
        with np.errstate(over="raise"):
            mapped = np.load(path, mmap_mode="r")  # mapped, so that a false shape cannot make us allocate
    except Exception as failure:  # NumPy raises half a dozen types for a bad header
        cause = str(failure).partition("\n")[0][:100].rstrip(".")
        if "descr" in cause or "objects" in cause:
            raise error("input", f"'{name}' does not hold real numbers ({cause}). {advice}", where) from None
        raise error("input", f"'{name}' is damaged or cut short ({cause}). Save it again", where) from None
    if mapped.dtype.kind not in "biuf":
        raise error("input", f"'{name}' holds {mapped.dtype} elements, not real numbers. {advice}", where)
    return np.array(mapped, mapped.dtype.newbyteorder("="), order="C")  # a copy, since the file may be rewritten


def native(values: np.ndarray) -> np.ndarray:
    """The same values in C order and this machine's byte order."""
    return np.asarray(values, values.dtype.newbyteorder("="), order="C")
