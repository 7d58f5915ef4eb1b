"""Steps that share tensors and L2."""

import tracemalloc

import numpy as np
import pytest

import npusim as npu
from npusim.files.reading import PROGRAMS
from npusim.runner import load_plan


def step(op, bind, **params):
    return {"kernel": "elementwise", "params": {"op": op, **params}, "bind": bind}


@npu.kernel
def pack(core, x, y):
    """Copies a [batch, heads, seq, dim] tensor head by head."""
    tile = core.ub.alloc(x.shape[2:], x.dtype)
    for head in range(core.index, x.shape[1], core.count):
        core.copy(tile, x[0, head])
        core.copy(y[0, head], tile)


pack.tensors(lambda shape: {"x": npu.Input(shape, "fp32"), "y": npu.Output(shape, "fp32")})
pack.reference(lambda x: {"y": x})


def test_values_flow_and_sizes_follow():
    x = np.float32([[1, -2, 3], [-4, 5, -6]])
    steps = [
        step("relu", {"x": "x", "z": "r"}),
        step("add", {"x": "r", "y": "x", "z": "s"}),
        {"kernel": "transpose", "bind": {"x": "s"}},
    ]
    result = npu.run({"steps": steps, "inputs": {"x": x}})
    assert result.tensors["transpose.y"].tolist() == [[2, -4], [-2, 10], [6, -6]]
    assert [each.name for each in result.steps] == ["elementwise", "elementwise2", "transpose"]
    assert sum(each.cycles for each in result.steps) == result.cycles
    assert result.diagnostics == []
    assert all(each.check.passed for each in result.steps)
    assert "elementwise2" in str(result)


def test_a_later_step_finds_its_input_in_l2():
    def second_step(source):
        steps = [step("relu", {"x": "x", "z": "r"}, size=2**23), step("relu", {"x": source}, size=2**23)]
        return npu.run({"steps": steps}, timing_only=True).steps[1].cycles

    assert second_step("r") < second_step("fresh")


def test_heads_are_split_and_joined_without_a_copy():
    x = np.arange(5 * 24, dtype=np.float32).reshape(5, 24)
    by_head = {"shape": [1, 5, 3, 8], "axes": [0, 2, 1, 3]}
    steps = [
        {"kernel": pack, "bind": {"x": {"tensor": "x", **by_head}, "y": "heads"}},
        {"kernel": pack, "bind": {"x": "heads", "y": {"tensor": "joined", **by_head}}},
        {"kernel": "transpose", "params": {"shape": [5, 24]}, "bind": {"x": "joined", "y": "y"}},
    ]
    result = npu.run({"steps": steps, "inputs": {"x": x}, "expect": {"y": x.T}})
    assert result.diagnostics == []
    np.testing.assert_array_equal(result.tensors["heads"][0, 1], x[:, 8:16])
    assert result.tensors["x"].shape == x.shape


def test_a_fault_shows_in_its_own_step_alone():
    wrong = npu.kernel(pack.body)
    wrong.tensors(pack.hooks["tensors"])
    wrong.reference(lambda x: {"y": x + 1})
    steps = [{"kernel": wrong, "params": {"shape": [1, 2, 3, 8]}, "bind": {"y": "t"}}, step("relu", {"x": "t"})]
    result = npu.run({"steps": steps})
    assert [each.check.passed for each in result.steps] == [False, True]
    assert result.check.passed is False


def test_declared_tensors_give_sizes_and_the_spread_of_random_values():
    tensors = {"w": {"shape": [50, 80], "dtype": "fp32", "init": "random", "scale": 0.02}}
    result = npu.run({"tensors": tensors, "steps": [{"kernel": "transpose", "bind": {"x": "w", "y": "turned"}}]})
    assert result.tensors["turned"].shape == (80, 50)
    assert result.tensors["turned"].std() == pytest.approx(0.02, rel=0.05)


def test_the_quantized_linear_layer_is_close_to_the_float_one():
    result = npu.run(PROGRAMS / "quantized_linear.yaml")
    x, w, y = (result.tensors[name].astype(float) for name in "xwy")
    # Each operand is off by a step / sqrt(12), in each of the 768 terms of a sum.
    steps = np.abs(x).max() / 127, np.abs(w).max() / 127
    assert (y - x @ w.T).std() == pytest.approx(np.hypot(*steps) * (768 / 12) ** 0.5, rel=0.05)
    assert result.diagnostics == []


def test_the_transformer_block_computes_a_transformer_block(tmp_path):
    text = (PROGRAMS / "large" / "transformer_block.yaml").read_text()
    for real, small in (("1024", "48"), ("3072", "256"), ("768", "128"), (" 12,", " 2,")):
        text = text.replace(real, small)
    (tmp_path / "block.yaml").write_text(text)
    result = npu.run(tmp_path / "block.yaml")
    t = {name: values.astype(float) for name, values in result.tensors.items() if values.ndim < 3}

    def norm(x, name):
        x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
        return x * t[f"{name}.gamma"] + t[f"{name}.beta"]

    def linear(x, name):
        return x @ t[f"w_{name}"] + t[f"{name}.bias"]

    q, k, v = (linear(norm(t["x"], "norm_1"), name).reshape(48, 2, 64) for name in ("query", "key", "value"))
    weights = np.tril(np.exp(np.einsum("ihd,jhd->hij", q, k) / 8))
    attended = np.einsum("hij,jhd->ihd", weights / weights.sum(2, keepdims=True), v).reshape(48, 128)
    residual = t["x"] + linear(attended, "out")
    up = linear(norm(residual, "norm_2"), "up")
    hidden = up / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (up + 0.044715 * up**3)))
    np.testing.assert_allclose(t["y"], residual + linear(hidden, "down"), atol=0.01)
    assert result.diagnostics == []


def test_a_step_may_overwrite_its_input():
    steps = [step("add", {"x": "x", "y": "x", "z": "x"})] * 2
    result = npu.run({"steps": steps, "inputs": {"x": np.float32([1, 2])}, "expect": {"x": [4, 8]}})
    assert result.diagnostics == []
    assert result.check.passed


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ("{kernel: transpose, params: {shape: [3, 3]}, bind: {x: t}}", "'x' is [3, 3] fp16, but 't' is [3, 2] fp16"),
        ("{kernel: transpose, params: {dtype: fp32}, bind: {x: t}}", "'x' is [3, 2] fp32, but 't' is [3, 2] fp16"),
        ("{kernel: transpose, params: {shape: [3, 2]}, bind: {xx: t}}", "has no tensor 'xx'. Did you mean 'x'?"),
        ("{kernel: transpose, bind: {x: {tensor: t, axes: [0, 0]}}}", "axes must put the numbers 0 to 1"),
        ("{kernel: transpose, name: first, bind: {x: t}}", "two steps are named 'first'"),
        ("{kernel: transpose, params: {shap: 1}}", "unknown key"),
    ],
)
def test_mistakes_name_the_step(tmp_path, second, message):
    first = "{name: first, kernel: transpose, params: {shape: [2, 3]}, bind: {y: t}}"
    (tmp_path / "chain.yaml").write_text(f"steps:\n  - {first}\n  - {second}\n")
    with pytest.raises(npu.InputError) as refusal:
        npu.run(tmp_path / "chain.yaml")
    assert refusal.value.diagnostics[0].where[0] == "chain.yaml:3"
    assert message in str(refusal.value)


def test_a_step_is_traced_after_the_values_of_the_last():
    events = []

    @npu.kernel
    def nothing(core):
        events.append("traced")

    nothing.tensors(dict)
    nothing.metrics(lambda: events.append("computed") or {})
    npu.run({"steps": [{"kernel": nothing, "cores": 1}] * 2})
    assert events == ["traced", "computed"] * 2


def test_a_chain_frees_its_tensors_and_can_still_give_them(monkeypatch):
    monkeypatch.setattr("npusim.values.machine._RELEASED_IN_MEMORY", 1)
    x = np.arange(2**18, dtype=np.float32)  # 1 MB
    steps = [step("neg", {"x": f"h{n}", "z": f"h{n + 1}"}) | {"cores": 1} for n in range(16)]
    npu.run({"inputs": {"h0": x}, "steps": steps[:1]})  # imports what a run needs
    tracemalloc.start()
    result = npu.run({"inputs": {"h0": x}, "steps": steps})
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 8 * x.nbytes
    assert all(np.array_equal(result.tensors[f"h{n}"], x * (-1) ** n) for n in range(17))


def test_a_repeated_step_equals_the_steps_written_out():
    given = {"h0": np.arange(8, dtype=np.float32), "add.y": np.ones(8, np.float32), "add3.y": np.full(8, 5, np.float32)}
    repeated = {"name": "add", "repeat": 3, **step("add", {"x": "h{i}", "z": "h{i+1}"})}
    result = npu.run({"steps": [repeated], "inputs": given})
    assert [each.name for each in result.steps] == ["add", "add2", "add3"]
    assert result.tensors["h3"].tolist() == list(range(7, 15))
    steps = [step("add", {"x": f"h{i}", "y": y, "z": f"h{i + 1}"}) for i, y in enumerate(["add.y", "add.y", "add3.y"])]
    assert npu.run({"steps": steps, "inputs": given}).cycles == result.cycles


def test_a_group_repeats_in_turn_and_its_keys_are_reached_where_they_are_written():
    pair = [{"name": name, **step(name, {"x": "h", "y": "two", "z": "h"})} for name in ("add", "mul")]
    source = {
        "steps": [{"name": "layer", "repeat": 2, "steps": pair}, step("neg", {"x": "h", "z": "out"})],
        "inputs": {"h": [1.0], "two": [2.0]},
    }
    assert npu.run(source).tensors["out"].tolist() == [-16]
    changes = {"steps.layer.repeat": 1, "steps.add.params.op": "sub"}
    assert npu.run(source, overrides=changes).tensors["out"].tolist() == [2]
    (row,) = npu.sweep(source, over={"steps.1.params.op": ["abs"]})
    assert (row["steps.1.params.op"], row["steps.0.steps.1.params.op"]) == ("abs", "mul")
    assert npu.tune(source, budget=4).best.ok


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"repeat": 0, **step("abs", {}, size=8)}, "repeat"),
        ({"repeat": 10**9, **step("abs", {}, size=8)}, "at most 10,000 launches"),
        ({"kernel": "cast", "steps": [step("abs", {}, size=8)]}, "'kernel' belongs inside a step"),
    ],
)
def test_a_bad_repeat_is_refused(entry, message):
    with pytest.raises(npu.NpusimError, match=message):
        npu.run({"steps": [entry]})


def test_a_step_of_streams_binds_only_the_tensors_that_it_names():
    def step(source, target):
        return {
            "streams": {
                "vector0": [{"op": "copy", "dst": "t", "src": source}, {"op": "copy", "dst": target, "src": "t"}]
            }
        }

    tensors = {name: {"shape": [8], "dtype": "fp32"} for name in ("first", "h.0", "last")}
    tensors["t"] = {"space": "ub", "shape": [8], "dtype": "fp32"}
    keys = {
        "tensors": tensors,
        "steps": [step("first[:]", "h.0.reshape(8)"), step("h.0", "last")],
        "inputs": {"first": [1] * 8},
    }
    assert [set(each.bindings) for each in load_plan(keys).steps] == [{"first", "h.0"}, {"h.0", "last"}]
    assert npu.run(keys | {"expect": {"last": [1] * 8}}).check.passed
    with pytest.raises(npu.InputError, match="Did you mean 'last'"):
        npu.run(keys | {"steps": [step("first", "lsat")]})


def test_overrides_reach_a_tensor_of_a_step_and_the_tolerance_of_a_short_expect():
    run = {"steps": [{"name": "up", "kernel": "elementwise", "params": {"op": "abs"}}], "expect": {"up.z": [1, 2.5]}}
    keys = {"inputs.up.x": np.float32([-1, -2])}
    assert npu.run(run, overrides=keys).check.passed is False
    assert npu.run(run, overrides=keys | {"expect.up.z.atol": 0.5}).check.passed
    assert npu.run(run, overrides=keys | {"expect.up.z": [1, 2]}).check.passed
