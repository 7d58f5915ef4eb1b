# Fault: scales are stored in groups of 8, and the second group runs past a tensor of 9.
tensors:
  scales: {space: gm, shape: [9], dtype: fp32}
  t: {space: ub, shape: [8], dtype: fp32}
streams:
  vector0:
    - {op: fill, dst: t, value: 1}
    - {op: copy, dst: "scales[0:8]", src: t}
    - {op: copy, dst: "scales[8:16]", src: t}
