"""Figures that can be trusted: a hand count, sums that hold on any chip, and a source for each constant."""

import random
import re

import pytest

import npusim as npu
from npusim.explore.accuracy.calibration import preset_parameters, real_figures
from npusim.files.reading import CONFIGS
from npusim.hardware import load_hardware, presets


def test_three_instructions_match_the_hand_count():
    """8 KB come in at 64 B a cycle, 2,048 fp32 lanes are added at 256 a cycle, and the 8 KB go out."""
    tensor = {"shape": [2048], "dtype": "fp32"}
    tensors = {"x": {"space": "gm", "init": "random"}, "y": {"space": "gm"}, "t": {"space": "ub"}}
    stream = [
        {"op": "copy", "dst": "t", "src": "x"},
        {"op": "add", "dst": "t", "a": "t", "b": "t"},
        {"op": "copy", "dst": "y", "src": "t"},
    ]
    tensors = {name: tensor | own for name, own in tensors.items()}
    result = npu.run({"hardware": "textbook", "tensors": tensors, "streams": {"core0": stream}}).to_dict()
    assert result["cycles"] == 128 + 8 + 128
    assert result["pipes"]["core.mte2"] == {"busy": 128, "stalled": 0, "idle": 136}
    assert result["pipes"]["core.v"] == {"busy": 8, "stalled": 128, "idle": 128}
    assert result["pipes"]["core.mte3"] == {"busy": 128, "stalled": 136, "idle": 0}


@pytest.mark.parametrize("seed", range(12))
def test_pipe_times_add_up_on_random_chips(seed):
    rng = random.Random(seed)
    base = rng.choice(sorted(presets()))
    figures = {key: value for key, value in real_figures(load_hardware(base)).items() if value}
    changes = {key: figures[key] * rng.uniform(0.2, 5) for key in rng.sample(sorted(figures), 25)}
    matmul = {"kernel": "matmul", "params": {name: rng.randint(1, 400) for name in "mnk"}}
    launch = matmul if seed % 2 else {"kernel": "elementwise", "params": {"size": rng.randint(1, 300_000)}}
    hardware = {"base": base, **changes, "memory.l2_size": rng.choice([0, 4096, 2**18, 2**26])}
    result = npu.run({"hardware": hardware, **launch, "l2": rng.choice(["cold", "warm"])}, timing_only=True)
    for pipe in result.to_dict()["pipes"].values():
        assert min(pipe.values()) >= 0
        assert sum(pipe.values()) == pytest.approx(result.cycles, abs=0.05)
    for core in result.timing.launches[0].cores.values():
        assert core.contended.min(initial=0) >= 0


def test_the_chips_of_a_family_share_its_fitted_figures():
    for parameter in preset_parameters():
        for chip in parameter.chips:
            figures = real_figures(load_hardware(chip))
            assert {figures[key] for key in parameter.keys} == {parameter.start}


@pytest.mark.parametrize("name", [name for name in presets() if name != "textbook"])
def test_each_constant_names_its_origin(name):
    """On its own line, or on one above that encloses or introduces it."""
    origin, sourced = re.compile(r"#.*(documented|vendor model|fitted|assumed)"), {}
    for line in (CONFIGS / f"{name}.yaml").read_text(encoding="utf-8").splitlines():
        depth, code = len(line) - len(line.lstrip()), line.partition("#")[0]
        sourced = {above: found for above, found in sourced.items() if above < depth}
        if code.strip():
            sourced[depth] = bool(origin.search(line))
            if re.search(r": \d", code) and not code.startswith("format_version"):
                assert any(sourced.values()), line
