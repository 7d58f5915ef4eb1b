"""No false alarm on the library, and no missed race once one of its flags is gone."""

import random

import pytest

from npusim.checks import check
from npusim.hardware import preset_names
from npusim.kernels import KERNELS
from tests.support.mutants import deletions, mutant, small_programs
from tests.support.oracle import Oracle, verdict_of

SAMPLED_MUTANTS = 6
"""Of each run. benchmarks/checks.py tries them all."""


@pytest.mark.parametrize("name", KERNELS)
def test_every_kernel_is_clean_on_every_preset_that_supports_it(name):
    programs = {preset: small_programs(name, preset) for preset in preset_names()}
    assert any(programs.values())
    for preset, runs in programs.items():
        for source, program in runs:
            assert check(program) == [], (preset, source)


@pytest.mark.parametrize("name", KERNELS)
def test_the_oracle_agrees_on_which_mutants_race(name):
    verdicts = []
    for source, program in small_programs(name, "ascend910b2") or small_programs(name, "ascend950pr"):
        oracle, possible = Oracle(program), list(deletions(program))
        for deletion in random.Random(0).sample(possible, min(SAMPLED_MUTANTS, len(possible))):
            changed = mutant(program, *deletion)
            verdicts.append(oracle.judge(changed))
            assert verdict_of(check(changed)) == verdicts[-1], (source, deletion)
    assert any(verdict.race for verdict in verdicts)
