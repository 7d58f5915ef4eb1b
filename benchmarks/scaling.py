"""How the time of a timing-only run grows with its size: `python benchmarks/scaling.py [NAME ...]`.

Each figure is the least CPU time of three runs, from the run's keys to its result. The exit status is 1 if a target
is missed.
"""

import gc
import sys
import time
from statistics import fmean

from baseline import t0

import npusim as npu


def chain(steps):
    """Each step reads what the last one wrote."""
    keys = {"kernel": "elementwise", "params": {"op": "relu", "size": 4096}, "cores": 4}
    return {"steps": [keys | {"name": f"s{n}", "bind": {"x": f"h{n}", "z": f"h{n + 1}"}} for n in range(steps)]}


def chain_of_streams(steps):
    """The same, by hand, over tensors that the chain declares."""
    tensors = {f"h{n}": {"shape": [64], "dtype": "fp32"} for n in range(steps + 1)}
    tensors["t"] = {"space": "ub", "shape": [64], "dtype": "fp32"}
    copies = [[("t", f"h{n}"), (f"h{n + 1}", "t")] for n in range(steps)]
    lines = [[{"op": "copy", "dst": dst, "src": src} for dst, src in pairs] for pairs in copies]
    return {"tensors": tensors, "steps": [{"streams": {"vector0": each}} for each in lines]}


def on_chip_tensors(count):
    """One stream that fills each of many tensors, which take turns at the addresses of UB."""
    tensors = {f"t{n}": {"space": "ub", "shape": [8], "dtype": "fp32", "addr": n % 4096 * 32} for n in range(count)}
    return {"tensors": tensors, "streams": {"vector0": [{"op": "fill", "dst": name, "value": 1} for name in tensors]}}


def loads(core, x):
    t = core.ub.alloc(x.size, x.dtype)
    core.copy(t, x)
    for offset in range(x.size):
        core.load(t[offset])


def fills(core, x):
    t = core.ub.alloc(64, "fp32")
    for value in range(x.size):
        core.fill(t, float(value))


SCALARS = {"loads": loads, "fills": fills}
"""Kernels of 100,000 calls, no two with the same offset or number. Each may take 2 T0."""
GROWTH = {
    "chain": (chain, 150, 1500, 11),
    "streams": (chain_of_streams, 150, 1500, 11),
    "tensors": (on_chip_tensors, 1600, 16000, 12),
}
"""What makes the run, two sizes, and the most that the larger may take for each second of the smaller."""


def once(source):
    gc.collect()
    start = time.process_time()
    npu.run(source, timing_only=True)
    return time.process_time() - start


def seconds(source):
    return min(once(source) for _ in range(3))


def growth(name):
    make, small, large, target = GROWTH[name]
    # A short run can fall wholly in a quiet moment, so both sizes are timed in turn, over equally long spans.
    rounds = [(fmean(once(make(small)) for _ in range(large // small)), once(make(large))) for _ in range(3)]
    first, second = map(min, zip(*rounds, strict=True))
    times = f"{small:,} in {first:.3f} s, {large:,} in {second:.3f} s"
    print(f"{name}: {times}: {second / first:.1f} times (at most {target})")
    return second / first <= target


def scalars(name):
    kernel = npu.kernel(SCALARS[name])
    kernel.tensors(lambda: {"x": npu.Input(100_000, "int8")})
    taken, unit = seconds({"kernel": kernel, "cores": 1}), min(t0(time.process_time) for _ in range(3))
    print(f"{name}: 100,000 in {taken:.3f} s, T0 = {unit:.3f} s: {taken / unit:.2f} T0 (at most 2)")
    return taken <= 2 * unit


if __name__ == "__main__":
    met = [(growth if name in GROWTH else scalars)(name) for name in sys.argv[1:] or GROWTH | SCALARS]
    sys.exit(not all(met))
