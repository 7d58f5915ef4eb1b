# A sum across cores with no barrier: each adds its partial result to y in GM, atomically.
hardware: ascend910b2
kernel: reduce
params: {op: sum, method: atomic, shape: [1000000]}
