"""Each slow kernel gets its advice, and the same change by hand gains within five points of what was promised."""

import re

import numpy as np
import pytest

import npusim as npu
from npusim.errors import suggest
from tests.support.ascendc import HEAD, needs_compiler

WIDTH = 2048


def of_rows(body, rows=16):
    kernel, shape = npu.kernel(body), (rows, WIDTH)
    kernel.tensors(lambda: {"x": npu.Input(shape, "fp32"), "y": npu.Output(shape, "fp32")})
    return kernel


@of_rows
def weigh(core, x, y, mended=False):
    tiles, weights = core.ub.ring(2, WIDTH, "fp32"), core.ub.alloc(WIDTH, "fp32")
    for row in range(len(x)):
        if row == 0 or not mended:
            core.copy(weights, x[0])  # again
        tile = tiles.next()
        core.copy(tile, x[row])
        core.mul(tile, tile, weights)
        core.copy(y[row], tile)


@of_rows
def scale(core, x, y, mended=False, slots=2):
    tiles, results = core.ub.ring(slots, WIDTH, "fp32"), core.ub.ring(slots, WIDTH, "fp32")
    top, scratch = core.ub.alloc(8, "fp32"), core.ub.alloc(WIDTH, "fp32")
    for row in range(len(x)):
        tile, result = tiles[row % slots], results[row % slots]
        if row == 0 or not mended:
            core.copy(tile, x[row])
        core.exp(result, tile)
        core.reduce_max(top[:1], result, scratch)
        if mended and row + 1 < len(x):
            core.copy(tiles[(row + 1) % slots], x[row + 1])
        factor = core.load(top[0])  # waits
        core.mul(result, result, 1 / factor)
        core.copy(y[row], result)


@of_rows
def clash(core, x, y, a_at=None, b_at=None, c_at=None):
    a = core.ub.alloc(WIDTH, "fp32", addr=a_at)
    ring = core.ub.ring(2, WIDTH, "fp32", addr=b_at, name="b")
    c = core.ub.alloc(WIDTH, "fp32", addr=c_at)
    core.copy(a, x[0])
    for row in range(len(y)):
        core.copy(b := ring.next(), x[row])
        for _ in range(20):
            core.add(c, a, b)  # clashes
        core.copy(y[row], c)


def few(core, x, y, rows=16):
    tile = core.ub.alloc((rows, WIDTH), "fp32")
    for part in core.my_tiles(len(x), rows):
        core.copy(tile, x[part])
        for _ in range(10):
            core.abs(tile, tile)
        core.copy(y[part], tile)


@of_rows
def ahead(core, x, y, slots=2):
    ring, waiting = core.ub.ring(slots, WIDTH, "fp32"), []
    for row in range(len(x) + 3):
        if row < len(x):
            waiting.append(ring.next())
            core.copy(waiting[-1], x[row])  # overruns
        if row >= 3:
            core.copy(y[row - 3], waiting.pop(0))


def line(mark):
    with open(__file__) as source:
        return (
            f"test_own_kernels.py:{next(n for n, text in enumerate(source, 1) if text.endswith(f'# {mark}' + chr(10)))}"
        )


def advised(topic, run):
    why = npu.explain(run)
    (advice,) = [each for each in why.advice if each.topic == topic]

    def gain_by_hand(key="params", **values):
        mended = npu.run(run | {key: values})
        assert not mended.failed and np.array_equal(mended.tensors["y"], why.result.tensors["y"])
        return pytest.approx(1 - mended.cycles / why.result.cycles, abs=0.05)

    assert advice.gain > 0.03
    return advice, gain_by_hand


def alone(kernel, **params):
    return {"kernel": kernel, "cores": 1, "l2": "running", "params": params}


def test_a_load_of_the_same_bytes_on_every_pass():
    advice, by_hand = advised("repeated load", alone(weigh))
    assert f"'x' at {line('again')}" in advice.change and advice.gain == by_hand(mended=True)


@pytest.mark.parametrize("slots", [2, 1])
def test_a_scalar_wait_that_holds_up_the_next_load(slots):
    advice, by_hand = advised("scalar wait", alone(scale, slots=slots))
    assert line("waits") in advice.change and ("second copy" in advice.change) == (slots == 1)
    assert advice.gain == by_hand(mended=True, slots=2)


@pytest.mark.parametrize("placed", [{}, {"a_at": 0, "b_at": 8192, "c_at": 24576}])
def test_bank_conflicts_name_two_tensors_and_an_address_that_ends_them(placed):
    advice, by_hand = advised("bank conflicts", alone(clash, **placed))
    moves = {f"{name}_at": int(addr) for name, addr in re.findall(r"'(\w)' to byte (\d+)", advice.change)}
    assert re.match(rf"'\w+' and '\w+' share UB's banks at {line('clashes')}", advice.change)
    assert moves and advice.gain == by_hand(**placed | moves)


ASCEND_C = """__global__ __aicore__ void k(__gm__ float* x, __gm__ float* y) {
    constexpr int N = 2048;
    GlobalTensor<float> X, Y; X.SetGlobalBuffer(x); Y.SetGlobalBuffer(y);
    TPipe pipe; TQue<TPosition::VECIN, 2> in; TQue<TPosition::VECOUT, 1> out; TBuf<> work, top;
    pipe.InitBuffer(in, 2, N * 4); pipe.InitBuffer(out, 2, N * 4);
    pipe.InitBuffer(work, N * 4); pipe.InitBuffer(top, 32);
    auto load = [&](int r) { auto a = in.AllocTensor<float>(); DataCopy(a, X[r * N], N); in.EnQue(a); };
    for (int r = 0; r < 16; r++) {
        if (!MENDED || r == 0) load(r);
        auto a = in.DeQue<float>(), b = out.AllocTensor<float>();
        Exp(b, a, N); in.FreeTensor(a);
        if (MENDED && r < 15) load(r + 1);
        ReduceMax(top.Get<float>(), b, work.Get<float>(), N);
        Muls(b, b, 1 / top.Get<float>().GetValue(0), N);
        out.EnQue(b); b = out.DeQue<float>(); DataCopy(Y[r * N], b, N); out.FreeTensor(b);
    }
}"""
TRITON = """import triton
import triton.language as tl
@triton.jit
def k(x, y, MENDED: tl.constexpr):
    lanes = tl.arange(0, 2048)
    if MENDED:
        weights = tl.load(x + lanes)
    for row in range(16):
        if not MENDED:
            weights = tl.load(x + lanes)
        tl.store(y + row * 2048 + lanes, tl.load(x + row * 2048 + lanes) * weights)
"""
IMPORTED = {"l2": "running", "args": [{"name": name, "shape": [16, WIDTH], "dtype": "fp32"} for name in "xy"]}


@needs_compiler
def test_a_scalar_wait_inside_an_ascend_c_call(tmp_path):
    (tmp_path / "k.cpp").write_text(source := HEAD + ASCEND_C)
    run = IMPORTED | {"kernel": f"{tmp_path}/k.cpp:k", "cores": 1, "define": {"MENDED": 0}}
    advice, by_hand = advised("scalar wait", run)
    assert f"stops at k.cpp:{source[: source.index('ReduceMax')].count(chr(10)) + 1}," in advice.change
    assert advice.gain == by_hand("define", MENDED=1)
    names = {tensor.name for tensor in npu.run(run, timing_only=True).program.launches[0].tensors}
    assert names >= {"in_0", "in_1", "out_0", "out_1", "work", "top"}


def test_a_repeated_load_in_triton(tmp_path):
    (tmp_path / "k.py").write_text(TRITON)
    run = IMPORTED | {"kernel": f"{tmp_path}/k.py:k", "grid": [1], "params": {"MENDED": 0}}
    advice, by_hand = advised("repeated load", run)
    assert "'x' at k.py:10" in advice.change and advice.gain == by_hand(MENDED=1)


def test_idle_cores_get_work_from_a_smaller_parameter():
    advice, by_hand = advised("idle cores", {"kernel": of_rows(few, rows=32), "l2": "running"})
    rows = re.fullmatch(r"only 2 of the 48 cores have work; set rows=(\d), to give it to \d+", advice.change)[1]
    assert advice.gain == by_hand(rows=int(rows))


@pytest.mark.parametrize("checked", [True, False])
def test_an_overrun_ring_is_told_how_many_stages_it_needs(checked):
    x = np.arange(16 * WIDTH, dtype=np.float32).reshape(16, WIDTH)
    run = alone(ahead) | {"inputs": {"x": x}} | ({"expect": {"y": x}} if checked else {})
    why, mended = npu.explain(run), npu.run(run | {"params": {"slots": 4}})
    (advice,) = why.advice
    assert why.result.failed == checked and advice.change in str(why)
    assert advice.change.startswith(line("overruns")) and advice.change.endswith("needs 4 stages, not 2")
    assert advice.cycles == mended.cycles and np.array_equal(mended.tensors["y"], x)


def test_only_a_slip_of_the_hand_gets_a_suggestion():
    names = ["sqrt", "min", "sub", "signal", "size"]
    assert all(suggest(typed, names).startswith("Choose") for typed in ("sort", "sin", "sum", "sigmoid"))
    assert all(suggest(typed, names).startswith("Did") for typed in ("sqtr", "sqr", "sise", "signals"))


def test_advice_never_changes_what_is_computed():
    @of_rows
    def decay(core, x, y, chunks=64, tile_size=128):
        for part in core.my_tiles(x.size, tile_size):
            with core.scope():
                core.copy(tile := core.ub.alloc(tile_size, "fp32"), x.reshape(-1)[part])
                for _ in range(chunks // 16):
                    core.add(tile, tile, tile)
                core.copy(y.reshape(-1)[part], tile)

    decay.reference(lambda x, chunks: {"y": x * 2 ** (chunks // 16)})
    assert advised("tile shape", alone(decay))[0].change == "set tile_size=2048"
    assert not [each for each in npu.explain(alone(decay, tile_size=2**15)).advice if "chunks" in each.change]


TILED = """struct Tiling { int tileNum, tileLength; };
constexpr int32_t TILE = 256;
__global__ __aicore__ void k(__gm__ float* x, __gm__ float* y, Tiling t) {
    GlobalTensor<float> X, Y; X.SetGlobalBuffer(x); Y.SetGlobalBuffer(y);
    TPipe pipe; TBuf<> tile; pipe.InitBuffer(tile, LENGTH * 4);
    for (int at = 0; at < t.tileNum * 2048; at += LENGTH) {
        DataCopy(tile.Get<float>(), X[at], LENGTH); PipeBarrier<PIPE_ALL>();
        DataCopy(Y[at], tile.Get<float>(), LENGTH); PipeBarrier<PIPE_ALL>();
    }
}"""


@needs_compiler
@pytest.mark.parametrize(("length", "key"), [("t.tileLength", "args.2.fields.tileLength"), ("TILE", "define.TILE")])
def test_the_tiles_of_an_ascend_c_kernel_are_varied_but_not_the_size_of_its_problem(tmp_path, length, key):
    (tmp_path / "k.cpp").write_text(HEAD + TILED.replace("LENGTH", length))
    tiling = {"struct": "Tiling", "fields": {"tileNum": 16, "tileLength": 256}}
    run = IMPORTED | {"kernel": f"{tmp_path}/k.cpp", "args": [*IMPORTED["args"], tiling]}
    (advice,) = [each for each in npu.explain(run, timing_only=True).advice if each.topic == "tile shape"]
    assert advice.change == f"set {key}=4096, in place of 256"
    assert advice.cycles == npu.run(run, overrides={key: 4096}).cycles
