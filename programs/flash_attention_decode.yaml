# Decoding: one query for each head against a long cache, whose keys the cores split among them.
hardware: ascend910b2
kernel: flash_attention
params: {heads: 8, kv_heads: 2, seq: 1, seq_kv: 4000, dim: 128}
