"""Reading text and `.npy` files, with the cause in plain words when that fails. Nothing is ever unpickled."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from difflib import get_close_matches
from math import prod
from os import PathLike, fstat, listdir
from pathlib import Path
from tokenize import TokenError
from typing import BinaryIO

import numpy as np
from numpy.lib import format as npy

from npusim.errors import Site, error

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


def load_npy(path: str | PathLike[str], where: Site | None = None) -> np.ndarray:
    """The array in a file, in C order and this machine's byte order. `where` is the line that asked for it."""
    name = Path(path).name
    with open_input(path, where) as file:
        try:
            read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
            shape, fortran_order, dtype = read_header(file)
        except (ValueError, TypeError, SyntaxError, TokenError):
            raise error("input", f"'{name}' is not a .npy file. Write one array with numpy.save", where) from None
        if dtype.kind not in "biuf":
            advice = "A type that NumPy lacks, such as bf16, is saved as its values in float32"
            raise error("input", f"'{name}' holds {dtype} elements, not real numbers. {advice}", where)
        # The header is believed only as far as the file bears it out, so it cannot make us allocate more.
        needed, present = prod(shape) * dtype.itemsize, fstat(file.fileno()).st_size - file.tell()
        if needed > present or not all(0 <= extent < 2**40 for extent in shape):
            message = f"'{name}' is damaged: shape {shape} needs {needed:,} bytes of data, and it has {present:,}"
            raise error("input", message, where)
        values = np.fromfile(file, dtype, prod(shape)).reshape(shape, order="F" if fortran_order else "C")
    return native(values)


def native(values: np.ndarray) -> np.ndarray:
    """The same values in C order and this machine's byte order."""
    return np.asarray(values, values.dtype.newbyteorder("="), order="C")
