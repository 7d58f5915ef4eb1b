# Pingpong with the unit flag: FixPipe drains a tile while the Cube still writes it.
hardware: ascend910b2
kernel: matmul
params: {m: 1536, n: 2048, k: 256, l1_tile: [128, 256, 256], preload: false, shuffle_k: false, unit_flag: true}
