# Layer normalisation, with gamma and beta kept in UB.
hardware: ascend910b2
kernel: layernorm
params: {shape: [512, 768], dtype: fp16}
