"""What the matmuls compute. Expected values are worked here, apart from the kernels' own reference."""

import numpy as np
import pytest

import npusim as npu
from npusim.kernels.formats import mx_quantize
from npusim.kernels.matmul import Block
from tests.support.matmuls import random_case, run

CHIPS = ["ascend910b2", "ascend950pr", "ascend910", "textbook"]


def integers(seed, *shapes, limit=128):
    rng = np.random.default_rng(seed)
    return [rng.integers(-limit, limit, shape).astype(np.int8) for shape in shapes]


@pytest.mark.parametrize("hardware", CHIPS)
@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 1), (17, 33, 50), (1000, 77, 777)])
def test_int8_is_exact_and_fp16_is_within_its_rounding(hardware, m, n, k):
    a, b = integers(k, (m, k), (k, n))
    exact = a.astype(float) @ b
    np.testing.assert_array_equal(run({}, hardware=hardware, inputs={"a": a, "b": b}).tensors["c"], exact)
    halves = {"a": np.float16(a / 128), "b": np.float16(b / 128)}
    np.testing.assert_allclose(run({}, hardware=hardware, inputs=halves).tensors["c"], exact / 128**2, 2**-11, 2**-24)


@pytest.mark.parametrize("seed", range(120))
def test_random_shapes_tiles_layouts_and_policies(seed):
    case = random_case(seed)
    tensors, params = run(**case).tensors, case["params"]
    if "int" in params["dtype"] and case["kernel"] != "quant_matmul" and "out_scale" not in params:
        a, b = tensors["a"].astype(float), tensors["b"].astype(float)
        if "group_sizes" in params:
            c = np.einsum("mk,mkn->mn", a, np.repeat(b, params["group_sizes"], axis=0))
        else:
            c = a @ b
        c = c + tensors.get("bias", 0) + tensors.get("addend", 0)
        np.testing.assert_array_equal(tensors["c"], np.maximum(c, 0) if params.get("relu") else c)


@pytest.mark.parametrize("dtype", ["fp16", "bf16", "fp32", "int8"])
def test_the_check_fails_when_one_k_step_is_dropped(dtype, monkeypatch):
    params = {"m": 16, "n": 16, "k": 16384, "dtype": dtype, "l0_tile": [16, 16, 32], "shuffle_k": False}
    run(params)
    operands_of = Block._operands_of
    monkeypatch.setattr(Block, "_operands_of", lambda block, step: operands_of(block, step)[step.last :])
    result = npu.run({"kernel": "matmul", "params": params})
    assert [found.kind for found in result.diagnostics] == ["mismatch"]


def test_a_long_sum_of_one_sign_passes_the_check():
    a, b = np.full((2, 20000), 0.1, np.float32), np.full((20000, 2), 0.7, np.float32)
    np.testing.assert_allclose(run({}, inputs={"a": a, "b": b}).tensors["c"], 1400, 1e-5)


def test_infinities_reach_their_own_rows_only():
    a, b = np.ones((20, 40), np.float16), np.ones((40, 3), np.float16)
    a[3, 5], a[17, 39] = np.inf, np.nan
    expected = np.full((20, 3), 40.0)
    expected[3], expected[17] = np.inf, np.nan
    np.testing.assert_array_equal(run({}, inputs={"a": a, "b": b}).tensors["c"], expected)


def test_fixpipe_drops_the_low_bits_of_a_scale_and_rounds_to_even():
    a, b = np.int8([[1]]), np.int8([[1, 3, 5, -3, 100]])
    params = {"out_dtype": "int8", "out_scale": 0.5 + 2**-12}
    assert run(params, inputs={"a": a, "b": b}).tensors["c"].tolist() == [[0, 2, 2, -2, 50]]
    inputs = {"a": a, "b": b, "scale_c": np.float32([1, 2, 100, 1, 0.25])}
    assert run({"out_dtype": "int8", "relu": True}, inputs=inputs).tensors["c"].tolist() == [[1, 6, 127, 0, 25]]


@pytest.mark.parametrize("hardware", CHIPS)
@pytest.mark.parametrize(
    ("scaling", "shape_a", "shape_b"),
    [
        ("per_tensor", (1,), (1,)),
        ("per_token", (40,), (70,)),
        ("per_group", (40, 3), (3, 70)),
        ("per_block", (2, 3), (3, 4)),
    ],
)
def test_scales_and_zero_points(hardware, scaling, shape_a, shape_b):
    a, b, zero_a, zero_b = integers(0, (40, 150), (150, 70), shape_a, shape_b, limit=16)
    scale_a, scale_b = (np.exp2(each, dtype=np.float32) for each in integers(1, shape_a, shape_b, limit=2))
    inputs = {"a": a, "b": b, "zero_a": zero_a, "zero_b": zero_b, "scale_a": scale_a, "scale_b": scale_b}
    params = {"scaling": scaling, "group_size": 64, "block_size": [32, 20], "out_dtype": "fp32"}

    def real(codes, zero, scale, rows):
        def spread(table):
            if table.ndim == 1:
                return table[:, None]
            return table.repeat(64, 1).repeat(rows if scaling == "per_block" else 1, 0)[: len(codes), :150]

        return (codes - spread(zero)) * spread(scale).astype(float)

    expected = real(a, zero_a, scale_a, 32) @ real(b.T, zero_b.T, scale_b.T, 20).T
    np.testing.assert_array_equal(run(params, "quant_matmul", hardware, inputs=inputs).tensors["c"], expected)


def test_blocks_follow_from_the_shapes_of_the_scales():
    a, b = integers(6, (5, 151), (151, 70))
    inputs = {"a": a, "b": b, "scale_a": np.ones((5, 3)), "scale_b": np.ones((3, 3))}
    params = run({"out_dtype": "fp32"}, "quant_matmul", inputs=inputs).params
    assert (params["scaling"], params["group_size"], tuple(params["block_size"])) == ("per_block", 64, (1, 32))


@pytest.mark.parametrize(
    ("k", "size", "doubtful"),
    [(288, 96, True), (384, 192, True), (300, 128, True), (256, 128, False), (64, 16, False)],
)
def test_the_group_size_follows_from_the_scales_unless_others_fit(k, size, doubtful):
    groups = -(-k // size)
    a, b, scale_a, scale_b = integers(k, (5, k), (k, 9), (5, groups), (groups, 9), limit=8)
    inputs = {"a": a, "b": b, "scale_a": np.float32(scale_a), "scale_b": np.float32(scale_b)}
    if doubtful:
        with pytest.raises(npu.InputError, match=f"{size}.*Set group_size"):
            run({}, "quant_matmul", inputs=inputs)
    result = run({"out_dtype": "fp32", "group_size": size if doubtful else None}, "quant_matmul", inputs=inputs)
    expected = (a * inputs["scale_a"].repeat(size, 1)[:, :k]) @ (b * inputs["scale_b"].repeat(size, 0)[:k])
    np.testing.assert_array_equal(result.tensors["c"], expected)


@pytest.mark.parametrize(
    ("shape_a", "shape_b", "scaling"),
    [((6, 1), (1, 9), "per_token"), ((6, 1), (9,), "per_token"), ((), (9,), "per_token"), ((6,), (2, 9), "per_group")],
)
def test_scales_and_zero_points_are_repeated_to_fit(shape_a, shape_b, scaling):
    a, b, scale_a, scale_b = integers(7, (6, 64), (64, 9), shape_a, shape_b, limit=8)
    inputs = {"a": a, "b": b, "scale_a": np.float32(scale_a), "scale_b": np.float32(scale_b), "zero_a": 3}
    result = run({"out_dtype": "fp32"}, "quant_matmul", inputs=inputs)
    weights = b * (inputs["scale_b"].repeat(32, 0) if scaling == "per_group" else inputs["scale_b"])
    np.testing.assert_array_equal(result.tensors["c"], (a - 3) * inputs["scale_a"].reshape(-1, 1) @ weights)
    assert result.params["scaling"] == scaling


def test_a_scale_that_cannot_be_repeated_to_fit_is_refused():
    with pytest.raises(npu.InputError, match=r"'scale_a' must have shape \[6\], but .* \[3\]"):
        run({"m": 6, "n": 9, "k": 64}, "quant_matmul", inputs={"scale_a": np.ones(3)})


@pytest.mark.parametrize("hardware", ["ascend910b2", "ascend950pr"])
@pytest.mark.parametrize("more", [{}, {"layout_b": "col"}, {"layout_b": "nz"}, {"split_k": 2, "shuffle_k": True}])
def test_weights_that_are_widened_in_bands_with_their_scales_alone(hardware, more):
    a, b, scale = integers(8, (20, 1024), (1024, 130), (16, 130) if not more else (130,), limit=8)
    inputs = {"a": np.float16(a), "b": b, "scale_b": np.float32(scale)}
    c = run({"out_dtype": "fp32", **more}, "quant_matmul", hardware, inputs=inputs, cores=2).tensors["c"]
    np.testing.assert_array_equal(c, a @ (b * (inputs["scale_b"] if more else inputs["scale_b"].repeat(64, 0))))


def test_an_idle_core_and_empty_groups_leave_no_band_signal_behind():
    a, b = integers(9, (7, 500), (4, 500, 64), limit=8)
    params = {"group_sizes": [0, 7, 0, 0], "l1_tile": [16, 64, 128], "out_dtype": "fp32"}
    c = run(params, "grouped_matmul", inputs={"a": np.float16(a), "b": b}, cores=2).tensors["c"]
    np.testing.assert_array_equal(c, a.astype(int) @ b[1])


def test_a_result_in_fp6():
    inputs = {"a": np.float16([[1], [2]]), "b": np.float16([[0.3, 1.5, 5]])}
    result = npu.run(
        {"hardware": "textbook", "kernel": "matmul", "params": {"out_dtype": "fp6_e2m3"}, "inputs": inputs}
    )
    assert "is 7.5 and should be 10.0" in result.diagnostics[0].message
    c = result.tensors["c"]
    assert c.tolist() == [[0.25, 1.5, 5], [0.625, 3, 7.5]]


def test_w8a16_takes_its_types_from_the_inputs():
    a, b = integers(2, (5, 100), (100, 30))
    inputs = {"a": np.float16(a / 4), "b": b, "scale_b": np.full(30, 2**-6, np.float32)}
    c = run({}, "quant_matmul", inputs=inputs).tensors["c"]
    np.testing.assert_array_equal(c, np.float16(a.astype(float) @ b / 256))


def test_sparse_weights_with_every_pattern_of_zeros():
    patterns = [[int(bit) for bit in f"{mask:04b}"] for mask in range(16) if mask.bit_count() <= 2]
    a, b = integers(3, (9, 44), (44, 35))
    b *= np.int8(patterns).reshape(-1, 1)
    np.testing.assert_array_equal(run({"sparse": True}, inputs={"a": a, "b": b}).tensors["c"], a.astype(int) @ b)
    b[4:8, 2] = 1
    with pytest.raises(npu.InputError, match=r"b\[4:8, 2\] has more"):
        run({"sparse": True}, inputs={"a": a, "b": b})


def test_each_mx_block_gets_its_own_scale():
    rng = np.random.default_rng(4)
    a, b = (
        rng.choice([-6, -1.5, 0.5, 3], (rows, 6, 32)) * 2.0 ** rng.integers(-3, 3, (rows, 6, 1)) for rows in (20, 50)
    )
    a, b = np.float32(a.reshape(20, -1)), np.float32(b.reshape(50, -1).T)
    params = {"dtype": "mxfp4_e2m1", "l1_tile": [16, 64, 64], "l1_k_scale": 128}
    np.testing.assert_array_equal(run(params, hardware="ascend950pr", inputs={"a": a, "b": b}).tensors["c"], a @ b)


@pytest.mark.parametrize(("rule", "value"), [("floor", 112), ("round_up", 128)])
def test_scenario_21_the_scale_rule_is_applied_and_recorded(rule, value):
    inputs = {"a": np.float32([[127.99999]]), "b": np.float32([[1]])}
    result = run({"dtype": "mxfp8_e5m2", "scale_rule": rule}, hardware="ascend950pr", inputs=inputs)
    assert (result.tensors["c"].item(), result.params["scale_rule"]) == (value, rule)


@pytest.mark.parametrize("hardware", CHIPS)
def test_scenario_17_a_zero_token_has_zero_codes_and_a_finite_scale(hardware):
    x = np.float16([[127, 0.5, 1.5, -2.5], [0, 0, 0, 0], [-254, 3, 1, 100]])
    steps = [
        {"name": "pack", "kernel": "quantize_per_token", "bind": {"x": "x", "q": "q", "scale": "scale"}},
        {"name": "use", "kernel": "quant_matmul", "params": {"n": 5}, "bind": {"a": "q", "scale_a": "scale", "c": "c"}},
    ]
    result = npu.run({"hardware": hardware, "steps": steps, "inputs": {"x": x}})
    assert not result.diagnostics
    assert result.tensors["q"].tolist() == [[127, 0, 2, -2], [0, 0, 0, 0], [-127, 2, 0, 50]]
    assert result.tensors["scale"].tolist() == [1, 2.0**-126, 2]
    assert not result.tensors["c"][1].any()


@pytest.mark.parametrize("shape", [[70, 333], [2, 20001]])
def test_tokens_of_any_length_are_quantized(shape):
    tensors = run({"shape": shape, "out_dtype": "int4"}, "quantize_per_token").tensors
    assert (np.abs(tensors["q"]).max(axis=1) == 7).all()
    assert (np.abs(tensors["x"] / tensors["scale"][:, None] - tensors["q"]) <= 0.5).all()


@pytest.mark.parametrize("rule", ["floor", "round_up"])
@pytest.mark.parametrize(
    ("hardware", "name"), [("ascend950pr", "fp4_e2m1"), ("ascend950pr", "fp8_e5m2"), ("textbook", "fp6_e2m3")]
)
def test_the_chip_quantizes_to_mx_as_the_host_does(hardware, name, rule):
    rng = np.random.default_rng(5)
    x = np.float32(rng.standard_normal((40, 128)) * 2.0 ** rng.integers(-140, 120, (40, 1)))
    x[0, :8] = 6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5
    x[1, :3] = 6, 2.5 + 2**-20, 0.75 - 2**-20  # rounding these twice would make ties of them
    x[:2, 8:], x[1, 3:8], x[2], x[3, 0], x[4, 40], x[5, 0] = 0, 0, 0, np.inf, np.nan, 3.4e38
    params = {"out_dtype": f"mx{name}", "scale_rule": rule}
    tensors = run(params, "quantize_mx", hardware, inputs={"x": x}).tensors
    elements, scales = mx_quantize(x, npu.as_dtype(name), rule)
    np.testing.assert_array_equal(tensors["elements"], elements)
    np.testing.assert_array_equal(tensors["scales"], scales)
    if name == "fp4_e2m1":
        assert tensors["elements"][:2, :8].tolist() == [[6, 0, 1, 1, 2, 2, 4, 4], [6, 3, 0.5, 0, 0, 0, 0, 0]]


@pytest.mark.parametrize("hardware", ["ascend910", "ascend910b2", "textbook"])
@pytest.mark.parametrize("out_dtype", ["fp32", "fp16"])
@pytest.mark.parametrize("split_k", [1, 2])
def test_a_float_addend_keeps_its_fraction_beside_an_integer_product(hardware, out_dtype, split_k):
    inputs = {"a": np.ones((2, 64), np.int8), "b": np.ones((64, 3), np.int8), "addend": np.full((2, 3), 0.25)}
    params = {"out_dtype": out_dtype, "split_k": split_k, "l1_tile": [16, 32, 32]}
    assert (run(params, hardware=hardware, inputs=inputs).tensors["c"] == 64.25).all()
