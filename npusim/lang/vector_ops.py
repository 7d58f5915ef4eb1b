"""The kernel language: the vector unit."""

from typing import Any

from npusim.isa.views import View
from npusim.lang.emitter import Emitter
from npusim.lang.lower_reduce import lower_reduce
from npusim.lang.lower_vector import (
    lower_broadcast,
    lower_elementwise,
    lower_gather,
    lower_iota,
    lower_transpose,
)
from npusim.lang.scalar_ops import Number, operand

Source = View | Number


class VectorOps(Emitter):
    """Operations on tiles in UB. The result comes first, and may be one of the sources.

    Sources broadcast over rows as in NumPy. For one value a row, pass the blocks that `broadcast` fills.
    """

    def _apply(self, function: str, dst: View, *sources: Source, options: tuple[Any, ...] = ()) -> None:
        self._emit((lower_elementwise, function, dst, tuple(map(operand, sources)), *options), depth=3)

    def add(self, dst: View, a: Source, b: Source) -> None:
        """dst = a + b."""
        self._apply("add", dst, a, b)

    def sub(self, dst: View, a: Source, b: Source) -> None:
        """dst = a - b."""
        self._apply("sub", dst, a, b)

    def mul(self, dst: View, a: Source, b: Source) -> None:
        """dst = a * b."""
        self._apply("mul", dst, a, b)

    def div(self, dst: View, a: Source, b: Source) -> None:
        """dst = a / b, correctly rounded."""
        self._apply("div", dst, a, b)

    def max(self, dst: View, a: Source, b: Source) -> None:
        """The larger of a and b, or NaN if either is."""
        self._apply("max", dst, a, b)

    def min(self, dst: View, a: Source, b: Source) -> None:
        """The smaller of a and b, or NaN if either is."""
        self._apply("min", dst, a, b)

    def fma(self, dst: View, a: Source, b: Source) -> None:
        """dst += a * b."""
        self._apply("fma", dst, a, b)

    def bit_and(self, dst: View, a: Source, b: Source) -> None:
        """dst = a & b."""
        self._apply("bit_and", dst, a, b)

    def bit_or(self, dst: View, a: Source, b: Source) -> None:
        """dst = a | b."""
        self._apply("bit_or", dst, a, b)

    def shift_left(self, dst: View, a: Source, b: Source) -> None:
        """dst = a << b."""
        self._apply("shift_left", dst, a, b)

    def shift_right(self, dst: View, a: Source, b: Source) -> None:
        """dst = a >> b."""
        self._apply("shift_right", dst, a, b)

    def bit_not(self, dst: View, src: View) -> None:
        """dst = ~src."""
        self._apply("bit_not", dst, src)

    def abs(self, dst: View, src: View) -> None:
        """dst = |src|."""
        self._apply("abs", dst, src)

    def relu(self, dst: View, src: View) -> None:
        """dst = max(src, 0)."""
        self._apply("relu", dst, src)

    def exp(self, dst: View, src: View) -> None:
        """dst = e to the power of src."""
        self._apply("exp", dst, src)

    def ln(self, dst: View, src: View) -> None:
        """The natural logarithm."""
        self._apply("ln", dst, src)

    def sqrt(self, dst: View, src: View) -> None:
        """The square root."""
        self._apply("sqrt", dst, src)

    def rsqrt(self, dst: View, src: View) -> None:
        """dst = 1 / sqrt(src). Real chips only approximate it."""
        self._apply("rsqrt", dst, src)

    def reciprocal(self, dst: View, src: View) -> None:
        """dst = 1 / src. Real chips only approximate it."""
        self._apply("reciprocal", dst, src)

    def fill(self, dst: View, value: Number) -> None:
        """Set every element."""
        self._apply("fill", dst, value)

    def cast(self, dst: View, src: View, mode: str = "rint", saturate: bool | None = None) -> None:
        """Convert to dst's type. Modes: rint, floor, ceil, round, trunc, odd. By default only integers saturate."""
        self._apply("cast", dst, src, options=(mode, saturate))

    def compare(self, dst: View, a: Source, b: Source, relation: str) -> None:
        """Set a mask of type `bit` where a relates to b as lt, le, gt, ge, eq or ne."""
        self._apply("compare", dst, a, b, options=("rint", None, relation))

    def select(self, dst: View, mask: View, a: Source, b: Source) -> None:
        """dst = a where the mask is set, and b elsewhere."""
        self._apply("select", dst, mask, a, b)

    def reduce_sum(self, dst: View, src: View, scratch: View | None = None, axis: int = -1) -> None:
        """The sum of each row, or with `axis=0` of each column.

        Rows longer than a repeat, and columns longer than two, need `scratch` for half of src; src itself will do.
        A separate, flat scratch also allows the quicker block reductions.
        """
        self._emit((lower_reduce, "sum", dst, src, scratch, axis))

    def reduce_max(self, dst: View, src: View, scratch: View | None = None, axis: int = -1) -> None:
        """The largest of each row, with `scratch` and `axis` as for `reduce_sum`."""
        self._emit((lower_reduce, "max", dst, src, scratch, axis))

    def reduce_min(self, dst: View, src: View, scratch: View | None = None, axis: int = -1) -> None:
        """The smallest of each row, with `scratch` and `axis` as for `reduce_sum`."""
        self._emit((lower_reduce, "min", dst, src, scratch, axis))

    def broadcast(self, dst: View, src: View) -> None:
        """Fill one 32-byte block of dst with each value of src. As a source, such a block repeats along its row."""
        self._emit((lower_broadcast, dst, src))

    def transpose(self, dst: View, src: View) -> None:
        """dst = src.T, for whole blocks: 16×16 elements of two bytes, 16×8 of four, or 32×32 of one."""
        self._emit((lower_transpose, dst, src))

    def gather(self, dst: View, src: View, indices: View) -> None:
        """dst[i] = src.flat[indices[i]]."""
        self._emit((lower_gather, dst, src, indices))

    def iota(self, dst: View, start: Number = 0, step: float = 1) -> None:
        """dst[i] = start + i * step."""
        self._emit((lower_iota, dst, operand(start), operand(step)))
