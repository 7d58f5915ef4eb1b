"""Times, sizes and saved files of tiny models. Expected sizes are worked out by hand."""

import json

import pytest

import npusim as npu
from npusim.cli import main
from npusim.hardware import load_hardware
from npusim.models.estimate import _counted
from npusim.models.request import Request, model_document

EXPERTS = {"model_type": "mixtral", "num_local_experts": 4}
LAYER = 64 * (64 + 32 + 32) + 64 * 64 + 3 * 64 * 96
"""The weights of a layer's projections."""


def test_a_phase_is_the_sum_of_operators_that_anyone_can_run(config, capsys):
    assert main(["model", str(config()), "--batch", "2", "--prompt", "24", "--context", "200", "--json"]) == 0
    answer = json.loads(capsys.readouterr().out)
    for phase, rows in ((answer["prefill"], 48), (answer["decode"], 2)):
        operators = {each["name"]: each for each in phase["operators"]}
        assert phase["time_ms"] == pytest.approx(sum(x["count"] * x["time_us"] for x in operators.values()) / 1000)
        assert phase["tokens_per_s"] == pytest.approx(rows / phase["time_ms"] * 1000)
        assert all(each["roofline_us"] <= each["time_us"] for each in operators.values())
        assert [operators["qkv"]["params"][key] for key in "mnk"] == [rows, 128, 64]
        assert (operators["qkv"]["count"], operators["lm_head"]["count"]) == (2, 1)
        for each in operators["attention"], operators["down"]:
            run = {"kernel": each["kernel"], "params": each["params"], "l2": "running"}
            assert npu.run(run, timing_only=True).time_us == each["time_us"]
    short = load_hardware("ascend910b2").time_range["library_short"]  # as all of so small a model's operators are
    assert phase["time_range_ms"] == pytest.approx([end * phase["time_ms"] for end in short])
    gbps = load_hardware("ascend910b2").memory.hbm_gbps
    assert operators["down"]["roofline_us"] == pytest.approx(2 * 64 * 96 / gbps / 1000)
    assert answer["memory"]["weights_bytes"] == 2 * (2 * LAYER + 2 * 101 * 64 + 5 * 64)
    assert answer["memory"]["kv_bytes"] == 2 * 2 * 2 * 32 * 2 * 200
    assert answer["memory"]["fits"]


@pytest.mark.parametrize(
    ("changes", "options", "expected"),
    [
        ({"tie_word_embeddings": True}, {}, 2 * (2 * LAYER + 101 * 64 + 320)),
        ({}, {"tp": 2}, 2 * (LAYER + 2 * 51 * 64 + 320)),
        ({}, {"weights": "w8a8"}, 2 * (LAYER + 4 * (128 + 64 + 192 + 64)) + 2 * (2 * 101 * 64 + 320)),
        ({}, {"weights": "w4a16"}, 2 * (LAYER // 2 + 4 * (128 + 64 + 192 + 64)) + 2 * (2 * 101 * 64 + 320)),
        (EXPERTS, {}, 2 * (2 * (LAYER + 3 * 3 * 64 * 96 + 4 * 64) + 2 * 101 * 64 + 320)),
    ],
)
def test_the_weights_of_a_chip(config, changes, options, expected):
    network = Request(model_document(config(**changes), options)).network
    assert sum(weight.nbytes for _, weight in network.weights()) == expected


def test_collectives_follow_the_links(config):
    link = {"hardware.link": {"gbps": 0.1, "count": 2, "latency_us": 5}}
    result = npu.model(config(), tp=4, batch=2, context=8, phase="decode", overrides=link)
    times = {each.name: (each.count, each.time_us) for each in result.decode.operators}
    # 256 bytes: twice, three quarters of them go over two links at 100 bytes a microsecond.
    assert times["mlp_all_reduce"] == (2, pytest.approx(2 * (5 + 0.96), abs=0.001))
    assert times["logits_all_gather"] == (1, pytest.approx(5 + 808 * 0.75 / 200, abs=0.001))
    assert result.memory["kv_bytes"] == 2 * 2 * 2 * 16 * 2 * 8  # a whole head, though there are only two


def test_a_large_batch_of_prompts_goes_in_passes(config):
    passes = Request(model_document(config(), {"batch": 10, "prompt": 2000})).passes("prefill")
    assert [(step.sequences, runs) for step, runs in passes] == [(4, 1), (3, 2)]


@pytest.mark.parametrize(
    ("prompt", "heads", "kv_heads", "count"), [(2048, 28, 4, 2), (8192, 7, 1, 8), (32768, 1, 1, 56)]
)
def test_a_long_prompts_attention_goes_a_few_heads_at_a_time(config, prompt, heads, kv_heads, count):
    request = Request(model_document(config(num_attention_heads=28, num_key_value_heads=4), {"prompt": prompt}))
    ((params, runs),) = ((each.params, runs) for each, runs in _counted(request, "prefill") if "seq" in each.params)
    assert (params["heads"], params["kv_heads"], params["seq"], runs) == (heads, kv_heads, prompt, count)


def test_a_chip_that_cannot_sort_leaves_the_choice_to_the_host(config):
    result = npu.model(config(), hardware="ascend910", context=4, phase="decode")
    assert result.decode.operators[-1].name == "lm_head"
    assert "the host picks each token" in str(result)


def test_a_model_in_the_hubs_cache_has_its_name(config, tmp_path):
    (folder := tmp_path / "models--Owner--Small-1B/snapshots/12fd25").mkdir(parents=True)
    (config() / "config.json").rename(folder / "config.json")
    assert Request(model_document(folder, {})).name == "Small-1B"


@pytest.mark.parametrize(("changes", "weights"), [({"model_type": "qwen3"}, "w8a8"), (EXPERTS, None)])
def test_saved_layers_run_clean(config, tmp_path, changes, weights):
    result = npu.model(config(**changes), prompt=5, weights=weights, tp=2, save=tmp_path / "out")
    assert json.loads((tmp_path / "out/result.json").read_text()) == result.to_dict()
    for name, phase in result.phases.items():
        layer = npu.run(tmp_path / f"out/{name}.yaml")
        assert layer.check.passed
        assert not layer.diagnostics
        kernels = [each.name for each in phase.operators if each.count == 2 and each.step]
        assert [step.name for step in layer.steps] == kernels


def test_saving_keeps_a_file_of_the_users(config, tmp_path):
    (tmp_path / "decode.yaml").write_text("mine")
    with pytest.raises(npu.InputError, match=r"decode\.yaml"):
        npu.model(config(), save=tmp_path)
    assert (tmp_path / "decode.yaml").read_text() == "mine"


def test_a_sweep_varies_options_and_hardware_alike(config, tmp_path, capsys):
    grid = ["--over", "tp=1,3", "--over", "hardware.memory.hbm_size=100KB,1GB", "--out", str(tmp_path / "rows.csv")]
    assert main(["sweep", str(config()), "--batch", "2", "--context", "200", "--phase", "decode", *grid, "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert [(row["status"], row["fits"]) for row in rows] == [("ok", False), ("ok", True), *[("input", None)] * 2]
    assert rows[1]["decode_ms"] == npu.model(config(), batch=2, context=200, phase="decode").decode.time_ms
    assert (tmp_path / "rows.png").exists()
