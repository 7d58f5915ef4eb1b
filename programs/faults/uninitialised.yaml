# Fault: 96 elements are loaded, and 128 are summed.
tensors:
  x: {space: gm, shape: [96], dtype: fp16, init: random}
  t: {space: ub, shape: [1, 128], dtype: fp16}
  total: {space: ub, shape: [1], dtype: fp16}
streams:
  vector0:
    - {op: copy, dst: "t[0, :96]", src: x}
    - {op: reduce_sum, dst: total, src: t}
