"""Tensors, and the views of them that instructions take as operands."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property
from math import prod
from operator import index as as_index
from typing import Any

from npusim.dtypes import DType, as_dtype
from npusim.errors import Site, error, suggest
from npusim.isa import layouts
from npusim.isa.layouts import FRACTAL, LAYOUTS, TRANSPOSED, Axes, Pattern, Shape


def as_shape(shape: Any) -> Shape:
    return tuple(map(as_index, shape)) if isinstance(shape, tuple | list) else (as_index(shape),)


def show_shape(shape: Shape) -> str:
    return "×".join(map(str, shape)) or "1"


class Tensor:
    """Named bytes in one space. An on-chip tensor exists once in each core; a GM tensor is its own address space."""

    def __init__(
        self,
        name: str,
        space: str,
        shape: Shape,
        dtype: DType,
        layout: str = "row",
        addr: int = 0,
        role: str = "workspace",
        site: Site | None = None,
    ) -> None:
        if layout not in LAYOUTS:
            raise error("input", f"unknown layout '{layout}'. {suggest(layout, LAYOUTS)}", site)
        if len(shape) < {"row": 1, "interleaved": 3}.get(layout, 2) or min(shape) < 0:
            raise error("input", f"'{name}' cannot have the shape {list(shape)} in {layout} layout", site)
        self.name, self.space, self.shape, self.dtype = name, space, shape, dtype
        self.layout, self.addr, self.role, self.site = layout, addr, role, site
        strides, size = layouts.arrange(space, shape, dtype, layout)
        self.nbytes = dtype.nbytes(size)
        self.is_weight = False  # a running model has it in HBM, unlike an activation
        self.may_alias: bool | str = False  # laid over live tensors on purpose: any, or its "exact" twins
        self.size_guessed = False  # an output that may be larger than what its kernel is meant to write
        self.hand_placed = False  # whether its author chose its address
        self.follows = 0  # it moves along with the tensors before it, in steps of so many bytes, or else stays
        self.stages = 0  # of the ring that it is a slot of
        self._views: dict[tuple[Any, ...], View] = {}
        self.view = self.window(0, shape, strides, dtype, layout if layout in TRANSPOSED else "nd")

    def __repr__(self) -> str:
        return f"{self.name}: {self.space} {show_shape(self.shape)} {self.dtype}"

    def window(self, offset: int, shape: Shape, strides: Shape, dtype: DType | None = None, layout: str = "nd") -> View:
        """Any view of these bytes: `offset` is in bytes and `strides` in elements. Equal views are one object."""
        key = (offset, shape, strides, dtype or self.dtype, layout)
        view = self._views.get(key)
        if view is None:
            view = self._views[key] = View(self, *key)
        return view


class View:
    """A window on a tensor, cut with NumPy's indices. It names bytes and holds no values.

    It has a `shape`, a `dtype`, a `space`, a `layout` (`nd` for plain rows or columns) and `strides` in elements.
    """

    def __init__(self, tensor: Tensor, offset: int, shape: Shape, strides: Shape, dtype: DType, layout: str) -> None:
        self.tensor, self.space, self.offset = tensor, tensor.space, offset
        self.shape, self.strides, self.dtype, self.layout = shape, strides, dtype, layout
        self._parts: dict[Any, View] = {}
        # Instructions are interned by form, which leaves a GM view's place aside.
        self.gm_offset = offset if self.space == "gm" else 0
        self.form = tensor.window(0, shape, strides, dtype, layout) if self.gm_offset else self
        self.pattern: Pattern = self.form.pattern if self.gm_offset else self._measure()
        end = offset + self.pattern.span
        if self.pattern.width and (offset < 0 or end > tensor.nbytes):
            raise error(
                "bounds",
                f"bytes {offset}..{end - 1} are out of bounds for '{tensor.name}', which has {tensor.nbytes} "
                f"({max(-offset, end - tensor.nbytes)} too far)",
            )

    def _measure(self) -> Pattern:
        if not self.shape + self.strides:
            return Pattern(self.dtype.nbytes(1), ())
        if len(self.shape) != len(self.strides) or min((*self.shape, *self.strides), default=0) < 0:
            raise error("input", f"no view has the shape {list(self.shape)} with the strides {list(self.strides)}")
        if self.dtype.bits % 8:
            steps = sorted(stride for extent, stride in self.axes if extent > 1 and stride)
            if any(stride % self.dtype.per_whole_bytes for stride in steps[steps[:1] == [1] :]):
                raise error("alignment", f"each run of {self.dtype} in '{self.tensor.name}' must start on a whole byte")
        return layouts.byte_pattern(self.axes, self.dtype)

    def __repr__(self) -> str:
        return f"'{self.tensor.name}' ({self.space.upper()}, {show_shape(self.shape)} {self.dtype})"

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Any:
        return (self[i] for i in range(len(self)))

    def __bool__(self) -> bool:
        return True

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements, padding aside."""
        return prod(self.shape)

    @property
    def address(self) -> int:
        """The first byte, within the buffer or the GM tensor."""
        return self.tensor.addr + self.offset

    @property
    def fractal(self) -> tuple[int, int]:
        """The rows and columns of one tile of a fractal layout."""
        width = layouts.fractal_width(self.space, self.dtype)
        return (FRACTAL, width) if self.layout in ("nz", "zz") else (width, FRACTAL)

    @cached_property
    def axes(self) -> Axes:
        """The (extent, stride) pairs that walk the stored elements; for ZN and NN, those of the transpose."""
        shape, strides, layout = self.shape, self.strides, self.layout
        if layout in ("zn", "nn"):
            shape, strides, layout = _swap_last(shape), _swap_last(strides), TRANSPOSED[layout]
        return layouts.physical_axes(shape, strides, layout, layouts.fractal_width(self.space, self.dtype))

    def at(self, offset: int) -> View:
        """The same form at another byte offset in the tensor."""
        return self.tensor.window(offset, self.shape, self.strides, self.dtype, self.layout)

    def as_strided(self, shape: Iterable[int], strides: Iterable[int]) -> View:
        """Any plain view of the tensor that starts where this one does. `strides` are in elements."""
        return self.tensor.window(self.offset, tuple(map(as_index, shape)), tuple(map(as_index, strides)), self.dtype)

    def __getitem__(self, index: Any) -> View:
        if index.__class__ is not tuple and index.__class__ is not slice and self.shape and hasattr(index, "__index__"):
            at = as_index(index)
            return self._item(at) if at >= 0 else self._cut(index)
        # Kernels cut the same few windows in their inner loops, so remember them. Slices cannot be dictionary keys.
        try:
            if index.__class__ is tuple:
                rows, columns = index
                key: Any = (rows.start, rows.stop, rows.step, columns.start, columns.stop, columns.step)
            else:
                key = (index.start, index.stop, index.step)
            part = self._parts.get(key)
        except (AttributeError, ValueError, TypeError):  # no slices, or their bounds are registers
            key = None
        if key is None:
            return self._cut(index)
        if part is None:
            part = self._parts[key] = self._cut(index)
        return part

    def _item(self, index: int) -> View:
        """A row or an element, as loops over scalars and lookups ask for one after another."""
        if self.layout != "nd" or self.dtype.bits % 8 or not 0 <= index < self.shape[0]:
            return self._cut(index)
        offset = self.offset + index * self.strides[0] * self.dtype.bits // 8
        return self.tensor.window(offset, self.shape[1:], self.strides[1:], self.dtype)

    def _cut(self, index: Any) -> View:
        items = list(index) if isinstance(index, tuple) else [index]
        spare, gap = len(self.shape), len(items)
        for number, item in enumerate(items):
            if item is ...:
                gap = min(gap, number)
            elif item is not None:
                spare -= 1
        if spare < 0:
            raise error("bounds", f"too many indices for {self}")
        items[gap : gap + 1] = [slice(None)] * spare
        shape, strides, moved, axis = [], [], 0, 0
        for item in items:
            if item is None:
                shape.append(1)
                strides.append(0)
                continue
            start, count, step = self._range(item, axis)
            if self.layout != "nd" and axis >= self.ndim - 2:
                moved += self._fractal_offset(item, axis, start, step)
            else:
                moved += start * self.strides[axis]
            if isinstance(item, slice):
                shape.append(count)
                strides.append(self.strides[axis] * step)
            axis += 1
        if moved * self.dtype.bits % 8:
            raise error("alignment", f"a slice of {self} must start on a whole byte")
        offset = self.offset + self.dtype.nbytes(moved)
        return self.tensor.window(offset, tuple(shape), tuple(strides), self.dtype, self.layout)

    def _range(self, item: Any, axis: int) -> tuple[int, int, int]:
        """Start, count and step. Unlike NumPy, which clips a slice, the chip would run past the end."""
        extent = self.shape[axis]
        if item.__class__ is slice and item.step is None:
            start, stop = item.start, item.stop
            if start is stop is None:
                return 0, extent, 1
            if start.__class__ is stop.__class__ is int and 0 <= start <= stop <= extent:
                return start, stop - start, 1
        if isinstance(item, slice):
            start = 0 if item.start is None else as_index(item.start)
            stop = extent if item.stop is None else as_index(item.stop)
            step = 1 if item.step is None else as_index(item.step)
            shown, stop = f"{start}:{stop}", stop + extent * (stop < 0)
            start += extent * (start < 0 and (item.stop is None or not _is_register(item.start)))
        else:
            start = as_index(item)
            shown, start = str(start), start + extent * (start < 0 and not _is_register(item))
            stop, step = start + 1, 1
        if step < 1:
            raise error("input", f"a slice of {self} needs a positive step, not {step}")
        if start < 0 or stop < 0 or max(start, stop) > extent:
            overrun = max(-start, -stop, start - extent, stop - extent)
            raise error("bounds", f"[{shown}] is out of bounds for axis {axis} of {self}, by {overrun}")
        return start, len(range(start, stop, step)), step

    def _fractal_offset(self, item: Any, axis: int, start: int, step: int) -> int:
        side = axis - (self.ndim - 2)
        tile = self.fractal[side]
        if isinstance(item, slice) and step == 1:
            if self.layout == ("nz", "zn")[side]:  # along this axis the tiles join up, so any start will do
                return start * self.fractal[1 - side]
            if start % tile == 0:
                return start // tile * self.strides[axis]
        raise error(
            "alignment",
            f"{self} is in {self.layout.upper()} layout: axis {axis} takes a plain slice "
            f"that starts at a multiple of {tile}",
        )

    @cached_property
    def T(self) -> View:
        """The same bytes with the last two axes exchanged."""
        shape, strides = _swap_last(self.shape), _swap_last(self.strides)
        return self.tensor.window(self.offset, shape, strides, self.dtype, TRANSPOSED[self.layout])

    def transpose(self, *axes: Any) -> View:
        """The same bytes with the axes in another order."""
        order = as_shape(axes[0] if len(axes) == 1 else axes)
        if self.layout != "nd" or sorted(order) != list(range(self.ndim)):
            raise error("input", f"cannot put the axes of {self} in the order {order}")
        return self.as_strided(tuple(self.shape[a] for a in order), tuple(self.strides[a] for a in order))

    def reshape(self, *extents: Any) -> View:
        """The same elements in another shape, where strides can express it. One extent may be -1."""
        shape = as_shape(extents[0] if len(extents) == 1 else extents)
        shape = tuple(self.size // max(1, -prod(shape)) if extent == -1 else extent for extent in shape)
        if shape == self.shape:
            return self
        if self.layout == "nd" and prod(shape) == self.size:
            merged, (steps,) = layouts.merge_axes(self.shape, [self.strides])
            left, strides = list(zip(merged, steps, strict=True)), []
            count, stride = left.pop()
            for extent in reversed(shape):
                if count == 1 and extent > 1:
                    count, stride = left.pop()
                if extent and count % extent:
                    break
                strides.append(stride)
                count, stride = count // max(1, extent), stride * extent
            else:
                return self.as_strided(shape, tuple(reversed(strides)))
        raise error("input", f"cannot see {self}, with strides {list(self.strides)}, as {show_shape(shape)}")

    def broadcast_to(self, shape: Any) -> View:
        """The same bytes repeated along new axes, or along axes of extent 1."""
        shape = as_shape(shape)
        if shape == self.shape:
            return self
        new = len(shape) - self.ndim
        pairs = list(zip(self.shape, shape[max(0, new) :], self.strides, strict=False))
        if new < 0 or self.layout != "nd" or any(have not in (1, want) for have, want, _ in pairs):
            raise error("input", f"{self} does not broadcast to {show_shape(shape)}")
        return self.as_strided(shape, (0,) * new + tuple(stride * (have == want) for have, want, stride in pairs))

    def reinterpret(self, dtype: object) -> View:
        """The same bytes as another type. The last axis changes with the width."""
        new = as_dtype(dtype)
        old_bits, new_bits = self.dtype.bits, new.bits
        if old_bits == new_bits:
            return self.tensor.window(self.offset, self.shape, self.strides, new, self.layout)
        scaled = (*self.strides[:-1], *self.shape[-1:])
        if self.layout != "nd" or self.strides[-1:] != (1,) or any(value * old_bits % new_bits for value in scaled):
            raise error("alignment", f"the rows of {self} are not whole elements of {new}")
        *strides, columns = (value * old_bits // new_bits for value in scaled)
        return self.tensor.window(self.offset, (*self.shape[:-1], columns), (*strides, 1), new)


def _swap_last(values: Shape) -> Shape:
    return (*values[:-2], *values[:-3:-1])


def _is_register(index: object) -> bool:
    """A negative index that a kernel has computed lies before its table, and does not count from the end."""
    return hasattr(index, "register")
