// Ascend C's types, tensors and queues for architecture 2201, written from its manual. They compute nothing.
// header.py adds the calls and parameter structs that a kernel names.
#pragma once
#include <float.h>
#include <limits.h>

#include "link.h"

#define __aicore__
#define __global__
#define __vector__
#define __cube__
#define __mix__(...)
#define NPUSIM_TASK_TYPE(...)
#define NPUSIM_DEFAULT_TILING(...)
#define NPUSIM_HERE ::npusim::Site site = ::npusim::Site()
#ifndef INFINITY
#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")
#endif
#ifndef M_PI
#define M_PI 3.14159265358979323846
#endif

namespace npusim {

template <class To, class From> constexpr To bits_as(From value) { return __builtin_bit_cast(To, value); }
template <class T> T from_bits(uint64_t bits) { return *(T*)&bits; }

// A float of two bytes, with so many bits of fraction.
template <int FRACTION> struct Narrow {
    static constexpr const char* npusim_name = FRACTION == 10 ? "fp16" : "bf16";
    static constexpr int BIAS = (1 << (14 - FRACTION)) - 1, INFINITE = 0x7fff >> FRACTION << FRACTION;
    uint16_t bits;

    Narrow() = default;
    template <class T> requires requires(T value) { double(value); } constexpr Narrow(T value) : bits(round(double(value))) {}
    constexpr operator float() const {
        int exponent = (bits & INFINITE) >> FRACTION, fraction = bits & ((1 << FRACTION) - 1);
        double unit = bits_as<double>(uint64_t(1023 + (exponent ? exponent : 1) - BIAS - FRACTION) << 52);
        float size = (bits & INFINITE) < INFINITE ? (fraction + (exponent ? 1 << FRACTION : 0)) * unit : fraction ? NAN : INFINITY;
        return bits >> 15 ? -size : size;
    }
    static constexpr uint16_t round(double value) {
        uint64_t all = bits_as<uint64_t>(value), digits = (all & ((1ull << 52) - 1)) | 1ull << 52;
        int sign = all >> 63 << 15, exponent = int(all >> 52 & 0x7ff) - 1023 + BIAS;
        int shift = 52 - FRACTION + (exponent < 1 ? 1 - exponent : 0);
        if (value != value) return 0x7fff;
        if (shift > 54) return sign;
        digits = (digits + (1ull << (shift - 1)) - 1 + (digits >> shift & 1)) >> shift;
        digits += uint64_t(exponent < 1 ? 0 : exponent - 1) << FRACTION;
        return sign | (digits < INFINITE ? digits : INFINITE);
    }
    constexpr Narrow operator-() const { return -float(*this); }
    constexpr Narrow& operator+=(float other) { return *this = *this + other; }
    constexpr Narrow& operator-=(float other) { return *this = *this - other; }
    constexpr Narrow& operator*=(float other) { return *this = *this * other; }
    constexpr Narrow& operator/=(float other) { return *this = *this / other; }
    void npusim_put() const { put(double(float(*this))); }
};

// The Scalar unit's built-in functions. The empty packs let a kernel's own functions of these names win.
namespace builtin {
template <class A, class B, class... None> constexpr auto min(A a, B b, None...) { return b < a ? b : a; }
template <class A, class B, class... None> constexpr auto max(A a, B b, None...) { return a < b ? b : a; }
template <class T, class... None> constexpr T abs(T value, None...) { return value < 0 ? T(-value) : value; }
template <class T, class... None> T sqrt(T value, None...) { return T(__builtin_sqrt(double(value))); }
template <class... None> void* memcpy(void* to, const void* from, size_t bytes, None...) {
    for (size_t at = 0; at < bytes; at++) ((char*)to)[at] = ((const char*)from)[at];
    return to;
}
inline uint64_t sbitset0(uint64_t word, int64_t bit) { return word & ~(1ull << bit); }
inline uint64_t sbitset1(uint64_t word, int64_t bit) { return word | 1ull << bit; }
inline int64_t sff1(uint64_t word) { return __builtin_ffsll(word) - 1; }
inline int64_t sff0(uint64_t word) { return sff1(~word); }
inline int64_t get_block_idx() { return launch.block; }
inline int64_t get_block_num() { return launch.blocks; }
inline int64_t get_subblockid() { return launch.sub_block; }
inline int64_t get_subblockdim() { return launch.sub_blocks; }
inline const int64_t &block_idx = launch.block, &block_num = launch.blocks;
}  // namespace builtin
}  // namespace npusim

using namespace npusim::builtin;
using half = npusim::Narrow<10>;
using bfloat16_t = npusim::Narrow<7>;
using float16_t = half;
using float32_t = float;
using float_t = float;
using uint = unsigned;
enum pipe_t { PIPE_S, PIPE_V, PIPE_M, PIPE_MTE1, PIPE_MTE2, PIPE_MTE3, PIPE_ALL, PIPE_FIX };
enum event_t { EVENT_ID0, EVENT_ID1, EVENT_ID2, EVENT_ID3, EVENT_ID4, EVENT_ID5, EVENT_ID6, EVENT_ID7 };
enum cache_line_t { SINGLE_CACHE_LINE, ENTIRE_DATA_CACHE };
enum dcci_dst_t { CACHELINE_ALL, CACHELINE_UB, CACHELINE_OUT, CACHELINE_ATOMIC };
enum class Order_t { VALUE_INDEX, INDEX_VALUE, ONLY_VALUE, ONLY_INDEX };
enum mem_dsb_t { DSB_ALL, DSB_DDR, DSB_UB, DSB_SEQ };
enum QuantMode_t { NoQuant, F322F16, F322BF16, DEQF16, VDEQF16, QF322B8_PRE, VQF322B8_PRE, REQ8, VREQ8 };

namespace AscendC {

using ::bfloat16_t, ::half;
constexpr int32_t MIX = 0, AIC = 1, AIV = 2;
struct int4b_t {
    static constexpr const char* npusim_name = "int4";
    uint8_t storage;
};
using TEventID = int8_t;
using TTagType = int32_t;
using TBufHandle = npusim::Slot*;

enum class TPosition : uint8_t {
    GM, A1, A2, B1, B2, C1, C2, CO1, CO2, VECIN, VECOUT, VECCALC, LCM = VECCALC, SPM, SHM = SPM, TSCM, C2PIPE2GM, C2PIPE2LOCAL, MAX
};
using QuePosition = TPosition;
enum class Hardware : uint8_t { GM, UB, L1, L0A, L0B, L0C, BIAS, FIXBUF, MAX };
#define NPUSIM_EVENTS(a, b) a##_##b = npusim::event(npusim::a, npusim::b), b##_##a = npusim::event(npusim::b, npusim::a)
enum class HardEvent : uint8_t {
    NPUSIM_EVENTS(MTE2, MTE1), NPUSIM_EVENTS(MTE1, M), NPUSIM_EVENTS(MTE2, V), NPUSIM_EVENTS(MTE3, V), NPUSIM_EVENTS(M, V),
    NPUSIM_EVENTS(MTE3, MTE1), NPUSIM_EVENTS(MTE1, V), NPUSIM_EVENTS(MTE2, M), NPUSIM_EVENTS(M, FIX), NPUSIM_EVENTS(MTE3, MTE2),
    NPUSIM_EVENTS(S, V), NPUSIM_EVENTS(S, MTE2), NPUSIM_EVENTS(S, MTE3), NPUSIM_EVENTS(MTE2, FIX), NPUSIM_EVENTS(FIX, S),
    NPUSIM_EVENTS(M, S), NPUSIM_EVENTS(FIX, MTE3), NPUSIM_EVENTS(MTE1, FIX),
    V_V = npusim::event(npusim::V, npusim::V), FIX_FIX = npusim::event(npusim::FIX, npusim::FIX), MAX
};
enum class CacheMode { CACHE_MODE_DISABLE, CACHE_MODE_NORMAL, CACHE_MODE_LAST, CACHE_MODE_PERSISTENT = 4 };
enum class CacheRwMode { READ = 1, WRITE, RW };
enum class DataFormat : uint8_t { ND, NZ, NCHW, NC1HWC0, NHWC, NCDHW, NDC1HWC0, FRACTAL_Z_3D };
enum class RoundMode : uint8_t { CAST_NONE, CAST_RINT, CAST_FLOOR, CAST_CEIL, CAST_ROUND, CAST_TRUNC, CAST_ODD };

template <class A, class B> struct IsSameType { static constexpr bool value = __is_same(A, B); };
template <bool first, class A, class B> struct Conditional { using type = A; };
template <class A, class B> struct Conditional<false, A, B> { using type = B; };
template <class T, class... Among> constexpr bool SupportType() { return (__is_same(T, Among) || ...); }
template <class T> using PrimT = T;

constexpr Hardware GetPhyType(TPosition position) {
    using namespace npusim;
    constexpr Space of[] = {GM, L1, L0A, L1, L0B, L1, BT, L0C, GM, UB, UB, UB, L1, L1, FB, FB, UB};
    return Hardware(of[int(position)]);
}

struct ShapeInfo {
    uint8_t shapeDim = 0, originalShapeDim = 0;
    uint32_t shape[8] = {}, originalShape[8] = {};
    DataFormat dataFormat = DataFormat::ND;

    ShapeInfo() = default;
    ShapeInfo(uint8_t rank, const uint32_t* extents, DataFormat format = DataFormat::ND) : ShapeInfo(rank, extents, rank, extents, format) {}
    ShapeInfo(uint8_t rank, const uint32_t* extents, uint8_t firstRank, const uint32_t* firstExtents, DataFormat format)
        : shapeDim(rank), originalShapeDim(firstRank), dataFormat(format) {
        for (int axis = 0; axis < rank; axis++) shape[axis] = extents[axis];
        for (int axis = 0; axis < firstRank; axis++) originalShape[axis] = firstExtents[axis];
    }
    void npusim_put() const { npusim::put_list("ShapeInfo", {shapeDim, shape, originalShape, dataFormat}); }
};

inline uint64_t GetShapeSize(const ShapeInfo& info) {
    uint64_t size = 1;
    for (int axis = 0; axis < info.shapeDim; axis++) size *= info.shape[axis];
    return size;
}

struct TBuffAddr {
    uint32_t dataLen = 0, bufferAddr = 0;
    TBufHandle bufferHandle = nullptr;
    uint8_t logicPos = 0;
    npusim::Home home = {};
    uint32_t turn = 0;
};

}  // namespace AscendC

namespace npusim {

template <class T> constexpr int bits_of = __is_same(T, AscendC::int4b_t) ? 4 : 8 * sizeof(T);
constexpr int space_of(AscendC::TPosition position) { return int(GetPhyType(position)); }

// What local and global tensors share.
struct Shaped {
    AscendC::ShapeInfo shapeInfo_;
    void SetShapeInfo(const AscendC::ShapeInfo& info) { shapeInfo_ = info; }
    AscendC::ShapeInfo GetShapeInfo() const { return shapeInfo_; }
    void put_with_shape(const Ref& ref) const {
        if (shapeInfo_.shapeDim) put_list("shaped", {ref, shapeInfo_});
        else ref.npusim_put();
    }
};

struct Local : Shaped {
    AscendC::TBuffAddr address_;

    Ref ref(const char* type, int64_t offset = 0) const {
        int space = space_of(AscendC::TPosition(address_.logicPos));
        return {type, space == GM ? SPACES : space, uint32_t(address_.bufferAddr + offset), address_.dataLen, address_.home};
    }
    Ref used(const char* type, int64_t offset = 0) const {
        if (address_.turn) use(address_.bufferHandle, address_.turn);
        return ref(type, offset);
    }
    void SetAddr(const AscendC::TBuffAddr& address) { address_ = address; }
    AscendC::TBufHandle GetBufferHandle() const { return address_.bufferHandle; }
    int32_t GetPosition() const { return address_.logicPos; }
    uint32_t GetLength() const { return address_.dataLen; }
    void SetBufferLen(uint32_t bytes) { address_.dataLen = bytes; }
    void SetUserTag(int32_t tag) { address_.bufferHandle->tag = tag; }
    int32_t GetUserTag() const { return address_.bufferHandle->tag; }
};

// `z = x + y` on whole tensors. The line is that of the second operand's conversion.
struct Operand {
    const Local& tensor;
    Site site;
    Operand(const Local& tensor, NPUSIM_HERE) : tensor(tensor), site(site) {}
};
struct Expression {
    const char *call, *type;
    const Local& first;
    Operand second;
    int relation;
};

}  // namespace npusim

namespace AscendC {

template <class T> class LocalTensor : public npusim::Local {
    static constexpr int64_t BITS = npusim::bits_of<T>;
    static constexpr const char* TYPE = npusim::name_of<T>;

public:
    using PrimType = T;
    LocalTensor() = default;
    explicit LocalTensor(const TBuffAddr& address) { address_ = address; }
    LocalTensor(TPosition position, uint32_t address, uint32_t count, NPUSIM_HERE) {
        address_.logicPos = uint8_t(position);
        InitBuffer(address, count, site);
    }
    void InitBuffer(uint32_t address, uint32_t count, NPUSIM_HERE) {
        address_.bufferAddr = address, address_.dataLen = count * BITS / 8;
        address_.home = {site.file, site.line, npusim::HAND_PLACED, address, address_.dataLen};
    }
    LocalTensor operator[](uint32_t offset) const {
        LocalTensor rest(*this);
        uint32_t bytes = int32_t(offset) * BITS / 8;
        rest.address_.bufferAddr += bytes, rest.address_.dataLen -= bytes;
        return rest;
    }
    template <class U> LocalTensor<U> ReinterpretCast() const { return LocalTensor<U>(address_); }
    template <class U> void SetAddrWithOffset(const LocalTensor<U>& other, uint32_t offset) { address_ = other[offset].address_; }
    uint32_t GetSize() const { return uint64_t(address_.dataLen) * 8 / BITS; }
    void SetSize(uint32_t count) { address_.dataLen = count * BITS / 8; }
    uint64_t GetPhyAddr(uint32_t offset = 0) const { return npusim::base_of(ref(TYPE).space) + address_.bufferAddr + offset * BITS / 8; }
    T GetValue(uint32_t index, NPUSIM_HERE) const { return npusim::from_bits<T>(npusim::load(used(TYPE, index * BITS / 8), site)); }
    template <class U> void SetValue(uint32_t index, U value, NPUSIM_HERE) const {
        T held = T(value);
        npusim::store(used(TYPE, index * BITS / 8), &held, sizeof(T), site);
    }
    T& operator()(uint32_t index, NPUSIM_HERE) const { return *(T*)npusim::lend(ref(TYPE, index * BITS / 8), site); }

#define NPUSIM_OPERATOR(sign, call, relation) \
    npusim::Expression operator sign(npusim::Operand other) const { return {call, TYPE, *this, other, relation}; }
    NPUSIM_OPERATOR(+, "Add", -1) NPUSIM_OPERATOR(-, "Sub", -1) NPUSIM_OPERATOR(*, "Mul", -1) NPUSIM_OPERATOR(/, "Div", -1)
    NPUSIM_OPERATOR(&, "And", -1) NPUSIM_OPERATOR(|, "Or", -1) NPUSIM_OPERATOR(<, "Compare", 0) NPUSIM_OPERATOR(>, "Compare", 1)
    NPUSIM_OPERATOR(==, "Compare", 2) NPUSIM_OPERATOR(<=, "Compare", 3) NPUSIM_OPERATOR(>=, "Compare", 4) NPUSIM_OPERATOR(!=, "Compare", 5)
    void operator=(const npusim::Expression& it) {
        npusim::Ref a = it.first.used(it.type), b = it.second.tensor.used(it.type);
        if (it.relation < 0) npusim::send(it.call, it.second.site, {}, {*this, a, b, GetSize()});
        else npusim::send(it.call, it.second.site, {}, {*this, a, b, it.relation, GetSize()});
    }
    void npusim_put() const { put_with_shape(used(TYPE)); }
};

template <class T> class GlobalTensor : public npusim::Shaped {
    static constexpr int64_t BITS = npusim::bits_of<T>;
    npusim::Ref ref(uint64_t index = 0) const { return {npusim::name_of<T>, npusim::GM, uint64_t(GetPhyAddr(index)), 0, {}, bypass_}; }

public:
    using PrimType = T;
    T* address_ = nullptr;
    uint64_t bufferSize_ = 0;
    bool bypass_ = false;

    void SetGlobalBuffer(T* start, uint64_t count = 0) { address_ = start, bufferSize_ = count; }
    T* GetPhyAddr(uint64_t offset = 0) const { return (T*)(uint64_t(address_) + int64_t(offset) * BITS / 8); }
    uint64_t GetSize() const { return bufferSize_; }
    GlobalTensor operator[](uint64_t offset) const {
        GlobalTensor rest(*this);
        rest.address_ = GetPhyAddr(offset), rest.bufferSize_ -= bufferSize_ ? offset : 0;
        return rest;
    }
    template <class U> GlobalTensor<U> ReinterpretCast() const {
        GlobalTensor<U> other;
        other.SetGlobalBuffer((U*)address_, bufferSize_ * BITS / npusim::bits_of<U>), other.bypass_ = bypass_;
        return other;
    }
    template <CacheRwMode = CacheRwMode::RW> void SetL2CacheHint(CacheMode mode) { bypass_ = mode == CacheMode::CACHE_MODE_DISABLE; }
    T GetValue(uint64_t index, NPUSIM_HERE) const { return npusim::from_bits<T>(npusim::load(ref(index), site)); }
    void SetValue(uint64_t index, T value, NPUSIM_HERE) const { npusim::store(ref(index), &value, sizeof(T), site); }
    T& operator()(uint64_t index, NPUSIM_HERE) const { return *(T*)npusim::lend(ref(index), site); }
    void npusim_put() const { put_with_shape(ref()); }
};

template <Hardware hardware = Hardware::UB> class LocalMemAllocator {
    using P = TPosition;
    static constexpr P POSITIONS[] = {P::GM, P::VECCALC, P::A1, P::A2, P::B2, P::CO1, P::C2, P::C2PIPE2GM}, USUAL = POSITIONS[int(hardware)];
    uint32_t top = 0;

public:
    uint32_t GetCurAddr() const { return top; }
    template <TPosition position, class T, uint32_t fixed = 0> LocalTensor<T> Alloc(uint32_t count = fixed, NPUSIM_HERE) {
        LocalTensor<T> tensor(position, top, count, site);
        top += tensor.GetLength();
        return tensor;
    }
    template <class T, uint32_t fixed = 0> LocalTensor<T> Alloc(uint32_t count = fixed, NPUSIM_HERE) { return Alloc<USUAL, T>(count, site); }
};

struct TQueConfig {
    bool nd2nz = false, nz2nd = false, scmBlockGroup = false;
    uint32_t bufferLen = 0, bufferNumber = 0, consumerSize = 0;
    TPosition consumer[8] = {};
    bool enableStaticEvtId = false, enableLoopQueue = false;
};
constexpr TQueConfig GetTQueConfig(bool, bool, bool, uint32_t, uint32_t, uint32_t, const TPosition*, bool = false, bool = false) { return {}; }

}  // namespace AscendC

namespace npusim {

// The flag that hands a buffer from the pipe that fills it to the pipe that uses it.
constexpr int handover(AscendC::TPosition source, AscendC::TPosition target) {
    int from = space_of(source), to = space_of(target);
    if (from == L0C) return event(M, FIX);
    if (from == UB) return to == GM ? event(V, MTE3) : to == L1 ? event(MTE3, MTE1) : event(MTE2, MTE3);
    return event(from == GM ? MTE2 : MTE1, to == UB ? V : to == L1 ? MTE1 : to == FB ? FIX : M);
}
constexpr bool is_drained(AscendC::TPosition position) {
    return position == AscendC::TPosition::VECOUT || position == AscendC::TPosition::CO1 || position == AscendC::TPosition::SPM;
}
constexpr AscendC::TPosition filled_from(AscendC::TPosition position) {
    using P = AscendC::TPosition;
    if (position == P::SPM) return P::VECOUT;
    return is_drained(position) || position == P::VECCALC ? position : space_of(position) > L1 ? P::A1 : P::GM;
}

inline void adopt(Pool& pool, Slot& slot, int space, uint32_t start, uint32_t bytes, Site site) {
    uint32_t place[] = {start, bytes};
    slot = *init_buffer(pool, space, 1, 0, place, site);
    pool.slots = &slot;
}

// The members of a kernel's own kind of TBufPool.
#define NPUSIM_OWN_POOL(name, position, most)                                            \
public:                                                                                  \
    static constexpr AscendC::TPosition poolPos = position;                              \
    npusim::Pool pool = {};                                                              \
    npusim::Slot npusim_slots[most];                                                     \
    uint8_t npusim_used = 0;                                                             \
    ~name() { Reset(); }                                                                 \
    void Init() {}                                                                       \
    void Reset(NPUSIM_HERE) { npusim::reset_pool(pool, false, site), npusim_used = 0; }  \
    npusim::Slot* GetBufHandle(uint8_t index) { return npusim_slots + index; }           \
    uint8_t GetCurBufSize() { return npusim_used; }                                      \
    void SetCurBufSize(uint8_t count) { npusim_used = count; }                           \
    uint32_t GetCurAddr() { return pool.start + pool.top[npusim::space_of(poolPos)]; }   \
    void SetCurAddr(uint32_t address) { pool.top[npusim::space_of(poolPos)] = address - pool.start; }

struct QueueBase : Queue {
    AscendC::TPosition position;

    constexpr QueueBase(AscendC::TPosition source, AscendC::TPosition target, int depth) : Queue{0, depth, handover(source, target)} {
        position = space_of(target) == GM ? source : target;
        space = space_of(position), free_event = event(ready_event % 8, ready_event / 8);
    }
    AscendC::TBuffAddr GetBufferAddr(Slot* slot) const { return {slot->home.bytes, slot->home.start, slot, uint8_t(position), slot->home, slot->turn}; }
    template <class T> AscendC::LocalTensor<T> tensor_in(Slot* slot) const { return AscendC::LocalTensor<T>(GetBufferAddr(slot)); }

    template <class T> AscendC::LocalTensor<T> AllocTensor(NPUSIM_HERE) { return tensor_in<T>(alloc_tensor(*this, site)); }
    template <class T> void AllocTensor(AscendC::LocalTensor<T>& tensor, NPUSIM_HERE) { tensor = AllocTensor<T>(site); }
    template <class T = void> void FreeTensor(const Local& tensor, NPUSIM_HERE) { free_tensor(*this, tensor.GetBufferHandle(), site); }
    template <class T = void> bool EnQue(const Local& tensor, NPUSIM_HERE) { return enque(*this, tensor.GetBufferHandle(), ready_event, site), true; }
    template <AscendC::TPosition source, AscendC::TPosition target, class T = void> bool EnQue(const Local& tensor, NPUSIM_HERE) {
        return enque(*this, tensor.GetBufferHandle(), handover(source, target), site), true;
    }
    template <class T> AscendC::LocalTensor<T> DeQue(NPUSIM_HERE) { return tensor_in<T>(deque(*this, nullptr, site)); }
    template <AscendC::TPosition, AscendC::TPosition, class T> AscendC::LocalTensor<T> DeQue(NPUSIM_HERE) { return DeQue<T>(site); }
    template <class T = void> void DeQue(Local& tensor, NPUSIM_HERE) { deque(*this, tensor.GetBufferHandle(), site); }
    Slot* DeQue(NPUSIM_HERE) { return deque(*this, nullptr, site); }
    void InitStartBufHandle(Slot* first, uint8_t number, uint32_t) { slots = first, count = number, cursor = length = 0; }
    template <class Owner> void InitBufHandle(Owner* owner, uint32_t index, Slot*, uint32_t start, uint32_t bytes, NPUSIM_HERE) {
        adopt(owner->pool, slots[index], space, start, bytes, site);
    }
    void FreeAllEvent(NPUSIM_HERE) { free_events(*this, site); }
    bool VacantInQue() const { return length < depth; }
    bool HasTensorInQue() const { return length > 0; }
    int32_t GetTensorCountInQue() const { return length; }
    bool HasIdleBuffer() const {
        for (int index = 0; index < count; index++)
            if (!slots[index].taken) return true;
        return false;
    }
};

struct BufferBase {
    AscendC::TPosition position;
    Slot* slot = nullptr;

    template <class T> AscendC::LocalTensor<T> GetWithOffset(uint32_t count, uint32_t offset) const {
        if (!slot) return {};
        Home home = slot->home;
        uint32_t bytes = count == ~0u ? home.bytes : uint64_t(count) * bits_of<T> / 8;
        return AscendC::LocalTensor<T>({bytes, home.start + offset, slot, uint8_t(position), home});
    }
    AscendC::TBuffAddr GetBufferAddr(Slot*) const { return Get<uint8_t>().address_; }
    template <class T> AscendC::LocalTensor<T> Get(uint32_t count = ~0u) const { return GetWithOffset<T>(count, 0); }
    void InitStartBufHandle(Slot* first, uint8_t, uint32_t) { slot = first; }
    template <class Owner> void InitBufHandle(Owner* owner, uint32_t, Slot*, uint32_t start, uint32_t bytes, NPUSIM_HERE) {
        adopt(owner->pool, *slot, space_of(position), start, bytes, site);
    }
    template <class T> AscendC::LocalTensor<T> AllocTensor() const { return Get<T>(); }
    template <class T> AscendC::LocalTensor<T> DeQue() const { return Get<T>(); }
    template <class T = void> void EnQue(const Local&) const {}
    template <class T = void> void FreeTensor(const Local&) const {}
};

struct PoolBase {
    Pool pool = {};

    bool InitBuffer(QueueBase& queue, uint8_t count, uint32_t bytes, NPUSIM_HERE) { return place(queue, count, bytes, nullptr, site); }
    bool InitBuffer(BufferBase& buffer, uint32_t bytes, NPUSIM_HERE) {
        return buffer.slot = init_buffer(pool, space_of(buffer.position), 1, bytes, nullptr, site);
    }
    template <class Inner> bool InitBufPool(Inner& inner, uint32_t bytes, NPUSIM_HERE) {
        return init_pool(pool, inner.pool, space_of(Inner::poolPos), bytes, nullptr, site), true;
    }
    // Each place is a tuple of an address and a size.
    template <class Place> requires(__is_class(Place))
    bool InitBuffer(QueueBase& queue, const Place& first, const Place& second = {}, const Place& third = {}, NPUSIM_HERE) {
        uint32_t places[6], count = 0;
        for (const Place* each : {&first, &second, &third})
            if (auto [start, bytes] = *each; bytes) places[2 * count] = start, places[2 * count++ + 1] = bytes;
        return place(queue, count, 0, places, site);
    }
    template <class Inner, class Other> requires(!__is_same(Other, Site))
    bool InitBufPool(Inner& inner, uint32_t bytes, const Other& shared, NPUSIM_HERE) {
        return init_pool(pool, inner.pool, space_of(Inner::poolPos), bytes, &shared.pool, site), true;
    }
    bool place(QueueBase& queue, int count, uint32_t bytes, const uint32_t* addresses, Site site) {
        queue.count = count, queue.cursor = queue.length = 0;
        return queue.slots = init_buffer(pool, queue.space, count, bytes, addresses, site);
    }
};

}  // namespace npusim

namespace AscendC {

template <TPosition source, TPosition target, int32_t DEPTH, auto config = 0> struct TQueBind : npusim::QueueBase {
    constexpr TQueBind() : QueueBase(source, target, DEPTH) {}
};
template <TPosition at, int32_t DEPTH, auto config = 0>
struct TQue : TQueBind<npusim::filled_from(at), npusim::is_drained(at) ? TPosition::GM : at, DEPTH, config> {};
template <TPosition at, int32_t DEPTH = 1, auto config = 0> using TSCM = TQueBind<at, TPosition::TSCM, DEPTH, config>;
template <TPosition at = TPosition::LCM> struct TBuf : npusim::BufferBase {
    constexpr TBuf() : BufferBase{at} {}
};

template <TPosition at, uint32_t buffers = 4> struct TBufPool : npusim::PoolBase {
    static constexpr TPosition poolPos = at;
    npusim::Site made;
    TBufPool(NPUSIM_HERE) : made(site) {}
    ~TBufPool() { Reset(made); }
    void Reset(NPUSIM_HERE) { npusim::reset_pool(pool, false, site); }
};

class TPipe : public npusim::PoolBase {
    npusim::Site made;
    bool is_open = false;
    static inline int open_now;

public:
    static inline TPipe* current;
    TPipe(NPUSIM_HERE) : made(site) { Init(site); }
    ~TPipe() { Destroy(made); }
    void Init(NPUSIM_HERE) {
        if (!is_open && open_now++) npusim::send("fault", site, {"second pipe"}, {});
        current = this, is_open = true, npusim::open_pipe(pool, site);
    }
    void Reset(NPUSIM_HERE) { npusim::reset_pool(pool, true, site); }
    void Destroy(NPUSIM_HERE) { if (is_open) is_open = false, open_now--, npusim::close_pipe(pool, true, site); }
    void DestroyWithoutPipeAll(NPUSIM_HERE) { if (is_open) is_open = false, open_now--, npusim::close_pipe(pool, false, site); }
    template <HardEvent event> static TEventID AllocEventID(NPUSIM_HERE) { return npusim::event_id(int(event), true, site); }
    template <HardEvent event> static void ReleaseEventID(TEventID id) { npusim::release_id(int(event), id); }
    template <HardEvent event> static TEventID FetchEventID(NPUSIM_HERE) { return FetchEventID(event, site); }
    static TEventID FetchEventID(HardEvent event, NPUSIM_HERE) { return npusim::event_id(int(event), false, site); }
};

// The rest of UB, above all that the TPipe has handed out.
template <class T, TPosition at> bool PopStackBuffer(LocalTensor<T>& tensor, NPUSIM_HERE) {
    uint32_t top = TPipe::current ? TPipe::current->pool.top[npusim::space_of(at)] : 0;
    tensor = LocalTensor<T>(at, top, (npusim::ask("PopStackBuffer", site, {}, {npusim::space_of(at)}) - top) / sizeof(T), site);
    return true;
}

template <pipe_t source, pipe_t target> struct TQueSync {
    void SetFlag(TEventID id, NPUSIM_HERE) { npusim::send("SetFlag", site, {npusim::event(source, target)}, {id}); }
    void WaitFlag(TEventID id, NPUSIM_HERE) { npusim::send("WaitFlag", site, {npusim::event(source, target)}, {id}); }
};

inline int64_t GetBlockIdx() { return npusim::launch.block * npusim::launch.sub_blocks + npusim::launch.sub_block; }
inline int64_t GetBlockNum() { return npusim::launch.blocks; }
inline int64_t GetSubBlockIdx() { return npusim::launch.sub_block; }
inline int64_t GetSubBlockNum() { return npusim::launch.sub_blocks; }
inline int64_t GetTaskRatio() { return npusim::launch.sub_blocks; }
inline int64_t GetTaskRation() { return npusim::launch.sub_blocks; }
constexpr int16_t GetDataBlockSizeInBytes() { return 32; }
inline void SetSysWorkspace(uint8_t* workspace) { npusim::launch.workspace = workspace; }
inline void SetSysWorkspaceForce(uint8_t* workspace) { npusim::launch.workspace = workspace; }
inline uint8_t* GetUserWorkspace(uint8_t* workspace) { return (workspace ? workspace : npusim::launch.workspace) + (16 << 20); }

}  // namespace AscendC

inline AscendC::TPipe* GetTPipePtr() { return AscendC::TPipe::current; }
// A kernel without a workspace still passes this on, or compares it with null.
inline uint8_t* GetSysWorkSpacePtr() { return npusim::launch.workspace ? npusim::launch.workspace : (uint8_t*)npusim::base_of(npusim::GM); }
constexpr int32_t g_coreType = NPUSIM_IS_CUBE ? AscendC::AIC : AscendC::AIV;
namespace AscendC { using ::g_coreType, ::GetSysWorkSpacePtr, ::GetTPipePtr; }
namespace matmul = AscendC;
