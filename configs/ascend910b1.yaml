# Ascend 910B1: a 910B2 with a faster clock.
# Origins of figures are marked as in ascend910b2.yaml.
format_version: 1
base: ascend910b2
name: ascend910b1
description: Atlas A2, the fastest part
measured: true

clock_mhz: 1850  # documented: chip file
