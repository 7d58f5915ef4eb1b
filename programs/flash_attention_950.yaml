# The same attention on a chip whose Cube writes to UB, and whose vector cores write to L1.
hardware: ascend950pr
kernel: flash_attention
params: {heads: 4, kv_heads: 2, seq: 384, dim: 64, causal: true}
