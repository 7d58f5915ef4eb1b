# Quantizes and transposes 128 MB of fp16; the second pass finds its input in L2.
hardware: ascend910b2
kernel: quantize_transpose
params: {shape: [8192, 8192], dtype: fp16}
