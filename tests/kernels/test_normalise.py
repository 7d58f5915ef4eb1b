"""Softmax and the norms, against the plain formulas in float64."""

import numpy as np
import pytest

import npusim as npu
from npusim.isa.formats import epsilon, round_to

CHIPS = "ascend910b2", "ascend950pr"
NORMS = "layernorm", "rmsnorm", "batchnorm"
rng = np.random.default_rng(8)


def formula(kernel, tensors, eps=1e-5):
    x = tensors["x"].astype(np.float64)
    if kernel == "softmax":
        with np.errstate(invalid="ignore"):
            powers = np.exp(x - x.max(-1, keepdims=True))
        return powers / powers.sum(-1, keepdims=True)
    axes, shape = ((0, *range(2, x.ndim)), (-1,) + (1,) * (x.ndim - 2)) if kernel == "batchnorm" else (-1, -1)
    gamma = tensors["gamma"].reshape(shape)
    if kernel == "rmsnorm":
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * gamma
    standard = (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + eps)
    return standard * gamma + tensors["beta"].reshape(shape)


def check(kernel, hardware, x=None, cores=4, **params):
    inputs = {} if x is None else {"x": x}
    result = npu.run({"hardware": hardware, "kernel": kernel, "params": params, "inputs": inputs, "cores": cores})
    assert not result.diagnostics and result.check.passed
    wanted, ulp = formula(kernel, result.tensors, params.get("eps", 1e-5)), epsilon(result.params["dtype"])
    atol = 1e-7 if kernel == "softmax" else max(1e-5, ulp)
    np.testing.assert_allclose(result.tensors["y"], wanted, rtol=ulp + 1e-5, atol=atol)
    return result


@pytest.mark.parametrize("hardware", CHIPS)
@pytest.mark.parametrize("kernel", ["softmax", *NORMS])
@pytest.mark.parametrize(
    ("shape", "dtype"), [([33, 1], "fp16"), ([5, 3, 7], "bf16"), ([37, 1001], "fp16"), ([2, 70001], "fp32")]
)
def test_odd_shapes(kernel, hardware, shape, dtype):
    check(kernel, hardware, shape=shape, dtype=dtype)


@pytest.mark.parametrize("seed", range(24))
def test_any_tiling_gives_the_same_answer(seed):
    pick = np.random.default_rng(seed)
    kernel = ["softmax", *NORMS][seed % 4]
    shape = [int(pick.integers(1, 7)) for _ in range(pick.integers(1, 3))] + [int(pick.integers(2, 1500))]
    tile = [int(pick.integers(1, 6)), int(pick.integers(1, 700))]
    if tile[1] < 40:
        shape[-1] = shape[-1] % 100 + 2
    chip, dtype = pick.choice([*CHIPS, "textbook"]), pick.choice(["fp16", "bf16", "fp32"])
    check(kernel, str(chip), shape=shape, dtype=str(dtype), tile=tile, stages=int(pick.integers(1, 4)))


@pytest.mark.parametrize("kernel", ["layernorm", "batchnorm"])
@pytest.mark.parametrize("shape", [(6, 300), (3, 4097), (2, 60001), (4, 3, 50)])
@pytest.mark.parametrize(("dtype", "mean", "deviation"), [("fp32", 1e4, 1e-2), ("fp16", 2000, 1), ("fp16", 6e4, 0)])
def test_a_large_mean_does_not_swamp_a_small_variance(kernel, shape, dtype, mean, deviation):
    if kernel == "batchnorm" and len(shape) == 2:
        shape = shape[::-1]
    check(kernel, CHIPS[0], round_to(mean + deviation * rng.standard_normal(shape), dtype))


def test_an_outlier_in_the_first_tile_costs_no_accuracy():
    x = rng.standard_normal((2, 100_000)).astype(np.float32)
    x[:, 0] = 1e5
    check("layernorm", CHIPS[0], x)


def test_squares_that_overflow_fp16_are_summed_in_fp32():
    check("rmsnorm", CHIPS[0], np.float16(rng.uniform(-65504, 65504, (3, 999))), eps=1e-6)


@pytest.mark.parametrize("hardware", CHIPS)
@pytest.mark.parametrize("length", [5, 700, 90_000])
def test_softmax_of_extreme_logits(hardware, length):
    x = np.float16(rng.choice([65504, 65472, -65504], (5, length)))
    x[1] = -65504
    x[2, :-1] = -np.inf  # whole tiles of it, in the long case
    x[3, ::2] = -np.inf
    x[4] = -np.inf
    y = check("softmax", hardware, x, cores=10).tensors["y"]
    assert y[2, -1] == 1 and not y[2, :-1].any() and np.isnan(y[4]).all()


def test_a_team_shares_rows_that_are_fewer_than_the_cores():
    source = {"kernel": "softmax", "params": {"shape": [2, 400_000]}}
    shared = npu.run(source, timing_only=True)
    alone = npu.run(source, timing_only=True, overrides={"params.team": 1})
    assert shared.params["team"] > 8 and shared.cycles < alone.cycles / 3


@pytest.mark.parametrize("kernel", ["softmax", "layernorm", "rmsnorm"])
@pytest.mark.parametrize("shape", [[301, 128], [150, 256], [700, 64], [333, 100], [5, 8192]])
def test_a_core_that_takes_several_tiles_through_both_of_its_buffers(kernel, shape):
    result = check(kernel, CHIPS[0], shape=shape, cores=1)
    assert result.params["tile"][0] < shape[0]


@pytest.mark.parametrize("team", [1, 3])
def test_columns_summed_over_uneven_tiles_and_bands(team):
    check("batchnorm", CHIPS[0], shape=[203, 150], tile=[64, 32], team=team, cores=3)


def test_y_that_exceeds_l2_is_right_and_crosses_hbm_only_by_its_excess():
    chip = {"base": CHIPS[0], "memory": {"l2_size": 3 << 18}}
    result = check("softmax", chip, shape=[512, 1024], tile=[8, 1024])
    x_and_excess = 2 * 512 * 1024 + (1 << 18)
    assert result.rates["hbm"].achieved * result.time_us * 1000 == pytest.approx(x_and_excess)


def test_rows_that_fit_are_read_once():
    result = npu.run({"kernel": "softmax", "params": {"shape": [96, 4096]}}, timing_only=True)
    assert result.rates["gm"].achieved * result.time_us * 1000 == pytest.approx(2 * 96 * 4096 * 2)


@pytest.mark.parametrize(
    ("kernel", "params", "message"),
    [
        ("softmax", {"shape": [4, 4], "dtype": "int8"}, "fp32, fp16 or bf16, not int8"),
        ("batchnorm", {"shape": [4]}, r"x is \[batch, channels"),
        ("layernorm", {"shape": [4, 64], "team": 3}, "a team of 3 needs"),
        ("rmsnorm", {"shape": [4, 64], "eps": -1}, "eps"),
    ],
)
def test_refusals(kernel, params, message):
    with pytest.raises(npu.InputError, match=message):
        npu.run({"kernel": kernel, "params": params})
