# A is loaded 512 deep and B 256 deep, which fills L1 exactly.
hardware: ascend910b2
kernel: matmul
params: {m: 768, n: 1024, k: 2048, l1_tile: [128, 256, 512], l1_k_b: 256}
