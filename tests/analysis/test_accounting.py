from collections import defaultdict

import pytest

import npusim as npu
from npusim.analysis import metrics
from npusim.analysis.dataflow import dependence_graph
from npusim.analysis.explanation import Comparison, Explanation
from npusim.runner import load_plan
from tests.support.examples import PROGRAMS, SOUND


@pytest.mark.parametrize("name", SOUND)
def test_causes_add_up_to_the_stalls_and_the_critical_path_to_the_total(name):
    result = npu.run(PROGRAMS / name, timing_only=True)
    why, charged = Explanation(result), defaultdict(float)
    for stall in why.stalls:
        assert stall.cycles > 0 and stall.site.line
        charged[stall.pipe] += stall.cycles
    for pipe, time in result.timing.pipes.items():
        assert charged[pipe] == pytest.approx(time.stalled, abs=1e-6)
    assert all(leg.cycles > 0 for leg in why.critical_path)
    assert sum(leg.cycles for leg in why.critical_path) == result.cycles
    # Whatever the walk failed to explain would be left on the launch.
    starts = sum(next(iter(launch.cores.values())).begin - launch.begin for launch in result.timing.launches)
    assert 0 <= sum(leg.cycles for leg in why.critical_path if leg.pipe == "launch") - starts < len(result.steps)
    assert why.roofline.roof[1] <= result.cycles
    assert why.dependence_bound <= result.cycles


def textbook(body, **tensors):
    kernel = npu.kernel(body)
    kernel.tensors(lambda: tensors)
    return npu.run({"hardware": "textbook", "kernel": kernel, "cores": 1}, timing_only=True)


def diamond(core, x, y):
    a, b, wide, other = (core.ub.alloc(shape, "fp32") for shape in (160, 160, (8, 256), (8, 256)))
    core.copy(a, x)  # 10 cycles
    core.copy(b, x)  # 10
    with core.region("arithmetic"):
        core.add(wide[:5, :160], a, b)  # 5
        core.exp(other[:, :160], wide[4, :160])  # 8
    core.copy(y, other[:2, :120])  # 15


def test_the_dependence_bound_lets_independent_loads_overlap():
    result = textbook(diamond, x=npu.Input(160, "fp32"), y=npu.Output((2, 120), "fp32"))
    why, first = Explanation(result), diamond.__code__.co_firstlineno
    assert (result.cycles, why.dependence_bound) == (48, 38)
    assert {leg.site.line - first: leg.cycles for leg in why.critical_path} == {2: 10, 3: 10, 5: 5, 6: 8, 7: 15}
    assert dependence_graph(result.timing).count("->") == 4
    assert metrics.regions(result.timing) == {"arithmetic": 13}
    assert metrics.lane_use(result.timing) == 160 / 256
    assert result.traffic == {"gm_to_ub": 1280, "ub_to_gm": 960, "hbm_read": 1280, "hbm_write": 960}
    (waits,) = [stall for stall in why.stalls if stall.pipe == "core.mte3"]
    assert (waits.cause, waits.what, waits.cycles) == ("flag", "V->MTE3", 33)
    assert waits.behind == f"exp at test_accounting.py:{first + 6}"


def test_a_value_is_live_from_its_write_to_its_last_read():
    def two_hops(core, x, y):
        a, b = core.ub.alloc(1024, "fp32"), core.ub.alloc(1024, "fp32")
        core.copy(a, x)  # cycles 0 to 64
        core.exp(b, a)  # 64 to 68
        core.copy(y, b)  # 68 to 132

    timing = textbook(two_hops, x=npu.Input(1024, "fp32"), y=npu.Output(1024, "fp32")).timing
    spans, peak = metrics.buffer_lives(timing.launches[0], next(iter(timing.launches[0].cores)))["ub"]
    assert {tensor.name: rows.tolist() for tensor, rows in spans.items()} == {"a": [[0, 68]], "b": [[64, 132]]}
    assert peak == 8192


def test_100_cubed_runs_as_112_cubed():
    result = npu.run({"kernel": "matmul", "params": {"m": 100, "n": 100, "k": 100}}, timing_only=True)
    assert metrics.cube_use(result.timing) == pytest.approx(0.7118, abs=5e-5)


def test_a_warm_l2_hits_and_a_cold_one_does_not():
    run = {"kernel": "elementwise", "params": {"op": "add", "size": 1 << 20}}
    assert [metrics.l2_hit_rate(npu.run(run | {"l2": l2}, timing_only=True).timing) for l2 in ("cold", "warm")] == [
        0,
        1,
    ]


def pipelined(full_barrier):
    @npu.kernel(sync="manual")
    def double(core, x, y):
        tiles = core.ub.ring(4, 4096, "fp32")
        for part in core.tiles(x.size, 4096):
            tile = tiles.next()
            core.copy(tile, x[part])
            core.set_flag("mte2", "v", tiles.slot)
            core.wait_flag("mte2", "v", tiles.slot)
            core.add(tile, tile, tile)
            if full_barrier:
                core.barrier("all")
            else:
                core.set_flag("v", "mte3", tiles.slot)
                core.wait_flag("v", "mte3", tiles.slot)
            core.copy(y[part], tile)

    double.tensors(lambda: {"x": npu.Input(16384, "fp32"), "y": npu.Output(16384, "fp32")})
    double.reference(lambda x: {"y": x + x})
    return {"hardware": "textbook", "kernel": double, "cores": 1}


def test_a_full_barrier_in_place_of_a_flag_is_charged_with_the_loss():
    flagged, barred = npu.run(pipelined(False)), npu.run(pipelined(True))
    assert flagged.check.passed and barred.check.passed and not barred.diagnostics
    assert (flagged.cycles, barred.cycles) == (4 * 256 + 16 + 256, 4 * (256 + 16) + 256)
    why = Explanation(barred, lambda keys: load_plan(pipelined(True), keys))
    (stall,) = [stall for stall in why.stalls if stall.cause == "barrier"]
    assert stall.cycles == 4 * (256 + 16)
    assert (why.advice[0].topic, why.advice[0].cycles) == ("needless barrier", flagged.cycles)
    assert str(stall.site) in why.advice[0].change
    assert sum(row.change for row in Comparison(flagged, barred).tables["critical_path"]) == 3 * 16


def test_the_steps_of_a_gemm_rank_as_on_the_chip_and_each_loss_has_its_wait():
    """Single buffers, double buffers, then a swizzle, where B overflows L2 (scaled down with it)."""
    problem = {"m": 1152, "n": 16384, "k": 2048, "layout_b": "col", "preload": False, "shuffle_k": False}
    problem |= {"l1_tile": [128, 256, 512], "l1_k_b": 256, "l0_tile": [128, 256, 64], "unit_flag": False}
    steps = [(1, [1, 0]), (2, [1, 0]), (2, [5, 1])]
    runs = [
        npu.run(
            {
                "hardware": {"base": "ascend910b2", "memory.l2_size": "24MB"},
                "kernel": "matmul",
                "params": problem | {"l1_stages": stages, "l0_stages": stages, "swizzle": swizzle},
            },
            timing_only=True,
        )
        for stages, swizzle in steps
    ]
    assert runs[0].cycles > 1.1 * runs[1].cycles > 1.1**2 * runs[2].cycles
    waits = [
        sum(s.cycles for s in Explanation(run).stalls if s.pipe == "cube.m" and s.what == "MTE1->M") for run in runs
    ]
    assert waits[0] - waits[2] == pytest.approx(runs[0].cycles - runs[2].cycles, rel=0.15)
