"""Random programs under automatic sync are clean, and compute what running them one call after another does."""

import random

import numpy as np
import pytest

from npusim import timing
from npusim.checks import check
from npusim.hardware import load_hardware
from npusim.values import Machine
from tests.support.mutants import deletions, mutant
from tests.support.oracle import Graph, Oracle, verdict_of
from tests.support.random_programs import random_program

FEW_IDS = {"sync": {"flag_ids": 2, "reserved_flag_ids": 0}}
CHIPS = [
    ("ascend910b2", "vector"),
    ("ascend910b2", "cube"),
    ("ascend950pr", "vector"),
    ("ascend950pr", "cube"),
    ("ascend910", "cube"),
    ("textbook", "cube"),
]


def assert_sound(chip, units, seed):
    program, first, last = random_program(chip, units, seed)
    (launch,) = program.launches
    # They mix scalar stores and copies within a line of GM, which no sync makes safe.
    assert [found for found in check(program) if "and a copy share the cache line" not in found.message] == [], seed
    assert Oracle(program).judge(program) == (None, False), seed
    timing.simulate(program)
    for order in (None, Graph(launch).random_schedule(random.Random(seed))):
        machine = Machine(program.hardware)
        for tensor in program.tensors:
            machine.store(tensor, first[tensor.name])
        machine.run(launch, order=order)
        for tensor in program.tensors:
            np.testing.assert_array_equal(machine.load(tensor), last[tensor.name], f"seed {seed}")
    return launch


@pytest.mark.parametrize("ids", [{}, FEW_IDS], ids=["all ids", "two ids"])
@pytest.mark.parametrize(("preset", "units"), CHIPS)
def test_random_programs_are_clean_and_right(preset, units, ids):
    chip = load_hardware({"base": preset, **ids})
    flags = [i for seed in range(12) for i in assert_sound(chip, units, seed).instructions if i.op == "set_flag"]
    assert max(flag.id for flag in flags) == chip.sync.flag_ids - chip.sync.reserved_flag_ids - 1


@pytest.mark.parametrize(("preset", "units"), CHIPS)
def test_the_oracle_agrees_on_their_mutants(preset, units):
    chip, verdicts = load_hardware({"base": preset, **FEW_IDS}), []
    for seed in range(5):
        program, _, _ = random_program(chip, units, seed)
        oracle, possible = Oracle(program), list(deletions(program))
        for deletion in random.Random(seed).sample(possible, min(6, len(possible))):
            changed = mutant(program, *deletion)
            verdicts.append(oracle.judge(changed))
            assert verdict_of(check(changed)) == verdicts[-1], (seed, deletion)
    assert any(verdict.race for verdict in verdicts)
