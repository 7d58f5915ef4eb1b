# Written by npusim tune: 81 cycles.
# Checksum 0c3d6eff, which tells npusim of edits.
hardware: textbook
kernel: matmul
params:
  m: 40
  n: 48
  k: 64
  l1_tile: [16, 16, 16]
  l0_tile: [16, 16, 16]
  l1_k_b: 16
  l1_stages: 2
  l0_stages: 2
  l0b_stages: 2
  l0c_stages: 1
  split_k: 1
  stream_k: false
  repack_b: false
  unit_flag: true
  shuffle_k: false
  preload: true
  swizzle: [3, 1]
  dtype_b: fp16
  out_dtype: fp16
  vector_mode: false
