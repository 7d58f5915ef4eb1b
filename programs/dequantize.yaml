# Turns int8 codes and their absmax back into fp16.
hardware: ascend910b2
kernel: dequantize
params: {shape: [1000, 777], dtype: fp16, bits: 8}
