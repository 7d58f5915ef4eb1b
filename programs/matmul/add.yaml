# Each tile goes through GM to the vector cores, which add a matrix to it.
hardware: ascend910b2
kernel: matmul
params: {m: 1024, n: 1024, k: 512, epilogue: add}
