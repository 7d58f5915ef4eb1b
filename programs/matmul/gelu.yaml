# GELU on the vector cores, with each tile handed over through GM by cross-core flags.
hardware: ascend910b2
kernel: matmul
params: {m: 1024, n: 1024, k: 512, epilogue: gelu}
