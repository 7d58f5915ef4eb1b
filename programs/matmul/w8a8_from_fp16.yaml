# The vector cores quantize each token of an fp16 matrix, and a W8A8 matmul takes their codes and scales.
hardware: ascend910b2
steps:
  - {name: quantize, kernel: quantize_per_token, params: {shape: [512, 1024]}, bind: {q: codes, scale: scales}}
  - {name: project, kernel: quant_matmul, params: {n: 1024}, bind: {a: codes, scale_a: scales}}
