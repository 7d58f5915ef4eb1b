# A small transformer block (96 tokens, width 128, 2 heads of 64), with the time and the check of each kernel.
hardware: ascend910b2
tensors:
  x: {shape: [96, 128], dtype: fp16, init: random}
  w_query: &square {shape: [128, 128], dtype: fp16, init: random, scale: 0.09}
  w_key: *square
  w_value: *square
  w_out: *square
  w_up: {shape: [128, 512], dtype: fp16, init: random, scale: 0.09}
  w_down: {shape: [512, 128], dtype: fp16, init: random, scale: 0.04}
steps:
  - {name: norm_1, kernel: layernorm, bind: {x: x, y: normed_1}}
  - {name: query, kernel: matmul, params: {bias: true}, bind: {a: normed_1, b: w_query, c: queries}}
  - {name: key, kernel: matmul, params: {bias: true}, bind: {a: normed_1, b: w_key, c: keys}}
  - {name: value, kernel: matmul, params: {bias: true}, bind: {a: normed_1, b: w_value, c: values}}
  - name: attention
    kernel: flash_attention
    params: {causal: true}
    bind:  # each [tokens, width] matrix is seen as [batch, heads, tokens, 64], without a copy
      q: {tensor: queries, shape: [1, 96, 2, 64], axes: [0, 2, 1, 3]}
      k: {tensor: keys, shape: [1, 96, 2, 64], axes: [0, 2, 1, 3]}
      v: {tensor: values, shape: [1, 96, 2, 64], axes: [0, 2, 1, 3]}
      o: {tensor: attended, shape: [1, 96, 2, 64], axes: [0, 2, 1, 3]}
  - name: out
    kernel: matmul
    params: {bias: true, epilogue: add}
    bind: {a: {tensor: attended, shape: [96, 128]}, b: w_out, addend: x, c: residual}
  - {name: norm_2, kernel: layernorm, bind: {x: residual, y: normed_2}}
  - {name: up, kernel: matmul, params: {bias: true, epilogue: gelu}, bind: {a: normed_2, b: w_up, c: hidden}}
  - name: down
    kernel: matmul
    params: {bias: true, epilogue: add}
    bind: {a: hidden, b: w_down, addend: residual, c: y}
