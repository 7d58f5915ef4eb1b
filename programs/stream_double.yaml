# A hand-written instruction stream with its own flags: y = x + x on one vector core.
# Delete the two flag lines to see the race that they prevent.
hardware: ascend910b2
tensors:
  x: {space: gm, shape: [1, 4096], dtype: fp16, init: random}
  y: {space: gm, shape: [1, 4096], dtype: fp16}
  t: {space: ub, shape: [4096], dtype: fp16, addr: 0}
sync: manual
streams:
  vector0:
    - {op: copy, dst: t, src: "x[0]"}
    - {op: set_flag, from: mte2, to: v, id: 0}
    - {op: wait_flag, from: mte2, to: v, id: 0}
    - {op: add, dst: t, a: t, b: t}
    - {op: barrier, pipe: all}
    - {op: copy, dst: "y[0, :4096]", src: t}
