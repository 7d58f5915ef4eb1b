"""A dump runs to the same cycles, and the same values, as the run that it came from."""

import numpy as np
import pytest

import npusim
from npusim.cli import main
from npusim.cli.copy import examples
from npusim.errors import ProgramError
from npusim.files.documents import load_yaml, parse_value
from npusim.frontends.streams.dump import flow
from npusim.hardware import load_hardware
from npusim.hardware.loading import as_spec
from npusim.runner import load_plan
from tests.support.examples import SMALL as SMALL_EXAMPLES

SMALL = {name: path for name, path in examples().items() if f"{name}.yaml" in SMALL_EXAMPLES}
KERNEL = """
import npusim as npu

@npu.kernel
def scaled(core, x, r0):
    print("tracing")
    x_copy = core.ub.alloc(64, "fp32", name="x")
    with core.region("load: x"):
        core.copy(x_copy, x)
    core.mul(x_copy, x_copy, core.load(x_copy[3]) * 1e-7 + 2)
    core.max(x_copy, x_copy, float("-inf"))
    core.copy(r0, x_copy)

@scaled.tensors
def _():
    return {"x": npu.Input(64, "fp32"), "r0": npu.Output(64, "fp32")}
"""


@pytest.fixture
def dump(tmp_path, capsys):
    def dump(path, *options):
        assert main(["dump", str(path), *options]) == 0
        (tmp_path / "elsewhere").mkdir(exist_ok=True)
        (tmp_path / "elsewhere" / "dump.yaml").write_text(capsys.readouterr().out, encoding="utf-8")
        return tmp_path / "elsewhere" / "dump.yaml"

    return dump


def timing(path, overrides=None):
    result = npusim.run(path, timing_only=True, overrides=overrides)
    return result.cycles, result.instructions, result.pipes, result.buffers


def test_a_dump_with_a_compilers_routines_says_that_it_cannot_run(dump):
    dumped = dump(SMALL["triton/softmax"])
    assert "# To read only" in dumped.read_text(encoding="utf-8")
    with pytest.raises(npusim.InputError, match="routine"):
        timing(dumped)


@pytest.mark.parametrize("name", [name for name in SMALL if name != "triton/softmax"])
def test_every_example_runs_the_same_from_its_dump(dump, name):
    # Fewer tiles of C keep a matmul's dump short, and leave its K loop as it is.
    params = load_yaml(SMALL[name]).data.get("params", {})
    smaller = {f"params.{key}": 300 for key in "mn" if params.get(key, 0) > 300}
    dumped = dump(SMALL[name], *(f"--set={key}={value}" for key, value in smaller.items()))
    assert timing(dumped) == timing(SMALL[name], smaller)


def findings(path):
    try:
        diagnostics = npusim.run(path).diagnostics
    except ProgramError as fault:
        diagnostics = fault.diagnostics
    return {(found.kind, found.severity) for found in diagnostics if found.kind != "mismatch"}


@pytest.mark.parametrize("name", ["race", "race_between_cores", "deadlock", "left_set", "overlap", "uninitialised"])
def test_a_fault_is_still_there_in_the_dump(dump, name):
    path = examples()[f"faults/{name}"]
    assert findings(dump(path)) == findings(path) != set()


def test_hardware_changes_and_a_warm_cache_are_kept(dump):
    changes = {"hardware.memory.hbm_gbps": 300, "hardware.paths.gm_to_l0a": None, "l2": "warm", "cores": 2}
    dumped = dump(SMALL["elementwise"], *(f"--set={key}={flow(value)}" for key, value in changes.items()))
    assert load_plan(dumped).hardware == load_plan(SMALL["elementwise"], changes).hardware
    assert timing(dumped) == timing(SMALL["elementwise"], changes) != timing(SMALL["elementwise"], {"cores": 2})


def test_registers_regions_prints_clashing_names_and_input_files_survive(dump, tmp_path):
    x = np.arange(64, dtype=np.float32)
    np.save(tmp_path / "x 值.npy", x)
    (tmp_path / "scaled.py").write_text(KERNEL)
    (tmp_path / "run.yaml").write_text("kernel: scaled.py:scaled\ncores: 1\ninputs: {x: x 值.npy}\n", encoding="utf-8")
    dumped = dump(tmp_path / "run.yaml")
    assert load_yaml(dumped).data["streams"]["vector0"][0] == {
        "op": "copy",
        "dst": "x_",
        "src": "x",
        "region": "load: x",
    }
    result = npusim.run(dumped)
    np.testing.assert_array_equal(result.tensors["r0"], x * (x[3] * np.float32(1e-7) + np.float32(2)))
    assert (result.diagnostics, timing(dumped)) == ([], timing(tmp_path / "run.yaml"))


@pytest.mark.parametrize("chip", ["ascend910b2", "ascend950pr", "ascend910"])
def test_a_kernel_with_a_workspace_gives_the_same_values_and_no_new_findings(dump, tmp_path, chip):
    (tmp_path / "run.yaml").write_text(
        f"hardware: {chip}\nkernel: matmul\nparams: {{m: 70, n: 50, k: 200, split_k: 2}}"
    )
    original, again = npusim.run(tmp_path / "run.yaml"), npusim.run(dump(tmp_path / "run.yaml"))
    assert (again.cycles, again.failed) == (original.cycles, False)
    np.testing.assert_array_equal(again.tensors["c"], original.tensors["c"])


def test_a_chain_dumps_as_steps_with_the_same_values(dump, tmp_path):
    (tmp_path / "chain.yaml").write_text(
        "seed: 3\nsteps:\n"
        "  - {kernel: quantize, params: {shape: [17, 33]}, bind: {q: q, absmax: absmax}}\n"
        "  - {kernel: dequantize, params: {shape: [17, 33]}, bind: {q: q, absmax: absmax, x: back}}\n"
    )
    original, again = npusim.run(tmp_path / "chain.yaml"), npusim.run(dump(tmp_path / "chain.yaml"))
    assert [(step.name, step.cycles) for step in again.steps] == [(step.name, step.cycles) for step in original.steps]
    np.testing.assert_array_equal(again.tensors["back"], original.tensors["back"])


@pytest.mark.parametrize(("tolerance", "status"), [("", 1), (", atol: 2", 0)])
def test_expectations_are_kept_and_paths_are_relative(dump, tmp_path, tolerance, status):
    np.save(tmp_path / "x.npy", np.ones(64, np.float32))
    np.save(tmp_path / "z.npy", np.zeros(64, np.float32))
    run, out = tmp_path / "run.yaml", tmp_path / "elsewhere" / "d.yaml"
    run.write_text(
        f"kernel: elementwise\nparams: {{op: relu}}\ninputs: {{x: {tmp_path / 'x.npy'}}}\n"
        f"expect: {{z: {{file: z.npy{tolerance}}}}}"
    )
    printed = dump(run)
    assert main(["dump", str(run), "--out", str(out)]) == 0
    assert load_yaml(out).data["inputs"] == {"x": "../x.npy"}
    for path in (printed, out):
        assert str(tmp_path) not in path.read_text()
        assert main(["run", str(path)]) == status


def test_a_chip_is_written_as_its_nearest_preset():
    chip = load_hardware({"base": "ascend950dt", "name": "mine", "vector.banks": None})
    assert as_spec(load_hardware("ascend910c")) == "ascend910c"
    assert as_spec(chip) == {"base": "ascend950dt", "name": "mine", "vector.banks": None}


def test_flow_is_read_back_exactly():
    values = [
        "no",
        "null",
        "1e3",
        "a: b",
        "",
        'q"\\',
        "\0\u2028",
        "输入",
        1e-7,
        -0.0,
        1e30,
        float("inf"),
        2,
        True,
        None,
    ]
    assert repr(parse_value(flow(values))) == repr(values)


SCALES_ONE_ROW = """
import npusim as npu

@npu.kernel
def rows(core, x, y):
    tile, state = core.ub.alloc(64, "fp32"), {}

    def move(dst, src):
        core.copy(tile, src)
        if state["row"] == 11:
            core.mul(tile, tile, 2.0)
        core.copy(dst, tile)

    for state["row"] in range(24):
        core.repeat(move, y[state["row"]], x[state["row"]])

rows.tensors(lambda: {"x": npu.Input((24, 64), "fp32"), "y": npu.Output((24, 64), "fp32")})
"""


def test_a_repeat_that_differs_is_not_dumped_as_the_others(tmp_path, capsys):
    (tmp_path / "rows.py").write_text(SCALES_ONE_ROW)
    (run := tmp_path / "rows.yaml").write_text("{kernel: 'rows.py:rows', cores: 1}")
    assert main(["dump", str(run)]) == 2
    assert "move did something else" in capsys.readouterr().err
