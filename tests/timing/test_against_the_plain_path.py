"""Units that run ahead on their own clocks must give exactly the times of one SimPy event for each step."""

import pytest

import npusim
from tests.support.examples import PROGRAMS, SMALL
from tests.support.plain_timing import plain_times

SLOW_FLAGS = {"sync.flag_cycles": 7.5, "scalar.queue_depth": 3, "scalar.sync_issue_cycles": 1.25}


def assert_same_times(result):
    cycles, ends = plain_times(result.program, result.l2)
    for launch, plain in zip(result.timing.launches, ends, strict=True):
        assert {core: (times.issued.tolist(), times.end.tolist()) for core, times in launch.cores.items()} == plain
        for core in filter(launch.core_pipes, launch.cores):  # which has a shortcut for the sum of the queue stalls
            own = launch.launch.pipe_index[launch.launch.streams[core].ids] == 0
            stalled = launch.spent(core)[1][own].sum() + launch.queue_stalls(core).sum()
            assert launch.core_pipes(core)["s"][1] == stalled
    assert result.cycles == cycles


@pytest.mark.parametrize("name", SMALL)
def test_every_program(name):
    assert_same_times(npusim.run(PROGRAMS / name, timing_only=True))


@pytest.mark.parametrize("chip", ["ascend910", "ascend910b4", "ascend950pr", "textbook"])
@pytest.mark.parametrize(
    ("kernel", "params"),
    [("matmul", {"m": 300, "n": 520, "k": 700}), ("quantize_transpose", {"shape": [300, 520]})],
)
def test_short_queues_and_slow_flags(chip, kernel, params):
    run = {"hardware": {"base": chip, **SLOW_FLAGS}, "kernel": kernel, "params": params, "cores": 3, "l2": "warm"}
    assert_same_times(npusim.run(run, timing_only=True))
