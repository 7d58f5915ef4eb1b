# Each core owns one contiguous block of C.
hardware: ascend910b2
kernel: matmul
params: {m: 1024, n: 1536, k: 768, l1_tile: [128, 256, 256], grid: {cores: [4, 6], block: [256, 256]}}
