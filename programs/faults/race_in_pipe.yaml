# Fault: two dependent vector instructions with no barrier between them. The vendor's compiler adds it, so this warns.
sync: manual
tensors:
  a: {space: ub, shape: [256], dtype: fp32}
streams:
  vector0:
    - {op: fill, dst: a, value: 1}
    - {op: add, dst: a, a: a, b: a}
