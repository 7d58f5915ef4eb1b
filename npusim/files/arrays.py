"""Reading `.npy` files. Nothing is ever unpickled."""

from math import prod
from os import PathLike, fstat
from pathlib import Path
from tokenize import TokenError

import numpy as np
from numpy.lib import format as npy

from npusim.errors import Site, error
from npusim.files.reading import open_input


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
