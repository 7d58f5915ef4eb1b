# The bias starts the first K step, and FixPipe applies ReLU.
hardware: ascend910b2
kernel: matmul
params: {m: 512, n: 1024, k: 512, bias: true, relu: true}
