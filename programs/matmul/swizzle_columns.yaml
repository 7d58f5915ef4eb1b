# Tiles in bands of three columns.
hardware: ascend910b2
kernel: matmul
params: {m: 1024, n: 2048, k: 512, l1_tile: [128, 256, 256], swizzle: [3, 1]}
