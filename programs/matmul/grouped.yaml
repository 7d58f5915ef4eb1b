# Uneven groups of rows, one of them empty, each with its own weights.
hardware: ascend910b2
kernel: grouped_matmul
params: {group_sizes: [300, 0, 17, 640, 1], n: 768, k: 512}
