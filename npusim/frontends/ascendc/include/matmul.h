// The Matmul class. Its state and its schedule are in matmul.py.
#pragma once

enum class CubeFormat { ND, NZ, ZN, ZZ, NN, ND_ALIGN, SCALAR, VECTOR, ROW_MAJOR = ND, COLUMN_MAJOR = 8 };
enum class LayoutMode { NONE, BSNGD, SBNGD, BNGS1S2, NORMAL };
enum class BatchMode { NONE, BATCH_LESS_THAN_L1, BATCH_LARGE_THAN_L1, SINGLE_LARGE_THAN_L1 };
enum BatchOutMode { SINGLE_BATCH, MULTI_BATCH, DYNAMIC };
enum class IterateOrder { ORDER_M, ORDER_N, UNDEF };
enum class ScheduleType { INNER_PRODUCT, OUTER_PRODUCT, N_BUFFER_33 };
enum IterateMode : uint8_t { ITERATE_MODE_NORMAL = 1, ITERATE_MODE_ALL = 2, ITERATE_MODE_BATCH = 4, ITERATE_MODE_N_BATCH = 8, ITERATE_MODE_DEFAULT = 255 };
enum class MatmulConfigMode { CONFIG_NORM, CONFIG_MDL, CONFIG_SPECIALMDL, CONFIG_IBSHARE };

// Most of these tune the vendor's schedule. `npusim_put` sends those that change the result.
struct MatmulConfig {
    bool doNorm = false, doBasicBlock = false, doMultiDataLoad = false;
    uint32_t basicM = 0, basicN = 0, basicK = 0;
    bool intrinsicsCheck = false, isNBatch = false, enVecND2NZ = false, doSpecialBasicBlock = false;
    uint32_t doMTE2Preload = 0, singleCoreM = 0, singleCoreN = 0, singleCoreK = 0, stepM = 0, stepN = 0, baseMN = 0, singleCoreMN = 0;
    bool enUnitFlag = true, isPerTensor = false, hasAntiQuantOffset = false, doIBShareNorm = false, doSpecialMDL = false, enableInit = true;
    BatchMode batchMode = BatchMode::NONE;
    bool enableEnd = true, enableGetTensorC = true, enableSetOrgShape = true, enableSetBias = true, enableSetTail = true;
    bool enableQuantVector = true, enableSetDefineData = true;
    uint8_t iterateMode = ITERATE_MODE_DEFAULT;
    bool enableReuse = true, enableUBReuse = true, enableL1CacheUB = false, intraBlockPartSum = false;
    IterateOrder iterateOrder = IterateOrder::UNDEF;
    ScheduleType scheduleType = ScheduleType::INNER_PRODUCT;
    bool enableDoubleCache = false, isBiasBatch = true, enableStaticPadZeros = false, isPartialOutput = false;
    bool enableMixDualMaster = false, isA2B2Shared = false, isEnableChannelSplit = false, enableKdimReorderLoad = false, isCO1Shared = false;
    uint32_t sharedCO1BufferSize = 0;
    BatchOutMode bmmOutMode = SINGLE_BATCH;
    bool enableL1BankConflictOptimise = false, enableRelu = false;

    void npusim_put() const {
        npusim::put({{singleCoreM, singleCoreN, singleCoreK}, {basicM, basicN, basicK}, iterateOrder, isBiasBatch, isPartialOutput,
                     isEnableChannelSplit, enableRelu, intraBlockPartSum || enableMixDualMaster});
    }
};

struct MatmulShapeParams { uint32_t singleCoreM, singleCoreN, singleCoreK, basicM, basicN, basicK; };
struct MatmulQuantParams { bool isPerTensor, hasAntiQuantOffset; };
struct MatmulBiasParams { bool enableSetBias = true; };
struct MatmulBatchParams {
    bool isNBatch;
    BatchMode batchMode;
    bool isBiasBatch = true;
    BatchOutMode bmmOutMode = SINGLE_BATCH;
};
struct MatmulFuncParams {
    bool intrinsicsCheck, enVecND2NZ, enableDoubleCache, enableL1CacheUB;
    uint32_t doMTE2Preload;
    IterateOrder iterateOrder;
    ScheduleType scheduleType;
    bool enableReuse = true, enableUBReuse, isPartialOutput, isA2B2Shared, isEnableChannelSplit, enableKdimReorderLoad;
    bool enableL1BankConflictOptimise, enableRelu;
};

namespace npusim {
template <class Other> constexpr void configure(MatmulConfig&, const Other&) {}
constexpr void configure(MatmulConfig& config, const MatmulBatchParams& given) { config.isBiasBatch = given.isBiasBatch; }
constexpr void configure(MatmulConfig& config, const MatmulShapeParams& given) {
    config.singleCoreM = given.singleCoreM, config.singleCoreN = given.singleCoreN, config.singleCoreK = given.singleCoreK;
    config.basicM = given.basicM, config.basicN = given.basicN, config.basicK = given.basicK;
}
constexpr void configure(MatmulConfig& config, const MatmulFuncParams& given) {
    config.iterateOrder = given.iterateOrder, config.scheduleType = given.scheduleType, config.enableRelu = given.enableRelu;
    config.isPartialOutput = given.isPartialOutput, config.isEnableChannelSplit = given.isEnableChannelSplit;
}
constexpr void configure(MatmulConfig& config, IterateOrder order) { config.iterateOrder = order; }
constexpr void configure(MatmulConfig& config, ScheduleType type) { config.scheduleType = type; }
}  // namespace npusim

template <MatmulConfigMode = MatmulConfigMode::CONFIG_NORM, class... Parts> constexpr MatmulConfig GetMMConfig(const Parts&... parts) {
    MatmulConfig config;
    (npusim::configure(config, parts), ...);
    return config;
}
template <class... Parts> constexpr MatmulConfig GetNormalConfig(Parts... parts) { return GetMMConfig(parts...); }
template <class... Parts> constexpr MatmulConfig GetMDLConfig(Parts...) { return {}; }
template <class... Parts> constexpr MatmulConfig GetSpecialMDLConfig(Parts...) { return {}; }
template <class... Parts> constexpr MatmulConfig GetIBShareNormConfig(Parts...) { return {}; }
template <class... Parts> constexpr MatmulConfig GetBasicConfig(uint32_t m, uint32_t n, uint32_t k, Parts...) {
    return GetMMConfig(MatmulShapeParams{0, 0, 0, m, n, k});
}
constexpr MatmulConfig CFG_NORM, CFG_MDL, MM_CFG_BB, CFG_IBSHARE_NORM;

struct MatmulApiStaticTiling : AscendC::TCubeTiling {
    MatmulConfig cfg;
    void npusim_put() const { cfg.npusim_put(); }
};

namespace AscendC {

using ::CFG_IBSHARE_NORM, ::CFG_MDL, ::CFG_NORM, ::CubeFormat, ::LayoutMode, ::MatmulApiStaticTiling, ::MatmulConfig;

template <TPosition POSITION, CubeFormat FORMAT, class TYPE, bool TRANSPOSES = false, LayoutMode LAYOUT = LayoutMode::NONE,
          bool SHARED = false, TPosition SOURCE = TPosition::GM>
struct MatmulType {
    using T = TYPE;
    static constexpr TPosition pos = POSITION, srcPos = SOURCE;
    static constexpr CubeFormat format = FORMAT;
    static constexpr LayoutMode layout = LAYOUT;
    static constexpr bool isTrans = TRANSPOSES, ibShare = SHARED;
    void npusim_put() const { npusim::put({format, npusim::name_of<T>, layout, ibShare, isTrans}); }
};
template <class T> struct GetMmDstType { using Type = typename Conditional<npusim::bits_of<T> <= 8, int32_t, float>::type; };
template <auto... callbacks> struct MatmulCallBackFunc { static constexpr bool npusim_used = (!__is_same(decltype(callbacks), decltype(nullptr)) || ...); };

template <class...> constexpr MatmulApiStaticTiling GetMatmulApiTiling(const MatmulConfig& config, int32_t = 0) {
    MatmulApiStaticTiling tiling;
    tiling.cfg = config, tiling.isBias = config.enableSetBias;
    tiling.M = tiling.singleCoreM = config.singleCoreM, tiling.N = tiling.singleCoreN = config.singleCoreN;
    tiling.Ka = tiling.Kb = tiling.singleCoreK = config.singleCoreK;
    tiling.baseM = config.basicM, tiling.baseN = config.basicN, tiling.baseK = config.basicK;
    return tiling;
}

namespace Impl::Detail {
#define NPUSIM_POLICY(name, changes_result) \
    template <const auto&, class, class, class, class, class> struct name { static constexpr bool npusim_used = changes_result; };
NPUSIM_POLICY(MatmulPolicy, false) NPUSIM_POLICY(NBuffer33MatmulPolicy, false)
NPUSIM_POLICY(TrianUpperMatmulPolicy, true) NPUSIM_POLICY(TrianLowerMatmulPolicy, true)
}  // namespace Impl::Detail

}  // namespace AscendC

namespace npusim {

// With `is_client`, a vector core has its cube core do the work.
template <bool is_client, class A, class B, class C, class Bias, const auto& CONFIG, class Callbacks,
          template <const auto&, class, class, class, class, class> class Policy>
class MatmulBase {
    using Given = const Arg&;
    int id = -1;

public:
    using AType = A;
    using BType = B;
    using CType = C;
    using BiasType = Bias;

    void Init(const AscendC::TCubeTiling* tiling, AscendC::TPipe* = nullptr, NPUSIM_HERE) {
        bool is_custom = Callbacks::npusim_used || Policy<CONFIG, void, A, B, C, Bias>::npusim_used;
        id = ask("Matmul.Init", site, {}, {is_client, {A(), B(), C()}, CONFIG, is_custom, tiling ? *tiling : AscendC::TCubeTiling()});
    }
    template <bool waits = true> bool Iterate(Given partial = absent, Given place = absent, NPUSIM_HERE) {
        return ask("Matmul.Iterate", site, {waits}, {id, partial, place});
    }
    void SetSubBlockIdx(uint8_t) {}
    uint8_t GetSubBlockIdx() const { return launch.sub_block; }

#define NPUSIM_METHOD(name)                                                                                       \
    template <auto... flags> Unknown name(Given a = absent, Given b = absent, Given c = absent, Given d = absent, \
        Given e = absent, Given f = absent, Given g = absent, Given h = absent, Given i = absent, NPUSIM_HERE) {  \
        return send("Matmul." #name, site, {flags...}, {id, a, b, c, d, e, f, g, h, i}), Unknown();               \
    }
    NPUSIM_METHOD(SetOrgShape) NPUSIM_METHOD(SetSingleShape) NPUSIM_METHOD(SetTail) NPUSIM_METHOD(SetTensorA)
    NPUSIM_METHOD(SetTensorB) NPUSIM_METHOD(SetBias) NPUSIM_METHOD(DisableBias) NPUSIM_METHOD(ClearBias)
    NPUSIM_METHOD(SetQuantScalar) NPUSIM_METHOD(SetQuantVector) NPUSIM_METHOD(SetAntiQuantScalar) NPUSIM_METHOD(SetAntiQuantVector)
    NPUSIM_METHOD(IterateAll) NPUSIM_METHOD(WaitIterateAll) NPUSIM_METHOD(GetTensorC) NPUSIM_METHOD(End)
    NPUSIM_METHOD(IterateBatch) NPUSIM_METHOD(IterateNBatch) NPUSIM_METHOD(WaitIterateBatch) NPUSIM_METHOD(GetBatchTensorC)
    NPUSIM_METHOD(SetBatchNum) NPUSIM_METHOD(SetHF32) NPUSIM_METHOD(SetWorkspace)
    NPUSIM_METHOD(SetLocalWorkspace) NPUSIM_METHOD(SetSelfDefineData) NPUSIM_METHOD(SetUserDefInfo) NPUSIM_METHOD(SetSparseIndex)
    NPUSIM_METHOD(AsyncGetTensorC) NPUSIM_METHOD(WaitGetTensorC)
};

// Each object may be followed by its tiling.
inline void register_matmuls(Site) {}
template <class Object, class... Rest> void register_matmuls(Site site, Object& object, Rest&&... rest) {
    object.Init(nullptr, nullptr, site), register_matmuls(site, rest...);
}
template <class Object, class Tiling, class... Rest> requires requires(Tiling tiling) { (const AscendC::TCubeTiling*)(tiling); }
void register_matmuls(Site site, Object& object, Tiling tiling, Rest&&... rest) {
    object.Init(tiling, nullptr, site), register_matmuls(site, rest...);
}

}  // namespace npusim

namespace AscendC {
#define NPUSIM_MATMUL(name, is_client)                                                                                   \
    template <class A, class B, class C, class Bias = C, const auto& CONFIG = CFG_NORM, class Callbacks = MatmulCallBackFunc<>, \
              template <const auto&, class, class, class, class, class> class Policy = Impl::Detail::MatmulPolicy>       \
    struct name : npusim::MatmulBase<is_client, A, B, C, Bias, CONFIG, Callbacks, Policy> {};
NPUSIM_MATMUL(MatmulImpl, false)
NPUSIM_MATMUL(Matmul, !NPUSIM_CUBE_ONLY && !NPUSIM_IS_CUBE)
}  // namespace AscendC
