"""Layouts, groups, biases and scales, each against a plain NumPy formula of its own."""

import numpy as np
import pytest

import npusim as npu

CHIPS = ["ascend910b2", "ascend950pr", "ascend910"]


def run(kernel, params, inputs=None, hardware="ascend910b2"):
    result = npu.run({"kernel": kernel, "params": params, "inputs": inputs, "hardware": hardware, "cores": 3})
    assert not result.diagnostics and result.check.passed
    return result


def small(seed, *shape, dtype=np.float16):
    """Whole numbers, whose sums are exact in every type here."""
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(dtype)


@pytest.mark.parametrize("layout", ["col", "nz"])
@pytest.mark.parametrize(
    ("hardware", "more"),
    [
        *((chip, {}) for chip in CHIPS),
        ("ascend910b2", {"split_k": 2, "out_dtype": "fp32", "l1_tile": [32, 32, 32]}),
        ("ascend950pr", {"handover": "ub", "epilogue": "add", "l1_tile": [16, 32, 32]}),
        ("ascend910b2", {"out_dtype": "int8", "out_scale": 1.0}),
    ],
)
def test_matmul_stores_c_in_any_layout(hardware, more, layout):
    a, b, addend = small(0, 37, 70), small(1, 70, 83), small(2, 37, 83) * ("epilogue" in more)
    inputs = {"a": a, "b": b} | ({"addend": addend} if "epilogue" in more else {})
    result = run("matmul", {"layout_c": layout, **more}, inputs, hardware)
    assert np.array_equal(result.tensors["c"], (a @ b + addend).clip(-128, 127))
    assert {tensor.name: tensor.layout for tensor in result.program.tensors}["c"] == layout


def test_a_matmul_reads_the_last_ones_c_as_it_was_stored():
    first = {"kernel": "matmul", "params": {"m": 40, "n": 50, "k": 30, "layout_c": "nz"}, "bind": {"c": "h"}}
    second = {"kernel": "matmul", "params": {"n": 20, "layout_a": "nz"}, "bind": {"a": "h"}}
    result = npu.run({"steps": [first, second]})
    assert not result.diagnostics and all(step.check.passed for step in result.steps)


@pytest.mark.parametrize("shape_b", [(3, 40), (3,)])
def test_each_group_has_scales_of_its_own(shape_b):
    a, b = small(0, 50, 64, dtype=np.int8), small(1, 3, 64, 40, dtype=np.int8)
    scale_a, scale_b = 2.0 ** small(2, 50 if len(shape_b) == 2 else 1), 2.0 ** small(3, *shape_b)
    inputs = {"a": a, "b": b, "scale_a": np.float32(scale_a), "scale_b": np.float32(scale_b)}
    c = run("grouped_matmul", {"group_sizes": [19, 0, 31], "out_dtype": "fp32"}, inputs).tensors["c"]
    group = np.repeat([0, 2], [19, 31])
    products = np.einsum("mk,mkn->mn", a.astype(int), b[group].astype(int))
    assert np.array_equal(c, products * scale_a[:, None] * scale_b.reshape(3, -1)[group])


@pytest.mark.parametrize(
    ("kernel", "params", "hardware"),
    [
        ("quantize", {}, "ascend910b2"),
        ("quantize", {"bits": 4}, "ascend910b2"),
        ("quantize_transpose", {"bits": 4}, "ascend910b2"),
        ("quantize_per_token", {}, "ascend910b2"),
        ("quantize_mx", {}, "ascend950pr"),
    ],
)
def test_a_quantizer_gives_the_same_codes_from_columns(kernel, params, hardware):
    x = np.float16(np.random.default_rng(0).standard_normal((45, 131)))
    rows, columns = (run(kernel, params | {"layout": layout}, {"x": x}, hardware) for layout in ("row", "col"))
    assert all(np.array_equal(rows.tensors[name], columns.tensors[name]) for name in rows.checked["outputs"])


@pytest.mark.parametrize("method", ["gather", "tree", "atomic"])
def test_reduce_finds_a_minimum(method):
    x = np.float32(np.random.default_rng(0).uniform(5, 9, 5000))
    assert run("reduce", {"op": "min", "method": method}, {"x": x}).tensors["y"].item() == x.min()


@pytest.mark.parametrize(
    ("hardware", "dtype", "groups", "tiles"),
    [
        *((chip, np.float16, 2, {}) for chip in CHIPS),
        ("ascend910b2", np.float32, 6, {"images": 2, "tile": [2, 5, 7]}),
        ("ascend910b2", np.int8, 3, {}),
        ("ascend910", np.int8, 1, {"images": 3, "tile": [12, 2, 7], "channels_per_load": 4}),
    ],
)
def test_conv2d_with_groups_bias_and_relu(hardware, dtype, groups, tiles):
    x, w = small(0, 3, 6, 5, 7, dtype=dtype), small(1, 12, 6 // groups, 3, 3, dtype=dtype)
    bias = small(2, 12, dtype=np.int32) * 100_000 if dtype is np.int8 else small(2, 12, dtype=dtype)
    params = {"padding": 1, "groups": groups, "relu": True, **tiles}
    y = run("conv2d", params, {"x": x, "w": w, "bias": bias}, hardware).tensors["y"]
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3))
    parts = zip(np.split(windows.astype(int), groups, 1), np.split(w.astype(int), groups), strict=True)
    sums = np.concatenate([np.einsum("nchwrs,fcrs->nfhw", *part) for part in parts], 1)
    assert np.array_equal(y, np.maximum(sums + bias[:, None, None], 0))


@pytest.mark.parametrize(
    ("filters", "cause"), [([8, 6, 1, 1], "6 in each of 2 groups"), ([7, 3, 1, 1], "equal groups")]
)
def test_conv2d_refuses_groups_that_do_not_come_out_even(filters, cause):
    with pytest.raises(npu.InputError, match=cause):
        run("conv2d", {"shape": [1, 6, 4, 4], "filter_shape": filters, "groups": 2})


@pytest.mark.parametrize("hardware", CHIPS)
def test_attention_gives_the_same_from_repacked_rows(hardware):
    params = {"heads": 2, "kv_heads": 1, "seq": 40, "dim": 19, "block_q": 32, "block_kv": 32, "kv_splits": 1}
    plain, repacked = (run("flash_attention", params | {"repack": on}, None, hardware) for on in (False, True))
    assert np.array_equal(plain.tensors["o"], repacked.tensors["o"])


@pytest.mark.parametrize("length", [9, 16, 20, 33, 48, 63])
@pytest.mark.parametrize(("kernel", "dtype"), [("softmax", "fp16"), ("layernorm", "fp32"), ("layernorm", "bf16")])
def test_short_rows_are_folded_rightly(kernel, dtype, length):
    run(kernel, {"shape": [70, length], "dtype": dtype, "tile": [16, length]})
