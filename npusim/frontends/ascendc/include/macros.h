// What the preprocessor needs to know of Ascend C. Qualifiers and NPUSIM_ names pass through, for source.py to read.
#define __aicore__ __aicore__
#define __global__ __global__
#define __CCE__ 1
#define __CCE_AICORE__ 220
#define __NPU_ARCH__ 2201
#define __CCE_IS_AICORE__ 1
#define __NPU_DEVICE__ 1
#define __DAV_C220__ 1
#ifdef NPUSIM_CUBE
#define __DAV_CUBE__ 1
#define __DAV_C220_CUBE__ 1
#define SPLIT_CORE_CUBE
#else
#define __DAV_VEC__ 1
#define __DAV_C220_VEC__ 1
#define SPLIT_CORE_VEC
#endif

#define __gm__
#define __ubuf__
#define __cbuf__
#define __ca__
#define __cb__
#define __cc__
#define __fbuf__
#define __host__
#define __kfc_workspace__
#define __sync_alias__
#define __sync_noalias__
#define __BLOCK_LOCAL__
#define __forceinline__ inline
#define __host_aicore__ __aicore__
#define __disable_kernel_type_autoinfer__
#define __schedmode__(...)
#define __in_pipe__(...)
#define __out_pipe__(...)
#define __inout_pipe__(...)
#define __bf16 bfloat16_t
#define __fp16 half
#define GM_ADDR uint8_t*
#define UB_ADDR uint8_t*
#define likely(x) __builtin_expect(!!(x), 1)
#define unlikely(x) __builtin_expect(!!(x), 0)

#define ASCEND_IS_AIC constexpr(::g_coreType == ::AscendC::AIC)
#define ASCEND_IS_AIV constexpr(::g_coreType == ::AscendC::AIV)
#define ASCEND_IS_NOT_AIC ASCEND_IS_AIV
#define ASCEND_IS_NOT_AIV ASCEND_IS_AIC
#define IMPL_MODE_IS(mode) constexpr(false)
#define ASCENDC_SHAPE(rank, ...) rank, ::npusim::Extents{{__VA_ARGS__}}.values

// The first two exist only in the vendor's debug builds.
#define ASSERT(...)
#define ASCENDC_ASSERT(...)
#define ASCENDC_DEBUG_ASSERT(...)
#define ASSERT_MSG(...)
#define KERNEL_LOG(...)
#define DEBUG_CODE(...)
#define PRELOAD(...)
#define ENABLE_DETERMINISTIC()
#define assert(condition, ...) ((condition) ? void() : ::npusim::failed(#condition))
#define ascendc_assert(condition, ...) ((condition) ? void() : ::npusim::failed(#condition))

#define KERNEL_TASK_TYPE_DEFAULT(type) NPUSIM_TASK_TYPE(default, type)
#define KERNEL_TASK_TYPE(key, type) NPUSIM_TASK_TYPE(key, type)
#define TILING_KEY_IS(key) (TILING_KEY_VAR == (key))
#define TILING_KEY_LIST(...) (::npusim::is_among(TILING_KEY_VAR, __VA_ARGS__))
#define REGISTER_TILING_DEFAULT(type) NPUSIM_DEFAULT_TILING(type)
#define REGISTER_TILING_FOR_TILINGKEY(...)
#define REGISTER_NONE_TILING
#define GET_TILING_DATA_WITH_STRUCT(type, name, address) type name = *(const type*)(address)
#define GET_TILING_DATA_PTR_WITH_STRUCT(type, name, address) type* name = (type*)(address)
#define GET_TILING_DATA(name, address) GET_TILING_DATA_WITH_STRUCT(NPUSIM_TILING, name, address)
#define GET_TILING_DATA_MEMBER(type, member, name, address) auto name = ((const type*)(address))->member
#define COPY_TILING_WITH_STRUCT(type, address, name) type name##_copy = *(const type*)(address), *name = &name##_copy
#define __tiling_data_ptr__

#define BEGIN_TILING_DATA_DEF(name) struct alignas(8) name {
#define TILING_DATA_FIELD_DEF(type, name) type name;
#define TILING_DATA_FIELD_DEF_ARR(type, count, name) type name[count];
#define TILING_DATA_FIELD_DEF_STRUCT(type, name) alignas(8) type name;
#define END_TILING_DATA_DEF };
#define REGISTER_TILING_DATA_CLASS(...)
#define ASCENDC_TPL_ARGS_DECL(...)
#define ASCENDC_TPL_SEL(...)

#define EXTERN_IMPL_BUFPOOL(name, position, count) NPUSIM_OWN_POOL(name, position, count)

#define REGIST_MATMUL_OBJ(pipe, workspace, ...)                                       \
    if constexpr (::g_coreType == ::AscendC::AIC && !NPUSIM_CUBE_ONLY) {              \
        ::npusim::send("REGIST_MATMUL_OBJ", ::npusim::Site(), {}, {});                \
        return;                                                                       \
    }                                                                                 \
    ::npusim::register_matmuls(::npusim::Site(), __VA_ARGS__)
#define REGIST_MATMUL_OBJ_STATIC REGIST_MATMUL_OBJ

// The graph engine's numbers for types and formats, which ORIG_DTYPE_ and FORMAT_ macros are compared with.
#define DT_FLOAT 0
#define DT_FLOAT16 1
#define DT_INT8 2
#define DT_INT32 3
#define DT_UINT8 4
#define DT_INT16 6
#define DT_UINT16 7
#define DT_UINT32 8
#define DT_INT64 9
#define DT_UINT64 10
#define DT_DOUBLE 11
#define DT_BOOL 12
#define DT_COMPLEX64 16
#define DT_BF16 27
#define DT_UNDEFINED 28
#define DT_INT4 29
#define DT_HIFLOAT8 34
#define DT_FLOAT8_E5M2 35
#define DT_FLOAT8_E4M3FN 36
#define FORMAT_NCHW 0
#define FORMAT_NHWC 1
#define FORMAT_ND 2
#define FORMAT_NC1HWC0 3
#define FORMAT_FRACTAL_Z 4
#define FORMAT_FRACTAL_NZ 29
#define FORMAT_NCDHW 30
#define FORMAT_NDC1HWC0 32
#define FORMAT_FRACTAL_Z_3D 33
