# 2-in-4 sparse int8 weights: half of the values, an index, and half of the Cube's steps.
hardware: ascend910b2
kernel: matmul
params: {m: 512, n: 1024, k: 1024, dtype: int8, sparse: true}
