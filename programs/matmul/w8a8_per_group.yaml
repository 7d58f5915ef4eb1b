# W8A8 with scales and zero points for each 128 along K.
hardware: ascend910b2
kernel: quant_matmul
params: {m: 256, n: 512, k: 512, scaling: per_group, group_size: 128, zero_points: both}
