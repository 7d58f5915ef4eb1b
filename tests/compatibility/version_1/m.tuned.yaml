# Written by npusim tune: 11,949 cycles.
hardware: a2.yaml
kernel: matmul
cores: 2
params:
  m: 48
  n: 200
  k: 72
  bias: true
  l1_tile: [48, 112, 80]
  l0_tile: [48, 112, 48]
  l1_k_b: 80
  l1_stages: 2
  l0_stages: 2
  l0b_stages: 2
  l0c_stages: 1
  unit_flag: true
  shuffle_k: true
  preload: true
  swizzle: [1, 0]
