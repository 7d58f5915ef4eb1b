"""The kernel language: the image-to-column load."""

from collections.abc import Sequence
from operator import index
from typing import Any

from npusim.errors import error
from npusim.hardware.model import Hardware
from npusim.isa.image import ImageToColumns, Pair
from npusim.isa.instruction import Instruction, require_space
from npusim.isa.views import View
from npusim.lang.emitter import Emitter

Sides = int | Sequence[int]


def _pair(value: Any) -> Pair:
    try:
        down, across = value if isinstance(value, tuple | list) else (value, value)
        return index(down), index(across)
    except (TypeError, ValueError):
        raise error(
            "input", f"im2col takes a whole number, or one for rows and one for columns, not {value!r}"
        ) from None


def _lower_im2col(chip: Hardware, dst: View, src: View, *geometry: Any) -> list[Instruction]:
    require_space(dst, ("l0a", "l0b"), "the target of im2col")
    return [ImageToColumns(dst, src, None, False, None, *geometry)] if dst.size else []


class ImageOps(Emitter):
    """Convolution windows from L1 into the Cube's buffers."""

    def im2col(
        self,
        dst: View,
        src: View,
        window: Sides,
        across: int,
        *,
        stride: Sides = 1,
        padding: Sides = 0,
        dilation: Sides = 1,
        first_tap: int = 0,
    ) -> None:
        """Unroll the windows of src [channels, rows, columns]: one to a column of L0B, or to a row of L0A.

        dst's other axis takes the taps from `first_tap` on, in the order of channel, window row and window column.
        Windows run `across` to a row, from `padding` above and to the left of the image. Outside it, all is zero.
        """
        geometry = _pair(window), _pair(across)[0], _pair(stride), _pair(padding), _pair(dilation), _pair(first_tap)[0]
        self._emit((_lower_im2col, dst, src, *geometry))
