# Ascend 910C (Atlas A3): one die of the two in a package, part 910_9391.
# Origins of figures are marked as in ascend910b2.yaml.
format_version: 1
base: ascend910b2
name: ascend910c
description: One 24-core die of an Atlas A3
measured: false

clock_mhz: 1850  # documented: chip file
