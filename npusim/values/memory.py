"""Byte-addressed memories, read and written through views."""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

from npusim.dtypes import TYPES, DType
from npusim.hardware.model import Hardware
from npusim.isa import formats
from npusim.isa.instruction import Register
from npusim.isa.views import View

UNWRITTEN = 0xFF
"""Fresh memory reads as NaN, or as -1, so that a missed write shows."""


class Window:
    """How a form of view maps to an array over a buffer's bytes."""

    def __init__(self, view: View, dtype: DType | None = None) -> None:
        dtype, axes = dtype or view.dtype, view.axes or ((1, 1),)
        self.flipped = view.layout in ("zn", "nn")
        self.shape = (*view.shape[:-2], *view.shape[:-3:-1]) if self.flipped else view.shape
        self.stored = tuple(extent for extent, _ in axes)
        self.padded = self.shape
        if view.layout != "nd":
            batch = view.ndim - 2
            self.padded = (*self.stored[:batch], prod(self.stored[batch:-2]), prod(self.stored[-2:]))
        self.bits, self.codes = dtype.bits, np.dtype(dtype.codes)
        self.packed_axis = None
        self.extents, self.strides = self.stored, tuple(dtype.nbytes(stride) for _, stride in axes)
        if dtype.bits % 8:
            axis = self.packed_axis = max(range(len(axes)), key=lambda i: (axes[i][1] == 1, axes[i][0] > 1, i))
            self.extents = (*self.stored[:axis], dtype.nbytes(self.stored[axis]), *self.stored[axis + 1 :])
            self.strides = (*self.strides[:axis], 1, *self.strides[axis + 1 :])
        self.valid = tuple(map(slice, self.shape)) if self.padded != self.shape else None
        # NumPy copies a fractal's 32-byte lines several times quicker as single items.
        self.line = np.dtype((np.void, self.extents[-1] * self.codes.itemsize)) if view.layout != "nd" else None

    def over(self, data: np.ndarray, address: int) -> np.ndarray:
        return np.ndarray(self.extents, self.codes, data, address, self.strides)

    def read(self, array: np.ndarray) -> np.ndarray:
        if self.line:
            array = np.ascontiguousarray(array.view(self.line)).view(self.codes)
        if (axis := self.packed_axis) is not None:
            array = np.moveaxis(formats.unpack(np.moveaxis(array, axis, -1), self.bits, self.stored[axis]), -1, axis)
        array = array.reshape(self.padded)
        if self.valid:
            array = array[self.valid]
        return array.swapaxes(-1, -2) if self.flipped else array

    def write(self, array: np.ndarray, codes: Any) -> None:
        if not self.line and self.packed_axis is None:
            array[...] = codes
            return
        if self.flipped and np.ndim(codes) > 1:
            codes = codes.swapaxes(-1, -2)
        if self.valid or np.shape(codes) != self.padded:
            whole = np.zeros(self.padded, self.codes)
            whole[self.valid or ...] = codes
            codes = whole
        codes = np.ascontiguousarray(codes, self.codes).reshape(self.stored)
        if (axis := self.packed_axis) is not None:
            codes = np.ascontiguousarray(np.moveaxis(formats.pack(np.moveaxis(codes, axis, -1), self.bits), -1, axis))
        if self.line:
            array, codes = array.view(self.line), codes.view(self.line)
        array[...] = codes


class Windows(dict[View, Window]):
    """The window of each form, made on first use."""

    def __missing__(self, form: View) -> Window:
        window = self[form] = Window(form)
        return window


class CoreMemory:
    """What one core's instructions read and write. `buffer` finds the bytes that a view lies in."""

    def __init__(self, chip: Hardware, windows: Windows, buffer: Callable[[View, int | None], np.ndarray]) -> None:
        self.chip, self._windows, self._buffer = chip, windows, buffer
        self._arrays: dict[tuple[View, int | None], tuple[Window, np.ndarray]] = {}
        self._sides: dict[str, np.ndarray] = {}
        self._registers: dict[Register, list[tuple[int, Any]]] = {}
        # A chain of products rewrites one accumulator. It is laid out in L0C only when other bytes there are touched.
        self._accumulator: tuple[View, np.ndarray] | None = None
        # The state of the instruction that is running.
        self.position, self.gm_offset = 0, 0
        self.peer: int | None = None
        self.in_order = True

    def _locate(self, view: View) -> tuple[Window, np.ndarray]:
        found = self._arrays.get((view, self.peer))
        if found is None:
            window = self._windows[view.form]
            if view.space == "gm":
                return window, window.over(self._buffer(view, None), view.offset + self.gm_offset)
            found = self._arrays[view, self.peer] = window, window.over(self._buffer(view, self.peer), view.address)
        return found

    def _settle_accumulator(self, unless: View) -> None:
        if self._accumulator and self._accumulator[0] is not unless:
            window, array = self._locate(self._accumulator[0])
            window.write(array, self._accumulator[1])
            self._accumulator = None

    def read_codes(self, view: View) -> np.ndarray:
        if view.space == "l0c":
            self._settle_accumulator(unless=view)
            if self._accumulator:
                return self._accumulator[1]
        window, array = self._locate(view)
        return window.read(array)

    def write_codes(self, view: View, codes: Any) -> None:
        if view.space == "l0c":
            self._settle_accumulator(unless=view)
            self._accumulator = view, codes
            return
        window, array = self._locate(view)
        window.write(array, codes)

    def read(self, view: View) -> np.ndarray:
        return formats.decode(self.read_codes(view), view.dtype)

    def write(self, view: View, values: Any, mode: str = "rint", saturate: bool | None = None) -> None:
        values = values if np.ndim(values) else np.array([values])
        self.write_codes(view, formats.encode(values, view.dtype, mode, saturate))

    def _locate_side(self, view: View) -> tuple[Window, np.ndarray]:
        """A side buffer is kept as a byte for each element, in the operand's layout, so any slice finds its own."""
        if view.space not in self._sides:
            self._sides[view.space] = np.full(2 * self.chip.buffers[view.space], UNWRITTEN, np.uint8)  # type: ignore[index]
        window = Window(view, TYPES["uint8"])
        return window, window.over(self._sides[view.space], view.address * 8 // min(8, view.dtype.bits))

    def read_side(self, view: View) -> np.ndarray:
        window, array = self._locate_side(view)
        return window.read(array)

    def write_side(self, view: View, codes: np.ndarray) -> None:
        window, array = self._locate_side(view)
        window.write(array, codes)

    def scalar(self, operand: Register | float) -> Any:
        if not isinstance(operand, Register):
            return operand
        # An instruction takes its registers when it is issued, which may be long before it runs.
        history = reversed(self._registers.get(operand, []))
        return next((value for position, value in history if position < self.position), np.float32("nan"))

    def set_register(self, register: Register, value: Any) -> None:
        if self.in_order:
            self._registers[register] = [(self.position, value)]
        else:
            self._registers.setdefault(register, []).append((self.position, value))
