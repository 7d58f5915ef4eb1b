"""Whole-process time and peak memory against their targets, and how each stage grows with the instructions.

python benchmarks/speed.py [--repeats N]
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MIB = 2**20


def matmul(m, n, k):
    return {"hardware": "ascend910b2", "kernel": "matmul", "params": {"m": m, "n": n, "k": k, "dtype": "fp16"}}


QUANTIZE = {"kernel": "quantize_transpose", "params": {"shape": [8192, 8192], "dtype": "fp16"}}
TIMING = ["--timing-only"]
ROWS = [  # label, run, options, time in T0, memory in MiB
    ("128³, everything on", matmul(128, 128, 128), [], 0.7, None),
    ("4096³, `--timing-only`", matmul(4096, 4096, 4096), TIMING, 1.2, 200),
    ("6144³, `--timing-only`", matmul(6144, 6144, 6144), TIMING, 3.5, 400),
    ("16384×16384×4096, `--timing-only`", matmul(16384, 16384, 4096), TIMING, 16, 1024),
    ("4096³ with values, checks and the NumPy reference", matmul(4096, 4096, 4096), [], 12, 1536),
    ("`quantize_transpose` of 8192×8192 fp16, everything on", QUANTIZE, [], 6, 1536),
]


def whole_process(command):
    """Seconds and peak MiB."""
    start = time.perf_counter()
    child = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise SystemExit(f"failed: {' '.join(command)}")
    return time.perf_counter() - start, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / MIB


def measure_t0():
    # In a process of its own, since a child's peak memory starts at its parent's.
    printed = subprocess.check_output([sys.executable, Path(__file__).with_name("baseline.py")], text=True)
    return float(printed.split()[2])


def print_targets(repeats):
    """T0 is measured between the runs, since a shared machine's speed drifts."""
    units = [measure_t0()]
    print("| Run | Seconds | T0 | Target | MiB | Target | Met |\n|---|--:|--:|--:|--:|--:|---|")
    met = True
    with tempfile.TemporaryDirectory() as folder:
        for label, run, options, most_time, most_memory in ROWS:
            file = Path(folder, "run.yaml")
            file.write_text(json.dumps(run))
            runs = []
            for _ in range(repeats):
                seconds, memory = whole_process([sys.executable, "-m", "npusim", "run", str(file), *options])
                units.append(measure_t0())
                runs.append((seconds, seconds / statistics.fmean(units[-2:]), memory))
            times, ratios, memories = zip(*runs, strict=True)
            seconds, ratio, memory = statistics.median(times), statistics.median(ratios), max(memories)
            good = ratio <= most_time and memory <= (most_memory or memory)
            met &= good
            figures = f"{seconds:.2f} | {ratio:.2f} | {most_time} | {memory:.0f} | {most_memory or ''}"
            print(f"| {label} | {figures} | {'yes' if good else 'NO'} |", flush=True)
    print(f"\nMedians of {repeats}. T0 was {min(units):.2f} to {max(units):.2f} s.")
    return met


def stage_seconds(run, folder):
    import npusim
    from npusim import checks, runner, timing
    from npusim.analysis.explanation import Explanation
    from npusim.analysis.rewrites import with_automatic_sync
    from npusim.runner.evaluation import Evaluation

    seconds = {}

    def stage(name, work):
        start = time.process_time()
        outcome = work()
        seconds[name] = time.process_time() - start
        return outcome

    plan = runner.load_plan(run)
    program = stage("tracing, with sync", plan.trace)
    stage("automatic sync", lambda: list(map(with_automatic_sync, program.launches)))
    stage("timing", lambda: timing.simulate(program))
    stage("checks", lambda: checks.check(program))
    stage("values and reference", lambda: list(map(Evaluation(plan).run, plan.steps, program.launches)))
    result = npusim.run(run, timing_only=True)
    stage("summary and explanation", lambda: (result.summary(), Explanation(result).to_dict()))
    stage("saved reports", lambda: result.save(folder))
    return program.instruction_count, seconds


def print_growth(repeats):
    # Idle BLAS threads spin, which would count as CPU time. NumPy is not imported yet, so this takes effect.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        sizes = [[stage_seconds(matmul(m, 3072, 2048), folder) for _ in range(repeats)] for m in (1024, 10240)]
    counts = [runs[0][0] for runs in sizes]
    print(f"\n| CPU seconds | {counts[0]:,} instructions | {counts[1]:,} | Growth (target: 12) |\n|---|--:|--:|--:|")
    met = True
    for stage in sizes[0][0][1]:
        small, large = (min(seconds[stage] for _, seconds in runs) for runs in sizes)
        met &= large / small <= 1.2 * counts[1] / counts[0]
        print(f"| {stage} | {small:.3f} | {large:.3f} | {large / small:.1f} |")
    return met


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    repeats = parser.parse_args().repeats
    sys.exit(not (print_targets(repeats) & print_growth(min(repeats, 3))))
