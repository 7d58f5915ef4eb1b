# Softmax of rows longer than UB: a team of cores shares each row, and merges its running maxima and sums.
hardware: ascend910b2
kernel: softmax
params: {shape: [3, 150001], dtype: fp16}
