"""The cost of running Ascend C: `python benchmarks/ascendc.py`.

Times are CPU seconds, with those of the compiler and of the kernel's processes. The exit status is 1 if a target is
missed.
"""

import os
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from baseline import t0

import npusim

ADD = Path(__file__).parents[1] / "programs" / "ascendc" / "add.cpp"
CALLS_PER_TILE = 16
"""Three copies, an Add, and four calls on each of three queues."""


def add(tiles, tile, **options):
    length = tiles * tile
    tensors = [{"name": name, "shape": [length], "dtype": "fp16"} for name in "xyz"]
    tiling = {"struct": "AddTiling", "fields": {"totalLength": length, "tileLength": tile}}
    assert not npusim.run({"kernel": f"{ADD}:add", "cores": 8, "args": [*tensors, tiling]}, **options).diagnostics


def measure(name, target, *sizes, **options):
    unit, start = t0(time.process_time), sum(os.times()[:4])
    add(*sizes, **options)
    taken = sum(os.times()[:4]) - start
    unit = min(unit, t0(time.process_time))
    print(f"{name}: {taken:.2f} s, T0 = {unit:.3f} s: {taken / unit:.1f} T0 (at most {target})", flush=True)
    return taken <= target * unit


if __name__ == "__main__":
    with TemporaryDirectory() as empty:
        os.environ["XDG_CACHE_HOME"] = empty
        million = 8 * -(-1_000_000 // CALLS_PER_TILE // 8)
        met = [
            measure("a small add, compiled with an empty cache", 2, 128, 128),
            measure("the same, from the cache", 2, 128, 128),
            measure("a million calls, timing only", 10, million, 128, timing_only=True),
            measure("a million calls, with values and checks", 10, million, 128),
        ]
    sys.exit(not all(met))
