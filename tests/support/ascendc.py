"""Running a few lines of Ascend C."""

import numpy as np
import pytest

import npusim
from tests.support.examples import HAS_COMPILER

needs_compiler = pytest.mark.skipif(not HAS_COMPILER, reason="there is no C++ compiler")
HEAD = '#include "kernel_operator.h"\nusing namespace AscendC;\n'


def run(folder, source, args, **keys):
    """The source's first line is line 3 of k.cpp."""
    (folder / "k.cpp").write_text(HEAD + source)
    return npusim.run({"kernel": str(folder / "k.cpp") + keys.pop("entry", ""), "args": args, **keys})


def refusal(folder, source, args, **keys):
    with pytest.raises(npusim.NpusimError) as caught:
        run(folder, source, args, **keys)
    return caught.value.diagnostics[0]


def given(name, values):
    return {"name": name, "file": np.asarray(values)}


def result(name, shape, dtype="fp32"):
    return {"name": name, "shape": shape, "dtype": dtype}


def on_vectors(statements):
    """A kernel that runs one of the statements on x, y and z in UB. They have 512 floats, and z starts as -1."""
    cases = "\n".join(f"case {number}: {{ {text}; }} break;" for number, text in enumerate(statements))
    return f"""__global__ __aicore__ void k(__gm__ float* gx, __gm__ float* gy, __gm__ float* gz, int which) {{
        TPipe pipe;
        TBuf<> bx, by, bz, bw;
        for (auto* each : {{&bx, &by, &bz, &bw}}) pipe.InitBuffer(*each, 2048);
        LocalTensor<float> x = bx.Get<float>(), y = by.Get<float>(), z = bz.Get<float>(), w = bw.Get<float>();
        GlobalTensor<float> X, Y, Z;
        X.SetGlobalBuffer(gx), Y.SetGlobalBuffer(gy), Z.SetGlobalBuffer(gz);
        DataCopy(x, X, 512), DataCopy(y, Y, 512), Duplicate(z, -1, 512);
        PipeBarrier<PIPE_ALL>();
        switch (which) {{ {cases} }}
        PipeBarrier<PIPE_ALL>();
        DataCopy(Z, z, 512);
    }}"""
