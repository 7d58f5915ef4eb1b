# W8A8 with one scale and one zero point for each operand, and an int8 result.
hardware: ascend910b2
kernel: quant_matmul
params: {m: 512, n: 768, k: 512, scaling: per_tensor, zero_points: both, out_dtype: int8}
