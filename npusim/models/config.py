"""A Hugging Face `config.json`, as versions 4 and 5 of transformers write it, reduced to what the mathematics needs."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from os import PathLike
from os.path import isdir, isfile, lexists
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from pydantic import AliasChoices, ConfigDict, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat

from npusim.errors import NpusimError, Site, error, suggest
from npusim.files.documents import Document
from npusim.files.reading import CONFIGS, read_text
from npusim.files.schema import Count, Model, describe, validate

EXAMPLES = CONFIGS / "models"
_MOST_LAYERS = 10_000
_ATTENTION, _MLP = ("q_proj", "k_proj", "v_proj", "o_proj"), ("gate_proj", "up_proj", "down_proj")
_TYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}


class Family(NamedTuple):
    """`options` are the keys of `_OPTIONS` that it reads, and `defaults` what transformers takes for absent keys."""

    class_name: str
    options: tuple[str, ...]
    defaults: dict[str, Any]
    biases: tuple[str, ...] = ()
    norms_heads: bool = False


_OPTIONS = ("attention_bias", "mlp_bias", "use_sliding_window", "experts", "mlp_only_layers")
_MISTRAL = {"num_key_value_heads": 8, "sliding_window": 4096}
_QWEN = {"num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28}
FAMILIES = {
    "llama": Family("LlamaForCausalLM", ("attention_bias", "mlp_bias"), {}),
    "mistral": Family("MistralForCausalLM", (), _MISTRAL),
    "qwen2": Family("Qwen2ForCausalLM", ("use_sliding_window",), _QWEN, biases=_ATTENTION[:3]),
    "qwen3": Family(
        "Qwen3ForCausalLM", ("attention_bias", "use_sliding_window"), _QWEN | {"head_dim": 128}, norms_heads=True
    ),
    "qwen3_moe": Family(
        "Qwen3MoeForCausalLM",
        ("attention_bias", "use_sliding_window", "experts", "mlp_only_layers"),
        _QWEN | {"num_key_value_heads": 4, "moe_intermediate_size": 768, "num_experts_per_tok": 8},
        norms_heads=True,
    ),
    "mixtral": Family(
        "MixtralForCausalLM",
        ("experts",),
        {"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6},
    ),
}
_ONLY_VALUES: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "partial_rotary_factor": (1,),
    "is_causal": (True,),
    **dict.fromkeys(("rope_interleaved", "attn_logit_softcapping", "final_logit_softcapping", "clip_qkv"), (False,)),
    **dict.fromkeys(("shared_expert_intermediate_size", "n_shared_experts", "attention_chunk_size"), (0,)),
    "dual_chunk_attention_config": (),
}
"""Keys that would change the mathematics, with the values besides null that leave it as it is."""


class Rope(Model):
    """The angles of the rotary embedding. The last four keys are those of Llama 3's scaling."""

    rope_type: Literal["default", "llama3"] = "default"
    rope_theta: PositiveFloat = 10_000
    factor: PositiveFloat | None = None
    low_freq_factor: PositiveFloat | None = None
    high_freq_factor: PositiveFloat | None = None
    original_max_position_embeddings: Count | None = None

    def frequencies(self, dim: int) -> np.ndarray:
        """Llama 3 slows the long waves by `factor`, leaves the short ones, and blends those between."""
        plain = self.rope_theta ** (-np.arange(0, dim, 2) / dim)
        if self.rope_type == "default":
            return plain
        assert self.factor and self.low_freq_factor and self.high_freq_factor and self.original_max_position_embeddings
        turns = plain * self.original_max_position_embeddings / (2 * np.pi)
        kept = np.interp(turns, (self.low_freq_factor, self.high_freq_factor), (0, 1))
        return plain * (kept + (1 - kept) / self.factor)


class _Keys(Model):
    model_config = ConfigDict(extra="ignore")

    architectures: list[str] | None = None
    vocab_size: Count
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Count = Field(le=_MOST_LAYERS)
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    rms_norm_eps: NonNegativeFloat = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool | None = None
    mlp_bias: bool | None = None
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    max_position_embeddings: Count | None = None
    dtype: str | None = None
    torch_dtype: str | None = None
    sliding_window: NonNegativeInt | None = None
    use_sliding_window: bool | None = None
    max_window_layers: NonNegativeInt | None = None
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    experts: NonNegativeInt | None = Field(None, validation_alias=AliasChoices("num_experts", "num_local_experts"))
    num_experts_per_tok: Count = 2
    moe_intermediate_size: Count | None = None
    norm_topk_prob: bool = False
    decoder_sparse_step: Count = 1
    mlp_only_layers: list[NonNegativeInt] | None = None


class Experts(NamedTuple):
    number: int
    top_k: int
    width: int
    renormalise: bool
    layers: frozenset[int]


@dataclass(frozen=True)
class Architecture:
    """`biases` names the projections that have one. Past `window` tokens, some layers would forget the first ones.

    `quantized_by` is the key that says so, if the checkpoint's weights are already quantized.
    """

    source: Document
    family: str
    dtype: str
    vocabulary: int
    hidden: int
    intermediate: int
    layers: int
    heads: int
    kv_heads: int
    dim: int
    eps: float
    rope: Rope
    tied: bool
    biases: tuple[str, ...]
    norms_heads: bool
    window: int | None
    max_positions: int | None
    experts: Experts | None
    quantized_by: str | None

    def is_sparse(self, layer: int) -> bool:
        return bool(self.experts and layer in self.experts.layers)


def example_names() -> list[str]:
    return sorted(path.stem for path in EXAMPLES.glob("*.json"))


def find_config(path: str | PathLike[str]) -> Path:
    """The file that a folder, a file in a checkpoint, or the name of an example stands for."""
    path = Path(path)
    if isdir(path):
        return path / "config.json"
    if path.name.endswith((".safetensors", ".safetensors.index.json")):
        return path.with_name("config.json")
    if str(path) in example_names() and not lexists(path):
        return EXAMPLES / f"{path}.json"
    if not lexists(path) and path.suffix.lower() != ".json":
        advice = f"npusim downloads nothing, but has examples. {suggest(path, example_names())}"
        raise error("input", f"there is no file or folder '{path}'. {advice}")
    return path


def is_model(source: object) -> bool:
    """Whether a path means a model, and not a run file."""
    if isinstance(source, str | PathLike):
        with suppress(NpusimError):
            config = find_config(source)
            if config.suffix.lower() == ".json" and isfile(config):
                return not read_json(config).data.keys().isdisjoint(("model_type", "architectures", "hidden_size"))
    return False


def read_json(path: Path) -> Document:
    text = read_text(path)
    try:
        data = json.loads(text)
    except (ValueError, RecursionError) as failure:
        site = Site(str(path), getattr(failure, "lineno", 0))
        raise error("input", f"this is not JSON: {getattr(failure, 'msg', failure)}", site) from None
    if not isinstance(data, dict):
        raise error("input", f"expected keys and values, but the file is {describe(data)}", Site(str(path), 0))
    return _JsonDocument(data, path, text=text)


@dataclass(frozen=True)
class _JsonDocument(Document):
    """Finds a key's line in the file's text."""

    text: str = ""

    def where(self, *key_path: str | int) -> Site:
        text, at = self.text, -1
        for key in key_path:
            if found := re.compile(rf'"{re.escape(str(key))}"\s*:').search(text, at + 1):
                at = found.start()
        return Site(str(self.path), text.count("\n", 0, at) + 1 if at >= 0 else 0)


def read_config(path: Path) -> Architecture:
    """Raises InputError for another family, and for a key that would change the mathematics."""
    source = read_json(path)
    name = source.data.get("model_type")
    if not isinstance(name, str) or name not in FAMILIES:
        problem = "is missing" if name is None else f"is {describe(name)}"
        raise source.error(f"model_type {problem}, and npusim models only {', '.join(FAMILIES)}", "model_type")
    family = FAMILIES[name]
    data = family.defaults | source.data
    _refuse_other_mathematics(source, data)
    keys = validate(_Keys, data, source.where)
    for other in set(keys.architectures or ()) - {family.class_name}:
        raise source.error(f"architectures has {other}, and npusim models only {family.class_name}", "architectures")
    for option in _OPTIONS:
        implied = option == "attention_bias" and family.biases
        if getattr(keys, option) and option not in family.options and not implied:
            key = next(key for key in (option, "num_experts", "num_local_experts") if key in data)
            raise source.error(f"{key} is set, but a {name} model has no such thing", key)

    heads = keys.num_attention_heads
    kv_heads, dim = keys.num_key_value_heads or heads, keys.head_dim or keys.hidden_size // heads
    if heads % kv_heads:
        message = f"num_attention_heads ({heads}) must be a multiple of num_key_value_heads ({kv_heads})"
        raise source.error(message, "num_key_value_heads")
    if dim % 2 or not dim:
        raise source.error(f"head_dim is {dim}, but the rotary embedding turns pairs of elements", "head_dim")
    stored = keys.dtype or keys.torch_dtype or "float32"
    if stored not in _TYPES:
        key = "dtype" if keys.dtype else "torch_dtype"
        raise source.error(f"{key} is '{stored}'. {suggest(stored, _TYPES)}", key)
    return Architecture(
        source=source,
        family=name,
        dtype=_TYPES[stored],
        vocabulary=keys.vocab_size,
        hidden=keys.hidden_size,
        intermediate=keys.intermediate_size,
        layers=keys.num_hidden_layers,
        heads=heads,
        kv_heads=kv_heads,
        dim=dim,
        eps=keys.rms_norm_eps,
        rope=_rope(source, keys, data),
        tied=keys.tie_word_embeddings,
        biases=family.biases or _ATTENTION * bool(keys.attention_bias) + _MLP * bool(keys.mlp_bias),
        norms_heads=family.norms_heads,
        window=_window(name, keys),
        max_positions=keys.max_position_embeddings,
        experts=_experts(source, family, keys),
        quantized_by=next((key for key in ("quantization_config", "compression_config") if data.get(key)), None),
    )


def _refuse_other_mathematics(source: Document, data: Mapping[str, Any], *within: str) -> None:
    for key, harmless in _ONLY_VALUES.items():
        if data.get(key) is not None and data[key] not in harmless:
            raise source.error(f"{key} is {describe(data[key])}, which npusim does not model", *within, key)


def _rope(source: Document, keys: _Keys, data: Mapping[str, Any]) -> Rope:
    key = "rope_scaling" if keys.rope_scaling else "rope_parameters"
    given = dict(getattr(keys, key) or {})
    _refuse_other_mathematics(source, given, key)
    given.pop("partial_rotary_factor", None)
    kind = given.setdefault("rope_type", given.pop("type", "default"))
    if kind not in ("default", "llama3"):
        raise source.error(f"{key} has rope_type {describe(kind)}, and npusim models only default and llama3", key)
    if "rope_theta" in data:
        given.setdefault("rope_theta", data["rope_theta"])
    rope = validate(Rope, given, source.where, (key,) if key in data else ())
    if kind == "llama3":
        for missing in (name for name, value in rope if value is None):
            raise source.error(f"{key} has rope_type 'llama3', but lacks {missing}", key)
        if (rope.low_freq_factor or 0) > (rope.high_freq_factor or 0):
            raise source.error("low_freq_factor is above high_freq_factor", key, "low_freq_factor")
    return rope


def _window(family: str, keys: _Keys) -> int | None:
    slides = keys.use_sliding_window or not family.startswith("qwen")
    if family in ("qwen2", "qwen3") and keys.layer_types:
        slides = "sliding_attention" in keys.layer_types
    elif family in ("qwen2", "qwen3"):
        slides = slides and (keys.max_window_layers or 0) < keys.num_hidden_layers
    return keys.sliding_window if slides else None


def _experts(source: Document, family: Family, keys: _Keys) -> Experts | None:
    if "experts" in family.options and keys.experts is None:
        raise source.error("num_experts, or num_local_experts, is missing")
    if not keys.experts:
        return None
    if keys.num_experts_per_tok > keys.experts:
        message = f"num_experts_per_tok is {keys.num_experts_per_tok}, but there are only {keys.experts} experts"
        raise source.error(message, "num_experts_per_tok")
    if family is FAMILIES["mixtral"]:  # transformers reads no other key of its experts
        layers = frozenset(range(keys.num_hidden_layers))
        return Experts(keys.experts, keys.num_experts_per_tok, keys.intermediate_size, True, layers)
    step, width = keys.decoder_sparse_step, keys.moe_intermediate_size or keys.intermediate_size
    layers = frozenset(range(step - 1, keys.num_hidden_layers, step)) - set(keys.mlp_only_layers or ())
    return Experts(keys.experts, keys.num_experts_per_tok, width, keys.norm_topk_prob, layers) if layers else None
