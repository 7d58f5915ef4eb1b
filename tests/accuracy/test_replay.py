"""The slopes that one timing gives, against timing the changed chip."""

import numpy as np
import pytest

from npusim.explore.accuracy.calibration import real_figures
from npusim.explore.accuracy.prediction import changed
from npusim.explore.accuracy.replay import Replay
from npusim.runner import load_plan
from npusim.timing import simulate

MATMUL = {"m": 128, "n": 6144, "k": 2048, "layout_b": "col", "l1_tile": [128, 256, 256], "l0_tile": [128, 256, 64]}
STREAM = {"op": "add", "size": 2**22, "tile": 16384, "l2_bypass": True}
ONE_CORE = {"op": "relu", "size": 2**15, "tile": 2048, "stages": 1}


@pytest.mark.parametrize(
    ("run", "pipe", "keys"),
    [
        (
            {"kernel": "matmul", "params": MATMUL},
            "cube.mte2",
            ["paths.gm_to_l1.outstanding", "memory.hbm_gbps", "memory.hbm_queueing", "scalar.work.tiling"],
        ),
        ({"kernel": "elementwise", "params": STREAM}, "vector.mte2", ["memory.hbm_gbps"]),
        (
            {"kernel": "elementwise", "params": ONE_CORE, "cores": 1},
            "vector.mte3",
            ["paths.gm_to_ub.latency", "paths.ub_to_gm.startup", "memory.hbm_latency"],
        ),
    ],
)
def test_one_timing_tells_what_each_figure_does(run, pipe, keys):
    program = load_plan(run).trace()
    replay, figures = Replay(program, "cold", [pipe]), real_figures(program.hardware)
    before = np.array([replay.timing.cycles, replay.timing.pipes[pipe].busy])
    assert before[0] == simulate(program).cycles
    for key in keys:
        chip = changed(program.hardware, ((key, figures[key] * 1.1),))
        timed = simulate(program.on(chip))
        real = np.array([timed.cycles, timed.pipes[pipe].busy]) / before - 1
        assert abs(real).max() > 0.002, key
        time, busy = replay.change(chip) / before
        assert time == pytest.approx(real[0], rel=0.25, abs=0.001), key
        assert busy == pytest.approx(real[1], rel=0.6, abs=0.003), key  # it follows no path, and is rougher
