# A quantized linear layer as a chain: quantize both operands, multiply in int8, and dequantize the int32 product.
hardware: ascend910b2
steps:
  - name: quantize_x
    kernel: quantize
    params: {shape: [256, 768], dtype: fp16}
    bind: {x: x, q: x_codes, absmax: x_absmax}
  - name: quantize_w  # the weights are stored [outputs, inputs], as in PyTorch
    kernel: quantize_transpose
    params: {shape: [512, 768], dtype: fp16}
    bind: {x: w, q: w_codes, absmax: w_absmax}
  - name: multiply
    kernel: matmul
    bind: {a: x_codes, b: w_codes, c: product}
  - name: dequantize
    kernel: dequantize
    params: {dtype: fp16}
    bind: {q: product, absmax: x_absmax, absmax_b: w_absmax, x: y}
