// z = x + y, in tiles. With two buffers in each queue, loading, adding and storing overlap.
#include "kernel_operator.h"
using namespace AscendC;

#ifndef BUFFERS
#define BUFFERS 2
#endif

struct AddTiling {
    uint32_t totalLength;
    uint32_t tileLength;
};

extern "C" __global__ __aicore__ void add(GM_ADDR x, GM_ADDR y, GM_ADDR z, AddTiling tiling)
{
    uint32_t length = tiling.totalLength / GetBlockNum(), tile = tiling.tileLength;
    GlobalTensor<half> xGm, yGm, zGm;
    xGm.SetGlobalBuffer((__gm__ half*)x + length * GetBlockIdx(), length);
    yGm.SetGlobalBuffer((__gm__ half*)y + length * GetBlockIdx(), length);
    zGm.SetGlobalBuffer((__gm__ half*)z + length * GetBlockIdx(), length);

    TPipe pipe;
    TQue<TPosition::VECIN, 1> inQueueX, inQueueY;
    TQue<TPosition::VECOUT, 1> outQueueZ;
    pipe.InitBuffer(inQueueX, BUFFERS, tile * sizeof(half));
    pipe.InitBuffer(inQueueY, BUFFERS, tile * sizeof(half));
    pipe.InitBuffer(outQueueZ, BUFFERS, tile * sizeof(half));

    for (uint32_t start = 0; start < length; start += tile) {
        LocalTensor<half> a = inQueueX.AllocTensor<half>();
        LocalTensor<half> b = inQueueY.AllocTensor<half>();
        DataCopy(a, xGm[start], tile);
        DataCopy(b, yGm[start], tile);
        inQueueX.EnQue(a);
        inQueueY.EnQue(b);

        a = inQueueX.DeQue<half>();
        b = inQueueY.DeQue<half>();
        LocalTensor<half> sum = outQueueZ.AllocTensor<half>();
        Add(sum, a, b, tile);
        outQueueZ.EnQue(sum);
        inQueueX.FreeTensor(a);
        inQueueY.FreeTensor(b);

        sum = outQueueZ.DeQue<half>();
        DataCopy(zGm[start], sum, tile);
        outQueueZ.FreeTensor(sum);
    }
}
