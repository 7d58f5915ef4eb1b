# Attention at sequence 4,096 and dimension 128. The timeline shows the Cube and the vector units working at once.
hardware: ascend910b2
kernel: flash_attention
params: {heads: 8, seq: 4096, dim: 128}
