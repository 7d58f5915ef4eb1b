# Split-K: two tiles with a long K, cut twelve ways and summed on the vector cores.
hardware: ascend910b2
kernel: matmul
params: {m: 256, n: 256, k: 12288, l1_tile: [128, 256, 256], split_k: 12}
