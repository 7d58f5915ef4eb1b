import json

import pytest

TINY = {
    "model_type": "llama",
    "dtype": "float16",
    "vocab_size": 101,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


@pytest.fixture
def config(tmp_path):
    """Writes a tiny model's config.json, a key to a line, and gives its folder. A key set to `...` is left out."""

    def write(**changes):
        keys = {key: value for key, value in (TINY | changes).items() if value is not ...}
        (tmp_path / "config.json").write_text(json.dumps(keys, indent=2))
        return tmp_path

    return write
