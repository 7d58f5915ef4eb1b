"""The calls of the kernel language that emit instructions."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import count
from numbers import Integral, Real
from operator import index
from typing import Any

import numpy as np

from npusim import lang
from npusim.dtypes import TYPES
from npusim.errors import error
from npusim.hardware.model import WORK_KINDS, Hardware
from npusim.isa.cube import LoadMx, LoadScales, LoadSparse
from npusim.isa.instruction import Immediate, Instruction, Register, require_space
from npusim.isa.masks import Lanes
from npusim.isa.scalar import COUNTS, CleanCache, Compute, Load, ScalarWork, Store, VectorCount
from npusim.isa.sync import Barrier, SetFlag, Signal, SyncAll, Wait, WaitFlag
from npusim.isa.transfer import Fill, Pair
from npusim.isa.views import View
from npusim.lang import lowering
from npusim.lang.builder import Builder
from npusim.lang.scalars import Scalar, fitted

Number = Scalar | Register | float
Source = View | Number
Sides = int | Sequence[int]
Mask = int | Sequence[int] | None
_Call = Callable[..., None]
_IMMEDIATES = tuple(map(Immediate, range(3)))


def _single(chip: Hardware, kind: type[Instruction], *arguments: Any) -> list[Instruction]:
    """The lowering of a call that is one instruction."""
    return [kind(*arguments)]


def _name(value: object) -> str:
    return str(value).strip().lower()


def _pair(value: Any) -> Pair:
    try:
        down, across = value if isinstance(value, tuple | list) else (value, value)
        return index(down), index(across)
    except (TypeError, ValueError):
        raise error(
            "input", f"im2col takes a whole number, or one for rows and one for columns, not {value!r}"
        ) from None


def _bits(bits: Any) -> tuple[int, ...]:
    if not (isinstance(bits, Sequence | np.ndarray) and np.ndim(bits) == 1 and all(bit in (0, 1) for bit in bits)):
        raise error("input", f"a mask has a 0 or a 1 for each lane, unlike {bits!r}")
    return tuple(map(int, bits))


def _lanes(mask: Any) -> Lanes | None:
    if mask is None:
        return None
    return first if isinstance(mask, Integral | Scalar) and (first := index(mask)) >= 0 else _bits(mask)


def _named(call: _Call, name: str, doc: str) -> _Call:
    call.__name__, call.__qualname__, call.__doc__ = name, f"Core.{name}", doc
    return call


def _binary(name: str, doc: str) -> _Call:
    def call(self: Operations, dst: View, a: Source, b: Source, *, lanes: Mask = None) -> None:
        self._apply(name, dst, a, b, lanes=lanes)

    return _named(call, name, doc)


def _unary(name: str, doc: str) -> _Call:
    def call(self: Operations, dst: View, src: View, *, lanes: Mask = None) -> None:
        self._apply(name, dst, src, lanes=lanes)

    return _named(call, name, doc)


def _reduce(function: str, doc: str) -> _Call:
    def call(
        self: Operations, dst: View, src: View, scratch: View | None = None, axis: int = -1, *, lanes: Mask = None
    ) -> None:
        self._emit((lang.reductions.lower_reduce, function, dst, src, scratch, axis, _lanes(lanes)))

    return _named(call, f"reduce_{function}", doc)


def _reduce_groups(group: str, function: str, doc: str) -> _Call:
    def call(self: Operations, dst: View, src: View, *, lanes: Mask = None) -> None:
        self._emit((lang.reductions.lower_groups, group, function, dst, src, _lanes(lanes)))

    return _named(call, f"{group}_{function}", doc)


def _arg_reduce(function: str, doc: str) -> _Call:
    def call(
        self: Operations,
        dst: View,
        src: View,
        scratch: View | None = None,
        *,
        values: View | None = None,
        lanes: Mask = None,
    ) -> None:
        self._emit((lang.reductions.lower_arg_reduce, function, dst, src, scratch, values, _lanes(lanes)))

    return _named(call, f"arg{function}", doc)


class Operations:
    """Each public method is also an `op` of a stream file. The result comes first, and may be one of the sources."""

    def __init__(self, builder: Builder) -> None:
        self.builder, self._emit = builder, builder.emit
        self._free_registers, self._register_numbers = list[Register](), count()
        self._counts = 0  # how many the last gather_mask or merge left for vector_count

    def _operands(self, values: tuple[Any, ...], *typed_by: Any) -> tuple[tuple[Any, ...], tuple[float, ...]]:
        """The operands with an Immediate for each number, and the numbers. The first view of numbers types them."""
        operands, numbers = [], list[float]()
        for value in values:
            if value.__class__ is Scalar:
                value = value.register
            elif value.__class__ is not View and value is not None and isinstance(value, (float, int, Real)):
                types = [view.dtype for view in typed_by if view.__class__ is View and view.dtype is not TYPES["bit"]]
                numbers.append(fitted(value, types[0] if types else None, self.builder.c_casts))
                value = _IMMEDIATES[len(numbers) - 1]
            operands.append(value)
        return tuple(operands), tuple(numbers)

    def copy(
        self,
        dst: View,
        src: View,
        *,
        atomic: str | None = None,
        bypass: bool = False,
        peer: int | None = None,
        pad: float | None = None,
        blocks: bool = False,
        margins: Sides = 0,
        scale: View | Number | None = None,
        offset: int = 0,
        relu: bool = False,
        unit_flag: int = 0,
        lanes: Mask = None,
    ) -> None:
        """dst = src. The two spaces choose the pipe, and the two layouts the rearrangement.

        With GM: `atomic` is add, max or min, and `bypass` keeps the data out of L2. Into UB: `pad` fills each row's
        last block and its `margins` (elements before and after it), and `blocks` is the form that moves whole 32-byte
        blocks only. Out of L0C: `relu`, then `scale` (a number, or one for each column in FB), then `offset` and the
        cast to dst's type. From a cube core to UB: `peer` is the vector core. Within UB: `lanes` is a lane mask.
        """
        try:
            call: tuple[Any, ...] = (lowering.lower_copy, dst.form, src.form)
        except AttributeError:
            raise error("input", f"copy takes two tensors or slices of them, not {dst!r} and {src!r}") from None
        numbers: tuple[float, ...] = ()
        has_switch = atomic or bypass or blocks or margins or offset or relu or unit_flag
        if has_switch or not (peer is pad is scale is lanes is None):
            switches = {"atomic": atomic, "bypass": bypass, "blocks": blocks, "relu": relu}
            switches |= {"offset": offset, "unit_flag": unit_flag, "margins": margins and _pair(margins)}  # type: ignore[dict-item]
            (padding, factor), numbers = self._operands((pad, scale), dst if scale is None else None)
            values = {"peer": peer, "pad": padding, "scale": factor, "lanes": _lanes(lanes)}
            call += (*(item for item in switches.items() if item[1]), *(i for i in values.items() if i[1] is not None))
        self._emit(call, dst.gm_offset + src.gm_offset, numbers)

    def mmad(
        self,
        dst: View,
        a: View,
        b: View,
        accumulate: bool = False,
        *,
        bias: View | None = None,
        unit_flag: int = 0,
        scaled: bool = False,
        sparse: bool = False,
    ) -> None:
        """dst = a @ b, added to dst if `accumulate`, or else to a row of `bias` in the bias table.

        With `unit_flag` 2 on every K step but the last, and 3 on the last and on the copy out, FixPipe drains dst
        block by block, with no flags between the two pipes. `scaled` applies the scales that `load_mx` brought, and
        `sparse` takes b as `load_sparse` brought it. An `a` of one row in row layout is the matrix-vector mode.
        """
        self._emit((lowering.lower_mmad, dst, a, b, accumulate, bias, unit_flag, scaled, sparse))

    def load_mx(self, dst: View, src: View, scales: View) -> None:
        """Copy from L1 to L0A or L0B, with e8m0 `scales`: [m, k/32] in ZZ layout, or [k/32, n] in NN layout."""
        self._emit((lowering.lower_side_load, LoadMx, dst, src, scales))

    def load_scales(self, dst: View, scales: View) -> None:
        """The scales of `load_mx` alone, for an operand that a plain copy brings."""
        self._emit((_single, LoadScales, dst, scales))

    def load_sparse(self, dst: View, src: View, index: View, *, staggered: bool = False) -> None:
        """Copy the kept values [k/2, n] of 2-in-4 weights from L1 to L0B, with their `index`, [k/8, n] uint8.

        With `staggered`, the second place of each pair counts from the second of its four, as in Ascend C.
        """
        self._emit((lowering.lower_side_load, LoadSparse, dst, src, index, ("staggered", staggered)))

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
        first_window: int = 0,
        pad: float | None = None,
        transposed: bool = False,
    ) -> None:
        """Unroll the windows of src [channels, rows, columns]: one to a column of L0B, or to a row of L0A.

        dst's other axis takes the taps from `first_tap` on, in the order of channel, window row and window column.
        Windows run `across` to a row, from `padding` above and to the left of the image. Outside it, all is `pad`
        or zero. A fourth axis of src holds the channels of a group, whose taps then run fastest.
        """
        geometry = _pair(window), _pair(across)[0], _pair(stride), _pair(padding), _pair(dilation), _pair(first_tap)[0]
        (value,), numbers = self._operands((pad,), dst)
        self._emit(
            (lowering.lower_im2col, dst, src, *geometry, _pair(first_window)[0], value, bool(transposed)), 0, numbers
        )

    def _apply(self, function: str, dst: View, *sources: Source, options: tuple[Any, ...] = (), lanes: Mask) -> None:
        operands, numbers = self._operands(sources, *(() if function == "dequantize" else sources), dst)
        lower = (lowering.lower_elementwise,) if lanes is None else (lowering.lower_masked, _lanes(lanes))
        self._emit((*lower, function, dst, operands, *options), 0, numbers)

    add = _binary("add", "dst = a + b.")
    sub = _binary("sub", "dst = a - b.")
    mul = _binary("mul", "dst = a * b.")
    div = _binary("div", "dst = a / b, correctly rounded.")
    max = _binary("max", "The larger of a and b, or NaN if either is.")
    min = _binary("min", "The smaller of a and b, or NaN if either is.")
    fma = _binary("fma", "dst += a * b. Sources of fp16 may add to fp32.")
    mul_add = _binary("mul_add", "dst = dst * a + b, rounded once.")
    add_relu = _binary("add_relu", "dst = max(a + b, 0).")
    sub_relu = _binary("sub_relu", "dst = max(a - b, 0).")
    leaky_relu = _binary("leaky_relu", "dst = a * b where a is negative, and a elsewhere.")
    dequantize = _binary("dequantize", "dst = a * b in fp16, for a tensor a of int32 and a scalar b.")
    bit_and = _binary("bit_and", "dst = a & b.")
    bit_or = _binary("bit_or", "dst = a | b.")
    shift_left = _binary("shift_left", "dst = a << b.")
    shift_right = _binary("shift_right", "dst = a >> b.")
    bit_not = _unary("bit_not", "dst = ~src.")
    abs = _unary("abs", "dst = |src|.")
    relu = _unary("relu", "dst = max(src, 0).")
    exp = _unary("exp", "dst = e to the power of src.")
    ln = _unary("ln", "The natural logarithm.")
    sqrt = _unary("sqrt", "The square root.")
    rsqrt = _unary("rsqrt", "dst = 1 / sqrt(src). Real chips only approximate it.")
    reciprocal = _unary("reciprocal", "dst = 1 / src. Real chips only approximate it.")

    def fill(self, dst: View, value: Number, *, lanes: Mask = None) -> None:
        """Set every element, in UB, L1, L0A or L0B."""
        if isinstance(dst, View) and dst.space in ("l1", "l0a", "l0b") and dst.size and lanes is None:
            (operand,), numbers = self._operands((value,), dst)
            self._emit((_single, Fill, dst, operand), 0, numbers)
        else:
            self._apply("fill", dst, value, lanes=lanes)

    def cast(
        self, dst: View, src: View, mode: str = "rint", saturate: bool | None = None, *, lanes: Mask = None
    ) -> None:
        """Convert to dst's type. Modes: rint, floor, ceil, round, trunc, odd. By default only integers saturate."""
        self._apply("cast", dst, src, options=(mode, saturate), lanes=lanes)

    def compare(self, dst: View, a: Source, b: Source, relation: str, *, lanes: Mask = None) -> None:
        """Set a mask of type `bit` where a relates to b as lt, le, gt, ge, eq or ne."""
        self._apply("compare", dst, a, b, options=("rint", None, relation), lanes=lanes)

    def select(self, dst: View, mask: View, a: Source, b: Source, *, lanes: Mask = None) -> None:
        """dst = a where the mask is set, and b elsewhere."""
        self._apply("select", dst, mask, a, b, lanes=lanes)

    reduce_sum = _reduce(
        "sum",
        """The sum of each row, or with `axis=0` of each column.

        Rows longer than a repeat, and columns longer than two, need `scratch` for half of src; src itself will do.
        A separate, flat scratch also allows the quicker block reductions.
        """,
    )
    reduce_max = _reduce("max", "The largest of each row, with `scratch` and `axis` as for `reduce_sum`.")
    reduce_min = _reduce("min", "The smallest of each row, with `scratch` and `axis` as for `reduce_sum`.")
    block_sum = _reduce_groups("block", "sum", "The sum of each 32 bytes of a row.")
    block_max = _reduce_groups("block", "max", "The largest of each 32 bytes of a row.")
    block_min = _reduce_groups("block", "min", "The smallest of each 32 bytes of a row.")
    pair_sum = _reduce_groups("pair", "sum", "dst[i] = src[2 * i] + src[2 * i + 1], along each row.")
    argmax = _arg_reduce("max", "Where each row first has its largest element, or a NaN. `values` takes the element.")
    argmin = _arg_reduce("min", "Where each row first has its smallest element, or a NaN. `values` takes the element.")

    def total(self, dst: View, src: View) -> None:
        """The sum of all of src, in one slow instruction that needs no scratch."""
        self._emit((lang.reductions.lower_total, dst, src))

    def broadcast(self, dst: View, src: View) -> None:
        """Fill one 32-byte block of dst with each value of src. As a source, such a block repeats along its row."""
        self._emit((lang.shuffles.lower_broadcast, dst, src))

    def transpose(self, dst: View, src: View) -> None:
        """dst = src.T, for whole blocks: 16×16 elements of two bytes, 16×8 of four, or 32×32 of one."""
        self._emit((lang.shuffles.lower_transpose, dst, src))

    def gather(self, dst: View, src: View, indices: View, *, in_bytes: bool = False) -> None:
        """dst[i] = src.flat[indices[i]]. Indices count elements, or with `in_bytes` bytes."""
        self._emit((lang.shuffles.lower_gather, dst, src, indices, bool(in_bytes)))

    def gather_blocks(self, dst: View, src: View, indices: View, *, in_bytes: bool = False) -> None:
        """Block i of dst is block indices[i] of src. Indices count blocks of 32 bytes, or with `in_bytes` bytes."""
        self._emit((lang.shuffles.lower_gather_blocks, dst, src, indices, bool(in_bytes)))

    def scatter(self, dst: View, src: View, indices: View, *, in_bytes: bool = False) -> None:
        """dst.flat[indices[i]] = src[i]. Indices count elements, or with `in_bytes` bytes."""
        self._emit((lang.shuffles.lower_scatter, dst, src, indices, bool(in_bytes)))

    def gather_mask(self, dst: View, src: View, mask: View | Sequence[int]) -> None:
        """Pack the elements of src that a `bit` mask chooses, or a repeating pattern such as (1, 0), into dst."""
        before = len(self.builder)
        self._emit((lang.shuffles.lower_gather_mask, dst, src, mask if isinstance(mask, View) else _bits(mask)))
        self._leave_counts(int(len(self.builder) == before + 1))

    def sort(self, dst: View, src: View, indices: View) -> None:
        """Sort each 32 scores of src, the largest first, into records of 8 bytes: a score and its index."""
        self._emit((lang.shuffles.lower_sort, dst, src, indices))

    def merge(
        self, dst: View, a: View, b: View, c: View | None = None, d: View | None = None, *, until_empty: bool = False
    ) -> None:
        """Merge sorted lists of records. `until_empty` stops once one of them is used up."""
        lists, before = (a, b, *(view for view in (c, d) if view is not None)), len(self.builder)
        self._emit((lang.shuffles.lower_merge, dst, lists, bool(until_empty)))
        self._leave_counts(len(COUNTS) if until_empty and len(self.builder) > before else 0)

    def iota(self, dst: View, start: Number = 0, step: float = 1) -> None:
        """dst[i] = start + i * step."""
        operands, numbers = self._operands((start, step.item() if isinstance(step, Scalar) else step))
        self._emit((lang.shuffles.lower_iota, dst, *operands), 0, numbers)
        if dst.size and not self.builder.c_casts:
            for steps in {0, min(1, dst.size - 1), dst.size - 1}:  # from a register, only a fraction can be seen
                fitted(numbers[0] + steps * numbers[1] if len(numbers) == 2 else numbers[0] % 1, dst.dtype)

    def _leave_counts(self, counts: int) -> None:
        self._counts = counts
        self.builder.effects += 1

    def _result(self, into: Register | None) -> Scalar:
        self.builder.effects += 1
        if into is not None:
            return Scalar(self.compute, self.builder.follow, into, [])
        free = self._free_registers
        register = free.pop() if free else Register(f"r{next(self._register_numbers)}")
        return Scalar(self.compute, self.builder.follow, register, free)

    def _access(self, kind: type[Instruction], element: View, other: Any, numbers: tuple[float, ...] = ()) -> None:
        self._emit((_single, kind, element.at(0), other), element.gm_offset, numbers)
        if element.space == "ub":
            self.builder.stream.elements.append(element)
            self.builder.launch.places.add(element)

    def load(self, src: View, *, into: Register | None = None) -> Scalar:
        """Read one element of UB or GM."""
        require_space(src, ("gm", "ub"), "the operand of load")
        result = self._result(into)
        self._access(Load, src, result.register)
        return result

    def store(self, dst: View, value: Number) -> None:
        """Write one element of UB or GM."""
        require_space(dst, ("gm", "ub"), "the operand of store")
        (operand,), numbers = self._operands((value,), dst)
        self._access(Store, dst, operand, numbers)

    def clean_cache(self, line: View | None = None) -> None:
        """Write the Scalar unit's data cache back to GM and empty it: all of it, or the line in which `line` starts."""
        if line is None:
            self._emit((_single, CleanCache))
        else:
            require_space(line, ("gm",), "the operand of clean_cache")
            self._emit((_single, CleanCache, line.as_strided((), ()).form), line.gm_offset)

    def compute(
        self,
        operation: str,
        a: Number,
        b: Number | None = None,
        c: Number | None = None,
        *,
        dtype: str | None = None,
        into: Register | None = None,
    ) -> Scalar:
        """Scalar arithmetic by name, such as `max` or `sqrt`. The result wraps or rounds to `dtype`, if given."""
        result = self._result(into)
        operands, numbers = self._operands((a, b, c))
        self._emit((_single, Compute, operation, *operands, result.register, dtype), 0, numbers)
        return result

    def vector_count(self, which: int = 0, *, into: Register | None = None) -> Scalar:
        """How many elements the last `gather_mask` chose, or how many records the last `merge` took from a list."""
        if which not in range(self._counts):
            sources = "A gather_mask into a flat tensor leaves count 0, and a merge with until_empty 0 to 3"
            raise error("input", f"there is no vector count {which!r} here. {sources}")
        result = self._result(into)
        self._emit((_single, VectorCount, int(which), result.register))
        return result

    def scalar_work(self, kind: str, count: float = 1) -> None:
        """Keep the Scalar unit busy for `count` times the chip's cycles for this kind of work, if it lists any."""
        if kind in self.builder.chip.scalar.work or kind not in WORK_KINDS:
            self._emit((_single, ScalarWork, kind, count))

    def set_flag(self, source: str, target: str, id: int) -> None:
        """Set a flag once the work issued so far to the pipe `source` is complete."""
        self._emit((_single, SetFlag, _name(source), _name(target), id))

    def wait_flag(self, source: str, target: str, id: int) -> None:
        """Hold the pipe `target` until the flag is set, and clear it."""
        self._emit((_single, WaitFlag, _name(source), _name(target), id))

    def barrier(self, pipe: str = "all") -> None:
        """Let a pipe, or all of this core's, complete its earlier work before it starts any later."""
        self._emit((_single, Barrier, _name(pipe)))

    def fence(self) -> None:
        """The memory barrier: this core's earlier GM accesses complete before its later ones, and its later signals.

        Several pipes reach GM, and only the barrier for all pipes orders them on every core, so that is what it emits.
        """
        self._emit((_single, Barrier, "all"))

    def signal(self, id: int, pipe: str | None = None, scope: str = "group", peer: int | None = None) -> None:
        """Raise other cores' counter `id` once the work issued so far to `pipe` is complete.

        Scope `group` goes between a cube core and its vector cores: one signal releases both, and the cube core needs
        one from each, or from `peer` alone. `pair` joins the vector cores of a group, and `all` the cores of one kind.
        The pipe is by default S if the chip allows that, and otherwise FIX on a cube core and MTE3 on a vector core.
        """
        pipe = Signal.default_pipe(self.builder.chip, self.builder.core.kind, peer) if pipe is None else pipe
        self._emit((_single, Signal, id, _name(pipe), _name(scope), peer))

    def wait(self, id: int, pipe: str = "s", scope: str = "group", peer: int | None = None) -> None:
        """Hold `pipe` until the counter `id` is above zero, and lower it. Some chips hold all issue instead."""
        self._emit((_single, Wait, id, _name(pipe), _name(scope), peer))

    def sync_all(self, among: str | None = None, cores: Iterable[int] | None = None) -> None:
        """Complete all earlier work, then wait for the other cores to do so.

        Every launched core takes part, or only the `cube` or `vector` cores, or the listed `cores` of this one's kind.
        """
        core, among = self.builder.core, among and _name(among)
        members = None if cores is None else tuple(sorted(set(map(int, cores))))
        left_out = among in ("cube", "vector") and core.kind not in (among, "core")
        if left_out or (members is not None and core.index not in members):
            raise error("flag", f"{core} reaches a barrier that it takes no part in")
        self._emit((_single, SyncAll, among, members))
