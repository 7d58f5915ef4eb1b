# Quantizes to packed int4 and transposes on the way out; the odd number of rows leaves half a byte of padding.
hardware: ascend910b2
kernel: quantize_transpose
params: {shape: [777, 1000], dtype: fp16, bits: 4}
