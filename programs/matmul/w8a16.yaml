# W8A16: the vector cores widen int8 weights to fp16, and scale each channel afterwards.
hardware: ascend910b2
kernel: quant_matmul
params: {m: 128, n: 1024, k: 1024, dtype: fp16, dtype_b: int8}
