"""The elementwise vector calls. Each takes a count, or a mask with repeats and strides."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from npusim.dtypes import BLOCK, TYPES, DType
from npusim.errors import error
from npusim.frontends.ascendc.declarations import ENUMS
from npusim.frontends.ascendc.kernel import Kernel
from npusim.frontends.ascendc.lanes import Part, Strided, counted, masked, per_repeat, repeated, set_mask
from npusim.frontends.ascendc.table import Operand, Params, call, lacks
from npusim.isa.overlap import same_elements
from npusim.isa.views import View

_BINARY = {"Add": "add", "Sub": "sub", "Mul": "mul", "Div": "div", "Max": "max", "Min": "min", "And": "bit_and"}
_BINARY |= {"Or": "bit_or", "MulAddDst": "fma", "AddRelu": "add_relu", "SubRelu": "sub_relu", "FusedMulAdd": "mul_add"}
_UNARY = {"Exp": "exp", "Ln": "ln", "Abs": "abs", "Reciprocal": "reciprocal", "Sqrt": "sqrt", "Rsqrt": "rsqrt"}
_UNARY |= {"Not": "bit_not", "Relu": "relu"}
_WITH_SCALAR = {"Adds": "add", "Muls": "mul", "Maxs": "max", "Mins": "min", "Axpy": "fma", "LeakyRelu": "leaky_relu"}
_WITH_SCALAR |= {"ShiftLeft": "shift_left", "ShiftRight": "shift_right"}
_THEN_RELU = {"MulAddRelu": "mul_add", "FusedMulAddRelu": "mul_add"}
_OPERATIONS = _BINARY | _UNARY | _WITH_SCALAR | _THEN_RELU
_RELATIONS = ("lt", "gt", "eq", "le", "ge", "ne")
_ROUNDING = ("rint", "rint", "floor", "ceil", "round", "trunc", "odd")
_KEPT_FOR_SELECT = 8192
_BIT = TYPES["bit"]
_ONLY_TAKE = dict.fromkeys(("And", "Or", "Not"), ("int16", "uint16")) | {"Select": ("fp16", "fp32")}
"""The calls that refuse types which their instruction could take as bits."""

BINARY_EXTENT, UNARY_EXTENT = "mask i32 BinaryRepeatParams", "mask i32 UnaryRepeatParams"


def parts(
    kernel: Kernel, operands: Sequence[Operand], extent: Sequence[Any], names: Sequence[str] = ()
) -> Iterable[Part]:
    """`extent` is the end of a call's arguments. `names` are the operands' in its struct of strides."""
    if (types := _ONLY_TAKE.get(kernel.word)) and (dtype := operands[0].dtype).name not in types:
        raise error("unsupported", f"{kernel.word} takes {' or '.join(types)}, but not {dtype}. Use ReinterpretCast")
    kernel.core.scalar_work("call")
    if len(extent) == 1:
        return counted(kernel, extent[0], operands)
    return masked(kernel, extent[0], extent[1], _strided(operands, extent[2], names))


def _strided(operands: Sequence[Operand], params: Params, names: Sequence[str] = ()) -> list[Strided]:
    names = names or (("dst", "src") if params.struct == "UnaryRepeatParams" else ("dst", "src0", "src1"))
    pairs = zip(operands, names, strict=False)
    return [
        Strided(each, getattr(params, f"{name}BlkStride"), getattr(params, f"{name}RepStride")) for each, name in pairs
    ]


def _apply(kernel: Kernel, operands: list[Operand], scalars: list[float], extent: Sequence[Any]) -> None:
    operation: Callable[..., None] = getattr(kernel.core, _OPERATIONS[kernel.word])
    for views, lanes, _ in parts(kernel, operands, extent):
        operation(*views, *scalars, lanes=lanes)
        if kernel.word in _THEN_RELU:
            kernel.core.relu(views[0], views[0], lanes=lanes)


@call(" ".join(_BINARY | _THEN_RELU), "L L L i32", f"L L L {BINARY_EXTENT}")
def binary(kernel: Kernel, dst: Operand, a: Operand, b: Operand, *extent: Any) -> None:
    if kernel.word in ("And", "Or") and len(extent) == 1 and dst.dtype.name in ("int32", "uint32"):
        dst, a, b = (each.of("int16") for each in (dst, a, b))  # and the count is of those, so it covers only half
    _apply(kernel, [dst, a, b], [], extent)


@call(" ".join(_UNARY), "L L i32", f"L L {UNARY_EXTENT}")
def unary(kernel: Kernel, dst: Operand, src: Operand, *extent: Any) -> None:
    if len(extent) == 1:
        kernel.templates = []  # the library's Exp takes a degree there
    _apply(kernel, [dst, src], [], extent)


@call(" ".join(_WITH_SCALAR), "L L n i32", f"L L n {UNARY_EXTENT}")
def with_scalar(kernel: Kernel, dst: Operand, src: Operand, scalar: float, *extent: Any) -> None:
    _apply(kernel, [dst, src], [scalar], extent)


@call("ShiftRight", f"L L n {UNARY_EXTENT} n")
def shift_right(kernel: Kernel, dst: Operand, src: Operand, places: int, *extent: Any) -> None:
    if not (extent[3] and places and dst.dtype.name.startswith("int")):
        return _apply(kernel, [dst, src], [places], extent[:3])
    for (result, source), lanes, _ in parts(kernel, [dst, src], extent[:3]):  # rounding adds the last bit that is lost
        kernel.core.shift_right(result, source, places - 1, lanes=lanes)
        kernel.core.add(result, result, 1, lanes=lanes)
        kernel.core.shift_right(result, result, 1, lanes=lanes)
    return None


@call("Duplicate", "L n i32", "L n mask i32 u16 u8")
def duplicate(kernel: Kernel, dst: Operand, value: float, *extent: Any) -> None:
    if dst.space != "ub":
        raise error("unsupported", f"{kernel.word} fills only UB, not {dst.space.upper()}. Use InitConstValue")
    kernel.core.scalar_work("call")
    pieces = (
        counted(kernel, *extent, [dst])
        if len(extent) == 1
        else masked(kernel, extent[0], extent[1], [Strided(dst, *extent[2:])])
    )
    for [view], lanes, _ in pieces:
        kernel.core.fill(view, value, lanes=lanes)


@call("Copy", "L L mask i32 CopyRepeatParams")
def copy(kernel: Kernel, dst: Operand, src: Operand, mask: Any, repeats: int, params: Params) -> None:
    kernel.core.scalar_work("call")
    operands = [
        Strided(dst, params.dstStride, params.dstRepeatSize),
        Strided(src, params.srcStride, params.srcRepeatSize),
    ]
    if not kernel.registers.counts:
        for views, lanes, _ in masked(kernel, mask, repeats, operands):
            spread(kernel, views[0], views[1], lanes)
        return
    if kernel.switches(True)[0]:
        set_mask(kernel, mask)
    count, width = kernel.registers.mask % 2**64, dst.dtype.per_block  # here it counts each repeat, and not them all
    if params.dstStride == params.srcStride == 1:
        pieces = [[each.rows(repeats, count, (step or 0) * width) for each, _, step in operands]]
    else:
        pieces = [
            [
                each.past(blocks=at * (step or 0) + first * block).rows(rows, length, block * width)
                for each, block, step in operands
            ]
            for at in range(repeats)
            for first, rows, length in ((0, count // width, width), (count // width, 1, count % width))
            if rows * length
        ]
    for result, source in pieces if count and repeats else ():
        spread(kernel, result, source)


def spread(kernel: Kernel, dst: View, src: View, lanes: Any = None) -> None:
    """A copy that may repeat its result's own first row, which then stays as it is."""
    if src.ndim > 1 and len(src) > 1 and not src.strides[0] and same_elements(dst[0], src[0]):
        dst, src = dst[1:], src[1:]
    kernel.core.copy(dst, src, lanes=lanes)


@call("SetDeqScale", "n")
def set_deq_scale(kernel: Kernel, scale: float) -> None:
    kernel.set(deq_scale=scale)


def deq_scale(kernel: Kernel) -> float:
    if (scale := kernel.get("deq_scale")) is None:
        raise error(
            "uninitialised", f"{kernel.word} from int32_t to half multiplies by a scale. Call SetDeqScale first"
        )
    return scale


def _check_rounding(kernel: Kernel, source: DType, target: DType, mode: int) -> None:
    """With a mode that the pair of types lacks, the vendor's Cast compiles and does nothing."""
    is_exact = target.bits > source.bits if target.is_float else not source.is_float
    has_default = target.name in ("fp16", "int8", "uint8", "int4") or (source.name, target.name) == ("int32", "fp32")
    if is_exact if mode else not (is_exact or has_default):
        advice = "takes only CAST_NONE" if is_exact else "needs a rounding mode, such as CAST_RINT"
        kernel.note("unsupported", f"Cast from {source} to {target} {advice}. On the chip this call does nothing", True)


@call("Cast", "L L n i32", f"L L n {UNARY_EXTENT}")
def cast(kernel: Kernel, dst: Operand, src: Operand, mode: int, *extent: Any) -> None:
    scales = (src.dtype.name, dst.dtype.name) == ("int32", "fp16")
    if not scales:
        _check_rounding(kernel, src.dtype, dst.dtype, mode)
    for (result, source), lanes, _ in parts(kernel, [dst, src], extent):
        if scales:
            kernel.core.dequantize(result, source, deq_scale(kernel), lanes=lanes)
        else:
            kernel.core.cast(result, source, _ROUNDING[mode], lanes=lanes)


@call("CastDeq CastDequant", "L L i32", f"L L {UNARY_EXTENT}")
def cast_scaled(kernel: Kernel, dst: Operand, src: Operand, *extent: Any) -> None:
    if (src.dtype.name, dst.dtype.name) != ("int32", "fp16"):
        raise lacks(f"{kernel.word} from {src.dtype} to {dst.dtype}")
    if len(extent) == 1:
        kernel.templates = []  # this form has no isSetMask
    cast(kernel, dst, src, 0, *extent)


@call("CreateVecIndex", "L n u32", "L n mask i32 u16 u8")
def create_index(kernel: Kernel, dst: Operand, first: float, *extent: Any) -> None:
    kernel.core.scalar_work("call")
    if len(extent) == 1:
        return kernel.core.iota(dst.flat(extent[0]), first)
    for [view], lanes, _ in masked(kernel, extent[0], extent[1], [Strided(dst, *extent[2:])]):
        if isinstance(lanes, tuple) or view.ndim > 2:
            raise lacks("CreateVecIndex with gaps within a repeat")
        for number, row in enumerate([view] if view.pattern.runs == 1 and lanes is None else view):
            kernel.core.iota(row, first + number * per_repeat(dst))
    return None


@call("Arange ArithProgression", "L n n i32")
def arange(kernel: Kernel, dst: Operand, first: float, step: float, count: int) -> None:
    kernel.core.iota(dst.flat(count), first, step)


def _bits(mask: Operand, like: View, lanes: int, first: int, advances: bool = True) -> View:
    """A mask's bits in the shape of an operand. Each repeat has `lanes` of them."""
    strides = (1,) if like.ndim == 1 else (lanes * advances, like.shape[-1], 1)[:: 2 if like.ndim == 2 else 1]
    return mask.of(_BIT).past(first * lanes * advances).view(like.shape, strides)


@call(
    "Compare Compares CompareScalar",
    "L L L n u32",
    f"L L L n {BINARY_EXTENT}",
    "L L n n u32",
    f"L L n n {UNARY_EXTENT}",
)
def compare(kernel: Kernel, dst: Operand, a: Operand, b: Operand | float, relation: int, *extent: Any) -> None:
    """The chip compares whole repeats, whatever the mask or the count."""
    kernel.core.scalar_work("call")
    kernel.require_aligned(dst, "result")
    sources, lanes = [a, b] if isinstance(b, Operand) else [a], per_repeat(a)
    if len(extent) == 1:
        views = [each.flat(extent[0] // lanes * lanes) for each in sources]
        if extent[0] % lanes:
            message = f"{kernel.word} takes whole repeats of {lanes} elements, so it skips the last {extent[0] % lanes}"
            kernel.note("alignment", f"{message}. Round the count up")
    else:
        strided = _strided(sources, extent[2], ("src0", "src1") if isinstance(b, Operand) else ("src",))
        repeats = -(-(kernel.registers.mask % 2**64) // lanes) if kernel.registers.counts else extent[1] % 256
        views = repeated(kernel, strided, 0, repeats, 2**lanes - 1).views
    if views[0].size:
        result, second = _bits(dst, views[0], lanes, 0), views[1] if isinstance(b, Operand) else b
        kernel.core.compare(result, views[0], second, _RELATIONS[relation], lanes=lanes if result.ndim > 2 else None)


def _mask_register(kernel: Kernel) -> Operand:
    return kernel.reserved("cmpmask", BLOCK).of("uint16")._replace(size=8)


@call("Compare", "L L n mask BinaryRepeatParams")
def compare_to_register(kernel: Kernel, a: Operand, b: Operand, relation: int, mask: Any, params: Params) -> None:
    register = _mask_register(kernel)
    kernel.set(compared=None)
    kernel.core.fill(register.flat(register.size), 0)
    for (x, y), lanes, _ in parts(kernel, [a, b], (mask, 1, params), ("src0", "src1")):
        kernel.core.compare(_bits(register, x, per_repeat(a), 0), x, y, _RELATIONS[relation], lanes=lanes)


@call("GetCmpMask", "L")
def get_mask(kernel: Kernel, dst: Operand) -> None:
    register = kernel.get("compared") or _mask_register(kernel)
    kernel.core.copy(dst.of("uint16").flat(8), register.of("uint16").flat(8))


@call("SetCmpMask", "L")
def set_compared(kernel: Kernel, src: Operand) -> None:
    kernel.set(compared=src)


@call("Select", "L L L L n u32", f"L L L L n {BINARY_EXTENT}", "L L L n n u32", f"L L L n n {BINARY_EXTENT}")
def select_in_mode(kernel: Kernel, dst: Operand, mask: Operand, a: Operand, b: Any, mode: int, *extent: Any) -> None:
    """Modes 1 and 2 pass a value to the chip through the start of UB's last 8 KB, whatever the kernel keeps there."""
    if isinstance(b, Operand) == (mode == 1):
        problem = f"Select takes a {'number' if mode == 1 else 'tensor'} as its second source in"
        kernel.note("input", f"{problem} {ENUMS['SELMODE'].split()[mode]}, and gives no result with another", True)
    kernel.require_aligned(mask, "mask")
    if mode and kernel.top("ub") > (start := kernel.core.ub.size - _KEPT_FOR_SELECT):
        scratch = kernel.allocate("scratch_of_Select", "ub", start, 2 * BLOCK, kernel.site)
        kernel.core.fill(Operand(scratch, 0, TYPES["uint16"], BLOCK).flat(BLOCK), 0)
    select(kernel, dst, mask, a, b, mode, *extent)


def select(kernel: Kernel, dst: Operand, mask: Operand, a: Operand, b: Any, mode: int, *extent: Any) -> None:
    """In mode 0, every repeat takes the first repeat's bits."""
    operands, lanes = [dst, a, b] if isinstance(b, Operand) else [dst, a], per_repeat(dst)
    pieces = parts(kernel, operands, extent)
    if mode == 0 and len(extent) == 1 and extent[0] > lanes:
        whole, rest = divmod(extent[0], lanes)
        jobs = [(0, whole, 2**lanes - 1), (whole, 1, 2**rest - 1)][: 1 + bool(rest)]
        pieces = [repeated(kernel, [Strided(each) for each in operands], *job) for job in jobs]
    for views, chosen, first in pieces:
        bits = _bits(mask, views[0], lanes, first, advances=mode != 0)
        kernel.core.select(views[0], bits, views[1], views[2] if len(views) > 2 else b, lanes=chosen)


@call("Select", "L L L i32 BinaryRepeatParams", live=True)
def select_by_register(
    kernel: Kernel, dst: Operand, first: Operand, second: Operand, repeats: int, params: Params
) -> None:
    """SetCmpMask has given the bits in mode 0, the other value in mode 1, and the bits' address in mode 2."""
    [mode], register = kernel.switches(1), kernel.get("compared") or _mask_register(kernel)
    kernel.templates, extent = [], (None, repeats, params)
    if mode == 1:
        value = kernel.core.load(register.of(dst.dtype).view((), ()))
        return select(kernel, dst, first, second, value, mode, *extent)
    if mode == 2:
        register = kernel.operand_at("ub", kernel.value_of(register.of("uint32").view((), ())), "bit")
    return select(kernel, dst, register, first, second, mode, *extent)
