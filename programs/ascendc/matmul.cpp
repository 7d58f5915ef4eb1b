// c = a @ b on the Cube's basic calls. Each block takes M rows of a, and walks along k in steps of K.
#include "kernel_operator.h"
using namespace AscendC;

template <uint16_t M, uint16_t N, uint16_t K>
__global__ __aicore__ void matmul_rows(__gm__ half* a, __gm__ half* b, __gm__ float* c, uint16_t k)
{
    GlobalTensor<half> aGm, bGm;
    GlobalTensor<float> cGm;
    aGm.SetGlobalBuffer(a + GetBlockIdx() * M * k);
    bGm.SetGlobalBuffer(b);
    cGm.SetGlobalBuffer(c + GetBlockIdx() * M * N);

    TPipe pipe;
    TQue<TPosition::A1, 1> queueA1;
    TQue<TPosition::B1, 1> queueB1;
    TQue<TPosition::A2, 1> queueA2;
    TQue<TPosition::B2, 1> queueB2;
    TQue<TPosition::CO1, 1> queueC;
    pipe.InitBuffer(queueA1, 2, M * K * sizeof(half));
    pipe.InitBuffer(queueB1, 2, K * N * sizeof(half));
    pipe.InitBuffer(queueA2, 2, M * K * sizeof(half));
    pipe.InitBuffer(queueB2, 2, K * N * sizeof(half));
    pipe.InitBuffer(queueC, 1, M * N * sizeof(float));

    LocalTensor<float> total = queueC.AllocTensor<float>();
    for (uint16_t start = 0; start < k; start += K) {
        LocalTensor<half> a1 = queueA1.AllocTensor<half>();
        LocalTensor<half> b1 = queueB1.AllocTensor<half>();
        DataCopy(a1, aGm[start], Nd2NzParams{1, M, K, 0, k, M, 1, 0});
        DataCopy(b1, bGm[start * N], Nd2NzParams{1, K, N, 0, N, K, 1, 0});
        queueA1.EnQue(a1);
        queueB1.EnQue(b1);

        a1 = queueA1.DeQue<half>();
        b1 = queueB1.DeQue<half>();
        LocalTensor<half> a2 = queueA2.AllocTensor<half>();
        LocalTensor<half> b2 = queueB2.AllocTensor<half>();
        for (int row = 0; row < M / 16; row++) {  // a row of 16 × 16 fractals at a time
            LoadData(a2[row * 16 * K], a1[row * 256], LoadData2DParams{0, K / 16, M / 16, 0, 0, false, 0});
        }
        for (int row = 0; row < K / 16; row++) {
            LoadData(b2[row * 16 * N], b1[row * 256], LoadData2DParams{0, N / 16, K / 16, 0, 0, true, 0});
        }
        queueA2.EnQue(a2);
        queueB2.EnQue(b2);
        queueA1.FreeTensor(a1);
        queueB1.FreeTensor(b1);

        a2 = queueA2.DeQue<half>();
        b2 = queueB2.DeQue<half>();
        Mmad(total, a2, b2, MmadParams{M, N, K, 0, false, start == 0});
        queueA2.FreeTensor(a2);
        queueB2.FreeTensor(b2);
    }
    queueC.EnQue(total);
    total = queueC.DeQue<float>();
    Fixpipe(cGm, total, FixpipeParamsV220{N, M, M, N, false});
    queueC.FreeTensor(total);
}
