"""Byte-addressed memories, and a launch's instructions run on them in an order that its flags allow."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, partial
from itertools import chain
from math import prod
from os import SEEK_END
from tempfile import SpooledTemporaryFile
from typing import Any
from weakref import finalize

import numpy as np

from npusim.dtypes import TYPES, DType
from npusim.hardware.model import Hardware
from npusim.isa import formats
from npusim.isa.instruction import Immediate, Instruction, Register
from npusim.isa.program import CoreId, Launch, Stream
from npusim.isa.schedule import Run, execution_order
from npusim.isa.views import Tensor, View
from npusim.values.tiles import SPACES, Loads, Tile, Tiles, is_tile

_PROGRESS_STEP = 4096
_RELEASED_IN_MEMORY = 16 * 2**20
"""Released tensors reach the disk only once they add up to this."""


class Machine:
    """GM, which lasts from launch to launch, and the cores that work on it. `first_values` is asked on first use."""

    def __init__(self, chip: Hardware, first_values: Callable[[Tensor], Any] = lambda tensor: None) -> None:
        self._chip, self._first_values = chip, first_values
        self._gm: dict[Tensor, np.ndarray] = {}
        self._released: dict[Tensor, int] = {}  # where each lies in the file
        self._host = CoreMemory(chip, ArrayForm, lambda view, _: self.bytes_of(view.tensor), {})
        self._file = SpooledTemporaryFile(_RELEASED_IN_MEMORY)  # noqa: SIM115
        finalize(self, self._file.close)

    def bytes_of(self, tensor: Tensor) -> np.ndarray:
        """A tensor's memory."""
        if tensor not in self._gm:
            first = None if tensor in self._released else self._first_values(tensor)
            self._gm[tensor] = np.full(tensor.nbytes, UNWRITTEN, np.uint8)
            if tensor in self._released:
                self._file.seek(self._released.pop(tensor))
                self._file.readinto(self._gm[tensor].data)
            elif first is not None:
                self.store(tensor, first)
        return self._gm[tensor]

    def replace(self, tensors: Mapping[Tensor, np.ndarray]) -> None:
        """Make these the memory of their tensors."""
        self._gm.update(tensors)

    def release(self, tensor: Tensor) -> None:
        """Free a tensor's memory. Its bytes go to a temporary file, from which any later use reads them back."""
        if tensor in self._gm:
            self._released[tensor] = self._file.seek(0, SEEK_END)
            self._file.write(self._gm.pop(tensor).data)

    @np.errstate(all="ignore")
    def store(self, tensor: Tensor, values: Any) -> None:
        """Round values to a GM tensor's type, and lay them out in it."""
        if tensor.view.size:
            self._host.write(tensor.view, values)

    def load(self, source: Tensor | View) -> np.ndarray:
        """A GM tensor's values, in its logical shape. They may alias the simulated memory."""
        view = source.view if isinstance(source, Tensor) else source
        offset = self._released.get(view.tensor)
        values = self._host.read(view) if view.size else np.zeros(view.shape, view.dtype.codes)
        if offset is not None:  # it stays released
            self._released[view.tensor] = offset
            self._gm.pop(view.tensor, None)
        return values

    def run(
        self,
        launch: Launch,
        progress: Callable[[int], None] | None = None,
        order: Iterable[Run] | None = None,
        execute: Callable[[Instruction, CoreMemory], None] | None = None,
    ) -> None:
        """Compute a launch's values, in `order` and through `execute` if given. `progress` is told of each batch."""
        runs = order or execution_order(launch)
        launch = launch.addressed if execute else launch
        table = launch.instructions

        def step(op: int) -> Step:
            return partial(execute, table[op]) if execute else table[op].execute

        written = {view.tensor for each in table for view in each.writes}
        loads = Loads({each.gm.tensor for each in table if each.gm} - written)
        sizes = launch.buffer_peaks()
        Execution(self._chip, table, launch.streams, self.bytes_of, sizes, step, loads).run(runs, progress)


Step = Callable[["CoreMemory"], None]
_Issued = tuple[Step, int | None, int, View | None, tuple[float, ...]] | None
"""What to run, with its peer and what lies beside the stream for it: a GM offset, an element and numbers."""


class Execution:
    """The buffers and registers of a launch's cores. Its table and its streams may grow between runs.

    `sizes` are those of the buffers. `step` is asked once for each id, and gives what computes it, or None to skip it.
    """

    def __init__(
        self,
        chip: Hardware,
        instructions: list[Instruction],
        streams: Mapping[CoreId, Stream],
        gm: Callable[[Tensor], np.ndarray],
        sizes: Mapping[str, int],
        step: Callable[[int], Step | None],
        loads: Loads | None = None,
    ) -> None:
        forms, buffers = cache(ArrayForm), dict[tuple[CoreId, str], np.ndarray]()
        tiles = defaultdict[tuple[CoreId, str], Tiles](Tiles)

        def buffer(core: CoreId, view: View, peer: int | None) -> np.ndarray:
            if view.space == "gm":
                return gm(view.tensor)
            key = (core.owner(view.space, peer, chip), view.space)
            if key not in buffers:
                buffers[key] = np.full(sizes[view.space], UNWRITTEN, np.uint8)
            return buffers[key]

        @cache
        def decode(op: int) -> tuple[_Issued, tuple[bool, ...]]:
            """What every run of an id shares, and which things lie beside the stream for it, if any do."""
            each = instructions[op]
            compute = None if each.is_sync else step(op)
            beside = each.gm is not None, each.element_beside, each.has_immediates
            return (compute, each.peer, 0, None, ()) if compute else None, beside if any(beside) else ()

        def issue(stream: Stream) -> Iterator[_Issued]:
            places, elements, numbers = iter(stream.places), iter(stream.elements), iter(stream.immediates)
            for issued, beside in map(decode, stream.ops):
                if beside:
                    offset, element = next(places).offset if beside[0] else 0, next(elements) if beside[1] else None
                    immediates = next(numbers) if beside[2] else ()
                    issued = issued and (issued[0], issued[1], offset, element, immediates)
                yield issued

        def memory(core: CoreId) -> CoreMemory:
            held = {space: tiles[core.owner(space, None, chip), space] for space in SPACES}
            return CoreMemory(chip, forms, partial(buffer, core), held, loads)

        self._memories = {core: memory(core) for core in streams}
        self._issue = {core: issue(stream) for core, stream in streams.items()}
        self._streams, self._reached = streams, dict.fromkeys(streams, 0)
        self._overtaken: dict[CoreId, dict[int, _Issued]] = {core: {} for core in streams}

    @np.errstate(all="ignore")
    def run(self, runs: Iterable[Run], progress: Callable[[int], None] | None = None) -> None:
        for core, start, stop in runs:
            memory, issue, overtaken = self._memories[core], self._issue[core], self._overtaken[core]
            reached, self._reached[core] = self._reached[core], max(self._reached[core], stop)
            if start > reached:
                overtaken.update(zip(range(reached, start), issue, strict=False))
            memory.in_order = not overtaken
            if start < reached:
                issue = chain(map(overtaken.pop, range(start, min(stop, reached))), issue)
            for first in range(start, stop, _PROGRESS_STEP):
                last = min(stop, first + _PROGRESS_STEP)
                for position, issued in zip(range(first, last), issue, strict=False):
                    if issued:
                        step, memory.peer, memory.gm_offset, memory.element, memory.immediates = issued
                        memory.position = position
                        step(memory)
                if progress:
                    progress(last - first)
            if stop == len(self._streams[core].ops):
                memory.rest()

    def at_end(self, core: CoreId) -> CoreMemory:
        """A core's memory, as an instruction after all those so far would see it."""
        memory = self._memories[core]
        memory.position, memory.peer, memory.gm_offset, memory.element = self._reached[core], None, 0, None
        return memory


UNWRITTEN = 0xFF
"""Fresh memory reads as NaN, or as -1, so that a missed write shows."""


class ArrayForm:
    """How a view maps to an array over a buffer's bytes."""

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


class CoreMemory:
    """What one core's instructions read and write. `buffer` finds the bytes that a view lies in, `tiles` aside."""

    def __init__(
        self,
        chip: Hardware,
        forms: Callable[[View], ArrayForm],
        buffer: Callable[[View, int | None], np.ndarray],
        tiles: Mapping[str, Tiles],
        loads: Loads | None = None,
    ) -> None:
        self.chip, self._forms, self._buffer, self._tiles, self._loads = chip, forms, buffer, tiles, loads
        self._arrays: dict[tuple[View, int | None], tuple[ArrayForm, np.ndarray]] = {}
        self._sides: dict[str, np.ndarray] = {}
        self._registers: dict[Register, list[tuple[int, Any]]] = {}
        # The state of the instruction that is running.
        self.position, self.gm_offset = 0, 0
        self.peer: int | None = None
        self.element: View | None = None  # of a scalar access to UB, whose own view is only a form
        self.immediates: tuple[float, ...] = ()
        self.in_order = True  # whether every earlier one has run

    def _locate(self, view: View) -> tuple[ArrayForm, np.ndarray]:
        if self.element is not None:
            form = self._forms(view)
            return form, form.over(self._buffer(view, None), self.element.address)
        found = self._arrays.get((view, self.peer))
        if found is None:
            form = self._forms(view.form)
            if view.space == "gm":
                return form, form.over(self._buffer(view, None), view.offset + self.gm_offset)
            found = self._arrays[view, self.peer] = form, form.over(self._buffer(view, self.peer), view.address)
        return found

    def place(self, view: View) -> tuple[np.ndarray, int]:
        """The buffer that an operand of the running instruction lies in, and its first byte there."""
        view = self.element or view
        return self._buffer(view, self.peer), view.offset + self.gm_offset if view.space == "gm" else view.address

    def _lay_out(self, tiles: Tiles, under: View) -> None:
        for view, codes in tiles.give_up(under):
            form, array = self._locate(view)
            form.write(array, codes)

    def _hold(self, view: View, tile: Tile) -> None:
        tiles = self._tiles[view.space]
        if view not in tiles:
            self._lay_out(tiles, view)
        tiles[view] = tile

    def rest(self) -> None:
        """Free what only speeds up the core's next instructions."""
        for tiles in self._tiles.values():
            tiles.narrow()

    def read_codes(self, view: View) -> np.ndarray:
        if tiles := self._tiles.get(view.space):
            if tile := tiles.get(view):
                return tile.codes
            self._lay_out(tiles, view)
        form, array = self._locate(view)
        return form.read(array)

    def write_codes(self, view: View, codes: Any) -> None:
        if (tiles := self._tiles.get(view.space)) is not None:
            is_whole = getattr(codes, "shape", None) == view.shape and codes.dtype == view.dtype.codes
            if is_whole and (view in tiles or is_tile(view)):
                self._hold(view, Tile(codes if codes.flags.owndata else codes.copy("K")))  # it may lie in a buffer
                return
            self._lay_out(tiles, view)
        form, array = self._locate(view)
        form.write(array, codes)

    def copy(self, dst: View, src: View) -> None:
        if tile := dst.space in SPACES and dst.shape == src.shape and self._shared_tile(dst, src):
            self._hold(dst, tile)
        else:
            self.write_codes(dst, self.read_codes(src))

    def _shared_tile(self, dst: View, src: View) -> Tile | None:
        if src.space == "l1":
            return self._tiles["l1"].slice_of(src) if dst.space in ("l0a", "l0b") else None
        if self._loads and src.tensor in self._loads.constant and (dst in self._tiles[dst.space] or is_tile(dst)):
            return self._loads.tile(src.at(src.offset + self.gm_offset), partial(self.read_codes, src))
        return None

    def read_wide(self, view: View) -> np.ndarray:
        tile = self._tiles[view.space].get(view)
        return tile.wide(view.dtype) if tile else formats.encode(self.read(view), "fp32")

    def read(self, view: View) -> np.ndarray:
        return formats.decode(self.read_codes(view), view.dtype)

    def write(self, view: View, values: Any, mode: str = "rint", saturate: bool | None = None) -> None:
        self.write_codes(view, formats.encode(np.array(values, copy=None, ndmin=1), view.dtype, mode, saturate))

    def _locate_side(self, view: View) -> tuple[ArrayForm, np.ndarray]:
        """A side buffer is kept as a byte for each element, in the operand's layout, so any slice finds its own."""
        if view.space not in self._sides:
            self._sides[view.space] = np.full(2 * self.chip.buffers[view.space], UNWRITTEN, np.uint8)  # type: ignore[index]
        form = ArrayForm(view, TYPES["uint8"])
        return form, form.over(self._sides[view.space], view.address * 8 // min(8, view.dtype.bits))

    def read_side(self, view: View) -> np.ndarray:
        form, array = self._locate_side(view)
        return form.read(array)

    def write_side(self, view: View, codes: np.ndarray) -> None:
        form, array = self._locate_side(view)
        form.write(array, codes)

    def scalar(self, operand: Register | Immediate | float) -> Any:
        if isinstance(operand, Immediate):
            return self.immediates[operand.slot]
        if not isinstance(operand, Register):
            return operand
        # An instruction takes its registers when it is issued, which may be long before it runs.
        for position, value in reversed(self._registers.get(operand, ())):
            if position < self.position:
                return value
        return np.float32("nan")

    def set_register(self, register: Register, value: Any) -> None:
        if self.in_order:
            self._registers[register] = [(self.position, value)]
        else:
            self._registers.setdefault(register, []).append((self.position, value))
