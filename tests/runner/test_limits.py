"""How soon a run past a limit is refused, and how near the estimates come."""

import re
import tracemalloc

import pytest

import npusim as npu
from npusim.runner import load_plan
from npusim.runner.limits import values_bytes


def test_the_estimate_counts_what_automatic_sync_will_add():
    turns = []

    @npu.kernel
    def double(core, x):
        t = core.ub.alloc(64, "fp32")
        for turn in core.my_tasks(1000):
            turns.append(turn)
            for _ in range(10):
                core.fill(t, 0)

    double.tensors(lambda: {"x": npu.Input(1, "fp32")})
    keys = {"kernel": double, "cores": 1}
    # 10,000 fills, with a barrier between every two.
    assert npu.run(keys | {"limits": {"instructions": 20_100}}, timing_only=True).instructions == pytest.approx(
        20_000, abs=2
    )
    turns.clear()
    with pytest.raises(npu.InputError) as raised:
        npu.run(keys | {"limits": {"instructions": 15_000}})
    estimate = int(re.search(r"estimated ([\d,]+)", str(raised.value))[1].replace(",", ""))
    assert estimate == pytest.approx(20_000, rel=0.01)
    assert len(turns) == 64


def test_a_program_too_large_for_memory_is_refused_within_its_first_tasks():
    turns = []

    @npu.kernel
    def load(core, x):
        t = core.ub.alloc(64, "fp32")
        for row in core.my_tasks(len(x)):
            turns.append(row)
            core.copy(t, x[row])

    load.tensors(lambda: {"x": npu.Input((10**7, 64), "fp32")})
    with pytest.raises(npu.InputError, match="needs about"):
        npu.run({"kernel": load}, timing_only=True)
    assert len(turns) == 2


@pytest.mark.parametrize("kernel", ["quantize_transpose", "dequantize"])
def test_the_memory_for_values_is_foreseen_within_a_factor_of_two(kernel):
    keys = {"kernel": kernel, "params": {"shape": [2048, 4096]}, "cores": 2}
    plan = load_plan(keys)
    foreseen = values_bytes(plan)
    tracemalloc.start()
    try:
        npu.run(keys)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak / 2 < foreseen < peak * 2


def test_an_endless_loop_of_new_instructions_is_refused_at_its_line(monkeypatch):
    monkeypatch.setattr("npusim.lang.budget._LEAST_DISTINCT", 1000)

    @npu.kernel
    def grow(core, x):
        t, size = core.ub.alloc(30_000, "fp16"), 0
        while True:
            core.fill(t[: (size := size + 1)], 0)

    grow.tensors(lambda: {"x": npu.Input(1, "fp32")})
    with pytest.raises(npu.InputError, match=r"test_limits.py:\d+: this launch has over 1,000 distinct"):
        npu.run({"kernel": grow, "cores": 1, "limits": {"instructions": 100_000}})


def test_a_scaled_integer_product_is_foreseen_with_its_expected_floats():
    params = {"m": 1024, "n": 1024, "k": 32, "dtype": "int8", "out_dtype": "int8", "out_scale": 0.001}
    assert values_bytes(load_plan({"kernel": "matmul", "params": params})) > 2**20 * (1 + 4 + 4)
