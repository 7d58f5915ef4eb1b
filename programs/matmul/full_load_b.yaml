# The whole K of B stays in L1 while a core walks down a column of tiles.
hardware: ascend910b2
kernel: matmul
params: {m: 6144, n: 256, k: 512, l1_tile: [128, 256, 256], full_load: b}
