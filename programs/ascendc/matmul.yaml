# An Ascend C template on the Cube's basic calls: Nd2Nz, LoadData, Mmad and Fixpipe.
kernel: matmul.cpp:matmul_rows<64, 128, 64>
cores: 4
args:
  - {name: a, shape: [256, 512]}
  - {name: b, shape: [512, 128]}
  - {name: c, shape: [256, 128]}
  - 512
