"""What can be shown of the GPU path with no GPU: the machine code, and the errors. Each needs its own process."""

import json
import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

needs_triton = pytest.mark.skipif(
    not (find_spec("torch") and find_spec("triton")), reason="the mirror needs the gpu extra"
)
SHARED_MEMORY = {80: 163 * 1024, 90: 227 * 1024}
MATMUL_INSTRUCTIONS = {80: ["cp.async.cg.shared.global", "mma.sync"], 90: ["cp.async.bulk.tensor", "wgmma.mma_async"]}
CASES = ["quantize", "quantize_transpose", "quantize_4", "dequantize", "transpose", "matmul_fp16", "matmul_int8"]


def python(*args):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    return subprocess.run([sys.executable, *args], env=environment, capture_output=True, text=True, timeout=600)


@needs_triton
@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_the_ptx_rounds_as_defined_and_moves_16_bytes_at_a_time(capability):
    process = python(Path(__file__).with_name("compile_ahead.py"), str(capability), *CASES)
    assert process.returncode == 0, process.stderr
    kernels = {name: launches[-1] for name, launches in json.loads(process.stdout).items()}
    ops = {name: set(re.findall(r"^\s*(?:@%p\d+ )?([a-z][\w.]+)", k["ptx"], re.M)) for name, k in kernels.items()}

    def fp32_arithmetic(name):
        return {op for op in ops[name] if re.fullmatch(r"(add|sub|mul|mad|fma|div|rcp)\..*f32", op)}

    # An explicit .rn also forbids ptxas to fuse, and without .ftz subnormals are kept.
    for name in ("quantize", "quantize_transpose", "quantize_4"):
        assert fp32_arithmetic(name) == {"div.rn.f32", "mul.rn.f32", "add.rn.f32"}
    assert fp32_arithmetic("dequantize") == {"div.rn.f32", "mul.rn.f32"}
    assert fp32_arithmetic("matmul_int8") == {"mul.rn.f32"}
    for name in ("quantize", "quantize_transpose", "dequantize", "transpose"):
        assert {"ld.global.v4.b32", "st.global.v4.b32"} <= ops[name]
    for name in ("matmul_fp16", "matmul_int8"):
        for wanted in MATMUL_INSTRUCTIONS[capability]:
            assert any(op.startswith(wanted) for op in ops[name])
    assert max(kernel["shared"] for kernel in kernels.values()) <= SHARED_MEMORY[capability]


@pytest.mark.parametrize("missing", ["torch", pytest.param("triton", marks=needs_triton)])
def test_scenario_18_a_missing_package_is_named_on_use_not_on_import(missing):
    process = python(
        "-c",
        f"import sys; sys.modules['{missing}'] = None\n"
        "from npusim import gpu\n"
        "print(sys.modules.get('torch'), sys.modules.get('triton'))\n"
        "gpu.transpose(None)",
    )
    assert process.stdout == "None None\n"
    assert f"needs {missing}, which is not installed. In a clone of npusim, run: pip install '.[gpu]'" in process.stderr


@needs_triton
def test_a_cpu_tensor_outside_the_interpreter_says_what_to_do():
    process = python("-c", "import torch; from npusim import gpu; gpu.quantize_global(torch.ones(3))")
    assert re.search("RuntimeError: x is on cpu, .* set TRITON_INTERPRET=1", process.stderr)
