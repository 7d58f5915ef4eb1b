"""How close the norms and softmax come to their roofline, and what fusing attention gains.

    python benchmarks/fused.py [PRESET ...]

Everything here is simulated time, so it is the same on any machine. The exit status is 1 if a target is missed.
"""

import sys
from math import prod

import npusim as npu

ROOFLINE_TARGET = 0.7
ROW_SHAPES = [32768, 4096], [16384, 8192], [1048576, 128], [1024, 131072]
CASES = [(kernel, shape) for kernel in ("softmax", "layernorm", "rmsnorm") for shape in ROW_SHAPES]
CASES += [("batchnorm", [128, 256, 56, 56]), ("batchnorm", [131072, 1024])]


def roofline_shares(hardware: str, kernel: str, shape: list[int]) -> tuple[float, str, float]:
    """The run's share of its bound, the bound's name, and its share if HBM had to move all of x and y once.

    The bound is the longer of two times: that of the bytes which really cross HBM, at its peak, and that of the
    kernel's vector operations with no bank conflict, start-up or barrier. Results that end in L2 do not cross HBM.
    """
    result = npu.run({"hardware": hardware, "kernel": kernel, "params": {"shape": shape}}, timing_only=True)
    shares = {name: result.rates[name].achieved / result.rates[name].peak for name in ("hbm", "vector")}
    bound = max(shares, key=shares.__getitem__)
    streamed = 2 * 2 * prod(shape) / (result.time_us * 1000) / result.rates["hbm"].peak
    return shares[bound], bound, streamed


def separate_kernels(hardware: str, heads: int, seq: int, dim: int) -> npu.Result:
    """Scores, softmax and weighted values, as three launches. They are even spared the scaling of the scores."""
    product = {"kernel": "batched_matmul"}
    steps = [
        {**product, "params": {"batch": heads, "m": seq, "n": seq, "k": dim, "layout_b": "col"}, "bind": {"c": "s"}},
        {"kernel": "softmax", "bind": {"x": "s", "y": "p"}},
        {**product, "params": {"batch": heads, "m": seq, "n": dim, "k": seq}, "bind": {"a": "p"}},
    ]
    named = [{"name": name, **step} for name, step in zip(("scores", "softmax", "weigh"), steps, strict=True)]
    return npu.run({"hardware": hardware, "steps": named}, timing_only=True)


def fused(hardware: str, heads: int, seq: int, dim: int) -> npu.Result:
    params = {"heads": heads, "seq": seq, "dim": dim}
    return npu.run({"hardware": hardware, "kernel": "flash_attention", "params": params}, timing_only=True)


def main(presets: list[str]) -> int:
    missed = False
    for hardware in presets:
        print(f"{hardware}, fp16")
        for heads in (1, 8):
            one, three = fused(hardware, heads, 4096, 128), separate_kernels(hardware, heads, 4096, 128)
            missed |= one.cycles >= three.cycles
            print(
                f"  attention [1, {heads}, 4096, 128]: fused {one.time_us:.0f} µs, separate {three.time_us:.0f} µs "
                f"({three.cycles / one.cycles:.2f}×); Cube busy {one.pipes['cube.m'].busy / one.cycles:.0%}, "
                f"vector {one.pipes['vector.v'].busy / one.cycles:.0%}",
                flush=True,
            )
        for kernel, shape in CASES:
            share, bound, streamed = roofline_shares(hardware, kernel, shape)
            missed |= share < ROOFLINE_TARGET
            print(
                f"  {kernel:10} {shape!s:20} {share:4.0%} of the {bound:6} bound; x and y at {streamed:4.0%} of HBM",
                flush=True,
            )
    return int(missed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or ["ascend910b2", "ascend950pr"]))
