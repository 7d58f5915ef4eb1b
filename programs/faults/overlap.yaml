# Fault: scratch space is placed over a table that is still needed.
tensors:
  y: {space: gm, shape: [64], dtype: fp32}
  table: {space: ub, shape: [64], dtype: fp32, addr: 0}
  scratch: {space: ub, shape: [64], dtype: fp32, addr: 128}
streams:
  vector0:
    - {op: fill, dst: table, value: 1}
    - {op: fill, dst: scratch, value: 2}
    - {op: copy, dst: y, src: table}
