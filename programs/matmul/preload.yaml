# Preload with ShuffleK: the next tile loads during this one, and each core starts K elsewhere.
hardware: ascend910b2
kernel: matmul
params: {m: 1536, n: 1536, k: 512, l1_tile: [128, 256, 256], preload: true, shuffle_k: true}
