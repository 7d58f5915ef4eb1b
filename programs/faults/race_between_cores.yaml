# Fault: one core reads GM bytes that another writes. Automatic sync orders the pipes of one core only.
tensors:
  w: {space: gm, shape: [16, 64], dtype: fp32, init: zeros}
  t: {space: ub, shape: [16, 32], dtype: fp32}
streams:
  vector0:
    - {op: fill, dst: t, value: 1}
    - {op: copy, dst: "w[:, :32]", src: t}
  vector2:
    - {op: copy, dst: t, src: "w[:, 24:56]"}
