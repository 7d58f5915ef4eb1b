# Adds two vectors with double buffering. Try --set params.stages=1, or --set l2=warm.
hardware: ascend910b2
kernel: elementwise
params: {op: add, size: 2097152, dtype: fp16, stages: 2}
