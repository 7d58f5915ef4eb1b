"""Holds the estimate behind `limits.memory` to its target: no run peaks at over 1.25 times it, plus 100 MB.

python benchmarks/memory.py [PART OF A NAME]
"""

import argparse
import resource
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from typing import Any
from unittest.mock import patch

import npusim
from npusim.files.reading import PROGRAMS
from npusim.lang.budget import Budget

MB = 2**20
WIDE = {"m": 16, "n": 4096, "k": 8192}
HOST_HEAVY = {
    "mxfp4": ("ascend950pr", "matmul", WIDE | {"dtype": "mxfp4_e2m1"}),
    "w8a8": ("ascend910b2", "quant_matmul", WIDE | {"n": 8192}),
    "sparse": ("ascend910b2", "matmul", WIDE | {"dtype": "int8", "sparse": True}),
    "bf16": ("ascend910b2", "matmul", WIDE | {"dtype": "bf16", "layout_b": "nz"}),
    "softmax": ("ascend950pr", "softmax", {"shape": [1, 2**25]}),
    "layernorm": ("ascend950pr", "layernorm", {"shape": [1, 2**24]}),
    "quantize_mx": ("ascend950pr", "quantize_mx", {"shape": [4096, 4096]}),
    "decode": ("ascend910b2", "flash_attention", {"seq": 1, "seq_kv": 2**17, "dim": 128}),
}
"""Runs beside those in programs/, in which preparing the inputs or the reference is most of the work."""


def measure(source: Any) -> tuple[float, float]:
    """A run's estimate and its process's peak, in MB."""
    with patch.object(Budget, "spend", autospec=True, side_effect=Budget.spend) as spend, suppress(npusim.ProgramError):
        npusim.run(source)
    budget = spend.call_args.args[0] if spend.called else Budget()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return (budget.memory + budget.for_values) / MB, peak / MB


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", default="")
    part = parser.parse_args().part
    runs: dict[str, Any] = {path.relative_to(PROGRAMS).as_posix(): path for path in sorted(PROGRAMS.rglob("*.yaml"))}
    for name, keys in HOST_HEAVY.items():
        runs[f"host: {name}"] = dict(zip(("hardware", "kernel", "params"), keys, strict=True))
    shares = []
    print(f"{'':44}{'estimate':>9}{'peak':>7}{'of the allowance':>18}")
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as fresh:
        for name in filter(lambda name: part in name, runs):
            estimate, peak = fresh.submit(measure, runs[name]).result()
            shares.append(peak / (1.25 * estimate + 100))
            print(f"{name:44}{estimate:9.0f}{peak:7.0f}{shares[-1]:18.0%}", flush=True)
    print(f"{sum(share > 1 for share in shares)} of {len(shares)} runs are over; the highest is at {max(shares):.0%}")
    return int(max(shares) > 1)


if __name__ == "__main__":
    sys.exit(main())
