# 32 instructions, written by npusim dump.
format_version: 1
hardware: {base: ascend910b2, name: a2, measured: false}
tensors:
  a: {space: gm, shape: [48, 72], dtype: fp16, init: random}
  b: {space: gm, shape: [72, 200], dtype: fp16, init: random}
  bias: {space: gm, shape: [200], dtype: fp32, init: random}
  c: {space: gm, shape: [48, 200], dtype: fp16}
  bias_l1_0: {space: l1, shape: [112], dtype: fp32, addr: 0}
  bias_l1_1: {space: l1, shape: [112], dtype: fp32, addr: 448}
  a_l1_0: {space: l1, shape: [48, 80], dtype: fp16, layout: nz, addr: 896}
  a_l1_1: {space: l1, shape: [48, 80], dtype: fp16, layout: nz, addr: 8576}
  b_l1_0: {space: l1, shape: [80, 112], dtype: fp16, layout: nz, addr: 16256}
  b_l1_1: {space: l1, shape: [80, 112], dtype: fp16, layout: nz, addr: 34176}
  a_l0_0: {space: l0a, shape: [48, 80], dtype: fp16, layout: zz, addr: 0}
  a_l0_1: {space: l0a, shape: [48, 80], dtype: fp16, layout: zz, addr: 7680}
  b_l0_0: {space: l0b, shape: [80, 112], dtype: fp16, layout: zn, addr: 0}
  b_l0_1: {space: l0b, shape: [80, 112], dtype: fp16, layout: zn, addr: 17920}
  c_l0: {space: l0c, shape: [48, 112], dtype: fp32, layout: nz, addr: 0}
  bias_bt: {space: bt, shape: [112], dtype: fp32, addr: 0}
sync: manual
streams:
  cube0:
    - {op: copy, dst: bias_l1_0, src: "bias[0:112]"}
    - {op: set_flag, from: mte2, to: mte1, id: 0}
    - {op: copy, dst: "a_l1_0[:, 0:72]", src: a}
    - {op: set_flag, from: mte2, to: mte1, id: 1}
    - {op: copy, dst: "b_l1_0[0:72]", src: "b[:, 0:112]"}
    - {op: set_flag, from: mte2, to: mte1, id: 2}
    - {op: wait_flag, from: mte2, to: mte1, id: 0}
    - {op: copy, dst: bias_bt, src: bias_l1_0}
    - {op: wait_flag, from: mte2, to: mte1, id: 1}
    - {op: copy, dst: "a_l0_0[:, 0:72]", src: "a_l1_0[:, 0:72]"}
    - {op: wait_flag, from: mte2, to: mte1, id: 2}
    - {op: copy, dst: "b_l0_0[0:72]", src: "b_l1_0[0:72]"}
    - {op: set_flag, from: mte1, to: m, id: 0}
    - {op: wait_flag, from: mte1, to: m, id: 0}
    - {op: mmad, dst: c_l0, a: "a_l0_0[:, 0:72]", b: "b_l0_0[0:72]", bias: bias_bt, unit_flag: 3}
    - {op: copy, dst: "c[:, 0:112]", src: c_l0, unit_flag: 3}
  cube1:
    - {op: copy, dst: "bias_l1_0[0:88]", src: "bias[112:200]"}
    - {op: set_flag, from: mte2, to: mte1, id: 0}
    - {op: copy, dst: "a_l1_0[:, 0:72]", src: a}
    - {op: set_flag, from: mte2, to: mte1, id: 1}
    - {op: copy, dst: "b_l1_0[0:72, 0:88]", src: "b[:, 112:200]"}
    - {op: set_flag, from: mte2, to: mte1, id: 2}
    - {op: wait_flag, from: mte2, to: mte1, id: 0}
    - {op: copy, dst: "bias_bt[0:88]", src: "bias_l1_0[0:88]"}
    - {op: wait_flag, from: mte2, to: mte1, id: 1}
    - {op: copy, dst: "a_l0_0[:, 0:72]", src: "a_l1_0[:, 0:72]"}
    - {op: wait_flag, from: mte2, to: mte1, id: 2}
    - {op: copy, dst: {tensor: b_l0_0, offset: 0, shape: [72, 88], strides: [1536, 256]}, src: "b_l1_0[0:72, 0:88]"}
    - {op: set_flag, from: mte1, to: m, id: 0}
    - {op: wait_flag, from: mte1, to: m, id: 0}
    - {op: mmad, dst: "c_l0[:, 0:88]", a: "a_l0_0[:, 0:72]", b: {tensor: b_l0_0, offset: 0, shape: [72, 88], strides: [1536, 256]}, bias: "bias_bt[0:88]", unit_flag: 3}
    - {op: copy, dst: "c[:, 112:200]", src: "c_l0[:, 0:88]", unit_flag: 3}
