"""Copies between spaces: the memory transfer engines, image to columns, and FixPipe on the way out of L0C."""

from dataclasses import dataclass
from functools import cached_property
from math import ceil, prod
from typing import Any, ClassVar

import numpy as np

from npusim.dtypes import BLOCK
from npusim.errors import error, suggest
from npusim.hardware.model import Hardware, Path
from npusim.isa import formats
from npusim.isa.instruction import (
    OTHER_UNITS,
    PIPES_OF,
    SPACES_OF,
    CoreState,
    Cost,
    Immediate,
    Instruction,
    Register,
    lacking,
    require_alignment,
    require_scalar,
    require_space,
)
from npusim.isa.layouts import FRACTAL, round_up
from npusim.isa.overlap import overlaps_itself
from npusim.isa.views import View

ATOMICS = {"add": np.add, "max": np.maximum, "min": np.minimum}
MAX_MATRIX_PITCH = 65535


@dataclass(eq=False, repr=False)
class Transfer(Instruction):
    """What all copies share.

    `bypass` keeps GM data out of L2, and `atomic` combines a store with what GM holds. Where a chip has paths between
    the cores of a group, a vector core's L1 is its cube core's, and a cube core's UB is that of vector core `peer`.
    """

    op: ClassVar[str] = "copy"
    dst: View
    src: View
    atomic: str | None = None
    bypass: bool = False
    peer: int | None = None

    @property
    def reads(self) -> tuple[View, ...]:
        return (self.src,)

    @property
    def writes(self) -> tuple[View, ...]:
        return (self.dst,)

    @property
    def aligned(self) -> tuple[View, ...]:
        """The views that must start on a boundary, if they are on the chip."""
        return self.src, self.dst

    @property
    def path_name(self) -> str:
        return f"{self.src.space}_to_{self.dst.space}"

    @property
    def nbytes(self) -> int:
        """What crosses the path."""
        view = self.gm or self.dst
        if view.space in ("l0a", "l0b") and view.layout != "nd":
            rows, columns = map(round_up, view.shape, view.fractal)
            return view.dtype.nbytes(rows * columns)
        return view.pattern.nbytes if self.gm or view.layout != "nd" else view.dtype.nbytes(view.size)

    @property
    def commands(self) -> int:
        """The chip's instructions that this stands for: one for each row, where a conversion cannot step so far."""
        src, axis = self.src, int(self.dst.layout == "zn")
        converts = src.space == "gm" and src.layout == "nd" and self.dst.layout in ("nz", "zn")
        return src.shape[axis] if converts and src.strides[axis] > MAX_MATRIX_PITCH else 1

    def path(self, chip: Hardware) -> Path:
        source, target = self.src.space, self.dst.space
        path = chip.path(source, target)
        if path is None:
            what = f"path from {source.upper()} to {target.upper()}"
            raise lacking(chip, what, lambda other: other.path(source, target), _detour(chip, source, target))
        return path

    def bind(self, chip: Hardware, kind: str) -> None:
        self.pipe = self.path(chip).pipe
        spaces = {self.src.space, self.dst.space}
        if self.pipe not in PIPES_OF[kind] or spaces.isdisjoint(SPACES_OF[kind][1:]):
            raise error("unsupported", f"a {kind} core cannot copy {self.src} to {self.dst}. {OTHER_UNITS}")
        if kind == "cube" and "ub" in spaces and self.peer not in range(chip.vector_cores_per_cube):
            raise error("input", "a cube core has no UB: say which of its vector cores you mean, as in peer=0")
        for view in self.aligned:
            if view.space != "gm":
                require_alignment(view, chip.alignment.get(view.space, BLOCK), "a copy")  # type: ignore[call-overload]
        if overlaps_itself(self.dst):
            raise error("race", f"the rows of {self.dst} overlap each other, and a copy writes them in no fixed order")
        if self.atomic is not None:
            require_space(self.dst, ("gm",), "the target of an atomic copy")
            if self.atomic not in ATOMICS:
                raise error("input", f"unknown atomic '{self.atomic}'. {suggest(self.atomic, ATOMICS)}")

            def has_atomic(other: Hardware) -> bool:
                return self.atomic in other.atomic_ops and self.dst.dtype.name in other.atomic_types

            if not has_atomic(chip):
                raise lacking(chip, f"atomic {self.atomic} of {self.dst.dtype}", has_atomic)

    def cost(self, chip: Hardware) -> Cost:
        return self._moving(chip, 0)

    def _moving(self, chip: Hardware, converting: float) -> Cost:
        """A path to or from GM counts in cycles of the memory system."""
        path, cycle = self.path(chip), chip.memory_cycle if self.gm else 1
        data = max(converting, self.nbytes / path.bytes_per_cycle * cycle)
        return Cost(path.startup * self.commands * cycle + ceil(data), path.latency * cycle)

    def _deliver(self, memory: CoreState, values: np.ndarray) -> None:
        if self.atomic:
            values = ATOMICS[self.atomic](memory.read(self.dst), formats.round_to(values, self.dst.dtype))
        memory.write(self.dst, values)


@dataclass(eq=False, repr=False)
class Copy(Transfer):
    """Bursts of bytes, or a change of layout on the way.

    A load into UB fills the last 32-byte block of each burst: with `pad`, or else with rubbish.
    `margins` are further elements of padding before and after each burst, the first of which starts a block.
    With `blocks` it is the plain form, which moves whole blocks only.
    """

    pad: float | None = None
    blocks: bool = False
    margins: tuple[int, int] = (0, 0)

    @property
    def aligned(self) -> tuple[View, ...]:
        return (self.src, self.padding[0]) if self.margins[0] else super().aligned

    @cached_property
    def padding(self) -> tuple[View, ...]:
        dst = self.dst
        if dst.space != "ub" or dst.layout != "nd":
            return ()
        used = round_up(dst.shape[-1], dst.dtype.per_whole_bytes)
        left, right = self.margins
        spare = right + -dst.dtype.nbytes(left + used + right) % BLOCK * 8 // dst.dtype.bits
        spare -= spare % dst.dtype.per_whole_bytes  # a block may end within a group of 6-bit codes
        sides = (dst.offset - dst.dtype.nbytes(left), left), (dst.offset + dst.dtype.nbytes(used), spare)
        return tuple(dst.tensor.window(at, (*dst.shape[:-1], n), dst.strides, dst.dtype) for at, n in sides if n)

    @property
    def writes(self) -> tuple[View, ...]:
        return (self.dst,) if self.pad is None else (self.dst, *self.padding)

    @property
    def spoils(self) -> tuple[View, ...]:
        return self.padding if self.pad is None else ()

    def bind(self, chip: Hardware, kind: str) -> None:
        src, dst = self.src, self.dst
        if any(self.margins) and (dst.space != "ub" or dst.layout != "nd" or min(self.margins) < 0):
            raise error("input", "margins count elements of padding around each row of a load into UB")
        super().bind(chip, kind)
        widens_bias = dst.space == "bt" and src.dtype.is_float and dst.dtype.name == "fp32"

        def takes_bias(other: Hardware) -> bool:
            return other.cube.bias_types is None or src.dtype.name in other.cube.bias_types

        if dst.space == "bt" and not takes_bias(chip):
            raise lacking(chip, f"bias of {src.dtype}", takes_bias, "Convert it to fp32 first.")
        if src.dtype.name != dst.dtype.name and not widens_bias:
            raise error("unsupported", f"a copy from {src} to {dst} cannot change the type; use cast")
        if self.pad is not None:
            require_scalar(self.pad, "pad")
        if self.padding and dst.ndim > 1 and dst.shape[-2] > 1 and dst.strides[-2] < dst.dtype.per_block:
            raise error(
                "alignment",
                f"the elements of {src} lie apart, and a load gives each a block of {BLOCK} bytes to itself. "
                f"Load them into one column of a tensor of {dst.size}×{dst.dtype.per_block}.",
            )
        if src.space == "ub" and src.layout == "nd" and src.ndim > 1 and src.shape[-2] > 1 and src.strides[-2] == 1:
            raise error(
                "alignment",
                f"the elements of {dst} lie apart, and a store takes each from a block of {BLOCK} bytes of its own. "
                f"Use broadcast to spread {src} over {src.size}×{src.dtype.per_block}, and copy one column of that.",
            )
        if self.blocks and (length := dst.dtype.nbytes(dst.shape[-1])) % BLOCK:
            raise error(
                "alignment",
                f"a block copy moves multiples of {BLOCK} bytes, but each row of {dst} has {length}. "
                "Leave out `blocks` for the padded form.",
            )
        if src.space == "gm" and src.layout == "nd" and dst.layout != "nd" and dst.dtype.name != "e8m0":
            along = -1 if dst.layout in ("nz", "zz") else -2
            if src.strides[along] != 1 and src.shape[along] > 1:
                raise error(
                    "unsupported",
                    f"a load cannot transpose {src} into the {dst.layout.upper()} layout of {dst}: "
                    "row-major data goes to NZ, and column-major data to ZN",
                )

    def check_place(self, chip: Hardware, place: View) -> None:
        if self.dst.dtype.bits == place.dtype.bits or place.dtype.name != self.dst.dtype.name:
            return
        alignment, multiple, pitch = chip.cube.unpack_alignment, chip.cube.unpack_row_multiple, max(place.strides)
        what = f"a load that unpacks {place.dtype}"
        if place.offset % alignment:
            raise error(
                "alignment", f"{place} starts at byte {place.offset}, but {what} needs a multiple of {alignment}"
            )
        if place.layout == "nd" and pitch % multiple:
            message = f"the leading dimension of {place} is {pitch} elements, but {what} needs a multiple of {multiple}"
            raise error("alignment", message)

    def execute(self, memory: CoreState) -> None:
        if self.atomic or self.src.dtype.name != self.dst.dtype.name:
            self._deliver(memory, memory.read(self.src))
        else:
            memory.copy(self.dst, self.src)
        for view in self.padding:
            if self.pad is None:
                memory.write_codes(view.reinterpret("uint8"), 0xFF)
            else:
                memory.write(view, memory.scalar(self.pad))


@dataclass(eq=False, repr=False)
class Drain(Transfer):
    """Results out of L0C, with an optional ReLU, then a scale for the tensor or for each column, then a cast."""

    scale: View | Register | float | None = None
    offset: int = 0
    relu: bool = False
    unit_flag: int = 0

    @property
    def reads(self) -> tuple[View, ...]:
        return (self.src, self.scale) if isinstance(self.scale, View) else (self.src,)

    def bind(self, chip: Hardware, kind: str) -> None:
        super().bind(chip, kind)
        source, target = self.src.dtype.name, self.dst.dtype.name

        def has_cast(other: Hardware) -> bool:
            casts = other.fixpipe.casts if self.scale is None else other.fixpipe.scaled_casts
            return target in casts.get(source, ())

        if not has_cast(chip):
            how = "unscaled" if self.scale is None else "scaled"
            raise lacking(chip, f"{how} conversion from {source} to {target} on the way out of L0C", has_cast)
        if isinstance(self.scale, View):
            require_space(self.scale, ("fb",), "a scale for each column")
            if self.scale.shape != self.src.shape[-1:]:
                raise error("input", f"{self.scale} must hold one scale for each column of {self.src}")
        elif self.scale is not None:
            require_scalar(self.scale, "scale")
        if self.offset and (self.scale is None or self.dst.dtype.bits != 8 or self.dst.dtype.is_float):
            raise error("unsupported", "only a scaled 8-bit integer result takes an offset")
        require_unit_flag(self.unit_flag, chip)

    def cost(self, chip: Hardware) -> Cost:
        rate = chip.fixpipe.elements_per_cycle
        converting = self.src.shape[0] * round_up(self.src.shape[1], FRACTAL) / rate if rate else 0
        return self._moving(chip, converting)

    def execute(self, memory: CoreState) -> None:
        values = memory.read(self.src)
        if self.relu:
            values = np.maximum(values, 0)
        if self.scale is not None:
            scale: Any = memory.read(self.scale) if isinstance(self.scale, View) else memory.scalar(self.scale)
            offset, signed = self.offset, self.dst.dtype.name == "int8"
            if isinstance(self.scale, View) and self.scale.dtype.name == "int64":
                values, scale, offset, signed = _apply_words(values, scale)
            dropped = 23 - memory.chip.fixpipe.scale_fraction_bits
            scale = (np.asarray(scale, np.float32).view(np.uint32) >> dropped << dropped).view(np.float32)
            values = values.astype(np.float32) * scale
            if not self.dst.dtype.is_float and self.dst.dtype.bits == 8:
                values = np.clip(np.rint(values), -256, 255) + offset
                values = np.clip(values, -128 * signed, 255 - 128 * signed)
                # A word's own sign bit may differ from dst's type, which then takes the same bits.
                values = (values + 128) % 256 - 128 if self.dst.dtype.name == "int8" else values % 256
        self._deliver(memory, values)


def _apply_words(values: np.ndarray, words: np.ndarray) -> tuple[Any, ...]:
    """The values after the shift that the chip's 8-byte scale words ask for, and their scale, offset and signedness."""
    if values.dtype.kind == "i":
        shifted = np.clip(values >> ((words >> 32 & 15) + 1), -(2**15), 2**15 - 1)
        values = np.where(words >> 36 & 1, shifted, values)
    return values, words.astype(np.uint32).view(np.float32), words << 18 >> 55, words >> 46 & 1


def _detour(chip: Hardware, source: str, target: str) -> str:
    """Advice on the spaces that join two which have no path of their own."""
    stops = [via.upper() for via in SPACES_OF["core"] if chip.path(source, via) and chip.path(via, target)]
    return f"Copy through {' or '.join(stops)}." if stops else ""


def require_unit_flag(value: int, chip: Hardware) -> None:
    if value not in (0, 2, 3):
        raise error("input", f"unit_flag is 0 (off), 2 (keep the state) or 3 (hand over), not {value!r}")
    if value and not chip.cube.unit_flag:
        raise lacking(chip, "unit flag", lambda other: other.cube.unit_flag)


Pair = tuple[int, int]


@dataclass(eq=False, repr=False)
class ImageToColumns(Transfer):
    """Unrolls the windows of an image [channels, rows, columns] into a matrix: [taps, windows] in L0B, or its
    transpose in L0A. It costs what a plain load of that matrix does.

    Taps count through channel, window row and window column, from `first_tap`, and last through a fourth axis of the
    image, if it has one (NC1HWC0). Windows run `across` to a row, and are taken from `first_window`. Window 0 starts
    `padding` above and to the left of the image, and whatever lies outside it is `pad`, or zero.
    """

    op: ClassVar[str] = "im2col"
    window: Pair = (1, 1)
    across: int = 1
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    dilation: Pair = (1, 1)
    first_tap: int = 0
    first_window: int = 0
    pad: Register | Immediate | float | None = None
    transposed: bool = False

    def arguments(self) -> dict[str, Any]:
        return {**super().arguments(), "window": self.window, "across": self.across}

    @property
    def _taps_first(self) -> bool:
        return (self.dst.space == "l0b") != self.transposed

    @property
    def extents(self) -> tuple[int, ...]:
        """Taps and windows."""
        return self.dst.shape if self._taps_first else self.dst.shape[::-1]

    def bind(self, chip: Hardware, kind: str) -> None:
        dst, src = self.dst, self.src
        require_space(src, ("l1",), "the image of im2col")
        require_space(dst, ("l0a", "l0b"), "the target of im2col")
        if src.ndim not in (3, 4) or src.layout != "nd" or not src.size or dst.ndim != 2:
            raise error(
                "input", f"im2col unrolls [channels, rows, columns] in row layout to a matrix, not {src} to {dst}"
            )
        if src.dtype is not dst.dtype or src.dtype.bits % 8:
            raise error("unsupported", f"im2col needs one type of whole bytes, but got {src} and {dst}")
        if min(*self.window, self.across, *self.stride, *self.dilation) < 1:
            raise error("input", "the window, across, stride and dilation of im2col must be positive")
        if self.first_window < 0:
            raise error("bounds", f"im2col cannot start at window {self.first_window}")
        if self.pad is not None:
            require_scalar(self.pad, "pad")
        taps, end = len(src) * prod((*self.window, *src.shape[3:])), self.first_tap + self.extents[0]
        if self.first_tap < 0 or end > taps:
            raise error("bounds", f"im2col takes taps {self.first_tap}..{end - 1}, but a window of {src} has {taps}")
        # The rows of a channel may be packed, so only the channels need to start on a block.
        Transfer.bind(Copy(dst, src[:, 0, :1] if src.ndim == 3 else src[:, 0, 0]), chip, kind)
        require_alignment(dst, dst.dtype.nbytes(prod(dst.fractal)), "im2col")
        self.pipe = self.path(chip).pipe

    @cached_property
    def _places(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each tap's channel, and for each place in a window the pixels that it reads. One past the last is outside."""
        (taps, windows), (height, width), group = self.extents, self.src.shape[1:3], prod(self.src.shape[3:])
        numbers = np.arange(self.first_tap, self.first_tap + taps)
        outer, place, inner = np.unravel_index(numbers, (len(self.src), prod(self.window), group))
        within = np.divmod(np.arange(prod(self.window)), self.window[1])
        corners = np.divmod(np.arange(self.first_window, self.first_window + windows), self.across)
        row, column = (
            np.add.outer(within[axis] * self.dilation[axis], corners[axis] * self.stride[axis] - self.padding[axis])
            for axis in (0, 1)
        )
        inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
        return outer * group + inner, place, np.where(inside, row * width + column, height * width)

    def execute(self, memory: CoreState) -> None:
        channel, place, pixels = self._places
        read, write = (memory.read_codes, memory.write_codes) if self.pad is None else (memory.read, memory.write)
        first, image = channel.min(), read(self.src)
        image = np.moveaxis(image, -1, 1) if image.ndim == 4 else image
        image = image.reshape(-1, prod(self.src.shape[1:3]))[first : channel.max() + 1]
        flat = np.full((len(image), image.shape[1] + 1), memory.scalar(self.pad or 0), image.dtype)
        flat[:, :-1] = image
        matrix = flat.take(pixels, axis=1)[channel - first, place]
        write(self.dst, matrix if self._taps_first else matrix.T)


@dataclass(eq=False, repr=False)
class Fill(Instruction):
    """A constant into L1, L0A or L0B. It takes the pipe and the rate of the path that loads that buffer."""

    op: ClassVar[str] = "fill"
    reads = ()
    dst: View
    value: Register | Immediate | float

    @property
    def writes(self) -> tuple[View, ...]:
        return (self.dst,)

    def _path(self, chip: Hardware) -> Path | None:
        space = self.dst.space
        return chip.path("gm" if space == "l1" else "l1", space) if space in chip.cube.fills else None

    def bind(self, chip: Hardware, kind: str) -> None:
        if not (path := self._path(chip)):
            raise lacking(chip, f"fill of {self.dst.space.upper()}", self._path)
        if self.dst.space not in SPACES_OF[kind]:
            raise error("unsupported", f"a {kind} core cannot fill {self.dst}. {OTHER_UNITS}")
        self.pipe, unit = path.pipe, chip.alignment[self.dst.space]  # type: ignore[index]
        require_scalar(self.value, "the value of fill")
        require_alignment(self.dst, unit, "a fill")
        if self.dst.pattern.width % unit:
            raise error("alignment", f"a fill of {self.dst} would not cover whole blocks of {unit} bytes")

    def cost(self, chip: Hardware) -> Cost:
        path = self._path(chip)
        assert path, "bind refuses what has no path"
        return Cost(path.startup + ceil(self.dst.pattern.nbytes / path.bytes_per_cycle))

    def execute(self, memory: CoreState) -> None:
        memory.write(self.dst, memory.scalar(self.value))
