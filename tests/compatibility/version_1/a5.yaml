format_version: 1
description: Ascend 950 for prefill, with fp8 and block-scaled types
measured: false
clock_mhz: 1650
cube_cores: 32
vector_cores_per_cube: 2
buffers: {l1: 512KB, l0a: 64KB, l0b: 64KB, l0c: 256KB, ub: 248KB, bt: 4KB, fb: 4KB}
alignment: {l1: 32, l0a: 512, l0b: 512, l0c: 64, ub: 32, bt: 64, fb: 128}
paths:
  gm_to_l1:
    pipe: mte2
    bytes_per_cycle: 146.3
    startup: 20
    latency: 511.4
    outstanding: 308.5
    bypass_conflict: 1.27
    unaligned_nd_to_nz: 32.39
  gm_to_ub:
    pipe: mte2
    bytes_per_cycle: 61
    startup: 35.12
    latency: 300
    outstanding: 179.7
    bypass_conflict: 0.1232
  l1_to_l0a: {pipe: mte1, bytes_per_cycle: 256, startup: 1.15, latency: 72.79}
  l1_to_l0b: {pipe: mte1, bytes_per_cycle: 256, startup: 1.15, latency: 72.79}
  l1_to_bt: {pipe: mte1, bytes_per_cycle: 32, startup: 2, latency: 20}
  l1_to_fb: {pipe: fix, bytes_per_cycle: 32, startup: 15, latency: 20}
  l1_to_ub: {pipe: mte1, bytes_per_cycle: 128, startup: 2, latency: 30}
  l0c_to_gm: {pipe: fix, bytes_per_cycle: 84.77, startup: 10, latency: 70}
  l0c_to_l1: {pipe: fix, bytes_per_cycle: 128, startup: 10, latency: 30}
  l0c_to_ub: {pipe: fix, bytes_per_cycle: 128, startup: 10, latency: 30}
  ub_to_gm: {pipe: mte3, bytes_per_cycle: 47, startup: 20, latency: 235}
  ub_to_l1: {pipe: mte3, bytes_per_cycle: 128, startup: 2, latency: 30}
  ub_to_ub: {pipe: v, bytes_per_cycle: 256, startup: 2, latency: 20}
atomic_types: [fp32, fp16, bf16, int32, int16, int8]
atomic_ops: [add, max, min]
memory:
  l2_size: 128MB
  clock_mhz: 1650
  line: 128
  max_request: 256
  min_request: 128
  hbm_page: 4KB
  load_window: 8192
  written_share: 0.12
  l2_gbps: 4296
  hbm_gbps: 1642
  hbm_latency: 197.5
  hbm_page_latency: 180.8
  same_address_latency: 50.51
  l2_queueing: 58.92
  hbm_queueing: 888.7
  straddle_cost: 0.4693
cube:
  k_per_cycle:
    {fp16: 16, bf16: 16, fp32: 1, hf32: 8, int8: 32, fp8_e4m3: 32, fp8_e5m2: 32,
     mxfp8_e4m3: 32, mxfp8_e5m2: 32, mxfp4_e2m1: 64}
  a_layout: nz
  max_extent: 4095
  startup: 2
  latency: 45.85
  barrier_below: 10
  unit_flag: true
  vector_mode: true
  hf32_fraction_bits: 10
  scale_bytes_per_cycle: 32
fixpipe:
  elements_per_cycle: 64
  casts: {fp32: [fp32, fp16, bf16], int32: [int32]}
  scaled_casts: {fp32: [int8, uint8, fp16, bf16, fp32, fp8_e4m3], int32: [fp16, bf16, int8, uint8]}
  scale_fraction_bits: 10
vector:
  bytes_per_repeat: 256
  max_repeats: 255
  startup: 2
  latency: 25
  ops:
    add: &basic {cycles: {fp16: 1, fp32: 1, bf16: 1, int16: 1, int32: 1}}
    sub: *basic
    mul: *basic
    max: *basic
    min: *basic
    div: {cycles: &slow {fp16: 4, fp32: 2}, latency: 8}
    exp: {cycles: *slow, latency: 9}
    ln: {cycles: *slow, latency: 9}
    sqrt: {cycles: *slow, latency: 12}
    rsqrt: &float {cycles: {fp16: 1, fp32: 1}}
    reciprocal: *float
    abs: *float
    axpy: *float
    relu: {cycles: {fp16: 1, fp32: 1, int32: 1}}
    fma: {cycles: {fp16: 2, fp32: 2}}
    and: &bitwise {cycles: {int16: 1, uint16: 1, int32: 1, uint32: 1}}
    or: *bitwise
    not: *bitwise
    shl: *bitwise
    shr: *bitwise
    compare: *basic
    iota: *basic
    cast: &any {cycles: {any: 1}}
    select: *any
    fill: *any
    copy: *any
    broadcast: *any
    transpose: *any
    gather: {cycles: {any: 12.8}}
    reduce_sum: &reduce {cycles: {fp16: 7, fp32: 7}, latency: 12}
    reduce_max: *reduce
    reduce_min: *reduce
    block_sum: &block {cycles: {fp16: 7, fp32: 1}, latency: 9}
    block_max: *block
    block_min: *block
  casts:
    fp32: [fp32, fp16, bf16, int16, int32, int64, fp8_e4m3, fp8_e5m2]
    fp16: [fp32, bf16, int4, int8, uint8, int16, int32]
    bf16: [fp32, fp16, int32, fp4_e2m1]
    fp8_e4m3: [fp32]
    fp8_e5m2: [fp32]
    fp4_e2m1: [bf16]
    int4: [fp16]
    int8: [fp16, int16, int32]
    uint8: [fp16]
    int16: [fp16, fp32]
    int32: [fp32, fp16, int16, int64]
    int64: [fp32, int32]
  banks: {groups: 8, banks_per_group: 2, bank_stride: 256, reads_per_group: 2}
scalar:
  issue_cycles: 3
  sync_issue_cycles: 1
  arithmetic_cycles: 3
  ub_access_cycles: 7.3
  gm_access_cycles: 200
  queue_depth: 32
  cache_line: 64
sync:
  flag_ids: 8
  reserved_flag_ids: 2
  flag_cycles: 1
  barrier_cycles: 1
  unordered_pipes: [mte1, mte2, mte3, fix]
  cross_core_ids: 16
  cross_core_limit: 15
  cross_core_wait: pipe
  cross_core_peers: true
  cross_core_cycles: 200
  all_core_barrier: tree
  tree_level_cycles: 100
  centralised_core_cycles: 50
launch:
  cycles: 1300
  cold_cycles: 2626
