# RMS normalisation in bf16, at the width of a 7B language model.
hardware: ascend910b2
kernel: rmsnorm
params: {shape: [128, 4096], dtype: bf16, eps: 1.0e-6}
