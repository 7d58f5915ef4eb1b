"""Tiny random checkpoints against transformers, which computes in fp32."""

import numpy as np
import pytest

import npusim as npu
from npusim.models.generation import generate
from npusim.models.request import Request, model_document

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

PROMPT = [3, 100, 17, 0, 58]
SIZES = {
    "vocab_size": 101,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
LLAMA_3 = {
    "rope_type": "llama3",
    "rope_theta": 100.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
FAMILIES = {
    "llama": {"rope_parameters": LLAMA_3, "attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "mistral": {"head_dim": 24, "num_key_value_heads": 1},
    "qwen2": {},
    "qwen3": {"head_dim": 32},
    "qwen3_moe": {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 32, "mlp_only_layers": [0]},
    "mixtral": {"num_local_experts": 4},
}


def checkpoint(folder, family, dtype=torch.float32, **saving):
    """Every bias and gain is random, and the matrices are large enough for each part of a layer to matter."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family])
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for name, values in model.named_parameters():
        values.normal_(float("norm" in name), values.shape[-1] ** -0.5 if values.ndim > 1 else 0.2)
    model.to(dtype).save_pretrained(folder, **saving)
    return model.float()


def error_of(folder, oracle, prompt=PROMPT, **options):
    """The largest difference in a prefill and two decode steps, as a share of the largest logit."""
    found = generate(Request(model_document(folder, {"tokens": prompt, "generate": 3, **options})))
    expected = oracle(torch.tensor([prompt + found.tokens[:-1]])).logits[0, -3:].numpy()
    assert not found.diagnostics
    assert found.tokens == found.logits.argmax(axis=1).tolist()
    return np.abs(found.logits - expected).max() / np.abs(expected).max()


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_are_those_of_transformers(family, tmp_path):
    assert error_of(tmp_path, checkpoint(tmp_path, family, max_shard_size="100KB")) < 0.01


def test_decoding_goes_on_into_a_new_block_on_a_chip_that_cannot_sort(tmp_path):
    prompt = np.random.default_rng(0).integers(101, size=127).tolist()
    assert error_of(tmp_path, checkpoint(tmp_path, "qwen2"), prompt, hardware="ascend910") < 0.01


@pytest.mark.parametrize(("family", "tp"), [("llama", 4), ("mixtral", 2)])
def test_several_chips_compute_the_same(family, tp, tmp_path):
    assert error_of(tmp_path, checkpoint(tmp_path, family, save_original_format=False), tp=tp) < 0.01


@pytest.mark.parametrize(("weights", "least", "most"), [("w8a8", 0.004, 0.06), ("w4a16", 0.05, 0.6)])
def test_quantized_weights_lose_about_their_precision(weights, least, most, tmp_path):
    """A code is off by 1/440 or 1/24 of the largest weight, or 0.7% and 12% of a typical one, in 8 products."""
    assert least < error_of(tmp_path, checkpoint(tmp_path, "qwen2"), weights=weights) < most


def test_a_bf16_checkpoint_gives_tokens_and_saves_its_logits(tmp_path):
    oracle = checkpoint(tmp_path, "qwen2", torch.bfloat16)
    result = npu.model(tmp_path, tokens=np.array(PROMPT), generate=2, phase="decode", save=tmp_path / "out")
    expected = oracle(torch.tensor([PROMPT + result.tokens[:1]])).logits[0, -2:].numpy()
    assert result.to_dict()["tokens"] == expected.argmax(axis=1).tolist()
    assert np.abs(np.load(tmp_path / "out/logits.npy") - expected).max() < 0.02 * np.abs(expected).max()
