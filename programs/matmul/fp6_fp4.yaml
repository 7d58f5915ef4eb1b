# FP6 times FP4, packed in GM, on the teaching chip.
hardware: textbook
kernel: matmul
params: {m: 512, n: 512, k: 512, dtype: fp6_e3m2, dtype_b: fp4_e2m1}
