# FixPipe scales each column of an int8 product and rounds it to int8.
hardware: ascend910b2
kernel: matmul
params: {m: 512, n: 1024, k: 512, dtype: int8, out_dtype: int8, out_scale: per_column}
