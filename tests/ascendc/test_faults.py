"""Bad kernels and bad run files."""

import os

import pytest

import npusim
from npusim.frontends.ascendc import compiler, kernel
from tests.support.ascendc import needs_compiler, on_vectors, refusal, result, run

pytestmark = needs_compiler
ENTRY = "__global__ __aicore__ void k(__gm__ int* x, int n) {\n"
X = result("x", [64], "int32")

RUNNING = {
    "DataCpy(t, g, 8);": ("unsupported", "lacks the Ascend C call DataCpy. Did you mean 'DataCopy'?"),
    "Add(t, g, 8);": ("unsupported", "Add(UB tensor of int32, GM tensor of int32, number)"),
    "DataCopy(t, g[64], 16);": ("bounds", "out of bounds for 'x'"),
    "DataCopy(t, g, DataCopyParams(4096, 1, 0, 0));": ("bounds", "blockCount of DataCopyParams is 4,096"),
    "DataCopy(t, g, Nd2NzParams(1, 16385, 8, 0, 8, 1, 1, 0));": ("bounds", "at most 16,384"),
    "LoadData3DParamsV2<int> p; p.l1H = p.l1W = p.mExtension = p.kExtension = p.channelSize = 3; LoadData(t, t, p);": (
        "unsupported",
        "3 channels",
    ),
    "Adds(t, t, 1, 72);": ("bounds", "out of bounds for 'buffer'"),
    "Adds(t, t, 1, 8, 256, {});": ("bounds", "256 repeats"),
    "Not(t, t, 8);": ("unsupported", "Not takes int16 or uint16, but not int32"),
    "And(t, t, t, 8, 1, {});": ("unsupported", "And takes int16 or uint16"),
    "Select(t, t.ReinterpretCast<uint8_t>(), t, t, SELMODE::VSEL_CMPMASK_SPR, 8);": ("unsupported", "fp16 or fp32"),
    "Adds(t[9], t, 1, 8);": ("alignment", "multiple of 32"),
    "Adds(LocalTensor<int>(), t, 1, 8);": ("bounds", "has no memory"),
    "pipe.InitBuffer(queue, 2, 100000);": ("capacity", "UB overflows"),
    "queue.AllocTensor<int>();": ("bounds", "Call InitBuffer"),
    "Compare(t.ReinterpretCast<uint8_t>()[8], t, t, CMPMODE::EQ, 64);": ("alignment", "starts at UB byte 8"),
    "Gather(t[8], t, t.ReinterpretCast<uint32_t>(), 2, 8);": ("alignment", "2 is not a multiple of 4"),
    "RmsNorm(t, t, t, 1, RmsNormTiling{});": ("input", "a size or a stride of 0"),
    "SoftMax(t, t, SoftMaxTiling{}, {1, 30, 1, 32});": ("bounds", "1×32 does not fit in the padded 1×30"),
    "uint32_t a[] = {2, 2, 8}, b[] = {1, 2, 8}; Broadcast<int, 3, 0>(t, t, a, b);": ("unsupported", "3 axes"),
    "uint32_t a[] = {2, 8}, b[] = {2, 1}; Broadcast<int, 2, 0>(t, t, a, b);": ("input", "axis 0 of [2, 1]"),
    "SyncAll(g[60], t);": ("bounds", "out of bounds for 'x'"),
    "x[64] = 1;": ("bounds", "out of bounds for 'x'"),
    "assert(n < 0);": ("bounds", "n < 0"),
    "*(volatile int*)(long)n = 1;": ("bounds", "the kernel crashes"),
    "while (n) PipeBarrier<PIPE_V>();": ("input", "may never end"),
    "while (g.GetValue(0) != 12345) {}": ("deadlock", "reads one element"),
    "for (volatile int* p = &n; *p;) {}": ("deadlock", "may never end"),
}


@pytest.mark.parametrize("number", range(len(RUNNING)), ids=list(RUNNING))
def test_a_fault_is_told_at_its_line_and_leaves_no_process(number, tmp_path, monkeypatch):
    monkeypatch.setattr(kernel, "IDLE_SECONDS", 0.1 if "p;) {}" in list(RUNNING)[number] else 5)
    setting = "TPipe pipe; TQue<TPosition::VECIN, 1> queue; TBuf<> buffer; pipe.InitBuffer(buffer, 256);"
    setting += " auto t = buffer.Get<int>(); GlobalTensor<int> g; g.SetGlobalBuffer(x);\n"
    cases = "".join(f"if (n == {n + 1}) {{ Nop(); {text} }}\n" for n, text in enumerate(RUNNING))
    found = refusal(tmp_path, ENTRY + setting + cases + "}", [X, number + 1], limits={"instructions": 200_000})
    kind, words = list(RUNNING.values())[number]
    assert (found.kind, found.where) == (kind, (f"k.cpp:{5 + number}",))
    assert words in found.message
    with pytest.raises(ChildProcessError):
        os.waitpid(-1, os.WNOHANG)


@pytest.mark.parametrize(
    ("source", "line", "words"),
    [
        (ENTRY + "int a = 1\nint b;\nundeclared = 2; }", (4, 5), "expected"),
        (ENTRY + "LocalTensor<DTYPE_X> t; }", (4,), "the macro DTYPE_X has no value"),
        (ENTRY + "AscendC::GroupBarrier b; }", (4,), "npusim lacks AscendC::GroupBarrier"),
        (ENTRY + "MicroAPI::RegTensor<int> r; }", (4,), "does not run the 950's MicroAPI"),
        (ENTRY + "if (TILING_KEY_IS(7)) {} }", (3,), "define: {TILING_KEY_VAR: 7}"),
        (ENTRY + "if (n) {\n}", (3, 4, 5), "expected"),
        ('#include "mine.h"\n' + ENTRY + "}", (3,), "cannot find the header 'mine.h'"),
    ],
)
def test_a_kernel_that_does_not_compile(source, line, words, tmp_path):
    found = refusal(tmp_path, source, [X, 1])
    assert found.where[0] in [f"k.cpp:{each}" for each in line]
    assert words in found.message and "\n" not in found.message


STRUCT = "struct T { uint8_t small; int list[2]; };\n__global__ __aicore__ void k(GM_ADDR x, int n, T t) {}"


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ([X], "takes 3 arguments, but 'args' has 1"),
        ([5, 1, {"struct": "T"}], "x is a pointer"),
        ([{"name": "x"}, 1, {"struct": "T"}], "needs a file, or else a shape and a dtype"),
        ([X, 1.5, {"struct": "T"}], "n is of type int32"),
        ([X, 1, {"struct": "U"}], "no struct 'U'"),
        ([X, 1, {"struct": "T", "fields": {"small": 256}}], "T.small is of type uint8"),
        ([X, 1, {"struct": "T", "fields": {"list": [1, 2, 3]}}], "cannot hold 3 numbers"),
        ([X, 1, {"struct": "T", "fields": {"smal": 1}}], "T has no field 'smal'"),
        ([X, 1, {"struct": "T", "fields": {"a; abort()": 1}}], "is not the name of a field"),
    ],
)
def test_arguments_that_do_not_fit(args, words, tmp_path):
    assert words in refusal(tmp_path, STRUCT, args).message


def test_a_macro_reaches_the_compiler_as_data(tmp_path, capsys):
    text = f'"$(touch {tmp_path}/made) `id`"'
    run(tmp_path, ENTRY + 'printf("%s", TEXT); }', [X, 1], define={"TEXT": text})
    assert text.strip('"') in capsys.readouterr().out and not (tmp_path / "made").exists()


def test_a_build_is_reused_until_a_header_changes(tmp_path, monkeypatch):
    source, args = '#include "v.h"\n' + ENTRY + "x[0] = V + n; }", [X | {"init": "zeros"}, 1]
    for value in (1, 2):
        (tmp_path / "v.h").write_text(f"#define V {value}\n")
        assert run(tmp_path, source, args).tensors["x"][0] == value + 1
    monkeypatch.setattr(compiler.Compiler, "instrumented", ["--no-such-option"])
    assert run(tmp_path, source, [args[0], 5]).tensors["x"][0] == 7


def test_without_a_compiler(tmp_path, monkeypatch):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setattr(compiler, "which", lambda name: None)
    monkeypatch.setattr(compiler, "find_spec", lambda name: None)
    with pytest.raises(npusim.InputError, match=r"pip install 'npusim\[ascendc\]'"):
        run(tmp_path, ENTRY + "}", [X, 1])


FREED = "TQue<TPosition::VECCALC, 1> q; pipe.InitBuffer(q, 1, 256); auto t = q.AllocTensor<float>();"
FREED += " Abs(t, x, 64); q.FreeTensor(t);"
SILENT_ON_THE_CHIP = {
    "DataCopy(z, X, 250)": ("warning", "only 248 of these 250 elements"),
    "CompareScalar(w.ReinterpretCast<uint8_t>(), x, 0, CMPMODE::GT, 100)": ("warning", "skips the last 36"),
    "DataCopy(w.ReinterpretCast<half>(), X.ReinterpretCast<half>(), 16)": ("warning", "takes it as fp16"),
    "Cast(w.ReinterpretCast<bfloat16_t>(), x, RoundMode::CAST_NONE, 8)": ("error", "needs a rounding mode"),
    "Cast(w.ReinterpretCast<int>(), x, RoundMode::CAST_NONE, 8)": ("error", "needs a rounding mode"),
    "Cast(w, x.ReinterpretCast<half>(), RoundMode::CAST_RINT, 8)": ("error", "takes only CAST_NONE"),
    "DataCopy(w.ReinterpretCast<half>(), X, 16)": ("error", "needs one type"),
    "Add(z, z, y, 128, 4, {})": ("warning", "each repeat takes only 64"),
    "DataCopyPad(z, X, {1, 20, 0, 0, 0}, {true, 0, 11, 0})": ("error", "not by 44"),
    "Transpose(z, x)": ("error", "not of fp32"),
    "Silu(x, x, 512)": ("error", "cannot work in place"),
    "Frac(x, x, 512)": ("warning", "cannot work in place"),
    "Sigmoid(z, x, x.ReinterpretCast<uint8_t>(), 512)": ("warning", "lies on its source"),
    "Tanh(z.ReinterpretCast<bfloat16_t>(), x.ReinterpretCast<bfloat16_t>())": ("error", "is given bf16"),
    "Select(z, x.ReinterpretCast<uint8_t>(), x, y, SELMODE::VSEL_TENSOR_SCALAR_MODE, 64)": ("error", "takes a number"),
    "TBuf<> all; pipe.InitBuffer(all, 184 << 10); auto t = all.Get<float>()[176 << 8]; Duplicate(t, 3, 64);"
    "Select(z, x.ReinterpretCast<uint8_t>(), x, 1, SELMODE::VSEL_TENSOR_SCALAR_MODE, 64); Abs(z, t, 64)": (
        "error",
        "scratch_of_Select",
    ),
    "uint32_t a[] = {8, 64}, b[] = {8, 2}; Broadcast<float, 2, 1>(z, x, a, b)": ("error", "only axes of 1"),
    "Sum(z, x, SumParams{4, 64, 70})": ("error", "n is 70"),
    "uint32_t a[] = {8, 64}, b[] = {8, 1}; Broadcast<float, 2, 1>(x, x, a, b)": ("error", "cannot work in place"),
    "SoftMax(z, w, w, x, SoftMaxTiling{}, {4, 32, 4, 32})": ("warning", "two results of SoftMax share bytes"),
    "SoftMax(z, x, x.ReinterpretCast<uint8_t>(), SoftMaxTiling{}, {4, 32, 4, 32})": ("warning", "lies on its source"),
    "Tanh(z[8], z, 256)": ("warning", "lies on part of a source"),
    "Sigmoid(z, x, y.ReinterpretCast<uint8_t>(), 8); Add(z, z, y, 8)": ("error", "as scratch_of_Sigmoid"),
    "Erf(z, x, y.ReinterpretCast<uint8_t>()[2016], 512); Add(z, z, y, 512)": ("error", "as scratch_of_Erf"),
    "Sin<float, true>(z, x, 64); Add(z, z, x, 64)": ("error", "as scratch_of_Sin"),
    "uint32_t s[] = {4, 128}; ReduceSum<float, Pattern::Reduce::AR, true>(w, x, s, true); Abs(z, x, 64)": (
        "error",
        "as scratch_of_ReduceSum",
    ),
    "uint32_t s[] = {4, 30}; ReduceSum<float, Pattern::Reduce::AR>(z, x, s, false)": ("warning", "srcInnerPad"),
    "Brcb(z, x, 1, {0, 8})": ("warning", "dstBlkStride of 0"),
    "SyncAll<false>()": ("warning", "both kinds of core"),
    "TPipe other": ("warning", "another TPipe is still open"),
    f"{FREED} Abs(z, t, 64)": ("warning", "a tensor of 'q' is used after FreeTensor"),
    f"{FREED} auto u = q.AllocTensor<float>(); Abs(u, y, 64); z(0) = t.GetValue(0)": ("warning", "after FreeTensor"),
}


@pytest.mark.parametrize("number", range(len(SILENT_ON_THE_CHIP)), ids=list(SILENT_ON_THE_CHIP))
def test_a_call_that_does_less_than_it_says(number, tmp_path):
    args = [*(result(name, [512]) for name in "xyz"), number]
    try:
        [found] = run(tmp_path, on_vectors(SILENT_ON_THE_CHIP), args).diagnostics
    except npusim.NpusimError as refused:
        [found] = refused.diagnostics
    severity, words = list(SILENT_ON_THE_CHIP.values())[number]
    assert (found.severity, found.where) == (severity, (f"k.cpp:{12 + number}",)) and words in found.message


def test_define_sets_a_constant_and_is_never_silently_overridden(tmp_path):
    source, args = (
        "constexpr int A = 1 +\n1;\n#define B 10\n" + ENTRY + "x[n] = A + B + C; }",
        [X | {"init": "zeros"}, 0],
    )
    assert run(tmp_path, source, args, define={"C": 3, "A": 3, "B": 10}).tensors["x"][0] == 16
    assert "#ifndef B" in refusal(tmp_path, source, args, define={"B": 20, "C": 3}).message


@pytest.mark.parametrize(("n", "words"), [(0, "a C++ variable that nothing has set"), (2, "the index 2 is out of")])
def test_faults_of_plain_cpp(n, words, tmp_path):
    if "-ftrivial-auto-var-init=pattern" not in compiler.find_compiler().instrumented:
        pytest.skip("only g++ 12 and later mark them")
    source = "struct Op { float scale; int sizes[2]; };" + ENTRY + "Op op; if (n) op.scale = 2;\n"
    source += "op.sizes[n] = 8; Duplicate(LocalTensor<float>(TPosition::VECCALC, 0, 8), op.scale, 8); x[0] = 1; }"
    assert not run(tmp_path, source, [result("x", [1], "int32"), 1]).diagnostics
    found = refusal(tmp_path, source, [X, n])
    assert found.where == ("k.cpp:5",) and words in found.message


def test_sync_all_needs_a_core_for_each_block(tmp_path):
    found = refusal(tmp_path, ENTRY + "SyncAll(); }", [X, 0], cores=96)
    assert (found.kind, found.where) == ("deadlock", ("k.cpp:4",))


def test_a_kernel_that_writes_nothing(tmp_path):
    [found] = run(tmp_path, ENTRY + "for (int i = 0; i < n; i++) x[i] = 1; }", [X, 0]).diagnostics
    assert (found.severity, found.where) == ("warning", ("k.cpp:3",)) and "writes nothing" in found.message


ON_THE_CUBE = {
    "Fixpipe(Y, c, p)": "needs the quantPre F322F16",
    "p.quantPre = F322BF16; Fixpipe(Y, c, p)": "needs the quantPre F322F16",
    "LoadData(l1, Y, LoadData2DParams(0, 1, 1, 0, 0, true, 0))": "only on their way from L1",
    "DataCopy(a, l1, 256)": "does not move L1 to L0A. Use LoadData",
    "DataCopy(Y.ReinterpretCast<float>(), c, 256)": "Use Fixpipe",
    "Duplicate(l1, 0, 256)": "Use InitConstValue",
}


@pytest.mark.parametrize("number", range(len(ON_THE_CUBE)), ids=list(ON_THE_CUBE))
def test_a_cube_call_with_the_wrong_mode_or_buffer(number, tmp_path):
    source = """__global__ __cube__ void k(__gm__ half* y, int n) { GlobalTensor<half> Y; Y.SetGlobalBuffer(y);
        LocalTensor<half> l1(TPosition::A1, 0, 256), a(TPosition::A2, 0, 256), b(TPosition::B2, 0, 256);
        LocalTensor<float> c(TPosition::CO1, 0, 256); FixpipeParamsV220 p(16, 16, 16, 16, false);
        InitConstValue(a, {1, 1, 0, 1}), InitConstValue(b, {1, 1, 0, 1}), PipeBarrier<PIPE_ALL>();
        MmadParams m; m.m = m.n = m.k = 16; Mmad(c, a, b, m), PipeBarrier<PIPE_ALL>();\n"""
    source += "".join(f"if (n == {n}) {{ {text}; }}\n" for n, text in enumerate(ON_THE_CUBE)) + "}"
    try:
        [found] = run(tmp_path, source, [result("y", [256], "fp16"), number]).diagnostics
    except npusim.NpusimError as refused:
        [found] = refused.diagnostics
    assert (found.severity, found.where) == ("error", (f"k.cpp:{8 + number}",))
    assert list(ON_THE_CUBE.values())[number] in found.message
