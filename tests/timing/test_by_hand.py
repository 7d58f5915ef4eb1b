"""Short programs on `textbook`, worked by hand: 64 B a cycle on every path, and 256 fp32 lanes or 16³ a cycle."""

import random

import pytest

import npusim as npu


def streams(tensors, *ops, sync="auto", hardware="textbook", cores=("core0",)):
    run = {"hardware": hardware, "tensors": tensors, "sync": sync, "streams": {core: list(ops) for core in cores}}
    return npu.run(run, timing_only=True)


def fp32(space, *shape):
    return {"space": space, "shape": list(shape), "dtype": "fp32"}


def copy(dst, src):
    return {"op": "copy", "dst": dst, "src": src}


def flag(op, source, target):
    return {"op": op, "from": source, "to": target, "id": 0}


VECTORS = {"x": fp32("gm", 4096), "y": fp32("gm", 4096), "t": fp32("ub", 4096), "u": fp32("ub", 4096)}
LOAD, DOUBLE, STORE = copy("t", "x"), {"op": "add", "dst": "t", "a": "t", "b": "t"}, copy("y", "t")


def test_load_add_store():
    result = streams(VECTORS, LOAD, DOUBLE, STORE)
    assert result.cycles == 256 + 16 + 256
    assert result.time_us == 0.528
    assert result.pipes["core.mte2"] == (256, 0, 272)
    assert result.pipes["core.v"] == (16, 256, 256)
    assert result.pipes["core.mte3"] == (256, 272, 0)


def test_pipes_overlap_unless_something_orders_them():
    assert streams(VECTORS, LOAD, DOUBLE, STORE, sync="manual").cycles == 256
    barrier = {"op": "barrier", "pipe": "all"}
    assert streams(VECTORS, LOAD, DOUBLE, barrier, STORE, sync="manual").cycles == 256 + 256


def test_a_set_holds_up_nothing_and_covers_only_earlier_work():
    ops = [LOAD, flag("set_flag", "mte2", "v"), copy("u", "x"), flag("wait_flag", "mte2", "v"), DOUBLE]
    result = streams(VECTORS, *ops, sync="manual")
    assert result.cycles == 512
    assert result.pipes["core.v"] == (16, 256, 240)


def test_a_wait_may_be_issued_before_its_set():
    ops = [flag("wait_flag", "mte2", "v"), DOUBLE, LOAD, flag("set_flag", "mte2", "v")]
    assert streams(VECTORS, *ops, sync="manual").cycles == 256 + 16


@pytest.mark.parametrize(("adds", "stalled"), [(33, 0), (34, 16), (40, 7 * 16)])
def test_one_full_queue_holds_up_every_pipe(adds, stalled):
    # One add runs and 32 wait, so the last is issued when the one 32 before it starts. The long load comes after.
    tensors = VECTORS | {"big": fp32("gm", 16384), "room": fp32("ub", 16384)}
    result = streams(tensors, *[DOUBLE] * adds, copy("room", "big"), sync="manual")
    assert result.cycles == stalled + 1024
    assert result.pipes["core.s"].stalled == stalled


def test_a_matmul_tile():
    shapes = {"a": (32, 64), "b": (64, 48)}
    tensors = {
        f"{name}{suffix}": {"space": space, "shape": list(shape), "dtype": "fp16"}
        for name, shape in shapes.items()
        for suffix, space in (("", "gm"), ("1", "l1"), ("0", f"l0{name}"))
    } | {"c": fp32("gm", 32, 48), "c0": fp32("l0c", 32, 48)}
    loads = [copy("a1", "a"), copy("b1", "b"), copy("a0", "a1"), copy("b0", "b1")]
    result = streams(tensors, *loads, {"op": "mmad", "dst": "c0", "a": "a0", "b": "b0"}, copy("c", "c0"))
    # A takes 64 cycles on each path and B 96, and A's second hop hides behind B's first.
    assert result.cycles == 64 + 96 + 96 + 2 * 3 * 4 + 96


def test_four_tiles_through_stages_of_100_200_and_50():
    @npu.kernel
    def stages(core, x, y):
        tiles = core.ub.ring(4, 1600, "fp32")
        wide = core.ub.alloc((200, 256), "fp32")
        for row in range(4):
            tile = tiles.next()
            core.copy(tile, x[row])  # 6400 bytes
            core.add(wide[:199], tile[:256], 1.0)  # 199 repeats,
            core.add(tile[:256], tile[:256], 1.0)  # and one more
            core.copy(y[row], tile[:800])  # 3200 bytes

    stages.tensors(lambda: {"x": npu.Input((4, 1600), "fp32"), "y": npu.Output((4, 800), "fp32")})
    result = npu.run({"hardware": "textbook", "kernel": stages, "cores": 1}, timing_only=True)
    assert result.cycles == 100 + 4 * 200 + 50
    assert result.pipeline_efficiency == 800 / 950


def test_latency_overlaps_between_transfers_but_not_with_their_consumer():
    chip = {"base": "textbook", "paths.gm_to_ub.latency": 100}
    assert streams(VECTORS, LOAD, copy("u", "x"), hardware=chip).cycles == 256 + 256 + 100
    assert streams(VECTORS, LOAD, DOUBLE, hardware=chip).cycles == 256 + 100 + 16


@pytest.mark.parametrize(("count", "cycles"), [(1, 256), (2, 256), (8, 1024)])
def test_cores_share_hbm(count, cycles):
    chip = {"base": "textbook", "memory.hbm_gbps": 128}  # 128 B a cycle, or two ports' worth
    tensors = {"x": fp32("gm", 8, 4096), "t": fp32("ub", 4096)}
    run = {"hardware": chip, "tensors": tensors, "streams": {f"core{i}": [copy("t", f"x[{i}]")] for i in range(count)}}
    assert npu.run(run, timing_only=True).cycles == cycles


@pytest.mark.parametrize(("l2_size", "misses"), [("32KB", 2), ("16KB", 4)])
def test_l2_keeps_what_fits_and_lru_thrashes_on_what_does_not(l2_size, misses):
    chip = {"base": "textbook", "memory.hbm_gbps": 16, "memory.l2_size": l2_size}
    result = streams(VECTORS, LOAD, copy("u", "y"), LOAD, copy("u", "y"), hardware=chip)
    assert result.cycles == misses * 1024 + (4 - misses) * 256


@pytest.mark.parametrize("seed", range(12))
def test_busy_stalled_and_idle_add_up_and_runs_repeat(seed):
    draw = random.Random(seed)
    chip = {
        "base": draw.choice(["ascend910", "ascend910b3", "ascend950dt", "textbook"]),
        "scalar.queue_depth": draw.choice([1, 4, 32]),
        "sync.flag_cycles": draw.uniform(0, 30),
        "memory.hbm_gbps": draw.uniform(50, 3000),
    }
    sizes = {name: draw.randint(1, 400) for name in "mnk"}
    kernel, params = draw.choice([("matmul", sizes), ("quantize", {"shape": [sizes["m"], sizes["n"]]})])
    run = {"hardware": chip, "kernel": kernel, "params": params, "cores": draw.randint(1, 20)}
    result = npu.run(run, timing_only=True)
    for busy, stalled, idle in result.timing.pipes.values():
        assert min(busy, stalled, idle) >= 0
        assert busy + stalled + idle == pytest.approx(result.cycles, abs=1e-6)
    assert npu.run(run, timing_only=True).to_dict() == result.to_dict()
