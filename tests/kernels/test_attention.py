"""Flash attention, against the plain formula in float64."""

import numpy as np
import pytest

import npusim as npu
from npusim.isa.formats import epsilon

CHIPS = "ascend910b2", "ascend950pr"
rng = np.random.default_rng(8)


def formula(q, k, v, causal):
    q, k, v = (each.astype(np.float64) for each in (q, k, v))
    k, v = (np.repeat(each, q.shape[1] // k.shape[1], axis=1) for each in (k, v))
    logits = q @ k.swapaxes(2, 3) / np.sqrt(q.shape[3])
    seq, seq_kv = logits.shape[2:]
    if causal:
        logits = np.where(np.tri(seq, seq_kv, seq_kv - seq, bool), logits, -np.inf)
    with np.errstate(invalid="ignore"):
        powers = np.exp(logits - logits.max(3, keepdims=True))
    return np.nan_to_num(powers / powers.sum(3, keepdims=True)) @ v


def check(hardware, inputs=None, cores=3, **params):
    source = {"hardware": hardware, "kernel": "flash_attention", "params": params, "inputs": inputs, "cores": cores}
    result = npu.run(source)
    assert not result.diagnostics and result.check.passed
    wanted = formula(*(result.tensors[name] for name in "qkv"), params.get("causal"))
    ulp = epsilon(result.params["dtype"])
    np.testing.assert_allclose(result.tensors["o"], wanted, rtol=ulp, atol=ulp + 4e-6)
    return result


@pytest.mark.parametrize("hardware", [*CHIPS, "textbook", "ascend910"])
@pytest.mark.parametrize(
    "params",
    [
        {"seq": 1, "dim": 1},
        {"batch": 2, "heads": 2, "seq": 131, "dim": 40},
        {"heads": 4, "kv_heads": 2, "seq": 70, "seq_kv": 1301, "dim": 64, "causal": True},
        {"heads": 6, "kv_heads": 2, "seq": 37, "seq_kv": 20, "dim": 200, "causal": True},
        {"heads": 12, "kv_heads": 1, "seq": 1, "seq_kv": 5001, "dim": 128, "causal": True},
    ],
)
def test_odd_shapes(hardware, params):
    check(hardware, **params)


@pytest.mark.parametrize("seed", range(24))
def test_any_blocks_give_the_same_answer(seed):
    pick = np.random.default_rng(seed)
    hardware, handover = [(CHIPS[0], "gm"), (CHIPS[1], "ub"), (CHIPS[1], "gm"), ("textbook", "gm")][seed % 4]
    names = "kv_heads", "group", "seq", "seq_kv", "dim", "block_q", "block_kv", "kv_splits", "lag", "cores"
    params = dict(zip(names, pick.integers(1, [3, 4, 60, 300, 90, 5, 12, 4, 4, 4]).tolist(), strict=True))
    params |= {"block_q": 16 * params["block_q"], "block_kv": 16 * params["block_kv"]}
    params |= {"heads": params["kv_heads"] * params.pop("group"), "causal": bool(pick.integers(2))}
    check(hardware, handover=handover, dtype=str(pick.choice(["fp16", "bf16", "fp32"])), **params)


@pytest.mark.parametrize("hardware", CHIPS)
def test_logits_far_beyond_fp16(hardware):
    """Whole numbers, so that scores of up to a million are exact in fp32."""
    q, k = (np.float16(rng.choice([-250, 250], (1, 1, seq, 16))) for seq in (40, 300))
    check(hardware, {"q": q, "k": k}, causal=True, block_kv=64, kv_splits=2)


@pytest.mark.parametrize("hardware", CHIPS)
def test_whole_blocks_of_minus_infinity(hardware):
    q, k = np.float16(rng.uniform(0.1, 1, (1, 1, 9, 16))), np.float16(rng.standard_normal((1, 1, 200, 16)))
    k[:, :, :130, 0] = -np.inf
    check(hardware, {"q": q, "k": k}, block_kv=32, kv_splits=2)


def test_the_last_query_lines_up_with_the_last_key():
    v = np.float16([2, 4, 9]).reshape(1, 1, 3, 1)

    def attend(seq):
        inputs = {"q": np.zeros((1, 1, seq, 1), np.float16), "k": v, "v": v}
        return check(CHIPS[0], inputs, causal=True).tensors["o"].ravel().tolist()

    assert attend(2) == [3, 5]
    assert attend(4) == [0, 2, 3, 5]


@pytest.mark.parametrize("hardware", CHIPS)
def test_cube_and_vector_work_overlap(hardware):
    params = {"seq": 512, "seq_kv": 4096, "dim": 128}
    source = {"hardware": hardware, "kernel": "flash_attention", "params": params, "cores": 1}
    result = npu.run(source, timing_only=True)
    cube, vector = result.pipes["cube.m"].busy, result.pipes["vector.v"].busy
    assert cube + vector - result.cycles > cube / 2  # so at least half of the Cube's work is hidden
    assert ("vector.mte2" in result.pipes) == (hardware == "ascend910b2")  # the direct paths need no loads from GM


def test_decoding_uses_all_cores_and_reads_the_cache_once():
    params = {"heads": 8, "kv_heads": 2, "seq": 1, "seq_kv": 49152, "dim": 128}
    result = npu.run({"kernel": "flash_attention", "params": params}, timing_only=True)
    moved, cache = result.rates["gm"].achieved * result.time_us * 1000, 2 * 2 * 49152 * 128 * 2
    assert result.params["kv_splits"] == 12 and cache < moved < 1.15 * cache


@pytest.mark.parametrize(
    ("keys", "kind", "message"),
    [
        ({"params": {"seq": 8, "dim": 8, "heads": 3, "kv_heads": 2}}, "input", "must be a multiple of kv_heads"),
        ({"inputs": {"q": np.zeros((4, 8), np.float16)}}, "input", "cannot take inputs of shape q"),
        ({"params": {"seq": 8, "dim": 8, "handover": "ub"}}, "unsupported", "no path from L0C to UB"),
        ({"params": {"seq": 8, "dim": 8, "dtype": "bf16"}, "hardware": "ascend910"}, "unsupported", "no bf16"),
        ({"params": {"seq": 10**9, "dim": 64}, "limits": {"memory": "1000000GB"}}, "input", "instructions"),
    ],
)
def test_refusals(keys, kind, message):
    with pytest.raises(npu.NpusimError, match=message) as refusal:
        npu.run({"kernel": "flash_attention", **keys}, timing_only=True)
    assert refusal.value.diagnostics[0].kind == kind


SMALL = {"kernel": "flash_attention", "params": {"heads": 2, "seq": 16, "dim": 32}}


@pytest.mark.parametrize(("layout", "strides"), [("interleaved", (1024, 32, 64, 1)), ("row", (1024, 512, 32, 1))])
def test_the_layout_moves_bytes_and_no_value(layout, strides):
    result = check("ascend910b2", **SMALL["params"], layout=layout)
    assert {each.view.strides for each in result.program.tensors if each.name in "qkvo"} == {strides}
    np.testing.assert_array_equal(result.tensors["o"], npu.run(SMALL).tensors["o"])


@pytest.mark.parametrize("named", ["flash_attention.o", "attended"])
def test_a_later_step_can_reshape_the_output(named):
    first = SMALL | {"bind": {"o": named}} if named == "attended" else SMALL
    second = {"kernel": "softmax", "params": {"shape": [32, 32]}, "bind": {"x": named}}
    result = npu.run({"steps": [first, second]})
    powers = np.exp(result.tensors[named].astype(np.float64).reshape(32, 32))
    np.testing.assert_allclose(result.tensors["softmax.y"], powers / powers.sum(1, keepdims=True), rtol=2e-3)


def test_a_declared_layout_does_not_yield():
    tensors = {"x": {"shape": [2, 4, 16], "dtype": "fp16", "layout": "interleaved", "init": "random"}}
    with pytest.raises(npu.InputError, match="fp16 in interleaved layout"):
        npu.run({"tensors": tensors, "steps": [{"kernel": "softmax", "bind": {"x": "x"}}]})
