# FP6 times FP4 on a Cube that unpacks. Against fp8 it reads 5/8 of the bytes, and fills the same buffers.
hardware: ../../configs/examples/unpacking_cube.yaml
kernel: matmul
params: {m: 512, n: 1024, k: 1024, dtype: fp6_e3m2, dtype_b: fp4_e2m1, layout_b: col, l1_tile: [128, 128, 512]}
