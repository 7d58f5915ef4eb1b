# W8A8 with a scale for each block of 128 × 128.
hardware: ascend910b2
kernel: quant_matmul
params: {m: 256, n: 512, k: 512, scaling: per_block, block_size: [128, 128]}
