# Softmax of rows that fit UB: each is read once, and worked on in fp32.
hardware: ascend910b2
kernel: softmax
params: {shape: [500, 1000], dtype: fp16}
