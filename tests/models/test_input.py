"""Configs as both versions of transformers write them, and what is refused."""

import json
import re

import numpy as np
import pytest
from safetensors.numpy import save_file

import npusim as npu
from npusim.models.checkpoint import Checkpoint
from npusim.models.config import read_config
from npusim.models.request import Request, model_document

SCALING = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}


def test_both_versions_of_a_config_mean_the_same(config):
    old = {"dtype": ..., "torch_dtype": "bfloat16", "rope_theta": 5e5, "rope_scaling": {"type": "llama3", **SCALING}}
    new = {"dtype": "bfloat16", "rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **SCALING}}
    one, other = (read_config(config(**keys) / "config.json") for keys in (old, new))
    assert (one.dtype, one.rope) == (other.dtype, other.rope)
    assert (one.dtype, one.rope.rope_theta) == ("bf16", 5e5)


def test_a_quantized_model_is_timed_in_the_scheme_that_is_asked_for(config):
    request = Request(model_document(config(quantization_config={"quant_method": "awq"}), {"weights": "w4a16"}))
    assert request.network.scheme == "w4a16"
    assert request.notes == ["the weights are timed as w4a16, whatever quantization_config says"]


def test_mixtral_ignores_the_keys_of_qwens_experts(config):
    keys = {"model_type": "mixtral", "num_local_experts": 4, "norm_topk_prob": False, "moe_intermediate_size": 8}
    assert read_config(config(**keys) / "config.json").experts == (4, 2, 96, True, {0, 1})


def test_a_window_that_is_off_or_not_reached_changes_nothing(config):
    for keys in ({"model_type": "qwen2", "sliding_window": 4}, {"model_type": "mistral", "sliding_window": 16}):
        assert Request(model_document(config(**keys), {"prompt": 16})).prompt == 16


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"model_type": "gemma"}, {}, "config.json:2: model_type is 'gemma'"),
        ({"architectures": ["LlamaForSequenceClassification"]}, {}, "LlamaForSequenceClassification"),
        ({"hidden_act": "gelu"}, {}, "config.json:10: hidden_act is 'gelu'"),
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, {}, "rope_scaling has rope_type 'yarn'"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, {}, "partial_rotary_factor is 0.5"),
        ({"rope_scaling": {"rope_type": "llama3"}}, {}, "lacks factor"),
        ({"quantization_config": {"bits": 4}}, {}, "config.json:10: quantization_config is set"),
        ({"quantization_config": {"bits": 4}}, {"weights": "w4a16", "tokens": [1]}, "unquantized checkpoint"),
        ({}, {"prompt": 77, "overrides": {"limits.instructions": 5}}, "the limit is 5."),
        ({"model_type": "mistral", "sliding_window": 8}, {"prompt": 9}, "sliding_window is 8"),
        ({"model_type": "mistral", "mlp_bias": True}, {}, "mlp_bias is set"),
        ({"rope_theta": None}, {}, "config.json:10: rope_theta"),
        ({"hidden_size": ...}, {}, "hidden_size"),
        ({"num_hidden_layers": 0}, {}, "config.json:7: "),
        ({"num_key_value_heads": 3}, {}, "multiple of num_key_value_heads (3)"),
        ({}, {"tp": 3}, "config.json:8: --tp 3 does not divide num_attention_heads, which is 4"),
        ({}, {"tokens": [5, 101]}, "token 101 is outside the vocabulary"),
        ({}, {"tokens": [-1]}, "token -1 is outside the vocabulary"),
        ({}, {"tokens": [1]}, "has no model.safetensors"),
        ({}, {"generate": 2}, "--tokens"),
        ({}, {"weights": "w3"}, "w8a8"),
    ],
)
def test_what_is_not_modelled_is_refused_by_name(config, changes, options, message):
    with pytest.raises(npu.InputError, match=re.escape(message)):
        npu.model(config(**changes), **options)


def test_run_points_to_the_model_command(config):
    with pytest.raises(npu.InputError, match=r"is a model's config.*npusim model"):
        npu.run(config() / "config.json")


def test_a_config_that_is_not_json_gets_its_line(tmp_path):
    (tmp_path / "config.json").write_text('{\n"model_type": "llama",\n}')
    with pytest.raises(npu.InputError, match=r"config\.json:[23]: this is not JSON"):
        npu.model(tmp_path)


NORM, TABLE = "model.norm.weight", "model.embed_tokens.weight"


def zeros(folder):
    pieces = [piece for _, each in Request(model_document(folder, {})).network.weights() for piece in each.pieces]
    return {piece.name.format(layer=0): np.zeros(piece.shape, np.float16) for piece in pieces}


def test_a_tied_table_may_have_either_name_but_only_one_value(config):
    folder = config(num_hidden_layers=1, tie_word_embeddings=True)
    network, tensors = Request(model_document(folder, {})).network, zeros(folder)
    table, ones = tensors.pop(TABLE), np.ones((101, 64), np.float16)
    for stored in ({"lm_head.weight": ones}, {"lm_head.weight": ones, TABLE: ones.copy()}):
        save_file(tensors | stored, folder / "model.safetensors")
        assert Checkpoint(folder, network).part(network.embedding, 0).all()
    save_file(tensors | {"lm_head.weight": ones, TABLE: table}, folder / "model.safetensors")
    with pytest.raises(npu.InputError, match=r"'lm_head\.weight' differs from .* tie_word_embeddings"):
        Checkpoint(folder, network)


@pytest.mark.parametrize(
    ("changes", "shard", "message"),
    [
        ({}, "absent.safetensors", r"index\.json: cannot read '.*absent\.safetensors'"),
        ({}, "../a.safetensors", "must lie in the checkpoint's own folder"),
        ({}, "config.json", r"config\.json' is damaged"),
        ({NORM: np.ones(65, np.float16)}, None, rf"a\.safetensors: tensor '{NORM}' has shape \[65\], but .* \[64\]"),
        ({NORM: np.ones(64, np.int8)}, None, f"'{NORM}' is I8"),
        ({NORM: None}, None, f"'{NORM}' is missing"),
        ({"model.norm.bias": np.ones(64, np.float16)}, None, r"'model\.norm\.bias' has no place"),
        ({NORM: np.full(64, np.nan, np.float16)}, None, "final_norm has an infinity or a NaN"),
    ],
)
def test_a_bad_checkpoint_gets_its_file_and_cause(config, changes, shard, message):
    folder = config(num_hidden_layers=1)
    tensors = zeros(folder) | changes
    save_file({name: values for name, values in tensors.items() if values is not None}, folder / "a.safetensors")
    places = dict.fromkeys(tensors, "a.safetensors") | {NORM: shard or "a.safetensors"}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    with pytest.raises(npu.NpusimError, match=message):
        npu.model(folder, tokens=[1])
