# Eight products, whose tiles the cores share.
hardware: ascend910b2
kernel: batched_matmul
params: {batch: 8, m: 256, n: 384, k: 320}
