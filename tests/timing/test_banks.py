"""UB's banks, against the cases that Huawei's manual works through, and the vector unit's start-up."""

from math import ceil

import pytest

import npusim as npu
from npusim.hardware import load_hardware
from npusim.isa.banks import Walk, cycles_per_repeat

KB = 1024
A2, A950 = (load_hardware(name).vector.banks for name in ("ascend910b2", "ascend950pr"))


def add_cycles(dst, a, b, repeats=64):
    """Of one add between tensors at these addresses, on a chip where nothing else takes time."""
    vector = {"bytes_per_repeat": 256, "banks": A2.model_dump()}
    addresses = {"dst": dst, "a": a, "b": b}
    tensors = {f"t{at}": {"space": "ub", "shape": [64 * repeats], "dtype": "fp32", "addr": at} for at in (dst, a, b)}
    stream = [{"op": "add", **{operand: f"t{at}" for operand, at in addresses.items()}}]
    run = {"hardware": {"base": "textbook", "vector": vector}, "tensors": tensors, "streams": {"core0": stream}}
    return npu.run(run, timing_only=True).cycles


def test_sources_in_the_same_groups_halve_the_rate():
    assert add_cycles(64 * KB, 0, 16 * KB + 256) == 64
    assert add_cycles(64 * KB, 0, 16 * KB) == 128


def test_working_in_place_is_free():
    assert [add_cycles(0, 0, 64 * KB + 256, repeats) for repeats in (1, 64)] == [1, 64]


@pytest.mark.parametrize("repeats", [1, 2, 64])
def test_a_read_meets_the_write_of_the_repeat_before_if_there_is_one(repeats):
    assert add_cycles(16 * KB + 256, 0, 64 * KB + 256, repeats) == ceil(1 + 1.8 * (repeats - 1))


@pytest.mark.parametrize(("stride", "cycles"), [(1, 1), (8, 4), (16, 8), (17, 1)])
def test_blocks_in_one_group_take_turns(stride, cycles):
    walk = Walk(start=0, blocks=8, block_stride=stride, repeat_stride=1)
    assert cycles_per_repeat(A2, (walk,), None, 4) == cycles_per_repeat(A2, (), walk, 4) == cycles


@pytest.mark.parametrize(("starts", "cycles"), [((0, 8), 1), ((0, 16), 2), ((0, 8, 16), 2)])
def test_a_group_of_the_950_reads_its_two_banks_at_once(starts, cycles):
    assert cycles_per_repeat(A950, tuple(Walk(start, 8, 1, 8) for start in starts), None, 4) == cycles


def test_the_allocator_keeps_two_sources_apart_and_independent_adds_overlap():
    """On A2, an add of 64 repeats holds the unit for 66 cycles, and its result is there 20 later."""

    @npu.kernel(units="vector", sync="manual")
    def adds(core, count, dependent):
        a, b = (core.ub.alloc(4096, "fp32") for _ in range(2))
        total = core.ub.alloc(4096, "fp32", addr=64 * KB)
        for _ in range(count):
            core.add(total, a, b)
            if dependent:
                core.barrier("v")

    adds.tensors(dict)
    chip = {"base": "ascend910b2", "sync.barrier_cycles": 0}

    def cycles(count, dependent):
        run = {"hardware": chip, "kernel": adds, "cores": 1, "params": {"count": count, "dependent": dependent}}
        return npu.run(run, timing_only=True).cycles

    assert [cycles(11, dependent) - cycles(1, dependent) for dependent in (False, True)] == [660, 860]
