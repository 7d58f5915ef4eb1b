# Stream-K: 25 tiles on 24 cores, with the K steps of the last one dealt to all.
hardware: ascend910b2
kernel: matmul
params: {m: 640, n: 1280, k: 4096, l1_tile: [128, 256, 256], stream_k: true}
