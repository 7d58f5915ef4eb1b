# A Triton kernel with tl.dot and block pointers: the Cube multiplies, and a vector core finishes each tile.
kernel: dense_relu.py:dense_relu
grid: ["cdiv(m, BLOCK_M)", "cdiv(n, BLOCK_N)"]
args:
  - {name: x, shape: [500, 1000], dtype: fp16}
  - {name: w, shape: [1000, 768], dtype: fp16}
  - {name: out, shape: [500, 768], dtype: fp16}
params: {m: 500, n: 768, k: 1000, BLOCK_M: 128, BLOCK_N: 128, BLOCK_K: 256}
