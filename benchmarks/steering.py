"""The cost of kernels that follow their own values: `python benchmarks/steering.py [NAME ...]`.

Times are CPU seconds. Memory is the peak of the process, so name `endless` alone for its own. The exit status is 1 if a
target is missed.
"""

import resource
import sys
import time

import numpy as np
from baseline import t0

import npusim as npu

LOOKUPS, ROWS, WIDTH, BATCH = 100_000, 4096, 16, 250


@npu.kernel
def lookup(core, table, ids, y, *, together: int = BATCH):
    """y = table[2 * ids], where the vector unit doubles the ids. Rows are fetched singly, and stored `together`."""
    index, ring = core.ub.alloc(BATCH, "int32"), core.ub.ring(2, (together, WIDTH), "fp32")
    for part in core.my_tiles(LOOKUPS, BATCH):
        core.copy(index, ids[part])
        core.add(index, index, index)
        for first in range(0, BATCH, together):
            rows = ring.next()
            for n in range(together):
                core.copy(rows[n], table[core.load(index[first + n])])
            core.copy(y[part.start + first : part.start + first + together], rows)


@lookup.tensors
def _():
    ids = npu.Input(LOOKUPS, "int32", random=lambda rng, shape: rng.integers(0, ROWS // 2, shape))
    return {"table": npu.Input((ROWS, WIDTH), "fp32"), "ids": ids, "y": npu.Output((LOOKUPS, WIDTH), "fp32")}


lookup.reference(lambda table, ids: {"y": table[2 * ids]})


@npu.kernel
def halve(core, x):
    """Never ends on an infinity."""
    tile, top = core.ub.alloc(x.size, "fp32"), core.ub.alloc(8, "fp32")
    core.copy(tile, x)
    core.reduce_max(top[:1], tile)
    while core.load(top[0]) > 1:
        core.mul(tile, tile, 0.5)
        core.reduce_max(top[:1], tile)


halve.tensors(lambda: {"x": npu.Input(64, "fp32")})


def lookups(together=BATCH):
    met = True
    for timing_only in (False, True):
        unit, start = t0(time.process_time), time.process_time()
        assert not npu.run({"kernel": lookup, "params": {"together": together}}, timing_only=timing_only).diagnostics
        taken, how = time.process_time() - start, "timing only" if timing_only else "checked"
        unit = min(unit, t0(time.process_time))
        print(f"{together} a store, {how}: {taken:.2f} s, T0 = {unit:.3f} s: {taken / unit:.1f} T0 (at most 10)")
        met &= taken <= 10 * unit
    return met


def refused(limits, most_seconds, most_megabytes):
    start = time.process_time()
    try:
        npu.run({"kernel": halve, "inputs": {"x": np.full(64, np.inf)}, "limits": limits})
    except npu.InputError as refusal:
        taken, peak = time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(f"{refusal}\n  after {taken:.1f} s (at most {most_seconds}), {peak:.0f} MB (at most {most_megabytes})")
        return taken <= most_seconds and peak <= most_megabytes
    return False


CASES = {
    "endless": lambda: refused({"instructions": 100_000}, 30, 1024),
    "lookups": lookups,
    "singly": lambda: lookups(together=1),
    "unlimited": lambda: refused({}, 300, 8192),
}

if __name__ == "__main__":
    met = [CASES[name]() for name in sys.argv[1:] or CASES]
    sys.exit(not all(met))
