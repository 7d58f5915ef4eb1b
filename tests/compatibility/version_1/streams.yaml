# A stream file of format version 1. The store races with the addition.
format_version: 1
hardware: {base: textbook, clock_mhz: 500}
tensors:
  x: {space: gm, shape: [1, 4096], dtype: fp16, init: random}
  y: {space: gm, shape: [1, 4096], dtype: fp16}
  t: {space: ub, shape: [4096], dtype: fp16, addr: 0}
sync: manual
streams:
  core0:
    - {op: copy, dst: t, src: "x[0]"}
    - {op: set_flag, from: mte2, to: v, id: 0}
    - {op: wait_flag, from: mte2, to: v, id: 0}
    - {op: add, dst: t, a: t, b: t}
    - {op: copy, dst: "y[0, :4096]", src: t}
