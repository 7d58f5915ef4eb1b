# PreloadAsync: loads run two steps ahead, and L1, L0A, L0B and L0C each have their own buffer count.
hardware: ascend910b2
kernel: matmul
params: {m: 1024, n: 1536, k: 768, l1_tile: [128, 128, 256], l0_tile: [128, 128, 64],
  l1_stages: 3, preload_steps: 2, l0_stages: 2, l0b_stages: 4, l0c_stages: 2}
