"""Kernels with one planted flaw each. The first advice must name it."""

import pytest

import npusim as npu
from npusim import timing
from npusim.analysis import rewrites
from npusim.analysis.explanation import Explanation
from npusim.checks import check
from npusim.values import Machine


@npu.kernel
def exp_rows(core, x, y, depth=2, barrier=False):
    inputs, outputs = core.ub.ring(depth, (16, 512), "fp32"), core.ub.ring(depth, (16, 512), "fp32")
    for rows, columns in core.my_tiles(x.shape, (16, 512)):
        a, b = inputs.next(rows, columns), outputs.next(rows, columns)
        core.copy(a, x[rows, columns])
        core.exp(b, a)
        core.sqrt(b, b)
        if barrier:
            core.barrier()
        core.copy(y[rows, columns], b)


@exp_rows.tensors
def _(shape=(4096, 1024)):
    return {"x": npu.Input(shape, "fp32"), "y": npu.Output(shape, "fp32")}


def matmul(m, n, k, **params):
    return {"kernel": "matmul", "params": {"m": m, "n": n, "k": k, **params}}


SMALL_L2 = {"hardware": {"base": "ascend910b2", "memory.l2_size": "8MB"}}
FLAWED = {
    "a user's single buffers": ("double buffering", {"kernel": exp_rows, "params": {"depth": 1}, "l2": "warm"}),
    "a matmul's single buffers": ("double buffering", matmul(1536, 2048, 1024, l1_stages=1, l0_stages=1)),
    "a small tile": ("tile shape", matmul(1024, 1024, 1024, l1_tile=[32, 32, 256])),
    "short vectors": ("tile shape", {"kernel": "elementwise", "params": {"op": "add", "size": 1 << 21, "tile": 256}}),
    "odd rows": ("alignment", matmul(1536, 2047, 2047) | {"l2": "warm"}),
    "row-major order": ("block order", matmul(1024, 12288, 1024, swizzle=[1, 0]) | SMALL_L2),
    "few cores": ("idle cores", matmul(1536, 2048, 1024) | {"cores": 6}),
    "a barrier": ("needless barrier", {"kernel": exp_rows, "params": {"barrier": True}, "l2": "warm"}),
}


@pytest.mark.parametrize("flaw", FLAWED)
def test_the_first_advice_names_the_flaw(flaw):
    topic, run = FLAWED[flaw]
    assert Explanation(npu.run(run, timing_only=True)).advice[0].topic == topic


def test_a_quoted_gain_is_what_the_change_gives():
    run = matmul(1536, 2048, 1024) | {"cores": 6}
    advice = Explanation(npu.run(run, timing_only=True)).advice[0]
    assert advice.cycles == npu.run(run | {"cores": 24}, timing_only=True).cycles


def test_doubling_a_programs_buffers_keeps_its_values_and_equals_a_ring_of_two():
    run = {"hardware": "textbook", "kernel": exp_rows, "params": {"shape": [100, 700], "depth": 1}, "cores": 2}
    single = npu.run(run)
    doubled, tensors = rewrites.double_buffered(single._program)
    assert [tensor.name for tensor in tensors] == ["inputs", "outputs"]
    assert timing.simulate(doubled).cycles == npu.run(run, overrides={"params.depth": 2}).cycles < single.cycles
    machine, (x, y) = Machine(doubled), doubled.tensors
    machine.store(x, single.tensors["x"])
    machine.run(doubled.launches[0])
    assert (machine.load(y) == single.tensors["y"]).all() and check(doubled) == []


def test_a_barrier_that_is_needed_is_not_called_needless():
    run = {"kernel": "quantize", "params": {"shape": [512, 512]}}
    assert "needless barrier" not in [advice.topic for advice in Explanation(npu.run(run, timing_only=True)).advice]
