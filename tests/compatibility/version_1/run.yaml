# A run file of format version 1.
format_version: 1
hardware: chip.yaml
kernel: elementwise
params: {op: relu, size: 4096, dtype: fp16, tile: 4096, stages: 1}
cores: 1
l2: cold
seed: 7
limits: {instructions: 1000, memory: 1GB}
