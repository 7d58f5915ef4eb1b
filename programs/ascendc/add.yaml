# An Ascend C add, with a TPipe and double-buffered queues.
kernel: add.cpp:add
cores: 8
args:
  - {name: x, shape: [1048576], dtype: fp16}
  - {name: y, shape: [1048576], dtype: fp16}
  - {name: z, shape: [1048576], dtype: fp16}
  - {struct: AddTiling, fields: {totalLength: 1048576, tileLength: 8192}}
