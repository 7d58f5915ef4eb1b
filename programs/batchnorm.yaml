# Batch normalisation with the batch's own statistics: two passes over each channel.
hardware: ascend910b2
kernel: batchnorm
params: {shape: [8, 48, 28, 28], dtype: fp16}
