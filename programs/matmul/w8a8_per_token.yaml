# W8A8 with a scale for each token and channel, applied on the vector cores.
hardware: ascend910b2
kernel: quant_matmul
params: {m: 512, n: 2048, k: 1024, scaling: per_token}
