format_version: 1
description: Atlas A2 training chip
measured: false
clock_mhz: 1800
cube_cores: 24
vector_cores_per_cube: 2
buffers: {l1: 512KB, l0a: 64KB, l0b: 64KB, l0c: 128KB, ub: 192KB, bt: 1KB, fb: 2KB}
alignment: {l1: 32, l0a: 512, l0b: 512, l0c: 64, ub: 32, bt: 64, fb: 128}
paths:
  gm_to_l1: &cube_load
    pipe: mte2
    bytes_per_cycle: 256
    startup: 14.84
    latency: 158.8
    outstanding: 53.9
    bypass_conflict: 1.634
    unaligned_nd_to_nz: 16.21
  gm_to_l0a: {<<: *cube_load, bytes_per_cycle: 110}
  gm_to_l0b: {<<: *cube_load, bytes_per_cycle: 110}
  gm_to_ub:
    pipe: mte2
    bytes_per_cycle: 128
    startup: 14.84
    latency: 249.6
    outstanding: 53.9
    bypass_conflict: 1.634
  l1_to_l0a: {pipe: mte1, bytes_per_cycle: 256, startup: 1.15, latency: 95.17}
  l1_to_l0b: {pipe: mte1, bytes_per_cycle: 128, startup: 1.15, latency: 95.17}
  l1_to_bt: {pipe: mte1, bytes_per_cycle: 32, startup: 2, latency: 20}
  l1_to_fb: {pipe: fix, bytes_per_cycle: 32, startup: 15, latency: 20}
  l1_to_gm: {pipe: mte3, bytes_per_cycle: 77, startup: 90, latency: 40}
  l0c_to_gm: {pipe: fix, bytes_per_cycle: 84.02, startup: 10, latency: 70}
  l0c_to_l1: {pipe: fix, bytes_per_cycle: 128, startup: 10, latency: 30}
  ub_to_gm: {pipe: mte3, bytes_per_cycle: 79.25, startup: 125.9, latency: 41.91}
  ub_to_ub: {pipe: v, bytes_per_cycle: 256, startup: 2, latency: 20}
atomic_types: [fp32, fp16, bf16, int32, int16, int8]
atomic_ops: [add, max, min]
memory:
  l2_size: 192MB
  clock_mhz: 1800
  line: 512
  min_request: 128
  straddle_cost: 1
  written_share: 0.12
  hbm_page: 4KB
  load_window: 8192
  channel_span: 32KB
  l2_gbps: 4803
  hbm_gbps: 1494
  hbm_latency: 147.3
  hbm_page_latency: 148.8
  same_address_latency: 50.9
  l2_queueing: 200.9
  hbm_queueing: 373.9
  l2_conflict: 0.9526
  hbm_conflict: 0.7209
cube:
  k_per_cycle: {fp16: 16, bf16: 16, fp32: 4, hf32: 8, int8: 32, int4: 64}
  a_layout: zz
  max_extent: 4095
  startup: 2
  latency: 59.24
  barrier_below: 10
  unit_flag: true
  vector_mode: true
  sparse_types: [int8]
  hf32_fraction_bits: 11
fixpipe:
  elements_per_cycle: 64
  casts: {fp32: [fp32, fp16, bf16], int32: [int32]}
  scaled_casts: {fp32: [int8, uint8], int32: [fp16, int8, uint8]}
  scale_fraction_bits: 10
vector:
  bytes_per_repeat: 256
  max_repeats: 255
  startup: 2
  latency: 18
  ops:
    add: &basic {cycles: &number {fp16: 1, fp32: 1, int16: 1, int32: 1}, latency: 2}
    sub: *basic
    mul: {cycles: *number, latency: 3}
    max: {cycles: *number}
    min: {cycles: *number}
    div: {cycles: &slow {fp16: 4, fp32: 2}, latency: 8}
    exp: {cycles: *slow, latency: 6}
    ln: {cycles: *slow, latency: 8}
    sqrt: {cycles: *slow, latency: 7}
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
    fp32: [fp32, fp16, bf16, int16, int32, int64]
    fp16: [fp32, int4, int8, uint8, int16, int32]
    bf16: [fp32, int32]
    int4: [fp16]
    int8: [fp16]
    uint8: [fp16]
    int16: [fp16, fp32]
    int32: [fp32, fp16, int16, int64]
    int64: [fp32, int32]
  banks: {groups: 16, banks_per_group: 3, bank_stride: 64KB, read_write_cycles: 0.8}
scalar:
  issue_cycles: 3
  sync_issue_cycles: 1
  arithmetic_cycles: 3.012
  ub_access_cycles: 7.351
  gm_access_cycles: 200
  queue_depth: 32
  cache_line: 64
sync:
  flag_ids: 8
  reserved_flag_ids: 2
  flag_cycles: 1
  barrier_cycles: 3.976
  unordered_pipes: [v, mte1, mte2, mte3, fix]
  missing_cube_pairs: [[s, mte1], [s, mte2], [s, mte3], [s, m], [s, fix], [m, mte3]]
  cross_core_ids: 16
  cross_core_limit: 15
  cross_core_wait: scalar
  cross_core_cycles: 200
  all_core_barrier: tree
  tree_level_cycles: 100
  centralised_core_cycles: 50
launch:
  cycles: 1936
  cycles_per_core: 56.35
  mixed_cycles: 1372
  cold_cycles: 7683
  cold_cycles_per_core: 111.5
