"""The range of a time, and the time under the other state of L2."""

from pathlib import Path

import pytest

import npusim as npu
from npusim.cli import main
from npusim.explore.accuracy.measurements import Measurement
from npusim.explore.accuracy.prediction import Prediction
from npusim.explore.accuracy.scoring import Scored, Scores
from npusim.hardware import load_hardware

RANGES = {"own_short": [0.5, 2], "own_long": [0.9, 1.1], "library_short": [1, 3], "library_long": [1, 1.5]}
CHIP = {"base": "textbook", "measured": True, "time_range": RANGES}


def relu(hardware, size=512, l2="cold", **params):
    run = {"hardware": hardware, "kernel": "elementwise", "cores": 1, "params": {"op": "relu", "size": size, **params}}
    return npu.run({**run, "l2": l2}, timing_only=True)


@pytest.mark.parametrize("kind", RANGES)
def test_the_range_follows_the_kind_of_run(kind):
    result = relu(CHIP, 512 if "short" in kind else 2**20, **{"tile": 4096} if "own" in kind else {})
    assert result.to_dict()["time_range_us"] == pytest.approx([factor * result.time_us for factor in RANGES[kind]])
    assert ("library" in result.summary()) == ("library" in kind)


def test_a_changed_chip_has_no_range():
    assert relu("ascend910b3").time_range_us
    result = relu({"base": "ascend910b2", "memory.hbm_gbps": 900})
    assert result.to_dict()["time_range_us"] is None and "likely" not in result.summary()


def test_a_measured_chip_without_a_range_says_so(capsys):
    """As one is that was fitted over `textbook`, or that release 1.0.0 saved."""
    assert "has no time_range" in relu({"base": "textbook", "measured": True}).summary()
    assert "has no time_range" not in relu(CHIP).summary() + relu("textbook").summary()
    kinds = (f"--set=hardware.time_range.library_{length}=null" for length in ("short", "long"))
    assert main(["model", "dense-8b", *kinds]) == 0
    assert "has no time_range" in capsys.readouterr().out


def test_a_run_that_is_mostly_launch_gives_the_other_state_too():
    """33 cycles of work follow a launch of 100, and of 400 more if it is cold."""
    chip = {"base": "textbook", "launch": {"cycles": 100, "cold_cycles": 400}}
    assert relu(chip).time_us_by_l2 == relu(chip, l2="warm").time_us_by_l2 == {"cold": 0.533, "warm": 0.133}
    assert "0.533 µs at 1000 MHz; 0.133 µs if warm" in relu(chip).summary()
    assert list(relu(chip, 2**17).time_us_by_l2) == ["cold"]


def test_a_source_is_held_to_the_range_of_the_others():
    """Two sources measure 1.2 times the prediction, and the third twice it."""
    times = {"a": 12, "b": 12, "c": 20}
    rows = [Measurement.model_construct(source=source, time_us=time) for source, time in times.items()]
    found = Scores([Scored(row, Prediction(10, {}, False, "own_short")) for row in rows], {}).time_range()
    assert found == {"kinds": {"own_short": [0.92, 1.92]}, "holds": pytest.approx(2 / 3)}


def test_the_manual_gives_the_presets_range():
    page, ranges = (Path(__file__).parents[2] / "docs/accuracy.md").read_text("utf-8"), load_hardware().time_range
    for whose in ("own", "library"):
        cells = (f"{low:.2f} to {high:.2f}" for low, high in (ranges[f"{whose}_short"], ranges[f"{whose}_long"]))
        assert " | ".join(cells) in page
