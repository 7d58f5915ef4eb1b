# Fault: a vector instruction starts in the middle of a 32-byte block.
tensors:
  t: {space: ub, shape: [128], dtype: fp32}
streams:
  vector0:
    - {op: fill, dst: "t[4:68]", value: 0}
