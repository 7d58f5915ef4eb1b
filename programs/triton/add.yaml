# A Triton kernel as it is written for a GPU, with a small block and a large grid. See what `npusim explain` advises.
kernel: add.py:add
grid: ["cdiv(n, BLOCK)"]
args:
  - {name: x, shape: [500000], dtype: fp32}
  - {name: y, shape: [500000], dtype: fp32}
  - {name: out, shape: [500000], dtype: fp32}
  - 500000
params: {BLOCK: 1024}
