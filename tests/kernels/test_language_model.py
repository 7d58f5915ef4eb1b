"""The operators of a language model, against plain NumPy over seeded shapes with tails."""

import numpy as np
import pytest

import npusim as npu
from npusim.kernels.llm.indices import runs
from npusim.runner.tensors import Host

CHIPS = "ascend910b2", "ascend950pr"


def silu(x):
    return x / (1 + np.exp(-x))


def softmax(x):
    return np.exp(x - x.max()) / np.exp(x - x.max()).sum()


def add_rmsnorm(size, dtype):
    shape = [size(9), size(30_000 if size(2) == 1 else 700)]

    def expected(x, residual, gamma):
        total = x + residual
        return {"sum": total, "y": total / np.sqrt((total**2).mean(axis=1, keepdims=True) + 1e-5) * gamma}

    return {"shape": shape}, {}, expected


def swiglu(size, dtype):
    n = size(9000)
    return {"shape": [size(3), size(5), 2 * n]}, {}, lambda x: {"y": silu(x[..., :n]) * x[..., n:]}


def cast(size, dtype):
    return {"size": size(90_000), "out_dtype": ("fp16", "bf16", "fp32")[size(3) - 1]}, {}, lambda x: {"y": x}


def rope(size, dtype):
    params = {"tokens": size(40), "heads": size(9), "dim": 2 * size(70), "interleaved": size(2) == 1}

    def expected(x, cos, sin, positions):
        first, second = (x[..., 0::2], x[..., 1::2]) if params["interleaved"] else np.split(x, 2, axis=-1)
        turned = (first + 1j * second) * (cos + 1j * sin)[positions, None]
        return {"y": np.stack([turned.real, turned.imag], -1 if params["interleaved"] else -2).reshape(x.shape)}

    return params | {"max_positions": size(99)}, {}, expected


def kv_append(size, dtype):
    tokens, block, blocks = size(60), size(9), size(20)
    order = np.random.default_rng(size(1000)).permutation(blocks * block + tokens)[:tokens]
    slots = np.where(order < blocks * block, np.sort(order) if size(3) == 1 else order, -1)
    slots[slots >= blocks * block] = -1
    shape = blocks, block, size(5), size(3000 if size(3) == 1 else 130)
    cache = np.random.default_rng(0).integers(-9, 9, shape).astype(np.float32)

    def expected(k, v):
        caches = {"k_cache": cache.copy(), "v_cache": -cache}
        for token in np.flatnonzero(slots >= 0):
            place = divmod(slots[token], block)
            caches["k_cache"][place], caches["v_cache"][place] = k[token], v[token]
        return caches

    return {}, {"slots": slots, "k_cache": cache, "v_cache": -cache}, expected


def top_k(size, dtype):
    n = size(20_000 if size(2) == 1 else 200)
    k = min(n, size(300))

    def expected(x):
        order = np.argsort(-x, kind="stable")[:, :k]
        return {"indices": order, "values": np.take_along_axis(x, order, 1)}

    return {"shape": [size(5), n], "k": k}, {}, expected


def paged_attention(size, dtype):
    batch, kv_heads, group, dim, block = (
        size(4),
        size(4),
        size(5),
        size(140) if size(2) == 1 else 16 * size(8),
        (5, 16, 128)[size(3) - 1],
    )
    lengths = np.array([size(300) for _ in range(batch)] + [0] * (size(2) - 1))

    def expected(q, k_cache, v_cache, block_table, lengths):
        o = np.zeros(q.shape)
        for row, head in np.ndindex(batch, kv_heads * group):
            k, v = (
                each[block_table[row], :, head // group].reshape(-1, dim)[: lengths[row]] for each in (k_cache, v_cache)
            )
            o[row, head] = softmax(k @ q[row, head] / dim**0.5) @ v
        return {"o": o}

    params = {"heads": kv_heads * group, "kv_heads": kv_heads, "dim": dim, "block_size": block, "seq_kv": 300}
    return params, {"lengths": lengths}, expected


def moe(size, dtype):
    experts, n = size(40), size(70)
    k, renormalise = min(experts, size(4)), size(2) == 1

    def expected(x, logits, w_gate_up, w_down):
        y = np.zeros(x.shape)
        for token, row in enumerate(logits):
            best = np.argsort(-row)[:k]
            for expert, gate in zip(best, softmax(row[best]) if renormalise else softmax(row)[best], strict=True):
                both = x[token] @ w_gate_up[expert]
                y[token] += gate * (silu(both[:n]) * both[n:]) @ w_down[expert]
        return {"y": y}

    params = {"tokens": size(30), "hidden": size(150), "experts": experts, "n": n, "top_k": k}
    return params | {"renormalise": renormalise, "layout_w": ("row", "col")[size(2) - 1]}, {}, expected


def run(kernel, hardware="ascend910b2", inputs=None, cores=2, **params):
    result = npu.run({"kernel": kernel, "hardware": hardware, "cores": cores, "params": params, "inputs": inputs or {}})
    assert result.check.passed and not result.diagnostics
    return result


def check_case(case, hardware, seed):
    rng = np.random.default_rng(seed)
    dtype = ("fp16", "bf16", "fp32")[seed % (2 if case in (paged_attention, moe) else 3)]
    params, inputs, expected = case(lambda most: int(rng.integers(1, most + 1)), dtype)
    tensors = run(case.__name__, hardware, inputs, cores=int(rng.integers(1, 6)), dtype=dtype, **params).tensors
    names = expected.__code__.co_varnames[: expected.__code__.co_argcount]
    given = (tensors[name].astype(float if tensors[name].dtype.kind == "f" else int) for name in names)
    for name, values in expected(*given).items():
        share = 0 if case in (top_k, kv_append) else 0.02 if "bf16" in (dtype, params.get("out_dtype")) else 0.003
        assert np.abs(tensors[name] - values).max() <= share * np.abs(values).max(), name


CASES = add_rmsnorm, swiglu, cast, rope, kv_append, top_k, paged_attention, moe


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("hardware", CHIPS)
@pytest.mark.parametrize("case", CASES)
def test_matches_numpy(case, hardware, seed):
    check_case(case, hardware, seed + 3 * CHIPS.index(hardware))


@pytest.mark.parametrize("hardware", CHIPS)
def test_kv_append_changes_only_its_slots(hardware):
    k = np.arange(5 * 3 * 7, dtype=np.float16).reshape(5, 3, 7)
    cache = np.full((3, 4, 3, 7), -1, np.float16)
    inputs = {"k": k, "v": 2 * k, "slots": [7, 8, -1, 9, 0], "k_cache": cache, "v_cache": cache}
    tensors = run("kv_append", hardware, inputs).tensors
    for name, new in (("k_cache", k), ("v_cache", 2 * k)):
        expected = cache.copy()
        expected[1, 3], expected[2, 0], expected[2, 1], expected[0, 0] = new[[0, 1, 3, 4]]
        assert np.array_equal(tensors[name], expected)


def test_evenly_rising_slots_share_a_copy():
    slots = [0, 1, 2, 9, 30, 4, -1, 5, 8, 11, 10]
    found = [(rows.start, rows.stop, list(range(32)[targets])) for rows, targets in runs(slots)]
    assert found == [(0, 3, [0, 1, 2]), (3, 5, [9, 30]), (5, 6, [4]), (7, 10, [5, 8, 11]), (10, 11, [10])]


def test_top_k_breaks_ties_downward_across_cores_and_keeps_infinities():
    x = np.full((1, 5000), -np.inf, np.float32)
    x[0, [4999, 2600, 17, 3000]] = 1, 1, 1, np.nan
    assert run("top_k", inputs={"x": x}, cores=4, k=6).tensors["indices"].tolist() == [[3000, 17, 2600, 4999, 0, 1]]


def test_add_rmsnorm_may_work_in_place():
    steps = [{"kernel": "add_rmsnorm", "bind": {"x": "x", "y": "x", "residual": "h", "sum": "h"}}]
    result = npu.run({"steps": steps, "inputs": {"x": np.ones((2, 20_000)), "h": np.full((2, 20_000), 3.0)}})
    assert not result.diagnostics and (result.tensors["h"] == 4).all() and np.allclose(result.tensors["x"], 1)


def test_paged_attention_reads_nothing_past_a_length():
    cache = np.full((3, 4, 1, 16), np.nan, np.float16)
    cache[2], cache[0, 0] = 1, 6
    inputs = {"q": np.zeros((1, 2, 16), np.float16), "k_cache": cache, "v_cache": cache}
    assert (
        run("paged_attention", inputs=inputs | {"block_table": [[2, 0, -1]], "lengths": [5]}).tensors["o"] == 2
    ).all()


def test_moe_follows_its_logits_and_a_timing_only_run_makes_no_weights(monkeypatch):
    def source(logits):
        return {"kernel": "moe", "cores": 2, "params": {"hidden": 256, "n": 128}, "inputs": {"logits": logits}}

    alike, spread = np.zeros((4, 8)), np.eye(4).repeat(2, axis=1)
    full, made, values = npu.run(source(alike)), set(), Host.values
    monkeypatch.setattr(Host, "values", lambda host, name: made.add(name) or values(host, name))
    few, many = (npu.run(source(logits), timing_only=True) for logits in (alike, spread))
    assert full.check.passed and few.cycles == full.cycles and made == {"logits"}
    assert many.hbm_bytes - few.hbm_bytes == pytest.approx(6 * 3 * 256 * 128 * 2, rel=0.02)


HEADS = {"kv_heads": 1, "dim": 16, "blocks": 2, "block_size": 4}


@pytest.mark.parametrize(
    ("kernel", "params", "inputs", "message"),
    [
        ("rope", {"heads": 1, "dim": 4, "max_positions": 5}, {"positions": [0, 5]}, r"positions\[1\] is 5"),
        ("rope", {"heads": 1, "dim": 4}, {"positions": [-1]}, r"positions\[0\] is -1"),
        ("kv_append", HEADS, {"slots": [0, -1, 8]}, r"slots\[2\] is 8"),
        ("kv_append", HEADS | {"tokens": 9}, {}, "9 tokens do not fit"),
        ("kv_append", HEADS, {"slots": [3, -1, -1, 3]}, r"slots\[0\] and slots\[3\] are both 3"),
        ("paged_attention", HEADS, {"block_table": [[0, 2]], "lengths": [5]}, r"block_table\[0, 1\] is 2"),
        ("paged_attention", HEADS, {"block_table": [[0, 1]], "lengths": [9]}, r"lengths\[0\] is 9"),
        ("top_k", {"shape": [2, 3], "k": 4}, {}, "only 3 elements"),
        ("swiglu", {"shape": [2, 3]}, {}, "cut in half"),
        ("moe", {"tokens": 1, "hidden": 8, "n": 8, "experts": 2, "top_k": 3}, {}, "only 2 experts"),
    ],
)
def test_bad_input_is_named(kernel, params, inputs, message):
    with pytest.raises(npu.NpusimError, match=message):
        npu.run({"kernel": kernel, "params": params, "inputs": inputs}, timing_only=True)


def check_thin_product(hardware, seed):
    rng = np.random.default_rng(seed)
    m, n, k, group = rng.integers(1, 4), 2 * rng.integers(1, 700), 2 * rng.integers(1, 400), rng.choice([64, 192, 1024])
    params = {"m": m, "n": n, "k": k, "dtype": rng.choice(["fp16", "bf16"]), "dtype_b": rng.choice(["int4", "int8"])}
    params |= {"layout_b": ("row", "col")[seed % 2], "zero_points": rng.choice(["none", "b"]), "bias": seed % 3 == 0}
    params |= {"scaling": "per_group", "group_size": group, "on_vector": True}
    tensors = run("quant_matmul", hardware, **{key: np.asarray(each).item() for key, each in params.items()}).tensors
    scale, zero = (tensors[name][np.arange(k) // group] if name in tensors else 0 for name in ("scale_b", "zero_b"))
    c = tensors["a"] @ ((tensors["b"].astype(float) - zero) * scale) + tensors.get("bias", 0)
    assert "b_elements" not in tensors and np.abs(tensors["c"] - c).max() <= 0.004 * np.abs(c).max()


@pytest.mark.parametrize("seed", range(6))
def test_the_vector_cores_multiply_a_few_rows_by_integer_weights(seed):
    check_thin_product(CHIPS[seed // 3], seed)


@pytest.mark.parametrize("scaling", ["per_tensor", "per_token", "per_group"])
def test_a_thin_product_takes_scales_for_a(scaling):
    scale_a = np.full({"per_tensor": 1, "per_token": 2, "per_group": (2, 3)}[scaling], 0.5, np.float32)
    inputs = {"a": np.ones((2, 384), np.float16), "b": np.full((384, 40), 3, np.int8), "scale_a": scale_a}
    assert (run("quant_matmul", inputs=inputs, scaling=scaling, on_vector=True).tensors["c"] == 576).all()


@pytest.mark.parametrize(
    "params",
    [
        {"zero_points": "b", "bias": True, "dtype_b": "int8"},
        {"scaling": "per_group", "group_size": 64, "layout_b": "col", "dtype_b": "int4"},
        {"scaling": "per_tensor", "epilogue": "add", "split_k": 2, "dtype_b": "int8"},
    ],
)
def test_weights_too_large_for_l2_are_widened_a_panel_at_a_time(params):
    chip = {"base": "ascend910b2", "memory": {"l2_size": "1MB"}}
    result = run("quant_matmul", chip, m=20, n=2100, k=256, dtype="fp16", **params)
    assert result.tensors["b_elements"].shape == (256, 1024)
