# Ascend 910B3: a 910B2 with fewer cores.
# Origins of figures are marked as in ascend910b2.yaml.
format_version: 1
base: ascend910b2
name: ascend910b3
description: Atlas A2 with 20 cores
measured: true

cube_cores: 20  # documented: chip file
