"""Ascend C's enums, constants and parameter structs, as a table. A kernel is compiled with those that it names."""

import re
from typing import NamedTuple

C_TYPES = {f"{sign[:1] or 'i'}{bits}": f"{sign}int{bits}_t" for sign in ("u", "") for bits in (8, 16, 32, 64)}

ENUMS = {
    "CMPMODE": "LT GT EQ LE GE NE",
    "SELMODE": "VSEL_CMPMASK_SPR VSEL_TENSOR_SCALAR_MODE VSEL_TENSOR_TENSOR_MODE",
    "MaskMode": "NORMAL COUNTER",
    "ReduceOrder": "ORDER_VALUE_INDEX ORDER_INDEX_VALUE ORDER_ONLY_VALUE ORDER_ONLY_INDEX",
    "ReduceType": "SUM MAX MIN",
    "MemDsbT": "ALL DDR UB SEQ",
    "CacheLine": "SINGLE_CACHE_LINE ENTIRE_DATA_CACHE",
    "DcciDst": "CACHELINE_ALL CACHELINE_UB CACHELINE_OUT CACHELINE_ATOMIC",
    "CO2Layout": "NZ ROW_MAJOR COLUMN_MAJOR",
    "FmatrixMode": "FMATRIX_LEFT FMATRIX_RIGHT",
    "HF32Mode": "DISABLE ENABLE",
    "HF32TransMode": "NEAREST_EVEN NEAREST_ZERO",
    "BlockMode": "BLOCK_MODE_NORMAL BLOCK_MODE_MATRIX BLOCK_MODE_VECTOR BLOCK_MODE_SMALL_CHANNEL BLOCK_MODE_DEPTHWISE",
    "DeqScale": "DEQ_NONE DEQ VDEQ DEQ8 VDEQ8 DEQ16 VDEQ16",
    "TransposeType": "TRANSPOSE_TYPE_NONE TRANSPOSE_NZ2ND_0213 TRANSPOSE_NZ2NZ_0213 TRANSPOSE_NZ2NZ_012_WITH_N"
    " TRANSPOSE_NZ2ND_012_WITH_N TRANSPOSE_NZ2ND_012_WITHOUT_N TRANSPOSE_NZ2NZ_012_WITHOUT_N TRANSPOSE_ND2ND_ONLY"
    " TRANSPOSE_ND_UB_GM TRANSPOSE_GRAD_ND_UB_GM TRANSPOSE_ND2ND_B16 TRANSPOSE_NCHW2NHWC TRANSPOSE_NHWC2NCHW",
    "DeQuantMode": "DEQUANT_WITH_SINGLE_ROW DEQUANT_WITH_MULTI_ROW",
    "SoftmaxMode": "SOFTMAX_NORMAL SOFTMAX_OUTPUT_WITHOUT_BRC",
    "CumSumAlgorithm": "CUMSUM_ALGORITHM_LINEBYLINE CUMSUM_ALGORITHM_SKLANSKY",
    "ReducePattern": "AR",
    "TopKMode": "TOPK_NORMAL TOPK_NSMALL",
    "SaturationMode": "FLOAT FLOAT8 INT CAST",
}

_CONSTANTS = {
    "int32_t": "DEFAULT_BLK_NUM=8 DEFAULT_BLK_STRIDE=1 DEFAULT_C0_SIZE=32 DEFAULT_BLOCK_SIZE=256 MAX_REPEAT_TIMES=255"
    " BLOCK_CUBE=16 CUBE_MAX_SIZE=256 BYTE_PER_FRACTAL=512 ONE_BYTE_BIT_SIZE=8 NCHW_CONV_ADDR_LIST_SIZE=16 K_MAX_DIM=8"
    " K_MAX_SHAPE_DIM=8 DEFAULT_REDUCE_DST_REP_STRIDE=1 VREDUCE_PER_REP_OUTPUT=2 HALF_FACTOR=2 INT4_TWO=2",
    "uint8_t": "DEFAULT_REPEAT_STRIDE=8 HALF_DEFAULT_REPEAT_STRIDE=4 ONE_FOURTH_DEFAULT_REPEAT_STRIDE=2 PAD_SIZE=4"
    " MRG_SORT_ELEMENT_LEN=4 DEFAULT_DATA_COPY_NBURST=1 DEFAULT_DATA_COPY_STRIDE=0 B8_BYTE_SIZE=1 B16_BYTE_SIZE=2"
    " B32_BYTE_SIZE=4 B64_BYTE_SIZE=8 B32_DATA_NUM_PER_BLOCK=8 B16_DATA_NUM_PER_BLOCK=16",
    "uint16_t": "ONE_BLK_SIZE=32 ONE_REPEAT_BYTE_SIZE=256 B32_DATA_NUM_PER_REPEAT=64 B16_DATA_NUM_PER_REPEAT=128",
    "uint32_t": "TOTAL_UB_SIZE=192<<10 TOTAL_VEC_LOCAL_SIZE=184<<10 TMP_UB_OFFSET=184<<10 TMP_UB_SIZE=8<<10"
    " TOTAL_L1_SIZE=(512<<10)-128 TOTAL_L0A_SIZE=64<<10 TOTAL_L0B_SIZE=64<<10 TOTAL_L0C_SIZE=128<<10 CACHE_LINE_SIZE=64"
    " HALF_REPEAT_SIZE=128 FLOAT_REPEAT_SIZE=64 ONE_REPEAT_HALF_SIZE=128 ONE_REPEAT_FLOAT_SIZE=64 ONE_BLK_HALF_NUM=16"
    " ONE_BLK_FLOAT_NUM=8 BRCB_BROADCAST_NUMBER=8 F32_INF=0x7f800000 F32_NEG_INF=0xff800000 F32_NAN=0x7fc00000"
    " DROPOUT_MODE_BYTE_MISALIGN=1 DROPOUT_MODE_BYTE_ALIGN=2 DROPOUT_MODE_BIT_ALIGN=3 DROPOUT_MODE_BIT_MISALIGN=4",
    "TEventID": "INVALID_TEVENTID=-1",
    "uint64_t": "FULL_MASK=~0ull MASK_PLACEHOLDER=0 MASK_PLACEHOLDER_LIST[2]={} RESERVED_WORKSPACE=16<<20",
}

_NUMERALS = "TWO=2 THREE=3 FOUR=4 FIVE=5 SIX=6 SEVEN=7 EIGHT=8 NINE=9 TWELVE=12 SIXTEEN=16 THIRTY_TWO=32"
_REALS = "PI=M_PI FP32_MIN_V2=-8.8 FP32_MAX_V2=8.8 DOUBLE_X=2"
INTERNAL = {
    **{each.partition("=")[0]: f"constexpr uint32_t {each};" for each in _NUMERALS.split()},
    **{each.partition("=")[0]: f"constexpr float {each};" for each in _REALS.split()},
    "Barrier": "inline void Barrier() {}",
    "inc": "constexpr int inc = 0;",
    "Align": "template <class T> constexpr T Align(T a, T b) { return AscendC::CeilAlign(a, b); }",
    "copy_data_align64": "inline void copy_data_align64(void* to, const void* from, size_t n) { memcpy(to, from, n); }",
    "Ops": "namespace Ops::Base { using AscendC::CeilDiv, AscendC::CeilAlign;"
    " template <class T> constexpr T FloorDiv(T a, T b) { return b ? a / b : a; }"
    " template <class T> constexpr T FloorAlign(T a, T b) { return b ? a / b * b : 0; }"
    " constexpr uint32_t GetUbBlockSize() { return 32; } }",
}
"""Names within the vendor's toolkit that kernels have come to use. Each is declared only if a kernel lacks it."""

_SOFTMAX_TILING = (
    "{ u32 srcM srcK srcSize outMaxM outMaxK outMaxSize splitM splitK splitSize reduceM reduceK reduceSize rangeM tailM"
    " tailSplitSize tailReduceSize"
)
_NORM_TILING = (
    "{ u32 bLength sLength hLength originalHLength inputXSize meanVarSize numberOfTmpBuf meanTmpTensorPos"
    " meanTmpTensorSize varianceTmpTensorPos varianceTmpTensorSize tmpBufSize oneTmpSize firstTmpStartPos"
    " secondTmpStartPos thirdTmpStartPos loopRound inputRoundSize inputTailSize inputTailPos meanVarRoundSize"
    " meanVarTailSize meanVarTailPos bshCurLength bsCurLength float lastDimValueBack"
)
_STRUCTS = {
    # A type holds for the fields after it. The constructor takes those before `;`, and `{` marks a plain aggregate.
    "DataCopyParams": "u16 blockCount=1 blockLen srcStride|srcGap dstStride|dstGap",
    "DataCopyExtParams": "u16 blockCount=1 u32 blockLen srcStride dstStride rsv",
    "DataCopyPadParams": "bool isPad u8 leftPadding rightPadding u64 paddingValue",
    "DataCopyPadExtParams": "bool isPad u8 leftPadding rightPadding T paddingValue",
    "DataCopyEnhancedParams": "BlockMode blockMode DeqScale deqScale u64 deqValue u8 sidStoreMode bool isRelu",
    "DataCopyCO12DstParams": "u16 nSize mSize u32 dstStride u16 srcStride QuantMode_t quantPre u8 reluPre"
    " bool channelSplit nz2ndEn ; u8 sid unitFlag",
    "Nd2NzParams": "u16 ndNum nValue dValue srcNdMatrixStride srcDValue dstNzC0Stride dstNzNStride dstNzMatrixStride",
    "Nz2NdParamsFull": "u16 ndNum=1 nValue dValue srcNdMatrixStride=1 srcNStride dstDStride dstNdMatrixStride=1",
    "SliceInfo": "u32 startIndex endIndex=31 stride burstLen=32 shapeValue",
    "CopyRepeatParams": "u16 dstStride srcStride dstRepeatSize=8 srcRepeatSize=8",
    "UnaryRepeatParams": "u16 dstBlkStride=1 srcBlkStride=1 u8 dstRepStride=8 srcRepStride=8 bool halfBlock"
    " ; u32 blockNumber=8 bool repeatStrideMode strideSizeMode",
    "BinaryRepeatParams": "u8 dstBlkStride=1 src0BlkStride=1 src1BlkStride=1 dstRepStride=8 src0RepStride=8"
    " src1RepStride=8 ; u32 blockNumber=8 bool repeatStrideMode strideSizeMode",
    "BrcbRepeatParams": "u16 dstBlkStride=1 dstRepStride=8 ; u32 blockNumber=8",
    "GatherRepeatParams": "u8 dstBlkStride=1 dstRepStride=8 ; u32 blockNumber=8",
    "GatherMaskParams": "u8 src0BlockStride=1 u16 repeatTimes src0RepeatStride=8 u8 src1RepeatStride=8",
    "TransDataTo5HDParams": "bool dstHighHalf srcHighHalf u8 repeatTimes=1 u16 dstRepStride srcRepStride",
    "TransposeParamsExt": "u16 nSize cSize hSize wSize TransposeType transposeType=10",
    "MrgSort4Info": "u16 elementLengths[4] bool ifExhaustedSuspension u16 validBit u8 repeatTimes=1",
    "MrgSortSrcList": "LocalTensor<T> src1 src2 src3 src4",
    "LoadData2DParams": "u16 startIndex u8 repeatTimes u16 srcStride u8 sid u16 dstGap bool ifTranspose u8 addrMode",
    "LoadData2DParamsV2": "u32 mStartPosition kStartPosition u16 mStep kStep i32 srcStride u16 dstStride"
    " bool ifTranspose u8 sid",
    "LoadData2dTransposeParams": "u16 startIndex u8 repeatTimes u16 srcStride dstGap dstFracGap u8 addrMode",
    "LoadData3DParamsV2": "u8 padList[4] u16 l1H l1W channelSize kExtension mExtension kStartPt mStartPt u8 strideW=1"
    " strideH=1 filterW=1 filterH=1 dilationFilterW=1 dilationFilterH=1 bool enTranspose enSmallK T padValue"
    " bool filterSizeW filterSizeH fMatrixCtrl",
    "LoadData3DParamsV2Pro": "u16 channelSize bool enTranspose enSmallK filterSizeW filterSizeH fMatrixCtrl"
    " u64 extConfig filterConfig=0x10101010101",
    "LoadDataRepeatParam": "u16 repeatStride u8 repeatTime=1 repeatMode",
    "IsResetLoad3dConfig": "bool isSetFMatrix=1 isSetPadding=1",
    "InitConstValueParams": "u16 repeatTimes blockNum dstGap T initValue",
    "MmadParams": "u16 m n k u8 unitFlag bool cmatrixSource cmatrixInitVal=1 ; isBias kDirectionAlign enSsparse"
    " enWinogradA enWinogradB i32 fmOffset",
    "FixpipeParamsV220": "u16 nSize mSize srcStride u32 dstStride bool reluEn QuantMode_t quantPre u64 deqScalar"
    " u16 ndNum=1 srcNdStride dstNdStride u8 unitFlag bool isChannelSplit",
    "FixpipeConfig": "CO2Layout format bool isToUB",
    "SumParams": "{ u32 outter=1 inner n",
    "MeanParams": "{ u32 outter=1 inner n",
    "CumSumInfo": "{ u32 outter inner",
    "CumSumConfig": "{ bool isLastAxis=1 isReuseSource outputLastRow CumSumAlgorithm algorithm",
    "DequantParams": "{ u32 m n calCount",
    "AntiQuantShapeInfo": "{ u32 offsetHeight offsetWidth scaleHeight scaleWidth",
    "AscendQuantConfig": "u32 calCount offsetCount scaleCount workLocalSize",
    "DropOutShapeInfo": "{ u32 firstAxis srcLastAxis maskLastAxis",
    "SelectWithBytesMaskShapeInfo": "{ u32 firstAxis srcLastAxis maskLastAxis",
    "PadParams": "u16 leftPad rightPad i32 padValue",
    "UnPadParams": "u16 leftPad rightPad",
    "TopKInfo": "{ i32 outter=1 inner n",
    "LayerNormPara": "{ u32 aLength rLength rLengthWithPadding",
    "LayerNormConfig": "{ bool isNoBeta isNoGamma isOnlyOutput isOutputRstd=1",
    "SoftMaxShapeInfo": "{ u32 srcM srcK oriSrcM oriSrcK",
    "SoftmaxConfig": "bool isCheckTiling=1 u32 oriSrcM oriSrcK SoftmaxMode mode",
    "SoftMaxTiling": _SOFTMAX_TILING,
    "LogSoftMaxTiling": _SOFTMAX_TILING,
    "NormalizePara": "{ u32 aLength rLength rLengthWithPadding",
    "NormalizeConfig": "{ ReducePattern reducePattern i32 aLength=-1 bool isNoBeta isNoGamma isOnlyOutput",
    "WelfordUpdateConfig": "{ bool isInplace",
    "WelfordUpdateParam": "{ u32 rnLength abLength abComputeLength float nRec",
    "WelfordFinalizePara": "{ u32 rnLength abLength headCount headCountLength tailCount tailCountLength"
    " float abRec rRec",
    "LayerNormGradTiling": "{ u32 stackBufferSize bLength sLength hLength originalHLength others[21]",
    "LayerNormGradBetaTiling": "{ u32 stackBufferSize bLength sLength hLength originalHLength others[13]",
    "LayerNormTiling": _NORM_TILING,
    "DeepNormTiling": _NORM_TILING,
    "LayerNormSeparateTiling": "{ u32 aLength rLength others[24]",
    "RmsNormTiling": "{ u32 bLength sLength hLength originalHLength float reciprocalOfHLength u32 mainBshLength"
    " mainBsLength mainBsLengthAlign loopRound inputTailPos tailBshLength tailBsLength",
    "GroupNormTiling": "{ u32 n c hw g d hwAlignSize dhwAlignSize others[21]",
    "PadTiling": "{ u32 srcHeight srcWidth srcOriWidth others[23]",
    "UnPadTiling": "{ u32 srcHeight srcWidth others[6]",
    "ConfusionTransposeTiling": "{ u32 " + " ".join(f"param{number}" for number in range(18)),
    "TopkTiling": "{ u32 tmpLocalSize allDataSize innerDataSize others[29]",
    "TCubeTiling": "{ i32 usedCoreNum M N Ka Kb singleCoreM singleCoreN singleCoreK baseM baseN baseK depthA1 depthB1"
    " stepM stepN isBias transLength iterateOrder shareMode shareL1Size shareL0CSize shareUbSize batchM batchN"
    " singleBatchM singleBatchN stepKa stepKb depthAL1CacheUB depthBL1CacheUB dbL0A dbL0B dbL0C ALayoutInfoB"
    " ALayoutInfoS ALayoutInfoN ALayoutInfoG ALayoutInfoD BLayoutInfoB BLayoutInfoS BLayoutInfoN BLayoutInfoG"
    " BLayoutInfoD CLayoutInfoB CLayoutInfoS1 CLayoutInfoN CLayoutInfoG CLayoutInfoS2 BatchNum mxTypePara",
}
SECOND_CONSTRUCTORS = {
    "MmadParams": ("m", "n", "k", "isBias", "fmOffset", "enSsparse", "enWinogradA", "enWinogradB"),
    "InitConstValueParams": ("repeatTimes", "initValue"),
}
_OTHERS = {
    "LoadData2dParams": "using LoadData2dParams = LoadData2DParams;",
    "CFG_NZ": "constexpr FixpipeConfig CFG_NZ(CO2Layout::NZ);",
    "CFG_ROW_MAJOR": "constexpr FixpipeConfig CFG_ROW_MAJOR(CO2Layout::ROW_MAJOR);",
    "SOFTMAX_DEFAULT_CFG": "constexpr SoftmaxConfig SOFTMAX_DEFAULT_CFG;",
    "LNCFG_NORM": "constexpr LayerNormConfig LNCFG_NORM;",
    "MakeCoord": "template <class... T> using Coord = std::tuple<T...>;"
    " template <class... T> constexpr Coord<T...> MakeCoord(T... each) { return {each...}; }",
    "MakeShape": "template <class... T> constexpr std::tuple<T...> MakeShape(T... each) { return {each...}; }",
    "MakeStride": "template <class... T> constexpr std::tuple<T...> MakeStride(T... each) { return {each...}; }",
    "MakeLayout": "template <class S, class... T> constexpr auto MakeLayout(S, std::tuple<T...> strides) {"
    " return [=](auto at) { return [&]<size_t... I>(std::index_sequence<I...>) {"
    " return ((int64_t(std::get<I>(at)) * std::get<I>(strides)) + ...); }(std::index_sequence_for<T...>()); }; }",
    "NLCFG_NORM": "constexpr NormalizeConfig NLCFG_NORM;",
    **{
        name: "template <class... Any> constexpr SoftMaxTiling " + name + "(const SoftMaxShapeInfo& shape, Any...)"
        " { return {shape.srcM, shape.srcK}; }"
        " template <class... Any> constexpr SoftMaxTiling "
        + name
        + "(uint32_t m, uint32_t k, Any...) { return {m, k}; }"
        for name in ("SoftMaxTilingFunc", "SoftMaxFlashV2TilingFunc", "SoftMaxFlashV2TilingFuncImpl")
    },
}


class Field(NamedTuple):
    name: str
    kind: str
    default: int
    length: int  # of an array
    alias: str


class Struct(NamedTuple):
    fields: list[Field]
    taken: int
    """How many of the fields the constructor, or a list in braces, gives."""
    is_aggregate: bool


def _read(words: list[str]) -> Struct:
    fields, kind, taken = list[Field](), "", 0
    for word in words:
        if word == ";":
            taken = len(fields)
        elif word in (*C_TYPES, *ENUMS, "bool", "float", "T", "QuantMode_t", "LocalTensor<T>"):
            kind = word
        elif found := re.fullmatch(r"(\w+)(?:\[(\d+)\]|\|(\w+)|=(-?\w+))?", word):
            fields.append(Field(found[1], kind, int(found[4] or "0", 0), int(found[2] or 0), found[3] or ""))
    return Struct(fields, taken or len(fields), words[0] == "{")


STRUCTS = {name: _read(text.split()) for name, text in _STRUCTS.items()}


def _spell(name: str, struct: Struct) -> str:
    members, parameters, statements = [], list[str](), []
    required = struct.taken if name in SECOND_CONSTRUCTORS else 1
    for each in struct.fields:
        kind = C_TYPES.get(each.kind, each.kind)
        start = f"{kind}({each.default or ''})"
        member = f"{kind} {each.name}[{each.length}] = {{}};" if each.length else f"{kind} {each.name} = {start};"
        members.append(f"union {{ {member} {kind} {each.alias}; }};" if each.alias else member)
        given = f"const {kind}*" if each.length else f"const {kind}&" if "<" in kind else kind
        parameters.append(f"{given} {each.name}_" + f" = {start}" * (len(parameters) >= required and not each.length))
        copy = f"for (int n = 0; n < {each.length}; n++) {each.name}[n] = {each.name}_[n];"
        statements.append(copy if each.length else f"{each.name} = {each.name}_;")
    if not struct.is_aggregate:
        given, body = ", ".join(parameters[: struct.taken]), " ".join(statements[: struct.taken])
        members += [f"constexpr {name}() {{}}", f"constexpr {name}({given}) {{ {body} }}"]
    if names := SECOND_CONSTRUCTORS.get(name):
        given = ", ".join(f"decltype({each}) {each}_" for each in names)
        members.append(f"constexpr {name}({given}) {{ {' '.join(f'{each} = {each}_;' for each in names)} }}")
    sent = ", ".join(each.name for each in struct.fields)
    members.append(f'void npusim_put() const {{ npusim::put_list("{name}", {{{sent}}}); }}')
    generic = any(each.kind.endswith(("T", "<T>")) for each in struct.fields)
    return "template <class T> " * generic + f"struct {name} {{ {' '.join(members)} }};"


DECLARATIONS = {
    **{name: f"enum class {name} {{ {values.replace(' ', ', ')} }};" for name, values in ENUMS.items()},
    **{
        re.split(r"\W", each)[0]: f"constexpr {kind} {each};"
        for kind, all in _CONSTANTS.items()
        for each in all.split()
    },
    **{name: _spell(name, struct) for name, struct in STRUCTS.items()},
    **_OTHERS,
}
"""Each name's C++, after that of the names which it uses."""
