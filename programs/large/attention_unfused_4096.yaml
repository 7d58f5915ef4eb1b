# The work of flash_attention_4096.yaml as three kernels, which pass all the scores through memory.
hardware: ascend910b2
steps:
  - name: scores  # k is stored [keys, dim], and q is taken to be scaled already
    kernel: batched_matmul
    params: {batch: 8, m: 4096, n: 4096, k: 128, layout_b: col}
    bind: {a: q, b: k, c: scores}
  - {name: softmax, kernel: softmax, bind: {x: scores, y: probabilities}}
  - {name: weigh, kernel: batched_matmul, params: {n: 128}, bind: {a: probabilities, b: v, c: o}}
