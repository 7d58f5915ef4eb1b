import json

import pytest

import npusim
from tests.support.examples import ALL, PROGRAMS, RECORD, SMALL, outcome

RECORDED = json.loads(RECORD.read_text())


def test_every_program_has_a_record():
    assert list(RECORDED) == ALL


@pytest.mark.parametrize("name", ALL)
def test_cycles_have_not_drifted(name):
    assert outcome(name) == RECORDED[name], "If this is meant, run: python -m tests.support.examples"


@pytest.mark.parametrize("name", SMALL)
def test_program_is_right_and_clean_and_takes_the_same_cycles_with_values(name):
    result = npusim.run(PROGRAMS / name)
    assert result.diagnostics == []
    assert result.check is None or result.check.passed
    assert result.cycles == RECORDED[name]
