# 23 instructions, written by npusim dump.
format_version: 1
hardware: ascend910b2
l2: warm
tensors:
  x: {space: gm, shape: [64], dtype: fp32}
  best: {space: gm, shape: [4], dtype: int32}
  sums: {space: gm, shape: [32], dtype: fp32}
  count: {space: gm, shape: [1], dtype: int32}
  scores: {space: ub, shape: [64], dtype: fp32, addr: 0}
  labels: {space: ub, shape: [64], dtype: int32, addr: 256}
  groups: {space: ub, shape: [2, 64], dtype: fp32, addr: 512}
  merged: {space: ub, shape: [128], dtype: fp32, addr: 1280}
  pairs: {space: ub, shape: [32], dtype: fp32, addr: 2048}
  top: {space: ub, shape: [1], dtype: int32, addr: 2304}
sync: manual
streams:
  vector0:
    - {op: copy, dst: scores, src: x}
    - {op: set_flag, from: mte2, to: v, id: 0}
    - {op: wait_flag, from: mte2, to: v, id: 0}
    - {op: add, dst: {tensor: scores, offset: 0, shape: [1, 64], strides: [64, 1]}, a: {tensor: scores, offset: 0, shape: [1, 64], strides: [64, 1]}, b: 100.0, lanes: [1, 0, 1, 0, 1, 0, 1, 0, 1, 0, 1, 0, 1, 0, 1, 0, 1, 0, 1, 0, 1, 0, 1, 0, 1, 0, 1, 0, 1, 0, 1, 0, 1, 0, 1, 0, 1, 0, 1, 0, 1, 0, 1, 0, 1, 0, 1, 0, 1, 0, 1, 0, 1, 0, 1, 0, 1, 0, 1, 0, 1, 0, 1, 0]}
    - {op: iota, dst: labels}
    - {op: barrier, pipe: v}
    - {op: sort, dst: "groups.reshape(-1)", src: scores, indices: labels}
    - {op: barrier, pipe: v}
    - {op: merge, dst: {tensor: merged, offset: 0, shape: [1, 128], strides: [0, 1]}, a: {tensor: groups, offset: 0, shape: [1, 64], strides: [0, 1]}, b: {tensor: groups, offset: 256, shape: [1, 64], strides: [0, 1]}}
    - {op: barrier, pipe: v}
    - {op: gather_mask, dst: labels, src: {tensor: merged, offset: 0, shape: [1, 128], strides: [128, 1], dtype: int32}, mask: [0, 1]}
    - {op: set_flag, from: v, to: mte3, id: 0}
    - {op: vector_count, which: 0, into: r0}
    - {op: store, dst: "count[0]", value: r0}
    - {op: clean_cache}
    - {op: leaky_relu, dst: scores, a: scores, b: 0.5}
    - {op: barrier, pipe: v}
    - {op: pair_sum, dst: {tensor: pairs, offset: 0, shape: [1, 32], strides: [32, 1]}, src: {tensor: scores, offset: 0, shape: [1, 64], strides: [64, 1]}}
    - {op: set_flag, from: v, to: mte3, id: 1}
    - {op: wait_flag, from: v, to: mte3, id: 0}
    - {op: copy, dst: best, src: "labels[0:4]"}
    - {op: wait_flag, from: v, to: mte3, id: 1}
    - {op: copy, dst: sums, src: pairs}
inputs:
  x: [-32.0, -25.0, -18.0, -11.0, -4.0, 3.0, 10.0, 17.0, 24.0, 31.0, -26.0, -19.0, -12.0, -5.0, 2.0, 9.0, 16.0, 23.0, 30.0, -27.0, -20.0, -13.0, -6.0, 1.0, 8.0, 15.0, 22.0, 29.0, -28.0, -21.0, -14.0, -7.0, 0.0, 7.0, 14.0, 21.0, 28.0, -29.0, -22.0, -15.0, -8.0, -1.0, 6.0, 13.0, 20.0, 27.0, -30.0, -23.0, -16.0, -9.0, -2.0, 5.0, 12.0, 19.0, 26.0, -31.0, -24.0, -17.0, -10.0, -3.0, 4.0, 11.0, 18.0, 25.0]
