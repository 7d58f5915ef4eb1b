# A 4096³ fp16 matmul with default parameters: the run that speed targets are stated for.
hardware: ascend910b2
kernel: matmul
params: {m: 4096, n: 4096, k: 4096, dtype: fp16}
