"""A Triton add over 8,192 programs of 2,048 elements, with values, in units of T0. The target is 5."""

import time
from pathlib import Path

import numpy as np
from baseline import t0

from npusim import run

PROGRAMS, BLOCK = 8192, 2048
KERNELS = Path(__file__).parent.parent / "programs" / "triton" / "add.py"

if __name__ == "__main__":
    x, y = np.random.default_rng(0).random((2, PROGRAMS * BLOCK), np.float32)
    tensors = [{"name": "x", "file": x}, {"name": "y", "file": y}, {"name": "out", "shape": [x.size], "dtype": "fp32"}]
    keys = {"kernel": f"{KERNELS}:add", "grid": [PROGRAMS], "args": [*tensors, x.size, BLOCK]}
    unit, start = t0(time.process_time), time.process_time()
    result = run(keys)
    seconds = time.process_time() - start
    assert not result.diagnostics and np.array_equal(result.tensors["out"], x + y)
    print(f"{seconds:.2f} s of CPU, {seconds / unit:.1f} T0 (T0 = {unit:.2f} s), {result.instructions:,} instructions")
