# A mixture of experts. The logits steer the launch, so the experts that get no token are never read.
hardware: ascend910b2
kernel: moe
params: {tokens: 4, hidden: 512, experts: 16, n: 256, top_k: 2, dtype: bf16}
