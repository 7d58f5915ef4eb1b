# A vector kernel imported from a .pto file: softmax over rows, on four blocks.
kernel: softmax.pto
cores: 4
args:
  - {name: x, shape: [64, 200], dtype: fp32}
  - {name: y, shape: [64, 200], dtype: fp32}
