"""The default check passes right kernels, and fails each bug that is planted in them."""

from pathlib import Path

import numpy as np
import pytest

import npusim as npu
from npusim.dtypes import TYPES
from npusim.isa.formats import largest, round_to, spacing
from npusim.runner import load_plan
from npusim.runner.execution import execute

SIZE = 1000
ANY_CAST = {"base": "ascend950pr", "vector.casts.fp32": list(TYPES.keys() - {"hf32", "bit"})}
ANY_CAST |= {f"vector.cast_modes.fp32.{name}": ["rint", "trunc"] for name in ("fp8_e4m3", "fp8_e5m2")}


def check(body, reference, inputs, dtype, shape=None, hardware="ascend950pr", types=None):
    """Runs `body(core, y, *inputs)` on UB tensors, against a reference that states no tolerance."""

    @npu.kernel
    def kernel(core, tensors):
        held = [core.ub.alloc(tensors[name].shape, tensors[name].dtype) for name in inputs]
        for name, view in zip(inputs, held, strict=True):
            core.copy(view, tensors[name])
        out = core.ub.alloc(tensors["y"].shape, dtype)
        core.fill(out.reinterpret("int16"), 0)
        body(core, out, *held)
        core.copy(tensors["y"], out)

    @kernel.tensors
    def _():
        found = {name: npu.Input(values.shape, types or values.dtype) for name, values in inputs.items()}
        return {**found, "y": npu.Output(shape or next(iter(inputs.values())).shape, dtype)}

    kernel.reference(lambda tensors: {"y": reference(*(tensors[name] for name in inputs))})
    result = npu.run({"hardware": hardware, "kernel": kernel, "cores": 1, "inputs": inputs})
    assert {each.kind for each in result.diagnostics} <= {"mismatch"}
    return result.check.passed


def normal(seed, shape, dtype="fp32", mean=0):
    return round_to(np.random.default_rng(seed).normal(mean, 1, shape), dtype)


@pytest.mark.parametrize("dtype", sorted(TYPES.keys() - {"bit", "hf32"}))
@pytest.mark.parametrize("bug", [None, "tail", "rounding", "scale", "swapped"])
def test_a_planted_bug_fails_in_every_format(dtype, bug):
    """y = (a - b) * scale, computed in fp32 and cast. The scale's step is that of the output's type."""
    is_float, rng = TYPES[dtype].is_float, np.random.default_rng(0)
    top = min(largest(dtype), 1000) / 4
    a, b = (round_to(rng.uniform(low * top, high * top, 1024), "bf16") for low, high in ((0.5, 1), (0, 0.4)))
    scale = 1.25 if dtype != "fp32" else 1.0
    if dtype == "fp32":
        a, b = round_to(a * np.pi / 4, dtype), np.float32(b * 0)

    def body(core, y, a, b):
        n = 1008 if bug == "tail" else 1024
        if dtype != "fp32" or bug == "swapped":
            core.sub(a, *((b, a) if bug == "swapped" else (a, b)))
        step = float(spacing(scale, dtype)) if is_float else 1 / top
        product = y[:n] if dtype == "fp32" else a[:n]
        core.mul(product, a[:n], scale + step * (bug == "scale"))
        if dtype != "fp32" or bug == "rounding":
            core.cast(y[:n], product, mode="trunc" if bug == "rounding" else "rint")

    def reference(a, b):
        exact = (a.astype(float) - b) * scale
        return exact if is_float else np.rint(exact).astype(np.int64)

    assert check(body, reference, {"a": a, "b": b}, dtype, hardware=ANY_CAST) == (bug is None)


@pytest.mark.parametrize("swapped", [False, True])
def test_a_mask_must_be_exact(swapped):
    def body(core, y, a, b):
        core.compare(y, *((b, a) if swapped else (a, b)), "lt")

    assert check(body, np.less, {"a": normal(0, 256), "b": normal(1, 256)}, "bit") != swapped


@pytest.mark.parametrize("dtype", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize("scale", [0.1, 1 / 3, 2.0, 3.0])
@pytest.mark.parametrize("steps", [0, 1, -1])
def test_one_product_must_be_correctly_rounded(dtype, scale, steps):
    used = float(round_to(scale, dtype) + steps * spacing(scale, dtype))
    inputs = {"x": normal(0, 1024, dtype)}
    passed = check(
        lambda core, y, x: core.mul(y, x, used), lambda x: x.astype(float) * scale, inputs, dtype, types=dtype
    )
    assert passed == (steps == 0)


def per_row(core, call, x):
    """A reduction of each row."""
    values = core.ub.alloc(len(x), x.dtype)
    call(values, x, scratch=core.ub.alloc((len(x), 256 if x.shape[1] <= 512 else 1024), x.dtype))
    return values


def spread(core, values):
    blocks = core.ub.alloc((len(values), values.dtype.per_block), values.dtype)
    core.broadcast(blocks, values)
    return blocks


def softmax(core, y, x, n=None):
    core.sub(y, x, spread(core, per_row(core, core.reduce_max, x)))
    core.exp(y, y)
    core.div(y, y, spread(core, per_row(core, core.reduce_sum, y[:, :n])))


def exact_softmax(x):
    e = np.exp(x - x.max(1, keepdims=True))
    return e / e.sum(1, keepdims=True)


def layernorm(core, y, x, n=None, unstable=False):
    mean = per_row(core, core.reduce_sum, x[:, :n])
    core.mul(mean, mean, 1 / x.shape[1])
    core.sub(y, x, spread(core, mean))
    core.mul(x, *([x, x] if unstable else [y, y]))
    variance = per_row(core, core.reduce_sum, x)
    core.mul(variance, variance, 1 / y.shape[1])
    if unstable:
        core.mul(mean, mean, mean)
        core.sub(variance, variance, mean)
    core.sqrt(variance, variance)
    core.div(y, y, spread(core, variance))


def exact_layernorm(x):
    return (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True)


@pytest.mark.parametrize("dtype", ["fp16", "fp32"])
@pytest.mark.parametrize(("body", "reference"), [(softmax, exact_softmax), (layernorm, exact_layernorm)])
@pytest.mark.parametrize("precise", [True, False])
def test_long_arithmetic_passes_and_a_dropped_tail_does_not(dtype, body, reference, precise):
    inputs = {"x": normal(0, (16, 400), dtype, mean=0.5)}
    wanted = (lambda x: reference(x.astype(float))) if precise else reference
    assert check(body, wanted, inputs, dtype)
    assert not check(lambda *views: body(*views, n=399 if dtype == "fp32" else 392), wanted, inputs, dtype)


def test_rounding_does_not_excuse_an_unstable_formula_or_a_narrower_type():
    inputs, wanted = {"x": normal(0, (16, 400), mean=1000)}, lambda x: exact_layernorm(x.astype(float))
    assert check(layernorm, wanted, inputs, "fp32")
    assert not check(lambda *views: layernorm(*views, unstable=True), wanted, inputs, "fp32")

    def through_fp16(core, y, x):
        core.cast(narrow := core.ub.alloc(x.shape, "fp16"), x)
        core.cast(y, narrow)

    assert not check(through_fp16, lambda x: x, {"x": normal(0, 256)}, "fp32")
    assert check(through_fp16, np.float16, {"x": normal(0, 256)}, "fp32")


def test_errors_follow_a_value_through_registers():
    def body(core, y, x, n=SIZE):
        total = core.ub.alloc(1, "fp32")
        core.reduce_sum(total, x[:n], scratch=core.ub.alloc(512, "fp32"))
        core.sub(y, x, core.load(total[0]) / SIZE)

    inputs, wanted = {"x": normal(0, SIZE, mean=3)}, lambda x: x - x.mean(dtype=float)
    assert check(body, wanted, inputs, "fp32")
    assert not check(lambda *views: body(*views, n=SIZE - 1), wanted, inputs, "fp32")


def test_a_function_has_an_error_of_its_own_even_where_every_result_is_whole():
    inputs = {"x": normal(0, 1024, mean=30)}
    assert check(lambda core, y, x: core.exp(y, x), lambda x: np.exp(x.astype(float)), inputs, "fp32")


def test_a_sum_of_ones_is_exact():
    ones = {"x": np.ones((16, 2000), np.float16)}
    assert not check(
        lambda core, y, x: core.copy(y, per_row(core, core.reduce_sum, x[:, :1999])),
        lambda x: x.sum(1),
        ones,
        "fp16",
        16,
    )


@pytest.mark.parametrize("seed", range(4))
def test_the_pto_matmul_passes_against_a_float64_product(seed):
    path, overrides = Path(__file__).parents[2] / "programs/pto/matmul.yaml", {"seed": seed}
    a, b = (npu.run(path, overrides=overrides).tensors[name].astype(float) for name in "ab")
    a, b = a.reshape(64, 256), b.reshape(256, 64)
    assert npu.run(path, overrides={**overrides, "expect.c": a @ b}).check.passed
    assert npu.run(path, overrides={**overrides, "expect.c": np.float32(a) @ np.float32(b)}).check.passed
    assert npu.run(path, overrides={**overrides, "expect.c": a[:, 1:] @ b[1:]}).check.passed is False
    assert npu.run(path, overrides={**overrides, "expect.c": a @ b * 1.0001}).check.passed is False


SMALL = {"m": 32, "n": 48, "k": 256}


@pytest.mark.parametrize(
    ("kernel", "params"),
    [
        ("matmul", SMALL | {"epilogue": "gelu", "bias": True}),
        ("matmul", SMALL | {"dtype": "hf32"}),
        ("matmul", SMALL | {"dtype": "mxfp8_e4m3", "out_dtype": "fp32"}),
        ("matmul", {"m": 16, "n": 16, "k": 16384, "out_dtype": "fp32"}),
        ("quant_matmul", SMALL | {"scaling": "per_group"}),
        ("conv2d", {"shape": [1, 16, 12, 12], "filter_shape": [16, 16, 3, 3]}),
        ("flash_attention", {"batch": 1, "heads": 1, "seq": 64, "dim": 64, "causal": True}),
        ("reduce", {"shape": [100_000], "dtype": "fp32"}),
    ],
)
def test_the_librarys_kernels_need_no_stated_tolerance(kernel, params):
    def passes(factor):
        plan = load_plan({"hardware": "ascend950pr", "kernel": kernel, "params": params, "cores": 2})
        job, stated = plan.steps[0].job, plan.steps[0].job.reference
        job.reference = lambda arrays: {name: np.multiply(it.values, factor) for name, it in stated(arrays).items()}
        return execute(plan).check.passed

    assert passes(1)
    assert not passes(1.01)


def test_expect_allows_for_the_rounding_of_inputs_and_of_earlier_steps():
    x, tensor = np.random.default_rng(0).normal(size=256), {"shape": [256], "dtype": "fp16"}

    def square(source, target):
        ops = [{"op": "copy", "dst": "t", "src": source}, {"op": "mul", "dst": "t", "a": "t", "b": "t"}]
        stream = [*ops, {"op": "copy", "dst": target, "src": "t"}]
        return {"tensors": {"t": {**tensor, "space": "ub"}}, "streams": {"vector0": stream}}

    keys = {"tensors": dict.fromkeys("xhy", tensor), "steps": [square("x", "h"), square("h", "y")], "inputs": {"x": x}}
    assert npu.run({**keys, "expect": {"h": x**2, "y": x**4}}).check.passed
    assert npu.run({**keys, "expect": {"y": x**4 * 1.01}}).check.passed is False
