# Ascend 910A (architecture 1001), the first generation: one scalar unit drives both Cube and Vector.
# Each figure names its origin:
#   documented    Huawei's manuals, chip description files (hicann/runtime, platform_config) or published timings
#   vendor model  a constant of one of Huawei's cost models (mskpp, pto-isa, PyPTO)
#   assumed       not published; the comment gives the reasoning
# Times are core cycles, KB and MB are binary, and gbps is 10^9 bytes a second. See docs/hardware.md.
format_version: 1
name: ascend910
description: First generation, with coupled cores and no FixPipe
measured: false

clock_mhz: 1000           # documented: chip file
cube_cores: 32            # documented: chip file
vector_cores_per_cube: 0  # documented: basic architecture

buffers: {l1: 1MB, l0a: 64KB, l0b: 64KB, l0c: 256KB, ub: 256KB, bt: 0, fb: 0}  # documented: chip file
alignment: {l1: 32, l0a: 512, l0b: 512, l0c: 64, ub: 32, bt: 64, fb: 128}  # documented: hardware constraints

paths:  # start-ups and latencies are assumed: near mskpp's for A2
  gm_to_l1: {pipe: mte2, bytes_per_cycle: 110, startup: 20, latency: 160}  # vendor model: chip file, L2 read rate
  gm_to_ub: {pipe: mte2, bytes_per_cycle: 110, startup: 20, latency: 195}  # vendor model: chip file, L2 read rate
  l1_to_l0a: {pipe: mte1, bytes_per_cycle: 512, startup: 2, latency: 20}   # vendor model: chip file
  l1_to_l0b: {pipe: mte1, bytes_per_cycle: 256, startup: 2, latency: 20}   # vendor model: chip file
  l1_to_ub: {pipe: mte1, bytes_per_cycle: 128, startup: 2, latency: 20}    # vendor model: chip file
  l0c_to_ub: {pipe: v, bytes_per_cycle: 256, startup: 2, latency: 20}      # vendor model: chip file
  ub_to_gm: {pipe: mte3, bytes_per_cycle: 64, startup: 20, latency: 120}   # vendor model: chip file
  ub_to_l1: {pipe: mte3, bytes_per_cycle: 128, startup: 2, latency: 20}    # vendor model: chip file
  ub_to_ub: {pipe: v, bytes_per_cycle: 256, startup: 2, latency: 20}       # assumed: one repeat a cycle
atomic_types: [fp32]  # documented: atomic operations
atomic_ops: [add]

memory:
  l2_size: 32MB     # documented: chip file
  l2_gbps: 3500     # vendor model: chip file, 110 bytes a cycle for each core
  hbm_gbps: 1000    # vendor model: chip file, 32 bytes a cycle for each core
  hbm_size: 32GB    # assumed: four stacks of HBM2
  hbm_latency: 150  # vendor model: PyPTO's cache

cube:
  k_per_cycle: {fp16: 16, int8: 32}  # documented: cube performance table
  fills: [l1, l0a, l0b]  # documented: Fill; its rate is assumed to be a load's
  a_layout: zz       # documented: fractal formats
  max_extent: 4095   # documented: Mmad
  startup: 9         # assumed: a few cycles to fill the array
  latency: 23        # assumed: mskpp's for A2
  barrier_below: 10  # documented: Mmad

fixpipe:  # There is no FixPipe: the vector unit converts while it copies L0C to UB. assumed: A2's fp16 outputs
  casts: {fp32: [fp32, fp16], int32: [int32]}
  scaled_casts: {int32: [fp16]}
  scale_fraction_bits: 10

vector:
  bytes_per_repeat: 256  # documented: SIMD model
  max_repeats: 255       # documented: SIMD model
  startup: 2             # assumed: as on A2
  latency: 20            # assumed: about as on A2
  ops:  # cycles a repeat. assumed: as on A2
    add: &basic {cycles: {fp16: 1, fp32: 1, int16: 1, int32: 1}}
    sub: *basic
    mul: *basic
    max: *basic
    min: *basic
    div: {cycles: &slow {fp16: 4, fp32: 2}, latency: 8}
    exp: {cycles: *slow, latency: 9}
    ln: {cycles: *slow, latency: 9}
    sqrt: {cycles: *slow, latency: 12}
    rsqrt: &rough {cycles: {fp16: 1, fp32: 1}, error: 0.003}
    reciprocal: *rough
    abs: &float {cycles: {fp16: 1, fp32: 1}}
    axpy: *float
    mul_add: *float
    leaky_relu: *float
    dequantize: {cycles: {int32: 1}}
    relu: {cycles: {fp16: 1, fp32: 1, int32: 1}}
    fma: {cycles: {fp16: 2, fp32: 2}}
    and: &bitwise {cycles: {int16: 1, uint16: 1, int32: 1, uint32: 1}}  # assumed: as fast as add
    or: *bitwise
    not: *bitwise
    shl: *bitwise
    shr: *bitwise
    compare: *basic
    iota: *basic  # assumed: as fast as add
    cast: &any {cycles: {any: 1}}
    select: *any
    fill: *any
    copy: *any
    broadcast: *any
    transpose: *any  # for each 256 B
    gather: {cycles: {any: 12.8}}  # 64 elements at 5 a cycle
    reduce_sum: &reduce {cycles: {fp16: 7, fp32: 7}, latency: 12}
    reduce_max: *reduce
    reduce_min: *reduce
    block_sum: &block {cycles: {fp16: 7, fp32: 1}, latency: 9}
    block_max: *block
    block_min: *block
    pair_sum: {cycles: {fp16: 1, fp32: 1}, latency: 9}  # latency assumed: as block_sum's
  casts:  # assumed: A2's, without bf16 and int64
    fp32: [fp32, fp16, int16, int32]
    fp16: [fp32, int4, int8, uint8, int16, int32]
    int4: [fp16]
    int8: [fp16]
    uint8: [fp16]
    int16: [fp16, fp32]
    int32: [fp32, fp16, int16]
  banks: {groups: 16, banks_per_group: 4, bank_stride: 64KB, read_write_cycles: 0.8}  # assumed: A2's, for 256 KB

scalar:
  issue_cycles: 3         # vendor model: mskpp, one-repeat instructions in a stream
  sync_issue_cycles: 1    # vendor model: pto-isa
  arithmetic_cycles: 1    # assumed
  ub_access_cycles: 10    # assumed: about a vector load's latency
  gm_access_cycles: 200   # assumed: the manual says that a miss costs hundreds of cycles
  queue_depth: 32         # documented for MTE1 and M on A2; assumed for the rest
  cache_line: 64          # documented for A2: hardware constraints
  work:
    index: 3      # assumed: an operation on a Triton scalar or on addresses takes as long as arithmetic
    element: 10.8 # fitted: with two accesses, the 25.5 cycles an element of Triton-Ascend's profiled integer compare
    program: 1800 # fitted on a 910B3: a core starts a program of a Triton grid

sync:
  flag_ids: 4             # documented: SetFlag
  flag_cycles: 1          # vendor model: pto-isa
  barrier_cycles: 1       # vendor model: pto-isa
  unordered_pipes: [v, mte1, mte2, mte3, fix]  # assumed: as on A2
  cross_core_cycles: 200  # assumed: about a trip to L2
  all_core_barrier: tree
  tree_level_cycles: 100       # assumed: half a trip to L2
  centralised_core_cycles: 50  # assumed

link: {count: 7, gbps: 17, latency_us: 23}  # assumed: as on A2, for want of measurements

launch:
  cycles: 1700         # documented: execution sample, 1.7 microseconds in all
  cycles_per_core: 16  # assumed: Graph Engine's for A2

energy:  # assumed: as in ascend910b2.yaml, which gives the origins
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

area:  # assumed: as in ascend910b2.yaml, which gives the origins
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
