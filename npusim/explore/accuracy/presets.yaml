# What `npusim calibrate --presets` fits. A prior is what was known without the measurements: a documented figure, a
# constant of a vendor model, or a round guess. `spread` is how far to trust it, as a natural logarithm (default 1).
# The keys under `also` take the same value. The rows of library kernels move only what is `of_library`.
families:
  - chips: [ascend910b2, ascend910b1, ascend910b3]
    figures:
      memory.hbm_gbps: {prior: 1600, spread: 0.3}  # nominal
      memory.l2_gbps: {prior: 5200, spread: 0.1}   # nominal
  - chips: [ascend910b4]
    figures:
      memory.hbm_gbps: {prior: 800, spread: 0.06}  # half the memory
  - chips: [ascend910b2, ascend910b1, ascend910b3, ascend910b4]
    figures:
      memory.hbm_latency: {prior: 150}  # PyPTO
      memory.hbm_page_latency: {prior: 100}
      memory.same_address_latency: {prior: 50}  # PyPTO's hit, which requests to one address take in turn
      memory.l2_queueing: {prior: 100}
      memory.hbm_queueing: {prior: 200}
      memory.l2_conflict: {prior: 0.5}
      memory.hbm_conflict: {prior: 0.5}
      paths.gm_to_l1.startup: {prior: 20, also: [paths.gm_to_ub.startup]}
      paths.gm_to_l1.outstanding: {prior: 64, also: [paths.gm_to_ub.outstanding]}
      paths.gm_to_l1.bypass_conflict: {prior: 0.4, also: [paths.gm_to_ub.bypass_conflict]}
      paths.gm_to_l1.unaligned_nd_to_nz: {prior: 32}  # a block a cycle
      paths.gm_to_l1.latency: {prior: 160, spread: 0.5}  # mskpp
      paths.gm_to_ub.latency: {prior: 195, spread: 0.5}  # mskpp
      paths.ub_to_gm.bytes_per_cycle: {prior: 64, spread: 0.3}  # mskpp
      paths.ub_to_gm.startup: {prior: 50}
      paths.ub_to_gm.latency: {prior: 90}  # with the start-up, mskpp
      paths.l0c_to_gm.bytes_per_cycle: {prior: 123, spread: 0.3}  # mskpp
      paths.l1_to_l0a.latency: {prior: 30, also: [paths.l1_to_l0b.latency]}
      cube.latency: {prior: 23}  # mskpp
      sync.barrier_cycles: {prior: 2}
      scalar.arithmetic_cycles: {prior: 2}
      scalar.ub_access_cycles: {prior: 10}
      scalar.work.m: {prior: 10, also: [scalar.work.mte1, scalar.work.fix]}
      scalar.work.tiling: {prior: 2000, of_library: true}
      scalar.work.vector_tiling: {prior: 1000, of_library: true}
      launch.cycles: {prior: 3000}  # the manual's 1.7 microseconds
      launch.cycles_per_core: {prior: 16}  # Graph Engine
      launch.mixed_cycles: {prior: 1000}
      launch.cold_cycles: {prior: 2400}  # Graph Engine: the kernel, its first load and its first store
      launch.cold_cycles_per_core: {prior: 33}  # Graph Engine
  - chips: [ascend950pr]
    figures:
      memory.hbm_gbps: {prior: 1600, spread: 0.3}  # nominal
      memory.l2_gbps: {prior: 5200, spread: 0.3}   # nominal
      memory.hbm_latency: {prior: 300}
      memory.hbm_page_latency: {prior: 100}
      memory.same_address_latency: {prior: 50}
      memory.l2_queueing: {prior: 100}
      memory.hbm_queueing: {prior: 200}
      memory.straddle_cost: {prior: 1}
      paths.gm_to_l1.bytes_per_cycle: {prior: 121, spread: 0.3}  # mskpp
      paths.gm_to_l1.latency: {prior: 200}
      paths.gm_to_l1.outstanding: {prior: 128}  # as many bytes as on A2
      paths.gm_to_l1.bypass_conflict: {prior: 0.4}
      paths.gm_to_l1.unaligned_nd_to_nz: {prior: 32}
      paths.gm_to_ub.startup: {prior: 20}
      paths.gm_to_ub.outstanding: {prior: 128}
      paths.gm_to_ub.bypass_conflict: {prior: 0.4}
      paths.l0c_to_gm.bytes_per_cycle: {prior: 94, spread: 0.3}  # mskpp
      paths.l1_to_l0a.latency: {prior: 30, also: [paths.l1_to_l0b.latency]}
      cube.latency: {prior: 23}
      launch.cold_cycles: {prior: 2400}
      scalar.work.m: {prior: 10, also: [scalar.work.mte1, scalar.work.fix]}
      scalar.work.tiling: {prior: 2000, of_library: true}
