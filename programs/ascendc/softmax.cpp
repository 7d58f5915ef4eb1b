// The softmax of each row. A row need not be a whole number of 32-byte blocks, and the last core may have fewer rows.
#include "kernel_operator.h"
using namespace AscendC;

struct SoftmaxShape {
    uint32_t rows;
    uint32_t columns;
};

class RowSoftmax {
public:
    __aicore__ inline RowSoftmax(GM_ADDR x, GM_ADDR y, uint32_t columns) : columns(columns)
    {
        xGm.SetGlobalBuffer((__gm__ float*)x);
        yGm.SetGlobalBuffer((__gm__ float*)y);
        pipe.InitBuffer(inQueue, 2, columns * sizeof(float));
        pipe.InitBuffer(outQueue, 2, columns * sizeof(float));
        pipe.InitBuffer(workBuffer, columns * sizeof(float));
        pipe.InitBuffer(resultBuffer, 32);
    }

    __aicore__ inline void Process(uint32_t row)
    {
        DataCopyExtParams oneRow{1, static_cast<uint32_t>(columns * sizeof(float)), 0, 0, 0};
        LocalTensor<float> x = inQueue.AllocTensor<float>();
        DataCopyPad(x, xGm[row * columns], oneRow, DataCopyPadExtParams<float>{false, 0, 0, 0});
        inQueue.EnQue(x);

        x = inQueue.DeQue<float>();
        LocalTensor<float> y = outQueue.AllocTensor<float>();
        LocalTensor<float> work = workBuffer.Get<float>(), result = resultBuffer.Get<float>();
        ReduceMax(result, x, work, columns);
        Adds(y, x, -result.GetValue(0), columns);
        inQueue.FreeTensor(x);
        Exp(y, y, columns);
        ReduceSum(result, y, work, columns);
        Muls(y, y, 1 / result.GetValue(0), columns);
        outQueue.EnQue(y);

        y = outQueue.DeQue<float>();
        DataCopyPad(yGm[row * columns], y, oneRow);
        outQueue.FreeTensor(y);
    }

private:
    TPipe pipe;
    TQue<TPosition::VECIN, 1> inQueue;
    TQue<TPosition::VECOUT, 1> outQueue;
    TBuf<TPosition::VECCALC> workBuffer, resultBuffer;
    GlobalTensor<float> xGm, yGm;
    uint32_t columns;
};

extern "C" __global__ __aicore__ void softmax(GM_ADDR x, GM_ADDR y, GM_ADDR workspace, GM_ADDR tiling)
{
    GET_TILING_DATA(shape, tiling);
    RowSoftmax op(x, y, shape.columns);
    for (uint32_t row = GetBlockIdx(); row < shape.rows; row += GetBlockNum()) {
        op.Process(row);
    }
}
