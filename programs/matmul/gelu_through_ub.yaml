# GELU on the vector cores, with each tile written straight into their UB.
hardware: ascend950pr
kernel: matmul
params: {m: 1024, n: 1024, k: 512, epilogue: gelu, handover: ub}
