# A matmul with hand-placed flags. Add --set sync=auto to compare automatic sync.
hardware: ascend910b2
kernel: hand_flags.py:matmul
params: {m: 1024, n: 1536, k: 1024}
