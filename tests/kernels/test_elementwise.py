import math

import numpy as np
import pytest

import npusim as npu
from npusim.kernels.elementwise import OPERATIONS

DEFINITIONS = {
    "add": lambda x, y: x + y,
    "sub": lambda x, y: x - y,
    "mul": lambda x, y: x * y,
    "div": lambda x, y: x / y,
    "max": max,
    "min": min,
    "relu": lambda x: max(x, 0),
    "abs": abs,
    "neg": lambda x: -x,
    "copy": lambda x: x,
    "exp": math.exp,
    "ln": math.log,
    "sqrt": math.sqrt,
    "gelu": lambda x: x / 2 * (1 + math.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "silu": lambda x: x / (1 + math.exp(-x)),
    "sigmoid": lambda x: 1 / (1 + math.exp(-x)),
}


def run(hardware="ascend910b2", inputs=None, timing_only=False, cores=None, **params):
    keys = {"hardware": hardware, "kernel": "elementwise", "params": params, "inputs": inputs, "cores": cores}
    result = npu.run(keys, timing_only=timing_only)
    assert result.diagnostics == []
    return result


def test_every_operation_has_a_definition_here():
    assert set(OPERATIONS) == set(DEFINITIONS)


@pytest.mark.parametrize(("dtype", "ulp"), [("fp16", 2**-10), ("bf16", 2**-7), ("fp32", 2**-19)])
@pytest.mark.parametrize("op", DEFINITIONS)
def test_operations_match_their_definitions(op, dtype, ulp):
    result = run(op=op, size=561, dtype=dtype, tile=128, cores=2)
    operands = [result.tensors[name].tolist() for name in "xy" if name in result.tensors]
    assert result.check.passed
    np.testing.assert_allclose(result.tensors["z"], list(map(DEFINITIONS[op], *operands)), rtol=ulp, atol=1e-6)


@pytest.mark.parametrize("size", [1, 561, 777_000])
@pytest.mark.parametrize("chip", ["ascend910b2", "ascend950pr", "ascend910", "textbook"])
def test_add_is_exact_on_every_chip(chip, size):
    tensors = run(chip, op="add", size=size).tensors
    np.testing.assert_array_equal(tensors["z"], tensors["x"] + tensors["y"], strict=True)


@pytest.mark.parametrize("op", ["gelu", "silu", "sigmoid"])
def test_values_near_the_limits_of_fp16(op):
    result = run(op=op, inputs={"x": np.float16([-65504, -300, -12, -1e-7, 0, 1e-7, 11, 12, 300, 65504])})
    assert result.check.passed
    assert not np.isnan(result.tensors["z"]).any()


def test_an_exp_that_overflows_fp16_fails_its_check():
    x = np.float16([-65504, -12, 0, 11, 12])
    result = npu.run({"kernel": "elementwise", "params": {"op": "exp"}, "inputs": {"x": x}})
    (mismatch,) = result.diagnostics
    assert "1 of the 5 elements" in mismatch.message and "z[4], which is inf" in mismatch.message


def test_integers_and_the_shape_come_from_the_inputs():
    x = np.arange(12, dtype=np.int32).reshape(3, 4)
    np.testing.assert_array_equal(run(op="mul", inputs={"x": x, "y": x}).tensors["z"], x * x, strict=True)


def test_any_tile_gives_the_same_values():
    for tile, stages in [(1, 1), (100, 3), (126, 2), (5000, 1)]:
        assert run(op="add", size=333, tile=tile, stages=stages, cores=2).check.max_abs_error == 0


def test_two_stages_overlap_the_pipes():
    # Each of the four tiles: 2 × 128 cycles to load, 8 to add and 128 to store.
    cycles = {
        stages: run("textbook", op="add", size=4 * 4096, tile=4096, stages=stages, cores=1).cycles for stages in (1, 2)
    }
    assert cycles == {2: 4 * 256 + 8 + 128, 1: 4 * (256 + 8) + 128}


def test_a_tile_that_does_not_fit_is_refused():
    with pytest.raises(npu.ProgramError) as refusal:
        run(op="add", size=10**6, dtype="fp32", tile=48000, stages=1)
    assert refusal.value.diagnostics[0].kind == "capacity"
    assert run(op="add", size=10**6, dtype="fp32", tile=16384, stages=1).buffers["ub"].used == 196608


@pytest.mark.parametrize(("params", "what"), [({"shape": [3, 17]}, "a row"), ({"size": 400, "tile": 101}, "a tile")])
def test_part_of_a_byte_is_refused_by_its_parameter(params, what):
    with pytest.raises(npu.InputError, match=f"{what} of fp4_e2m1 fills whole bytes only at multiples of 2"):
        run("textbook", op="add", dtype="fp4_e2m1", **params)


@pytest.mark.parametrize("size", [17, 4000, 9001])
def test_fp6_whose_tiles_end_off_a_block(size):
    result = run("textbook", op="add", dtype="fp6_e3m2", size=size)
    assert result.check.passed and not result.diagnostics
