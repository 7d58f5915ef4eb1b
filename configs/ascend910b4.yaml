# Ascend 910B4: fewer and slower cores than a 910B2, with half its L2 and memory.
# Origins of figures are marked as in ascend910b2.yaml.
format_version: 1
base: ascend910b2
name: ascend910b4
description: Atlas A2 with 20 cores and half the memory
measured: true

clock_mhz: 1500  # documented: chip file
cube_cores: 20   # documented: chip file
memory:
  l2_size: 96MB  # documented: chip file
  l2_gbps: 3700  # assumed: the 910B2's, scaled by the cores (4084) and partly by the clock (3403)
  hbm_gbps: 809.5  # fitted
  hbm_size: 32GB  # assumed: the smaller of the two A2 sizes in vLLM-Ascend's guides
