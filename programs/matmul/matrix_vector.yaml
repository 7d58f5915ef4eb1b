# With m = 1, A stays a plain row in L1 and L0A.
hardware: ascend910b2
kernel: matmul
params: {m: 1, n: 3072, k: 2048, vector_mode: true}
