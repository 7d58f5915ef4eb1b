# A Triton kernel that loops inside a grid of the core count. `npusim tune` searches its @triton.autotune list.
kernel: softmax.py:softmax
grid: [num_vectorcore]
args:
  - {name: x, shape: [1536, 200], dtype: fp32}
  - {name: out, shape: [1536, 200], dtype: fp32}
  - 1536
  - 200
