# 68 instructions, written by npusim dump.
format_version: 1
hardware: {base: ascend950pr, name: a5, measured: false}
tensors:
  x: {space: gm, shape: [6, 200], dtype: fp16, init: random}
  y: {space: gm, shape: [6, 200], dtype: fp16}
  packed: {space: ub, shape: [1, 3], dtype: fp32, addr: 0}
  work: {space: ub, shape: [600], dtype: fp32, addr: 256}
  scratch: {space: ub, shape: [600], dtype: fp32, addr: 2816}
  tile_0: {space: ub, shape: [624], dtype: fp16, addr: 5376}
  tile_1: {space: ub, shape: [624], dtype: fp16, addr: 6656}
  tile_2: {space: ub, shape: [624], dtype: fp16, addr: 7936}
  part: {space: ub, shape: [24], dtype: fp32, addr: 9216}
sync: manual
streams:
  vector0:
    - {op: copy, dst: {tensor: tile_0, offset: 0, shape: [3, 200], strides: [208, 1]}, src: "x[0:3]"}
    - {op: set_flag, from: mte2, to: v, id: 0}
    - {op: wait_flag, from: mte2, to: v, id: 0}
    - {op: cast, dst: "scratch[0:200]", src: "tile_0[0:200]"}
    - {op: cast, dst: "scratch[200:400]", src: "tile_0[208:408]"}
    - {op: cast, dst: "scratch[400:600]", src: "tile_0[416:616]"}
    - {op: copy, dst: {tensor: work, offset: 288, shape: [3, 56], strides: [128, 1]}, src: {tensor: scratch, offset: 288, shape: [3, 56], strides: [200, 1]}}
    - {op: max, dst: {tensor: work, offset: 0, shape: [3, 64], strides: [128, 1]}, a: {tensor: scratch, offset: 0, shape: [3, 64], strides: [200, 1]}, b: {tensor: scratch, offset: 512, shape: [3, 64], strides: [200, 1]}}
    - {op: max, dst: {tensor: work, offset: 256, shape: [3, 8], strides: [128, 1]}, a: {tensor: scratch, offset: 256, shape: [3, 8], strides: [200, 1]}, b: {tensor: scratch, offset: 768, shape: [3, 8], strides: [200, 1]}}
    - {op: max, dst: {tensor: work, offset: 1536, shape: [3, 64], strides: [64, 1]}, a: {tensor: work, offset: 0, shape: [3, 64], strides: [128, 1]}, b: {tensor: work, offset: 256, shape: [3, 64], strides: [128, 1]}}
    - {op: reduce_max, dst: "work[576:600]", src: {tensor: work, offset: 1536, shape: [24, 8], strides: [8, 1]}}
    - {op: reduce_max, dst: "packed[0]", src: {tensor: work, offset: 2304, shape: [3, 8], strides: [8, 1]}}
    - {op: broadcast, dst: {tensor: part, offset: 0, shape: [3, 8], strides: [8, 1]}, src: "packed[0]"}
    - {op: sub, dst: "work[0:200]", a: "scratch[0:200]", b: "part[0:8]"}
    - {op: sub, dst: "work[200:400]", a: "scratch[200:400]", b: "part[8:16]"}
    - {op: sub, dst: "work[400:600]", a: "scratch[400:600]", b: "part[16:24]"}
    - {op: exp, dst: work, src: work}
    - {op: copy, dst: {tensor: scratch, offset: 288, shape: [3, 56], strides: [128, 1]}, src: {tensor: work, offset: 288, shape: [3, 56], strides: [200, 1]}}
    - {op: add, dst: {tensor: scratch, offset: 0, shape: [3, 64], strides: [128, 1]}, a: {tensor: work, offset: 0, shape: [3, 64], strides: [200, 1]}, b: {tensor: work, offset: 512, shape: [3, 64], strides: [200, 1]}}
    - {op: add, dst: {tensor: scratch, offset: 256, shape: [3, 8], strides: [128, 1]}, a: {tensor: work, offset: 256, shape: [3, 8], strides: [200, 1]}, b: {tensor: work, offset: 768, shape: [3, 8], strides: [200, 1]}}
    - {op: add, dst: {tensor: scratch, offset: 1536, shape: [3, 64], strides: [64, 1]}, a: {tensor: scratch, offset: 0, shape: [3, 64], strides: [128, 1]}, b: {tensor: scratch, offset: 256, shape: [3, 64], strides: [128, 1]}}
    - {op: reduce_sum, dst: "scratch[576:600]", src: {tensor: scratch, offset: 1536, shape: [24, 8], strides: [8, 1]}}
    - {op: reduce_sum, dst: "packed[0]", src: {tensor: scratch, offset: 2304, shape: [3, 8], strides: [8, 1]}}
    - {op: div, dst: "packed[0]", a: 1.0, b: "packed[0]"}
    - {op: broadcast, dst: {tensor: part, offset: 0, shape: [3, 8], strides: [8, 1]}, src: "packed[0]"}
    - {op: mul, dst: "scratch[0:200]", a: "work[0:200]", b: "part[0:8]"}
    - {op: mul, dst: "scratch[200:400]", a: "work[200:400]", b: "part[8:16]"}
    - {op: mul, dst: "scratch[400:600]", a: "work[400:600]", b: "part[16:24]"}
    - {op: cast, dst: "tile_0[0:200]", src: "scratch[0:200]"}
    - {op: cast, dst: "tile_0[208:408]", src: "scratch[200:400]"}
    - {op: cast, dst: "tile_0[416:616]", src: "scratch[400:600]"}
    - {op: set_flag, from: v, to: mte3, id: 0}
    - {op: wait_flag, from: v, to: mte3, id: 0}
    - {op: copy, dst: "y[0:3]", src: {tensor: tile_0, offset: 0, shape: [3, 200], strides: [208, 1]}}
  vector1:
    - {op: copy, dst: {tensor: tile_0, offset: 0, shape: [3, 200], strides: [208, 1]}, src: "x[3:6]"}
    - {op: set_flag, from: mte2, to: v, id: 0}
    - {op: wait_flag, from: mte2, to: v, id: 0}
    - {op: cast, dst: "scratch[0:200]", src: "tile_0[0:200]"}
    - {op: cast, dst: "scratch[200:400]", src: "tile_0[208:408]"}
    - {op: cast, dst: "scratch[400:600]", src: "tile_0[416:616]"}
    - {op: copy, dst: {tensor: work, offset: 288, shape: [3, 56], strides: [128, 1]}, src: {tensor: scratch, offset: 288, shape: [3, 56], strides: [200, 1]}}
    - {op: max, dst: {tensor: work, offset: 0, shape: [3, 64], strides: [128, 1]}, a: {tensor: scratch, offset: 0, shape: [3, 64], strides: [200, 1]}, b: {tensor: scratch, offset: 512, shape: [3, 64], strides: [200, 1]}}
    - {op: max, dst: {tensor: work, offset: 256, shape: [3, 8], strides: [128, 1]}, a: {tensor: scratch, offset: 256, shape: [3, 8], strides: [200, 1]}, b: {tensor: scratch, offset: 768, shape: [3, 8], strides: [200, 1]}}
    - {op: max, dst: {tensor: work, offset: 1536, shape: [3, 64], strides: [64, 1]}, a: {tensor: work, offset: 0, shape: [3, 64], strides: [128, 1]}, b: {tensor: work, offset: 256, shape: [3, 64], strides: [128, 1]}}
    - {op: reduce_max, dst: "work[576:600]", src: {tensor: work, offset: 1536, shape: [24, 8], strides: [8, 1]}}
    - {op: reduce_max, dst: "packed[0]", src: {tensor: work, offset: 2304, shape: [3, 8], strides: [8, 1]}}
    - {op: broadcast, dst: {tensor: part, offset: 0, shape: [3, 8], strides: [8, 1]}, src: "packed[0]"}
    - {op: sub, dst: "work[0:200]", a: "scratch[0:200]", b: "part[0:8]"}
    - {op: sub, dst: "work[200:400]", a: "scratch[200:400]", b: "part[8:16]"}
    - {op: sub, dst: "work[400:600]", a: "scratch[400:600]", b: "part[16:24]"}
    - {op: exp, dst: work, src: work}
    - {op: copy, dst: {tensor: scratch, offset: 288, shape: [3, 56], strides: [128, 1]}, src: {tensor: work, offset: 288, shape: [3, 56], strides: [200, 1]}}
    - {op: add, dst: {tensor: scratch, offset: 0, shape: [3, 64], strides: [128, 1]}, a: {tensor: work, offset: 0, shape: [3, 64], strides: [200, 1]}, b: {tensor: work, offset: 512, shape: [3, 64], strides: [200, 1]}}
    - {op: add, dst: {tensor: scratch, offset: 256, shape: [3, 8], strides: [128, 1]}, a: {tensor: work, offset: 256, shape: [3, 8], strides: [200, 1]}, b: {tensor: work, offset: 768, shape: [3, 8], strides: [200, 1]}}
    - {op: add, dst: {tensor: scratch, offset: 1536, shape: [3, 64], strides: [64, 1]}, a: {tensor: scratch, offset: 0, shape: [3, 64], strides: [128, 1]}, b: {tensor: scratch, offset: 256, shape: [3, 64], strides: [128, 1]}}
    - {op: reduce_sum, dst: "scratch[576:600]", src: {tensor: scratch, offset: 1536, shape: [24, 8], strides: [8, 1]}}
    - {op: reduce_sum, dst: "packed[0]", src: {tensor: scratch, offset: 2304, shape: [3, 8], strides: [8, 1]}}
    - {op: div, dst: "packed[0]", a: 1.0, b: "packed[0]"}
    - {op: broadcast, dst: {tensor: part, offset: 0, shape: [3, 8], strides: [8, 1]}, src: "packed[0]"}
    - {op: mul, dst: "scratch[0:200]", a: "work[0:200]", b: "part[0:8]"}
    - {op: mul, dst: "scratch[200:400]", a: "work[200:400]", b: "part[8:16]"}
    - {op: mul, dst: "scratch[400:600]", a: "work[400:600]", b: "part[16:24]"}
    - {op: cast, dst: "tile_0[0:200]", src: "scratch[0:200]"}
    - {op: cast, dst: "tile_0[208:408]", src: "scratch[200:400]"}
    - {op: cast, dst: "tile_0[416:616]", src: "scratch[400:600]"}
    - {op: set_flag, from: v, to: mte3, id: 0}
    - {op: wait_flag, from: v, to: mte3, id: 0}
    - {op: copy, dst: "y[3:6]", src: {tensor: tile_0, offset: 0, shape: [3, 200], strides: [208, 1]}}
