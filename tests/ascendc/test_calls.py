"""Each call against NumPy. All of a table's rows are one kernel, so that it is compiled once."""

import math

import numpy as np
import pytest

from tests.support.ascendc import given, needs_compiler, on_vectors, result, run

pytestmark = needs_compiler
rng = np.random.default_rng(0)
X, Y = rng.standard_normal(512).astype(np.float32), rng.uniform(0.5, 2, 512).astype(np.float32)
R, S, B = X.reshape(8, 64), Y.reshape(8, 64), X.reshape(64, 8)
LANE = np.arange(512) % 64
ORDER = np.argsort(-X[:160], kind="stable")


def bits(*values):
    return np.array(values, np.uint32).view(np.float32)


def pairs(a, b):
    return np.stack([a, b], -1)


def rows(matrix, pitch):
    return np.pad(matrix, ((0, 0), (0, pitch - matrix.shape[1])), constant_values=-1)


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def normalised(x):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)


BASIC = {
    "Add(z, x, y, 100)": (X + Y)[:100],
    "z = x * y": X * Y,
    "auto words = x.ReinterpretCast<int>(); Or(z.ReinterpretCast<int>(), words, words, 128)": X[:64],
    "Sub(z, x, y, 10, 3, {1, 1, 1, 8, 8, 8})": rows((R - S)[:3, :10], 64),
    "uint64_t m[2] = {0x5555555555555555, 0}; Mul(z, x, y, m, 8, {})": np.where(LANE % 2, -1, X * Y),
    "Add(z, x, y, 64, 8, {1, 1, 0, 8, 8, 1})": R + np.tile(Y[:64].reshape(8, 8), 8),
    "Abs(z, x, 20, 1, {1, 2, 8, 8})": np.abs(B[::2]).reshape(-1)[:20],
    "Add(z, x, z, 64, 8, {1, 1, 1, 0, 8, 0})": R.sum(0) - 1,
    "SetMaskCount(); SetVectorMask<float, MaskMode::COUNTER>(150); Muls<float, false>(z, x, 2, 0, 1, {})": 2 * X[:150],
    "SetVectorMask<float>(3); Adds<float, false>(z, x, 1, MASK_PLACEHOLDER, 2, {})": rows(R[:2, :3] + 1, 64),
    "Duplicate(z, 7, 16, 2, 2, 4)": np.repeat([7, -1, 7, -1] * 2, 8),
    "LeakyRelu(z, x, 0.5f, 512)": np.where(X < 0, X / 2, X),
    "Axpy(z, x, 3, 512)": 3 * X - 1,
    "FusedMulAdd(z, x, y, 512)": Y - X,
    "Cast(z, x, RoundMode::CAST_FLOOR, 512)": np.floor(X),
    "auto h = w.ReinterpretCast<half>(); Cast(h, x, RoundMode::CAST_NONE, 64, 8, {1, 1, 4, 8});"
    "Cast(z, h, RoundMode::CAST_NONE, 512)": X.astype(np.float16),
    "auto m = w.ReinterpretCast<uint8_t>(); Compare(m, x, y, CMPMODE::GT, 512);"
    "Select(z, m, x, y, SELMODE::VSEL_TENSOR_TENSOR_MODE, 512)": np.maximum(X, Y),
    "auto m = w.ReinterpretCast<uint8_t>(); CompareScalar(m, x, 0, CMPMODE::LT, 64);"
    "Select(z, m, x, y, SELMODE::VSEL_CMPMASK_SPR, 128)": np.where(R[0] < 0, R[:2], S[:2]),
    "CreateVecIndex(z, 5, 70)": np.arange(5, 75),
    "Brcb(z, x, 2, {1, 8})": X[:16].repeat(8),
    "auto i = w.ReinterpretCast<int32_t>(); ArithProgression(i, 0, 12, 40);"
    "Gather(z, x, i.ReinterpretCast<uint32_t>(), 4, 40)": X[1:121:3],
    "uint64_t n; GatherMask(z, x, 2, false, 0, {1, 2, 8, 0}, n); z(64) = n": [*X[1:128:2], 64],
    "BlockReduceMax(z, x, 8, 64, 1, 1, 8)": B.max(1),
    "PairReduceSum(z, x, 2, 64, 1, 1, 8)": X[:128:2] + X[1:128:2],
    "WholeReduceSum(z, x, 50, 8, 1, 1, 8)": R[:, :50].sum(1),
    "WholeReduceMin(z, x, 64, 8, 1, 1, 8)": pairs(R.min(1), bits(*R.argmin(1))),
    "ReduceSum(z, x, x, 300); Adds(z[8], x, 0, 8)": [X[:300].sum(), *[-1] * 7, *X[:8]],
    "ReduceMax(z, x, w, 500, true)": [X[:500].max(), *bits(X[:500].argmax())],
    "ReduceSum(w, x, w, 9); z(0) = GetAccVal<float>()": [X[:9].sum()],
    "WholeReduceMin(x, x, 64, 8, 1, 1, 8, ReduceOrder::ORDER_ONLY_VALUE); Duplicate(x, 0, 512);"
    "float v, i; GetReduceMaxMinCount(v, i); z(0) = v, z(1) = i": [X.min(), *bits(X.argmin())],
    "auto i = y.ReinterpretCast<uint32_t>(); CreateVecIndex(y.ReinterpretCast<int32_t>(), 0, 64); Sort32(w, x, i, 2);"
    "uint16_t n[4] = {32, 32}; uint32_t got[4]; MrgSort(z, MrgSortSrcList(w, w[64], w, w), n, got, 3, 1)": (
        pairs(-np.sort(-X[:64]), bits(*np.argsort(-X[:64])))
    ),
    "z(0) = sbitset0(sbitset1(5, 3), 0) * PI + Align(5, 4)": [12 * np.pi + 8],
    "ReduceMin(z, x, w, 20, 8, 8)": [R[:, :20].min()],
    "auto i = y.ReinterpretCast<uint32_t>(); CreateVecIndex(y.ReinterpretCast<int32_t>(), 0, 160);"
    "Sort<float, true>(z, x, i, w, 5)": pairs(X[ORDER], bits(*ORDER)),
    "uint64_t to[16], from[16]; for (int n = 0; n < 16; n++) from[n] = x[8 * n].GetPhyAddr(),"
    "to[n] = z[8 * n].GetPhyAddr(); TransDataTo5HD<float>(to, from, {})": B[:16].T,
    "SetMaskCount(); Copy(z, x, 80, 3, {1, 1, 10, 16})": X[:384].reshape(3, 128)[:, :80],
    "SetMaskCount(); Copy(z, x, 12, 2, {1, 2, 2, 8})": rows(R[:2, [*range(8), *range(16, 20)]], 16),
    "SetMaskCount(); uint64_t n; GatherMask(w, x, 1, true, 16, {1, 1, 8, 0}, n); Abs(z, y, 64, 2, {})": Y[:128],
    "DataCopy(z, X, 15)": X[:8],
    "DataCopy(z, X, {2, 1, 3, 1})": [*X[:8], *[-1] * 8, *X[32:40]],
    "DataCopyPad(z, X, {2, 20, 4, 0, 0}, {true, 2, 1, 9})": [9, 9, *X[:5], 9, 9, 9, *X[6:11], 9],
    "z.SetValue(1, x.GetValue(3) + X.GetValue(4))": [-1, X[3] + X[4]],
    "for (int n = 0; n < 3; n++) z(n) = gx[n] * half(1.0004f)": X[:3],
    "float a[4]; std::memcpy(a, gx, 8); std::copy(gy, gy + 2, a + 2); z(0) = a[1], z(1) = a[3]": [X[1], Y[1]],
    "Duplicate(z, 1, x(0) < y(0) ? 8 : 16)": [1] * (8 if X[0] < Y[0] else 16),
}
HALVES = "auto h = y.ReinterpretCast<half>(), g = w.ReinterpretCast<half>(); Cast(h, x, RoundMode::CAST_RINT, 512);"
H = R.astype(np.float16).astype(np.float64)
LIBRARY = {
    f"{HALVES} Sum(g, h, SumParams{{8, 64, 60}}); Cast(z, g, RoundMode::CAST_NONE, 8)": np.float16(H[:, :60].sum(1)),
    f"{HALVES} SoftMax(h, g, g[128], h, SoftMaxTiling{{}}, {{8, 64, 8, 64}}); Cast(z, g, RoundMode::CAST_NONE, 256)": (
        np.float16([np.exp(H - H.max(1, keepdims=True)).sum(1), H.max(1)]).repeat(16)
    ),
    "uint32_t a[] = {4, 64}, b[] = {4, 1}; w.ReinterpretCast<int>()(0) = 0x3f404142;"
    "Broadcast<uint8_t, 2, 1>(z.ReinterpretCast<uint8_t>(), w.ReinterpretCast<uint8_t>(), a, b)": bits(
        0x42424242, 0x41414141, 0x40404040, 0x3F3F3F3F
    ).repeat(16),
    "Sigmoid(z, x)": 1 / (1 + np.exp(-X)),
    "Tanh(z, x, w.ReinterpretCast<uint8_t>(), 500)": np.tanh(X[:500]),
    "Erf(z, x)": [math.erf(x) for x in X],
    "Muls(x, x, 32, 512); Sin(z, x)": np.sin(32 * X),
    "TBuf<> rest; pipe.InitBuffer(rest, 184 * 1024 - 768); Cos(z, x)": np.cos(X),
    "Atan(z, x)": np.arctan(X),
    "Muls(x, y, 0.5f, 512); Acos(z, x)": np.arccos(Y / 2),
    "Asinh(z, x)": np.arcsinh(X),
    "Power(z, x, 3.0f)": X**3,
    "Power(z, y, x, 77)": (Y**X)[:77],
    "auto i = w.ReinterpretCast<int>(); CreateVecIndex(i, -9, 16); Power(i[16], i, 9, 16); Power(i[32], -1, i, 16);"
    "ShiftLeft(i[16], i[16], 24, 16); Cast(z, i[16], RoundMode::CAST_NONE, 32)": [
        *np.arange(-9, 7, dtype=np.int32) ** 9 << 24,
        *[-1, 1] * 8,
    ],
    "SwiGLU(z, x, y, 1.0f)": X * Y / (1 + np.exp(-Y)),
    "SoftMax(z, x, SoftMaxTiling{}, {8, 64, 8, 50})": rows(softmax(R[:, :50]), 64),
    "SoftMax(w, z, z[64], x, SoftMaxTiling{}, {8, 64, 8, 64})": np.repeat(
        [np.exp(R - R.max(1, keepdims=True)).sum(1), R.max(1)], 8
    ),
    "RmsNorm(z, x, y, 1e-5f, RmsNormTiling{2, 4, 64, 64})": R / np.sqrt((R**2).mean(1, keepdims=True) + 1e-5) * S[0],
    "LayerNorm(z, w, w[8], x, y, y[64], 1e-5f, LayerNormTiling{1, 8, 64, 64})": normalised(R) * S[0] + S[1],
    "GroupNorm(z, w, w[8], x, y, y[64], 1e-5f, GroupNormTiling{2, 4, 64, 2})": (
        normalised(X.reshape(4, 128)).reshape(2, 4, 64) * S[0, :4, None] + S[1, :4, None]
    ),
    "auto i = y.ReinterpretCast<int>(); auto h = w.ReinterpretCast<half>(); CreateVecIndex(i, -3, 16);"
    "SetDeqScale(half(0.25f)); CastDeq(h, i, 16); AddDeqRelu(h[16], i, i, 16); Cast(z, h, RoundMode::CAST_NONE, 32)": [
        *np.arange(-3, 13) / 4,
        *np.arange(-3, 13).clip(0) / 2,
    ],
    "TBuf<> rest; pipe.InitBuffer(rest, 184 * 1024 - 512); auto t = rest.Get<float>(); CreateVecIndex(t, 0, 8192);"
    "Mean(z, t, MeanParams{2, 4096, 4001})": [2000, 6096],
    "TBuf<> rest; pipe.InitBuffer(rest, 184 * 1024 - 512);"
    "uint32_t a[] = {30, 16}, b[] = {30, 1}; Broadcast<float, 2, 1>(z, x, a, b)": X[:30].repeat(16),
    "Sum(z, x, SumParams{8, 64, 60})": R[:, :60].sum(1),
    "uint32_t s[] = {8, 64}; ReduceMax<float, Pattern::Reduce::RA>(z, x, s, true)": R.max(0),
    "uint32_t a[] = {5, 24}, b[] = {5, 1}; Broadcast<float, 2, 1>(z, x, a, b)": X[:5].repeat(24),
    "uint32_t a[] = {4, 7}, b[] = {1, 7}; Broadcast<float, 2, 0>(z, x, a, b)": np.tile(X[:7], 4),
    "uint32_t a[] = {3, 16}, b[] = {1, 16}; Adds(z, x, 0, 16); Broadcast<float, 2, 0>(z, z, a, b)": np.tile(X[:16], 3),
    "CumSum(z, w, x, CumSumInfo{4, 24})": X[:96].reshape(4, 24).cumsum(1),
}


@pytest.mark.parametrize(
    ("table", "number"), [pytest.param(t, n, id=s[-60:]) for t in (BASIC, LIBRARY) for n, s in enumerate(t)]
)
def test_values(table, number, tmp_path):
    done = run(tmp_path, on_vectors(table), [given("x", X), given("y", Y), result("z", [512]), number])
    wanted = np.ravel(list(table.values())[number]).astype(np.float32)
    found = np.array(done.tensors["z"])
    assert [each.kind for each in done.diagnostics] == ["alignment"] * (list(table)[number] == "DataCopy(z, X, 15)")
    np.testing.assert_allclose(found[: wanted.size], wanted, rtol=2e-5, atol=2e-6)
    is_index = np.abs(wanted) < 1e-38
    assert (found[: wanted.size][is_index] == wanted[is_index]).all()
    assert (found[wanted.size :] == -1).all()


SPARE = "DataCopyPad(w, X, {1, 20, 0, 0, 0}, {true, 0, 0, 0}); PipeBarrier<PIPE_ALL>();"
GARBAGE = {
    f"{SPARE} Exp(w, w, 64); ReduceSum(z, w, y, 5)": [],
    f"{SPARE} Brcb(y, w, 1, {{1, 8}}); Adds(z, y, 0, 40)": [],
    f"{SPARE} Adds(z, w, 0, 8)": ["warning"],
    f"{SPARE} Adds(z, w, 0, 16)": ["error"],
    f"{SPARE} ReduceSum(z, w, y, 8)": ["error"],
    f"{SPARE} BlockReduceMax(z, w, 1, 8, 1, 1, 8)": ["error"],
}


@pytest.mark.parametrize("number", range(len(GARBAGE)))
def test_bytes_without_values_matter_only_where_they_reach_a_result(number, tmp_path):
    done = run(tmp_path, on_vectors(GARBAGE), [given("x", X), given("y", Y), result("z", [512]), number])
    found = {(each.kind, each.severity) for each in done.diagnostics}
    assert found == {("uninitialised", severity) for severity in list(GARBAGE.values())[number]}
