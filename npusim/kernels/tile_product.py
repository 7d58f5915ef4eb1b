"""One tile of a matrix product, for kernels that bring the operands to the Cube in ways of their own."""

from collections.abc import Callable

import npusim as npu
from npusim.hardware import Hardware
from npusim.isa.instruction import lacking


def require_cube_type(chip: Hardware, name: str) -> None:
    if name not in chip.cube.k_per_cycle:
        raise lacking(chip, f"{name} matmul", lambda other: name in other.cube.k_per_cycle)


def operand_elements(chip: Hardware, dtype: npu.DType) -> int:
    """The most that a tile of A or B may have."""
    return min(chip.buffers["l0a"], chip.buffers["l0b"]) // dtype.nbytes(2)


def result_elements(chip: Hardware) -> int:
    """The most that each of two accumulators may have, at four bytes an element."""
    return chip.buffers["l0c"] // (2 * 4)


class TileProduct:
    """Double buffers in L0A, L0B and L0C, for tiles of up to [m, n, k]."""

    def __init__(self, core: npu.Core, dtype: npu.DType, m: int, n: int, k: int) -> None:
        self.core = core
        self._a, self._b = core.l0a.ring(2, (m, k), dtype, name="a"), core.l0b.ring(2, (k, n), dtype, name="b")
        self._c = core.l0c.ring(2, (m, n), "fp32" if dtype.is_float else "int32", name="c")

    def start(self, m: int, n: int) -> npu.View:
        """The next result in L0C. The first `add` overwrites what it holds."""
        self._result, self._begun = self._c.next(m, n), False
        return self._result

    def add(self, a: npu.View, b: npu.View | Callable[[npu.View], None]) -> None:
        """Add a @ b to the result. Both are in L1, or `b` is a function that fills a tile of L0B."""
        m, n = self._result.shape
        left, right = self._a.next(m, a.shape[1]), self._b.next(a.shape[1], n)
        self.core.copy(left, a)
        if callable(b):
            b(right)
        else:
            self.core.copy(right, b)
        self.core.mmad(self._result, left, right, self._begun)
        self._begun = True
