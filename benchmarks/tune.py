"""Holds `npusim tune` to its targets: near an exhaustive search, and well ahead of a standard tile.

python benchmarks/tune.py [MxNxK ...]
"""

import argparse
import sys
from math import inf

from npusim import run
from npusim.explore.trials import Journal, Trial
from npusim.explore.tuning import Tuning, tune_each
from npusim.files.documents import Document
from npusim.runner import load_plan
from npusim.runner.pool import open_pool

BUDGET = 60
SHAPES = ["100x700x300", "64x1000x384", "160x96x1024"]
HELD = {"preload": True, "shuffle_k": True, "swizzle": [3, 0]}
"""Held still in the exhaustive search, which would otherwise take some twenty times as long."""
MIN_FEASIBLE, MAX_GAP = 2000, 0.02
SKEWED_SHAPE, SKEWED_CORES, STANDARD_TILE, MIN_GAIN = "1024x576x6144", 20, [128, 256, 256], 0.20


def matmul(shape: str, cores: int | None = None, **params: object) -> Document:
    sizes = dict(zip("mnk", map(int, shape.split("x")), strict=True))
    return Document({"kernel": "matmul", "cores": cores, "params": {**sizes, **params}})


def tuned(document: Document, journal: Journal) -> Tuning:
    ((_, tuning),) = tune_each([document], journal, BUDGET)
    assert tuning.best.ok and tuning.best.verified and tuning.counts["simulations"] <= BUDGET
    return tuning


def against_exhaustive(shape: str, journal: Journal) -> bool:
    """Simulates every candidate with no pruning. Tuning must come close, in that space and with nothing held."""
    candidates = load_plan(matmul(shape, **HELD)).steps[0].job.candidates()
    trials = [Trial(matmul(shape, **HELD, **settings), cutoff=inf) for settings in candidates]
    cycles = [point.cycles for _, point in journal.run(trials) if point.ok]
    met = len(cycles) >= MIN_FEASIBLE
    print(f"{shape}: the best of {len(cycles):,} feasible points (at least {MIN_FEASIBLE:,}) is {min(cycles):,} cycles")
    for space, held in (("the same space", HELD), ("nothing held", {})):
        tuning = tuned(matmul(shape, **held), journal)
        gap = tuning.best.cycles / min(cycles) - 1
        met &= gap <= MAX_GAP
        print(
            f"  {space}: {tuning.candidates:,} candidates, {tuning.counts}; "
            f"default {tuning.baseline.cycles:,}, tuned {tuning.best.cycles:,}: {gap:+.2%}, "
            f"at most {MAX_GAP:+.0%}: {'met' if gap <= MAX_GAP else 'MISSED'}",
            flush=True,
        )
    return met


def against_standard_tile(journal: Journal) -> bool:
    standard = run(matmul(SKEWED_SHAPE, SKEWED_CORES, l1_tile=STANDARD_TILE), timing_only=True).cycles
    tuning = tuned(matmul(SKEWED_SHAPE, SKEWED_CORES), journal)
    gain = 1 - tuning.best.cycles / standard
    print(
        f"{SKEWED_SHAPE} on {SKEWED_CORES} cores: tile {STANDARD_TILE} {standard:,} cycles; "
        f"default {tuning.baseline.cycles:,}; tune {tuning.best.cycles:,} with tile {tuning.chosen[0]['l1_tile']}; "
        f"{gain:.1%} fewer cycles, at least {MIN_GAIN:.0%}: {'met' if gain >= MIN_GAIN else 'MISSED'}",
        flush=True,
    )
    return gain >= MIN_GAIN


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("shapes", nargs="*", default=SHAPES, help="fp16 matmuls on the default chip")
    parser.add_argument("--workers", type=int, help="local processes (default: one for each core)")
    args = parser.parse_args()
    with open_pool(args.workers) as pool:
        met = [
            against_standard_tile(Journal(pool)),
            *(against_exhaustive(shape, Journal(pool)) for shape in args.shapes),
        ]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
