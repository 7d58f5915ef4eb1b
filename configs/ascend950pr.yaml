# Ascend 950PR, part 9589 (architecture 3510).
# Each figure names its origin:
#   documented    Huawei's manuals, chip description files (hicann/runtime, platform_config) or published timings
#   vendor model  a constant of one of Huawei's cost models (mskpp, pto-isa, PyPTO)
#   fitted        to published timings, by `npusim calibrate`. See docs/accuracy.md
#   assumed       not published; the comment gives the reasoning
# Times are cycles, KB and MB are binary, and gbps is 10^9 bytes a second. See docs/hardware.md.
format_version: 1
name: ascend950pr
description: Ascend 950 for prefill, with fp8 and block-scaled types
measured: true
unmeasured: [bf16, fp32, hf32, int8, fp8_e4m3, fp8_e5m2, mxfp8_e4m3, mxfp8_e5m2, vector, atomics, sync_all]
time_range:  # assumed: as on A2, since only one source has complete rows
  {own_short: [0.92, 2.01], own_long: [0.91, 1.29], library_short: [0.92, 2.61], library_long: [0.86, 2.24]}

clock_mhz: 1650           # documented: chip file
cube_cores: 32            # documented: chip file
vector_cores_per_cube: 2  # documented: architecture 3510

buffers: {l1: 512KB, l0a: 64KB, l0b: 64KB, l0c: 256KB, ub: 248KB, bt: 4KB, fb: 4KB}  # documented: chip file
spare_buffers: {ub: 8KB}  # documented: architecture 3510. UB has 256 KB in all
alignment: {l1: 32, l0a: 512, l0b: 512, l0c: 64, ub: 32, bt: 64, fb: 128}  # documented: hardware constraints

paths:
  gm_to_l1:  # fitted, where no other origin is given
    pipe: mte2
    bytes_per_cycle: 150
    startup: 20  # assumed: about as on A2
    latency: 422.4
    outstanding: 283
    bypass_conflict: 1.275
    unaligned_nd_to_nz: 32.55
  gm_to_ub:  # fitted, where no other origin is given
    pipe: mte2
    bytes_per_cycle: 61  # vendor model: mskpp, one core's peak
    startup: 34.53
    latency: 300  # assumed: between mskpp's 200 and what loads into L1 show
    outstanding: 173.4
    bypass_conflict: 0.1199
  # The start-up into L0 is assumed: as on A2.
  l1_to_l0a: {pipe: mte1, bytes_per_cycle: 256, startup: 1.15, latency: 73.17}  # documented rate; fitted latency
  l1_to_l0b: {pipe: mte1, bytes_per_cycle: 256, startup: 1.15, latency: 73.17}  # documented rate; the rest as into L0A
  l1_to_bt: {pipe: mte1, bytes_per_cycle: 32, startup: 2, latency: 20}     # documented rate; the rest assumed
  l1_to_fb: {pipe: fix, bytes_per_cycle: 32, startup: 15, latency: 20}     # documented rate; the rest as on A2
  l1_to_ub: {pipe: mte1, bytes_per_cycle: 128, startup: 2, latency: 30}    # documented rate; the rest assumed
  l0c_to_gm: {pipe: fix, bytes_per_cycle: 84.55, startup: 10, latency: 70}    # fitted rate; vendor model: mskpp
  l0c_to_l1: {pipe: fix, bytes_per_cycle: 128, startup: 10, latency: 30}   # documented rate; the rest assumed
  l0c_to_ub: {pipe: fix, bytes_per_cycle: 128, startup: 10, latency: 30}   # documented rate; the rest assumed
  ub_to_gm: {pipe: mte3, bytes_per_cycle: 47, startup: 20, latency: 235}   # vendor model: mskpp, one core's peak
  ub_to_l1: {pipe: mte3, bytes_per_cycle: 128, startup: 2, latency: 30}    # documented rate; the rest assumed
  ub_to_ub: {pipe: v, bytes_per_cycle: 256, startup: 2, latency: 20}       # documented: vector performance table
atomic_types: [fp32, fp16, bf16, int32, int16, int8]  # documented: atomic operations
atomic_ops: [add, max, min]
pto_library: a5  # documented: pto-isa

memory:
  l2_size: 128MB  # documented: chip file
  clock_mhz: 1650  # assumed: as on A2
  line: 128  # documented: the sector
  max_request: 256  # fitted: the best of one, two and four sectors
  min_request: 128  # assumed: a sector
  hbm_page: 4KB  # assumed: as on A2
  load_window: 8192  # assumed: as on A2
  written_share: 0.12  # assumed: as on A2
  steady_write_back: true  # assumed: as on A2
  l2_gbps: 4521  # fitted
  hbm_gbps: 1643  # fitted
  hbm_size: 128GB  # assumed: the largest part
  hbm_latency: 304.8  # fitted
  hbm_page_latency: 265.5  # fitted
  same_address_latency: 32.69  # fitted
  l2_queueing: 48.89  # fitted
  hbm_queueing: 693.2  # fitted
  straddle_cost: 0.4707  # fitted

cube:
  k_per_cycle:  # documented: cube performance table
    {fp16: 16, bf16: 16, fp32: 1, hf32: 8, int8: 32, fp8_e4m3: 32, fp8_e5m2: 32,
     mxfp8_e4m3: 32, mxfp8_e5m2: 32, mxfp4_e2m1: 64}
  fills: [l1]        # documented: Fill; its rate is assumed to be a load's
  a_layout: nz       # documented: fractal formats
  max_extent: 4095   # documented: Mmad
  startup: 2         # documented: matmul sample, 1% over the ideal time
  latency: 54.11     # fitted
  barrier_below: 10  # documented: Mmad
  unit_flag: true    # documented: UnitFlag
  vector_mode: true  # documented: Mmad
  bias_types: [fp16, bf16, fp32, int32]  # documented: DataCopy into the bias table
  dense_operands: true  # documented: Mmad
  hf32_fraction_bits: 10     # documented: HF32
  scale_bytes_per_cycle: 32  # documented: cube performance table

fixpipe:  # documented: Fixpipe, and the cube performance table
  elements_per_cycle: 64
  casts: {fp32: [fp32, fp16, bf16], int32: [int32]}
  scaled_casts: {fp32: [int8, uint8, fp16, bf16, fp32, fp8_e4m3], int32: [fp16, bf16, int8, uint8]}
  scale_fraction_bits: 10
  scale_bytes: 8

vector:
  bytes_per_repeat: 256  # documented: architecture 3510
  max_repeats: 255       # documented: SIMD model
  startup: 2             # assumed: as on A2
  latency: 25            # vendor model: pto-isa, a load, an add and a store
  ops:  # cycles a repeat. documented: vector performance table; latencies are vendor model: pto-isa
    # Types are documented on each instruction's page. Those that the table leaves out are assumed as fast as the rest.
    add: &basic {cycles: {fp16: 1, fp32: 1, bf16: 1, int8: 1, uint8: 1, int16: 1, uint16: 1, int32: 1, uint32: 1, int64: 1}}
    sub: *basic
    mul: {cycles: {fp16: 1, fp32: 1, bf16: 1, int16: 1, uint16: 1, int32: 1, uint32: 1, int64: 1}}
    max: *basic
    min: *basic
    div: {cycles: {fp16: 4, fp32: 2, int16: 4, uint16: 4, int32: 2, uint32: 2, int64: 2}, latency: 8}
    exp: {cycles: &slow {fp16: 4, fp32: 2}, latency: 9}
    ln: {cycles: *slow, latency: 9}
    sqrt: {cycles: *slow, latency: 12}
    rsqrt: &float {cycles: {fp16: 1, fp32: 1}}
    reciprocal: *float
    abs: {cycles: {fp16: 1, fp32: 1, int8: 1, int16: 1, int32: 1, int64: 1}}
    axpy: {cycles: {fp16: 1, fp32: 1, bf16: 1, int64: 1}}
    mul_add: *float
    leaky_relu: *float
    add_relu: &fused {cycles: {fp16: 1, fp32: 1, int16: 1}}
    sub_relu: *fused
    dequantize: {cycles: {int32: 1}}
    relu: {cycles: {fp16: 1, fp32: 1, int32: 1, int64: 1}}
    fma: {cycles: {fp16: 2, fp32: 2, int64: 2}}
    and: &bitwise {cycles: {int8: 1, uint8: 1, int16: 1, uint16: 1, int32: 1, uint32: 1, int64: 1}}  # assumed: as add
    or: *bitwise
    not: *bitwise
    shl: *bitwise
    shr: *bitwise
    compare: *basic
    iota: {cycles: {fp16: 1, fp32: 1, int8: 1, int16: 1, int32: 1, int64: 1}}  # assumed: as fast as add
    cast: &any {cycles: {any: 1}}
    select: *any
    fill: *any
    copy: *any
    broadcast: *any
    transpose: *any  # for each 256 B
    gather: {cycles: {any: 12.8}}  # 64 elements at 5 a cycle
    reduce_sum: {cycles: {fp16: 7, fp32: 7, int32: 7, uint32: 7, int64: 7}, latency: 12}
    reduce_max: &reduce {cycles: {fp16: 7, fp32: 7, int16: 7, uint16: 7, int32: 7, uint32: 7, int64: 7}, latency: 12}
    reduce_min: *reduce
    block_sum: &block {cycles: {fp16: 7, fp32: 1}, latency: 9}
    block_max: *block
    block_min: *block
    pair_sum: {cycles: {fp16: 1, fp32: 1}, latency: 9}  # assumed: as on A2
    gather_blocks: {cycles: {any: 3}}  # assumed: as on A2
    gather_mask: {cycles: {fp16: 2, bf16: 2, fp32: 2, int16: 2, uint16: 2, int32: 2, uint32: 2, int8: 2, uint8: 2}}  # assumed: as on A2
    sort: &sort {cycles: {fp16: 16, fp32: 16}}  # for each 32 records
    merge: *sort
    scatter: {cycles: {any: 2}}  # documented: register performance table
  casts:  # documented: Cast
    fp32: [fp32, fp16, bf16, int16, int32, int64, fp8_e4m3, fp8_e5m2]
    fp16: [fp32, bf16, int4, int8, uint8, int16, int32]
    bf16: [fp32, fp16, int32, fp4_e2m1]
    fp8_e4m3: [fp32]
    fp8_e5m2: [fp32]
    fp4_e2m1: [bf16]
    int4: [fp16, bf16, int16]
    int8: [fp16, int16, int32]
    uint8: [fp16, uint16, uint32]
    int16: [fp16, fp32, int4, uint8, int32, uint32]
    uint16: [uint8, uint32]
    uint32: [uint8, int16, uint16]
    int32: [fp32, fp16, uint8, int16, uint16, int64]  # to fp16 through the dequantisation register
    int64: [fp32, int32]
  cast_modes:  # documented: Cast
    any: {any: [rint, floor, ceil, round, trunc]}
    fp32: {fp16: [rint, floor, ceil, round, trunc, odd], fp8_e4m3: [rint], fp8_e5m2: [rint]}
  narrow_gather_reach: 65536  # documented: Gather
  fills_masked_groups: true  # documented: ReduceDataBlock, ReducePairElem
  banks: {groups: 8, banks_per_group: 2, bank_stride: 256, reads_per_group: 2, shuffles: true}  # documented: bank conflicts

scalar:
  issue_cycles: 3         # vendor model: mskpp, one-repeat instructions in a stream
  sync_issue_cycles: 1    # vendor model: pto-isa
  arithmetic_cycles: 3    # assumed: about as on A2
  ub_access_cycles: 7.3   # assumed: about as on A2
  gm_access_cycles: 200   # assumed: the manual says that a miss costs hundreds of cycles
  queue_depth: 32         # documented for MTE1 and M on A2; assumed for the rest
  cache_line: 64          # documented for A2: hardware constraints
  work:
    tiling: 5982  # fitted: the library's matmuls of few rows, whose shapes are given at launch
    vector_tiling: 2227  # assumed: the same share of `tiling` as on A2
    matmul_step: 200  # documented: the median of nine profiles of the Matmul class, less the basic calls
    m: 13.18  # fitted, with the next two: to the Scalar unit's time in matmuls on the basic calls
    mte1: 13.18  # fitted
    fix: 13.18  # fitted
    queue: 25     # assumed: as on A2
    index: 3      # assumed: an operation on a Triton scalar or on addresses takes as long as arithmetic
    element: 10.8 # fitted: with two accesses, the 25.5 cycles an element of Triton-Ascend's profiled integer compare
    program: 1800 # fitted on a 910B3: a core starts a program of a Triton grid

sync:
  flag_ids: 8             # documented: SetFlag
  reserved_flag_ids: 2    # documented: SetFlag
  flag_cycles: 1          # vendor model: pto-isa
  barrier_cycles: 1       # vendor model: pto-isa
  unordered_pipes: [mte1, mte2, mte3, fix]  # documented: the hardware orders vector instructions
  cross_core_ids: 16      # documented: CrossCoreSetFlag
  cross_core_limit: 15    # documented: CrossCoreSetFlag
  cross_core_wait: pipe   # documented: CrossCoreWaitFlag
  cross_core_peers: true  # documented: CrossCoreSetFlag, mode 4
  cross_core_cycles: 200  # assumed: about a trip to L2
  scalar_signals: peer  # documented: CrossCoreSetFlag
  barrier_ids: {cube: [11], vector: [14], both: [11, 12, 13]}  # documented: SyncAll and its source
  all_core_barrier: tree
  tree_level_cycles: 100       # assumed: half a trip to L2
  centralised_core_cycles: 50  # assumed

link: {count: 7, gbps: 17, latency_us: 23}  # assumed: as on A2, for want of measurements

launch:
  cycles: 1300  # documented: copy and add samples, under a microsecond
  cold_cycles: 2457  # fitted

energy:  # assumed: as in ascend910b2.yaml, since this chip's process is not published
  mac_pj: {fp16: 0.72, bf16: 0.59, fp32: 1.69, int8: 0.10, uint8: 0.10, hf32: 0.72, int4: 0.05, any: 0.45}
  vector_pj_per_byte: 1.8
  instruction_pj: 20
  sram_pj_per_byte: 1.06
  sram_size: 32KB
  sram_exponent: 0.144
  network_pj_per_byte: 4
  hbm_pj_per_byte: 44
  idle_w_per_mm2: 0.138
  clock_mhz: 1000
  clock_exponent: 0.5

area:  # assumed: as in ascend910b2.yaml, since this chip's process is not published
  mac_um2: 627
  extra_type: 0.05
  vector_um2_per_byte: 2734
  scalar_um2: 40000
  queue_um2: 200
  sram_mm2_per_mb: 1.33
  port_um2_per_byte: 400
  network_mm2_per_tbps: 8
  hbm_mm2_per_tbps: 28
  rest_mm2: 152
