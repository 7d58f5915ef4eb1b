"""No false alarm on the library, and no missed race once one of its flags is gone."""

import random

import pytest

from npusim import NpusimError
from npusim.checks import check
from npusim.hardware import preset_names
from npusim.kernels import KERNELS
from tests.support.mutants import deletions, mutant, small_runs, trace
from tests.support.oracle import Oracle, verdict_of

SAMPLED_MUTANTS = 8
"""Of each run. benchmarks/checks.py tries them all."""


@pytest.mark.parametrize("name", KERNELS)
def test_every_kernel_is_clean_on_every_preset_that_supports_it(name):
    supporting = set()
    for preset in preset_names():
        for source in small_runs(name, preset):
            try:
                program = trace(source)
            except NpusimError as refusal:
                assert refusal.diagnostics[0].kind == "unsupported", refusal
                continue
            assert check(program) == [], source
            supporting.add(preset)
    assert "ascend910b2" in supporting


@pytest.mark.parametrize("name", KERNELS)
def test_the_oracle_agrees_on_which_mutants_race(name):
    verdicts = []
    for source in small_runs(name, "ascend910b2"):
        program = trace(source)
        oracle, possible = Oracle(program), list(deletions(program))
        for deletion in random.Random(0).sample(possible, min(SAMPLED_MUTANTS, len(possible))):
            changed = mutant(program, *deletion)
            verdicts.append(oracle.judge(changed))
            assert verdict_of(check(changed)) == verdicts[-1], (source, deletion)
    assert any(verdict.race for verdict in verdicts)
