# Ascend 910B2 (Atlas A2, architecture 2201).
# Each figure names its origin:
#   documented    Huawei's manuals, chip description files (hicann/runtime, platform_config) or published timings
#   vendor model  a constant of one of Huawei's cost models (mskpp, pto-isa, PyPTO)
#   fitted        to published timings, by `npusim calibrate`. See docs/accuracy.md
#   assumed       not published; the comment gives the reasoning
# Times are cycles, KB and MB are binary, and gbps is 10^9 bytes a second. See docs/hardware.md.
format_version: 1
name: ascend910b2
description: Atlas A2 training chip
measured: true
unmeasured: [bf16, fp32, hf32, int4, sparse, atomics, sync_all]
time_range:  # fitted: by `calibrate --leave-one-out`
  {own_short: [0.92, 2.01], own_long: [0.91, 1.29], library_short: [0.92, 2.61], library_long: [0.86, 2.24]}

clock_mhz: 1800           # documented: chip file
cube_cores: 24            # documented: chip file
vector_cores_per_cube: 2  # documented: architecture 2201

buffers: {l1: 512KB, l0a: 64KB, l0b: 64KB, l0c: 128KB, ub: 192KB, bt: 1KB, fb: 2KB}  # documented: chip file
alignment: {l1: 32, l0a: 512, l0b: 512, l0c: 64, ub: 32, bt: 64, fb: 128}  # documented: hardware constraints

paths:
  gm_to_l1: &cube_load  # fitted, but for the rate
    pipe: mte2
    bytes_per_cycle: 256  # vendor model: mskpp, the port's width
    startup: 15.03
    latency: 159.8
    outstanding: 54.52
    bypass_conflict: 1.727
    unaligned_nd_to_nz: 16.08
  gm_to_l0a: {<<: *cube_load, bytes_per_cycle: 110}  # vendor model: mskpp, 91 to 133; the rest assumed as into L1
  gm_to_l0b: {<<: *cube_load, bytes_per_cycle: 110}  # assumed: as into L0A
  gm_to_ub:  # fitted, but for the rate
    pipe: mte2
    bytes_per_cycle: 128  # vendor model: mskpp, the port's width
    startup: 15.03
    latency: 246.8
    outstanding: 54.52
    bypass_conflict: 1.727
  # The start-up into L0 is what a published stream of loads shows: 65.15 cycles for 16 KB.
  l1_to_l0a: {pipe: mte1, bytes_per_cycle: 256, startup: 1.15, latency: 93.66}  # documented rate; fitted latency
  l1_to_l0b: {pipe: mte1, bytes_per_cycle: 128, startup: 1.15, latency: 93.66}  # documented rate; the rest as into L0A
  l1_to_bt: {pipe: mte1, bytes_per_cycle: 32, startup: 2, latency: 20}   # documented rate; the rest assumed
  l1_to_fb: {pipe: fix, bytes_per_cycle: 32, startup: 15, latency: 20}   # documented rate; vendor model: mskpp
  l1_to_gm: {pipe: mte3, bytes_per_cycle: 77, startup: 90, latency: 40}  # assumed: about as from UB
  l0c_to_gm: {pipe: fix, bytes_per_cycle: 84.07, startup: 10, latency: 70}  # fitted rate; vendor model: mskpp
  l0c_to_l1: {pipe: fix, bytes_per_cycle: 128, startup: 10, latency: 30}  # documented rate; the rest assumed
  ub_to_gm: {pipe: mte3, bytes_per_cycle: 79.82, startup: 129.3, latency: 42.74}  # fitted
  ub_to_ub: {pipe: v, bytes_per_cycle: 256, startup: 2, latency: 20}     # documented: vector performance table
atomic_types: [fp32, fp16, bf16, int32, int16, int8]  # documented: atomic operations
atomic_ops: [add, max, min]

memory:
  l2_size: 192MB  # documented: chip file
  clock_mhz: 1800  # assumed: the memory system and the launch do not slow down with the cores
  line: 512  # vendor model: PyPTO's cache
  min_request: 128  # documented: hardware constraints
  straddle_cost: 1  # assumed: a line costs the same however little of it is used
  written_share: 0.12  # assumed: the 8192^3 matmuls lose their operands from L2 if it is much more
  steady_write_back: true  # documented: written lines go to HBM when evicted, and a running model keeps L2 full
  hbm_page: 4KB  # assumed: a page of 1 or 2 KB in each of a few channels
  load_window: 8192  # assumed: a few large transfers
  channel_span: 32KB  # assumed: the largest pitch that was measured
  l2_gbps: 4812  # fitted
  hbm_gbps: 1455  # fitted
  hbm_size: 64GB  # documented: vLLM-Ascend's guides
  hbm_latency: 152.6  # fitted
  hbm_page_latency: 153  # fitted
  same_address_latency: 64.38  # fitted
  l2_queueing: 203.9  # fitted
  hbm_queueing: 368.4  # fitted
  l2_conflict: 0.9247  # fitted
  hbm_conflict: 0.6816  # fitted

cube:
  k_per_cycle: {fp16: 16, bf16: 16, fp32: 4, hf32: 8, int8: 32, int4: 64}  # documented: cube performance table
  fills: [l1, l0a, l0b]  # documented: Fill; its rate is assumed to be a load's
  a_layout: zz       # documented: fractal formats
  max_extent: 4095   # documented: Mmad
  startup: 2         # vendor model: mskpp, 910B1
  latency: 59.11     # fitted
  barrier_below: 10  # documented: Mmad
  unit_flag: true    # documented: UnitFlag
  vector_mode: true  # documented: Mmad
  bias_types: [fp16, fp32, int32]  # documented: DataCopy into the bias table
  dense_operands: true  # documented: Mmad
  sparse_types: [int8]    # assumed: CATLASS has a sparse int8 matmul for this chip
  hf32_fraction_bits: 11  # documented: HF32

fixpipe:  # documented: Fixpipe, and the cube performance table
  elements_per_cycle: 64
  casts: {fp32: [fp32, fp16, bf16], int32: [int32]}
  scaled_casts: {fp32: [int8, uint8], int32: [fp16, int8, uint8]}
  scale_fraction_bits: 10
  scale_bytes: 8

vector:
  bytes_per_repeat: 256  # documented: SIMD model
  max_repeats: 255       # documented: SIMD model
  startup: 2             # vendor model: mskpp, 3 cycles for one repeat in a stream
  latency: 18            # documented: bank conflict sample, 22 cycles round an add
  ops:  # cycles a repeat. documented: vector performance table; latencies are from timings of single instructions
    add: &basic {cycles: &number {fp16: 1, fp32: 1, int16: 1, int32: 1}, latency: 2}
    sub: *basic
    mul: {cycles: *number, latency: 3}
    max: {cycles: *number}
    min: {cycles: *number}
    div: {cycles: &slow {fp16: 4, fp32: 2}, latency: 8}
    exp: {cycles: *slow, latency: 6}
    ln: {cycles: *slow, latency: 8}
    sqrt: {cycles: *slow, latency: 7}
    rsqrt: &rough {cycles: {fp16: 1, fp32: 1}, error: 0.003}  # error documented: tilelang-ascend measured it on a 910B3
    reciprocal: *rough  # error assumed: as rsqrt's, since the manual warns of both alike
    abs: &float {cycles: {fp16: 1, fp32: 1}}
    axpy: *float
    mul_add: *float
    leaky_relu: *float
    add_relu: &fused {cycles: {fp16: 1, fp32: 1, int16: 1}}
    sub_relu: *fused
    dequantize: {cycles: {int32: 1}}
    relu: {cycles: {fp16: 1, fp32: 1, int32: 1}}
    fma: {cycles: {fp16: 2, fp32: 2}}
    and: &bitwise {cycles: {int16: 1, uint16: 1, int32: 1, uint32: 1}}  # assumed: as fast as add
    or: *bitwise
    not: *bitwise
    shl: *bitwise
    shr: *bitwise
    compare: {cycles: {fp16: 1, fp32: 1, int32: 1}, latency: 2}
    iota: *basic  # assumed: as fast as add
    cast: &any {cycles: {any: 1}}
    select: &words {cycles: {fp16: 1, bf16: 1, fp32: 1, hf32: 1, int16: 1, uint16: 1, int32: 1, uint32: 1}}  # as bits
    fill: *words
    copy: *any
    broadcast: *words
    transpose:  # for each 256 B
      cycles: {int8: 1, uint8: 1, fp16: 1, bf16: 1, int16: 1, uint16: 1, fp32: 1, hf32: 1, int32: 1, uint32: 1,
               fp8_e4m3: 1, fp8_e5m2: 1, e8m0: 1}
    gather:  # 64 elements at 5 a cycle
      cycles: {fp16: 12.8, bf16: 12.8, fp32: 12.8, int16: 12.8, uint16: 12.8, int32: 12.8, uint32: 12.8}
    reduce_sum: &reduce {cycles: {fp16: 7, fp32: 7}, latency: 12}
    reduce_max: *reduce
    reduce_min: *reduce
    block_sum: &block {cycles: {fp16: 7, fp32: 1}, latency: 9}
    block_max: *block
    block_min: *block
    pair_sum: {cycles: {fp16: 1, fp32: 1}, latency: 9}  # latency assumed: as block_sum's
    gather_blocks: {cycles: {any: 3}}  # 21 elements of 32 bits a cycle
    gather_mask: {cycles: {fp16: 2, bf16: 2, fp32: 2, int16: 2, uint16: 2, int32: 2, uint32: 2}}
    sort: &sort {cycles: {fp16: 16, fp32: 16}}  # for each 32 records
    merge: *sort
  casts:  # documented: Cast
    fp32: [fp32, fp16, bf16, int16, int32, int64]
    fp16: [fp32, int4, int8, uint8, int16, int32]
    bf16: [fp32, int32]
    int4: [fp16]
    int8: [fp16]
    uint8: [fp16]
    int16: [fp16, fp32]
    int32: [fp32, fp16, int16, int64]  # to fp16 through the dequantisation register
    int64: [fp32, int32]
  cast_modes:  # documented: Cast
    any: {any: [rint, floor, ceil, round, trunc]}
    fp32: {fp16: [rint, floor, ceil, round, trunc, odd]}
  relations: {int32: [eq]}  # documented: Compare
  bounded_shifts: true      # documented: ShiftLeft, ShiftRight
  scalar_only: [shl, shr]   # documented: ShiftLeft, ShiftRight
  banks: {groups: 16, banks_per_group: 3, bank_stride: 64KB, read_write_cycles: 0.8, shuffles: true}  # documented: bank conflicts

scalar:
  issue_cycles: 3         # vendor model: mskpp, one-repeat instructions in a stream
  sync_issue_cycles: 1    # vendor model: pto-isa
  arithmetic_cycles: 3.006  # fitted
  ub_access_cycles: 7.34   # fitted
  gm_access_cycles: 200   # assumed: the manual says that a miss costs hundreds of cycles
  queue_depth: 32         # documented for MTE1 and M on A2; assumed for the rest
  cache_line: 64          # documented for A2: hardware constraints
  work:
    tiling: 6860  # fitted: the library's matmuls of few rows, whose shapes are given at launch
    vector_tiling: 2554  # fitted: the library's short vector kernels in a model
    matmul_step: 300  # documented: the median of nine profiles of the Matmul class, less the basic calls
    m: 13.61  # fitted, with the next two: to the Scalar unit's time in matmuls on the basic calls
    mte1: 13.61  # fitted
    fix: 13.61  # fitted
    queue: 25     # documented: a profiled ReLU spends 215 cycles on each tile, which has eight queue calls
    index: 3      # assumed: an operation on a Triton scalar or on addresses takes as long as arithmetic
    element: 10.8 # fitted: with two accesses, the 25.5 cycles an element of Triton-Ascend's profiled integer compare
    program: 1800 # fitted on a 910B3: a core starts a program of a Triton grid

sync:
  flag_ids: 8              # documented: SetFlag
  reserved_flag_ids: 2     # documented: SetFlag
  flag_cycles: 1           # vendor model: pto-isa
  barrier_cycles: 3.928    # fitted
  unordered_pipes: [v, mte1, mte2, mte3, fix]  # documented: PipeBarrier
  missing_cube_pairs: [[s, mte1], [s, mte2], [s, mte3], [s, m], [s, fix], [m, mte3]]  # documented: sync overview
  cross_core_ids: 16       # documented: CrossCoreSetFlag
  cross_core_limit: 15     # documented: CrossCoreSetFlag
  cross_core_wait: scalar  # documented: CrossCoreWaitFlag
  cross_core_cycles: 200   # assumed: about a trip to L2
  scalar_signals: none  # documented: CrossCoreSetFlag
  barrier_ids: {cube: [11], vector: [14], both: [11, 12, 13]}  # documented: SyncAll and its source
  all_core_barrier: tree
  tree_level_cycles: 100       # assumed: half a trip to L2
  centralised_core_cycles: 50  # assumed

link:
  count: 7  # assumed: each of a server's 8 chips has a link to every other, as the times of all-reduce suggest
  gbps: 17  # fitted: to 12 times of all-reduce among 2, 4 and 8 chips, from xiaowanCN/aiconfigurator-npu
  latency_us: 23  # fitted: to the same. They were timed by events, so the device's own may be less

launch:  # fitted
  cycles: 1881
  cycles_per_core: 59.6
  mixed_cycles: 1424
  cold_cycles: 1317
  cold_cycles_per_core: 69.08

# Estimates for comparing designs, at 7 nm. What is documented here comes from papers:
#   TPU   Jouppi et al., "Ten Lessons From Three Generations Shaped Google's TPUv4i", ISCA 2021, table 2
#   HPCA  Liao et al., "Ascend: a Scalable and Unified Architecture", HPCA 2021, as public notes quote it
energy:
  mac_pj:  # documented, TPU: a multiply and a 32-bit add
    {fp16: 0.72, bf16: 0.59, fp32: 1.69, int8: 0.10, uint8: 0.10,
     hf32: 0.72, int4: 0.05, any: 0.45}  # assumed: fp16's multiplier; half of int8; 8-bit floats, mostly the add
  vector_pj_per_byte: 1.8   # documented, HPCA: 0.46 W for 256 bytes a cycle
  instruction_pj: 20        # assumed: to fetch and queue a few words
  sram_pj_per_byte: 1.06    # documented, TPU: 8.5 pJ for 64 bits of 32 KB
  sram_size: 32KB           # documented, TPU
  sram_exponent: 0.144      # documented, TPU: 14 pJ at 1 MB. For L2 this is an extrapolation
  network_pj_per_byte: 4    # assumed: 0.05 pJ a bit for each of 10 mm
  hbm_pj_per_byte: 44       # documented, TPU: the middle of 250 to 450 pJ for 64 bits
  idle_w_per_mm2: 0.138     # fitted: npu-smi shows 87 to 99 W at rest in vllm-ascend's issues
  clock_mhz: 1000           # assumed: the clock that HPCA's rates imply
  clock_exponent: 0.5       # assumed: 16% more voltage at 1.8 GHz

area:
  mac_um2: 627              # documented, HPCA: 2.57 mm² for 4,096
  extra_type: 0.05          # assumed: types share the multipliers
  vector_um2_per_byte: 2734  # documented, HPCA: 0.70 mm² for 256
  scalar_um2: 40000         # documented, HPCA
  queue_um2: 200            # assumed: a few words for each pipe
  sram_mm2_per_mb: 1.33     # documented: TSMC's 32 MB in 42.64 mm², ISSCC 2017, as WikiChip quotes it
  port_um2_per_byte: 400    # assumed: 50 for each bit's wires and registers
  network_mm2_per_tbps: 8   # assumed
  hbm_mm2_per_tbps: 28      # assumed: an interface of 11 mm² for a stack of 400 GB/s
  rest_mm2: 152             # fitted: to a die of 665.6 mm², which hardwareLUXX reports from photographs
