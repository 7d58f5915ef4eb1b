"""What passes, what counts as checked, and which numbers are refused."""

import numpy as np
import pytest

import npusim as npu

INF, NAN = float("inf"), float("nan")


def copy(dtype, values, **keys):
    tensor = {"shape": [len(values)], "dtype": dtype}
    tensors = {"x": tensor, "y": tensor, "t": {**tensor, "space": "ub"}}
    stream = [{"op": "copy", "dst": "t", "src": "x"}, {"op": "copy", "dst": "y", "src": "t"}]
    run = {"hardware": "ascend950pr", "tensors": tensors, "streams": {"vector0": stream}, "inputs": {"x": values}}
    return npu.run({**run, **keys})


@pytest.mark.parametrize(
    ("dtype", "got", "wanted"),
    [
        ("e8m0", [2, 4, 8, 16], [1, 2, 4, 8]),
        ("e8m0", [2.0**-127] * 4, [1, 2, 4, 8]),
        ("fp4_e2m1", [0, 0, 0, 0], [3, -4, 4, -3]),
        ("fp4_e2m1", [6, 6], [100, 5000]),
        ("fp4_e2m1", [6, 0], [INF, NAN]),
        ("fp8_e4m3", [NAN], [500]),
        ("fp32", [-1e9, -1e9, -1e9, 0, 0], [-1e9, -1e9, -1e9, 150, -300]),
        ("fp16", [1000, 1000, 1000, 0, 0], [1000, 1000, 1000, 1.5, -1.9]),
        ("fp16", [INF], [160000]),
        ("fp16", [65504], [160000]),
        ("bf16", [101, 102, 103, 104], [100, 101, 102, 103]),
        ("int8", [127], [128]),
        ("int8", [2], [2.5]),
        ("int64", [2**60 + 1], [2**60 + 100]),
        ("int64", [2**60 + 1], [2.0**60]),
        ("int64", [-(2**63)], [2**63 - 1]),
    ],
)
def test_a_copy_has_no_tolerance(dtype, got, wanted):
    assert copy(dtype, got, expect={"y": got}).check.passed
    assert copy(dtype, got, expect={"y": wanted}).check.passed is False


def test_an_expectation_may_be_unrounded_and_either_side_of_a_tie_will_do():
    assert copy("fp8_e4m3", [0.1, 16, 18, 448], expect={"y": [0.1, 17, 17, 460]}).check.passed


def test_an_overflow_never_meets_a_finite_expectation():
    keys = {"kernel": "matmul", "params": {"dtype": "fp16"}, "inputs": {"a": [[400.0]], "b": [[400.0]]}}
    for expect in ({}, {"expect": {"c": [[160000.0]]}}, {"expect": {"c": {"file": [[160000.0]], "rtol": 1}}}):
        (mismatch,) = npu.run({**keys, **expect}).diagnostics
        assert "is inf and should be 160000.0, which fp16 cannot hold" in mismatch.message


@pytest.mark.parametrize(
    ("dtype", "legal", "refused"),
    [
        ("fp16", [65519, -INF, NAN, 1e-30], [65520, -70000]),
        ("fp32", [3.4e38, INF], [1e39]),
        ("bf16", [3.39e38, INF], [3.4e38]),
        ("fp8_e5m2", [61000, INF], [61440]),
        ("fp8_e4m3", [464, NAN], [465, 500, INF]),
        ("fp6_e2m3", [7.7], [7.75, NAN]),
        ("fp4_e2m1", [6.9, 0.1], [7, 100, -INF, NAN]),
        ("e8m0", [3, 2.0**-127, NAN], [0, -1, 2.0**128]),
        ("uint8", [0, 255], [-1, 256]),
    ],
)
def test_an_input_may_be_rounded_but_not_otherwise_changed(dtype, legal, refused):
    assert not copy(dtype, legal).failed
    for value in refused:
        with pytest.raises(npu.InputError, match=rf"'x' is {dtype}, which cannot hold .*, given for x\[1\]"):
            copy(dtype, [1, value])


@pytest.mark.parametrize(
    "keys",
    [
        {"kernel": "softmax", "params": {"dtype": "fp16"}, "inputs": {"x": [[70000.0, 1, 2, 3]]}},
        {"kernel": "matmul", "inputs": {"a": np.float16([[1]]), "b": np.float32([[1e5]])}},
        {
            "hardware": "ascend950pr",
            "kernel": "matmul",
            "params": {"dtype": "fp8_e4m3", "n": 1},
            "inputs": {"a": [[500]]},
        },
    ],
)
def test_a_kernels_input_that_overflows_is_refused(keys):
    with pytest.raises(npu.InputError, match="cannot hold"):
        npu.run(keys)


def doubler(stores, reference=lambda x: {"y": 2 * x}, **tensors):
    """A kernel that stores twice x in each of `stores`."""

    @npu.kernel
    def double(core, tensors):
        t = core.ub.alloc(64, "fp32")
        core.copy(t, tensors["x"])
        core.add(t, t, t)
        for name in stores:
            core.copy(tensors[name], t)

    declared = {"x": npu.Input(64, "fp32"), "y": npu.Output(64, "fp32"), **tensors}
    double.tensors(lambda: declared)
    if reference:
        double.reference(reference)
    return {"kernel": double, "cores": 1}


@pytest.mark.parametrize(("dtype", "initial"), [("int16", 0.5), ("int16", 70000), ("fp16", -1e9)])
def test_an_initial_value_must_fit(dtype, initial):
    with pytest.raises(npu.InputError, match=f"'z' is {dtype}, which cannot hold"):
        npu.run(doubler("y", z=npu.Output(4, dtype, initial=initial)))


def test_a_default_applies_once_any_input_is_given():
    keys = doubler("y", gain=npu.Input(4, "fp32", default=1))
    assert npu.run(keys).checked["random_inputs"] == ["x", "gain"]
    result = npu.run({**keys, "inputs": {"x": np.ones(64, np.float32)}})
    assert (result.tensors["gain"].tolist(), result.checked["random_inputs"]) == ([1] * 4, [])


def test_an_input_must_stay_unchanged_unless_something_says_what_it_becomes():
    for keys in (doubler("yx"), doubler("yx", None)):
        (mismatch,) = npu.run(keys).diagnostics
        assert "'x' is an npu.Input, but the kernel changed it: mismatch in 64 of the 64" in mismatch.message
    assert npu.run(doubler("yx", lambda x: {"x": 2 * x, "y": 2 * x})).check.passed
    assert npu.run({**doubler("yx"), "inputs": {"x": [1] * 64}, "expect": {"x": [2] * 64}}).check.passed
    assert npu.run({"steps": [{**doubler("y"), "bind": {"x": "h", "y": "h"}}]}).check.passed
    in_place = npu.run(doubler("x", None, y=None))
    assert (in_place.failed, in_place.checked["unchecked"]) == (False, ["x"])


def test_a_changed_input_fails_its_own_step_of_a_chain():
    add = {"kernel": "elementwise", "params": {"op": "add"}, "bind": {"x": "x", "y": "h", "z": "out"}}
    result = npu.run({"steps": [{**doubler("yx"), "bind": {"x": "x", "y": "h"}}, add]})
    assert [step.check.passed for step in result.steps] == [False, True]


def test_an_output_that_nothing_checks_makes_a_run_partly_checked():
    keys = doubler("yzw", z=npu.Output(64, "fp32"), w=npu.Workspace(64, "fp32"))
    result = npu.run(keys)
    assert result.checked == {"hazards": True, "outputs": ["y"], "unchecked": ["z"], "random_inputs": ["x"]}
    assert "partly checked" in str(result)
    assert result.check.passed is result.steps[0].check.passed is result.to_dict()["check"]["passed"] is None
    assert npu.run(keys | {"expect": {"y": [9] * 64}}).check.passed is False
    assert npu.run(keys, timing_only=True).checked["unchecked"] == ["y", "z"]


def test_a_later_step_can_leave_a_checked_tensor_unchecked_and_expect_covers_the_whole_chain():
    steps = [{**doubler("y"), "bind": {"x": "x", "y": "h"}}, {**doubler("y", None), "bind": {"x": "h", "y": "h"}}]
    keys = {"steps": steps, "inputs": {"x": [1] * 64}}
    assert npu.run(keys).checked["unchecked"] == ["h"]
    result = npu.run({**keys, "expect": {"h": [4] * 64}})
    assert (result.check.passed, result.checked["outputs"], result.checked["unchecked"]) == (True, ["h"], [])
    assert [step.check.passed for step in npu.run({**keys, "expect": {"h": [2] * 64}}).steps] == [True, False]


def test_expect_covers_the_tensors_that_flow_into_it_and_no_others():
    def step(x, y):
        return {**doubler("y", None), "bind": {"x": x, "y": y}}

    keys = {"steps": [step("x", "h"), step("h", "y")], "inputs": {"x": [1] * 64}, "expect": {"y": [4] * 64}}
    assert npu.run(keys).check.passed is True
    for extra, name in ((step("x", "aside"), "aside"), (step("y", "h"), "h")):
        result = npu.run(keys | {"steps": [*keys["steps"], extra]})
        assert (result.check.passed, result.checked["unchecked"]) == (None, [name])


@pytest.mark.parametrize("init", ["random", "zeros"])
def test_expect_of_a_tensor_that_no_step_uses_is_refused(init):
    tensors, params = {"out": {"shape": [4], "dtype": "fp16", "init": init}}, {"size": 4, "out_dtype": "fp16"}
    with pytest.raises(npu.InputError, match="no step uses 'out'"):
        npu.run({"tensors": tensors, "steps": [{"kernel": "cast", "params": params}], "expect": {"out": [1, 2, 3, 4]}})
