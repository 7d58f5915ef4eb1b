"""Run files: inputs, expectations, limits, and the result."""

import json
import subprocess
import sys

import numpy as np
import pytest

import npusim as npu
from npusim.dtypes import TYPES
from npusim.isa.formats import round_to
from npusim.runner.tensors import random_values, tensor_rng


def relu(**keys):
    return {"kernel": "elementwise", "params": {"op": "relu", "size": 6}, "cores": 1, **keys}


def refusal(source):
    with pytest.raises(npu.InputError) as raised:
        npu.run(source)
    return str(raised.value)


def test_random_inputs_depend_on_the_seed_and_the_name_alone():
    first, again, other = (npu.run(relu(seed=seed)).tensors["x"] for seed in (0, 0, 1))
    binary = npu.run(relu(params={"op": "add", "size": 6})).tensors
    assert first.tolist() == again.tolist() == binary["x"].tolist()
    assert other.tolist() != first.tolist() != binary["y"].tolist()


@pytest.mark.parametrize("size", [1000, 200_000])
@pytest.mark.parametrize("dtype", TYPES.values(), ids=str)
def test_random_values_fit_their_type(dtype, size):
    values = random_values(tensor_rng(0, "x"), (size,), dtype)
    np.testing.assert_array_equal(values, round_to(values, dtype), strict=True)
    assert values.min() < values.max()
    if dtype.is_float and dtype.name != "e8m0":
        assert values.astype(float).std() == pytest.approx(1, abs=0.1)


def test_a_wider_float_is_rounded_to_even_with_a_note():
    x = np.float32([2049, 2051, 1, 1, 1, np.inf])
    result = npu.run(relu(params={"op": "relu", "dtype": "fp16"}, inputs={"x": x}))
    assert result.tensors["x"].tolist() == [2048, 2052, 1, 1, 1, np.inf]
    assert "'x' was rounded to nearest even, from float32 to fp16" in str(result)


def test_bf16_travels_as_float32_and_is_noted_only_if_it_changes():
    keys = relu(params={"op": "relu", "dtype": "bf16"})
    assert npu.run({**keys, "inputs": {"x": np.float32([1.5])}}).notes == []
    assert len(npu.run({**keys, "inputs": {"x": np.float32([1.001])}}).notes) == 1


def test_strided_and_big_endian_arrays_give_the_same_values():
    x = np.arange(24, dtype=np.float32).reshape(4, 6)
    for same in (np.asfortranarray(x), x.astype(">f4"), np.repeat(x, 2, axis=0)[::2], x.tolist()):
        np.testing.assert_array_equal(npu.run({"kernel": "transpose", "inputs": {"x": same}}).tensors["y"], x.T)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("inputs: {x: five.npy}", "run.yaml:3: 'x' must have shape [2, 3], but the values given have shape [5]"),
        ("inputs: {x: ints.npy}", "run.yaml:3: 'x' is fp16, but the values given are int64"),
        ("inputs: {xx: five.npy}", "run.yaml:3: 'xx' is not an input. Did you mean 'x'?"),
        ("inputs: {y: five.npy}", "run.yaml:3: 'y' is not an input"),
        ("inputs: {x: absent.npy}", "run.yaml:3: cannot read"),
        ("inputs: {x: {a: 1}}", "run.yaml:3: 'x' must be the path of a .npy file"),
        ("expect: {z: five.npy}", "run.yaml:3: there is no output 'z'"),
        ("expect: {y: five.npy}", "run.yaml:3: 'y' must have shape [3, 2]"),
        ("coers: 3", "run.yaml:3: unknown key 'coers'. Did you mean 'cores'?"),
        ("cores: 0", "run.yaml:3: cores must be more than 0"),
        ("cores: 49", "run.yaml:3: "),
        ("format_version: 2", "run.yaml:3: format_version"),
        ("args: [1]", "run.yaml:3: 'args' does not go with a Python kernel"),
        ("streams: {}", "run.yaml:1: 'kernel' does not go with 'streams'"),
        ("steps: [{kernel: transpose}]", "run.yaml:1: with 'steps', 'kernel' belongs inside a step"),
    ],
)
def test_mistakes_name_their_line(tmp_path, lines, message):
    np.save(tmp_path / "five.npy", np.zeros(5))
    np.save(tmp_path / "ints.npy", np.zeros((2, 3), np.int64))
    (tmp_path / "run.yaml").write_text(f"kernel: transpose\nparams: {{shape: [2, 3], dtype: fp16}}\n{lines}\n")
    assert message in refusal(tmp_path / "run.yaml")


def test_integers_must_fit():
    keys = {"kernel": "dequantize", "params": {"bits": 4}, "inputs": {"q": np.int8([7, 8])}}
    assert "'q' is int4, which cannot hold 8, given for q[1]" in refusal(keys)


@pytest.mark.parametrize("values", ["[1000, -2]", "[1e3, -2]", "['1000', '-2.0']", "[1000.0, -2.0]"])
def test_a_list_holds_floats_however_they_are_spelt(tmp_path, values):
    relu = "kernel: elementwise\nparams: {op: relu, dtype: fp16}"
    (tmp_path / "run.yaml").write_text(f"{relu}\ninputs: {{x: {values}}}")
    result = npu.run(tmp_path / "run.yaml")
    assert (result.tensors["z"].tolist(), result.notes) == ([1000, 0], [])


def test_a_list_is_said_to_be_rounded_when_it_is():
    result = npu.run({"kernel": "elementwise", "params": {"op": "relu", "dtype": "fp16"}, "inputs": {"x": [2049]}})
    assert result.tensors["z"].tolist() == [2048] and "rounded to nearest even" in result.notes[0]


def test_each_kernel_file_imports_its_own_neighbours(tmp_path):
    for count in (1, 2):
        folder = tmp_path / str(count)
        folder.mkdir()
        (folder / "settings.py").write_text(f"COUNT = {count}")
        body = "def k(core):\n    for _ in range(settings.COUNT):\n        core.barrier()"
        (folder / "k.py").write_text(f"import npusim as npu, settings\n@npu.kernel(sync='manual')\n{body}")
        tensors = {"x": {"shape": 4, "dtype": "fp16", "init": "zeros"}}
        assert npu.run({"kernel": f"{folder / 'k.py'}:k", "cores": 1, "tensors": tensors}).instructions == count


def test_nothing_to_run():
    assert "nothing to run" in refusal({"hardware": "textbook"})
    assert "Did you mean 'transpose'?" in refusal({"kernel": "transpoze"})


def test_expect_replaces_the_reference():
    x = np.float16([1, -1, 2, -2, 3, -3])
    right, off = np.maximum(x, 0), np.maximum(x, 0) + 0.25
    assert npu.run(relu(inputs={"x": x}, expect={"z": right})).check.passed
    assert npu.run(relu(inputs={"x": x}, expect={"z": off})).check.passed is False
    lenient = npu.run(relu(inputs={"x": x}, expect={"z": {"file": off, "atol": 0.25}})).check
    assert (lenient.passed, lenient.max_abs_error) == (True, 0.25)


def test_too_much_memory_is_refused_with_the_estimate():
    message = refusal({"kernel": "transpose", "params": {"shape": [100_000, 100_000]}})
    assert "needs about" in message
    assert "--timing-only" in message
    assert "the limit is 1 MB" in refusal(relu(limits={"memory": "1MB"}))


def test_a_program_too_large_for_memory_is_refused_after_its_first_core():
    keys = {"kernel": "elementwise", "params": {"size": 2**24, "tile": 256}, "limits": {"memory": "128MB"}}
    stages = []
    with pytest.raises(npu.InputError, match="needs about"):
        npu.run(keys, timing_only=True, progress=lambda *call: stages.append(call))
    assert stages == [("tracing", 0, 48)]


def test_too_many_instructions_are_refused():
    keys = relu(params={"op": "relu", "size": 10**6, "tile": 16}, limits={"instructions": 1000})
    assert "limits.instructions" in refusal(keys)


def test_timing_only_gives_the_same_cycles():
    keys = {"kernel": "quantize_transpose", "params": {"shape": [300, 200]}}
    full, quick = npu.run(keys), npu.run(keys, timing_only=True)
    assert (quick.cycles, quick.pipes) == (full.cycles, full.pipes)
    assert quick.check is None
    assert not quick.tensors


def test_a_warm_l2_is_quicker():
    keys = {"kernel": "elementwise", "params": {"size": 2**22}}
    cold, warm = (npu.run({**keys, "l2": l2}, timing_only=True).cycles for l2 in ("cold", "warm"))
    assert warm < cold


def test_the_result_is_strict_json_whose_pipes_add_up():
    result = npu.run(
        {"kernel": "quantize", "params": {"shape": [333, 555]}, "cores": 7, "expect": {"absmax": [np.inf]}}
    )
    data = json.loads(json.dumps(result.to_dict(), allow_nan=False))
    assert data["check"] == {"passed": False, "max_abs_error": None}
    assert data["diagnostics"][0]["kind"] == "mismatch"
    assert data["time_us"] == data["cycles"] / 1800
    assert {sum(pipe.values()) for pipe in data["pipes"].values()} == {data["cycles"]}
    assert data["pipeline_efficiency"] == max(pipe["busy"] for pipe in data["pipes"].values()) / data["cycles"]


def test_the_summary_of_a_run_worked_by_hand():
    # 8,192 bytes in at 64 a cycle, 4,096 fp16 at 512 a cycle, and 8,192 bytes out.
    result = npu.run(relu(hardware="textbook", params={"op": "relu", "size": 4096, "tile": 4096, "stages": 1}))
    assert result.cycles == 128 + 8 + 128
    assert result.pipes["core.v"].busy == 8
    assert result.rates["vector"].achieved == pytest.approx(4096 / 264)
    assert result.rates["vector"].peak == pytest.approx(32 * 512)
    assert result.rates["gm"].achieved == pytest.approx(16384 / 264)
    lines = [" ".join(line.split()) for line in str(result).splitlines()]
    assert {"cycles 264", "time 0.264 µs at 1000 MHz", "check passed, exact"} <= set(lines)
    assert "UB 16,384 bytes of 262,144 6.2%" in lines
    assert lines[-1] == "note: textbook has not been compared with measurements of a real chip"


def test_progress_counts_up_to_the_total():
    calls = []
    result = npu.run(relu(params={"size": 10**5, "tile": 64}), progress=lambda *call: calls.append(call))
    last = {stage: (done, total) for stage, done, total in calls}
    assert last == {"tracing": (1, 1), **dict.fromkeys(["timing", "values"], (result.instructions,) * 2)}


def test_saved_names_stay_in_the_folder(tmp_path):
    tensors = {name: {"shape": 4, "dtype": "fp16", "init": "zeros"} for name in ("../escape", "x", "X")}
    result = npu.run({"kernel": npu.kernel(lambda core: None), "tensors": tensors})
    result.save(tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    assert len({path.name.lower() for path in (tmp_path / "out").glob("*.npy")}) == 3
    assert np.load(tmp_path / "out" / "x.npy").tolist() == [0] * 4
    assert json.loads((tmp_path / "out" / "result.json").read_text()) == result.to_dict()


def test_a_matmul_imports_nothing_that_only_other_kernels_use():
    unused = {"isa.reduce", "isa.shuffle", "isa.sort", "checks.garbage", "values.rounding", "kernels.matmul.thin"}
    code = "import sys, npusim; npusim.run({'kernel': 'matmul', 'params': dict(m=16, n=16, k=16)}); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.split()
    assert "npusim.isa.cube" in loaded and not {*unused, "difflib"} & {name.removeprefix("npusim.") for name in loaded}


def test_importing_the_package_imports_nothing_heavy():
    code = "import sys, npusim.cli; print({'numpy', 'pydantic', 'yaml'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"
    assert all(getattr(npu, name) is not None for name in npu.__all__)
