"""What every front end shares: the program that runs is the one that was written."""

import sys
from types import ModuleType

import numpy as np
import pytest

import npusim as npu
from npusim.cli import main

HANG = """
tensors:
  x: {shape: [64], dtype: fp32, init: random}
  y: {shape: [64], dtype: fp32}
  t: {space: ub, shape: [64], dtype: fp32}
streams:
  vector0:
    - {op: copy, dst: t, src: x}
    - {op: set_flag, from: mte2, to: mte3, id: 0}
    - {op: wait_flag, from: mte2, to: mte3, id: 1}
    - {op: copy, dst: y, src: t}
"""


@pytest.mark.parametrize("command", ["run", "explain"])
def test_a_stream_with_flags_runs_as_written(tmp_path, capsys, command):
    (tmp_path / "hang.yaml").write_text(HANG)
    assert main([command, str(tmp_path / "hang.yaml")]) == 1
    assert "deadlock" in "".join(capsys.readouterr())
    assert main([command, str(tmp_path / "hang.yaml"), "--set", "sync=auto"]) == 0


def test_a_dump_keeps_the_flags_as_written(tmp_path, capsys):
    (tmp_path / "hang.yaml").write_text(HANG)
    assert main(["dump", str(tmp_path / "hang.yaml")]) == 0
    assert "{op: wait_flag, from: mte2, to: mte3, id: 1}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "declared", "asked", "races"),
    [
        (True, None, None, True),
        (True, None, "auto", False),
        (True, "auto", None, False),
        (True, "auto", "manual", True),
        (False, None, None, False),
        (False, None, "manual", True),
        (False, "manual", "auto", False),
    ],
)
def test_only_an_explicit_auto_replaces_a_kernels_flags(flags, declared, asked, races):
    @npu.kernel(**({"sync": declared} if declared else {}))
    def double(core, x, y):
        t = core.ub.alloc(64, "fp32")
        core.copy(t, x)
        if flags:
            core.set_flag("mte2", "v", 0)
            core.wait_flag("mte2", "v", 0)
        core.add(t, t, t)
        core.copy(y, t)

    double.tensors(lambda: {"x": npu.Input(64, "fp32"), "y": npu.Output(64, "fp32")})
    result = npu.run({"kernel": double, "cores": 1, "sync": asked})
    assert any(each.kind == "race" for each in result.diagnostics) == races


@pytest.mark.parametrize("run", [{"kernel": "softmax"}, {"steps": [{"kernel": "softmax"}]}])
def test_manual_sync_is_refused_for_a_library_kernel(run):
    with pytest.raises(npu.InputError, match="softmax has no flags of its own"):
        npu.run({**run, "sync": "manual"})


FILL = """
import npusim as npu
{top}

@npu.kernel
def fill(core, y):
    {inside}
    t = core.ub.alloc(8, "int32")
    core.fill(t, N)
    core.copy(y, t)

fill.tensors(lambda: dict(y=npu.Output(8, "int32")))
"""


def filled(folder):
    return int(npu.run({"kernel": f"{folder}/k.py:fill", "cores": 1}).tensors["y"][0])


@pytest.mark.parametrize(
    ("top", "inside", "file"),
    [
        ("from settings import N", "", "settings.py"),
        ("", "from settings import N", "settings.py"),
        ("from relay import N", "", "settings.py"),
        ("from pk import N", "", "pk/values.py"),
        ("import loose.values", "N = loose.values.N", "loose/values.py"),
    ],
)
def test_neighbours_are_read_afresh_and_kept_private(tmp_path, monkeypatch, top, inside, file):
    other = ModuleType("settings")
    other.N = -1
    monkeypatch.setitem(sys.modules, "settings", other)
    for folder in ("pk", "loose", "numpy"):
        (tmp_path / folder).mkdir()
    (tmp_path / "pk/__init__.py").write_text("from .values import N")
    (tmp_path / "relay.py").write_text("import numpy.linalg, settings\nN = settings.N")
    (tmp_path / "k.py").write_text(FILL.format(top=top, inside=inside))
    for number in (1, 2, 3):
        (tmp_path / file).write_text(f"N = {number}")
        assert filled(tmp_path) == number
    assert sys.modules["settings"] is other and not {"relay", "pk", "loose"} & sys.modules.keys()


def chain(made, used, **keys):
    steps = [
        {"kernel": "elementwise", "params": {"op": "relu", "size": 64}, "bind": {"x": "x", "z": made}},
        {"kernel": "elementwise", "params": {"op": "neg", "size": 64}, "bind": {"x": used, "z": "y"}},
    ]
    return npu.run({"steps": steps, **keys}, timing_only=True)


@pytest.mark.parametrize(
    ("made", "used"), [("hidden", "hiden"), ("hiden", "hidden"), ("h", "H"), ("tmp", "tpm"), ("hidden1", "hidden")]
)
def test_a_misspelt_binding_is_refused_unless_it_is_declared_or_given(made, used):
    with pytest.raises(npu.InputError, match=f"nothing writes '{used}', and nothing reads '{made}'"):
        chain(made, used)
    chain(made, used, tensors={used: {"shape": [64], "dtype": "fp16", "init": "random"}})
    chain(made, used, inputs={used: np.ones(64, np.float16)})


def test_a_near_miss_of_a_declared_tensor_is_refused_and_other_names_are_not():
    with pytest.raises(npu.InputError, match="nothing reads 'weights'"):
        chain("h", "weigths", tensors={"weights": {"shape": [64], "dtype": "fp16", "init": "random"}})
    for made, used in (("y1", "x2"), ("layer100_y", "layer101_x"), ("query", "w_key")):
        chain(made, used)


def softmax_of(bind, shape, **keys):
    step = {"kernel": "softmax", "params": {"shape": shape, "dtype": "fp32"}, "bind": {"x": bind, "y": "y"}}
    return npu.run({"steps": [step], **keys})


def test_a_shape_that_could_be_a_reshape_or_a_transpose_is_refused():
    t, declared = np.ones((8, 16), np.float32), {"t": {"shape": [8, 16], "dtype": "fp32", "init": "random"}}
    for keys in ({"inputs": {"t": t}}, {"tensors": declared}, {"tensors": declared, "inputs": {"t": t.T}}):
        with pytest.raises(npu.InputError, match="'shape' to reshape them, or with 'axes'"):
            softmax_of("t", [8, 16] if len(keys) == 2 else [16, 8], **keys)
    assert (softmax_of({"tensor": "t", "shape": [16, 8]}, [16, 8], inputs={"t": t}).tensors["y"] == 1 / 8).all()
    assert (softmax_of("t", [4, 32], inputs={"t": t}).tensors["y"] == 1 / 32).all()


@pytest.mark.parametrize("kernel", ["softmax", "layernorm", "reduce", "transpose", "elementwise", "quantize"])
def test_a_transposed_binding_gives_a_result_or_a_refusal_that_names_axes(kernel):
    tensors = {"t": {"shape": [16, 16], "dtype": "fp32", "init": "random"}}
    steps = [{"kernel": kernel, "bind": {"x": {"tensor": "t", "shape": [16, 16], "axes": [1, 0]}}}]
    try:
        assert npu.run({"tensors": tensors, "steps": steps}).diagnostics == []
    except npu.InputError as refusal:
        assert "with 'x' bound through these 'axes'" in str(refusal)
