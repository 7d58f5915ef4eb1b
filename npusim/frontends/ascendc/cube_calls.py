"""The Cube's basic calls: loads into L0, Mmad, and Fixpipe. Each makes its matrices from its own sizes."""

from struct import pack, unpack
from typing import Any

from npusim.dtypes import BLOCK, TYPES
from npusim.errors import error
from npusim.frontends.ascendc.copy_calls import move
from npusim.frontends.ascendc.kernel import Kernel
from npusim.frontends.ascendc.table import Operand, Params, as_struct, call, lacks
from npusim.isa.layouts import FRACTAL, arrange, round_up, spans
from npusim.isa.views import View

_FRACTAL_BLOCKS = 16
_SCALED_BY_ONE, _SCALED_BY_COLUMN = (3, 5, 7), (4, 6, 8)
"""Of QuantMode_t."""
_CONVERSIONS = {
    ("fp32", "fp16"): {1: "F322F16"},
    ("fp32", "bf16"): {2: "F322BF16"},
    ("int32", "fp16"): {3: "DEQF16", 4: "VDEQF16"},
    **{("fp32", byte): {5: "QF322B8_PRE", 6: "VQF322B8_PRE"} for byte in ("int8", "uint8")},
    **{("int32", byte): {7: "REQ8", 8: "VREQ8"} for byte in ("int8", "uint8")},
    **{(same, same): {0: "NoQuant"} for same in ("fp32", "int32")},
}
"""The modes for each pair of types. The chip follows the mode, whatever the tensors' types."""


def matrix(operand: Operand, rows: int, columns: int, layout: str) -> View:
    """A compact matrix of fractals."""
    return operand.view((rows, columns), arrange(operand.space, (rows, columns), operand.dtype, layout)[0], layout)


@call("LoadData", "L X LoadData2DParams")
def load_fractals(kernel: Kernel, dst: Operand, src: Operand, params: Params) -> None:
    kernel.core.scalar_work("call")
    width, count = src.dtype.per_block, params.repeatTimes
    size, shape = FRACTAL * width, (FRACTAL, count * width)
    if params.addrMode:
        raise lacks("LoadData that walks its source backwards")
    if params.ifTranspose and src.space != "l1":
        raise error("unsupported", "LoadData turns fractals only on their way from L1 to L0A or L0B")
    if params.ifTranspose and width != FRACTAL:
        raise error("unsupported", "LoadData turns only fractals of two-byte types. Use LoadDataWithTranspose")
    source = src.past(params.startIndex * size).view(shape, (size, params.srcStride * size), "nz")
    target = dst.of(src.dtype).view(shape, (size, (params.dstGap + 1) * size), "nn" if params.ifTranspose else "nz")
    move(kernel, target, source, (dst, src))


@call("LoadDataWithTranspose", "L L LoadData2dTransposeParams")
def load_transposed(kernel: Kernel, dst: Operand, src: Operand, params: Params) -> None:
    """Each repeat turns a square, which is one fractal or a few that follow each other."""
    width, size = src.dtype.per_block, FRACTAL * src.dtype.per_block
    side = max(FRACTAL, width)
    if src.dtype.bits < 8 and dst.space == "l0a":
        raise error("unsupported", f"LoadDataWithTranspose takes {src.dtype} only into L0B")
    if params.addrMode:
        raise lacks("LoadDataWithTranspose that walks its source backwards")
    if width == FRACTAL:
        values = [params.startIndex, params.repeatTimes, params.srcStride, 0, params.dstGap, True]
        return load_fractals(kernel, dst, src, as_struct("LoadData2DParams", values))
    kernel.core.scalar_work("call")
    gap = (params.dstFracGap + 1) * size
    for number in range(params.repeatTimes):
        source = src.past((params.startIndex + number * params.srcStride) * side * side).view(
            (side, side), (size, size), "zz"
        )
        kernel.core.copy(dst.past(number * (params.dstGap + 1) * size).view((side, side), (gap, gap), "nn"), source)
    return None


@call("SetFmatrix", "u16 u16 list n")
def set_image(kernel: Kernel, height: int, width: int, padding: list[int], side: int) -> None:
    kernel.set(**{f"image {side}": (height, width, tuple(padding[:4]))})


@call("SetLoadDataPaddingValue", "n")
def set_image_padding(kernel: Kernel, value: float) -> None:
    kernel.set(image_padding=value)


@call("SetLoadDataRepeat", "LoadDataRepeatParam")
def set_image_repeat(kernel: Kernel, params: Params) -> None:
    kernel.set(image_repeat=(params.repeatTime, params.repeatStride, params.repeatMode))


@call("SetLoadDataBoundary", "u32")
def set_image_boundary(kernel: Kernel, boundary: int) -> None:
    if boundary:
        raise lacks("SetLoadDataBoundary, which makes L1 wrap round")


@call("LoadData", "L L LoadData3DParamsV2Pro")
def load_image_packed(kernel: Kernel, dst: Operand, src: Operand, packed: Params) -> None:
    extents, window = unpack("<4H", pack("<Q", packed.extConfig)), pack("<Q", packed.filterConfig)[:6]
    values = [[0] * 4, 0, 0, packed.channelSize, *extents, *window, packed.enTranspose, packed.enSmallK, 0]
    kernel.templates = [as_struct("IsResetLoad3dConfig", [0, 0])]
    load_image(kernel, dst, src, as_struct("LoadData3DParamsV2", [*values, 0, 0, packed.fMatrixCtrl]))


@call("LoadData", "L L LoadData3DParamsV2")
def load_image(kernel: Kernel, dst: Operand, src: Operand, params: Params) -> None:
    """Windows are the rows of the matrix. L0B always takes it with k down its fractals, and L0A if `enTranspose`."""
    kernel.core.scalar_work("call")
    [config] = kernel.switches(as_struct("IsResetLoad3dConfig", []))
    if config.isSetFMatrix:
        set_image(kernel, params.l1H, params.l1W, params.padList, 0)
    if config.isSetPadding:
        set_image_padding(kernel, params.padValue)
    height, width, padding = kernel.get(f"image {int(params.fMatrixCtrl)}", (0, 0, (0,) * 4))
    rows, columns, block = params.mExtension, params.kExtension, src.dtype.per_block
    if not (height and width and params.channelSize and rows and columns):
        return
    turned = dst.space == "l0b" or params.enTranspose
    if turned and src.dtype.bits <= 8:
        raise error("unsupported", f"LoadData of windows takes {src.dtype} only into L0A, and cannot transpose it")
    if params.channelSize % block not in (0, 4, 8, 16, 32) or params.channelSize % block * src.dtype.bits == 16:
        raise error("unsupported", f"LoadData of windows cannot take {params.channelSize} channels of {src.dtype}")
    repeats, stride, along_k = kernel.get("image_repeat", (1, 0, 0))
    for number in range(repeats):
        first_row = params.mStartPt + number * stride * FRACTAL * (not along_k)
        first_column = params.kStartPt + number * stride * block * along_k
        shape = round_up(rows, FRACTAL), round_up(columns, max(block, FRACTAL) if turned else block)
        target = dst.past(number * shape[0] * shape[1])
        if dst.space == "l0a" and turned:
            result = matrix(target, shape[1], shape[0], "zz").T[:rows, :columns]
        else:
            result = matrix(target, *shape, "zn" if turned else "zz")[:rows, :columns]
        if not any(padding) and {params.filterW, params.filterH, params.strideW, params.strideH} == {1}:
            source = src.past(first_row * block + first_column * height * width)
            kernel.core.copy(result, source.view((rows, columns), (FRACTAL * block, height * width * block), "nz"))
            continue
        if params.channelSize % block or params.filterSizeW or params.filterSizeH:
            raise lacks("LoadData of windows whose channels are not whole blocks, or that are over 255 wide")
        image = src.view(
            (params.channelSize // block, height, width, block), (height * width * block, width * block, block, 1)
        )
        reach = params.dilationFilterW * (params.filterW - 1) + 1
        kernel.core.im2col(
            result.T if turned and dst.space == "l0a" else result,
            image,
            (params.filterH, params.filterW),
            (width + padding[0] + padding[1] - reach) // params.strideW + 1,
            stride=(params.strideH, params.strideW),
            padding=(padding[2], padding[0]),
            dilation=(params.dilationFilterH, params.dilationFilterW),
            first_tap=first_column,
            first_window=first_row,
            pad=kernel.get("image_padding", 0),
            transposed=bool(turned),
        )


@call("InitConstValue Fill", "L InitConstValueParams")
def fill(kernel: Kernel, dst: Operand, params: Params) -> None:
    unit = dst.dtype.per_block * (1 if dst.space == "l1" else _FRACTAL_BLOCKS)
    if params.repeatTimes and params.blockNum:
        runs = dst.rows(params.repeatTimes, params.blockNum * unit, (params.blockNum + params.dstGap) * unit)
        kernel.core.fill(runs, params.initValue)


@call("SetHF32Mode", "n")
def set_hf32(kernel: Kernel, on: int) -> None:
    kernel.set(hf32=bool(on))


@call("LoadDataWithSparse", "L L L LoadData2DParams")
def load_sparse(kernel: Kernel, dst: Operand, src: Operand, index: Operand, params: Params) -> None:
    kernel.core.scalar_work("call")
    depth, columns = src.dtype.per_block, params.repeatTimes * FRACTAL
    size = depth * FRACTAL
    places = index.of("uint8").view((depth // 4, columns), (1, depth // 4))
    kernel.core.load_sparse(
        matrix(dst, depth, columns, "zn"),
        matrix(src.past(params.startIndex * size), depth, columns, "zn"),
        places,
        staggered=True,
    )


@call("Mmad MmadWithSparse", "L L L L? MmadParams")
def mmad(kernel: Kernel, dst: Operand, a: Operand, b: Operand, bias: Operand | None, params: Params) -> None:
    kernel.core.scalar_work("call")
    m, n, k, sparse = params.m, params.n, params.k, kernel.word != "Mmad"
    if kernel.registers.hf32 and a.dtype.name == "fp32":
        a, b = a.of("hf32"), b.of("hf32")
    left = a.rows(1, k) if m == 1 else matrix(a, m, round_up(k, FRACTAL) if params.kDirectionAlign else k, "zz")[:, :k]
    starts = params.cmatrixInitVal and not params.isBias
    if bias is None and params.cmatrixSource and not starts:
        bias = kernel.operand_at("bt", 0, dst.dtype.name)
        bias = bias if bias.room >= n else kernel.in_whole_buffer(bias)
    if bias and bias.space == "l0c" and not starts and bias.tensor.addr + bias.offset != dst.tensor.addr + dst.offset:
        raise lacks("Mmad that adds to another tensor in L0C")
    row = bias.of(dst.dtype).flat(n) if bias and bias.space == "bt" and not starts else None
    right, result = matrix(b, k // (1 + sparse), n, "zn"), matrix(dst, m, n, "nz")
    kernel.core.mmad(result, left, right, not starts and not row, bias=row, unit_flag=params.unitFlag, sparse=sparse)


def scale_options(word: int, dst: Operand) -> dict[str, Any]:
    """A scale word holds a float in its low half, and a nine-bit offset from bit 37."""
    offset = ((word >> 37) + 256) % 512 - 256
    return {"scale": unpack("<f", pack("<I", word % 2**32))[0], "offset": offset * (dst.dtype.bits == 8)}


def drain(
    kernel: Kernel, dst: Operand, src: View, pitch: int, in_rows: bool, splits: bool = False, **options: Any
) -> None:
    """Out of L0C. `pitch` is the elements between the result's rows, or else between its columns of fractals."""
    rows, columns = src.shape
    if in_rows:
        return move(kernel, dst.rows(rows, columns, pitch), src, (dst, dst), **options)
    width = dst.dtype.per_block
    whole = (
        0
        if width < FRACTAL and not splits
        else columns - (columns % width if columns % width <= FRACTAL < width else 0)
    )
    scales = options.pop("scale", None)
    for part in [slice(0, whole)] * bool(whole) + [
        slice(whole + s.start, whole + s.stop) for s in spans(columns - whole, FRACTAL)
    ]:
        if part.start < whole:
            target = dst.view((rows, whole), (FRACTAL * width, pitch), "nz")
        else:  # a fractal of 16 columns, which is no block wide
            target = dst.past(part.start // max(width, FRACTAL) * pitch).rows(rows, part.stop - part.start, FRACTAL)
        move(
            kernel,
            target,
            src[:, part],
            (dst, dst),
            scale=scales[part] if isinstance(scales, View) else scales,
            **options,
        )
    return None


def _fixpipe(kernel: Kernel, dst: Operand, src: Operand, params: Params, in_rows: bool, scales: Operand | None) -> None:
    if (modes := _CONVERSIONS.get((src.dtype.name, dst.dtype.name))) and params.quantPre not in modes:
        problem = f"{kernel.word} from {src.dtype} to {dst.dtype} needs the quantPre {' or '.join(modes.values())}"
        kernel.note("input", f"{problem}. With another, the chip writes another type", True)
    options: dict[str, Any] = {"relu": bool(params.reluEn), "unit_flag": params.unitFlag}
    if params.quantPre in _SCALED_BY_ONE:
        options |= scale_options(params.deqScalar, dst)
    elif params.quantPre in _SCALED_BY_COLUMN:
        if scales is None:
            raise error("uninitialised", f"{kernel.word} scales each column, but is given no tensor of scales")
        options["scale"] = scales.flat(params.nSize)
    pitch = params.dstStride * (1 if in_rows else dst.dtype.per_block)
    for number in range(params.ndNum if in_rows else 1):
        source = src.past(number * params.srcNdStride * FRACTAL**2)
        tile = source.view((params.mSize, params.nSize), (FRACTAL**2, params.srcStride * FRACTAL), "nz")
        drain(kernel, dst.past(number * params.dstNdStride), tile, pitch, in_rows, params.isChannelSplit, **options)


@call("Fixpipe", "X L L? FixpipeParamsV220")
def fixpipe(kernel: Kernel, dst: Operand, src: Operand, words: Operand | None, params: Params) -> None:
    kernel.core.scalar_work("call")
    [config] = kernel.switches(as_struct("FixpipeConfig", [1]))
    scales = load_scales(kernel, words.flat(params.nSize)) if words and params.quantPre in _SCALED_BY_COLUMN else None
    _fixpipe(kernel, dst, src, params, config.format == 1 and dst.space == "gm", scales)


def load_scales(kernel: Kernel, words: View) -> Operand:
    """From L1 into FixPipe's own buffer."""
    size = round_up(words.dtype.nbytes(words.size), BLOCK)
    scales = Operand(
        kernel.allocate("scales", "fb", 0, size, kernel.site, may_alias=True), 0, TYPES["int64"], words.size
    )
    kernel.core.barrier("fix")
    kernel.core.copy(scales.flat(words.size), words)
    kernel.core.barrier("fix")
    return scales


@call("SetFixpipeNz2ndFlag", "u16 u16 u16")
def set_matrices(kernel: Kernel, *counts: int) -> None:
    kernel.set(matrices=counts)


@call("SetFixpipePreQuantFlag", "u64")
def set_scale(kernel: Kernel, word: int) -> None:
    kernel.set(scale_word=word)


@call("SetFixPipeConfig", "L? L n?")
def set_scales(kernel: Kernel, slopes: Operand | None, scales: Operand, unit_flag: int | None) -> None:
    kernel.set(scales=scales)


@call("DataCopy", "X L DataCopyCO12DstParams")
def copy_out(kernel: Kernel, dst: Operand, src: Operand, given: Params) -> None:
    if given.reluPre > 1:
        raise lacks("DataCopy out of L0C with a leaky ReLU")
    kernel.core.scalar_work("call")
    sizes = [given.nSize, given.mSize, given.srcStride, given.dstStride, given.reluPre, given.quantPre]
    rest = [kernel.get("scale_word", 0), *kernel.get("matrices", (1, 0, 0)), given.unitFlag, given.channelSplit]
    _fixpipe(kernel, dst, src, as_struct("FixpipeParamsV220", sizes + rest), given.nz2ndEn, kernel.get("scales"))
