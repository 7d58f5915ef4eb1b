# Causal attention with grouped KV heads. Cube and vector cores pass tiles through a workspace in GM.
hardware: ascend910b2
kernel: flash_attention
params: {heads: 4, kv_heads: 2, seq: 384, dim: 64, causal: true}
