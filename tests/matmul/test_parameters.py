"""Defaults, refusals and the settings that `tune` may try."""

import re

import numpy as np
import pytest
import yaml

import npusim as npu
from npusim.hardware import preset_names
from npusim.runner import load_plan
from tests.support.matmuls import run

SIZES = {"m": 512, "n": 512, "k": 512}


def plan(params, kernel="matmul", hardware="ascend910b2"):
    return load_plan({"hardware": hardware, "kernel": kernel, "params": SIZES | params})


def chosen(params, **keys):
    return plan(params, **keys).steps[0].job.params


def test_a_tile_that_does_not_fit_gets_the_arithmetic_and_the_nearest_that_does():
    with pytest.raises(npu.ProgramError) as refusal:
        plan({"l1_tile": [128, 256, 512]})
    (found,) = refusal.value.diagnostics
    assert found.kind == "capacity"
    assert found.message.splitlines() == [
        "l1_tile 128×256×512 fp16, double buffered, needs 768 KB of a 512 KB L1",
        "  A: 2 × 128 × 512 × 2 B = 256 KB",
        "  B: 2 × 512 × 256 × 2 B = 512 KB",
        "The nearest that fits is l1_tile: [128, 256, 256]",
    ]


@pytest.mark.parametrize(
    "params",
    [
        {"l1_tile": [256, 256, 256]},
        {"l1_tile": [4096, 4096, 4096], "l0_tile": [1024, 1024, 1024]},
        {"l0_tile": [128, 256, 128]},
        {"l1_tile": [128, 256, 256], "l1_stages": 4},
        {"l1_tile": [128, 256, 256], "l1_k_b": 1024},
        {"l1_tile": [128, 256, 256], "l0c_stages": 2},
        {"l1_tile": [32, 512, 64], "bias": True},
        {"l1_tile": [128, 256, 256], "full_load": "a", "k": 4096},
        {"l1_k_b": 65536},
    ],
)
def test_the_advice_works(params):
    with pytest.raises(npu.ProgramError) as refusal:
        plan(params)
    advice = re.search("The nearest that fits is (.*)", str(refusal.value))[1]
    assert plan(params | yaml.safe_load(f"{{{advice}}}")).trace().instruction_count


@pytest.mark.parametrize(
    ("params", "kind", "words"),
    [
        (
            {"dtype": "mxfp4_e2m1"},
            "unsupported",
            "no mxfp4_e2m1 matmul. These have: ascend950dt, ascend950pr, textbook",
        ),
        ({"dtype_b": "bf16"}, "unsupported", "cannot multiply fp16 by bf16"),
        ({"sparse": True}, "unsupported", "no sparse fp16 matmul"),
        ({"epilogue": "gelu", "handover": "ub"}, "unsupported", "no path from L0C to UB"),
        ({"out_dtype": "fp8_e4m3"}, "unsupported", "cast from fp32 to fp8_e4m3"),
        ({"l1_tile": [100, 128, 128]}, "alignment", "m of l1_tile is 100.*the nearest is 96"),
        ({"l1_tile": [64, 64, 64], "l0_tile": [128, 64, 64]}, "input", "cannot be larger"),
        ({"l1_tile": [48, 48, 64], "dtype": "int8", "layout_b": "nz"}, "alignment", "n of l1_tile is 48.*of 32"),
        ({"split_k": 2, "stream_k": True}, "input", "give one"),
        ({"swizzle": [3, 0], "grid": {"cores": [2, 2], "block": [256, 256]}}, "input", "give one"),
        ({"grid": {"cores": [5, 5], "block": [128, 128]}}, "input", "25 cores, but 24 run"),
        ({"grid": {"cores": [2, 2], "block": [256, 250]}, "layout_b": "nz"}, "alignment", "n of grid.block is 250.*16"),
        ({"out_dtype": "mxfp8_e4m3"}, "input", "quantize_mx"),
        ({"dtype": "int32"}, "unsupported", "set dtype: int8"),
        ({"vector_mode": True}, "input", "needs m = 1"),
        ({"l1_stages": 2, "preload_steps": 2}, "input", "fewer than l1_stages"),
        ({"prequantized": "a"}, "input", "MX"),
        ({"full_load": "a", "k": 10**6}, "capacity", "No tile fits with full_load"),
        ({"m": 10**7, "n": 10**7}, "input", "instructions"),
        ({"k": 10**12}, "input", "instructions"),
    ],
)
def test_refusals(params, kind, words):
    with pytest.raises(npu.NpusimError, match=words) as refusal:
        plan(params).trace()
    assert refusal.value.diagnostics[0].kind == kind


@pytest.mark.parametrize(
    "setting", [{"sparse": True}, {"prequantized": "a"}, {"scale_rule": "floor"}, {"l1_k_scale": 256}], ids=str
)
def test_quant_matmul_has_no_parameters_for_sparse_or_mx_operands(setting):
    assert chosen({}, kernel="quant_matmul").keys().isdisjoint(setting)
    with pytest.raises(npu.InputError, match="unknown key"):
        plan(setting, kernel="quant_matmul")


def test_inputs_that_disagree_on_k_are_refused():
    with pytest.raises(npu.InputError, match="a has 3 columns and b has 4 rows"):
        run({}, inputs={"a": np.ones((2, 3)), "b": np.ones((4, 5))})


@pytest.mark.parametrize(
    ("kernel", "a", "b", "words"),
    [
        ("matmul", np.ones(3), np.ones((3, 2)), r"'a' must be \[m, k\], but has shape \[3\]"),
        ("batched_matmul", np.ones((2, 1, 3)), np.ones((3, 2)), r"'b' must be \[batch, k, n\]"),
        ("matmul", np.ones((1, 3), np.float32), np.ones((3, 2), np.int8), "cannot multiply fp32 by int8"),
    ],
)
def test_inputs_of_the_wrong_rank_or_kind_are_refused(kernel, a, b, words):
    with pytest.raises(npu.NpusimError, match=words):
        run({}, kernel, inputs={"a": a, "b": b})


def test_the_advice_leaves_alone_an_l1_tile_that_fits():
    with pytest.raises(npu.ProgramError, match=r"The nearest that fits is l0_tile: \[128, 256, 64\]$"):
        plan({"l1_tile": [128, 256, 256], "l0_tile": [128, 256, 256]})


def test_groups_must_cover_a():
    with pytest.raises(npu.InputError, match="add up to 30 rows, but m is 512"):
        plan({"group_sizes": [10, 0, 20]}, "grouped_matmul")


def test_what_is_unset_follows_what_is_set():
    params = chosen({"l1_tile": [128, 256, 256]})
    assert (params["l0_tile"], params["l1_k_b"], params["out_dtype"]) == ((128, 256, 64), 256, "fp16")
    assert chosen({"l0_tile": [64, 64, 32]})["l1_tile"][:2] == (64, 64)
    assert chosen({"dtype": "int8"})["out_dtype"] == "int32"


def test_a_small_product_still_fills_most_cores_where_they_cost_nothing_to_launch():
    streams = (
        plan({}, hardware={"launch.cycles_per_core": 0, "launch.cold_cycles_per_core": 0}).trace().launches[0].streams
    )
    assert sum(len(stream) > 0 for stream in streams.values()) >= 16


@pytest.mark.parametrize(
    "hardware",
    [*preset_names(), {"base": "ascend910b2", "buffers": {"l1": "32KB", "l0a": "4KB", "l0c": "8KB", "ub": "32KB"}}],
)
def test_the_defaults_fit_every_chip_and_can_be_given_back(hardware):
    first = run({"m": 150, "n": 130, "k": 300, "epilogue": "gelu"}, hardware=hardware)
    assert run(first.params, hardware=hardware).cycles == first.cycles


@pytest.mark.parametrize("fixed", [{}, {"l1_stages": 3, "dtype": "int8", "layout_a": "col"}])
def test_tune_has_thousands_of_settings_that_run(fixed):
    settings = list(plan(fixed).steps[0].job.candidates())
    assert len(settings) >= 2000
    assert not any(set(fixed) & set(setting) for setting in settings)
    for setting in settings[:: len(settings) // 6]:
        run(SIZES | fixed | setting)
