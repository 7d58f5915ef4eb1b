"""Whole-process CPU time and peak memory, and how each stage grows with the instructions.

python benchmarks/speed.py           against targets in T0, and the growth
python benchmarks/speed.py OTHER     against another install, in turns. The targets are those for release 1.0.0

OTHER is a folder that holds the package `npusim`, such as a checkout or a site-packages, or another Python.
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
ATTENTION = {"kernel": "flash_attention", "params": {"heads": 16, "seq": 4096, "dim": 128, "causal": True}}
TIMING = ["--timing-only"]
RUNS = {
    "128³, everything on": (matmul(128, 128, 128), []),
    "4096³, timing only": (matmul(4096, 4096, 4096), TIMING),
    "4001×4177×4099, timing only": (matmul(4001, 4177, 4099), TIMING),
    "6144³, timing only": (matmul(6144, 6144, 6144), TIMING),
    "16384×16384×4096, timing only": (matmul(16384, 16384, 4096), TIMING),
    "Causal attention, timing only": (ATTENTION, TIMING),
    "4096³, everything on": (matmul(4096, 4096, 4096), []),
    "1×151936×4096, timing only": (matmul(1, 151936, 4096), TIMING),
    "`quantize_transpose`, everything on": (QUANTIZE, []),
}
LIMITS = {  # time in T0, and memory in MiB
    "128³, everything on": (0.7, None),
    "4096³, timing only": (1.2, 200),
    "6144³, timing only": (3.5, 400),
    "16384×16384×4096, timing only": (16, 1024),
    "4096³, everything on": (12, 1536),
    "`quantize_transpose`, everything on": (6, 1536),
}
SPEED_UPS = {
    "128³, everything on": 1.0,
    "4096³, timing only": 1.4,
    "4001×4177×4099, timing only": 2,
    "16384×16384×4096, timing only": 1.8,
    "Causal attention, timing only": 2.5,
    "4096³, everything on": 1.5,
    "1×151936×4096, timing only": 10,
}


class Install:
    """Runs npusim in a scratch folder, with its bytecode cached there and with one BLAS thread, as idle ones spin."""

    def __init__(self, path, folder):
        self.folder, self.python = folder, sys.executable if path.is_dir() else path.absolute()
        self.environment = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE")}
        self.environment |= {"OPENBLAS_NUM_THREADS": "1", "PYTHONPYCACHEPREFIX": folder}
        if path.is_dir():
            self.environment["PYTHONPATH"] = str(path.resolve())
        for run in (matmul(16, 16, 16), {**ATTENTION, "params": {"seq": 16, "dim": 16}}):  # fills the cache
            self.measure(run, [])

    def measure(self, run, options):
        """CPU seconds and peak MiB."""
        Path(self.folder, "run.yaml").write_text(json.dumps(run))
        command = [self.python, "-m", "npusim", "run", "run.yaml", *options]
        child = subprocess.Popen(command, stdout=subprocess.DEVNULL, cwd=self.folder, env=self.environment)
        _, status, usage = os.wait4(child.pid, 0)
        if status:
            raise SystemExit(f"failed: {run}")
        return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / MIB


def measure_t0():
    # In a process of its own, since a child's peak memory starts at its parent's.
    printed = subprocess.check_output([sys.executable, Path(__file__).with_name("baseline.py")], text=True)
    return float(printed.split()[2])


def print_limits(ours, labels, repeats):
    """T0 is measured between the runs, since a shared machine's speed drifts."""
    units, met = [measure_t0()], True
    print("| Run | Seconds | T0 | Target | MiB | Target | Met |\n|---|--:|--:|--:|--:|--:|---|")
    for label in filter(LIMITS.__contains__, labels):
        runs, (most_time, most_memory) = [], LIMITS[label]
        for _ in range(repeats):
            seconds, memory = ours.measure(*RUNS[label])
            units.append(measure_t0())
            runs.append((seconds, seconds / statistics.fmean(units[-2:]), memory))
        seconds, ratio, memory = map(statistics.median, zip(*runs, strict=True))
        good = ratio <= most_time and memory <= (most_memory or memory)
        met &= good
        figures = f"{seconds:.2f} | {ratio:.2f} | {most_time} | {memory:.0f} | {most_memory or ''}"
        print(f"| {label} | {figures} | {'yes' if good else 'NO'} |", flush=True)
    print(f"\nMedians of {repeats}. T0 was {min(units):.2f} to {max(units):.2f} s.")
    return met


def print_speed_ups(ours, other, labels, repeats):
    """Each ratio is of two runs that follow each other, and the two installs take turns to go first."""
    met = True
    print("| Run | Seconds | Other | Times as fast | Target | MiB | Other | Met |\n|---|--:|--:|--:|--:|--:|--:|---|")
    for label in filter(SPEED_UPS.__contains__, labels):
        runs = []
        for turn in range(repeats):
            found = {each: each.measure(*RUNS[label]) for each in ((ours, other), (other, ours))[turn % 2]}
            runs.append((*found[ours], *found[other], found[other][0] / found[ours][0]))
        seconds, memory, their_seconds, their_memory, ratio = map(statistics.median, zip(*runs, strict=True))
        missed = ["time"] * (ratio < SPEED_UPS[label]) + ["memory"] * (memory > their_memory)
        met &= not missed
        times = f"{seconds:.2f} | {their_seconds:.2f} | {ratio:.2f} | {SPEED_UPS[label]}"
        verdict = f"NO: {', '.join(missed)}" if missed else "yes"
        print(f"| {label} | {times} | {memory:.1f} | {their_memory:.1f} | {verdict} |", flush=True)
    print(f"\nMedians of {repeats}.")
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


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("other", nargs="?", type=Path)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--only", nargs="+", metavar="WORD", help="the runs whose label has one of these")
    args = parser.parse_args()
    if args.other and not (args.other.is_file() or (args.other / "npusim").is_dir()):
        parser.error(f"{args.other} is no Python, and holds no package npusim")
    labels = [label for label in RUNS if not args.only or any(word in label for word in args.only)]
    if not labels:
        parser.error(f"no label has such a word. The runs are: {'; '.join(RUNS)}")
    with tempfile.TemporaryDirectory() as folder:
        ours = Install(Path(__file__).resolve().parents[1], folder)
        if args.other:
            return print_speed_ups(ours, Install(args.other, folder), labels, args.repeats)
        met = print_limits(ours, labels, args.repeats)
    return met if args.only else met & print_growth(min(args.repeats, 3))


if __name__ == "__main__":
    sys.exit(not main())
