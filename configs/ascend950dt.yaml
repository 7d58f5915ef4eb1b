# Ascend 950DT, part 9581: a 950PR with faster memory.
# Origins of figures are marked as in ascend950pr.yaml.
format_version: 1
base: ascend950pr
name: ascend950dt
description: Ascend 950 with fast memory, for decoding and training
measured: false

memory:
  hbm_gbps: 4200  # vendor model: chip file, 80 bytes a cycle for each core
  hbm_size: 96GB  # documented: vLLM-Ascend's guides
