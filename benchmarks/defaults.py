"""Holds the built-in kernels' defaults to their targets, over seeded shapes on A2 and the 950.

python benchmarks/defaults.py [tune] [hardware] [cost] [--shapes 60] [--seed 0] [--budget 60] [--doublings 9]
"""

import argparse
import random
import sys
from itertools import cycle, islice
from statistics import median
from time import process_time
from typing import Any

from npusim import run
from npusim.explore.trials import Journal
from npusim.explore.tuning import DEFAULT_BUDGET, tune_each
from npusim.files.documents import Document
from npusim.hardware import load_hardware
from npusim.runner import execute, load_plan
from npusim.runner.pool import open_pool_for

CHIPS = "ascend910b2", "ascend950pr"
MEDIAN_GAP, WORST_GAP, WORST_LOSS, MOST_COST = 0.05, 0.15, 0.05, 0.25
DOUBLED = (
    *(f"buffers.{name}" for name in ("l1", "l0a", "l0b", "l0c", "ub")),
    *(f"memory.{name}" for name in ("l2_size", "l2_gbps", "hbm_gbps")),
    "cube_cores",
)
Run = dict[str, Any]


def shapes(count: int, seed: int) -> list[Run]:
    """Two of every five are matmuls. Half of all sizes are ragged."""
    rng = random.Random(seed)

    def size(low: int, high: int) -> int:
        value = round(low * (high / low) ** rng.random())
        return value if rng.random() < 0.5 else 1 << (value - 1).bit_length()

    def matmul() -> tuple[str, Run]:
        return "matmul", {"m": size(64, 1500), "n": size(64, 2000), "k": size(64, 2000)}

    def few_rows() -> tuple[str, Run]:
        sizes = {"m": size(1, 64), "n": size(256, 4000), "k": size(512, 8000)}
        return "matmul", sizes | {"layout_b": rng.choice(["row", "col"])}

    def convolution() -> tuple[str, Run]:
        side, window, stride = rng.choice([7, 13, 14, 28, 35, 56]), rng.choice([1, 3]), rng.choice([1, 1, 2])
        channels, filters = (min(size(32, 1000), 8192 // side) for _ in range(2))
        tensors = {"shape": [size(1, 8), channels, side, side], "filter_shape": [filters, channels, window, window]}
        return "conv2d", tensors | {"stride": stride, "padding": window // 2}

    def attention() -> tuple[str, Run]:
        heads, keys, dim = rng.choice([2, 4, 8]), size(128, 1000), rng.choice([64, 72, 128, 129])
        if rng.random() < 0.4:
            return "flash_attention", {"heads": 4 * heads, "kv_heads": heads, "seq": 1, "seq_kv": 4 * keys, "dim": dim}
        return "flash_attention", {"heads": heads, "seq": keys, "dim": dim, "causal": rng.random() < 0.5}

    def norm() -> tuple[str, Run]:
        length = size(12, 30_000)
        return rng.choice(["softmax", "layernorm", "rmsnorm"]), {"shape": [size(30_000, 3e6) // length or 1, length]}

    kinds = matmul, few_rows, convolution, attention, norm
    drawn = (kinds[number % len(kinds)]() for number in range(count))
    return [
        {
            "hardware": CHIPS[number % 2],
            "l2": rng.choice(["cold", "warm", "running"]),
            "kernel": kernel,
            "params": params,
        }
        for number, (kernel, params) in enumerate(drawn)
    ]


def label(each: Run) -> str:
    return f"{each['hardware']} {each['l2']} {each['kernel']} {each['params']}"


def against_tune(runs: list[Run], workers: int | None, budget: int) -> bool:
    gaps = []
    with open_pool_for(runs, workers, None) as pool:
        for position, tuning in tune_each([Document(each) for each in runs], Journal(pool), budget, timing_only=True):
            gaps.append(tuning.baseline.cycles / tuning.best.cycles - 1)
            print(f"{gaps[-1]:+6.1%}  {label(runs[position])}", flush=True)
            if gaps[-1] > MEDIAN_GAP:
                print(*(line for line in tuning.summary().splitlines() if "(was" in line), flush=True)
    met = median(gaps) <= MEDIAN_GAP and max(gaps) <= WORST_GAP
    print(f"Behind tune: median {median(gaps):.1%} (at most {MEDIAN_GAP:.0%}), worst {max(gaps):.1%} ({WORST_GAP:.0%})")
    return met


def with_more_hardware(runs: list[Run], doublings: int) -> bool:
    """The shapes take the keys in turn. More cores are compared on a chip whose launch does not grow with them."""
    losses, keys = [], cycle(DOUBLED)
    for each in runs:
        chip, known = load_hardware(each["hardware"]).model_dump(), dict[bool, int]()
        for key in islice(keys, doublings):
            section, _, name = key.rpartition(".")
            base = {"base": each["hardware"]}
            if by_cores := key == "cube_cores":
                base |= {"launch.cycles_per_core": 0, "launch.cold_cycles_per_core": 0}
            if by_cores not in known:
                known[by_cores] = run(each | {"hardware": base}, timing_only=True).cycles
            doubled = base | {key: 2 * chip.get(section, chip)[name]}
            losses.append(run(each | {"hardware": doubled}, timing_only=True).cycles / known[by_cores] - 1)
            if losses[-1] > WORST_LOSS:
                print(f"{losses[-1]:+6.1%}  with twice the {key}: {label(each)}", flush=True)
    over = sum(loss > WORST_LOSS for loss in losses)
    print(f"Of {len(losses)} doublings, {over} cost over {WORST_LOSS:.0%}. The worst costs {max(losses):.1%}")
    return not over


def cost_of_choosing() -> bool:
    """Against the same run with the chosen parameters given."""
    run({"kernel": "matmul", "params": {"m": 16, "n": 16, "k": 16}}, timing_only=True)
    shares = []
    for side in (4096, 128):
        times = []
        params = {"m": side, "n": side, "k": side}
        for _ in range(2):
            start = process_time()
            plan = load_plan({"kernel": "matmul", "params": params})
            times.append(process_time() - start)
            params = {name: value for name, value in plan.steps[0].job.params.items() if value is not None}
        start = process_time()
        execute(plan, timing_only=True)
        choosing, rest = times[0] - times[1], times[1] + process_time() - start
        shares.append(choosing / rest)
        print(f"Choosing for {side}³ takes {1000 * choosing:.0f} ms, beside {1000 * rest:.0f} ms for the run")
    return shares[0] <= MOST_COST


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("parts", nargs="*", default=["cost", "tune", "hardware"], help="cost, tune or hardware")
    parser.add_argument("--shapes", type=int, default=60)
    parser.add_argument("--budget", type=int, default=DEFAULT_BUDGET, help="simulations for each search")
    parser.add_argument("--doublings", type=int, default=len(DOUBLED), help="keys to double for each shape")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--workers", type=int, help="local processes for tune (default: this one)")
    args = parser.parse_args()
    runs = shapes(args.shapes, args.seed)
    parts = {
        "cost": cost_of_choosing,
        "tune": lambda: against_tune(runs, args.workers, args.budget),
        "hardware": lambda: with_more_hardware(runs, args.doublings),
    }
    met = [parts[name]() for name in args.parts]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
