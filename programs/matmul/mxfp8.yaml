# MXFP8, with scales that are rounded up so that no element clips.
hardware: ascend950pr
kernel: matmul
params: {m: 512, n: 512, k: 1024, dtype: mxfp8_e4m3, scale_rule: round_up}
