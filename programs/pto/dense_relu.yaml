# A mixed kernel imported from a .pto file: cube cores pass products to their vector cores through a pipe.
kernel: dense_relu.pto
cores: 2
args:
  - {name: x}
  - {name: w}
  - {name: bias}
  - {name: y, shape: [384, 64], dtype: fp32}
  - {name: slots}
