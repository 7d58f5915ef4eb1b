"""How close a language model's operators come to the bandwidth that bounds them, and what narrow weights gain.

    python benchmarks/language_model.py

The sizes are an 8B model's. Everything here is simulated time, from a cold L2, so it is the same on any machine.
The exit status is 1 if a target is missed. Rows without a target show the less favourable cases.
"""

import sys

import numpy as np

import npusim as npu
from npusim.timing.engine import launch_cycles

TOKENS, HIDDEN, WIDTH, HEADS, KV_HEADS, DIM = 4096, 4096, 14336, 32, 8, 128
STATE, KEYS, ANGLES = 2 * TOKENS * HIDDEN, 2 * TOKENS * KV_HEADS * DIM, 2 * TOKENS * DIM
"""Bytes, in bf16."""
ROPE, APPEND = {"tokens": TOKENS, "heads": HEADS, "dim": DIM}, {"tokens": TOKENS, "kv_heads": KV_HEADS, "dim": DIM}
PAGED = {"batch": 32, "heads": HEADS, "kv_heads": KV_HEADS, "dim": DIM, "seq_kv": TOKENS}
IN_ORDER, SHUFFLED = {"positions": np.arange(TOKENS)}, {"slots": np.random.default_rng(0).permutation(TOKENS)}
OPERATORS = [  # a label, parameters, inputs, the bytes that must be read and written, and a target
    ("add_rmsnorm", {"shape": [TOKENS, HIDDEN]}, {}, 2 * STATE, 2 * STATE, 0.75),
    ("swiglu", {"shape": [TOKENS, 2 * WIDTH]}, {}, 4 * TOKENS * WIDTH, 2 * TOKENS * WIDTH, 0.75),
    ("cast", {"shape": [TOKENS, HIDDEN], "out_dtype": "fp32"}, {}, STATE, 2 * STATE, 0.75),
    ("rope", ROPE, IN_ORDER, STATE + ANGLES, STATE, 0.75),
    ("rope of the keys alone", ROPE | {"heads": KV_HEADS}, IN_ORDER, KEYS + ANGLES, KEYS, 0.75),
    ("rope interleaved", ROPE | {"interleaved": True}, IN_ORDER, STATE + ANGLES, STATE, None),
    ("kv_append", APPEND, {}, 2 * KEYS, 2 * KEYS, 0.75),
    ("kv_append with shuffled slots", APPEND, SHUFFLED, 2 * KEYS, 2 * KEYS, 0.75),
    ("paged_attention", PAGED, {}, 2 * 32 * KEYS, 0, 0.75),
]

PRODUCT = {"m": 1, "n": 12288, "k": 4096}
GROUPS = {"scaling": "per_group", "group_size": 128}
WEIGHTS = [  # a label, parameters, and a target for the share of the time with weights of A's type
    ("W4A16", GROUPS | {"dtype_b": "int4"}, 0.65),
    ("W8A16", GROUPS | {"dtype_b": "int8"}, 0.8),
    ("W8A16 by channel", {"dtype_b": "int8"}, 0.8),
    ("W4A16 in bf16", GROUPS | {"dtype_b": "int4", "dtype": "bf16"}, None),
    ("W4A16 with B in columns", GROUPS | {"dtype_b": "int4", "layout_b": "col"}, None),
]


def bandwidth_share(kernel: str, params: dict, inputs: dict, read: int, written: int) -> float:
    """The least time over the time after the launch. HBM must supply what is read, and L2 must pass all."""
    source = {"hardware": "ascend910b2", "kernel": kernel, "params": params | {"dtype": "bf16"}, "inputs": inputs}
    result = npu.run(source, timing_only=True)
    (launch,) = result.program.launches
    chip, memory = launch.hardware, launch.hardware.memory
    least = max(read / chip.bytes_per_cycle(memory.hbm_gbps), (read + written) / chip.bytes_per_cycle(memory.l2_gbps))
    return least / (result.cycles - launch_cycles(launch, "cold", 0))


def time_share(hardware: str, params: dict) -> float:
    plain = PRODUCT | {"dtype": "fp16"} | {key: params[key] for key in params.keys() & {"dtype", "layout_b"}}
    narrow, wide = (
        npu.run({"hardware": hardware, "kernel": kernel, "params": each}, timing_only=True).cycles
        for kernel, each in (("quant_matmul", plain | params), ("matmul", plain))
    )
    return narrow / wide


def main() -> int:
    missed = False
    for label, *case, target in OPERATORS:
        share = bandwidth_share(label.split()[0], *case)
        missed |= share < (target or 0)
        print(f"{label:40} {share:5.0%} of its bandwidth" + (f"  (target {target:.0%})" if target else ""))
    for hardware in ("ascend910b2", "ascend950pr"):
        for label, params, target in WEIGHTS:
            share = time_share(hardware, params)
            missed |= share > (target or share)
            print(f"{hardware} {label:28} {share:5.2f} of 16-bit weights' time" + f"  (target {target})" * bool(target))
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
