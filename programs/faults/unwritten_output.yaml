# Fault: the tail of an output is never stored.
tensors:
  y: {space: gm, shape: [100], dtype: fp32}
  t: {space: ub, shape: [96], dtype: fp32}
streams:
  vector0:
    - {op: fill, dst: t, value: 1}
    - {op: copy, dst: "y[:96]", src: t}
