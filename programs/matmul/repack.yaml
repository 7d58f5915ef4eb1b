# The vector cores first rewrite B, whose rows are unaligned, in NZ fractals.
hardware: ascend910b2
kernel: matmul
params: {m: 1024, n: 2047, k: 512, repack_b: true}
