# A tiled fp16 matmul on all 24 cube cores of an Ascend 910B2, checked against NumPy.
hardware: ascend910b2
kernel: matmul
params: {m: 1536, n: 1536, k: 2048, dtype: fp16}
