"""A NaN, a wrong index and a stale tile are planted in kernels of three front ends, and must lead to their lines."""

import json
import shlex

import numpy as np
import pytest

import npusim as npu
from npusim.cli import main
from npusim.dtypes import TYPES
from npusim.hardware import load_hardware
from npusim.isa.views import Tensor
from npusim.runner import execute, load_plan
from npusim.runner.watching import parse_element, watch
from npusim.values import Machine
from npusim.values.history import bit_of, element_at
from tests.support.ascendc import HEAD, needs_compiler
from tests.support.examples import PROGRAMS

PYTHON = """import npusim as npu
@npu.kernel
def k(core, x, y):
    a, b = core.ub.alloc(64, "fp32"), core.ub.alloc(64, "fp32")
    for i in range(4):
        if i == 0 or not {stale}:
            core.copy(a, x[(i ^ {swap}) * 64 :][:64])  # load
        core.add(b, a, {shift})
        core.sqrt(b, b)  # root
        core.mul(b, b, 2)
        core.copy(y[i * 64 :][:64], b)  # store
@k.tensors
def _():
    return dict(x=npu.Input(256, "fp32"), y=npu.Output(256, "fp32"))
"""
TRITON = """import triton
import triton.language as tl
@triton.jit
def k(x, y):
    lanes = tl.arange(0, 64)
    for i in tl.static_range(4):
        if i == 0 or not {stale}:
            a = tl.load(x + (i ^ {swap}) * 64 + lanes)  # load
        b = tl.sqrt(a + {shift})  # root
        tl.store(y + i * 64 + lanes, b * 2)  # store
"""
ASCEND_C = """__global__ __aicore__ void k(__gm__ float* x, __gm__ float* y) {{
    TPipe pipe; TBuf<> ba, bb; pipe.InitBuffer(ba, 256); pipe.InitBuffer(bb, 256);
    LocalTensor<float> a = ba.Get<float>(), b = bb.Get<float>();
    GlobalTensor<float> X, Y; X.SetGlobalBuffer(x); Y.SetGlobalBuffer(y);
    for (int i = 0; i < 4; i++) {{
        if (i == 0 || !{stale}) DataCopy(a, X[(i ^ {swap}) * 64], 64);  // load
        PipeBarrier<PIPE_ALL>();
        Adds(b, a, float({shift}), 64);
        Sqrt(b, b, 64);  // root
        Muls(b, b, 2.0f, 64);
        PipeBarrier<PIPE_ALL>();
        DataCopy(Y[i * 64], b, 64);  // store
    }}
}}"""
X = np.arange(256, dtype=np.float32)
FRONT_ENDS = [PYTHON, TRITON, pytest.param(HEAD + ASCEND_C, marks=needs_compiler)]
each_front_end = pytest.mark.parametrize("source", FRONT_ENDS, ids=["python", "triton", "ascendc"])


def planted(folder, source, stale=0, swap=0, shift=1):
    """The plan, its record, and the place of each marked line."""
    file = folder / ("k.cpp" if source.startswith(HEAD) else "k.py")
    file.write_text(source.format(stale=stale, swap=swap, shift=shift))
    args = {"args": [{"name": "x", "file": X}, {"name": "y", "shape": [256], "dtype": "fp32"}]}
    keys = {"inputs": {"x": X}, "cores": 1} if source is PYTHON else args | ({"grid": [1]} if source is TRITON else {})
    plan = load_plan({"kernel": f"{file}:k", "expect": {"y": 2 * np.sqrt(X + 1)}, **keys})
    lines = {line.split()[-1]: f"{file.name}:{number}" for number, line in enumerate(source.splitlines(), 1) if line}
    return plan, execute(plan), lines


def trail(plan, record, element):
    return watch(plan, record, *parse_element(plan, element))


@each_front_end
def test_a_nan_leads_to_the_line_that_made_it(tmp_path, source):
    _, record, lines = planted(tmp_path, source, shift=-1)
    (mismatch,) = record.diagnostics
    assert mismatch.where[-2:] == (lines["store"], lines["root"]) and "made the NaN" in mismatch.message


def test_a_nan_is_followed_although_a_finite_element_is_wrong_first():
    x = np.float32([4] * 9 + [-1] + [4] * 54)
    keys = {"kernel": "elementwise", "params": {"op": "sqrt"}, "inputs": {"x": x}, "expect": {"z": np.ones(64)}}
    (mismatch,) = npu.run(keys).diagnostics
    assert "The first is z[0]" in mismatch.message and "z[9] is nan." in mismatch.message
    assert "sqrt  made the NaN" in mismatch.message


@each_front_end
def test_a_wrong_index_leads_to_its_load_and_the_element_that_came(tmp_path, source):
    plan, record, lines = planted(tmp_path, source, swap=1)
    (mismatch,) = record.diagnostics
    assert mismatch.where[-1] == lines["store"] and "--watch 'y[0]'" in mismatch.message
    rows = trail(plan, record, "y[16]")
    at = next(number for number, row in enumerate(rows) if row.element == "x[80]")
    assert (rows[0].value, rows[at].value, rows[at - 1].where) == (18, 80, lines["load"])
    assert next(row.value for row in rows if row.where == lines["root"]) == 9


@each_front_end
def test_a_stale_tile_leads_to_the_load_of_an_earlier_pass(tmp_path, source):
    plan, record, lines = planted(tmp_path, source, stale=1)
    rows = trail(plan, record, "y[200]")
    at = next(number for number, row in enumerate(rows) if row.element == "x[8]")
    assert rows[at - 1].where == lines["load"] and "iteration 4 of 4" in rows[0].remark


@npu.kernel
def shuffled(core, x, order, y):
    a, b, total = core.ub.alloc(64, "fp32"), core.ub.alloc(64, "fp32"), core.ub.alloc(8, "fp32")
    at = core.ub.alloc(64, "int32")
    core.copy(a, x)
    core.copy(at, order)
    core.gather(b, a, at)
    core.exp(b, b)
    core.reduce_sum(total[:1], b)
    core.mul(b, b, 1 / core.load(total[0]))
    core.copy(y, b)


@shuffled.tensors
def _():
    return {"x": npu.Input(64, "fp32"), "order": npu.Input(64, "int32"), "y": npu.Output(64, "fp32")}


def softmax_of(x):
    inputs = {"x": x, "order": np.arange(64, dtype=np.int32)[::-1].copy()}
    plan = load_plan({"kernel": shuffled, "cores": 1, "inputs": inputs, "expect": {"y": np.zeros(64)}})
    return plan, execute(plan)


def test_a_trail_passes_gathers_and_registers_and_stops_at_a_reduction():
    rows = trail(*softmax_of(X[:64] / 64), "y[3]")
    assert [(row.element, row.value) for row in rows if not row.op][:2] == [("x[60]", 60 / 64), ("order[3]", 60)]
    assert (rows[-1].op, rows[-1].remark) == ("reduce_sum", "from b[0:64]")


@pytest.mark.parametrize(
    ("value", "causes"),
    [(100, ["mul  made the NaN", "exp  made the infinity"]), (np.nan, ["copy  read the NaN from x[5]"])],
)
def test_a_nan_is_followed_through_a_sum_to_an_overflow_or_an_input(value, causes):
    x = np.zeros(64, np.float32)
    x[63 if value == 100 else 5] = value
    lines = softmax_of(x)[1].diagnostics[0].message.splitlines()[2:-1]
    assert len(lines) == len(causes) and all(cause in line for cause, line in zip(causes, lines, strict=True))


def test_a_stream_and_a_pto_file_lead_to_their_lines_too(tmp_path):
    source = (PROGRAMS / "pto/softmax.pto").read_text().replace("texp ins(%shares", "texp ins(%scores")
    (tmp_path / "k.pto").write_text(source)
    x = np.zeros((64, 200), np.float32)
    x[0, 0] = 200
    args = [{"name": "x", "file": x}, {"name": "y", "shape": [64, 200], "dtype": "fp32"}]
    (fault,) = npu.run({"kernel": str(tmp_path / "k.pto"), "cores": 4, "args": args, "expect": {"y": x}}).diagnostics
    lines = source.splitlines()
    assert [lines[int(at.split(":")[1]) - 1].split()[0] for at in fault.where[-3:]] == [
        f"pto.{op}" for op in ("tstore", "trowexpanddiv", "texp")
    ]
    tensors = {name: {"space": "ub" if name == "t" else "gm", "shape": [256], "dtype": "fp32"} for name in "xyt"}
    ops = [{"op": op, "dst": dst, "src": src} for op, dst, src in (("copy", *"tx"), ("sqrt", *"tt"), ("copy", *"yt"))]
    run = {"tensors": tensors, "streams": {"vector0": ops}, "inputs": {"x": X - 1}, "expect": {"y": X}}
    assert npu.run(run).diagnostics[0].where[-2:] == ("vector0:3", "vector0:2")


def test_the_command_names_a_products_operands_and_refuses_a_bad_element(tmp_path, capsys):
    (tmp_path / "r.yaml").write_text("{kernel: matmul, hardware: textbook, params: {m: 32, n: 32, k: 32}}")
    command = ["run", str(tmp_path / "r.yaml"), "--watch"]
    assert main([*command, "c[3, -1]", "--json"]) == 0
    first, last = json.loads(capsys.readouterr().out)["watch"][0]
    assert (first["element"], last["op"]) == ("c[3, 31]", "mmad") and "[3, 0:16], " in last["remark"]
    assert [main([*command, text]) for text in ("c[32, 0]", "c[3]", "c[:, 1]", "d[0, 0]")] == [2] * 4


@pytest.mark.parametrize("layout", ["row", "col", "nz", "zz", "zn", "nn"])
def test_an_elements_address_is_where_the_machine_stores_it(layout):
    tensor, machine = Tensor("t", "gm", (20, 37), TYPES["int16"], layout), Machine(load_hardware("textbook"))
    machine.store(tensor, np.arange(740).reshape(20, 37))
    for place, number in list(enumerate(machine.bytes_of(tensor).view(np.int16)))[1::7]:
        index = divmod(number, 37) if number > 0 else None
        assert element_at(tensor.view, 16 * place) == index
        assert index is None or bit_of(tensor.view, index) == 16 * place


def test_the_suggested_option_can_be_pasted_into_a_shell():
    step = {"kernel": "elementwise", "params": {"op": "abs"}, "bind": {"x": "x", "z": "y' $HOME"}}
    (mismatch,) = npu.run({"steps": [step], "inputs": {"x": [1.0]}, "expect": {"y' $HOME": [2]}}).diagnostics
    assert shlex.split(mismatch.message.rpartition("run with ")[2].removesuffix(".")) == ["--watch", "y' $HOME[0]"]
