"""Sums and maxima across cores, and the barriers that they rest on."""

import numpy as np
import pytest

import npusim as npu
from tests.support import checked

METHODS = "gather", "tree", "atomic"


def reduce(x, cores=None, hardware="ascend910b2", **params):
    result = npu.run({"hardware": hardware, "kernel": "reduce", "params": params, "inputs": {"x": x}, "cores": cores})
    assert not result.diagnostics and result.check.passed
    return result.tensors["y"][0]


@pytest.mark.parametrize("hardware", ["ascend910b2", "ascend950pr", "textbook"])
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("size", "cores"), [(1, None), (30_011, 7), (5000, 1)])
def test_every_method_is_exact_on_whole_numbers(hardware, method, size, cores):
    x = np.float16(np.random.default_rng(size).integers(-200, -1, size))  # the sum is far beyond fp16
    assert reduce(x, cores, hardware, method=method, tile=1000) == x.sum(dtype=np.float64)
    assert reduce(x, cores, hardware, method=method, op="max", tile=1000) == x.max()


@pytest.mark.parametrize("method", METHODS)
def test_infinity_and_nan(method):
    x = np.full(9000, -np.inf, np.float32)
    assert reduce(x, 3, method=method, op="max") == -np.inf
    x[8000] = np.nan
    assert np.isnan(reduce(x, 3, method=method, op="max"))


def test_the_methods_on_textbook():
    """32 cores each load 256 fp32 (16 cycles) and reduce them. A copy of one value takes a cycle."""

    def cycles(method):
        params = {"shape": 32 * 256, "tile": 256, "dtype": "fp32", "method": method}
        return npu.run({"hardware": "textbook", "kernel": "reduce", "params": params}, timing_only=True).cycles

    own = 16 + 1 + 1
    assert cycles("atomic") == own + 1
    assert cycles("gather") == own + 1 + 50 + 2 + 1 + 1  # store, barrier, load 128 B, reduce, store
    assert cycles("tree") == own + 5 * (1 + 10 + 1 + 1) + 1  # at each level: store, barrier of two, load, add


def test_a_chip_without_an_atomic_max_is_refused_by_name():
    with pytest.raises(npu.ProgramError, match="ascend910 has no atomic max"):
        reduce(np.float32([1]), hardware="ascend910", method="atomic", op="max")


@pytest.mark.parametrize(
    ("kind", "cores", "cycles"),
    [
        ("tree", 32, 50),
        ("tree", 17, 50),
        ("tree", 16, 40),
        ("tree", 2, 10),
        ("centralised", 32, 1600),
        ("centralised", 3, 150),
    ],
)
def test_the_all_core_barrier_on_textbook(kind, cores, cycles):
    hardware = {"base": "textbook", "sync": {"all_core_barrier": kind}}
    assert checked.run(lambda core: core.sync_all(), cores=cores, hardware=hardware).cycles == cycles


def test_a_group_barrier_holds_only_its_members():
    def body(core):
        if core.index < 4:
            core.sync_all(cores=range(4))
        else:
            core.fill(core.ub.alloc(256 * 15, "fp32"), 0)

    assert checked.run(body, cores=32, hardware="textbook").cycles == 20


@pytest.mark.parametrize("fenced", [True, False])
def test_a_fence_orders_a_store_before_a_later_load(fenced):
    def body(core, y):
        out, back = core.ub.alloc(256, "fp32"), core.ub.alloc(256, "fp32")
        core.fill(out, 1)
        checked.flag(core, "v", "mte3")
        core.copy(y, out)
        if fenced:
            core.fence()
        core.copy(back, y)

    result = checked.run(body, {"y": npu.Output(256, "fp32")}, hardware="textbook")
    assert ("race" in {found.kind for found in result.diagnostics}) != fenced
    assert result.cycles == 1 + 16 + 16 * fenced


@pytest.mark.parametrize("seed", range(40))
def test_the_language_reduces_any_tile(seed):
    """With hand-placed flags, so the barriers within a reduction have to be its own."""
    pick = np.random.default_rng(seed)
    rows, columns = int(pick.integers(1, 12)), int(pick.choice([pick.integers(1, 1200), 64 * pick.integers(1, 20)]))
    function, axis, in_place = ["sum", "max", "min"][seed % 3], [-1, 0][seed % 5 == 0], seed % 4 == 0
    values = np.float32(pick.integers(-99, 99, (rows, columns)))
    wanted = getattr(values, function)(axis)

    def body(core, x, y):
        tile, result = core.ub.alloc(x.shape, "fp32"), core.ub.alloc(y.shape, "fp32")
        scratch = tile if in_place else core.ub.alloc(rows * (columns + 8), "fp32")
        core.copy(tile, x)
        checked.flag(core, "mte2", "v")
        getattr(core, f"reduce_{function}")(result, tile, scratch, axis)
        checked.flag(core, "v", "mte3")
        core.copy(y, result)

    tensors = {"x": npu.Input(values.shape, "fp32"), "y": npu.Output(wanted.shape, "fp32")}
    result = checked.run(body, tensors, inputs={"x": values})
    assert not result.diagnostics and result.tensors["y"].tolist() == wanted.tolist()


def test_prefetch_loads_ahead():
    log = []
    for item, loaded in npu.Core.prefetch("abc", lambda item: log.append(item.upper()) or item * 2):
        log.append(loaded)
        assert loaded == item * 2
    assert log == ["A", "B", "aa", "C", "bb", "cc"]
