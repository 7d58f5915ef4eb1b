# The whole K of A stays in L1 while a core walks along a row of tiles.
hardware: ascend910b2
kernel: matmul
params: {m: 128, n: 12288, k: 512, l1_tile: [128, 256, 256], full_load: a}
