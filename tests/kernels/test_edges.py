"""The built-in kernels and their references at the edges: infinities, long sums, odd scales and unusual chips."""

import numpy as np
import pytest

import npusim as npu
from npusim.isa import formats as simulated
from npusim.kernels import formats
from tests.support.examples import ROOT

UNPACKING = str(ROOT / "configs" / "examples" / "unpacking_cube.yaml")


def run(kernel, params=None, hardware="ascend910b2", expect=None, **inputs):
    file = {"hardware": hardware, "kernel": kernel, "params": params or {}, "inputs": inputs}
    return npu.run(file | ({"expect": expect} if expect else {}))


def right(*args, **keys):
    result = run(*args, **keys)
    assert result.check.passed and not result.diagnostics
    return result.tensors


@pytest.mark.parametrize("epilogue", ["none", "gelu", "silu"])
def test_an_infinite_product_stays_infinite(epilogue):
    a, b = np.float16([[np.inf, 1], [10, 20]]), np.float16([[1, 2], [1, 1]])
    assert right("matmul", {"epilogue": epilogue}, a=a, b=b)["c"].tolist() == [[np.inf, np.inf], [30, 40]]


@pytest.mark.parametrize(("name", "value"), [("v", np.nan), ("v", np.inf), ("k", np.nan)])
def test_nothing_is_expected_of_what_the_mask_hides(name, value):
    inputs = dict(zip("qkv", np.random.default_rng(0).standard_normal((3, 1, 1, 64, 16)).astype("f2"), strict=True))
    inputs[name][0, 0, -1] = value
    result = run("flash_attention", {"causal": True, "block_q": 16, "block_kv": 16, "kv_splits": 1}, **inputs)
    # Zero times a hidden value is NaN on the chip, for the other 15 queries of the last block.
    leaks = [found.message for found in result.diagnostics]
    assert len(leaks) == (name == "v") and all("240 of" in each and "o[0, 0, 48, 0]" in each for each in leaks)


@pytest.mark.parametrize("power", [0, -127, 127])
@pytest.mark.parametrize("ready", ["b", "ab"])
def test_mx_operands_given_as_float32_take_the_type_that_dtype_names(power, ready):
    inputs = {"b_elements": np.full((64, 16), 4, "f4"), "b_scales": np.full((2, 16), 2.0**power, "f4")}
    if ready == "b":
        inputs["a"] = np.full((16, 64), 1.5 * 2.0 ** -(power // 2), "f4")
    else:
        inputs |= {"a_elements": np.full((16, 64), 1.5, "f4"), "a_scales": np.full((16, 2), 2.0**-power, "f4")}
    c = right("matmul", {"dtype": "mxfp8_e4m3"}, "ascend950pr", **inputs)["c"]
    assert (c == 384 * 2.0 ** (power - power // 2 if ready == "b" else 0)).all()


@pytest.mark.parametrize(("name", "shape"), [("scale_b", (16, 1)), ("scale_a", (1, 16))])
def test_scales_that_could_be_channels_or_groups_are_refused(name, shape):
    def inputs(k):
        ones = {"a": np.ones((16, k), "i1"), "b": np.ones((k, 16), "i1"), "scale_a": [1.0], "scale_b": [1.0]}
        return ones | {name: np.arange(16, dtype="f4").reshape(shape)}

    with pytest.raises(npu.InputError, match="Set scaling"):
        run("quant_matmul", **inputs(256))
    for params, k in (({"scaling": "per_token"}, 256), ({}, 20)):
        assert (right("quant_matmul", params, **inputs(k))["c"] == k * np.arange(16).reshape(shape).T).all()


def test_a_long_sum_cannot_lose_its_tail():
    x = np.random.default_rng(0).standard_normal(2**23, "f4").astype("f2")
    x[-64:] = 1 / 64
    right("reduce", x=x)
    assert run("reduce", x=x, expect={"y": [x[:-64].sum(dtype=float)]}).check.passed is False


@pytest.mark.parametrize("pattern", [[0.1], [0.1] * 2048 + [-0.1001] * 2048, [1e4, -1e4, 0.3]])
def test_roundings_that_all_lean_one_way_are_no_mismatch(pattern):
    right("reduce", x=np.resize(np.float32(pattern), 2**20))


def test_a_long_product_cannot_lose_its_last_step():
    a, b = np.random.default_rng(0).standard_normal((2, 4, 262144), "f4").astype("f2")
    short = a[:, :-16].astype(float) @ b.T[:-16]
    right("matmul", {"layout_b": "col"}, a=a, b=b.T)
    assert run("matmul", {"layout_b": "col"}, a=a, b=b.T, expect={"c": short}).check.passed is False


def test_zero_points_do_not_wrap_a_long_sum():
    a = np.full((1, 33100), 127, "i1")
    tables = {"scale_a": [1.0], "scale_b": [1.0], "zero_a": [-128], "zero_b": [-128]}
    c = right("quant_matmul", {"out_dtype": "fp32"}, a=a, b=a.T, **tables)["c"]
    assert c.item() == pytest.approx(255 * 255 * 33100)


@pytest.mark.parametrize("kernel", ["layernorm", "rmsnorm", "batchnorm"])
def test_values_whose_squares_overflow_are_refused(kernel):
    with pytest.raises(npu.InputError, match="overflows fp32"):
        run(kernel, x=np.float32([[2e19, -2e19], [-2e19, 2e19]]))


ATTENTION = {"seq": 200, "dim": 128}
CONVOLUTION = {"shape": [1, 32, 20, 20], "filter_shape": [128, 32, 3, 3]}


@pytest.mark.parametrize(
    ("kernel", "params", "hardware"),
    [
        ("quant_matmul", {"m": 32, "n": 32, "k": 512, "scaling": "per_group"}, {"sync.cross_core_limit": 1}),
        (
            "flash_attention",
            {"seq": 16, "seq_kv": 512, "dim": 16, "block_kv": 64, "kv_splits": 1},
            {"sync.cross_core_limit": 2},
        ),
        ("flash_attention", ATTENTION, {"cube.max_extent": 100}),
        ("flash_attention", ATTENTION, {"base": "ascend950pr", "alignment.l1": 512}),
        ("conv2d", CONVOLUTION, {"cube.max_extent": 100}),
        ("conv2d", {"shape": [1, 2, 97, 98], "filter_shape": [3, 2, 96, 96]}, {}),
        ("matmul", {"m": 128, "n": 128, "k": 256, "dtype": "fp4_e2m1"}, {"base": UNPACKING}),
        ("matmul", {"m": 512, "n": 512, "k": 512, "dtype": "fp6_e3m2"}, {"base": UNPACKING}),
        (
            "matmul",
            {"m": 256, "n": 128, "k": 256, "dtype": "fp6_e3m2", "layout_a": "col", "layout_b": "col"},
            {"base": UNPACKING},
        ),
        ("elementwise", {"size": 500000}, {"alignment.ub": 512}),
    ],
)
def test_the_defaults_obey_the_chip(kernel, params, hardware):
    right(kernel, params, {"base": "ascend910b2"} | hardware)


def test_a_gain_that_is_left_out_is_one_and_an_offset_zero():
    x, codes = np.float32([[1, 3]]), np.int8([[1, 2]])
    assert right("layernorm", {"eps": 0}, x=x)["y"].tolist() == [[-1, 1]]
    assert right("dequantize", q=np.int8([127]))["x"].tolist() == [1]
    params = {"zero_points": "both", "bias": True, "out_scale": "per_column"}
    assert right("quant_matmul", params, a=codes, b=codes.T)["c"].item() == 5


@pytest.mark.parametrize("channels", [3, 16])
def test_a_thin_convolution_says_that_its_padding_is_not_timed(channels):
    notes = run("conv2d", {"shape": [1, channels, 8, 8], "filter_shape": [16, channels, 3, 3]}).notes
    assert any("pads an image's channels" in note for note in notes) == (channels == 3)


@pytest.mark.parametrize(
    ("params", "limit"), [({"dtype": "mxfp4_e2m1"}, "400MB"), ({"dtype": "bf16", "layout_b": "nz"}, "250MB")]
)
def test_the_limit_on_memory_counts_what_the_host_holds(params, limit):
    file = {"hardware": "ascend950pr", "kernel": "matmul", "params": {"m": 16, "n": 4096, "k": 8192} | params}
    with pytest.raises(npu.InputError, match="skip the values"):
        npu.run(file | {"limits": {"memory": limit}})


def test_a_result_that_overflows_fails_the_check():
    big = np.float16([[400]])
    assert run("matmul", a=big, b=big).check.passed is False
    assert run("elementwise", {"op": "mul"}, x=big, y=big).check.passed is False


@pytest.mark.parametrize("name", ["fp16", "bf16", "fp8_e4m3", "fp8_e5m2", "fp6_e3m2", "fp6_e2m3", "fp4_e2m1"])
def test_references_round_as_the_simulator_does(name):
    values = np.outer(np.arange(-4096, 4096), 2.0 ** np.arange(-140, 120, 7)).clip(-1e38, 1e38).astype("f4")
    expected = simulated.decode(simulated.encode(values, name, saturate=True), name)
    np.testing.assert_array_equal(formats.saturate(values, npu.as_dtype(name)), expected)
    assert (formats.largest(name), formats.smallest(name)) == (simulated.largest(name), simulated.smallest(name))


@pytest.mark.parametrize("op", ["gelu", "silu"])
def test_an_activation_has_its_limits_at_the_infinities(op):
    x, limits = np.float16([-np.inf, -60000, np.inf, np.nan]), [0, 0, np.inf, np.nan]
    np.testing.assert_array_equal(right("elementwise", {"op": op}, x=x)["z"], limits)
    product = right("matmul", {"epilogue": op}, a=x[:, None], b=np.float16([[1]]))
    np.testing.assert_array_equal(product["c"][:, 0], limits)


def test_a_product_that_overflows_for_want_of_scales_says_so():
    a = np.full((1, 8), 127, np.int8)
    result = run("quant_matmul", a=a, b=a.T)
    assert result.failed and "not given, so scale_a = 1, scale_b = 1" in result.notes
    assert right("quant_matmul", {"out_dtype": "fp32"}, a=a, b=a.T)["c"] == 8 * 127**2
