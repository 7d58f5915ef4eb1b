"""Tiling data, kinds of core, and the Matmul class."""

import numpy as np
import pytest

from tests.support.ascendc import given, needs_compiler, refusal, result, run

pytestmark = needs_compiler
rng = np.random.default_rng(0)

HOST = """#include "register/tilingdata_base.h"
#include "some/host/library.h"
namespace optiling {
constexpr int MOST = 3;
BEGIN_TILING_DATA_DEF(Inner) TILING_DATA_FIELD_DEF(float, scale); END_TILING_DATA_DEF;
BEGIN_TILING_DATA_DEF(OpTiling)
  TILING_DATA_FIELD_DEF(uint8_t, unset);
  TILING_DATA_FIELD_DEF_ARR(int64_t, MOST, sizes);
  TILING_DATA_FIELD_DEF_STRUCT(Inner, inner);
END_TILING_DATA_DEF;
REGISTER_TILING_DATA_CLASS(Op, OpTiling)
static ge::graphStatus TilingFunc(gert::TilingContext* context) { return ge::GRAPH_SUCCESS; }
}
"""
OPERATOR = """#include <vector>
#include "acl/acl.h"
#define __aicore__ [aicore]
struct HostOnly { std::vector<int> values; };
template <class T> __aicore__ inline void ForThe950() { MicroAPI::RegTensor<T> r; }
extern "C" __global__ __aicore__ void sqrt(GM_ADDR y, GM_ADDR workspace, GM_ADDR tiling) {
    GET_TILING_DATA(data, tiling);
    GET_TILING_DATA_MEMBER(OpTiling, inner, inner, tiling);
    if (TILING_KEY_IS(1)) {
        ForThe950<float>();
    } else if (TILING_KEY_IS(2)) {
#if ORIG_DTYPE_Y == DT_FLOAT16
        ((__gm__ DTYPE_Y*)y)[0] = data.unset + data.sizes[1] * inner.scale + data.sizes[2];
#endif
        if (data.unset) NotInNpusim<int>(data.unset);
    }
}
int main() { sqrt<<<1, nullptr, stream>>>(nullptr, nullptr, nullptr); }
"""


def test_an_operator_with_host_code_keys_and_its_tiling_in_op_host(tmp_path):
    (tmp_path / "op_kernel").mkdir()
    (tmp_path / "op_host").mkdir()
    (tmp_path / "op_host" / "op_tiling.h").write_text(HOST)
    tiling = {"struct": "OpTiling", "fields": {"sizes": [5, 6], "inner": {"scale": 0.5}}}
    define = {"TILING_KEY_VAR": 2, "DTYPE_Y": "half"}
    done = run(tmp_path / "op_kernel", OPERATOR, [result("y", [1], "fp16"), None, tiling], define=define)
    assert (done.diagnostics, done.tensors["y"].tolist()) == ([], [3.0])


SHARING = """#include "../inc/double.h"
#include "../other/add.h"
using AscendC::SetFlag;
__global__ __aicore__ void my_op(__gm__ int* y, GM_ADDR workspace, GM_ADDR tiling) {
    GET_TILING_DATA(data, tiling);
    y[0] = added(doubled(data.sizes[1]));
}"""


def test_an_operator_finds_the_headers_and_the_tiling_of_its_repository(tmp_path):
    files = {
        "build.sh": "",
        "common/inc/op_kernel/double.h": "constexpr int doubled(int x) { return 2 * x; }",
        "math/other/op_kernel/add.h": '#include "one.h"\nconstexpr int added(int x) { return x + ONE; }',
        "math/other/op_kernel/one.h": "constexpr int ONE = 1;",
        "math/other/op_host/arch22/tiling.h": HOST.replace("(Op,", "(MyOp,"),
        "math/third/op_kernel/add.h": "#error",
        "norm/my_op/op_kernel/k.cpp": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    folder, y = tmp_path / "norm/my_op/op_kernel", result("y", [1], "int32")
    listed = "{struct: OpTiling, fields: {unset: VALUE, sizes: VALUE, inner: VALUE}}"
    assert listed in refusal(folder, SHARING, []).message
    for tiling in ({"struct": "OpTiling", "fields": {"sizes": [5, 6]}}, given("tiling", np.array([0, 5, 6, 0, 0]))):
        assert run(folder, SHARING, [y, None, tiling]).tensors["y"].tolist() == [13]


WHO = """template <int CUBE_SIGNALS> __global__ __mix__(1, 2) void k(__gm__ int* seen) {
    if ASCEND_IS_AIC {
        WriteGmByPassDCache(seen + 48 * GetBlockIdx(), 100 * GetBlockNum());
        if (CUBE_SIGNALS) CrossCoreSetFlag<2, PIPE_FIX>(3);
    }
    if ASCEND_IS_AIV {
        if (CUBE_SIGNALS) CrossCoreWaitFlag(3);
        __gm__ int* own = seen + 48 * (GetBlockIdx() / 2);
        own[16 + 16 * GetSubBlockIdx()] = own[0] + GetBlockIdx();
    }
}"""


def test_a_mixed_kernel_with_more_blocks_than_cores(tmp_path):
    seen = result("seen", [30, 3, 16], "int32") | {"init": "zeros"}
    done = run(tmp_path, WHO, [seen], entry=":k<1>", cores=30)
    assert done.diagnostics == []
    assert done.tensors["seen"][:, 1:, 0].ravel().tolist() == list(range(3000, 3060))
    assert "race" in {each.kind for each in run(tmp_path, WHO, [seen], entry=":k<0>", cores=2).diagnostics}


MATMUL = """#include "lib/matmul_intf.h"
template <TPosition at, class T, bool turned = false> using Of = MatmulType<at, CubeFormat::ND, T, turned>;
__global__ __aicore__ void k(__gm__ half* a, __gm__ half* b, __gm__ float* bias, __gm__ float* c,
                             TCubeTiling t, int by_tiles) {
    TPipe pipe;
    Matmul<Of<TPosition::GM, half>, Of<TPosition::GM, half, true>, Of<TPosition::GM, float>> mm;
    REGIST_MATMUL_OBJ(&pipe, GetSysWorkSpacePtr(), mm, &t);
    int first = GetBlockIdx() * t.singleCoreM, rows = min(t.singleCoreM, t.M - first);
    GlobalTensor<half> A, B;
    GlobalTensor<float> Bias, C;
    A.SetGlobalBuffer(a + first * t.Ka), B.SetGlobalBuffer(b);
    Bias.SetGlobalBuffer(bias), C.SetGlobalBuffer(c + first * t.N);
    mm.SetTensorA(A), mm.SetTensorB(B, true), mm.SetBias(Bias), mm.SetTail(rows);
    if (!by_tiles) return mm.IterateAll(C), void();
#ifndef ASCENDC_CUBE_ONLY
    TQue<TPosition::VECOUT, 1> queue;
    pipe.InitBuffer(queue, 1, t.baseM * t.N * sizeof(float));
    for (int row = 0; mm.Iterate(); row += t.baseM) {
        LocalTensor<float> tile = queue.AllocTensor<float>();
        mm.GetTensorC(tile, 0, true);
        int count = min(t.baseM, rows - row) * t.N;
        if (tile.GetValue(0) < 1e9) Relu(tile, tile, count);
        queue.EnQue(tile), queue.DeQue<float>();
        DataCopy(C[row * t.N], tile, count);
        queue.FreeTensor(tile);
    }
#endif
}"""


@pytest.mark.parametrize(
    ("keys", "by_tiles"), [({"cores": 2}, 0), ({"cores": 2}, 1), ({"cores": 4, "define": {"ASCENDC_CUBE_ONLY": 1}}, 0)]
)
def test_the_matmul_class(keys, by_tiles, tmp_path):
    a, b = (rng.integers(-3, 4, (rows, 600)).astype(np.float16) for rows in (250, 48))
    bias = rng.integers(-3, 4, 48).astype(np.float32)
    sizes = {"M": 250, "N": 48, "Ka": 600, "Kb": 600, "singleCoreM": 70, "singleCoreN": 48, "singleCoreK": 600}
    tiling = {"struct": "TCubeTiling", "fields": sizes | {"baseM": 32, "baseN": 48, "baseK": 64, "isBias": 1}}
    args = [given("a", a), given("b", b), given("bias", bias), result("c", [250, 48]), tiling, by_tiles]
    done = run(tmp_path, MATMUL, args, **keys)
    wanted = a.astype(np.float32) @ b.astype(np.float32).T + bias
    assert done.diagnostics == []
    assert np.array_equal(done.tensors["c"], np.maximum(wanted, 0) if by_tiles else wanted)
    assert any("own schedule" in note for note in done.notes)
    launch = done.program.launches[0]
    kinds = [getattr(each, "kind", "") for stream in launch.streams.values() for each, _ in launch.walk(stream)]
    blocks_down, blocks_deep = 3 + 3 + 3 + 2, 10  # of 70, 70, 70 and 40 rows by 32, and of 600 by 64
    assert (kinds.count("tiling"), kinds.count("matmul_step")) == (keys["cores"], blocks_down * blocks_deep)
    tiling["fields"] |= {"baseM": 64, "baseK": 576}
    assert "L0A overflows" in refusal(tmp_path, MATMUL, args, **keys).message


def test_a_matmul_call_that_its_type_or_its_tiling_does_not_allow(tmp_path):
    sizes = dict.fromkeys(("M", "N", "Ka", "singleCoreM", "singleCoreN", "singleCoreK"), 16)
    args = [*(result(name, [256], "fp16") for name in "ab"), result("bias", [16]), result("c", [256])]
    args += [{"struct": "TCubeTiling", "fields": sizes}, 0]
    done = run(tmp_path, MATMUL.replace("half, true>", "half>"), args, cores=1, define={"ASCENDC_CUBE_ONLY": 1})
    found = {each.severity: each.message for each in done.diagnostics}
    assert "ISTRANS" in found["error"] and "isBias" in found["warning"]


@pytest.mark.parametrize(
    ("kind", "dtype", "pitch"), [("int32_t", "int32", 40), ("half", "fp16", 48), ("int8_t", "int8", 64)]
)
def test_matmul_writes_the_padding_of_aligned_rows(kind, dtype, pitch, tmp_path):
    source = """template <class T, CubeFormat format = CubeFormat::ND> using Of = MatmulType<TPosition::GM, format, T>;
    __global__ __aicore__ void k(__gm__ int8_t* a, __gm__ int8_t* b, __gm__ uint64_t* s, __gm__ OUT* c, TCubeTiling t) {
        TPipe pipe;
        Matmul<Of<int8_t>, Of<int8_t>, Of<OUT, CubeFormat::ND_ALIGN>> mm;
        REGIST_MATMUL_OBJ(&pipe, GetSysWorkSpacePtr(), mm, &t);
        GlobalTensor<int8_t> A, B; GlobalTensor<uint64_t> S; GlobalTensor<OUT> C;
        A.SetGlobalBuffer(a), B.SetGlobalBuffer(b), S.SetGlobalBuffer(s), C.SetGlobalBuffer(c);
        if (sizeof(OUT) < 4) mm.SetQuantVector(S);
        mm.SetTensorA(A), mm.SetTensorB(B), mm.IterateAll(C);
    }"""
    a, b = rng.integers(-1, 2, (20, 32), np.int8), rng.integers(-1, 2, (32, 35), np.int8)
    ones = np.full(35, 1 << 46 | 0x3F800000)  # a signed result, scaled by 1.0
    tiling = {"struct": "TCubeTiling", "fields": {"singleCoreM": 20, "singleCoreN": 35, "singleCoreK": 32, "baseN": 32}}
    args = [given("a", a), given("b", b), given("s", ones), result("c", [20, pitch], dtype), tiling]
    done = run(tmp_path, source, args, define={"OUT": kind, "ASCENDC_CUBE_ONLY": 1})
    assert done.diagnostics == []
    assert np.array_equal(done.tensors["c"][:, :35], a.astype(int) @ b)


@pytest.mark.parametrize("store", ["y[0] = 1, dcci(y, 0)", "dcci(y, 0), WriteGmByPassDCache(y, 1)"])
def test_cleaning_the_cache_does_not_hide_an_unwritten_output(store, tmp_path):
    source = f"__global__ __aicore__ void k(__gm__ int* y) {{ {store}; }}"
    [fault] = run(tmp_path, source, [result("y", [64], "int32")]).diagnostics
    assert fault.severity == "error" and "output y is left partly unwritten" in fault.message


def test_printing(tmp_path, capsys):
    source = """__global__ __aicore__ void k(__gm__ int* x) {
        GlobalTensor<int> g; g.SetGlobalBuffer(x);
        printf("%s %3d %.1f%%\\n", "é", x[1], half(2.5));
        DumpTensor(g, 7, 2);
    }"""
    run(tmp_path, source, [given("x", np.array([4, 5], np.int32))])
    assert capsys.readouterr().out == "vector0 k.cpp:5: é   5 2.5%\nvector0 k.cpp:6: DumpTensor 7, 2 elements: [4 5]\n"


def test_a_load_may_end_a_little_past_its_tensor_and_int64_stays_whole(tmp_path):
    source = """__global__ __aicore__ void k(GM_ADDR x, __gm__ int64_t* y) {
        GlobalTensor<int64_t> X;
        X.SetGlobalBuffer((__gm__ int64_t*)x);
        LocalTensor<int64_t> t(TPosition::VECIN, 0, 4);
        for (int i = 0; i < 6; i++) DataCopy(t, X[i], 4), y[i] = t.GetValue(0);
    }"""
    done = run(tmp_path, source, [given("x", np.arange(6) << 40), result("y", [6], "int64")])
    assert (done.tensors["y"] == np.arange(6) << 40).all()
    [warning] = done.diagnostics
    assert (warning.severity, warning.kind, warning.where) == ("warning", "bounds", ("k.cpp:7",))


def test_a_store_that_ends_a_little_past_its_tensor_is_an_error_and_the_run_goes_on(tmp_path):
    source = """__global__ __aicore__ void k(__gm__ float* y, int rows, int blocks) {
        GlobalTensor<float> Y;
        Y.SetGlobalBuffer(y);
        LocalTensor<float> t(TPosition::VECIN, 0, 64);
        Duplicate(t, 3, 64), PipeBarrier<PIPE_ALL>();
        DataCopy(Y, t, {rows, blocks, 0, 0});
    }"""
    for rows, blocks in ((1, 4), (2, 2)):
        done = run(tmp_path, source, [result("y", [20]), rows, blocks])
        [fault] = done.diagnostics
        assert (fault.severity, fault.kind, fault.where) == ("error", "bounds", ("k.cpp:8",))
        assert "writes 48 bytes past the end" in fault.message and "give it 32 elements" in fault.message
        assert done.failed and (done.tensors["y"] == 3).all()


def test_a_list_of_tensors(tmp_path):
    source = """__global__ __aicore__ void k(GM_ADDR xs, __gm__ int* y, GM_ADDR workspace) {
        ListTensorDesc list(xs);
        TensorDesc<int> each;
        for (int i = 0; i < list.GetSize(); i++)
            list.GetDesc(each, i), y[i] = each.GetDataPtr()[each.GetShape(0) * each.GetShape(1) - 1];
        auto words = (__gm__ uint64_t*)xs;
        y[2] = *(__gm__ int*)words[words[0] / 8 + 1];
    }"""
    xs = [given("a", np.int32([[1, 2], [3, 4]])), given("b", np.int32([[5, 6, 7]]))]
    done = run(tmp_path, source, [xs, result("y", [3], "int32"), None])
    assert (done.diagnostics, done.tensors["y"].tolist()) == ([], [4, 7, 5])
    assert "workspace" not in done.tensors


def test_raw_intrinsics_and_names_that_a_kernel_takes_for_itself(tmp_path):
    source = """constexpr int INT_MAX = 2;
    __global__ __aicore__ void vadd(__gm__ half* x, __gm__ float* y) {
        LocalTensor<float> t(TPosition::VECIN, 0, 512);
        auto a = (__ubuf__ float*)t.GetPhyAddr(), b = a + 128, c = a + 256;
        copy_gm_to_ubuf(c, x, 0, 1, 8, 0, 0);
        pipe_barrier(PIPE_ALL);
        vconv_f162f32(a, (__ubuf__ half*)c, 2, 1, 1, 8, 4);
        vector_dup(b, 3.f, 1, 1, 1, 8, 8);
        vsub(a, a, b, 2, 1, 1, 1, 8, 8, 0);
        vmuls(a, a, INT_MAX, 2, 1, 1, 8, 8);
        set_vector_mask(0, 15);
        vcadd(b, a, 2, 1, 1, 8, false);
        pipe_barrier(PIPE_ALL);
        copy_ubuf_to_gm_align_b32(y, b, 0, 1, 8, 0, 0, 0, 0);
    }"""
    done = run(tmp_path, source, [given("x", np.arange(128, dtype=np.float16)), result("y", [2])])
    assert (done.diagnostics, done.tensors["y"].tolist()) == ([], [2 * (6 - 12), 2 * (4 * 64 + 6 - 12)])


def test_a_call_as_a_template_argument(tmp_path):
    source = """using Floats = const LocalTensor<float>&;
    struct Kind { enum { Sum, Max, Min }; static int Second(int, int Pad, int) { return min(Pad, Pad, Max); } };
    template <void (*op)(Floats, Floats, const int32_t&)> __aicore__ void Apply(Floats t, int n) { op(t, t, n); }
    __global__ __aicore__ void k(__gm__ float* y, int n) {
        LocalTensor<float> t(TPosition::VECIN, 0, 8);
        Duplicate(t, Kind::Second(0, -16, 0), 8);
        Apply<Abs>(t, 8), Apply<AscendC::Sqrt<float>>(t, n);
        y[0] = t.GetValue(0);
    }"""
    assert run(tmp_path, source, [result("y", [1]), 8]).tensors["y"] == 4
    assert refusal(tmp_path, source, [result("y", [1]), -1]).where == ("k.cpp:9",)
