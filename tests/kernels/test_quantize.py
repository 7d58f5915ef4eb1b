"""The quantizers and the transpose, bit for bit against definitions written out here."""

import numpy as np
import pytest

import npusim as npu
from npusim.runner import load_plan
from npusim.values import Machine

CHIPS = ["ascend910b2", "ascend950pr", "ascend910", "textbook"]
SHAPES = [(1, 1), (17, 33), (1000, 777)]


def definition(x, bits):
    x, levels = x.astype(np.float32), np.float32(2 ** (bits - 1) - 1)
    absmax = np.abs(x).max()
    if not np.finfo(np.float32).tiny <= absmax < np.inf:
        return np.zeros(x.shape, np.int8), absmax
    return np.rint(levels * (x * (np.float32(1) / absmax))).astype(np.int8), absmax


def run(kernel, inputs, hardware="ascend910b2", cores=None, **params):
    result = npu.run({"hardware": hardware, "kernel": kernel, "params": params, "inputs": inputs, "cores": cores})
    assert result.diagnostics == []
    assert result.check.passed
    return result


def check_both(x, hardware="ascend910b2", bits=8, **options):
    q, absmax = definition(x, bits)
    for kernel, expected in (("quantize", q), ("quantize_transpose", q.T)):
        tensors = run(kernel, {"x": x}, hardware, bits=bits, **options).tensors
        np.testing.assert_array_equal(tensors["q"], expected, strict=True)
        np.testing.assert_array_equal(tensors["absmax"], np.array([absmax], np.float32), strict=True)


def normal(shape, dtype=np.float16):
    return np.random.default_rng(1).standard_normal(shape).astype(dtype)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("chip", CHIPS)
def test_quantizers_are_exact(chip, shape, bits):
    check_both(normal(shape), chip, bits, cores=5 if shape[0] > 100 and bits == 4 else None)


@pytest.mark.parametrize("chip", CHIPS)
def test_ties_go_to_even(chip):
    # Halves of 1/127 are not exact, so find the inputs whose scaled value is exactly a tie.
    x = np.float32(np.arange(-253, 254, 2) / 254)
    x = np.append(x[np.float32(127) * x % 1 == 0.5], np.float32(1)).reshape(1, -1)
    assert x.size > 100
    check_both(x, chip)
    assert (run("quantize", {"x": x}, chip).tensors["q"][0, :-1] % 2 == 0).all()


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("special", [0.0, -0.0, 1e-40, np.inf, -np.inf, np.nan])
def test_an_unusable_absmax_is_reported_and_gives_zeros(chip, special):
    x = normal((17, 33), np.float32) * np.float32(not np.isfinite(special))
    x[16, 32] = special
    check_both(x, chip, cores=2)
    assert not run("quantize", {"x": x}, chip, cores=2).tensors["q"].any()


@pytest.mark.parametrize("largest", [np.finfo(np.float32).tiny, np.finfo(np.float32).max])
def test_the_ends_of_the_normal_range_still_quantize(largest):
    x = np.float32([[1, -0.5, 0.25, 0]]) * largest
    check_both(x)
    assert run("quantize", {"x": x}).tensors["q"][0, 0] == 127


def test_fp16_subnormals_are_normal_in_fp32():
    check_both(np.array([[3, -1, 2]], np.int16).clip(0).view(np.float16))


@pytest.mark.parametrize("kernel", ["quantize", "quantize_transpose"])
def test_4_bit_codes_are_packed_low_nibble_first_and_padded_with_zero(kernel):
    # Many tiles on one core, so that the last ones find other values in their buffers.
    x = np.tile(np.float16([[1, -2, 7], [3, 4, -7], [5, 6, -1]]), (43, 43))
    plan = load_plan({"kernel": kernel, "params": {"bits": 4, "tile": 4096}, "inputs": {"x": x}, "cores": 1})
    program = plan.trace()
    machine = Machine(program.hardware)
    machine.store(plan.tensors["x"], x)
    machine.run(program.launches[0])
    stored = machine.load(plan.tensors["q"].view.as_strided((129, 130), (130, 1)).reinterpret("uint8"))
    nibbles = np.pad(x.T if "transpose" in kernel else x, ((0, 0), (0, 1))).astype(int) % 16
    np.testing.assert_array_equal(stored, nibbles[:, ::2] + 16 * nibbles[:, 1::2])


@pytest.mark.parametrize("ub", ["16KB", "64KB", "100KB", "1MB"])
def test_default_tiles_fit_any_buffer(ub):
    for kernel in ("quantize", "quantize_transpose", "dequantize", "transpose", "elementwise"):
        for dtype in ("fp16", "fp32"):
            keys = {"kernel": kernel, "params": {"shape": [500, 600], "dtype": dtype}, "cores": 2}
            use = npu.run({**keys, "hardware": {"buffers.ub": ub}}, timing_only=True).buffers["ub"]
            assert min(use.size, 2**18) / 4 < use.used <= use.size  # past that, a larger tile is no quicker


def test_bf16():
    x = (normal((40, 70), np.float32).view(np.uint32) & 0xFFFF0000).view(np.float32)
    check_both(x, dtype="bf16")


def test_any_shape_on_any_number_of_cores():
    rng = np.random.default_rng(2)
    for shape in [(1, 5001), (5001, 1), (3, 30001), *rng.integers(1, 300, (8, 2)).tolist()]:
        dtype = rng.choice([np.float16, np.float32])
        check_both(normal(shape, dtype), bits=int(rng.choice([4, 8])), cores=int(rng.integers(1, 8)))


@pytest.mark.parametrize("shape", [(99,), (3, 5, 7)])
@pytest.mark.parametrize("bits", [8, 4])
def test_quantize_takes_any_rank(shape, bits):
    x = normal(shape)
    np.testing.assert_array_equal(run("quantize", {"x": x}, bits=bits).tensors["q"], definition(x, bits)[0])


def test_the_error_is_at_most_half_a_step():
    x = normal((64, 64), np.float32)
    step = np.abs(x).max() / 127
    for kernel in ("quantize", "quantize_transpose"):
        metrics = run(kernel, {"x": x}).metrics
        assert metrics["max quantization error"] == pytest.approx(step / 2, rel=0.01)
        assert metrics["rms quantization error"] == pytest.approx(step / 12**0.5, rel=0.05)


@pytest.mark.parametrize(("bits", "dtype"), [(8, np.float16), (4, np.float32)])
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("chip", CHIPS)
def test_dequantize_is_exact(chip, shape, bits, dtype):
    q, absmax = definition(normal(shape), bits)
    expected = (q.astype(np.float32) * absmax / np.float32(2 ** (bits - 1) - 1)).astype(dtype)
    result = run("dequantize", {"q": q, "absmax": absmax}, chip, bits=bits, dtype=dtype)
    np.testing.assert_array_equal(result.tensors["x"], expected, strict=True)


def test_dequantize_scales_a_product_by_both_absmaxes():
    inputs = {"q": np.int32([[127 * 127, -127 * 254, 0]]), "absmax": [2.0], "absmax_b": [3.0]}
    assert run("dequantize", inputs).tensors["x"].tolist() == [[6, -12, 0]]


@pytest.mark.parametrize("dtype", [np.int8, np.float16, np.float32])
@pytest.mark.parametrize("shape", [*SHAPES, (8, 8), (16, 8)])
@pytest.mark.parametrize("chip", CHIPS)
def test_transpose_keeps_every_bit(chip, shape, dtype):
    x = np.random.default_rng(3).integers(0, 256, (*shape, dtype(0).itemsize), np.uint8).view(dtype)[..., 0]
    y = run("transpose", {"x": x}, chip).tensors["y"]
    assert y.shape == x.T.shape
    assert y.tobytes() == x.T.tobytes()


@pytest.mark.parametrize(
    ("kernel", "params", "cause"),
    [
        ("transpose", {"shape": [2, 3, 4]}, "two axes"),
        ("quantize_transpose", {"shape": [24]}, "two axes"),
        ("transpose", {"shape": [8, 8], "dtype": "int4"}, "1, 2 or 4 bytes"),
        ("quantize", {"shape": [8], "bits": 5}, "params.bits"),
        ("quantize", {"shape": [8], "dtype": "int8"}, "fp32, fp16 or bf16"),
        ("quantize", {"shape": [8, 0]}, "more than 0"),
    ],
)
def test_bad_parameters_name_the_cause(kernel, params, cause):
    with pytest.raises(npu.InputError, match=cause):
        npu.run({"kernel": kernel, "params": params})
