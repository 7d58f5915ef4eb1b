"""Holds the checks to their targets: linear time, no false alarm, and agreement with a brute-force oracle.

python benchmarks/checks.py [scaling] [clean] [mutants]
"""

import argparse
import sys
import time
from collections import Counter
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))  # the oracle lives with the tests

from npusim import NpusimError
from npusim.checks import check
from npusim.files.reading import PROGRAMS
from npusim.hardware import load_hardware, preset_names
from npusim.isa.program import Program
from npusim.kernels import KERNELS
from npusim.runner import load_plan
from tests.support.mutants import deletions, mutant, small_programs, small_runs, trace
from tests.support.oracle import Oracle, verdict_of
from tests.support.random_programs import random_program

SIDES = (2048, 2560, 3072, 3584, 4096)
MAX_GROWTH = 1.25
"""Of the time for each instruction, from the smallest size to the largest."""
RANDOM_PROGRAMS = 20
MUTATED_PRESETS = ("ascend910b2", "ascend950pr")


def scaling() -> bool:
    print(f"{'matmul':>8} {'instructions':>13} {'CPU s':>7} {'µs each':>8}")
    rates = []
    for side in SIDES:
        program = load_plan({"kernel": "matmul", "params": dict.fromkeys("mnk", side)}).trace()
        times = []
        for _ in range(5):
            started = time.process_time()
            assert check(program) == []
            times.append(time.process_time() - started)
        rates.append(min(times) / program.instruction_count * 1e6)
        print(f"{side:>7}³ {program.instruction_count:>13,} {min(times):>7.3f} {rates[-1]:>8.2f}")
    return rates[-1] <= MAX_GROWTH * rates[0]


def clean() -> bool:
    """The small runs of every kernel, and every example of a built-in kernel, on every preset that takes them."""
    sources = [source for name in KERNELS for source in small_runs(name)]
    sources += [path for path in sorted(PROGRAMS.glob("*.yaml")) if load_plan(path).file.kernel in KERNELS]
    outcomes = Counter[str]()
    for source in sources:
        for preset in preset_names():
            try:
                program = trace(source, preset)
            except NpusimError as refusal:
                if refusal.diagnostics[0].kind not in ("capacity", "input"):  # an example's tiles or cores may not fit
                    raise
                program = None
            if program is None:
                outcomes["refused by the chip"] += 1
                continue
            found = check(program)
            outcomes["faulty" if found else "clean"] += 1
            for diagnostic in found:
                print(f"{source} on {preset}: {diagnostic}")
    print(", ".join(f"{count:,} {outcome}" for outcome, count in outcomes.items()))
    return not outcomes["faulty"]


def _originals(name: str, preset: str) -> list[Program]:
    if name in KERNELS:
        return [program for _, program in small_programs(name, preset)]
    return [random_program(load_hardware(preset), "vector", seed)[0] for seed in range(RANDOM_PROGRAMS)]


def mutants() -> bool:
    columns = ("mutants", "race", "warning", "lost set", "harmless", "from S", "disagree")
    print(f"{'kernel':20}", *(f"{column:>9}" for column in columns))
    total = Counter[str]()
    for name in (*KERNELS, "random"):
        counts = Counter[str]()
        for program in (each for preset in MUTATED_PRESETS for each in _originals(name, preset)):
            oracle = Oracle(program)
            for deletion in deletions(program):
                changed = mutant(program, *deletion)
                race, lost_set = verdict = oracle.judge(changed)
                worst = "race" if race == "error" else "lost set" if lost_set else race or "harmless"
                counts.update(["mutants", worst, *["disagree"] * (verdict_of(check(changed)) != verdict)])
                number, positions = deletion
                first = next(program.launches[number].at(core, at[0]) for core, at in positions.items())
                counts["from S"] += first.op == "set_flag" and first.pipe == "s"
        print(f"{name:20}", *(f"{counts[column]:>9,}" for column in columns), flush=True)
        total += counts
    print(f"{'all':20}", *(f"{total[column]:>9,}" for column in columns))
    return not total["disagree"]


def main() -> int:
    parts = {part.__name__: part for part in (scaling, clean, mutants)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; by default all")
    chosen = parser.parse_args().parts or parts
    if unknown := [name for name in chosen if name not in parts]:
        parser.error(f"unknown part '{unknown[0]}'")
    missed = [name for name in chosen if not parts[name]()]
    print(f"missed: {', '.join(missed)}" if missed else "all targets met")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
