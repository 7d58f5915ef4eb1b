# A matmul imported from a .pto file that has its own addresses and flags.
kernel: matmul.pto
args:
  - {name: a}
  - {name: b}
  - {name: c, shape: [64, 64], dtype: fp32}
  - 256  # k
