from pathlib import Path

import pytest

import npusim
from tests.support.examples import ALL, LISTED, PROGRAMS, SMALL, timed

STOPPED_BY = {
    "faults/deadlock.yaml": "deadlock",
    "faults/flag_id.yaml": "flag",
    "faults/misaligned.yaml": "alignment",
    "faults/missed_barrier.yaml": "deadlock",
    "faults/out_of_bounds.yaml": "bounds",
}
FINISHING = [name for name in ALL if name not in STOPPED_BY]


def test_no_baseline_outlives_its_program():
    assert len(list(Path(__file__).with_name("baselines").iterdir())) == len(LISTED) - len(STOPPED_BY)


@pytest.mark.parametrize("name", FINISHING, ids=lambda name: name.removesuffix(".yaml").replace("/", "-"))
def test_drift(name, cycle_baseline):
    assert cycle_baseline(timed(name), tolerance=0) == 0, "It is faster. If that is meant, add --update-cycles"


@pytest.mark.parametrize("name", STOPPED_BY)
def test_a_fault_stops_its_program(name):
    with pytest.raises(npusim.ProgramError) as fault:
        timed(name)
    assert fault.value.diagnostics[0].kind == STOPPED_BY[name]


@pytest.mark.parametrize("name", SMALL)
def test_program_is_right_and_clean_and_takes_the_same_cycles_with_values(name):
    result = npusim.run(PROGRAMS / name)
    assert result.diagnostics == []
    assert result.check is None or result.check.passed
    assert result.cycles == timed(name).cycles
