"""Small runs of every library kernel, and their mutants: the same program less one flag pair or barrier."""

from array import array
from dataclasses import replace

import numpy as np

from npusim import NpusimError
from npusim.isa.program import NEVER
from npusim.kernels import builtin
from npusim.runner import load_plan

SIZES = {
    "shape": [70, 200],
    "size": 5000,
    "m": 80,
    "n": 96,
    "k": 256,
    "batch": 2,
    "group_sizes": [40, 0, 17],
    "seq": 160,
    "dim": 64,
    "tokens": 9,
}
"""By parameter name, for whichever kernel has it."""

SMALL_TILES = {"l1_tile": [32, 64, 128], "l0_tile": [32, 64, 64]}
THIN = {"m": 2, "dtype": "fp16", "dtype_b": "int8", "scaling": "per_group", "zero_points": "b"}
LINES = [{"tile": [8, 256]}, {"shape": [1, 2000], "tile": [1, 256], "team": 2}]
IMAGES = {"shape": [2, 32, 10, 10], "filter_shape": [16, 32, 3, 3]}
BLOCKS = {"block_q": 64, "block_kv": 64}
VARIANTS = {
    "elementwise": [{"tile": 512}, {"op": "gelu", "tile": 1024}],
    "quantize": [{"tile": 2048}],
    "dequantize": [{"tile": 2048}],
    "quantize_transpose": [{"tile": 2048}],
    "transpose": [{"tile": 2048}],
    "matmul": [
        SMALL_TILES,
        SMALL_TILES | {"unit_flag": False, "bias": True},
        SMALL_TILES | {"split_k": 2},
        SMALL_TILES | {"stream_k": True, "n": 64},
        SMALL_TILES | {"epilogue": "add"},
        SMALL_TILES | {"epilogue": "add", "handover": "ub"},
        SMALL_TILES | {"dtype": "mxfp8_e4m3"},
        SMALL_TILES | {"dtype_b": "int8"},
    ],
    "softmax": LINES,
    "layernorm": LINES,
    "rmsnorm": LINES[:1],
    "batchnorm": [{"shape": [4, 6, 100]}],
    "reduce": [{"shape": 5000, "tile": 512}, {"shape": 5000, "tile": 512, "method": "atomic"}],
    "conv2d": [IMAGES | {"padding": 1, "tile": [16, 4, 10], "channels_per_load": 16}],
    "flash_attention": [BLOCKS | {"batch": 1, "causal": True}, BLOCKS | {"seq": 131, "seq_kv": 64, "handover": "gm"}],
    "add_rmsnorm": [{"shape": [9, 200], "tile": [1, 256]}, {"shape": [2, 600], "tile": [1, 256]}],
    "split": [{"shape": [40, 300], "sizes": [200, 30, 70], "tile": [4, 256]}],
    "swiglu": [{"tile": [8, 256]}],
    "cast": [{"out_dtype": "fp32", "tile": [1, 512]}],
    "rope": [{"heads": 2, "tile": [1, 128]}, {"heads": 2, "interleaved": True}],
    "kv_append": [{"kv_heads": 2, "tile": [1, 128]}],
    "top_k": [{"shape": [5, 200], "k": 5}, {"shape": [1, 2100], "k": 9, "tile": [1, 512]}],
    "paged_attention": [{"heads": 4, "kv_heads": 2, "seq_kv": 150, "block_size": 48, "block_kv": 64, "kv_splits": 2}],
    "moe": [{"hidden": 40, "experts": 3, "n": 24, "tokens": 5}],
    "batched_matmul": [SMALL_TILES],
    "grouped_matmul": [SMALL_TILES],
    "quant_matmul": [SMALL_TILES, SMALL_TILES | {"scaling": "per_group"}, THIN, THIN | {"layout_b": "col"}],
}
"""Settings that make a kernel go round its rings, or take another path. Other kernels run with their defaults."""


def small_runs(name):
    """Run files for a kernel on two cores."""
    known = builtin(name).parameters()
    sizes = {key: value for key, value in SIZES.items() if key in known}
    for wider, narrower in (("size", "shape"), ("group_sizes", "m")):
        if wider in sizes:
            sizes.pop(narrower, None)
    return [{"kernel": name, "cores": 2, "params": sizes | variant} for variant in VARIANTS.get(name, [{}])]


def trace(source, preset):
    """The program, or None if the chip lacks what it needs."""
    try:
        return load_plan(source, {"hardware": preset}).trace()
    except NpusimError as refusal:
        if refusal.diagnostics[0].kind != "unsupported":
            raise
        return None


def small_programs(name, preset):
    return [(source, program) for source in small_runs(name) if (program := trace(source, preset))]


def deletions(program):
    """Each flag pair and barrier as it runs, on the first core of each kind, as (launch number, {core: positions})."""
    for number, launch in enumerate(program.launches):
        links = launch.links
        for core in {core.kind: core for core in reversed(launch.streams)}.values():
            partners = links.local[core].partner
            for position, (instruction, _) in enumerate(launch.walk(launch.streams[core])):
                if instruction.op == "barrier":
                    yield number, {core: [position]}
                elif instruction.op == "set_flag" and partners[position] != NEVER:
                    yield number, {core: [position, int(partners[position])]}
        for meeting in (meeting for channel in links.channels.values() for meeting in channel):
            sides = (meeting.sent, meeting.received)
            yield number, {core: [side[core] for side in sides if core in side] for core in sides[0] | sides[1]}


def mutant(program, number, positions):
    launches = list(program.launches)
    streams = dict(launches[number].streams)
    for core, gone in positions.items():
        streams[core] = replace(streams[core], ops=array("i", np.delete(streams[core].ids, gone).tobytes()))
    launches[number] = replace(launches[number], streams=streams)
    return replace(program, launches=launches)
