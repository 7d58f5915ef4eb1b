# An Ascend C operator: a softmax of ragged rows, with tiling data in GM and values read by GetValue.
kernel: softmax.cpp:softmax
cores: 4
args:
  - {name: x, shape: [30, 1001], dtype: fp32}
  - {name: y, shape: [30, 1001], dtype: fp32}
  - null  # the workspace
  - {struct: SoftmaxShape, fields: {rows: 30, columns: 1001}}
