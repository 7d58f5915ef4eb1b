"""A timing-only sweep of 24 chips over ResNet-50's 54 layers, on two workers: `python benchmarks/design.py [TABLE]`.

With a folder of SCALE-Sim's topologies in place of a table, it counts those that are read. The exit status is 1 if the
target is missed.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from baseline import t0

import npusim as npu
from npusim.runner.plan import load_plan

RESNET = Path(__file__).parents[1] / "programs/large/resnet50.csv"
CHIPS = ("hardware.cube_cores=8,16,24,32", "hardware.cube.m=8,16,32", "hardware.memory.l2_size=24MB,192MB")
TARGET_T0, TARGET_TABLES = 60, 125


def sweep(table):
    command = [sys.executable, "-m", "npusim", "sweep", table.resolve(), "--timing-only", "--workers", "2"]
    command += [word for key in CHIPS for word in ("--over", key)]
    before, start = t0(time.process_time), os.times()
    with tempfile.TemporaryDirectory() as folder:
        printed = subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout
    end = os.times()
    assert printed.count(" ok ") == 24, printed
    unit, cpu = (before + t0(time.process_time)) / 2, sum(end[2:4]) - sum(start[2:4])
    wall = end.elapsed - start.elapsed
    print(f"T0 = {unit:.2f} s. Wall: {wall / unit:.1f} T0 (target: {TARGET_T0}). CPU in all: {cpu / unit:.1f} T0")
    return min(wall, cpu) / unit <= TARGET_T0  # a busy machine stretches only the first


def count(folder):
    tables, read = sorted(folder.rglob("*.csv")), 0
    for table in tables:
        try:
            load_plan(table)
            read += 1
        except npu.NpusimError as refusal:
            print(refusal)
    print(f"{read} of {len(tables)} tables are read (target: {TARGET_TABLES})")
    return read >= TARGET_TABLES


if __name__ == "__main__":
    path = Path(sys.argv[1]) if sys.argv[1:] else RESNET
    sys.exit(not (count(path) if path.is_dir() else sweep(path)))
