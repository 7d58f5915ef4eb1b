"""The vendor's library routines that reduce rows: softmax, normalisation and sums. See library_calls.py."""

from math import e, log, prod
from typing import Any

from npusim.errors import error
from npusim.frontends.ascendc import formulas as f
from npusim.frontends.ascendc.formulas import COLUMN, ROW, Value, compute, exp, ln, load
from npusim.frontends.ascendc.kernel import Kernel
from npusim.frontends.ascendc.lanes import per_repeat
from npusim.frontends.ascendc.table import Operand, Params, call, lacks
from npusim.isa.layouts import round_up
from npusim.isa.views import View

_LONG_ROW = 2000
"""A longer row of floats may not fit in the free UB, and the vendor's sums need next to none."""


def _blocks(operand: Operand, rows: int) -> Any:
    return operand.rows(rows, operand.dtype.per_block)


def _softmax_shape(kernel: Kernel, src: Operand, info: Params | None, nz_switch: int) -> tuple[int, int, int]:
    """Rows, their true length, and their pitch."""
    switches = kernel.switches(*[False] * 5)
    if switches[nz_switch] is True or switches[nz_switch] == 1 or any(getattr(each, "mode", 0) for each in switches):
        raise lacks(f"{kernel.word} in NZ format, or without broadcast results")
    if info and (info.oriSrcM > info.srcM > 0 or info.oriSrcK > info.srcK > 0):
        sizes = f"{info.oriSrcM}×{info.oriSrcK} does not fit in the padded {info.srcM}×{info.srcK}"
        raise error("bounds", f"{kernel.word}'s true shape {sizes}. SoftMaxShapeInfo has the padded one first")
    if info and info.srcM:
        return info.oriSrcM or info.srcM, info.oriSrcK or info.srcK, info.srcK
    if not src.shape:
        raise error(
            "uninitialised", f"{kernel.word} needs its source's shape. Give a SoftMaxShapeInfo, or call SetShapeInfo"
        )
    return prod(src.true_shape[:-1]), src.true_shape[-1], src.shape[-1]


@call("SoftMax SimpleSoftMax", "L L? L? L B? SoftMaxTiling SoftMaxShapeInfo?")
@call("LogSoftMax", "L L L L B LogSoftMaxTiling SoftMaxShapeInfo?")
def softmax(kernel: Kernel, dst: Operand, *args: Any) -> None:
    sums, peaks, src, spare, _, info = args
    if sums and not peaks:  # the second and third were the source and the scratch
        sums, src, spare = None, sums, src
    rows, width, pitch = _softmax_shape(kernel, src, info, 1 if kernel.word == "LogSoftMax" else 2)
    x, is_given = load(src.rows(rows, width, pitch)), kernel.word == "SimpleSoftMax"
    peak = load(_blocks(peaks, rows), ROW) if is_given else f.reduced("max", x)
    powers = exp(x - peak)
    total = load(_blocks(sums, rows), ROW) if is_given else f.reduced("sum", powers)
    others = [(_blocks(sums, rows), total), (_blocks(peaks, rows), peak)] if sums and not is_given else []
    result = ln(powers / total) * log(e, 10) if kernel.word == "LogSoftMax" else powers / total
    compute(kernel, (rows, width), spare, *others, (dst.rows(rows, width, pitch), result))


@call("SoftmaxFlashV2", "L L L L L L L B? SoftMaxTiling SoftMaxShapeInfo?")
def softmax_flash(kernel: Kernel, dst: Operand, sums: Operand, peaks: Operand, src: Operand, *args: Any) -> None:
    """The powers are not divided by their sum."""
    factors, old_sums, old_peaks, spare, _, info = args
    rows, width, pitch = _softmax_shape(kernel, src, info, 3)
    x, [updates] = load(src.rows(rows, width, pitch)), kernel.switches(False)
    peak, results = f.reduced("max", x), []
    if updates:
        old_peak = load(_blocks(old_peaks, rows), ROW)
        peak = f.maximum(peak, old_peak)
        results.append((_blocks(factors, rows), factor := exp(old_peak - peak)))
    total = f.reduced("sum", powers := exp(x - peak))
    if updates:
        total = factor * load(_blocks(old_sums, rows), ROW) + total
    results += [(_blocks(sums, rows), total), (_blocks(peaks, rows), peak), (dst.rows(rows, width, pitch), powers)]
    compute(kernel, (rows, width), spare, *results)


@call("SoftmaxGrad SoftmaxGradFront", "L L L B? SoftMaxTiling n? SoftMaxShapeInfo?")
def softmax_grad(
    kernel: Kernel, dst: Operand, grad: Operand, src: Operand, spare: Any, _: Any, front: Any, info: Any
) -> None:
    rows, width, pitch = _softmax_shape(kernel, src, info, 1)
    g, y = (load(each.rows(rows, width, pitch)) for each in (grad, src))
    total = f.reduced("sum", g * y)
    is_front = front or kernel.word.endswith("Front")
    compute(
        kernel,
        (rows, width),
        spare,
        (_blocks(dst, rows), total) if is_front else (dst.rows(rows, width, pitch), (g - total) * y),
    )


def _mean(x: Value, width: int) -> Value:
    return f.reduced("sum", x) * (1 / width)


def _norm_shape(tiling: Params) -> tuple[int, int, int]:
    return tiling.bLength * tiling.sLength, tiling.originalHLength or tiling.hLength, tiling.hLength


@call("RmsNorm", "L L L B? n RmsNormTiling")
def rms_norm(
    kernel: Kernel, dst: Operand, src: Operand, gamma: Operand, spare: Any, epsilon: float, tiling: Params
) -> None:
    shape = rows, width, _ = _norm_shape(tiling)
    x = load(src.rows(*shape))
    result = x / f.sqrt(_mean(x * x, width) + epsilon) * load(gamma.flat(width), COLUMN)
    compute(kernel, (rows, width), spare, (dst.rows(*shape), result))


def _layer_norm(
    kernel: Kernel,
    x: Value,
    shape: tuple[int, int, int],
    tensors: list[Any],
    spare: Any,
    epsilon: float,
    as_rstd: bool = False,
) -> None:
    (rows, width, _), (dst, means, spreads, gamma, beta) = shape, tensors
    centred = x - (mean := _mean(x, width))
    deviation = f.sqrt((variance := _mean(centred * centred, width)) + epsilon)
    others = [
        (means.flat(rows), mean.to(means.dtype)),
        (spreads.flat(rows), (1 / deviation if as_rstd else variance).to(spreads.dtype)),
    ]
    result = centred / deviation
    result = result * load(gamma.flat(width), COLUMN) if gamma else result
    result = result + load(beta.flat(width), COLUMN) if beta else result
    compute(kernel, (rows, width), spare, *others, (dst.rows(*shape), result))


@call("LayerNorm", "L L L L L L B? n LayerNormTiling")
def layer_norm(kernel: Kernel, dst: Operand, means: Operand, variances: Operand, src: Operand, *args: Any) -> None:
    gamma, beta, spare, epsilon, tiling = args
    shape = _norm_shape(tiling)
    _layer_norm(kernel, load(src.rows(*shape)), shape, [dst, means, variances, gamma, beta], spare, epsilon)


@call("LayerNorm", "L L L L L L n B? LayerNormPara LayerNormSeparateTiling")
def layer_norm_rstd(kernel: Kernel, dst: Operand, means: Operand, rstds: Operand, src: Operand, *args: Any) -> None:
    (gamma, beta, epsilon, spare, sizes, _), (_, config) = args, kernel.switches(False, None)
    gamma, beta = None if config and config.isNoGamma else gamma, None if config and config.isNoBeta else beta
    shape = sizes.aLength, sizes.rLength, sizes.rLengthWithPadding
    _layer_norm(kernel, load(src.rows(*shape)), shape, [dst, means, rstds, gamma, beta], spare, epsilon, as_rstd=True)


@call("GroupNorm", "L L L L L L B? n GroupNormTiling")
def group_norm(kernel: Kernel, dst: Operand, means: Operand, variances: Operand, src: Operand, *args: Any) -> None:
    gamma, beta, spare, epsilon, tiling = args
    if tiling.hw % src.dtype.per_block:
        raise lacks("GroupNorm of channels that are not whole blocks")
    width = tiling.c // tiling.g * tiling.hw
    shape = tiling.n * tiling.g, width, width
    _layer_norm(kernel, load(src.rows(*shape)), shape, [dst, means, variances, None, None], spare, epsilon)
    for image in range(tiling.n):
        channels = dst.past(image * tiling.c * tiling.hw).rows(tiling.c, tiling.hw)
        result = load(channels) * load(gamma.flat(tiling.c), ROW) + load(beta.flat(tiling.c), ROW)
        compute(kernel, channels.shape, spare, (channels, result))


@call("DeepNorm", "L L L L L L L B? n n DeepNormTiling")
def deep_norm(kernel: Kernel, dst: Operand, means: Operand, variances: Operand, src: Operand, *args: Any) -> None:
    other, beta, gamma, spare, alpha, epsilon, tiling = args
    shape = _norm_shape(tiling)
    x = load(src.rows(*shape)) * alpha + load(other.rows(*shape))
    _layer_norm(kernel, x, shape, [dst, means, variances, gamma, beta], spare, epsilon)


@call("Sum", "L L B? SumParams")
@call("Mean", "L L B? MeanParams")
def sum_rows(kernel: Kernel, dst: Operand, src: Operand, spare: Any, sizes: Params) -> None:
    if sizes.n > sizes.inner and sizes.outter > 1:
        raise error("bounds", f"{kernel.word} is given rows of {sizes.inner} elements, but n is {sizes.n}")
    _reduce_rows(kernel, kernel.word.lower(), dst, src.rows(sizes.outter, sizes.n, sizes.inner), spare)


def _reduce_rows(kernel: Kernel, name: str, dst: Operand, matrix: View, spare: Any) -> None:
    rows, width = matrix.shape
    if name in ("sum", "mean") and width > _LONG_ROW and matrix.dtype.name == "fp32":
        kernel.core.scalar_work("call")
        for at, row in enumerate(matrix):
            kernel.core.total(dst.past(at).flat(1), row)
        if name == "mean":
            kernel.core.mul(dst.flat(rows), dst.flat(rows), 1 / width)
    else:
        x = load(matrix)
        compute(
            kernel, matrix.shape, spare, (dst.flat(rows), _mean(x, width) if name == "mean" else f.reduced(name, x))
        )


@call("ReduceSum ReduceMax ReduceMin ReduceMean ReduceAny ReduceAll", "L L B? list n")
def reduce_axis(kernel: Kernel, dst: Operand, src: Operand, spare: Any, shape: list[int], is_padded: int) -> None:
    name, (rows, width) = kernel.word.removeprefix("Reduce").lower(), shape[:2]
    function, matrix = (
        {"mean": "sum", "any": "max", "all": "min"}.get(name, name),
        src.rows(rows, width, round_up(width, src.dtype.per_block)),
    )
    if not is_padded and width % src.dtype.per_block and rows > 1:
        problem = f"on this chip, {kernel.word} takes rows as padded to 32 bytes, whatever srcInnerPad says"
        kernel.note("alignment", f"{problem}. These have {width} elements")
    [reuses], along_rows = kernel.switches(False), "AR" in kernel.templates
    if along_rows:
        _reduce_rows(kernel, name if name == "mean" else function, dst, matrix, spare)
    else:
        size = -(-rows // 2) * src.dtype.nbytes(matrix.strides[0])
        room = matrix if reuses else f.scratch(kernel, spare, size, size).of(src.dtype).flat(size * 8 // src.dtype.bits)
        getattr(kernel.core, f"reduce_{function}")(dst.flat(width), matrix, room, axis=0)
        if name == "mean":
            kernel.core.mul(dst.flat(width), dst.flat(width), 1 / rows)
    if reuses and (width > per_repeat(src) if along_rows else rows > 2):  # a shorter axis takes one instruction
        f.reuse(kernel, src, dst)


@call("AdjustSoftMaxRes", "L L u32 n SoftMaxShapeInfo", live=True)
def adjust_rows(kernel: Kernel, result: Operand, peaks: Operand, bits: int, value: float, info: Params) -> None:
    """The Scalar unit looks for the rows whose maximum has these bits."""
    if any(kernel.switches(False, 0)):
        raise lacks("AdjustSoftMaxRes in NZ format, or with a step size")
    marks = _blocks(peaks.of(f"uint{peaks.dtype.bits}"), info.srcM)
    for row in range(info.srcM):
        if kernel.value_of(marks[row, 0]) == bits:
            kernel.core.fill(result.past(row * info.srcK).flat(info.srcK), value)


@call("Normalize", "L L L L L L L B? n NormalizePara")
def normalize(kernel: Kernel, dst: Operand, rstds: Operand, means: Operand, variances: Operand, *args: Any) -> None:
    (src, gamma, beta, spare, epsilon, sizes), (_, config) = args, kernel.switches(False, None)
    shape = rows, width, _ = sizes.aLength, sizes.rLength, sizes.rLengthWithPadding
    rstd = 1 / f.sqrt(load(variances.flat(rows), ROW) + epsilon)
    result = (load(src.rows(*shape)) - load(means.flat(rows), ROW)) * rstd
    result = result if config and config.isNoGamma else result * load(gamma.flat(width), COLUMN)
    result = result if config and config.isNoBeta else result + load(beta.flat(width), COLUMN)
    compute(kernel, (rows, width), spare, (rstds.flat(rows), rstd), (dst.rows(*shape), result))


@call("LayerNormGrad", "L L L L L L L B? n LayerNormGradTiling")
def layer_norm_grad(kernel: Kernel, dst: Operand, normal: Operand, dy: Operand, src: Operand, *args: Any) -> None:
    variances, means, gamma, spare, epsilon, tiling = args
    shape = rows, width, _ = _norm_shape(tiling)
    rstd = 1 / f.sqrt(load(variances.flat(rows), ROW) + epsilon)
    x = (load(src.rows(*shape)) - load(means.flat(rows), ROW)) * rstd
    grad = load(dy.rows(*shape)) * load(gamma.flat(width), COLUMN)
    result = (grad - _mean(grad, width) - (x - _mean(x, width)) * _mean(grad * x, width)) * rstd
    compute(kernel, (rows, width), spare, (normal.rows(*shape), x), (dst.rows(*shape), result))


@call("LayerNormGradBeta", "L L L L B? LayerNormGradBetaTiling")
def layer_norm_grad_beta(kernel: Kernel, gamma: Operand, beta: Operand, *args: Any) -> None:
    (normal, dy, _, tiling), core = args, kernel.core
    if dy.dtype.name != "fp32":
        raise lacks("LayerNormGradBeta of half")
    shape = rows, width, _ = _norm_shape(tiling)
    core.fill(gamma.flat(width), 0)
    core.fill(beta.flat(width), 0)
    for row in range(rows):
        core.fma(gamma.flat(width), dy.rows(*shape)[row], normal.rows(*shape)[row])
        core.add(beta.flat(width), beta.flat(width), dy.rows(*shape)[row])


@call("WelfordUpdate", "L L L L L B? WelfordUpdateParam")
def welford_update(kernel: Kernel, means: Operand, squares: Operand, *args: Any) -> None:
    (*sources, spare, sizes), (_, config) = args, kernel.switches(False, None)
    count = sizes.abComputeLength
    if config and config.isInplace:
        for new, old in zip((means, squares), sources, strict=False):
            kernel.core.copy(new.flat(sizes.abLength), old.flat(sizes.abLength))
    old_mean, old_square, x = (load(each.flat(count)) for each in sources)
    mean = (change := x - old_mean) * sizes.nRec + old_mean
    square = change * (x - mean) + old_square
    compute(kernel, [count], spare, (squares.flat(count), square), (means.flat(count), mean))


@call("WelfordFinalize", "L L L L B? WelfordFinalizePara", "L L L L L B? WelfordFinalizePara")
def welford_finalize(kernel: Kernel, dst_mean: Operand, dst_variance: Operand, *args: Any) -> None:
    *sources, spare, sizes = args
    means, squares, *counts = (load(each.rows(1, sizes.abLength)) for each in sources)
    if sizes.tailCountLength and not counts:
        raise lacks("WelfordFinalize with a tail and no counts")
    weight = counts[0] if counts else sizes.rnLength
    mean = f.reduced("sum", means * weight) * sizes.rRec if counts else f.reduced("sum", means) * sizes.abRec
    variance = f.reduced("sum", (away := means - mean) * away * weight + squares) * sizes.rRec
    compute(kernel, (1, sizes.abLength), spare, (dst_mean.flat(1), mean), (dst_variance.flat(1), variance))
