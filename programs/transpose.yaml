# Transposes a matrix whose sides are not whole blocks.
hardware: ascend910b2
kernel: transpose
params: {shape: [1000, 777], dtype: fp16}
