# GELU of bf16, which this chip computes through fp32, so the vector unit matters more than for an add.
hardware: ascend910b2
kernel: elementwise
params: {op: gelu, size: 1048576, dtype: bf16}
