# Not a fault, but waste: a barrier that the flags make needless. Run it with --redundant-sync.
sync: manual
tensors:
  x: {space: gm, shape: [256], dtype: fp32, init: random}
  t: {space: ub, shape: [256], dtype: fp32}
streams:
  vector0:
    - {op: copy, dst: t, src: x}
    - {op: set_flag, from: mte2, to: v, id: 0}
    - {op: wait_flag, from: mte2, to: v, id: 0}
    - {op: barrier, pipe: all}
    - {op: exp, dst: t, src: t}
