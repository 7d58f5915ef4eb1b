# One buffer at each level, so that loading and computing take turns.
hardware: ascend910b2
kernel: matmul
params: {m: 1024, n: 1536, k: 768, l1_tile: [128, 256, 256], l1_stages: 1, l0_stages: 1}
