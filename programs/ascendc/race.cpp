// y = 2x with flags placed by hand. One is missing: the next load may overwrite x while Muls still reads it.
#include "kernel_operator.h"
using namespace AscendC;

constexpr uint32_t TILE = 4096;

__global__ __aicore__ void twice(__gm__ float* in, __gm__ float* out, uint32_t length)
{
    GlobalTensor<float> xGm, yGm;
    xGm.SetGlobalBuffer(in, length);
    yGm.SetGlobalBuffer(out, length);
    LocalMemAllocator<Hardware::UB> ub;
    LocalTensor<float> x = ub.Alloc<float, TILE>();
    LocalTensor<float> y = ub.Alloc<float, TILE>();

    SetFlag<HardEvent::MTE3_V>(EVENT_ID0);
    for (uint32_t start = 0; start < length; start += TILE) {
        DataCopy(x, xGm[start], TILE);
        SetFlag<HardEvent::MTE2_V>(EVENT_ID0);
        WaitFlag<HardEvent::MTE2_V>(EVENT_ID0);
        WaitFlag<HardEvent::MTE3_V>(EVENT_ID0);
        Muls(y, x, 2.0f, TILE);
        SetFlag<HardEvent::V_MTE3>(EVENT_ID0);
        WaitFlag<HardEvent::V_MTE3>(EVENT_ID0);
        DataCopy(yGm[start], y, TILE);
        SetFlag<HardEvent::MTE3_V>(EVENT_ID0);
    }
    WaitFlag<HardEvent::MTE3_V>(EVENT_ID0);
}
