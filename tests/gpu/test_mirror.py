"""The mirror against the simulator."""

import json
import subprocess
import sys

import numpy as np
import pytest
import yaml

from npusim import gpu
from npusim.cli import main
from npusim.gpu.mirror import mirror
from npusim.runner import load_plan
from tests.support.mirror import DEVICE, numpy_codes


def both(kernel, inputs=None, **params):
    found = mirror(load_plan({"kernel": kernel, "cores": 3, "params": params, "inputs": inputs}))
    assert not found.diagnostics and found.outputs and all(output.passed for output in found.outputs.values())
    return found


def identical(found):
    return all(output.identical for output in found.outputs.values())


@pytest.mark.usefixtures("guard_bytes")
@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize(("shape", "dtype"), [([17, 33], "fp32"), ([1, 130], "fp16"), ([65, 7], "bf16")])
@pytest.mark.parametrize("kernel", ["quantize", "quantize_transpose", "dequantize"])
def test_quantizers_agree_bit_for_bit(kernel, shape, dtype, bits):
    assert identical(both(kernel, shape=shape, dtype=dtype, bits=bits))


EDGES = {
    "ties": np.r_[127, np.arange(-29, 30) + 0.5],
    "near ties": np.r_[3.1, (np.arange(-29, 30) + 0.5) * 3.1 / 127],
    "zeros": np.zeros(60),
    "a zero row": np.r_[np.zeros(10), np.arange(50)],
    "subnormal": np.full(60, 1e-39),
    "huge": np.linspace(-3e38, 3e38, 60),
    "infinity": np.r_[np.arange(59), -np.inf],
    "nan": np.r_[np.inf, np.arange(58), np.nan],
}


@pytest.mark.parametrize("edge", EDGES)
@pytest.mark.parametrize("kernel", ["quantize", "quantize_transpose"])
def test_scenario_17_the_simulator_numpy_and_the_mirror_treat_edges_alike(kernel, edge):
    x = EDGES[edge].astype(np.float32).reshape(6, 10)
    found = both(kernel, {"x": x})
    codes, absmax = numpy_codes(x if kernel == "quantize" else x.T, 8)
    assert identical(found)
    np.testing.assert_array_equal(found.result.tensors["q"], codes)
    np.testing.assert_array_equal(found.result.tensors["absmax"], [absmax])
    assert identical(both("dequantize", {"q": codes, "absmax": np.array([absmax])}, dtype="fp32"))


def test_scenario_20_strided_inputs():
    x = np.random.default_rng(0).standard_normal((12, 9)).astype(np.float16)
    for view in (x.T, x[::2], x[::-1]):
        found = both("quantize", {"x": view})
        assert identical(found)
        np.testing.assert_array_equal(found.result.tensors["q"], numpy_codes(view, 8)[0])


@pytest.mark.parametrize("dtype", ["int8", "bf16", "fp32"])
def test_transpose(dtype):
    assert identical(both("transpose", shape=[17, 33], dtype=dtype))


@pytest.mark.parametrize("dtype", ["fp16", "bf16", "fp32", "int8"])
@pytest.mark.parametrize("options", [{}, {"bias": True, "layout_a": "nz", "layout_b": "col"}])
def test_matmul(dtype, options):
    found = both("matmul", m=33, n=50, k=77, dtype=dtype, **options)
    assert dtype != "int8" or identical(found)


@pytest.mark.parametrize("scaling", ["per_tensor", "per_token"])
def test_quant_matmul(scaling):
    assert identical(both("quant_matmul", m=33, n=50, k=77, scaling=scaling))


@pytest.fixture
def command(tmp_path, capsys):
    def run(*words, **keys):
        (tmp_path / "run.yaml").write_text(yaml.safe_dump(keys))
        return main(["mirror", str(tmp_path / "run.yaml"), *words]), "".join(capsys.readouterr())

    return run


def test_the_command_chooses_the_interpreter_by_itself(tmp_path, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    (tmp_path / "run.yaml").write_text("kernel: matmul\nparams: {m: 40, n: 50, k: 60, dtype: int8}\n")
    words = [sys.executable, "-m", "npusim", "mirror", tmp_path / "run.yaml"]
    process = subprocess.run(words, capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "") and "c: identical on both" in process.stdout
    assert ("timed nothing" in process.stdout) == (DEVICE == "cpu")


def test_one_wrong_code_is_a_mismatch(command, monkeypatch):
    def off_by_one(x, bits, real=gpu.quantize_global):
        q, absmax = real(x, bits)
        q[2, 3] ^= 1
        return q, absmax

    monkeypatch.setattr(gpu, "quantize_global", off_by_one)
    status, text = command(kernel="quantize", params={"shape": [8, 8]})
    assert status == 1 and "q: DIFFERENT" in text and "q[2, 3]" in text


def test_shares_of_peak_by_hand(command, monkeypatch):
    monkeypatch.setattr("npusim.gpu.twins.device_name", lambda: "a card")
    monkeypatch.setattr("npusim.gpu.twins.microseconds", lambda work: 2.0)
    monkeypatch.setattr("npusim.gpu.twins.PEAK_MATMUL_SIDE", 128)
    keys = {"hardware": "textbook", "kernel": "matmul", "params": {"m": 64, "n": 64, "k": 64}}
    answer = json.loads(command("--json", **keys)[1])
    assert answer["npu"]["peak"] == 262.144  # 32 cores, each 2 × 16³ operations a nanosecond
    assert answer["npu"]["rate"] == pytest.approx(2 * 64**3 / answer["npu"]["cycles"] / 1000)
    assert answer["gpu"] == {"device": "a card", "time_us": 2, "rate": 0.262144, "peak": 2.097152}
    assert "12.5%" in command(**keys)[1]


@pytest.mark.parametrize(
    ("kernel", "params", "message"),
    [
        ("elementwise", {"op": "add", "size": 64}, "run.yaml:1: 'elementwise' has no mirror"),
        ("matmul", {"m": 16, "n": 16, "k": 16, "relu": True}, "run.yaml:6: the mirror of matmul takes relu"),
        ("quant_matmul", {"m": 16, "n": 16, "k": 256, "scaling": "per_group"}, "per_token, not per_group"),
    ],
)
def test_what_has_no_mirror_is_refused_by_line(kernel, params, message, command):
    status, text = command(kernel=kernel, params=params)
    assert status == 2 and message in text


def test_without_torch_the_command_says_what_to_install(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    gpu.require.cache_clear()
    status, text = command(kernel="transpose", params={"shape": [8, 8]})
    assert status == 2 and "pip install '.[gpu]'" in text


def test_a_card_that_truncates_its_sums_still_agrees(monkeypatch):
    from npusim.gpu.mirror import mirror
    from npusim.runner import load_plan

    a, b = np.random.default_rng(0).uniform(0, 1, (2, 4, 65536)).astype(np.float16)
    total = np.zeros((4, 4), np.float32)
    for start in range(0, a.shape[1], 16):
        exact = total + a[:, start : start + 16].astype(float) @ b.T[start : start + 16]
        total = np.where(np.float32(exact) > exact, np.nextafter(np.float32(exact), 0), np.float32(exact))
    monkeypatch.setattr("npusim.gpu.twins.Twin.outputs", lambda twin: {"c": total})
    plan = load_plan({"kernel": "matmul", "params": {"out_dtype": "fp32"}, "inputs": {"a": a, "b": b.T}})
    assert mirror(plan).outputs["c"].passed


def test_fp8_matmuls_agree():
    inputs = {"a": np.float32([[448, 2**-9, -1.5]]), "b": np.float32([[2**-16], [57344], [3]])}
    params = {"dtype": "fp8_e4m3", "dtype_b": "fp8_e5m2"}
    found = mirror(load_plan({"hardware": "ascend950pr", "kernel": "matmul", "params": params, "inputs": inputs}))
    assert identical(found) and found.result.tensors["c"].item() == 448 / 2**16 + 112 - 4.5
