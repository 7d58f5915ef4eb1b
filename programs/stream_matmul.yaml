# The whole way through the Cube in six instructions, with automatic sync, to work by hand.
# 128 + 128 cycles into L1, 128 more for B to reach L0B, 64 on the Cube and 256 out: 704 in all.
hardware: textbook
tensors:
  a: {space: gm, shape: [64, 64], dtype: fp16, init: random}
  b: {space: gm, shape: [64, 64], dtype: fp16, init: random}
  c: {space: gm, shape: [64, 64], dtype: fp32}
  a1: {space: l1, shape: [64, 64], dtype: fp16}
  b1: {space: l1, shape: [64, 64], dtype: fp16}
  a0: {space: l0a, shape: [64, 64], dtype: fp16}
  b0: {space: l0b, shape: [64, 64], dtype: fp16}
  c0: {space: l0c, shape: [64, 64], dtype: fp32}
streams:
  core0:
    - {op: copy, dst: a1, src: a}
    - {op: copy, dst: b1, src: b}
    - {op: copy, dst: a0, src: a1}
    - {op: copy, dst: b0, src: b1}
    - {op: mmad, dst: c0, a: a0, b: b0}
    - {op: copy, dst: c, src: c0}
