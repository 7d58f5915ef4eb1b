"""Run files, scripts, advice and tuning."""

import json
import subprocess
import sys

import numpy as np
import pytest

import npusim
from npusim.cli import main
from tests.support.examples import PROGRAMS

EXAMPLES = PROGRAMS / "triton"
OPS = """
import a_package_that_needs_a_card
import torch
from vllm.triton_utils import tl, triton

from .helpers import *
from project.settings import OFFSET

CONFIGS = []
for block in (4, 8):
    CONFIGS.append(triton.Config({"BLOCK": block}))
CORES = triton.runtime.driver.active.utils.get_device_properties(torch.npu.current_device())["num_aicore"]
x = torch.rand(8, device="npu")


@triton.autotune(CONFIGS, key=[])
@triton.jit(do_not_specialize=["n"])
def kernel(x, keep, n, out, BLOCK: tl.constexpr, KIND: tl.constexpr):
    lanes = tl.arange(0, BLOCK)
    value = doubled(tl.load(x + lanes, lanes < n)) + OFFSET + CORES
    tl.store(out + lanes, tl.where(~tl.load(keep + lanes, lanes < n), 0, value).to(KIND), lanes < n)


raise SystemExit("host code ran")
"""


@pytest.fixture
def project(tmp_path):
    """A package whose kernel lies among host code. It gives the keys of a run."""
    (folder := tmp_path / "project").mkdir()
    (folder / "__init__.py").write_text("import another_missing_package")
    (folder / "settings.py").write_text("import triton.language as tl\nOFFSET = tl.constexpr(2**40)")
    (folder / "helpers.py").write_text("import triton\n@triton.jit\ndef doubled(x):\n    return 2 * x")
    (folder / "ops.py").write_text(OPS)
    np.save(tmp_path / "x.npy", np.int64([1, 2, 3]))
    np.save(tmp_path / "keep.npy", np.array([True, False, True]))
    tensors = [{"name": name, "file": str(tmp_path / f"{name}.npy")} for name in ("x", "keep")]
    params = {"out": {"name": "out", "shape": [3], "dtype": "int64"}, "KIND": "tl.int64", "num_warps": 4}
    return {"kernel": f"{folder}/ops.py:kernel", "grid": [1], "args": [*tensors, 3], "params": params}


def test_only_what_the_kernel_needs_is_run_and_neither_torch_nor_triton_is_imported(project):
    code = "import npusim, sys; print(npusim.run(eval(sys.argv[1])).tensors['out'].tolist(), 'torch' in sys.modules)"
    printed = subprocess.run([sys.executable, "-c", code, repr(project)], capture_output=True, text=True)
    assert printed.stdout == f"{[2**40 + 26, 0, 2**40 + 30]} False\n", printed.stderr


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("grid", [300, 300], "from 1 to 65,535 programs"),
        ("grid", [1, 1, 1, 1], "one to three whole numbers"),
        ("grid", ["cdiv(m, 2)"], "name 'm' is not defined"),
        ("args", [], "needs a value for x, keep, n"),
        ("params.BLOK", 4, "Did you mean 'BLOCK'"),
        ("params.n", 4, "both by position and by name"),
        ("params.out", {"name": "out"}, "needs a 'file', or a 'shape' and a 'dtype'"),
        ("cores", 4, "'cores' does not go with a Triton kernel"),
        ("kernel", f"{EXAMPLES}/add.py:ad", "Did you mean 'add'"),
    ],
)
def test_a_bad_run_file_is_told_why(project, key, value, words):
    with pytest.raises(npusim.InputError, match=words):
        npusim.run(project, overrides={key: value})


@pytest.mark.parametrize("kernel", ["add.py:add", "add.py"])
def test_a_triton_kernel_without_a_grid_is_told_so(kernel):
    with pytest.raises(npusim.InputError, match="add is a Triton kernel, so it needs a 'grid'"):
        npusim.run({"kernel": f"{EXAMPLES}/{kernel}", "params": {"BLOCK": 4}})


def test_the_examples_give_the_right_values():
    tensors = npusim.run(EXAMPLES / "dense_relu.yaml").tensors
    product = tensors["x"].astype(np.float32) @ tensors["w"].astype(np.float32)
    np.testing.assert_allclose(tensors["out"], np.maximum(product, 0), rtol=2e-3, atol=1e-3)


def test_a_step_reads_indices_that_the_last_one_wrote(tmp_path):
    source = "import triton, triton.language as tl\n@triton.jit\ndef take(x, at, out):\n    i = tl.arange(0, 4)\n"
    (tmp_path / "k.py").write_text(source + "    tl.store(out + i, tl.load(x + tl.load(at + i)))")
    step = {"kernel": f"{tmp_path}/k.py", "grid": 1}
    blank = {"shape": [4], "dtype": "int32"}
    first = step | {
        "args": [{"name": "x", "file": [3, 0, 1, 2]}, {"name": "at", "file": [1, 2, 3, 0]}, {"name": "y", **blank}]
    }
    second = step | {"args": [{"name": "x", "file": [5, 6, 7, 8]}, {"name": "at"}, {"name": "z", **blank}]}
    result = npusim.run({"steps": [first | {"bind": {"y": "y"}}, second | {"bind": {"at": "y", "z": "z"}}]})
    assert result.tensors["z"].tolist() == [5, 6, 7, 8]
    with pytest.raises(npusim.InputError, match="'at' holds indices or counts, so it needs values"):
        npusim.run(first, overrides={"args.1": {"name": "at", **blank}})


def test_advice_is_in_tritons_words_and_keeps_the_values(tmp_path):
    source = (
        (EXAMPLES / "add.py")
        .read_text()
        .replace("tl.store(out + lanes, total,", "tl.store(out + lanes, tl.where(lanes > 9, total, 0),")
    )
    (tmp_path / "k.py").write_text(source)
    tensors = [{"name": name, "shape": [30000], "dtype": "fp32"} for name in ("x", "y", "out")]
    keys = {
        "kernel": f"{tmp_path}/k.py:add",
        "grid": [118],
        "args": [*tensors, 30000, 256],
        "hardware": {"base": "ascend910b2", "cube_cores": 4},
    }
    advice = {each.topic: each.change for each in npusim.explain(keys).advice}
    assert advice.keys() == {"block size", "grid", "scalar loop"}
    assert "launch 8 programs in place of 118" in advice["grid"]
    assert "compare as floats at k.py:12" in advice["scalar loop"]


def test_tune_searches_the_autotune_list():
    tensors = [{"name": name, "shape": [768, 100], "dtype": "fp32"} for name in ("x", "out")]
    keys = {"kernel": f"{EXAMPLES}/softmax.py:softmax", "grid": [48], "args": [*tensors, 768, 100]}
    cycles = {rows: npusim.run(keys | {"params": {"ROWS": rows}}, timing_only=True).cycles for rows in (1, 4, 16, 64)}
    assert npusim.tune(keys, workers=1).chosen == [{"ROWS": min(cycles, key=cycles.get)}]


def test_dump_lists_a_kernel_with_dot(capsys):
    assert main(["dump", str(EXAMPLES / "dense_relu.yaml")]) == 0
    assert "op: mmad" in capsys.readouterr().out


SCRIPT = """
import sys, torch, torch_npu, triton, triton.language as tl

@triton.jit
def scale(addresses, SIZE: tl.constexpr):
    target = tl.load(addresses + tl.program_id(0)).to(tl.pointer_type(tl.bfloat16)) + tl.arange(0, SIZE)
    tl.store(target, tl.load(target) * 2)

on_host = torch.arange(8, dtype=torch.bfloat16)
a, b = on_host.npu(), torch.ones(8, dtype=torch.bfloat16, device=torch.device("npu", 0))
assert a.device.type == "npu" and b.is_npu and not on_host.is_npu
scale[lambda meta: (2,)](torch.tensor([a.data_ptr(), b.data_ptr()], device=a.device), SIZE=int(sys.argv[1]))
assert torch.equal(a.cpu(), 2 * on_host) and b.sum() == 16
"""


@pytest.mark.parametrize(("size", "status", "kinds"), [(8, 0, set()), (9, 1, {"bounds"}), (4, 1, {"mismatch"})])
def test_a_script_runs_on_torch_tensors_and_leaves_torch_as_it_was(size, status, kinds, tmp_path, capsys):
    torch = pytest.importorskip("torch")
    (tmp_path / "script.py").write_text(SCRIPT)
    assert main(["triton", str(tmp_path / "script.py"), str(size), "--json"]) == status
    reply = json.loads(capsys.readouterr().out)
    assert (len(reply["launches"]), {each["kind"] for each in reply["diagnostics"]}) == (1, kinds)
    assert not hasattr(torch, "npu")
    assert "torch_npu" not in sys.modules


@pytest.mark.parametrize("slip", [0, 1e-4])
def test_default_tolerances_follow_routines_too(slip):
    x = np.random.default_rng(0).standard_normal((12, 100)).astype(np.float32)
    powers = np.exp(x.astype(float))
    args = [{"name": "x", "file": x}, {"name": "out", "shape": x.shape, "dtype": "fp32"}, *x.shape]
    keys = {"kernel": f"{EXAMPLES}/softmax.py", "grid": 2, "args": args, "params": {"ROWS": 4}}
    result = npusim.run(keys | {"expect": {"out": powers / powers.sum(1, keepdims=True) * (1 + slip)}})
    assert result.check.passed == (not slip)


def test_an_overflow_is_no_error_while_autotune_has_another_configuration():
    tensors = [{"name": name, "shape": [1, 65536], "dtype": "fp32"} for name in ("x", "out")]
    keys = {"kernel": f"{EXAMPLES}/softmax.py", "grid": 1, "args": [*tensors, 1, 65536]}
    for params, severity in (({}, "warning"), ({"ROWS": 1}, "error")):
        (found,) = npusim.run(keys | {"params": params}, timing_only=True).diagnostics
        assert (found.kind, found.severity) == ("capacity", severity)


@pytest.mark.parametrize("first", ["i < 4", "(i < 4) & (i != 2)"])
def test_a_store_that_selects_does_not_read_an_unwritten_output(first, tmp_path):
    masks = (first, "i == 2", "(i > 3) & (i % 2 == 0)", "(i > 3) & (i % 2 == 1)")
    stores = "".join(f"    tl.store(out + i, i, {mask})\n" for mask in masks)
    head = "import triton, triton.language as tl\n@triton.jit\ndef fill(out):\n    i = tl.arange(0, 8)\n"
    (tmp_path / "k.py").write_text(head + stores)
    result = npusim.run(
        {"kernel": f"{tmp_path}/k.py", "grid": 1, "args": [{"name": "out", "shape": 8, "dtype": "int32"}]}
    )
    assert (result.diagnostics, result.tensors["out"].tolist()) == ([], list(range(8)))


UNCLEARED = """
import torch, triton, triton.language as tl

@triton.jit
def total(out, first, ATOMIC: tl.constexpr):
    lanes = tl.arange(0, 8)
    if first:
        tl.store(first + lanes, 0, lanes < 7)
    elif ATOMIC:
        tl.atomic_add(out + lanes, 1)
    else:
        tl.store(out + lanes, tl.load(out + lanes) + 1)

out = torch.empty(8, dtype=torch.{}, device="npu")
total[(1,)](out, out, False)
total[(1,)](out, None, {})
assert out[:7].tolist() == [1] * 7
"""


@pytest.mark.parametrize(("dtype", "atomic"), [("float32", True), ("bfloat16", False), ("int64", False)])
def test_what_torch_empty_leaves_unwritten(dtype, atomic, tmp_path, capsys):
    pytest.importorskip("torch")
    (tmp_path / "script.py").write_text(UNCLEARED.format(dtype, atomic))
    assert main(["triton", str(tmp_path / "script.py"), "--json"]) == atomic
    [found] = json.loads(capsys.readouterr().out)["diagnostics"]
    assert (found["kind"], found["where"]) == ("uninitialised", [f"script.py:{10 if atomic else 12}"])


LIBRARY = """
import importlib.util, torch, triton
assert importlib.util.find_spec("torch_npu")
tl = importlib.import_module("triton.language")

class Tuner(triton.runtime.Autotuner):
    def run(self, *args, **named):
        raise AssertionError("this would time every configuration")

@triton.jit
def double(x, N: tl.constexpr, out):
    tl.store(out + tl.arange(0, N), 2 * tl.load(x + tl.arange(0, N)))
assert double.src.startswith("def double") and double.params[1].is_constexpr
double = Tuner(double, double.arg_names, [triton.Config({"N": 8})], [])

class Twice(torch.autograd.Function):
    forward = staticmethod(lambda context, x: 2 * x)
    @staticmethod
    def backward(context, slope):
        out = torch.empty(8, device="npu")
        compiled = double[(1,)](triton.reinterpret(slope.contiguous(), tl.float32), out=out)
        compiled[(1,)](out, out)
        return out

layer = torch.nn.LayerNorm(8).to("npu")
assert layer.weight.device.type == "npu" and not layer.weight.is_cuda
with torch.autocast("npu", enabled=False):
    Twice.apply(layer.weight).sum().backward()
assert layer.weight.grad.tolist() == [4] * 8
"""


def test_what_libraries_do_around_their_kernels(tmp_path):
    pytest.importorskip("torch")
    (tmp_path / "library.py").write_text(LIBRARY)
    assert main(["triton", str(tmp_path / "library.py")]) == 0


@pytest.mark.parametrize(("helper", "is_bare"), [("N = Sizes().n", False), ("import a_card_driver as N", True)])
def test_a_kernel_whose_decorators_come_from_its_package(helper, is_bare, tmp_path):
    sizes = "from dataclasses import dataclass\n@dataclass\nclass Sizes:\n    n: int = 8\n"
    (tmp_path / "helpers.py").write_text(sizes + helper)
    head = "\x0c\nimport triton, triton.language as tl\nfrom helpers import N\n@triton.heuristics({'B': lambda _: N})\n"
    body = "@triton.jit\ndef fill(out, B: tl.constexpr):\n    tl.store(out + tl.arange(0, B), B)\n"
    (tmp_path / "k.py").write_text(head + body)
    keys = {"kernel": f"{tmp_path}/k.py", "grid": 1, "args": [{"name": "out", "shape": 8, "dtype": "int32"}]}
    result = npusim.run(keys | {"params": {"B": 8} if is_bare else {}})
    assert result.tensors["out"].tolist() == [8] * 8
    assert any("a_card_driver" in note for note in result.notes) == is_bare
