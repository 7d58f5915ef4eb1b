# FP8, with e4m3 for A and e5m2 for B.
hardware: ascend950pr
kernel: matmul
params: {m: 512, n: 1024, k: 1024, dtype: fp8_e4m3, dtype_b: fp8_e5m2}
