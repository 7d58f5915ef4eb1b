"""Kernels with one planted flaw each. The first advice must name it."""

from functools import partial

import pytest

import npusim as npu
from npusim.analysis import metrics, rewrites
from npusim.analysis.explanation import Explanation
from npusim.runner import execute, load_plan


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


@npu.kernel
def exp_flat(core, x, y, span=8192, piece=8192, lockstep=False, alone=False, meet=False):
    ring = core.ub.ring(2, span, "fp32")
    for part in core.tiles(x.size * (core.index == 0), span) if alone else core.my_tiles(x.size, span):
        tile = ring.next(part)
        core.copy(tile, x[part])
        if lockstep:
            core.barrier()
        for some in core.tiles(span, piece):
            core.exp(tile[some], tile[some])
        if lockstep:
            core.barrier()
        core.copy(y[part], tile)
        if lockstep:
            core.barrier()
    if meet:
        core.sync_all()


@exp_flat.tensors
def _(size=65536):
    return {"x": npu.Input(size, "fp32"), "y": npu.Output(size, "fp32")}


@exp_flat.tunable
def _():
    return {"span": [64, 1024, 8192]}


def flat(chip=None, **params):
    """On a textbook chip of one core, unless `chip` says otherwise."""
    return {"hardware": {"base": "textbook", "cube_cores": 1} | (chip or {}), "kernel": exp_flat, "params": params}


def explained(run, timing_only=True):
    return Explanation(npu.run(run, timing_only=timing_only), partial(load_plan, run))


def matmul(m, n, k, **params):
    return {"kernel": "matmul", "params": {"m": m, "n": n, "k": k, **params}}


SMALL_L2 = {"hardware": {"base": "ascend910b2", "memory.l2_size": "8MB"}}
FLAWED = {
    "a user's single buffers": ("double buffering", {"kernel": exp_rows, "params": {"depth": 1}, "l2": "warm"}),
    "a matmul's single buffers": ("double buffering", matmul(1536, 2048, 1024, l1_stages=1, l0_stages=1)),
    "a small tile": ("tile shape", matmul(1024, 1024, 1024, l1_tile=[32, 32, 256])),
    "short vectors": ("tile shape", {"kernel": "elementwise", "params": {"op": "add", "size": 1 << 21, "tile": 256}}),
    "odd rows": ("alignment", matmul(1536, 2047, 2047, repack_a=False) | {"l2": "warm"}),
    "row-major order": ("block order", matmul(1024, 12288, 1024, swizzle=[1, 0]) | SMALL_L2),
    "few cores": ("idle cores", matmul(1536, 2048, 1024) | {"cores": 6}),
    "a barrier": ("needless barrier", {"kernel": exp_rows, "params": {"barrier": True}, "l2": "warm"}),
    "a declared parameter": ("parameters", flat({"paths.gm_to_ub.startup": 100}, span=64, size=8192)),
    "barriers in lockstep": ("needless barrier", flat(lockstep=True)),
    "a dear launch": ("launch", flat({"cube_cores": 8, "launch.cycles_per_core": 2000})),
    "spare cores": ("idle cores", flat({"cube_cores": 32, "launch.cycles_per_core": 50}, size=8192)),
}


@pytest.mark.parametrize("flaw", FLAWED)
def test_the_first_advice_names_the_flaw(flaw):
    topic, run = FLAWED[flaw]
    assert explained(run).advice[0].topic == topic


def test_a_quoted_gain_is_what_the_change_gives():
    run = matmul(1536, 2048, 1024) | {"cores": 6}
    advice = explained(run).advice[0]
    assert advice.cycles == npu.run(run | {"cores": 24}, timing_only=True).cycles


def test_doubling_a_programs_buffers_keeps_its_values_and_equals_a_ring_of_two():
    run = {"hardware": "textbook", "kernel": exp_rows, "params": {"shape": [100, 700], "depth": 1}, "cores": 2}
    single = npu.run(run)
    doubled = execute(load_plan(run), rewrite=rewrites.double_buffered)
    assert [tensor.name for tensor in doubled.program.launches[0].tensors] == ["inputs", "outputs"] * 2
    assert doubled.cycles == npu.run(run, overrides={"params.depth": 2}).cycles < single.cycles
    assert (doubled.tensors["y"] == single.tensors["y"]).all() and doubled.diagnostics == []


def test_a_barrier_that_is_needed_is_not_called_needless():
    run = {"kernel": "quantize", "params": {"shape": [512, 512]}}
    assert "needless barrier" not in [advice.topic for advice in explained(run).advice]


def test_barriers_that_hide_each_other_go_together():
    advice = explained(flat(lockstep=True)).advice[0]
    assert "the barriers at" in advice.change
    assert advice.cycles == npu.run(flat(), timing_only=True).cycles


def test_a_setting_that_only_skips_work_is_not_advised():
    @npu.kernel
    def one_row_each(core, x, y):
        row = core.ub.alloc(64, "fp32")
        core.copy(row, x[core.index])
        core.copy(y[core.index], row)

    one_row_each.tensors(lambda: {"x": npu.Input((8, 64), "fp32"), "y": npu.Output((8, 64), "fp32")})
    run = flat({"cube_cores": 8, "launch.cycles_per_core": 100}) | {"kernel": one_row_each}
    assert npu.run(run | {"cores": 4}).cycles < npu.run(run).cycles
    assert explained(run, timing_only=False).advice == []


def test_a_ring_is_advised_by_its_own_name():
    (advice,) = explained(flat({"paths.gm_to_ub.latency": 2000})).advice
    assert advice.change.startswith("add 2 more stages to the ring 'ring' (test_advice.py:")


LAUNCH = {"launch.cycles": 2000}
SENTENCES = {
    # 4,096 cycles of loads in 4,096 + 512 + 4 * 32, which is only 61% of a run that includes the launch.
    "busy for 86% of the run after its launch, so it sets the pace.": flat(LAUNCH),
    "busy for only 48% of the run: the units take turns": flat(lockstep=True),
    "HBM bandwidth is the limit": flat({"memory.hbm_gbps": 16, "launch.cycles": 20000}),
    "only 1 of the 4 cores has any work": flat({"cube_cores": 4}, alone=True),
    "on only 1 of the chip's 4 cores": flat({"cube_cores": 4}) | {"cores": 1},
    "fill only 3% of its lanes": flat(size=8192, piece=8),
    "copies reach only 4% of their best rate": flat({"paths.gm_to_ub.startup": 96}, span=64, size=8192),
    "The launch itself is": flat(LAUNCH, size=8192),
    "only 1 of the 8 cores has any work": flat({"cube_cores": 8}, alone=True, meet=True),
    # Each call takes 19 cycles to start and 1 to stream.
    "start-up and latency take 95% of its busy time": flat({"vector.startup": 19}, piece=256),
    "average 256 elements": flat({"vector.startup": 19}, piece=256),
    "average 256 bytes, too few to pay": flat({"paths.gm_to_ub.startup": 96}, span=64, size=8192),
    "takes longest after it. Its instructions are too short": flat(
        {"launch.cycles": 9000, "vector.startup": 19}, piece=256
    ),
}


@pytest.mark.parametrize("words", SENTENCES)
def test_the_bottleneck_is_given_its_true_reason(words):
    assert words in explained(SENTENCES[words]).bottleneck


def test_a_sound_kernel_is_told_of_no_flaw():
    assert explained(flat()).bottleneck.endswith("so it sets the pace.")
    assert explained(flat({"launch.cycles": 9000})).bottleneck.endswith("too short to pay for it.")


def test_narrow_tiles_are_blamed_for_their_rows():
    @npu.kernel
    def columns(core, x):
        ring = core.ub.ring(2, (1024, 8), "fp32")
        for part in core.my_tiles(x.shape, (1024, 8)):
            core.copy(ring.next(*part), x[part])

    columns.tensors(lambda: {"x": npu.Input((1024, 64), "fp32")})
    run = flat({"memory.line": 512, "memory.min_request": 256}) | {"kernel": columns}
    assert "take rows of 32 bytes, where GM moves lines of 512" in explained(run).bottleneck


@pytest.mark.parametrize(("k", "blamed"), [(1001, True), (1008, False)])
def test_unaligned_rows_are_blamed_for_a_slow_conversion(k, blamed):
    run = {"kernel": "matmul", "params": {"m": 256, "n": 256, "k": k, "repack_a": False}, "cores": 1, "l2": "warm"}
    assert ("slow unless the rows start on 32 bytes" in explained(run).bottleneck) == blamed


@pytest.mark.parametrize(("by_element", "words"), [(True, "works on single elements"), (False, "mostly issues")])
def test_a_busy_scalar_unit_is_told_what_keeps_it(by_element, words):
    @npu.kernel
    def zeros(core, x):
        tile = core.ub.alloc(x.shape, "fp32")
        for row in tile:
            core.store(row[0], 0) if by_element else core.fill(row, 0)

    zeros.tensors(lambda: {"x": npu.Input((64, 8), "fp32")})
    chip = {"scalar.ub_access_cycles": 10} if by_element else {"scalar.issue_cycles": 10}
    assert words in explained(flat(chip) | {"kernel": zeros}).bottleneck


def test_waiting_at_a_barrier_is_not_work():
    why = explained(flat({"cube_cores": 8, "launch.cycles_per_core": 100}, alone=True, meet=True))
    assert why.shares["balance"] == 1 / 8
    assert "core.my_tiles" in next(each.change for each in why.advice if each.topic == "idle cores")


def test_copies_that_get_their_share_of_the_bandwidth_are_not_called_slow():
    crowded = flat({"cube_cores": 8, "memory.hbm_gbps": 64, "paths.ub_to_gm.bytes_per_cycle": 4096}, size=1 << 19)
    assert metrics.path_use(npu.run(crowded, timing_only=True).timing, "core.mte2") >= 0.5


def test_a_built_in_kernel_is_double_buffered_by_its_parameters():
    advice = explained(matmul(64, 64, 1024, l1_tile=[32, 32, 64], l1_stages=1, l0_stages=1) | {"cores": 1}).advice
    assert [each.change[:4] for each in advice if each.topic == "double buffering"] == ["set "]


def test_no_line_is_blamed_for_most_of_a_time_that_many_share():
    tensors = {"x": {"shape": [4, 64], "dtype": "fp32", "init": "zeros"}}
    tensors["t"] = {"space": "ub", "shape": [4, 64], "dtype": "fp32"}
    loads = [{"op": "copy", "dst": f"t[{row}]", "src": f"x[{row}]"} for row in range(4)]
    sentence = explained({"hardware": "textbook", "tensors": tensors, "streams": {"core0": loads}}).bottleneck
    assert "over 4 lines" in sentence and "most of it" not in sentence
