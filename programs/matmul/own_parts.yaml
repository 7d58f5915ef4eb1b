# A block order, a policy and an epilogue of one's own, in the built-in matmul.
hardware: ascend910b2
kernel: own_parts.py:matmul
params: {m: 512, n: 1024, k: 512}
