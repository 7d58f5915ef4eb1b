# A column-major A, and a B that GM already holds in NZ fractals.
hardware: ascend910b2
kernel: matmul
params: {m: 500, n: 700, k: 600, layout_a: col, layout_b: nz}
