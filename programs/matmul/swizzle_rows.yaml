# Tiles in bands of three rows.
hardware: ascend910b2
kernel: matmul
params: {m: 2048, n: 1024, k: 512, l1_tile: [128, 256, 256], swizzle: [3, 0]}
