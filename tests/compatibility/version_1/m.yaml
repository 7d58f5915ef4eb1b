hardware: a2.yaml
kernel: matmul
cores: 2
params: {m: 48, n: 200, k: 72, bias: true}
