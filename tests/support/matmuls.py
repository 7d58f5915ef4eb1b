"""Running matmuls in tests, and drawing random ones."""

import numpy as np

import npusim as npu

TYPES = {
    "ascend910": ["fp16", "int8"],
    "ascend910b2": ["fp16", "bf16", "fp32", "hf32", "int8", "int4"],
    "ascend950pr": ["fp16", "int8", "fp8_e4m3", "fp8_e5m2", "mxfp8_e4m3", "mxfp4_e2m1"],
    "textbook": ["fp16", "int8", "uint8", "int4", "fp6_e3m2", "fp4_e2m1", "mxfp6_e2m3"],
}


def run(params, kernel="matmul", hardware="ascend910b2", **keys):
    """A run that passed its check with nothing to report."""
    result = npu.run({"hardware": hardware, "kernel": kernel, "params": params, **keys})
    assert not result.diagnostics, "\n".join(map(str, result.diagnostics))
    assert result.check.passed
    return result


def cycles(params, kernel="matmul", hardware="ascend910b2", **keys):
    return npu.run({"hardware": hardware, "kernel": kernel, "params": params, **keys}, timing_only=True).cycles


def random_case(seed):
    """The arguments of `run` for a random member of the family, with random tiles, layouts and policies."""
    rng = np.random.default_rng(seed)

    def pick(*options):
        return options[rng.integers(len(options))]

    def size(limit):
        return int(rng.integers(1, pick(20, limit, limit)))

    hardware, kernel = pick(*TYPES), pick("matmul", "matmul", "batched_matmul", "grouped_matmul", "quant_matmul")
    dtype = pick(*(name for name in TYPES[hardware] if kernel != "quant_matmul" or not name.startswith("mx")))
    params = {"n": size(200), "k": size(600), "dtype": dtype}
    packed = any(name in dtype for name in ("int4", "fp4", "fp6"))
    if kernel == "grouped_matmul":
        params["group_sizes"] = [pick(0, size(70), size(70)) for _ in range(3)] + [size(40)]
    else:
        params["m"] = pick(1, *[size(150)] * 7)
    if kernel == "batched_matmul":
        params["batch"] = pick(1, 3)
    params["layout_a"] = pick("row", "nz") if packed and kernel == "grouped_matmul" else pick("row", "col", "nz")
    params["layout_b"] = pick("row", "col", "nz")
    integers = "int" in dtype
    options = {
        "bias": [True],
        "relu": [True],
        "epilogue": ["add"] if integers else ["add", "gelu"],
        "l1_stages": [1, 2, 3],
        "l0_stages": [1, 2],
        "l0b_stages": [1, 3],
        "l0c_stages": [1, 2],
        "l1_k_b": [64, 128, 192],
        "unit_flag": [False, hardware != "ascend910"],
        "preload": [False],
        "preload_steps": [0, 1],
        "shuffle_k": [False, True],
        "handover": ["ub" if hardware == "ascend950pr" else "gm"],
        "handover_stages": [1, 2],
    }
    params |= {name: pick(*values) for name, values in options.items() if rng.random() < 0.3}
    if params.get("l1_stages") == 1:
        params.pop("preload_steps", None)
    if rng.random() < 0.7:
        side = (64, 128) if packed else (32, 64, 96)
        m, n, _ = params["l1_tile"] = [pick(*side), pick(*side[:2]), pick(64, 128)]
        if rng.random() < 0.4:
            params["l0_tile"] = [pick(m, side[0]), pick(n, side[0]), 64]
    cut = pick({}, {"split_k": pick(2, 3, 7)}, {"stream_k": True}, {"full_load": pick("a", "b")})
    order = pick({}, {"swizzle": [pick(1, 2, 5), pick(0, 1)]}, {"grid": {"cores": [2, 1], "block": [64, 128]}})
    if kernel == "quant_matmul":
        params |= {"scaling": pick("per_tensor", "per_token", "per_group", "per_block"), "group_size": pick(64, 192)}
        if not packed and "nz" not in (params["layout_a"], params["layout_b"]):
            params["group_size"] = pick(params["group_size"], 50)
        params |= {"block_size": pick([1, 20], [50, 128]), "out_dtype": pick("fp16", "fp32", "int8")}
        if dtype in ("fp16", "bf16"):
            params |= {"dtype_b": "int8", "zero_points": pick("none", "b")}
        elif integers:
            params["zero_points"] = pick("none", "a", "b", "both")
        cut = cut if params["scaling"] in ("per_tensor", "per_token") else {}
    elif dtype == "int8" and hardware in ("ascend910b2", "textbook") and rng.random() < 0.3:
        params["sparse"] = True
    elif rng.random() < 0.15:
        params |= {"out_dtype": "int8", "out_scale": pick(0.01, "per_column")}
    if params["layout_b"] != "nz" and "sparse" not in params and not dtype.startswith(("mx", "fp6")):
        params["repack_b"] = pick(True, False, False, False) and params.get("group_size") != 50
    params |= cut | ({} if "stream_k" in cut else order)
    cores = pick(2, 3, 5)
    if "repack_b" in params and params["layout_a"] in (("row",) if kernel == "grouped_matmul" else ("row", "col")):
        params["repack_a"] = pick(True, False, False) and params.get("group_size") != 50
    return {"params": params, "kernel": kernel, "hardware": hardware, "cores": cores, "seed": seed}
