"""The vendor's library routines on vector cores, as formulas. They give its values, by other instructions."""

from collections.abc import Callable
from math import e, inf, log, pi, prod, sqrt
from typing import Any

from npusim.dtypes import BLOCK, TYPES, DType
from npusim.errors import error
from npusim.frontends.ascendc import formulas as f
from npusim.frontends.ascendc.declarations import ENUMS
from npusim.frontends.ascendc.formulas import COLUMN, Value, compute, exp, ln, load, polynomial, where, whole
from npusim.frontends.ascendc.kernel import Kernel
from npusim.frontends.ascendc.shuffle_calls import SORTED_AT_ONCE, sort_all, split_records
from npusim.frontends.ascendc.table import Operand, Params, call, lacks
from npusim.frontends.ascendc.vector_calls import deq_scale, spread
from npusim.isa.layouts import round_up, spans
from npusim.isa.overlap import first_shared_byte


def _gated(x: Value, gate: Value) -> Value:
    return x / (exp(-gate) + 1)


def _signed(x: Value, size: Value) -> Value:
    return where(x, "lt", 0, -size, size)


def _near_zero(x: Value, limit: float, series: tuple[float, ...], otherwise: Value) -> Value:
    """An odd function, by its series where the other form would cancel."""
    return where(abs(x), "lt", limit, polynomial(x * x, *series) * x, otherwise)


def _erfc(size: Value) -> Value:
    """Abramowitz and Stegun's 7.1.26."""
    t = 1 / (size * 0.3275911 + 1)
    return polynomial(t, 1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0) * exp(-size * size)


def _sine(x: Value, quarters: int = 0) -> Value:
    """Of x and so many quarter turns. Whole half turns are taken off first, in parts that fp32 multiplies exactly."""
    turns = whole(x * (1 / pi) + quarters / 2, "rint")
    taken = turns - quarters / 2
    rest = x - taken * 3.140625 - taken * 9.67502593994140625e-4 - taken * 1.509957990978376432e-7
    sign = (turns - whole(turns * 0.5, "floor") * 2) * -2 + 1
    return polynomial(rest * rest, *((-1) ** n / prod(range(1, 2 * n + 2)) for n in range(6, -1, -1))) * rest * sign


def _angle(y: Value, x: Any) -> Value:
    """Of a point right of the origin. It is halved three times, and then takes a short series."""
    for _ in range(3):
        x = f.sqrt(y * y + x * x) + x
    t = y / x
    return polynomial(t * t, 8 / 9, -8 / 7, 8 / 5, -8 / 3, 8) * t


def _gelu(x: Value) -> Value:
    return _gated(x, (x * x * 0.044715 + 1) * x * (2 * sqrt(2 / pi)))


def _filled(x: Any, dtype: DType = TYPES["fp32"]) -> Value:
    return x if isinstance(x, Value) else Value("fill", x, extent=f.FULL, dtype=dtype)


def _whole_power(base: Any, exponent: Any) -> Value:
    """By squaring, in int32. Above 31 the exponent counts only for its lowest bit, which a base of -1 needs."""
    int32, exponent = TYPES["int32"], _filled(exponent)
    base = base.sources[0] if isinstance(base, Value) else _filled(base, int32)
    odd, size = exponent - whole(exponent * 0.5, "floor") * 2, abs(base.to(TYPES["fp32"]))
    result = where(exponent, "lt", 0, where(size, "eq", 1, size, 0), _filled(1)).to(int32)
    rest = where(exponent, "lt", 0, odd, f.minimum(exponent, odd + 30))
    for _ in range(5):
        bit = rest - (rest := whole(rest * 0.5, "floor")) * 2
        result, base = result * ((base + -1) * bit.to(int32) + 1), base * base
    return result


def _power(base: Any, exponent: Any) -> Value:
    base, exponent = _filled(base), _filled(exponent)
    size, half = exp(ln(abs(base)) * exponent), exponent * 0.5
    signed = where(
        half, "eq", whole(half, "floor"), size, where(exponent, "eq", whole(exponent, "floor"), -size, ln(base))
    )
    return where(exponent, "ne", 0, where(base, "lt", 0, signed, size), 1)


def _faster_gelu(x: Value) -> Value:
    size = f.minimum(abs(x), 1.769) - 1.769
    return x * ((x + 1e-12) / abs(x + 1e-12) * (size * size * -0.1444 + 0.5) + 0.5)


_UNARY: dict[str, Callable[[Value], Value]] = {
    "Sigmoid": lambda x: 1 / (exp(-x) + 1),
    "Silu": lambda x: _gated(x, x),
    "Tanh": lambda x: _near_zero(x, 0.25, (62 / 2835, -17 / 315, 2 / 15, -1 / 3, 1), 1 - 2 / (exp(x * 2) + 1)),
    "Gelu": _gelu,
    "FasterGelu": lambda x: _gated(x, x * 1.702),
    "FasterGeluV2": _faster_gelu,
    "Erf": lambda x: _near_zero(
        x, 0.5, tuple(2 / sqrt(pi) / d for d in (-1320, 216, -42, 10, -3, 1)), _signed(x, 1 - _erfc(abs(x)))
    ),
    "Erfc": lambda x: where(x, "lt", 0, 2 - (tail := _erfc(abs(x))), tail),
    "Exp": exp,
    "Log": ln,
    "Log2": lambda x: ln(x) * log(e, 2),
    "Log10": lambda x: ln(x) * log(e, 10),
    "Sin": _sine,
    "Cos": lambda x: _sine(x, 1),
    "Tan": lambda x: _sine(x) / _sine(x, 1),
    "Atan": lambda x: _angle(f.minimum(f.maximum(x, -1e18), 1e18), 1),
    "Asin": lambda x: _angle(x, f.sqrt((1 - x) * (x + 1))),
    "Acos": lambda x: _angle(f.sqrt(1 - x), f.sqrt(x + 1)) * 2,
    "Sinh": lambda x: _near_zero(x, 0.25, (1 / 5040, 1 / 120, 1 / 6, 1), exp(x - log(2)) - exp(-x - log(2))),
    "Cosh": lambda x: exp(x - log(2)) + exp(-x - log(2)),
    "Asinh": lambda x: _near_zero(x, 0.1, (-15 / 336, 3 / 40, -1 / 6, 1), _signed(x, ln(f.sqrt(x * x + 1) + abs(x)))),
    "Acosh": lambda x: ln(f.sqrt((x - 1) * (x + 1)) + x),
    "Atanh": lambda x: _near_zero(x, 0.1, (1 / 7, 1 / 5, 1 / 3, 1), ln((x + 1) / (1 - x)) * 0.5),
    "Floor": lambda x: whole(x, "floor"),
    "Ceil": lambda x: whole(x, "ceil"),
    "Round": lambda x: whole(x, "rint"),
    "Trunc": lambda x: whole(x, "trunc"),
    "Frac": lambda x: x - whole(x, "trunc"),
    "Sign": lambda x: f.maximum(f.minimum(x * 2.0**100 * 2.0**100, 1), -1),
}
_BINARY: dict[str, Callable[[Value, Any], Value]] = {
    "Power": _power,
    "Fmod": lambda a, b: a - whole(a / b, "trunc") * b,
    "GeGLU": lambda a, b: a * _gelu(b),
    "ReGlu": lambda a, b: a * f.maximum(b, 0),
    "ClampMin": f.maximum,
    "ClampMax": f.minimum,
}
_ALSO_TAKES = {"Power": "int32", "ReGlu": "bf16"}
_NEVER_IN_PLACE = ("Silu", "Swish")
_NOT_IN_PLACE = ("Asin", "Acos", "Frac", "Sign", "Power", "Fmod", "GeGLU", "ReGlu", "SwiGLU", *_NEVER_IN_PLACE)
"""The vendor's routines that write their result before their last read of a source."""
_MAY_REUSE = {"Sin": 0, "Cos": 0, "Exp": 1}
"""Those that work in their source under `isReuseSource`, and where that stands among their switches."""


def _routine(
    kernel: Kernel, formula: Callable[..., Value], dst: Operand, sources: list[Any], spare: Any, count: Any
) -> None:
    """An elementwise routine, held to the vendor's rules."""
    name, tensors = kernel.word, [each for each in sources if isinstance(each, Operand)]
    count = min(each.size for each in tensors) if count is None else count
    types, known = sorted({each.dtype.name for each in (dst, *tensors)}), ("fp16", "fp32", _ALSO_TAKES.get(name))
    if len(types) > 1 or types[0] not in known:
        problem = f"{name} takes tensors of one type, {' or '.join(filter(None, known))}"
        raise error("unsupported", f"{problem}, but is given {' and '.join(types)}. Use Cast")
    if name in _NOT_IN_PLACE and any(dst.starts_within(each, count) for each in tensors):
        problem = f"{name} cannot work in place: the vendor's routine overwrites its source before it is done with it"
        kernel.note("race", f"{problem}. Give it another tensor for its result", name in _NEVER_IN_PLACE)
    _elementwise(kernel, _whole_power if types == ["int32"] else formula, dst, sources, spare, count)
    if name in _MAY_REUSE and types == ["fp32"] and count and kernel.switches(0, 0)[_MAY_REUSE[name]]:
        f.reuse(kernel, tensors[0], dst)


def _elementwise(
    kernel: Kernel, formula: Callable[..., Value], dst: Operand, sources: list[Any], spare: Any, count: Any
) -> None:
    count = min(each.size for each in sources if isinstance(each, Operand)) if count is None else count
    values = [load(each.flat(count)) if isinstance(each, Operand) else each for each in sources]
    compute(kernel, [count], spare, (dst.flat(count), formula(*values)))


@call(" ".join(_UNARY), "L L B? u32?")
def unary(kernel: Kernel, dst: Operand, src: Operand, *rest: Any) -> None:
    _routine(kernel, _UNARY[kernel.word], dst, [src], *rest)


@call("Power Fmod GeGLU ReGlu", "L L L B? u32?")
def binary(kernel: Kernel, dst: Operand, a: Operand, b: Operand, *rest: Any) -> None:
    _routine(kernel, _BINARY[kernel.word], dst, [a, b], *rest)


@call("Power", "L L n B? u32?", "L n L B? u32?")
def power(kernel: Kernel, dst: Operand, a: Any, b: Any, *rest: Any) -> None:
    _routine(kernel, _power, dst, [a, b], *rest)


@call("ClampMin ClampMax", "L L B? n u32")
def clamp(kernel: Kernel, dst: Operand, src: Operand, spare: Any, limit: float, count: int) -> None:
    (kernel.core.max if kernel.word == "ClampMin" else kernel.core.min)(dst.flat(count), src.flat(count), limit)


@call("Swish", "L L u32 n")
def swish(kernel: Kernel, dst: Operand, src: Operand, count: int, beta: float) -> None:
    _routine(kernel, lambda x: _gated(x, x * beta), dst, [src], None, count)


@call("SwiGLU", "L L L n B? u32?")
def swiglu(kernel: Kernel, dst: Operand, a: Operand, b: Operand, beta: float, *rest: Any) -> None:
    _routine(kernel, lambda a, b: a * _gated(b, b * beta), dst, [a, b], *rest)


@call("Axpy", "L L n B u32")
def axpy(kernel: Kernel, dst: Operand, src: Operand, scale: float, *rest: Any) -> None:
    _elementwise(kernel, lambda x, y: x * scale + y, dst, [src, dst], *rest)


@call("MulCast AddReluCast SubReluCast", "L L L u32")
def then_cast(kernel: Kernel, dst: Operand, a: Operand, b: Operand, count: int) -> None:
    formulas = {"M": lambda a, b: a * b, "A": lambda a, b: f.maximum(a + b, 0), "S": lambda a, b: f.maximum(a - b, 0)}
    _elementwise(kernel, formulas[kernel.word[0]], dst, [a, b], None, count)


@call("AddDeqRelu", "L L L i32")
def add_dequantized(kernel: Kernel, dst: Operand, a: Operand, b: Operand, count: int) -> None:
    x, y = (Value("load", each.flat(count), extent=f.FULL, dtype=each.dtype) for each in (a, b))
    scaled = (x + y).to(TYPES["fp32"]) * deq_scale(kernel)
    compute(kernel, [count], None, (dst.flat(count), f.maximum(scaled, 0)))


@call("Xor", "L L L B? u32?")
def xor(kernel: Kernel, dst: Operand, a: Operand, b: Operand, spare: Any, count: int | None) -> None:
    count = a.size if count is None else count
    x, y = (Value("load", each.flat(count), extent=f.FULL, dtype=dst.dtype) for each in (a, b))
    unlike = Value("bit_not", Value("bit_and", x, y, dtype=dst.dtype), dtype=dst.dtype)
    compute(
        kernel,
        [count],
        spare,
        (dst.flat(count), Value("bit_and", Value("bit_or", x, y, dtype=dst.dtype), unlike, dtype=dst.dtype)),
    )


def _quotient(x: Value, divisor: int) -> Value:
    return whole((x + 0.5) * (1 / divisor), "floor")


def _rearrange(
    kernel: Kernel, dst: Operand, src: Operand, spare: Any, shape: list[int], strides: list[int], start: int = 0
) -> None:
    """Gather a view whose rows need not start on blocks."""
    if src.dtype.bits < 8:
        raise lacks(f"{kernel.word} of {src.dtype} whose rows are not whole blocks")
    rest, index = f.positions(), None
    for extent, stride in zip(shape[::-1], strides[::-1], strict=True):
        above = _quotient(rest, extent)
        index = (rest - above * extent) * stride + (start if index is None else index)
        rest = above
    table = src.flat(start + 1 + sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True)))
    if src.dtype.bits == 8:  # the chip gathers no bytes
        size = round_up(2 * table.size, BLOCK)
        room = f.scratch(kernel, spare, size + 2048, size + 16 * prod(shape) + 2048)
        kernel.core.cast(wide := room.of("fp16").flat(table.size), table)
        table, spare = wide, room.past(size)
    compute(kernel, [prod(shape)], spare, (dst.flat(prod(shape)), f.looked_up(table, index)))  # type: ignore[arg-type]


@call("Broadcast BroadCast", "L L list list B?")
def broadcast(kernel: Kernel, dst: Operand, src: Operand, shape: list[int], given: list[int], spare: Any) -> None:
    rank, axis = kernel.switches(2, None)
    if rank > 2:
        raise lacks(f"{kernel.word} of {rank} axes")
    (rows, width), (own_rows, own_width) = ([1, *each[:rank]][-2:] for each in (shape, given))
    block, core = dst.dtype.per_block, kernel.core
    if own_rows not in (1, rows) or own_width not in (1, width):
        raise error("input", f"{kernel.word} repeats only axes of 1, so {given[:rank]} cannot become {shape[:rank]}")
    if axis in (0, 1) and 1 < own_rows * own_width < rows * width and given[axis] != 1:
        raise error("input", f"{kernel.word} is told to repeat axis {axis} of {given[:rank]}, which is not 1")
    if own_width < width and own_rows > 1 and first_shared_byte(dst.flat(rows * width), src.flat(own_rows)) is not None:
        kernel.note("race", f"{kernel.word} cannot work in place. Give it another tensor for its result", True)
    if dst.dtype.name == "bf16":  # which has no vector instructions
        dst, src = dst.of("int16"), src.of("int16")
    if (rows, width) == (own_rows, own_width):
        core.copy(dst.flat(rows * width), src.flat(rows * width))
    elif (width % block and rows > 1) or (block == BLOCK and own_width == 1):
        _rearrange(kernel, dst, src, spare, [rows, width], [own_width * (own_rows > 1), int(own_width > 1)])
    elif own_width > 1:
        spread(kernel, dst.rows(rows, width), src.rows(rows, width, 0))
    elif width == block and rows == own_rows:
        core.broadcast(dst.rows(rows, block), src.flat(rows))
    else:
        blocks = f.scratch(kernel, spare, min(own_rows, block) * BLOCK, own_rows * BLOCK).of(dst.dtype)
        room = blocks.size // block
        for part in spans(own_rows, own_rows if room >= own_rows else room - room % block):
            count, result = part.stop - part.start, dst.rows(rows, width)
            core.broadcast(blocks.rows(count, block), src.past(part.start).flat(count))
            core.max(result[part] if own_rows > 1 else result, *[blocks.rows(count, min(block, width))] * 2)


@call("Transpose", "L L B TransposeParamsExt")
def transpose(kernel: Kernel, dst: Operand, src: Operand, spare: Operand, params: Params) -> None:
    kind, area = ENUMS["TransposeType"].split()[params.transposeType], params.hSize * params.wSize
    sides = {"NCHW2NHWC": (params.cSize, area), "NHWC2NCHW": (area, params.cSize), "ND2ND_B16": (16, 16)}
    if kind.removeprefix("TRANSPOSE_") not in sides:
        raise lacks(f"Transpose of the type {kind}")
    rows, columns = sides[kind.removeprefix("TRANSPOSE_")]
    _rearrange(kernel, dst, src, spare, [params.nSize or 1, columns, rows], [rows * columns, 1, columns])


@call("UnPad", "L L UnPadParams B? UnPadTiling")
def unpad(kernel: Kernel, dst: Operand, src: Operand, margins: Params, spare: Any, tiling: Params) -> None:
    _rearrange(kernel, dst, src, spare, [tiling.srcHeight, tiling.srcWidth - margins.rightPad], [tiling.srcWidth, 1])


@call("Pad", "L L PadParams B? PadTiling")
def pad(kernel: Kernel, dst: Operand, src: Operand, margins: Params, spare: Any, tiling: Params) -> None:
    rows, pitch, width, left = tiling.srcHeight, tiling.srcWidth, tiling.srcOriWidth or tiling.srcWidth, margins.leftPad
    padded = pitch if pitch % src.dtype.per_block == 0 else left + pitch + margins.rightPad
    row = _quotient(place := f.positions(), padded)
    column = place - row * padded - left
    inside = f.minimum(f.maximum(column, 0), width - 1)
    value = f.looked_up(src.flat(rows * pitch), row * pitch + inside).to(TYPES["fp32"])
    compute(
        kernel, [rows * padded], spare, (dst.flat(rows * padded), where(column, "eq", inside, value, margins.padValue))
    )


@call("CumSum", "L L L B? CumSumInfo")
def cumulative_sum(kernel: Kernel, dst: Operand, last_row: Operand, src: Operand, spare: Any, sizes: Params) -> None:
    """Along the last axis, each pass adds what lies twice as far back as the one before did."""
    [config], core, count = kernel.switches(None), kernel.core, sizes.outter * sizes.inner
    result = dst.rows(sizes.outter, sizes.inner)
    core.copy(result, src.rows(sizes.outter, sizes.inner))
    if config and not config.isLastAxis:
        for row in range(1, sizes.outter):
            core.add(result[row], result[row], result[row - 1])
    else:
        size = round_up(dst.dtype.nbytes(count), BLOCK)
        room = f.scratch(kernel, spare, size + 2048, size + 16 * count + 2048)
        earlier, spare = room.of(dst.dtype).flat(count), room.past(size)
        for distance in (1 << level for level in range((sizes.inner - 1).bit_length())):
            core.copy(earlier, dst.flat(count))
            column = (place := f.positions()) - _quotient(place, sizes.inner) * sizes.inner
            behind = f.looked_up(earlier, f.maximum(place - distance, 0)).to(TYPES["fp32"])
            compute(kernel, [count], spare, (dst.flat(count), where(column, "ge", distance, behind, 0) + load(earlier)))
    if config is None or config.outputLastRow:
        core.copy(last_row.flat(sizes.inner), result[-1])


@call("Select SelectWithBytesMask", "L L n L B SelectWithBytesMaskShapeInfo", "L n L L B SelectWithBytesMaskShapeInfo")
def select_by_bytes(kernel: Kernel, dst: Operand, a: Any, b: Any, mask: Operand, spare: Operand, sizes: Params) -> None:
    shape = sizes.firstAxis, sizes.srcLastAxis
    a, b = (load(each.rows(*shape)) if isinstance(each, Operand) else each for each in (a, b))
    flags = load(mask.of("uint8").rows(*shape, sizes.maskLastAxis))
    compute(
        kernel,
        shape,
        spare,
        (dst.rows(*shape), where(flags, "eq", 0, a, b) if isinstance(a, Value) else where(flags, "ne", 0, b, a)),
    )


@call("DropOut", "L L L B? n DropOutShapeInfo")
def drop_out(kernel: Kernel, dst: Operand, src: Operand, mask: Operand, spare: Any, kept: float, sizes: Params) -> None:
    """The mask has a byte for each element if its rows are long enough, and else a bit."""
    shape = sizes.firstAxis, sizes.srcLastAxis
    x = load(src.rows(*shape)) * (1 / kept if kept else inf)
    if sizes.maskLastAxis >= sizes.srcLastAxis:
        result = x * load(mask.rows(*shape, sizes.maskLastAxis))
    else:
        result = Value(
            "select", Value("load", mask.of("bit").rows(*shape, sizes.maskLastAxis * 8), extent=f.FULL), x, 0
        )
    compute(kernel, shape, spare, (dst.rows(*shape), result))


@call("AscendQuant", "L L B? n n u32?")
def quantize(
    kernel: Kernel, dst: Operand, src: Operand, spare: Any, scale: float, offset: float, count: int | None
) -> None:
    """In fp16, as the vendor's is."""
    half, count = TYPES["fp16"], src.size if count is None else count
    x = Value("load", src.flat(count), extent=f.FULL, dtype=src.dtype).to(half)
    compute(
        kernel, [count], spare, (dst.flat(count), Value("add", Value("mul", x, scale, dtype=half), offset, dtype=half))
    )


@call("AscendQuant", "L L B? L any u32? u32? u32?")
def quantize_columns(
    kernel: Kernel, dst: Operand, src: Operand, spare: Any, scales: Operand, offset: Any, *counts: Any
) -> None:
    given = [each for each in counts if each is not None]
    width, count = (given[0], given[-1]) if given else (scales.size, src.size)
    shift = load(offset.flat(width), COLUMN) if isinstance(offset, Operand) else offset
    shape = count // width, width
    compute(kernel, shape, spare, (dst.rows(*shape), load(src.rows(*shape)) * load(scales.flat(width), COLUMN) + shift))


@call("AscendDequant", "L L any B? DequantParams", "L L L B? u32?")
def dequantize(kernel: Kernel, dst: Operand, src: Operand, scale: Any, spare: Any, sizes: Any) -> None:
    pitch = sizes.n if isinstance(sizes, Params) else scale.size if sizes is None else sizes
    rows, width = (sizes.m, sizes.calCount) if isinstance(sizes, Params) else (src.size // pitch, pitch)
    if isinstance(scale, Operand) and scale.dtype.bits == 64:  # each word's low half is the float
        floats = f.scratch(kernel, None, *[round_up(4 * width, BLOCK)] * 2).of("fp32")
        kernel.core.gather_mask(floats.flat(width), scale.of("fp32").flat(2 * width), (1, 0))
        scale, top = floats, kernel.top("ub")
        kernel.set(**{"ub top": floats.tensor.addr + floats.tensor.nbytes})
        dequantize(kernel, dst, src, scale, spare, Params(m=rows, n=pitch, calCount=width))
        return kernel.set(**{"ub top": top})
    factor = load(scale.flat(width), COLUMN) if isinstance(scale, Operand) else scale
    result = dst.rows(rows, width, round_up(pitch, dst.dtype.per_block))
    return compute(kernel, (rows, width), spare, (result, load(src.rows(rows, width, pitch)) * factor))


@call("AscendAntiQuant", "L L L L B? u32 AntiQuantShapeInfo?", "L L n n B? u32 AntiQuantShapeInfo?")
def antiquantize(
    kernel: Kernel, dst: Operand, src: Operand, offset: Any, scale: Any, spare: Any, k: int, _: Any
) -> None:
    def shifted(x: Value, by: Any) -> Value:
        """A result in fp16 is computed in fp16."""
        return (x + by).to(dst.dtype).to(x.dtype) if dst.dtype.name == "fp16" else x + by

    if not isinstance(scale, Operand):
        return _elementwise(kernel, lambda x: shifted(x, offset) * scale, dst, [src], spare, None)
    width = src.size // k
    if kernel.switches(False)[0] or scale.size != width:
        raise lacks("AscendAntiQuant by groups, or transposed")
    result = shifted(load(src.rows(k, width)), load(offset.flat(width), COLUMN)) * load(scale.flat(width), COLUMN)
    return compute(kernel, (k, width), spare, (dst.rows(k, width), result))


@call("TopK", "L L L L L B? i32 TopkTiling TopKInfo n?", live=True)
def top_k(kernel: Kernel, values: Operand, indices: Operand, src: Operand, labels: Operand, *args: Any) -> None:
    (finished, spare, k, _, sizes, largest), core = args, kernel.core
    has_labels, has_finish, _, is_small = kernel.switches(False, False, False, 0)
    count, sign = round_up(sizes.inner, SORTED_AT_ONCE), 1 if largest is None or largest else -1
    room = f.scratch(kernel, spare, 24 * count, 24 * count)
    result, other, scores, numbers = (room.past(count * start).of(src.dtype) for start in (0, 8, 16, 20))
    if not has_labels:
        core.iota(numbers.of("int32").flat(count))
    for row in range(sizes.outter):
        core.fill(scores.flat(count), -inf)
        core.mul(scores.flat(sizes.n), src.past(row * sizes.inner).flat(sizes.n), sign)
        sort_all(
            kernel,
            result,
            scores,
            labels.past(row * sizes.inner * is_small) if has_labels else numbers.of("int32"),
            other,
            count,
        )
        best, places = (
            each.past(row * (k if is_small else round_up(k, each.dtype.per_block))) for each in (values, indices)
        )
        split_records(kernel, best, places, result, k)
        if sign < 0:
            core.mul(best.flat(k), best.flat(k), sign)
        if has_finish and kernel.value_of(finished.of("uint8").past(row).view((), ())):
            core.fill(places.flat(k), sizes.n)
