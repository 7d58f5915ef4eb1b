// Ascend C's functions of plain numbers, and its calls that return one.
#pragma once

namespace AscendC {

constexpr uint32_t DivCeil(uint32_t a, uint32_t b) { return (a + b - 1) / b; }
constexpr uint32_t ConstCeil(uint32_t a, uint32_t b) { return DivCeil(a, b); }
constexpr uint32_t Ceil(uint32_t a, uint32_t b) { return DivCeil(a, b); }
constexpr uint32_t AlignUp(uint32_t a, uint32_t b) { return DivCeil(a, b) * b; }
constexpr int32_t CeilDivision(int32_t a, int32_t b) { return b ? (a + b - 1) / b : 0; }
// The empty packs let a kernel's own functions of these names win.
template <class A, class B, class... None> constexpr A CeilDiv(A a, B b, None...) { return b ? (a + b - 1) / b : 0; }
template <class A, class B, class... None> constexpr A CeilAlign(A a, B b, None...) { return b ? (a + b - 1) / b * b : 0; }
template <class T> constexpr uint32_t GetSortLen(uint32_t count) { return count * 8 / sizeof(T); }
template <class T> constexpr uint32_t GetSortOffset(uint32_t offset) { return GetSortLen<T>(offset); }

inline float ToFloat(float value) { return value; }
inline bfloat16_t ToBfloat16(float value) { return value; }
inline bfloat16_t Cast(float value) { return value; }
inline float Cast(bfloat16_t value) { return value; }
template <class From, class To, RoundMode mode> To ScalarCast(From value) {
    if constexpr (__is_class(To) || __is_same(To, float)) return To(value);
    else if (mode == RoundMode::CAST_FLOOR) return __builtin_floor(value);
    else if (mode == RoundMode::CAST_CEIL) return __builtin_ceil(value);
    else if (mode == RoundMode::CAST_ROUND) return __builtin_round(value);
    else return mode == RoundMode::CAST_TRUNC ? To(value) : To(__builtin_rint(value));
}
template <class From, class To, RoundMode mode> To Cast(From value) { return ScalarCast<From, To, mode>(value); }
template <class T, class Bits> constexpr T GetScalarBitcodeToHalf(Bits bits) { return npusim::from_bits<T>(bits); }
template <class T, class Bits = uint64_t> Bits GetScalarBitcodeValue(T value) {
    uint64_t bits = 0;
    return *(T*)&bits = value, npusim::from_bits<Bits>(bits);
}
template <int bit> int64_t GetBitCount(uint64_t value) { return __builtin_popcountll(bit ? value : ~value); }
template <int bit> int64_t ScalarGetCountOfValue(uint64_t value) { return GetBitCount<bit>(value); }
template <int bit> int64_t GetSFFValue(uint64_t value) { return __builtin_ffsll(bit ? value : ~value) - 1; }
template <int bit> int64_t ScalarGetSFFValue(uint64_t value) { return GetSFFValue<bit>(value); }
inline int64_t CountLeadingZero(uint64_t value) { return value ? __builtin_clzll(value) : 64; }
inline int64_t ScalarCountLeadingZero(uint64_t value) { return CountLeadingZero(value); }
inline int64_t CountBitsCntSameAsSignBit(int64_t value) { return value == 0 || value == -1 ? -1 : __builtin_clrsbll(value); }

template <class T> T ReadGmByPassDCache(T* address, NPUSIM_HERE) {
    npusim::send("dcci", site, {}, {address});
    T value = npusim::from_bits<T>(npusim::load({npusim::name_of<T>, npusim::GM, uint64_t(address)}, site));
    return npusim::send("dcci", site, {}, {address}), value;
}
template <class T> void WriteGmByPassDCache(T* address, typename npusim::Bare<T>::type value, NPUSIM_HERE) {
    npusim::store({npusim::name_of<T>, npusim::GM, uint64_t(address)}, &value, sizeof(T), site);
    npusim::send("dcci", site, {}, {address});
}
inline int64_t GetSystemCycle(NPUSIM_HERE) { return npusim::ask("GetSystemCycle", site, {}, {}); }
template <class T = int64_t> T GetAccVal(NPUSIM_HERE) { return npusim::from_bits<T>(npusim::ask("GetAccVal", site, {}, {0})); }
template <class T = int64_t> T GetReduceRepeatSumSpr(NPUSIM_HERE) { return GetAccVal<T>(site); }
template <class T> void GetReduceMaxMinCount(T& value, T& index, NPUSIM_HERE) {
    int which = 0;
    for (T* each : {&value, &index}) *each = npusim::from_bits<T>(npusim::ask("GetReduceMaxMinCount", site, {}, {which++}));
}
template <class T> void GetReduceRepeatMaxMinSpr(T& value, T& index, NPUSIM_HERE) { GetReduceMaxMinCount(value, index, site); }
inline void GetMrgSortResult(uint16_t& a, uint16_t& b, uint16_t& c, uint16_t& d, NPUSIM_HERE) {
    int list = 0;
    for (uint16_t* count : {&a, &b, &c, &d}) *count = npusim::ask("GetMrgSortResult", site, {}, {list++});
}
template <class T, bool stops = false, class Lists>
void MrgSort(const LocalTensor<T>& dst, const Lists& lists, const uint16_t* lengths, uint32_t* taken, uint16_t valid, int32_t repeats, NPUSIM_HERE) {
    npusim::send("MrgSort", site, {}, {dst, lists, {{lengths[0], lengths[1], lengths[2], lengths[3]}, stops, valid, repeats}});
    for (int list = 0; stops && list < 4; list++) taken[list] = npusim::ask("GetMrgSortResult", site, {}, {list});
}
template <class... Types>
void GatherMask(npusim::Arg dst, npusim::Arg src, npusim::Arg pattern, bool counts, uint32_t mask, npusim::Arg params, uint64_t& kept, NPUSIM_HERE) {
    kept = npusim::ask("GatherMask", site, {}, {dst, src, pattern, counts, mask, params});
}

// On this chip, scores are sorted as they are.
template <class T> void Concat(LocalTensor<T>& joined, const LocalTensor<T>& scores, const LocalTensor<T>&, int32_t) { joined = scores; }

template <class T> struct TensorDesc {
    const uint64_t* shape = nullptr;
    uint64_t rank = 0, index = 0, *copy = nullptr;
    T* data = nullptr;

    void SetShapeAddr(uint64_t* room) { copy = room; }
    uint64_t GetDim() const { return rank; }
    uint64_t GetIndex() const { return index; }
    uint64_t GetShape(uint32_t axis) const { return shape[axis]; }
    T* GetDataPtr() const { return data; }
    GlobalTensor<T> GetDataObj() const {
        GlobalTensor<T> tensor;
        return tensor.SetGlobalBuffer(data), tensor;
    }
};

// arguments.py lays out the table.
class ListTensorDesc {
    const uint64_t* table = nullptr;

public:
    ListTensorDesc() = default;
    ListTensorDesc(void* data, uint32_t = 0, uint32_t = 0) { Init(data); }
    void Init(void* data, uint32_t = 0, uint32_t = 0) { table = (const uint64_t*)data; }
    uint32_t GetSize() const { return table[1] >> 32; }
    template <class T> T* GetDataPtr(uint32_t index) const { return (T*)table[table[0] / 8 + index]; }
    template <class T> void GetDesc(TensorDesc<T>& it, uint32_t index) const {
        it.rank = uint32_t(table[1]), it.index = index, it.data = GetDataPtr<T>(index);
        it.shape = table + 2 + index * (it.rank + 1);
        for (uint64_t axis = 0; it.copy && axis < it.rank; axis++) it.copy[axis] = it.shape[axis];
    }
};

struct AscendCUtils {
    static constexpr int32_t GetC0Size() { return 32; }
    static constexpr int32_t GetC0Count(int32_t size) { return 32 / size; }
    static constexpr int32_t GetBitSize(int32_t size) { return 8 * size; }
    static void ResetMask(NPUSIM_HERE) { npusim::send("ResetMask", site, {}, {}); }
    template <class T> static void SetMask(npusim::Arg first, const npusim::Arg& second = npusim::absent, NPUSIM_HERE) {
        npusim::send("SetVectorMask", site, {npusim::name_of<T>}, {first, second});
    }
    template <class T> static void SetMaskCount(NPUSIM_HERE) { npusim::send("SetMaskCount", site, {}, {}); }
    template <class T> static void SetMaskNorm(NPUSIM_HERE) { npusim::send("SetMaskNorm", site, {}, {}); }
    static void SetOverflow(uint64_t) {}
};

namespace Pattern::Reduce {
struct AR { static constexpr const char* npusim_name = "AR"; };
struct RA { static constexpr const char* npusim_name = "RA"; };
}  // namespace Pattern::Reduce

}  // namespace AscendC
