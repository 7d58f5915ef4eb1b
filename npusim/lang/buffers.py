"""Allocation in the on-chip buffers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from operator import index
from typing import Any

from npusim.dtypes import BLOCK, DType, as_dtype, unpacked
from npusim.errors import NpusimError, Site, error
from npusim.hardware.model import Hardware
from npusim.isa import layouts
from npusim.isa.layouts import Shape, round_up
from npusim.isa.views import Tensor, View, as_shape, show_shape

MAX_STAGES = 256
_MOST_LISTED = 256
"""A buffer that overflows with more tensors than this is refused at once, since they may never end."""
_RING_STAGES = ContextVar[Mapping[Site, int] | None]("ring_stages", default=None)


@contextmanager
def ring_stages(stages: Mapping[Site, int]) -> Iterator[None]:
    """Traces that start within give the rings of these lines at least so many stages, so that advice can try them."""
    token = _RING_STAGES.set(stages)
    try:
        yield
    finally:
        _RING_STAGES.reset(token)


class TensorPool:
    """The on-chip tensors of a launch. Cores that allocate alike get the same objects, and so the same instructions."""

    def __init__(self, spread: bool) -> None:
        self.spread = spread  # whether UB tensors may be padded apart, to start in different bank groups
        self.least_stages = _RING_STAGES.get() or {}
        self.known: dict[tuple[Any, ...], Tensor] = {}
        self._taken, self._uses = set[str](), Counter[str]()

    def get(self, name: str, space: str, shape: Shape, dtype: DType, layout: str, addr: int, site: Site) -> Tensor:
        key = (name, space, shape, dtype, layout, addr)
        if key not in self.known:
            unique = name
            while unique in self._taken:
                self._uses[name] += 1
                unique = f"{name}_{self._uses[name] + 1}"
            self._taken.add(unique)
            self.known[key] = Tensor(unique, space, shape, dtype, layout, addr, site=site)
        return self.known[key]


class PaddingOverflow(Exception):
    """The tensors fit a buffer only without the padding between them."""


class Buffer:
    """One of a core's buffers, such as `core.ub`. `size` and `free` are in bytes."""

    def __init__(
        self,
        space: str,
        chip: Hardware,
        tensors: TensorPool,
        locate: Callable[[str | None], tuple[Site, str]],
        rings: dict[View, Ring],
    ) -> None:
        self.space, self.size = space, chip.buffers.get(space, 0)  # type: ignore[call-overload]
        self._chip, self._tensors, self._locate, self._all_rings = chip, tensors, locate, rings
        self._live: list[Tensor] = []
        self._rings = self._padding = self._top = 0

    @property
    def free(self) -> int:
        return self.size - self._top + self._padding

    def alloc(
        self, shape: Any, dtype: object, *, layout: str | None = None, name: str | None = None, addr: int | None = None
    ) -> View:
        """A new tensor. Matrices take the buffer's own layout by default, and rows are padded to 32 bytes."""
        site, name = self._locate(name)
        return self._place(name or self.space, shape, dtype, layout, addr, site, len(self._live))

    def ring(
        self,
        stages: int,
        shape: Any,
        dtype: object,
        *,
        layout: str | None = None,
        name: str | None = None,
        addr: int | None = None,
    ) -> Ring:
        """`stages` tensors to use in turn: 2 is double buffering. From `addr`, they lie end to end."""
        if not 1 <= stages <= MAX_STAGES:
            raise error("input", f"a ring has from 1 to {MAX_STAGES} stages, not {stages}")
        site, name = self._locate(name)
        name, turn = name or self.space, self._rings
        self._rings += 1
        stages = max(stages, self._tensors.least_stages.get(site, 0))
        names = [f"{name}_{slot}" for slot in range(stages)] if stages > 1 else [name]
        slots = []
        for each in names:
            slots.append(self._place(each, shape, dtype, layout, addr, site, turn))
            tensor = slots[-1].tensor
            tensor.stages = stages
            if addr is not None:
                addr = round_up(tensor.addr + self._footprint(tensor), self._alignment(tensor.dtype, tensor.layout))
        self._all_rings[slots[0]] = ring = Ring(slots)
        return ring

    def _place(
        self, name: str, shape: Any, dtype: object, layout: str | None, addr: int | None, site: Site, turn: int
    ) -> View:
        extents, element = as_shape(shape), as_dtype(dtype)
        if element.name in self._chip.cube.unpacked_types and self.space != "ub":
            element = unpacked(element)
        layout = layout or self._natural_layout(extents)
        hand_placed, follows = addr is not None, BLOCK * (addr is None)
        if addr is None:
            addr = round_up(self._top, self._alignment(element, layout))
            if (banks := self._chip.vector.banks) and self.space == "ub" and self._tensors.spread:
                # Operands that start half of the bank groups apart never read one group in the same cycle.
                period = banks.groups * BLOCK
                padding = (turn % 2 * period // 2 - addr) % period
                if padding % self._alignment(element, layout) == 0:
                    addr, self._padding, follows = addr + padding, self._padding + padding, period
        elif (addr := index(addr)) < 0:
            raise error("bounds", f"'{name}' cannot lie at the negative address {addr}")
        elif addr % (alignment := self._alignment(element, layout)):
            message = f"'{name}' is at byte {addr} of {self.space.upper()}, which needs a multiple of {alignment} bytes"
            raise error("alignment", message)
        tensor = self._tensors.get(name, self.space, extents, element, layout, addr, site=site)
        tensor.hand_placed, tensor.follows = tensor.hand_placed or hand_placed, follows
        self._live.append(tensor)
        self._top = max(self._top, addr + self._footprint(tensor))
        if len(self._live) > _MOST_LISTED:
            self.require_fit()
        return tensor.view

    def _footprint(self, tensor: Tensor) -> int:
        """FB keeps more than its number for each scale."""
        return max(tensor.nbytes, tensor.view.size * self._chip.fixpipe.scale_bytes * (self.space == "fb"))

    def _natural_layout(self, shape: Shape) -> str:
        matrix = {"l1": "nz", "l0a": self._chip.cube.a_layout, "l0b": "zn", "l0c": "nz"}
        return matrix.get(self.space, "row") if len(shape) > 1 else "row"

    def _alignment(self, dtype: DType, layout: str) -> int:
        fractal = dtype.nbytes(layouts.FRACTAL**2) if self.space == "l0c" and layout != "row" else 0
        return max(fractal, self._chip.alignment.get(self.space, BLOCK))  # type: ignore[call-overload]

    def mark(self) -> tuple[int, ...]:
        return len(self._live), self._rings, self._padding, self._top

    def release(self, mark: tuple[int, ...]) -> None:
        """Later tensors lie as if the released ones had never been, so cores that skip a scope still agree."""
        self.require_fit()
        count, self._rings, self._padding, self._top = mark
        del self._live[count:]

    def require_fit(self) -> None:
        if self._top > self.size and self._padding:
            raise PaddingOverflow
        if self._top > self.size + self._chip.spare_buffers.get(self.space, 0):  # type: ignore[call-overload]
            raise self._overflow()

    def _overflow(self) -> NpusimError:
        space, live = self.space.upper(), self._live
        if not self.size:
            return error("unsupported", f"{self._chip.name} has no {space} buffer for '{live[0].name}'", live[0].site)
        lines = [f"{space} overflows: {self._top:,} B needed, {self.size:,} B available on {self._chip.name}"]
        width, sizes = max(len(tensor.name) for tensor in live), {tensor: self._footprint(tensor) for tensor in live}
        lines += [
            f"  {t.name:{width}}  {size:>11,} B  at {t.addr:<9,}  {show_shape(t.shape)} {t.dtype}  {t.site or ''}"
            for t, size in sizes.items()
        ]
        largest, total = max(live, key=lambda tensor: tensor.nbytes), sum(map(self._footprint, live))
        scaling = sum(sizes[tensor] for tensor in live if tensor.view.size == largest.view.size)
        if total > self.size > total - scaling:
            fits = largest.view.size * (self.size - total + scaling) // scaling
            fits -= fits % largest.dtype.per_block
            lines.append(f"  The largest size that fits is {fits:,} elements in place of {largest.view.size:,}.")
        return error("capacity", "\n".join(lines), next(t.site for t in live if t.addr + sizes[t] > self.size))


class Ring:
    """Tensors that take turns, as `core.ub.ring` gives them. `ring[i]` is a slot.

    `slot` is the number of the last one handed out. Set it to -1 to start again from the first.
    """

    def __init__(self, slots: list[View]) -> None:
        self._slots, self._fitted, self.slot = slots, [dict[Any, View]() for _ in slots], -1
        self.turns = 0

    def __repr__(self) -> str:
        return "a whole ring (take a slot with next())"

    def __len__(self) -> int:
        return len(self._slots)

    def __getitem__(self, slot: int) -> View:
        return self._slots[slot]

    def next(self, *part: int | slice | View) -> View:
        """The next slot: whole, or cut to the given extents, the given slices' lengths, or a view's shape."""
        slot = self.slot = (self.slot + 1) % len(self._slots)
        self.turns += 1
        try:
            return self._fitted[slot][part]
        except (KeyError, TypeError):
            shape = _extents(part)
            if shape not in self._fitted[slot]:
                self._fitted[slot][shape] = _fit(self._slots[slot], shape)
            return self._fitted[slot][shape]


def _extents(part: tuple[Any, ...]) -> Shape:
    if len(part) == 1 and isinstance(part[0], View | tuple):
        part = part[0].shape if isinstance(part[0], View) else part[0]
    return tuple([index(it.stop) - index(it.start or 0) if isinstance(it, slice) else index(it) for it in part])


def _fit(slot: View, shape: Shape) -> View:
    view = slot[tuple(map(slice, shape))]
    if view.layout == "nd":
        return view
    # The Cube expects a smaller matrix to be compact, not a corner of the larger one.
    strides, _ = layouts.arrange(slot.space, view.shape, slot.dtype, slot.layout)
    return slot.tensor.window(slot.offset, view.shape, strides, slot.dtype, slot.layout)
