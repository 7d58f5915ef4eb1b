"""The image-to-column load, which turns a convolution into a matrix product on its way from L1 to the Cube."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from npusim.errors import error
from npusim.isa.instruction import Memory, require_alignment, require_space
from npusim.isa.transfer import Transfer

if TYPE_CHECKING:
    from npusim.hardware.model import Hardware

Pair = tuple[int, int]


@dataclass(eq=False)
class ImageToColumns(Transfer):
    """Unrolls the windows of an image [channels, rows, columns] into a matrix: [taps, windows] in L0B, or its
    transpose in L0A. It costs what a plain load of that matrix does.

    Taps count through channel, window row and window column, from `first_tap`. Windows run `across` to a row.
    The first one starts `padding` above and to the left of the image, and whatever lies outside it is zero.
    """

    op: ClassVar[str] = "im2col"
    window: Pair = (1, 1)
    across: int = 1
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    dilation: Pair = (1, 1)
    first_tap: int = 0

    def arguments(self) -> dict[str, Any]:
        return {**super().arguments(), "window": self.window, "across": self.across}

    @property
    def extents(self) -> tuple[int, ...]:
        """Taps and windows."""
        return self.dst.shape if self.dst.space == "l0b" else self.dst.shape[::-1]

    def bind(self, chip: Hardware, kind: str) -> None:
        dst, src = self.dst, self.src
        require_space(src, ("l1",), "the image of im2col")
        require_space(dst, ("l0a", "l0b"), "the target of im2col")
        if src.ndim != 3 or src.layout != "nd" or not src.size or dst.ndim != 2:
            raise error(
                "input", f"im2col unrolls [channels, rows, columns] in row layout to a matrix, not {src} to {dst}"
            )
        if src.dtype is not dst.dtype or src.dtype.bits % 8:
            raise error("unsupported", f"im2col needs one type of whole bytes, but got {src} and {dst}")
        if min(*self.window, self.across, *self.stride, *self.dilation) < 1:
            raise error("input", "the window, across, stride and dilation of im2col must be positive")
        taps, end = len(src) * prod(self.window), self.first_tap + self.extents[0]
        if self.first_tap < 0 or end > taps:
            raise error("bounds", f"im2col takes taps {self.first_tap}..{end - 1}, but a window of {src} has {taps}")
        # The rows of a channel may be packed, so only the channels need to start on a block.
        Transfer(dst, src[:, 0, :1]).bind(chip, kind)
        require_alignment(dst, dst.dtype.nbytes(prod(dst.fractal)), "im2col")
        self.pipe = self.path(chip).pipe

    @cached_property
    def _places(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each tap's channel, and for each place in a window the pixels that it reads. One past the last is zero."""
        (taps, windows), (_, height, width) = self.extents, self.src.shape
        channel, place = np.divmod(np.arange(self.first_tap, self.first_tap + taps), prod(self.window))
        within = np.divmod(np.arange(prod(self.window)), self.window[1])
        corners = np.divmod(np.arange(windows), self.across)
        row, column = (
            np.add.outer(within[axis] * self.dilation[axis], corners[axis] * self.stride[axis] - self.padding[axis])
            for axis in (0, 1)
        )
        inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
        return channel, place, np.where(inside, row * width + column, height * width)

    def execute(self, memory: Memory) -> None:
        channel, place, pixels = self._places
        image = memory.read_codes(self.src)[channel[0] : channel[-1] + 1]
        flat = np.zeros((len(image), image[0].size + 1), image.dtype)
        flat[:, :-1] = image.reshape(len(image), -1)
        matrix = flat.take(pixels, axis=1)[channel - channel[0], place]
        memory.write_codes(self.dst, matrix if self.dst.space == "l0b" else matrix.T)
