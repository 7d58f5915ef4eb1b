# A sum across cores: each stores its partial result, and after one barrier core 0 adds them.
hardware: ascend910b2
kernel: reduce
params: {op: sum, method: gather, shape: [1000000]}
