"""A user's kernel to tune and sweep, saved as a file. Its parameters can make it wrong, slow or crash."""

SOURCE = """
import os
import time
from pathlib import Path

import npusim as npu


@npu.kernel
def double(core, x, y, size, tile=256, stages=1, skip=False, note="", gate=""):
    if note == "die":
        os._exit(7)
    if gate and core.index == 0:  # says that it has started, then waits to be let through
        Path(f"{gate}.{os.getpid()}").touch()
        while not Path(gate).exists():
            time.sleep(0.02)
    buffers = core.ub.ring(stages, tile, x.dtype)
    for part in core.my_tiles(size, tile):
        a = buffers.next(part)
        core.copy(a, x[part])
        if not skip:
            core.add(a, a, a)
        core.copy(y[part], a)


@double.tensors
def tensors(size):
    return {"x": npu.Input(size, "fp32"), "y": npu.Output(size, "fp32")}


@double.reference
def reference(x):
    return {"y": 2 * x}


@double.tunable
def tunable():
    return {"tile": [256, 1024, 4096, 16384, 131072], "stages": [1, 2, 3], "skip": [False, True]}
"""


def write_run(folder, params="size: 32768, skip: false", extra=""):
    folder.mkdir(exist_ok=True)
    (folder / "double.py").write_text(SOURCE)
    path = folder / "double.yaml"
    path.write_text(f"hardware: textbook\nkernel: double.py:double\ncores: 1\nparams: {{{params}}}\n{extra}")
    return path
