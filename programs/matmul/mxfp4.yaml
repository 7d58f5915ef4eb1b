# MXFP4, with scales fetched once for every 2048 of K.
hardware: ascend950pr
kernel: matmul
params: {m: 256, n: 512, k: 4096, dtype: mxfp4_e2m1, layout_b: col, l1_k_scale: 2048}
