# The vector cores quantize an fp16 matrix to MXFP4, and a matmul takes their elements and scales.
hardware: ascend950pr
steps:
  - name: quantize
    kernel: quantize_mx
    params: {shape: [256, 1024], out_dtype: mxfp4_e2m1}
    bind: {elements: elements, scales: scales}
  - {name: project, kernel: matmul, params: {n: 512}, bind: {a_elements: elements, a_scales: scales}}
