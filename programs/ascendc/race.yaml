# An Ascend C kernel that lacks one flag, so it is reported as a race.
kernel: race.cpp:twice
args:
  - {name: x, shape: [16384]}
  - {name: y, shape: [16384]}
  - 16384
