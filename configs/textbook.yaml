# A teaching chip whose timing can be worked by hand. No such chip exists, so every figure is assumed.
# Whatever is left out costs nothing: launch, issue, flags, pipe barriers, start-ups and latencies.
format_version: 1
name: textbook
description: A teaching chip whose timing can be worked by hand
measured: false

clock_mhz: 1000
cube_cores: 32
vector_cores_per_cube: 0

buffers: {l1: 1.5MB, l0a: 128KB, l0b: 128KB, l0c: 256KB, ub: 256KB, bt: 4KB, fb: 4KB}
alignment: {l1: 32, l0a: 512, l0b: 512, l0c: 64, ub: 32, bt: 64, fb: 128}

paths:
  gm_to_l1: {pipe: mte2, bytes_per_cycle: 64}
  gm_to_l0a: {pipe: mte2, bytes_per_cycle: 64}
  gm_to_l0b: {pipe: mte2, bytes_per_cycle: 64}
  gm_to_ub: {pipe: mte2, bytes_per_cycle: 64}
  l1_to_l0a: {pipe: mte1, bytes_per_cycle: 64}
  l1_to_l0b: {pipe: mte1, bytes_per_cycle: 64}
  l1_to_bt: {pipe: mte1, bytes_per_cycle: 64}
  l1_to_fb: {pipe: fix, bytes_per_cycle: 64}
  l1_to_ub: {pipe: mte1, bytes_per_cycle: 64}
  l1_to_gm: {pipe: mte3, bytes_per_cycle: 64}
  l0c_to_gm: {pipe: fix, bytes_per_cycle: 64}
  l0c_to_l1: {pipe: fix, bytes_per_cycle: 64}
  l0c_to_ub: {pipe: fix, bytes_per_cycle: 64}
  ub_to_gm: {pipe: mte3, bytes_per_cycle: 64}
  ub_to_l1: {pipe: mte3, bytes_per_cycle: 64}
  ub_to_ub: {pipe: v, bytes_per_cycle: 64}
atomic_types: [fp32, fp16, bf16, int32, int16, int8]
atomic_ops: [add, max, min]

memory: {l2_size: 0, l2_gbps: null, hbm_gbps: null}  # no L2, and the cores do not contend

cube:
  fills: [l1, l0a, l0b]
  k_per_cycle:  # one 16 × 16 × 16 step a cycle, whatever the type
    {fp32: 16, hf32: 16, fp16: 16, bf16: 16, int8: 16, uint8: 16, int4: 16,
     fp8_e4m3: 16, fp8_e5m2: 16, fp6_e3m2: 16, fp6_e2m3: 16, fp4_e2m1: 16,
     mxfp8_e4m3: 16, mxfp8_e5m2: 16, mxfp6_e3m2: 16, mxfp6_e2m3: 16, mxfp4_e2m1: 16}
  unit_flag: true
  vector_mode: true
  sparse_types: [int8, fp16, bf16]
  unpacked_types: [fp6_e3m2, fp6_e2m3]

fixpipe:
  casts:
    fp32: [fp32, fp16, bf16, fp8_e4m3, fp8_e5m2]
    int32: [int32, fp32]
  scaled_casts:
    fp32: &scaled [fp32, fp16, bf16, fp8_e4m3, fp8_e5m2, int8, uint8]
    int32: *scaled

vector:
  bytes_per_repeat: 1024  # 256 fp32 lanes
  ops:
    add: &number {cycles: {fp32: 1, fp16: 1, bf16: 1, int32: 1, int16: 1, int8: 1, uint8: 1}}
    sub: *number
    mul: *number
    max: *number
    min: *number
    fma: *number
    axpy: *number
    abs: *number
    relu: *number
    mul_add: *number
    add_relu: *number
    sub_relu: *number
    leaky_relu: *number
    dequantize: *number
    compare: *number
    iota: *number
    reduce_sum: *number
    reduce_max: *number
    reduce_min: *number
    block_sum: *number
    block_max: *number
    block_min: *number
    pair_sum: *number
    div: &float {cycles: {fp32: 1, fp16: 1, bf16: 1}}
    exp: *float
    ln: *float
    sqrt: *float
    rsqrt: *float
    reciprocal: *float
    and: &bitwise {cycles: {int32: 1, uint32: 1, int16: 1, uint16: 1, int8: 1, uint8: 1}}
    or: *bitwise
    not: *bitwise
    shl: *bitwise
    shr: *bitwise
    cast: &any {cycles: {any: 1}}
    select: *any
    fill: *any
    copy: *any
    broadcast: *any
    transpose: *any
    gather: *any
    gather_blocks: *any
    gather_mask: *any
    scatter: *any
    sort: *float
    merge: *float
  casts:  # from any type to any other
    fp32: &all [fp32, fp16, bf16, fp8_e4m3, fp8_e5m2, fp6_e3m2, fp6_e2m3, fp4_e2m1,
                int64, int32, uint32, int16, uint16, int8, uint8, int4]
    fp16: *all
    bf16: *all
    fp8_e4m3: *all
    fp8_e5m2: *all
    fp6_e3m2: *all
    fp6_e2m3: *all
    fp4_e2m1: *all
    int64: *all
    int32: *all
    uint32: *all
    int16: *all
    uint16: *all
    int8: *all
    uint8: *all
    int4: *all

scalar: {queue_depth: 32}

sync:
  flag_ids: 8
  all_core_barrier: tree
  tree_level_cycles: 10
  centralised_core_cycles: 50

energy:  # round figures, near those of ascend910b2.yaml
  mac_pj: {any: 1}
  vector_pj_per_byte: 2
  sram_pj_per_byte: 1
  sram_size: 32KB
  hbm_pj_per_byte: 40
  idle_w_per_mm2: 0.1
  clock_mhz: 1000
  clock_exponent: 0.5

area:
  mac_um2: 600
  extra_type: 0.01
  vector_um2_per_byte: 2500
  scalar_um2: 40000
  queue_um2: 200
  sram_mm2_per_mb: 1
  port_um2_per_byte: 400
  network_mm2_per_tbps: 2
  hbm_mm2_per_tbps: 8
