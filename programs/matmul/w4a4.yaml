# W4A4: both operands are packed int4.
hardware: ascend910b2
kernel: quant_matmul
params: {m: 512, n: 1024, k: 1024, dtype: int4}
