# Quantizes fp16 to int8 in one launch: the cores find max|x| together, meet at a barrier, then scale and round.
hardware: ascend910b2
kernel: quantize
params: {shape: [1000, 777], dtype: fp16, bits: 8}
